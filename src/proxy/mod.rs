//! The stand-alone gateway: the core that a run tests, driven by real clients.

mod calls;
mod client_socket;
mod connections;
mod gateway_driver;
mod gauges;
mod http;
mod metrics;
mod recording;
mod reply_buffer;
mod request_body;
mod request_summary;
mod route_kind;
mod routes;
mod sender;
mod serving;
mod stored_prompt;
mod upstream;
mod upstream_execution;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

pub use route_kind::{streams_unasked, work_at};
pub use serving::ServingSettings;
pub use upstream::Upstream;

use crate::config::{Policy, Workload};
use crate::console;
use crate::error::Result;
use crate::http::TransportFailure;
use crate::os::Interrupt;
use crate::policy::RoutingRule;
use crate::terms::{Allowance, Lease};
use crate::units::Time;
use gateway_driver::GatewayDriver;
use metrics::Metrics;
use recording::Recording;
use request_summary::RequestSummary;
use serving::Serving;
use upstream::RelayedRequest;

/// Request bodies, replays and unread answers may each take this much memory in total.
const ALLOWANCE_BYTES: usize = 256 << 20;

pub struct Settings {
    pub listen: SocketAddr,
    pub upstreams: Vec<Upstream>,
    pub routing: RoutingRule,
    /// The numbers of the upstreams' GPUs. If it is empty, they are traced.
    pub gpus: Vec<u64>,
    pub policy: Policy,
    /// The classes and their deadlines, in the shape that a recording stores them in.
    pub workload: Workload,
    pub record: Option<PathBuf>,
    pub max_connections: usize,
    pub max_body: usize,
    pub header_timeout: Duration,
    pub drain: Duration,
    /// With this, the gateway passes for the server itself, as `serve` does.
    pub serving: Option<ServingSettings>,
}

struct Proxy {
    settings: Settings,
    clock: Instant,
    /// Lock this before an observer or a reply buffer, and never after one.
    driver: Mutex<GatewayDriver>,
    /// Tells the timer that something is now due sooner.
    rearm: Notify,

    /// Large bodies are examined in turn, because that takes a few times their size in memory.
    large_body_turn: Arc<tokio::sync::Mutex<()>>,
    bodies: Allowance,
    replays: Allowance,
    unread: Allowance,
    metrics: Metrics,
    recording: Option<Recording>,
    is_draining: AtomicBool,
    serving: Option<Serving>,
}

/// Serves until it is interrupted, then lets the open requests finish.
pub async fn serve(settings: Settings, interrupt: &Interrupt) -> Result<()> {
    let gpus = gauges::open_gpus(&settings).await?;
    let listener = connections::listen(settings.listen)?;
    let (clock, address) = (Instant::now(), listener.local_addr().unwrap_or(settings.listen));
    let recording = settings.record.as_deref().map(|folder| Recording::start(folder, &settings));
    let proxy = Arc::new(Proxy {
        clock,
        driver: GatewayDriver::new(&settings)?.into(),
        rearm: Notify::new(),

        large_body_turn: Arc::default(),
        bodies: Allowance::new(settings.body_allowance()),
        replays: Allowance::new(ALLOWANCE_BYTES),
        unread: Allowance::new(ALLOWANCE_BYTES),
        metrics: Metrics::new(),
        recording: recording.transpose()?,
        is_draining: AtomicBool::new(false),
        serving: settings.serving.as_ref().map(|serving| Serving::new(serving, clock)),
        settings,
    });
    let mut helpers = upstream::watch_all(&proxy);
    helpers.spawn(gateway_driver::run_timers(proxy.clone()));
    helpers.spawn(Serving::run(proxy.clone()));
    helpers.spawn(gauges::poll(proxy.clone(), gpus));
    helpers.spawn(recording::mark_time(proxy.clone()));
    console::result(&format!("Listening on http://{address}"))?;

    let served = connections::serve(listener, &proxy, interrupt).await;
    helpers.shutdown().await;
    let peak_open = proxy.with_driver(GatewayDriver::stop);
    let faults = proxy.serving.iter().flat_map(|serving| serving.fault_records(proxy.now()));
    let finish = |recording: &Recording| recording.finish(proxy.now(), peak_open, faults);
    proxy.recording.as_ref().map_or(Ok(()), finish).and(served)
}

impl Settings {
    /// Returns the memory for all requests together. It fits the largest one and its stored prompt,
    /// beside the prompts of failed calls that are still remembered.
    fn body_allowance(&self) -> usize {
        ALLOWANCE_BYTES.max(self.max_body * 2 + calls::MOST_BYTES + (1 << 20))
    }
}

impl Proxy {
    fn now(&self) -> Time {
        self.clock.elapsed()
    }

    /// Sends a request on. `work` is the number and the summary of one that asks for inference.
    async fn send(
        self: &Arc<Self>,
        replica: usize,
        request: RelayedRequest,
        work: Option<(u64, &RequestSummary)>,
    ) -> Result<reqwest::Response, TransportFailure> {
        match &self.serving {
            Some(serving) => serving.send(self, request, work).await,
            None => self.settings.upstreams[replica].send(request).await,
        }
    }

    /// Completes when a fault is to break all connections, with the time at which that fault ends.
    async fn disconnection(&self) -> Instant {
        match &self.serving {
            Some(serving) => serving.disconnection().await,
            None => std::future::pending().await,
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
