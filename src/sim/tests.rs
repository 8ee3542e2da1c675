//! The simulated server by itself. A batch takes 10 ms, and 1 ms more for each prompt token.

use std::path::Path;
use std::time::Duration;

use super::*;
use crate::input::Node;
use crate::terms::{Purpose, Random, Work};

const KINDS: [&str; 3] = ["vllm", "llamacpp", "ollama"];

fn order(execution: u64, prompt_tokens: u64, max_tokens: u64) -> SimRequest {
    SimRequest {
        execution,
        prompt_tokens,
        max_tokens,
        streams: true,
        cached_tokens: 0,
        parts: Vec::new(),
    }
}

/// The prompt opens with `shared` tokens that all such prompts have, and goes on with the text `own`.
fn cacheable(order: SimRequest, shared: u64, own: u64) -> SimRequest {
    let parts = vec![Part { key: u64::MAX, tokens: shared }, Part { key: own, tokens: 0 }];
    SimRequest { parts, ..order }
}

fn profile(kind: &str, settings: &str) -> ServerProfile {
    let speeds = "step = '10ms'\nprefill_tokens_per_s = 1000\ndecode_tokens_per_s = 1e12\nbatch_tokens = 100";
    let text = format!("kind = '{kind}'\n{speeds}\n{settings}");
    ServerProfile::read(&Node::from_toml(&text, Path::new("s.toml")).unwrap()).unwrap()
}

/// Sends all orders at 0, and hangs up on execution 0 at `hang_up_ms`.
fn play(
    kind: &str,
    settings: &str,
    orders: &[SimRequest],
    hang_up_ms: u64,
) -> (Vec<(u64, u64, SimReply)>, Work) {
    let hang_up = |order: &SimRequest| if order.execution == 0 { hang_up_ms } else { u64::MAX };
    let timed: Vec<_> = orders.iter().map(|order| (0, order.clone(), hang_up(order))).collect();
    play_timed(&profile(kind, settings), &timed, false)
}

/// Each order comes with the milliseconds at which it is sent, and hung up on.
fn play_timed(
    model: &ServerProfile,
    orders: &[(u64, SimRequest, u64)],
    sends_every_token: bool,
) -> (Vec<(u64, u64, SimReply)>, Work) {
    let mut server = SimServer::new(model, Vec::new(), None, sends_every_token);
    let of_order =
        |(index, &(sent, _, hung_up)): (usize, &(u64, _, u64))| [(sent, index), (hung_up, index)];
    let mut deeds: Vec<_> = orders.iter().enumerate().flat_map(of_order).collect();
    let (mut heard, mut tickets) = (Vec::new(), vec![None; orders.len()]);
    deeds.sort_by(|a, b| b.cmp(a));
    loop {
        let next_deed = deeds.last().map_or(Duration::MAX, |&(at, _)| Duration::from_millis(at));
        let now = server.next_wake().map_or(next_deed, |wake| wake.min(next_deed));
        if now >= Duration::from_millis(u64::MAX) {
            return (heard, server.finish().0);
        } else if now < next_deed {
            server.wake(now, next_deed);
        } else if let Some((_, index)) = deeds.pop() {
            match tickets[index] {
                None => tickets[index] = Some(server.send(now, orders[index].1.clone())),
                Some(ticket) => _ = server.hang_up(now, ticket),
            }
        }
        let replies = server.replies.drain(..);
        heard.extend(replies.map(|(execution, said)| (now.as_millis() as u64, execution, said)));
    }
}

fn ends(heard: &[(u64, u64, SimReply)]) -> Vec<(u64, u64)> {
    heard
        .iter()
        .filter(|one| matches!(one.2, SimReply::Done(_)))
        .map(|&(at, execution, _)| (execution, at))
        .collect()
}

#[test]
fn prompts_are_computed_in_batches_and_slots_decode_together() {
    let orders = [order(0, 150, 3), order(1, 50, 3), order(2, 10, 1)];
    let (heard, work) = play("llamacpp", "slots = 2", &orders, u64::MAX);
    assert_eq!(ends(&heard), [(0, 240), (1, 240), (2, 260)]);
    assert_eq!((work.prompt_tokens, work.aborted_prompt_tokens), (210, 0));
}

