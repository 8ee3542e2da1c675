//! Tests `gateway --record`.

use super::*;
use crate::harness::{ONCE, assert_says, number, pause};

/// Starts a server that refuses the prompt "busy", hangs on "slow", echoes the API key on "denied",
/// and answers any other prompt.
fn moody() -> Mock {
    upstream(|request, reply| match request.last_message() {
        "busy" => reply.whole("503 Busy", ""),
        "slow" => reply.hang(),
        "denied" => reply.whole("401 No", format!("bad key {}", request.headers["authorization"])),
        _ => reply.say("private answer"),
    })
}

#[test]
fn the_report_shows_which_clients_retry_how_often_and_how_soon() {
    let (sandbox, server) = (Sandbox::new(), moody());
    let gateway =
        Gateway::start(&sandbox, &format!("--upstream {} --record run --deadline 1m", server.url));
    for hang_ups in 1..=3 {
        let waiting = gateway.ask("slow", &["user-agent: impatient/1"]);
        gateway.wait_for("in_flight", 1);
        pause(200);
        drop(waiting);
        gateway.wait_for(r#"attempts_total{class="normal",outcome="timed_out""#, hang_ups);
    }
    for _ in 0..2 {
        gateway.ask("busy", &["x-stormgauge-client: nightly"]).finish();
        pause(300);
    }
    for headers in [
        &["user-agent: calm"][..],
        &["user-agent: calm"],
        &["user-agent: echo", "x-request-id: 1"],
        &["user-agent: echo", "x-request-id: 1"],
    ] {
        gateway.ask("private question", headers).finish();
    }
    gateway.stop();

    let summary = sandbox.json("run/summary.json");
    let counts = ["calls", "attempts", "executions", "completed", "timely"]
        .map(|name| number(&summary["warm"][name]));
    assert_eq!((counts, &summary["complete"]), ([5.0, 9.0, 9.0, 3.0, 3.0], &json!(true)));
    let client = |name: &str| {
        summary["clients"].as_array().unwrap().iter().find(|one| one["name"] == name).unwrap()
    };
    let (impatient, nightly) = (client("impatient/1 at 127.0.0.1"), client("nightly"));
    assert_eq!([&impatient["most_attempts"], &impatient["retries"]["after_hang_up"]], [3, 2]);
    assert!(number(&impatient["hung_up_after_ms"]["p50"]) >= 200.0);
    assert!(
        nightly["retries"]["after_failure"] == 1
            && number(&nightly["retry_pause_ms"]["p50"]) >= 300.0
    );
    assert_eq!(
        [&client("calm at 127.0.0.1")["attempts"], &client("calm at 127.0.0.1")["retried_calls"]],
        [2, 0]
    );
    assert_eq!(client("echo at 127.0.0.1")["retries"]["after_answer"], 1);

    for format in ["table", "html"] {
        let report = sandbox.expect(0, &format!("report run --format {format}"));
        let text = report.stdout.replace("&quot;", "\"");
        assert_says(&text, &["3 of 4 clients retried; \"impatient/1", "nightly"]);
    }
    assert!(!sandbox.everything_in("run").contains("private"));
    sandbox.expect(1, "gate run --limit 'amplification < 1.2'");
}

#[test]
fn text_is_kept_on_request_and_credentials_never() {
    let (sandbox, server) = (Sandbox::new(), moody());
    let upstream = server.url.replace("//", "//u:s3cret1@");
    let gateway =
        Gateway::start(&sandbox, &format!("--upstream {upstream} --record run --store-text"));
    let key = "authorization: Bearer s3cret2";
    assert!(gateway.ask("denied", &[key]).finish().body.contains("s3cret2"));
    gateway.ask("private question with s3cret2 in it", &[key]).finish();
    Connection::send(
        &gateway.url,
        &format!("POST {CHAT}?key=s3cret3"),
        &["user-agent: s3cret3"],
        r#"{"messages":[{"content":"q"}]}"#,
    )
    .finish();
    gateway
        .ask(
            "true to ollama",
            &["authorization: Bearer ollama", "user-agent: ollama-python", "cookie: a=true"],
        )
        .finish();
    let all = [gateway.get("/metrics").body, gateway.stop(), sandbox.everything_in(".")].concat();
    assert_says(&all, &["private question with *** in it", "private answer", "bad key"]);
    assert!(
        !all.contains("s3cret") && all.contains("ollama-python") && all.contains("true to ollama")
    );
    let unkeyed =
        server.requests().into_iter().find(|request| request.target.contains("?key=")).unwrap();
    assert!(
        !unkeyed.headers.contains_key("authorization"),
        "the address's key was lent to a client"
    );
}

#[test]
fn a_recording_can_be_read_while_it_grows_and_after_a_kill() {
    let (sandbox, server) = (Sandbox::new(), moody());
    let gateway = Gateway::with(&sandbox, &server, "max_in_flight = 1", "--record run");
    assert_eq!(sandbox.report("run")["warm"]["calls"], 0);
    gateway.ask("q", &[]).finish();
    wait_until("the call is on the disk", || sandbox.report("run")["warm"]["completed"] == 1);
    drop(gateway);
    assert_eq!(sandbox.report("run")["ended"], "cut_off");
    sandbox
        .expect(2, &format!("gateway --upstream {} --listen 0 --record run", server.url))
        .complains(&["already holds a run"]);
}

#[test]
fn an_outage_is_on_record_while_it_happens_and_after_a_kill() {
    let (sandbox, server) = (Sandbox::new(), moody());
    let flags = format!("--upstream {} --record run --store-text", server.url);
    let gateway = Gateway::start(&sandbox, &flags);
    for id in (0..20).chain([0, 0]) {
        assert_eq!(gateway.ask("busy", &[&format!("x-request-id: {id}")]).finish().status, 503);
    }
    gateway.ask("good", &[]).finish();
    let _hanging = gateway.ask("slow", &[]);
    let counts = || {
        let warm = sandbox.report("run")["warm"].take();
        let outcomes = ["refused", "completed", "unfinished"].map(|name| &warm["outcomes"][name]);
        json!([warm["calls"], warm["attempts"], warm["executions"], outcomes])
    };
    wait_until("the last call is on the disk", || counts()[0] == 22);
    let expected = json!([22, 24, 23, [20, 1, 1]]);
    assert_eq!(counts(), expected);
    drop(gateway);
    assert_eq!(counts(), expected);
    sandbox.expect(0, "report run").prints(&["\" retried, and made", "of 22 calls completed"]);
    let csv = sandbox.expect(0, "report run --format csv").stdout;
    assert_eq!(csv.matches("busy").count(), 20, "a failed call keeps its prompt");
}

#[test]
fn a_call_that_failed_and_was_then_answered_is_on_record_once() {
    let (sandbox, is_back) = (Sandbox::new(), Latch::default());
    let answers = is_back.clone();
    let server = upstream(move |_, reply| match answers.is_open() {
        true => reply.answer(),
        false => reply.whole("503 Busy", ""),
    });
    let gateway = Gateway::start(&sandbox, &format!("--upstream {} --record run", server.url));
    let counts = || {
        let warm = sandbox.report("run")["warm"].take();
        ["calls", "attempts", "completed"].map(|name| number(&warm[name]))
    };
    gateway.ask("q", &[]).finish();
    is_back.open();
    gateway.ask("q", &[]).finish();
    wait_until("the answer is on the disk", || counts()[2] == 1.0);
    assert_eq!(counts(), [1.0, 2.0, 1.0]);
    gateway.stop();
    assert_eq!((counts(), sandbox.lines("run/calls.jsonl").len()), ([1.0, 2.0, 1.0], 1));
    assert!(!sandbox.path("run/open_calls.jsonl").exists());
}

#[test]
fn recorded_traffic_that_outgrows_a_run_calls_for_a_retest() {
    let (sandbox, server) = (Sandbox::new(), moody());
    sandbox.expect(0, "run --simulate vllm --rate 50 --calls 5 --out tested");
    let gateway = Gateway::start(&sandbox, &format!("--upstream {} --record today", server.url));
    let open: Vec<_> = (0..6).map(|_| gateway.ask("slow", &[])).collect();
    gateway.wait_for("in_flight", 6);
    drop(open);
    gateway.stop();
    sandbox.expect(1, "retest tested --traffic today").prints(&["no longer hold: concurrency."]);
}

#[test]
fn a_workload_replays_a_recording_and_sets_apart_the_calls_that_were_retried() {
    let (sandbox, server) = (Sandbox::new(), moody());
    let gateway =
        Gateway::start(&sandbox, &format!("--upstream {} --record seen --store-text", server.url));
    for prompt in ["first", "busy", "busy", "last"] {
        gateway.ask(prompt, &[]).finish();
    }
    gateway.stop();
    let other = Mock::answering();
    sandbox.write(
        "w.toml",
        format!("server.url = '{}'\nphase = [{{ trace = 'seen', concurrency = 1 }}]", other.url),
    );
    let ran = sandbox.expect(0, &format!("run w.toml --reuse cached {ONCE}"));
    let sent: Vec<_> = other.attempts().iter().map(|one| one.last_message().to_owned()).collect();
    assert_eq!(sent, ["first", "busy", "last"]);
    assert_eq!(sandbox.report("run")["marked"]["calls"], 1);
    ran.prints(&["retried when recorded 1 100%"]);
    sandbox.expect(2, "run --like seen").complains(&["`trace`"]);
}

#[test]
fn a_run_tells_the_gateway_its_classes() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    let classes =
        "class = [{ name = 'chat', share = '50%' }, { name = 'stapel-ü', share = '50%' }]";
    sandbox.workload(&server.url, &format!("{classes}\nphase = [{{ burst = 20 }}]"));
    let gateway = Gateway::with(&sandbox, &server, "", "--workload w.toml --record seen");
    let sent =
        sandbox.summary_of(&format!("run w.toml --via {} --recording seen {ONCE}", gateway.url));
    gateway.stop();
    let (seen, sent) = (sandbox.report("seen")["classes"].take(), &sent["classes"]);
    for class in ["chat", "stapel-ü"] {
        assert!(number(&seen[class]["calls"]) > 1.0, "{class}");
        assert_eq!(sent[class]["executions"], sent[class]["calls"]);
    }
}
