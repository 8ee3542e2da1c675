//! A simulated model server, in virtual time. Nothing that it gives is a measurement.

mod model;
mod server;
#[cfg(test)]
mod tests;
mod wire;

pub use model::Model;
pub use server::{Cache, Order, Said, SimServer, Work};
pub use wire::{count_tokens, deliver};
