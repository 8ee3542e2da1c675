//! A workload: which server, which prompts, and how much load. Reading checks all of it.

mod class;
mod destination;
mod extend;
mod phase;
mod prompts;
mod quality;
mod sampling;
mod server;
mod synthetic;
mod task_shape;
mod trace;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};

pub use class::Class;
pub use destination::Destination;
pub use extend::load_tree;
pub use phase::{Arrivals, Length, Load, Phase};
pub use prompts::{Images, OwnField, PromptSettings, PromptSource, Reuse};
pub use quality::{JudgeSettings, QualitySettings};
pub use sampling::Sampling;
pub use server::{ServerSettings, variable_name};
pub use synthetic::{InTokens, InWords, Lengths, Synthetic};
pub use task_shape::TaskShape;
pub use trace::{Cue, Replay, TimeUnit, Trace};

use super::fault::{self, Fault};
use super::shipped::Shipped;
use crate::error::{Error, Result};
use crate::input::shape::*;
use crate::input::{FORMAT, Node, Origin, scale_time, settings, written, written_age};
use crate::pin;

pub const MOST_REPEATS: u64 = 100;
const LEAST_CALIBRATION_LIMIT: Duration = Duration::from_secs(120);
const DEFAULT_MAX_AGE: Duration = Duration::from_secs(90 * 24 * 3600);

settings! {
    #[derive(Clone)]
    pub struct Workload, fn read_keys(node) {
        /// Decides arrivals, the order of prompts and jitter
        pub seed: u64 = whole(0..=u64::MAX), default 0;
        /// A call is timely if it completes within this
        pub deadline: Option<Duration> = duration();
        /// How long to wait for open calls after the last arrival; default 10m
        pub drain: Duration = duration(), default Duration::from_secs(600);
        // `read` multiplies the workload's own times, and `Policy::for_workload` the policy's.
        /// Multiplies the times of the workload and the policy
        pub time_scale: f64 = number(0.0001..=100.0), default 1.0;
        /// About how long capacity is measured; default 20s. With the search, it ends within six
        /// times that or 2m
        pub calibration: Duration = duration(), default Duration::from_secs(20);
        /// Find out before the load what the server does with abandoned requests, for `fit`
        pub probe: bool = switch(), default false;
        /// Start a storm with its backlog built, and stop as soon as its verdict is settled
        pub quick: bool = switch(), default false;
        /// Keep prompts and answers in the records
        pub store_text: bool = switch(), default false;
        /// What the servers cost for an hour, in any currency
        pub price_per_hour: Option<f64> = number(0.000_001..=1e9);
        /// The pin file
        pub pin: Option<PathBuf> = path();
        /// Fields of the pin that you vouch for
        pub declared: BTreeMap<String, Value> = pin::declared(), default BTreeMap::new();
        /// Where the server is, and how to start it
        pub server: ServerSettings = Shape::new(ServerSettings::schema(), ServerSettings::read),
            required "[server] with its url";
        /// Sent with every call
        let sampling = unread(Sampling::schema());
        /// What is asked
        pub prompts: PromptSettings = Shape::new(PromptSettings::schema(), PromptSettings::read),
            default PromptSettings::read(&node.section("prompts"))?;
        /// Passes over all phases
        pub repeats: Repeats = Shape::new(Repeats::schema(), Repeats::read),
            default Repeats::read(&node.section("repeats"))?;
        /// Stretches of load, in order
        let phase = phase::phases().deferred();
        /// Stretches of each repeat in which the server is out, slow or failing
        let fault = fault::timetable();
        /// Kinds of traffic
        let class = unread(class::list_schema());
        /// What answers are checked for
        pub quality: QualitySettings = Shape::new(QualitySettings::schema(), QualitySettings::read),
            default QualitySettings { expect: None, judge: None };
        /// What `gate` judges
        let gate = Shape::new(GateKeys::schema(), GateKeys::read);
        /// When a run no longer holds
        let retest = Shape::new(RetestKeys::schema(), RetestKeys::read);
        /// A workload whose settings this one takes over
        let extend = unread(path().schema);
        // `resolved` leaves this key out, as a run stores the policy itself.
        /// A policy file or a built-in name, used unless --policy is given
        pub policy: Option<Node> = unread(text().schema);
        /// Play each prompt turn by turn
        let conversation = task_shape::conversation();
        /// Send calls in groups, as an agent does
        let fan_out = task_shape::fan_out();
        /// The version of the file's format
        let format = format_version();
    }
    derived {
        pub sampling: Sampling = Sampling::read(&node.section("sampling"), may_replay(&phase))?;
        /// There is always at least one class.
        pub classes: Vec<Class> = class::read_all(node, &class::Defaults {
            deadline,
            asked: &prompts,
            sampling: &sampling,
            prompts: prompts.source.as_ref().or(may_replay(&phase).then_some(&PromptSource::Traces)),
            task_shape: conversation.or(fan_out).unwrap_or_default(),
        })?;
        pub phases: Vec<Phase> =
            phase.ok_or_else(|| node.missing("phase", "a [[phase]] with its load and length"))??;
        /// The faults are in order of time, and do not overlap.
        pub faults: Vec<Fault> = fault.unwrap_or_default();
        /// The limits stay as written, so that a stored run opens even if their grammar changes.
        pub limits: Vec<(String, Origin)> = gate.and_then(|gate| gate.limits).unwrap_or_default();
        /// How long a run's figures may be trusted.
        pub max_age: Duration = retest.and_then(|retest| retest.max_age).unwrap_or(DEFAULT_MAX_AGE);
        source: Node = node.clone();
    }
    check_keys task_shape::refuse_both;
}

