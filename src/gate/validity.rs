//! Checks for problems that keep a limit from passing even though its values meet it.

use super::limit::{Bound, Limit};
use super::ruling::Ruling;
use crate::analysis::{Figure, Finding, Generator, Looks, Measured, Point, Slice, Summary};
use crate::analysis::{TOLERATED_DELAY_MS, Unit, Way};
use crate::compare::{self, DifferenceKind, Mismatch};
use crate::terms::WarningCode;
use crate::units::{counted, share, time_ms};

/// With more latency limits than this, one of them fails by chance too often.
const MOST_LATENCIES: usize = 3;
/// With no baseline to give a time, the generator's lag is held against at most this one.
const LAG_YARDSTICK_MS: f64 = 1000.0;

pub struct Case<'a> {
    candidate: &'a Measured<'a>,
    /// The baseline has no values if there are mismatches.
    baseline: Option<&'a Measured<'a>>,
    mismatches: Vec<Mismatch>,
    limits: &'a [Limit],
    tau: Option<f64>,
}

impl<'a> Case<'a> {
    pub fn new(
        candidate: &'a Measured<'a>,
        baseline: Option<&'a Measured<'a>>,
        limits: &'a [Limit],
        tau: Option<f64>,
    ) -> Self {
        let mismatches = baseline.map(|baseline| compare::mismatches(baseline.run, candidate.run));
        Self { candidate, baseline, mismatches: mismatches.unwrap_or_default(), limits, tau }
    }

    /// Returns the gate's result, and the rulings that it is the worst of.
    pub fn judge(&self) -> (Finding, Vec<Ruling>) {
        let death = self.candidate.summary.warning(WarningCode::ServerDied);
        let death = death.map(|death| Ruling::of_death(&death.message));
        let judged = self.judged_limits().map(|limit| self.rule(limit));
        let rulings: Vec<_> = death.into_iter().chain(judged).collect();
        (rulings.iter().map(|ruling| ruling.result).max().unwrap_or(Finding::Inconclusive), rulings)
    }

    fn judged_limits(&self) -> impl Iterator<Item = &Limit> {
        let takes_implied = self.baseline.is_some() && !self.candidate.run.workload.quick;
        self.limits.iter().filter(move |limit| takes_implied || !limit.is_implied)
    }

    fn rule(&self, limit: &Limit) -> Ruling {
        let baseline = self.baseline.and_then(|baseline| baseline.seen(limit.measure));
        let [seen, worst] =
            [Measured::seen, Measured::worst].map(|pick| pick(self.candidate, limit.measure));
        let looks = Looks::at(self.sides(limit).map(|(_, side)| side.run));
        let tau = self.tau.or(limit.tau).unwrap_or(0.0);
        let judge = |points| Ruling::of(limit, baseline, points, tau, looks);
        let mut blockers = self.blockers(limit);
        let at_worst = worst.filter(|_| blockers.is_empty()).map(judge);
        let result_at_worst = at_worst.as_ref().map(|ruling| ruling.result);
        // Gaps in the candidate's figure do not matter if it passes however they are filled.
        if result_at_worst != Some(Finding::Pass) && self.candidate.summary.complete {
            blockers.extend(gaps("run", self.candidate, limit));
        }
        let mut ruling = match (seen, at_worst) {
            (_, Some(at_worst)) if blockers.is_empty() && (seen.is_none() || seen == worst) => {
                at_worst
            }
            (Some(seen), _) if blockers.is_empty() => judge(seen),
            _ => {
                let mut ruling = Ruling::undecided(limit, baseline, seen);
                blockers.into_iter().for_each(|why| ruling.void(why));
                return ruling;
            }
        };
        match (ruling.result, result_at_worst) {
            (_, Some(Finding::Pass)) => ruling.pass(),
            (Finding::Pass, _) | (Finding::Inconclusive, None | Some(Finding::Fail)) => {
                ruling.doubt(self.flattery(limit, worst))
            }
            _ => {}
        }

        let mut doubts: Vec<_> =
            self.mismatches.iter().map(|mismatch| mismatch.words.clone()).collect();
        let yardstick_ms = self.lag_yardstick_ms(limit, baseline);
        for (name, side) in self.sides(limit) {
            if side.summary.warning(WarningCode::PinDrift).is_some() {
                doubts.push(format!("the {name} drifted from its pin: its server or settings are not the pinned ones; update the pin with `stormgauge pin`, and run again"));
            }
            let warned =
                |code| Some(format!("in the {name}, {}", side.summary.warning(code)?.message));
            let is_saturated = side.summary.generator.as_ref().is_some_and(Generator::is_saturated);
            let saturation = || warned(WarningCode::GeneratorBound).filter(|_| is_saturated);
            doubts.extend(lag(name, &side.summary, limit, yardstick_ms).or_else(saturation));
            doubts.extend(warned(WarningCode::ShardsApart));
            let starts_at_first_token =
                matches!(limit.measure.figure.name(), "ttft" | "first_answer" | "tpot");
            doubts.extend(warned(WarningCode::ProxyOutput).filter(|_| starts_at_first_token));
        }
        doubts.extend(self.mild_storm(limit));
        doubts.extend(self.other_checks(limit));
        doubts.extend(self.other_streams(limit));
        doubts.extend(baseline.and_then(|points| unfailable(limit, points)));
        if let (Some(baseline), Some(candidate)) = (baseline, worst) {
            doubts.extend(self.unanswered_baseline(limit, baseline, candidate));
        }
        doubts.into_iter().for_each(|why| ruling.doubt(why));
        ruling
    }

