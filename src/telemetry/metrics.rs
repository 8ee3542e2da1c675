//! The server's own view of its queue and cache, from `/metrics`.

use super::prometheus::values;
use crate::backend::{self, MetricNames, Metrics, Server};
use crate::http::Endpoint;
use crate::record::{ServerReading, Total, Totals};

pub async fn scrape(server: &Server) -> Result<ServerReading, String> {
    if let Metrics::Absent = server.kind.backend().metrics {
        return Err(format!("{} does not report it", server.kind.title()));
    }
    scrape_route(&server.endpoint, &server.route_for_model("/metrics")).await
}

pub async fn scrape_endpoint(endpoint: &Endpoint) -> Result<ServerReading, String> {
    scrape_route(endpoint, "/metrics").await
}

async fn scrape_route(endpoint: &Endpoint, route: &str) -> Result<ServerReading, String> {
    let reply = endpoint.get(route).await;
    let reply = reply.map_err(|failure| format!("/metrics did not answer: {}", failure.words))?;
    match reply.status {
        200 => {
            read(&String::from_utf8_lossy(&reply.body)).ok_or("/metrics does not report it".into())
        }
        501 if String::from_utf8_lossy(&reply.body).contains("--metrics") => {
            Err("start llama-server with --metrics".to_owned())
        }
        status => Err(format!("/metrics answered {status}")),
    }
}

/// Tries the names of every server, because a proxy may hide which one this is.
pub fn read(text: &str) -> Option<ServerReading> {
    backend::metric_names().find_map(|names| read_as(text, names))
}

fn read_as(text: &str, names: &MetricNames) -> Option<ServerReading> {
    // There is a series for each engine. Their requests add up, and the fullest cache is the limit.
    let sum = |name: &str| values(text, name).reduce(|a, b| a + b).filter(is_sane);
    let kv_use = names.kv_use.iter().find_map(|name| values(text, name).reduce(f64::max));
    let total = |stage| {
        let seconds = sum(&format!("{stage}_sum"))?;
        Some(Total { seconds, requests: sum(&format!("{stage}_count"))? })
    };
    let totals = |[queue, prefill, decode]: [&'static str; 3]| {
        Some(Totals { queue: total(queue)?, prefill: total(prefill)?, decode: total(decode)? })
    };
    let reading = ServerReading {
        waiting: sum(names.waiting),
        running: sum(names.running),
        kv_use_pct: kv_use.filter(is_sane).map(|share| share * 100.0),
        totals: names.stages.and_then(totals),
    };
    (reading != ServerReading::default()).then_some(reading)
}

fn is_sane(value: &f64) -> bool {
    value.abs() < 1e18
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_name_of_kv_use_is_a_share() {
        for name in ["vllm:gpu_cache_usage_perc", "vllm:kv_cache_usage_perc"] {
            assert_eq!(
                read(&format!("{name}{{engine=\"0\"}} 0.5")).unwrap().kv_use_pct,
                Some(50.0)
            );
        }
        assert_eq!(read("process_cpu_seconds_total 3"), None);
    }

    #[test]
    fn the_captured_scrapes_show_their_queues() {
        let capture = |name| {
            let path = format!("{}/tests/wire/{name}.http", env!("CARGO_MANIFEST_DIR"));
            read(&std::fs::read_to_string(path).unwrap()).unwrap()
        };
        for server in ["vllm", "llamacpp"] {
            let (load, idle) = (
                capture(format!("{server}/metrics-load")),
                capture(format!("{server}/metrics-idle")),
            );
            assert_eq!((load.running, load.waiting), (Some(2.0), Some(2.0)));
            assert_eq!((idle.running, idle.waiting), (Some(0.0), Some(0.0)));
            assert_eq!(
                load.totals.map(|totals| totals.decode.requests),
                (server == "vllm").then_some(4.0)
            );
        }
    }
}
