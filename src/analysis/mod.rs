//! Computes a run's summary from its records. No server is needed.

mod by_prompt;
mod clients;
mod demand;
mod distribution;
mod drift;
mod energy;
mod energy_per_token;
mod evidence;
mod faults;
mod figure;
mod generator;
mod lengths;
mod load;
mod measure;
mod measured;
mod oddities;
mod paired;
mod parts;
mod quality;
mod ranks;
mod recovery;
mod run_recovery;
mod samples;
mod series;
mod sources;
mod spans;
mod stats;
mod storm;
pub mod storm_size;
mod stretches;
mod swaps;
mod tallies;
mod tested;
mod tokens;
mod verdict;
mod warnings;
mod worst;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Serialize, Serializer};

pub use by_prompt::PromptTally;
pub use clients::Client;
pub use distribution::{Curve, Distribution, Latency};
pub use energy::Energy;
pub use faults::FaultSummary;
pub use figure::{Figure, Unit};
pub use generator::{Generator, TOLERATED_DELAY_MS};
pub use measure::{Among, Measure, Point, Value};
pub use measured::{Measured, Reading};
pub use paired::{Change, FEWEST_PAIRS, Finding, Looks, MOST_EXCESS, Paired};
pub use parts::Part;
pub use quality::{Answers, Grade, Rulings};
pub use recovery::{Aftermath, Milestones, Recovery};
pub use samples::GpuFigures;
pub use series::{Series, Step};
pub use stats::Stats;
pub use storm_size::doubts as recovery_doubts;
pub use stretches::Stretch;
pub use swaps::Swaps;
pub use tallies::Slice;
pub use tested::Tested;
pub use verdict::sentence;
pub use worst::Way;

use crate::error::Result;
use crate::record::{self, Capacity, ColdMethod, Imported, PredictedRange, Run, RunEnd, Wholeness};
use crate::schedule::surge;
use crate::secrets::masked_url;
use crate::terms::{CacheState, ServerKind, Warning, WarningCode, Work};
use crate::units::millis;
use demand::PeakDemand;
use drift::Pace;
use evidence::Evidence;
use parts::{Tasks, Turn};
use samples::GpuSummary;

#[derive(Debug, Serialize, JsonSchema)]
pub struct Summary {
    pub format: u64,
    pub complete: bool,
    pub simulated: bool,
    /// Null unless another tool made the measurements.
    pub imported: Option<Imported>,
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
    #[schemars(with = "BTreeMap<String, Stats>")]
    pub phases: Vec<(String, Stats)>,
    /// Empty for a workload with one kind of traffic.
    #[serde(serialize_with = "in_order")]
    #[schemars(with = "BTreeMap<String, Stats>")]
    pub classes: Vec<(String, Stats)>,
    /// By URL. Empty for one server. A call counts where its last attempt went, and an execution where
    /// it was sent.
    #[serde(serialize_with = "in_order")]
    #[schemars(with = "BTreeMap<String, Stats>")]
    pub replicas: Vec<(String, Stats)>,
    /// Empty for one model.
    #[serde(serialize_with = "in_order")]
    #[schemars(with = "BTreeMap<String, Stats>")]
    pub models: Vec<(String, Stats)>,
    /// Null unless a server that can tell its loaded models was asked for several.
    pub swaps: Option<Swaps>,
    /// Empty unless there are conversations. Turn 20 stands for all later ones too.
    pub turns: Vec<Turn>,
    /// Of a fan-out.
    pub tasks: Option<Tasks>,
    /// The calls that had been retried in the recording that this run replays.
    pub marked: Option<Part>,
    /// Empty unless it is a gateway's recording.
    pub clients: Vec<Client>,
    pub recovery: Option<Recovery>,
    /// Names the heaviest phase if a lighter one follows it, whether or not there is a deadline.
    #[serde(skip)]
    pub surge: Option<String>,
    /// Empty unless the workload or the simulated server has faults.
    pub faults: Vec<FaultSummary>,
    pub timeline: Series,
    /// Of the warm repeats.
    pub simulated_work: Option<Work>,
    /// Null unless the simulated server was fitted to a run.
    pub predicted_range: Option<PredictedRange>,
    pub gpu: Option<GpuSummary>,
    /// Null in a simulation and in a recording.
    pub generator: Option<Generator>,
    pub tested: Tested,
    #[serde(skip)]
    pub demand: PeakDemand,
    #[serde(skip)]
    pub pace: Pace,
    /// This is the largest `max_tokens` of any call. It is `None` in a recording, whose clients may
    /// set no limit.
    #[serde(skip)]
    pub max_tokens: Option<u64>,
    pub sources: BTreeMap<&'static str, String>,
    pub warnings: Vec<Warning>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct ColdStart {
    pub method: ColdMethod,
    /// The server's start-up, plus the first request's wait for a model that loads on demand.
    pub load_ms: Option<f64>,
    /// This is the start-up alone, which no call waited for.
    #[serde(skip)]
    pub startup_ms: Option<f64>,
    /// Why nothing colder was done.
    pub why: Option<String>,
}

impl Summary {
    pub fn of(run: &Run) -> Result<Self> {
        Ok(Self::from_evidence(&mut Evidence::gather(run, Wholeness::of(run)?, &[], |_, _| ())?))
    }

