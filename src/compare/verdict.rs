//! Writes a comparison's verdict, and warnings about how it could mislead.

use super::confounders;
use super::{APART, Candidate, DifferenceKind, Direction, Row, ran_apart, speed_drift};
use crate::analysis::{FEWEST_PAIRS, Measured, Unit};
use crate::terms::{Warning, WarningCode};
use crate::units::counted;

/// A verdict rests on these figures, listed with the most important first.
const HEADLINES: [&str; 12] = [
    "recovered",
    "timely",
    "failed",
    "quality",
    "looping",
    "empty",
    "ttft.p95",
    "e2e.p95",
    "completed_per_hour",
    "e2e.p50",
    "amplification",
    "cut_off",
];
/// No caller sees these figures, or they repeat a headline. They can explain a verdict, but never decide it.
const EXPLANATIONS: [&str; 16] = [
    "prefill_cost",
    "decode_cost",
    "queue_wait.mean",
    "prefill.mean",
    "decode.mean",
    "wasted",
    "gpu_memory",
    "answer_tokens",
    "reasoning_tokens",
    "output_tokens_per_s",
    "prompt_tokens_per_s",
    "output_tokens_per_s_per_user",
    "prompt_tokens_per_s_per_user",
    "joules_per_output_token",
    "wasted_energy_j",
    "cost_per_million_output_tokens",
];
/// A report's percentiles pool the repeats, so they differ from those of a comparison.
const TYPICAL: &str = " in the typical repeat";
const MOST_NAMED: usize = 2;
/// A time counts as improved if it is under this share of the baseline's.
const FASTER: f64 = 0.95;
/// A change of this many percent or points is mentioned even if it is not statistically clear.
const LARGE: f64 = 10.0;

#[derive(Clone, Copy, PartialEq)]
pub enum Conclusion {
    Incomparable,
    Better,
    Worse,
    /// Something is clearly better, and something else is worse or may be.
    TradeOff,
    FasterButWorse,
    TooFewRepeats,
    Unclear,
}

fn is_worse(row: &&Row) -> bool {
    row.direction == Some(Direction::Worse)
}

fn warns(candidate: &Candidate, code: WarningCode) -> bool {
    candidate.callouts.iter().any(|callout| callout.code == code)
}

pub fn conclusion(candidate: &Candidate) -> Conclusion {
    let (gains, risks) = deciding_rows(candidate);
    match (!gains.is_empty(), risks.iter().any(is_worse)) {
        _ if !candidate.incomparable.is_empty() => Conclusion::Incomparable,
        (true, false) if risks.is_empty() => Conclusion::Better,
        (_, false) if warns(candidate, WarningCode::FasterButWorse) => Conclusion::FasterButWorse,
        (true, _) => Conclusion::TradeOff,
        (false, true) => Conclusion::Worse,
        (false, false) if warns(candidate, WarningCode::FewRepeats) => Conclusion::TooFewRepeats,
        (false, false) => Conclusion::Unclear,
    }
}

pub fn of(candidate: &Candidate, baseline: &str) -> String {
    let name = &candidate.name;
    let list = |rows: &mut dyn Iterator<Item = &Row>| {
        let phrases: Vec<_> = rows.take(MOST_NAMED).map(|row| phrase(row, baseline)).collect();
        let words = phrases.join(", and ");
        words.replacen(TYPICAL, "", words.matches(TYPICAL).count().saturating_sub(1))
    };
    let (gains, risks) = deciding_rows(candidate);
    let better = list(&mut gains.iter().copied());
    let worse = list(&mut risks.iter().copied().filter(is_worse));
    let drift = match warns(candidate, WarningCode::RanApart) && candidate.differences.is_empty() {
        true => {
            " (no setting differs and the runs did not take turns, so the machine's speed may have changed)"
        }
        false => "",
    };
    match conclusion(candidate) {
        Conclusion::Incomparable => {
            let why = &candidate.incomparable[0];
            format!("{name} cannot be compared, as {}", why.split(';').next().unwrap_or(why))
        }
        Conclusion::Better => format!("{name} is better: {better}{drift}"),
        Conclusion::FasterButWorse => {
            format!("{name} is faster, but it gives fewer, shorter or worse answers")
        }
        Conclusion::TradeOff if worse.is_empty() => {
            format!("{name} may be a trade-off: {better}, but {} may be worse", subject(risks[0]))
        }
        Conclusion::TradeOff => format!("{name} is a trade-off: {better}, but {worse}{drift}"),
        Conclusion::Worse => format!("{name} is worse: {worse}{drift}"),
        Conclusion::TooFewRepeats => {
            let shown = list(&mut headlines(candidate).filter(|row| row.figure != "recovered"));
            format!("{name} has too few repeats to tell a change from noise: {shown}")
        }
        Conclusion::Unclear => {
            let is_large =
                |row: &&Row| row.change.is_some_and(|change| change.size().abs() >= LARGE);
            let unsure = headlines(candidate).find(is_large).map(|row| {
                let why = match row.seems_better {
                    true => "lost or shorter answers could explain that",
                    false => "that could be noise",
                };
                format!(": {}, but {why}", phrase(row, baseline))
            });
            let inner = candidate.figures.iter().find(|row| row.direction.is_some());
            let inner =
                inner.map(|row| format!(" to its callers, though {}", phrase(row, baseline)));
            format!("{name} shows no clear difference{}", unsure.or(inner).unwrap_or_default())
        }
    }
}