    /// Objects if the server's drift gave the candidate an easier storm than was planned, or than the
    /// baseline had.
    fn mild_storm(&self, limit: &Limit) -> Option<String> {
        self.candidate.summary.recovery.as_ref()?;
        // Older runs tell of drift only by the verdict on recovery, which has allowed for it.
        let has_reference =
            self.candidate.run.header.capacity.is_some_and(|it| it.reference.is_some());
        let eased = self.candidate.eased_storm.as_ref().filter(|_| has_reference);
        let eased =
            eased.map(|words| format!("the storm was milder than planned: {words}; run it again"));
        let baseline = self.baseline.filter(|_| limit.is_relative());
        let drift = baseline.and_then(|baseline| compare::speed_drift(baseline, self.candidate));
        eased.or(drift.filter(|&(speed, _)| speed > 1.0).map(|(_, words)| words))
    }

    /// Says which gaps in the candidate's answers could be why it seems to meet the limit.
    fn flattery(&self, limit: &Limit, worst: Option<&[Point]>) -> String {
        let mut slice = limit.measure.slice;
        // All classes share the length of a burst or a closed loop, so any of them can shorten it.
        if worst.is_none() && limit.measure.figure.is_throughput() {
            slice.class = None;
        }
        let stats = self.candidate.summary.nearest(slice);
        let [lost, blank] =
            stats.map_or([0, 0], |stats| [stats.calls - stats.completed, stats.gaps.blank]);
        let causes = [
            self.candidate.shorter.clone(),
            (blank > 0).then(|| format!("{} came back blank", counted(blank, "answer"))),
            (lost > 0).then(|| format!("{} got no answer", counted(lost, "call"))),
        ];
        let causes: Vec<_> = causes.into_iter().flatten().collect();
        let causes = match causes.is_empty() {
            true if limit.measure.figure.name() == "itl" => {
                "some chunks arrived together, or the gaps of some answers are unknown".to_owned()
            }
            true => "the figure is unknown for some answers".to_owned(),
            false => causes.join(", and "),
        };
        let outcome = match (limit.measure.figure, worst) {
            (Figure::Recovered | Figure::RecoveryTime, _) | (_, None) => {
                "that alone could be why the figure looks good".to_owned()
            }
            (figure, Some(points)) => format!(
                "if those calls are counted as the worst that they could have been, the figure is {}, which does not pass",
                figure.unit().show(limit.measure.typical(points))
            ),
        };
        let cure = match self.candidate.shorter.is_some() && !limit.measure.allows_shorter {
            true => {
                "; if shorter answers are meant, add a lower limit on `quality` or `answer_tokens`"
            }
            false => "",
        };
        format!("{causes}; {outcome}{cure}")
    }

