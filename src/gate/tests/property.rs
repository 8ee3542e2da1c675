//! Worse never looks better: no harm to a candidate may win it a pass, a recovery or a "better".
//!
//! Each seed is one harmed candidate. `STORMGAUGE_PROPERTY_CASES` sets how many are tried, and
//! `STORMGAUGE_PROPERTY_SEED` the first. Each function named `excuses_...` or `is_unprovable` is a
//! case in which the records cannot show the harm; docs/gate.md lists them.

use std::collections::BTreeMap;
use std::path::Path;

use super::harms::{Dice, Harm};
use super::limits;
use super::runs::{Call, Fate, Script};
use crate::analysis::{Figure, Finding, Measure, Measured, Unit, Way};
use crate::compare::{self, Candidate, Comparison, Direction};
use crate::error::Result;
use crate::gate::validity::Case;
use crate::gate::{Gate, Limit};
use crate::record::Run;
use crate::terms::WarningCode;

const CASES: u64 = 2500;
/// This many seeds in a row share their baseline, their unharmed candidate and their limits.
const CASES_OF_A_PAIR: u64 = 25;
/// These figures describe the answers that were given.
const OF_ANSWERS: [&str; 5] = ["quality", "empty", "cut_off", "looping", "answer_tokens"];

/// What the product says of a candidate.
struct Verdicts {
    gate: Finding,
    /// There is one for each limit that was judged, in order.
    rulings: Vec<Finding>,
    recovered: bool,
    has_drift: bool,
    /// The storm was milder than the baseline's, because the same server was faster.
    had_mild_storm: bool,
    has_shorter_answers: bool,
    compared: Option<Candidate>,
}

/// What a candidate is judged by.
struct Bench<'a> {
    baseline: Option<&'a Measured<'a>>,
    limits: Vec<Limit>,
    measures: Vec<Measure>,
    tau: Option<f64>,
}

/// Counts, for each figure and for `compare`, the cases that could have been counter-examples and
/// those in which a harmed run still did well. Without both, the test would show nothing.
type Coverage = BTreeMap<String, [u64; 2]>;

#[test]
fn worse_never_looks_better() {
    let setting = |name, default| std::env::var(name).map_or(default, |it| it.parse().expect(name));
    let (first, cases) =
        (setting("STORMGAUGE_PROPERTY_SEED", 0), setting("STORMGAUGE_PROPERTY_CASES", CASES));
    let (folder, seeds) = (tempfile::tempdir().unwrap(), Vec::from_iter(first..first + cases));
    let (mut coverage, mut found) = (Coverage::new(), Vec::new());
    for seeds in seeds.chunk_by(|a, b| a / CASES_OF_A_PAIR == b / CASES_OF_A_PAIR) {
        try_pair(seeds, folder.path(), &mut coverage, &mut found);
    }
    println!("{cases} cases; at risk and still good: {coverage:?}");
    let shown = found[..found.len().min(20)].join("\n");
    assert!(found.is_empty(), "{} counter-examples, such as:\n{shown}", found.len());
    let names = Figure::all().map(Figure::name).chain(["compare", "the summary's recovery"]);
    for name in names.filter(|_| cases >= CASES) {
        let counts = coverage.get(name).copied().unwrap_or_default();
        assert!(!counts.contains(&0), "the generated runs do not exercise {name}: {counts:?}");
    }
}

