//! Parses limits as users write them: `FIGURE{phase=..,class=..} < VALUE`.

use crate::analysis::{Among, Figure, MOST_EXCESS, Measure, Slice, Unit, Way};
use crate::config::Workload;
use crate::console::excerpt;
use crate::error::{Error, Result};
use crate::input::{Origin, nearest};
use crate::terms::CacheState;

const MOST_LIMITS: usize = 100;
const SHAPE: &str = "write it like 'ttft.p95 < +10%', 'ttft.p95{phase=after} < 2s' or 'recovered'";
/// The implied limit lets `failed` rise by this many points. It is needed because losing a few
/// calls may not move a percentile, or the share of good answers among the rest.
const IMPLIED_POINTS: f64 = 1.0;

#[derive(Clone)]
pub struct Limit {
    pub text: String,
    pub measure: Measure,
    /// Values on this side of the bound pass.
    pub way: Way,
    pub bound: Bound,
    /// The gate added this limit itself, beside the user's limits.
    pub is_implied: bool,
    /// A history has shown that separate runs of one set-up differ by this much in the figure.
    pub tau: Option<f64>,
    /// Holds the selector with its braces but without `refused`, for reuse in a limit on `failed`.
    selector: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bound {
    /// The value is in the figure's unit.
    Absolute {
        value: f64,
        inclusive: bool,
    },
    /// The allowed change is a signed fraction of the baseline.
    Ratio(f64),
    Points(f64),
}

/// An error message and its help text.
type Fault = (String, String);

fn fault<T>(words: impl Into<String>, cure: impl Into<String>) -> Result<T, Fault> {
    Err((words.into(), cure.into()))
}

impl Limit {
    /// Returns the values of `--limit` in the form that a workload holds its limits in.
    pub fn flagged(flags: &[String]) -> Vec<(String, Origin)> {
        flags.iter().map(|text| (text.clone(), Origin::flag("--limit"))).collect()
    }

    /// Parses the user's limits, and appends the limits on `failed` that they imply.
    pub fn read_all(written: &[(String, Origin)], workload: &Workload) -> Result<Vec<Self>> {
        let refuse = |(text, origin): &(String, Origin), (words, cure): Fault| {
            let words = format!("in the limit `{}`, {words}", excerpt(text, 80));
            Error::input(words).at(origin).help(cure)
        };
        if let Some((_, origin)) = written.get(MOST_LIMITS) {
            let words = format!("there are over {MOST_LIMITS} limits");
            return Err(Error::input(words).at(origin).help("keep those that matter"));
        }
        let read = |one: &(String, Origin)| {
            Self::read(&one.0, workload).map_err(|fault| refuse(one, fault))
        };
        let mut limits = written.iter().map(read).collect::<Result<Vec<_>>>()?;
        for (index, one) in written.iter().enumerate() {
            let limit = limits[index].clone();
            let mut guards = limits.iter().filter(|other| other.bounds_failures_of(&limit));
            if limit.measure.among == Among::NotRefused && !guards.any(|guard| !guard.is_relative())
            {
                let cure = format!("add one, such as 'failed{} < 5%'", limit.selector);
                let words = "refused=skip needs an absolute limit on `failed` for the same calls";
                return Err(refuse(one, (words.to_owned(), cure)));
            }
            if limit.could_hide_failures()
                && !limits.iter().any(|other| other.bounds_failures_of(&limit))
            {
                let text = format!("failed{} < +{IMPLIED_POINTS}pt", limit.selector);
                let implied = Self::read(&text, workload).map_err(|fault| refuse(one, fault))?;
                limits.push(Self { is_implied: true, ..implied });
            }
        }
        for index in 0..limits.len() {
            limits[index].measure.allows_shorter =
                limits.iter().any(|other| other.bounds_answers_of(&limits[index]));
        }
        Ok(limits)
    }

    /// Says why the limit cannot be judged, if the workload is a quick storm.
    pub fn beyond_quick_storm(&self, workload: &Workload) -> Option<&'static str> {
        (workload.quick && self.measure.figure != Figure::Recovered).then_some(
            "a quick storm stops when its verdict is settled, so only `recovered` can be judged",
        )
    }

