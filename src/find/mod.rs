//! Searches: for the capacity, the longest prompt, the surge or the outage that tips a server over,
//! and a policy that holds.

mod candidates;
pub mod capacity;
mod chance;
mod deploy;
pub mod depth;
mod limits;
pub mod policy;
mod search_context;
mod simulator;
mod step;
mod storm_outcomes;
pub mod tipping;

use serde::Serialize;

pub use chance::Chance;
pub use deploy::{FILE as POLICY_FILE, GATEWAY, Setting};
pub use search_context::{Entry, SearchContext};
pub use simulator::MOST_SEEDS;
pub use step::Step;
pub use storm_outcomes::{StormOutcomes, percent};

use crate::error::Exit;
use crate::sim::ServerProfile;
use crate::terms::Warning;

#[derive(Serialize)]
pub struct Found {
    pub format: u64,
    pub standing: Standing,
    /// The verdict gives the answer in words.
    pub verdict: String,
    pub workload: String,
    pub policy: String,
    /// Every duration in the workload and the policy was multiplied by this.
    pub time_scale: f64,
    /// The search ran on this simulated server, or on the real one if this is `None`.
    pub simulation: Option<ServerProfile>,
    #[serde(flatten)]
    pub answer: Answer,
    pub warnings: Vec<Warning>,
    #[serde(skip)]
    pub exit: Exit,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Capacity(capacity::Curve),
    Depth(depth::Depths),
    TippingPoint(tipping::Map),
    Outage(tipping::Outages),
    Proposal(Box<policy::Proposal>),
}

/// The standing says how far the real server supports the answer.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    Measured,
    Predicted,
    Confirmed,
    Refuted,
    /// The real runs gave no verdict.
    Undecided,
}

/// A check sets one prediction beside what the real server did.
#[derive(Serialize)]
pub struct Check<T> {
    /// The real run is in a folder of this name, inside the search's folder.
    pub name: String,
    pub predicted: T,
    pub measured: T,
    pub agrees: Option<bool>,
}

impl Standing {
    pub fn after<'a, T: 'a>(checks: impl IntoIterator<Item = &'a Check<T>>) -> Self {
        let all: Vec<_> = checks.into_iter().map(|check| check.agrees).collect();
        match all[..] {
            [] => Self::Predicted,
            _ if all.contains(&Some(false)) => Self::Refuted,
            _ if all.contains(&None) => Self::Undecided,
            _ => Self::Confirmed,
        }
    }

    /// Returns the verdict's first words, which keep a prediction from passing for a measurement.
    fn label(self) -> &'static str {
        match self {
            Self::Measured => "measured",
            Self::Predicted => "predicted, not confirmed",
            Self::Confirmed => "predicted, and the real server agreed where it was tried",
            Self::Refuted => "predicted, but the real server did not agree",
            Self::Undecided => "predicted, and the real runs gave no verdict",
        }
    }

    pub fn exit(self, of_search: Exit) -> Exit {
        match self {
            Self::Refuted => Exit::No,
            Self::Undecided => Exit::Inconclusive,
            Self::Measured | Self::Predicted | Self::Confirmed => of_search,
        }
    }
}
