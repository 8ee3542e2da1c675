//! What a checkup found. This is `checkup.json`.

use serde::Serialize;

use crate::analysis::Stats;
use crate::find::{Check, Setting, Standing};
use crate::record::{self, ColdMethod};
use crate::terms::Warning;

/// A field is `None` if the checkup ended before it was known.
#[derive(Serialize)]
pub struct Checkup {
    pub format: u64,
    pub verdict: String,
    pub complete: bool,
    /// This says how far the real server supports the tipping point and the cure.
    pub standing: Standing,
    /// The server at the address was the simulated one of `serve`.
    pub simulated: bool,
    pub server: String,
    pub clients: String,
    /// These layers retry, but count as not the user's to change, so no cure touches them.
    pub fixed_layers: Vec<String>,
    /// This describes the prompts and the answers.
    pub calls: String,
    /// The usual load, in percent of the capacity.
    pub load_pct: f64,
    pub speed: Option<Speed>,
    pub capacity_per_s: Option<f64>,
    /// The capacity was measured on this many calls.
    pub capacity_calls: Option<u64>,
    pub overload_test: Option<OverloadTest>,
    pub users: Option<Users>,
    pub tipping_point: TippingPoint,
    /// The storm in `workload.toml`, which the cure and the checks are for, has a surge of this height
    /// or else a stall of this length.
    pub storm_height: Option<f64>,
    pub storm_outage_s: Option<f64>,
    /// It is also `None` if nothing tips the server over, or if no policy helps.
    pub cure: Option<Cure>,
    /// Most simulated runs of that storm recover with the clients as they are.
    pub clients_recover: Option<bool>,
    /// If nothing tips the server over, this says how soon it recovers from that storm.
    pub without_cure: Option<SimulatedStorm>,
    /// These are the runs of that storm on the real server.
    pub checks: Vec<RealStorm>,
    /// This command tries the answer on the real server in full, and takes about so long.
    pub confirm_command: Option<String>,
    pub confirm_s: Option<f64>,
    /// This command tries only the cure, in a quick test, if the budget had no time for that.
    pub quick_command: Option<String>,
    pub quick_s: Option<f64>,
    /// These say how to give that command the secrets that were not saved.
    pub unsaved: Vec<String>,
    pub elapsed_s: f64,
    pub warnings: Vec<Warning>,
}

#[derive(Serialize)]
pub struct Speed {
    #[serde(flatten)]
    pub warm: Alone,
    /// This is the longest TTFT of the cold repeat, or its longest call if answers are not streamed.
    /// It includes any time to load the model.
    pub cold_ms: Option<f64>,
    pub cold_method: Option<ColdMethod>,
}

/// These are medians of calls that had the server to themselves.
#[derive(Clone, Copy, Serialize)]
pub struct Alone {
    pub calls: u64,
    pub ttft_ms: Option<f64>,
    pub e2e_ms: f64,
    pub output_tokens_per_s: Option<f64>,
}

#[derive(Serialize)]
pub struct RealStorm {
    pub with_cure: bool,
    pub quick: bool,
    /// `predicted` and `measured` say whether the server recovers.
    #[serde(flatten)]
    pub check: Check<Option<bool>>,
}

/// These are the p95 times end to end of an overload that the fit had not seen.
#[derive(Clone, Copy, Serialize)]
pub struct OverloadTest {
    pub calls: u64,
    pub predicted_ms: f64,
    pub measured_ms: f64,
}

#[derive(Serialize)]
pub struct Users {
    /// It is `None` if no load that was tried is answered in time.
    pub count: Option<u64>,
    pub calls_per_s: Option<f64>,
    pub think_time_s: f64,
    /// At that load, 95% of the calls end within this time.
    pub within_s: f64,
}