#[test]
fn only_vllm_sends_headers_before_the_first_token() {
    let headers = KINDS.map(|kind| play(kind, "", &[order(0, 90, 2)], u64::MAX).0[0]);
    assert_eq!(headers, [0, 100, 100].map(|at| (at, 0, SimReply::Headers)));
}

#[test]
fn each_server_notices_a_disconnect_in_its_own_way() {
    let aborted = |orders: &[SimRequest], at| {
        KINDS.map(|kind| play(kind, "slots = 1", orders, at).1.aborted_prompt_tokens)
    };
    // In the queue behind a stream, in prefill, and in the queue behind a second of silence.
    assert_eq!(aborted(&[order(1, 10, 50), order(0, 500, 50)], 100), [0, 500, 0]);
    assert_eq!(aborted(&[order(0, 500, 50)], 150), [200, 500, 500]);
    assert_eq!(aborted(&[order(1, 2000, 1), order(0, 500, 50)], 100), [0, 0, 0]);

    let next_ends = |streams| {
        let orders = [SimRequest { streams, ..order(0, 10, 200) }, order(1, 10, 1)];
        KINDS.map(|kind| ends(&play(kind, "slots = 1", &orders, 95).0).last().unwrap().1)
    };
    assert_eq!([next_ends(true), next_ends(false)], [[120, 120, 120], [120, 2030, 120]]);
}

#[test]
fn the_file_and_not_the_kind_decides_what_becomes_of_abandoned_work() {
    let aborted = |kind, settings: &str, orders: &[SimRequest]| {
        play(kind, &format!("slots = 1\n{settings}"), orders, 150).1.aborted_prompt_tokens
    };
    let queued = [order(1, 10, 50), order(0, 500, 50)];
    assert_eq!(aborted("llamacpp", "abandoned_queued = 'dropped'", &queued), 0);
    assert_eq!(aborted("vllm", "abandoned_queued = 'kept'", &queued), 100);
    assert_eq!(aborted("llamacpp", "abandoned_running = 'stopped'", &queued[1..]), 200);

    let behind = [order(0, 10, 50), order(1, 10, 1)];
    let finishing = play("vllm", "slots = 1\nabandoned_running = 'finished'", &behind, 95).0;
    assert_eq!(ends(&finishing), [(0, 510), (1, 530)]);
    let started = play("llamacpp", "slots = 1\nheaders = 'on_start'", &behind, u64::MAX).0;
    assert!(started.contains(&(510, 1, SimReply::Headers)), "{started:?}");
}

#[test]
fn a_cached_prefix_is_not_computed_again_and_vllm_reuses_only_whole_blocks() {
    let orders = [0, 1].map(|execution| cacheable(order(execution, 100, 1), 60, execution));
    let computed = |kind, settings| play(kind, settings, &orders, u64::MAX).1.prompt_tokens;
    assert_eq!([computed("llamacpp", "slots = 1"), computed("vllm", "slots = 1")], [140, 152]);
    assert_eq!(computed("vllm", "slots = 1\nprefix_cache = false"), 200);
}

#[test]
fn requests_that_share_a_prefix_share_its_room_in_vllms_kv_cache() {
    let orders: Vec<_> =
        (0..8).map(|execution| cacheable(order(execution, 810, 40), 800, execution)).collect();
    let last_first_token = |settings| {
        let heard = play("vllm", settings, &orders, u64::MAX).0;
        heard.iter().find(|one| (one.1, one.2) == (7, SimReply::Token)).unwrap().0
    };
    // Apart, no two of the prompts would fit.
    assert_eq!(last_first_token("kv_tokens = 1400"), last_first_token("kv_tokens = 1000000"));
    assert!(last_first_token("kv_tokens = 1400\nprefix_cache = false") > 8000);
}

#[test]
fn a_retry_resumes_an_aborted_prefill_unless_other_requests_needed_its_room() {
    let computed = |settings| {
        let attempt = |execution| cacheable(order(execution, 1000, 1), 0, 7);
        let other = cacheable(order(1, 1000, 1), 0, 8);
        let orders = [(0, attempt(0), 400), (1000, other, u64::MAX), (3000, attempt(2), u64::MAX)];
        play_timed(&profile("vllm", settings), &orders, false).1.prompt_tokens
    };
    assert_eq!([computed("kv_tokens = 5000"), computed("kv_tokens = 1008")], [2000, 2400]);
}

