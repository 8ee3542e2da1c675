//! `stormgauge fit`

use std::path::PathBuf;

use crate::error::Result;
use crate::fit::{Fit, Sizes};
use crate::record::Run;
use crate::sim::ServerProfile;
use crate::{console, files, render};

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// A run with no storm in it, from a light load to a short overload
    run: PathBuf,
    /// The file to write, for --simulate
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// The requests that the server runs at once [default: from the pin, or else fitted]
    #[arg(long, value_name = "N", value_parser = size())]
    slots: Option<u64>,
    /// The tokens that its KV cache holds [default: from the pin, or else fitted]
    #[arg(long, value_name = "N", value_parser = size())]
    kv_tokens: Option<u64>,
    /// The most tokens in one of its batches [default: from the pin, or else fitted]
    #[arg(long, value_name = "N", value_parser = size())]
    batch_tokens: Option<u64>,
    /// Fit to the times of the first N requests, and report the error on all later ones
    #[arg(long, value_name = "N")]
    first: Option<usize>,
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
}

const AFTER_HELP: &str = "\
Examples:
  stormgauge run calm --url http://127.0.0.1:8080 --out reports/calm
  stormgauge fit reports/calm --out server.toml
  stormgauge run storm --simulate server.toml --policy stacked

Exit codes:
  0 fitted   3 the run is too thin to fit";

fn size() -> clap::builder::RangedU64ValueParser {
    clap::value_parser!(u64).range(1..=ServerProfile::LARGEST)
}

pub fn execute(args: &Args) -> Result<()> {
    let given =
        Sizes { slots: args.slots, kv_tokens: args.kv_tokens, batch_tokens: args.batch_tokens };
    let fit = Fit::of(&Run::open(&args.run)?, given, args.first)?;
    files::write_output(&args.out, &render::fit::file(&fit))?;
    console::result(&match args.format {
        Format::Table => render::text(&render::fit::blocks(&fit)),
        Format::Json => render::json(&fit),
    })?;
    console::progress("");
    fit.warnings.iter().for_each(|warning| console::progress(warning.for_terminal()));
    let path = console::path_word(&args.out);
    console::progress(format_args!(
        "Wrote {path}\nNext: stormgauge find tipping-point storm --policy stacked --simulate {path}"
    ));
    Ok(())
}
