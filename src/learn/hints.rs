//! Finds out what a client makes of `Retry-After` and `x-should-retry`.

use std::time::Duration;

use futures_util::future::try_join_all;

use super::failures::Failures;
use super::scripted::{Failure, Script, Treatment};
use super::trial::Trials;
use super::{Attempt, Learned, waits};
use crate::config::{AboveMax, HintRule};
use crate::error::{Error, Result};

/// Retry-After is defined for these statuses.
const HINTED: [u16; 2] = [503, 429];
/// A limit on the hint is looked for among these, which include those of the known clients.
const LONG_HINTS_S: [u64; 7] = [10, 30, 59, 60, 120, 300, 3600];

#[derive(Default)]
pub struct Hints {
    rule: Option<HintRule>,
    obeys_should_retry: bool,
    unseen: Vec<(&'static str, String)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Reaction {
    RetriedAfter(f64),
    GaveUp,
    /// The client was still pausing long after its own backoff would have ended.
    Waited,
    /// The budget was spent first.
    Unknown,
}

struct Prober<'a> {
    trials: &'a Trials,
    /// A hint of this length cannot be mistaken for the client's own first wait.
    hint_s: u64,
    /// The first retry is a model SDK's, which counts its retries in a header.
    sdk_retries: bool,
}

pub async fn provoke(trials: &Trials, failures: &Failures) -> Result<Hints> {
    let retried: Vec<_> = failures.retried_statuses().collect();
    let Some(&&(any_status, _)) = retried.first() else { return Ok(Hints::default()) };
    let first_waits =
        retried.iter().filter_map(|(_, trial)| waits::of_call(&trial.attempts).next());
    let (shortest_s, longest_s) =
        first_waits.fold((f64::INFINITY, 0.0), |(a, b), (_, s)| (s.min(a), s.max(b)));
    let prober = Prober {
        trials,
        sdk_retries: retried[0].1.attempts[1].sdk_retries > Some(0),
        hint_s: (longest_s * 1.5 + 1.0).ceil() as u64,
    };
    let mut statuses: Vec<_> =
        retried.iter().map(|&&(code, _)| code).filter(|code| HINTED.contains(code)).collect();
    statuses.extend(statuses.is_empty().then_some(any_status));
    let (reactions, forbidden) = tokio::try_join!(
        try_join_all(statuses.iter().map(|&code| prober.hinted(code, prober.hint_s))),
        prober.reaction(Failure { forbids_retry: true, ..Failure::of(any_status) }),
    )?;
    let mut hints = Hints { obeys_should_retry: forbidden == Reaction::GaveUp, ..Hints::default() };
    let out_of_time = |key| (key, "the budget was spent before this was tried".to_owned());
    hints.unseen.extend(reactions.contains(&Reaction::Unknown).then(|| out_of_time("retry_after")));
    hints
        .unseen
        .extend((forbidden == Reaction::Unknown).then(|| out_of_time("should_retry_header")));
    let obeyed: Vec<_> = statuses
        .iter()
        .zip(reactions)
        .filter(|&(_, one)| prober.is_obeyed(one))
        .map(|(&code, _)| code)
        .collect();
    if let Some(&code) = obeyed.first() {
        let (zero, (max, above_max, words)) =
            tokio::try_join!(prober.hinted(code, 0), prober.limit(code))?;
        hints.rule = Some(HintRule {
            max: max.map(Duration::from_secs),
            above_max,
            obey_zero: matches!(zero, Reaction::RetriedAfter(seconds) if seconds < shortest_s / 2.0 && shortest_s > 0.1),
            only_on: (obeyed.len() < statuses.len()).then_some(code),
        });
        hints.unseen.push(("retry_after", words));
    }
    Ok(hints)
}

impl Prober<'_> {
    async fn hinted(&self, code: u16, seconds: u64) -> Result<Reaction> {
        self.reaction(Failure { retry_after_s: Some(seconds), ..Failure::of(code) }).await
    }

    async fn reaction(&self, failure: Failure) -> Result<Reaction> {
        let patience = Duration::from_secs(self.hint_s + 1);
        let has_waited = |attempts: &[Attempt], now| {
            attempts.first().is_some_and(|first| now > first.arrived + patience)
        };
        let is_enough = |attempts: &[Attempt], now| attempts.len() > 1 || has_waited(attempts, now);
        let trial = self.trials.run(Script::once(Treatment::Fail(failure)), is_enough).await?;
        Ok(match trial.attempts[..] {
            // The SDK gave up, and a loop around it started it again.
            [_, Attempt { sdk_retries: Some(0), .. }, ..] if self.sdk_retries => Reaction::GaveUp,
            [first, second, ..] => {
                Reaction::RetriedAfter((second.arrived - first.arrived).as_secs_f64())
            }
            [_] if trial.exit.is_some() => Reaction::GaveUp,
            _ if has_waited(&trial.attempts, trial.watched_until) => Reaction::Waited,
            _ => Reaction::Unknown,
        })
    }

    fn is_obeyed(&self, reaction: Reaction) -> bool {
        reaction == Reaction::Waited
            || matches!(reaction, Reaction::RetriedAfter(seconds) if seconds > self.hint_s as f64 * 0.95)
    }

    /// Returns the longest hint that was obeyed, what a longer one does, and what is left unseen.
    async fn limit(&self, code: u16) -> Result<(Option<u64>, AboveMax, String), Error> {
        let mut untried: Vec<_> =
            LONG_HINTS_S.into_iter().filter(|&seconds| seconds > self.hint_s).collect();
        let (mut obeyed_s, mut refused) = (self.hint_s, None);
        // The longest goes first, as most clients have no limit. After that the rest is halved.
        while let Some(&seconds) = untried.get(if refused.is_some() {
            untried.len() / 2
        } else {
            untried.len().wrapping_sub(1)
        }) {
            match self.hinted(code, seconds).await? {
                Reaction::Unknown => break,
                Reaction::GaveUp => refused = Some((seconds, AboveMax::GiveUp)),
                reaction if self.is_obeyed(reaction) => obeyed_s = seconds,
                _ => refused = Some((seconds, AboveMax::Backoff)),
            }
            untried.retain(|&other| {
                other > obeyed_s && refused.is_none_or(|(refused_s, _)| other < refused_s)
            });
        }
        Ok(match refused {
            Some((seconds, above_max)) => (
                Some(obeyed_s),
                above_max,
                format!("the limit lies from {obeyed_s} s up to below {seconds} s"),
            ),
            None => (
                None,
                AboveMax::default(),
                "a long hint was not waited out, so it may be capped".to_owned(),
            ),
        })
    }
}

impl Hints {
    pub fn set_rules(self, learned: &mut Learned) {
        (learned.layer.retry_after, learned.layer.should_retry_header) =
            (self.rule, self.obeys_should_retry);
        self.unseen.into_iter().for_each(|(key, words)| learned.note_unseen(key, words));
    }
}
