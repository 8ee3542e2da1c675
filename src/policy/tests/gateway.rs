//! Tests the gateway's mechanisms, one at a time.

use super::*;
use crate::terms::Priority;

fn starts(histories: &[CallHistory]) -> Vec<Option<u64>> {
    histories.iter().map(|history| history.executions.first().map(|&(start, _)| start)).collect()
}

fn sheds(histories: &[CallHistory]) -> Vec<Option<Shed>> {
    histories.iter().map(|history| history.served[0].shed).collect()
}

/// Plays calls that arrive 10 ms apart, and that each take the server 1 s.
fn in_a_row(calls: u32, settings: &str, gateway: &str) -> Vec<CallHistory> {
    let phase =
        format!("{settings}\nphase = [{{ rate = 100, calls = {calls}, arrivals = 'even' }}]");
    play_all(&phase, &format!("gateway = {{ {gateway} }}"), |_| (1000, OK))
}

#[test]
fn an_execution_outlives_its_client_for_as_long_as_cancel_says() {
    let ends = ["immediate", "2s", "never"].map(|cancel| {
        let rules = format!("retry = [{{ timeout = '1s' }}]\ngateway.cancel = '{cancel}'");
        lone(&rules, |_| (9000, OK)).executions[0].1
    });
    assert_eq!(ends, [1000, 3000, 9000]);
}

#[test]
fn a_retry_attaches_within_the_grace_or_fetches_a_kept_answer_and_otherwise_starts_anew() {
    let run = |takes, gateway: &str| {
        let layer = "retry = [{ attempts = 2, timeout = '2s', backoff.base = '1s' }]";
        let history =
            lone(&format!("{layer}\ngateway = {{ coalesce = true, {gateway} }}"), |_| (takes, OK));
        (history.executions.len(), history.end.unwrap())
    };
    assert_eq!(run(4000, "cancel = '1s'"), (1, (4000, Outcome::Completed)));
    assert_eq!(run(4000, "cancel = '999ms'"), (2, (5000, Outcome::TimedOut)));
    assert_eq!(run(2500, "cancel = 'never'"), (1, (3000, Outcome::Completed)));
    assert_eq!(
        run(2500, "cancel = 'never', keep_answer = '100ms'"),
        (2, (5000, Outcome::TimedOut))
    );
}

#[test]
fn a_failure_is_not_replayed() {
    let rules = "retry = [{ attempts = 2 }]\ngateway.coalesce = true";
    let history = lone(rules, |received| (10, if received.number == 1 { status(500) } else { OK }));
    assert_eq!((history.executions.len(), history.end), (2, Some((20, Outcome::Completed))));
}

#[test]
fn identical_requests_share_an_execution_only_within_the_window() {
    let executions = |window| {
        let histories = in_a_row(
            2 * PROMPTS as u32,
            "repeats.cold = 0",
            &format!("coalesce_identical = '{window}'"),
        );
        assert!(histories.iter().all(|history| history.closes == [Outcome::Completed]));
        histories.iter().map(|history| history.executions.len()).sum::<usize>()
    };
    assert_eq!([executions("500ms"), executions("5ms")], [PROMPTS, 2 * PROMPTS]);
}

#[test]
fn it_holds_its_headers_until_the_first_token_so_an_sdk_still_retries() {
    let attempts = |gateway| {
        lone(&format!("retry = [{{ preset = 'openai-python' }}]\n{gateway}"), |_| {
            headers_then((5, status(503)))
        })
        .sends
        .len()
    };
    assert_eq!([attempts(""), attempts("[gateway]")], [1, 3]);
}

#[test]
fn as_the_owner_it_retries_until_the_first_token_and_tells_an_sdk_not_to() {
    let rules = "owner = 'gateway'\nretry = [{ preset = 'openai-python', controlled = false }]\ngateway.retry.attempts = 4";
    let counts = |script: Script| {
        let history = lone(rules, |_| script.clone());
        (history.sends.len(), history.executions.len())
    };
    assert_eq!(counts(headers_then((5, status(503)))), (1, 4));
    assert_eq!(counts((5, Ending::ConnectionFailed).into()), (1, 4));
    assert_eq!(counts(streaming(50, (200, Ending::BrokenStream))), (1, 1));
}

