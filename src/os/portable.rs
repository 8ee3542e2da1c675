//! The functions of `linux.rs` for macOS, which has no `/proc`.
//!
//! Timers there have tokio's tick, and bytes are timed when they are read. Processes are looked up
//! with the system's `lsof` and `ps`. Linux has those too, so the tests hold their answers to `/proc`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use reqwest::ClientBuilder;
use tokio::net::TcpStream;

/// The PATH is not searched, because that of a scheduled job lacks `/usr/sbin`.
const TOOL_FOLDERS: [&str; 4] = ["/usr/sbin", "/usr/bin", "/sbin", "/bin"];
/// `lsof` can hang on a network disk that has gone away.
const TOOL_PATIENCE: Duration = Duration::from_secs(10);

pub struct FineTimer;

/// A file or a socket that `lsof` lists.
struct OpenFile {
    pid: u32,
    inode: Option<u64>,
    name: PathBuf,
}

impl FineTimer {
    pub fn new() -> Self {
        Self
    }

    pub async fn wait_until(&mut self, _: Instant) -> Option<()> {
        None
    }
}

pub fn ask_for_stamps(_: &TcpStream) {}

pub fn receive(stream: &TcpStream, room: &mut [u8]) -> io::Result<(usize, Option<SystemTime>)> {
    Ok(((&*socket2::SockRef::from(stream)).read(room)?, None))
}

pub fn set_tcp_user_timeout(_: &TcpStream, _: Duration) -> io::Result<()> {
    Ok(())
}

pub fn without_tcp_user_timeout(client: ClientBuilder) -> ClientBuilder {
    client
}

pub fn port_limit() -> Option<u64> {
    let ends = ["-n", "net.inet.ip.portrange.first", "net.inet.ip.portrange.last"];
    ports_between(&ask("sysctl", &ends)?)
}

/// The system allows the two ends in either order.
fn ports_between(ends: &str) -> Option<u64> {
    let mut ends = ends.split_whitespace().map(|end| end.parse::<u64>().ok());
    Some(ends.next()??.abs_diff(ends.next()??) + 1)
}

pub fn listeners(addresses: &[SocketAddr]) -> Vec<u32> {
    let Some(port) = addresses.first().map(SocketAddr::port) else { return Vec::new() };
    let is_reached = |socket: &OpenFile| {
        let name = socket.name.to_string_lossy();
        let is_at = |own: SocketAddr| addresses.iter().any(|at| at.ip() == own.ip().to_canonical());
        name.starts_with("*:") || name.parse().is_ok_and(is_at)
    };
    let sockets = open_files(&[&format!("-iTCP:{port}"), "-sTCP:LISTEN"]);
    let mut pids: Vec<_> = sockets.into_iter().filter(is_reached).map(|one| one.pid).collect();
    pids.dedup();
    pids
}

/// It asks for `ucomm`, because macOS gives as `comm` a title that the process can rewrite.
pub fn process_name(pid: u32) -> Option<String> {
    ask("ps", &["-o", "ucomm=", "-p", &pid.to_string()]).filter(|name| !name.is_empty())
}

pub fn parents() -> BTreeMap<u32, u32> {
    let pair = |line: &str| {
        let (pid, parent) = line.trim().split_once(' ')?;
        Some((pid.parse().ok()?, parent.trim().parse().ok()?))
    };
    let table = ask("ps", &["-A", "-o", "pid=", "-o", "ppid="]).unwrap_or_default();
    table.lines().filter_map(pair).collect()
}

pub fn parent(pid: u32) -> Option<u32> {
    parents().remove(&pid)
}

/// The time is left unknown on purpose. Callers take a server that uses no CPU for a frozen one,
/// but a busy server can sleep while it waits for Apple's GPU.
pub fn cpu_time_of(_: u32) -> Option<Duration> {
    None
}

pub fn path_as_seen_by(pid: u32, path: &Path) -> Option<PathBuf> {
    if path.is_absolute() {
        return Some(path.to_owned());
    }
    let folder = open_files(&["-a", "-p", &pid.to_string(), "-d", "cwd"]).pop()?;
    Some(folder.name.join(path))
}

/// `lsof` lists a replaced file under its old name, so only the inode tells it from the new one.
pub fn maps_deleted_file(pid: u32, path: &Path) -> bool {
    let Ok(present) = path.metadata() else { return false };
    // Some versions mark the name.
    let names = [path, Path::new(&format!("{} (deleted)", path.display()))].map(Path::to_owned);
    open_files(&["-p", &pid.to_string()]).iter().any(|file| {
        names.contains(&file.name) && file.inode.is_some_and(|inode| inode != present.ino())
    })
}

