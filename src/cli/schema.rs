//! `stormgauge schema`

use crate::error::Result;
use crate::{console, render, schema};

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    #[arg(value_enum)]
    of: Subject,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Subject {
    Workload,
    Policy,
    Summary,
}

const AFTER_HELP: &str = "\
Examples:
  stormgauge schema workload > workload.schema.json
  stormgauge schema summary";

pub fn execute(args: &Args) -> Result<()> {
    console::result(&render::json(&match args.of {
        Subject::Workload => schema::workload(),
        Subject::Policy => schema::policy(),
        Subject::Summary => schema::summary(),
    }))
}
