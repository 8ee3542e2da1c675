//! Nelder and Mead's simplex search. It needs no slope, and a queue's times have none.

/// Each later search starts wide again, to get out of a dent that the one before it settled in.
const WIDTHS: [f64; 4] = [1.0, -0.6, 0.3, -0.1];
const STEPS_FOR_EACH_UNKNOWN: usize = 40;
const FINE_ENOUGH: f64 = 0.003;

type Corner = (Vec<f64>, f64);

pub fn minimise(start: Vec<f64>, cost: impl Fn(&[f64]) -> f64) -> Vec<f64> {
    let corner = |point: Vec<f64>| {
        let value = cost(&point);
        (point, value)
    };
    WIDTHS.into_iter().fold(corner(start), |best, width| search(best, width, &corner)).0
}

fn search(start: Corner, width: f64, corner: &impl Fn(Vec<f64>) -> Corner) -> Corner {
    let size = start.0.len();
    let beside = |axis: usize| {
        let mut point = start.0.clone();
        point[axis] += width;
        corner(point)
    };
    let mut simplex: Vec<_> = (0..size).map(beside).chain([start.clone()]).collect();
    let along = |from: &[f64], to: &[f64], share: f64| {
        corner(from.iter().zip(to).map(|(from, to)| from + (to - from) * share).collect())
    };
    for _ in 0..size * STEPS_FOR_EACH_UNKNOWN {
        simplex.sort_by(|a, b| a.1.total_cmp(&b.1));
        let (best, worst) = (simplex[0].clone(), simplex[size].clone());
        if best.0.iter().zip(&worst.0).all(|(a, b)| (a - b).abs() < FINE_ENOUGH) {
            break;
        }
        let mean = |axis| simplex[..size].iter().map(|one| one.0[axis]).sum::<f64>() / size as f64;
        let centre: Vec<f64> = (0..size).map(|axis: usize| mean(axis)).collect();
        let mut next = along(&worst.0, &centre, 2.0);
        if next.1 < best.1 {
            let further = along(&worst.0, &centre, 3.0);
            next = if further.1 < next.1 { further } else { next };
        } else if next.1 >= simplex[size - 1].1 {
            next = along(&worst.0, &centre, if next.1 < worst.1 { 1.5 } else { 0.5 });
        }
        if next.1 < worst.1 {
            simplex[size] = next;
        } else {
            simplex[1..].iter_mut().for_each(|one| *one = along(&best.0, &one.0, 0.5));
        }
    }
    simplex.into_iter().fold(start, |best, one| if one.1 < best.1 { one } else { best })
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_follows_a_bent_valley_to_its_floor() {
        let rosenbrock =
            |at: &[f64]| (1.0 - at[0]).powi(2) + 100.0 * (at[1] - at[0] * at[0]).powi(2);
        let found = super::minimise(vec![-1.2, 1.0], rosenbrock);
        assert!(found.iter().all(|value| (value - 1.0).abs() < 0.02), "{found:?}");
    }
}
