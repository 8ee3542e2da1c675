//! Selects the limits that apply to a steady load.

use super::SearchContext;
use crate::config::Workload;
use crate::error::{Error, Result};
use crate::gate::Limit;
use crate::input::Origin;
use crate::terms::{CacheState, WarningCode};

const WITHOUT_LIMITS: &str = "timely >= 95%";

/// Returns the usable limits as written, and the number of calls that they need in each repeat.
pub fn steady(
    context: &mut SearchContext,
    workload: &Workload,
    flagged: &[String],
    is_sweep: bool,
) -> Result<(Vec<(String, Origin)>, u64)> {
    let is_flagged = !flagged.is_empty();
    let written = if is_flagged { Limit::flagged(flagged) } else { workload.limits.clone() };
    let (mut kept, mut fewest_calls) = (Vec::new(), 1);
    for (limit, (text, origin)) in Limit::read_all(&written, workload)?.iter().zip(written) {
        match unfit(limit) {
            Some(why) if is_flagged => {
                return Err(Error::input(format!("`{}` {why}", limit.text))
                    .at(origin)
                    .help("give an absolute limit, such as 'ttft.p95 < 2s'"));
            }
            Some(why) => context.warn(WarningCode::LimitLeftOut, format!("`{}` {why}", limit.text)),
            None => {
                // Classes are drawn at random, so a limit on one class needs calls to spare.
                let class = limit.measure.slice.class.map(|class| &workload.classes[class]);
                let times = class.map_or(1.0, |class| 150.0 / class.share);
                fewest_calls =
                    fewest_calls.max((limit.measure.figure.fewest_calls() as f64 * times) as u64);
                kept.push((text, origin));
            }
        }
    }
    if kept.is_empty() && workload.has_deadline() {
        kept.push((WITHOUT_LIMITS.to_owned(), workload.origin("deadline").clone()));
    }
    if kept.is_empty() && !is_sweep {
        return Err(Error::input("there is no limit to hold a rate to, and no deadline")
            .at(workload.origin("gate.limits"))
            .help("give --limit 'ttft.p95 < 2s', or add [gate] limits or a `deadline`"));
    }
    Ok((kept, fewest_calls))
}

fn unfit(limit: &Limit) -> Option<&'static str> {
    let (slice, figure) = (limit.measure.slice, &limit.measure.figure);
    let reasons = [
        (limit.is_relative(), "is relative, and a search has no baseline"),
        (!figure.is_per_repeat(), "is of a whole run, and not of a steady load"),
        (slice.state == CacheState::Cold, "is of cold repeats, and a search makes none"),
        (slice.phase > Some(0), "is of a later phase, and a search keeps only the first"),
        (figure.is_throughput() || figure.needs_price(), "only echoes the load that is offered"),
    ];
    reasons.into_iter().find_map(|(holds, why)| holds.then_some(why))
}
