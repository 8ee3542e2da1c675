//! Lines of `events.jsonl`: what happened around the calls.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::FaultKind;
use crate::pin::Pin;
use crate::terms::{Handling, Repeat, Warning, Work};
use crate::units::{Time, micros};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum RunEvent {
    MadeCold {
        method: ColdMethod,
        /// This is the time from starting the server's process until it was ready.
        startup_us: Option<u64>,
        /// This says why no more thorough method was used.
        why: Option<String>,
    },
    RepeatStarted {
        #[serde(flatten)]
        repeat: Repeat,
        at_us: u64,
    },
    /// A phase ended, and the next one starts at the same moment.
    PhaseEnded {
        #[serde(flatten)]
        repeat: Repeat,
        phase: String,
        at_us: u64,
    },
    /// A quick storm stopped early. Its verdict rests on the calls that were planned in this span.
    Settled {
        #[serde(flatten)]
        repeat: Repeat,
        by_calls_us: [u64; 2],
    },
    RepeatEnded {
        #[serde(flatten)]
        repeat: Repeat,
        at_us: u64,
        /// This is false if the repeat was stopped early.
        whole: bool,
        /// The repeat recorded this many calls, so a folder that lost some cannot pass for
        /// complete.
        calls: u64,
        /// At most this many calls were open at once.
        peak_open: Option<u64>,
        /// This is the same peak, without the calls that waited for the client's concurrency cap.
        peak_let_out: Option<u64>,
    },
    Effort {
        #[serde(flatten)]
        repeat: Repeat,
        #[serde(flatten)]
        effort: Effort,
    },
    ServerDied {
        #[serde(flatten)]
        repeat: Repeat,
        at_us: u64,
        sign: String,
    },
    /// A fault has ended.
    Fault {
        #[serde(flatten)]
        repeat: Repeat,
        #[serde(flatten)]
        record: FaultRecord,
    },
    /// These are the models that one server loaded during a repeat, in order.
    ModelLoads {
        #[serde(flatten)]
        repeat: Repeat,
        replica: Option<usize>,
        loads: Vec<ModelLoad>,
    },
    SimulatedWork {
        #[serde(flatten)]
        repeat: Repeat,
        #[serde(flatten)]
        work: Work,
    },
    Probed(Handling),
    PredictedRange(PredictedRange),
    /// A recording behind the user's proxy has counted this repeat's requests.
    Joined {
        #[serde(flatten)]
        repeat: Repeat,
        /// If the requests carried none of the run's ids, this is how many more were received than
        /// sent.
        unplaced_retries: Option<u64>,
    },
    /// A sampled figure is missing, for the reason given.
    Unavailable {
        figure: String,
        why: String,
    },
    Warning(Warning),
    /// The pin was taken again after the last repeat.
    PinChecked {
        pin: Pin,
    },
    RunEnded {
        how: RunEnd,
        detail: Option<String>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FaultRecord {
    /// Its place among the workload's faults, from 0. A simulated server's own faults follow those.
    pub number: usize,
    pub kind: FaultKind,
    pub method: FaultMethod,
    pub from_us: u64,
    /// A restart lasts until the server is ready again.
    pub until_us: u64,
    /// This says why the fault could not be caused as it was planned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
}

impl FaultRecord {
    pub fn new(number: usize, kind: FaultKind, method: FaultMethod, span: [Time; 2]) -> Self {
        let [from_us, until_us] = span.map(micros);
        Self { number, kind, method, from_us, until_us, failure: None }
    }

    pub fn lasted_us(&self) -> u64 {
        self.until_us.saturating_sub(self.from_us)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelLoad {
    pub model: String,
    /// Another model was unloaded first. The load then counts from that moment.
    pub is_swap: bool,
    pub from_us: u64,
    /// This is `None` if the model was never ready, or if the server does not say when it is.
    pub ready_us: Option<u64>,
    /// This is when the model was unloaded again, or else when the repeat ended.
    pub until_us: u64,
}

/// How a fault was caused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FaultMethod {
    Simulated,
    /// The server's own processes were stopped or ended.
    Process,
    /// Requests and replies were refused, held or broken on their way.
    Connections,
    /// The server was asked to do it.
    Route,
}

/// An event as it is stored.
#[derive(Serialize, Deserialize)]
pub(super) struct EventLine {
    #[serde(flatten)]
    pub event: RunEvent,
    /// The run's end says how many records each file holds, itself included. Older runs lack this.
    pub records: Option<BTreeMap<String, u64>>,
}

/// How a simulated run comes out at the two ends of the range of speeds that its server's fit allows.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PredictedRange {
    pub fastest: Outlook,
    pub slowest: Outlook,
}

/// Of the warm calls, under the same load.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Outlook {
    /// The server takes this many times as long.
    pub slowness: f64,
    pub completed_pct: Option<f64>,
    pub timely_pct: Option<f64>,
    /// Over all calls. It is null if it falls on a call that got no answer.
    pub ttft_p95_ms: Option<f64>,
    pub e2e_p95_ms: Option<f64>,
    pub recovered: Option<bool>,
}

/// The resources that the load generator used in one repeat.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Effort {
    pub shard: u64,
    pub wall_us: u64,
    pub cpu_us: u64,
    pub loops: u64,
    pub busiest_loop_pct: Option<f64>,
    /// Holds each timer delay of the slowest event loop, and how many ticks had it.
    pub loop_delays_us: Vec<(u64, u64)>,
    pub peak_connections: u64,
    pub open_file_limit: Option<u64>,
    pub peak_ports: u64,
    pub port_limit: Option<u64>,
    /// Counts the first tokens that were read late, together with later tokens. Older runs lack it.
    pub late_first_tokens: Option<u64>,
}

// The variants run from the most thorough to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ColdMethod {
    Restart,
    Unload,
    CacheEmptied,
    CacheBypassed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RunEnd {
    Finished,
    Interrupted,
    ServerDied,
    Failed,
    /// Never recorded: it is what the lack of an end means.
    CutOff,
}