fn try_pair(seeds: &[u64], folder: &Path, coverage: &mut Coverage, found: &mut Vec<String>) {
    let mut dice = Dice::new(seeds[0] / CASES_OF_A_PAIR, 0);
    let [before, after] = dice.pair();
    let (has_baseline, tau) = (dice.chance(0.85), dice.chance(0.1).then_some(0.03));
    let runs = [before.open(&folder.join("baseline")), after.open(&folder.join("candidate"))];
    let subjects = subjects(&mut dice, &after);
    let unset: Vec<_> = subjects.iter().map(|subject| subject.absolute(1.0)).collect();
    let unset = limits(&unset, &runs[1]);
    let take = |limits: &[Limit]| {
        let mut measures: Vec<_> = limits.iter().map(|limit| limit.measure).collect();
        measures.extend(has_baseline.then(|| compare::measures(&runs[0])).into_iter().flatten());
        let baseline = has_baseline.then(|| Measured::take(&runs[0], &measures, None).unwrap());
        let candidate = Measured::take(&runs[1], &measures, baseline.as_ref()).unwrap();
        (measures, baseline, candidate)
    };
    let (_, baseline, candidate) = take(&unset);
    let texts = subjects.iter().zip(&unset).flat_map(|(subject, limit)| {
        subject.near_limits(&mut dice, limit.measure, baseline.as_ref(), &candidate)
    });
    let limits = limits(&texts.collect::<Vec<_>>(), &runs[1]);
    // A relative limit can imply a limit on `failed` that none of the absolute ones did.
    let (measures, baseline, candidate) = take(&limits);
    let bench = Bench { baseline: baseline.as_ref(), limits, measures, tau };
    let unharmed = bench.verdicts(&candidate);
    let differences = bench.differences_from_the_commands(&unharmed, &runs);
    found.extend(differences.iter().map(|words| format!("seed {}: {words}", seeds[0])));

    let (before, folder) = (has_baseline.then_some(&before), folder.join("harmed"));
    let lengths_vary = before.is_some_and(|before| has_longer_answers(&after, before));
    for &seed in seeds {
        let mut dice = Dice::new(seed, 1);
        let (is_cut, mut harms) = (dice.chance(0.15), dice.harms(&after));
        harms.retain(|(_, calls)| !calls.is_empty() && (!is_cut || dice.chance(0.5)));
        // A shortening that no record can show is made on both sides of the comparison.
        let (mut harmed, mut reference, mut differs) = (after.clone(), after.clone(), false);
        let mut is_shortened_alone = false;
        for (harm, calls) in &harms {
            harm.apply(&mut harmed, calls);
            if let Harm::Shorten(..) = harm {
                let is_unseen =
                    |&index: &usize| lengths_vary || is_unprovable(index, &after, before);
                let unseen: Vec<_> = calls.iter().copied().filter(is_unseen).collect();
                harm.apply(&mut reference, &unseen);
                differs |= !unseen.is_empty();
                is_shortened_alone |= unseen.len() < calls.len();
            }
        }
        let own = differs.then(|| {
            reference.write(&folder);
            bench.judge(&folder).unwrap()
        });
        let was = own.as_ref().unwrap_or(&unharmed);
        harmed.write(&folder);
        let cut = is_cut.then(|| dice.cut(&folder));
        let is = match bench.judge(&folder) {
            Ok(is) => is,
            Err(_) if is_cut => continue,
            Err(error) => panic!("seed {seed}: {error}"),
        };
        let is_shed = harms.iter().any(|(harm, _)| matches!(harm, Harm::Lose(Fate::Shed)));
        let trial =
            Trial { bench: &bench, was, is: &is, is_shed, is_shortened_alone, lengths_vary };
        for Claim { name, text, was_good, is_good, is_excused } in trial.claims() {
            let counts = coverage.entry(name.to_owned()).or_default();
            counts[0] += u64::from(!was_good && !is_excused);
            counts[1] += u64::from(is_good);
            if is_good && !was_good && !is_excused {
                let harms: Vec<_> = harms.iter().map(|(harm, calls)| (harm, calls.len())).collect();
                found.push(format!("seed {seed}: {text} is won by {harms:?} {cut:?}"));
            }
        }
    }
}

/// A figure with its statistic and selector, and the way that a limit wants it to go.
struct Subject {
    figure: Figure,
    text: String,
    way: Way,
}

