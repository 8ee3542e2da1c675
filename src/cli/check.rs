//! `stormgauge check`

use std::path::PathBuf;
use std::time::Duration;

use serde_json::json;

use crate::error::Result;
use crate::input::written;
use crate::policy::Policy;
use crate::runner::Job;
use crate::schedule::PlannedPhase;
use crate::secrets::masked_url;
use crate::units::{self, counted};
use crate::workload::{Arrivals, Length, Load, Phase, Workload, load_tree};
use crate::{console, files, gate, quality, render};

#[derive(clap::Args)]
pub struct Args {
    workload: PathBuf,
    /// A policy file, or a built-in name such as backoff, stacked or one-owner
    #[arg(long, value_name = "POLICY")]
    policy: Option<PathBuf>,
    /// Print the plan as JSON
    #[arg(long)]
    json: bool,
}

pub fn execute(args: &Args) -> Result<()> {
    let job = Job::load(files::stem(&args.workload), Workload::read(load_tree(&args.workload)?)?)?;
    let policy =
        job.policy_under(args.policy.as_deref().map(Policy::load).transpose()?.as_ref())?;
    job.prompts.notes.iter().for_each(console::warning);
    if let Err(missing) = job.require_pin() {
        console::warning(missing);
    }
    let (workload, shortfalls) = (&job.workload, gate::shortfalls(&job, None));
    shortfalls.iter().for_each(|warning| console::progress(render::warning(warning)));
    if args.json {
        let plan = json!({
            "prompts": job.prompts.prompts.len(),
            "calls": calls(workload),
            "max_attempts": policy.most_attempts(&workload.classes),
            "max_executions": policy.most_executions(&workload.classes),
            "duration_s": length(workload).map(|length| length.as_secs_f64()),
            "prompts_sha256": job.prompts.sha256,
            "warnings": shortfalls,
            "workload": workload.resolved(),
            "policy": policy.resolved(),
        });
        return console::result(&format!("{plan:#}"));
    }

    let server = &workload.server;
    let started = server
        .is_started_by_us()
        .then(|| format!(", started with {}", server.masked_command().join(" ")));
    let deadline = workload
        .deadline
        .map_or("none, so timeliness and recovery are not judged".to_owned(), written);
    let mut facts = vec![
        ("Plan", outline(workload)),
        ("Server", masked_url(&server.url) + &started.unwrap_or_default()),
        ("Pin", workload.pin.as_ref().map_or("none".to_owned(), |path| path.display().to_string())),
        ("Prompts", units::count(job.prompts.prompts.len() as u64)),
        ("Deadline", deadline),
    ];
    facts.retain(|&(label, _)| label != "Deadline" || workload.classes[0].name.is_none());
    facts.extend(workload.classes.iter().filter_map(|class| {
        let deadline = class.deadline.map_or("none".to_owned(), written);
        let priority = json!(class.priority);
        let (name, priority) = (class.name.as_ref()?, priority.as_str()?);
        Some((
            "Class",
            format!(
                "{name}: {}% of calls, {priority}, deadline {deadline}, at most {} tokens",
                class.share, class.max_tokens
            ),
        ))
    }));
    facts.extend(render::policy(&policy, workload));
    facts.extend(
        workload
            .phases
            .iter()
            .map(|phase| ("Phase", format!("{}: {}", phase.name, describe(phase)))),
    );
    let expected = quality::expectations(workload, &job.prompts).iter().flatten().count() as u64;
    let judge = workload
        .quality
        .judge
        .as_ref()
        .map(|judge| format!("; judged by {}", judge.masked_command().join(" ")));
    if job.checks_sha256.is_some() {
        facts.push((
            "Quality",
            format!("an `expect` for {}{}", counted(expected, "prompt"), judge.unwrap_or_default()),
        ));
    }
    facts.extend(job.limits.iter().map(|limit| {
        (
            "Limit",
            format!("{}{}", limit.text, if limit.is_implied { " (added by the gate)" } else { "" }),
        )
    }));
    console::result(&render::labelled(&facts))
}

/// The size of a run, in one line.
pub fn outline(workload: &Workload) -> String {
    let repeats = workload.repeats;
    let content = match &workload.phases[..] {
        [only] => describe(only),
        phases => {
            counted(phases.len() as u64, "phase")
                + &calls(workload)
                    .map(|calls| format!(", {}", counted(calls, "call")))
                    .unwrap_or_default()
        }
    };
    let total = length(workload).filter(|length| !length.is_zero()).map(|length| {
        let whole_seconds =
            (length.as_secs_f64() * (repeats.cold + repeats.warm) as f64).ceil() as u64;
        format!("; {} of load in all", written(Duration::from_secs(whole_seconds)))
    });
    format!(
        "{} cold and {} warm repeats of {content}{}",
        repeats.cold,
        repeats.warm,
        total.unwrap_or_default()
    )
}

fn describe(phase: &Phase) -> String {
    let arrivals = if phase.arrivals == Arrivals::Even { "even" } else { "Poisson" };
    let load = match phase.load {
        Load::Rate(rate) => format!("{rate} calls/s ({arrivals})"),
        Load::Share(percent) => format!("{percent}% of capacity ({arrivals})"),
        Load::Burst(calls) => format!("{} at once", counted(calls, "call")),
        Load::Closed => format!("a closed loop of {}", phase.concurrency.unwrap_or(1)),
    };
    let length = match (phase.length, phase.load) {
        (Length::Duration(duration), _) => format!(" for {}", written(duration)),
        (Length::Calls(_), Load::Burst(_)) => String::new(),
        (Length::Calls(calls), _) => format!(" for {}", counted(calls, "call")),
    };
    let cap = phase.concurrency.filter(|_| phase.load != Load::Closed);
    format!(
        "{load}{length}{}",
        cap.map(|cap| format!(", at most {cap} in flight")).unwrap_or_default()
    )
}

/// In one repeat, where that does not depend on the server.
fn calls(workload: &Workload) -> Option<u64> {
    workload.phases.iter().map(|phase| PlannedPhase::calls_of(phase, None)).sum()
}

fn length(workload: &Workload) -> Option<Duration> {
    let of = |phase: &Phase| match phase.length {
        Length::Duration(duration) => Some(duration),
        Length::Calls(_) => PlannedPhase::new(phase, None)?.length(),
    };
    workload.phases.iter().map(of).sum()
}