/// All times are at full length, before the time scale.
#[derive(Default, Serialize)]
pub struct TippingPoint {
    /// Most runs fail to recover from a surge above this multiple of the capacity.
    pub height: Option<f64>,
    /// Most runs fail to recover from a stall that is longer than this.
    pub outage_s: Option<f64>,
    pub height_search: Option<Limit>,
    pub outage_search: Option<Limit>,
    pub surge_s: Option<f64>,
    /// A run has recovered if its calls meet `deadline_s` again by the end of this time.
    pub after_s: Option<f64>,
    pub deadline_s: Option<f64>,
    /// This is the deadline that the user gave, if the storms were judged by a longer one.
    pub shorter_deadline_s: Option<f64>,
    /// The user gave no deadline, so it is the clients' timeout or a default.
    pub is_default_deadline: bool,
    /// Every storm, real or simulated, ran with its times multiplied by this.
    pub time_scale: Option<f64>,
}

/// The result of one search, in heights or in seconds.
#[derive(Clone, Copy, Serialize)]
pub struct Limit {
    /// Given chance and the error of the fit, the tipping point lies in this range. It is `None` if no
    /// run failed, and has no end if some recovered from everything.
    pub range: Option<(f64, Option<f64>)>,
    /// Most runs failed even at `least_tried`, so the tipping point is at most that.
    pub fails_at_least: bool,
    pub least_tried: f64,
    pub most_tried: f64,
}

#[derive(Default, Serialize)]
pub struct Cure {
    pub changes: Vec<String>,
    /// The clients have no gateway yet, and the cure needs one.
    pub adds_gateway: bool,

    /// With the cure, the server recovered in so many of so many simulated runs.
    pub recovered: u64,
    pub repeats: u64,
    /// The last run to recover, here or on the slowest server, did so this long after the trigger, at
    /// full length.
    pub recovered_after_s: Option<f64>,
    /// It recovered in so many of as many runs on the slowest server that the fit allows.
    pub recovered_if_slowest: Option<u64>,
    /// No run with the cure failed, whether here or earlier in the search.
    pub never_failed: bool,
    /// These shares of the calls after the trigger met the deadline, with the cure and without it.
    pub timely_after_pct: Option<f64>,
    pub timely_after_without_pct: Option<f64>,
    /// This share of all calls was answered in the end, so the cure refuses the rest.
    pub delivered_pct: Option<f64>,
    pub delivered_without_pct: Option<f64>,
    /// The cure is sought for a surge or for a stall, and is then simulated under the other too.
    pub other_trigger: Option<SimulatedStorm>,
    pub settings: Vec<Setting>,
}

/// These are a few simulated runs of a surge of this height, or else of a stall of this length.
#[derive(Clone, Copy, Serialize)]
pub struct SimulatedStorm {
    pub height: Option<f64>,
    pub outage_s: Option<f64>,
    pub repeats: u64,
    /// It is true if all runs recovered, and false if all collapsed.
    pub recovered: Option<bool>,
    /// The last run to recover did so this long after the trigger, at full length.
    pub recovered_after_s: Option<f64>,
}

impl Checkup {
    pub fn new(server: String, clients: String, calls: String, load_pct: f64) -> Self {
        Self {
            format: record::FORMAT,
            verdict: String::new(),
            complete: false,
            standing: Standing::Measured,
            simulated: false,
            server,
            clients,
            fixed_layers: Vec::new(),
            calls,
            load_pct,
            speed: None,
            capacity_per_s: None,
            capacity_calls: None,
            overload_test: None,
            users: None,
            tipping_point: TippingPoint::default(),
            storm_height: None,
            storm_outage_s: None,
            cure: None,
            checks: Vec::new(),
            clients_recover: None,
            without_cure: None,
            confirm_command: None,
            confirm_s: None,
            quick_command: None,
            quick_s: None,
            unsaved: Vec::new(),
            elapsed_s: 0.0,
            warnings: Vec::new(),
        }
    }
}

impl Alone {
    /// Returns `None` if no call completed.
    pub fn of(stats: &Stats) -> Option<Self> {
        Some(Self {
            calls: stats.completed,
            ttft_ms: stats.ttft_ms.and_then(|times| times.p50.ms()),
            e2e_ms: stats.e2e_ms?.p50.ms()?,
            output_tokens_per_s: stats.rates.output_tokens_per_s_per_user,
        })
    }
}

impl OverloadTest {
    /// Returns how many times as long as was predicted the real server took.
    pub fn slowness(self) -> f64 {
        self.measured_ms / self.predicted_ms
    }
}
