//! A simulated model server, in virtual time. Nothing that it gives is a measurement.

mod behaviour;
mod cache;
mod decoding;
mod engine;
mod fitted;
mod lengths;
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
pub use fitted::Fitted;
pub use lengths::{PromptTokens, ShortAnswers};
pub use reply::SimReply;
pub use sequence::SimRequest;
pub use server::SimServer;
pub use server_profile::ServerProfile;
pub use wire::{count_tokens, deliver};
