//! `stormgauge check`

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::json;

use crate::config::{
    Arrivals, Class, Length, Load, Phase, Policy, PromptSource, TaskShape, Workload, load_tree,
};
use crate::error::Result;
use crate::input::written;
use crate::plan::Job;
use crate::prompts::Part;
use crate::schedule::PlannedPhase;
use crate::secrets::masked_url;
use crate::units::{self, counted};
use crate::{console, files, judge, plan, render};

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// A workload file, or a built-in name such as storm
    workload: PathBuf,
    /// A policy file, a built-in name such as stacked or one-owner, or a client such as litellm
    #[arg(long, value_name = "POLICY")]
    policy: Option<PathBuf>,
    /// Print the plan as JSON
    #[arg(long)]
    json: bool,
}

const AFTER_HELP: &str = "\
Examples:
  stormgauge check storm --policy stacked
  stormgauge check chat --json";

pub fn execute(args: &Args) -> Result<()> {
    let job =
        Job::survey(files::stem(&args.workload), Workload::read(load_tree(&args.workload)?)?)?;
    let policy =
        job.policy_under(args.policy.as_deref().map(Policy::load).transpose()?.as_ref())?;
    job.prompts.notes.iter().for_each(console::warning);
    job.prompts.windows.iter().flat_map(|window| &window.changes).for_each(console::warning);
    if let Err(missing) = job.require_pin() {
        console::warning(missing);
    }
    let (workload, shortfalls) = (&job.workload, plan::shortfalls(&job, None));
    shortfalls.iter().for_each(|warning| console::progress(warning.for_terminal()));
    if args.json {
        let plan = json!({
            "prompts": records(&job),
            "calls": calls(&job),
            "traces": job.prompts.windows,
            "max_attempts": policy.most_attempts(&workload.classes),
            "max_executions": policy.most_executions(&workload.classes),
            "duration_s": length(workload).map(|length| length.as_secs_f64()),
            "calibration_limit_s": calibration(&job).map(|limit| limit.as_secs_f64()),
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
        ("Plan", outline(&job, 1)),
        ("Server", masked_url(&server.url) + &started.unwrap_or_default()),
        ("Pin", workload.pin.as_ref().map_or("none".to_owned(), |path| path.display().to_string())),
        ("Prompts", units::count(records(&job))),
        ("Deadline", deadline),
    ];
    facts.retain(|&(label, _)| label != "Deadline" || workload.classes[0].name.is_none());
    let classes = || workload.classes.iter();
    facts.extend(classes().filter_map(|class| Some(("Class", describe_class(class)?))));
    facts.extend(classes().filter_map(|class| Some(("Tasks", describe_task_shape(class)?))));
    facts.extend(render::policy(&policy, workload));
    for phase in &workload.phases {
        facts.push(("Phase", format!("{}: {}", phase.name, describe(phase))));
    }
    facts.extend(workload.faults.iter().map(|fault| ("Fault", fault.to_string())));
    if job.checks_sha256.is_some() {
        let expected = judge::expectations(workload, &job.prompts).iter().flatten().count() as u64;
        let command = workload.quality.judge.as_ref().map(|judge| judge.masked_command().join(" "));
        let judged = command.map(|command| format!("; judged by {command}")).unwrap_or_default();
        facts.push(("Quality", format!("an `expect` for {}{judged}", counted(expected, "prompt"))));
    }
    for limit in &job.limits {
        let remark = if limit.is_implied { " (added by the gate)" } else { "" };
        facts.push(("Limit", format!("{}{remark}", limit.text)));
    }
    console::result(&render::labelled(&facts))
}

/// Describes the size of a run in one line.
pub fn outline(job: &Job, policies: usize) -> String {
    let (workload, repeats) = (&job.workload, job.workload.repeats);
    let content = match &workload.phases[..] {
        [only] => describe(only),
        phases => {
            let calls = calls(job).map(|calls| format!(", {}", counted(calls, "call")));
            counted(phases.len() as u64, "phase") + &calls.unwrap_or_default()
        }
    };
    let total = length(workload).filter(|length| !length.is_zero()).map(|length| {
        let whole_seconds =
            (length.as_secs_f64() * (repeats.cold + repeats.warm) as f64).ceil() as u64;
        let when =
            if workload.quick { "it stops once its verdict is clear, or else after " } else { "" };
        let length = format!("{when}{}", written(Duration::from_secs(whole_seconds)));
        match policies {
            0 | 1 => format!("; {length} of load in all"),
            _ => format!("; {length} of load for each of {policies} policies"),
        }
    });
    let total = total.unwrap_or_default();
    let first = calibration(job).map(|limit| {
        format!(
            "; before that, {} to {} to measure capacity",
            written(workload.calibration),
            written(limit)
        )
    });
    let first = first.unwrap_or_default();
    format!("{} cold and {} warm repeats of {content}{total}{first}", repeats.cold, repeats.warm)
}

/// Returns how long calibration may take, if the job needs it.
fn calibration(job: &Job) -> Option<Duration> {
    (job.workload.needs_capacity() && job.like.is_none()).then(|| job.workload.calibration_limit())
}

fn describe(phase: &Phase) -> String {
    let arrivals = match (phase.arrivals, phase.burstiness) {
        (Arrivals::Even, _) => "even".to_owned(),
        (Arrivals::Poisson, None) => "Poisson".to_owned(),
        (Arrivals::Poisson, Some(shape)) => format!("burstiness {shape}"),
    };
    let ramp = |unit| phase.ramp_to.map(|end| format!(" to {end}{unit}")).unwrap_or_default();
    let task = if phase.calls_per_task == 1.0 { "call" } else { "task" };
    let load = match phase.load {
        Load::Rate(rate) => format!("{rate}{} calls/s ({arrivals})", ramp("")),
        Load::Share(percent) => format!("{percent}%{} of capacity ({arrivals})", ramp("%")),
        Load::Burst(tasks) => format!("{} at once", counted(tasks, task)),
        Load::Closed => format!("a closed loop of {}", phase.concurrency.unwrap_or(1)),
        Load::Trace => String::new(),
    };
    let what = match (&phase.trace, phase.length, phase.load) {
        (Some(trace), ..) => format!(
            "{} of {} over {}, from {} at speed {}{}",
            counted(trace.replay.calls, "call"),
            trace.path.display(),
            units::time(trace.replay.length),
            written(trace.from),
            trace.speed,
            if load.is_empty() { load } else { format!(", and on top {load}") }
        ),
        (_, Length::Duration(duration), _) => format!("{load} for {}", written(duration)),
        (_, Length::Calls(_), Load::Burst(_)) => load,
        (_, Length::Calls(calls), _) => format!("{load} for {}", counted(calls, "call")),
    };
    let cap = phase.concurrency.filter(|_| phase.load != Load::Closed);
    what + &cap.map(|cap| format!(", at most {cap} in flight")).unwrap_or_default()
}

fn describe_class(class: &Class) -> Option<String> {
    let Class { share, max_tokens, .. } = class;
    let deadline = class.deadline.map_or("none".to_owned(), written);
    let priority = json!(class.priority);
    let (name, priority) = (class.name.as_ref()?, priority.as_str()?);
    Some(format!(
        "{name}: {share}% of calls, {priority}, deadline {deadline}, at most {max_tokens} tokens"
    ))
}

fn describe_task_shape(class: &Class) -> Option<String> {
    let range = |[least, most]: [String; 2]| {
        if least == most { least } else { format!("{least} to {most}") }
    };
    let words = match class.task_shape {
        TaskShape::OneCall => return None,
        TaskShape::Conversation { think_time, mean_turns, .. } => format!(
            "conversations of {} turns on average, with {} to think",
            units::figure(mean_turns),
            range(think_time.map(written))
        ),
        TaskShape::FanOut { calls, gap } => {
            format!("fan-outs of {} calls, {} apart", range(calls.map(units::count)), written(gap))
        }
    };
    Some(class.name.as_ref().map(|name| format!("{name}: ")).unwrap_or_default() + &words)
}

/// Counts the prompts or, if all of them come from traces, the rows of the longest trace.
fn records(job: &Job) -> u64 {
    match job.workload.classes.iter().all(|class| matches!(class.prompts, PromptSource::Traces)) {
        true => job.prompts.windows.iter().map(|window| window.rows).max().unwrap_or(0),
        false => job.prompts.count() as u64,
    }
}

/// Counts the calls in one repeat. Returns `None` if the count depends on the server or on chance.
fn calls(job: &Job) -> Option<u64> {
    let workload = &job.workload;
    let is_cut = matches!(workload.phases.last()?.length, Length::Duration(_));
    let size = |(class, part): (&Class, &Part)| match class.task_shape {
        TaskShape::OneCall => Some(1),
        TaskShape::FanOut { calls: [least, most], .. } => (least == most).then_some(least),
        TaskShape::Conversation { .. } => {
            (!is_cut && part.turns == part.most_turns * part.size as u64).then_some(part.most_turns)
        }
    };
    let sizes: BTreeSet<_> =
        workload.classes.iter().zip(&job.prompts.parts).map(size).collect::<Option<_>>()?;
    let calls = workload.phases.iter().map(|phase| PlannedPhase::calls_of(phase, None));
    calls.sum::<Option<u64>>().filter(|_| sizes.len() == 1)
}

fn length(workload: &Workload) -> Option<Duration> {
    let of = |phase: &Phase| match (&phase.trace, phase.length) {
        (Some(trace), _) => Some(trace.replay.length),
        (_, Length::Duration(duration)) => Some(duration),
        (_, Length::Calls(_)) => PlannedPhase::new(phase, None)?.length(),
    };
    workload.phases.iter().map(of).sum()
}
