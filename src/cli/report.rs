//! `stormgauge report`

use std::path::{Path, PathBuf};

use crate::analysis::Summary;
use crate::error::Result;
use crate::record::{REPORT, Run, SUMMARY};
use crate::terms::WarningCode;
use crate::{console, files, render};

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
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
    Markdown,
    Html,
    /// A row for each call
    Csv,
    /// The counters and histograms that `run --metrics` serves
    Prometheus,
    /// OpenTelemetry traces in OTLP's JSON: a span for each call, attempt and execution
    Otlp,
}

const AFTER_HELP: &str = "\
Examples:
  stormgauge report reports/before
  stormgauge report reports/before --format csv > calls.csv";

pub fn execute(args: &Args) -> Result<()> {
    let run = Run::open(&args.run)?;
    let summary = Summary::of(&run)?;
    // The records of these formats cannot say that others are missing.
    let with_caveats = |write: &dyn Fn() -> Result<()>| {
        let codes = [WarningCode::Incomplete, WarningCode::ChangedSinceSigning];
        let warnings = codes.into_iter().filter_map(|code| summary.warning(code));
        warnings.for_each(|warning| console::progress(warning.for_terminal()));
        write()
    };
    match args.format {
        Format::Table => print_table(&run, &summary),
        Format::Json => console::result(&render::json(&summary)),
        Format::Markdown => {
            let mut blocks = render::report(&run, &summary);
            blocks.push(render::warnings(&summary));
            console::result(&render::markdown(&blocks))
        }
        Format::Html => console::result(&render::html::report(&run, &summary)?),
        Format::Csv => with_caveats(&|| console::stream(|out| render::csv::calls(&run, out))),
        Format::Prometheus => {
            with_caveats(&|| console::result(&render::prometheus::metrics(&run)?))
        }
        Format::Otlp => with_caveats(&|| console::stream(|out| render::otlp::traces(&run, out))),
    }
}

/// Saves the summary and the page of a run that has ended. The inner result reports a failure to
/// save, so that the caller can still print the report.
pub fn conclude(folder: &Path) -> Result<(Run, Summary, Result<()>)> {
    let run = Run::open(folder)?;
    let summary = Summary::of(&run)?;
    let saved = files::replace(&folder.join(SUMMARY), &render::json(&summary)).and_then(|()| {
        files::replace(&folder.join(REPORT), &render::html::report(&run, &summary)?)
    });
    Ok((run, summary, saved))
}

/// Saves the summary and the page of a run that has ended, and prints its report.
pub fn conclude_and_print(folder: &Path) -> Result<()> {
    let (run, summary, saved) = conclude(folder)?;
    print_table(&run, &summary)?;
    saved.map(|()| say_saved(folder))
}

pub fn say_saved(folder: &Path) {
    console::progress(format_args!("Saved in {}, with {REPORT}", folder.display()));
}

pub fn print_table(run: &Run, summary: &Summary) -> Result<()> {
    print_with_warnings(&render::text(&render::report(run, summary)), summary)
}

pub fn print_with_warnings(report: &str, summary: &Summary) -> Result<()> {
    console::result(report)?;
    if !summary.warnings.is_empty() {
        console::progress("");
    }
    summary.warnings.iter().for_each(|warning| console::progress(warning.for_terminal()));
    Ok(())
}
