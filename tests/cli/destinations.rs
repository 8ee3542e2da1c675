//! Tests workloads with several models and servers: pins, routing, faults and swaps.

use std::sync::Mutex;

use serde_json::{Value, json};

use crate::gateway::Gateway;
use crate::harness::{
    Mock, ONCE, Sandbox, Setup, captured_routes, dead_address, number, pause, shipped,
};

fn with_replicas(sandbox: &Sandbox, servers: &[&Mock], settings: &str) {
    let replicas: Vec<_> = servers[1..].iter().map(|server| &server.url).collect();
    sandbox.workload(&servers[0].url, &format!("server.replicas = {replicas:?}\n{settings}"));
}

fn of_each(groups: &Value, figure: &str) -> Vec<f64> {
    groups.as_object().unwrap().values().map(|stats| number(&stats[figure])).collect()
}

/// Starts a llama-swap with two models, of which it holds the one that was asked for last.
fn llama_swap() -> Mock {
    let running = Mutex::new(None);
    Setup::routes(move |request, reply| {
        match request.path() {
            "/v1/models" => {
                let listed = ["a", "b"].map(|id| json!({ "id": id, "owned_by": "llama-swap" }));
                reply.json(json!({ "data": listed }));
            }
            "/running" => {
                let entry = running
                    .lock()
                    .unwrap()
                    .clone()
                    .map(|model: Value| json!({ "model": model, "state": "ready" }));
                reply.json(json!({ "running": Vec::from_iter(entry) }));
            }
            "/v1/chat/completions" => {
                let model = Some(request.body["model"].clone());
                if *running.lock().unwrap() != model {
                    *running.lock().unwrap() = None;
                    pause(if request.is_measured() { 300 } else { 0 });
                    *running.lock().unwrap() = model;
                }
                pause(if request.is_measured() { 300 } else { 0 });
                reply.answer();
            }
            route if route.starts_with("/api/models/unload/") => {
                *running.lock().unwrap() = None;
                reply.whole("200 OK", "OK");
            }
            _ => return false,
        }
        true
    })
    .answering()
}

#[test]
fn each_route_spreads_the_calls_in_its_own_way_and_each_replica_has_its_figures() {
    let servers = [(); 3].map(|()| Mock::answering());
    let sandbox = Sandbox::new();
    sandbox.write("p.txt", "one\ntwo\nthree\nfour\nfive\nsix\n");
    with_replicas(&sandbox, &servers.each_ref(), "phase = [{ concurrency = 1, calls = 60 }]");
    let run = |route: &str| {
        sandbox.write("g.toml", format!("gateway.route = '{route}'"));
        sandbox.expect(
            0,
            &format!("run w.toml --prompts p.txt --policy g.toml --cold 0 --warm 1 --out {route}"),
        );
        let calls = sandbox.lines(&format!("{route}/calls.jsonl"));
        let homes: std::collections::BTreeSet<_> =
            calls.iter().map(|call| (call["prompt"].as_u64(), call["replica"].as_u64())).collect();
        (of_each(&sandbox.report(route)["replicas"], "completed"), homes.len())
    };
    assert_eq!(run("round-robin").0, [20.0; 3]);
    assert_eq!(servers.each_ref().map(|server| server.attempts().len()), [20; 3]);
    assert_eq!(run("prefix").1, 6);
    let (shares, homes) = run("random");
    assert!(homes > 12 && shares != [20.0; 3], "{shares:?}");
}

#[test]
fn the_gateway_keeps_a_conversation_on_one_replica_and_reports_each() {
    let (servers, sandbox) = ([(); 2].map(|()| Mock::answering()), Sandbox::new());
    let flags = format!("--upstream {} --record recorded", servers[1].url);
    let gateway = Gateway::with(&sandbox, &servers[0], "route = 'prefix'", &flags);
    gateway.running.wait_until("both serve", || {
        gateway.running.stderr_so_far().matches("is serving").count() == 2
    });
    let settings = "prompts.synthetic = { tokens = 20, count = 16 }\nconversation.turns = 3\nphase = [{ burst = 16 }]";
    sandbox.workload(&servers[0].url, settings);
    sandbox.expect(0, &format!("run w.toml --via {} {ONCE}", gateway.url));
    for server in &servers {
        let attempts = server.attempts();
        let with = |turns: usize| {
            attempts
                .iter()
                .filter(|one| one.body["messages"].as_array().unwrap().len() == 2 * turns - 1)
                .count()
        };
        assert!(with(1) > 0 && [with(2), with(3)] == [with(1); 2]);
    }
    gateway.stop();
    assert_eq!(of_each(&sandbox.report("recorded")["replicas"], "completed").len(), 2);
}

