//! The worst that a figure could be, had the lost calls been answered.
//!
//! A figure of answers improves when the bad ones are lost, so each lost call counts as a bad one.
//! Calls that the gateway refused are left out: it decides before there is an answer, so it cannot
//! pick the bad ones.

use super::Stats;
use super::tokens::{TokenSum, cost_per_million};
use crate::record::CallRecord;
use crate::terms::Outcome;

/// A direction of change, such as the one in which a figure improves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Down,
    Up,
}

#[derive(Clone, Copy)]
pub struct Setting {
    /// A limit wants the figure to go this way.
    pub wanted: Way,
    /// No answer can have more tokens than this.
    pub max_tokens: Option<u64>,
    pub price_per_hour: Option<f64>,
}

/// Makes a completed call count as one that failed.
pub fn lose(call: &mut CallRecord) {
    (call.outcome, call.quality) = (Outcome::Error, None);
}

fn lost(stats: &Stats) -> u64 {
    stats.calls - stats.completed - stats.gaps.never_sent
}

/// A lost call of a burst or a closed loop might have kept it going for any time.
pub fn rate(stats: &Stats, seen: Option<f64>) -> Option<f64> {
    seen.filter(|_| !stats.gaps.span_may_be_cut_short)
}

pub fn output_tokens(stats: &Stats, setting: Setting) -> Option<f64> {
    tokens(stats, stats.gaps.tokens.output, setting)
}

pub fn tokens(stats: &Stats, sum: TokenSum, setting: Setting) -> Option<f64> {
    let unknown = match setting.wanted {
        Way::Up => 0,
        Way::Down => stats.calls - stats.completed + sum.uncounted,
    };
    let most = if unknown > 0 { unknown as f64 * setting.max_tokens? as f64 } else { 0.0 };
    (stats.gaps.tokens.generated() > sum.uncounted).then_some(sum.counted as f64 + most)
}

pub fn answer_tokens(stats: &Stats, setting: Setting) -> Option<f64> {
    let never_sent = if setting.wanted == Way::Up { stats.gaps.never_sent } else { 0 };
    let left_out = never_sent + stats.gaps.tokens.tokenless;
    Some(output_tokens(stats, setting)? / (stats.calls - left_out) as f64)
}

/// Losing the short answers would raise the mean of the others, so the mean is over all calls.
pub fn tokens_per_s(stats: &Stats, sum: TokenSum) -> Option<f64> {
    let calls_per_s = rate(stats, stats.completed_per_hour)? / 3600.0;
    (sum.counted > 0).then(|| sum.counted as f64 / stats.calls as f64 * calls_per_s)
}

pub fn cost(stats: &Stats, sum: TokenSum, setting: Setting) -> Option<f64> {
    cost_per_million(setting.price_per_hour, tokens_per_s(stats, sum))
}

/// Nothing shows how much energy a lost call would have taken.
pub fn energy(stats: &Stats, seen: Option<f64>) -> Option<f64> {
    seen.filter(|_| stats.answered() == stats.calls)
}

/// A call that the gateway refused would have taken an execution.
pub fn amplification(stats: &Stats) -> Option<f64> {
    stats.amplification?;
    Some((stats.storm.executions? + stats.gaps.shed) as f64 / stats.calls as f64)
}

/// Executions that the server refused cost it nothing, and must not dilute the waste.
pub fn wasted(stats: &Stats) -> Option<[u64; 2]> {
    let wasted = stats.storm.wasted?.executions;
    Some([wasted, stats.storm.executions?.min(wasted + stats.completed)])
}

pub fn quality(stats: &Stats) -> Option<[u64; 2]> {
    let quality = stats.quality.as_ref().filter(|quality| any_has_text(stats, quality.checked))?;
    Some([quality.passed, quality.checked + quality.unjudged + unassessed(stats)])
}

pub fn empty(stats: &Stats) -> Option<[u64; 2]> {
    let answers = stats.answers.filter(|answers| any_has_text(stats, answers.count))?;
    Some([answers.empty, answers.count].map(|count| count + unassessed(stats)))
}

/// Takes the number of answers that have some fault in their text, such as a loop. A call that came
/// back empty could have had it too.
pub fn faults(stats: &Stats, faulty: u64) -> Option<[u64; 2]> {
    let answers = stats.answers.filter(|answers| any_has_text(stats, answers.count))?;
    let all = answers.count + unassessed(stats);
    Some([all.min(faulty + lost(stats)), all])
}

/// Takes a number of assessed answers. Empty replies are assessed too, but they must not make a
/// figure known that would be unknown had those calls failed in another way.
fn any_has_text(stats: &Stats, assessed: u64) -> bool {
    assessed > stats.outcomes[&Outcome::Empty]
}

/// A call that came back empty is lost, but it is among the assessed answers already.
fn unassessed(stats: &Stats) -> u64 {
    lost(stats).saturating_sub(stats.outcomes[&Outcome::Empty])
}
