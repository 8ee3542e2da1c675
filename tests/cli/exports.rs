//! Tests what is written for other tools: live metrics, Prometheus text and OTLP traces.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::gateway::Latch;
use crate::harness::{Mock, ONCE, Sandbox, assert_says, free_port};

#[test]
fn live_metrics_count_the_calls_so_far_and_the_report_gives_them_all() {
    let (latch, port, sandbox) = (Latch::default(), free_port(), Sandbox::new());
    let held = latch.clone();
    let server = Mock::start(move |request, reply| {
        if request.number == 3 {
            held.wait();
        }
        reply.answer();
    });
    let running =
        sandbox.spawn(&format!("run -u {} --calls 5 --metrics {port} {ONCE}", server.url));
    running.wait_until("the fourth call is open", || server.attempts().len() == 4);
    let live = sandbox.shell(&format!("curl -sf --noproxy '*' http://127.0.0.1:{port}/metrics"));
    assert_says(
        &live,
        &[
            r#"stormgauge_calls_total{arm="run",state="warm"} 3"#,
            r#"stormgauge_in_flight{arm="run"} 1"#,
        ],
    );
    sandbox
        .expect(5, &format!("run -u {} --metrics {port}", server.url))
        .complains(&["--metrics", "cannot listen"]);
    latch.open();
    running.expect(0);
    let ran = sandbox.expect(0, "report run --format prometheus");
    ran.prints(&[
        r#"stormgauge_ttft_seconds_count{arm="run",state="warm"} 5"#,
        r#"stormgauge_run{arm="run",simulated="false"} 1"#,
    ]);
}

#[test]
fn each_call_is_a_trace_of_its_attempts_and_their_executions() {
    let server = Mock::start(|request, reply| match request.number {
        0 => reply.whole("503 Service Unavailable", ""),
        _ => reply.answer(),
    });
    let sandbox = Sandbox::new();
    sandbox.expect(0, &format!("run -u {} --calls 2 --policy immediate {ONCE}", server.url));
    let traces = sandbox.expect(0, "report run --format otlp").json();
    let spans = traces["resourceSpans"][0]["scopeSpans"][0]["spans"].as_array().unwrap();
    let text = |span: &Value, key: &str| span[key].as_str().unwrap().to_owned();
    let by_id: BTreeMap<_, _> = spans.iter().map(|span| (text(span, "spanId"), span)).collect();
    assert_eq!((spans.len(), by_id.len()), (8, 8));
    for span in spans.iter().filter(|span| span["name"] != "call") {
        let parent = by_id[&text(span, "parentSpanId")];
        assert_eq!(parent["name"], if span["name"] == "attempt" { "call" } else { "attempt" });
        assert_eq!((&parent["traceId"], text(span, "traceId").len()), (&span["traceId"], 32));
        assert!(text(parent, "startTimeUnixNano") <= text(span, "startTimeUnixNano"));
        assert!(text(span, "endTimeUnixNano") <= text(parent, "endTimeUnixNano"));
    }
    assert_eq!(spans.iter().filter(|span| span["status"]["code"] == 2).count(), 2);
}