#[test]
fn a_full_queue_refuses_the_call_that_would_be_served_last() {
    let full = Some(Shed::QueueFull);
    for limits in
        ["max_in_flight = 1, max_queue = 2", "max_in_flight_tokens = 199, max_queue_tokens = 200"]
    {
        let oldest_first = in_a_row(5, "", limits);
        assert_eq!(starts(&oldest_first), [Some(0), Some(1000), Some(2000), None, None]);
        assert_eq!(
            (sheds(&oldest_first)[3], oldest_first[3].end),
            (full, Some((30, Outcome::Refused)))
        );
        let newest_first = in_a_row(5, "", &format!("{limits}, order = 'newest-first'"));
        assert_eq!(starts(&newest_first), [Some(0), None, None, Some(2000), Some(1000)]);
    }
    assert_eq!(starts(&in_a_row(2, "", "max_in_flight_tokens = 10")), [Some(0), Some(1000)]);
}

#[test]
fn refused_clients_are_told_different_times_to_come_back() {
    let rules = "retry = [{ attempts = 2 }]\ngateway = { max_in_flight = 1, max_queue = 0, retry_hint = '10s' }";
    let histories = play_all("phase = [{ burst = 200 }]", rules, |_| (1, OK));
    let seconds: BTreeSet<_> =
        histories[1..].iter().map(|history| history.sends[1] / 1000).collect();
    assert_eq!(seconds, (10..20).collect());
}

#[test]
fn waiting_work_is_dropped_when_it_has_waited_too_long_or_can_no_longer_be_on_time() {
    let waited = in_a_row(4, "", "max_in_flight = 1, max_queue_wait = '1500ms'");
    assert_eq!(sheds(&waited), [None, None, Some(Shed::WaitTooLong), Some(Shed::WaitTooLong)]);
    assert_eq!(waited[2].end, Some((1520, Outcome::Refused)));

    // The first call teaches the gateway how long a call takes.
    let phases = "deadline = '3500ms'\nphase = [{ burst = 1, duration = '2s' }, { burst = 6 }]";
    let histories =
        play_all(phases, "gateway = { max_in_flight = 1, drop_late = true }", |_| (1000, OK));
    let ends: Vec<_> = histories[1..].iter().map(|history| history.end.unwrap().0 - 2000).collect();
    assert_eq!(ends, [1000, 2000, 3000, 2400, 0, 0]);
    assert_eq!(sheds(&histories)[4..], [Some(Shed::TooLate); 3]);
}

#[test]
fn backpressure_holds_senders_up_to_its_own_limit_and_lets_go_of_those_who_leave() {
    let limits = "max_in_flight = 1, max_queue = 0, backpressure = ['normal']";
    let histories = in_a_row(4, "", &format!("{limits}, max_held = 2"));
    assert_eq!(starts(&histories), [Some(0), Some(1000), Some(2000), None]);
    let rules =
        format!("retry = [{{ timeout = '500ms' }}]\ngateway = {{ {limits}, cancel = 'never' }}");
    assert_eq!(
        starts(&play_all("phase = [{ burst = 2 }]", &rules, |_| (1000, OK))),
        [Some(0), None]
    );
}

const CLASSES: &str = "class = [
    { name = 'a', share = '30%', priority = 'critical' },
    { name = 'b', share = '30%' },
    { name = 'c', share = '40%', priority = 'best-effort' },
]";

#[test]
fn the_highest_priority_is_served_first_and_the_lowest_shed_first() {
    let mut histories = in_a_row(30, CLASSES, "max_in_flight = 1, max_queue = 14").split_off(1);
    histories.sort_by_key(|history| {
        history.executions.first().map_or((NEVER, history.class), |&(start, _)| (start, 0))
    });
    assert!(histories.is_sorted_by_key(|history| history.class), "{histories:?}");
    assert_eq!(sheds(&histories).iter().flatten().count(), 15);
}

#[test]
fn best_effort_work_leaves_the_headroom_free() {
    let histories = in_a_row(
        12,
        &CLASSES.replace("30%", "0.001%").replace("40%", "100%"),
        "max_in_flight = 8, headroom = 5",
    );
    let seconds: Vec<_> = starts(&histories).iter().map(|start| start.unwrap() / 1000).collect();
    assert_eq!(seconds, [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]);
}

#[test]
fn the_token_bucket_lets_a_burst_through_and_then_paces() {
    let histories =
        in_a_row(5, "sampling.max_tokens = 100", "token_rate = { per_second = 100, burst = 400 }");
    assert_eq!(starts(&histories), [0, 10, 2000, 4000, 6000].map(Some));
}

