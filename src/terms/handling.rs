//! When a server sends a stream's headers, and what it does with work whose client has hung up.
//!
//! These decide how a storm ends, and they differ between builds of one server.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HeadersSent {
    OnArrival,
    OnStart,
    WithFirstToken,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AbandonedQueued {
    Dropped,
    /// The request keeps its place for as long as the server is busy, and is then started.
    Kept,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AbandonedRunning {
    /// The request is stopped after the batch that it is in.
    Stopped,
    StoppedAfterPrefill,
    /// The server notices only when it cannot write a token, so an unstreamed answer runs on.
    StoppedAtNextWrite,
    Finished,
}

/// What a probe saw of a server. A field is `None` if the probe could not tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handling {
    pub headers: Option<HeadersSent>,
    pub abandoned_queued: Option<AbandonedQueued>,
    pub abandoned_running: Option<AbandonedRunning>,
}

impl HeadersSent {
    pub const ALL: [Self; 3] = [Self::OnArrival, Self::OnStart, Self::WithFirstToken];
}

impl AbandonedQueued {
    pub const ALL: [Self; 2] = [Self::Dropped, Self::Kept];
}

impl AbandonedRunning {
    pub const ALL: [Self; 4] =
        [Self::Stopped, Self::StoppedAfterPrefill, Self::StoppedAtNextWrite, Self::Finished];
}

impl Handling {
    pub fn words(self) -> String {
        let headers = match self.headers {
            Some(HeadersSent::OnArrival) => "a stream's headers are sent on arrival",
            Some(HeadersSent::OnStart) => "a stream's headers are sent when it leaves the queue",
            Some(HeadersSent::WithFirstToken) => "a stream's headers come with its first token",
            None => "it is not known when headers are sent",
        };
        let queued = match self.abandoned_queued {
            Some(AbandonedQueued::Dropped) => "is dropped from the queue",
            Some(AbandonedQueued::Kept) => "stays in the queue",
            None => "may or may not stay in the queue",
        };
        let running = match self.abandoned_running {
            Some(AbandonedRunning::Stopped) => "is stopped",
            Some(AbandonedRunning::StoppedAfterPrefill) => "is stopped after its prefill",
            Some(AbandonedRunning::StoppedAtNextWrite) => "is stopped only if it is streamed",
            Some(AbandonedRunning::Finished) => "is finished all the same",
            None => "may or may not be stopped",
        };
        format!("an abandoned request {queued}, and once it runs it {running}; {headers}")
    }
}
