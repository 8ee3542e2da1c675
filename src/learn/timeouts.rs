//! Tells a client's timeouts apart by three kinds of delay.
//!
//! An answer that keeps coming can only meet a limit on the whole attempt. One that falls silent
//! after its headers meets an idle timeout too, and one with no headers meets any of them.

use std::cell::Cell;
use std::time::Duration;

use super::scripted::{Failure, PRELUDE, Script, Treatment};
use super::trial::{Trial, Trials};
use super::{Attempt, Learned, waits};
use crate::config::{Backoff, OnTimeout};
use crate::error::Result;
use crate::units::{self, Time};

/// Once one timeout is known, another kind is waited for this many times as long, or at least so long.
const FURTHER_WATCH: u32 = 10;
const LEAST_WATCH: Duration = Duration::from_secs(15);
/// Times within this ratio come from the same limit.
const SAME_LIMIT: f64 = 0.85;

pub struct Silences {
    pub before_headers: Trial,
    after_headers: Trial,
    /// A client that has work to do after the headers starts its idle timeout late. This run gives it
    /// time for that, and is made only if such a delay could explain the other two.
    after_tokens: Option<Trial>,
    trickle: Trial,
}

pub async fn provoke(trials: &Trials) -> Result<Silences> {
    let shortest = Cell::new(None::<Duration>);
    let is_watched_out = |attempts: &[Attempt], now: Time| {
        let Some(first) = attempts.first() else { return false };
        match first.ended.or(attempts.get(1).map(|second| second.arrived)) {
            Some(end) => {
                shortest.set(shortest.get().into_iter().chain([end - first.arrived]).min())
            }
            None => {
                return shortest.get().is_some_and(|known| {
                    now > first.arrived + (known * FURTHER_WATCH).max(LEAST_WATCH)
                });
            }
        }
        false
    };
    let has_timed_out =
        |attempts: &[Attempt], now| is_watched_out(attempts, now) || attempts.len() > 1;
    let (before_headers, after_headers, trickle) = tokio::try_join!(
        biased;
        watch(trials, Treatment::Silence, &is_watched_out),
        watch(trials, Treatment::SilenceAfterHeaders, &has_timed_out),
        watch(trials, Treatment::Trickle, &has_timed_out),
    )?;
    let [before_s, after_s, whole_s] =
        [&before_headers, &after_headers, &trickle].map(|trial| patience_s(&trial.attempts, None));
    let prelude_s = PRELUDE.as_secs_f64();
    let may_be_late = before_s.zip(after_s).is_some_and(|(before_s, after_s)| {
        (after_s - prelude_s..after_s * SAME_LIMIT).contains(&before_s)
            && whole_s.is_none_or(|whole_s| after_s + prelude_s < whole_s)
    });
    let after_tokens = match may_be_late {
        true => Some(watch(trials, Treatment::SilenceAfterTokens, &has_timed_out).await?),
        false => None,
    };
    Ok(Silences { before_headers, after_headers, after_tokens, trickle })
}

/// `is_enough` also sees the attempts of a command that has ended, which may have timed out as it did.
async fn watch(
    trials: &Trials,
    treatment: Treatment,
    is_enough: &dyn Fn(&[Attempt], Time) -> bool,
) -> Result<Trial> {
    let trial = trials.run(Script::always(treatment), is_enough).await?;
    is_enough(&trial.attempts, trial.watched_until);
    Ok(trial)
}

/// Returns the seconds that the client bore a delay, or `None` if it never gave up.
fn patience_s(attempts: &[Attempt], backoff: Option<Backoff>) -> Option<f64> {
    let bore = |number: usize| {
        let attempt: &Attempt = attempts.get(number)?;
        let end = match attempts.get(number + 1).filter(|next| attempt.is_left_open_for(next)) {
            Some(next) => {
                let pause = backoff.map(|all| {
                    all.wait(number as u32, None, 0.5) + all.extra.unwrap_or_default() / 2
                });
                next.arrived.saturating_sub(pause.unwrap_or_default())
            }
            None => attempt.ended?,
        };
        Some(end.saturating_sub(attempt.arrived).as_secs_f64())
    };
    let first = bore(0)?;
    // A limit over all attempts cuts the last one short, and a slow exit makes it look long.
    let is_alike = |&seconds: &f64| seconds.min(first) >= seconds.max(first) * SAME_LIMIT;
    waits::median((0..attempts.len()).filter_map(bore).filter(is_alike).collect())
}

