//! A simulated model server, with no clock of its own. Nothing that it gives is a measurement.

mod behaviour;
mod cache;
mod decoding;
mod dialect;
mod engine;
mod faults;
mod fitted;
mod lengths;
mod models;
mod reply;
mod scheduler;
mod sequence;
mod server;
mod server_profile;
#[cfg(test)]
mod tests;
mod wire;

pub use behaviour::{KEEPS_ABANDONED_WORK, POOLS_KV_CACHE, TOKENS_IN_A_MIB};
pub use cache::{Cache, Part};
pub use dialect::{AnswerWriter, Inference, Metrics, SideReply, side_route};
pub use fitted::Fitted;
pub use lengths::{PromptTokens, ShortAnswers};
pub use reply::{SimReply, Usage};
pub use sequence::SimRequest;
pub use server::SimServer;
pub use server_profile::ServerProfile;
pub use wire::{count_tokens, deliver};
