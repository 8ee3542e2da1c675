//! `stormgauge init`

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use super::sending_load;
use super::starter::{Starter, StarterFlags, quoted};
use crate::config::Policy;
use crate::error::{Error, Exit, Result};
use crate::input::Node;
use crate::os::Interrupt;
use crate::plan::{Job, STORM_HEIGHT, SizedStorm, Trigger, USUAL_LOAD_PCT};
use crate::record::Capacity;
use crate::runner::trial;
use crate::units::about;
use crate::{console, files, prompts};

const PROMPTS: &str = "workloads/prompts/support.jsonl";
const PROMPTS_KEY: &str = r#"# Replace it with your own, of lines such as {"prompt": ...} or {"messages": [...]}.
file = "prompts/support.jsonl""#;
const USUAL_MAX_TOKENS: u64 = 64;
/// The storm is sized for the timeouts of these policies.
const POLICIES: [&str; 2] = ["stacked", "one-owner"];
/// A rough capacity will do, because each run measures it again.
const CALIBRATION: Duration = Duration::from_secs(2);
const CALIBRATION_LIMIT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// Writes workloads/NAME.toml and pinned/NAME.toml
    #[arg(long, default_value = "chat")]
    name: String,
    /// Where to write them [default: the current folder]
    #[arg(long)]
    dir: Option<PathBuf>,
    #[command(flatten)]
    starter: StarterFlags,
}

const AFTER_HELP: &str = "\
Examples:
  stormgauge init http://127.0.0.1:8080
  stormgauge init http://127.0.0.1:11434 --model smollm2:135m --name ollama";

pub fn execute(args: &Args) -> Result<()> {
    let name = Node::from_flag("--name", &args.name).name()?;
    let root = args.dir.clone().unwrap_or_default();
    let [workload_path, pin_path] =
        ["workloads", "pinned"].map(|folder| root.join(format!("{folder}/{name}.toml")));
    if let Some(taken) = [&workload_path, &pin_path].iter().find(|path| path.exists()) {
        return Err(Error::input(format!("{} exists already", taken.display()))
            .help("choose another --name; to renew a pin, use `stormgauge pin`"));
    }
    let tree = args.starter.tree(USUAL_MAX_TOKENS)?;
    let (starter, capacity) = sending_load(async |interrupt| {
        let starter = interrupt.or(Starter::connect(tree)).await?;

        let capacity = interrupt.or(rough_capacity(&starter, interrupt)).await?;
        Ok((starter, capacity))
    })?;
    let timeout = Policy::builtin(POLICIES[0])?.patience(&starter.job.workload.classes);
    let storm = SizedStorm::for_any_clients(capacity, timeout, USUAL_LOAD_PCT);

    let folder = files::folder_of(&workload_path);
    fs::create_dir_all(folder).map_err(|cause| Error::unwritable(folder, &cause))?;
    let tables = starter.tables(folder, PROMPTS_KEY);
    starter.unsaved().iter().for_each(console::warning);
    let prompts_path = root.join(PROMPTS);
    if tables.contains(PROMPTS_KEY) && !prompts_path.exists() {
        files::replace(&prompts_path, prompts::BUILTIN)?;
    }
    let keys = format!(
        "repeats = {{ cold = 1, warm = 3 }}\npin = {}\n",
        quoted(&format!("../pinned/{name}.toml"))
    );
    let surge = Trigger::Surge(STORM_HEIGHT);
    starter.pin.save(&pin_path)?;
    files::replace(&workload_path, &storm.workload(surge, &keys, &tables))?;
    console::progress(format_args!(
        "Wrote {} and its pin, {}. It has four repeats, as a gate needs. One of them gives a \
         first verdict, in {} for each policy.\nNext: stormgauge run {} --cold 0 --warm 1 --policy {}",
        workload_path.display(),
        pin_path.display(),
        about(storm.length(surge)),
        console::path_word(&workload_path),
        POLICIES.join(" --policy ")
    ));
    Ok(())
}

/// A server that fails its calls still gets a workload, which is sized for one call a second.
async fn rough_capacity(starter: &Starter, interrupt: &Interrupt) -> Result<Capacity> {
    let Job { name, prompts, workload, .. } = &starter.job;
    let mut job = Job::of(name.clone(), prompts.clone(), workload.clone())?;
    (job.workload.calibration, job.preparation.time_limit) = (CALIBRATION, Some(CALIBRATION_LIMIT));
    let interrupt = interrupt.or_at(Some(std::time::Instant::now() + CALIBRATION_LIMIT * 3));
    match interrupt.or(trial::capacity(job, None, false, &interrupt)).await {
        Err(error) if matches!(error.exit, Exit::Failed | Exit::Inconclusive) => {
            let why = if error.exit == Exit::Failed {
                &error.message
            } else {
                "the server was too slow to measure"
            };
            console::warning(format_args!("the workload is sized for 1 call a second: {why}"));
            Ok(Capacity { calls_per_s: 1.0, concurrency: 1, ..Capacity::default() })
        }
        measured => measured,
    }
}
