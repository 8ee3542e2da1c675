//! What goes into the gateway, and what comes out.

use crate::terms::{Ending, Outcome, Priority, Progress, Served};
use crate::units::Time;

/// A request to the gateway. `T` is the caller's own description of what to send.
#[derive(Clone)]
pub struct Request<T> {
    /// This id is the same on every attempt of a call.
    pub identity: u64,
    /// This key is the same for requests with the same body.
    pub content: Option<u64>,
    pub class: usize,
    /// Requests that open alike have the same key. It is `None` for a request that has a server of its
    /// own, and so is not routed.
    pub prefix: Option<u64>,
    pub demand: Demand,
    pub deadline: Option<Time>,
    pub streams: bool,
    pub payload: T,
}

pub enum Out<T> {
    /// Send the request. `replica` is `None` if it is not routed, or if no replica is ready.
    Execute { execution: u64, replica: Option<usize>, payload: T, is_retry: bool },
    /// The execution has ended. Hang up if it is still open.
    Close { execution: u64, at: Time, outcome: Outcome },
    /// No request will be served from this execution any more, so its state can be dropped.
    Forget { execution: u64 },
    /// The reply to this request has made progress.
    Progress { request: u64, at: Time, progress: Progress },
    /// This request has its final answer.
    Answer { request: u64, at: Time, ending: Ending, served: Served },
}

/// The resources that a job takes up while it runs.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub priority: Priority,
    pub prompt_tokens: u64,
    pub max_tokens: u64,
}