fn headlines(candidate: &Candidate) -> impl Iterator<Item = &Row> {
    HEADLINES.iter().filter_map(|figure| candidate.row(figure))
}

/// Returns the rows that a verdict counts as gains, and those that keep it from being "better".
fn deciding_rows(candidate: &Candidate) -> (Vec<&Row>, Vec<&Row>) {
    let is_settled = headlines(candidate).any(|row| row.direction.is_some());
    let others = candidate.figures.iter().filter(|row| {
        ![&HEADLINES[..], &EXPLANATIONS].iter().any(|names| names.contains(&row.figure.as_str()))
    });
    // These cover only completed calls, so they are never claimed as a gain.
    let gains = others.clone().filter(|row| !is_settled && !row.label.ends_with("if completed"));
    let gains = headlines(candidate).chain(gains);
    // Phases and classes always count, so that no regression hides behind the headline figures.
    let risks = others.filter(|row| !is_settled || row.figure.ends_with('}'));
    let risks = headlines(candidate).chain(risks);
    (
        gains.filter(|row| row.direction == Some(Direction::Better)).collect(),
        risks.filter(|row| row.may_be_worse || row.direction == Some(Direction::Worse)).collect(),
    )
}

/// Turns a row's label into words that can be the subject of a sentence.
fn subject(row: &Row) -> String {
    let (place, label) = match row.label.rsplit_once(": ") {
        Some((place, label)) => (format!(" in {place}"), label),
        None => (String::new(), row.label.as_str()),
    };
    let words = match (label, label.strip_suffix(", if completed")) {
        (_, Some(time)) => format!("the {time} of completed calls"),
        ("recovered", _) => "the recovery".to_owned(),
        ("timely", _) => "the share of calls that met the deadline".to_owned(),
        ("failed" | "completed", _) => format!("the share of {label} calls"),
        ("timely per hour" | "completed per hour" | "correct per hour", _) => {
            label.replace(" per", " calls per")
        }
        _ if row.unit == Unit::Percent => format!("the share of {label}"),
        _ => label.replace(", each user", " for each user"),
    };
    words + &place
}

fn phrase(row: &Row, baseline: &str) -> String {
    match (row.figure.as_str(), row.direction) {
        ("recovered", Some(Direction::Better)) => {
            format!("it recovered where {baseline} did not")
        }
        ("recovered", _) => format!("it did not recover where {baseline} did"),
        _ => {
            let values = [row.baseline, row.candidate];
            let [before, after] = values
                .map(|value| value.map_or("unknown".to_owned(), |value| row.unit.show(value.0)));
            let remark = match values.iter().flatten().any(|value| value.0.is_infinite()) {
                true => " (too many calls got no answer)",
                false if row.unit == Unit::Ms => TYPICAL,
                false => "",
            };
            match before == after {
                true => format!("{} was {after} in both runs{remark}", subject(row)),
                false => format!("{} went from {before} to {after}{remark}", subject(row)),
            }
        }
    }
}

