//! Finds out how a real client retries: by running it against scripted failures, or from a recording.

mod experiments;
mod failures;
mod hints;
mod recording;
mod scripted;
mod timeouts;
mod trial;
mod waits;

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

pub use experiments::from_command;
pub use recording::from_recording;

use crate::config::{Backoff, RetryRule, Streams, Trigger};
use crate::units::{self, Time};
use waits::Wait;

/// A hang-up may be noticed this long after the retry that followed it.
const HANG_UP_SLACK: Duration = Duration::from_millis(100);

#[derive(Serialize)]
pub struct Learned {
    /// The whole client as one layer.
    pub layer: RetryRule,
    /// The client as a retry loop around another, outermost first, if that is what it is.
    pub loops: Option<[RetryRule; 2]>,
    /// If this is false, the client makes at least `attempts`.
    pub attempts_are_exact: bool,
    /// The median pause before each retry.
    pub waits_s: Vec<f64>,
    /// Says, for each key whose value is assumed in whole or in part, what could not be seen.
    pub unseen: BTreeMap<&'static str, String>,
    /// Says where all this was seen, as in "21 runs of `python3`".
    pub source: String,
}

/// One request of a call, as the server saw it.
#[derive(Clone, Copy)]
struct Attempt {
    arrived: Time,
    /// When the reply ended or the client hung up. It is `None` while the request is open.
    ended: Option<Time>,
    /// The retries that a model SDK says it has made. An outer loop starts that count again.
    sdk_retries: Option<u32>,
    streams: bool,
}

impl Attempt {
    fn is_left_open_for(&self, next: &Self) -> bool {
        self.ended.is_none_or(|ended| ended > next.arrived + HANG_UP_SLACK)
    }
}

impl Learned {
    /// Starts from a client that makes one attempt and waits for ever.
    fn new(name: &str, source: String) -> Self {
        let name = name.to_owned();
        let layer = RetryRule {
            name,
            timeout: None,
            retry_on: Vec::new(),
            retry_after: None,
            ..RetryRule::default()
        };
        let unseen =
            [("connect_timeout", "a connection that is never accepted was not tried".to_owned())]
                .into();
        Self { layer, loops: None, attempts_are_exact: true, waits_s: Vec::new(), unseen, source }
    }

    fn note_unseen(&mut self, key: &'static str, words: impl Into<String>) {
        let words = words.into();
        self.unseen
            .entry(key)
            .and_modify(|earlier| *earlier += &format!("; {words}"))
            .or_insert(words);
    }

    /// Sets the attempts and the backoff. `longest` is a call that used all the attempts. Returns
    /// the attempts of the inner loop and the backoff of the outer, if there are two loops.
    fn set_retries(
        &mut self,
        longest: &[Attempt],
        waits: &[Wait],
    ) -> Option<(u32, Option<Backoff>)> {
        self.layer.attempts = longest.len().clamp(1, RetryRule::MOST_ATTEMPTS as usize) as u32;
        self.waits_s = waits::medians(waits)
            .into_iter()
            .map(|seconds| waits::rounded(seconds).as_secs_f64())
            .collect();
        let inner = waits::inner_attempts(longest, waits)
            .filter(|_| self.attempts_are_exact)
            .map(|inner| inner as u32);
        let [outer_waits, own] =
            inner.map_or([Vec::new(), waits.to_vec()], |inner| waits::by_loop(waits, inner));
        self.layer.backoff = waits::fit(&own);
        if longest.len() > 1 && own.is_empty() {
            self.note_unseen("backoff", "no attempt ended before the next one began");
        } else if let Some(backoff) = self.layer.backoff.filter(|backoff| backoff.cap.is_none()) {
            let last = own.iter().map(|&(retries, _)| retries).max().unwrap_or(0);
            let longest_wait = backoff.wait(last, None, 1.0);
            self.note_unseen(
                "backoff",
                format!(
                    "any cap lies beyond the last wait, of up to {}",
                    units::time(longest_wait)
                ),
            );
            // The inner loop starts over, so its waits never grow further.
            self.layer.backoff = Some(Backoff { cap: inner.map(|_| longest_wait), ..backoff });
        }
        inner.map(|inner| (inner, waits::fit(&outer_waits)))
    }

    /// Describes the client as two loops too. Call it last, as the inner one gets the layer's settings.
    fn split(
        &mut self,
        (inner_attempts, outer_backoff): (u32, Option<Backoff>),
        [of_outer, of_inner]: [(Vec<Trigger>, Streams); 2],
    ) {
        let whole = &self.layer;
        let outer = RetryRule {
            name: whole.name.clone(),
            attempts: whole.attempts / inner_attempts,
            timeout: None,
            total_timeout: whole.total_timeout,
            backoff: outer_backoff,
            retry_on: of_outer.0,
            streams: of_outer.1,
            retry_after: None,
            ..RetryRule::default()
        };
        let name = format!("{}-inner", whole.name.chars().take(30).collect::<String>());
        let inner = RetryRule {
            name,
            attempts: inner_attempts,
            total_timeout: None,
            retry_on: of_inner.0,
            streams: of_inner.1,
            ..whole.clone()
        };
        self.loops = Some([outer, inner]);
    }
}
