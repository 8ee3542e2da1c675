//! Reads a run's records in one pass, using memory that hardly grows with the number of calls.

use std::collections::{BTreeMap, BTreeSet};

use super::by_prompt::PromptTally;
use super::clients::Clients;
use super::demand::DemandTally;
use super::drift::{Drift, Executions, Overload};
use super::energy::Counters;
use super::faults::FaultLog;
use super::generator::Efforts;
use super::oddities::Oddities;
use super::parts::Parts;
use super::quality::Rulings;
use super::samples::{GpuTally, raise, together};
use super::series::{Series, Step};
use super::spans::RepeatSpans;
use super::storm::{Delivered, VIA};
use super::swaps::SwapLog;
use super::tallies::{Slice, Tallies};
use super::tested::Tested;
use crate::error::Result;
use crate::record::{CallRecord, ColdMethod, ExecutionRecord, Reading, Run, RunEnd, RunEvent};
use crate::record::{PredictedRange, Sample, Straggler, Totals, Wholeness};
use crate::schedule::Triggers;
use crate::terms::{CacheState, Outcome, Repeat, Warning, WarningCode, Work};

pub struct Evidence<'a> {
    pub run: &'a Run,
    pub tallies: Tallies,
    pub gpu: GpuTally,
    pub efforts: Efforts,
    pub timelines: BTreeMap<Repeat, RepeatSpans>,
    pub made_cold: Option<(ColdMethod, Option<u64>, Option<String>)>,
    /// This is how long the first cold request waited for its model, if the server reports that.
    pub first_load_us: Option<u64>,
    pub death: Option<(Repeat, u64, String)>,
    pub faults: FaultLog,
    pub swaps: SwapLog,
    pub unavailable: BTreeMap<String, String>,
    pub warnings: Vec<Warning>,
    pub end: (RunEnd, Option<String>),
    pub wholeness: Wholeness,
    pub oddities: Oddities,
    pub simulated_work: Option<Work>,
    pub tested: Tested,
    pub rulings: Rulings,
    pub clients: Clients,
    pub parts: Parts,
    pub demand: DemandTally,
    /// Holds each repeat that a recording behind the user's proxy counted, with the number of
    /// retries that could not be matched to a call.
    pub joined: BTreeMap<Repeat, Option<u64>>,
    /// In these phases, calls had to wait for the client's own concurrency cap.
    pub capped: BTreeSet<usize>,
    /// Says how the server outran its measured capacity, if it did, and in which phase.
    pub outran: Option<(usize, String)>,
    pub drift: Drift,
    pub predicted_range: Option<PredictedRange>,
    overload: Option<Overload>,
    executions: Option<Executions>,
    pub settled_by_us: BTreeMap<Repeat, [u64; 2]>,
    series: Series,
    delivered: Delivered,
    /// It is `None` if no recovery is to be judged.
    pub triggers: Option<Triggers>,
    /// Holds the planned time of each warm call after the surge, and whether it was timely.
    pub after_surge: BTreeMap<Repeat, Vec<(u64, bool)>>,
    latest_totals: BTreeMap<(Repeat, Option<usize>), Totals>,
    energy: Counters,
    pub by_prompt: BTreeMap<usize, PromptTally>,
}

