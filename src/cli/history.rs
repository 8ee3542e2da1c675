//! `stormgauge history`

use std::path::PathBuf;

use crate::archive::Signers;
use crate::error::Result;
use crate::history::History;
use crate::{console, render};

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// A folder with runs in it, or in folders below it
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Use only the runs that a key in this file has signed
    #[arg(long, value_name = "ALLOWED_SIGNERS")]
    signers: Option<PathBuf>,
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Json,
    Markdown,
    Html,
    /// A row for each run
    Csv,
}

const AFTER_HELP: &str = "\
Examples:
  stormgauge history reports
  stormgauge history reports --signers allowed_signers --format html > history.html";

pub fn execute(args: &Args) -> Result<()> {
    let signers = args.signers.as_deref().map(Signers::load).transpose()?;
    let history = History::read(&args.folder, signers.as_ref())?;
    let blocks = || render::history::blocks(&history);
    match args.format {
        Format::Table => console::result(&render::text(&blocks())),
        Format::Json => console::result(&render::json(&history)),
        Format::Markdown => console::result(&render::markdown(&blocks())),
        Format::Html => console::result(&render::html::history(&history)),
        Format::Csv => console::stream(|out| Ok(render::csv::history(&history, out))),
    }
}