pub fn callouts(compared: &Candidate, baseline: &Measured, candidate: &Measured) -> Vec<Warning> {
    let has_new_policy = compared.differences.iter().any(|one| one.kind == DifferenceKind::Policy);
    let confounded = confounders(&compared.differences).filter(|_| has_new_policy).map(|names| {
        format!("more than the policy changed, so the difference could also come from {names}")
    });
    let repeats = candidate.summary.repeats.len();
    let few_repeats = (repeats < FEWEST_PAIRS).then(|| {
        let repeats = counted(repeats as u64, "warm repeat");
        format!("with only {repeats}, noise cannot be told from a change; that needs {FEWEST_PAIRS} repeats, and 5 are better")
    });

    let paired = [
        (WarningCode::FasterButWorse, faster_but_worse(compared, candidate)),
        (WarningCode::MeanNotTail, mean_not_tail(compared)),
        (WarningCode::SpeedDrift, speed_drift(baseline, candidate).map(|(_, words)| words)),
        (WarningCode::Confounded, confounded),
        (WarningCode::FewRepeats, few_repeats),
        (WarningCode::RanApart, ran_apart(baseline.run, candidate.run).then(|| APART.to_owned())),
    ];
    let paired = paired.into_iter().filter(|_| compared.incomparable.is_empty());
    let paired = paired.filter_map(|(code, words)| Some(Warning::new(code, words?)));
    let incomparable =
        compared.incomparable.iter().map(|why| Warning::new(WarningCode::Incomparable, why));
    let has = |side: &Measured, warning: &Warning| {
        side.summary.misleading_warnings().any(|own| own.message == warning.message)
    };
    let own = candidate.summary.misleading_warnings().filter(|warning| !has(baseline, warning));
    let inherited = baseline.summary.misleading_warnings().chain(own).map(|warning| {
        let place = match [baseline, candidate].map(|side| has(side, warning)) {
            [true, true] => "both runs",
            [true, false] => "the baseline",
            _ => "the candidate",
        };
        Warning::new(warning.code.clone(), format!("in {place}, {}", warning.message))
    });
    incomparable.chain(paired).chain(inherited).collect()
}

fn values<'a>(compared: &'a Candidate, figure: &str) -> Option<(&'a Row, f64, f64)> {
    compared.row(figure).and_then(|row| Some((row, row.baseline?.0, row.candidate?.0)))
}

/// Returns the figure's row if the time improved. Its interval, if it has one, must agree.
fn improved<'a>(compared: &'a Candidate, figure: &str) -> Option<&'a Row> {
    let (row, before, after) = values(compared, figure)?;
    let is_unsure = row.change.is_some_and(|change| change.interval.is_some()) && !row.seems_better;
    (after < before * FASTER && !is_unsure).then_some(row)
}

fn mean_not_tail(compared: &Candidate) -> Option<String> {
    ["ttft", "e2e"].into_iter().find_map(|time| {
        let mean = improved(compared, &format!("{time}.mean"))?;
        let (tail, before, after) = values(compared, &format!("{time}.p95"))?;
        (after >= before * FASTER).then(|| {
            let [mean, tail] = [mean, tail].map(|row| phrase(row, ""));
            format!("the average improved and the slowest calls did not: {mean}, while {tail}")
        })
    })
}

fn faster_but_worse(compared: &Candidate, candidate: &Measured) -> Option<String> {
    let times = ["e2e.p95", "e2e.mean", "ttft.p95", "ttft.mean"];
    let faster = times.into_iter().find_map(|figure| improved(compared, figure))?;
    // Without an interval, a figure counts as worse only if it moved by this many points.
    let losses =
        [("failed", 5.0), ("quality", -5.0), ("empty", 5.0), ("looping", 5.0), ("cut_off", 5.0)];
    let losses = losses.into_iter().filter_map(|(figure, points): (_, f64)| {
        let row = compared.row(figure)?;
        let without_interval = row.change.filter(|change| change.interval.is_none());
        let is_large = without_interval.is_some_and(|change| change.size() / points >= 1.0);
        (row.direction == Some(Direction::Worse) || is_large).then(|| phrase(row, ""))
    });
    // A few shorter answers are no concern if the gain stands without them.
    let (gains, risks) = deciding_rows(compared);
    let shorter = candidate.shorter.clone().filter(|_| gains.is_empty() || !risks.is_empty());
    let losses: Vec<_> = losses.chain(shorter).collect();
    (!losses.is_empty()).then(|| {
        let (gain, losses) = (phrase(faster, ""), losses.join(", and "));
        format!("it may be faster because it gives fewer, shorter or worse answers: {gain}, but {losses}")
    })
}