#[test]
fn an_open_breaker_refuses_then_probes_with_one_call_and_closes_on_its_success() {
    let rules = "gateway.breaker = { error_rate = '50%', min_calls = 3, open_for = '2500ms' }";
    let phase = "phase = [{ rate = 1, calls = 12, arrivals = 'even' }]";
    let histories =
        play_all(
            phase,
            rules,
            |received| if received.call < 6 { (10, status(500)) } else { (1500, OK) },
        );
    let passed: Vec<_> =
        starts(&histories).into_iter().flatten().map(|start| start / 1000).collect();
    assert_eq!(passed, [0, 1, 2, 5, 8, 10, 11]);
    assert!(
        play_all(phase, rules, |_| (10, status(400)))
            .iter()
            .all(|history| history.executions.len() == 1)
    );
}

#[test]
fn one_early_sign_or_two_brief_ones_do_not_open_the_breaker() {
    let refused = |signs: &str| {
        let rules = format!("gateway.breaker = {{ {signs} }}");
        let histories =
            play_all("phase = [{ rate = 10, duration = '8s', arrivals = 'even' }]", &rules, |_| {
                (9000, OK)
            });
        histories
            .iter()
            .find(|history| history.executions.is_empty())
            .map(|history| history.planned)
    };
    assert_eq!(refused("queue_depth = 5, ttft = '1950ms', hold = '3s'"), Some(5000));
    assert_eq!(refused("queue_depth = 5, ttft = '1950ms', hold = '7s'"), None);
    assert_eq!(refused("queue_depth = 5, ttft = '1m', hold = '3s'"), None);
}

#[test]
fn a_probe_that_is_lost_does_not_keep_the_breaker_open() {
    let rules = "gateway.breaker = { error_rate = '50%', min_calls = 1, open_for = '1500ms' }";
    let script = [(10, status(500)), (10, OK), (NEVER, OK), (10, OK)];
    let phase = "phase = [{ rate = 1, calls = 6, arrivals = 'even' }]";
    let histories = play_all(phase, rules, |received| script[(received.call as usize).min(3)]);
    assert_eq!(starts(&histories), [Some(0), None, Some(2000), None, Some(4000), Some(5000)]);
}

#[test]
fn it_does_not_retry_for_nobody_or_through_an_open_breaker() {
    let executions = |more: &str| {
        let rules = format!("gateway.cancel = 'never'\ngateway.retry.attempts = 5\n{more}");
        lone(&rules, |_| (1000, status(500))).executions.len()
    };
    let (leaves, opens) = (
        "retry = [{ timeout = '1500ms' }]",
        "gateway.breaker = { error_rate = '50%', min_calls = 3 }",
    );
    assert_eq!(["", leaves, opens].map(executions), [5, 2, 3]);
}

#[test]
fn aimd_starts_high_enough_for_best_effort_work_to_get_past_the_headroom() {
    let batch = "class = [{ name = 'c', share = '100%', priority = 'best-effort' }]";
    assert_eq!(
        starts(&in_a_row(1, batch, "max_in_flight = 8, headroom = 5, aimd.target = '9s'")),
        [Some(0)]
    );
}

#[test]
fn an_undelivered_execution_tries_each_replica_once_and_those_that_refused_get_no_more() {
    let dice = schedule("phase = [{ burst = 1 }]", 1).dice(WARM);
    let mut gateway = Gateway::new(None, false, Router::all_serving(3), dice);
    let execute = |gateway: &mut Gateway<()>, id| {
        let demand = Demand { priority: Priority::Normal, prompt_tokens: 1, max_tokens: 1 };
        let request = Request {
            identity: id,
            content: None,
            class: 0,
            prefix: Some(0),
            demand,
            deadline: None,
            streams: true,
            payload: (),
        };
        gateway.request(Time::ZERO, id, request);
        let Some(Out::Execute { replica, .. }) = gateway.out.pop_back() else { panic!("not sent") };
        replica
    };
    assert_eq!(execute(&mut gateway, 0), Some(0));
    assert!(gateway.undelivered(0, true));
    assert_eq!(gateway.route(Time::ZERO, 0), Some(1));
    assert_eq!([1, 2].map(|id| execute(&mut gateway, id)), [Some(2), Some(1)]);

    // This machine has run out of ports, so the replica stays and no other is tried.
    assert!(!gateway.undelivered(1, false));
    assert_eq!(gateway.router().serving().collect::<Vec<_>>(), [1, 2]);

    assert!(gateway.undelivered(0, true));
    assert_eq!(gateway.route(Time::ZERO, 0), Some(2));
    assert!(!gateway.undelivered(0, true));
    assert_eq!(execute(&mut gateway, 3), None);
    gateway.hear(Time::ZERO, Event::Probed { replica: 0, health: Health::Warmed });
    assert_eq!(execute(&mut gateway, 4), Some(0));
}
