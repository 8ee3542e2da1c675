//! `serve`: the simulated server on a port, and a real one behind faults.

use std::net::TcpStream;

use serde_json::{Value, json};

use crate::gateway::{CHAT, Connection, Gateway, Latch, prompts, two_tokens};
use crate::harness::{ONCE, Sandbox, assert_says, number, wait_until, warning};

/// A token takes a second on it, so that a request stays open for as long as a test needs.
const SLOW_SERVER: &str = "kind = 'vllm'\nslots = 1\nstep = '1s'";

fn serve(sandbox: &Sandbox, server: &str, flags: &str) -> Gateway {
    sandbox.write("server.toml", server);
    Gateway::start_as(sandbox, "serve", &format!("--simulate server.toml {flags}"))
}

fn with_fault(sandbox: &Sandbox, source: &str, fault: &str) -> Gateway {
    sandbox.write("faults.toml", format!("fault = [{{ {fault} }}]"));
    Gateway::start_as(sandbox, "serve", &format!("{source} --faults faults.toml"))
}

fn post(server: &Gateway, route: &str, body: Value) -> Connection {
    Connection::send(&server.url, &format!("POST {route}"), &[], &body.to_string())
}

fn metric(server: &Gateway, name: &str) -> f64 {
    let text = server.get("/metrics").body;
    let line = text.lines().find(|line| line.starts_with(name)).unwrap_or_else(|| panic!("{text}"));
    line.rsplit(' ').next().unwrap().parse().unwrap()
}

#[test]
fn a_run_takes_each_kind_for_itself_gets_its_figures_and_is_labelled_as_simulated() {
    for kind in ["vllm", "llamacpp", "ollama"] {
        let sandbox = Sandbox::new();
        let server = serve(&sandbox, &format!("kind = '{kind}'\nslots = 2\nstep = '5ms'"), "");
        let load = "--model my-model --burst 6 --max-tokens 16 --warm 1 --out run";
        let summary = sandbox.summary_of(&format!("run --url {} {load}", server.url));
        let (pin, warm) = (sandbox.json("run/run.json")["pin"].take(), &summary["warm"]);
        assert_eq!(pin["runtime"]["server"]["value"], kind);
        assert_eq!([&warm["completed"], &warm["output_tokens"]], [6, 96], "{kind}");
        // The last two calls wait for two rounds of sixteen steps.
        assert!(number(&warm["queue_wait_ms"]["max"]) > 100.0, "{kind}: {warm:#}");
        assert_eq!(warm["peak_server_queue"].is_null(), kind == "ollama");
        assert!(summary["simulated"] == true && summary["complete"] == true, "{summary:#}");
        assert_says(summary["verdict"].as_str().unwrap(), &["Simulated:"]);
        assert_says(warning(&summary, "simulated_server"), &["no figure is a real server's"]);
        assert_eq!(warning(&summary, "broken_answers"), "");
    }
}

#[test]
fn requests_queue_show_in_the_metrics_and_leave_when_their_clients_hang_up() {
    let sandbox = Sandbox::new();
    let server = serve(&sandbox, SLOW_SERVER, "");
    let load = || {
        ["running", "waiting"].map(|state| metric(&server, &format!("vllm:num_requests_{state}")))
    };
    let first = server.ask("one", &[]).until("Simulated:");
    let others = ["two", "three"].map(|prompt| server.ask(prompt, &[]));
    wait_until("two requests wait", || load() == [1.0, 2.0]);
    drop(others);
    wait_until("the queue is empty", || load() == [1.0, 0.0]);
    drop(first);
    wait_until("the slot is free", || load() == [0.0, 0.0]);
    assert_eq!(metric(&server, "vllm:request_success_total"), 0.0);
}

#[test]
fn a_shared_opening_comes_from_the_cache_unless_it_is_salted_or_the_cache_was_emptied() {
    let sandbox = Sandbox::new();
    let server = serve(&sandbox, "kind = 'vllm'", "");
    let cached = |question: &str, salt: Option<&str>| {
        let messages = json!([{ "role": "system", "content": "rule ".repeat(400) }, { "role": "user", "content": question }]);
        let answer = post(
            &server,
            CHAT,
            json!({ "messages": messages, "max_tokens": 1, "cache_salt": salt }),
        )
        .finish();
        number(
            &serde_json::from_str::<Value>(&answer.body).unwrap()["usage"]["prompt_tokens_details"]
                ["cached_tokens"],
        )
    };
    assert_eq!(cached("a", None), 0.0);
    assert!((480.0..=504.0).contains(&cached("b", None)));
    assert_eq!(cached("b", Some("salt")), 0.0);
    post(&server, "/reset_prefix_cache", json!({})).finish();
    assert_eq!(cached("b", None), 0.0);
    assert_eq!(metric(&server, "vllm:generation_tokens_total"), 4.0);
}

