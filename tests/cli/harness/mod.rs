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
use std::sync::LazyLock;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;
use socket2::{Domain, Socket, Type};

pub use captures::{capture, captured_routes};
pub use http::{Reply, Request};
pub use mock::{Mock, Setup};
pub use sandbox::{Ran, Running, Sandbox};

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

/// Returns a port that is free now. It is not reserved, so another process may take it first.
pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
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
