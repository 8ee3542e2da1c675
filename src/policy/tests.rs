//! The core in virtual time, against a server that is a function.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::input::Node;
use crate::schedule::tests::{WARM, schedule};
use crate::units::Time;

const OK: Ending = Ending::Completed;
const NEVER: u64 = 1 << 40;

const fn status(code: u16) -> Ending {
    Ending::Status { code, retry_after: None }
}

fn ms(ms: u64) -> Duration {
    Duration::from_millis(ms)
}

fn policy(text: &str) -> Policy {
    Policy::read("p".into(), &Node::from_toml(text, Path::new("p.toml")).unwrap()).unwrap()
}

/// Times are in ms.
#[derive(Debug, Default, PartialEq)]
struct Story {
    planned: u64,
    sends: Vec<u64>,
    closes: Vec<Outcome>,
    end: Option<(u64, Outcome)>,
}

/// `server` says how many ms an attempt takes, and how it ends. The drain time is 100 s.
fn play(phases: &str, layer: &str, server: impl Fn(AttemptId) -> (u64, Ending)) -> Vec<Story> {
    let schedule = schedule(&format!("phase = [{phases}]"), 5);
    let rule = policy(&format!("retry = [{{ {layer} }}]")).retry;
    let mut engine = Engine::new(&schedule, WARM, &rule, Time::ZERO, Duration::from_secs(100));
    // Answers stay on their way after a timeout, as they can in real time.
    let mut answers = BTreeMap::<(Time, AttemptId), Ending>::new();
    let mut stories = BTreeMap::<u64, Story>::new();
    let mut now = Time::ZERO;
    while let Some(wake) = engine.next_wake() {
        let (at, event) = match answers.first_entry().filter(|first| first.key().0 <= wake) {
            Some(first) => {
                let ((at, attempt), ending) = first.remove_entry();
                (at, Event::Answered { attempt, at, ending })
            }
            None => (wake, Event::Wake),
        };
        assert!(at >= now, "time runs forwards");
        now = at;
        for action in engine.step(now, event) {
            match action {
                Action::Send { attempt, arrival, due } => {
                    let story = stories.entry(attempt.call).or_default();
                    story.sends.push(due.as_millis() as u64);
                    assert_eq!((due, attempt.number as usize), (now, story.sends.len()));
                    assert!(due >= arrival.planned && story.end.is_none());
                    let (takes, ending) = server(attempt);
                    answers.insert((now + ms(takes), attempt), ending);
                }
                Action::Close { attempt, outcome, .. } => {
                    stories.get_mut(&attempt.call).unwrap().closes.push(outcome);
                }
                Action::CallEnded { arrival, at, outcome } => {
                    let story = stories.entry(arrival.call).or_default();
                    story.planned = arrival.planned.as_millis() as u64;
                    assert_eq!(story.end.replace((at.as_millis() as u64, outcome)), None);
                }
                Action::PhaseEnded { .. } => {}
            }
        }
    }
    stories.into_values().collect()
}

fn one_call(layer: &str, script: &[(u64, Ending)]) -> Story {
    let reply = |attempt: AttemptId| script[(attempt.number as usize - 1).min(script.len() - 1)];
    play("{ burst = 1 }", layer, reply).remove(0)
}

/// The waits before each retry, of 300 calls that always fail at once.
fn waits(jitter: &str) -> Vec<Vec<u64>> {
    let layer =
        format!("attempts = 6, backoff = {{ base = '1s', cap = '8s', jitter = '{jitter}' }}");
    let stories = play("{ burst = 300 }", &layer, |_| (0, status(500)));
    let gaps = |story: &Story| story.sends.windows(2).map(|pair| pair[1] - pair[0]).collect();
    stories.iter().map(gaps).collect()
}

#[test]
fn waiting_for_the_cap_counts_from_the_planned_arrival() {
    let phase = "{ rate = 10, calls = 3, arrivals = 'even', concurrency = 1 }";
    let stories = play(phase, "", |_| (500, OK));
    let times =
        |story: &Story| (story.sends[0] - story.planned, story.end.unwrap().0 - story.planned);
    assert_eq!(stories.iter().map(times).collect::<Vec<_>>(), [(0, 500), (400, 900), (800, 1300)]);
}