/// Lists every figure that a limit can name, each with a selector drawn at random.
fn subjects(dice: &mut Dice, script: &Script) -> Vec<Subject> {
    let mut selectors = vec![""; 6];
    selectors
        .extend((script.phases.len() > 1).then_some(["{phase=p0}", "{phase=p1}"]).iter().flatten());
    selectors.extend((script.cold > 0).then_some("{state=cold}"));
    let of_server = selectors.len();
    selectors.extend(
        (script.streams.len() > 1).then_some(["{class=c0}", "{class=c1}"]).iter().flatten(),
    );
    // A lower limit on the answers changes how all the other limits treat shorter ones.
    let limits_answers = dice.chance(0.3);
    let mut subjects = Vec::new();
    for figure in Figure::all() {
        let statistic = match figure {
            Figure::Time(..) => {
                dice.pick(&[".p50", ".p50", ".p75", ".p75", ".mean", ".max", ".p95"])
            }
            _ => "",
        };
        let selector = match figure.is_per_repeat() {
            true if figure.is_of_energy() => "",
            true if figure.is_sampled() => dice.pick(&selectors[..of_server]),
            true => dice.pick(&selectors),
            false => "",
        };
        for way in figure.good_way().map_or(vec![Way::Up, Way::Down], |way| vec![way]) {
            let is_on_answers =
                figure.needs_checks() || (figure.good_way().is_none() && way == Way::Up);
            let text = format!("{}{statistic}{selector}", figure.name());
            subjects.extend((limits_answers || !is_on_answers).then_some(Subject {
                figure,
                text,
                way,
            }));
        }
    }
    subjects
}

impl Subject {
    fn sign(&self) -> &'static str {
        if self.way == Way::Down { "<" } else { ">" }
    }

    fn absolute(&self, value: f64) -> String {
        let value = match self.figure.unit() {
            Unit::Boolean => return self.text.clone(),
            Unit::Ms => format!("{}us", (value * 1e3).ceil()),
            Unit::Mib => format!("{value:.3}MiB"),
            Unit::Percent => format!("{:.3}%", value.min(100.0)),
            Unit::Number => format!("{value:.3}"),
        };
        format!("{} {} {value}", self.text, self.sign())
    }

    /// Returns an absolute and a relative limit. Most lie where a small gain would meet them.
    fn near_limits(
        &self,
        dice: &mut Dice,
        measure: Measure,
        baseline: Option<&Measured>,
        candidate: &Measured,
    ) -> Vec<String> {
        let typical = |side: &Measured| {
            let value = side.seen(measure).map(|points| measure.typical(points));
            value.filter(|value| value.is_finite())
        };
        let before = baseline.and_then(typical);
        let after = typical(candidate).or(before).unwrap_or(50.0);
        let is_share = matches!(self.figure, Figure::Share(_));
        let mut bound = || {
            let slack = dice.pick(&[-0.3, -0.1, -0.03, 0.0, 0.01, 0.04, 0.1, 0.25, 0.6]);
            let slack =
                slack * dice.between(0.5, 1.0) * if self.way == Way::Down { 1.0 } else { -1.0 };
            (if is_share { after + slack * 60.0 } else { after * slack.exp() + 1e-3 }).max(0.0)
        };
        let mut texts = vec![self.absolute(bound())];
        if self.figure.is_per_repeat() && baseline.is_some() {
            let change = match before.unwrap_or(after) {
                before if is_share => format!("{:+.2}pt", (bound() - before).clamp(-100.0, 100.0)),
                before => {
                    format!("{:+.2}%", (bound() / before.max(1e-3) * 100.0 - 100.0).max(-99.0))
                }
            };
            texts.push(format!("{} {} {change}", self.text, self.sign()));
        }
        texts
    }
}

