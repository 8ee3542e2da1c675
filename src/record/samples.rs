//! Lines of `samples.jsonl`.

use serde::{Deserialize, Serialize};

use super::GpuInfo;
use crate::terms::{Gauges, Repeat};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sample {
    #[serde(flatten)]
    pub repeat: Repeat,
    pub at_us: u64,
    /// This says whose `/metrics` were read, if there are several servers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replica: Option<usize>,
    #[serde(flatten)]
    pub reading: Reading,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reading {
    Gpus(Vec<GpuReading>),
    Server(ServerReading),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GpuReading {
    pub index: u32,
    pub memory_mib: Option<f64>,
    pub server_memory_mib: Option<f64>,
    pub utilisation_pct: Option<f64>,
    pub power_w: Option<f64>,
    /// This is the GPU's counter, so only its growth has a meaning.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub energy_j: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ServerReading {
    pub waiting: Option<f64>,
    pub running: Option<f64>,
    pub kv_use_pct: Option<f64>,
    pub totals: Option<Totals>,
}

/// vLLM's cumulative counters for the requests that have finished since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    pub queue: Total,
    pub prefill: Total,
    pub decode: Total,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Total {
    pub seconds: f64,
    pub requests: f64,
}

impl Reading {
    /// Converts the reading to the gauges that a gateway steers by.
    pub fn gauges(&self, gpus: &[GpuInfo]) -> Gauges {
        let percent = |reading: &GpuReading| {
            let gpu = gpus.iter().find(|gpu| gpu.index == reading.index)?;
            Some(reading.memory_mib? / gpu.total_memory_mib? * 100.0)
        };
        match self {
            Self::Server(reading) => {
                Gauges { kv_use_pct: reading.kv_use_pct, gpu_memory_pct: None }
            }
            Self::Gpus(readings) => Gauges {
                kv_use_pct: None,
                gpu_memory_pct: readings.iter().filter_map(percent).reduce(f64::max),
            },
        }
    }
}
