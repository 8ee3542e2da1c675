//! `stormgauge gate`

use std::path::PathBuf;

use crate::analysis::Finding;
use crate::archive::{self, Signers};
use crate::config::Workload;
use crate::error::{Error, Exit, Result};
use crate::gate::{Gate, Limit};
use crate::history::Baseline;
use crate::input::{Node, Origin};
use crate::record::Run;
use crate::{console, files, render};

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP, group = clap::ArgGroup::new("against"))]
pub struct Args {
    /// The run to judge
    run: PathBuf,
    /// The run that signed limits are relative to; its workload's limits are the ones used
    #[arg(long, value_name = "RUN", group = "against")]
    baseline: Option<PathBuf>,
    /// An archive of earlier runs, which gives the baseline and the noise between runs
    #[arg(long, value_name = "DIR", group = "against")]
    history: Option<PathBuf>,
    /// A limit, in place of all the workload's; repeat it for several
    #[arg(long, value_name = "EXPR")]
    limit: Vec<String>,
    /// Refuse a baseline that is not signed by a key in this file
    #[arg(long, value_name = "ALLOWED_SIGNERS", requires = "against")]
    signers: Option<PathBuf>,
    /// For a stored baseline: how much separate runs of one set-up differ, such as 3%
    #[arg(long, value_name = "SHARE", requires = "baseline")]
    tau: Option<String>,
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
    /// Also write JUnit XML to this file
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Also write Markdown, for a pull request, to this file
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Json,
    Markdown,
    Junit,
}

const AFTER_HELP: &str = "\
Examples:
  stormgauge gate reports/after --baseline reports/before --limit 'ttft.p95 < +10%'
  stormgauge gate reports/tonight --history reports --limit 'ttft.p95 < +10%'
  stormgauge gate reports/after --limit recovered --limit 'e2e.p95{phase=after} < 2s'

Exit codes:
  0 pass   1 fail   2 bad usage, or no limits   3 inconclusive";

pub fn execute(args: &Args) -> Result<Exit> {
    let tau = args.tau.as_deref().map(|tau| Node::from_flag("--tau", tau).percent(0.0..=100.0));
    let tau = tau.transpose()?.map(|percent| percent / 100.0);
    let signers = args.signers.as_deref().map(Signers::load).transpose()?;
    if let Some((baseline, signers)) = args.baseline.as_ref().zip(signers.as_ref()) {
        let verified = archive::verify(baseline, signers)?;
        console::progress(format_args!("The baseline is signed by {}", verified.signer));
    }
    let run = Run::open(&args.run)?;
    let (baseline, limits, note) = match &args.history {
        Some(folder) => {
            let earlier = Baseline::find(folder, signers.as_ref(), &run)?;
            let mut limits = limits(&args.limit, &run.workload, Some(&earlier.limits()))?;
            let (baseline, note) = earlier.choose(&mut limits)?;
            let unsigned = signers
                .is_none()
                .then_some(". Its signature was not asked for; give --signers for that");
            (Some(baseline), limits, Some(note + unsigned.unwrap_or_default()))
        }
        None => {
            let baseline = args.baseline.as_deref().map(Run::open).transpose()?;
            let limits = limits(
                &args.limit,
                &run.workload,
                baseline.as_ref().map(|run| &run.workload.limits[..]),
            )?;
            (baseline, limits, None)
        }
    };
    let mut gate = Gate::judge(&run, baseline.as_ref(), &limits, tau)?;
    gate.notes.splice(..0, note);
    let used = limits.iter().filter(|limit| !limit.is_implied).map(|limit| limit.text.clone());
    let own = run.workload.limits.iter().map(|(text, _)| console::excerpt(text, 200));
    if args.limit.is_empty() && !used.eq(own) {
        gate.notes
            .insert(0, "the run's own limits differ, and the baseline's were used".to_owned());
    }

    let blocks = render::gate::blocks(&gate);
    console::result(&match args.format {
        Format::Table => render::text(&blocks),
        Format::Json => render::json(&gate),
        Format::Markdown => render::markdown(&blocks),
        Format::Junit => render::gate::junit(&gate)?,
    })?;
    if let Some(path) = &args.junit {
        files::write_output(path, &render::gate::junit(&gate)?)?;
    }
    if let Some(path) = &args.markdown {
        files::write_output(path, &(render::markdown(&blocks) + "\n"))?;
    }
    Ok(exit_of(&gate))
}

pub fn exit_of(gate: &Gate) -> Exit {
    match gate.result {
        Finding::Pass => Exit::Done,
        Finding::Fail => Exit::No,
        Finding::Inconclusive => Exit::Inconclusive,
    }
}

/// Reads the limits from `--limit`, or else from the workload. With a baseline it uses the baseline's
/// workload, because the candidate could loosen its own limits.
pub fn limits(
    flags: &[String],
    own: &Workload,
    baseline: Option<&[(String, Origin)]>,
) -> Result<Vec<Limit>> {
    let flagged = Limit::flagged(flags);
    let written = if flagged.is_empty() { baseline.unwrap_or(&own.limits) } else { &flagged };
    let limits = Limit::read_all(written, own)?;
    if limits.is_empty() {
        let whose = if baseline.is_some() { "the baseline's" } else { "the run's" };
        return Err(Error::input(format!("there are no limits: {whose} workload has none"))
            .help("give --limit, or add [gate] limits to the workload before it is run"));
    }
    let relative = limits.iter().find(|limit| !limit.is_implied && limit.is_relative());
    if let Some(limit) = relative.filter(|_| baseline.is_none() && !flagged.is_empty()) {
        let words = format!("`{}` is relative, and there is no baseline", limit.text);
        return Err(Error::input(words)
            .at("--limit")
            .help("give --baseline, or a value with no sign"));
    }
    Ok(limits)
}
