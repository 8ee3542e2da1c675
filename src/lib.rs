//! The command line and its files are stormgauge's interface. This library is not one.

mod analysis;
mod api;
mod archive;
mod backend;
mod checkup;
mod cli;
mod compare;
mod config;
mod console;
mod digest;
mod error;
mod files;
mod find;
mod fit;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
mod gate;
mod history;
mod http;
mod import;
mod inject;
mod input;
mod judge;
mod learn;
mod merge;
mod os;
mod parallel;
mod pin;
mod plan;
mod policy;
mod prompts;
mod proxy;
mod quality;
mod record;
mod render;
mod runner;
mod schedule;
mod secrets;
mod sim;
mod telemetry;
mod terms;
#[cfg(test)]
mod testing;
mod units;

#[doc(hidden)]
pub use cli::main;
