//! Fails every attempt of a command in one way at a time, and reads off which failures it retries.

use futures_util::future::try_join_all;

use super::scripted::{Failure, Script, Treatment};
use super::trial::{Trial, Trials};
use super::{Attempt, Learned, waits};
use crate::config::{Streams, Trigger};
use crate::error::{Error, Result};

/// If 400 is retried, every 4xx is taken to be. The same goes for 500 and 503 together.
const STATUSES: [u16; 6] = [503, 500, 429, 408, 409, 400];
/// These are tried only if a client tells 500 from 503.
const FURTHER_STATUSES: [u16; 2] = [502, 504];
/// One run that keeps failing gets this share of the budget, so that an endless one leaves time.
const SHARE_OF_ONE_RUN: f64 = 0.6;

/// The runs in which every attempt failed in one way.
pub struct Failures {
    pub statuses: Vec<(u16, Trial)>,
    closed: Trial,
    broken_after_token: Trial,
    /// A stream breaks, or has an error, before its first token. Only a client that streams has these.
    failed_after_headers: Vec<Trial>,
    /// These runs repeat a failure, only to show more of a random backoff.
    repeats: Vec<Trial>,
}

impl Failures {
    pub async fn provoke(trials: &Trials, streams: bool) -> Result<Self> {
        let patience = trials.budget.mul_f64(SHARE_OF_ONE_RUN);
        let is_endless = |attempts: &[Attempt], now| {
            attempts.first().is_some_and(|first| now > first.arrived + patience)
        };
        let always = |treatment| trials.run(Script::always(treatment), is_endless);
        let of_status =
            async |code| Ok::<_, Error>((code, always(Treatment::Fail(Failure::of(code))).await?));
        let in_streams = [Treatment::BreakAfterHeaders, Treatment::ErrorAfterHeaders];
        let after_headers = try_join_all(in_streams.into_iter().filter(|_| streams).map(always));
        let (mut statuses, closed, broken_after_token, failed_after_headers) = tokio::try_join!(
            biased;
            try_join_all(STATUSES.map(of_status)),
            always(Treatment::Close),
            always(Treatment::BreakAfterToken),
            after_headers
        )?;
        if statuses[0].1.attempts.len() != statuses[1].1.attempts.len() {
            statuses.extend(try_join_all(FURTHER_STATUSES.map(of_status)).await?);
        }
        Ok(Self { statuses, closed, broken_after_token, failed_after_headers, repeats: Vec::new() })
    }

    /// Repeats the longest run as often as the jitter in its pauses calls for.
    pub async fn sample_pauses(&mut self, trials: &Trials) -> Result<()> {
        let longest = self.retried_statuses().max_by_key(|(_, trial)| trial.attempts.len());
        let Some((code, Trial { attempts, exit: Some(_), .. })) = longest else { return Ok(()) };
        let pauses: Vec<_> = self.all().flat_map(|trial| waits::of_call(&trial.attempts)).collect();
        let calls = waits::further_calls(&pauses, attempts.len());
        // The command is not left to end by itself, as an interpreter's exit takes a core too.
        let is_enough = |so_far: &[Attempt], _| so_far.len() == attempts.len();
        let repeat = |_| trials.run(Script::always(Treatment::Fail(Failure::of(*code))), is_enough);
        self.repeats = try_join_all((0..calls).map(repeat)).await?;
        // A run that the budget cut short must not pass for a failure that was left undecided.
        self.repeats.retain(|trial| trial.attempts.len() > 1);
        Ok(())
    }

    pub fn all(&self) -> impl Iterator<Item = &Trial> {
        let others =
            [&self.closed, &self.broken_after_token].into_iter().chain(&self.failed_after_headers);
        self.statuses.iter().map(|(_, trial)| trial).chain(others).chain(&self.repeats)
    }

    pub fn retried_statuses(&self) -> impl Iterator<Item = &(u16, Trial)> {
        self.statuses.iter().filter(|(_, trial)| trial.attempts.len() > 1)
    }

    pub fn retried_status(&self) -> Option<u16> {
        self.retried_statuses().next().map(|&(code, _)| code)
    }

    /// Lists the failures after which `is_retried` holds. One that was not seen counts as retried,
    /// because a storm that is too mild would flatter.
    pub fn triggers(
        &self,
        silence: &Trial,
        is_retried: &dyn Fn(&[Attempt]) -> bool,
    ) -> Vec<Trigger> {
        let holds = |trial: &Trial| is_retried(&trial.attempts) || trial.is_undecided();
        let of_status =
            |code| self.statuses.iter().any(|(tried, trial)| *tried == code && holds(trial));
        let (any_4xx, any_5xx) = (of_status(400), of_status(500) && of_status(503));
        let mut codes: Vec<_> = self.statuses.iter().map(|&(code, _)| code).collect();
        codes.retain(|&code| of_status(code) && !if code < 500 { any_4xx } else { any_5xx });
        codes.sort_unstable();
        // An SDK does not retry a stream that broke, but does retry any other answer that did.
        let is_broken_retried = holds(&self.broken_after_token)
            || (!self.failed_after_headers.is_empty() && holds(&self.closed));
        let kinds = [
            (holds(silence), Trigger::Timeout),
            (holds(&self.closed), Trigger::Connection),
            (is_broken_retried, Trigger::BrokenStream),
        ];
        let classes = [(any_4xx, Trigger::AnyClientError), (any_5xx, Trigger::AnyServerError)];
        let held = |(holds, trigger): (bool, Trigger)| holds.then_some(trigger);
        let codes = codes.into_iter().map(Trigger::Status);
        kinds
            .into_iter()
            .filter_map(held)
            .chain(codes)
            .chain(classes.into_iter().filter_map(held))
            .collect()
    }

    /// Tells how far a stream may come, and `is_retried` still hold.
    pub fn streams(&self, is_retried: &dyn Fn(&[Attempt]) -> bool) -> Streams {
        let after_headers = &self.failed_after_headers;
        if after_headers.is_empty() || is_retried(&self.broken_after_token.attempts) {
            Streams::Always
        } else if after_headers.iter().any(|trial| is_retried(&trial.attempts)) {
            Streams::UntilFirstToken
        } else {
            Streams::UntilHeaders
        }
    }

    pub fn note_gaps(&self, learned: &mut Learned) {
        if self.failed_after_headers.is_empty() {
            learned.note_unseen("streams", "the command's call is not streamed");
        } else if learned.layer.streams != Streams::Always && self.closed.attempts.len() > 1 {
            let words = "the call is streamed, so any other answer that breaks counts as retried";
            learned.note_unseen("retry_on", words);
        }
        if self.all().any(Trial::is_undecided) {
            learned.note_unseen(
                "retry_on",
                "some failures were neither retried nor given up in time, and count as retried",
            );
        }
        if !learned.layer.retry_on.contains(&Trigger::Connection) {
            learned.note_unseen(
                "retry_on",
                "a connection that is refused was not tried, only one that is closed",
            );
        }
    }
}
