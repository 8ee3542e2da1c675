//! `stormgauge serve`

use std::path::{Path, PathBuf};

use super::gateway::{self, LimitFlags};
use crate::config::{Fault, FaultKind};
use crate::console;
use crate::error::{Error, Result};
use crate::proxy::{ServingSettings, Settings};
use crate::sim::{POOLS_KV_CACHE, ServerProfile};

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// The simulated server: a file that `fit` wrote, or vllm, llamacpp or ollama [default: vllm]
    #[arg(long, value_name = "FILE", conflicts_with = "upstream")]
    simulate: Option<PathBuf>,
    /// Pass requests to this real server, in place of a simulated one
    #[arg(long, value_name = "URL")]
    upstream: Option<String>,
    /// A port on loopback, or an address and a port; port 0 takes any that is free
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8200")]
    listen: String,
    /// A file of [[fault]] tables, which are timed from the first request for inference
    #[arg(long, value_name = "FILE")]
    faults: Option<PathBuf>,
    /// Write the traffic to this folder, as a run
    #[arg(long, value_name = "DIR")]
    record: Option<PathBuf>,
    /// Keep prompts and answers in the recording
    #[arg(long, requires = "record")]
    store_text: bool,
    /// The promise to users, for the recording's timely share
    #[arg(long, value_name = "TIME", requires = "record")]
    deadline: Option<String>,
    /// PEM file of the authority that signed the upstream's certificate
    #[arg(long, value_name = "FILE", requires = "upstream")]
    ca_file: Option<String>,
    #[command(flatten)]
    limits: LimitFlags,
}

const AFTER_HELP: &str = "\
Examples:
  stormgauge serve --listen 8200
  stormgauge serve --simulate server.toml --listen 8200 --faults stall.toml --record reports/app
  stormgauge serve --upstream http://127.0.0.1:8080 --listen 8200 --faults stall.toml";

pub fn execute(args: Args) -> Result<()> {
    let faults = args.faults.as_deref().map(Fault::load_all).transpose()?.unwrap_or_default();
    let profile = match (&args.upstream, &args.simulate) {
        (Some(_), _) => None,
        (None, Some(path)) => Some(ServerProfile::load(path)?),
        (None, None) => Some(ServerProfile::named(POOLS_KV_CACHE)?),
    };
    if let (None, Some(path)) = (&profile, &args.faults) {
        refuse_faults_inside_the_server(&faults, path)?;
    }
    let Args { upstream, listen, record, store_text, deadline, ca_file, limits, .. } = args;
    let upstream = vec![upstream.unwrap_or("http://simulated.invalid".to_owned())];
    let as_gateway = gateway::Args {
        upstream,
        listen,
        record,
        store_text,
        deadline,
        ca_file,
        ..gateway::Args::plain(limits)
    };
    let settings = as_gateway.settings()?;
    if let Some(profile) = &profile {
        let fit = if profile.fitted.is_some() { "a run" } else { "nothing" };
        console::progress(format_args!(
            "This {} is simulated, and fitted to {fit}. Its answers are made-up words",
            profile.kind.title()
        ));
    }
    for fault in faults.iter().chain(profile.iter().flat_map(|profile| &profile.faults)) {
        console::progress(format_args!("Fault, from the first request on: {fault}"));
    }
    gateway::serve(Settings { serving: Some(ServingSettings { profile, faults }), ..settings })
}

fn refuse_faults_inside_the_server(faults: &[Fault], path: &Path) -> Result<()> {
    let is_inside =
        |fault: &&Fault| matches!(fault.kind, FaultKind::Restart | FaultKind::CacheLoss);
    let Some(fault) = faults.iter().find(is_inside) else { return Ok(()) };
    Err(Error::input(format!(
        "`serve --upstream` stands outside the server, and cannot cause a `{}`",
        fault.kind
    ))
    .at(path.display())
    .help(r#"put that fault in a workload for `stormgauge run`, or use kind = "down""#))
}
