//! One pass over a run's records, in memory that hardly grows with the number of calls.

use std::collections::{BTreeMap, BTreeSet};

use super::recovery::{self, Aftermath, Recovery};
use super::samples::GpuTally;
use super::stats::Tally;
use super::timeline::Timeline;
use crate::error::Result;
use crate::policy::Outcome;
use crate::record::{CallRecord, ColdMethod, ExecutionRecord, Reading, Run, RunEnd, RunEvent};
use crate::record::{Sample, Totals, Warning};
use crate::schedule::{Repeat, State};
use crate::units::micros;

pub struct Evidence<'a> {
    pub run: &'a Run,
    pub tallies: Tallies,
    pub gpu: GpuTally,
    pub timelines: BTreeMap<Repeat, Timeline>,
    pub made_cold: Option<(ColdMethod, Option<u64>, Option<String>)>,
    /// How long the first cold request waited for its model, where the server tells.
    pub first_load_us: Option<u64>,
    pub death: Option<(Repeat, u64, String)>,
    pub unavailable: BTreeMap<String, String>,
    pub warnings: Vec<Warning>,
    pub end: (RunEnd, Option<String>),
    pub oddities: Oddities,
    surge: Option<usize>,
    after_surge: BTreeMap<Repeat, Vec<(u64, bool)>>,
    latest_totals: BTreeMap<Repeat, Totals>,
}

#[derive(Default)]
pub struct Tallies {
    pub cold: Tally,
    pub warm: Tally,
    /// These two are of warm repeats only.
    pub repeats: BTreeMap<Repeat, Tally>,
    pub phases: Vec<Tally>,
}

/// Counts over all calls, cold and warm, that warnings are made from.
#[derive(Default)]
pub struct Oddities {
    pub prompts_used: BTreeSet<usize>,
    pub truncated: u64,
    /// The worst cut: tokens sent at least, and tokens that the server counted.
    pub worst_truncation: (u64, u64),
    pub shorter_than_asked: u64,
    pub with_hidden_reasoning: u64,
    pub unfinished: u64,
    /// The youngest and the oldest.
    pub unfinished_ages_us: Option<(u64, u64)>,
}

impl<'a> Evidence<'a> {
    pub fn gather(run: &'a Run) -> Result<Self> {
        let phases = &run.schedule.phases;
        let mut evidence = Self {
            run,
            tallies: Tallies {
                phases: phases.iter().map(|_| Tally::default()).collect(),
                ..Tallies::default()
            },
            gpu: GpuTally::default(),
            timelines: BTreeMap::new(),
            made_cold: None,
            first_load_us: None,
            death: None,
            unavailable: BTreeMap::new(),
            warnings: Vec::new(),
            end: (RunEnd::CutOff, None),
            oddities: Oddities::default(),
            surge: recovery::surge(phases).filter(|_| run.workload.deadline.is_some()),
            after_surge: BTreeMap::new(),
            latest_totals: BTreeMap::new(),
        };
        run.events(|event| evidence.add_event(event))?;
        run.calls(|call| evidence.add_call(&call))?;
        run.executions(|execution| evidence.add_execution(&execution))?;
        run.samples(|sample| evidence.add_sample(sample))?;
        for (&repeat, timeline) in &evidence.timelines {
            let spans = timeline.spans(phases);
            evidence.tallies.each(repeat, None, |tally| tally.spans.add(spans));
            if repeat.state == State::Warm {
                for (index, (tally, plan)) in
                    evidence.tallies.phases.iter_mut().zip(phases).enumerate()
                {
                    tally.spans.add(timeline.phase_spans(index, plan));
                }
            }
        }
        Ok(evidence)
    }

    pub fn whole_repeats(&self) -> usize {
        self.timelines.values().filter(|timeline| timeline.is_whole()).count()
    }

    pub fn is_complete(&self) -> bool {
        let ran_out = matches!(self.end.0, RunEnd::Finished | RunEnd::Failed);
        ran_out && self.whole_repeats() == self.run.schedule.repeats.len()
    }

    pub fn recovery(&mut self) -> Option<Recovery> {
        let surge = self.surge?;
        if !self.is_complete() {
            return Some(Recovery::undecided("the run is incomplete"));
        }
        let warm = self.timelines.iter().filter(|(repeat, _)| repeat.state == State::Warm);
        let aftermaths = warm.map(|(repeat, timeline)| Aftermath {
            surge_end_us: timeline.bounds_us(surge).1,
            last_phase_us: timeline.bounds_us(self.run.schedule.phases.len() - 1),
            calls: self.after_surge.remove(repeat).unwrap_or_default(),
        });
        Some(Recovery::judge(aftermaths.collect()))
    }

    /// A kill can fall between the flush of a repeat's first records and that of its start.
    fn timeline(&mut self, repeat: Repeat, at_us: u64) -> Result<&mut Timeline, String> {
        let schedule = &self.run.schedule;
        if !schedule.repeats.contains(&repeat) {
            return Err(format!("the run has no repeat {repeat}"));
        }
        let timeline = self
            .timelines
            .entry(repeat)
            .or_insert_with(|| Timeline::new(at_us, schedule.phases.len()));
        timeline.saw(at_us);
        Ok(timeline)
    }

