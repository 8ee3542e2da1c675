//! `stormgauge retest`

use std::collections::HashMap;
use std::path::PathBuf;

use chrono::Utc;
use serde_json::{Value, json};

use super::flags::{ServerFlags, set};
use super::online;
use crate::analysis::Summary;
use crate::archive::retest::{Demand, Present};
use crate::archive::review::{Review, Reviewed};
use crate::backend::Unready;
use crate::config::{Policy, Workload, load_tree};
use crate::error::{Exit, Result};
use crate::input::{Node, Origin};
use crate::pin::{Field, Pin, Source};
use crate::plan::Job;
use crate::record::Run;
use crate::runner::destinations::{self, OtherModel};
use crate::runner::{Host, pinning};
use crate::{archive, console, files, render};

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// A run, or a folder of runs
    #[arg(default_value = "reports")]
    run: PathBuf,
    /// The server as it is now; no other address is contacted, and no load is sent
    #[arg(long, short)]
    url: Option<String>,
    /// Today's workload: its prompts, load, sampling and policy, and without --url its pin
    #[arg(long, value_name = "FILE")]
    workload: Option<PathBuf>,
    /// Today's policy: a file or a built-in name
    #[arg(long, value_name = "POLICY")]
    policy: Option<PathBuf>,
    /// A run folder that holds today's traffic
    #[arg(long, value_name = "RUN")]
    traffic: Option<PathBuf>,
    /// The longest prompt with its answer today, in tokens
    #[arg(long, value_name = "N", visible_alias = "context-tokens")]
    context: Option<u32>,
    /// The most calls at once today
    #[arg(long, value_name = "N", visible_alias = "concurrency")]
    users: Option<u32>,
    /// The most calls a second today
    #[arg(long, value_name = "R")]
    rate: Option<f64>,
    /// The age limit, such as 30d [default: the run's own]
    #[arg(long, value_name = "TIME")]
    max_age: Option<String>,
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
    #[command(flatten)]
    server: ServerFlags,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Json,
    Markdown,
}

const AFTER_HELP: &str = "\
Examples:
  stormgauge retest reports/after --url http://127.0.0.1:8080 --policy my-fix.toml --users 40
  stormgauge retest reports

Exit codes:
  0 the run still holds, as far as could be checked   1 a retest is due";

pub fn execute(args: &Args) -> Result<Exit> {
    let max_age =
        args.max_age.as_deref().map(|age| Node::from_flag("--max-age", age).age()).transpose()?;
    let policy = args.policy.as_deref().map(Policy::load).transpose()?;
    let load = |path: &PathBuf| Job::survey(files::stem(path), Workload::read(load_tree(path)?)?);
    let (job, demands) = (args.workload.as_ref().map(load).transpose()?, args.demands()?);
    let (mut runs, mut unreadable, mut pins) = (Vec::new(), Vec::new(), HashMap::new());
    for folder in archive::runs_in(&args.run)? {
        let opened = Run::open(&folder).and_then(|run| Ok((Summary::of(&run)?, run)));
        let (summary, run) = match opened {
            Ok(opened) => opened,
            Err(error) if folder == args.run => return Err(error),
            Err(error) => {
                unreadable.push(error.to_string());
                continue;
            }
        };
        let pin = match (&args.url, &job) {
            (Some(url), _) => args.pin_at(url, &run, &mut pins)?,
            (None, Some(job)) => {
                pinning::as_written(job.pinned.clone().unwrap_or_default(), &job.workload)
            }
            (None, None) => Pin::default(),
        };
        let now = Present {
            time: Utc::now(),
            pin,
            job: job.as_ref(),
            demands: &demands,
            policy: policy.as_ref().or(job.as_ref().and_then(|job| job.policy.as_ref())),
            max_age,
        };
        runs.push(Reviewed::of(&run, &summary, &now)?);
    }
    let review = Review::new(runs, unreadable);
    console::result(&match args.format {
        Format::Table => render::text(&render::retest::blocks(&review)),
        Format::Json => render::json(&review),
        Format::Markdown => render::markdown(&render::retest::blocks(&review)),
    })?;
    Ok(match (review.due, review.unreadable.is_empty()) {
        (true, _) => Exit::No,
        (false, true) => Exit::Done,
        (false, false) => Exit::BadInput,
    })
}