impl<'a> Evidence<'a> {
    /// Reads the run. `inspect` gets each call and its phase and class first, and may change it.
    pub fn gather(
        run: &'a Run,
        wholeness: Wholeness,
        slices: &[Slice],
        mut inspect: impl FnMut(&mut CallRecord, (usize, usize)),
    ) -> Result<Self> {
        let mut evidence = Self {
            run,
            tallies: Tallies::new(run, slices),
            gpu: GpuTally::default(),
            efforts: Efforts::default(),
            timelines: BTreeMap::new(),
            made_cold: None,
            first_load_us: None,
            death: None,
            faults: FaultLog::default(),
            swaps: SwapLog::default(),
            unavailable: BTreeMap::new(),
            warnings: wholeness.warning().into_iter().collect(),
            wholeness,
            end: (if run.is_paused { RunEnd::Finished } else { RunEnd::CutOff }, None),
            by_prompt: BTreeMap::new(),
            oddities: Oddities::default(),
            simulated_work: None,
            tested: Tested::planned(run),
            rulings: Rulings::read(run)?,
            clients: Clients::default(),
            parts: Parts::default(),
            demand: DemandTally::default(),
            joined: BTreeMap::new(),
            capped: BTreeSet::new(),
            outran: None,
            drift: Drift::default(),
            predicted_range: None,
            executions: Executions::wanted(run),
            settled_by_us: BTreeMap::new(),
            overload: Overload::planned(run),
            series: Series::new(0, &[]),
            delivered: Delivered::default(),
            triggers: Triggers::of(&run.schedule)
                .filter(|_| run.workload.has_deadline() && run.header.has_own_load()),
            after_surge: BTreeMap::new(),
            latest_totals: BTreeMap::new(),
            energy: Counters::default(),
        };
        run.events(|event| evidence.add_event(event))?;
        evidence.series = evidence.empty_series();
        run.calls(|mut call| {
            let groups = run.phase_and_class(&call.place)?;
            evidence.delivered.add(&call);
            inspect(&mut call, groups);
            evidence.add_call(&call, groups)
        })?;
        run.stragglers(|straggler| evidence.add_straggler(&straggler))?;
        run.executions(|execution| evidence.add_execution(&execution))?;
        run.samples(|sample| evidence.add_sample(sample))?;
        for (&repeat, timeline) in &evidence.timelines {
            evidence.tallies.add_spans(repeat, timeline, run);
        }
        if run.workload.server.via.is_some() {
            evidence.look_behind_proxy()?;
        }
        evidence.tested.calls_per_s = evidence.tested_rate();
        evidence.look_for_drift();
        Ok(evidence)
    }

    fn look_for_drift(&mut self) {
        let (run, timelines) = (self.run, &self.timelines);
        self.outran = self.overload.take().and_then(|one| one.drift(run, timelines));
        let drift = self.executions.take().map(|all| all.drift(run, timelines, self.surge()));
        self.drift = drift.unwrap_or_default();
        let outran = self.outran.iter().filter(|_| self.drift.eased_storm.is_none());
        let findings: Vec<_> =
            outran.map(|(_, words)| words).chain(&self.drift.findings).cloned().collect();
        if !findings.is_empty() {
            self.warnings.push(Warning::new(WarningCode::SpeedDrift, findings.join("; also, ")));
        }
    }

    pub fn is_joined(&self) -> bool {
        !self.joined.is_empty()
            && self.timelines.keys().all(|repeat| self.joined.contains_key(repeat))
    }

    fn look_behind_proxy(&mut self) -> Result<()> {
        let (run, is_joined) = (self.run, self.is_joined());
        let steps = self.series.steps.iter_mut().map(|step| &mut step.storm);
        let storms = self.tallies.all().map(|tally| &mut tally.storm).chain(steps);
        storms.for_each(|storm| storm.forget_executions(is_joined));
        if !is_joined {
            return Ok(());
        }
        for (&repeat, unplaced) in &self.joined {
            let retries = unplaced.unwrap_or(0);
            self.tallies
                .each(repeat, (None, None), |tally| tally.storm.add_retries(Some(VIA), retries));
        }
        if self.joined.values().any(Option::is_some) {
            let of_classes =
                self.tallies.slices.iter_mut().filter(|(slice, _)| slice.class.is_some());
            let of_classes = of_classes.flat_map(|(_, repeats)| repeats.values_mut());
            of_classes
                .chain(&mut self.tallies.classes)
                .for_each(|tally| tally.storm.forget_executions(false));
        }
        run.relayed(|relayed| {
            let (repeat, at_us) = (relayed.repeat, relayed.at_us);
            let by_time = self.timelines.get(&repeat).map(|timeline| timeline.phase_at(at_us));
            let placed =
                relayed.place.as_ref().map(|place| run.phase_and_class(place)).transpose()?;
            let groups =
                placed.map_or((by_time, None), |(phase, class)| (Some(phase), Some(class)));
            self.tallies.each(repeat, groups, |tally| tally.storm.add_relayed(&relayed));
            if let Some(step) = self.existing_step(repeat, at_us) {
                step.storm.add_relayed(&relayed);
            }
            Ok(())
        })
    }

