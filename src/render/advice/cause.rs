//! Explains a run's verdict from its records.

use crate::analysis::{Stats, Summary, sentence};
use crate::console::excerpt;
use crate::record::Run;
use crate::render::mark;
use crate::render::page::Facts;
use crate::terms::Outcome;
use crate::units::{count, counted, figure, share, time_ms};

/// Retries are blamed only if they made at least this many requests of each call.
const NOTABLE_AMPLIFICATION: f64 = 1.1;

/// Why a server did not recover.
#[derive(Clone, Copy, PartialEq)]
pub enum Collapse {
    /// Most calls missed the deadline even before the surge.
    LateFromTheStart,
    /// New calls alone exceed the capacity.
    TooManyCalls,
    Retries,
    Unexplained,
}

/// The load in the later half of the time that follows the last surge or fault.
struct FinalLoad {
    calls_per_s: f64,
    requests_per_s: f64,
    has_retries: bool,
}

impl FinalLoad {
    fn of(run: &Run, summary: &Summary) -> Option<Self> {
        let mut steps = summary.timeline.during_phases();
        if run.workload.quick {
            steps = &steps[..=steps.iter().rposition(|step| step.calls > 0)?];
        }
        let calm = steps.chunk_by(|a, b| a.phase == b.phase && a.fault == b.fault).next_back()?;
        let later = &calm[calm.len() / 2..];
        let stretch = summary.timeline.stretch(later);
        let calls_per_s = stretch.per_second(|step| Some(step.calls))?;
        let requests_per_s = stretch.per_second(|step| step.storm.executions)?;
        (calls_per_s > 0.0 && later[0].fault.is_none()).then(|| Self {
            calls_per_s,
            requests_per_s,
            has_retries: later.iter().any(|step| !step.storm.retries.is_empty()),
        })
    }

    fn words(&self, capacity_per_s: Option<f64>) -> String {
        let capacity = capacity_per_s.map(|most| format!(" Its capacity is {}.", figure(most)));
        format!(
            "Near the end of the run, {} new calls arrived a second, and the server got {} requests \
             a second{}.{}",
            figure(self.calls_per_s),
            figure(self.requests_per_s),
            if self.has_retries { ", retries included" } else { "" },
            capacity.unwrap_or_default()
        )
    }
}

fn capacity_per_s(summary: &Summary) -> Option<f64> {
    summary.capacity.map(|capacity| capacity.calls_per_s)
}

/// Returns the first phase, if it comes before the surge and no fault can have disturbed it.
fn calm_start(summary: &Summary) -> Option<&Stats> {
    let (name, stats) = summary.phases.first()?;
    (summary.faults.is_empty() && summary.surge.as_ref()? != name).then_some(stats)
}

impl Collapse {
    pub fn of(run: &Run, summary: &Summary) -> Self {
        let capacity = capacity_per_s(summary);
        let is_late =
            |stats: &Stats| stats.timely.is_some_and(|some| some * 2 < stats.with_deadline);
        let offered = summary.phases.last().and_then(|(_, stats)| stats.offered_per_s);
        let is_multiplied = |load: FinalLoad| {
            load.has_retries
                && load.requests_per_s >= load.calls_per_s * NOTABLE_AMPLIFICATION
                && capacity.is_none_or(|most| load.requests_per_s > most)
        };
        if calm_start(summary).is_some_and(is_late) {
            Self::LateFromTheStart
        } else if offered.zip(capacity).is_some_and(|(offered, most)| offered >= most) {
            Self::TooManyCalls
        } else if FinalLoad::of(run, summary).is_some_and(is_multiplied) {
            Self::Retries
        } else {
            Self::Unexplained
        }
    }

    /// Returns the explanation in whole sentences.
    pub fn words(self, run: &Run, summary: &Summary) -> Option<String> {
        let (warm, capacity) = (&summary.warm, capacity_per_s(summary));
        let load = FinalLoad::of(run, summary).map(|load| load.words(capacity));
        let sentences = match self {
            Self::LateFromTheStart => {
                let first = calm_start(summary)?;
                let timely = share(first.timely?, first.with_deadline);
                let took = first
                    .e2e_ms
                    .map(|times| format!("Those that completed took {} on average.", times.mean));
                [
                    Some(format!("Even before the surge, {timely} of the calls met the deadline.")),
                    took,
                    None,
                ]
            }
            Self::TooManyCalls => {
                let words =
                    "The last phase alone sends at least as many calls as the server can answer.";
                [Some(words.to_owned()), load, None]
            }
            Self::Retries => {
                let busiest = warm.storm.retries.iter().max_by_key(|&(_, &retries)| retries);
                let busiest = busiest.filter(|_| warm.storm.retries.len() > 1);
                let busiest = busiest.map(|(layer, _)| format!("The layer {layer} retried most."));
                let opening = match capacity {
                    Some(_) => "Retries kept the server overloaded.",
                    None => {
                        "Retries added to the load, but with no capacity measured the run cannot show that they alone kept the server down."
                    }
                };
                [Some(opening.to_owned()), load, busiest]
            }
            Self::Unexplained => [load, losses(warm), time_spent(warm)],
        };
        paragraph(sentences)
    }
}

