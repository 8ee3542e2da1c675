//! Tests the error rates of a run that is judged after every pair, and stops once it is decided.

use super::Finding::{Fail, Inconclusive, Pass};
use super::tests::{TRIALS, log_normal, p95, points, rate};
use super::*;
use crate::config::MOST_REPEATS;
use crate::schedule::Backlog;
use crate::terms::{Purpose, Random};

const SLICE: usize = 100;
const MOST_CALLS: usize = 3000;
/// The queue's unit of time is the mean service time, which is taken as a second.
const MICROS: f64 = 1e6;

fn judge(baseline: &[f64], candidate: &[f64]) -> Finding {
    let ratios = Paired::ratios(&points(baseline), &points(candidate), Way::Down, 0.1);
    ratios.with_looks(Looks::Many).finding()
}

/// Returns the first finding that is not inconclusive.
fn until_decided(candidate: &[f64]) -> Finding {
    let baseline = vec![100.0; candidate.len()];
    let mut looks =
        (1..=candidate.len()).map(|pairs| judge(&baseline[..pairs], &candidate[..pairs]));
    looks.find(|&finding| finding != Inconclusive).unwrap_or(Inconclusive)
}

#[test]
fn a_hundred_looks_at_a_change_just_at_the_limit_are_wrong_about_one_time_in_twenty() {
    // The noise is far above the least that a pass assumes, which is the hardest case.
    let trial = |trial| {
        let mut random = Random::new(trial, Purpose::Arrivals, [0, 0]);
        until_decided(&Vec::from_iter(
            (0..MOST_REPEATS).map(|_| 110.0 * log_normal(&mut random, 0.2)),
        ))
    };
    let findings: Vec<_> = (0..TRIALS).map(trial).collect();
    let rates = [Pass, Fail].map(|wanted| rate(&findings, wanted));
    println!("at the limit, over {MOST_REPEATS} looks: pass and fail {rates:?}");
    assert!(rates.iter().all(|&rate| rate <= 6.0));
}

