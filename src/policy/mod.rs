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
pub use faults::FaultTimetable;
pub use gateway::{Demand, Gateway, Out, Request};
pub use routing::{Health, ReplicaState, Router, RoutingRule};
