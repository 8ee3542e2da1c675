//! Carries the calls that were open at the end of one slice into the next.
//!
//! A slice that starts from an empty queue understates the tail, and hides a queue that keeps
//! growing. So the calls that were still open are sent again just before the next slice, and are not
//! recorded. Each side then has the queue that it would have had in one long run.

use std::time::Duration;

/// Carried calls are numbered from here, far above any call that is recorded.
pub const FIRST_CARRIED_CALL: u64 = 1 << 40;
const MOST_CARRIED: usize = 10_000;

/// The calls that were open at `end_us`, the planned end of a slice's arrivals.
pub struct Backlog {
    end_us: u64,
    /// Holds when each call began to be answered and when it arrived, with its class and prompt.
    open: Vec<(u64, u64, (usize, usize))>,
}

#[derive(Clone, Default)]
pub struct LeadIn {
    /// The slice's own arrivals start after this time.
    pub length: Duration,
    /// The calls are in order of time.
    pub calls: Vec<CarriedCall>,
}

#[derive(Clone, Copy)]
pub struct CarriedCall {
    pub after: Duration,
    pub class: usize,
    pub prompt: usize,
}

impl Backlog {
    pub fn at(end_us: u64) -> Self {
        Self { end_us, open: Vec::new() }
    }

    /// Takes a call of this class and prompt. `began_us` is the time of its first token, if it had one.
    pub fn add(
        &mut self,
        call: (usize, usize),
        planned_us: u64,
        began_us: Option<u64>,
        ended_us: u64,
    ) {
        if ended_us > self.end_us && self.open.len() < MOST_CARRIED {
            self.open.push((began_us.unwrap_or(self.end_us).min(self.end_us), planned_us, call));
        }
    }

    /// A call that was being answered is sent as long before the slice as its answer had run, so that
    /// it has about as much left. Those that waited are sent at the slice's start, in their order.
    pub fn lead_in(mut self) -> LeadIn {
        self.open.sort();
        let first_us = self.open.first().map_or(self.end_us, |&(began_us, ..)| began_us);
        let carried = |&(began_us, _, (class, prompt)): &(u64, u64, (usize, usize))| CarriedCall {
            after: Duration::from_micros(began_us - first_us),
            class,
            prompt,
        };
        let length = Duration::from_micros(self.end_us - first_us);
        LeadIn { length, calls: self.open.iter().map(carried).collect() }
    }
}
