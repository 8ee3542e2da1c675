//! The run folder. Its records are the truth: every figure is computed from them.
//!
//! The types here are the stored format. A field may be added, but none renamed or removed.
//! Every `_us` time counts microseconds from the start of the run.

mod calls;
mod events;
mod figures;
mod header;
mod join;
mod lines;
pub mod manifest;
mod messages;
mod open_calls;
mod reader;
mod relay;
mod samples;
mod wholeness;
mod writer;

pub use calls::{Assessment, AttemptRecord, CallContext, CallRecord, Caller, ExecutionRecord};
pub use calls::{Observed, Place, Straggler, Verdict};
pub use events::{
    ColdMethod, Effort, FaultMethod, FaultRecord, ModelLoad, Outlook, PredictedRange, RunEnd,
    RunEvent,
};
pub use figures::{FASTEST_TOKEN_US, Figures};
pub use header::*;
pub use join::Join;
pub use messages::Messages;
pub use open_calls::OpenCallLine;
pub use reader::Run;
pub use relay::{Passage, Relayed, Way};
pub use samples::{GpuReading, Reading, Sample, ServerReading, Total, Totals};
pub use wholeness::Wholeness;
pub use writer::{Claim, Record, Recorder, Writer, next_in_batches};

pub const FORMAT: u64 = 1;

pub const HEADER: &str = "run.json";
const CALLS: &str = "calls.jsonl";
const EXECUTIONS: &str = "executions.jsonl";
const STRAGGLERS: &str = "stragglers.jsonl";
const VERDICTS: &str = "verdicts.jsonl";
pub const OPEN_CALLS: &str = "open_calls.jsonl";
const PASSAGES: &str = "passages.jsonl";
const RELAYED: &str = "relayed.jsonl";
const SAMPLES: &str = "samples.jsonl";
const EVENTS: &str = "events.jsonl";
pub const SUMMARY: &str = "summary.json";
pub const REPORT: &str = "report.html";
