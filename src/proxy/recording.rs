//! Writes the traffic that the gateway sees as a run of one warm repeat.

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::Path;
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;
use std::{fs, mem};

use axum::http::request::Parts;

use super::calls::Attempt;
use super::stored_prompt::{self, NoRoom};
use super::upstream_execution::{AdmittedRequest, UpstreamExecution};
use super::{Allowance, Proxy, Settings, lock, sender};
use crate::error::Result;
use crate::pin::Pin;
use crate::record::{self, AttemptRecord, CallContext, CallRecord, Caller, Claim, ExecutionRecord};
use crate::record::{FaultRecord, Header, Passage, Place, Record, Recorder};
use crate::record::{Messages, OpenCallLine, RunEnd, RunEvent, Straggler, Way, Writer};
use crate::secrets::Secrets;
use crate::terms::{CacheState, Outcome, Repeat, Served};
use crate::units::{Time, micros};
use crate::{console, digest, judge};

const REPEAT: Repeat = Repeat { state: CacheState::Warm, repeat: 1 };
const LONGEST_NAME: usize = 80;
/// While calls are open, the time is written this often, so that a report can tell their age.
const TIME_MARK_GAP: Duration = Duration::from_secs(1);

pub struct Recording {
    has_replicas: bool,
    recorder: Recorder,
    writer: Mutex<Option<Writer>>,
    phase: String,
    classes: Vec<Option<String>>,
    keeps_text: bool,
    open: Mutex<Open>,
    warn_of_failure: Once,
}

#[derive(Default)]
struct Open {
    /// The calls that are not written yet, because they have no answer or still have an open
    /// attempt.
    calls: HashMap<u64, CallRecord>,
    /// The open attempts of calls that are already written, by call and attempt number.
    stragglers: HashMap<(u64, u64), AttemptRecord>,
    calls_written: u64,
}

/// The details of a request that are computed before the driver is locked.
pub struct Arrived {
    client: String,
    body_sha256: String,
    messages: Option<Messages>,
    pub text_bytes: usize,
}

pub async fn mark_time(proxy: Arc<Proxy>) {
    let Some(recording) = &proxy.recording else { return };
    loop {
        tokio::time::sleep(TIME_MARK_GAP).await;
        if !lock(&recording.open).calls.is_empty() {
            recording.write_open(OpenCallLine::Running { at_us: micros(proxy.now()) });
        }
    }
}

impl Recording {
    pub fn start(folder: &Path, settings: &Settings) -> Result<Self> {
        let Settings { workload, policy, upstreams, .. } = settings;
        let pin = Pin::unknown("a recording does not pin its server");
        let simulated = settings.serving.as_ref().is_some_and(|serving| serving.profile.is_some());
        let header = Header {
            recorded: true,
            simulated,
            ..Header::of_others("recording", workload, policy, pin)
        };
        let writer = Claim::new(folder)?.start(&header)?;
        let recorder = writer.recorder.clone();
        recorder.event(RunEvent::RepeatStarted { repeat: REPEAT, at_us: 0 });
        for figure in ["gpu", "server_metrics"] {
            let why = "a recording takes no samples".to_owned();
            recorder.event(RunEvent::Unavailable { figure: figure.to_owned(), why });
        }
        Ok(Self {
            has_replicas: upstreams.len() > 1,
            recorder,
            writer: Some(writer).into(),
            phase: workload.phases[0].name.clone(),
            classes: workload.classes.iter().map(|class| class.name.clone()).collect(),
            keeps_text: workload.store_text,
            open: Mutex::default(),
            warn_of_failure: Once::new(),
        })
    }

    /// The stored prompt takes its memory from `room`.
    pub fn describe(
        &self,
        head: &Parts,
        peer: IpAddr,
        body: &[u8],
        secrets: &Secrets,
        room: &Allowance,
    ) -> Result<Arrived, NoRoom> {
        let messages =
            if self.keeps_text { stored_prompt::read(body, secrets, room)? } else { None };
        Ok(Arrived {
            client: console::excerpt(&secrets.mask(&sender::name(head, peer)), LONGEST_NAME),
            body_sha256: digest::of(body),
            text_bytes: if messages.is_some() { body.len() } else { 0 },
            messages,
        })
    }

