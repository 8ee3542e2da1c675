//! `stormgauge import`

use std::path::PathBuf;

use super::flags::{set, text, time};
use super::report;
use crate::error::Result;
use crate::input::{Node, Origin};
use crate::{console, import};

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// Results for each request. Files of one load become repeats, and files of different loads phases
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// The run folder to write
    #[arg(long, value_name = "RUN")]
    out: PathBuf,
    /// The server that was measured, for `fit`: vllm, llamacpp, ollama or openai [default: unknown]
    #[arg(long)]
    kind: Option<String>,
    /// A call is timely if it completes within this time
    #[arg(long, value_name = "TIME")]
    deadline: Option<String>,
}

const AFTER_HELP: &str = "\
A FILE is one of:
  a CSV of input_tokens, output_tokens, sent_s, first_token_s and end_s, with times on one clock
  the result of `vllm bench serve --save-result --save-detailed`
  GuideLLM's JSON report
  AIPerf's profile_export.jsonl

Examples:
  stormgauge import requests.csv --kind vllm --out reports/imported
  stormgauge import rate-2.json rate-8.json --out reports/sweep";

pub fn execute(args: &Args) -> Result<()> {
    let mut settings = Node::empty_table("", &Origin::flag("the imported files"));
    set(&mut settings, "server.kind", "--kind", text(&args.kind));
    set(&mut settings, "deadline", "--deadline", time(&args.deadline));
    import::write(&args.files, settings, &args.out)?;
    report::conclude_and_print(&args.out)?;
    console::progress(format_args!(
        "Next: stormgauge fit {} --out server.toml",
        console::path_word(&args.out)
    ));
    Ok(())
}
