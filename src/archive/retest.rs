//! Checks each retest trigger, to tell whether a stored run still holds for today's setup.

use std::iter::successors;
use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use serde::Serialize;

use crate::analysis::Summary;
use crate::compare::{Difference, policy_differences};
use crate::config::{Class, Policy, TaskShape, Workload};
use crate::console::excerpt;
use crate::error::Result;
use crate::input::written_age;
use crate::pin::{Pin, split_label};
use crate::plan::Job;
use crate::record::Run;
use crate::schedule::PlannedPhase;
use crate::units::{count, figure};

/// Lists each trigger with the pin fields that it watches. A name that ends in a dot covers a whole
/// section.
const PINNED: [(&str, &[&str]); 8] = [
    ("model", &["model.name", "model.weights", "model.adapter", "model.quantisation"]),
    ("model_family", &["model.architecture"]),
    ("tokenizer", &["tokenizer."]),
    ("template", &["template."]),
    ("runtime", &["runtime."]),
    ("sampling", &["sampling."]),
    ("gpu", &["hardware.gpu"]),
    ("driver", &["hardware.driver"]),
];

const BY_ESTIMATE: &str = "tokens by estimate";

/// What is known about today's setup and traffic.
pub struct Present<'a> {
    pub time: DateTime<Utc>,
    /// This pin lacks the fields for which no source was given.
    pub pin: Pin,
    pub job: Option<&'a Job>,
    /// The demands come from recorded traffic, or from flags that describe it.
    pub demands: &'a [Demand],
    pub policy: Option<&'a Policy>,
    pub max_age: Option<Duration>,
}

#[derive(Default)]
pub struct Demand {
    /// Messages name this as the origin of the figures.
    pub source: &'static str,
    pub context_tokens: Option<f64>,
    /// This estimate covers the calls for which no server gave a token count.
    pub estimated_context_tokens: Option<f64>,
    pub concurrent_calls: Option<f64>,
    pub calls_per_s: Option<f64>,
}

#[derive(Serialize)]
pub struct Trigger {
    pub name: &'static str,
    pub state: TriggerState,
    /// Describes the conditions under which the run was tested.
    pub tested: String,
    /// Lists what differs now.
    pub fired: Vec<String>,
    /// Lists what could not be checked, and why.
    pub unchecked: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TriggerState {
    Fired,
    Holds,
    Unchecked,
}

impl Present<'_> {
    /// Returns a present of which only the time is known, for showing what a run was tested under.
    pub fn unknown(time: DateTime<Utc>) -> Self {
        Self { time, pin: Pin::default(), job: None, demands: &[], policy: None, max_age: None }
    }

    /// Returns the flag's age limit, or else the stricter of the run's and that of today's
    /// workload.
    fn age_limit(&self, run: &Run) -> Duration {
        let own = run.workload.max_age;
        self.max_age.unwrap_or(self.job.map_or(own, |job| job.workload.max_age.min(own)))
    }

    pub fn retest_by(&self, run: &Run) -> DateTime<Utc> {
        let limit = TimeDelta::from_std(self.age_limit(run)).unwrap_or_default();
        run.header.started_at.checked_add_signed(limit).unwrap_or(run.header.started_at)
    }
}

impl Demand {
    /// Takes the demand from a recording, counting every call whether it was served or not.
    pub fn recorded(Summary { tested, demand, .. }: &Summary) -> Self {
        Self {
            source: "the traffic",
            context_tokens: tested.context_tokens.map(|tokens| tokens as f64),
            estimated_context_tokens: demand.uncounted_context_tokens.map(|tokens| tokens as f64),
            concurrent_calls: demand.concurrent_calls.map(|calls| calls as f64),
            calls_per_s: demand.calls_per_s,
        }
    }
}

impl Trigger {
    fn new(name: &'static str, tested: String) -> Self {
        let state = TriggerState::Unchecked;
        Self { name, state, tested, fired: Vec::new(), unchecked: Vec::new() }
    }

    /// Records the result of one check. The trigger fires if any check found a change.
    fn check(&mut self, change: Option<String>) {
        self.fired.extend(change);
        self.state = if self.fired.is_empty() { TriggerState::Holds } else { TriggerState::Fired };
    }

    fn skip(&mut self, why: String) {
        self.unchecked.extend((!self.unchecked.contains(&why)).then_some(why));
    }

    /// Fires if `wanted`, which is asked for now, exceeds `tried`, the most that the run tested.
    fn check_size(&mut self, tried: Option<f64>, wanted: Option<f64>, source: &str, unit: &str) {
        let show = |size: f64| if size.fract() == 0.0 { count(size as u64) } else { figure(size) };
        match (tried, wanted) {
            (Some(tried), Some(wanted)) => self.check((wanted > tried * (1.0 + 1e-9)).then(|| {
                format!("{source} has {} {unit}, and {} were tried", show(wanted), show(tried))
            })),
            (None, Some(_)) => self.skip("the run does not tell how much was tried".to_owned()),
            (_, None) => {}
        }
    }

