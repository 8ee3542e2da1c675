//! Decides what arrives when, as a pure function of the seed, the phases and the capacity.

mod backlog;
mod deck;
mod feed;
mod offsets;
mod phase;
mod storm;
#[cfg(test)]
pub mod tests;

use std::iter::repeat_with;
use std::time::Duration;

use sha2::{Digest, Sha256};

pub use backlog::{Backlog, FIRST_CARRIED_CALL, LeadIn};
pub use deck::calls_per_task;
pub use feed::{Arrival, Fed, Feed, NextTurn};
pub use offsets::Spacing;
pub use phase::{Pace, PlannedPhase};
pub use storm::{Triggers, surge};

use crate::config::{Class, Fault, PromptSource, TaskShape, Workload};
use crate::digest;
use crate::error::{Error, Result};
use crate::terms::{CacheState, Dice, MOST_CALLS, Purpose, Random, Repeat, Shard};
use crate::units::{count, micros};
use deck::{Dealer, PromptPool};
use offsets::{Drawn, Offsets};

#[derive(Clone)]
pub struct Schedule {
    pub seed: u64,
    pub phases: Vec<PlannedPhase>,
    /// The workload's faults strike in every repeat. They are no part of the schedule's hash.
    pub faults: Vec<Fault>,
    /// The repeats are in the order that they run.
    pub repeats: Vec<Repeat>,
    /// This process sends only this shard. The other fields describe the whole load.
    pub shard: Shard,
    /// A quick storm stops once its verdict is settled, and needs the capacity to tell that.
    pub quick_at_capacity: Option<f64>,
    /// The next repeat starts with these calls. They are no part of the schedule's hash.
    pub lead_in: LeadIn,
    pools: Vec<PromptPool>,
}

impl Schedule {
    /// Plans the workload. `prompts` holds the number of prompts in each class.
    pub fn new(workload: &Workload, capacity: Option<f64>, prompts: &[usize]) -> Result<Self> {
        let planned = workload.phases.iter().map(|phase| PlannedPhase::new(phase, capacity));
        let mut phases: Vec<_> = planned
            .collect::<Option<_>>()
            .ok_or_else(|| Error::input("a phase needs the server's capacity, which is unknown"))?;
        let quick_at_capacity = capacity.filter(|_| workload.quick);
        if let Some(capacity) = quick_at_capacity {
            storm::start_with_backlog(&mut phases, capacity, workload)?;
        }
        let calls = phases.iter().filter_map(PlannedPhase::calls).fold(0, u64::saturating_add);
        if calls > MOST_CALLS {
            return Err(Error::input(format!("one repeat would make {} calls", count(calls)))
                .at(workload.origin("phase"))
                .help(format!("lower the load or the length, to at most {}", count(MOST_CALLS))));
        }
        storm::refuse_late_faults(&phases, workload)?;
        let numbered = |state, times| (1..=times).map(move |repeat| Repeat { state, repeat });
        let repeats = numbered(CacheState::Cold, workload.repeats.cold)
            .chain(numbered(CacheState::Warm, workload.repeats.warm))
            .collect();
        let schedule = Self::of(workload.seed, &workload.classes, prompts, phases, repeats);
        Ok(Self { quick_at_capacity, faults: workload.faults.clone(), ..schedule })
    }

    pub fn of(
        seed: u64,
        classes: &[Class],
        prompts: &[usize],
        phases: Vec<PlannedPhase>,
        repeats: Vec<Repeat>,
    ) -> Self {
        let total: f64 = classes.iter().map(|class| class.share).sum();
        let own = |(class, &prompts): (&Class, &usize)| match class.prompts {
            PromptSource::Traces => 0,
            _ => prompts,
        };
        let sized = || classes.iter().zip(prompts);
        let pool = |(index, (class, &prompts)): (usize, (&Class, &usize))| {
            // The rows of traces lie after the prompts of all classes.
            let before =
                if let PromptSource::Traces = class.prompts { classes.len() } else { index };
            let first = sized().take(before).map(own).fold(0, usize::saturating_add);
            PromptPool { share: class.share / total, first, prompts, task_shape: class.task_shape }
        };
        let pools = sized().enumerate().map(pool).collect();
        let faults = Vec::new();
        Self {
            seed,
            phases,
            faults,
            repeats,
            shard: Shard::WHOLE,
            quick_at_capacity: None,
            lead_in: LeadIn::default(),
            pools,
        }
    }

    fn prompts(&self) -> usize {
        self.pools.iter().map(|pool| pool.prompts).sum()
    }

