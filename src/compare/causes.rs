//! Says why a latency moved: how much of the change in its mean each cause accounts for.

use serde::Serialize;

use super::{policy_differences, speed_drift};
use crate::analysis::{Figure, Measure, Measured, Slice, Stats};
use crate::units::time_ms;

const COSTS: [&str; 2] = ["prefill_cost", "decode_cost"];
/// A cause is named if it has this share of all the movement.
const NOTABLE: f64 = 0.1;

#[derive(Serialize)]
pub struct Causes {
    /// This is `ttft.mean` or `e2e.mean`, of the completed warm calls.
    pub figure: &'static str,
    pub change_ms: f64,
    /// The parts add up to the change. The largest comes first.
    pub parts: Vec<Part>,
    pub words: String,
}

#[derive(Serialize)]
pub struct Part {
    pub cause: Cause,
    pub change_ms: f64,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    PrefillCost,
    DecodeCost,
    /// Waiting anywhere, and sharing the server's batches with more calls.
    Queueing,
    Retries,
    AnswerLength,
    Machine,
}

impl Causes {
    /// Both runs must have been measured by these.
    pub fn measures() -> impl Iterator<Item = Measure> {
        COSTS.into_iter().filter_map(Figure::named).map(|cost| Measure::of(cost, Slice::WARM))
    }

    /// Takes the times that moved. Returns `None` if there are none, or if no call completed.
    pub fn of(
        moved: impl Iterator<Item = Figure>,
        baseline: &Measured,
        candidate: &Measured,
    ) -> Option<Self> {
        let ends_at_first_token =
            |time: Figure| matches!(time.name(), "ttft" | "queue_wait" | "prefill");
        let is_ttft = moved.map(ends_at_first_token).reduce(|all, one| all && one)?;
        let (before, after) = (&baseline.summary.warm, &candidate.summary.warm);
        let mean = |stats: &Stats| {
            if is_ttft { stats.ttft_ms?.mean.ms() } else { stats.e2e_ms?.mean.ms() }
        };
        let change_ms = mean(after)? - mean(before)?;
        let (was, is) = (before.breakdown_ms.as_ref()?, after.breakdown_ms.as_ref()?);

        let typical = |side: &Measured, cost: Measure| {
            Some(cost.typical(side.seen(cost)?)).filter(|ms| ms.is_finite() && *ms > 0.0)
        };
        let costs: Vec<_> = Self::measures()
            .map(|cost| typical(baseline, cost).zip(typical(candidate, cost)))
            .collect();
        let growth = |cost: usize| costs[cost].map_or(0.0, |(before, after)| after / before - 1.0);
        let each =
            |stats: &Stats, tokens: Option<u64>| Some(tokens? as f64 / stats.completed as f64);
        let computed =
            before.prompt_tokens.map(|all| all.saturating_sub(before.cached_tokens.unwrap_or(0)));
        let by_cost =
            costs[0].zip(each(before, computed)).map(|((cost, _), tokens)| cost * tokens / 1e3);
        let prefill = was.prefill.or(by_cost).unwrap_or(0.0) * growth(0);
        // Decoding starts after the first token.
        let lengths = each(before, before.output_tokens).zip(each(after, after.output_tokens));
        let length = lengths
            .filter(|&(before, _)| before > 1.0)
            .map_or(1.0, |(before, after)| (after - 1.0) / (before - 1.0));
        let decode_ms = was.decode.filter(|_| !is_ttft).unwrap_or(0.0);
        let decode = decode_ms * length * growth(1);

        // A server that is the same has the same costs. If they moved, the machine moved them, or a
        // policy that lets more calls share a batch.
        let is_same_server = baseline.run.has_server_of(candidate.run);
        let has_new_policy = !policy_differences(baseline.run, &candidate.run.policy).is_empty();
        let lag = is.send_lag - was.send_lag;
        let mut parts = match is_same_server {
            false => vec![
                (Cause::PrefillCost, prefill),
                (Cause::DecodeCost, decode),
                (Cause::Machine, lag),
            ],
            true if has_new_policy && speed_drift(baseline, candidate).is_none() => {
                vec![(Cause::Machine, lag)]
            }
            true => vec![(Cause::Machine, lag + prefill + decode)],
        };
        parts.extend([
            (Cause::Retries, is.retry - was.retry),
            (Cause::AnswerLength, decode_ms * (length - 1.0)),
        ]);
        parts.push((Cause::Queueing, change_ms - parts.iter().map(|(_, ms)| ms).sum::<f64>()));
        parts.sort_by(|a, b| b.1.abs().total_cmp(&a.1.abs()));
        let parts: Vec<_> =
            parts.into_iter().map(|(cause, change_ms)| Part { cause, change_ms }).collect();
        let words = words(is_ttft, change_ms, &parts, [growth(0), growth(1), length - 1.0]);
        Some(Self {
            figure: if is_ttft { "ttft.mean" } else { "e2e.mean" },
            change_ms,
            parts,
            words,
        })
    }
}

/// `growths` are the shares by which the two costs and the answers' length grew.
fn words(is_ttft: bool, change_ms: f64, parts: &[Part], growths: [f64; 3]) -> String {
    let movement: f64 = parts.iter().map(|part| part.change_ms.abs()).sum();
    let notable = || parts.iter().filter(|part| part.change_ms.abs() > NOTABLE * movement);
    let [prefill, decode, length] = growths.map(|growth| format!("{:+.0}%", growth * 100.0));
    let named = |part: &Part| {
        let cause = match part.cause {
            Cause::PrefillCost => format!("the cost of prefill ({prefill} per token)"),
            Cause::DecodeCost => format!("the cost of decoding ({decode} per token)"),
            Cause::Queueing => "queueing".to_owned(),
            Cause::Retries => "retries".to_owned(),
            Cause::AnswerLength => format!("the answers' length ({length})"),
            Cause::Machine => {
                "the machine's speed, or a change to the server that the runs did not record"
                    .to_owned()
            }
        };
        format!(
            "{}{} from {cause}",
            if part.change_ms < 0.0 { "-" } else { "+" },
            time_ms(part.change_ms.abs())
        )
    };
    let adds = |cause| {
        parts.iter().any(|part| {
            part.cause == cause && part.change_ms * change_ms.signum() > 0.02 * movement
        })
    };
    let work = [Cause::PrefillCost, Cause::DecodeCost, Cause::AnswerLength, Cause::Machine];
    let is_magnified = parts[0].cause == Cause::Queueing
        && (work.into_iter().any(adds) || growths[1] * change_ms.signum() > 0.05);
    let magnified = format!(
        ". A queue magnifies any change in the work of a call, and here prefill changed by {prefill} per token, decoding by {decode} and the answers' length by {length}"
    );
    format!(
        "the mean {} of the completed calls {} by {}: {}{}",
        if is_ttft { "TTFT" } else { "time end to end" },
        if change_ms < 0.0 { "fell" } else { "rose" },
        time_ms(change_ms.abs()),
        notable().map(named).collect::<Vec<_>>().join(", "),
        if is_magnified { &magnified } else { "" }
    )
}