    fn from_evidence(evidence: &mut Evidence) -> Self {
        let run = evidence.run;
        let recovery = evidence.recovery(evidence.eased_storm().is_some());
        let start_us = |repeat| evidence.timelines.get(&repeat).map_or(0, |spans| spans.start_us);
        let faults = evidence.faults.summary(start_us);
        let mut timeline = evidence.take_series();
        faults.iter().for_each(|fault| timeline.mark(fault));
        let (tallies, workload) = (&evidence.tallies, &run.workload);
        let are_streamed = workload.classes.iter().all(|class| class.streams);
        let stats = |tally: &stats::Tally| {
            let mut stats = tally.stats(workload.has_deadline(), are_streamed);
            // Other tools do not record when a request should have been sent.
            stats.send_lag_ms.take_if(|_| run.header.imported.is_some());
            stats
        };
        let classes = workload.classes.iter().zip(&tallies.classes).filter_map(|(class, tally)| {
            Some((class.name.clone()?, tally.stats(class.deadline.is_some(), class.streams)))
        });
        let urls = workload.urls();
        // A server or a model that got only streamed calls has a TTFT, whatever the others got.
        let of_part = |tally: &stats::Tally| tally.stats(workload.has_deadline(), true);
        let replicas = tallies
            .replicas
            .iter()
            .map(|(&place, tally)| (masked_url(urls[place]), of_part(tally)));
        let models = tallies.models.iter().map(|(name, tally)| (name.clone(), of_part(tally)));
        let names = workload.phases.iter().map(|phase| phase.name.clone());
        let max_tokens = evidence.oddities.max_tokens.filter(|_| run.header.has_own_load());
        let mut summary = Self {
            format: record::FORMAT,
            complete: evidence.is_complete(),
            simulated: run.header.simulated,
            imported: run.header.imported.clone(),
            verdict: String::new(),
            ended: evidence.end.0,
            capacity: run.header.capacity,
            cold_start: cold_start(evidence),
            cold: (workload.repeats.cold > 0).then(|| stats(&tallies.cold)),
            warm: stats(&tallies.warm),
            repeats: tallies.repeats.values().map(stats).collect(),
            phases: names.zip(tallies.phases.iter().map(stats)).collect(),
            classes: classes.collect(),
            replicas: replicas.collect(),
            models: models.collect(),
            swaps: evidence.swaps.summary(),
            turns: evidence.parts.turns(are_streamed),
            tasks: evidence.parts.tasks(),
            marked: evidence.parts.marked(are_streamed),
            clients: std::mem::take(&mut evidence.clients).finish(),
            recovery,
            surge: surge(&run.schedule.phases).map(|phase| workload.phases[phase].name.clone()),
            faults,
            timeline,
            simulated_work: evidence.simulated_work,
            predicted_range: evidence.predicted_range,
            gpu: evidence.gpu.summary(&run.header.machine.gpus),
            generator: evidence.efforts.summary(),
            tested: evidence.tested.clone(),
            demand: evidence.demand.finish(Tested::planned(run).calls_per_s),
            pace: std::mem::take(&mut evidence.drift.pace),
            max_tokens: max_tokens.map(|(_, most)| most),
            sources: BTreeMap::new(),
            warnings: Vec::new(),
        };
        let energy =
            Energy::of(&summary.states().into_iter().map(|(_, stats)| stats).collect::<Vec<_>>());
        summary.gpu.iter_mut().for_each(|gpu| gpu.energy = energy);
        summary.sources = sources::of(&summary, evidence);
        summary.warnings = warnings::of(&summary, evidence);
        summary.verdict = verdict::of(&summary, evidence);
        summary
    }

