//! Ranks every call's exact time, because a histogram's three digits could tip a close verdict.

use std::collections::BTreeMap;

use super::distribution::Times;
use super::figure::{Clock, Figure, GAPS, Statistic};
use super::{Among, Measure, Point, Slice};
use crate::config::Class;
use crate::record::{CallRecord, FASTEST_TOKEN_US, Figures};
use crate::terms::{Outcome, Repeat};
use crate::units::millis;

/// Measures that differ only in their statistic share one entry.
pub struct Rankings(BTreeMap<(Slice, Among, &'static str), (&'static Clock, ByRepeat)>);

type ByRepeat = BTreeMap<Repeat, Ranks>;

#[derive(Default)]
struct Ranks {
    answered_ms: Vec<f64>,
    /// Holds a lower bound on the time of each unanswered call.
    unanswered_ms: Vec<f64>,
    /// Counts the unanswered calls that the measure leaves out, as it is of completed calls.
    left_out: usize,
    /// Counts the completed calls for which this time is unknown.
    lacking: usize,
    /// Counts the answers of one token, which have no time per token.
    too_short: usize,
    /// The gaps between chunks are too many to list, so they are ranked to three digits.
    gaps: Times,
    /// Here a chunk that came together with the one before it counts as late as that one did, or a
    /// server that holds chunks back would seem to have no gaps.
    unbuffered_gaps: Times,
    /// The unanswered calls, and then the calls whose gaps are left out or unknown, could have had this
    /// many gaps.
    missing_gaps: [u64; 2],
}

impl Rankings {
    pub fn new(measures: &[Measure]) -> Self {
        let entries = measures.iter().filter_map(|measure| {
            let figure = measure.figure.pace().map_or(measure.figure, |(time, _)| time);
            let Figure::Time(clock, _) = figure else { return None };
            Some(((measure.slice, measure.among, clock.name), (clock, ByRepeat::new())))
        });
        Self(entries.collect())
    }

    pub fn add(&mut self, call: &CallRecord, (phase, class): (usize, usize), own: &Class) {
        let (repeat, figures) = (call.place.repeat, call.figures());
        for (&(slice, among, _), (clock, repeats)) in &mut self.0 {
            if !slice.holds(repeat.state, (Some(phase), Some(class)))
                || !clock.applies_to(own)
                || (among == Among::NotRefused && call.outcome == Outcome::Refused)
            {
                continue;
            }
            let ranks = repeats.entry(repeat).or_default();
            match among {
                _ if clock.name == GAPS => {
                    ranks.add_gaps(call, among, call.context.max_tokens.unwrap_or(own.max_tokens))
                }
                Among::Completed if figures.is_none() => ranks.left_out += 1,
                _ => ranks.add(call, figures.as_ref(), clock),
            }
        }
    }

    pub fn point(&self, measure: Measure, repeat: Repeat, at_worst: bool) -> Option<Point> {
        if let Some((figure, tokens)) = measure.figure.pace() {
            let time = self.point(Measure { figure, ..measure }, repeat, at_worst)?;
            let Some(tokens) = tokens else { return Some(time) };
            return (time.value > 0.0).then(|| Point::exact(tokens * 1e3 / time.value, time.base));
        }
        let Figure::Time(clock, statistic) = measure.figure else { return None };
        let ranks = self.0.get(&(measure.slice, measure.among, clock.name))?.1.get(&repeat)?;
        match at_worst {
            _ if clock.name == GAPS => ranks.of_gaps(statistic, at_worst),
            true => ranks.worst(statistic),
            false => ranks.seen(clock, statistic),
        }
    }
}

impl Ranks {
    fn add(&mut self, call: &CallRecord, figures: Option<&Figures>, clock: &Clock) {
        let first_due = call.attempts.first().map(|first| first.due_us);
        // These two times end before the server is involved, so even a failed call has them.
        let known_anyway = match clock.name {
            "send_lag" => call.send_lag_us(),
            "client_wait" => first_due.map(|due| due.saturating_sub(call.planned_us)),
            _ => None,
        };
        match known_anyway.map(Some).or(figures.map(clock.pick)) {
            None | Some(Some(u64::MAX)) => self.unanswered_ms.push(millis(least_us(call, clock))),
            Some(Some(micros)) => self.answered_ms.push(millis(micros)),
            Some(None) if clock.name == "tpot" && has_one_token(call) => self.too_short += 1,
            Some(None) if clock.name == "longest_gap" && has_one_token(call) => self.too_short += 1,
            Some(None) => self.lacking += 1,
        }
    }

