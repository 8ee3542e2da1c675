//! Finds what differs between two runs, and which differences rule out comparing them.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};

use crate::analysis::{Figure, Measure, Measured};
use crate::config::{GatewayRule, Load, Phase, Policy, RetryRule, Workload};
use crate::console::excerpt;
use crate::input::scale_times;
use crate::pin::Field;
use crate::record::{GpuInfo, Run};
use crate::units::figure;

pub const APART: &str = "the runs did not take turns, so a change in the machine's speed between them would look like an effect of your change";
/// Imported runs can be compared if their rates, and their prompts' lengths, lie within this ratio.
const SAME_IMPORTED_LOAD: f64 = 1.05;
const SET: &str = "set";
const NOT_SET: &str = "not set";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DifferenceKind {
    Policy,
    Pin,
    Workload,
    Machine,
    Simulation,
}

#[derive(Serialize)]
pub struct Difference {
    pub kind: DifferenceKind,
    pub name: String,
    pub baseline: String,
    pub candidate: String,
}

impl Difference {
    /// Returns whether the difference lies outside the policy and could have moved the figures.
    pub fn confounds(&self) -> bool {
        let only_judges = self.kind == DifferenceKind::Workload
            && ["gate.", "retest."].iter().any(|table| self.name.starts_with(table));
        self.kind != DifferenceKind::Policy && !only_judges
    }
}

/// Joins the names of the confounding differences, or returns `None` if there are none.
pub fn confounders(differences: &[Difference]) -> Option<String> {
    let found = differences.iter().filter(|one| one.confounds());
    let names: Vec<_> = found.map(|one| one.name.as_str()).collect();
    (!names.is_empty()).then(|| names.join(", "))
}

/// A reason why two runs did not do the same work.
pub struct Mismatch {
    pub kind: DifferenceKind,
    pub words: String,
    /// The repeats can still be paired, for a user who wants to measure this very difference.
    pub is_paired: bool,
}

type Settings = Vec<(String, String)>;
type Part = (DifferenceKind, fn(&Run) -> Settings);

pub fn differences(baseline: &Run, candidate: &Run) -> Vec<Difference> {
    let parts: [Part; 5] = [
        (DifferenceKind::Policy, |run| policy_settings(&run.policy)),
        (DifferenceKind::Pin, pin_settings),
        (DifferenceKind::Workload, workload_settings),
        (DifferenceKind::Machine, machine_settings),
        (DifferenceKind::Simulation, |run| flattened("simulation", &json!(run.header.simulation))),
    ];
    let of_kind = |(kind, settings): Part| {
        differing(kind, settings(baseline), settings(candidate), candidate.header.time_scale)
    };
    let (before, after) = (&baseline.header.pin, &candidate.header.pin);
    // Pins can spell the same fact differently, as an older one does, or one of another server.
    let is_real =
        |one: &Difference| one.kind != DifferenceKind::Pin || before.differs_on(&one.name, after);
    parts.into_iter().flat_map(of_kind).filter(is_real).collect()
}

/// Compares a run's policy with `now`. Names and reasons are ignored, as they change no behaviour.
pub fn policy_differences(run: &Run, now: &Policy) -> Vec<Difference> {
    let [before, after] = [&run.policy, now].map(policy_settings);
    differing(DifferenceKind::Policy, before, after, run.header.time_scale)
}

fn differing(
    kind: DifferenceKind,
    before: Settings,
    after: Settings,
    time_scale: f64,
) -> Vec<Difference> {
    let maps = [&before, &after].map(|side| side.iter().cloned().collect::<BTreeMap<_, _>>());
    let names = before.iter().chain(after.iter().filter(|(name, _)| !maps[0].contains_key(name)));
    let mut found: Vec<Difference> = Vec::new();
    for (name, _) in names {
        let mut values = maps.each_ref().map(|side| side.get(name).map_or(NOT_SET, String::as_str));
        // A table that only one side has is reported once, and not key by key.
        let is_told = found
            .iter()
            .any(|table| name.strip_prefix(&table.name).is_some_and(|rest| rest.starts_with('.')));
        if values[0] == values[1] || is_told {
            continue;
        }
        let contents = [&before, &after].map(|side| content(name, side, time_scale));
        for (value, content) in values.iter_mut().zip(&contents).filter(|pair| !pair.1.is_empty()) {
            *value = content;
        }
        let [baseline, candidate] = values.map(|value| excerpt(value, 300));
        found.push(Difference { kind, name: name.clone(), baseline, candidate });
    }
    found
}

