//! `stormgauge checkup`

use std::fs;
use std::path::PathBuf;
use std::time::Instant;

use super::fit::Format;
use super::flags::time;
use super::run::dated_folder;
use super::starter::{Starter, StarterFlags};
use super::{find, report, sending_load};
use crate::checkup::{self, Checkup, PIN_FILE, Request, Savers};
use crate::config::Policy;
use crate::error::{Error, Exit, Result};
use crate::input::{Node, Origin};
use crate::os::Interrupt;
use crate::record::REPORT;
use crate::units::{about, exactly};
use crate::{console, files, render};

const RESULT: &str = "checkup.json";
const USUAL_MAX_TOKENS: u64 = 256;

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// A client or proxy that retries: a name such as litellm or nginx, or a file from `learn`.
    /// Repeat it for several, the outermost first
    #[arg(long, value_name = "NAME|FILE", default_value = "openai-python")]
    client: Vec<PathBuf>,
    /// The time within which a call must be answered [default: the clients' shortest timeout, or 2m]
    #[arg(long, value_name = "TIME")]
    deadline: Option<String>,
    /// The server's usual load, as a share of its capacity
    #[arg(long, value_name = "SHARE", default_value = "60%")]
    load: String,
    /// How long a user waits after an answer before the next call
    #[arg(long, value_name = "TIME", default_value = "30s")]
    think_time: Option<String>,
    /// The most time that the checkup may take
    #[arg(long, value_name = "TIME", default_value = "10m")]
    budget: Option<String>,
    /// The folder for the result, its page and its runs [default: a new one in reports/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
    #[command(flatten)]
    starter: StarterFlags,
}

const AFTER_HELP: &str = "\
Examples:
  stormgauge checkup http://127.0.0.1:8080
  stormgauge checkup http://127.0.0.1:8080 --client openai-python --client litellm --deadline 60s
  stormgauge checkup http://127.0.0.1:8080 --prompts prompts.jsonl --budget 30m

Exit codes:
  0 answered   1 no policy brings the server back, or the real server did not agree
  3 the budget was too short, or the real storm gave no verdict   5 the server failed";

pub fn execute(args: &Args) -> Result<Exit> {
    let out = args.out.clone().unwrap_or_else(|| dated_folder("checkup"));
    let tree = args.starter.tree(USUAL_MAX_TOKENS)?;
    let mut request = args.request(&tree, out.clone())?;
    let is_new = find::claim(&out)?;
    let examined = sending_load(async |interrupt| {
        let mut found = start(&mut request, tree, interrupt).await?;
        let ended = checkup::examine(&request, &mut found, interrupt).await;
        Ok((found, ended))
    });
    if examined.is_err() && is_new {
        let _ = fs::remove_dir(&out);
    }
    let (found, ended) = examined?;

    let json = render::json(&found);
    let saved = files::replace(&out.join(RESULT), &json)
        .and_then(|()| files::replace(&out.join(REPORT), &render::html::checkup(&found, &out)));
    console::progress("");
    found.warnings.iter().for_each(|warning| console::progress(warning.for_terminal()));
    console::progress("");
    console::result(&match args.format {
        Format::Table => render::text(&render::checkup::blocks(&found)),
        Format::Json => json,
    })?;
    console::progress("");
    saved?;
    report::say_saved(&out);
    ended.map(|()| found.exit())
}

/// Pins the server, and says what is about to be done to it.
async fn start(request: &mut Request, tree: Node, interrupt: &Interrupt) -> Result<Checkup> {
    console::progress(console::wrapped(
        &format!(
            "This checkup takes at most {}. It empties the server's prompt cache or unloads its \
             model once, and then loads it fully, with short overloads of up to 4 times its \
             capacity. If there is time, it ends with a real retry storm, which may be heavier. \
             Anyone who uses the server meanwhile will have to wait. Ctrl-C stops the checkup, and \
             keeps what it has found.",
            about(request.budget)
        ),
        "",
        "",
    ));
    if let Some(timeout) = request.timeout().filter(|_| request.deadline.is_none()) {
        let words = format!(
            "A call will count as on time if it is answered within {}, which is your clients' \
             timeout. If your users will not wait that long, stop now and give --deadline.",
            exactly(timeout.as_secs_f64())
        );
        console::progress(format_args!("\n{}", console::wrapped(&words, "", "")));
    }
    let starter = interrupt.or_at(Some(request.end())).or(Starter::connect(tree)).await;
    let starter = starter.map_err(|error| match error.exit {
        Exit::Inconclusive => {
            Error::new(error.exit, "the budget ran out before the server was ready and pinned")
                .help("check that the server answers, or give a longer --budget")
        }
        _ => error,
    })?;

    starter.pin.save(&request.out.join(PIN_FILE))?;
    request.tables = starter.tables(&request.out, "builtin = true");
    request.prompts = starter.job.prompts.clone();
    let clients = request.clients.name.clone();
    let found = Checkup::new(starter.title(), clients, starter.calls(), request.load_pct);
    let fixed = request.clients.layers.iter().filter(|rule| !rule.controlled && rule.attempts > 1);
    let fixed_layers = fixed.map(|rule| rule.name.clone()).collect();
    Ok(Checkup { unsaved: starter.unsaved(), fixed_layers, ..found })
}

impl Args {
    /// Checks the flags. The request's tables and prompts are filled in once the server is pinned.
    fn request(&self, tree: &Node, out: PathBuf) -> Result<Request> {
        let node = |flag: &str, text: &Option<String>| {
            time(text).map(|value| Node::from_json(&flag[2..], &value, &Origin::flag(flag)))
        };
        let duration = |flag, text| node(flag, text).map(|node| node.duration()).transpose();
        let think_time = node("--think-time", &self.think_time).map(|node| node.duration_or_zero());
        Ok(Request {
            server: tree.section("server"),
            tables: String::new(),
            prompts: Default::default(),
            clients: Policy::stack(&self.client)?,
            deadline: duration("--deadline", &self.deadline)?,
            load_pct: Node::from_flag("--load", &self.load).percent(5.0..=90.0)?,
            think_time: think_time.transpose()?.unwrap_or_default(),
            began: Instant::now(),
            budget: duration("--budget", &self.budget)?.unwrap_or_default(),
            out,
            savers: Savers {
                run: find::conclude,
                search: find::save,
                fit: |fit, path| files::replace(path, &render::fit::file(fit)),
            },
        })
    }
}
