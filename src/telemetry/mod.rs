//! Samples taken beside the load, on the run's clock.

mod amd;
mod driver;
mod gpu;
pub mod metrics;
mod nvidia;
mod prometheus;
mod run_metrics;

pub use gpu::Gpus;
pub use metrics::{scrape, scrape_endpoint};
pub use run_metrics::{RunMetrics, add_metric, label};