    pub fn attempt_began(
        &self,
        now: Time,
        work: &AdmittedRequest,
        attempt: Attempt,
        arrived: Arrived,
    ) {
        self.pass(now, work, Way::Received);
        let (open, at_us) = (&mut *lock(&self.open), micros(now));
        let retried_by = (attempt.number > 0).then(|| arrived.client.clone());
        let record = AttemptRecord::begun(at_us, at_us, retried_by);
        if attempt.number == 0 {
            open.calls.insert(attempt.call, self.new_call(at_us, work, arrived));
        }
        match open.calls.get_mut(&attempt.call) {
            Some(call) => {
                call.attempts.push(record);
                self.write_change(call, attempt);
            }
            None => drop(open.stragglers.insert((attempt.call, attempt.number), record)),
        }
    }

    pub fn attempt_ended(
        &self,
        work: &AdmittedRequest,
        attempt: Attempt,
        at: Time,
        outcome: Outcome,
        served: Served,
        sent: Option<&UpstreamExecution>,
    ) {
        let seen = sent.map(|sent| sent.observer.observed(at, &sent.work.secrets));
        let end = |record: &mut AttemptRecord| {
            (record.ended_us, record.gateway_us) = (micros(at), Some(micros(served.since)));
            record.settle(outcome, served, seen.as_ref());
        };
        let mut open = lock(&self.open);
        if let Some(mut record) = open.stragglers.remove(&(attempt.call, attempt.number)) {
            end(&mut record);
            let straggler = Straggler {
                place: self.place(work),
                attempt: record,
                replica: sent.and_then(|sent| *lock(&sent.replica)).filter(|_| self.has_replicas),
                model: None,
            };
            return self.write(Record::Straggler(straggler.into()));
        }
        let Some(call) = open.calls.get_mut(&attempt.call) else { return };
        end(&mut call.attempts[attempt.number as usize]);
        // The first answer decides the call, whatever becomes of its other attempts.
        if !call.outcome.is_answer() {
            (call.outcome, call.ended_us) = (outcome, micros(at));
            (call.decided_by, call.last_execution) = (Some(attempt.number as usize), seen);
            call.context.replica =
                sent.and_then(|sent| *lock(&sent.replica)).filter(|_| self.has_replicas);
            let reason =
                call.last_execution.as_ref().and_then(|last| last.finish_reason.as_deref());
            let answered = sent.filter(|_| outcome.is_answer() && reason.is_some());
            call.quality =
                answered.map(|sent| judge::assess(&sent.observer.answer(), reason, None));
        }
        if call.outcome.is_answer() && !call.attempts.iter().any(|attempt| attempt.abandoned) {
            drop(open);
            self.call_ended(attempt.call);
        } else {
            self.write_change(call, attempt);
        }
    }

    /// Writes how a call stands after this attempt has begun or ended.
    fn write_change(&self, call: &mut CallRecord, attempt: Attempt) {
        let (attempt, attempts) = (attempt.number as usize, mem::take(&mut call.attempts));
        let mut line = Box::new(call.clone());
        call.attempts = attempts;
        let mut changed = call.attempts[attempt].clone();
        // The prompt goes with the first attempt to end, so a call that is answered at once does
        // not store it twice.
        let ended = call.attempts.iter().filter(|attempt| !attempt.abandoned).count();
        line.messages.take_if(|_| changed.abandoned || ended > 1);
        if mem::take(&mut changed.abandoned) {
            changed.outcome = Outcome::Unfinished;
        }
        line.attempts = vec![changed];
        self.write_open(OpenCallLine::Changed { attempt, call: line });
    }

    fn write_open(&self, line: OpenCallLine) {
        self.write(Record::OpenCall(line.into()));
    }

