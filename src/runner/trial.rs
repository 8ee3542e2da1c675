//! The parts of the runner that a search needs besides whole runs.

use std::time::{Duration, Instant};

use super::pass::{Pass, PassEvent, virtual_time};
use super::simulated::Simulated;
use super::target::{Caching, Target};
use super::unmeasured::Unmeasured;
use super::{Host, reset};
use crate::analysis::Milestones;
use crate::config::Policy;
use crate::error::Result;
use crate::os::Interrupt;
use crate::plan::Job;
use crate::record::{CallRecord, Capacity};
use crate::schedule::Schedule;
use crate::sim::ServerProfile;
use crate::terms::{Repeat, Warning};

/// A job on simulated servers. It records nothing, and threads can share it.
pub struct Bench(Target);

/// One repeat, on a server that starts idle and with an empty cache.
pub struct Trial<'a> {
    pub model: ServerProfile,
    pub schedule: &'a Schedule,
    pub repeat: Repeat,
    pub policy: &'a Policy,
    pub drain: Duration,
}

impl Bench {
    pub fn new(job: Job, model: ServerProfile) -> Result<Self> {
        Target::simulated(job, model).map(Self)
    }

    pub fn job(&self) -> &Job {
        &self.0.job
    }

    pub async fn capacity(&self, interrupt: &Interrupt) -> Result<Capacity> {
        warm_capacity(&self.0, interrupt).await
    }

    /// Passes each call to `each`.
    pub fn play(
        &self,
        Trial { model, schedule, repeat, policy, drain }: Trial,
        interrupt: &Interrupt,
        mut each: impl FnMut(&CallRecord),
    ) -> Result<Milestones> {
        let pass = Pass {
            target: &self.0,
            classes: &self.job().workload.classes,
            freshness: self.0.freshness(&Caching::AsAsked),
            schedule,
            repeat,
            policy,
            drain,
            id: "trial".to_owned(),
            clock: Instant::now(),
            is_measured: true,
            cutoff: None,
        };
        let server = Simulated::new(model);
        let mut milestones = Milestones::default();
        virtual_time::run(&pass, &server, interrupt, |pass_event| {
            pass_event.note_in(&mut milestones, schedule);
            if let PassEvent::Call(call, _) = pass_event {
                each(&call);
            }
            Ok(())
        })?;
        Ok(milestones)
    }
}

/// Measures the capacity of the simulated server `model`, or of the real server if that is `None`.
pub async fn capacity(
    job: Job,
    model: Option<ServerProfile>,
    allow_drift: bool,
    interrupt: &Interrupt,
) -> Result<Capacity> {
    let mut host = Host::default();
    let target = match model {
        Some(model) => Target::simulated(job, model)?,
        None => Target::open(&mut host, job, allow_drift).await?,
    };
    warm_capacity(&target, interrupt).await
}

async fn warm_capacity(target: &Target, interrupt: &Interrupt) -> Result<Capacity> {
    // As in a run, the warm-up uses none of the measurement's seeds. Other prompts would give
    // another capacity, and so a search would try another load than `run` does.
    if !target.job.preparation.is_warm {
        Unmeasured::new(target, interrupt).warm_up().await?;
    }
    Unmeasured::new(target, interrupt).measure_capacity().await
}

/// Waits until a real server has finished the work that an earlier run abandoned.
pub async fn let_drain(job: Job, allow_drift: bool) -> Result<Option<Warning>> {
    let patience = job.workload.drain;
    let target = Target::open(&mut Host::default(), job, allow_drift).await?;
    Ok(reset::drain(&target, patience).await)
}