impl Silences {
    /// Tells whether the limit that ended a slow answer covers all attempts together. To see that,
    /// the first attempt fails late with the status `retried`, and the second has the slow answer.
    pub async fn limit_spans_attempts(
        &self,
        trials: &Trials,
        retried: Option<u16>,
    ) -> Result<bool> {
        let is_last = self.trickle.attempts.len() == 1;
        let limit_s = patience_s(&self.trickle.attempts, None).filter(|_| is_last);
        let Some((limit_s, code)) = limit_s.zip(retried) else { return Ok(false) };
        let shortest_s =
            patience_s(&self.before_headers.attempts, None).unwrap_or(limit_s).min(limit_s);
        let late =
            Failure { delay: Duration::from_secs_f64(shortest_s / 2.0), ..Failure::of(code) };
        let script = Script { first: Treatment::Fail(late), later: Treatment::Trickle };
        let trial = trials.run(script, |attempts, _| attempts.len() > 2).await?;
        Ok(match trial.attempts[..] {
            [first, Attempt { ended: Some(end), .. }] => {
                ((end - first.arrived).as_secs_f64() - limit_s) < shortest_s / 4.0
            }
            // The limit ran out during the backoff.
            [_] => trial.exit.is_some(),
            _ => false,
        })
    }

    pub fn set_timeouts(&self, learned: &mut Learned, limit_spans_attempts: bool) {
        let trials = [&self.trickle, &self.after_headers, &self.before_headers];
        let patience_s = |trial: &Trial| patience_s(&trial.attempts, learned.layer.backoff);
        let mut times_s = trials.map(patience_s);
        if let Some(with_prelude_s) = self.after_tokens.as_ref().and_then(patience_s) {
            times_s[1] = Some(with_prelude_s - PRELUDE.as_secs_f64());
        }
        let mut limits_s = [None::<f64>; 3];
        for (place, key) in ["timeout", "idle_timeout", "header_timeout"].into_iter().enumerate() {
            let trial = trials[place];
            match (times_s[place], trial.attempts.first()) {
                (Some(seconds), _) => match limits_s.iter_mut().flatten().last() {
                    // A client's own delays only add, so the shorter time is the better measure.
                    Some(known_s) if seconds >= *known_s * SAME_LIMIT => {
                        *known_s = known_s.min(seconds)
                    }
                    _ => limits_s[place] = Some(seconds),
                },
                (None, Some(first)) => {
                    let watched = units::time(trial.watched_until.saturating_sub(first.arrived));
                    learned.note_unseen(
                        key,
                        format!(
                            "the client was still waiting after {watched}, so any limit is longer"
                        ),
                    );
                }
                (None, None) => {
                    learned.note_unseen(key, "the budget was spent before this was tried")
                }
            }
        }
        let layer = &mut learned.layer;
        [layer.timeout, layer.idle_timeout, layer.header_timeout] =
            limits_s.map(|limit| limit.map(waits::rounded));
        if limit_spans_attempts {
            layer.total_timeout = layer.timeout.take();
        }
        if self.before_headers.attempts.windows(2).any(|pair| pair[0].is_left_open_for(&pair[1])) {
            layer.on_timeout = OnTimeout::Abandon;
        }
        if self.before_headers.is_undecided() {
            learned.note_unseen("on_timeout", "no timeout was seen");
            learned.note_unseen("retry_on", "no timeout was seen, so one counts as retried");
        }
    }
}
