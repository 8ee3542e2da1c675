//! The simulated server's `/metrics`, under the real server's names, so that its dashboards work.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::MODEL;
use crate::record::Reading;
use crate::sim::{SimServer, Usage};
use crate::terms::ServerKind;

const HELP: &str = "Simulated";

pub struct Metrics {
    registry: Registry,
    /// The waiting requests, the running ones, and the share of the KV cache that is in use.
    gauges: [Gauge<f64, AtomicU64>; 3],
    /// The answers, their prompt and output tokens, and their seconds of prefill and of decode.
    totals: [Counter<f64, AtomicU64>; 5],
    /// The seconds in the queue, in prefill, in decode, to the first token and to the end.
    times: [Histogram; 5],
}

impl Metrics {
    pub fn new(kind: ServerKind) -> Self {
        // An empty name means that this kind of server has no such metric.
        let (prefix, labels, gauges, totals, times) = match kind {
            ServerKind::Vllm => (
                "vllm",
                vec![("model_name".into(), MODEL.into())],
                ["num_requests_waiting", "num_requests_running", "kv_cache_usage_perc"],
                ["request_success", "prompt_tokens", "generation_tokens", "", ""],
                [
                    "request_queue_time_seconds",
                    "request_prefill_time_seconds",
                    "request_decode_time_seconds",
                    "time_to_first_token_seconds",
                    "e2e_request_latency_seconds",
                ],
            ),
            ServerKind::LlamaCpp | ServerKind::Ollama | ServerKind::Sglang | ServerKind::OpenAi => {
                (
                    "llamacpp",
                    Vec::new(),
                    ["requests_deferred", "requests_processing", ""],
                    [
                        "",
                        "prompt_tokens",
                        "tokens_predicted",
                        "prompt_seconds",
                        "tokens_predicted_seconds",
                    ],
                    [""; 5],
                )
            }
        };
        let mut registry = Registry::with_labels(labels.into_iter());
        macro_rules! register {
            ($names:expr, $new:expr) => {
                $names.map(|name| {
                    let metric = $new;
                    if !name.is_empty() {
                        registry.register(format!("{prefix}:{name}"), HELP, metric.clone());
                    }
                    metric
                })
            };
        }
        let gauges = register!(gauges, Gauge::<f64, AtomicU64>::default());
        let totals = register!(totals, Counter::<f64, AtomicU64>::default());
        let times = register!(times, Histogram::new(exponential_buckets(0.005, 2.0, 19)));
        Self { registry, gauges, totals, times }
    }

    pub fn count_answer(&self, usage: Usage, waited: Duration) {
        let [queue, prefill, decode] =
            [waited, usage.prefill, usage.decode].map(|time| time.as_secs_f64());
        let totals = [1.0, usage.prompt_tokens as f64, usage.output_tokens as f64, prefill, decode];
        self.totals.iter().zip(totals).for_each(|(total, more)| _ = total.inc_by(more));
        let times = [queue, prefill, decode, queue + prefill, queue + prefill + decode];
        self.times.iter().zip(times).for_each(|(histogram, seconds)| histogram.observe(seconds));
    }

    pub fn scrape(&self, server: &SimServer) -> String {
        for reading in server.readings() {
            let Reading::Server(reading) = reading else { continue };
            let values = [
                reading.waiting,
                reading.running,
                reading.kv_use_pct.map(|percent| percent / 100.0),
            ];
            self.gauges
                .iter()
                .zip(values)
                .for_each(|(gauge, value)| _ = gauge.set(value.unwrap_or(0.0)));
        }
        let mut text = String::new();
        let _ = prometheus_text::encode(&mut text, &self.registry);
        text
    }
}