    /// Counts the calls in one repeat. Returns `None` if that depends on the server's speed.
    pub fn calls(&self) -> Option<u64> {
        self.phases.iter().map(PlannedPhase::calls).sum()
    }

    /// Hashes every planned arrival and its prompt, so that equal hashes mean equal load.
    pub fn sha256(&self, prompts_sha256: &str) -> String {
        let mut hasher = Sha256::new_with_prefix(prompts_sha256);
        let mut add =
            |words: &[u64]| words.iter().for_each(|word| hasher.update(word.to_le_bytes()));
        for &repeat in &self.repeats {
            let mut dealer = self.dealer(repeat);
            for (index, phase) in self.phases.iter().enumerate() {
                let (closed, limit) = match phase.pace {
                    Pace::Open { cap, .. } => (0, cap.unwrap_or(0)),
                    Pace::Closed { workers, .. } => (1, workers),
                };
                let (tasks, length) = (phase.tasks(), phase.length().map(micros));
                add(&[repeat.stream(), closed, limit, tasks.unwrap_or(0), length.unwrap_or(0)]);
                self.offsets(repeat, index).for_each(|(offset, _)| add(&[micros(offset)]));
                let cues =
                    self.offsets(repeat, index).map(|(_, cue)| cue).chain(repeat_with(|| None));
                let dealt = tasks.unwrap_or(self.prompts() as u64) + phase.replay.calls;
                for cue in cues.take(dealt as usize) {
                    let (class, prompts) = dealer.deal(cue);
                    prompts.iter().for_each(|&prompt| add(&[prompt as u64]));
                    // Without a trace, a prompt's index already identifies its class.
                    if self.phases.iter().any(|phase| phase.replay.calls > 0) {
                        add(&[class as u64]);
                    }
                }
            }
        }
        for pool in &self.pools {
            match pool.task_shape {
                TaskShape::OneCall => {}
                TaskShape::Conversation { think_time, .. } => {
                    add(&think_time.map(micros));
                    add(&[self.seed, self.ends_conversations().into()]);
                }
                TaskShape::FanOut { gap, .. } => add(&[micros(gap)]),
            }
        }
        digest::finish(hasher)
    }

    pub fn dice(&self, repeat: Repeat) -> Dice {
        Dice { seed: self.seed, stream: repeat.stream() }
    }

    fn has_conversations(&self) -> bool {
        self.pools.iter().any(|pool| matches!(pool.task_shape, TaskShape::Conversation { .. }))
    }

    /// Tells whether conversations stop at the end of the last phase.
    pub fn ends_conversations(&self) -> bool {
        self.phases.last().is_some_and(|last| last.is_timed)
    }

    /// Returns the arrival times within a phase. A closed loop draws none.
    fn offsets(&self, repeat: Repeat, phase: usize) -> Offsets {
        let random = Random::new(self.seed, Purpose::Arrivals, [repeat.stream(), phase as u64]);
        let PlannedPhase { pace, ramp, replay, .. } = &self.phases[phase];
        let drawn = match *pace {
            Pace::Open { tasks, length, spacing, .. } => {
                Drawn::new(spacing, *ramp, tasks, length, random)
            }
            Pace::Closed { .. } => Drawn::new(Spacing::AtOnce, 1.0, 0, Duration::ZERO, random),
        };
        Offsets::new(drawn, replay.cues.clone())
    }

    /// Draws the pause after a turn. It is the same in every arm, whatever other conversations do.
    fn think_time(&self, repeat: Repeat, class: usize, task: u64, turn: u64) -> Duration {
        let TaskShape::Conversation { think_time, .. } = self.pools[class].task_shape else {
            return Duration::ZERO;
        };
        let mut random =
            Random::new(self.seed, Purpose::Tasks, [repeat.stream(), task << 16 | turn]);
        Duration::from_micros(random.between(think_time.map(micros)))
    }

    /// Makes a repeat's dealer, which starts where the previous repeat is planned to stop.
    fn dealer(&self, repeat: Repeat) -> Dealer {
        let even_share = || self.prompts().div_ceil(self.repeats.len().max(1)) as u64;
        let earlier = self.repeats.iter().filter(|&&other| other < repeat).count() as u64;
        let tasks: Option<u64> = self.phases.iter().map(PlannedPhase::tasks).sum();
        let dealt = earlier * tasks.unwrap_or_else(even_share);
        Dealer::new(self.seed, repeat.stream(), &self.pools, dealt)
    }
}
