//! The command line and its files are stormgauge's interface. This library is not one.

mod analysis;
mod cli;
mod console;
mod digest;
mod error;
mod files;
mod input;
mod pin;
mod policy;
mod prompts;
mod record;
mod render;
mod runner;
mod schedule;
mod secrets;
mod server;
mod sim;
mod telemetry;
mod units;
mod workload;

#[doc(hidden)]
pub use cli::main;
