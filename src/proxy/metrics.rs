//! The gateway's `/metrics`. Users rely on the names and labels, so they must not change.

use std::time::Duration;

use axum::http::StatusCode;
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::{Proxy, lock};
use crate::config::Class;
use crate::policy::ReplicaState;
use crate::telemetry::{add_metric, label};
use crate::terms::{Outcome, Served};

/// No label value comes from a client, so the number of series is bounded.
type Labels = Vec<(&'static str, String)>;
type Counters = Family<Labels, Counter>;
type Gauges = Family<Labels, Gauge>;

pub struct Metrics {
    registry: Registry,
    calls: Counters,
    retries: Counters,
    attempts: Counters,
    attached: Counter,
    shed: Counters,
    turned_away: Counters,
    executions: Counters,
    upstream_requests: Counters,
    reply_seconds: Histogram,
    pub connections: Gauge,
    in_flight: Gauge,
    queued: Gauge,
    upstream_serving: Gauges,
    upstream_in_flight: Gauges,
}

impl Metrics {
    pub fn new() -> Self {
        let mut all = Registry::with_prefix("stormgauge");
        let reply_seconds = Histogram::new(exponential_buckets(0.01, 2.0, 17));
        let help = "From an attempt's arrival until a good reply begins";
        all.register("reply_seconds", help, reply_seconds.clone());
        Self {
            calls: add_metric(&mut all, "calls", "First attempts"),
            retries: add_metric(&mut all, "retries", "Later attempts of a call"),
            attempts: add_metric(&mut all, "attempts", "Attempts that have ended"),
            attached: add_metric(&mut all, "attached", "Attempts that joined earlier work"),
            shed: add_metric(&mut all, "shed", "Attempts that the policy refused"),
            turned_away: add_metric(
                &mut all,
                "turned_away",
                "Requests that failed outside the policy",
            ),
            executions: add_metric(&mut all, "executions", "Executions that have ended"),
            upstream_requests: add_metric(
                &mut all,
                "upstream_requests",
                "Executions that reached an upstream",
            ),
            connections: add_metric(&mut all, "connections", "Open client connections"),
            in_flight: add_metric(&mut all, "in_flight", "Slots in use"),
            queued: add_metric(&mut all, "queued", "Calls that wait for a slot"),
            upstream_serving: add_metric(&mut all, "upstream_serving", "1 if it gets calls"),
            upstream_in_flight: add_metric(&mut all, "upstream_in_flight", "Open executions"),
            reply_seconds,
            registry: all,
        }
    }

    /// Counts a new call if `attempt` is 0, and otherwise a retry.
    pub fn arrived(&self, class: &Class, attempt: u64) {
        let counters = if attempt == 0 { &self.calls } else { &self.retries };
        counters.get_or_create(&vec![label("class", &class.name)]).inc();
    }

    pub fn reply_began(&self, after: Duration) {
        self.reply_seconds.observe(after.as_secs_f64());
    }

    pub fn attempt_ended(&self, class: &Class, outcome: Outcome, served: Served) {
        let labels = vec![label("class", &class.name), label("outcome", outcome)];
        self.attempts.get_or_create(&labels).inc();
        self.attached.inc_by(served.attached.into());
        if let Some(why) = served.shed {
            self.shed.get_or_create(&vec![label("reason", why)]).inc();
        }
    }

    pub fn turned_away(&self, status: StatusCode) {
        self.turned_away.get_or_create(&vec![label("status", status.as_u16())]).inc();
    }

    pub fn sent_to(&self, upstream: &str) {
        self.upstream_requests.get_or_create(&vec![label("upstream", upstream)]).inc();
    }

    pub fn execution_ended(&self, outcome: Outcome) {
        self.executions.get_or_create(&vec![label("outcome", outcome)]).inc();
    }

    pub fn scrape(&self, proxy: &Proxy) -> String {
        let driver = lock(&proxy.driver);
        let (router, (running, waiting)) = (driver.core.router(), driver.core.load());
        self.in_flight.set(running as i64);
        self.queued.set(waiting as i64);
        for (replica, upstream) in proxy.settings.upstreams.iter().enumerate() {
            let labels = vec![label("upstream", &upstream.endpoint.shown)];
            let is_serving = matches!(router.state(replica), ReplicaState::Serving { .. });
            self.upstream_serving.get_or_create(&labels).set(is_serving.into());
            self.upstream_in_flight.get_or_create(&labels).set(router.in_flight(replica) as i64);
        }
        drop(driver);
        let mut text = String::new();
        let _ = prometheus_text::encode(&mut text, &self.registry);
        text
    }
}
