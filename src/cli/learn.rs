//! `stormgauge learn`

use std::path::PathBuf;

use serde_json::json;

use super::fit::Format;
use super::online;
use crate::error::{Exit, Result};
use crate::input::Node;
use crate::record::{self, Run, Wholeness};
use crate::{console, files, learn, render};

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// The policy file to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Learn from a recording of `gateway` or `serve`, in place of a command
    #[arg(long, value_name = "RUN", conflicts_with_all = ["command", "budget", "jobs"])]
    from: Option<PathBuf>,
    /// The client in that recording, by its name in the report or a part of it
    #[arg(long, value_name = "NAME", requires = "from", conflicts_with = "command")]
    client: Option<String>,
    /// How long all runs may take together; a longer timeout or backoff cannot be seen
    #[arg(long, value_name = "TIME", default_value = "100s")]
    budget: String,
    /// The most runs of the command at once; give 1 if it uses a fixed port or file
    #[arg(long, value_name = "N", default_value_t = 12, value_parser = clap::value_parser!(u16).range(1..=64))]
    jobs: u16,
    /// Write a retry loop around another as two layers, and not as one
    #[arg(long)]
    split: bool,
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
    /// A command that makes one call. The base URL is in OPENAI_BASE_URL, and replaces {url}
    #[arg(last = true, value_name = "COMMAND", required_unless_present = "from")]
    command: Vec<String>,
}

const AFTER_HELP: &str = "\
Examples:
  stormgauge learn --out app.toml -- python3 one_call.py
  stormgauge learn --out app.toml -- node one-call.mjs --base-url {url}
  stormgauge learn --out app.toml --from reports/monday --client OpenAI/Python

Exit codes:
  0 learned   3 the client was not seen to give up   5 the command made no call, or did not end";

pub fn execute(args: &Args) -> Result<Exit> {
    let budget = Node::from_flag("--budget", &args.budget).duration()?;
    let name =
        Node::from_flag("--out", &files::stem(&args.out)).name().unwrap_or("client".to_owned());
    let learned = match &args.from {
        Some(folder) => {
            let run = Run::open(folder)?;
            Wholeness::of(&run)?.print_warnings(folder);
            learn::from_recording(&name, &run, args.client.as_deref())?
        }
        None => {
            let learning =
                learn::from_command(&name, args.command.clone(), budget, args.jobs.into());
            online(async |interrupt| interrupt.or(learning).await)?
        }
    };
    let file = render::learned::file(&learned, args.split);
    let saved = files::write_output(&args.out, &file);
    console::progress("");
    console::result(&match args.format {
        Format::Table => render::text(&render::learned::blocks(&learned, &file)),
        Format::Json => {
            let mut result =
                json!({ "format": record::FORMAT, "verdict": render::learned::verdict(&learned) });
            result.as_object_mut().into_iter().for_each(|all| {
                all.extend(json!(learned).as_object().cloned().unwrap_or_default())
            });
            render::json(&result)
        }
    })?;
    saved?;
    let out = console::path_word(&args.out);
    console::progress(format_args!(
        "\nSaved in {out}. To see what these retries do to your server, put its address into this command.\n\
         Next: stormgauge checkup http://127.0.0.1:8080 --client {out}"
    ));
    Ok(if learned.attempts_are_exact { Exit::Done } else { Exit::Inconclusive })
}
