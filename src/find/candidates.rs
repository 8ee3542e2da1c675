//! The policies that the search tries: the user's own, with changes to its attempts, timeouts,
//! retry budget, cancellation, queue limit and coalescing.

use std::time::Duration;

use crate::config::{BudgetRule, Cancel, OnDisconnect, Policy, Preset, RetryRule, Workload};
use crate::input::{scale_time, written};
use crate::units::counted;

const ATTEMPTS: [u32; 2] = [1, 3];
/// `TIMEOUTS` and `QUEUE_WAITS` are multiples of the deadline.
const TIMEOUTS: [f64; 2] = [1.0, 4.0];
const QUEUE_WAITS: [f64; 3] = [0.25, 0.5, 0.75];
const BUDGET: f64 = 0.1;

#[derive(Clone)]
pub struct Candidate {
    /// This is the policy as a file would hold it, before any time scale.
    pub written: Policy,
    /// This is the same policy with the workload's time scale applied.
    pub policy: Policy,
    pub changes: Vec<String>,
}

#[derive(Clone, Copy)]
enum Change {
    Attempts(u32),
    Timeout(Duration),
    /// Adds a retry budget that is counted over this window.
    Budget(Duration),
    /// Makes each layer that would go on with a call cancel it when its caller leaves.
    CancelOnDisconnect,
    Queue {
        wait: Duration,
        in_flight: u64,
    },
    EndlessQueue,
    /// Coalesces, and keeps work for this long after its last client leaves, so a retry can join
    /// it.
    Coalesce(Duration),
}

/// Lists the distinct candidates, starting with `own`. `in_flight` is the concurrency that
/// saturates the server.
pub fn all(own: &Policy, workload: &Workload, in_flight: u64) -> Vec<Candidate> {
    let deadlines = || workload.deadlines().into_iter().flatten();
    let unscaled = |deadline: Option<Duration>, times: f64| {
        round(scale_time(deadline.unwrap_or_default(), times / workload.time_scale))
    };
    let (shortest, longest) = (deadlines().min(), deadlines().max());
    let queues =
        QUEUE_WAITS.map(|share| Change::Queue { wait: unscaled(shortest, share), in_flight });
    let leaves_work = own.layers.iter().any(|rule| {
        workload.classes.iter().any(|class| rule.on_disconnect.continues(class.streams))
    });
    let choices: [&[Change]; 6] = [
        &ATTEMPTS.map(Change::Attempts),
        &TIMEOUTS.map(|times| Change::Timeout(unscaled(longest, times))),
        &[Change::Budget(unscaled(longest, 1.0))],
        if leaves_work { &[Change::CancelOnDisconnect] } else { &[] },
        &[&queues[..], &[Change::EndlessQueue]].concat(),
        &[Change::Coalesce(unscaled(longest, 0.25))],
    ];
    let mut variants = vec![(own.clone(), Vec::new())];
    for choice in choices {
        for (policy, changes) in variants.clone() {
            for change in choice {
                let mut changed = policy.clone();
                change.apply(&mut changed);
                if variants.iter().all(|(known, _)| *known != changed) {
                    variants.push((changed, [&changes[..], &[change.words()]].concat()));
                }
            }
        }
    }
    // Candidates that fail validation, such as the rule on the retry owner, drop out here.
    let valid = |(written, changes): (Policy, _)| {
        Some(Candidate { policy: written.for_workload(workload).ok()?, written, changes })
    };
    variants.into_iter().filter_map(valid).collect()
}

/// Rounds to three significant digits, which undoes the rounding error of a time scale.
fn round(time: Duration) -> Duration {
    let unit = 10u64.pow((time.as_millis().max(1).ilog10()).saturating_sub(2));
    Duration::from_millis((time.as_millis() as u64 + unit / 2) / unit * unit)
}

/// Finds the layer that keeps the retries: the owner, or else the innermost that the user controls.
fn retrier(policy: &Policy) -> Option<usize> {
    let is_owner = |rule: &RetryRule| rule.controlled && policy.owner.as_ref() == Some(&rule.name);
    let layers = || policy.layers.iter();
    layers().position(is_owner).or_else(|| layers().rposition(|rule| rule.controlled))
}

