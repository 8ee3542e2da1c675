//! From a run's records to its summary. No server is needed.

mod distribution;
mod evidence;
mod recovery;
mod samples;
mod series;
mod sources;
mod spans;
mod stats;
mod storm;
mod verdict;
mod warnings;

use std::collections::BTreeMap;

use serde::{Serialize, Serializer};

pub use distribution::Distribution;
pub use recovery::doubts as recovery_doubts;
pub use samples::GpuFigures;
pub use series::Step;
pub use sources::PER_REQUEST_FLAG;
pub use stats::Stats;

use crate::error::Result;
use crate::record::{self, Capacity, ColdMethod, Run, RunEnd, Warning};
use crate::sim::Work;
use crate::units::millis;
use crate::workload::Kind;
use evidence::Evidence;
use recovery::Recovery;
use samples::GpuSummary;
use series::Series;

#[derive(Debug, Serialize)]
pub struct Summary {
    pub format: u64,
    pub complete: bool,
    pub simulated: bool,
    /// The answer, in one sentence.
    pub verdict: String,
    pub ended: RunEnd,
    pub capacity: Option<Capacity>,
    pub cold_start: Option<ColdStart>,
    pub cold: Option<Stats>,
    /// The warm repeats, pooled.
    pub warm: Stats,
    pub repeats: Vec<Stats>,
    #[serde(serialize_with = "in_order")]
    pub phases: Vec<(String, Stats)>,
    /// Empty for a workload with one kind of traffic.
    #[serde(serialize_with = "in_order")]
    pub classes: Vec<(String, Stats)>,
    pub recovery: Option<Recovery>,
    pub timeline: Series,
    /// Of the warm repeats.
    pub simulated_work: Option<Work>,
    pub gpu: Option<GpuSummary>,
    pub sources: BTreeMap<&'static str, String>,
    pub warnings: Vec<Warning>,
}

#[derive(Debug, Serialize)]
pub struct ColdStart {
    pub method: ColdMethod,
    /// The server's start-up, plus the first request's wait for a model that loads on demand.
    pub load_ms: Option<f64>,
    /// Why nothing colder was done.
    pub why: Option<String>,
}

impl Summary {
    pub fn of(run: &Run) -> Result<Self> {
        let mut evidence = Evidence::gather(run)?;
        let recovery = evidence.recovery();
        let timeline = evidence.take_series();
        let (tallies, workload) = (&evidence.tallies, &run.workload);
        let stats = |tally: &stats::Tally| {
            tally.stats(workload.has_deadline(), workload.classes.iter().all(|class| class.streams))
        };
        let classes = workload.classes.iter().zip(&tallies.classes).filter_map(|(class, tally)| {
            Some((class.name.clone()?, tally.stats(class.deadline.is_some(), class.streams)))
        });
        let names = workload.phases.iter().map(|phase| phase.name.clone());
        let mut summary = Self {
            format: record::FORMAT,
            complete: evidence.is_complete(),
            simulated: run.header.simulated,
            verdict: String::new(),
            ended: evidence.end.0,
            capacity: run.header.capacity,
            cold_start: cold_start(&evidence),
            cold: (workload.repeats.cold > 0).then(|| stats(&tallies.cold)),
            warm: stats(&tallies.warm),
            repeats: tallies.repeats.values().map(stats).collect(),
            phases: names.zip(tallies.phases.iter().map(stats)).collect(),
            classes: classes.collect(),
            recovery,
            timeline,
            simulated_work: evidence.simulated_work,
            gpu: evidence.gpu.summary(&run.header.machine.gpus),
            sources: BTreeMap::new(),
            warnings: Vec::new(),
        };
        summary.sources = sources::of(&summary, &evidence);
        summary.warnings = warnings::of(&summary, &evidence);
        summary.verdict = verdict::of(&summary, &evidence);
        Ok(summary)
    }

    /// Goes after every title, so that no part of a simulated report can be quoted as real.
    pub fn mark(&self) -> &'static str {
        if self.simulated { " (simulated)" } else { "" }
    }

    /// The warm figures, or the cold ones of a run that got no further.
    pub fn headline(&self) -> (&'static str, &Stats) {
        match &self.cold {
            Some(cold) if self.warm.calls == 0 => ("cold", cold),
            _ => ("warm", &self.warm),
        }
    }

    /// The cold and the warm figures, each where it has calls.
    pub fn states(&self) -> Vec<(&'static str, &Stats)> {
        let both = self.cold.iter().map(|cold| ("cold", cold)).chain([("warm", &self.warm)]);
        both.filter(|(_, stats)| stats.calls > 0).collect()
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("every key of a summary is text") + "\n"
    }
}

fn cold_start(evidence: &Evidence) -> Option<ColdStart> {
    let (method, startup_us, why) = evidence.made_cold.clone()?;
    let loads_on_demand = !evidence.run.header.simulated
        && evidence.run.header.pin.server_kind() == Some(Kind::Ollama);
    let load_us = match method {
        ColdMethod::Restart if !loads_on_demand => startup_us,
        ColdMethod::Restart | ColdMethod::Unload => {
            evidence.first_load_us.map(|load| load.saturating_add(startup_us.unwrap_or(0)))
        }
        ColdMethod::CacheEmptied | ColdMethod::CacheBypassed => None,
    };
    Some(ColdStart { method, load_ms: load_us.map(millis), why })
}

fn in_order<S: Serializer>(phases: &[(String, Stats)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(phases.iter().map(|(name, stats)| (name, stats)))
}
