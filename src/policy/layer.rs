//! One retry layer's rule, and its state for one call.

use std::time::Duration;

use super::{Backoff, Ending};
use crate::schedule::Random;
use crate::units::Time;

#[derive(Clone, Debug, PartialEq)]
pub struct RetryRule {
    pub name: String,
    /// The first included.
    pub attempts: u32,
    /// For each attempt, from its start to the end of its answer.
    pub timeout: Duration,
    pub backoff: Option<Backoff>,
    pub retry_on: Vec<Trigger>,
    pub obeys_retry_after: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trigger {
    Timeout,
    Connection,
    BrokenStream,
    Status(u16),
    AnyServerError,
}

impl Trigger {
    fn matches(self, ending: Ending) -> bool {
        match (self, ending) {
            (Self::Timeout, Ending::TimedOut)
            | (Self::Connection, Ending::ConnectionFailed)
            | (Self::BrokenStream, Ending::BrokenStream | Ending::ErrorEvent) => true,
            (Self::Status(wanted), Ending::Status { code, .. }) => code == wanted,
            (Self::AnyServerError, Ending::Status { code, .. }) => code >= 500,
            _ => false,
        }
    }
}

#[derive(Default)]
pub struct Layer {
    attempts: u32,
    previous_wait: Option<Duration>,
    /// Made at the first retry, which most calls never need.
    random: Option<Box<Random>>,
}

impl Layer {
    pub fn attempts(&self) -> u32 {
        self.attempts
    }

    /// Counts an attempt that starts at `now`, and says when it times out.
    pub fn attempt(&mut self, rule: &RetryRule, now: Time) -> Time {
        self.attempts += 1;
        now + rule.timeout
    }

    /// How long to wait before trying again, or `None` if this ending is the call's.
    pub fn retry_wait(
        &mut self,
        rule: &RetryRule,
        ending: Ending,
        random: impl FnOnce() -> Random,
    ) -> Option<Duration> {
        let retryable = rule.retry_on.iter().any(|trigger| trigger.matches(ending));
        if !retryable || self.attempts >= rule.attempts {
            return None;
        }
        let chance = self.random.get_or_insert_with(|| Box::new(random())).unit();
        self.previous_wait =
            rule.backoff.map(|backoff| backoff.wait(self.attempts - 1, self.previous_wait, chance));
        // Like the model SDKs, take a hint as it is, without jitter, and a hint of 0 as none.
        let hint = match ending {
            Ending::Status { retry_after, .. } if rule.obeys_retry_after => retry_after,
            _ => None,
        };
        Some(hint.filter(|hint| !hint.is_zero()).or(self.previous_wait).unwrap_or_default())
    }
}
