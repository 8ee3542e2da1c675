//! What a driver tells the core.

use std::time::Duration;

use super::routing::Health;
use crate::terms::{Ending, Gauges, Progress};
use crate::units::Time;

/// Each `at` is when the event happened, which may be a little before the driver's `now`.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    /// The time that `next_wake` named has come.
    Wake,
    /// An execution has received headers, its first token or more bytes.
    Progress { execution: u64, at: Time, progress: Progress },
    /// The answer has outgrown its replay buffer.
    Overflowed { execution: u64 },
    /// An execution's reply has ended.
    Answered { execution: u64, at: Time, ending: Ending, report: Report },
    /// The server's gauges have been read.
    Read(Gauges),
    /// A replica's health has been checked.
    Probed { replica: usize, health: Health },
    /// Give up all open work and start no more.
    Stop,
}

/// What the server reported about an execution that has ended.
#[derive(Clone, Copy, Debug, Default)]
pub struct Report {
    pub queue_wait: Option<Duration>,
    pub tokens: Option<u64>,
    /// The output tokens by the server's count, or else estimated from what was received. It is
    /// `None` if the reply's API is not known.
    pub output_tokens: Option<u64>,
    /// No connection was made, so no server has seen the request.
    pub was_never_sent: bool,
}
