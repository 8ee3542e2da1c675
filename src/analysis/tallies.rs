//! The groups of calls that figures are kept for.

use std::collections::BTreeMap;

use super::clients::name_within;
use super::spans::RepeatSpans;
use super::stats::{Spans, Tally};
use crate::record::Run;

use crate::terms::{CacheState, Repeat};

/// Selects the cold or the warm calls, optionally of one phase or class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slice {
    pub state: CacheState,
    pub phase: Option<usize>,
    pub class: Option<usize>,
}

#[derive(Default)]
pub struct Tallies {
    pub cold: Tally,
    pub warm: Tally,
    /// This field and the next two cover warm repeats only.
    pub repeats: BTreeMap<Repeat, Tally>,
    pub phases: Vec<Tally>,
    pub classes: Vec<Tally>,
    /// These two cover warm repeats too. A call counts where its deciding attempt went.
    pub replicas: BTreeMap<usize, Tally>,
    pub models: BTreeMap<String, Tally>,
    servers: usize,
    /// Holds a tally per repeat for each slice that a gate or a comparison asked for. These
    /// keep no times, as a gate ranks the exact ones.
    pub slices: BTreeMap<Slice, BTreeMap<Repeat, Tally>>,
}

/// The indexes of the phase and the class that a record belongs to, where they are known.
pub type Groups = (Option<usize>, Option<usize>);

impl Slice {
    pub const WARM: Self = Self { state: CacheState::Warm, phase: None, class: None };

    pub fn holds(self, state: CacheState, (phase, class): Groups) -> bool {
        self.state == state
            && (self.phase.is_none() || self.phase == phase)
            && (self.class.is_none() || self.class == class)
    }

    pub fn covers(self, other: Self) -> bool {
        self.holds(other.state, (other.phase, other.class))
    }
}

impl Tallies {
    pub fn new(run: &Run, slices: &[Slice]) -> Self {
        Self {
            phases: run.schedule.phases.iter().map(|_| Tally::default()).collect(),
            classes: run.workload.classes.iter().map(|_| Tally::default()).collect(),
            slices: slices.iter().map(|&slice| (slice, BTreeMap::new())).collect(),
            servers: run.workload.urls().len(),
            ..Self::default()
        }
    }

    /// Applies `add` to every tally that a record of this repeat, phase and class belongs to.
    pub fn each(&mut self, repeat: Repeat, groups: Groups, mut add: impl FnMut(&mut Tally)) {
        for (slice, repeats) in &mut self.slices {
            if slice.holds(repeat.state, groups) {
                add(repeats.entry(repeat).or_default());
            }
        }
        self.each_in_summary(repeat, groups, add);
    }

    /// Applies `add` to those of the tallies that the summary shows.
    pub fn each_in_summary(
        &mut self,
        repeat: Repeat,
        groups: Groups,
        mut add: impl FnMut(&mut Tally),
    ) {
        if repeat.state == CacheState::Cold {
            return add(&mut self.cold);
        }
        add(&mut self.warm);
        add(self.repeats.entry(repeat).or_default());
        let (phase, class) = groups;
        phase.into_iter().for_each(|phase| add(&mut self.phases[phase]));
        class.into_iter().for_each(|class| add(&mut self.classes[class]));
    }

    /// Applies `add` to the tallies of a record's server and model, where there are several.
    pub fn each_of_destination(
        &mut self,
        repeat: Repeat,
        replica: Option<usize>,
        model: Option<&str>,
        mut add: impl FnMut(&mut Tally),
    ) {
        if repeat.state == CacheState::Cold {
            return;
        }
        if let Some(replica) = replica.filter(|&replica| self.servers > 1 && replica < self.servers)
        {
            add(self.replicas.entry(replica).or_default());
        }
        if let Some(model) = model {
            add(self.models.entry(name_within(&self.models, model).to_owned()).or_default());
        }
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut Tally> {
        let sliced = self.slices.values_mut().flat_map(BTreeMap::values_mut);
        let groups =
            self.phases.iter_mut().chain(&mut self.classes).chain(self.repeats.values_mut());
        let destinations = self.replicas.values_mut().chain(self.models.values_mut());
        [&mut self.cold, &mut self.warm].into_iter().chain(groups).chain(sliced).chain(destinations)
    }

    pub fn add_spans(&mut self, repeat: Repeat, timeline: &RepeatSpans, run: &Run) {
        // One shard's tokens are only a part of what the price buys.
        let price_per_hour = run.workload.price_per_hour.filter(|_| run.header.part().is_none());
        let plans = &run.schedule.phases;
        let whole = Spans { price_per_hour, ..timeline.spans(plans, None) };
        let of_phase =
            |phase: usize| Spans { price_per_hour, ..timeline.phase_spans(phase, &plans[phase]) };
        // A class has no arrival schedule of its own, so it gets no offered or sent rate.
        let of_class = |spans: Spans| Spans { paced_calls: 0, paced_us: 0, sending_us: 0, ..spans };
        self.each(repeat, (None, None), |tally| tally.spans.add(whole));
        for (slice, repeats) in &mut self.slices {
            if slice.state == repeat.state && !slice.holds(repeat.state, (None, None)) {
                let spans =
                    slice.phase.map_or_else(|| timeline.spans(plans, slice.class), of_phase);
                repeats.entry(repeat).or_default().spans.add(of_class(spans));
            }
        }
        if repeat.state == CacheState::Warm {
            for tally in self.replicas.values_mut().chain(self.models.values_mut()) {
                tally.spans.add(Spans { price_per_hour: None, ..of_class(whole) });
            }
            for (class, tally) in self.classes.iter_mut().enumerate() {
                tally.spans.add(of_class(timeline.spans(plans, Some(class))));
            }
            for (phase, tally) in self.phases.iter_mut().enumerate() {
                tally.spans.add(of_phase(phase));
            }
        }
    }
}
