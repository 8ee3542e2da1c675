//! A run from start to end: pins, capacity, then the arms in turn, cold and warm.

mod answer_checker;
mod calibration;
pub mod destinations;
pub mod event_loop;
mod fault_method;
mod faults;
mod host;
mod judge_queue;
mod live;
mod liveness;
mod metrics_endpoint;
mod model_watch;
mod pass;
pub mod pinning;
mod preflight;
mod probe;
mod range;
mod repeat;
mod reset;
mod sampling;
mod session;
mod sharding;
mod simulated;
mod sizing;
mod target;
pub mod trial;
mod unmeasured;

use std::path::PathBuf;

pub use host::Host;

use crate::error::Result;
use crate::os::{Interrupt, make_room_for_files};
use crate::plan::{Plan, UntilDecided};
use crate::record::{Claim, RunEnd};
use session::Session;

pub struct Finished {
    /// The run folder of each arm, whether it is complete or partial.
    pub folders: Vec<PathBuf>,
    /// The error, if any, that came after the load had begun. A dead server is a result, and not an
    /// error.
    pub verdict: Result<()>,
}

/// Carries out a plan. An error means that no measured load was sent and no folder is left behind.
pub async fn run(mut plan: Plan, interrupt: &Interrupt) -> Result<Finished> {
    if plan.sharding.is_some() {
        plan.arms.iter().try_for_each(|arm| sharding::check(&plan.jobs[arm.job], &arm.policy))?;
    }
    if plan.simulation.is_none() {
        let (limit, shards) = (make_room_for_files(), plan.shard().count);
        plan.jobs.iter().try_for_each(|job| job.check_open_files(limit, shards))?;
    }
    let mut claims =
        plan.arms.iter().map(|arm| Claim::new(&arm.folder)).collect::<Result<Vec<_>>>()?;
    // The first claim made the arms' common folder. It is dropped last, so that it finds the folder
    // empty.
    claims.reverse();

    let until_decided = plan.until_decided.take();
    let interrupt = &interrupt.or_at(until_decided.as_ref().map(UntilDecided::budget_end));
    let preparing = Session::prepare(plan, until_decided.as_ref(), &mut claims, interrupt);
    let mut session = interrupt.or(preparing).await?;
    let ending = match &until_decided {
        Some(asked) => session.run_until_decided(asked).await,
        None => session.run_repeats().await,
    };
    Ok(session.close(ending).await)
}

/// How a run that sent load came to its end.
pub type Ending = Result<(RunEnd, Option<String>)>;