    pub fn take_series(&mut self) -> Series {
        let warm = self.timelines.iter().filter(|(repeat, _)| repeat.state == CacheState::Warm);
        let lengths_us: Vec<_> = warm.map(|(_, spans)| self.length_us(spans)).collect();
        std::mem::replace(&mut self.series, Series::new(0, &[])).finished(&lengths_us)
    }

    /// A repeat lasts as long as its phases. If the last phase is a burst, it lasts to its last record.
    fn length_us(&self, spans: &RepeatSpans) -> u64 {
        let plans = &self.run.schedule.phases;
        let ends_in_burst =
            plans.last().and_then(|last| last.length()).is_some_and(|length| length.is_zero());
        let end_us =
            if ends_in_burst { spans.latest_us } else { spans.bounds_us(plans.len() - 1).1 };
        end_us.saturating_sub(spans.start_us)
    }

    /// Returns a series as long as the first warm repeat.
    fn empty_series(&self) -> Series {
        let first = self.timelines.iter().find(|(repeat, _)| repeat.state == CacheState::Warm);
        let Some((_, first)) = first else { return Series::new(0, &[]) };
        let plans = &self.run.schedule.phases;
        let end = |phase| first.bounds_us(phase).1.saturating_sub(first.start_us);
        let names = plans.iter().map(|plan| plan.name.as_str());
        let ends: Vec<_> = names.zip((0..plans.len()).map(end)).collect();
        Series::new(self.length_us(first), &ends)
    }

    /// Returns the step at a time and extends the series to it, or `None` in a cold repeat.
    fn step(&mut self, repeat: Repeat, at_us: u64) -> Option<&mut Step> {
        Some(self.series.at(self.offset_us(repeat, at_us)?))
    }

    fn existing_step(&mut self, repeat: Repeat, at_us: u64) -> Option<&mut Step> {
        self.series.reached(self.offset_us(repeat, at_us)?)
    }

    fn offset_us(&self, repeat: Repeat, at_us: u64) -> Option<u64> {
        let timeline = self.timelines.get(&repeat).filter(|_| repeat.state == CacheState::Warm)?;
        Some(at_us.saturating_sub(timeline.start_us))
    }

    pub fn whole_repeats(&self) -> usize {
        self.timelines.values().filter(|timeline| timeline.is_whole()).count()
    }

    pub fn is_complete(&self) -> bool {
        let ran_out = matches!(self.end.0, RunEnd::Finished | RunEnd::Failed);
        ran_out
            && self.wholeness.damage().is_none()
            && self.run.header.part().is_none()
            && self.whole_repeats() == self.run.schedule.repeats.len()
    }

