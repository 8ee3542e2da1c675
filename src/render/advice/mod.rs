//! What a report says right after its verdict: the cause, and the next step.
//!
//! A cause states only what the records show. A next step has a command only if that command works
//! as it is printed.

mod cause;
mod command;
mod comparison;
mod run;

pub use cause::cause;
pub use command::{Folder, compare_command, report_command};
pub use comparison::after_comparison;
pub use run::after_run;

const PREDICTION: &str = "This result is simulated. To measure it, send the same workload to a real \
    server: give `stormgauge run` its address with `--url`, and leave out `--simulate`.";
