//! Tests the stand-alone gateway between raw HTTP clients and scripted servers.

mod client;
mod coalescing;
mod connections;
mod limits;
mod pool;
mod proxying;
mod recording;
pub mod via;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use rustix::process::Signal;
use serde_json::json;

pub use client::{Connection, Heard};

use crate::harness::{Mock, Reply, Request, Running, Sandbox, Setup, wait_until};

pub const CHAT: &str = "/v1/chat/completions";

pub struct Gateway {
    pub url: String,
    pub running: Running,
}

/// Holds a scripted answer back until the test lets it go.
#[derive(Clone, Default)]
pub struct Latch(Arc<AtomicBool>);

impl Gateway {
    pub fn start(sandbox: &Sandbox, flags: &str) -> Self {
        Self::start_as(sandbox, "gateway", flags)
    }

    /// `command` is `gateway` or `serve`.
    pub fn start_as(sandbox: &Sandbox, command: &str, flags: &str) -> Self {
        static STARTED: AtomicUsize = AtomicUsize::new(0);
        let out = format!("gateway-{}", STARTED.fetch_add(1, Ordering::Relaxed));
        let running = sandbox.spawn(&format!("{command} --listen 0 {flags} >{out}"));
        running.wait_until("the gateway listens", || sandbox.read(&out).ends_with('\n'));
        Self { url: sandbox.read(&out).trim().replace("Listening on ", ""), running }
    }

    /// Starts a gateway in front of `server`, with `settings` as the policy's `[gateway]` table.
    pub fn with(sandbox: &Sandbox, server: &Mock, settings: &str, flags: &str) -> Self {
        sandbox.write("gateway.toml", format!("owner = 'gateway'\n[gateway]\n{settings}"));
        Self::start(sandbox, &format!("--upstream {} --policy gateway.toml {flags}", server.url))
    }

    /// Sends a chat request, and reads nothing yet.
    pub fn ask(&self, prompt: &str, headers: &[&str]) -> Connection {
        let body = json!({ "model": "tiny", "stream": true, "messages": [{ "role": "user", "content": prompt }] });
        Connection::send(&self.url, &format!("POST {CHAT}"), headers, &body.to_string())
    }

    pub fn get(&self, path: &str) -> Heard {
        Connection::send(&self.url, &format!("GET {path}"), &[], "").finish()
    }

    /// Sums the series in `/metrics` whose name and labels begin with `stormgauge_{start}`.
    pub fn metric(&self, start: &str) -> f64 {
        let text = self.get("/metrics").body;
        let series = text.lines().filter(|line| line.starts_with(&format!("stormgauge_{start}")));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    #[track_caller]
    pub fn wait_for(&self, metric: &str, value: u32) {
        self.running.wait_until(&format!("{metric} is {value}"), || {
            self.metric(metric) == f64::from(value)
        });
    }

    #[track_caller]
    pub fn assert_no_slot_leaked(&self) {
        ["in_flight", "queued", "upstream_in_flight"]
            .iter()
            .for_each(|gauge| self.wait_for(gauge, 0));
    }

    /// Stops the gateway with SIGTERM, and returns its standard error.
    #[track_caller]
    pub fn stop(self) -> String {
        self.running.signal(Signal::TERM);
        self.running.expect(0).stderr
    }
}

impl Latch {
    pub fn open(&self) {
        self.0.store(true, Ordering::SeqCst);
    }

    pub fn is_open(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }

    pub fn wait(&self) {
        wait_until("the latch opens", || self.is_open());
    }
}

/// Starts a server on which `script` answers every chat request, even one without a request id.
pub fn upstream(script: impl Fn(&Request, &mut Reply) + Send + Sync + 'static) -> Mock {
    Setup::routes(move |request, reply| {
        (request.path() == CHAT).then(|| script(request, reply)).is_some()
    })
    .answering()
}

/// Returns the prompts that the server received, in order.
pub fn prompts(server: &Mock) -> Vec<String> {
    let chats = server.requests().into_iter().filter(|request| request.path() == CHAT);
    chats.map(|request| request.last_message().to_owned()).collect()
}

/// Starts a server that streams "one", waits for the latch and then streams "two". The prompt "now"
/// skips the wait.
pub fn two_tokens(latch: &Latch) -> Mock {
    let latch = latch.clone();
    upstream(move |request, reply| {
        reply.begin();
        reply.token("one");
        if request.last_message() != "now" {
            latch.wait();
        }
        reply.token("two");
        reply.finish(json!({}));
    })
}
