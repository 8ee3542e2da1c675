//! One answer from a server's address: its speed, its capacity, what tips it over, and the cure.
//!
//! A checkup has no engine of its own. It sizes a few runs, a fit and three searches to the server
//! and to the time that is left, and sums up what they found.

mod confirmation;
mod findings;
mod measurement;
mod prediction;
#[cfg(test)]
mod tests;
mod verdict;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use findings::{
    Alone, Checkup, Cure, Limit, OverloadTest, RealStorm, SimulatedStorm, Speed, TippingPoint,
    Users,
};

use crate::analysis::Summary;
use crate::config::{Policy, RetryRule, Workload, toml_text};
use crate::error::{Error, Exit, Result};
use crate::find::{Entry, Found, POLICY_FILE, SearchContext};
use crate::input::Node;
use crate::os::Interrupt;
use crate::plan::{Job, Preparation};
use crate::prompts::PromptSet;
use crate::record::Run;
use crate::sim::ServerProfile;
use crate::terms::{Warning, WarningCode};
use crate::units::about;
use crate::{console, files};

pub const PIN_FILE: &str = "pin.toml";
pub const SERVER_FILE: &str = "server.toml";
const WORKLOAD_FILE: &str = "workload.toml";
const CLIENTS_FILE: &str = "clients.toml";
const ONE_WARM_REPEAT: &str = "repeats = { cold = 0, warm = 1 }";
/// With answers of uneven length, this many calls give the capacity to about 5%.
const CAPACITY_CALLS: u64 = 100;
/// This much of the budget is kept for writing the results.
const RESERVED_SHARE: f64 = 0.01;

/// What the user asked for.
pub struct Request {
    /// This is `[server]` as the flags give it, with the secrets that `tables` leaves out.
    pub server: Node,
    /// These are a workload's tables of the server, the sampling and the prompts, as TOML.
    pub tables: String,
    /// The prompts are read only once, because a large file would use up the budget.
    pub prompts: Arc<PromptSet>,
    pub clients: Policy,
    pub deadline: Option<Duration>,
    /// The usual load, in percent of the capacity.
    pub load_pct: f64,
    pub think_time: Duration,
    pub began: Instant,
    pub budget: Duration,
    pub out: PathBuf,
    pub savers: Savers,
}

/// These write each part's files as its own command does.
pub struct Savers {
    pub run: fn(&Path) -> Result<(Run, Summary)>,
    pub search: fn(&Found, &Path) -> Result<()>,
    pub fit: fn(&crate::fit::Fit, &Path) -> Result<()>,
}

/// A checkup in progress.
struct Examiner<'a> {
    request: &'a Request,
    /// It also fires at the end of the budget.
    interrupt: &'a Interrupt,
    found: &'a mut Checkup,
    preparation: Preparation,
    has_died: bool,
    /// This completes "while it was".
    activity: &'static str,
}

/// Fills in `found` step by step, so that it holds what is known even if this fails.
pub async fn examine(request: &Request, found: &mut Checkup, interrupt: &Interrupt) -> Result<()> {
    let interrupt = &interrupt.or_at(Some(request.end()));
    let mut examiner = Examiner {
        request,
        interrupt,
        found,
        preparation: Preparation::default(),
        has_died: false,
        activity: "starting",
    };
    let ended = examiner.take_steps().await;
    let activity = examiner.activity;
    let ended = ended.map_err(|error| match error.exit {
        Exit::Inconclusive if Instant::now() >= request.end() => Error::new(
            Exit::Inconclusive,
            format!(
                "the budget of {} ran out while stormgauge was {activity}",
                about(request.budget)
            ),
        )
        .help("give a longer --budget, or shorter answers with --max-tokens"),
        _ => error,
    });
    found.conclude(ended.as_ref().err(), request.began.elapsed());
    // The confirmation is only for the time that is left, so the answer stands without it.
    ended.or_else(|error| {
        if found.complete && error.exit == Exit::Inconclusive { Ok(()) } else { Err(error) }
    })
}

impl Request {
    /// Returns the shortest time after which one of the clients gives up on a silent server.
    pub fn timeout(&self) -> Option<Duration> {
        self.clients.layers.iter().filter_map(RetryRule::patience).min()
    }

    pub fn end(&self) -> Instant {
        self.began + self.budget.mul_f64(1.0 - RESERVED_SHARE)
    }
}