/// Lists the settings in a table, leaving out the defaults of a retry layer or a gateway.
fn content(table: &str, settings: &Settings, time_scale: f64) -> String {
    let tables = [json!(RetryRule::default()), json!(GatewayRule::default())];
    let defaults = tables.map(|table| flattened("", &scale_times(table, time_scale))).concat();
    let within = settings.iter().filter_map(|(name, value)| {
        Some((name.strip_prefix(table)?.strip_prefix('.')?.to_owned(), value.clone()))
    });
    let chosen = within.filter(|one| {
        one.0 != "name" && one.1 != SET && one.1 != "false" && !defaults.contains(one)
    });
    chosen.map(|(key, value)| format!("{key} = {value}")).collect::<Vec<_>>().join(", ")
}

/// Lists every table and value under its dotted path. A table in an array is keyed by its name.
fn flattened(path: &str, value: &Value) -> Settings {
    let within = |key: &str, value: &Value| {
        flattened(format!("{path}.{key}").trim_start_matches('.'), value)
    };
    match value {
        Value::Null => Vec::new(),
        Value::Object(fields) => {
            let inner = fields.iter().flat_map(|(key, value)| within(key, value));
            [(path.to_owned(), SET.to_owned())].into_iter().chain(inner).collect()
        }
        Value::Array(items) if items.iter().all(|item| item["name"].is_string()) => items
            .iter()
            .flat_map(|item| within(item["name"].as_str().unwrap_or_default(), item))
            .collect(),
        Value::String(text) => vec![(path.to_owned(), text.clone())],
        other => vec![(path.to_owned(), other.to_string())],
    }
}

fn policy_settings(policy: &Policy) -> Settings {
    let mut resolved = policy.resolved();
    resolved["reason"].take();
    let order =
        policy.layers.iter().map(|layer| layer.name.as_str()).collect::<Vec<_>>().join(" > ");
    [vec![("layers".to_owned(), order)], flattened("", &resolved)].concat()
}

fn pin_settings(run: &Run) -> Settings {
    let shown = |(name, field): (String, &Field)| {
        (name, field.value().map_or("unknown".to_owned(), |_| field.to_string()))
    };
    run.header.pin.fields().map(shown).collect()
}

fn workload_settings(run: &Run) -> Settings {
    let (mut resolved, header) = (run.workload.resolved(), &run.header);
    // The pin already covers these settings.
    for key in ["sampling", "declared"] {
        resolved[key].take();
    }
    let faults: Vec<_> = run.workload.faults.iter().map(ToString::to_string).collect();
    resolved["fault"] = (!faults.is_empty()).then(|| faults.join("; ")).into();
    let short = |hash: &String| hash.chars().take(12).collect::<String>();
    resolved["prompts"]["content"] =
        header.imported.is_none().then(|| short(&header.prompts.sha256)).into();
    resolved["quality"]["checks"] = header.checks_sha256.as_ref().map(short).into();
    resolved["capacity"] =
        header.capacity.map(|capacity| format!("{} calls/s", figure(capacity.calls_per_s))).into();
    resolved["time_scale"] = header.time_scale.into();
    // Paths are ignored, because the hashes above and the pin cover the files' contents.
    let is_path = |name: &str| {
        let paths =
            ["pin", "server.ca_file", "server.directory", "server.recording", "server.weights"];
        paths.contains(&name)
            || ["prompts.file", "prompts.tokenizer", ".trace"].iter().any(|end| name.ends_with(end))
            || name == "quality.judge_directory"
    };
    flattened("", &resolved).into_iter().filter(|(name, _)| !is_path(name)).collect()
}

fn machine_settings(run: &Run) -> Settings {
    let mut machine = json!(run.header.machine);
    let label = |gpu: &GpuInfo| format!("{} {}", gpu.name, gpu.uuid.as_deref().unwrap_or_default());
    machine["gpus"] = run.header.machine.gpus.iter().map(label).collect();
    machine["stormgauge"] = run.header.stormgauge.as_str().into();
    flattened("", &machine)
}

