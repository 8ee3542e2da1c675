//! A run from start to end: pins, capacity, then the arms in turn, cold and warm.

mod answers;
mod between;
mod docket;
mod doubts;
mod examiner;
mod host;
mod interrupt;
mod job;
mod ledger;
mod live;
mod pass;
mod real_time;
mod repeat;
mod sampling;
mod session;
mod sizing;
mod target;
pub mod trial;
mod unmeasured;
mod virtual_time;

use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;

pub use host::Host;
pub use interrupt::Interrupt;
pub use job::{Arm, Job, Plan};

use crate::error::Result;
use crate::record::{Claim, RunEnd};
use session::Session;

pub struct Finished {
    /// One for each arm, whole or partial.
    pub folders: Vec<PathBuf>,
    /// What went wrong after the load had begun. A dead server is a result, and not here.
    pub verdict: Result<()>,
}

/// An error means that no measured load was sent and no folder is left behind.
pub async fn run(plan: Plan, interrupt: &Interrupt) -> Result<Finished> {
    let open_files = rlimit::increase_nofile_limit(u64::MAX).unwrap_or(u64::MAX);
    if plan.simulation.is_none() {
        plan.jobs.iter().try_for_each(|job| job.check_open_files(open_files))?;
    }
    let mut claims =
        plan.arms.iter().map(|arm| Claim::new(&arm.folder)).collect::<Result<Vec<_>>>()?;
    // Dropped in this order, the claim that made the arms' common folder finds it empty.
    claims.reverse();

    let mut session = interrupt.or(Session::prepare(plan, &mut claims, interrupt)).await?;
    let ending = session.run_repeats().await;
    Ok(session.close(ending).await)
}

/// How a run that sent load came to its end.
pub type Ending = Result<(RunEnd, Option<String>)>;

/// Unlike any other run's, whatever the seed: it keeps one run's prompts out of another's cache.
pub fn unique_id() -> String {
    format!("{:012x}", RandomState::new().hash_one(std::process::id()) >> 16)
}
