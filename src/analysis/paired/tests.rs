//! Tests the paired method on worked examples, and its error rates on a seeded M/G/4 FIFO queue.

use super::Finding::{Fail, Inconclusive, Pass};
use super::*;
use crate::analysis::figure::Statistic;
use crate::terms::{Purpose, Random};

pub const TRIALS: u64 = 2000;
const REPEATS: usize = 5;
const CALLS: usize = 300;
const ENDLESS: f64 = f64::INFINITY;

pub fn points(values: &[f64]) -> Vec<Point> {
    values.iter().map(|&value| Point { value, at_least: value, base: CALLS as u64 }).collect()
}

fn within_ten_percent(baseline: &[f64], candidate: &[f64]) -> Paired {
    Paired::ratios(&points(baseline), &points(candidate), Way::Down, 0.1)
}

#[test]
fn the_worked_examples_give_their_ratios_and_verdicts() {
    let baseline = [100.0, 120.0, 90.0, 110.0, 105.0];
    let cases: [(&[f64], _, _); 3] = [
        (&[102.0, 118.0, 93.0, 111.0, 104.0], "1.007 0.988 1.027", Pass),
        (&[131.0, 150.0, 118.0, 140.0, 139.0], "1.293 1.264 1.323", Fail),
        (&[125.0, 115.0, 110.0], "1.136 0.886 1.456", Inconclusive),
    ];
    for (candidate, numbers, finding) in cases {
        let paired = within_ten_percent(&baseline[..candidate.len()], candidate);
        let Change { estimate, interval, clamped, .. } = paired.change();
        let [low, high] = interval.unwrap();
        assert_eq!(format!("{estimate:.3} {low:.3} {high:.3}"), numbers);
        assert_eq!((paired.finding(), clamped), (finding, false));
    }
}

#[test]
fn unanswered_percentiles_lose_to_any_answer_and_never_pass() {
    let (finite, endless) = ([100.0; 5], [ENDLESS; 5]);
    let sides = [(finite, endless), (endless, finite), (endless, endless)];
    let all = sides.map(|(baseline, candidate)| within_ten_percent(&baseline, &candidate));
    assert_eq!(all.each_ref().map(Paired::finding), [Fail, Pass, Inconclusive]);
    assert!(all.iter().all(|paired| paired.change().clamped));
    let mut mostly_faster = [10.0; 20];
    mostly_faster[3] = ENDLESS;
    assert_eq!(within_ten_percent(&[100.0; 20], &mostly_faster).finding(), Inconclusive);
}

#[test]
fn a_rate_of_nothing_is_the_worst_and_a_wait_of_nothing_the_best() {
    let rate = |baseline, candidate| {
        Paired::ratios(&points(&[baseline; 3]), &points(&[candidate; 3]), Way::Up, -0.05).finding()
    };
    let found = [rate(9.0, 9.0), rate(9.0, 8.0), rate(9.0, 0.0), rate(0.0, 9.0), rate(0.0, 0.0)];
    assert_eq!(found, [Pass, Fail, Fail, Pass, Inconclusive]);
    assert_eq!(within_ten_percent(&[0.0; 3], &[0.0; 3]).finding(), Pass);
}

#[test]
fn two_pairs_decide_nothing_and_the_repeats_asked_for_would_decide() {
    let two = within_ten_percent(&[100.0; 2], &[150.0; 2]);
    assert_eq!(
        (two.finding(), two.change().interval, two.pairs_needed(100)),
        (Inconclusive, None, Some(3))
    );

    // With mean m = 0.03177 and deviation s = 0.14735, t s / sqrt(R) first falls under m at R = 61.
    let unsure = within_ten_percent(&[100.0, 120.0, 90.0], &[125.0, 115.0, 110.0]);
    assert_eq!((unsure.pairs_needed(100), unsure.pairs_needed(50)), (Some(61), None));
}

#[test]
fn drift_between_runs_widens_the_interval() {
    let paired = || within_ten_percent(&[100.0; 5], &[115.0; 5]);
    assert_eq!([paired().finding(), paired().with_tau(0.03).finding()], [Fail, Inconclusive]);
    let [low, _] = paired().with_tau(0.03).change().interval.unwrap();
    assert!((low - 1.15 * (-2.132f64 * 0.03).exp()).abs() < 1e-4);
}

