//! The command line. Each command has a file.

mod check;
mod demo;
mod flags;
mod init;
mod pin;
mod report;
mod run;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::console;
use crate::error::{Error, Exit, Result};
use crate::runner::Interrupt;

/// Load-tests a local model server through surges and retries, and reports where the time went.
#[derive(Parser)]
#[command(version, max_term_width = 100, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const AFTER_HELP: &str = "\
Examples:
  stormgauge demo
  stormgauge init http://127.0.0.1:8080
  stormgauge run workloads/chat.toml --policy no-retry --policy backoff
  stormgauge run --url http://127.0.0.1:8080 --rate 2 --duration 60s

Exit codes:
  0 done   2 bad usage or input   4 differs from the pin   5 could not be done   130 interrupted";

#[derive(Subcommand)]
enum Command {
    /// Show a retry storm and its cure on a simulated server, with no set-up
    Demo(demo::Args),
    /// Detect a server, and write a starter workload and its pin
    Init(init::Args),
    /// Validate a workload and show its plan, without contacting a server
    Check(check::Args),
    /// Record the model, tokenizer, template, runtime and sampling in the workload's pin
    Pin(pin::Args),
    /// Send the load, cold and warm, and report
    Run(Box<run::Args>),
    /// Print a run's report again, from its records
    Report(report::Args),
}

pub fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Demo(args) => demo::execute(&args),
        Command::Init(args) => online(async |interrupt| interrupt.or(init::execute(args)).await),
        Command::Check(args) => check::execute(&args),
        Command::Pin(args) => online(async |interrupt| interrupt.or(pin::execute(args)).await),
        Command::Run(args) => run::execute(&args),
        Command::Report(args) => report::execute(&args),
    };
    let exit = result.map_or_else(
        |error| {
            console::progress(format_args!("error: {error}"));
            error.exit
        },
        |()| Exit::Done,
    );
    ExitCode::from(exit as u8)
}

/// Runs work that talks to a server.
fn online<T>(work: impl AsyncFnOnce(&Interrupt) -> Result<T>) -> Result<T> {
    let runtime = tokio::runtime::Runtime::new()
        .map_err(|cause| Error::failed(format!("cannot start: {cause}")))?;
    let result = runtime.block_on(async { work(&Interrupt::listen()?).await });
    // An interrupted hash of large weights is not worth waiting for.
    runtime.shutdown_background();
    result
}
