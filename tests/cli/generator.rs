//! Problems in the load generator are never blamed on the server, and lose no records.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Barrier};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::gateway::Latch;
use crate::harness::{Mock, ONCE, Sandbox, assert_says, number, pause, warning};

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "only Linux tells when a packet arrived")]
fn an_answer_is_timed_as_it_arrived_though_it_is_read_late_and_the_stall_is_told() {
    let server = Mock::start(|_, reply| {
        pause(700);
        reply.answer();
    });
    let sandbox = Sandbox::new();
    let running = sandbox.spawn(&format!("run --url {} --burst 1 {ONCE}", server.url));
    running.wait_until("the call is open", || server.attempts().len() == 1);
    running.signal(Signal::STOP);
    pause(4000);
    running.signal(Signal::CONT);
    running.expect(0).prints(&["p99 event-loop delay"]);

    let summary = sandbox.json("run/summary.json");
    assert!((700.0..3000.0).contains(&number(&summary["warm"]["ttft_ms"]["max"])), "{summary:#}");
    assert!(number(&summary["generator"]["loop_delay_ms"]["max"]) > 3000.0);
    assert_says(warning(&summary, "generator_bound"), &["bottleneck", "event loop ran late"]);
    sandbox.expect(3, "gate run --limit 'failed < 1%'").prints(&["generator fell behind"]);
}

#[test]
fn a_first_token_that_piled_up_with_the_next_during_a_stall_is_counted_and_no_other() {
    let [is_stopped, has_sent] = [(); 2].map(|()| Latch::default());
    let (stopped, sent) = (is_stopped.clone(), has_sent.clone());
    // The first call gets both of its tokens during the stall. The second call gets only one.
    let server = Mock::start(move |request, reply| {
        reply.begin();
        stopped.wait();
        reply.token("one");
        pause(if request.number == 0 { 300 } else { 4000 });
        reply.token("two");
        reply.finish(json!({}));
        sent.open();
    });
    let sandbox = Sandbox::new();
    let running = sandbox.spawn(&format!("run --url {} --burst 2 {ONCE}", server.url));
    running.wait_until("both calls are open", || server.attempts().len() == 2);
    running.signal(Signal::STOP);
    pause(100);
    is_stopped.open();
    has_sent.wait();
    running.signal(Signal::CONT);
    running.expect(0);

    let summary = sandbox.json("run/summary.json");
    assert_eq!(summary["generator"]["late_first_tokens"], 1);
    assert_says(warning(&summary, "late_reads"), &["1 answer", "decode time too short"]);
}

#[test]
fn a_saturated_generator_cannot_pass_the_gate_however_punctual() {
    let (sandbox, server) = (
        Sandbox::new(),
        Mock::start(|_, reply| {
            pause(2500);
            reply.answer();
        }),
    );
    let summary = sandbox.summary_of(&format!("run --url {} --burst 1 {ONCE}", server.url));
    assert!(number(&summary["generator"]["busiest_loop_pct"]) < 50.0, "waiting takes no CPU");
    sandbox.expect(0, "gate run --limit 'failed < 1%'");

    let busier = sandbox.lines("run/events.jsonl").into_iter().map(|mut event| {
        if event["event"] == "effort" {
            event["busiest_loop_pct"] = 99.into();
        }
        format!("{event}\n")
    });
    sandbox.write("run/events.jsonl", busier.collect::<String>());
    sandbox.expect(3, "gate run --limit 'failed < 1%'").prints(&["bottleneck", "99% busy"]);
}

#[test]
fn a_burst_is_all_open_at_once_on_several_cores_and_its_spread_is_told() {
    let all_open = Arc::new(Barrier::new(600));
    let server = Mock::start(move |_, reply| {
        all_open.wait();
        reply.answer();
    });
    let mut sandbox = Sandbox::new();
    sandbox.prelude = "ulimit -n 700";
    let ran = sandbox.expect(0, &format!("run --url {} --burst 600 {ONCE}", server.url));
    ran.prints(&["phase load were all sent within"]);
    let summary = sandbox.json("run/summary.json");
    let (own, cores) = (&summary["generator"], std::thread::available_parallelism().unwrap().get());
    assert_eq!([&summary["warm"]["completed"], &own["peak_connections"]], [600, 600]);
    assert_eq!(own["loops"], cores.min(3));
    assert_says(warning(&summary, "generator_limits"), &["600 of its 700 open files"]);
}

#[test]
fn calls_that_follow_each_other_share_a_connection() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    let flags = "--rate 4 --calls 8 --arrivals even";
    let summary = sandbox.summary_of(&format!("run --url {} {flags} {ONCE}", server.url));
    assert!((1.0..=3.0).contains(&number(&summary["generator"]["peak_ports"])), "{summary:#}");
}

