//! Relates the energy of groups of calls to their tokens, useful and wasted.

use super::energy::Energy;
use super::stats::Stats;

const HOW_WASTE_IS_ESTIMATED: &str = "an estimate: the energy, times the share of all computed \
    tokens that went to answers which nobody got";

impl Energy {
    /// Adds up groups of calls that did not run at the same time.
    pub fn of(groups: &[&Stats]) -> Self {
        let sum =
            |pick: fn(&Stats) -> Option<f64>| groups.iter().copied().map(pick).sum::<Option<f64>>();
        let energy_j = sum(|stats| stats.energy_j).filter(|_| !groups.is_empty());
        let output = sum(|stats| Some(stats.output_tokens? as f64)).filter(|&all| all > 0.0);
        let wasted_energy_j = sum(wasted_j).filter(|_| energy_j.is_some());
        Self {
            energy_j,
            joules_per_output_token: energy_j.zip(output).map(|(joules, tokens)| joules / tokens),
            wasted_energy_j,
            wasted_energy_is: wasted_energy_j.map(|_| HOW_WASTE_IS_ESTIMATED),
        }
    }
}

fn wasted_j(stats: &Stats) -> Option<f64> {
    let (waste, tokens) = (stats.storm.wasted?, stats.gaps.tokens);
    let computed = stats.prompt_tokens?.saturating_sub(tokens.cached.counted);
    let useful = computed as f64 + tokens.output.total()? as f64;
    let wasted = waste.prompt_tokens as f64 + waste.output_tokens as f64;
    Some(stats.energy_j? * wasted / (useful + wasted).max(1.0))
}
