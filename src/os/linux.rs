//! What only Linux offers: timer files, the receive times of packets, and `/proc`.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt};
use reqwest::ClientBuilder;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use rustix::time::{timerfd_create, timerfd_settime};
use tokio::io::unix::AsyncFd;
use tokio::net::TcpStream;

pub struct FineTimer {
    /// The timer file, or `None` if the process could not open one.
    file: Option<AsyncFd<OwnedFd>>,
    set_for: Option<Instant>,
}

#[repr(align(8))]
struct ControlBuffer([u8; 64]);

impl FineTimer {
    pub fn new() -> Self {
        let file = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC).ok();
        #[allow(deprecated, reason = "sound for an OwnedFd, and its successor is unsafe")]
        Self { file: file.and_then(|file| AsyncFd::new(file).ok()), set_for: None }
    }

    /// Returns `None` if the timer cannot be used.
    pub async fn wait_until(&mut self, deadline: Instant) -> Option<()> {
        let file = self.file.as_ref()?;
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return Some(());
            }
            if self.set_for.replace(deadline) != Some(deadline) {
                let once =
                    Itimerspec { it_interval: Default::default(), it_value: left.try_into().ok()? };
                timerfd_settime(file, TimerfdTimerFlags::empty(), &once).ok()?;
            }
            file.readable().await.ok()?.clear_ready();
            self.set_for = None;
        }
    }
}

/// Asks the kernel to note when each packet arrives. If a sandbox refuses, `receive` gives no time.
pub fn ask_for_stamps(stream: &TcpStream) {
    let _ = setsockopt(stream, sockopt::ReceiveTimestampns, &true);
}

/// Reads from the socket, and returns the length and the time at which the last packet arrived.
pub fn receive(stream: &TcpStream, room: &mut [u8]) -> io::Result<(usize, Option<SystemTime>)> {
    let (mut rooms, mut control) = ([IoSliceMut::new(room)], ControlBuffer([0; 64]));
    let read =
        recvmsg::<()>(stream.as_raw_fd(), &mut rooms, Some(&mut control.0), MsgFlags::empty())?;
    let stamp = match read.cmsgs().ok().and_then(|mut messages| messages.next()) {
        Some(ControlMessageOwned::ScmTimestampns(stamp)) => UNIX_EPOCH.checked_add(stamp.into()),
        _ => None,
    };
    Ok((read.bytes, stamp))
}

/// Makes the kernel close a connection whose peer has taken no data for this long.
pub fn set_tcp_user_timeout(stream: &TcpStream, timeout: Duration) -> io::Result<()> {
    socket2::SockRef::from(stream).set_tcp_user_timeout(Some(timeout))
}

/// Turns off the TCP user timeout, which reqwest sets by default.
pub fn without_tcp_user_timeout(client: ClientBuilder) -> ClientBuilder {
    client.tcp_user_timeout(None)
}

/// Returns how many local ports outgoing connections can use.
pub fn port_limit() -> Option<u64> {
    let range = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
    let mut ends = range.split_whitespace().filter_map(|end| end.parse::<u64>().ok());
    let (first, last) = (ends.next()?, ends.next()?);
    (last + 1).checked_sub(first)
}

/// Returns the processes that listen at one of these addresses. Those of other users are missing.
pub fn listeners(addresses: &[SocketAddr]) -> Vec<u32> {
    holders(&listening_sockets(addresses))
}

pub fn process_name(pid: u32) -> Option<String> {
    fs::read_to_string(format!("/proc/{pid}/comm")).ok()
}

/// Returns every process, with its parent.
pub fn parents() -> BTreeMap<u32, u32> {
    processes().into_iter().filter_map(|pid| Some((pid, parent(pid)?))).collect()
}

fn processes() -> Vec<u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

pub fn parent(pid: u32) -> Option<u32> {
    stat(pid)?.split_whitespace().nth(1)?.parse().ok()
}

pub fn cpu_time_of(pid: u32) -> Option<Duration> {
    // These are the user and the system time, in hundredths of a second.
    let ticks = stat(pid)?;
    let ticks = ticks.split_whitespace().skip(11).take(2).map(|ticks| ticks.parse::<u64>().ok());
    Some(Duration::from_millis(ticks.sum::<Option<u64>>()? * 10))
}

/// Returns the columns that follow the process's name, which may itself hold spaces.
fn stat(pid: u32) -> Option<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(stat.rsplit_once(')')?.1.to_owned())
}

/// Resolves `path` from the process's own folder, and inside its container if it has one.
pub fn path_as_seen_by(pid: u32, path: &Path) -> Option<PathBuf> {
    Some(match path.strip_prefix("/") {
        Ok(inside) => PathBuf::from(format!("/proc/{pid}/root")).join(inside),
        Err(_) => PathBuf::from(format!("/proc/{pid}/cwd")).join(path),
    })
}

/// Whether the process has mapped a file that stood at `path`, and that was deleted since.
pub fn maps_deleted_file(pid: u32, path: &Path) -> bool {
    let deleted = format!(" {} (deleted)", path.display());
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
    maps.lines().any(|line| line.ends_with(&deleted))
}

/// Returns the sockets that listen at these addresses, named as the links in `/proc/PID/fd` name
/// them.
fn listening_sockets(addresses: &[SocketAddr]) -> Vec<PathBuf> {
    const LISTEN: &str = "0A";
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"]
        .map(|path| fs::read_to_string(path).unwrap_or_default());
    let socket = |line: &str| {
        let columns: Vec<&str> = line.split_whitespace().collect();
        let (ip, port) = columns.get(1)?.split_once(':')?;
        let (ip, port) = (kernel_ip(ip)?, u16::from_str_radix(port, 16).ok()?);
        let reached =
            |ours: &SocketAddr| ours.port() == port && (ip.is_unspecified() || ours.ip() == ip);
        let inode = columns.get(9)?;
        (columns[3] == LISTEN && addresses.iter().any(reached))
            .then(|| format!("socket:[{inode}]").into())
    };
    tables.iter().flat_map(|table| table.lines()).filter_map(socket).collect()
}

/// The kernel prints an address as 32-bit words in the machine's byte order.
fn kernel_ip(hex: &str) -> Option<IpAddr> {
    let word = |index: usize| u32::from_str_radix(hex.get(index * 8..index * 8 + 8)?, 16).ok();
    let bytes: Vec<u8> = (0..4).map_while(word).flat_map(u32::to_ne_bytes).collect();
    let v4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    let v6 = <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from);
    v4.or(v6).ok().map(|ip| ip.to_canonical())
}

fn holders(sockets: &[PathBuf]) -> Vec<u32> {
    let entries = |folder: String| fs::read_dir(folder).into_iter().flatten().flatten();
    let holds_one = |pid: &u32| {
        let mut files =
            entries(format!("/proc/{pid}/fd")).filter_map(|fd| fs::read_link(fd.path()).ok());
        files.any(|file| sockets.contains(&file))
    };
    processes().into_iter().filter(holds_one).collect()
}