pub fn mismatches(baseline: &Run, candidate: &Run) -> Vec<Mismatch> {
    let (before, after) = (&baseline.workload, &candidate.workload);
    let names = |workload: &Workload| {
        let phases: Vec<_> = workload.phases.iter().map(|phase| phase.name.clone()).collect();
        (phases, workload.classes.iter().map(|class| class.name.clone()).collect::<Vec<_>>())
    };
    let caching = |workload: &Workload| (workload.prompts.reuse, workload.prompts.shared_prefix);
    let is_same_load = (baseline.header.schedule_sha256 == candidate.header.schedule_sha256
        || are_imports_of_one_load(baseline, candidate))
        && names(before) == names(after);
    let mut found = Vec::new();
    let mut add = |kind, words: &str, is_paired| {
        found.push(Mismatch { kind, words: words.to_owned(), is_paired })
    };
    if baseline.header.simulated != candidate.header.simulated {
        add(DifferenceKind::Simulation, "one run is simulated and the other is real", false);
    }
    if !is_same_load {
        let words = match baseline.header.imported.is_some() || candidate.header.imported.is_some()
        {
            true => {
                "the runs had different loads; import as many results of one tool for each, made \
                     with the same settings"
            }
            false => {
                "the runs had different schedules; replay the baseline's with --like, or run \
                      both in one `run`"
            }
        };
        add(DifferenceKind::Workload, words, false);
    }
    if baseline.header.sequential != candidate.header.sequential {
        let words = "only one run was made with --until-decided, whose repeats each start with a backlog; run both in one `run`";
        add(DifferenceKind::Workload, words, false);
    }
    if before.deadlines() != after.deadlines() {
        add(DifferenceKind::Workload, "the runs had different deadlines", false);
    }
    if before.faults != after.faults {
        add(DifferenceKind::Workload, "the runs had different faults", true);
    } else if before.faults.iter().any(|fault| fault.pace() < 1.0)
        && before.server.is_started_by_us() != after.server.is_started_by_us()
        && baseline.header.simulation.is_none()
    {
        let words = "only one run has a `server.command`, so a fault struck the process in one and the connections in the other";
        add(DifferenceKind::Workload, words, true);
    }
    if caching(before) != caching(after) {
        add(DifferenceKind::Workload, "the runs had different settings for the prompt cache", true);
    }
    found
}

/// Another tool's load has no schedule on record, so its rates and its prompts' length must do.
fn are_imports_of_one_load(baseline: &Run, candidate: &Run) -> bool {
    let (Some(before), Some(after)) = (&baseline.header.imported, &candidate.header.imported)
    else {
        return false;
    };
    let is_near = |a: f64, b: f64| a.max(b) <= a.min(b) * SAME_IMPORTED_LOAD;
    let is_alike = |(a, b): (&Phase, &Phase)| match (a.load, b.load) {
        (Load::Rate(a), Load::Rate(b)) => is_near(a, b),
        _ => (a.load, a.concurrency) == (b.load, b.concurrency),
    };
    let [a, b] = [before, after].map(|imported| imported.mean_prompt_tokens.unwrap_or(0) as f64);
    before.from == after.from
        && is_near(a, b)
        && baseline.workload.repeats == candidate.workload.repeats
        && baseline.workload.phases.iter().zip(&candidate.workload.phases).all(is_alike)
}

/// Returns whether two real runs were made separately. The arms of one run share a start time.
pub fn ran_apart(baseline: &Run, candidate: &Run) -> bool {
    baseline.header.started_at != candidate.header.started_at
        && candidate.header.simulation.is_none()
}

/// Says whether one new run could have both sides take turns. Runs that were made apart on one
/// address may have had two servers, and only one is there now, unless just the policy is new.
pub fn can_take_turns(baseline: &Run, candidate: &Run) -> bool {
    let [own, theirs] = [baseline, candidate].map(|run| &run.header.workload["server"]);
    let has_new_policy = !policy_differences(baseline, &candidate.policy).is_empty();
    !ran_apart(baseline, candidate)
        || ["url", "command"].iter().any(|&key| own[key] != theirs[key])
        || (has_new_policy && baseline.has_server_of(candidate))
}

/// Returns how many times as fast one server was for the candidate as for the baseline, and a
/// description, if that differed. Between runs that did not take turns it may be a real change.
pub fn speed_drift(baseline: &Measured, candidate: &Measured) -> Option<(f64, String)> {
    let (before, after) = (baseline.run, candidate.run);
    let took_turns = before.header.started_at == after.header.started_at;
    let speed = candidate.summary.pace.speed_beside(&baseline.summary.pace)?;
    let words = format!(
        "the same server was {} times as fast for the candidate as for the baseline, on calls of the \
         same size under the same load; that is no effect of the policy, so run both again",
        figure(speed)
    );
    (took_turns && before.has_server_of(after)).then_some((speed, words))
}

/// Returns whether the measure is a time to first token, and the runs stream different classes.
pub fn streams_differ(baseline: &Run, candidate: &Run, measure: Measure) -> bool {
    let classes = baseline.workload.classes.iter().zip(&candidate.workload.classes).enumerate();
    let mut classes =
        classes.filter(|&(index, _)| measure.slice.class.is_none_or(|own| own == index));
    matches!(measure.figure, Figure::Time(clock, _) if clock.needs_stream())
        && classes.any(|(_, (before, after))| before.streams != after.streams)
}

/// Lists the important pin fields that neither run knows, and that could therefore differ unseen.
pub fn unknown_in_both(baseline: &Run, candidate: &Run) -> Vec<String> {
    let telling = ["model.weights", "tokenizer.fingerprint", "template.text", "runtime.build"];
    let lacks = |run: &Run, name| !run.header.simulated && run.header.pin.value(name).is_none();
    let is_unknown = |&name: &&'static str| lacks(baseline, name) && lacks(candidate, name);
    telling.into_iter().filter(is_unknown).map(str::to_owned).collect()
}
