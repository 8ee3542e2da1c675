//! `stormgauge run`

use std::path::{Path, PathBuf};
use std::time::Instant;

use chrono::Utc;

use super::flags::{LoadFlags, PromptFlags, TargetFlags, TrafficFlags, set};
use super::gateway::read_address;
use super::shard::{ShardFlags, own_folder};
use super::{check, report, sending_load, until_decided};
use crate::analysis::Summary;
use crate::config::{Policy, Workload, load_tree};
use crate::error::{Error, Exit, Result};
use crate::input::{Node, Origin};
use crate::plan::{Arm, Job, Plan};
use crate::record::{Join, Run, Wholeness};
use crate::secrets::{self, MASK};
use crate::sim::ServerProfile;
use crate::{console, files, render, runner};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true, after_help = AFTER_HELP)]
pub struct Args {
    /// Workload files, built-in names such as storm, or run folders to run again; each runs under each policy, and they take turns
    #[arg(value_name = "WORKLOAD", required_unless_present_any = ["url", "like", "simulate"])]
    workloads: Vec<PathBuf>,
    /// A policy file, a built-in name such as stacked or one-owner, or a client such as litellm; repeat it for several arms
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
    /// Serve live Prometheus metrics: a port on loopback, or an address and a port
    #[arg(long, value_name = "ADDR")]
    metrics: Option<String>,
    /// Use a simulated server, in virtual time: a file of its settings, or vllm, llamacpp or ollama
    #[arg(long, value_name = "FILE")]
    simulate: Option<PathBuf>,
    /// Keep the prompts and the answers in the records, and not only their hashes
    #[arg(long)]
    store_text: bool,
    #[command(flatten)]
    target: TargetFlags,
    #[command(flatten)]
    prompts: PromptFlags,
    #[command(flatten)]
    traffic: TrafficFlags,
    #[command(flatten)]
    load: LoadFlags,
    #[command(flatten)]
    shard: ShardFlags,
    #[command(flatten)]
    until_decided: until_decided::Flags,
}

const AFTER_HELP: &str = "\
Examples:
  stormgauge run chat --url http://127.0.0.1:8080 --policy backoff --out reports/before
  stormgauge run --like reports/before --policy my-fix.toml
  stormgauge run storm --url http://127.0.0.1:8080 --policy stacked --policy one-owner
  stormgauge run old.toml new.toml --until-decided --limit 'ttft.p95 < +10%' --budget 5m
  stormgauge run --url http://127.0.0.1:8000 --prompts prompts.jsonl --rate 5 --calls 300
  mpirun -n 2 stormgauge run load.toml --shard auto --start-at $(($(date +%s)+20)) --out 'p/{shard}'";

pub fn execute(args: &Args) -> Result<Exit> {
    let (began, sharding) = (Instant::now(), args.shard.read()?);
    let metrics =
        args.metrics.as_deref().map(|text| read_address(text, "--metrics")).transpose()?;
    let simulation = args.simulate.as_deref().map(ServerProfile::load).transpose()?;
    let earlier =
        args.like.as_deref().map(|folder| args.open_to_run(folder, "--like")).transpose()?;
    // Only `run.json` is replayed, but a comparison with this run will need its records.
    if let Some(earlier) = &earlier {
        match Wholeness::of(earlier) {
            Ok(wholeness) => wholeness.print_warnings(&earlier.folder),
            Err(error) => console::warning(error),
        }
    }
    let (mut jobs, stored_policies): (Vec<_>, Vec<_>) =
        args.jobs(earlier.as_ref())?.into_iter().unzip();
    let policies = args.policy.iter().map(|path| Policy::load(path)).collect::<Result<Vec<_>>>()?;
    let name = match (&simulation, sharding) {
        (Some(_), _) => format!("{}-simulated", jobs[0].name),
        (_, Some(own)) => format!("{}-shard-{}", jobs[0].name, own.shard.index),
        _ => jobs[0].name.clone(),
    };
    let out = args.out.as_ref().map(|out| own_folder(out, sharding.as_ref()));
    let out = out.unwrap_or_else(|| dated_folder(&name));
    if sharding.is_some_and(|own| own.start_at.is_none()) {
        console::warning(
            "with no --start-at each shard starts when it is ready, which may be apart",
        );
    }
    let mut arms = arms(&jobs, &policies, &out)?;
    for arm in arms.iter_mut().filter(|_| policies.is_empty()) {
        // A stored policy already has the time scale applied.
        stored_policies[arm.job].iter().for_each(|stored| arm.policy = stored.clone());
    }
    let until_decided = args.until_decided.read(began, &mut jobs, &arms)?;
    for job in &jobs {
        job.prompts.notes.iter().for_each(console::warning);
        if until_decided.is_none() {
            console::progress(format_args!("Plan: {}", check::outline(job, policies.len())));
        }
    }
    let folders: Vec<_> = arms.iter().map(|arm| console::path_word(&arm.folder)).collect();
    let plan = Plan {
        jobs,
        arms,
        allow_drift: args.allow_drift,
        simulation,
        sharding,
        metrics,
        until_decided,
        command: args.may_be_enlarged().then(own_command),
    };
    if plan.until_decided.is_some() {
        return until_decided::carry_out(plan);
    }
    carry_out(plan, |run, summary, is_saved| {
        let blocks = if folders.len() > 1 { render::report_of_arm } else { render::report };
        report::print_with_warnings(&render::text(&blocks(run, summary)), summary)?;
        if is_saved {
            report::say_saved(&run.folder);
        }
        Ok(())
    })?;
    if sharding.is_some() {
        console::progress("\nNext: stormgauge merge, with the folder of every shard");
    } else if folders.len() > 1 {
        console::progress(format_args!("\nNext: stormgauge compare {}", folders.join(" ")));
    }
    Ok(Exit::Done)
}

