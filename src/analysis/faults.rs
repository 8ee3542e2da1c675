//! The faults that a run's records show, and whether all the planned ones happened.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;

use crate::config::FaultKind;
use crate::config::Workload;
use crate::record::{FaultMethod, FaultRecord};
use crate::terms::{CacheState, Repeat};
use crate::units::seconds;

/// One fault, over the warm repeats.
#[derive(Debug, Serialize, JsonSchema)]
pub struct FaultSummary {
    /// Its place among the workload's faults, from 0. A simulated server's own faults follow those.
    pub number: usize,
    pub kind: FaultKind,
    pub method: FaultMethod,
    /// When it began in the first warm repeat, from that repeat's start.
    pub at_s: f64,
    /// The longest that it lasted. A restart lasts until the server is ready again.
    pub lasted_s: f64,
}

#[derive(Default)]
pub struct FaultLog(BTreeMap<Repeat, Vec<FaultRecord>>);

impl FaultLog {
    pub fn add(&mut self, repeat: Repeat, record: FaultRecord) {
        self.0.entry(repeat).or_default().push(record);
    }

    pub fn of(&self, repeat: Repeat) -> &[FaultRecord] {
        self.0.get(&repeat).map_or(&[], Vec::as_slice)
    }

    fn warm(&self) -> impl Iterator<Item = (Repeat, &[FaultRecord])> {
        let all = self.0.iter().map(|(&repeat, records)| (repeat, records.as_slice()));
        all.filter(|(repeat, _)| repeat.state == CacheState::Warm)
    }

    /// `start_us` gives the start of a repeat.
    pub fn summary(&self, start_us: impl Fn(Repeat) -> u64) -> Vec<FaultSummary> {
        let mut all = BTreeMap::new();
        for (repeat, records) in self.warm() {
            for record @ &FaultRecord { number, kind, method, .. } in records {
                let at_s = seconds(record.from_us.saturating_sub(start_us(repeat)));
                let first = FaultSummary { number, kind, method, at_s, lasted_s: 0.0 };
                let fault = all.entry(number).or_insert(first);
                fault.lasted_s = fault.lasted_s.max(seconds(record.lasted_us()));
            }
        }
        all.into_values().collect()
    }

    /// Returns the longest that one server was out in one warm repeat, if any fault put it out.
    pub fn downtime_s(&self, workload: &Workload) -> Option<f64> {
        let strikes = |record: &FaultRecord, replica| {
            workload.faults.get(record.number).is_none_or(|fault| fault.strikes(replica))
        };
        let of_replica = |records: &[FaultRecord], replica| {
            let outages =
                records.iter().filter(|one| one.kind.is_outage() && strikes(one, replica));
            outages.map(FaultRecord::lasted_us).reduce(u64::saturating_add)
        };
        let of_repeat = |records| {
            (0..workload.pool_size()).filter_map(|replica| of_replica(records, replica)).max()
        };
        self.warm().filter_map(|(_, records)| of_repeat(records)).max().map(seconds)
    }

    /// Says which of the `planned` faults did not happen in a repeat, if any, and why.
    pub fn missed(
        &self,
        repeat: Repeat,
        planned: impl Iterator<Item = FaultKind>,
    ) -> Option<String> {
        planned.enumerate().find_map(|(number, kind)| {
            let why = match self.of(repeat).iter().find(|record| record.number == number) {
                Some(record) => record.failure.as_deref()?,
                None => {
                    "the load had ended before its time; start it earlier, or lengthen the load"
                }
            };
            Some(format!("the {} did not happen as planned in {repeat}: {why}", kind.noun()))
        })
    }
}