    /// Returns a repeat's timeline, creating it if needed. A killed run may have flushed a repeat's
    /// first records but not its start event.
    fn timeline(&mut self, repeat: Repeat, at_us: u64) -> Result<&mut RepeatSpans, String> {
        let (schedule, classes) = (&self.run.schedule, self.run.workload.classes.len());
        if !schedule.repeats.contains(&repeat) {
            return Err(format!("the run has no repeat {repeat}"));
        }
        let new = || RepeatSpans::new(at_us, schedule.phases.len(), classes);
        let timeline = self.timelines.entry(repeat).or_insert_with(new);
        timeline.saw(at_us);
        Ok(timeline)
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
            RunEvent::RepeatEnded { repeat, at_us, whole, calls, peak_open, peak_let_out } => {
                self.tested.concurrent_calls =
                    self.tested.concurrent_calls.max(peak_let_out.or(peak_open));
                self.demand.peak_open = self.demand.peak_open.max(peak_open);
                self.timeline(repeat, at_us)?.whole_with_calls = whole.then_some(calls);
            }
            RunEvent::ServerDied { repeat, at_us, sign } => {
                self.timeline(repeat, at_us)?;
                self.death.get_or_insert((repeat, at_us, sign));
            }
            RunEvent::SimulatedWork { repeat, work } if repeat.state == CacheState::Warm => {
                self.simulated_work.get_or_insert_default().add(work);
            }
            RunEvent::Fault { repeat, record } => {
                self.timeline(repeat, record.from_us)?;
                self.faults.add(repeat, record);
            }
            RunEvent::ModelLoads { repeat, replica, loads } => {
                self.swaps.add(repeat, replica, loads)
            }
            RunEvent::Joined { repeat, unplaced_retries } => {
                self.joined.insert(repeat, unplaced_retries);
            }
            RunEvent::Unavailable { figure, why } => {
                self.unavailable.entry(figure).or_insert(why);
            }
            RunEvent::Effort { repeat, effort } => self.efforts.add(repeat.state, effort),
            RunEvent::Warning(warning) => self.warnings.push(warning),
            RunEvent::Settled { repeat, by_calls_us } => {
                self.settled_by_us.insert(repeat, by_calls_us);
            }
            RunEvent::PredictedRange(range) => self.predicted_range = Some(range),
            RunEvent::PinChecked { .. } | RunEvent::Probed(_) | RunEvent::SimulatedWork { .. } => {}
            RunEvent::RunEnded { how, detail } => self.end = (how, detail),
        }
        Ok(())
    }

    fn add_call(
        &mut self,
        call: &CallRecord,
        (phase, class): (usize, usize),
    ) -> Result<(), String> {
        let repeat = call.place.repeat;
        self.timeline(repeat, call.planned_us)?.add(phase, call);
        let figures = call.figures();
        if call.outcome == Outcome::Completed && figures.is_none() {
            return Err("a completed call lacks its execution".to_owned());
        }
        let (workload, e2e_us) = (&self.run.workload, figures.map(|figures| figures.e2e_us));
        let is_timely = call.is_timely(&workload.classes[class]);
        let grade = self.rulings.grade(call);
        let groups = (Some(phase), Some(class));
        self.tallies.each(repeat, groups, |tally| {
            tally.count(call, is_timely);
            tally.quality.add(call, &grade);
        });
        let is_interrupted = call.outcome == Outcome::Unfinished
            && self.end.0 == RunEnd::Interrupted
            && self.timelines[&repeat].whole_with_calls.is_none();
        self.tallies.each_in_summary(repeat, groups, |tally| {
            tally.time(call, figures.as_ref());
            if is_interrupted {
                tally.add_interrupted(call);
            }
        });
        self.tallies.each_of_destination(
            repeat,
            call.context.replica,
            call.context.model.as_deref(),
            |tally| {
                tally.add(call, figures.as_ref(), is_timely);
                tally.quality.add(call, &grade);
            },
        );
        if repeat.state == CacheState::Warm && self.run.header.checks_sha256.is_some() {
            self.by_prompt.entry(call.prompt).or_default().add(&grade);
        }
        if figures.is_some() {
            let (is_timely, is_correct) = (is_timely == Some(true), grade.passed() == Some(true));
            self.timeline(repeat, call.ended_us)?.add_done(
                class,
                call.ended_us,
                is_timely,
                is_correct,
            );
        }
        if let Some(is_timely) = is_timely
            && self.triggers.is_some_and(|triggers| triggers.is_after_surge(phase))
            && repeat.state == CacheState::Warm
        {
            self.after_surge.entry(repeat).or_default().push((call.planned_us, is_timely));
        }
        if let Some(step) = self.step(repeat, call.planned_us) {
            step.calls += 1;
            step.completed += u64::from(e2e_us.is_some());
            step.e2e_sum_us += e2e_us.unwrap_or(0) as f64;
            step.with_deadline += u64::from(is_timely.is_some());
            step.timely =
                is_timely.map(|is| step.timely.unwrap_or(0) + u64::from(is)).or(step.timely);
            step.ttft.add(figures.and_then(|figures| figures.ttft_us));
            step.e2e.add(e2e_us);
            step.unanswered_streams +=
                u64::from(figures.is_none() && workload.classes[class].streams);
        }
        if let Some(from_us) = self.offset_us(repeat, call.planned_us) {
            let waited_us = figures.and_then(|figures| figures.ttft_us).unwrap_or(call.age_us());
            self.series.add_wait(from_us, from_us.saturating_add(waited_us));
        }
        for attempt in &call.attempts {
            if let Some(step) = self.step(repeat, attempt.sent_us) {
                step.storm.add_attempt(attempt);
            }
        }
        if let Some(overload) = &mut self.overload {
            overload.add(call, phase, self.timelines[&repeat].bounds_us(phase).1);
        }
        self.clients.add_call(call);
        self.parts.add(call, figures.as_ref(), is_timely);
        self.demand.add_call(call);
        let waited = call.attempts.first().is_none_or(|first| first.due_us > call.planned_us);
        if waited && workload.phases[phase].concurrency.is_some() {
            self.capped.insert(phase);
        }
        let max_tokens = call.context.max_tokens.unwrap_or(workload.classes[class].max_tokens);
        self.oddities.add(
            call,
            self.run,
            Some(max_tokens).filter(|_| workload.classes[class].api.generates_tokens()),
        );
        Ok(())
    }

    fn add_straggler(
        &mut self,
        Straggler { place, attempt, replica, model }: &Straggler,
    ) -> Result<(), String> {
        let (phase, class) = self.run.phase_and_class(place)?;
        self.timeline(place.repeat, attempt.sent_us)?;
        if self.run.header.recorded {
            self.clients.add_straggler(place.call, attempt);
        }
        let groups = (Some(phase), Some(class));
        self.tallies.each(place.repeat, groups, |tally| tally.storm.add_attempt(attempt));
        self.tallies.each_of_destination(place.repeat, *replica, model.as_deref(), |tally| {
            tally.storm.add_attempt(attempt)
        });
        if let Some(step) = self.step(place.repeat, attempt.sent_us) {
            step.storm.add_attempt(attempt);
        }
        Ok(())
    }

    fn add_execution(&mut self, execution: &ExecutionRecord) -> Result<(), String> {
        let (repeat, (phase, class)) =
            (execution.place.repeat, self.run.phase_and_class(&execution.place)?);
        self.timeline(repeat, execution.observed.ended_us)?;
        self.tested.add(execution, &self.run.workload.classes[class]);
        let first_fault_us = self.faults.of(repeat).iter().map(|fault| fault.from_us).min();
        self.executions.iter_mut().for_each(|all| all.add(execution, class, first_fault_us));
        if !self.run.header.recorded {
            self.demand.add_execution(execution);
        } else if !self.clients.knows(execution.place.call) {
            // The execution's call is not written yet, so counting it would inflate amplification.
            return Ok(());
        }
        let is_waste = self.delivered.is_waste(execution);
        let groups = (Some(phase), Some(class));
        self.tallies.each(repeat, groups, |tally| tally.storm.add_execution(execution, is_waste));
        self.tallies.each_of_destination(
            repeat,
            execution.replica,
            execution.model.as_deref(),
            |tally| tally.storm.add_execution(execution, is_waste),
        );
        self.swaps.add_execution(execution);
        if let Some(step) = self.step(repeat, execution.observed.sent_us) {
            step.storm.add_execution(execution, is_waste);
        }
        if (repeat, execution.execution) == (Repeat { state: CacheState::Cold, repeat: 1 }, 0) {
            self.first_load_us = execution.observed.server_load_us;
        }
        Ok(())
    }

    fn add_sample(
        &mut self,
        Sample { repeat, at_us, replica, reading }: Sample,
    ) -> Result<(), String> {
        let phase = (Some(self.timeline(repeat, at_us)?.phase_at(at_us)), None);
        match reading {
            Reading::Gpus(readings) => {
                self.gpu.add(&readings);
                if let Some(step) = self.existing_step(repeat, at_us) {
                    raise(&mut step.peak_gpu_memory_mib, together(&readings).memory_mib);
                }
                let joules = self.energy.growth(repeat, &readings);
                self.tallies.each(repeat, phase, |tally| {
                    tally.sampled.add_gpus(&readings);
                    tally.sampled.joules.add(joules);
                });
            }
            Reading::Server(reading) => {
                if let Some(step) = self.step(repeat, at_us) {
                    raise(&mut step.peak_server_queue, reading.waiting);
                }
                let previous = reading
                    .totals
                    .and_then(|totals| self.latest_totals.insert((repeat, replica), totals));
                self.tallies.each_of_destination(repeat, replica, None, |tally| {
                    tally.sampled.add_server(&reading, previous)
                });
                self.tallies
                    .each(repeat, phase, |tally| tally.sampled.add_server(&reading, previous));
            }
        }
        Ok(())
    }
}