/// Runs the plan, saves each arm's summary and has it shown, then sets the arms side by side.
/// `show` is also told whether the summary and report could be saved.
pub fn carry_out(plan: Plan, show: impl Fn(&Run, &Summary, bool) -> Result<()>) -> Result<()> {
    let finished = sending_load(async |interrupt| runner::run(plan, interrupt).await)?;
    let mut summaries = Vec::new();
    let mut conclude = |folder: &PathBuf| {
        let (run, summary, saved) = report::conclude(folder)?;
        let name = run.name();
        match finished.folders.len() {
            1 => console::progress(""),
            _ => console::result(&format!("\n== {name} =="))?,
        }
        show(&run, &summary, saved.is_ok())?;
        summaries.push((name, summary));
        saved
    };
    let verdict = finished.folders.iter().map(&mut conclude).fold(finished.verdict, Result::and);
    if summaries.len() > 1 {
        console::result(&format!("\n== side by side ==\n{}", render::side_by_side(&summaries)))?;
    }
    verdict
}

/// Returns the words that this program was started with, or none if they may hold a secret: a
/// header, or an address with credentials or a query.
fn own_command() -> Vec<String> {
    let arguments = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
    let words: Vec<_> = ["stormgauge".to_owned()].into_iter().chain(arguments).collect();
    let may_be_secret = |word: &String| {
        word.starts_with("-H") || word.starts_with("--header") || word.contains(['@', '?', '#'])
    };
    if words.iter().any(may_be_secret) { Vec::new() } else { words }
}

impl Args {
    /// A run that is made again keeps its schedule, so no flag can enlarge it.
    fn may_be_enlarged(&self) -> bool {
        self.like.is_none() && !self.workloads.iter().any(|path| path.is_dir())
    }

    /// Opens a run whose load is to be sent again.
    fn open_to_run(&self, folder: &Path, place: &str) -> Result<Run> {
        let run = Run::open(folder)?;
        if run.header.simulation.is_some() && self.simulate.is_none() {
            let words = "that run is simulated, and its rates say nothing of a real server";
            return Err(Error::input(words)
                .at(place)
                .help("add --simulate, or give only a workload file"));
        }
        if !run.header.has_own_load() {
            let what =
                if run.header.recorded { "a gateway's recording" } else { "an imported run" };
            return Err(Error::input(format!("that is {what}, and has no schedule"))
                .at(place)
                .help("replay it with a phase's `trace`"));
        }
        Ok(run)
    }

    /// Returns each job with its stored policy, if it comes from a run folder.
    fn jobs(&self, earlier: Option<&Run>) -> Result<Vec<(Job, Option<Policy>)>> {
        // The error does not quote the argument, because a URL can hold a password.
        if self.workloads.iter().any(|path| path.to_string_lossy().contains("://")) {
            return Err(Error::input("an address stands where a workload file belongs")
                .help("put --url before it"));
        }
        let again = |name: String, stored: &Run| -> Result<_> {
            Ok((
                self.job(name, stored_workload(stored), Some(stored), earlier)?,
                Some(stored.policy.clone()),
            ))
        };
        let of_path = |path: &PathBuf| match path.is_dir() {
            true => {
                let stored = self.open_to_run(path, &path.display().to_string())?;
                let name = if self.workloads.len() > 1 {
                    stored.name()
                } else {
                    stored.header.workload_name.clone()
                };
                let (mut job, policy) = again(name, &stored)?;
                job.pin_to(&stored);
                Ok((job, policy))
            }
            false => Ok((self.job(files::stem(path), load_tree(path)?, None, earlier)?, None)),
        };
        match (&self.workloads[..], earlier) {
            ([], Some(earlier)) => Ok(vec![again(earlier.header.workload_name.clone(), earlier)?]),
            ([], None) => {
                Ok(vec![(self.job("run".to_owned(), self.load.workload(), None, None)?, None)])
            }
            (paths, _) => paths.iter().map(of_path).collect(),
        }
    }