impl Bench<'_> {
    /// Reads the folder once for the gate and for `compare`, which would each read it themselves.
    fn judge(&self, folder: &Path) -> Result<Verdicts> {
        let run = Run::open(folder)?;
        Ok(self.verdicts(&Measured::take(&run, &self.measures, self.baseline)?))
    }

    fn verdicts(&self, candidate: &Measured) -> Verdicts {
        let (gate, rulings) = Case::new(candidate, self.baseline, &self.limits, self.tau).judge();
        let recovery = candidate.summary.recovery.as_ref();
        Verdicts {
            gate,
            rulings: rulings.iter().map(|ruling| ruling.result).collect(),
            recovered: recovery.is_some_and(|recovery| recovery.recovered == Some(true)),
            has_drift: candidate.summary.warning(WarningCode::SpeedDrift).is_some(),
            had_mild_storm: recovery.is_some()
                && (self.baseline.and_then(|baseline| compare::speed_drift(baseline, candidate)))
                    .is_some_and(|(speed, _)| speed > 1.0),
            has_shorter_answers: candidate.shorter.is_some(),
            compared: self.baseline.map(|baseline| Candidate::of("candidate", baseline, candidate)),
        }
    }

    /// `verdicts` takes a short cut, which must not change what `gate` and `compare` would say.
    fn differences_from_the_commands(&self, verdicts: &Verdicts, runs: &[Run; 2]) -> Vec<String> {
        let baseline = self.baseline.map(|_| &runs[0]);
        let gate = Gate::judge(&runs[1], baseline, &self.limits, self.tau).unwrap();
        assert_eq!(gate.limits.len(), verdicts.rulings.len());
        let rulings = gate.limits.iter().map(|ruling| (ruling.limit.as_str(), ruling.result));
        let mut differences: Vec<_> = (rulings.chain([("the whole gate", gate.result)]))
            .zip(verdicts.rulings.iter().chain([&verdicts.gate]))
            .filter(|((_, real), own)| real != *own)
            .map(|((text, real), own)| format!("{text} is {real:?} in `gate` and {own:?} here"))
            .collect();
        if let Some(compared) = &verdicts.compared {
            let own = format!("Compared with baseline, {}.", compared.verdict("baseline"));
            let real = Comparison::of(runs).unwrap().verdict;
            differences.extend((real != own).then(|| format!("`compare` says {real}, not {own}")));
        }
        differences
    }
}

struct Trial<'a> {
    bench: &'a Bench<'a>,
    was: &'a Verdicts,
    is: &'a Verdicts,
    is_shed: bool,
    /// Some answer is shorter in the harmed run than in the one that it is set against.
    is_shortened_alone: bool,
    lengths_vary: bool,
}

/// Something good that the product may say of a run.
struct Claim<'a> {
    name: &'a str,
    text: &'a str,
    was_good: bool,
    is_good: bool,
    is_excused: bool,
}

