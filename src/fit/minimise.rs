//! Minimises by differential evolution, because a queue's times have no useful gradient and have
//! local minima that would stop a local search.

use std::thread;

use crate::terms::{Purpose, Random};

const MEMBERS: usize = 32;
/// The search ends once the better half of the members have costs within this ratio.
const CONVERGED: f64 = 1.005;

/// A point with its cost.
type Member = (f64, Vec<f64>);

/// All coordinates are positive. Members begin within a factor of e to the power of `scatter` from one
/// of the `starts`, on each axis. The same arguments always give the same point, on any number of
/// cores. `progress` is told the share of the work that is done.
/// The search is given up if its cost is still above `to_beat` after a third of the work.
pub fn minimise(
    starts: &[Vec<f64>],
    scatter: &[f64],
    generations: usize,
    to_beat: f64,
    cost: impl Fn(&[f64]) -> f64 + Sync,
    mut progress: impl FnMut(f64),
) -> Member {
    let mut random = Random::new(0, Purpose::Fitting, [0, 0]);
    let scattered = |start: &Vec<f64>| {
        let axes = start.iter().zip(scatter);
        axes.map(|(value, scatter)| value * ((random.unit() * 2.0 - 1.0) * scatter).exp()).collect()
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let judged = |points| with_costs(points, &cost, cores);
    let mut members = judged(starts.iter().cycle().take(MEMBERS * 3).map(scattered).collect());
    for generation in 0..generations {
        members.sort_by(|a, b| a.0.total_cmp(&b.0));
        members.truncate(MEMBERS);
        let is_hopeless = generation * 3 >= generations && members[0].0 > to_beat;
        if is_hopeless || members[MEMBERS / 2].0 <= members[0].0 * CONVERGED {
            break;
        }
        // A member moves towards one of the best, and along the difference of two others, because
        // that difference follows the direction in which the cost stays low.
        let trial = |(_, at): &Member| {
            let [good, from, to] = [MEMBERS / 4, MEMBERS, MEMBERS]
                .map(|among| &members[random.between([0, among as u64 - 1]) as usize].1);
            let stride = 0.4 + 0.6 * random.unit();
            let step = |axis: usize| good[axis] - at[axis] + to[axis] - from[axis];
            // A move that would leave the positive numbers stops short of zero on that axis.
            let moved = |axis: usize| (at[axis] + stride * step(axis)).max(at[axis] / 8.0);
            (0..at.len()).map(moved).collect()
        };
        let trials = judged(members.iter().map(trial).collect());
        keep_better(&mut members, trials);
        progress((generation + 1) as f64 / generations as f64);
    }
    members.sort_by(|a, b| a.0.total_cmp(&b.0));
    members.swap_remove(0)
}

fn with_costs(
    points: Vec<Vec<f64>>,
    cost: &(impl Fn(&[f64]) -> f64 + Sync),
    cores: usize,
) -> Vec<Member> {
    let costs: Vec<f64> = thread::scope(|scope| {
        let shares = points.chunks(points.len().div_ceil(cores));
        let threads: Vec<_> = shares
            .map(|share| scope.spawn(move || share.iter().map(|at| cost(at)).collect::<Vec<_>>()))
            .collect();
        threads.into_iter().flat_map(|thread| thread.join().expect("no cost panics")).collect()
    });
    costs.into_iter().zip(points).collect()
}

fn keep_better(members: &mut [Member], trials: Vec<Member>) {
    for (member, trial) in members.iter_mut().zip(trials) {
        if trial.0 <= member.0 {
            *member = trial;
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_follows_a_bent_and_dented_valley_to_its_floor() {
        let cost = |at: &[f64]| {
            let at = [at[0] - 2.0, at[1] - 2.0];
            let dents = 0.05 * (1.0 - (60.0 * (at[0] - 1.0)).cos());
            (1.0 - at[0]).powi(2) + 100.0 * (at[1] - at[0] * at[0]).powi(2) + dents
        };
        let mut told = Vec::new();
        let starts = [vec![0.8, 3.0], vec![3.0, 5.0]];
        let (_, found) =
            super::minimise(&starts, &[1.0; 2], 80, f64::INFINITY, cost, |done| told.push(done));
        assert!(told.len() > 10 && told.is_sorted() && told[told.len() - 1] <= 1.0, "{told:?}");
        assert!(found.iter().all(|value| (value - 3.0).abs() < 0.02), "{found:?}");
    }
}
