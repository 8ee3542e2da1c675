//! `stormgauge run`

use std::path::{Path, PathBuf};

use chrono::Utc;

use super::flags::{LoadFlags, TargetFlags, TrafficFlags};
use super::{check, online, report};
use crate::analysis::Summary;
use crate::error::{Error, Result};
use crate::input::{Node, Origin};
use crate::policy::Policy;
use crate::record::{Run, SUMMARY};
use crate::runner::{self, Arm, Job, Plan};
use crate::secrets::MASK;
use crate::workload::Workload;
use crate::{console, files};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true, after_help = AFTER_HELP)]
pub struct Args {
    /// Workload files; each runs under each policy, and they take turns
    #[arg(value_name = "WORKLOAD", required_unless_present_any = ["url", "like"])]
    workloads: Vec<PathBuf>,
    /// A policy file, or no-retry, immediate or backoff; repeat it for several arms
    #[arg(long, value_name = "POLICY")]
    policy: Vec<PathBuf>,
    /// The run folder; with several arms, their parent [default: a new one in reports/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Replay an earlier run's rates and schedule; alone, its workload and policy too
    #[arg(long, value_name = "RUN")]
    like: Option<PathBuf>,
    /// Go on although the server or the settings differ from the pin
    #[arg(long)]
    allow_drift: bool,
    #[command(flatten)]
    target: TargetFlags,
    #[command(flatten)]
    traffic: TrafficFlags,
    #[command(flatten)]
    load: LoadFlags,
}

const AFTER_HELP: &str = "\
Examples:
  stormgauge run workloads/chat.toml --policy backoff --out reports/before
  stormgauge run workloads/chat.toml --policy my-fix.toml --like reports/before
  stormgauge run --url http://127.0.0.1:8000 --prompts prompts.jsonl --rate 5 --calls 300";

pub fn execute(args: &Args) -> Result<()> {
    let earlier = args.like.as_deref().map(Run::open).transpose()?;
    let jobs = args.jobs(earlier.as_ref())?;
    let policies = match &earlier {
        _ if !args.policy.is_empty() => {
            args.policy.iter().map(|path| Policy::load(path)).collect::<Result<_>>()?
        }
        Some(earlier) if args.workloads.is_empty() => vec![earlier.policy.clone()],
        _ => vec![Policy::default()],
    };
    let out = args.out.clone().unwrap_or_else(|| dated_folder(&jobs[0].name));
    let arms = arms(&jobs, &policies, &out)?;
    for job in &jobs {
        job.prompts.notes.iter().for_each(console::warning);
        console::progress(format_args!("Plan: {}", check::outline(&job.workload)));
    }

    let plan = Plan { jobs, arms, allow_drift: args.allow_drift };
    let finished = online(async |interrupt| runner::run(plan, interrupt).await)?;
    let mut verdict = finished.verdict;
    for folder in &finished.folders {
        verdict = verdict.and(conclude(folder, finished.folders.len() > 1));
    }
    verdict
}

fn conclude(folder: &Path, has_siblings: bool) -> Result<()> {
    let run = Run::open(folder)?;
    let summary = Summary::of(&run)?;
    let saved = files::replace(&folder.join(SUMMARY), &summary.to_json());
    console::progress("");
    if has_siblings {
        console::result(&format!("== {} ==", folder.file_name().unwrap_or_default().display()))?;
    }
    report::print_table(&run, &summary)?;
    console::progress(format_args!("Saved in {}", folder.display()));
    saved
}

impl Args {
    fn jobs(&self, earlier: Option<&Run>) -> Result<Vec<Job>> {
        let trees = match (&self.workloads[..], earlier) {
            ([], Some(earlier)) => {
                vec![(earlier.header.workload_name.clone(), stored_workload(earlier))]
            }
            ([], None) => vec![("run".to_owned(), self.load.workload())],
            (paths, _) => paths
                .iter()
                .map(|path| Ok((files::stem(path), Node::load(path)?)))
                .collect::<Result<_>>()?,
        };
        trees.into_iter().map(|(name, tree)| self.job(name, tree, earlier)).collect()
    }

    fn job(&self, name: String, mut tree: Node, earlier: Option<&Run>) -> Result<Job> {
        self.target.apply(&mut tree)?;
        self.traffic.apply(&mut tree);
        let mut workload = Workload::read(tree)?;
        if let Some(earlier) = earlier {
            if self.workloads.is_empty() {
                refuse_masked(&workload, earlier)?;
            }
            if workload.adopt_schedule(&earlier.workload) {
                console::warning(format_args!(
                    "the phases, repeats and seed are those of {}, not {name}'s",
                    earlier.folder.display()
                ));
            }
        }
        let mut job = Job::load(name, workload)?;
        job.require_pin()?;
        earlier.map_or(Ok(()), |earlier| job.replay(earlier))?;
        Ok(job)
    }
}

/// Its paths start where that run was started or, if the run folder has been moved, here.
fn stored_workload(earlier: &Run) -> Node {
    let then = files::route(Path::new("."), &earlier.folder.join(&earlier.header.directory)).ok();
    let named = [&earlier.workload.prompts.file, &earlier.workload.pin];
    let base = then.filter(|then| named.into_iter().flatten().all(|file| then.join(file).exists()));
    let origin = Origin {
        place: earlier.header_path().display().to_string(),
        base: base.unwrap_or_default().into(),
    };
    Node::from_json("", &earlier.header.workload, &origin)
}

fn refuse_masked(workload: &Workload, earlier: &Run) -> Result<()> {
    let server = &workload.server;
    let mut settings = server.headers.values().chain(&server.command).chain(server.env.values());
    if settings.any(|text| text.contains(MASK)) || server.url.as_str().contains(MASK) {
        return Err(Error::input(
            "this run's server settings held secrets, which are never stored",
        )
        .at(earlier.header_path().display())
        .help("name the workload file too, or give them again with --url and --header"));
    }
    Ok(())
}

fn arms(jobs: &[Job], policies: &[Policy], out: &Path) -> Result<Vec<Arm>> {
    let mut arms: Vec<Arm> = Vec::new();
    for (index, job) in jobs.iter().enumerate() {
        for policy in policies {
            let name = match (jobs.len(), policies.len()) {
                (1, 1) => String::new(),
                (1, _) => policy.name.clone(),
                (_, 1) => job.name.clone(),
                _ => format!("{}-{}", job.name, policy.name),
            };
            if arms.iter().any(|arm| arm.name == name) {
                return Err(Error::input(format!("two arms are named `{name}`"))
                    .help("an arm's folder is named after its file, so rename one of the files"));
            }
            let folder = if name.is_empty() { out.to_owned() } else { out.join(&name) };
            arms.push(Arm { name, job: index, policy: policy.clone(), folder });
        }
    }
    Ok(arms)
}

fn dated_folder(name: &str) -> PathBuf {
    // The name can come from a stored run, and must not lead out of reports/.
    let stem =
        format!("reports/{}-{}", Utc::now().format("%Y-%m-%dT%H%M%SZ"), name.replace('/', "-"));
    let mut candidates = (2..1000).map(|number| PathBuf::from(format!("{stem}-{number}")));
    let first = PathBuf::from(&stem);
    if first.exists() { candidates.find(|folder| !folder.exists()).unwrap_or(first) } else { first }
}