    /// `stored` is the run that `tree` comes from, and `earlier` the one whose schedule is replayed.
    fn job(
        &self,
        name: String,
        mut tree: Node,
        stored: Option<&Run>,
        earlier: Option<&Run>,
    ) -> Result<Job> {
        set(&mut tree, "store_text", "--store-text", self.store_text.then_some(true.into()));
        self.target.apply(&mut tree)?;
        self.prompts.apply(&mut tree);
        self.traffic.apply(&mut tree);
        if self.simulate.is_some() && tree.find("server.url").is_none() {
            set(&mut tree, "server.url", "--simulate", Some("http://simulated.invalid".into()));
        }
        let scale = stored.or(earlier).map(|run| run.header.time_scale);
        let unapplied = scale.filter(|_| stored.is_none());
        set(&mut tree, "time_scale", "--like", unapplied.map(Into::into));
        let mut workload = Workload::read(tree)?;
        workload.time_scale = scale.unwrap_or(workload.time_scale);
        if let Some(stored) = stored.filter(|_| self.simulate.is_none()) {
            refuse_masked(&workload, stored)?;
        }
        if let Some(earlier) = earlier
            && workload.adopt_schedule(&earlier.workload)
        {
            console::warning(format_args!(
                "the phases, faults, repeats and seed are those of {}, not {name}'s",
                earlier.folder.display()
            ));
        }
        let mut job = Job::load(name, workload)?;
        if self.simulate.is_none() {
            job.require_pin()?;
            let recording = job.workload.server.recording.as_deref().map(Join::begin).transpose();
            recording.map_err(|error| error.at(job.workload.origin("server.recording")))?;
        }
        earlier.map_or(Ok(()), |earlier| job.replay(earlier))?;
        Ok(job)
    }
}

/// Returns an earlier run's workload. Its paths are relative to the folder where that run was
/// started or, if the files are not found there, to the current folder.
fn stored_workload(earlier: &Run) -> Node {
    let then = files::route(Path::new("."), &earlier.folder.join(&earlier.header.directory)).ok();
    let files = earlier.workload.classes.iter().filter_map(|class| class.prompts.file());
    let traces = earlier.workload.traces().map(|trace| &trace.path);
    let named: Vec<_> = files.chain(traces).chain(&earlier.workload.pin).collect();
    let base = then.filter(|then| named.iter().all(|file| then.join(file).exists()));
    let place = earlier.header_path().display().to_string();
    let origin = Origin { place, base: base.unwrap_or_default().into() };
    Node::from_json("", &earlier.header.workload, &origin)
}

fn refuse_masked(workload: &Workload, earlier: &Run) -> Result<()> {
    let refuse = |cure| {
        let words = "this run's settings held secrets, which are never stored";
        Err(Error::input(words).at(earlier.header_path().display()).help(cure))
    };
    let server = &workload.server;
    let judge = workload.quality.judge.iter().flat_map(|judge| &judge.command);
    let mut settings =
        server.headers.values().chain(&server.command).chain(server.env.values()).chain(judge);
    let mut urls = workload.urls().into_iter().chain(&server.via);
    if settings.any(|text| text.contains(MASK)) || urls.any(|url| url.as_str().contains(MASK)) {
        return refuse("name the workload file too, or give them again with --url and --header");
    }
    if secrets::in_fields(&workload.sampling.extra).iter().any(|secret| secret == MASK) {
        return refuse("name the workload file too, which has them in `sampling.extra`");
    }
    Ok(())
}

/// Makes an arm for each workload and policy. With no `policies`, each workload uses its own.
pub fn arms(jobs: &[Job], policies: &[Policy], out: &Path) -> Result<Vec<Arm>> {
    let mut arms: Vec<Arm> = Vec::new();
    let choices = policies.len().max(1);
    for (index, job) in jobs.iter().enumerate() {
        for choice in 0..choices {
            let policy = job.policy_under(policies.get(choice))?;
            let name = match (jobs.len(), choices) {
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
            arms.push(Arm { name, job: index, policy, folder });
        }
    }
    Ok(arms)
}

pub fn dated_folder(name: &str) -> PathBuf {
    // The name can come from a stored run, and must not lead out of reports/.
    let stem =
        format!("reports/{}-{}", Utc::now().format("%Y-%m-%dT%H%M%SZ"), name.replace('/', "-"));
    let mut candidates = (2..1000).map(|number| PathBuf::from(format!("{stem}-{number}")));
    let first = PathBuf::from(&stem);
    if first.exists() { candidates.find(|folder| !folder.exists()).unwrap_or(first) } else { first }
}
