//! Everything that depends on the operating system.

mod alarm;
pub mod git;
mod interrupt;
#[cfg(target_os = "linux")]
mod linux;
mod local_server;
// A test build compiles this file on Linux too, so that it cannot break unnoticed.
#[cfg(any(test, not(target_os = "linux")))]
#[cfg_attr(target_os = "linux", allow(dead_code))]
mod portable;
mod process;

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::time::Duration;

use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

pub use alarm::Alarm;
pub use interrupt::Interrupt;
pub use local_server::{LocalServer, loopbacks};
pub use platform::{ask_for_stamps, port_limit, receive};
pub use platform::{set_tcp_user_timeout, without_tcp_user_timeout};
pub use process::{Process, kill_group};

#[cfg(target_os = "linux")]
use linux as platform;
#[cfg(not(target_os = "linux"))]
use portable as platform;

const IS_LINUX: bool = cfg!(target_os = "linux");

/// How long the system holds the port of a closed connection.
pub const TIME_WAIT: Duration = Duration::from_secs(if IS_LINUX { 60 } else { 30 });
/// Whether a port that is bound, but not listened on, refuses connections. macOS leaves them
/// unanswered.
pub const BOUND_PORT_REFUSES: bool = IS_LINUX;
/// Whether the system has the GPU drivers that stormgauge reads.
pub const HAS_GPU_DRIVERS: bool = IS_LINUX;

/// Returns an id that differs between runs whatever their seed. It keeps one run's prompts from
/// hitting cache entries of another.
pub fn unique_id() -> String {
    format!("{:012x}", RandomState::new().hash_one(std::process::id()) >> 16)
}

/// Raises the limit on open files, and returns it. It also grows the file table before the load,
/// because Linux doubles the table on demand, and each doubling stalls a threaded process for about
/// 10 ms.
pub fn make_room_for_files() -> u64 {
    let raised = rlimit::increase_nofile_limit(u64::MAX).ok();
    let limit = raised.or_else(open_file_limit).unwrap_or(u64::MAX);
    let _ = rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), limit.min(1 << 16) as i32 - 1);
    limit
}

pub fn open_file_limit() -> Option<u64> {
    rlimit::Resource::NOFILE.get_soft().ok()
}

/// Whether this machine has run out of files, ports or socket buffers.
pub fn is_exhaustion(error: &io::Error) -> bool {
    let exhausted = [Errno::MFILE, Errno::NFILE, Errno::ADDRNOTAVAIL, Errno::NOBUFS];
    Errno::from_io_error(error).is_some_and(|errno| exhausted.contains(&errno))
}

pub fn process_cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

pub fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

pub fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}
