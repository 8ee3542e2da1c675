//! Lines of `calls.jsonl`, `executions.jsonl`, `stragglers.jsonl` and `verdicts.jsonl`.

use serde::{Deserialize, Serialize};

use super::Messages;
use crate::terms::{Outcome, Repeat, Served, Shed};

/// Identifies the call that a record belongs to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Place {
    #[serde(flatten)]
    pub repeat: Repeat,
    pub call: u64,
    pub phase: String,
    pub class: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CallRecord {
    #[serde(flatten)]
    pub place: Place,
    pub request_id: String,
    /// This is the prompt's index among the workload's prompts, from 0.
    pub prompt: usize,
    pub prompt_sha256: String,
    pub least_prompt_tokens: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub messages: Option<Messages>,
    pub planned_us: u64,
    pub ended_us: u64,
    pub outcome: Outcome,
    /// The attempts are in the order in which they began.
    pub attempts: Vec<AttemptRecord>,
    /// This is the index of the attempt that the call last waited on. That is the last attempt,
    /// unless an abandoned layer went on retrying after it.
    pub decided_by: Option<usize>,
    /// This copies the deciding attempt's execution, so that a call's line can be read alone.
    pub last_execution: Option<Observed>,
    /// Only a call to a real server that completed or came back empty has an assessment.
    pub quality: Option<Assessment>,
    #[serde(flatten)]
    pub context: CallContext,
}

/// The fields that only some calls have.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CallContext {
    /// This is the call's position in its conversation, from 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub turn: Option<u64>,
    /// All calls of one conversation or fan-out in a repeat share this number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<u64>,
    /// This is set only if it differs from the `max_tokens` of the call's class.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_tokens: Option<u64>,
    /// Only a call to a real server has this. It helps to tell whether the prompt was shortened.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub estimated_prompt_tokens: Option<u64>,
    /// These say where the call was last sent. Each is left out if there is only one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replica: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// The call replays a recorded call that was retried.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub marked: bool,
    /// This names the layer and the status that failed the call, if the server reported no error.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Only the calls in a gateway's recording have a caller.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub caller: Option<Caller>,
}

/// Who sent a recorded call, and what it asked for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Caller {
    pub client: String,
    pub route: String,
    pub estimated_prompt_tokens: u64,
    pub streamed: bool,
    /// This is false if the call had no id, so that its attempts were matched by their body.
    pub has_id: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Assessment {
    /// The answer has no tool call, and no text except white space or reasoning.
    pub empty: bool,
    /// The answer was stopped by `max_tokens` or the context length.
    pub cut_off: bool,
    pub looping: bool,
    /// Lists the `expect` checks that the answer failed. It is `None` if there are no checks.
    pub missed: Option<Vec<String>>,
}

/// The verdict of the user's judge on one answer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Verdict {
    #[serde(flatten)]
    pub place: Place,
    /// This is `None` if the judge gave no verdict.
    pub passed: Option<bool>,
    pub error: Option<String>,
}

impl CallRecord {
    /// Returns why the call failed: the server's own error, or else that of a layer before it.
    pub fn error(&self) -> Option<&str> {
        self.last_execution
            .as_ref()
            .and_then(|last| last.error.as_deref())
            .or(self.context.error.as_deref())
    }
}

impl Assessment {
    /// Returns whether the judge should see the answer. An answer that has already failed is not
    /// sent.
    pub fn is_for_the_judge(&self) -> bool {
        !self.empty && self.missed.as_ref().is_none_or(Vec::is_empty)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttemptRecord {
    pub execution: Option<u64>,
    pub due_us: u64,
    pub sent_us: u64,
    pub ended_us: u64,
    pub outcome: Outcome,
    pub status: Option<u16>,
    /// Names the innermost layer that was not on its first attempt.
    pub retried_by: Option<String>,
    /// The attempt was still open when its call ended.
    pub abandoned: bool,
    /// This is when the attempt's work reached the gateway. It is earlier than `sent_us` if the
    /// attempt attached to work that was already there.
    pub gateway_us: Option<u64>,
    pub attached: bool,
    pub shed: Option<Shed>,
}

/// An attempt that an abandoned layer made after its call had ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Straggler {
    #[serde(flatten)]
    pub place: Place,
    #[serde(flatten)]
    pub attempt: AttemptRecord,
    /// These say where it was sent. Each is left out if there is only one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replica: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExecutionRecord {
    /// This identifies the call that started the execution.
    #[serde(flatten)]
    pub place: Place,
    /// Executions are numbered from 0 in each repeat.
    pub execution: u64,
    /// `replica` is left out if there is only one replica, and `model` if there is only one model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replica: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    pub gateway_retry: bool,
    pub estimated_prompt_tokens: u64,
    /// This is set only if it differs from the `max_tokens` of the call's class.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_tokens: Option<u64>,
    pub outcome: Outcome,
    #[serde(flatten)]
    pub observed: Observed,
}

impl AttemptRecord {
    /// Starts a record as timed out and abandoned, which stands if its call ends before `settle`.
    pub fn begun(due_us: u64, sent_us: u64, retried_by: Option<String>) -> Self {
        Self {
            execution: None,
            due_us,
            sent_us,
            ended_us: sent_us,
            outcome: Outcome::TimedOut,
            status: None,
            retried_by,
            abandoned: true,
            gateway_us: None,
            attached: false,
            shed: None,
        }
    }

    /// Records how the attempt ended. `seen` is what it observed of its execution.
    pub fn settle(&mut self, outcome: Outcome, served: Served, seen: Option<&Observed>) {
        self.status = served.shed.map(|_| 503).or(seen.and_then(|seen| seen.status));
        (self.outcome, self.abandoned) = (outcome, false);
        (self.execution, self.attached, self.shed) =
            (served.execution, served.attached, served.shed);
    }
}

/// What was observed of one request to the server.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Observed {
    pub sent_us: u64,
    pub ended_us: u64,
    pub status: Option<u16>,
    /// The server took the whole request, and then the connection ended before any reply.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub dropped: bool,
    pub streamed: bool,
    /// This is when the first chunk with text, reasoning or a tool call arrived. Headers, roles and
    /// comments never count.
    pub first_token_us: Option<u64>,
    /// This is when the first chunk with a tool call, or with text that is neither white space nor
    /// reasoning, arrived.
    pub first_answer_us: Option<u64>,
    pub last_token_us: Option<u64>,
    /// Counts the chunks with output. They are not tokens: servers merge tokens and omit special
    /// ones.
    pub chunks: u64,
    /// This is how many tokens arrived together with the first one, itself included, if several did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_burst_tokens: Option<u64>,
    /// These are the times between chunks with output. Only a call's record has them, and not an
    /// execution's. Runs of older releases lack them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gaps_us: Vec<u32>,
    /// Counts the vectors or the scores in a reply of an API that generates no tokens.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub results: Option<u64>,
    pub saw_reasoning: bool,
    /// Describes the first thing in the reply that may be output, but could not be read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unknown_output: Option<String>,
    pub finish_reason: Option<String>,
    pub prompt_tokens: Option<u64>,
    pub cached_tokens: Option<u64>,
    /// This count includes the reasoning tokens.
    pub output_tokens: Option<u64>,
    pub reasoning_tokens: Option<u64>,
    pub server_prefill_us: Option<u64>,
    pub server_decode_us: Option<u64>,
    /// Ollama reports this as the time that the request waited for its model to load.
    pub server_load_us: Option<u64>,
    pub answer_sha256: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub answer: Option<String>,
    pub error: Option<String>,
}
