//! The models that a simulated server holds, where not all of them fit at once.
//!
//! Requests go to the engines in their order of arrival. One whose model is not loaded holds up all
//! those behind it, until the running requests have ended and its model has replaced another.

use std::collections::VecDeque;
use std::time::Duration;

use crate::record::ModelLoad;
use crate::units::{Time, micros};

/// `serve` runs for days, so only this many loads are remembered.
const MOST_LOADS: usize = 100_000;

pub struct Models {
    most: usize,
    load_time: Duration,
    /// The model that was used longest ago comes first.
    loaded: VecDeque<String>,
    loading: Option<Loading>,
    /// Until the first swap, a model that finds room counts as loaded by the warm-up.
    has_swapped: bool,
    loads: Vec<ModelLoad>,
}

struct Loading {
    model: String,
    /// This is the request that the model is loaded for.
    ticket: u64,
    span: [Time; 2],
}

impl Models {
    pub fn new(most: Option<u64>, load_time: Duration) -> Self {
        let most = most.map_or(usize::MAX, |most| most as usize);
        Self {
            most,
            load_time,
            loaded: VecDeque::new(),
            loading: None,
            has_swapped: false,
            loads: Vec::new(),
        }
    }

    /// Returns when the load that is under way ends.
    pub fn ready_at(&self) -> Option<Time> {
        self.loading.as_ref().map(|loading| loading.span[1])
    }

    /// Ends a load whose time is over. Returns whether there was one.
    pub fn end_load(&mut self, now: Time) -> bool {
        let Some(loading) = self.loading.take_if(|loading| loading.span[1] <= now) else {
            return false;
        };
        self.record(&loading, Some(loading.span[1]), now);
        self.loaded.push_back(loading.model);
        true
    }

    /// Returns whether the request can start now. If not, its model's load starts when it can.
    pub fn admit(&mut self, now: Time, model: &str, ticket: u64, is_idle: bool) -> bool {
        if self.most == usize::MAX {
            return true;
        } else if self.loading.is_some() {
            return false;
        }
        let held =
            self.loaded.iter().position(|own| own == model).and_then(|at| self.loaded.remove(at));
        let has_room = self.loaded.len() < self.most;
        if held.is_some() || (has_room && !self.has_swapped) {
            self.loaded.push_back(held.unwrap_or_else(|| model.to_owned()));
            return true;
        }
        if has_room || is_idle {
            self.loaded.drain(..usize::from(!has_room));
            self.has_swapped = true;
            self.loading = Some(Loading {
                model: model.to_owned(),
                ticket,
                span: [now, now + self.load_time],
            });
        }
        false
    }

    /// Gives up the load, if it was for this request.
    pub fn abort_load(&mut self, now: Time, ticket: u64) {
        if let Some(loading) = self.loading.take_if(|loading| loading.ticket == ticket) {
            self.record(&loading, None, now);
        }
    }

    pub fn take_loads(&mut self, now: Time) -> Vec<ModelLoad> {
        self.loading.take().into_iter().for_each(|loading| self.record(&loading, None, now));
        std::mem::take(&mut self.loads)
    }

    fn record(
        &mut self,
        Loading { model, span: [from, _], .. }: &Loading,
        ready: Option<Time>,
        until: Time,
    ) {
        let load = ModelLoad {
            model: model.clone(),
            is_swap: true,
            from_us: micros(*from),
            ready_us: ready.map(micros),
            until_us: micros(until),
        };
        self.loads.extend((self.loads.len() < MOST_LOADS).then_some(load));
    }
}