    fn or_needs(mut self, flags: &str) -> Self {
        if self.state == TriggerState::Unchecked && self.unchecked.is_empty() {
            self.skip(format!("give {flags}"));
        }
        self
    }
}

pub fn triggers(run: &Run, summary: &Summary, now: &Present) -> Result<Vec<Trigger>> {
    let of_pin = PINNED.map(|(name, fields)| pinned(name, fields, &run.header.pin, &now.pin));
    let of_load = [context, concurrency, rate].map(|trigger| trigger(run, summary, now));
    let of_load = of_load.into_iter().chain(faults(run, now));
    Ok(of_pin.into_iter().chain(of_load).chain([policy(run, now.policy)?, age(run, now)]).collect())
}

/// Fires if today's workload has a fault that is harsher than any that the run went through.
/// Returns `None` if neither has a fault.
fn faults(run: &Run, now: &Present) -> Option<Trigger> {
    let tested = &run.workload.faults;
    let wanted = now.job.map(|job| &job.workload.faults);
    if tested.is_empty() && wanted.is_none_or(Vec::is_empty) {
        return None;
    }
    let words: Vec<_> = tested.iter().map(ToString::to_string).collect();
    let mut trigger =
        Trigger::new("faults", if words.is_empty() { "none".to_owned() } else { words.join("; ") });
    if let Some(job) = now.job {
        trigger.check(None);
        // A stored workload has its times scaled already, and so has today's.
        let scale = run.header.time_scale / job.workload.time_scale;
        for fault in job.workload.faults.iter().map(|fault| fault.scaled(scale)) {
            let is_new = !tested.iter().any(|tried| tried.covers(&fault));
            trigger.check(
                is_new.then(|| format!("the workload has {fault}, and nothing as harsh was tried")),
            );
        }
    }
    Some(trigger.or_needs("--workload"))
}

fn pinned(name: &'static str, watched: &[&str], then: &Pin, now: &Pin) -> Trigger {
    let is_watched =
        |field: &str| watched.iter().any(|start| split_label(field).1.starts_with(start));
    let fields: Vec<_> = then.fields().filter(|(field, _)| is_watched(field)).collect();
    let short = |field: &dyn ToString| {
        let text = field.to_string();
        excerpt(&text, if text.starts_with("sha256:") { 19 } else { 80 })
    };
    let known = fields.iter().filter(|(_, field)| field.value().is_some());
    let is_shown = |field: &str| {
        split_label(field).0.is_none()
            && (name != "sampling"
                || field.ends_with("temperature")
                || field.ends_with("max_tokens"))
    };
    let tested = known.filter(|(field, _)| is_shown(field)).map(|(field, value)| {
        format!("{} {}", field.rsplit('.').next().unwrap_or(field), short(value))
    });
    let tested = Some(tested.collect::<Vec<_>>().join(", ")).filter(|words| !words.is_empty());
    let mut trigger = Trigger::new(name, tested.unwrap_or("unknown".to_owned()));
    for (field, before) in fields {
        match (before.value(), now.get(&field)) {
            (_, None) if let (Some(label), _) = split_label(&field) => trigger
                .skip(format!("{} was not asked; give --workload and --url", excerpt(label, 60))),
            (None, _) => trigger.skip(format!("in the run, {field} was {before}")),
            (_, None) if name == "sampling" && !field.ends_with("server_defaults") => {
                trigger.skip("give --workload".to_owned())
            }
            (_, None) => trigger.skip("give --url".to_owned()),
            (_, Some(after)) if after.value().is_none() => {
                trigger.skip(format!("{field} is now {after}"))
            }
            (_, Some(after)) => {
                let change = || format!("{field} was {}, and is {}", short(before), short(after));
                trigger.check((!before.agrees_with(after)).then(change));
            }
        }
    }
    trigger
}

fn context(run: &Run, summary: &Summary, now: &Present) -> Trigger {
    let tested = &summary.tested;
    let words = tested.context_tokens.map_or("unknown".to_owned(), |tokens| {
        format!("up to {} tokens, prompt and answer", count(tokens))
    });
    let mut trigger = Trigger::new("context", words);
    let counted = tested.context_tokens.map(|tokens| tokens as f64);
    // Estimates are compared only with estimates, so that their bias cancels.
    let estimated = tested.estimated_context_tokens.map(|tokens| tokens as f64);
    for demand in now.demands {
        trigger.check_size(counted, demand.context_tokens, demand.source, "tokens");
        trigger.check_size(estimated, demand.estimated_context_tokens, demand.source, BY_ESTIMATE);
    }
    if let Some(job) = now.job {
        let (set, classes) = (&job.prompts, &job.workload.classes);
        let traced = &set.prompts[set.traced.first..][..set.traced.size];
        let all = set.by_class().zip(classes).chain([(traced, &classes[0])]);
        let lengths = all.flat_map(|(prompts, class)| {
            // A conversation's last turn carries all earlier turns, so their tokens add up.
            prompts.iter().map(|first| {
                let turns = successors(Some(first), |turn| set.prompts.get(turn.next_turn()?));
                turns
                    .map(|turn| turn.tokens_after(turn.max_tokens().unwrap_or(class.max_tokens)))
                    .sum::<u64>()
            })
        });
        let longest = lengths.max().map(|tokens| tokens as f64);
        let mut classes = job.workload.classes.iter().zip(&run.workload.classes);
        let is_unchanged = job.prompts.sha256 == run.header.prompts.sha256
            && classes.all(|(now, then)| now.max_tokens <= then.max_tokens);
        let failed = summary.demand.uncounted_context_tokens.map(|tokens| tokens as f64);
        // Repeating the same run would not help, so this is reported as unchecked and does not
        // fire.
        if is_unchanged && longest > estimated && failed <= estimated {
            trigger.skip("the run was too short to send the workload's longest prompt".to_owned());
        } else {
            trigger.check_size(estimated, longest, "the workload", BY_ESTIMATE);
        }
    }
    trigger.or_needs("--workload, --traffic or --context")
}

