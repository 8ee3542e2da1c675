//! Finds out whether the server runs on this machine, and as which processes.
//!
//! This machine's files and GPUs count as the server's only if it does.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::{Path, PathBuf};
use std::time::Duration;

use url::Url;

use super::platform;

/// A loopback port that one of these holds leads to another machine.
const TUNNELS: [&str; 6] = ["ssh", "sshd", "sshd-session", "autossh", "kubectl", "cloudflared"];

#[derive(Clone, Debug, Default)]
pub struct LocalServer {
    pub port: u16,
    /// The processes that listen on the server's port. The list is empty if they belong to another
    /// user, or if the system does not tell.
    listeners: Vec<u32>,
}

impl LocalServer {
    /// Finds the server's processes, or says why the server is elsewhere. It blocks while it
    /// resolves the host name and looks through the processes.
    pub fn find(url: &Url) -> Result<Self, String> {
        let port = url.port_or_known_default().unwrap_or_default();
        let addresses = match url.domain() {
            Some("localhost") => loopbacks().iter().map(|at| (at.ip(), port).into()).collect(),
            _ => url.socket_addrs(|| None).unwrap_or_default(),
        };
        if !addresses.iter().any(is_ours) {
            return Err("the server is on another host".to_owned());
        }
        let listeners = platform::listeners(&addresses);
        let mut names = listeners.iter().filter_map(|pid| platform::process_name(*pid));
        match names.find(|name| TUNNELS.contains(&name.trim())) {
            Some(name) => Err(format!("the server is on another host, behind {}", name.trim())),
            None => Ok(Self { port, listeners }),
        }
    }

    /// Returns the processes of both servers, for reading their GPUs together.
    pub fn and(mut self, other: Self) -> Self {
        self.listeners.extend(other.listeners);
        self
    }

    /// Whether `pid` is the listener or descends from it, as engine workers do.
    pub fn owns(&self, pid: u32) -> bool {
        self.owns_by(pid, platform::parent)
    }

    fn owns_by(&self, pid: u32, parent: impl Fn(u32) -> Option<u32>) -> bool {
        let lineage = std::iter::successors(Some(pid), |&pid| parent(pid));
        lineage.take(64).any(|pid| self.listeners.contains(&pid))
    }

    /// Returns the listeners and their descendants. A script that serves and also starts stormgauge
    /// has this process among those, so it is left out.
    fn processes(&self) -> impl Iterator<Item = u32> {
        let parents = platform::parents();
        let mut pids: Vec<_> = parents.keys().copied().collect();
        pids.retain(|&pid| self.owns_by(pid, |pid| parents.get(&pid).copied()));
        pids.into_iter().filter(|&pid| pid != std::process::id())
    }

    /// Returns the CPU time that the server's processes have used, or `None` if it is not known.
    pub fn cpu_time(&self) -> Option<Duration> {
        self.processes().filter_map(platform::cpu_time_of).reduce(Duration::saturating_add)
    }

    /// Resolves a path as the server sees it: from its own folder, and inside its container if it
    /// has one.
    pub fn resolve(&self, path: &Path) -> Option<PathBuf> {
        let views = self.listeners.iter().filter_map(|&pid| platform::path_as_seen_by(pid, path));
        // A relative path means nothing from our own folder.
        let plain = path.is_absolute().then(|| path.to_owned());
        views.chain(plain).find(|candidate| candidate.exists())
    }

    /// Whether the server still uses an earlier file of this name, which has been replaced since.
    pub fn holds_replaced(&self, path: &Path) -> bool {
        let Ok(path) = path.canonicalize() else { return false };
        self.processes().any(|pid| platform::maps_deleted_file(pid, &path))
    }
}

/// Returns the loopback addresses that work here. Trying `::1` with IPv6 off would look like
/// running out of ports.
pub fn loopbacks() -> Vec<SocketAddr> {
    let both = [(Ipv4Addr::LOCALHOST, 0).into(), (Ipv6Addr::LOCALHOST, 0).into()];
    both.into_iter().filter(is_ours).collect()
}

/// Tests an address by binding it, which works only for this machine's own. Nothing is sent.
fn is_ours(address: &SocketAddr) -> bool {
    UdpSocket::bind((address.ip(), 0)).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loopback_listener_is_found_with_its_children_but_not_its_parent() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
        let mut child = std::process::Command::new("sleep").arg("30").spawn().unwrap();
        let server = LocalServer::find(&url).unwrap();
        let owned = [std::process::id(), child.id(), std::os::unix::process::parent_id()]
            .map(|pid| server.owns(pid));
        child.kill().and_then(|()| child.wait()).unwrap();
        assert_eq!(owned, [true, true, false]);
    }

    #[test]
    fn an_address_that_is_not_ours_is_another_host() {
        // This address is reserved for documentation. `find` only tries to bind it, and sends
        // nothing.
        let why = LocalServer::find(&"http://192.0.2.1:8000".parse().unwrap()).unwrap_err();
        assert!(why.contains("another host"));
    }
}
