//! `stormgauge report`

use std::path::PathBuf;

use crate::analysis::Summary;
use crate::error::Result;
use crate::record::Run;
use crate::{console, render};

#[derive(clap::Args)]
pub struct Args {
    /// A run folder, complete or not
    run: PathBuf,
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Json,
}

pub fn execute(args: &Args) -> Result<()> {
    let run = Run::open(&args.run)?;
    let summary = Summary::of(&run)?;
    match args.format {
        Format::Table => print_table(&run, &summary),
        Format::Json => console::result(&summary.to_json()),
    }
}

pub fn print_table(run: &Run, summary: &Summary) -> Result<()> {
    console::result(&render::report(run, summary))?;
    if !summary.warnings.is_empty() {
        console::progress("");
    }
    summary.warnings.iter().for_each(|warning| console::progress(render::warning(warning)));
    Ok(())
}
