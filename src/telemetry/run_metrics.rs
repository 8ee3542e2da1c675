//! A run's Prometheus metrics: live during the run, and the same again from its records.
//!
//! Users rely on the names and labels, so they must not change. Those that the gateway has too are
//! spelt alike, so that one dashboard serves both.

use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};
use serde::Serialize;

use crate::record::{AttemptRecord, CallRecord, ExecutionRecord, Place};
use crate::units::seconds;

/// Every label's value comes from the workload or the policy, so the number of series is bounded.
type Labels = Vec<(&'static str, String)>;
type Counters = Family<Labels, Counter>;
type Histograms = Family<Labels, Histogram>;

pub struct RunMetrics {
    registry: Registry,
    run: Family<Labels, Gauge>,
    in_flight: Family<Labels, Gauge>,
    calls: Counters,
    outcomes: Counters,
    timely: Counters,
    retries: Counters,
    attempts: Counters,
    shed: Counters,
    executions: Counters,
    prompt_tokens: Counters,
    output_tokens: Counters,
    ttft: Histograms,
    e2e: Histograms,
    longest_gap: Histograms,
}

pub fn add_metric<M: Metric + Clone + Default>(
    registry: &mut Registry,
    name: &str,
    help: &str,
) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

pub fn label(name: &'static str, value: impl Serialize) -> (&'static str, String) {
    let text = match serde_json::json!(value) {
        serde_json::Value::String(text) => text,
        other => other.to_string(),
    };
    (name, text.replace(['"', '\\', '\n'], "_"))
}

impl Default for RunMetrics {
    fn default() -> Self {
        let mut all = Registry::with_prefix("stormgauge");
        let mut times = |name, help| {
            let times = Histograms::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.002, 2f64.sqrt(), 38))
            });
            all.register(name, help, times.clone());
            times
        };
        Self {
            ttft: times(
                "ttft_seconds",
                "From a completed call's planned arrival to its first token",
            ),
            e2e: times("e2e_seconds", "From a completed call's planned arrival to its end"),
            longest_gap: times(
                "longest_gap_seconds",
                "The longest gap between the chunks of a completed call",
            ),
            run: add_metric(&mut all, "run", "1 for each arm of the run"),
            in_flight: add_metric(&mut all, "in_flight", "Open calls"),
            calls: add_metric(&mut all, "calls", "Calls that have ended"),
            outcomes: add_metric(
                &mut all,
                "call_outcomes",
                "Calls that have ended, by their outcome",
            ),
            timely: add_metric(
                &mut all,
                "timely_calls",
                "Calls that completed within their deadline",
            ),
            retries: add_metric(&mut all, "retries", "Later attempts of a call"),
            attempts: add_metric(&mut all, "attempts", "Attempts that have ended"),
            shed: add_metric(&mut all, "shed", "Attempts that the policy refused"),
            executions: add_metric(&mut all, "executions", "Executions that have ended"),
            prompt_tokens: add_metric(
                &mut all,
                "prompt_tokens",
                "Prompt tokens of completed calls",
            ),
            output_tokens: add_metric(
                &mut all,
                "output_tokens",
                "Output tokens of completed calls",
            ),
            registry: all,
        }
    }
}

impl RunMetrics {
    pub fn add_arm(&self, arm: &str, is_simulated: bool) {
        self.run.get_or_create(&vec![label("arm", arm), label("simulated", is_simulated)]).set(1);
    }

    pub fn open_calls(&self, arm: &str, open: usize) {
        self.in_flight.get_or_create(&vec![label("arm", arm)]).set(open as i64);
    }

    /// Counts a call that has ended, with all its attempts.
    pub fn add_call(&self, arm: &str, call: &CallRecord, is_timely: bool) {
        let own = labels(arm, &call.place, None);
        self.calls.get_or_create(&own).inc();
        self.timely.get_or_create(&own).inc_by(is_timely.into());
        self.outcomes
            .get_or_create(&labels(arm, &call.place, Some(label("outcome", call.outcome))))
            .inc();
        for (number, attempt) in call.attempts.iter().enumerate() {
            self.add_attempt(arm, &call.place, attempt, number > 0);
        }
        let Some((answer, figures)) = call.answer().zip(call.figures()) else { return };
        for (counters, tokens) in [
            (&self.prompt_tokens, answer.prompt_tokens),
            (&self.output_tokens, answer.output_tokens),
        ] {
            tokens.into_iter().for_each(|tokens| _ = counters.get_or_create(&own).inc_by(tokens));
        }
        let times = [
            (&self.ttft, figures.ttft_us),
            (&self.e2e, Some(figures.e2e_us)),
            (&self.longest_gap, figures.longest_gap_us),
        ];
        for (histograms, micros) in times {
            micros
                .into_iter()
                .for_each(|micros| histograms.get_or_create(&own).observe(seconds(micros)));
        }
    }

    pub fn add_attempt(&self, arm: &str, place: &Place, attempt: &AttemptRecord, is_retry: bool) {
        self.retries.get_or_create(&labels(arm, place, None)).inc_by(is_retry.into());
        self.attempts
            .get_or_create(&labels(arm, place, Some(label("outcome", attempt.outcome))))
            .inc();
        if let Some(why) = attempt.shed {
            self.shed.get_or_create(&labels(arm, place, Some(label("reason", why)))).inc();
        }
    }

    pub fn add_execution(&self, arm: &str, execution: &ExecutionRecord) {
        let mut own = labels(arm, &execution.place, Some(label("outcome", execution.outcome)));
        own.extend(execution.replica.map(|replica| label("replica", replica)));
        self.executions.get_or_create(&own).inc();
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        let _ = prometheus_text::encode(&mut text, &self.registry);
        text
    }
}

fn labels(arm: &str, place: &Place, further: Option<(&'static str, String)>) -> Labels {
    let class = place.class.as_ref().map(|class| label("class", class));
    [label("arm", arm), label("state", place.repeat.state)]
        .into_iter()
        .chain(class)
        .chain(further)
        .collect()
}