#[test]
fn a_bad_request_gets_its_status_and_the_server_goes_on() {
    let sandbox = Sandbox::new();
    let server = serve(&sandbox, "kind = 'llamacpp'\nkv_tokens = 1000", "--max-body-mib 1");
    let cases = [
        (CHAT, "{".to_owned(), 400),
        (CHAT, r#"{"messages":7}"#.to_owned(), 400),
        (CHAT, "{}".to_owned(), 400),
        (CHAT, r#"{"messages":[],"max_tokens":1e300}"#.to_owned(), 400),
        (CHAT, " ".repeat(2 << 20), 413),
        ("/v1/embeddings", "{}".to_owned(), 400),
        ("/v1/audio/speech", r#"{"input":"a"}"#.to_owned(), 404),
        (CHAT, r#"{"messages":[],"max_tokens":1}"#.to_owned(), 200),
    ];
    for (route, body, status) in cases {
        let heard = Connection::send(&server.url, &format!("POST {route}"), &[], &body).finish();
        assert_eq!(heard.status, status, "{}", heard.body);
    }
}

#[test]
fn down_counts_from_the_first_inference_breaks_connections_and_refuses_new_ones_for_a_while() {
    let (sandbox, upstream) = (Sandbox::new(), two_tokens(&Latch::default()));
    sandbox.write("server.toml", SLOW_SERVER);
    for (name, source) in
        [("a", "--simulate server.toml".to_owned()), ("b", format!("--upstream {}", upstream.url))]
    {
        let server = with_fault(
            &sandbox,
            &format!("{source} --record {name}"),
            "kind = 'down', at = '300ms', duration = '2s'",
        );
        let connects = || TcpStream::connect(server.url.trim_start_matches("http://")).is_ok();
        assert_eq!(server.get("/v1/models").status, 200);
        crate::harness::pause(400);
        assert!(connects());
        assert!(!server.ask("one", &[]).finish().is_whole);
        wait_until("connections are refused", || !connects());
        wait_until("connections are taken again", connects);
        assert_eq!(server.get("/v1/models").status, 200);
        server.stop();
        let summary = sandbox.report(name);
        assert_eq!(
            [&summary["faults"][0]["lasted_s"], &summary["warm"]["outcomes"]["error"]],
            [2.0, 1.0]
        );
        assert_eq!(summary["simulated"], name == "a");
    }
}

#[test]
fn errors_never_reach_the_upstream_and_a_cut_answer_cannot_pass_for_a_whole_one() {
    let (sandbox, upstream) = (Sandbox::new(), two_tokens(&Latch::default()));
    for source in ["--simulate vllm".to_owned(), format!("--upstream {}", upstream.url)] {
        let errors =
            "kind = 'errors', at = '0s', duration = '1h', status = 429, retry_after = '7s'";
        let heard = with_fault(&sandbox, &source, errors).ask("never", &[]).finish();
        assert_eq!((heard.status, heard.headers["retry-after"].as_str()), (429, "7"));
        let server = with_fault(&sandbox, &source, "kind = 'cut', at = '0s', duration = '1h'");
        let heard = server.ask("now", &[]).finish();
        assert!(
            !heard.is_whole && heard.body.contains("content") && !heard.body.contains("[DONE]"),
            "{}",
            heard.body
        );
    }
    assert_eq!(prompts(&upstream), ["now"]);
}

#[test]
fn without_faults_the_upstreams_own_answers_and_routes_come_through() {
    let (sandbox, upstream) = (Sandbox::new(), two_tokens(&Latch::default()));
    let server = Gateway::start_as(&sandbox, "serve", &format!("--upstream {}", upstream.url));
    assert!(server.ask("now", &[]).finish().is_both_tokens());
    server.get("/metrics");
    let paths: Vec<_> =
        upstream.requests().iter().map(|request| request.path().to_owned()).collect();
    assert_eq!(paths, [CHAT, "/metrics"]);
}

#[test]
fn a_file_of_faults_that_cannot_be_played_is_refused() {
    let sandbox = Sandbox::new();
    let cases = [
        ("", "[[fault]] with its kind"),
        ("[[fault]]\nkind = 'restart'\nat = '1s'", "cannot cause a `restart`"),
        (
            "[[fault]]\nkind = 'down'\nat = '1s'\nduration = '9s'\n[[fault]]\nkind = 'cut'\nat = '2s'\nduration = '1s'",
            "faults.toml:5: two faults overlap",
        ),
    ];
    for (text, words) in cases {
        sandbox.write("faults.toml", text);
        sandbox
            .expect(2, "serve --upstream 127.0.0.1:1 --listen 0 --faults faults.toml")
            .complains(&[words]);
    }
}

#[test]
fn a_run_over_http_has_the_verdict_of_the_run_in_virtual_time() {
    let sandbox = Sandbox::new();
    let server = serve(&sandbox, "kind = 'llamacpp'\nslots = 4\nstep = '10ms'", "");
    let phases = "phase = [{ burst = 200 }, { rate = 40, duration = '8s' }]";
    sandbox.workload(&server.url, &format!("deadline = '1s'\ndrain = '1s'\nsampling = {{ max_tokens = 6, stream = false }}\n{phases}"));
    sandbox.write("storm.toml", "retry = [{ attempts = 3, timeout = '1s' }]");
    sandbox.write(
        "cure.toml",
        "retry = [{ timeout = '1s' }]\ngateway = { max_in_flight = 4, drop_late = true }",
    );
    for (policy, recovered) in [("cure", true), ("storm", false)] {
        for flags in ["--simulate server.toml", ""] {
            let summary =
                sandbox.summary_of(&format!("run w.toml --policy {policy}.toml {ONCE} {flags}"));
            assert_eq!(
                summary["recovery"]["recovered"], recovered,
                "{policy} {flags}: {}",
                summary["verdict"]
            );
            std::fs::remove_dir_all(sandbox.path("run")).unwrap();
        }
    }
}