    /// Returns the time that the generator's lag must be small beside. It is never the candidate's
    /// own, or a slower server would excuse a late generator.
    fn lag_yardstick_ms(&self, limit: &Limit, baseline: Option<&[Point]>) -> f64 {
        let (measured_ms, bound_ms) = match (limit.measure.figure, limit.bound) {
            (Figure::Time(..), bound) => (
                baseline.map(|points| limit.measure.typical(points)),
                if let Bound::Absolute { value, .. } = bound { value } else { f64::INFINITY },
            ),
            _ => {
                let slice = Slice { class: None, ..limit.measure.slice };
                let stats = self.baseline.and_then(|baseline| baseline.summary.nearest(slice));
                (stats.and_then(|stats| stats.e2e_ms?.p95.ms()), f64::INFINITY)
            }
        };
        measured_ms.filter(|ms| ms.is_finite()).unwrap_or(bound_ms.min(LAG_YARDSTICK_MS))
    }

    /// Returns the runs that the limit depends on: the candidate, and the baseline if it is
    /// relative.
    fn sides(&self, limit: &Limit) -> impl Iterator<Item = (&str, &Measured<'a>)> {
        let baseline = self.baseline.filter(|_| limit.is_relative());
        [("run", self.candidate)].into_iter().chain(baseline.map(|side| ("baseline", side)))
    }

    /// Returns the reasons why the limit cannot be judged at all.
    fn blockers(&self, limit: &Limit) -> Vec<String> {
        let incomplete = self.sides(limit).filter_map(|(name, side)| {
            let warning = side.summary.warning(WarningCode::Incomplete)?;
            Some(format!("the {name} is incomplete, as {}", warning.message))
        });
        let mut blockers: Vec<_> = incomplete.collect();
        blockers.extend(limit.beyond_quick_storm(&self.candidate.run.workload).map(str::to_owned));
        let baseline = self.baseline.filter(|it| limit.is_relative() && it.summary.complete);
        blockers.extend(baseline.and_then(|baseline| gaps("baseline", baseline, limit)));
        let mixes_simulated_and_real =
            self.mismatches.iter().any(|mismatch| mismatch.kind == DifferenceKind::Simulation);
        if limit.is_relative() || mixes_simulated_and_real {
            if self.baseline.is_none() {
                blockers.push(
                    "the limit is relative to a baseline, so give one with --baseline".to_owned(),
                );
            }
            blockers.extend(self.mismatches.iter().map(|mismatch| mismatch.words.clone()));
            let unlike = self.other_checks(limit).or(self.other_streams(limit));
            blockers.extend(unlike.filter(|_| blockers.is_empty()));
        }
        blockers
    }

    fn other_checks(&self, limit: &Limit) -> Option<String> {
        let checks = |side: &Measured| side.run.header.checks_sha256.clone();
        (limit.measure.figure.needs_checks()
            && checks(self.baseline?) != checks(self.candidate))
        .then(|| {
            "the answers were not checked as the baseline's were: an `expect` or the judge differs"
                .to_owned()
        })
    }

    fn other_streams(&self, limit: &Limit) -> Option<String> {
        compare::streams_differ(self.baseline?.run, self.candidate.run, limit.measure).then(|| {
            "other calls are streamed than in the baseline, and only those have a TTFT".into()
        })
    }

    /// Objects if the candidate wins only because the baseline's percentile is unanswered, and so
    /// loses to any answer, however slow.
    fn unanswered_baseline(
        &self,
        limit: &Limit,
        baseline: &[Point],
        candidate: &[Point],
    ) -> Option<String> {
        let (Figure::Time(clock, _), Bound::Ratio(tolerance)) = (limit.measure.figure, limit.bound)
        else {
            return None;
        };
        let has_ceiling = self.limits.iter().any(|other| {
            !other.is_relative()
                && other.way == Way::Down
                && other.measure.figure.name() == clock.name
                && other.measure.slice == limit.measure.slice
        });
        let mut pairs = baseline.iter().zip(candidate).filter(|_| !has_ceiling);
        let (before, after) = pairs.find(|(before, after)| {
            before.value.is_infinite()
                && after.value.is_finite()
                && after.value > before.at_least * (1.0 + tolerance)
        })?;
        Some(format!(
            "the baseline gave up on too many calls to have this percentile, which could have been as \
             low as {}. The run's {} may only mean that it waited longer; add an absolute limit on `{}`",
            time_ms(before.at_least),
            time_ms(after.value),
            clock.name
        ))
    }

    fn sees_failures(&self) -> bool {
        self.judged_limits()
            .any(|limit| matches!(limit.measure.figure.name(), "failed" | "completed"))
    }

