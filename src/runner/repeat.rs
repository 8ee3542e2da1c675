//! One measured repeat: the load, its records, and a watch for the server's death.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::sync::{mpsc, watch};

use super::Host;
use super::answer_checker::AnswerChecker;
use super::destinations::{Connected, each_server};
use super::faults::FaultPlayer;
use super::live::Live;
use super::liveness::{self, Death};
use super::pass::{Pass, PassEvent};
use super::sampling::Samplers;
use crate::error::{Error, Result};
use crate::os::{Alarm, Interrupt};
use crate::record::{CallRecord, ExecutionRecord, Join, Record, Recorder, RunEvent, Sample};
use crate::schedule::{Backlog, LeadIn};
use crate::telemetry::RunMetrics;
use crate::terms::{Gauges, Outcome};
use crate::units::{Time, micros};

/// The run ends early once the server has rejected this many requests as invalid, and has given no
/// other answer.
const HOPELESS_AFTER: u64 = 20;
const HEALTH_CHECK_GAP: Duration = Duration::from_millis(250);

/// Counts how many of a job's requests the server has turned away, over all arms and repeats.
#[derive(Default)]
pub struct Rejections {
    executions: u64,
    turned_away: u64,
    called_wrong: u64,
    last_error: Option<String>,
}

#[derive(Default)]
pub struct RepeatResult {
    /// Whether we hung up on requests that the server may still be working on.
    pub abandoned: bool,
    /// The evidence that the server is dead at the end of the repeat, if there is any.
    pub dead: Option<String>,
    /// The time from the start of the load to its end.
    pub took: Duration,
    /// The calls that were still open when the arrivals were planned to end.
    pub lead_in: LeadIn,
}

impl Rejections {
    fn count(&mut self, execution: &ExecutionRecord) {
        let observed = &execution.observed;
        let failed = matches!(execution.outcome, Outcome::Refused | Outcome::Error);
        self.executions += 1;
        if failed && observed.answer_sha256.is_none() {
            self.turned_away += 1;
            self.called_wrong += u64::from(matches!(observed.status, Some(300..=407 | 410..=428)));
            self.last_error.clone_from(&observed.error);
        }
    }

    /// Fails if every request so far was turned away, which measures nothing.
    pub fn require_some_work(&self) -> Result<()> {
        if self.executions == 0 || self.turned_away < self.executions {
            return Ok(());
        }
        let cause = self.last_error.as_deref().unwrap_or_default();
        Err(Error::failed(format!("the server turned away every call from the start: {cause}"))
            .help(
                "mend what the server complains of, then run again. A request field that it refuses \
                 can be left out, as in sampling.omit = [\"stream_options\"]",
            ))
    }

    fn is_hopeless(&self) -> bool {
        self.called_wrong >= HOPELESS_AFTER && self.called_wrong == self.executions
    }
}

pub struct Measured<'a> {
    pub pass: Pass<'a>,
    pub label: String,
    pub host: &'a Host,
    pub recorder: &'a Recorder,
    /// The checker is `None` for a simulated server, whose answers have no text.
    pub checker: Option<&'a AnswerChecker>,
    pub interrupt: &'a Interrupt,
    /// The start time that all shards have agreed on.
    pub start: Option<Instant>,
    /// The live metrics, if they are served, and this arm's name in them.
    pub metrics: Option<(&'a RunMetrics, String)>,
    /// The repeat is a slice of a steady load, whose open calls go on into the next.
    pub carries_backlog: bool,
}

