//! What goes into the gateway, and what comes out.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Demand;
use crate::policy::{Ending, Outcome, Progress};
use crate::units::Time;

/// `T` is the caller's own account of what to send.
#[derive(Clone)]
pub struct Request<T> {
    /// The same on every attempt of a call.
    pub identity: u64,
    /// The same for requests with the same body.
    pub content: Option<u64>,
    pub class: usize,
    pub demand: Demand,
    pub deadline: Option<Time>,
    pub streams: bool,
    pub payload: T,
}

/// The latest readings of the server. `None` is a gauge that was not read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Gauges {
    pub kv_use_pct: Option<f64>,
    /// Of the fullest GPU.
    pub gpu_memory_pct: Option<f64>,
}

/// What the server told of an execution that has ended.
#[derive(Clone, Copy, Debug, Default)]
pub struct Report {
    pub queue_wait: Option<Duration>,
    pub tokens: Option<u64>,
}

/// What the gateway did for one request.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Served {
    pub execution: Option<u64>,
    /// It joined work that an earlier request had brought.
    pub attached: bool,
    /// When that work reached the gateway.
    pub since: Time,
    pub shed: Option<Shed>,
}

/// Why the gateway refused a request.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Shed {
    QueueFull,
    WaitTooLong,
    TooLate,
    BreakerOpen,
}

pub enum Out<T> {
    Execute {
        execution: u64,
        payload: T,
        is_retry: bool,
    },
    /// If it is still open, hang up.
    Close {
        execution: u64,
        at: Time,
        outcome: Outcome,
    },
    /// No request will be served from it any more.
    Forget {
        execution: u64,
    },
    Progress {
        request: u64,
        at: Time,
        progress: Progress,
    },
    Answer {
        request: u64,
        at: Time,
        ending: Ending,
        served: Served,
    },
}

impl Gauges {
    pub(super) fn or(self, earlier: Self) -> Self {
        Self {
            kv_use_pct: self.kv_use_pct.or(earlier.kv_use_pct),
            gpu_memory_pct: self.gpu_memory_pct.or(earlier.gpu_memory_pct),
        }
    }
}

impl Shed {
    pub fn words(self) -> &'static str {
        match self {
            Self::QueueFull => "its queue was full",
            Self::WaitTooLong => "the wait was too long",
            Self::TooLate => "the call could no longer be on time",
            Self::BreakerOpen => "its breaker was open",
        }
    }
}