fn concurrency(run: &Run, Summary { tested, complete, .. }: &Summary, now: &Present) -> Trigger {
    let tried = tested.concurrent_calls.map(|calls| calls as f64);
    let words = tested
        .concurrent_calls
        .map_or("unknown".to_owned(), |calls| format!("up to {} calls at once", count(calls)));
    let mut trigger = Trigger::new("concurrency", words);
    for demand in now.demands {
        trigger.check_size(tried, demand.concurrent_calls, demand.source, "calls at once");
    }
    match now.job.map(|job| &job.workload) {
        Some(workload) if *complete && has_same_load(run, workload) => trigger.check(None),
        Some(workload) => {
            let fans = workload.classes.iter().filter_map(|class| match class.task_shape {
                TaskShape::FanOut { calls: [_, most], .. } => Some(most),
                _ => None,
            });
            let tasks = workload.phases.iter().filter_map(|phase| phase.calls_at_once()).max();
            let at_once = [tasks, fans.max()].into_iter().flatten().reduce(u64::saturating_mul);
            let wanted = at_once.map(|calls| calls as f64);
            trigger.check_size(tried, wanted, "the workload", "calls at once");
        }
        None => {}
    }
    trigger.or_needs("--traffic, --users, or a --workload with a burst or a closed loop")
}

fn has_same_load(run: &Run, now: &Workload) -> bool {
    let shape = |class: &Class| (class.task_shape.conversation(), class.task_shape.fan_out());
    now.phases == run.workload.phases
        && now.classes.iter().map(shape).eq(run.workload.classes.iter().map(shape))
}

fn rate(run: &Run, Summary { tested, complete, .. }: &Summary, now: &Present) -> Trigger {
    let words = tested
        .calls_per_s
        .map_or("unknown".to_owned(), |rate| format!("up to {} calls/s", figure(rate)));
    let mut trigger = Trigger::new("rate", words);
    for demand in now.demands {
        trigger.check_size(tested.calls_per_s, demand.calls_per_s, demand.source, "calls/s");
    }
    let capacity = run.header.capacity.map(|capacity| capacity.calls_per_s);
    let is_unchanged = |job: &&Job| *complete && has_same_load(run, &job.workload);
    if now.job.filter(is_unchanged).is_some() && tested.calls_per_s.is_some() {
        trigger.check(None);
    }
    let changed = now.job.filter(|job| !is_unchanged(job));
    for phase in changed.iter().flat_map(|job| &job.workload.phases) {
        let source = format!("the workload's phase {}", phase.name);
        match PlannedPhase::new(phase, capacity) {
            Some(plan) => {
                trigger.check_size(tested.calls_per_s, plan.peak_rate(), &source, "calls/s")
            }
            None => trigger.skip(
                "the workload gives a share of capacity, which the run did not measure".to_owned(),
            ),
        }
    }
    trigger.or_needs("--traffic, --rate, or a --workload with a rate")
}

fn policy(run: &Run, now: Option<&Policy>) -> Result<Trigger> {
    let mut trigger = Trigger::new("policy", run.policy.name.clone());
    if let Some(now) = now {
        let changes = policy_differences(run, &now.for_workload(&run.workload)?);
        trigger.check(None);
        for Difference { name, baseline, candidate, .. } in changes {
            trigger.check(Some(format!("{name} was {baseline}, and is {candidate}")));
        }
    }
    Ok(trigger.or_needs("--policy, or a --workload that names one"))
}

fn age(run: &Run, now: &Present) -> Trigger {
    let (started, limit) = (run.header.started_at, now.age_limit(run));
    let dates = [started, now.retest_by(run)].map(|time| time.date_naive());
    let mut trigger = Trigger::new("age", format!("run on {}, good until {}", dates[0], dates[1]));
    let age = (now.time - started).to_std().unwrap_or_default();
    let seconds = age.as_secs();
    let shown = if seconds > 86_400 { seconds / 86_400 * 86_400 } else { seconds };
    trigger.check((age > limit).then(|| {
        let [shown, limit] = [Duration::from_secs(shown), limit].map(written_age);
        format!("the run is over {shown} old, and the limit is {limit}")
    }));
    trigger
}
