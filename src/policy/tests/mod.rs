//! Tests the core in virtual time, against a server that is a function. Times are in ms.

mod gateway;
mod one_layer;
mod presets;
mod properties;
mod stacked;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use super::*;
use crate::config::{Class, Policy};
use crate::input::Node;
use crate::prompts::Entry;
use crate::schedule::tests::{WARM, schedule, workload};
use crate::terms::{Ending, Hint, Outcome, Progress, Served, Shed};
use crate::units::Time;

const OK: Ending = Ending::Completed;
const NEVER: u64 = 1 << 40;
const DRAIN_MS: u64 = 100_000;
const PROMPTS: usize = 5;
const PROMPT_TOKENS: u64 = 100;

const fn status(code: u16) -> Ending {
    Ending::Status { code, hint: Hint { retry_after: None, should_retry: None } }
}

fn hinted(code: u16, wait_ms: u64) -> Ending {
    Ending::Status { code, hint: Hint { retry_after: Some(ms(wait_ms)), should_retry: None } }
}

fn ms(ms: u64) -> Duration {
    Duration::from_millis(ms)
}

fn policy(text: &str) -> Policy {
    Policy::read("p".into(), &Node::from_toml(text, Path::new("p.toml")).unwrap()).unwrap()
}

fn traffic(classes: &[Class]) -> Traffic<'_> {
    let prompts = PROMPTS * classes.len();
    Traffic {
        classes,
        prompts: Vec::leak((0..prompts).map(|_| Entry::of_size(PROMPT_TOKENS)).collect()),
        contents: (0..prompts as u64).collect(),
    }
}

/// An execution, as the server sees it.
#[derive(Clone, Copy)]
struct Received {
    call: u64,
    /// The execution's number within its call, from 1.
    number: usize,
}

/// The times of each sign of life and of the end, counted from the execution's start.
#[derive(Clone, Debug)]
struct Script {
    progress: Vec<(u64, Progress)>,
    end: (u64, Ending),
}

impl From<(u64, Ending)> for Script {
    fn from(end: (u64, Ending)) -> Self {
        Self { progress: Vec::new(), end }
    }
}

#[derive(Debug, Default, PartialEq)]
struct CallHistory {
    planned: u64,
    class: usize,
    /// When each attempt was sent, stragglers included.
    sends: Vec<u64>,
    retried_by: Vec<String>,
    closes: Vec<Outcome>,
    served: Vec<Served>,
    /// When each execution began and ended.
    executions: Vec<(u64, u64)>,
    end: Option<(u64, Outcome)>,
}

