//! `stormgauge run --until-decided`

use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::flags::time;
use super::{gate, report, sending_load};
use crate::error::{Error, Exit, Result};
use crate::gate::{Gate, Limit};
use crate::input::{Node, Origin};
use crate::plan::{Arm, Job, Plan, UntilDecided};
use crate::record::Run;
use crate::terms::MOST_CALLS;
use crate::units::counted;
use crate::{console, render, runner};

const BUDGET: Duration = Duration::from_secs(600);

#[derive(clap::Args)]
#[command(next_help_heading = "A gate that runs until it is decided")]
pub struct Flags {
    /// Have a baseline and a candidate take turns in short slices until the limits are decided, and exit as `gate` does
    #[arg(long, conflicts_with_all = ["like", "shard", "quick", "cold", "warm"])]
    until_decided: bool,
    /// A limit, in place of all the baseline's; repeat it for several
    #[arg(long, value_name = "EXPR", requires = "until_decided")]
    limit: Vec<String>,
    /// The most wall time to spend [default: 10m]
    #[arg(long, value_name = "TIME", requires = "until_decided")]
    budget: Option<String>,
    /// Calls in a slice [default: as few as the limits and the load allow]
    #[arg(long, value_name = "CALLS", requires = "until_decided", value_parser = clap::value_parser!(u64).range(1..=MOST_CALLS))]
    slice: Option<u64>,
}

impl Flags {
    /// Also gives the workloads the limits of `--limit`, so that `gate` finds them in the run folders.
    pub fn read(
        &self,
        began: Instant,
        jobs: &mut [Job],
        arms: &[Arm],
    ) -> Result<Option<UntilDecided>> {
        if !self.until_decided {
            return Ok(None);
        }
        let [baseline, candidate] = arms else {
            return Err(Error::input(format!(
                "it takes a baseline and a candidate, and this run has {}",
                counted(arms.len() as u64, "arm")
            ))
            .at("--until-decided")
            .help(
                "give two workloads, or one workload and --policy twice; the first is the baseline",
            ));
        };
        let [before, after] = [baseline, candidate].map(|arm| &jobs[arm.job].workload);
        if before.quick || after.quick {
            return Err(Error::input("a quick storm gives no figures to compare slice by slice")
                .at(before.origin("quick"))
                .help("remove `quick`"));
        }
        let load = |job: usize| {
            let Job { workload, prompts, .. } = &jobs[job];
            (
                workload.seed,
                workload.phases.clone(),
                workload.deadlines(),
                workload.faults.clone(),
                prompts.sha256.clone(),
            )
        };
        if load(baseline.job) != load(candidate.job) {
            return Err(Error::new(Exit::Inconclusive, "the two sides differ in their prompts, phases, faults, deadline or seed, so they cannot be compared")
                .at("--until-decided")
                .help("give both the same load, as by `extend`"));
        }
        let limits = gate::limits(&self.limit, after, Some(&before.limits))?;
        if !self.limit.is_empty() {
            for job in jobs.iter_mut() {
                job.workload.limits = Limit::flagged(&self.limit);
                job.limits.clone_from(&limits);
            }
        }
        let budget = time(&self.budget)
            .map(|text| Node::from_json("--budget", &text, &Origin::flag("--budget")).duration());
        let asked = UntilDecided {
            began,
            budget: budget.transpose()?.unwrap_or(BUDGET),
            limits,
            slice: self.slice,
        };
        asked.refuse_unfit_limits(jobs.iter().any(|job| job.judge.is_some()))?;
        Ok(Some(asked))
    }
}

/// Runs the plan, and prints what `gate` says of its two folders.
pub fn carry_out(plan: Plan) -> Result<Exit> {
    let limits = plan.until_decided.as_ref().map(|asked| asked.limits.clone()).unwrap_or_default();
    let finished = sending_load(async |interrupt| runner::run(plan, interrupt).await)?;
    let conclude =
        |folder: &PathBuf| report::conclude(folder).and_then(|(run, _, saved)| saved.map(|()| run));
    let runs: Vec<Run> = finished.folders.iter().map(conclude).collect::<Result<_>>()?;
    let gate = Gate::judge(&runs[1], Some(&runs[0]), &limits, None)?;
    console::progress("");
    console::result(&render::text(&render::gate::blocks(&gate)))?;
    runs.iter().for_each(|run| report::say_saved(&run.folder));
    finished.verdict.map(|()| gate::exit_of(&gate))
}
