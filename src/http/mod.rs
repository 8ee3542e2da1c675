//! HTTP to the server: reqwest for side routes and the gateway, and a timed client for the load.

mod content;
mod endpoint;
pub mod retry_after;
pub mod timed;
mod tls;

use std::time::Duration;

pub use content::content;
pub use endpoint::{Endpoint, Reply, SIDE_TIMEOUT, TransportFailure};
pub use retry_after::{add_retry_after, hint};

/// The header that tells a stand-alone gateway a request's class.
pub const CLASS_HEADER: &str = "x-stormgauge-class";

/// How long an idle connection is kept. vLLM and llama.cpp close one after 5 s, and reusing it at
/// that moment would fail a call.
pub const IDLE_CONNECTION: Duration = Duration::from_secs(2);
