//! Judges a whole run's recovery, and withholds a "recovered" that its triggers did not earn.

use super::evidence::Evidence;
use super::recovery::{Aftermath, Milestones, Recovery};
use crate::terms::{CacheState, Repeat};

impl Evidence<'_> {
    pub fn surge(&self) -> Option<usize> {
        self.triggers?.surge
    }

    /// Says how the server was faster than its capacity during the storm, if it was.
    pub fn eased_storm(&self) -> Option<&str> {
        let outran = self.outran.as_ref().filter(|(phase, _)| Some(*phase) == self.surge());
        self.drift.eased_storm.as_ref().or(outran.map(|(_, words)| words)).map(String::as_str)
    }

    /// Says which of the workload's faults did not happen in a whole repeat, if one did not.
    pub fn missed_fault(&self) -> Option<String> {
        let planned = || self.run.workload.faults.iter().map(|fault| fault.kind);
        let mut whole = self.timelines.iter().filter(|(_, timeline)| timeline.is_whole());
        whole.find_map(|(&repeat, _)| self.faults.missed(repeat, planned()))
    }

    /// Judges the recovery. A surge that `was_outrun` cannot show one.
    pub fn recovery(&self, was_outrun: bool) -> Option<Recovery> {
        let triggers = self.triggers?;
        let warm = self.timelines.keys().filter(|repeat| repeat.state == CacheState::Warm);
        let aftermaths: Vec<_> = warm.filter_map(|&repeat| self.aftermath(repeat)).collect();
        let timely = |side: usize| aftermaths.iter().map(|one| one.timely()[side]).sum();
        let timely_after = [0, 1].map(timely);
        let judged = match Recovery::judge(aftermaths) {
            _ if !self.is_complete() => Recovery::undecided("the run is incomplete"),
            _ if let Some(why) = self.missed_fault() => Recovery::undecided(why),
            Recovery { recovered: Some(true), .. }
                if triggers.surge.is_some_and(|surge| self.was_no_surge(surge)) =>
            {
                Recovery::undecided("the surge did not arrive as it was planned")
            }
            Recovery { recovered: Some(true), .. } if was_outrun => Recovery::undecided(
                "the server was faster than its measured capacity, so the surge did not overload \
                 it as planned; run again, so that capacity is measured anew",
            ),
            judged => judged,
        };
        Some(Recovery {
            surge: triggers.surge.map(|surge| self.run.schedule.phases[surge].name.clone()),
            trigger: triggers.noun(),
            replica: triggers.replica().filter(|_| self.run.workload.pool_size() > 1),
            downtime_s: self.faults.downtime_s(&self.run.workload),
            timely_after,
            ..judged
        })
    }

    fn aftermath(&self, repeat: Repeat) -> Option<Aftermath> {
        let (schedule, timeline) = (&self.run.schedule, self.timelines.get(&repeat)?);
        let mut milestones = Milestones {
            phase_ends_us: (0..schedule.phases.len())
                .map(|phase| timeline.bounds_us(phase).1)
                .collect(),
            faults_end_us: None,
            settled_by_us: self.settled_by_us.get(&repeat).copied(),
        };
        self.faults.of(repeat).iter().for_each(|record| milestones.add_fault(record, schedule));
        let calls = self.after_surge.get(&repeat).cloned().unwrap_or_default();
        Aftermath::new(&milestones, self.surge(), calls)
    }
}