#[test]
fn a_refusal_that_comes_before_the_request_is_out_is_heard() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let via = format!("http://{}", proxy.local_addr().unwrap());
    std::thread::spawn(move || {
        let refuse = |mut client: std::net::TcpStream| {
            client.read_exact(&mut [0; 100]).unwrap();
            client.write_all(b"HTTP/1.1 413 No\r\ncontent-length: 7\r\n\r\ntoo big").unwrap();
            client
        };
        // The sockets stay open and unread, so the client cannot finish writing its request.
        let _held: Vec<_> = proxy.incoming().flatten().map(refuse).collect();
    });
    sandbox.write("p.jsonl", json!({ "prompt": "word ".repeat(2_000_000) }).to_string());
    let run = format!("run --url {} --via {via} --prompts p.jsonl --burst 1 {ONCE}", server.url);
    sandbox.expect(5, &run).complains(&["HTTP 413 too big"]);
}

#[test]
fn running_out_of_files_stops_the_run_and_is_no_error_of_the_servers() {
    let server =
        Mock::start(|one, reply| if one.number < 20 { reply.answer() } else { reply.hang() });
    let mut sandbox = Sandbox::new();
    sandbox.prelude = "ulimit -n 80";
    let ran =
        sandbox.expect(5, &format!("run --url {} --rate 100 --calls 5000 {ONCE}", server.url));
    ran.complains(&["this machine could not open another connection", "ulimit -n"]);
    let summary = sandbox.report("run");
    assert_eq!(summary, sandbox.json("run/summary.json"));
    let outcomes = &summary["warm"]["outcomes"];
    assert_eq!([&outcomes["completed"], &outcomes["error"]], [20, 0]);
    assert_eq!(summary["complete"], false);
}

#[test]
fn a_disk_that_takes_no_more_stops_the_load_and_keeps_the_records_so_far() {
    let (mut sandbox, server) = (Sandbox::new(), Mock::answering());
    // Files are limited to 100 blocks. A write past that limit fails, as it would on a full disk.
    sandbox.prelude = "ulimit -f 100";
    let ran =
        sandbox.expect(5, &format!("run --url {} --rate 100 --calls 5000 {ONCE}", server.url));
    ran.complains(&["cannot write run", "free space"]);
    assert!(server.attempts().len() < 1000);

    sandbox.prelude = "";
    let (summary, lines) =
        (sandbox.report("run"), sandbox.read("run/calls.jsonl").matches('\n').count());
    assert!(lines > 10 && summary["complete"] == false);
    assert!(summary["warm"]["completed"].as_u64().unwrap() >= lines as u64 - 2);
    sandbox.expect(3, "gate run --limit 'failed < 50%'");
}

#[test]
fn a_report_that_did_not_fit_on_the_disk_is_not_called_saved() {
    let (mut sandbox, server) = (Sandbox::new(), Mock::answering());
    sandbox.prelude = "ulimit -f 20";
    let ran = sandbox.expect(5, &format!("run --url {} --calls 2 {ONCE}", server.url));
    ran.complains(&["cannot write run/", "free space"]);
    assert!(!ran.stderr.contains("Saved in"), "{}", ran.stderr);
    assert_eq!(sandbox.lines("run/calls.jsonl").len(), 2);
}

#[test]
fn a_wall_clock_that_jumps_changes_no_figure() {
    let sandbox = Sandbox::new();
    let clock = sandbox.path("clock");
    sandbox.write("clock", "+0");
    let server = Mock::start(move |request, reply| {
        pause(100);
        let offset = ["+0", "+1h", "-1d", "+0.09", "-0.09"][request.number % 5];
        std::fs::write(clock.with_extension("new"), offset).unwrap();
        std::fs::rename(clock.with_extension("new"), &clock).unwrap();
        reply.answer();
    });
    let faked = "FAKETIME_TIMESTAMP_FILE=clock FAKETIME_NO_CACHE=1 \
                 faketime -m --exclude-monotonic -f +0 env -u FAKETIME";
    sandbox.shell(&format!("{faked} \"$0\" run --url {} --calls 12 {ONCE}", server.url));
    let ahead = sandbox.shell(&format!("echo $(($({faked} date +%s) - $(date +%s)))"));
    assert!(ahead.trim().parse::<i64>().unwrap() > 3500, "the clock did jump");

    let warm: Value = sandbox.json("run/summary.json")["warm"].take();
    assert!(warm["completed"] == 12 && (1.2..60.0).contains(&number(&warm["span_s"])));
    for call in sandbox.lines("run/calls.jsonl") {
        assert!((100_000.0..30e6).contains(&number(&call["figures"]["ttft_us"])), "{call}");
    }
}
