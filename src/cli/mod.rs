//! The command line. Each command has a file.

mod check;
mod checkup;
mod compare;
mod completions;
mod demo;
mod find;
mod fit;
mod flags;
mod gate;
mod gateway;
mod history;
mod import;
mod init;
mod learn;
mod merge;
mod pin;
mod print;
mod report;
mod retest;
mod run;
mod schema;
mod serve;
mod shard;
mod sign;
mod starter;
mod until_decided;
mod verify;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::console;
use crate::error::{Error, Exit, Result};
use crate::os::{self, Interrupt};
use crate::runner::event_loop::{self, Aside};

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
  stormgauge checkup http://127.0.0.1:8080
  stormgauge run storm --url http://127.0.0.1:8080 --policy stacked --policy one-owner
  stormgauge run --url http://127.0.0.1:8080 --rate 2 --duration 60s
  stormgauge compare reports/before reports/after
  stormgauge gate reports/after --baseline reports/before --limit 'ttft.p95 < +10%'

Exit codes:
  0 done   1 the answer is no   2 bad usage or input   3 inconclusive
  4 differs from the pin   5 could not be done   130 interrupted";

#[derive(Subcommand)]
enum Command {
    /// Show a retry storm and its cure on a simulated server, with no set-up
    Demo(demo::Args),
    /// Measure a server, and find the surge that takes it down and the change that brings it back
    Checkup(Box<checkup::Args>),
    /// Measure a server, and write a storm of the right size for it, with its pin
    Init(init::Args),
    /// Print a built-in workload, policy or client, to make your own from it
    Print(print::Args),
    /// Validate a workload and show its plan, without contacting a server
    Check(check::Args),
    /// Record the model, tokenizer, template, runtime and sampling in the workload's pin
    Pin(pin::Args),
    /// Send the load, cold and warm, and report
    Run(Box<run::Args>),
    /// Make one run of the shards of a load from several machines
    Merge(merge::Args),
    /// Make a run of the results of vllm bench serve, GuideLLM or AIPerf, or of a CSV
    Import(import::Args),
    /// Print a run's report again, from its records
    Report(report::Args),
    /// Set runs beside a baseline: what differs, what changed, and how surely
    Compare(compare::Args),
    /// Judge a run by its limits: pass, fail or inconclusive
    Gate(gate::Args),
    /// Show each figure over an archive of runs, and find where it shifted for good
    History(history::Args),
    /// Sign every file of a run with an SSH key
    Sign(sign::Args),
    /// Check a run's signature and hashes
    Verify(verify::Args),
    /// Tell whether a run, or each in an archive, must be made again
    Retest(Box<retest::Args>),
    /// Fit the simulated server to a real run
    Fit(fit::Args),
    /// Search for the capacity, the tipping point, or a policy that recovers
    Find(Box<find::Args>),
    /// Enforce a policy in front of real servers, or record their clients' retries
    Gateway(Box<gateway::Args>),
    /// Put a simulated server on a port, or a real one behind faults, for your own clients
    Serve(Box<serve::Args>),
    /// Find out how your own client retries, and write that as a policy
    Learn(learn::Args),
    /// Print the JSON Schema of workloads, policies or the summary
    Schema(schema::Args),
    /// Print the script that completes these commands in a shell
    Completions(completions::Args),
}

pub fn main() -> ExitCode {
    let exit = parse().and_then(execute).unwrap_or_else(|error| {
        console::progress(format_args!("error: {error}"));
        error.exit
    });
    ExitCode::from(exit as u8)
}

fn parse() -> Result<Command> {
    // This check comes first, because clap would print the key in its error message.
    if std::env::args_os().any(|argument| argument.to_string_lossy().contains("PRIVATE KEY-----")) {
        return Err(Error::input("a private key is on the command line")
            .help("give its path with --key, or the name of its variable with --key-env"));
    }
    Ok(Cli::parse().command)
}

fn execute(command: Command) -> Result<Exit> {
    match command {
        Command::Demo(args) => demo::execute(&args),
        Command::Init(args) => init::execute(&args),
        Command::Print(args) => print::execute(&args),
        Command::Check(args) => check::execute(&args),
        Command::Pin(args) => online(async |interrupt| interrupt.or(pin::execute(args)).await),
        Command::History(args) => history::execute(&args),
        Command::Merge(args) => merge::execute(&args),
        Command::Import(args) => import::execute(&args),
        Command::Report(args) => report::execute(&args),
        Command::Sign(args) => sign::execute(&args),
        Command::Gateway(args) => gateway::execute(&args),
        Command::Serve(args) => serve::execute(*args),
        Command::Schema(args) => schema::execute(&args),
        Command::Fit(args) => fit::execute(&args),
        Command::Completions(args) => completions::execute(&args),
        // These commands answer a question, and return the answer as their exit code.
        Command::Checkup(args) => return checkup::execute(&args),
        Command::Run(args) => return run::execute(&args),
        Command::Compare(args) => return compare::execute(&args),
        Command::Gate(args) => return gate::execute(&args),
        Command::Verify(args) => return verify::execute(&args),
        Command::Retest(args) => return retest::execute(&args),
        Command::Learn(args) => return learn::execute(&args),
        Command::Find(args) => return find::execute(&args),
    }
    .map(|()| Exit::Done)
}

/// Runs async work that talks to a server, on a multi-threaded runtime.
fn online<T>(work: impl AsyncFnOnce(&Interrupt) -> Result<T>) -> Result<T> {
    let runtime = tokio::runtime::Runtime::new().map_err(|cause| Error::unstartable(&cause))?;
    let result = runtime.block_on(async { work(&Interrupt::listen()?).await });
    // After an interrupt, this avoids waiting for a hash of large weights to finish.
    runtime.shutdown_background();
    result
}

/// Runs async work that sends load on this thread, so that no hand-over between threads delays it.
fn sending_load<T>(work: impl AsyncFnOnce(&Interrupt) -> Result<T>) -> Result<T> {
    os::make_room_for_files();
    // Signals are handled on another thread, because a simulation never yields this one.
    let loops = Aside::start().and_then(|aside| Ok((aside, event_loop::on_this_thread()?)));
    let (aside, runtime) = loops.map_err(|cause| Error::unstartable(&cause))?;
    let result = runtime.block_on(work(&aside.within(Interrupt::listen)?));
    runtime.shutdown_background();
    result
}
