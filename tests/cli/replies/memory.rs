//! Tests that many huge replies at once are bounded in total, and not only one by one.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::*;
use crate::harness::wait_until;

/// Together these streams hold over 128 MiB, and each is under the limit for one event.
const STREAMS: usize = 12;
const LINE_MIB: usize = 15;

/// Starts a server that leaves every stream in the midst of a huge line until all have got that far,
/// and then ends them. The prompt "small" gets an ordinary answer.
fn server_of_huge_lines(ending: &Latch) -> (Mock, Arc<AtomicUsize>) {
    let (ending, sent) = (ending.clone(), Arc::new(AtomicUsize::new(0)));
    let (counter, mebibyte) = (sent.clone(), "x".repeat(1 << 20));
    let server = Mock::start(move |attempt, reply| {
        if attempt.last_message() == "small" {
            return reply.answer();
        }
        reply.begin();
        reply.chunk(": ");
        (0..LINE_MIB).all(|_| reply.chunk(&mebibyte));
        counter.fetch_add(1, Ordering::SeqCst);
        ending.wait();
        reply.chunk("\n\n");
        reply.token("Hi");
        reply.finish(json!({}));
    });
    (server, sent)
}

#[test]
fn a_run_gives_up_the_replies_that_pass_the_total_and_says_why() {
    let (sandbox, ending) = (Sandbox::new(), Latch::default());
    let (server, sent) = server_of_huge_lines(&ending);
    let running = sandbox.spawn(&format!("run --url {} --burst {STREAMS} {ONCE}", server.url));
    running.wait_until("every line is sent", || sent.load(Ordering::SeqCst) == STREAMS);
    ending.open();
    running.expect(0).prints(&["over 128 MiB of memory"]);
    let outcomes = &sandbox.json("run/summary.json")["warm"]["outcomes"];
    let [completed, errors] = ["completed", "error"].map(|name| outcomes[name].as_u64().unwrap());
    assert!(completed > 0 && completed + errors == STREAMS as u64, "{outcomes}");
}

#[test]
fn the_gateway_refuses_the_replies_that_pass_the_total_and_serves_others_meanwhile() {
    let (sandbox, ending) = (Sandbox::new(), Latch::default());
    let (server, sent) = server_of_huge_lines(&ending);
    let gateway = Gateway::with(&sandbox, &server, "", "");
    let ask = |prompt, id| gateway.ask(prompt, &[&format!("x-request-id: {id}")]);
    let huge: Vec<_> = (0..STREAMS).map(|id| ask("huge", id)).collect();
    wait_until("every line is sent", || sent.load(Ordering::SeqCst) == STREAMS);
    assert_eq!(ask("small", 0).finish().status, 200);
    ending.open();
    let is_served = |heard: Heard| {
        let is_refused = heard.status == 502 && heard.body.contains("over 128 MiB of memory");
        assert!(heard.is_whole && (heard.status == 200 || is_refused), "{:.200}", heard.body);
        !is_refused
    };
    let served = huge.into_iter().map(Connection::finish).map(is_served).filter(|&is| is).count();
    assert!((1..STREAMS).contains(&served), "{served}");
    assert_eq!(ask("huge", STREAMS).finish().status, 200, "the memory did not come back");
}
