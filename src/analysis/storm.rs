//! What retries multiplied, and what work went to answers that nobody got.

use std::collections::{BTreeMap, HashMap};

use schemars::JsonSchema;
use serde::Serialize;

use crate::policy::{Outcome, Shed};
use crate::record::{AttemptRecord, CallRecord, ExecutionRecord};
use crate::schedule::Repeat;

#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct Storm {
    pub attempts: u64,
    pub executions: u64,
    /// By the layer that made them. The gateway's are executions, and all others attempts.
    pub retries: BTreeMap<String, u64>,
    /// Attempts that joined work which was there already.
    pub attached: u64,
    /// Attempts that the gateway refused.
    pub shed: BTreeMap<Shed, u64>,
    pub wasted: Waste,
}

/// Counted on the client's side, because the servers' counters miss aborted work.
#[derive(Clone, Copy, Debug, Default, Serialize, JsonSchema)]
pub struct Waste {
    pub executions: u64,
    /// At least: where the server gave no count, each chunk counts as one token.
    pub output_tokens: u64,
    /// Of executions that reached their first token, less any that were cached.
    pub prompt_tokens: u64,
    /// Of those that ended before it. The server may have computed all, some or none.
    pub unseen_prompt_tokens: u64,
}

/// The executions that answered a call, at a bit each.
#[derive(Default)]
pub struct Delivered(HashMap<(Repeat, u64), u64>);

impl Delivered {
    pub fn add(&mut self, call: &CallRecord) {
        if let Some(id) = call.answer().and(call.deciding_attempt()).and_then(|last| last.execution)
        {
            *self.0.entry((call.place.repeat, id / 64)).or_default() |= 1 << (id % 64);
        }
    }

    /// A request that the server turned away, or never answered the connection of, cost it nothing.
    pub fn is_waste(&self, execution: &ExecutionRecord) -> bool {
        let (id, seen) = (execution.execution, &execution.observed);
        let bits = self.0.get(&(execution.place.repeat, id / 64)).copied().unwrap_or(0);
        let was_turned_away = match execution.outcome {
            Outcome::Refused => true,
            Outcome::Error => seen.status.is_none_or(|status| (300..500).contains(&status)),
            _ => false,
        };
        let was_turned_away = was_turned_away && seen.answer_sha256.is_none();
        bits & 1 << (id % 64) == 0 && !was_turned_away
    }
}

impl Storm {
    pub fn add_attempt(&mut self, attempt: &AttemptRecord) {
        self.attempts += 1;
        self.add_retry(attempt.retried_by.as_deref());
        self.attached += u64::from(attempt.attached);
        if let Some(why) = attempt.shed {
            *self.shed.entry(why).or_default() += 1;
        }
    }

    pub fn add_execution(&mut self, execution: &ExecutionRecord, is_waste: bool) {
        self.executions += 1;
        self.add_retry(execution.gateway_retry.then_some("gateway"));
        if !is_waste {
            return;
        }
        let (seen, wasted) = (&execution.observed, &mut self.wasted);
        let prompt = seen.prompt_tokens.unwrap_or(execution.estimated_prompt_tokens);
        let prompt = prompt.saturating_sub(seen.cached_tokens.unwrap_or(0));
        let was_prefilled = seen.answer_sha256.is_some() || seen.prompt_tokens.is_some();
        let prompts = if was_prefilled {
            &mut wasted.prompt_tokens
        } else {
            &mut wasted.unseen_prompt_tokens
        };
        *prompts = prompts.saturating_add(prompt);
        wasted.output_tokens =
            wasted.output_tokens.saturating_add(seen.output_tokens.unwrap_or(seen.chunks));
        wasted.executions += 1;
    }

    fn add_retry(&mut self, layer: Option<&str>) {
        if let Some(layer) = layer {
            *self.retries.entry(layer.to_owned()).or_default() += 1;
        }
    }
}
