//! A workload: which server, which prompts, and how much load. One that exists is valid.

mod class;
mod extend;
mod phase;
mod prompts;
mod quality;
mod sampling;
mod server;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};

pub use class::Class;
pub use extend::load_tree;
pub use phase::{Arrivals, Length, Load, Phase};
pub use prompts::{PromptSettings, Reuse, Source, Synthetic};
pub use quality::{JudgeSettings, QualitySettings};
pub use sampling::Sampling;
pub use server::{Kind, ServerSettings, variable_name};

use crate::error::Result;
use crate::input::{FORMAT, Node, Origin, Table, scale_time, written, written_age};
use crate::pin;

pub const MOST_REPEATS: u64 = 100;
const DEFAULT_MAX_AGE: Duration = Duration::from_secs(90 * 24 * 3600);

pub struct Workload {
    pub seed: u64,
    pub deadline: Option<Duration>,
    pub drain: Duration,
    /// How long the final measurement of capacity should take.
    pub calibration: Duration,
    pub store_text: bool,
    pub pin: Option<PathBuf>,
    /// A file or a built-in name. It is not in `resolved`, as a run stores the policy itself.
    pub policy: Option<Node>,
    /// Pin fields that the user vouches for, by their dotted names.
    pub declared: BTreeMap<String, Value>,
    pub server: ServerSettings,
    pub sampling: Sampling,
    pub prompts: PromptSettings,
    pub repeats: Repeats,
    pub phases: Vec<Phase>,
    /// Never empty.
    pub classes: Vec<Class>,
    /// The times above have been multiplied by this, and a policy's must be too.
    pub time_scale: f64,
    pub quality: QualitySettings,
    /// As written: a stored run must open whatever becomes of their grammar.
    pub limits: Vec<(String, Origin)>,
    /// How long a run's figures may be trusted.
    pub max_age: Duration,
    source: Node,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Repeats {
    pub cold: u64,
    pub warm: u64,
}

impl Workload {
    pub fn read(source: Node) -> Result<Self> {
        let keys = "seed deadline drain time_scale calibration store_text pin declared server \
                    sampling prompts repeats phase class quality gate retest extend policy";
        let top = Table::versioned(&source, keys)?;
        let section =
            |key| top.node(key).cloned().unwrap_or_else(|| Node::empty_table(key, &source.origin));
        let repeats = section("repeats");
        let repeats = Table::new(&repeats, &["cold", "warm"])?;
        let server = ServerSettings::read(top.require("server", "[server] with its url")?)?;
        let deadline = top.get("deadline", Node::duration)?;
        let sampling = Sampling::read(&section("sampling"))?;
        let prompts = PromptSettings::read(&section("prompts"))?;
        let defaults =
            class::Defaults { deadline, sampling: &sampling, prompts: prompts.source.as_ref() };
        let mut workload = Self {
            classes: class::read_all(&top, &defaults)?,
            time_scale: top.get("time_scale", |node| node.number(0.0001..=100.0))?.unwrap_or(1.0),
            seed: top.get("seed", |node| node.whole(0..=u64::MAX))?.unwrap_or(0),
            deadline,
            drain: top.get("drain", Node::duration)?.unwrap_or(Duration::from_secs(600)),
            calibration: top.get("calibration", Node::duration)?.unwrap_or(Duration::from_secs(20)),
            store_text: top.switch("store_text", false)?,
            pin: top.get("pin", Node::path)?,
            policy: top.node("policy").cloned(),
            declared: pin::read_declared(&section("declared"))?,
            server,
            sampling,
            prompts,
            repeats: Repeats {
                cold: repeats.get("cold", |node| node.whole(0..=MOST_REPEATS))?.unwrap_or(1),
                warm: repeats.get("warm", |node| node.whole(1..=MOST_REPEATS))?.unwrap_or(3),
            },
            phases: phase::read_all(top.require("phase", "a [[phase]] with its load and length")?)?,
            limits: Table::new(&section("gate"), &["limits"])?
                .get("limits", |node| node.list(|limit| Ok((limit.text()?, limit.origin.clone()))))?
                .unwrap_or_default(),
            quality: QualitySettings::read(&section("quality"))?,
            max_age: Table::of(&section("retest"), "max_age")?
                .get("max_age", Node::age)?
                .unwrap_or(DEFAULT_MAX_AGE),
            source,
        };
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

    /// For each class.
    pub fn deadlines(&self) -> Vec<Option<Duration>> {
        self.classes.iter().map(|class| class.deadline).collect()
    }

    /// Where a setting such as `server.model` was given, or else the table that it belongs in.
    pub fn origin(&self, path: &str) -> &Origin {
        let table = || self.source.find(path.split_once('.')?.0);
        &self.source.find(path).or_else(table).unwrap_or(&self.source).origin
    }

    pub fn needs_capacity(&self) -> bool {
        self.phases.iter().any(|phase| matches!(phase.load, Load::Share(_)))
    }

    /// Takes over all that decides the arrivals, and says whether that changed anything.
    pub fn adopt_schedule(&mut self, other: &Self) -> bool {
        let differs =
            (self.seed, self.repeats, &self.phases) != (other.seed, other.repeats, &other.phases);
        (self.seed, self.repeats, self.phases) = (other.seed, other.repeats, other.phases.clone());
        differs
    }

    /// Every setting with defaults filled in, times scaled and secrets masked, in a shape that `read` takes.
    pub fn resolved(&self) -> Value {
        let mut declared = json!({});
        for (name, value) in &self.declared {
            let (section, field) = name.split_once('.').unwrap_or_default();
            declared[section][field] = value.clone();
        }
        json!({
            "format": FORMAT,
            "seed": self.seed,
            "deadline": self.deadline.map(written),
            "drain": written(self.drain),
            "calibration": written(self.calibration),
            "store_text": self.store_text,
            "pin": self.pin.as_ref().map(|path| path.to_string_lossy()),
            "declared": declared,
            "server": self.server.resolved(),
            "sampling": self.sampling,
            "prompts": self.prompts.resolved(),
            "repeats": self.repeats,
            "phase": self.phases.iter().map(Phase::resolved).collect::<Vec<_>>(),
            "class": self.classes.iter().map(Class::resolved).collect::<Option<Vec<_>>>(),
            "quality": self.quality.resolved(),
            "gate": { "limits": self.limits.iter().map(|(text, _)| text).collect::<Vec<_>>() },
            "retest": { "max_age": written_age(self.max_age) },
        })
    }
}
