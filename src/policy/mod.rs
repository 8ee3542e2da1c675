//! Retry layers and the gateway, as state machines without I/O.

mod engine;
mod file;
mod gateway;
mod outcome;
mod retry;
#[cfg(test)]
pub mod tests;

pub use engine::{Action, Engine, Event, Traffic};
pub use file::Policy;
pub use gateway::{
    Cancel, Demand, Gateway, GatewayRule, Gauges, Out, Priority, Report, Request, Served, Shed,
};
pub use outcome::{Ending, Hint, Outcome, Progress};
pub use retry::{BudgetRule, RetryRule, preset_names, read_layers};
