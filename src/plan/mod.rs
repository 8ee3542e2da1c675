//! What a run is asked to do, and everything about it that can be checked without a server.

mod shortfalls;
mod sized_storm;
mod slices;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use shortfalls::shortfalls;
pub use sized_storm::{STORM_HEIGHT, SizedStorm, Trigger, USUAL_LOAD_PCT};
pub use slices::{UntilDecided, is_steady};

use crate::config::{Length, Load, Phase, Policy, TaskShape, Workload};
use crate::error::{Error, Result};
use crate::gate::Limit;
use crate::judge::{self, Judge};
use crate::pin::Pin;
use crate::prompts::PromptSet;
use crate::record::{Capacity, Run, Sharding};
use crate::schedule::Schedule;
use crate::sim::ServerProfile;
use crate::terms::Shard;

/// This many file descriptors are reserved for stormgauge itself, beside one per call in flight.
const OWN_FILES: u64 = 64;

pub struct Plan {
    pub jobs: Vec<Job>,
    pub arms: Vec<Arm>,
    pub allow_drift: bool,
    /// If this is set, a simulated server replaces every workload's server.
    pub simulation: Option<ServerProfile>,
    pub sharding: Option<Sharding>,
    /// Live metrics are served at this address.
    pub metrics: Option<SocketAddr>,
    /// If this is set, there are two arms, and the first is the baseline.
    pub until_decided: Option<UntilDecided>,
    /// The words of the user's command, if flags could enlarge its storm. They are left out if they may
    /// hold a secret.
    pub command: Option<Vec<String>>,
}

impl Plan {
    /// Makes a plan with none of the options that only `run` has.
    pub fn of(jobs: Vec<Job>, arms: Vec<Arm>, simulation: Option<ServerProfile>) -> Self {
        Self {
            jobs,
            arms,
            allow_drift: false,
            simulation,
            sharding: None,
            metrics: None,
            until_decided: None,
            command: None,
        }
    }

    pub fn shard(&self) -> Shard {
        self.sharding.map_or(Shard::WHOLE, |own| own.shard)
    }
}

/// A workload, together with the loaded files that it names.
pub struct Job {
    pub name: String,
    pub workload: Workload,
    pub prompts: Arc<PromptSet>,
    pub pinned: Option<Pin>,
    /// This is the run that `pinned` is from, if it is not from the workload's pin file.
    pub pinned_by: Option<PathBuf>,
    /// This is the policy that the workload itself names.
    pub policy: Option<Policy>,
    pub like: Option<Like>,
    pub judge: Option<Arc<Judge>>,
    /// This hash covers every `expect` and the judge. It is `None` if no answer is checked.
    pub checks_sha256: Option<String>,
    pub limits: Vec<Limit>,
    pub preparation: Preparation,
}

/// Shortens what comes before a job's load, for a command that makes several runs within a budget.
#[derive(Clone, Copy, Default)]
pub struct Preparation {
    /// An earlier run of the same command has warmed the server up, and has printed the warnings.
    pub is_warm: bool,
    /// This has been measured already.
    pub capacity: Option<Capacity>,
    /// The measurement of capacity and the probe may each take this long, and leave out what does not fit.
    pub time_limit: Option<Duration>,
    /// Capacity is measured on at least this many calls, if the limit allows.
    pub capacity_calls: u64,
    /// The probe asks for no longer answers than this, because the server may finish those it abandons.
    pub probe_tokens: Option<u64>,
}

/// One workload under one policy.
pub struct Arm {
    /// The name is empty if the plan has only one arm.
    pub name: String,
    pub job: usize,
    pub policy: Policy,
    pub folder: PathBuf,
}

/// What `--like` takes from an earlier run, beside its phases.
pub struct Like {
    pub id: String,
    pub capacity: Option<Capacity>,
    pub pin: Pin,
    /// These settings lie outside the pin, affect the figures, and differ from the earlier run's.
    pub changed: Vec<&'static str>,
}

impl Job {
    pub fn load(name: String, workload: Workload) -> Result<Self> {
        Self::of(name, PromptSet::load(&workload)?.into(), workload)
    }

    /// Loads a job that can be described but not run. It takes little memory however large its
    /// files.
    pub fn survey(name: String, workload: Workload) -> Result<Self> {
        Self::of(name, PromptSet::survey(&workload)?.into(), workload)
    }

    /// Makes a job with the prompts that the workload names, which have been read already.
    pub fn of(name: String, prompts: Arc<PromptSet>, mut workload: Workload) -> Result<Self> {
        prompts.settle(&mut workload);
        let pinned =
            workload.pin.as_deref().filter(|path| path.exists()).map(Pin::load).transpose()?;
        workload.server.is_pinned_as_generic = pinned.as_ref().is_some_and(Pin::is_generic);
        if let Some(weights) = workload.server.weights.as_ref().filter(|path| !path.exists()) {
            return Err(Error::input(format!("there are no weights at {}", weights.display()))
                .at(workload.origin("server.weights"))
                .help("name the GGUF file or the model's folder, as this machine sees it"));
        }
        let is_timed = |phase: &Phase| matches!(phase.length, Length::Duration(_));
        if !workload.needs_capacity() {
            Schedule::new(&workload, None, &prompts.sizes())?;
        } else if !workload.faults.is_empty() && workload.phases.iter().all(is_timed) {
            // No capacity changes the length of these phases, so a late fault is found now.
            Schedule::new(&workload, Some(f64::MIN_POSITIVE), &prompts.sizes())?;
        }
        let judge = workload.quality.judge.as_ref().map(Judge::find).transpose();
        let judge =
            judge.map_err(|error| error.at(workload.origin("quality.judge")))?.map(Arc::new);
        let limits = Limit::read_all(&workload.limits, &workload)?;
        let checks_sha256 = judge::checks_sha256(&workload, &prompts);
        let (policy, like) = (workload.policy.as_ref().map(Policy::named_by).transpose()?, None);
        Ok(Self {
            name,
            workload,
            prompts,
            pinned,
            pinned_by: None,
            policy,
            like,
            judge,
            checks_sha256,
            limits,
            preparation: Preparation::default(),
        })
    }

