//! One pass over a schedule's phases: a measured repeat, a calibration step or a warm-up.

mod action_executor;
mod answers;
mod cutoff;
mod exchange;
mod generator_monitor;
mod io_threads;
mod real_time;
mod request_sender;
pub mod virtual_time;

use std::borrow::Cow;
use std::time::{Duration, Instant};

use tokio::sync::mpsc::Receiver;

use super::target::{Site, Target};
use crate::analysis::Milestones;
use crate::api::Freshness;
use crate::config::{Class, Destination, Policy};
use crate::error::Result;
use crate::os::Interrupt;
use crate::policy::{Engine, FaultTimetable, Traffic};
use crate::quality::Answer;
use crate::record::{
    CallRecord, Effort, ExecutionRecord, FaultRecord, ModelLoad, Place, Reading, Straggler,
};
use crate::schedule::{Arrival, FIRST_CARRIED_CALL, Schedule};
use crate::terms::{Gauges, Prompt, Repeat, Work};
use crate::units::{Time, micros};
use answers::Past;
pub use cutoff::Cutoff;
pub use exchange::Exchange;

pub struct Pass<'a> {
    pub target: &'a Target,
    pub classes: &'a [Class],
    /// The freshness of each class, followed by that of traces.
    pub freshness: Vec<Freshness>,
    pub schedule: &'a Schedule,
    pub repeat: Repeat,
    pub policy: &'a Policy,
    pub drain: Duration,
    /// The prefix of each request id. It must differ from that of every other pass in any run.
    pub id: String,
    pub clock: Instant,
    pub is_measured: bool,
    /// The arrivals end early once this says so.
    pub cutoff: Option<Cutoff>,
}

pub enum PassEvent {
    /// A call has ended. It comes with its answer, if that was complete.
    Call(Box<CallRecord>, Option<Answer>),
    /// An execution has ended.
    Execution(Box<ExecutionRecord>),
    /// An attempt that outlived its call has ended.
    Straggler(Box<Straggler>),
    /// A phase of the schedule has ended.
    PhaseEnded { phase: usize, at: Time },
    /// A quick storm stops early, by the calls that were planned in this span.
    Settled { by_calls: [Time; 2] },
    /// The count of open calls after a step. `let_out` leaves out those that wait for a concurrency
    /// cap.
    Open { all: usize, let_out: usize },
    /// The generator's own load, at the end of a measured pass on a real server.
    Effort(Box<Effort>),
    /// A reading of a simulated server's gauges.
    Sample { at: Time, replica: Option<usize>, reading: Reading },
    /// The models that a simulated server loaded, at the end of the pass.
    ModelLoads { replica: Option<usize>, loads: Vec<ModelLoad> },
    /// A fault that a simulated server went through, at the end of the pass.
    Fault(FaultRecord),
    /// The work that a simulated server did, at the end of the pass.
    Work(Work),
}

impl PassEvent {
    /// Says whether the event belongs to a call that was carried over from the slice before.
    pub fn is_carried(&self) -> bool {
        let place = match self {
            Self::Call(call, _) => &call.place,
            Self::Execution(execution) => &execution.place,
            Self::Straggler(straggler) => &straggler.place,
            _ => return false,
        };
        place.call >= FIRST_CARRIED_CALL
    }

    /// Keeps the event's time, if the verdict on recovery depends on it.
    pub fn note_in(&self, milestones: &mut Milestones, schedule: &Schedule) {
        match self {
            Self::PhaseEnded { at, .. } => milestones.phase_ends_us.push(micros(*at)),
            Self::Settled { by_calls } => milestones.settled_by_us = Some(by_calls.map(micros)),
            Self::Fault(record) => milestones.add_fault(record, schedule),
            _ => {}
        }
    }
}