    fn phase(&self, name: &str) -> Result<usize, String> {
        let index = self.run.schedule.phases.iter().position(|phase| phase.name == name);
        index.ok_or_else(|| format!("the run has no phase `{name}`"))
    }

    fn add_event(&mut self, event: RunEvent) -> Result<(), String> {
        match event {
            RunEvent::MadeCold { method, startup_us, why } => {
                self.made_cold.get_or_insert((method, startup_us, why));
            }
            RunEvent::RepeatStarted { repeat, at_us } => drop(self.timeline(repeat, at_us)?),
            RunEvent::PhaseEnded { repeat, at_us, .. } => {
                self.timeline(repeat, at_us)?.phase_ends_us.push(at_us)
            }
            RunEvent::RepeatEnded { repeat, at_us, whole, calls } => {
                self.timeline(repeat, at_us)?.whole_with_calls = whole.then_some(calls);
            }
            RunEvent::ServerDied { repeat, at_us, sign } => {
                self.timeline(repeat, at_us)?;
                self.death.get_or_insert((repeat, at_us, sign));
            }
            RunEvent::Unavailable { figure, why } => {
                self.unavailable.entry(figure).or_insert(why);
            }
            RunEvent::Warning(warning) => self.warnings.push(warning),
            RunEvent::PinChecked { .. } => {}
            RunEvent::RunEnded { how, detail } => self.end = (how, detail),
        }
        Ok(())
    }

    fn add_call(&mut self, call: &CallRecord) -> Result<(), String> {
        let phase = self.phase(&call.phase)?;
        self.timeline(call.repeat, call.planned_us)?.add(phase, call);
        let figures = call.figures();
        if call.outcome == Outcome::Completed && figures.is_none() {
            return Err("a completed call lacks its execution".to_owned());
        }
        let deadline_us = self.run.workload.deadline.map(micros);
        let is_timely =
            figures.zip(deadline_us).is_some_and(|(figures, deadline)| figures.e2e_us <= deadline);
        self.tallies
            .each(call.repeat, Some(phase), |tally| tally.add(call, figures.as_ref(), is_timely));
        if self.surge.is_some_and(|surge| phase > surge) && call.repeat.state == State::Warm {
            self.after_surge.entry(call.repeat).or_default().push((call.planned_us, is_timely));
        }
        self.oddities.add(call, self.run);
        Ok(())
    }

    fn add_execution(&mut self, execution: &ExecutionRecord) -> Result<(), String> {
        let phase = self.phase(&execution.phase)?;
        self.timeline(execution.repeat, execution.observed.ended_us)?;
        self.tallies.each(execution.repeat, Some(phase), |tally| tally.executions += 1);
        if (execution.repeat, execution.execution) == (Repeat { state: State::Cold, repeat: 1 }, 0)
        {
            self.first_load_us = execution.observed.server_load_us;
        }
        Ok(())
    }

    fn add_sample(&mut self, Sample { repeat, at_us, reading }: Sample) -> Result<(), String> {
        let phase = Some(self.timeline(repeat, at_us)?.phase_at(at_us));
        match reading {
            Reading::Gpus(readings) => {
                self.gpu.add(&readings);
                self.tallies.each(repeat, phase, |tally| tally.sampled.add_gpus(&readings));
            }
            Reading::Server(reading) => {
                let previous =
                    reading.totals.and_then(|totals| self.latest_totals.insert(repeat, totals));
                self.tallies
                    .each(repeat, phase, |tally| tally.sampled.add_server(&reading, previous));
            }
        }
        Ok(())
    }
}

impl Tallies {
    /// Applies `add` to every group that something from this repeat and phase belongs to.
    fn each(&mut self, repeat: Repeat, phase: Option<usize>, mut add: impl FnMut(&mut Tally)) {
        if repeat.state == State::Cold {
            return add(&mut self.cold);
        }
        add(&mut self.warm);
        add(self.repeats.entry(repeat).or_default());
        if let Some(phase) = phase {
            add(&mut self.phases[phase]);
        }
    }
}

impl Oddities {
    fn add(&mut self, call: &CallRecord, run: &Run) {
        self.prompts_used.insert(call.prompt);
        if call.outcome == Outcome::Unfinished {
            let age = call.ended_us.saturating_sub(call.planned_us);
            let (youngest, oldest) = self.unfinished_ages_us.unwrap_or((age, age));
            self.unfinished_ages_us = Some((youngest.min(age), oldest.max(age)));
            self.unfinished += 1;
        }
        let Some(answer) = call.answer() else { return };
        self.with_hidden_reasoning += u64::from(answer.hidden_tokens() > 0);
        let max_tokens = run.workload.sampling.max_tokens;
        self.shorter_than_asked +=
            u64::from(answer.output_tokens.is_some_and(|tokens| tokens < max_tokens));

        let context =
            run.header.pin.value("runtime.context_length").and_then(|length| length.as_u64());
        let least = call.least_prompt_tokens;
        if let Some(counted) =
            answer.prompt_tokens.filter(|&counted| counted < least || Some(counted) == context)
        {
            self.truncated += 1;
            self.worst_truncation = self.worst_truncation.max((least, counted));
        }
    }
}
