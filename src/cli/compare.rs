//! `stormgauge compare`

use std::path::PathBuf;

use crate::compare::Comparison;
use crate::error::{Exit, Result};
use crate::record::Run;
use crate::{console, render};

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// The run from before the change
    baseline: PathBuf,
    /// The runs to set beside it
    #[arg(value_name = "CANDIDATE", required = true)]
    candidates: Vec<PathBuf>,
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Json,
    Markdown,
    Html,
    /// A row for each figure
    Csv,
}

const AFTER_HELP: &str = "\
Examples:
  stormgauge compare reports/before reports/after
  stormgauge compare reports/before reports/after --format html > comparison.html

Exit codes:
  0 compared, whatever the result   3 the runs cannot be compared";

pub fn execute(args: &Args) -> Result<Exit> {
    let folders = [&args.baseline].into_iter().chain(&args.candidates);
    let runs = folders.map(|folder| Run::open(folder)).collect::<Result<Vec<_>>>()?;
    let comparison = Comparison::of(&runs)?;
    let blocks = render::comparison::blocks(&comparison);
    match args.format {
        Format::Table => console::result(&render::text(&blocks)),
        Format::Json => console::result(&render::json(&comparison)),
        Format::Markdown => console::result(&render::markdown(&blocks)),
        Format::Html => console::result(&render::html::comparison(&comparison)?),
        Format::Csv => console::stream(|out| Ok(render::csv::figures(&comparison, out))),
    }?;
    let is_whole = comparison.candidates.iter().all(|candidate| candidate.incomparable.is_empty());
    Ok(if is_whole { Exit::Done } else { Exit::Inconclusive })
}