#[test]
fn an_open_loop_does_not_ease_off_for_a_slow_server() {
    let stories = play("{ rate = 10, calls = 3, arrivals = 'even' }", "", |_| (5000, OK));
    assert_eq!(stories.iter().map(|story| story.sends[0]).collect::<Vec<_>>(), [0, 100, 200]);
}

#[test]
fn a_closed_loop_starts_a_call_when_a_worker_frees() {
    let planned = |phases, ending| {
        let stories = play(phases, "", |attempt| (30 + 40 * (attempt.call % 2), ending));
        stories.iter().map(|story| story.planned).collect::<Vec<_>>()
    };
    assert_eq!(planned("{ concurrency = 2, calls = 5 }", OK), [0, 0, 30, 60, 70]);
    assert_eq!(planned("{ concurrency = 1, duration = '130ms' }", OK), [0, 30, 100]);
    assert_eq!(planned("{ concurrency = 1, calls = 2 }, { burst = 1 }", OK), [0, 30, 100]);
    assert_eq!(planned("{ concurrency = 1, calls = 3 }", status(503)), [0, 100, 200]);
}

#[test]
fn two_refusals_and_an_answer_are_one_completed_call_of_three_attempts() {
    let story = one_call(
        "attempts = 5, backoff = { base = '100ms' }",
        &[(10, status(503)), (10, status(503)), (50, OK)],
    );
    assert_eq!(story.sends, [0, 110, 320]);
    assert_eq!(story.closes, [Outcome::Refused, Outcome::Refused, Outcome::Completed]);
    assert_eq!(story.end, Some((370, Outcome::Completed)));
}

#[test]
fn only_what_the_policy_names_is_retried() {
    let attempts = |layer: &str, ending| one_call(layer, &[(1, ending)]).sends.len();
    let transient = [408, 429, 500, 503].map(status);
    for ending in transient.into_iter().chain([Ending::ConnectionFailed, Ending::BrokenStream]) {
        assert_eq!((attempts("attempts = 3", ending), attempts("", ending)), (3, 1), "{ending:?}");
    }
    for ending in [status(400), status(401), status(404), Ending::Empty, OK] {
        assert_eq!(attempts("attempts = 3", ending), 1, "{ending:?}");
    }
    let picky = "attempts = 3, retry_on = [409]";
    assert_eq!((attempts(picky, status(409)), attempts(picky, status(503))), (3, 1));
}

#[test]
fn an_answer_after_its_timeout_completes_nothing() {
    let story = one_call("attempts = 2, timeout = '1s'", &[(1500, OK)]);
    assert_eq!((story.sends, story.end), (vec![0, 1000], Some((2000, Outcome::TimedOut))));
}

#[test]
fn an_answer_that_came_in_time_counts_although_the_driver_was_late() {
    let (schedule, rule) =
        (schedule("phase = [{ burst = 1 }]", 1), policy("retry = [{ timeout = '1s' }]"));
    for (came, outcome) in [(999, Outcome::Completed), (1001, Outcome::TimedOut)] {
        let mut engine = Engine::new(&schedule, WARM, &rule.retry, Time::ZERO, ms(9000));
        engine.step(Time::ZERO, Event::Wake);
        let attempt = AttemptId { call: 0, number: 1 };
        let actions = engine.step(ms(1200), Event::Answered { attempt, at: ms(came), ending: OK });
        assert_eq!(actions[0], Action::Close { attempt, at: ms(came.min(1000)), outcome });
    }
}

#[test]
fn retry_after_replaces_the_backoff_unless_it_is_ignored() {
    let hinted = |hint| [(0, Ending::Status { code: 429, retry_after: Some(ms(hint)) })];
    let layer = "attempts = 2, backoff = { base = '100ms', cap = '1s' }";
    assert_eq!(one_call(layer, &hinted(7000)).sends, [0, 7000]);
    assert_eq!(one_call(layer, &hinted(0)).sends, [0, 100]);
    assert_eq!(one_call(&format!("{layer}, retry_after = false"), &hinted(7000)).sends, [0, 100]);
}

