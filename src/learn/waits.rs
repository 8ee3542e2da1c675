//! Finds a client's backoff from the pauses between its attempts, and notices a loop within a loop.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::Attempt;
use crate::config::{Backoff, Jitter};
use crate::units::significant;

/// A client spends about this long on an error and its next request, whatever its backoff.
const NOISE_S: f64 = 0.03;
/// Its first failure can take this long, as it loads the code that handles one.
const FIRST_NOISE_S: f64 = 0.1;
/// A pause can seem shorter than it was only if a hang-up is noticed late.
const EARLY_NOISE_S: f64 = 0.005;
/// A smaller share of a wait is noise, and a larger one is full jitter that noise has narrowed.
const PARTIAL_JITTER: RangeInclusive<f64> = 0.1..=0.8;
/// With this many waits, one that a busy machine has delayed can be told from the rest.
const ENOUGH_TO_TRIM: usize = 8;
/// A further setting must explain the waits by this much better, as a log-likelihood.
const COST_OF_A_SETTING: f64 = 1.5;
/// A cap costs more, because the last few waits of a random backoff are often all short by chance.
const COST_OF_A_CAP: f64 = 3.5;
/// This many waits place the end of a fully random range within 10%, 49 times in 50.
const WAITS_FOR_WIDE_JITTER: usize = 80;
/// A jitter of up to this share of the base is narrow, and takes fewer.
const NARROW_JITTER: f64 = 0.3;
const WAITS_FOR_NARROW_JITTER: usize = 30;
const MOST_FURTHER_CALLS: usize = 32;
/// The highest value was delayed if it lies this many usual gaps above the next one.
const GAPS_TO_AN_OUTLIER: f64 = 5.0;

/// A pause in seconds, with the number of retries that its layer had made before it.
pub type Wait = (u32, f64);

/// Returns the pauses of one call. One that follows an attempt which was left open is missing.
pub fn of_call(attempts: &[Attempt]) -> impl Iterator<Item = Wait> {
    let pause = |(retries, pair): (u32, &[Attempt])| {
        let ended = pair[0].ended.filter(|_| !pair[0].is_left_open_for(&pair[1]))?;
        Some((retries, pair[1].arrived.saturating_sub(ended).as_secs_f64()))
    };
    (0..).zip(attempts.windows(2)).filter_map(pause)
}

/// Returns the median pause before each retry.
pub fn medians(waits: &[Wait]) -> Vec<f64> {
    let mut by_retry = BTreeMap::<u32, Vec<f64>>::new();
    waits.iter().for_each(|&(retries, seconds)| by_retry.entry(retries).or_default().push(seconds));
    by_retry.into_values().filter_map(median).collect()
}

pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

/// Returns the attempts of the inner loop, if `call` is several rounds of one. The SDKs' count of
/// retries shows that for sure. Otherwise the `waits` must fall back and repeat.
pub fn inner_attempts(call: &[Attempt], waits: &[Wait]) -> Option<usize> {
    let pauses = medians(waits);
    let is_near = |a: f64, b: f64| (a - b).abs() <= 0.3 * a.max(b) + NOISE_S;
    let fits = |&inner: &usize| match call[0].sdk_retries {
        Some(_) => {
            (0..).zip(call).all(|(number, one)| one.sdk_retries == Some(number % inner as u32))
        }
        None if pauses.len() + 1 != call.len() => false,
        None => {
            let within_rounds = (inner..pauses.len()).filter(|place| place % inner != inner - 1);
            within_rounds.clone().all(|place| is_near(pauses[place], pauses[place % inner]))
                && pauses[..inner].iter().any(|&earlier| earlier > 1.5 * pauses[inner] + NOISE_S)
        }
    };
    (2..call.len()).filter(|&inner| call.len().is_multiple_of(inner)).find(fits)
}

/// Splits the waits into those of the outer loop and those of an inner loop of `inner` attempts.
pub fn by_loop(waits: &[Wait], inner: u32) -> [Vec<Wait>; 2] {
    let (outer, within): (Vec<Wait>, Vec<Wait>) =
        waits.iter().partition(|(retries, _)| retries % inner == inner - 1);
    let renumbered = |waits: Vec<Wait>, number: &dyn Fn(u32) -> u32| {
        waits.into_iter().map(|(retries, seconds)| (number(retries), seconds)).collect()
    };
    [renumbered(outer, &|retries| retries / inner), renumbered(within, &|retries| retries % inner)]
}

/// Returns the backoff under which the waits are most likely, or `None` if there are no pauses.
pub fn fit(waits: &[Wait]) -> Option<Backoff> {
    let last = waits.iter().map(|&(retries, _)| retries).max()?;
    median(waits.iter().map(|&(_, seconds)| seconds).collect()).filter(|&usual| usual > NOISE_S)?;
    let caps = (0..=last.min(20)).map(Some).chain([None]);
    let candidates = caps.flat_map(|capped_from| candidates(waits, capped_from));
    let scored = candidates.map(|backoff| (misfit(&backoff, waits), backoff));
    scored.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, backoff)| backoff)
}