    pub fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        for limit in self.limits {
            if limit.measure.figure.good_way().is_some_and(|good| good != limit.way) {
                let text = &limit.text;
                notes.push(format!("`{text}` passes when the figure is bad; check its < or >"));
            }
        }
        let is_relative_time = |limit: &&Limit| {
            limit.is_relative() && matches!(limit.measure.figure, Figure::Time(..))
        };
        if self.limits.iter().filter(is_relative_time).count() > MOST_LATENCIES {
            notes.push(format!(
                "with over {MOST_LATENCIES} relative latency limits, one of them is likelier to fail by chance"
            ));
        }
        if let Some(baseline) = &self.baseline {
            let (before, after) = (&baseline.run.header, &self.candidate.run.header);
            let has_ratio = self.limits.iter().any(|limit| matches!(limit.bound, Bound::Ratio(_)));
            if before.id == after.id {
                notes.push("the run is its own baseline, so no relative limit can fail".to_owned());
            } else if has_ratio
                && self.tau.is_none()
                && self.limits.iter().all(|limit| limit.tau.is_none())
                && compare::ran_apart(baseline.run, self.candidate.run)
            {
                notes.push(format!("{}; run both in one `run`, or give --tau", compare::APART));
            }
            notes.extend(compare::speed_drift(baseline, self.candidate).map(|(_, words)| words));
            let differences = compare::differences(baseline.run, self.candidate.run);
            if let Some(names) = compare::confounders(&differences) {
                notes.push(format!("these settings differ from the baseline's, and could have moved the figures: {names}"));
            }
        }
        let warm = &self.candidate.summary.warm;
        if warm.answered() < warm.calls && !self.sees_failures() {
            let failed = share(warm.calls - warm.answered(), warm.calls);
            notes.push(format!("{failed} of calls failed, and no limit is on `failed`"));
        }
        for (name, side) in [("run", Some(self.candidate)), ("baseline", self.baseline)] {
            let warnings = side.into_iter().flat_map(|side| side.summary.misleading_warnings());
            notes.extend(warnings.map(|warning| {
                format!("the {name} warns ({}): {}", warning.code, warning.message)
            }));
        }
        notes
    }
}

/// Says why a run's figure is unknown, or rests on only some of its answers.
fn gaps(name: &str, side: &Measured, limit: &Limit) -> Option<String> {
    let unjudged = side.summary.warning(WarningCode::Unjudged);
    if let Some(warning) = unjudged.filter(|_| limit.measure.figure.needs_checks()) {
        return Some(format!("in the {name}, {}", warning.message));
    }
    let why = side.reading(limit.measure)?.seen.as_ref().err()?;
    Some(format!("this figure is unknown for the {name}: {why}"))
}

/// Objects if so few of the baseline's answers passed that a quality limit cannot fail. A judge
/// that fails every answer, as one that crashes does, would otherwise pass any candidate.
fn unfailable(limit: &Limit, baseline: &[Point]) -> Option<String> {
    let (Bound::Points(points), "quality") = (limit.bound, limit.measure.figure.name()) else {
        return None;
    };
    let passed = limit.measure.typical(baseline);
    (passed + points <= 0.0).then(|| {
        let passed = Unit::Percent.show(passed);
        format!("{passed} of the baseline's answers passed, so this cannot fail; fix the checks or the judge")
    })
}

/// Objects if the generator ran late, which adds to every latency and gives the server a gentler
/// load than was planned.
fn lag(name: &str, summary: &Summary, limit: &Limit, gated_ms: f64) -> Option<String> {
    let stats = summary.nearest(Slice { class: None, ..limit.measure.slice })?;
    if limit.measure.figure.name() == "send_lag" {
        return None;
    }
    let lag_ms =
        stats.send_lag_ms?.p99.ms().filter(|&lag| lag > TOLERATED_DELAY_MS.max(gated_ms / 10.0));
    let loop_ms = summary.generator.as_ref().and_then(|own| own.telling_delay_ms(gated_ms));
    let (what, ms) =
        lag_ms.map(|ms| ("send lag", ms)).or(loop_ms.map(|ms| ("event-loop delay", ms)))?;
    Some(format!(
        "the {name}'s load generator fell behind: its p99 {what} of {} is over {TOLERATED_DELAY_MS} ms and over a tenth of the {} being judged; give stormgauge a CPU core of its own",
        time_ms(ms),
        time_ms(gated_ms)
    ))
}
