//! Compares runs with a baseline: which settings differ, which figures changed, and how certainly.

mod causes;
mod differences;
mod prompts;
mod row;
mod verdict;

use serde::Serialize;

pub use causes::Causes;
pub use differences::{APART, Difference, DifferenceKind, Mismatch, confounders, differences};
pub use differences::{
    can_take_turns, mismatches, policy_differences, ran_apart, speed_drift, streams_differ,
};
pub use prompts::{Changed, PromptChanges};
pub use row::{Direction, Row};
pub use verdict::Conclusion;

use crate::analysis::{Among, Figure, Looks, Measure, Measured, Slice, sentence};
use crate::error::Result;
use crate::record::{self, Run};
use crate::terms::Warning;

/// Each row holds a figure's name as limits spell it, its label, and the calls that it covers.
const ROWS: [(&str, &str, Among); 35] = [
    ("recovered", "recovered", Among::All),
    ("timely", "timely", Among::All),
    ("failed", "failed", Among::All),
    ("timely_per_hour", "timely per hour", Among::All),
    ("completed_per_hour", "completed per hour", Among::All),
    ("output_tokens_per_s", "output tokens a second", Among::All),
    ("prompt_tokens_per_s", "prompt tokens a second", Among::All),
    ("output_tokens_per_s_per_user", "output tokens a second, each user", Among::Completed),
    ("prompt_tokens_per_s_per_user", "prompt tokens a second, each user", Among::Completed),
    ("amplification", "server requests per call", Among::All),
    ("wasted", "server requests wasted", Among::All),
    ("ttft.p50", "p50 TTFT", Among::All),
    ("ttft.p95", "p95 TTFT", Among::All),
    ("e2e.p50", "p50 end to end", Among::All),
    ("e2e.p95", "p95 end to end", Among::All),
    ("itl.p99", "p99 gap between chunks, if completed", Among::Completed),
    ("longest_gap.p95", "p95 longest gap, if completed", Among::Completed),
    ("ttft.mean", "mean TTFT, if completed", Among::Completed),
    ("e2e.mean", "mean end to end, if completed", Among::Completed),
    ("queue_wait.mean", "mean queue wait, if completed", Among::Completed),
    ("prefill.mean", "mean prefill, if completed", Among::Completed),
    ("decode.mean", "mean decode, if completed", Among::Completed),
    ("prefill_cost", "prefill time per 1,000 tokens", Among::All),
    ("decode_cost", "decode time per token", Among::All),
    ("quality", "answers that passed", Among::All),
    ("correct_per_hour", "correct per hour", Among::All),
    ("answer_tokens", "tokens per answer", Among::All),
    ("reasoning_tokens", "reasoning tokens", Among::All),
    ("cut_off", "answers cut off", Among::All),
    ("looping", "answers looping", Among::All),
    ("empty", "answers empty", Among::All),
    ("gpu_memory", "peak GPU memory", Among::All),
    ("joules_per_output_token", "joules per output token", Among::All),
    ("wasted_energy_j", "joules wasted, estimated", Among::All),
    ("cost_per_million_output_tokens", "cost of a million output tokens", Among::All),
];

#[derive(Serialize)]
pub struct Comparison<'a> {
    pub format: u64,
    /// The verdict sums up the comparison in one sentence.
    pub verdict: String,
    pub simulated: bool,
    pub baseline: String,
    pub candidates: Vec<Candidate>,
    /// Holds each run's name and measurements, with the baseline first.
    #[serde(skip)]
    pub arms: Vec<(String, Measured<'a>)>,
}

#[derive(Serialize)]
pub struct Candidate {
    pub name: String,
    /// Lists the reasons why no change is computed. It is empty if the runs can be compared.
    pub incomparable: Vec<String>,
    pub differences: Vec<Difference>,
    /// Neither run knows these pin fields, so they could differ too.
    pub unknown: Vec<String>,
    pub figures: Vec<Row>,
    /// Says why the latency moved, if it clearly did.
    pub causes: Option<Causes>,
    pub prompts: Option<PromptChanges>,
    pub callouts: Vec<Warning>,
}

struct Line {
    figure: String,
    label: String,
    measure: Measure,
}

impl<'a> Comparison<'a> {
    /// Compares each run with the first, which is the baseline.
    pub fn of(runs: &'a [Run]) -> Result<Self> {
        let mut arms: Vec<(String, Measured)> = Vec::new();
        for (run, name) in runs.iter().zip(names(runs)) {
            let baseline = arms.first().map(|(_, baseline)| baseline);
            let baseline =
                baseline.filter(|it| mismatches(it.run, run).iter().all(|one| one.is_paired));
            let measured = Measured::take(run, &measures(run), baseline)?;
            arms.push((name, measured));
        }
        let (baseline_name, baseline) = &arms[0];
        let candidates = arms[1..].iter().map(|(name, own)| Candidate::of(name, baseline, own));
        let mut candidates: Vec<_> = candidates.collect();
        for (candidate, run) in candidates.iter_mut().zip(&runs[1..]) {
            candidate
                .prompts
                .iter_mut()
                .try_for_each(|prompts| prompts.add_texts([&runs[0], run]))?;
        }
        let verdicts: Vec<_> = candidates.iter().map(|one| one.verdict(baseline_name)).collect();
        let words = format!("compared with {baseline_name}, {}", verdicts.join("; "));
        let simulated = runs.iter().any(|run| run.header.simulated);
        Ok(Self {
            format: record::FORMAT,
            verdict: sentence(&words, simulated),
            simulated,
            baseline: baseline_name.clone(),
            candidates,
            arms,
        })
    }