impl Pass<'_> {
    pub fn now(&self) -> Time {
        match &self.target.site {
            Site::Real(_) => self.clock.elapsed(),
            Site::Simulated(simulated) => simulated.now.get(),
        }
    }

    /// Runs the pass. Any error, including one from `sink`, stops it, and the open calls then reach
    /// `sink` as unfinished.
    pub async fn run(
        &self,
        start: Time,
        interrupt: &Interrupt,
        gauges: Option<Receiver<Gauges>>,
        sink: impl FnMut(PassEvent) -> Result<()>,
    ) -> Result<()> {
        match &self.target.site {
            Site::Real(all) => real_time::run(self, all, start, interrupt, gauges, sink).await,
            Site::Simulated(simulated) => virtual_time::run(self, simulated, interrupt, sink),
        }
    }

    fn engine<'a>(&self, traffic: &'a Traffic<'a>, start: Time) -> Engine<'a> {
        let replicas = self.target.job.workload.routed_servers();
        Engine::new(self.schedule, self.repeat, self.policy, traffic, replicas, start, self.drain)
    }

    /// Returns the workload's faults, for a pass that starts at `start`.
    pub fn fault_timetable(&self, start: Time) -> FaultTimetable {
        let dice = self.schedule.dice(self.repeat).another(3);
        FaultTimetable { faults: self.schedule.faults.clone(), start, dice }
    }

    pub fn traffic(&self) -> Traffic<'_> {
        let prompts = &self.target.job.prompts;
        let is_fresh = matches!(self.freshness[0], Freshness::Fresh { .. });
        Traffic {
            classes: self.classes,
            prompts: &prompts.prompts,
            contents: if is_fresh { Vec::new() } else { prompts.content_keys() },
        }
    }

    /// Returns how a call may use the cache. Under `fresh` with `shared_prefix`, the turns of a
    /// conversation still hit their own history, and the rows of a trace still hit the blocks that
    /// they share.
    pub fn freshness_of(&self, arrival: Arrival) -> Freshness {
        let job = &self.target.job;
        let part = if arrival.is_replayed { self.classes.len() } else { arrival.class };
        let has_blocks =
            arrival.is_replayed && !job.prompts.prompts[arrival.prompt].blocks().is_empty();
        let mark = match arrival.task.zip(arrival.turn) {
            Some((task, _)) => Some(format!("{}-task-{task}", self.id)),
            None => has_blocks.then(|| self.id.clone()),
        };
        match (&self.freshness[part], mark.filter(|_| job.workload.prompts.shared_prefix)) {
            (&Freshness::Fresh { shared_messages }, Some(mark)) => {
                Freshness::Apart { shared_messages, mark }
            }
            (other, _) => other.clone(),
        }
    }

    pub fn prompt(&self, arrival: Arrival, (opening, answers): Past) -> Cow<'_, Prompt> {
        let (server, api) = (self.target.server(), self.classes[arrival.class].api);
        let is_tagged = server.is_some_and(|server| {
            self.freshness_of(arrival).tags(api, &server.kind.backend().dialect)
        });
        self.target.job.prompts.text(opening, answers, is_tagged)
    }

    pub fn destination(&self, arrival: Arrival, replica: usize) -> Destination {
        self.target.destination(&self.classes[arrival.class], arrival.prompt, replica)
    }

    /// Tells whether a simulated server must send every token, which takes it many times as long.
    fn needs_gaps(&self) -> bool {
        self.is_measured
            && self.target.job.limits.iter().any(|limit| limit.measure.figure.needs_gaps())
    }

    /// Returns the faults of one server. A class's own server has none.
    fn faults_at(&self, timetable: &FaultTimetable, place: usize) -> FaultTimetable {
        let mut own = timetable.of_replica(place);
        own.faults.retain(|_| place < self.target.job.workload.pool_size());
        own
    }

    /// Returns the class of one of this pass's calls, with its index.
    pub fn class_of(&self, place: &Place) -> Option<(usize, &Class)> {
        self.classes.iter().enumerate().find(|(_, class)| class.name == place.class)
    }

    pub fn request_id(&self, call: u64) -> String {
        format!("{}-{call}", self.id)
    }
}
