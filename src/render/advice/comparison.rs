//! The next step after a comparison.

use super::PREDICTION;
use super::command::{gate_command, run_in_turns};
use crate::compare::{Candidate, Comparison, Conclusion};
use crate::config::MOST_REPEATS;
use crate::record::Run;
use crate::render::page::NextStep;
use crate::terms::WarningCode;

const ENOUGH_REPEATS: u64 = 5;

/// `run` is the run of the `candidate`.
pub fn after_comparison(comparison: &Comparison, candidate: &Candidate, run: &Run) -> NextStep {
    let (base, name) = (&comparison.baseline, &candidate.name);
    let baseline = comparison.arms[0].1.run;
    let has = |code| candidate.callouts.iter().any(|callout| callout.code == code);
    let repeats = run.workload.repeats.warm;
    let again = |words: String, repeats: u64| {
        NextStep::new(
            words,
            run_in_turns(baseline, run, repeats.clamp(ENOUGH_REPEATS, MOST_REPEATS)),
        )
    };
    let words = |words: String| NextStep::new(words, None);
    // These cautions bear on every figure of a run, so no conclusion is acted on before they are gone.
    let flaw = [
        WarningCode::ServerDied,
        WarningCode::GeneratorLag,
        WarningCode::GeneratorBound,
        WarningCode::SpeedDrift,
        WarningCode::StormTooSmall,
    ];
    match candidate.conclusion() {
        Conclusion::Incomparable => words(
            "Make two complete runs under the same load. One `stormgauge run` does that, if it is \
             given both workloads or both policies."
                .to_owned(),
        ),
        _ if has(WarningCode::FewRepeats) => again(
            format!("Run both again with {ENOUGH_REPEATS} repeats, to tell a change from noise."),
            repeats,
        ),
        _ if flaw.into_iter().any(has) => words(
            "Do not act on this result yet. Fix what the cautions name, and run both again.".to_owned(),
        ),
        Conclusion::Unclear | Conclusion::TooFewRepeats => again(
            "A change as large as the intervals below could still be hidden. If that would matter, \
             run both again with more repeats."
                .to_owned(),
            2 * repeats,
        ),
        _ if has(WarningCode::Confounded) => words(
            "Run both again with only the policy changed, to see how much of this it causes.".to_owned(),
        ),
        _ if has(WarningCode::RanApart) => again(
            "The machine's speed may have changed between the runs. To rule that out, have the two \
             take turns in one run."
                .to_owned(),
            repeats,
        ),
        Conclusion::Worse => words(format!("Keep {base}, unless {name} has a benefit that these runs do not measure.")),
        Conclusion::FasterButWorse => words(format!(
            "Do not choose {name} for its speed, unless you accept the lost or worse answers."
        )),
        Conclusion::TradeOff => NextStep::new(
            format!("Decide whether the gain of {name} is worth the loss. `stormgauge gate` judges both by your limits."),
            gate_command(baseline, run),
        ),
        Conclusion::Better if comparison.simulated => words(PREDICTION.to_owned()),
        Conclusion::Better => NextStep::new(
            format!("Better may not be good enough. `stormgauge gate` checks {name} against your limits."),
            gate_command(baseline, run),
        ),
    }
}
