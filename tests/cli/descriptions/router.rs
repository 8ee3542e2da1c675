use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use rustix::process::Signal;
use serde_json::json;

use super::{PINNED, captured, pinned, write_old_pin};
use crate::harness::{Mock, Sandbox, Setup, captured_routes, number, pause};

const LOAD_MS: u64 = 700;

/// Starts llama.cpp as a router that does not load a model unasked.
fn router(context: Arc<AtomicU64>) -> Mock {
    let is_loaded = AtomicBool::new(false);
    Setup::routes(move |request, reply| {
        let names_model = request.target.ends_with("?model=org%2Fm%3AQ8") && is_loaded.load(SeqCst);
        match request.path() {
            "/v1/models" => {
                let state = if is_loaded.load(SeqCst) { "loaded" } else { "unloaded" };
                let entry =
                    json!({ "id": "org/m:Q8", "owned_by": "llamacpp", "status": { "value": state } });
                reply.json(json!({ "data": [entry] }));
            }
            route @ ("/models/load" | "/models/unload") => {
                pause(if route == "/models/load" { LOAD_MS } else { 0 });
                is_loaded.store(route == "/models/load", SeqCst);
                reply.json(json!({ "success": true }));
            }
            "/props" if names_model => {
                let mut props = captured("llamacpp/props");
                props["default_generation_settings"]["n_ctx"] = context.load(SeqCst).into();
                reply.json(props);
            }
            "/props" => reply.json(json!({
                "role": "router", "model_path": "none", "default_generation_settings": { "n_ctx": 0 },
            })),
            "/metrics" if !names_model => reply.whole("400 Bad Request", ""),
            _ => return captured_routes("llamacpp", request, reply),
        }
        true
    })
    .answering()
}

#[test]
fn a_router_is_pinned_scraped_and_made_cold_by_its_model() {
    let context = Arc::new(AtomicU64::new(4096));
    let (sandbox, server) = (Sandbox::new(), router(context.clone()));
    sandbox.workload(&server.url, PINNED);
    write_old_pin(&sandbox, "runtime.context_length", &json!(0));
    let summary = sandbox.summary_of("run w.toml --warm 1 --out run");
    let runtime = ["runtime.context_length", "runtime.slots"].map(|field| pinned(&sandbox, field));
    assert_eq!(runtime, [4096, 2]);
    assert_eq!(summary["warm"]["peak_server_queue"], 0.0);
    assert_eq!(summary["cold_start"]["method"], "unload");
    let mut order: Vec<_> = server.requests().iter().map(|one| one.path().to_owned()).collect();
    order.retain(|path| path.starts_with("/models/") || path.contains("chat"));
    assert_eq!(
        order[..4],
        ["/models/load", "/models/unload", "/models/load", "/v1/chat/completions"]
    );

    sandbox.expect(0, "pin w.toml");
    context.store(1024, SeqCst);
    sandbox.expect(4, "run w.toml").complains(&["runtime.context_length pinned 4096 found 1024"]);
}

#[test]
fn the_cold_time_of_a_checkup_includes_the_loading_of_the_model() {
    let (sandbox, server) = (Sandbox::new(), router(Arc::new(AtomicU64::new(4096))));
    let running = sandbox.spawn(&format!("checkup {} --budget 1m --out c", server.url));
    running.wait_until("speed is known", || {
        running.stderr_so_far().contains("measuring the capacity")
    });
    running.signal(Signal::INT);
    running.expect(130).prints(&["With the model unloaded"]);
    assert!(number(&sandbox.json("c/checkup.json")["speed"]["cold_ms"]) >= LOAD_MS as f64);
}