#[test]
fn making_pairs_worse_never_earns_a_pass_wherever_the_run_then_stops() {
    let mut stopped_apart = 0;
    for trial in 0..5 * TRIALS {
        let mut random = Random::new(trial, Purpose::Arrivals, [1, 0]);
        // A machine that is slow at first gives early failures that later pairs would undo.
        let (slow_pairs, noise) = (random.between([0, 5]), 0.15 * random.unit());
        let pair =
            |pair| log_normal(&mut random, noise) * if pair < slow_pairs { 120.0 } else { 90.0 };
        let unharmed: Vec<_> = (0..25).map(pair).collect();
        let harm =
            |value: &f64| value * if random.unit() < 0.2 { 1.0 + random.unit() } else { 1.0 };
        let harmed: Vec<_> = unharmed.iter().map(harm).collect();
        let [was, is] = [&unharmed, &harmed].map(|pairs| until_decided(pairs));
        assert!(is != Pass || was == Pass, "{unharmed:?} is {was:?}, and {harmed:?} passes");
        stopped_apart += u64::from(was == Fail && is != Fail);
    }
    assert!(stopped_apart > 100, "only {stopped_apart} harms kept a failing run going");
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Noise {
    /// The machine's speed wanders by 3%, with a correlation time of 300 calls.
    Wandering,
    /// Its speed differs by 3% from slice to slice, independently.
    BySlice,
}

/// One side of a comparison on a first-come, first-served queue with four servers.
struct Side {
    slowdown: f64,
    /// Holds the arrival and the demand of each call that the next slice starts with.
    carried: Vec<(f64, f64)>,
    p95s: Vec<f64>,
    calls: usize,
}

impl Side {
    fn serve(&mut self, slice: &[(f64, f64)], length: f64, slowness: &[f64], carries: bool) {
        let carried = self.carried.len();
        let calls = [&self.carried[..], slice].concat();
        // The clock starts well before the slice, so that no time is negative.
        let micros = |time: f64| ((time + 1e3) * MICROS) as u64;
        let (mut free, mut ttfts) = ([f64::MIN; 4], Vec::new());
        let mut backlog = Backlog::at(micros(length));
        for (index, &(arrival, demand)) in calls.iter().enumerate() {
            let service = demand * self.slowdown * slowness[index.saturating_sub(carried)];
            let slot =
                (1..4).fold(0, |first, slot| if free[slot] < free[first] { slot } else { first });
            let start = free[slot].max(arrival);
            free[slot] = start + service;
            let first_token = start + 0.2 * service;
            ttfts.extend((index >= carried).then_some(first_token - arrival));
            backlog.add((0, index), micros(arrival), Some(micros(first_token)), micros(free[slot]));
        }
        let lead_in = backlog.lead_in();
        let before =
            |after: std::time::Duration| after.as_secs_f64() - lead_in.length.as_secs_f64();
        let again = lead_in.calls.iter().filter(|_| carries);
        self.carried = again.map(|call| (before(call.after), calls[call.prompt].1)).collect();
        self.p95s.push(p95(ttfts));
        self.calls += calls.len();
    }
}

/// Returns each slowdown's finding, and the calls that its side was sent.
fn trial(
    seed: u64,
    load: f64,
    noise: Noise,
    slowdowns: [f64; 4],
    carries: bool,
) -> [(Finding, usize); 4] {
    let mut random = Random::new(seed, Purpose::Arrivals, [load.to_bits(), noise as u64]);
    let side = |slowdown| Side { slowdown, carried: Vec::new(), p95s: Vec::new(), calls: 0 };
    let (mut baseline, mut candidates) = (side(1.0), slowdowns.map(side));
    let (mut found, length) = ([(Inconclusive, 0); 4], SLICE as f64 / (4.0 * load));
    let (mut drift, memory) = (log_normal(&mut random, 0.03).ln(), (-1.0f64 / 300.0).exp());
    for pair in 0..MOST_CALLS / SLICE {
        let mut arrivals: Vec<_> = (0..SLICE).map(|_| random.unit() * length).collect();
        arrivals.sort_by(f64::total_cmp);
        let mut demand = || log_normal(&mut random, 0.6) * (-0.18f64).exp();
        let slice: Vec<_> = arrivals.into_iter().map(|arrival| (arrival, demand())).collect();
        let mut turns = [(); 2].map(|()| {
            if noise == Noise::BySlice {
                drift = log_normal(&mut random, 0.03).ln();
            }
            let slowness = |_| {
                if noise == Noise::Wandering {
                    drift = memory * drift
                        + log_normal(&mut random, 0.03 * (1.0 - memory * memory).sqrt()).ln();
                }
                drift.exp() * log_normal(&mut random, 0.05)
            };
            (0..SLICE).map(slowness).collect::<Vec<_>>()
        });
        turns.rotate_left(pair % 2);
        baseline.serve(&slice, length, &turns[0], carries);
        let open =
            candidates.iter_mut().zip(&mut found).filter(|(_, found)| found.0 == Inconclusive);
        for (candidate, found) in open {
            candidate.serve(&slice, length, &turns[1], carries);
            if candidate.calls.max(baseline.calls) <= MOST_CALLS {
                *found = (judge(&baseline.p95s, &candidate.p95s), candidate.calls);
            }
        }
    }
    found
}

/// Returns the shares that pass and fail, and the mean calls a side, for each slowdown.
fn rates(load: f64, noise: Noise, slowdowns: [f64; 4], carries: bool) -> [[f64; 3]; 4] {
    let trials: Vec<_> =
        (0..TRIALS).map(|seed| trial(seed, load, noise, slowdowns, carries)).collect();
    let all = [0, 1, 2, 3].map(|case| {
        let (findings, calls): (Vec<_>, Vec<_>) = trials.iter().map(|trial| trial[case]).unzip();
        [
            rate(&findings, Pass),
            rate(&findings, Fail),
            (calls.iter().sum::<usize>() / calls.len()) as f64,
        ]
    });
    println!(
        "load {load}, {noise:?}, backlog carried: {carries}. Pass, fail and calls at 0, 10, 25 and 100%: {all:?}"
    );
    all
}

/// The `slowdowns` make the p95 of a repeat of 300 calls 0%, 10%, 25% and 100% longer.
fn assert_error_rates(load: f64, slowdowns: [f64; 4]) {
    let [same, ten, quarter, double] = rates(load, Noise::Wandering, slowdowns, true);
    assert!(same[0] >= 90.0 && same[1] <= 1.5);
    assert!(quarter[1] >= 85.0 && quarter[0] <= 1.0);
    assert!(ten[1] <= 6.0 && ten[0] <= 10.0);
    assert!(double[1] >= 99.0 && double[2] <= 400.0);
    // More noise leaves more runs undecided, but must not make more of them wrong.
    let [same, ten, quarter, _] = rates(load, Noise::BySlice, slowdowns, true);
    assert!(same[1] <= 1.5 && ten[1] <= 6.0 && ten[0] <= 10.0 && quarter[0] <= 1.0);
}

const AT_60: [f64; 4] = [1.0, 1.033, 1.077, 1.24];
const AT_85: [f64; 4] = [1.0, 1.021, 1.0485, 1.143];

#[test]
fn error_rates_hold_at_60_percent_load() {
    assert_error_rates(0.6, AT_60);
}

#[test]
fn error_rates_hold_at_85_percent_load() {
    assert_error_rates(0.85, AT_85);
}

#[test]
fn slices_that_start_from_an_empty_queue_would_pass_a_change_at_the_limit_too_often() {
    assert!(rates(0.85, Noise::Wandering, AT_85, false)[1][0] > 10.0);
}

#[test]
fn the_slowdowns_move_the_p95_as_far_as_they_are_said_to() {
    for (load, slowdowns) in [(0.6, AT_60), (0.85, AT_85)] {
        let ratios = slowdowns.map(|slowdown| super::tests::typical_ratio(load, slowdown));
        println!("load {load}: {ratios:?}");
        let is_near = |(ratio, wanted): (&f64, f64)| (ratio / wanted - 1.0).abs() < 0.02;
        assert!(ratios.iter().zip([1.0, 1.1, 1.25, 2.0]).all(is_near));
    }
}
