//! The test harness: a scratch folder to run the binary in, and scripted servers for it to call.

mod captures;
mod http;
mod mock;
// This module is declared only so that rustfmt and clippy check it. The `gpu` tests compile it
// separately as a shared library.
#[allow(unsafe_code, reason = "it implements a C interface")]
mod nvml_stand_in;
mod sandbox;

use std::net::{SocketAddr, TcpListener};
use std::ops::Range;
use std::process;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;
use socket2::{Domain, Socket, Type};

pub use captures::{capture, captured_routes};
pub use http::{Reply, Request};
pub use mock::{Mock, Setup};
pub use sandbox::{Ran, Running, Sandbox, show_if_failing};

/// These flags run a single warm repeat and save it in `run`.
pub const ONCE: &str = "--cold 0 --warm 1 --out run";

pub const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

/// Returns the path of a file in the repository's `workloads/`, quoted for the shell.
pub fn shipped(name: &str) -> String {
    format!("'{REPOSITORY}/workloads/{name}'")
}

pub fn pause(ms: u64) {
    sleep(Duration::from_millis(ms));
}

#[track_caller]
pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_so() {
        assert!(started.elapsed() < Duration::from_secs(400), "gave up waiting until {what}");
        pause(5);
    }
}

/// Returns an address where nothing answers. Its socket stays bound but never listens, so no other
/// test's server can take the port.
pub fn dead_address() -> SocketAddr {
    static SOCKET: LazyLock<Socket> = LazyLock::new(|| {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
        socket
    });
    SOCKET.local_addr().unwrap().as_socket().unwrap()
}

/// Returns a free port for a server that is yet to start. No other test gets the same one, and
/// neither does a server that asks the kernel for any port.
pub fn free_port() -> u16 {
    // Linux gives out ports from 32768 by default, and macOS from 49152.
    const PORTS: Range<u32> = 20_000..32_000;
    // The process id usually keeps two test runs on one machine apart.
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| (process::id() * 499).into());
    let next = |_| PORTS.start + NEXT.fetch_add(1, Ordering::Relaxed) % PORTS.len() as u32;
    let mut ports = PORTS.map(next).map(|port| port as u16);
    ports.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}

#[track_caller]
pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

/// Returns the message of the warning with this code, or an empty string if there is none.
pub fn warning<'a>(summary: &'a Value, code: &str) -> &'a str {
    let found = summary["warnings"].as_array().unwrap().iter().find(|one| one["code"] == code);
    found.map_or("", |warning| warning["message"].as_str().unwrap())
}

/// Asserts that `text` contains every phrase. Any run of whitespace counts as one space, because
/// the text may have been wrapped.
#[track_caller]
pub fn assert_says(text: &str, phrases: &[&str]) {
    let flat = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for phrase in phrases {
        assert!(flat.contains(phrase), "`{phrase}` is not in:\n{text}");
    }
}