/// Returns the percentage of trials whose finding is `wanted`.
pub fn rate(findings: &[Finding], wanted: Finding) -> f64 {
    findings.iter().filter(|&&finding| finding == wanted).count() as f64 * 100.0
        / findings.len() as f64
}

pub fn log_normal(random: &mut Random, sigma: f64) -> f64 {
    let normal = (-2.0 * random.unit().ln()).sqrt() * (std::f64::consts::TAU * random.unit()).cos();
    (sigma * normal).exp()
}

#[test]
fn making_the_best_pair_worse_never_earns_a_pass() {
    // The plain interval of the first case takes in the limit, and that of the second does not.
    let findings = [40.0, 100.0].map(|best| within_ten_percent(&[100.0; 3], &[best, 99.0, 102.0]));
    assert!(findings[0].change().interval.unwrap()[1] > 1.1);
    assert_eq!(findings.map(|paired| paired.finding()), [Pass, Pass]);
    assert_eq!(within_ten_percent(&[100.0; 3], &[40.0, 99.0, 111.0]).finding(), Inconclusive);
}

#[test]
fn a_change_just_at_the_limit_seldom_passes() {
    for (pairs, most) in [(3, 14.5), (4, 10.0), (5, 8.0)] {
        let trial = |trial| {
            let mut random = Random::new(trial, Purpose::Arrivals, [pairs, 0]);
            let noisy: Vec<_> = (0..pairs).map(|_| 110.0 * log_normal(&mut random, 0.05)).collect();
            within_ten_percent(&vec![100.0; noisy.len()], &noisy).finding()
        };
        let passed = rate(&(0..TRIALS).map(trial).collect::<Vec<_>>(), Pass);
        println!("{pairs} pairs at the limit: {passed}% pass");
        assert!(passed <= most);
    }
}

/// Holds one repeat's arrival times, and each side's service times.
struct Pair {
    arrivals: Vec<f64>,
    services: [Vec<f64>; 2],
}

impl Pair {
    fn draw(random: &mut Random, load: f64, noise: f64) -> Self {
        let mut now = 0.0;
        let mut arrive = |_| {
            now -= random.unit().ln() / (4.0 * load);
            now
        };
        let arrivals = (0..CALLS).map(&mut arrive).collect();
        // The factor exp(-0.18) makes the mean demand 1.
        let demands: Vec<_> =
            (0..CALLS).map(|_| log_normal(random, 0.6) * (-0.18f64).exp()).collect();
        let services = [(); 2].map(|()| {
            let speed = log_normal(random, noise);
            demands.iter().map(|demand| demand * speed * log_normal(random, 0.05)).collect()
        });
        Self { arrivals, services }
    }

    fn ttfts(&self, side: usize, slowdown: f64) -> Vec<f64> {
        let mut free = [0.0f64; 4];
        let serve = |(&arrival, &service): (&f64, &f64)| {
            let slot =
                (1..4).fold(0, |first, slot| if free[slot] < free[first] { slot } else { first });
            let start = free[slot].max(arrival);
            free[slot] = start + service * slowdown;
            start - arrival + 0.2 * service * slowdown
        };
        self.arrivals.iter().zip(&self.services[side]).map(serve).collect()
    }
}

pub fn p95(mut ttfts: Vec<f64>) -> f64 {
    Statistic::Percentile(95_000).of(&mut ttfts)
}

/// Returns how many times as long the typical repeat's p95 gets, on a machine with no noise.
pub fn typical_ratio(load: f64, slowdown: f64) -> f64 {
    let log_ratio = |trial| {
        let pair = Pair::draw(&mut Random::new(trial, Purpose::Arrivals, [0, 0]), load, 0.0);
        (p95(pair.ttfts(1, slowdown)) / p95(pair.ttfts(0, 1.0))).ln()
    };
    ((0..TRIALS).map(log_ratio).sum::<f64>() / TRIALS as f64).exp()
}

/// Returns the findings of all trials for each of `N` cases. For one pair, `p95s` returns each
/// case's baseline and candidate value.
fn trials<const N: usize>(
    (load, noise): (f64, f64),
    mut p95s: impl FnMut(&Pair, &mut Random) -> [[f64; 2]; N],
) -> [Vec<Finding>; N] {
    let mut findings = [(); N].map(|()| Vec::new());
    for trial in 0..TRIALS {
        let mut random = Random::new(trial, Purpose::Arrivals, [load.to_bits(), noise.to_bits()]);
        let repeats =
            [(); REPEATS].map(|()| p95s(&Pair::draw(&mut random, load, noise), &mut random));
        for (case, found) in findings.iter_mut().enumerate() {
            let [baseline, candidate] = [0, 1].map(|side| repeats.map(|repeat| repeat[case][side]));
            found.push(within_ten_percent(&baseline, &candidate).finding());
        }
    }
    findings
}