#[test]
fn a_replica_that_is_down_loses_no_new_call_and_gets_calls_again_when_it_is_back() {
    let (servers, sandbox) = ([(); 2].map(|()| Mock::answering()), Sandbox::new());
    let fault = "fault = [{ kind = 'down', replica = 1, at = '950ms', duration = '1s' }]";
    with_replicas(
        &sandbox,
        &servers.each_ref(),
        &format!("{fault}\nphase = [{{ rate = 10, arrivals = 'even', duration = '4s' }}]"),
    );
    sandbox.write("fast.toml", "kind = 'vllm'\nstep = '1ms'");
    for (name, place) in [("real", ""), ("simulated", "--simulate fast.toml")] {
        sandbox
            .expect(0, &format!("run w.toml {place} --osl 2 --cold 0 --warm 1 --out {name}"))
            .prints(&["down of replica 1"]);
        let mut calls = sandbox.lines(&format!("{name}/calls.jsonl"));
        calls.sort_by_key(|call| call["call"].as_u64());
        assert!(calls.iter().all(|call| call["outcome"] == "completed"));
        let on_second = |calls: &[Value]| calls.iter().filter(|call| call["replica"] == 1).count();
        assert_eq!(on_second(&calls[10..19]), 0, "{name}");
        assert!(on_second(&calls[..9]) > 0 && on_second(&calls[30..]) > 0, "{name}");
    }
    sandbox.write("w.toml", sandbox.read("w.toml").replace("replica = 1", "replica = 2"));
    sandbox.expect(2, "check w.toml").complains(&["w.toml:4", "replica 2, which does not exist"]);
}

#[test]
fn retries_take_the_other_replicas_down_and_the_cure_does_not() {
    let sandbox = Sandbox::new();
    let flags = "--simulate llamacpp --policy stacked --policy one-owner --out runs";
    sandbox.expect(0, &format!("run {} {flags}", shipped("replica-drill.toml")));
    let recovered = ["stacked", "one-owner"]
        .map(|arm| sandbox.report(&format!("runs/{arm}"))["recovery"]["recovered"].take());
    assert_eq!(recovered, [false, true]);
    // A call that an outer layer gave up on still counts against the replica that had it.
    let storm = sandbox.report("runs/stacked");
    for figure in ["calls", "attempts", "executions"] {
        assert_eq!(
            of_each(&storm["replicas"], figure).iter().sum::<f64>(),
            number(&storm["warm"][figure])
        );
    }
    assert!(storm["verdict"].as_str().unwrap().contains("the outage of replica 2"));
}

#[test]
fn a_replica_with_other_weights_or_none_at_all_stops_the_run_before_any_load() {
    let sandbox = Sandbox::new();
    let serving = |weights: &str| {
        sandbox.write(weights, weights);
        let path = sandbox.path(weights);
        Setup::routes(move |request, reply| match request.path() {
            "/props" => {
                reply.json(json!({ "model_path": path }));
                true
            }
            _ => captured_routes("llamacpp", request, reply),
        })
        .answering()
    };
    let (first, other) = (serving("one.gguf"), serving("other.gguf"));
    with_replicas(&sandbox, &[&first, &other], "phase = [{ burst = 1 }]");
    sandbox.expect(4, "run w.toml").complains(&[
        "w.toml:3",
        &other.url,
        "serves another model",
        "model.weights",
    ]);
    sandbox
        .expect(5, &format!("run w.toml --replica {}", dead_address()))
        .complains(&["--replica", "cannot reach"]);
    assert!(!first.got_load() && !other.got_load());
    sandbox.expect(2, &format!("run w.toml --replica {}", first.url)).complains(&["given twice"]);
}

