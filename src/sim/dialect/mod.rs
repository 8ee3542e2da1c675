//! The simulated server's side of HTTP: its requests, answers, side routes and metrics, in the
//! words of the real server. The driver in `proxy` brings the clock and the sockets.

mod answer;
mod metrics;
mod request;
mod side_routes;
#[cfg(test)]
mod tests;

pub use answer::AnswerWriter;
pub use metrics::Metrics;
pub use request::Inference;
pub use side_routes::{SideReply, side_route};

/// The server lists its model under this name, and answers under any other too.
const MODEL: &str = "simulated";
