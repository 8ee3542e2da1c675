//! `stormgauge find`

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use clap::{Subcommand, value_parser};

use super::fit::Format;
use super::flags::{LoadFlags, PromptFlags, TargetFlags, set, time};
use super::run::dated_folder;
use super::{report, sending_load};
use crate::analysis::Summary;
use crate::config::{MOST_REPEATS, Policy, load_tree};
use crate::error::{Error, Exit, Result};
use crate::find::capacity::{self, Sweep};
use crate::find::policy::{self, Aim};
use crate::find::{Found, MOST_SEEDS, SearchContext, depth, tipping};
use crate::input::{Node, Origin};
use crate::record::{REPORT, Run};
use crate::sim::ServerProfile;
use crate::{console, files, render};

const FOUND: &str = "found.json";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    #[command(subcommand)]
    search: Search,
}

#[derive(Subcommand)]
enum Search {
    /// The highest rate that meets the limits, with the curve of latency against throughput
    #[command(after_help = CAPACITY_HELP)]
    Capacity {
        #[command(flatten)]
        steps: StepFlags,
        #[command(flatten)]
        common: Common,
        #[command(flatten)]
        prompts: PromptFlags,
    },
    /// Prefill and decode speed, TTFT and memory against the length of the prompt, up to the longest that meets the limits
    #[command(after_help = DEPTH_HELP)]
    Depth {
        #[command(flatten)]
        lengths: DepthFlags,
        #[command(flatten)]
        common: Common,
    },
    /// The chance that service recovers, for surges of many heights and lengths, or for longer outages
    #[command(after_help = TIPPING_HELP)]
    TippingPoint {
        #[command(flatten)]
        seeds: Seeds,
        #[command(flatten)]
        common: Common,
    },
    /// The timeouts, attempts, budget, queue limit and coalescing that best serve an aim
    #[command(after_help = POLICY_HELP)]
    Policy {
        #[arg(long, value_enum, default_value_t = Aim::Timely)]
        aim: Aim,
        #[command(flatten)]
        seeds: Seeds,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(clap::Args)]
struct Common {
    /// A workload file, or a built-in name such as storm. `capacity` and `depth` can do without one
    #[arg(required_unless_present_any = ["url", "simulate"])]
    workload: Option<PathBuf>,
    /// A call is timely if it completes within this time
    #[arg(long, value_name = "TIME")]
    deadline: Option<String>,
    /// A policy file, a built-in name such as stacked or one-owner, or a client such as litellm
    #[arg(long, value_name = "POLICY")]
    policy: Option<PathBuf>,
    /// Search on a simulated server: a file that `fit` wrote, or vllm, llamacpp or ollama
    #[arg(long, value_name = "FILE")]
    simulate: Option<PathBuf>,
    /// Then try the prediction on the real server, and print the two side by side
    #[arg(long, requires = "simulate")]
    confirm: bool,
    /// Confirm with quick storms, which stop as soon as their verdicts are settled
    #[arg(long, requires = "confirm")]
    quick: bool,
    /// Repeats of each step, and of each run that confirms
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u64).range(1..=MOST_REPEATS))]
    warm: u64,
    /// Multiply the times of the workload and the policy, to run a long storm short
    #[arg(long, value_name = "X")]
    time_scale: Option<f64>,
    /// The folder for the result, its page and its runs [default: a new one in reports/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
    /// Go on although the server or the settings differ from the pin
    #[arg(long)]
    allow_drift: bool,
    #[command(flatten)]
    target: TargetFlags,
}

#[derive(clap::Args)]
struct Seeds {
    /// How many simulated runs to make of each case, each with other random arrivals [default: 7;
    /// 21 where a run has at most 1,000 calls, and 3 where it has over 10,000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MOST_SEEDS))]
    seeds: Option<u64>,
}

#[derive(clap::Args)]
struct StepFlags {
    /// An absolute limit, in place of all the workload's; repeat it for several
    #[arg(long, value_name = "EXPR")]
    limit: Vec<String>,
    /// Sweep these calls a second in place of searching, such as 1,2,4,8
    #[arg(long, value_name = "R", value_delimiter = ',', conflicts_with = "concurrency")]
    rate: Vec<f64>,
    /// Sweep closed loops with these calls in flight, such as 1,2,4,8
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = value_parser!(u64).range(1..=1_000_000))]
    concurrency: Vec<u64>,
    /// The length of a step's repeat, unless its limits need more calls
    #[arg(long, value_name = "TIME", default_value = "30s")]
    duration: String,
    /// Also answer in users, who each wait this long after an answer before their next call
    #[arg(long, value_name = "TIME")]
    think_time: Option<String>,
}

