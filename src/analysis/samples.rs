//! Peaks and means of the GPU and server samples.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;

use super::energy::{Energy, Joules};
use crate::record::{GpuInfo, GpuReading, ServerReading, Total, Totals};

/// Summarises the samples that were taken while one group of calls ran.
#[derive(Default)]
pub struct Sampled {
    pub peak_queue: Option<f64>,
    pub peak_kv_use_pct: Option<f64>,
    pub peak_gpu_memory_mib: Option<f64>,
    pub joules: Joules,
    growth: Totals,
}

/// From vLLM's counters: of every request that finished in the time, other clients' included.
#[derive(Debug, Serialize, JsonSchema)]
pub struct ServerMeans {
    pub requests: f64,
    pub queue_wait_ms: f64,
    pub prefill_ms: f64,
    pub decode_ms: f64,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct GpuSummary {
    /// These figures cover all GPUs together.
    #[serde(flatten)]
    pub total: GpuFigures,
    #[serde(flatten)]
    pub energy: Energy,
    pub samples: u64,
    pub devices: Vec<GpuDevice>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct GpuDevice {
    #[serde(flatten)]
    pub info: GpuInfo,
    #[serde(flatten)]
    pub figures: GpuFigures,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct GpuFigures {
    pub peak_memory_mib: Option<f64>,
    pub peak_server_memory_mib: Option<f64>,
    pub mean_utilisation_pct: Option<f64>,
    pub mean_power_w: Option<f64>,
    pub peak_power_w: Option<f64>,
}

impl Sampled {
    pub fn add_server(&mut self, reading: &ServerReading, previous: Option<Totals>) {
        raise(&mut self.peak_queue, reading.waiting);
        raise(&mut self.peak_kv_use_pct, reading.kv_use_pct);
        if let Some((now, before)) = reading.totals.zip(previous) {
            grow(&mut self.growth.queue, before.queue, now.queue);
            grow(&mut self.growth.prefill, before.prefill, now.prefill);
            grow(&mut self.growth.decode, before.decode, now.decode);
        }
    }

    pub fn add_gpus(&mut self, readings: &[GpuReading]) {
        raise(&mut self.peak_gpu_memory_mib, together(readings).memory_mib);
    }

    pub fn server_means(&self) -> Option<ServerMeans> {
        let mean_ms =
            |total: Total| (total.requests > 0.0).then(|| total.seconds / total.requests * 1e3);
        Some(ServerMeans {
            requests: self.growth.queue.requests,
            queue_wait_ms: mean_ms(self.growth.queue)?,
            prefill_ms: mean_ms(self.growth.prefill)?,
            decode_ms: mean_ms(self.growth.decode)?,
        })
    }
}

/// Adds a counter's increase. A counter that fell was reset by a restart, and counts from zero.
fn grow(growth: &mut Total, before: Total, now: Total) {
    let was_reset = now.requests < before.requests || now.seconds < before.seconds;
    let before = if was_reset { Total::default() } else { before };
    growth.seconds += now.seconds - before.seconds;
    growth.requests += now.requests - before.requests;
}

pub fn raise(peak: &mut Option<f64>, value: Option<f64>) {
    *peak = peak.iter().copied().chain(value).reduce(f64::max);
}

/// Combines the readings of all GPUs. A sum that lacks one GPU would be too low, so it is unknown.
/// The server's memory is the exception, because the server may use only some GPUs.
pub fn together(readings: &[GpuReading]) -> GpuReading {
    let sum =
        |figure: fn(&GpuReading) -> Option<f64>| readings.iter().map(figure).sum::<Option<f64>>();
    let server_memory = readings.iter().filter_map(|gpu| gpu.server_memory_mib);
    GpuReading {
        index: 0,
        memory_mib: sum(|gpu| gpu.memory_mib),
        server_memory_mib: server_memory.reduce(|a, b| a + b),
        utilisation_pct: sum(|gpu| gpu.utilisation_pct)
            .map(|sum| sum / readings.len().max(1) as f64),
        power_w: sum(|gpu| gpu.power_w),
        energy_j: None,
    }
}

/// Accumulates the GPU samples of the whole run, cold and warm.
#[derive(Default)]
pub struct GpuTally {
    samples: u64,
    total: DeviceTally,
    devices: BTreeMap<u32, DeviceTally>,
}

#[derive(Default)]
struct DeviceTally {
    peak_memory: Option<f64>,
    peak_server_memory: Option<f64>,
    peak_power: Option<f64>,
    utilisation: Mean,
    power: Mean,
}

#[derive(Default)]
struct Mean {
    sum: f64,
    count: f64,
}

impl GpuTally {
    pub fn add(&mut self, readings: &[GpuReading]) {
        self.samples += 1;
        self.total.add(&together(readings));
        readings.iter().for_each(|gpu| self.devices.entry(gpu.index).or_default().add(gpu));
    }

    pub fn summary(&self, infos: &[GpuInfo]) -> Option<GpuSummary> {
        let device = |info: &GpuInfo| {
            let figures = self.devices.get(&info.index)?.figures();
            Some(GpuDevice { info: info.clone(), figures })
        };
        let devices = infos.iter().filter_map(device).collect();
        let (total, samples) = (self.total.figures(), self.samples);
        (samples > 0).then_some(GpuSummary { total, energy: Energy::default(), samples, devices })
    }
}

impl DeviceTally {
    fn add(&mut self, reading: &GpuReading) {
        raise(&mut self.peak_memory, reading.memory_mib);
        raise(&mut self.peak_server_memory, reading.server_memory_mib);
        raise(&mut self.peak_power, reading.power_w);
        for (mean, value) in
            [(&mut self.utilisation, reading.utilisation_pct), (&mut self.power, reading.power_w)]
        {
            mean.sum += value.unwrap_or(0.0);
            mean.count += f64::from(value.is_some());
        }
    }

    fn figures(&self) -> GpuFigures {
        let mean = |mean: &Mean| (mean.count > 0.0).then(|| mean.sum / mean.count);
        GpuFigures {
            peak_memory_mib: self.peak_memory,
            peak_server_memory_mib: self.peak_server_memory,
            mean_utilisation_pct: mean(&self.utilisation),
            mean_power_w: mean(&self.power),
            peak_power_w: self.peak_power,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_that_drops_gives_no_negative_difference() {
        let totals = |seconds, requests| {
            let total = Total { seconds, requests };
            Totals { queue: total, prefill: total, decode: total }
        };
        let scrapes =
            [totals(100.0, 50.0), totals(104.0, 52.0), totals(2.0, 1.0), totals(4.0, 2.0)];
        let mut sampled = Sampled::default();
        for pair in scrapes.windows(2) {
            sampled.add_server(
                &ServerReading { totals: Some(pair[1]), ..Default::default() },
                Some(pair[0]),
            );
        }
        let means = sampled.server_means().unwrap();
        assert_eq!((means.requests, means.queue_wait_ms), (4.0, 2000.0));
    }
}
