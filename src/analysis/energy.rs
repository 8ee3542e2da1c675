//! The energy that the GPUs used, from the growth of their counters.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;

use crate::record::GpuReading;
use crate::terms::Repeat;

#[derive(Clone, Copy, Debug, Default, Serialize, JsonSchema)]
pub struct Energy {
    /// All that the GPUs used while the calls ran, their idle power included.
    pub energy_j: Option<f64>,
    /// Over the output tokens of the completed calls.
    pub joules_per_output_token: Option<f64>,
    pub wasted_energy_j: Option<f64>,
    /// Says that `wasted_energy_j` is an estimate, and how it is made.
    pub wasted_energy_is: Option<&'static str>,
}

/// Holds the latest reading of each GPU's counter in each repeat.
#[derive(Default)]
pub struct Counters(BTreeMap<(Repeat, u32), f64>);

/// The energy of the samples so far.
#[derive(Clone, Copy, Default)]
pub struct Joules {
    sum: Option<f64>,
    /// Some GPU lacked its counter, so the sum would be too low.
    is_partial: bool,
}

impl Counters {
    /// Returns the energy since the repeat's previous sample.
    pub fn growth(&mut self, repeat: Repeat, readings: &[GpuReading]) -> Joules {
        let mut growth = Joules::default();
        for gpu in readings {
            match (gpu.energy_j, self.0.get(&(repeat, gpu.index))) {
                // A counter that fell was reset with the driver.
                (Some(now), Some(&before)) if now < before => growth.is_partial = true,
                (Some(now), Some(&before)) => *growth.sum.get_or_insert(0.0) += now - before,
                (None, None) => growth.is_partial = true,
                // The next reading makes up for one that failed.
                (Some(_), None) | (None, Some(_)) => {}
            }
            self.0.extend(gpu.energy_j.map(|now| ((repeat, gpu.index), now)));
        }
        growth
    }
}

impl Joules {
    pub fn add(&mut self, other: Self) {
        self.sum = self.sum.into_iter().chain(other.sum).reduce(|a, b| a + b);
        self.is_partial |= other.is_partial;
    }

    pub fn total(self) -> Option<f64> {
        self.sum.filter(|_| !self.is_partial)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::terms::CacheState;

    fn total(samples: &[(u64, [Option<f64>; 2])]) -> Option<f64> {
        let (mut counters, mut joules) = (Counters::default(), Joules::default());
        for &(repeat, readings) in samples {
            let reading = |(index, energy_j)| GpuReading { index, energy_j, ..Default::default() };
            let readings: Vec<_> = (0..).zip(readings).map(reading).collect();
            joules.add(counters.growth(Repeat { state: CacheState::Warm, repeat }, &readings));
        }
        joules.total()
    }

    #[test]
    fn only_the_growth_within_repeats_counts_and_a_missing_gpu_makes_it_unknown() {
        let both = |joules| [Some(joules); 2];
        let failed_once = (1, [None, Some(103.0)]);
        let samples =
            [(1, both(100.0)), failed_once, (1, both(110.0)), (2, both(500.0)), (2, both(501.0))];
        assert_eq!(total(&samples), Some(22.0));
        assert_eq!(total(&[(1, [Some(1.0), None]), (1, [Some(9.0), None])]), None);
        assert_eq!(total(&[(1, both(100.0)), (1, both(5.0)), (1, both(9.0))]), None);
    }
}
