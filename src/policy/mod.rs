//! How clients retry, as state machines without I/O.

mod backoff;
mod engine;
mod file;
mod layer;
mod outcome;
#[cfg(test)]
mod tests;

pub use backoff::{Backoff, Jitter};
pub use engine::{Action, AttemptId, Engine, Event};
pub use file::Policy;
pub use layer::{RetryRule, Trigger};
pub use outcome::{Ending, Outcome};