settings! {
    #[derive(Clone, Copy, PartialEq, Eq, Serialize)]
    pub struct Repeats, fn read(node) {
        /// Default 1
        pub cold: u64 = whole(0..=MOST_REPEATS), default 1;
        /// Default 3; a relative limit wants 5
        pub warm: u64 = whole(1..=MOST_REPEATS), default 3;
    }
}

settings! {
    struct GateKeys, fn read(node) {
        /// Such as "ttft.p95 < +10%"
        pub limits: Option<Vec<(String, Origin)>> =
            list(text().then(|limit, node| Ok((limit, node.origin.clone()))));
    }
}

settings! {
    struct RetestKeys, fn read(node) {
        /// Default 90d
        pub max_age: Option<Duration> = age();
    }
}

/// Faulty phases count as a replay, so that their error comes before the lack of prompts, which
/// their trace might have given.
fn may_replay(phases: &Option<Result<Vec<Phase>>>) -> bool {
    match phases {
        Some(Ok(phases)) => phases.iter().any(|phase| phase.trace.is_some()),
        faulty_or_missing => faulty_or_missing.is_some(),
    }
}

/// Lists are left as they are, because `extend` replaces a list whole.
fn require_no_keys(schema: &mut Value) {
    for (keyword, value) in schema.as_object_mut().into_iter().flatten() {
        match (keyword.as_str(), value) {
            ("required", Value::Array(names)) => names.clear(),
            ("anyOf", Value::Array(shapes)) => shapes.iter_mut().for_each(require_no_keys),
            ("properties", Value::Object(keys)) => keys.values_mut().for_each(require_no_keys),
            _ => {}
        }
    }
}

impl Workload {
    /// A file need not have the keys that a workload requires, as `extend` may bring them.
    pub fn file_schema() -> Value {
        let mut schema = Self::schema();
        require_no_keys(&mut schema);
        schema
    }