    /// Returns the warm figures, or the cold ones if the run got no further.
    pub fn headline(&self) -> (&'static str, &Stats) {
        match &self.cold {
            Some(cold) if self.warm.calls == 0 => ("cold", cold),
            _ => ("warm", &self.warm),
        }
    }

    /// Says whether the run asks how the server comes through a surge or a fault.
    pub fn is_storm(&self) -> bool {
        self.recovery.is_some() || self.surge.is_some() || !self.faults.is_empty()
    }

    /// Returns the cold and the warm figures, leaving out either if it has no calls.
    pub fn states(&self) -> Vec<(&'static str, &Stats)> {
        let both = self.cold.iter().map(|cold| ("cold", cold)).chain([("warm", &self.warm)]);
        both.filter(|(_, stats)| stats.calls > 0).collect()
    }

    /// Returns the narrowest group in the summary that contains the slice.
    pub fn nearest(&self, slice: Slice) -> Option<&Stats> {
        let (groups, place) = match (slice.state, slice.class, slice.phase) {
            (CacheState::Cold, ..) => return self.cold.as_ref(),
            (_, Some(class), _) => (&self.classes, class),
            (_, _, Some(phase)) => (&self.phases, phase),
            _ => return Some(&self.warm),
        };
        groups.get(place).map(|(_, stats)| stats)
    }

    pub fn warning(&self, code: WarningCode) -> Option<&Warning> {
        self.warnings.iter().find(|warning| warning.code == code)
    }

    /// Returns the warnings that say a figure may mislead. Any output of figures should show them.
    pub fn misleading_warnings(&self) -> impl Iterator<Item = &Warning> {
        let mut found: Vec<_> =
            self.warnings.iter().filter(|one| one.code.is_misleading()).collect();
        found.sort_by_key(|warning| &warning.code);
        found.dedup_by_key(|warning| &warning.code);
        found.into_iter()
    }
}

fn cold_start(evidence: &Evidence) -> Option<ColdStart> {
    let (method, startup_us, why) = evidence.made_cold.clone()?;
    let loads_on_demand = !evidence.run.header.simulated
        && evidence.run.header.pin.server_kind().is_some_and(ServerKind::loads_on_demand);
    let load_us = match method {
        ColdMethod::Restart | ColdMethod::Unload if !loads_on_demand => startup_us,
        ColdMethod::Restart | ColdMethod::Unload => {
            evidence.first_load_us.map(|load| load.saturating_add(startup_us.unwrap_or(0)))
        }
        ColdMethod::CacheEmptied | ColdMethod::CacheBypassed => None,
    };
    Some(ColdStart {
        method,
        load_ms: load_us.map(millis),
        startup_ms: startup_us.map(millis),
        why,
    })
}

fn in_order<S: Serializer>(phases: &[(String, Stats)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(phases.iter().map(|(name, stats)| (name, stats)))
}
