//! Tests the probe on scripted servers of two slots, which differ in what they do with abandoned work.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Condvar, Mutex};

use serde_json::json;

use crate::harness::{ONCE, Reply, Request, Sandbox, Setup, pause};

const SLOTS: u64 = 2;

#[derive(Clone, Copy)]
struct Script {
    headers: &'static str,
    drops_queued: bool,
    stops_unstreamed: bool,
    /// The first long answer ends after two tokens, as a model may choose.
    ends_one_early: bool,
}

fn serve(script: Script, request: &Request, reply: &mut Reply, has_ended_one: &AtomicBool) {
    let streams = request.body["stream"] == true;
    if script.drops_queued && reply.is_hung_up() {
        return;
    }
    let begin =
        |moment, reply: &mut Reply| (streams && script.headers == moment).then(|| reply.begin());
    begin("on_start", reply);
    pause(200);
    begin("with_first_token", reply);
    let asked = request.body["max_tokens"].as_u64().unwrap();
    let is_early = script.ends_one_early && asked > 100 && !has_ended_one.swap(true, SeqCst);
    for _ in 0..if is_early { 2 } else { asked } {
        if streams {
            reply.token("on");
        }
        if (streams || script.stops_unstreamed) && reply.is_hung_up() {
            return;
        }
        pause(6);
    }
    match streams {
        true => reply.finish(json!({})),
        false => reply.json(
            json!({ "choices": [{ "message": { "content": "on" }, "finish_reason": "length" }] }),
        ),
    }
}

fn probed(script: Script) -> [String; 3] {
    // Requests get a slot in the order of their tickets.
    let (tickets_and_ends, ended) = (Mutex::new([0, 0]), Condvar::new());
    let has_ended_one = AtomicBool::new(false);
    let server = Setup::routes(move |request, reply| {
        if !request.path().ends_with("/chat/completions") || request.body["model"] != "tiny" {
            return false;
        } else if request.body["stream"] == true && script.headers == "on_arrival" {
            reply.begin();
        }
        let mut counts = tickets_and_ends.lock().unwrap();
        counts[0] += 1;
        let ticket = counts[0];
        drop(ended.wait_while(counts, |counts| ticket > counts[1] + SLOTS).unwrap());
        serve(script, request, reply, &has_ended_one);
        tickets_and_ends.lock().unwrap()[1] += 1;
        ended.notify_all();
        true
    });
    let (sandbox, server) = (Sandbox::new(), server.answering());
    sandbox.workload(&server.url, "probe = true\nsampling.max_tokens = 1\nphase = [{ burst = 1 }]");
    sandbox.expect(0, &format!("run w.toml {ONCE}")).complains(&["The probe found"]);
    let events = sandbox.lines("run/events.jsonl");
    let found = events.iter().find(|event| event["event"] == "probed").unwrap();
    ["headers", "abandoned_queued", "abandoned_running"]
        .map(|key| found[key].as_str().unwrap_or("unknown").to_owned())
}

#[test]
fn the_probe_tells_servers_apart_by_what_they_do_and_not_by_their_kind() {
    let cases = [
        (("with_first_token", false, false), ["kept", "stopped_at_next_write"]),
        (("on_start", true, true), ["dropped", "stopped"]),
        (("on_arrival", false, true), ["kept", "stopped"]),
    ];
    std::thread::scope(|scope| {
        for ((headers, drops_queued, stops_unstreamed), [queued, running]) in cases {
            let ends_one_early = headers == "on_arrival";
            let script = Script { headers, drops_queued, stops_unstreamed, ends_one_early };
            scope.spawn(move || assert_eq!(probed(script), [headers, queued, running]));
        }
    });
}