/// Plays one repeat. It fails if anything is opened or closed twice, or is left open.
fn play_all<S: Into<Script>>(
    settings: &str,
    rules: &str,
    server: impl Fn(Received) -> S,
) -> Vec<CallHistory> {
    let (schedule, workload, policy) =
        (schedule(settings, PROMPTS), workload(settings), policy(rules));
    let traffic = traffic(&workload.classes);
    let drain = if settings.contains("drain") { workload.drain } else { ms(DRAIN_MS) };
    let mut engine = Engine::new(&schedule, WARM, &policy, &traffic, 1, Time::ZERO, drain);
    // Events stay on their way after a hang-up, as they can in real time.
    let mut events = BTreeMap::<(Time, u64, usize), Event>::new();
    let mut histories = BTreeMap::<u64, CallHistory>::new();
    let (mut open_attempts, mut open_executions, mut remembered) =
        (BTreeSet::new(), BTreeMap::new(), BTreeSet::new());
    let mut now = Time::ZERO;
    while let Some(wake) = engine.next_wake() {
        let next = events
            .first_entry()
            .filter(|first| first.key().0 <= wake)
            .map(|first| first.remove_entry());
        let (at, event) = next.map_or((wake, Event::Wake), |((at, ..), event)| (at, event));
        assert!(at >= now, "time runs forwards");
        now = at;
        let now_ms = now.as_millis() as u64;
        for action in engine.step(now, event) {
            match action {
                Action::Settled { .. } => unreachable!("no storm here is quick"),
                Action::Reroute { .. } => unreachable!("there is one server here"),
                Action::Attempt { attempt, arrival, due, retried_by, is_straggler, .. } => {
                    let history = histories.entry(arrival.call).or_default();
                    assert!(open_attempts.insert(attempt) && due == now && due >= arrival.planned);
                    assert_eq!(is_straggler, history.end.is_some());
                    history.sends.push(now_ms);
                    history.retried_by.extend(retried_by);
                }
                Action::AttemptEnded { attempt, call, outcome, served, .. } => {
                    assert!(open_attempts.remove(&attempt));
                    assert!(
                        served.execution.is_none_or(|execution| remembered.contains(&execution))
                    );
                    assert!(outcome != Outcome::Completed || served.execution.is_some());
                    histories.entry(call).or_default().closes.push(outcome);
                    histories.entry(call).or_default().served.push(served);
                }
                Action::Execute { execution, arrival, .. } => {
                    let executions = &mut histories.entry(arrival.call).or_default().executions;
                    open_executions.insert(execution, (arrival.call, executions.len()));
                    executions.push((now_ms, NEVER));
                    assert!(remembered.insert(execution));
                    let Script { progress, end: (takes, ending) } =
                        server(Received { call: arrival.call, number: executions.len() }).into();
                    for (order, &(after, progress)) in progress.iter().enumerate() {
                        let at = now + ms(after);
                        events.insert(
                            (at, execution, order),
                            Event::Progress { execution, at, progress },
                        );
                    }
                    let (at, report) = (now + ms(takes), Report::default());
                    events.insert(
                        (at, execution, usize::MAX),
                        Event::Answered { execution, at, ending, report },
                    );
                }
                Action::ExecutionEnded { execution, .. } => {
                    let (call, place) = open_executions.remove(&execution).unwrap();
                    histories.entry(call).or_default().executions[place].1 = now_ms;
                }
                Action::Forget { execution } => {
                    assert!(
                        remembered.remove(&execution) && !open_executions.contains_key(&execution)
                    );
                }
                Action::CallEnded { arrival, outcome, .. } => {
                    let history = histories.entry(arrival.call).or_default();
                    (history.planned, history.class) =
                        (arrival.planned.as_millis() as u64, arrival.class);
                    assert_eq!(history.end.replace((now_ms, outcome)), None);
                }
                Action::PhaseEnded { .. } => {}
            }
        }
    }
    assert!(open_attempts.is_empty() && open_executions.is_empty());
    assert!(histories.values().all(|history| history.end.is_some()));
    histories.into_values().collect()
}

/// Plays a repeat with one retry layer and no gateway.
fn play(phases: &str, layer: &str, server: impl Fn(Received) -> (u64, Ending)) -> Vec<CallHistory> {
    play_all(&format!("phase = [{phases}]"), &format!("retry = [{{ {layer} }}]"), server)
}

/// Plays one call. The script's last step repeats for any further attempts.
fn one_call(layer: &str, script: &[(u64, Ending)]) -> CallHistory {
    play("{ burst = 1 }", layer, |received| script[(received.number - 1).min(script.len() - 1)])
        .remove(0)
}

/// Plays one streamed call, and waits up to a day for it.
fn lone<S: Into<Script>>(rules: &str, server: impl Fn(Received) -> S) -> CallHistory {
    play_all("drain = '1day'\nphase = [{ burst = 1 }]", rules, server).remove(0)
}

/// Scripts headers at once, a token after 100 ms, and then bytes every `gap` ms until the end.
fn streaming(gap: u64, end: (u64, Ending)) -> Script {
    let bytes = (100..end.0.min(DRAIN_MS)).step_by(gap as usize).map(|at| (at, Progress::Bytes));
    Script {
        progress: [(0, Progress::Bytes), (100, Progress::FirstToken)]
            .into_iter()
            .chain(bytes)
            .collect(),
        end,
    }
}

fn headers_then(end: (u64, Ending)) -> Script {
    Script { progress: vec![(0, Progress::Bytes)], end }
}
