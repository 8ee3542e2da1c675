//! `run.json`: everything that was settled before the first measured call.

use std::path::{Path, PathBuf};

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{FORMAT, HEADER};
use crate::config::{Policy, Workload};
use crate::error::{Error, Result};
use crate::os::unique_id;
use crate::pin::Pin;
use crate::terms::Shard;
use crate::{digest, files};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    pub format: u64,
    /// This is the version of stormgauge that made the run.
    pub stormgauge: String,
    pub id: String,
    /// This is the wall-clock time at which the run's clock read 0.
    pub started_at: DateTime<Utc>,
    pub simulated: bool,
    /// Holds the settings of the simulated server.
    pub simulation: Option<Value>,
    /// A gateway recorded this run. In `workload`, only the server, the classes and their deadlines
    /// are then real.
    #[serde(default)]
    pub recorded: bool,
    /// Another tool made the measurements. `workload` then only describes the load that it sent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub imported: Option<Imported>,
    /// The times in `workload` and `policy` have been multiplied by this.
    pub time_scale: f64,
    /// This path leads from the run folder to the base of the workload's relative paths.
    pub directory: PathBuf,
    pub workload_name: String,
    pub workload: Value,
    pub policy_name: String,
    pub policy: Value,
    pub prompts: PromptsInfo,
    /// This hash covers every `expect` and the judge. It is `None` if no answer is checked.
    pub checks_sha256: Option<String>,
    pub pin: Pin,
    pub capacity: Option<Capacity>,
    pub schedule_sha256: String,
    /// This is the id of the run whose schedule this one replays.
    pub like: Option<String>,
    /// The run was judged after every warm repeat, and could have stopped at any.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub sequential: bool,
    /// This is the git commit of the workload's folder. It ends in `-dirty` if tracked files differed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    pub machine: Machine,
    /// This is set only if the run is one shard of a load.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sharding: Option<Sharding>,
    /// Lists the shards that this run was merged from, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub merged_from: Vec<Source>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Imported {
    /// The tool or the format that the results came from.
    pub from: String,
    pub files: Vec<ImportedFile>,
    pub mean_prompt_tokens: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ImportedFile {
    pub name: String,
    pub sha256: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sharding {
    #[serde(flatten)]
    pub shard: Shard,
    pub start_at: Option<DateTime<Utc>>,
    pub repeat_gap_us: Option<u64>,
    /// This is `None` if the server did not tell its time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub server_clock: Option<ClockOffset>,
}

/// The bounds on how far the server's clock is ahead of this machine's.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ClockOffset {
    pub least_us: i64,
    pub most_us: i64,
}

impl ClockOffset {
    /// Two shards that each go by an offset this uncertain still start within the 100 ms that
    /// `merge` tolerates.
    const WIDEST_PRECISE_US: i64 = 50_000;

    pub fn width_us(self) -> i64 {
        self.most_us.saturating_sub(self.least_us)
    }