#[derive(clap::Args)]
struct DepthFlags {
    /// An absolute limit, in place of all the workload's; repeat it for several
    #[arg(long, value_name = "EXPR")]
    limit: Vec<String>,
    /// Try prompts of these many tokens in place of searching, such as 512,4096,32768
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = value_parser!(u64).range(1..=1_000_000))]
    isl: Vec<u64>,
    /// Calls in flight
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u64).range(1..=10_000))]
    concurrency: u64,
    /// Calls in each repeat for each call in flight, unless the limits need more
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u64).range(1..=100))]
    rounds: u64,
}

const AFTER_HELP: &str = "\
Examples:
  stormgauge find capacity chat --url http://127.0.0.1:8080 --limit 'ttft.p95 < 2s'
  stormgauge find tipping-point storm --policy stacked --simulate server.toml
  stormgauge find policy storm --simulate server.toml --confirm --url http://127.0.0.1:8080";

const CAPACITY_HELP: &str = "\
Examples:
  stormgauge find capacity chat --url http://127.0.0.1:8080 --limit 'ttft.p95 < 2s'
  stormgauge find capacity --url http://127.0.0.1:8080 --isl 1000 --deadline 20s --think-time 30s
  stormgauge find capacity chat --url http://127.0.0.1:8080 --concurrency 1,2,4,8,16
  stormgauge find capacity chat --simulate server.toml --confirm --url http://127.0.0.1:8080

Exit codes:
  0 found   1 no load passes, or the real server did not agree   3 undecided";

const DEPTH_HELP: &str = "\
Examples:
  stormgauge find depth --url http://127.0.0.1:8080 --osl 64
  stormgauge find depth chat --url http://127.0.0.1:8080 --limit 'ttft.max < 10s'

Exit codes:
  0 found   1 not even the shortest prompts pass   3 undecided";

const TIPPING_HELP: &str = "\
Examples:
  stormgauge find tipping-point storm --policy stacked --simulate server.toml
  stormgauge find tipping-point storm --simulate server.toml --confirm --url http://127.0.0.1:8080

Exit codes:
  0 found   1 the real server did not agree   3 undecided";

const POLICY_HELP: &str = "\
Examples:
  stormgauge find policy storm --simulate server.toml --confirm --url http://127.0.0.1:8080
  stormgauge find policy storm --simulate server.toml --aim delivered

Exit codes:
  0 found   1 no policy recovers, or the real server did not agree   3 undecided";

pub fn execute(Args { search }: &Args) -> Result<Exit> {
    match search {
        Search::Capacity { steps, common, prompts } => {
            let settings = steps.settings()?;
            common.search("capacity", Some(prompts), async |context| {
                capacity::find(context, settings).await
            })
        }
        Search::Depth { common, .. } if common.confirm => {
            Err(Error::input("a depth is not confirmed")
                .at("--confirm")
                .help("search on the real server, without --simulate"))
        }
        Search::Depth { lengths, common } => common
            .search("depth", None, async |context| depth::find(context, lengths.settings()).await),
        Search::TippingPoint { common, .. } | Search::Policy { common, .. }
            if common.workload.is_none() =>
        {
            Err(Error::input("this search needs a workload with a surge or a fault")
                .help("name one, such as the built-in `storm`"))
        }
        Search::TippingPoint { seeds, common } => {
            common.search("tipping-point", None, async |context| {
                tipping::find(context, seeds.seeds, false).await
            })
        }
        Search::Policy { aim, seeds, common } => common.search("policy", None, async |context| {
            policy::find(context, *aim, seeds.seeds, false).await
        }),
    }
}

impl Common {
    fn search(
        &self,
        subject: &str,
        prompts: Option<&PromptFlags>,
        find: impl AsyncFnOnce(SearchContext) -> Result<Found>,
    ) -> Result<Exit> {
        let (name, mut tree) =
            (self.workload.as_deref().map_or("run".to_owned(), files::stem), self.tree()?);
        prompts.into_iter().for_each(|flags| flags.apply(&mut tree));
        let policy = self.policy.as_deref().map(Policy::load).transpose()?;
        let profile = self.simulate.as_deref().map(ServerProfile::load).transpose()?;
        let out = self.out.clone().unwrap_or_else(|| dated_folder(&format!("{name}-{subject}")));
        let is_new = claim(&out)?;
        let found = sending_load(async |interrupt| {
            let context = SearchContext {
                name,
                tree,
                workload_path: self.workload.clone(),
                prompts: None,
                policy,
                profile,
                confirms: self.confirm,
                repeats: self.warm,
                allow_drift: self.allow_drift,
                out: out.clone(),
                interrupt,
                conclude,
                warnings: Vec::new(),
            };
            find(context).await
        });
        if found.is_err() && is_new && fs::remove_dir(&out).is_err() {
            console::progress(format_args!("What was done so far is in {}", out.display()));
        }
        self.show(&found?, &out)
    }

