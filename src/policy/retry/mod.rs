//! Retry layers: their rules, and the machine that runs a stack of them.

mod backoff;
mod budget;
mod file;
mod presets;
mod rule;
mod stacks;

pub use budget::BudgetRule;
pub use file::{read_layers, read_rule};
pub use presets::preset_names;
pub use rule::{OnTimeout, RetryRule, Streams};
pub use stacks::{Out, Stacks, Task};