/// Checks the pass and fail rates. The `slowdowns` make the true p95 10%, 25% and 50% longer.
fn assert_error_rates(load: f64, slowdowns: [f64; 3], least_power_under_noise: f64) {
    for noise in [0.0, 0.03] {
        let [same, ten, quarter, half] = trials((load, noise), |pair, _| {
            let baseline = p95(pair.ttfts(0, 1.0));
            [1.0, slowdowns[0], slowdowns[1], slowdowns[2]]
                .map(|slowdown| [baseline, p95(pair.ttfts(1, slowdown))])
        });
        let rates = [&same, &ten, &quarter, &half]
            .map(|found| [Pass, Fail].map(|wanted| rate(found, wanted)));
        println!("load {load}, noise {noise}: pass and fail at 0, 10, 25 and 50%: {rates:?}");
        let [same, ten, quarter, half] = rates;
        assert!(same[1] <= 1.5 && ten[1] <= 6.0 && ten[0] <= 10.0 && quarter[0] <= 1.0);
        match noise {
            0.0 => assert!(same[0] >= 90.0 && quarter[1] >= 85.0 && half[1] >= 99.0),
            _ => assert!(half[1] >= least_power_under_noise),
        }
    }
}

#[test]
fn error_rates_hold_at_60_percent_load() {
    assert_error_rates(0.6, [1.033, 1.077, 1.140], 95.0);
}

#[test]
fn error_rates_hold_at_85_percent_load() {
    assert_error_rates(0.85, [1.021, 1.0485, 1.0865], 75.0);
}

#[test]
fn losing_the_slowest_tenth_always_fails_and_equal_failures_raise_few_alarms() {
    for load in [0.6, 0.85] {
        let [dropped, equal @ ..] = trials((load, 0.03), |pair, random| {
            let sides = [0, 1].map(|side| pair.ttfts(side, 1.0));
            let mut kept = sides[1].clone();
            kept.sort_by(f64::total_cmp);
            kept[CALLS * 9 / 10..].fill(ENDLESS);
            let mut failing = |share: f64| {
                let mut lose = |&ttft: &f64| if random.unit() < share { ENDLESS } else { ttft };
                sides.each_ref().map(|side| p95(side.iter().map(&mut lose).collect()))
            };
            [
                [p95(sides[0].clone()), p95(kept)],
                failing(0.01),
                failing(0.03),
                failing(0.05),
                failing(0.1),
            ]
        });
        let alarms = equal.map(|found| rate(&found, Fail));
        println!("load {load}: false alarms at 1, 3, 5 and 10% failures: {alarms:?}");
        assert_eq!(rate(&dropped, Fail), 100.0);
        assert!(alarms.iter().all(|&alarms| alarms <= 6.0));
    }
}

#[test]
fn the_failure_share_is_no_surer_than_its_counts() {
    let findings = |shares: [f64; 2], repeats: usize, calls: u64| -> Vec<Finding> {
        let trial = |trial| {
            let mut random = Random::new(trial, Purpose::Arrivals, [0, 0]);
            let [baseline, candidate] = shares.map(|share| {
                let repeat = |_| {
                    let value = (0..calls).filter(|_| random.unit() < share).count() as f64 * 100.0
                        / calls as f64;
                    Point { value, at_least: value, base: calls }
                };
                (0..repeats).map(repeat).collect::<Vec<_>>()
            });
            Paired::points(&baseline, &candidate, Way::Down, 1.0).finding()
        };
        (0..TRIALS).map(trial).collect()
    };
    assert_eq!(rate(&findings([0.0, 0.0], 5, 300), Pass), 100.0);
    assert!(rate(&findings([0.0, 0.03], 5, 300), Fail) >= 98.0);
    assert!((30.0..40.0).contains(&rate(&findings([0.02, 0.02], 5, 300), Pass)));
    assert_eq!(rate(&findings([0.0, 0.0], 3, 100), Pass), 0.0);
}
