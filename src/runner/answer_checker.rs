//! Checks one arm's answers on a thread of its own, off the timing path.

use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::{self, JoinHandle};

use super::judge_queue::JudgeQueue;
use crate::judge;
use crate::plan::Job;
use crate::quality::Answer;
use crate::record::{Record, Recorder, next_in_batches};

/// Above this backlog the generator waits, which then shows as send lag.
const BACKLOG: usize = 1 << 14;

pub struct AnswerChecker {
    sender: SyncSender<(Record, Option<Answer>)>,
    thread: JoinHandle<Option<JudgeQueue>>,
}

impl AnswerChecker {
    pub fn start(job: &Job, recorder: &Recorder) -> Self {
        let expectations = judge::expectations(&job.workload, &job.prompts);
        let mut judge_queue = job.judge.is_some().then(|| JudgeQueue::new(recorder.folder()));
        let (recorder, stores_text) = (recorder.clone(), job.workload.store_text);
        let (sender, receiver) = sync_channel::<(Record, Option<Answer>)>(BACKLOG);
        let thread = thread::spawn(move || {
            while let Some((record, answer)) = next_in_batches(&receiver) {
                let Record::Call(mut call) = record else {
                    recorder.record(record);
                    continue;
                };
                if let Some(answer) = answer {
                    let reason =
                        call.last_execution.as_ref().and_then(|last| last.finish_reason.as_deref());
                    let assessment =
                        judge::assess(&answer, reason, expectations[call.prompt].as_deref());
                    if let Some(judge_queue) =
                        judge_queue.as_mut().filter(|_| assessment.is_for_the_judge())
                    {
                        judge_queue.add(&call, answer);
                    }
                    call.quality = Some(assessment);
                }
                // Unless text is stored, the messages were attached only for the judge.
                call.messages.take_if(|_| !stores_text);
                recorder.record(Record::Call(call));
            }
            judge_queue
        });
        Self { sender, thread }
    }

    /// Passes the record on, once its answer and all earlier ones have been checked.
    pub fn submit(&self, record: Record, answer: Option<Answer>) {
        let _ = self.sender.send((record, answer));
    }

    /// Returns what is left for the judge, once every call has been recorded.
    pub fn finish(self) -> Option<JudgeQueue> {
        drop(self.sender);
        self.thread.join().ok()?
    }
}