#[test]
fn a_class_goes_to_its_own_server_which_is_pinned_too() {
    let counted = std::sync::Arc::new(Mutex::new(7));
    let count = counted.clone();
    let own = Setup::routes(move |request, reply| {
        match request.path() {
            "/v1/models" => reply.json(json!({ "data": [{ "id": "mini" }] })),
            "/v1/embeddings" => reply.json(json!({ "data": [{ "embedding": [1] }], "usage": { "prompt_tokens": *count.lock().unwrap() } })),
            _ => return false,
        }
        true
    })
    .answering();
    let (main, sandbox) = (Mock::answering(), Sandbox::new());
    let search = format!(
        "{{ name = 'search', share = '50%', endpoint = 'embeddings', url = '{}/?key=hunter22' }}",
        own.url
    );
    sandbox.workload(&main.url, &format!("pin = 'pin.toml'\nphase = [{{ burst = 10 }}]\nclass = [{{ name = 'chat', share = '50%' }}, {search}]"));
    sandbox.expect(0, "pin w.toml").prints(&["server of search: model.name mini"]);
    let summary = sandbox.summary_of(&format!("run w.toml {ONCE}"));
    let [chats, searches] = ["chat", "search"]
        .map(|class| summary["classes"][class]["calls"].as_u64().unwrap() as usize);
    assert!(chats > 0 && searches > 0);
    assert_eq!([main.attempts().len(), own.attempts().len()], [chats, searches]);
    assert_eq!(
        [&summary["models"]["mini"]["prompt_tokens"], &summary["models"]["tiny"]["calls"]],
        [7 * searches, chats]
    );
    assert!(!sandbox.everything_in("run").contains("hunter22"));
    *counted.lock().unwrap() = 8;
    let retest = format!("retest run --url {}", main.url);
    sandbox.expect(0, &retest).prints(&["server of search was not asked"]);
    sandbox
        .expect(1, &format!("{retest} --workload w.toml"))
        .prints(&["server of search: tokenizer.fingerprint was"]);
    sandbox
        .expect(4, "run w.toml")
        .complains(&["server of search: tokenizer.fingerprint pinned 7 tokens found 8 tokens"]);
}

#[test]
fn a_records_own_model_and_limit_are_obeyed_on_request_and_the_swaps_are_counted() {
    let (server, sandbox) = (llama_swap(), Sandbox::new());
    let records = [
        json!({ "prompt": "x", "model": "a", "max_tokens": 5 }),
        json!({ "prompt": "y", "model": "b" }),
    ];
    sandbox.write("p.jsonl", records.map(|record| record.to_string()).join("\n"));
    let run = format!("run -u {} --prompts p.jsonl --calls 6 --osl 9", server.url);
    let summary = sandbox.summary_of(&format!("{run} --own-fields model,max_tokens {ONCE}"));
    let all: Vec<_> =
        server.requests().into_iter().filter(|one| one.path() == "/v1/chat/completions").collect();
    assert!(
        all.iter()
            .filter(|one| one.is_measured())
            .all(|one| one.body["max_tokens"] == if one.body["model"] == "a" { 5 } else { 9 })
    );
    let swaps = all
        .windows(2)
        .filter(|pair| pair[1].is_measured() && pair[0].body["model"] != pair[1].body["model"])
        .count() as f64;
    assert!(swaps >= 3.0 && number(&summary["swaps"]["count"]) == swaps, "{}", summary["swaps"]);
    assert!(number(&summary["swaps"]["loading_s"]) > 0.15 * swaps);
    assert_eq!(of_each(&summary["models"], "completed"), [3.0, 3.0]);

    let before = server.attempts().len();
    sandbox.expect(0, &format!("{run} --model a --warm 1 --out plain"));
    assert!(
        server.attempts()[before..]
            .iter()
            .all(|one| one.body["model"] == "a" && one.body["max_tokens"] == 9)
    );
    assert_eq!(sandbox.report("plain")["cold_start"]["method"], "unload");
}

#[test]
fn a_model_that_is_not_served_stops_the_run_before_any_load() {
    let (server, sandbox) = (Mock::answering(), Sandbox::new());
    let classes = "class = [{ name = 'chat', share = '99%' }, { name = 'code', share = '1%', model = 'coder' }]";
    sandbox.workload(&server.url, &format!("{classes}\nphase = [{{ burst = 1 }}]"));
    sandbox.expect(5, "run w.toml").complains(&[
        "w.toml:3",
        "the class `code`",
        "does not serve `coder`",
        "it serves tiny",
    ]);
    assert!(!server.got_load());
}

#[test]
fn a_timeout_shorter_than_a_swap_makes_a_storm_and_a_longer_one_cures_it() {
    let (sandbox, server) = (Sandbox::new(), shipped("servers/one-model-ollama.toml"));
    let flags =
        format!("--simulate {server} --policy swap-impatient --policy swap-patient --out runs");
    sandbox.expect(0, &format!("run {} {flags}", shipped("swap-storm.toml")));
    let [storm, cure] =
        ["impatient", "patient"].map(|arm| sandbox.report(&format!("runs/swap-{arm}")));
    let timely =
        |summary: &Value| number(&summary["warm"]["timely"]) / number(&summary["warm"]["calls"]);
    assert!(timely(&storm) < 0.5 && timely(&cure) > 0.95);
    assert_eq!(storm["swaps"]["unfinished"], storm["swaps"]["count"]);
    let finished = number(&cure["swaps"]["count"]);
    assert!(finished > 0.0 && (number(&cure["swaps"]["loading_s"]) - 20.0 * finished).abs() < 1e-3);
}