    /// Returns the candidate's value beyond which a pair counts as no worse, for an upper limit on a ratio.
    pub fn most_counted(&self, baseline: f64) -> Option<f64> {
        let (Bound::Ratio(tolerance), Way::Down) = (self.bound, self.way) else { return None };
        Some(baseline * (1.0 + tolerance) * MOST_EXCESS).filter(|most| most.is_finite())
    }

    pub fn needs_cold_repeat(&self) -> bool {
        self.measure.slice.state == CacheState::Cold || self.measure.figure == Figure::LoadTime
    }

    pub fn is_relative(&self) -> bool {
        !matches!(self.bound, Bound::Absolute { .. })
    }

    /// Returns whether a run could meet this limit by losing calls, or despite losing them.
    fn could_hide_failures(&self) -> bool {
        match self.measure.figure {
            // An absolute limit on a time needs no guard, because it ranks the lost calls last.
            Figure::Time(..) => self.is_relative(),
            figure => !figure.counts_lost_calls(),
        }
    }

    fn bounds_failures_of(&self, other: &Self) -> bool {
        let bounded = (self.measure.figure.name(), self.way);
        matches!(bounded, ("failed", Way::Down) | ("completed", Way::Up))
            && self.measure.slice.covers(other.measure.slice)
    }

    /// A lower limit on the length or quality of answers says how much shorter they may be.
    fn bounds_answers_of(&self, other: &Self) -> bool {
        let names = ["output_tokens", "answer_tokens", "quality", "correct_per_hour"];
        names.contains(&self.measure.figure.name())
            && self.way == Way::Up
            && self.measure.slice.covers(other.measure.slice)
    }

    fn read(text: &str, workload: &Workload) -> Result<Self, Fault> {
        // Text pasted from a word processor or a web page may use these typographic signs.
        let plain = text.replace(['−', '–'], "-").replace('≤', "<=").replace('≥', ">=");
        let (subject, relation) = plain.split_at(plain.find(['<', '>']).unwrap_or(plain.len()));
        let (name, selector) = subject.split_at(subject.find('{').unwrap_or(subject.len()));
        let figure = read_figure(name.trim())?;
        let (measure, selector) = read_selector(figure, selector.trim(), workload)?;
        let (way, bound) = match (figure, relation.split_at_checked(1)) {
            (Figure::Recovered, None) => (Way::Up, Bound::Absolute { value: 1.0, inclusive: true }),
            (Figure::Recovered, Some(_)) => {
                let cure = "write it alone, or limit recovery_time";
                return fault("`recovered` takes no value", cure);
            }
            (_, None) => return fault("there is no < or >", SHAPE),
            (_, Some((sign, rest))) => {
                let (inclusive, value) =
                    rest.strip_prefix('=').map_or((false, rest), |value| (true, value));
                let way = if sign == "<" { Way::Down } else { Way::Up };
                (way, read_bound(figure, value.trim(), inclusive)?)
            }
        };
        let measure = Measure { wanted: way, ..measure };
        Ok(Self {
            text: excerpt(text, 200),
            measure,
            way,
            bound,
            is_implied: false,
            tau: None,
            selector,
        })
    }
}

fn read_figure(name: &str) -> Result<Figure, Fault> {
    if let Some(figure) = Figure::named(&name.to_lowercase()) {
        return Ok(figure);
    }
    let stem = name.split('.').next().unwrap_or(name);
    let names: Vec<_> = Figure::all().map(Figure::name).collect();
    let likeliest =
        nearest(stem, &names).and_then(|near| Figure::all().find(|figure| figure.name() == near));
    let cure = match likeliest {
        Some(time @ Figure::Time(..)) => {
            format!("did you mean `{}.p95`? A time takes a percentile, .mean or .max", time.name())
        }
        Some(other) => format!("did you mean `{}`?", other.name()),
        None => format!("the figures are {}", names.join(", ")),
    };
    fault(format!("there is no figure `{}`", excerpt(name, 40)), cure)
}