    pub fn read(source: Node) -> Result<Self> {
        let mut workload = Self::read_keys(&source)?;
        if workload.classes.iter().any(|class| class.prompts.sets_output_lengths()) {
            workload.sampling = Sampling::read(&source.section("sampling"), true)?;
        }
        let has_tasks = workload.classes.iter().any(|class| class.task_shape != TaskShape::OneCall);
        if has_tasks && workload.phases.iter().all(|phase| phase.load == Load::Trace) {
            return Err(Error::input(
                "a trace's rows are single calls, so conversations and fan-outs have no effect",
            )
            .at(workload.origin("phase"))
            .help("remove them, or add a rate on top of the trace"));
        }
        if workload.quick && !workload.has_deadline() {
            return Err(Error::input("a quick storm is judged by the deadline, and there is none")
                .at(workload.origin("quick"))
                .help(r#"add one, such as deadline = "120s""#));
        }
        if workload.quick && !workload.faults.is_empty() {
            return Err(Error::input(
                "a quick storm skips the time in which the faults would strike",
            )
            .at(workload.origin("quick"))
            .help("run this workload in full, without `quick`"));
        }
        for class in &workload.classes {
            class.refuse_unfit_settings(workload.origin(if class.name.is_some() {
                "class"
            } else {
                "prompts.batch"
            }))?;
        }
        fault::require_replicas(&workload.faults, workload.pool_size(), workload.origin("fault"))?;
        if workload.time_scale != 1.0 {
            workload.scale_times()?;
        }
        Ok(workload)
    }

    fn scale_times(&mut self) -> Result<()> {
        let scale = self.time_scale;
        let lengths = self.phases.iter_mut().filter_map(|phase| match &mut phase.length {
            Length::Duration(duration) => Some(duration),
            Length::Calls(_) => None,
        });
        let deadlines = self.classes.iter_mut().flat_map(|class| &mut class.deadline);
        let times = lengths.chain(deadlines).chain(&mut self.deadline).chain([&mut self.drain]);
        times.for_each(|time| *time = scale_time(*time, scale));
        for trace in self.phases.iter_mut().flat_map(|phase| &mut phase.trace) {
            trace.from = trace.anchor + scale_time(trace.from - trace.anchor, scale);
        }
        self.faults.iter_mut().for_each(|fault| *fault = fault.scaled(scale));
        self.classes.iter_mut().for_each(|class| class.task_shape.scale_times(scale));
        for (rule, origin) in self.classes.iter_mut().flat_map(|class| &mut class.layers) {
            *rule = rule.scaled(scale, origin)?;
        }
        // What is stored must be readable again.
        let stored = Node::from_json("", &self.resolved(), self.origin("time_scale"));
        Self::read(stored).map(drop)
    }

    pub fn has_deadline(&self) -> bool {
        self.classes.iter().any(|class| class.deadline.is_some())
    }

    /// Returns each class's deadline, in the order of the classes.
    pub fn deadlines(&self) -> Vec<Option<Duration>> {
        self.classes.iter().map(|class| class.deadline).collect()
    }

    /// Returns the place of a setting such as `server.model`, or else that of its table.
    pub fn origin(&self, path: &str) -> &Origin {
        let table = || self.source.find(path.split_once('.')?.0);
        &self.source.find(path).or_else(table).unwrap_or(&self.source).origin
    }

    /// Fails if an address is the example in a built-in workload, which the user never gave.
    pub fn require_own_addresses(&self) -> Result<()> {
        for (key, flag) in [("server.url", "--url"), ("server.replicas", "--replica")] {
            let node = self.source.find(key);
            if let Some(node) = node.filter(|node| Shipped::is_origin(&node.origin)) {
                return Err(node
                    .error("a built-in workload does not know your server's address")
                    .help(format!(
                        "give it with {flag}, or use a simulated server with --simulate vllm"
                    )));
            }
        }
        Ok(())
    }

    pub fn needs_capacity(&self) -> bool {
        self.quick || self.phases.iter().any(|phase| matches!(phase.load, Load::Share(_)))
    }

    /// Calibration starts no step that would end after this long.
    pub fn calibration_limit(&self) -> Duration {
        (self.calibration * 6).max(LEAST_CALIBRATION_LIMIT)
    }

    /// Says whether calls share prefixes by design, so that the cache hits even under `fresh`.
    pub fn shares_prefixes(&self) -> bool {
        let converses = |class: &Class| class.task_shape.conversation().is_some();
        self.prompts.shared_prefix
            && (self.classes.iter().any(converses) || self.traces().next().is_some())
    }

    pub fn traces(&self) -> impl Iterator<Item = &Trace> {
        self.phases.iter().flat_map(|phase| &phase.trace)
    }

    /// Takes over the faults and all that decides the arrivals, and says whether that changed anything.
    pub fn adopt_schedule(&mut self, other: &Self) -> bool {
        let mut phases = other.phases.clone();
        for (own, adopted) in self.phases.iter_mut().zip(&mut phases) {
            own.calls_per_task = adopted.calls_per_task;
            if let (Some(own), Some(adopted)) = (&mut own.trace, &mut adopted.trace) {
                // The file may have moved since. The run's hashes will show if it is the same.
                adopted.path.clone_from(&own.path);
                own.replay = adopted.replay.clone();
                own.max_context = own.max_context.or(adopted.max_context);
            }
        }
        let adopted = (other.seed, other.repeats, other.quick, phases, other.faults.clone());
        let own = (self.seed, self.repeats, self.quick, self.phases.clone(), self.faults.clone());
        let differs = own != adopted;
        (self.seed, self.repeats, self.quick, self.phases, self.faults) = adopted;
        differs
    }

    /// Returns the settings as `read` takes them, with defaults, scaled times and masked secrets.
    pub fn resolved(&self) -> Value {
        let mut declared = json!({});
        for (name, value) in &self.declared {
            let (section, field) = name.split_once('.').unwrap_or_default();
            declared[section][field] = value.clone();
        }
        // Named classes each state their own.
        let task_shape =
            self.classes.iter().find(|class| class.name.is_none()).map(|class| class.task_shape);
        let mut resolved = json!({
            "format": FORMAT,
            "seed": self.seed,
            "deadline": self.deadline.map(written),
            "drain": written(self.drain),
            "calibration": written(self.calibration),
            "store_text": self.store_text,
            "price_per_hour": self.price_per_hour,
            "pin": self.pin.as_ref().map(|path| path.to_string_lossy()),
            "declared": declared,
            "server": self.server.resolved(),
            "sampling": self.sampling,
            "prompts": self.prompts.resolved(),
            "conversation": task_shape.and_then(TaskShape::conversation),
            "fan_out": task_shape.and_then(TaskShape::fan_out),
            "repeats": self.repeats,
            "phase": self.phases.iter().map(Phase::resolved).collect::<Vec<_>>(),
            "class": self.classes.iter().map(Class::resolved).collect::<Option<Vec<_>>>(),
            "quality": self.quality.resolved(),
            "gate": { "limits": self.limits.iter().map(|(text, _)| text).collect::<Vec<_>>() },
            "retest": { "max_age": written_age(self.max_age) },
        });
        for (key, _) in [("probe", self.probe), ("quick", self.quick)].iter().filter(|one| one.1) {
            resolved[key] = true.into();
        }
        if !self.faults.is_empty() {
            resolved["fault"] = json!(self.faults);
        }
        resolved
    }
}