impl Change {
    fn apply(self, policy: &mut Policy) {
        let retrier = retrier(policy);
        let controlled = policy.layers.iter_mut().enumerate().filter(|(_, rule)| rule.controlled);
        match self {
            Self::Attempts(attempts) => controlled.for_each(|(place, rule)| {
                rule.attempts = if Some(place) == retrier { attempts } else { 1 };
            }),
            Self::Timeout(timeout) => set_timeouts(&mut policy.layers, timeout),
            Self::Budget(window) => {
                controlled.filter(|(_, rule)| rule.attempts > 1).for_each(|(_, rule)| {
                    rule.budget =
                        Some(BudgetRule { ratio: BUDGET, reserve: 0, window: Some(window) });
                })
            }
            Self::CancelOnDisconnect => {
                controlled.for_each(|(_, rule)| rule.on_disconnect = OnDisconnect::Cancel)
            }
            Self::Queue { wait, in_flight } => {
                let gateway = policy.gateway.get_or_insert_default();
                if gateway.aimd.is_none() {
                    gateway.max_in_flight.get_or_insert(in_flight);
                }
                gateway.max_queue_wait = Some(wait);
            }
            Self::EndlessQueue => policy.gateway.iter_mut().for_each(|gateway| {
                (gateway.max_queue, gateway.max_queue_tokens) = (None, None);
                (gateway.max_queue_wait, gateway.drop_late) = (None, false);
            }),
            Self::Coalesce(grace) => {
                let gateway = policy.gateway.get_or_insert_default();
                gateway.coalesce = true;
                if let Cancel::After(own) = &mut gateway.cancel {
                    *own = grace.max(*own);
                }
            }
        }
    }

    fn words(self) -> String {
        match self {
            Self::Attempts(1) => "no retries".to_owned(),
            Self::Attempts(attempts) => {
                format!("{}, in one layer", counted(attempts.into(), "attempt"))
            }
            Self::Timeout(timeout) => format!("a timeout of {}", written(timeout)),
            Self::Budget(_) => format!("a retry budget of {}%", BUDGET * 100.0),
            Self::Queue { wait, .. } => {
                format!("a wait of at most {} in the gateway's queue", written(wait))
            }
            Self::CancelOnDisconnect => "calls cancelled when their client leaves".to_owned(),
            Self::EndlessQueue => "no limit on the gateway's queue".to_owned(),
            Self::Coalesce(_) => "coalescing".to_owned(),
        }
    }
}

/// Gives `timeout` to the innermost layer that the user controls. Each controlled layer outside it
/// waits long enough for all the attempts inside.
fn set_timeouts(layers: &mut [RetryRule], timeout: Duration) {
    let mut span = None;
    for rule in layers.iter_mut().rev().skip_while(|rule| !rule.controlled) {
        let each = span.unwrap_or(timeout);
        let all = each.saturating_mul(rule.attempts);
        if rule.controlled {
            if span.is_none() && rule.patience().is_none() {
                // LangChain's only timeout is that of the Python SDK, which any byte resets.
                match rule.preset {
                    Some(Preset::LangChain) => rule.idle_timeout = Some(each),
                    _ => rule.timeout = Some(each),
                }
            }
            let set = |limit: &mut Duration, to: Duration| {
                *limit = if span.is_none() { to } else { to.max(*limit) };
            };
            let limits = [&mut rule.timeout, &mut rule.header_timeout, &mut rule.idle_timeout];
            limits.into_iter().flatten().for_each(|limit| set(limit, each));
            rule.total_timeout.iter_mut().for_each(|limit| set(limit, all));
        }
        span = Some(all);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::input::Node;

    #[test]
    fn no_candidate_touches_a_layer_that_is_not_the_users() {
        let read = |text| Node::from_toml(text, "t".as_ref()).unwrap();
        let workload = "server.url = 'http://h'\nprompts.builtin = true\ndeadline = '107s'\n\
                        time_scale = 0.0123\nphase = [{ burst = 1 }]";
        let layers = "retry = [{ name = 'job', attempts = 2, timeout = '1m' }, \
                      { preset = 'celery', controlled = false }, { preset = 'openai-python' }, \
                      { preset = 'nginx', controlled = false }]";
        let own = Policy::read("own".to_owned(), &read(layers)).unwrap();
        let candidates = all(&own, &Workload::read(read(workload)).unwrap(), 8);
        assert!(candidates.len() > 50 && candidates[0].written == own);
        for Candidate { written, .. } in &candidates {
            assert_eq!([&written.layers[1], &written.layers[3]], [&own.layers[1], &own.layers[3]]);
        }
        let patient = candidates.iter().find(|one| one.changes == ["a timeout of 7m 8s"]).unwrap();
        let seconds =
            patient.written.layers.iter().map(|rule| rule.patience().map(|t| t.as_secs()));
        assert_eq!(seconds.collect::<Vec<_>>(), [Some(428 * 3 * 4), None, Some(428), Some(60)]);
    }
}