fn read_selector(
    figure: Figure,
    text: &str,
    workload: &Workload,
) -> Result<(Measure, String), Fault> {
    let (mut measure, mut kept, mut seen) =
        (Measure::of(figure, Slice::WARM), Vec::new(), Vec::new());
    if text.is_empty() {
        return Ok((measure, String::new()));
    }
    let Some(inner) = text.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) else {
        return fault("the braces are not closed just before the < or >", SHAPE);
    };
    if !figure.is_per_repeat() {
        return fault(format!("`{}` is of the whole run", figure.name()), "remove the braces");
    }
    for part in inner.split(',') {
        let (key, value) = part.split_once('=').unwrap_or((part, ""));
        let (key, value) = (key.trim(), value.trim().trim_matches(['"', '\'']));
        let place = |names: Vec<&String>| match names.iter().position(|name| *name == value) {
            Some(place) => Ok(Some(place)),
            None if names.is_empty() => {
                fault("a class is named, but the workload has none", "remove it")
            }
            None => {
                let names: Vec<_> = names.into_iter().map(String::as_str).collect();
                let cure = format!("the workload has {}", names.join(", "));
                fault(format!("there is no {key} `{}`", excerpt(value, 40)), cure)
            }
        };
        match (key, value) {
            _ if seen.contains(&key) => {
                return fault(format!("`{key}` is given twice"), "write one limit for each");
            }
            ("phase", _) if figure.is_of_energy() => {
                return fault("a phase's calls use energy in later phases too", "remove the phase");
            }
            ("phase", _) => {
                measure.slice.phase =
                    place(workload.phases.iter().map(|phase| &phase.name).collect())?
            }
            ("class", _) if figure.is_sampled() => {
                return fault("the figure is the server's, and has no class", "remove the class");
            }
            ("class", _) => {
                measure.slice.class =
                    place(workload.classes.iter().flat_map(|class| &class.name).collect())?
            }
            ("state", "cold") => measure.slice.state = CacheState::Cold,
            ("state", "warm") => {}
            ("refused", "skip") if matches!(figure, Figure::Time(..)) => {
                measure.among = Among::NotRefused
            }
            _ => {
                let cure = "the selectors are phase=NAME, class=NAME, state=cold and, for a time, refused=skip";
                return fault(format!("`{}` selects nothing", excerpt(part, 40)), cure);
            }
        }
        seen.push(key);
        kept.extend((key != "refused").then(|| format!("{key}={value}")));
    }
    Ok((measure, if kept.is_empty() { String::new() } else { format!("{{{}}}", kept.join(",")) }))
}