#[test]
fn llamacpp_keeps_a_prompt_in_each_slot_and_further_ones_in_ram() {
    let computed = |settings, texts: [u64; 4]| {
        let orders: Vec<_> =
            (0..).zip(texts).map(|(n, text)| cacheable(order(n, 100, 1), 0, text)).collect();
        let timed: Vec<_> =
            (0..).step_by(1000).zip(orders).map(|(at, one)| (at, one, u64::MAX)).collect();
        play_timed(&profile("llamacpp", settings), &timed, false).1.prompt_tokens
    };
    assert_eq!(computed("slots = 2\nram_cache_tokens = 0", [1, 2, 1, 2]), 202);
    assert_eq!(computed("slots = 2\nram_cache_tokens = 0", [1, 2, 3, 1]), 400);
    assert_eq!(computed("slots = 2", [1, 2, 3, 1]), 301);
}

#[test]
fn engines_work_side_by_side_and_a_long_queue_slows_a_server() {
    let orders: Vec<_> = (0..4).map(|execution| order(execution, 100, 1)).collect();
    let last_end = |settings| ends(&play("vllm", settings, &orders, u64::MAX).0)[3].1;
    assert_eq!([last_end("slots = 4"), last_end("slots = 4\nengines = 2")], [440, 220]);
    // The batches have 3, 2, 1 and 0 requests waiting beside them.
    assert_eq!(
        last_end("queue_doubles_at = 1"),
        (110.0 * (4.0 + 3f64.sqrt() + 2f64.sqrt() + 1.0)) as u64
    );
    assert_eq!(last_end("delay = '25ms'"), 465);
}

#[test]
fn doing_many_batches_at_once_changes_no_answer() {
    for seed in 0..300 {
        let mut random = Random::new(seed, Purpose::Tasks, [0, 0]);
        let mut draw = |most| random.between([0, most]);
        let settings = format!(
            "slots = {}\nkv_tokens = {}\ndelay = '{}ms'",
            draw(7) + 1,
            draw(900) + 400,
            draw(3)
        );
        let model = ServerProfile {
            decode_tokens_per_s: 700.0,
            decode_doubles_at: Some(300.0),
            ..profile(KINDS[draw(2) as usize], &settings)
        };
        let timed = |execution| {
            let (sent, request) = (draw(5000), order(execution, draw(250) + 1, draw(120) + 1));
            (sent, cacheable(request, 40, draw(10)), sent + 1 + draw(6000))
        };
        let orders: Vec<_> = (0..25).map(timed).collect();
        let [at_once, one_by_one] = [false, true].map(|sends_every_token| {
            let (mut heard, work) = play_timed(&model, &orders, sends_every_token);
            heard.retain(|one| one.2 != SimReply::Token);
            (heard, work.prompt_tokens, work.aborted_prompt_tokens)
        });
        assert_eq!(at_once, one_by_one, "seed {seed}");
    }
}

#[test]
fn a_queue_cap_refuses_and_a_full_kv_cache_preempts_on_vllm_and_fails_elsewhere() {
    let orders = [order(0, 40, 50), order(1, 40, 50)];
    let failures = |heard: &[(u64, u64, SimReply)]| {
        heard
            .iter()
            .filter_map(|one| {
                if let SimReply::Failed { status, .. } = one.2 { Some(status) } else { None }
            })
            .collect::<Vec<_>>()
    };
    assert_eq!(failures(&play("vllm", "max_requests = 1", &orders, u64::MAX).0), [503]);
    assert_eq!(failures(&play("llamacpp", "kv_tokens = 100", &orders, u64::MAX).0), [500, 500]);
    let (heard, work) = play("vllm", "kv_tokens = 100", &orders, u64::MAX);
    assert!(
        ends(&heard).len() == 2 && work.prompt_tokens > 120,
        "the second prompt is computed twice"
    );
}

#[test]
fn a_task_can_own_the_server() {
    let server = SimServer::new(&ServerProfile::named("vllm").unwrap(), Vec::new(), None, true);
    let serve = |mut server: SimServer| {
        server.send(Duration::ZERO, order(7, 1, 1));
        server.replies.pop_front()
    };
    let first = std::thread::spawn(move || serve(server)).join().unwrap();
    assert_eq!(first, Some((7, SimReply::Headers)));
}