    fn add_gaps(&mut self, call: &CallRecord, among: Among, max_tokens: u64) {
        match call.answer() {
            None => self.missing_gaps[usize::from(among == Among::Completed)] += max_tokens,
            Some(answer) if answer.gaps_us.is_empty() && !has_one_token(call) => {
                self.missing_gaps[1] += max_tokens
            }
            Some(answer) => {
                self.gaps.add_all(&answer.gaps_us);
                let is_real = |gap_us: &u32| u64::from(*gap_us) >= FASTEST_TOKEN_US;
                let whole_us =
                    answer.ended_us.saturating_sub(answer.sent_us).try_into().unwrap_or(u32::MAX);
                let mut burst_wait_us =
                    answer.gaps_us.iter().copied().find(is_real).unwrap_or(whole_us);
                for &gap_us in &answer.gaps_us {
                    if is_real(&gap_us) {
                        burst_wait_us = gap_us;
                    }
                    self.unbuffered_gaps.add_all(&[burst_wait_us]);
                }
            }
        }
    }

    /// Each gap that is missing counts as endless.
    fn of_gaps(&self, statistic: Statistic, at_worst: bool) -> Option<Point> {
        let [unanswered, unknown] = self.missing_gaps;
        let endless = unanswered + if at_worst { unknown } else { 0 };
        let gaps = if at_worst { &self.unbuffered_gaps } else { &self.gaps };
        let with = |endless| match statistic.rank(gaps.count() + endless) {
            Some(0) => None,
            Some(rank) => Some(gaps.at_rank(rank)),
            None => gaps.with_unanswered(endless).map(|all| all.mean),
        };
        let value = with(endless)?.ms().unwrap_or(f64::INFINITY);
        let at_least = if value.is_finite() { value } else { 0.0 };
        Some(Point { value, at_least, base: self.gaps.count() + endless })
    }

    fn seen(&self, clock: &Clock, statistic: Statistic) -> Option<Point> {
        // The report's time per token is of the answers that have one. For any other figure,
        // missing times could hide the slow calls.
        let may_lack = matches!(clock.name, "tpot" | "longest_gap") && !self.answered_ms.is_empty();
        if self.lacking + self.too_short > 0 && !may_lack {
            return None;
        }
        let mut times = [&self.answered_ms[..], &self.unanswered_ms].concat();
        let value = self.with_endless(self.unanswered_ms.len(), statistic)?;
        Some(Point { value, at_least: statistic.of(&mut times), base: times.len() as u64 })
    }

    /// Ranks last every call whose time is not known, for whatever reason.
    fn worst(&self, statistic: Statistic) -> Option<Point> {
        let unknown = self.unanswered_ms.len() + self.left_out + self.lacking;
        let base = self.answered_ms.len() + unknown + self.too_short;
        Some(Point::exact(self.with_endless(unknown, statistic)?, base as u64))
    }

    fn with_endless(&self, endless: usize, statistic: Statistic) -> Option<f64> {
        let mut times = self.answered_ms.clone();
        times.resize(times.len() + endless, f64::INFINITY);
        (!times.is_empty()).then(|| statistic.of(&mut times))
    }
}

/// The end token is counted but has no text, so an answer of one chunk may be counted as two.
fn has_one_token(call: &CallRecord) -> bool {
    call.answer().is_some_and(|answer| {
        let most = if answer.streamed && answer.chunks <= 1 { 2 } else { 1 };
        answer.output_tokens.is_some_and(|tokens| tokens <= most)
    })
}

/// Returns a lower bound on an unanswered call's time. Only a call that was given up has one, since
/// its answer would have come no sooner.
fn least_us(call: &CallRecord, clock: &Clock) -> u64 {
    let first_token = call.last_execution.as_ref().and_then(|last| last.first_token_us);
    match (call.outcome, clock.name) {
        (Outcome::TimedOut | Outcome::Unfinished, "e2e") => call.age_us(),
        (Outcome::TimedOut | Outcome::Unfinished, "ttft" | "first_answer") => {
            first_token.map_or(call.age_us(), |at| at.saturating_sub(call.planned_us))
        }
        _ => 0,
    }
}