    /// Returns the offset to go by, or `None` if it is too uncertain. Clocks that may agree are
    /// taken to agree, because synchronised clocks are closer than this measurement can show.
    pub fn precise_us(self) -> Option<i64> {
        let may_agree = (self.least_us..=self.most_us).contains(&0);
        let offset_us = if may_agree { 0 } else { self.least_us.midpoint(self.most_us) };
        (self.width_us() <= Self::WIDEST_PRECISE_US).then_some(offset_us)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Source {
    pub id: String,
    pub machine: Machine,
}

impl Header {
    /// Makes the header of a run whose load was sent by others: real clients, or another tool.
    pub fn of_others(name: &str, workload: &Workload, policy: &Policy, pin: Pin) -> Self {
        let id = unique_id();
        Self {
            format: FORMAT,
            stormgauge: env!("CARGO_PKG_VERSION").to_owned(),
            started_at: Utc::now(),
            simulated: false,
            simulation: None,
            recorded: false,
            imported: None,
            time_scale: 1.0,
            directory: PathBuf::new(),
            workload_name: name.to_owned(),
            workload: workload.resolved(),
            policy_name: policy.name.clone(),
            policy: policy.resolved(),
            prompts: PromptsInfo {
                count: 0,
                per_class: vec![1; workload.classes.len()],
                sha256: digest::of(&id),
                shared_messages: 0,
            },
            checks_sha256: None,
            pin,
            capacity: None,
            // The hash is unique, because no other run has had this load.
            schedule_sha256: digest::of(&id),
            like: None,
            sequential: false,
            commit: None,
            machine: Machine::this(Vec::new()),
            sharding: None,
            merged_from: Vec::new(),
            id,
        }
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        let text =
            serde_json::to_string_pretty(self).map_err(|cause| Error::failed(cause.to_string()))?;
        files::replace(&folder.join(HEADER), &format!("{text}\n"))
    }

    /// Says whether stormgauge planned and sent the load, so that the workload's settings are real.
    pub fn has_own_load(&self) -> bool {
        !self.recorded && self.imported.is_none()
    }

    /// Returns the run's shard, or `None` if the run holds the whole load.
    pub fn part(&self) -> Option<Shard> {
        self.sharding.map(|own| own.shard).filter(|shard| shard.count > 1)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PromptsInfo {
    pub count: usize,
    pub per_class: Vec<usize>,
    pub sha256: String,
    /// Counts the system messages that may come from the cache even under `fresh`.
    pub shared_messages: usize,
}

#[derive(Clone, Copy, Debug, Serialize, Default, Deserialize, JsonSchema)]
pub struct Capacity {
    pub calls_per_s: f64,
    /// It was measured with this many calls in flight, over this many calls.
    pub concurrency: u64,
    pub calls: u64,
    /// Calls beside those that failed, and were not simply refused.
    pub failed: u64,
    /// Calls that the server refused with 429 or 503. Runs of older releases did not count them.
    #[serde(default)]
    pub refused: Option<u64>,
    /// Whether the prompts were in the server's cache.
    pub on_cache_hits: bool,
    /// Doubling the calls in flight beyond this many gained under 10%. Older runs lack it.
    #[serde(default)]
    pub enough_concurrency: Option<u64>,
    /// The time limit ended the search while more calls in flight still gained.
    #[serde(default)]
    pub cut_short: bool,
    /// What the load's speed is set against, to notice drift. Older runs lack it.
    #[serde(default)]
    pub reference: Option<Reference>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Reference {
    /// The mean time of a call that had the server to itself.
    pub lone_call_s: f64,
    pub lone_call: CallSize,
    /// The mean size of the calls that capacity was measured with.
    pub full_load_call: CallSize,
}

/// A count that the server does not report is 1.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CallSize {
    /// Those that were computed, and not found in the cache.
    pub prompt_tokens: f64,
    pub output_tokens: f64,
}

impl Capacity {
    /// Returns the fewest calls in flight that keep the server nearly as busy as it can be.
    pub fn enough_in_flight(&self) -> u64 {
        self.enough_concurrency.unwrap_or(self.concurrency)
    }
}

impl CallSize {
    pub fn mean(sizes: impl Iterator<Item = Self>) -> Self {
        let [calls, prompt, output] = sizes.fold([0.0; 3], |[calls, prompt, output], one| {
            [calls + 1.0, prompt + one.prompt_tokens, output + one.output_tokens]
        });
        let mean = |sum: f64| (sum / f64::max(calls, 1.0)).max(1.0);
        Self { prompt_tokens: mean(prompt), output_tokens: mean(output) }
    }
}

/// The machine that generated the load.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    pub os: String,
    pub kernel: String,
    pub arch: String,
    pub cores: Option<usize>,
    /// The list is empty unless the server runs on this machine too.
    pub gpus: Vec<GpuInfo>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct GpuInfo {
    pub index: u32,
    pub name: String,
    pub uuid: Option<String>,
    pub total_memory_mib: Option<f64>,
}

impl Machine {
    pub fn this(gpus: Vec<GpuInfo>) -> Self {
        Self {
            os: std::env::consts::OS.to_owned(),
            kernel: crate::os::kernel_release(),
            arch: std::env::consts::ARCH.to_owned(),
            cores: std::thread::available_parallelism().ok().map(usize::from),
            gpus,
        }
    }
}