    fn tree(&self) -> Result<Node> {
        let mut tree = self
            .workload
            .as_deref()
            .map_or_else(|| Ok(LoadFlags::default().workload()), load_tree)?;
        set(&mut tree, "deadline", "--deadline", time(&self.deadline));
        self.target.apply(&mut tree)?;
        set(&mut tree, "time_scale", "--time-scale", self.time_scale.map(number));
        set(&mut tree, "quick", "--quick", self.quick.then_some(true.into()));
        if self.simulate.is_some() && !self.confirm && tree.find("server.url").is_none() {
            set(&mut tree, "server.url", "--simulate", Some("http://simulated.invalid".into()));
        }
        Ok(tree)
    }

    fn show(&self, found: &Found, out: &Path) -> Result<Exit> {
        let saved = save(found, out);
        console::progress("");
        console::result(&match self.format {
            Format::Table => render::text(&render::found::blocks(found)),
            Format::Json => render::json(found),
        })?;
        console::progress("");
        found.warnings.iter().for_each(|warning| console::progress(warning.for_terminal()));
        saved?;
        report::say_saved(out);
        Ok(found.exit)
    }
}

pub fn save(found: &Found, out: &Path) -> Result<()> {
    files::replace(&out.join(FOUND), &render::json(found))?;
    files::replace(&out.join(REPORT), &render::html::found(found))
}

/// Saves the summary and the page of one of a search's runs.
pub fn conclude(folder: &Path) -> Result<(Run, Summary)> {
    let (run, summary, saved) = report::conclude(folder)?;
    saved.map(|()| (run, summary))
}

impl StepFlags {
    fn settings(&self) -> Result<capacity::Settings> {
        let rate = |&rate: &f64| {
            Node::from_json("rate", &number(rate), &Origin::flag("--rate")).number(0.0001..=1e6)
        };
        let mut rates = self.rate.iter().map(rate).collect::<Result<Vec<_>>>()?;
        let mut concurrencies = self.concurrency.clone();
        rates.sort_by(f64::total_cmp);
        rates.dedup();
        concurrencies.sort_unstable();
        concurrencies.dedup();
        let sweep = match (rates.is_empty(), concurrencies.is_empty()) {
            (false, _) => Some(Sweep::Rates(rates)),
            (_, false) => Some(Sweep::Concurrencies(concurrencies)),
            _ => None,
        };
        let duration = Node::from_flag("--duration", &self.duration).duration()?;
        let think_time = self
            .think_time
            .as_ref()
            .map(|text| Node::from_flag("--think-time", text).duration_or_zero());
        Ok(capacity::Settings {
            sweep,
            limits: self.limit.clone(),
            duration,
            think_time: think_time.transpose()?,
        })
    }
}

impl DepthFlags {
    fn settings(&self) -> depth::Settings {
        let lengths = BTreeSet::from_iter(self.isl.iter().copied()).into_iter().collect();
        depth::Settings {
            lengths,
            limits: self.limit.clone(),
            concurrency: self.concurrency,
            rounds: self.rounds,
        }
    }
}

/// Passes a number that is not finite as text, because JSON would make it a null, which reads as a
/// missing key.
fn number(value: f64) -> serde_json::Value {
    if value.is_finite() { value.into() } else { value.to_string().into() }
}

/// Creates the output folder before any work is done, and returns whether it is new. Fails if the
/// folder is not empty.
pub fn claim(out: &Path) -> Result<bool> {
    let is_new = !out.exists();
    fs::create_dir_all(out).map_err(|cause| Error::unwritable(out, &cause))?;
    match fs::read_dir(out).is_ok_and(|mut entries| entries.next().is_some()) {
        true => Err(Error::input(format!("{} is not empty", out.display()))
            .help("a result is never overwritten: choose another folder with --out")),
        false => Ok(is_new),
    }
}