fn open_files(selection: &[&str]) -> Vec<OpenFile> {
    // Hosts and ports stay numbers. Each field comes on a line that starts with its letter.
    let listing = ask("lsof", &[&["-n", "-P", "-w", "-Fpin"], selection].concat());
    let (mut files, mut pid, mut inode) = (Vec::new(), 0, None);
    for line in listing.iter().flat_map(|listing| listing.lines()) {
        match line.split_at_checked(1) {
            Some(("p", number)) => pid = number.parse().unwrap_or_default(),
            Some(("i", number)) => inode = number.parse().ok(),
            Some(("n", name)) => {
                files.push(OpenFile { pid, inode: inode.take(), name: unescaped(name) })
            }
            _ => {}
        }
    }
    files
}

/// `lsof` prints each byte outside ASCII as `\xNN`.
fn unescaped(name: &str) -> PathBuf {
    let mut pieces = name.split("\\x");
    let mut bytes = Vec::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        match piece.get(..2).and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
            Some(byte) => bytes.extend([byte].into_iter().chain(piece[2..].bytes())),
            None => bytes.extend("\\x".bytes().chain(piece.bytes())),
        }
    }
    OsString::from_vec(bytes).into()
}

/// Returns what a system tool prints. Its exit status is ignored, because `lsof` fails whenever any
/// part of its search finds nothing.
fn ask(tool: &str, arguments: &[&str]) -> Option<String> {
    let paths = TOOL_FOLDERS.map(|folder| Path::new(folder).join(tool));
    let mut command = Command::new(paths.iter().find(|path| path.exists())?);
    command.args(arguments).env("LC_ALL", "C");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().ok()?;
    let (output, (tell, told)) = (child.stdout.take()?, mpsc::channel());
    let _ = thread::Builder::new().spawn(move || tell.send(io::read_to_string(output)));
    let text = told.recv_timeout(TOOL_PATIENCE);
    let _ = child.kill().and_then(|()| child.wait());
    text.ok()?.ok()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::fs;
    use std::net::TcpListener;
    use std::process::Child;

    use super::super::linux;
    use super::*;

    /// A copy of `sleep` that runs in its own folder. A running program is a mapped file, as a
    /// server's weights are.
    struct Sleeper {
        child: Child,
        program: PathBuf,
        _folder: tempfile::TempDir,
    }

    impl Sleeper {
        fn start() -> Self {
            let _folder = tempfile::tempdir().unwrap();
            let home = _folder.path().canonicalize().unwrap().join("José's models");
            fs::create_dir(&home).unwrap();
            let program = home.join("sleep");
            // A file that this process wrote could be busy, if another test forked meanwhile.
            assert!(Command::new("cp").arg("/bin/sleep").arg(&program).status().unwrap().success());
            let child = Command::new(&program).arg("60").current_dir(&home).spawn().unwrap();
            Self { child, program, _folder }
        }
    }

    impl Drop for Sleeper {
        fn drop(&mut self) {
            let _ = self.child.kill().and_then(|()| self.child.wait());
        }
    }

    #[test]
    fn lsof_finds_a_listener_at_its_own_address_or_at_any() {
        let is_ours = |at: SocketAddr| listeners(&[at]).contains(&std::process::id());
        // IPv6 may be off.
        let (v4, v6) = (TcpListener::bind("127.0.0.1:0").unwrap(), TcpListener::bind("[::1]:0"));
        for listener in [v4].into_iter().chain(v6) {
            let address = listener.local_addr().unwrap();
            assert!(is_ours(address));
            assert!(!is_ours(([127, 0, 0, 2], address.port()).into()));
        }
        let listener = TcpListener::bind("0.0.0.0:0").unwrap();
        assert!(is_ours(([127, 0, 0, 1], listener.local_addr().unwrap().port()).into()));
    }

    #[test]
    fn ps_gives_the_name_and_the_parent_that_proc_gives() {
        let sleeper = Sleeper::start();
        let pid = sleeper.child.id();
        assert_eq!(parent(pid), Some(std::process::id()));
        assert_eq!(process_name(pid).unwrap().trim(), linux::process_name(pid).unwrap().trim());
        drop(sleeper);
        assert_eq!((parent(pid), process_name(pid)), (None, None));
    }

    #[test]
    fn a_relative_path_starts_in_the_folder_of_the_process() {
        let sleeper = Sleeper::start();
        let seen = path_as_seen_by(sleeper.child.id(), Path::new("sleep"));
        assert_eq!(seen.as_ref(), Some(&sleeper.program));
    }

    #[test]
    fn a_mapped_file_counts_as_deleted_once_another_has_taken_its_name() {
        let sleeper = Sleeper::start();
        let (pid, path) = (sleeper.child.id(), &sleeper.program);
        let answers = || [maps_deleted_file(pid, path), linux::maps_deleted_file(pid, path)];
        assert_eq!(answers(), [false; 2]);
        fs::remove_file(path).and_then(|()| fs::write(path, "other weights")).unwrap();
        assert_eq!(answers(), [true; 2]);
    }

    #[test]
    fn a_range_of_ports_is_counted_in_either_order_or_is_unknown() {
        let counts = ["49152\n65535\n", "65535\n49152\n", "49152\n", ""].map(ports_between);
        assert_eq!(counts, [Some(16_384), Some(16_384), None, None]);
    }
}
