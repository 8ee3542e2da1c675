//! Retry layers and the gateway, as state machines without I/O.

mod engine;
mod event;
mod faults;
mod gateway;
mod retry;
mod routing;
mod settling;
#[cfg(test)]
pub mod tests;

pub use engine::{Action, Engine, Traffic};
pub use event::{Event, Report};
pub use faults::{BROKEN_BY_FAULT, FAILED_BY_FAULT, REFUSED_BY_FAULT};
pub use faults::{FaultTimetable, Strike, tokens_before_cut};
pub use gateway::{Demand, Gateway, Out, Request};
pub use routing::{Health, PROBE_GAP, ReplicaState, Router, RoutingRule};