#[test]
fn backoff_doubles_to_its_cap_and_each_jitter_fills_its_own_range() {
    let doubled = [1000, 2000, 4000, 8000, 8000];
    assert!(waits("none").iter().all(|waits| *waits == doubled));
    for (jitter, lowest_share) in [("full", 0.0), ("equal", 0.5)] {
        let waits = waits(jitter);
        for (retry, top) in doubled.into_iter().enumerate() {
            let mut shares: Vec<_> =
                waits.iter().map(|call| call[retry] as f64 / top as f64).collect();
            shares.sort_by(f64::total_cmp);
            assert!((lowest_share - 0.002..lowest_share + 0.03).contains(&shares[0]), "{jitter}");
            assert!((0.97..1.002).contains(&shares[299]), "{jitter}");
            assert!((shares[150] - (1.0 + lowest_share) / 2.0).abs() < 0.1, "{jitter}");
        }
    }
}

#[test]
fn decorrelated_jitter_grows_from_the_previous_wait() {
    let waits = waits("decorrelated");
    for call in &waits {
        let mut previous = 1000;
        for &wait in call {
            assert!((999..=(3 * previous + 4).min(8001)).contains(&wait), "{call:?}");
            previous = wait;
        }
    }
    assert!(waits.iter().any(|call| call[0] > 2900) && waits.iter().any(|call| call[1] > 6000));
    assert_eq!(waits, self::waits("decorrelated"), "the seed decides");
}

#[test]
fn calls_still_open_when_the_drain_ends_are_unfinished_wherever_they_wait() {
    let stories = play(
        "{ rate = 1, calls = 3, arrivals = 'even', concurrency = 2 }",
        "attempts = 2, backoff = { base = '1h' }",
        |attempt| if attempt.call == 0 { (NEVER, OK) } else { (1, status(503)) },
    );
    assert!(stories.iter().all(|story| story.end == Some((102_000, Outcome::Unfinished))));
    let closes: Vec<_> = stories.into_iter().map(|story| story.closes).collect();
    assert_eq!(closes, [vec![Outcome::Unfinished], vec![Outcome::Refused], vec![]]);
}

#[test]
fn a_policy_reads_back_as_it_was_stored() {
    let custom = policy("[[retry]]\nretry_on = ['5xx', 409]\nbackoff.base = '1.5s'");
    let builtin =
        ["no-retry", "immediate", "backoff"].map(|name| Policy::load(name.as_ref()).unwrap());
    for policy in builtin.into_iter().chain([custom, Policy::default()]) {
        let stored = Node::from_json("", &policy.resolved(), &crate::input::Origin::flag(""));
        assert_eq!(Policy::read(policy.name.clone(), &stored).unwrap(), policy);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_call_ends_once_as_its_last_attempt_did_and_the_cap_holds(
        attempts in 1..5usize,
        cap in 1..6usize,
        script in prop::collection::vec(
            (
                prop_oneof![0..400u64, Just(NEVER)],
                prop::sample::select(vec![OK, status(503), status(400), Ending::BrokenStream]),
            ),
            1..9,
        ),
    ) {
        let phases = format!(
            "{{ rate = 20, calls = 8, concurrency = {cap} }}, {{ burst = 6, concurrency = {cap} }}"
        );
        let layer = format!(
            "attempts = {attempts}, timeout = '300ms', backoff = {{ base = '50ms', jitter = 'full' }}"
        );
        let reply = |id: AttemptId| script[(id.call as usize * 3 + id.number as usize) % script.len()];
        let stories = play(&phases, &layer, reply);
        prop_assert_eq!(stories.len(), 14);
        for story in &stories {
            prop_assert!((1..=attempts).contains(&story.sends.len()));
            prop_assert_eq!(story.closes.len(), story.sends.len());
            prop_assert_eq!(story.closes.last().copied(), story.end.map(|(_, outcome)| outcome));
            let at = story.sends[0];
            let open = stories.iter().filter(|other| other.sends[0] <= at && at < other.end.unwrap().0);
            prop_assert!(open.count() <= cap);
        }
        prop_assert!(stories.is_sorted_by_key(|story| story.sends[0]), "first come, first sent");
    }
}
