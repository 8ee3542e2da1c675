//! Counts the swaps of models that evict each other, and the time that they took.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;

use crate::record::{ExecutionRecord, ModelLoad};
use crate::terms::{CacheState, Repeat};
use crate::units::seconds;

/// Of the warm repeats together.
#[derive(Debug, Default, Serialize, JsonSchema)]
pub struct Swaps {
    /// Loads of a model that followed the unloading of another.
    pub count: u64,
    /// Those of them after which the model was not seen to be ready, as when its caller hung up.
    pub unfinished: u64,
    /// From each unloading until the next model was ready, or was itself unloaded.
    pub loading_s: f64,
    /// How often each model was swapped in.
    pub models: BTreeMap<String, u64>,
}

/// The loads of each server in each repeat, in order of time.
#[derive(Default)]
pub struct SwapLog(BTreeMap<(Repeat, Option<usize>), Vec<ModelLoad>>);

impl SwapLog {
    pub fn add(&mut self, repeat: Repeat, replica: Option<usize>, loads: Vec<ModelLoad>) {
        self.0.insert((repeat, replica), loads);
    }

    /// Ollama does not say when a load ends, but each answer says when its wait for the model did.
    pub fn add_execution(&mut self, execution: &ExecutionRecord) {
        let seen = &execution.observed;
        let Some(ready_us) = seen.server_load_us.map(|wait| seen.sent_us.saturating_add(wait))
        else {
            return;
        };
        let Some(loads) = self.0.get_mut(&(execution.place.repeat, execution.replica)) else {
            return;
        };
        let begun = loads.partition_point(|load| load.from_us <= ready_us);
        let is_own = |load: &&mut ModelLoad| execution.model.as_ref() == Some(&load.model);
        let own = loads[..begun].iter_mut().rev().find(is_own);
        if let Some(load) = own.filter(|load| ready_us <= load.until_us) {
            load.ready_us = Some(load.ready_us.map_or(ready_us, |known| known.min(ready_us)));
        }
    }

    /// Returns `None` if no server's models were watched.
    pub fn summary(&self) -> Option<Swaps> {
        let mut swaps = None::<Swaps>;
        for (_, loads) in self.0.iter().filter(|((repeat, _), _)| repeat.state == CacheState::Warm)
        {
            let swaps = swaps.get_or_insert_default();
            for load in loads.iter().filter(|load| load.is_swap) {
                swaps.count += 1;
                swaps.unfinished += u64::from(load.ready_us.is_none());
                swaps.loading_s +=
                    seconds(load.ready_us.unwrap_or(load.until_us).saturating_sub(load.from_us));
                *swaps.models.entry(load.model.clone()).or_default() += 1;
            }
        }
        swaps
    }
}
