//! The settings in workload and policy files, and their readers. A value that exists is valid.

mod fault;
mod gateway;
mod policy;
mod retry;
#[cfg(test)]
mod schema_tests;
mod shipped;
pub mod toml_text;
mod workload;

pub use fault::{Fault, FaultKind, require_replicas};
pub use gateway::{
    AimdRule, BreakerRule, Cancel, GatewayRule, Order, Ramp, Route, Signal, TokenRate,
};
pub use policy::Policy;
pub use retry::{AboveMax, Backoff, BudgetRule, HintRule, Jitter, OnDisconnect, OnTimeout, Preset};
pub use retry::{RetryRule, Streams, Trigger};
pub use shipped::Shipped;
pub use workload::{Arrivals, Class, Cue, InTokens, InWords, JudgeSettings, Length, TaskShape};
pub use workload::{Destination, Images, OwnField, variable_name};
pub use workload::{Lengths, Load, MOST_REPEATS, Phase, Repeats, Replay, Reuse, Sampling};
pub use workload::{PromptSource, ServerSettings, Synthetic, TimeUnit, Trace, Workload, load_tree};