impl Args {
    fn demands(&self) -> Result<Vec<Demand>> {
        let rate = self.rate.map(|rate| {
            Node::from_json("--rate", &json!(rate), &Origin::flag("--rate")).number(0.0..=1e9)
        });
        let flagged = Demand {
            source: "the command line",
            context_tokens: self.context.map(f64::from),
            estimated_context_tokens: None,
            concurrent_calls: self.users.map(f64::from),
            calls_per_s: rate.transpose()?,
        };
        let summarise = |folder| {
            let traffic = Run::open(folder)?;
            traffic.refuse_damage()?.print_warnings(folder);
            Summary::of(&traffic)
        };
        let recorded = self.traffic.as_deref().map(summarise).transpose()?;
        Ok(recorded.iter().map(Demand::recorded).chain([flagged]).collect())
    }

    /// Takes the pin of the server at `url`. `known` caches pins, so that the server is not probed
    /// again for every run of an archive.
    fn pin_at(&self, url: &str, run: &Run, known: &mut HashMap<String, Pin>) -> Result<Pin> {
        let mut tree = match &self.workload {
            Some(path) => load_tree(path)?,
            None => {
                // What a stored run declared may no longer be true, so it is dropped.
                let mut stored = run.header.workload.clone();
                stored["server"] = json!({ "model": run.header.pin.text("model.name"), "api_key_env": run.workload.server.api_key_env });
                stored["declared"].take();
                // Only the server at `url` is asked, so the classes that have their own are left out.
                if let Value::Array(classes) = &mut stored["class"] {
                    classes.iter_mut().filter(|class| class["url"].is_string()).for_each(|class| {
                        ["url", "model", "endpoint", "batch", "images"]
                            .into_iter()
                            .for_each(|key| _ = class[key].take())
                    });
                }
                stored["fault"].take();
                Node::from_json("", &stored, &Origin::flag("--url"))
            }
        };
        // `retest` only queries a running server, and never starts one.
        tree.take("server.command");
        set(&mut tree, "server.url", "--url", Some(url.into()));
        self.server.apply(&mut tree)?;
        let mut workload = Workload::read(tree)?;
        if self.workload.is_some() {
            workload = super::pin::with_prompt_models(workload)?;
        }
        workload.server.is_pinned_as_generic = run.header.pin.is_generic();
        let destinations: Vec<_> = workload.destinations().into_keys().collect();
        let key = json!([
            workload.server.resolved(),
            workload.sampling,
            format!("{destinations:?}"),
            run.header.pin.is_generic()
        ])
        .to_string();
        let mut pin = match known.get(&key) {
            Some(pin) => pin.clone(),
            None => online(async |interrupt| interrupt.or(take_pin(&workload)).await)?,
        };
        known.insert(key, pin.clone());
        if self.workload.is_none() {
            pin.retain(|field| !matches!(field, Field::Known { source: Source::Declared, .. }));
        }
        Ok(pin)
    }
}

async fn take_pin(workload: &Workload) -> Result<Pin> {
    let mut host = Host::default();
    let all = match destinations::connect(&mut host, workload, OtherModel::PinIt).await {
        Ok(all) => all,
        Err(Unready::OtherModel { error, .. }) if error.exit == Exit::Failed => {
            let mut pin = Pin::unknown("the server no longer has the model");
            pin.set("model.name", Field::known(Source::Reported, "no longer served"));
            return Ok(pin);
        }
        Err(other) => return Err(other.into()),
    };
    Ok(destinations::whole_pin(&all))
}