/// Returns how many more calls of `attempts` it takes to measure the backoff, given its jitter.
pub fn further_calls(waits: &[Wait], attempts: usize) -> usize {
    let Some(backoff) = fit(waits) else { return 0 };
    let share = match backoff.jitter {
        Jitter::None => 0.0,
        Jitter::Share(share) => share,
        _ => 1.0,
    };
    let spread = share + backoff.extra.unwrap_or_default().div_duration_f64(backoff.base);
    let wanted = match spread {
        0.0 => 0,
        ..=NARROW_JITTER => WAITS_FOR_NARROW_JITTER,
        _ => WAITS_FOR_WIDE_JITTER,
    };
    wanted.saturating_sub(waits.len()).div_ceil(attempts - 1).min(MOST_FURTHER_CALLS)
}

/// Proposes a backoff of each shape, whose waits stop doubling from the retry `capped_from` on.
fn candidates(waits: &[Wait], capped_from: Option<u32>) -> Vec<Backoff> {
    let is_capped = |&&(retries, _): &&Wait| capped_from.is_some_and(|from| retries >= from);
    let (capped, doubling): (Vec<&Wait>, Vec<&Wait>) = waits.iter().partition(is_capped);
    let capped: Vec<_> = capped.into_iter().map(|&(_, seconds)| seconds).collect();
    let halved = |&&(retries, seconds): &&Wait| seconds / 2f64.powi(retries.min(40) as i32);
    let bases =
        if doubling.is_empty() { capped.clone() } else { doubling.iter().map(halved).collect() };
    let shaped = |base: f64, cap: Option<f64>| Backoff {
        base: rounded(base),
        cap: cap.map(|cap| rounded(cap.max(base))),
        jitter: Jitter::None,
        floor: None,
        extra: None,
        cumulative: false,
    };
    // A client's own delay only adds to a wait, and weighs most in the first. So all waits show where
    // the range starts, and the later ones where it ends.
    let later: Vec<_> = doubling.iter().filter(|wait| wait.0 > 0).map(halved).collect();
    let later = if later.is_empty() { &bases } else { &later };
    let (Some(low), Some(top)) = (lower_end(&bases), upper_end(later)) else { return Vec::new() };
    let steady = shaped(lower_quartile(later).unwrap_or(top), lower_quartile(&capped));
    let (highest, lowest) = (shaped(top, upper_end(&capped)), shaped(low, lower_end(&capped)));
    let shortest = waits.iter().map(|wait| wait.1).fold(f64::INFINITY, f64::min);
    let beyond =
        |&(retries, seconds): &Wait| seconds - lowest.wait(retries, None, 0.0).as_secs_f64();
    let has_later = waits.iter().any(|wait| wait.0 > 0);
    let extras: Vec<_> = waits.iter().filter(|wait| wait.0 > 0 || !has_later).map(beyond).collect();
    let extra = upper_end(&extras).unwrap_or(0.0);
    let share = ((1.0 - low / top) * 100.0).round() / 100.0;
    let full = Backoff { jitter: Jitter::Full, ..highest };
    let all = [
        Some(steady),
        PARTIAL_JITTER
            .contains(&share)
            .then_some(Backoff { jitter: Jitter::Share(share), ..highest }),
        Some(full),
        (shortest > FIRST_NOISE_S)
            .then_some(Backoff { floor: Some(rounded(shortest.min(top))), ..full }),
        (extra > 2.0 * NOISE_S).then_some(Backoff { extra: Some(rounded(extra)), ..lowest }),
    ];
    all.into_iter().flatten().collect()
}

fn sorted(values: &[f64]) -> Vec<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted
}

fn lower_quartile(values: &[f64]) -> Option<f64> {
    sorted(values).get(values.len() / 4).copied()
}

/// Estimates where the uniform range starts that the values were drawn from. They lie evenly apart
/// on average, so there is one such gap below the lowest too.
fn lower_end(values: &[f64]) -> Option<f64> {
    let (sorted, middle) = (sorted(values), values.len() / 2);
    let gap = (sorted.get(middle)? - sorted[0]) / middle.max(1) as f64;
    Some((sorted[0] - gap).max(0.0))
}

/// Estimates where that range ends.
fn upper_end(values: &[f64]) -> Option<f64> {
    let sorted = sorted(values);
    match sorted[..] {
        [lowest, .., second, highest] if sorted.len() >= ENOUGH_TO_TRIM => {
            let gap = (second - lowest) / (sorted.len() - 2) as f64;
            let is_outlier = highest - second > GAPS_TO_AN_OUTLIER * gap;
            Some(if is_outlier { second + 2.0 * gap } else { highest + gap })
        }
        _ => sorted.last().copied(),
    }
}