impl Measured<'_> {
    pub async fn run(self, rejections: &mut Rejections) -> Result<RepeatResult> {
        match self.pass.target.server() {
            Some(_) => self.run_watched(rejections).await,
            None => self
                .load(self.pass.now(), rejections, None, |_| {})
                .await
                .map(|lead_in| RepeatResult { lead_in, ..RepeatResult::default() }),
        }
    }

    fn count(&self, event: &PassEvent) {
        let Some((metrics, arm)) = &self.metrics else { return };
        match event {
            PassEvent::Call(call, _) => {
                let class = self.pass.class_of(&call.place);
                metrics.add_call(
                    arm,
                    call,
                    class.and_then(|(_, class)| call.is_timely(class)) == Some(true),
                );
            }
            PassEvent::Straggler(late) => {
                metrics.add_attempt(arm, &late.place, &late.attempt, true)
            }
            PassEvent::Execution(execution) => metrics.add_execution(arm, execution),
            PassEvent::Open { all, .. } => metrics.open_calls(arm, *all),
            _ => {}
        }
    }

    /// Sends the load and records it. `watch` sees each event first.
    async fn load(
        &self,
        start: Time,
        rejections: &mut Rejections,
        gauges: Option<mpsc::Receiver<Gauges>>,
        mut watch: impl FnMut(&PassEvent),
    ) -> Result<LeadIn> {
        let Self { pass, recorder, interrupt, .. } = self;
        let (repeat, has_faults) = (pass.repeat, !pass.schedule.faults.is_empty());
        let (mut calls, mut peak_open, mut peak_let_out) = (0, 0, 0);
        let own_start = start + pass.schedule.lead_in.length;
        let length = pass.schedule.phases[0].length().filter(|_| self.carries_backlog);
        let mut backlog = length.map(|length| Backlog::at(micros(own_start + length)));
        recorder.event(RunEvent::RepeatStarted { repeat, at_us: micros(own_start) });
        let record = |pass_event| {
            watch(&pass_event);
            if let (PassEvent::Call(call, _), Some(backlog)) = (&pass_event, &mut backlog) {
                self.add_to(backlog, call);
            }
            if pass_event.is_carried() {
                return Ok(());
            }
            self.count(&pass_event);
            match pass_event {
                PassEvent::Call(call, answer) => {
                    calls += 1;
                    match self.checker {
                        Some(checker) => checker.submit(Record::Call(call), answer),
                        None => recorder.record(Record::Call(call)),
                    }
                }
                PassEvent::Execution(execution) => {
                    rejections.count(&execution);
                    recorder.record(Record::Execution(execution));
                }
                PassEvent::Straggler(straggler) => recorder.record(Record::Straggler(straggler)),
                PassEvent::PhaseEnded { phase, at } => {
                    let phase = pass.schedule.phases[phase].name.clone();
                    recorder.event(RunEvent::PhaseEnded { repeat, phase, at_us: micros(at) });
                }
                PassEvent::Settled { by_calls } => {
                    recorder.event(RunEvent::Settled { repeat, by_calls_us: by_calls.map(micros) })
                }
                PassEvent::ModelLoads { replica, loads } => {
                    recorder.event(RunEvent::ModelLoads { repeat, replica, loads })
                }
                PassEvent::Sample { at, replica, reading } => {
                    let sample = Sample { repeat, at_us: micros(at), replica, reading };
                    recorder.record(Record::Sample(sample.into()));
                }
                PassEvent::Effort(effort) => {
                    recorder.event(RunEvent::Effort { repeat, effort: *effort })
                }
                PassEvent::Fault(record) => recorder.event(RunEvent::Fault { repeat, record }),
                PassEvent::Work(work) => recorder.event(RunEvent::SimulatedWork { repeat, work }),
                PassEvent::Open { all: 0, .. } if rejections.is_hopeless() && !has_faults => {
                    rejections.require_some_work()?
                }
                PassEvent::Open { all, let_out } => {
                    peak_open = peak_open.max(all as u64);
                    peak_let_out = peak_let_out.max(let_out as u64);
                }
            }
            recorder.health()
        };
        let verdict = pass.run(start, interrupt, gauges, record).await;
        let (at_us, whole) = (micros(pass.now()), verdict.is_ok());
        recorder.event(RunEvent::RepeatEnded {
            repeat,
            at_us,
            whole,
            calls,
            peak_open: Some(peak_open),
            peak_let_out: Some(peak_let_out),
        });
        verdict.map(|()| backlog.map(Backlog::lead_in).unwrap_or_default())
    }

    fn add_to(&self, backlog: &mut Backlog, call: &CallRecord) {
        let Some((index, class)) = self.pass.class_of(&call.place) else { return };
        let last = call.last_execution.as_ref();
        // Nothing shows when an answer that is not streamed began, so its sending stands for that.
        let began_us = last
            .and_then(|last| if class.streams { last.first_token_us } else { Some(last.sent_us) });
        backlog.add((index, call.prompt), call.planned_us, began_us, call.ended_us);
    }

    async fn run_watched(&self, rejections: &mut Rejections) -> Result<RepeatResult> {
        let Self { pass, label, host, recorder, interrupt, .. } = self;
        let (repeat, clock, began) = (pass.repeat, pass.clock, Instant::now());
        let mut join =
            pass.target.job.workload.server.recording.as_deref().map(Join::begin).transpose()?;
        let (read, gauges) = mpsc::channel(4);
        let starting = async {
            let samplers = Samplers::start(host, recorder, pass, read).await?;
            Alarm::new().at(self.start.unwrap_or(began)).await;
            Ok(samplers)
        };
        let samplers = interrupt.or(starting).await?;
        let live = Live::start(label.clone(), pass.schedule);

        let (suspect, mut suspicions) = mpsc::channel(1);
        let (mut abandoned, mut last_failure_us) = (false, None);
        let mut last_reply_us = micros(clock.elapsed());
        let start = pass.now();
        let load = self.load(start, rejections, Some(gauges), |pass_event| match pass_event {
            PassEvent::Call(call, _) if !pass_event.is_carried() => live.call_ended(call),
            PassEvent::Execution(execution) => {
                join.iter_mut().for_each(|join| join.count_sent(&execution.place));
                let hung_up = matches!(execution.outcome, Outcome::TimedOut | Outcome::Unfinished);
                // A proxy may have given up on requests of its own.
                abandoned |= hung_up || pass.target.job.workload.server.via.is_some();
                if !hung_up {
                    last_reply_us = execution.observed.ended_us;
                }
                if matches!(execution.outcome, Outcome::Error | Outcome::BrokenStream) {
                    last_failure_us = Some(execution.observed.ended_us);
                    let _ = suspect.try_send(execution.observed.ended_us);
                }
            }
            PassEvent::PhaseEnded { phase, .. } => live.phase_ended(*phase),
            PassEvent::Open { all, .. } => live.open_calls(*all),
            _ => {}
        });

        let ((end_load, load_is_over), is_restarting) = (watch::channel(false), &Cell::new(false));
        let player = FaultPlayer { pass, host, recorder, live: &live, load_is_over, is_restarting };
        let load = async {
            let verdict = load.await;
            end_load.send_replace(true);
            verdict
        };
        let faults = interrupt.or(async {
            player.play(start).await;
            Ok(())
        });
        // The load continues after the server dies, because a supervisor may bring it back.
        let death_is_recorded = Cell::new(false);
        let record_death = |at_us, sign: String| {
            if !death_is_recorded.replace(true) {
                live.note(format!("the server has died: {sign}"));
                recorder.event(RunEvent::ServerDied { repeat, at_us, sign });
            }
        };
        let servers: Vec<_> = each_server(pass.target.connected()).collect();
        let of_server = |one: &Connected, sign| match servers.len() {
            1 => sign,
            _ => format!("of {}, {sign}", one.server.endpoint.shown),
        };
        let sign_of_death =
            async |one: &&Connected| Some(of_server(one, one.server.sign_of_death().await?));
        let watch = async {
            while let Some(at_us) = suspicions.recv().await.filter(|_| !death_is_recorded.get()) {
                let was_restarting = is_restarting.get();
                let sign =
                    join_all(servers.iter().map(sign_of_death)).await.into_iter().flatten().next();
                match sign.filter(|_| !was_restarting && !is_restarting.get()) {
                    Some(sign) => record_death(at_us, sign),
                    None => tokio::time::sleep(HEALTH_CHECK_GAP).await,
                }
            }
            std::future::pending().await
        };
        let verdict = tokio::select! {
            biased;
            (verdict, played) = async { tokio::join!(load, faults) } => verdict.and_then(|lead_in| played.map(|()| lead_in)),
            never = watch => never,
        };
        let (ended_us, took) = (micros(clock.elapsed()), began.elapsed());

        let mut lead_in = LeadIn::default();
        let last_look = interrupt.or(async {
            lead_in = verdict?;
            samplers.finish().await;
            if last_failure_us.is_some() || join.is_some() {
                // A dying server drops its calls a moment before it stops listening, and a
                // recording takes a moment to reach the disk.
                tokio::time::sleep(HEALTH_CHECK_GAP).await;
            }
            if let Some(join) = join {
                join.finish(repeat, &pass.id, clock.elapsed(), recorder)?;
            }
            for one in &servers {
                match liveness::check(host, &one.server, took).await {
                    Some(Death::Ended(sign)) => {
                        return Ok(Some(Death::Ended(of_server(one, sign))));
                    }
                    Some(Death::Frozen(sign)) => {
                        return Ok(Some(Death::Frozen(of_server(one, sign))));
                    }
                    None => {}
                }
            }
            Ok(None)
        });
        let record = |death| {
            let (at_us, sign) = match death {
                Death::Ended(sign) => (last_failure_us.unwrap_or(ended_us), sign),
                Death::Frozen(sign) => (last_reply_us, sign),
            };
            record_death(at_us, sign.clone());
            sign
        };
        let dead = last_look.await.map(|death| death.map(record));
        live.finish();
        Ok(RepeatResult { abandoned, dead: dead?, took, lead_in })
    }
}