fn paragraph(sentences: impl IntoIterator<Item = Option<String>>) -> Option<String> {
    let sentences: Vec<_> = sentences.into_iter().flatten().collect();
    (!sentences.is_empty()).then(|| sentences.join(" "))
}

pub fn cause(run: &Run, summary: &Summary) -> Facts {
    let (_, stats) = summary.headline();
    let recovery = summary.recovery.as_ref().filter(|_| summary.complete);
    let words = match recovery.map(|recovery| (recovery.recovered, &recovery.why)) {
        Some((Some(false), _)) => Collapse::of(run, summary).words(run, summary),
        Some((Some(true), _)) => {
            let load = FinalLoad::of(run, summary).map(|load| load.words(capacity_per_s(summary)));
            paragraph([load, losses(stats)])
        }
        Some((None, why)) => why.as_ref().map(|why| sentence(why, false)),
        None => paragraph([losses(stats), time_spent(stats)]),
    };
    let is_flawless =
        stats.completed == stats.calls && stats.timely.is_none_or(|all| all == stats.with_deadline);
    let label = if recovery.is_none() && is_flawless { "Speed" } else { "Cause" };
    words.map(|words| (label, words + mark(summary.simulated))).into_iter().collect()
}

/// Names the commonest way in which calls went unanswered.
fn losses(stats: &Stats) -> Option<String> {
    let failed = stats.outcomes.iter().filter(|&(&outcome, _)| outcome != Outcome::Completed);
    let (&outcome, &calls) = failed.max_by_key(|&(_, &calls)| calls).filter(|(_, n)| **n > 0)?;
    let (calls, how) = match outcome {
        Outcome::Refused if stats.gaps.shed * 2 > calls => {
            (stats.gaps.shed.min(calls), "refused by the gateway")
        }
        Outcome::Refused => (calls, "refused"),
        Outcome::Unfinished => (calls, "still open when the run ended"),
        _ => (calls, outcome.words()),
    };
    let verb = match (matches!(outcome, Outcome::Refused | Outcome::Unfinished), calls) {
        (false, _) => "",
        (true, 1) => "was ",
        (true, _) => "were ",
    };
    let error = stats.errors.first().filter(|_| outcome == Outcome::Error);
    let error =
        error.map(|one| format!(" The commonest error was \"{}\".", excerpt(&one.message, 120)));
    let lost = stats.calls - stats.completed;
    let subject = match lost == calls {
        true => format!("In all, {}", counted(lost, "call")),
        false => {
            format!("Of the {} that did not complete, {}", counted(lost, "call"), count(calls))
        }
    };
    Some(format!("{subject} {verb}{how}.{}", error.unwrap_or_default()))
}

/// Names the largest part of a completed call's time.
fn time_spent(stats: &Stats) -> Option<String> {
    let ms = stats.breakdown_ms.as_ref()?;
    let unsplit = match ms.decode {
        Some(_) => "the wait for the first token",
        None => "the wait for the server's reply",
    };
    let parts = [
        (ms.client_wait + ms.send_lag, "waiting in the client"),
        (ms.retry, "failed attempts and their backoff"),
        (ms.gateway_wait, "waiting in the gateway"),
        (ms.queue_wait.unwrap_or(0.0), "waiting in the server's queue"),
        (ms.prefill.unwrap_or(0.0), "reading the prompt (prefill)"),
        (ms.unsplit, unsplit),
        (ms.decode.unwrap_or(0.0), "writing the answer (decode)"),
    ];
    let (largest_ms, part) = parts.into_iter().max_by(|a, b| a.0.total_cmp(&b.0))?;
    Some(format!(
        "A completed call took {} on average. The largest part, {}, was {part}.",
        stats.e2e_ms?.mean,
        time_ms(largest_ms)
    ))
}
