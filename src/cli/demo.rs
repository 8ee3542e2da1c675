//! `stormgauge demo`

use std::path::{Path, PathBuf};

use super::run::{arms, carry_out};
use crate::config::{Policy, Shipped, Workload};
use crate::error::Result;
use crate::input::Node;
use crate::os::unique_id;
use crate::plan::{Job, Plan};
use crate::sim::{KEEPS_ABANDONED_WORK, ServerProfile};
use crate::{console, render};

const WORKLOAD: &str = "storm-full";
const INTRODUCTION: &str = "\
A simulated llama.cpp at 60% of its capacity gets 270% for 107 s, then 60% again for 18 minutes.
No server is contacted, and no figure below is a measurement.";
const NEXT: &str = "\
To ask the same of your own server, in at most 10 minutes, put its address into this command.
Next: stormgauge checkup http://127.0.0.1:8080";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// Keep the two run folders here, for `stormgauge report`
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

const AFTER_HELP: &str = "\
Examples:
  stormgauge demo
  stormgauge demo --out reports/demo";

pub fn execute(args: &Args) -> Result<()> {
    let scratch = std::env::temp_dir().join(format!("stormgauge-demo-{}", unique_id()));
    let shown = show(args.out.as_deref().unwrap_or(&scratch));
    let _ = std::fs::remove_dir_all(scratch);
    shown
}

fn show(out: &Path) -> Result<()> {
    let text = Shipped::Workload.text(WORKLOAD).expect("this workload is built in");
    let workload = Workload::read(Node::from_toml(&text, Path::new(WORKLOAD))?)?;
    let jobs = vec![Job::load(WORKLOAD.to_owned(), workload)?];
    let policies = [Policy::builtin("stacked")?, Policy::builtin("one-owner")?];
    let arms = arms(&jobs, &policies, out)?;
    console::result(INTRODUCTION)?;
    let simulation = Some(ServerProfile::named(KEEPS_ABANDONED_WORK)?);
    let plan = Plan::of(jobs, arms, simulation);
    carry_out(plan, |run, summary, _| console::result(&render::brief(run, summary)))?;
    console::result(&format!("\n{NEXT}"))
}
