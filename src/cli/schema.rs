//! `stormgauge schema`

use crate::error::Result;
use crate::{console, render, schema};

#[derive(clap::Args)]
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

pub fn execute(args: &Args) -> Result<()> {
    console::result(&render::json(&match args.of {
        Subject::Workload => schema::workload(),
        Subject::Policy => schema::policy(),
        Subject::Summary => schema::summary(),
    }))
}