impl<'a> Examiner<'a> {
    async fn take_steps(&mut self) -> Result<()> {
        let clients = toml_text::policy_file(&self.request.clients);
        // The search for a cure overwrites the second file.
        for name in [CLIENTS_FILE, POLICY_FILE] {
            files::replace(&self.request.out.join(name), &clients)?;
        }
        self.measure_speed().await?;
        let capacity = self.measure_capacity().await?;
        let fit = self.fit(capacity).await?;
        let profile = self.test_fit(fit, capacity).await?;
        let (storm, trigger) = self.predict(&profile, capacity).await?;
        self.confirm(&profile, capacity, storm, trigger).await
    }

    fn begin(&mut self, activity: &'static str) {
        self.activity = activity;
        let (spent, budget) =
            (self.request.began.elapsed().as_secs(), self.request.budget.as_secs());
        console::progress(format_args!("\n[{spent} s of {budget}] Now {activity}"));
    }

    fn left(&self) -> Duration {
        self.request.end().saturating_duration_since(Instant::now())
    }

    /// Reads a workload's text as if it stood in the checkup's folder.
    fn tree(&self, text: &str) -> Result<Node> {
        let mut tree = Node::from_toml(text, &self.request.out.join(WORKLOAD_FILE))?;
        tree.put(&[], self.request.server.clone());
        Ok(tree)
    }

    /// Returns a workload with these top-level keys, on the user's server and prompts.
    fn workload_text(&self, keys: &str) -> String {
        format!("pin = '{PIN_FILE}'\n{keys}\n{}", self.request.tables)
    }

    fn job(&self, name: &str, text: &str) -> Result<Job> {
        let workload = Workload::read(self.tree(text)?)?;
        let job = Job::of(name.to_owned(), self.request.prompts.clone(), workload)?;
        Ok(Job { preparation: self.preparation, ..job })
    }

    /// Makes the context of a search that keeps its files in `out`.
    fn context(
        &self,
        name: &str,
        text: &str,
        profile: Option<&ServerProfile>,
        out: PathBuf,
    ) -> Result<SearchContext<'a>> {
        Ok(SearchContext {
            name: name.to_owned(),
            tree: self.tree(text)?,
            workload_path: None,
            prompts: Some(self.request.prompts.clone()),
            policy: None,
            profile: profile.cloned(),
            confirms: false,
            repeats: 1,
            allow_drift: false,
            out,
            interrupt: self.interrupt,
            conclude: self.request.savers.run,
            warnings: Vec::new(),
        })
    }

    /// Makes one run in the folder `name`, on the real server unless there is a `profile`.
    async fn run(
        &mut self,
        name: &str,
        text: &str,
        policy: Option<&Policy>,
        profile: Option<&ServerProfile>,
    ) -> Result<(Run, Summary)> {
        let job = self.job(name, text)?;
        let entry = Entry { name: name.to_owned(), policy: job.policy_under(policy)?, job };
        let mut context = self.context(name, text, None, self.request.out.clone())?;
        // Without its range, a simulated run is made once and not three times.
        let simulation = profile.map(|profile| profile.slowed(1.0));
        let (run, summary) = context.run(vec![entry], simulation).await?.remove(0);
        if profile.is_some() {
            return Ok((run, summary));
        }
        (self.preparation.is_warm, self.has_died) = (true, !summary.complete);
        self.found.simulated |= summary.simulated;
        self.warn(context.warnings);
        self.warn(summary.warning(WarningCode::CapacityErrors).cloned());
        match summary.complete {
            true => Ok((run, summary)),
            false => Err(Error::failed(format!("the server died while stormgauge was {}", self.activity))
                .help(format!(
                    "read the server's log, since real load would end it too; {} has the calls up to then",
                    run.folder.display()
                ))),
        }
    }

    /// Keeps the first warning of each kind, unless it is about a choice that was made on purpose.
    fn warn(&mut self, warnings: impl IntoIterator<Item = Warning>) {
        use WarningCode::{NotFitted, QuickStorm, ServerDied, ShortStormAnswers, StormTooSmall};
        for warning in warnings {
            let is_known = self.found.warnings.iter().any(|known| known.code == warning.code);
            if !is_known
                && ![NotFitted, QuickStorm, ServerDied, ShortStormAnswers, StormTooSmall]
                    .contains(&warning.code)
            {
                self.found.warnings.push(warning);
            }
        }
    }
}