impl Trial<'_> {
    /// Each limit is a claim of its own, so the property holds for a gate of any of them.
    fn claims(&self) -> Vec<Claim<'_>> {
        let Self { was, is, .. } = self;
        let mut claims = vec![Claim {
            name: "the summary's recovery",
            text: "the summary's recovery",
            was_good: was.recovered,
            is_good: is.recovered,
            // A summary has no baseline, so it can see neither of these.
            is_excused: self.is_shortened_alone || self.excuses_masked_drift(),
        }];
        for ((limit, before), after) in self.bench.limits.iter().zip(&was.rulings).zip(&is.rulings)
        {
            let figure = limit.measure.figure;
            let is_of_recovery = matches!(figure, Figure::Recovered | Figure::RecoveryTime);
            let asks_for_fewer_tokens = figure.good_way().is_none() && limit.way == Way::Down;
            claims.push(Claim {
                name: figure.name(),
                text: &limit.text,
                was_good: *before == Finding::Pass,
                is_good: *after == Finding::Pass,
                is_excused: self.excuses_varying_lengths()
                    || self.excuses_shedding(figure.name())
                    || (asks_for_fewer_tokens && self.is_shortened_alone)
                    || (limit.is_relative() && self.excuses_masked_speed())
                    || (is_of_recovery
                        && self.bench.baseline.is_none()
                        && self.excuses_masked_drift()),
            });
        }
        let Some((before, after)) = was.compared.as_ref().zip(is.compared.as_ref()) else {
            return claims;
        };
        for row in &after.figures {
            claims.push(Claim {
                name: "a row of compare",
                text: &row.label,
                was_good: before.row(&row.figure).and_then(|it| it.direction)
                    == Some(Direction::Better),
                is_good: row.direction == Some(Direction::Better),
                is_excused: self.excuses_varying_lengths() || self.excuses_shedding(&row.figure),
            });
        }
        let is_better =
            |compared: &Candidate| compared.verdict("").starts_with("candidate is better");
        claims.push(Claim {
            name: "compare",
            text: "the verdict of compare",
            was_good: is_better(before),
            is_good: is_better(after),
            is_excused: self.excuses_varying_lengths() || self.excuses_trade(before, after),
        });
        claims
    }

    /// A server that outran its surge looks overloaded once enough of the surge is harmed.
    fn excuses_masked_drift(&self) -> bool {
        self.was.has_drift && !self.is.has_drift
    }

    /// A server that was faster for the candidate no longer looks so once its calls are delayed or lost.
    fn excuses_masked_speed(&self) -> bool {
        self.was.had_mild_storm && !self.is.had_mild_storm
    }

    /// Where lengths vary both ways, only a trend shows shortening, and lost answers can hide it.
    fn excuses_varying_lengths(&self) -> bool {
        self.lengths_vary && self.was.has_shorter_answers
    }

    /// A real gateway refuses a call before its answer exists, so it cannot pick the bad ones.
    fn excuses_shedding(&self, figure: &str) -> bool {
        self.is_shed && OF_ANSWERS.contains(&figure)
    }

    /// A candidate that loses its bad answers, but in all has no fewer good ones than a baseline
    /// which lost calls too, looks just like one that sheds load honestly.
    fn excuses_trade(&self, before: &Candidate, after: &Candidate) -> bool {
        let baseline = self.bench.baseline.map(|baseline| &baseline.summary.warm);
        let has_gaps = baseline.is_some_and(|warm| {
            warm.answered() < warm.calls || warm.quality.as_ref().is_some_and(|it| it.unjudged > 0)
        });
        let is_worse = |row: &compare::Row| row.direction == Some(Direction::Worse);
        let has_gain_by_shedding = after.figures.iter().any(|row| {
            row.direction == Some(Direction::Better) && self.excuses_shedding(&row.figure)
        });
        has_gain_by_shedding
            || before.figures.iter().any(|row| {
                (has_gaps && is_worse(row) && !row.may_be_worse)
                    || (self.excuses_shedding(&row.figure) && (is_worse(row) || row.may_be_worse))
            })
    }
}

fn is_answer(call: &Call) -> bool {
    call.is_answered() && !call.is_blank
}

fn has_longer_answers(candidate: &Script, baseline: &Script) -> bool {
    let mut pairs = candidate.calls.iter().zip(&baseline.calls);
    pairs.any(|(after, before)| {
        is_answer(after) && is_answer(before) && after.tokens > before.tokens
    })
}

/// Returns whether no baseline shows that a call's answer should be as long as it is.
fn is_unprovable(index: usize, candidate: &Script, baseline: Option<&Script>) -> bool {
    let Some(baseline) = baseline else { return true };
    let (own, same) = (&candidate.calls[index], &baseline.calls[index]);
    let shows_length = |call: &Call| {
        call.tokens >= own.tokens && (!call.lacks_usage || baseline.streams[call.class])
    };
    if is_answer(same) {
        return !shows_length(same);
    }
    let mut others = baseline.calls.iter().filter(|it| it.prompt == own.prompt && is_answer(it));
    others.clone().next().is_none() || !others.all(shows_length)
}
