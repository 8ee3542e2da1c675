//! Writes imported requests as the records of a run, in which each is a call of one attempt.

use super::stage::{Load, Request, Stage};
use crate::config::Workload;
use crate::record::{AttemptRecord, CallContext, CallRecord, ExecutionRecord, Observed, Place};
use crate::record::{Record, Recorder, RunEnd, RunEvent};
use crate::terms::{CacheState, Outcome, Repeat, Served};

/// The stages are laid end to end, because a tool's pauses between them are no part of any load.
pub fn write(repeats: &[Vec<Stage>], workload: &Workload, recorder: &Recorder) {
    let mut start_us = 0;
    for (number, stages) in (1..).zip(repeats) {
        let (repeat, mut calls) = (Repeat { state: CacheState::Warm, repeat: number }, 0);
        recorder.event(RunEvent::RepeatStarted { repeat, at_us: start_us });
        for (index, (stage, phase)) in stages.iter().zip(&workload.phases).enumerate() {
            let at_us = move |time_s: f64| start_us + (time_s * 1e6).round() as u64;
            let end_us = at_us(stage.end_s());
            for request in &stage.requests {
                let place = Place { repeat, call: calls, phase: phase.name.clone(), class: None };
                write_request(request, place, observed(request, at_us, end_us), recorder);
                calls += 1;
            }
            // As in a run, the last phase ends with its arrivals, and its calls end after it.
            let is_paced_to_the_end =
                index + 1 == stages.len() && matches!(stage.load(), Load::Rate(_));
            let phase_end_us = if is_paced_to_the_end { at_us(stage.sending_s()) } else { end_us };
            recorder.event(RunEvent::PhaseEnded {
                repeat,
                phase: phase.name.clone(),
                at_us: phase_end_us,
            });
            start_us = end_us.max(phase_end_us);
        }
        let peak_open = stages.iter().map(Stage::peak_open).max();
        let (at_us, whole) = (start_us, true);
        recorder.event(RunEvent::RepeatEnded {
            repeat,
            at_us,
            whole,
            calls,
            peak_open,
            peak_let_out: None,
        });
    }
    recorder.event(RunEvent::RunEnded { how: RunEnd::Finished, detail: None });
}

fn observed(request: &Request, at_us: impl Fn(f64) -> u64, stage_end_us: u64) -> Observed {
    let (first_token_us, ended_us) =
        (request.first_token_s.map(&at_us), request.end_s.map_or(stage_end_us, &at_us));
    let output_tokens = request.output_tokens.filter(|_| request.outcome.is_answer());
    let has_failed = matches!(request.outcome, Outcome::Error | Outcome::Refused);
    Observed {
        sent_us: at_us(request.sent_s),
        ended_us,
        streamed: first_token_us.is_some(),
        first_token_us,
        first_answer_us: first_token_us,
        last_token_us: first_token_us.and(output_tokens).map(|_| ended_us),
        prompt_tokens: request.input_tokens,
        cached_tokens: request.cached_tokens,
        output_tokens,
        // The tool's own message is left behind, as it may quote a prompt or a key.
        error: has_failed.then(|| "the tool reported an error".to_owned()),
        ..Observed::default()
    }
}

fn write_request(request: &Request, place: Place, observed: Observed, recorder: &Recorder) {
    let (execution, outcome) = (place.call, request.outcome);
    let max_tokens = request.output_tokens.filter(|&tokens| tokens > 0);
    let mut attempt = AttemptRecord::begun(observed.sent_us, observed.sent_us, None);
    attempt.ended_us = observed.ended_us;
    let served = Served { execution: Some(execution), ..Served::default() };
    attempt.settle(outcome, served, Some(&observed));
    recorder.record(Record::Call(Box::new(CallRecord {
        place: place.clone(),
        request_id: String::new(),
        prompt: execution as usize,
        prompt_sha256: String::new(),
        least_prompt_tokens: 0,
        messages: None,
        planned_us: observed.sent_us,
        ended_us: observed.ended_us,
        outcome,
        attempts: vec![attempt],
        decided_by: Some(0),
        last_execution: Some(observed.clone()),
        quality: None,
        context: CallContext { max_tokens, ..CallContext::default() },
    })));
    recorder.record(Record::Execution(Box::new(ExecutionRecord {
        place,
        execution,
        replica: None,
        model: None,
        gateway_retry: false,
        estimated_prompt_tokens: request.input_tokens.unwrap_or(0),
        max_tokens,
        outcome,
        observed,
    })));
}
