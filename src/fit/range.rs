//! Finds how far the real server's speed may lie from the fitted one.
//!
//! Each stretch of the run is given the slowness at which its simulated times add up to its real
//! ones. The stretches differ by chance, by drift and by what the fit misses, and so may the next run.

use statrs::distribution::{ContinuousCDF, StudentsT};

use super::replay;
use super::requests::{Request, Requests};
use crate::sim::ServerProfile;
use crate::terms::{Warning, WarningCode};

/// The range is meant to hold this share of further stretches.
const COVERAGE: f64 = 0.9;
/// The replay is tried at slownesses of these natural logarithms, both above and below zero.
const TRIED: [f64; 10] = [0.0, 0.01, 0.025, 0.05, 0.1, 0.17, 0.27, 0.4, 0.7, 1.4];
/// Past this change in the server's speed, a verdict on recovery can flip.
const TOLERATED: f64 = 0.15;

/// Returns the slowness of each stretch, in the order of the run.
pub fn by_stretch(server: &ServerProfile, requests: &Requests) -> Vec<f64> {
    let is_scored = |one: &&Request| one.is_fitted() || one.is_held_out();
    let real: Vec<_> = requests.all().filter(is_scored).map(|one| one.times.end_s).collect();
    let stretches = (real.len() / 25).clamp(4, 8);
    let totals = |times: &[f64]| -> Vec<f64> {
        let start = |stretch: usize| stretch * times.len() / stretches;
        (0..stretches)
            .map(|stretch| times[start(stretch)..start(stretch + 1)].iter().sum())
            .collect()
    };
    let logs = TRIED[1..].iter().rev().map(|log| -log).chain(TRIED);
    let replayed = |log: f64| {
        let times = replay::times(&server.slowed(log.exp()), requests, false);
        let scored = requests.all().zip(times).filter(|(one, _)| is_scored(one));
        (log, totals(&scored.map(|(_, times)| times.end_s).collect::<Vec<_>>()))
    };
    let tried: Vec<_> = logs.map(replayed).collect();
    let slowness = |(stretch, real_s): (usize, f64)| {
        let above = tried.iter().position(|(_, totals)| totals[stretch] >= real_s);
        let log = match above {
            Some(0) => tried[0].0,
            Some(above) => {
                let [(low, low_s), (high, high_s)] =
                    [above - 1, above].map(|at| (tried[at].0, tried[at].1[stretch]));
                low + (high - low) * (real_s - low_s) / (high_s - low_s)
            }
            None => tried[tried.len() - 1].0,
        };
        (log.exp() * 1e3).round() / 1e3
    };
    totals(&real).into_iter().enumerate().map(slowness).collect()
}

/// Returns a prediction interval for the slowness, which also holds every stretch and the fit itself.
pub fn of(by_stretch: &[f64]) -> [f64; 2] {
    let (logs, count) =
        (|| by_stretch.iter().map(|slowness| slowness.ln()), by_stretch.len() as f64);
    let mean = logs().sum::<f64>() / count;
    let variance = logs().map(|log| (log - mean).powi(2)).sum::<f64>() / (count - 1.0);
    let t =
        StudentsT::new(0.0, 1.0, count - 1.0).map_or(0.0, |t| t.inverse_cdf(0.5 + COVERAGE / 2.0));
    let width = t * (variance * (1.0 + 1.0 / count)).sqrt();
    let least = logs().fold(mean - width, f64::min).min(0.0).exp().max(0.1);
    let most = logs().fold(mean + width, f64::max).max(0.0).exp().min(10.0);
    [(least * 100.0).floor() / 100.0, (most * 100.0).ceil() / 100.0]
}

/// The held-out requests lie among the others, so their error hides a speed that wanders.
pub fn doubt(by_stretch: &[f64]) -> Option<Warning> {
    let all = || by_stretch.iter().copied();
    let (least, most) = (all().reduce(f64::min)?, all().reduce(f64::max)?);
    (most > 1.0 + TOLERATED || least < 1.0 - TOLERATED).then(|| {
        let words = format!(
            "over the stretches of the run, the server took {least:.2} to {most:.2} times as long as \
             the fit has it; either its speed wanders, or the fit misses some kind of load"
        );
        Warning::new(WarningCode::UnevenFit, words)
    })
}