/// Returns minus the log-likelihood of the waits. A narrow range that holds them all is best.
fn misfit(backoff: &Backoff, waits: &[Wait]) -> f64 {
    let of_wait = |&(retries, seconds): &Wait| {
        let [low, high] =
            [0.0, 1.0].map(|chance| backoff.wait(retries, None, chance).as_secs_f64());
        let high = high + backoff.extra.unwrap_or_default().as_secs_f64();
        let late = if retries == 0 { FIRST_NOISE_S } else { NOISE_S } + 0.01 * high;
        let early = EARLY_NOISE_S + 0.01 * low;
        let outside = ((low - seconds) / early).max((seconds - high) / late).max(0.0);
        (high - low + early + late).ln() + 2.0 * (outside * outside).ln_1p()
    };
    let settings =
        [backoff.floor.is_some(), backoff.extra.is_some(), backoff.jitter != Jitter::None];
    waits.iter().map(of_wait).sum::<f64>()
        + COST_OF_A_SETTING * settings.iter().filter(|&&is_set| is_set).count() as f64
        + backoff.cap.map_or(0.0, |_| COST_OF_A_CAP)
}

/// Rounds to two digits, because no time here is measured better.
pub fn rounded(seconds: f64) -> Duration {
    Duration::from_millis((significant(seconds, 2) * 1e3).round().max(1.0) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Preset, RetryRule};
    use crate::terms::{Purpose, Random};

    /// Draws the waits of seven calls and of the further ones that those call for. The client takes up
    /// to 20 ms of its own, and up to 100 ms before its first retry.
    fn drawn(backoff: Backoff, attempts: u32, seed: u64) -> Vec<Wait> {
        let mut random = Random::new(seed, Purpose::Jitter, [0, 0]);
        let mut wait = |retries| {
            let pause = backoff.wait(retries, None, random.unit())
                + backoff.extra.unwrap_or_default().mul_f64(random.unit());
            (retries, pause.as_secs_f64() + if retries == 0 { 0.1 } else { 0.02 } * random.unit())
        };
        let mut waits: Vec<_> = (0..7).flat_map(|_| 0..attempts - 1).map(&mut wait).collect();
        let further = further_calls(&waits, attempts as usize);
        waits.extend((0..further).flat_map(|_| 0..attempts - 1).map(wait));
        waits
    }

    fn mean_waits(backoff: &Backoff, attempts: u32) -> f64 {
        let extra = backoff.extra.unwrap_or_default() / 2;
        (0..attempts - 1)
            .map(|retries| (backoff.wait(retries, None, 0.5) + extra).as_secs_f64())
            .sum()
    }

    #[test]
    fn the_base_of_each_preset_is_found_within_a_tenth_for_nineteen_seeds_in_twenty() {
        use Preset::{Celery, LiteLlm, PythonSdk, Tenacity, VercelAi};
        let of_presets = [PythonSdk, VercelAi, Tenacity, Celery, LiteLlm];
        let mut layers = of_presets.map(|preset| preset.layers().remove(0)).to_vec();
        let random = layers[0].backoff.map(|sdk| Backoff { jitter: Jitter::Full, ..sdk });
        layers.push(RetryRule { backoff: random, ..layers[0].clone() });
        for layer in layers {
            let truth = layer.backoff.unwrap();
            let is_found = |&seed: &u64| {
                let found = fit(&drawn(truth, layer.attempts, seed)).unwrap();
                let ratios = [
                    found.base.div_duration_f64(truth.base),
                    mean_waits(&found, layer.attempts) / mean_waits(&truth, layer.attempts),
                ];
                ratios.iter().all(|ratio| (0.9..=1.1).contains(ratio))
            };
            let found = (0..200).filter(is_found).count();
            assert!(found >= 190, "{truth:?}: {found} of 200");
        }
    }

    #[test]
    fn a_cap_is_found_and_no_pause_is_no_backoff() {
        let waits: Vec<_> = [0.2, 0.4, 0.8, 1.0, 1.0]
            .repeat(3)
            .into_iter()
            .zip((0..5).cycle())
            .map(|(s, n)| (n, s))
            .collect();
        let found = fit(&waits).unwrap();
        assert_eq!(
            (found.base.as_millis(), found.cap, found.jitter),
            (200, Some(Duration::from_secs(1)), Jitter::None)
        );
        assert_eq!(fit(&[(0, 0.002), (1, 0.004)]), None);
    }

    #[test]
    fn waits_that_fall_back_and_repeat_are_an_inner_loop_and_others_are_not() {
        let inner = |pauses: &[f64]| {
            let attempt =
                Attempt { arrived: Duration::ZERO, ended: None, sdk_retries: None, streams: false };
            inner_attempts(
                &vec![attempt; pauses.len() + 1],
                &Vec::from_iter((0..).zip(pauses.iter().copied())),
            )
        };
        assert_eq!(inner(&[0.5, 1.0, 2.0, 0.5, 1.0, 4.0, 0.5, 1.0]), Some(3));
        assert_eq!(inner(&[0.2, 1.0, 0.2]), Some(2));
        assert_eq!(inner(&[1.0, 2.0, 4.0, 8.0, 8.0]), None);
        assert_eq!(inner(&[1.0; 5]), None);
    }
}