fn read_bound(figure: Figure, text: &str, inclusive: bool) -> Result<Bound, Fault> {
    let number = |suffix: &str| {
        text.strip_suffix(suffix)?.trim().parse().ok().filter(|n: &f64| n.is_finite())
    };
    let relative = match figure {
        Figure::Share(_) => "or signed, in points from the baseline: +1pt",
        _ if figure.is_per_repeat() => "or signed, in percent of the baseline: +10%",
        _ => "with no sign, as one value cannot be set against a baseline's",
    };
    let (absolute, example) = match figure.unit() {
        Unit::Ms => {
            let time = humantime::parse_duration(text).ok();
            (time.map(|time| time.as_secs_f64() * 1e3), "a time: 2s or 500ms")
        }
        Unit::Mib => {
            let (gb, mb) = (1e9 / 1_048_576.0, 1e6 / 1_048_576.0);
            let units = [("GiB", 1024.0), ("MiB", 1.0), ("GB", gb), ("MB", mb)];
            (units.iter().find_map(|(unit, mib)| Some(number(unit)? * mib)), "a size: 70GiB")
        }
        Unit::Percent => (number("%").filter(|&percent| percent <= 100.0), "a share: 1%"),
        Unit::Number | Unit::Boolean => (number(""), "a plain number: 1.2"),
    };
    let bound = match figure {
        _ if !text.starts_with(['+', '-']) => {
            absolute.map(|value| Bound::Absolute { value, inclusive })
        }
        Figure::Share(_) => number("pt").filter(|points| points.abs() <= 100.0).map(Bound::Points),
        _ if figure.is_per_repeat() => number("%")
            .filter(|&percent| percent > -100.0)
            .map(|percent| Bound::Ratio(percent / 100.0)),
        _ => None,
    };
    let words = format!("the value does not suit `{}`", figure.name());
    bound.ok_or((words, format!("write {example}; {relative}")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::input::Node;

    fn read(texts: &[&str]) -> Result<Vec<Limit>> {
        let workload = "server.url = 'http://h'\nprompts.builtin = true\n\
            phase = [{ name = 'a', burst = 1 }, { name = 'at 60%', burst = 1 }]\n\
            class = [{ name = 'chat', share = '100%' }]";
        let workload = Workload::read(Node::from_toml(workload, "w".as_ref())?)?;
        let written: Vec<_> =
            texts.iter().map(|&text| (text.to_owned(), Origin::flag("--limit"))).collect();
        Limit::read_all(&written, &workload)
    }

    #[test]
    fn values_are_read_in_the_unit_of_their_figure() {
        let absolute = |value| Bound::Absolute { value, inclusive: false };
        let cases = [
            ("ttft.p95 < +10%", Bound::Ratio(0.1)),
            ("timely_per_hour>−5 %", Bound::Ratio(-0.05)),
            ("quality > -2pt", Bound::Points(-2.0)),
            ("E2E.p99.9{ phase = \"at 60%\", class=chat } < 1.5s", absolute(1500.0)),
            ("gpu_memory < 70GiB", absolute(71_680.0)),
            ("amplification < 1.2", absolute(1.2)),
            ("failed <= 0%", Bound::Absolute { value: 0.0, inclusive: true }),
        ];
        for (text, bound) in cases {
            assert_eq!(read(&[text]).unwrap()[0].bound, bound, "{text}");
        }
        let fewest = |text| read(&[text]).unwrap()[0].measure.figure.fewest_calls();
        assert_eq!(
            ["e2e.p50<1s", "e2e.p95<1s", "e2e.p99<1s", "e2e.p99.9<1s"].map(fewest),
            [10, 100, 500, 5000]
        );
    }

    #[test]
    fn a_limit_that_could_be_misread_is_refused_with_its_cure() {
        let cases = [
            ("tfft.p95 < 1s", "did you mean `ttft.p95`"),
            ("ttft < 1s", "takes a percentile"),
            ("ttft.p100 < 1s", "takes a percentile"),
            ("ttft.p95 < 10%", "+10%"),
            ("ttft.p95 < 200", "500ms"),
            ("failed < +1%", "+1pt"),
            ("failed < 0.01", "a share"),
            ("completed_per_hour > 1,000", "plain number"),
            ("completed_per_hour > -100%", "does not suit"),
            ("amplification < NaN", "does not suit"),
            ("ttft.p95{phase=b} < 1s", "the workload has a, at 60%"),
            ("ttft.p95{phase=a,phase=a} < 1s", "twice"),
            ("ttft.p95{phase=a < 1s", "braces"),
            ("failed{refused=skip} < 1%", "selects nothing"),
            ("gpu_memory{class=chat} < 1GiB", "has no class"),
            ("recovered > 0", "takes no value"),
            ("recovery_time < +5%", "no sign"),
            ("failed", "no < or >"),
        ];
        for (text, words) in cases {
            let message = read(&[text]).err().unwrap().to_string();
            assert!(message.starts_with("--limit: ") && message.contains(words), "{message}");
        }
    }

    #[test]
    fn failures_are_limited_wherever_they_could_flatter() {
        let texts = |given: &[&str]| {
            read(given).unwrap().into_iter().map(|limit| limit.text).collect::<Vec<_>>()
        };
        assert_eq!(texts(&["ttft.p95 < +9%", "e2e.p50{phase=a} < +9%"])[2..], ["failed < +1pt"]);
        assert_eq!(texts(&["quality{phase=a} > -2pt"])[1..], ["failed{phase=a} < +1pt"]);
        assert_eq!(texts(&["ttft.p95 < +9%", "failed < 3%", "recovered"]).len(), 3);

        let skip = "ttft.p95{phase=a,refused=skip} < 1s";
        for guard in ["recovered", "failed < +1pt", "failed > 1%", "failed{phase=at 60%} < 1%"] {
            assert!(
                read(&[skip, guard]).err().unwrap().to_string().contains("'failed{phase=a} < 5%'")
            );
        }
        assert!(read(&[skip, "failed < 20%"]).is_ok());
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn no_text_panics(text in "(ttft|failed|é|\\.p|[0-9e.,{}<>=+%s ≤−-]|phase|pt){0,12}") {
            if let Err(error) = read(&[&text]) {
                prop_assert!(error.to_string().contains("help:"));
            }
        }
    }
}