    /// Returns `given`, or else the workload's own policy, scaled to the workload's time scale.
    pub fn policy_under(&self, given: Option<&Policy>) -> Result<Policy> {
        match given.or(self.policy.as_ref()) {
            Some(policy) => policy.for_workload(&self.workload),
            // The default policy has no times to scale, but the classes' layers must still fit it.
            None => Policy::default().for_workload(&self.workload).map(|_| Policy::default()),
        }
    }

    /// Fails if the workload names a pin that has not been written.
    pub fn require_pin(&self) -> Result<()> {
        let (Some(path), None) = (&self.workload.pin, &self.pinned) else { return Ok(()) };
        Err(Error::input(format!("there is no pin at {}", path.display()))
            .at(self.workload.origin("pin"))
            .help("write it with `stormgauge pin`"))
    }

    /// Holds the server to the pin of the run that is being made again.
    pub fn pin_to(&mut self, stored: &Run) {
        self.workload.server.is_pinned_as_generic = stored.header.pin.is_generic();
        (self.pinned, self.pinned_by) =
            (Some(stored.header.pin.clone()), Some(stored.folder.clone()));
    }

    /// Adopts the capacity of `earlier`, after checking that the prompts and schedule will match
    /// it.
    pub fn replay(&mut self, earlier: &Run) -> Result<()> {
        let header = &earlier.header;
        if self.prompts.sha256 != header.prompts.sha256 {
            let words = format!("these are not the prompts of {}", earlier.folder.display());
            return Err(Error::input(words)
                .at(self.workload.origin("prompts.file"))
                .help("give the prompts and traces as they were then, or run without --like"));
        }
        if self.schedule(header.capacity)?.sha256(&self.prompts.sha256) != header.schedule_sha256 {
            return Err(Error::input("these settings do not give this run's schedule")
                .at(earlier.header_path().display())
                .help("keep the classes and their shares as they were, or run without --like"));
        }
        self.workload.server.is_pinned_as_generic |= header.pin.is_generic();
        let (now, then) = (&self.workload, &earlier.workload);
        let changes = [
            ("deadline", now.deadlines() != then.deadlines()),
            ("drain", now.drain != then.drain),
            ("prompts.reuse", now.prompts.reuse != then.prompts.reuse),
            ("prompts.shared_prefix", now.prompts.shared_prefix != then.prompts.shared_prefix),
        ];
        let changed = changes.into_iter().filter_map(|(key, differs)| differs.then_some(key));
        self.like = Some(Like {
            id: header.id.clone(),
            capacity: header.capacity,
            pin: header.pin.clone(),
            changed: changed.collect(),
        });
        Ok(())
    }

    pub fn calibration_limit(&self) -> Duration {
        self.preparation.time_limit.unwrap_or(self.workload.calibration_limit())
    }

    pub fn schedule(&self, capacity: Option<Capacity>) -> Result<Schedule> {
        let calls_per_s = capacity.map(|capacity| capacity.calls_per_s);
        Schedule::new(&self.workload, calls_per_s, &self.prompts.sizes())
    }

    /// Returns how many leading messages may come from the cache even under `fresh`, for each class
    /// and then for traces.
    pub fn shared_messages(&self) -> impl Iterator<Item = usize> {
        let is_allowed = self.workload.prompts.shared_prefix;
        let parts = self.prompts.parts.iter().chain([&self.prompts.traced]);
        parts.map(move |part| if is_allowed { part.shared_messages } else { 0 })
    }

    /// Refuses, before the run starts, a load that needs more open files than `limit` allows.
    pub fn check_open_files(&self, limit: u64, shards: u64) -> Result<()> {
        let widths = self.workload.classes.iter().map(|class| match class.task_shape {
            TaskShape::FanOut { calls: [_, most], .. } => most,
            _ => 1,
        });
        let widest = widths.max().unwrap_or(1);
        let at_once =
            self.workload.phases.iter().map(|phase| match (phase.load, phase.concurrency) {
                (Load::Burst(tasks), cap) => (tasks * widest).min(cap.unwrap_or(u64::MAX)),
                (Load::Closed, workers) => workers.unwrap_or(1) * widest,
                (_, cap) => cap.unwrap_or(0),
            });
        let at_once = at_once.max().unwrap_or(0).div_ceil(shards);
        if at_once + OWN_FILES <= limit {
            return Ok(());
        }
        let words =
            format!("{at_once} calls at once need more than the {limit} open files allowed");
        Err(Error::failed(words)
            .at(self.workload.origin("phase"))
            .help(format!("raise the hard limit (ulimit -Hn) to {} or more", at_once + OWN_FILES)))
    }
}
