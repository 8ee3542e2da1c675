//! What the simulated server must remember to play its faults.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::reply::{Replies, SimReply};
use crate::config::FaultKind;
use crate::policy::FaultTimetable;
use crate::units::Time;

/// Something that a fault does to the server at one moment.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Incident {
    StallEnds,
    ConnectionsBreak,
    ProcessDies,
    CacheEmpties,
}

pub struct Faults {
    pub timetable: FaultTimetable,
    incidents: VecDeque<(Time, Incident)>,
    /// The execution of each ticket whose client still listens.
    listening: BTreeMap<u64, u64>,
    /// The ticket of each such execution, and whether its answer is to be cut.
    tickets: HashMap<u64, (u64, bool)>,
    /// These replies wait for the end of a stall.
    pub held: Replies,
}

impl Faults {
    pub fn new(timetable: FaultTimetable) -> Self {
        let mut incidents = Vec::new();
        for fault in &timetable.faults {
            let [from, until] = timetable.span(fault);
            incidents.extend(match fault.kind {
                FaultKind::Stall => Some((until, Incident::StallEnds)),
                FaultKind::Down => Some((from, Incident::ConnectionsBreak)),
                FaultKind::Restart => Some((from, Incident::ProcessDies)),
                _ => None,
            });
            incidents.extend(timetable.cache_losses(fault).map(|at| (at, Incident::CacheEmpties)));
        }
        incidents.sort_unstable();
        let (listening, tickets, held) = Default::default();
        Self { timetable, incidents: incidents.into(), listening, tickets, held }
    }

    pub fn next_incident(&self) -> Option<Time> {
        self.incidents.front().map(|&(at, _)| at)
    }

    pub fn pop_incident(&mut self, now: Time) -> Option<Incident> {
        self.incidents.pop_front_if(|(at, _)| *at <= now).map(|(_, incident)| incident)
    }

    pub fn opened(&mut self, ticket: u64, execution: u64, is_cut: bool) {
        self.listening.insert(ticket, execution);
        self.tickets.insert(execution, (ticket, is_cut));
    }

    pub fn closed(&mut self, ticket: u64) {
        if let Some(execution) = self.listening.remove(&ticket) {
            self.tickets.remove(&execution);
        }
    }

    /// Returns the ticket and the execution of every open request, oldest first.
    pub fn take_open(&mut self) -> BTreeMap<u64, u64> {
        self.tickets.clear();
        std::mem::take(&mut self.listening)
    }

    /// Takes note of an engine's reply. The end of an answer that is to be cut becomes a break.
    pub fn pass_on(&mut self, execution: u64, reply: &mut SimReply) {
        if !matches!(reply, SimReply::Done(_) | SimReply::Failed { .. }) {
            return;
        }
        let Some(&(ticket, is_cut)) = self.tickets.get(&execution) else { return };
        self.closed(ticket);
        if let (SimReply::Done(usage), true) = (*reply, is_cut) {
            let streamed_tokens = if usage.streamed { usage.output_tokens } else { 0 };
            *reply = SimReply::Broken { streamed_tokens };
        }
    }
}