    /// Yields each candidate with its measurements.
    pub fn sides(&self) -> impl Iterator<Item = (&Candidate, &Measured<'a>)> {
        self.candidates.iter().zip(self.arms[1..].iter().map(|(_, side)| side))
    }
}

/// Returns the names of the run folders, or their paths if two names are the same.
fn names(runs: &[Run]) -> Vec<String> {
    let short: Vec<_> = runs.iter().map(Run::name).collect();
    let is_unique = |name| short.iter().filter(|&other| other == name).count() == 1;
    let path = |run: &Run| run.folder.display().to_string();
    if short.iter().all(is_unique) { short } else { runs.iter().map(path).collect() }
}

/// Lists what a comparison needs to know of a run.
pub fn measures(run: &Run) -> Vec<Measure> {
    lines(run).iter().map(|line| line.measure).collect()
}

/// Lists the figures to compare: those of the whole run, then two for each phase and class.
fn lines(run: &Run) -> Vec<Line> {
    let workload = &run.workload;
    let line = |name: &str, label: String, among, slice, selector: &str| {
        let measure = Measure { among, ..Measure::of(Figure::named(name)?, slice) };
        Some(Line { figure: format!("{name}{selector}"), label, measure })
    };
    let whole = ROWS
        .iter()
        .filter_map(|&(name, label, among)| line(name, label.to_owned(), among, Slice::WARM, ""));
    let phases = workload.phases.iter().enumerate().filter(|_| workload.phases.len() > 1);
    let phases = phases
        .map(|(index, phase)| ("phase", &phase.name, Slice { phase: Some(index), ..Slice::WARM }));
    let classes = workload.classes.iter().enumerate();
    let classes = classes.filter_map(|(index, class)| {
        Some(("class", class.name.as_ref()?, Slice { class: Some(index), ..Slice::WARM }))
    });
    let served = if workload.has_deadline() { "timely" } else { "completed" };
    let parts = phases.chain(classes).flat_map(|(key, name, slice)| {
        [(served, served), ("e2e.p95", "p95 end to end")].map(|(figure, label)| {
            let selector = format!("{{{key}={name}}}");
            line(figure, format!("{key} {name}: {label}"), Among::All, slice, &selector)
        })
    });
    whole.chain(parts.flatten()).collect()
}

impl Candidate {
    /// Compares two runs whose `measures` have been taken.
    pub fn of(name: &str, baseline: &Measured, candidate: &Measured) -> Self {
        let base_lines = lines(baseline.run);
        let mismatches = mismatches(baseline.run, candidate.run);
        let unpaired = mismatches.into_iter().filter(|one| !one.is_paired).map(|one| one.words);
        let sides = [("the baseline", baseline), ("the candidate", candidate)];
        let incomplete = sides.iter().filter(|(_, side)| !side.summary.complete);
        let incomplete = incomplete.map(|(side, _)| format!("{side} is incomplete"));
        let incomparable: Vec<_> = unpaired.chain(incomplete).collect();
        let has_same_checks =
            baseline.run.header.checks_sha256 == candidate.run.header.checks_sha256;
        let looks = Looks::at([baseline.run, candidate.run]);
        let rows = lines(candidate.run).into_iter().filter_map(|line| {
            let same = base_lines.iter().find(|other| other.figure == line.figure);
            let before = same.and_then(|same| baseline.reading(same.measure));
            let is_paired = incomparable.is_empty()
                && (has_same_checks || !line.measure.figure.needs_checks())
                && (!candidate.run.workload.quick || line.measure.figure == Figure::Recovered)
                && !streams_differ(baseline.run, candidate.run, line.measure);
            let (after, are_apart) =
                (candidate.reading(line.measure)?, ran_apart(baseline.run, candidate.run));
            Row::of(line, before, after, is_paired.then_some((are_apart, looks)))
        });
        let mut rows: Vec<_> = rows.collect();
        let is_paired = incomparable.is_empty() && !candidate.run.workload.quick;
        let prompts =
            PromptChanges::of(baseline, candidate).filter(|_| is_paired && has_same_checks);
        let quality = rows.iter_mut().find(|row| row.figure == "quality");
        // The paired test sees a loss that is too small for the interval on the shares.
        if let Some((row, prompts)) =
            quality.zip(prompts.as_ref()).filter(|(row, _)| row.direction.is_none())
        {
            row.direction =
                prompts.direction.filter(|&way| way == Direction::Worse && prompts.may_be_worse);
            row.may_be_worse |= prompts.may_be_worse;
        }
        let is_latency = |time: &Figure| matches!(time.name(), "ttft" | "e2e");
        let moved = rows
            .iter()
            .filter(|row| row.direction.is_some())
            .filter_map(|row| Figure::named(&row.figure));
        let causes = Causes::of(moved.filter(is_latency), baseline, candidate);
        let mut compared = Self {
            name: name.to_owned(),
            differences: differences(baseline.run, candidate.run),
            unknown: differences::unknown_in_both(baseline.run, candidate.run),
            figures: rows,
            causes,
            prompts,
            incomparable,
            callouts: Vec::new(),
        };
        compared.callouts = verdict::callouts(&compared, baseline, candidate);
        compared
    }

    /// Sums up the comparison, in words that begin with the candidate's name.
    pub fn verdict(&self, baseline: &str) -> String {
        verdict::of(self, baseline)
    }

    pub fn conclusion(&self) -> Conclusion {
        verdict::conclusion(self)
    }

    pub fn row(&self, figure: &str) -> Option<&Row> {
        self.figures.iter().find(|row| row.figure == figure)
    }
}