    /// Writes the call's record, unless it was already written when the call was answered.
    pub fn call_ended(&self, id: u64) {
        let open = &mut *lock(&self.open);
        let Some(call) = open.calls.remove(&id) else { return };
        open.calls_written += 1;
        self.write(Record::Call(call.into()));
        self.write_open(OpenCallLine::Written { call: id });
    }

    pub fn execution_ended(&self, sent: &UpstreamExecution, at: Time, outcome: Outcome) {
        self.write(Record::Execution(Box::new(ExecutionRecord {
            place: self.place(&sent.work),
            execution: sent.execution,
            replica: lock(&sent.replica).filter(|_| self.has_replicas),
            model: None,
            gateway_retry: sent.is_retry,
            estimated_prompt_tokens: sent.work.summary.prompt_tokens,
            max_tokens: sent.work.summary.max_tokens,
            outcome,
            observed: sent.observer.observed(at, &sent.work.secrets).of_execution(),
        })));
    }

    pub fn finish(
        &self,
        now: Time,
        peak_open: u64,
        faults: impl Iterator<Item = FaultRecord>,
    ) -> Result<()> {
        let (repeat, at_us, calls) = (REPEAT, micros(now), lock(&self.open).calls_written);
        faults.for_each(|record| self.recorder.event(RunEvent::Fault { repeat, record }));
        self.recorder.event(RunEvent::PhaseEnded { repeat, phase: self.phase.clone(), at_us });
        self.recorder.event(RunEvent::RepeatEnded {
            repeat,
            at_us,
            whole: true,
            calls,
            peak_open: Some(peak_open),
            peak_let_out: None,
        });
        self.recorder.event(RunEvent::RunEnded { how: RunEnd::Finished, detail: None });
        lock(&self.writer).take().map_or(Ok(()), Writer::finish)?;
        // Every call is in `calls.jsonl` now, so the file would do no harm if it stayed.
        let _ = fs::remove_file(self.recorder.folder().join(record::OPEN_CALLS));
        Ok(())
    }

    fn new_call(&self, at_us: u64, work: &AdmittedRequest, arrived: Arrived) -> CallRecord {
        let summary = &work.summary;
        let caller = Caller {
            client: arrived.client,
            route: work.secrets.quote(&summary.route),
            estimated_prompt_tokens: summary.prompt_tokens,
            streamed: summary.streams,
            has_id: summary.id.is_some(),
        };
        CallRecord {
            place: self.place(work),
            request_id: id_of(work).unwrap_or_default(),
            prompt: 0,
            prompt_sha256: arrived.body_sha256,
            least_prompt_tokens: 0,
            messages: arrived.messages,
            planned_us: at_us,
            ended_us: at_us,
            outcome: Outcome::Unfinished,
            attempts: Vec::new(),
            decided_by: None,
            last_execution: None,
            quality: None,
            context: CallContext {
                max_tokens: summary.max_tokens,
                caller: Some(caller),
                ..CallContext::default()
            },
        }
    }

    fn place(&self, work: &AdmittedRequest) -> Place {
        let (phase, class) = (self.phase.clone(), self.classes[work.class].clone());
        Place { repeat: REPEAT, call: work.call, phase, class }
    }

    /// Writes a passage at once, so that a run on the other side of a proxy can count it.
    pub fn pass(&self, now: Time, work: &AdmittedRequest, way: Way) {
        let passage = Passage { way, at_us: micros(now), call: work.call, request_id: id_of(work) };
        self.write(Record::Passage(passage.into()));
    }

    /// A full or hung disk must not stop the service.
    fn write(&self, record: Record) {
        self.recorder.record_or_fail(record);
        if let Err(error) = self.recorder.health() {
            self.warn_of_failure
                .call_once(|| console::warning(format_args!("the recording has stopped: {error}")));
        }
    }
}

fn id_of(work: &AdmittedRequest) -> Option<String> {
    work.summary.id.as_deref().map(|id| work.secrets.quote(id))
}
