//! Computes a figure's value in each repeat. Statistical tests treat a repeat as one sample.

use std::collections::BTreeMap;

use super::by_prompt::PromptTally;
use super::evidence::Evidence;
use super::figure::Figure;
use super::lengths::{Lengths, Shorter};
use super::ranks::Rankings;
use super::worst::{self, Setting};
use super::{Measure, Point, Recovery, Stats, Summary};
use crate::error::Result;
use crate::record::{CallRecord, Run, Wholeness};
use crate::terms::{CacheState, Repeat};
use crate::units::seconds;

/// Holds at least one point, in the order of the repeats, or the reason why the figure is unknown.
pub type Values = Result<Vec<Point>, String>;

pub struct Measured<'a> {
    pub run: &'a Run,
    pub summary: Summary,
    /// Says how the answers are shorter than the baseline's, if they are.
    pub shorter: Option<String>,
    /// Says how drift made the storm milder than it was planned, if it did.
    pub eased_storm: Option<String>,
    /// The warm repeats took this long together.
    pub warm_s: f64,
    /// Counts how the warm calls of each prompt fared, if any answers are checked.
    pub by_prompt: BTreeMap<usize, PromptTally>,
    readings: Vec<(Measure, Reading)>,
    lengths: Lengths,
}

pub struct Reading {
    /// These are the values as the run's report defines them.
    pub seen: Values,
    /// These are the values if every lost, blank or shortened answer had turned out as badly as it
    /// could. No harm to an answer improves them, so only they can earn a pass or a "better".
    pub worst: Values,
}

/// One pass over a run's records, with all that the measures need.
struct Sweep<'a> {
    evidence: Evidence<'a>,
    rankings: Rankings,
}

impl<'a> Measured<'a> {
    /// Measures a run. Its answers are held to the length of `baseline`'s, which must have had the
    /// same load.
    pub fn take(run: &'a Run, measures: &[Measure], baseline: Option<&Measured>) -> Result<Self> {
        let (mut lengths, mut has_blanks) = (Lengths::default(), false);
        let mut sweep = Sweep::of(run, Wholeness::of(run)?, measures, |call, class| {
            has_blanks |= call.is_blank();
            lengths.add(call, class);
        })?;
        lengths.finish();
        let summary = Summary::from_evidence(&mut sweep.evidence);
        // A surge that overloaded the baseline is a real one, however well a faster server bore it.
        // If the server is the same, then its speed is no merit.
        let own = sweep.evidence.eased_storm().filter(|_| {
            baseline.is_none_or(|it| {
                it.run.has_server_of(run) && sweep.evidence.drift.eased_storm.is_some()
            })
        });
        let eased_storm = own.map(str::to_owned).or(baseline.and_then(|it| it.eased_storm.clone()));
        let outran_surge = eased_storm.is_some();
        let shorter = baseline.and_then(|it| Shorter::find(&it.lengths, &lengths, &run.workload));
        let mut readings = sweep.read(measures, &summary, outran_surge);
        let warm =
            sweep.evidence.timelines.iter().filter(|(repeat, _)| repeat.state == CacheState::Warm);
        let warm_s =
            warm.map(|(_, spans)| seconds(spans.latest_us.saturating_sub(spans.start_us))).sum();
        let by_prompt = std::mem::take(&mut sweep.evidence.by_prompt);
        let mut wholeness = sweep.into_wholeness();

        for allows_shorter in [false, true].into_iter().filter(|_| has_blanks || shorter.is_some())
        {
            let is_own = |measure: &Measure| measure.allows_shorter == allows_shorter;
            let own: Vec<_> = measures.iter().copied().filter(is_own).collect();
            if own.is_empty() {
                continue;
            }
            let discounted = Sweep::of(run, wholeness, &own, |call, class| match &shorter {
                _ if call.is_blank() => worst::lose(call),
                Some(shorter) => shorter.discount(call, class, allows_shorter),
                None => {}
            })?;
            let anew = discounted.read(&own, &summary, outran_surge);
            let readings = readings.iter_mut().filter(|(measure, _)| is_own(measure));
            readings.zip(anew).for_each(|((_, reading), (_, anew))| reading.worst = anew.worst);
            wholeness = discounted.into_wholeness();
        }
        let shorter = shorter.map(|shorter| shorter.words);
        let of_energy = readings.iter_mut().filter(|(measure, _)| measure.figure.is_of_energy());
        for (_, reading) in of_energy.filter(|_| shorter.is_some()) {
            reading.worst = Err("shorter answers take less energy".to_owned());
        }
        Ok(Self { run, summary, shorter, eased_storm, warm_s, by_prompt, readings, lengths })
    }

    pub fn seen(&self, measure: Measure) -> Option<&[Point]> {
        self.reading(measure)?.seen.as_deref().ok()
    }

    pub fn worst(&self, measure: Measure) -> Option<&[Point]> {
        self.reading(measure)?.worst.as_deref().ok()
    }

    /// Returns `None` for a measure that was not taken.
    pub fn reading(&self, measure: Measure) -> Option<&Reading> {
        self.readings.iter().find(|(own, _)| *own == measure).map(|(_, reading)| reading)
    }
}

impl<'a> Sweep<'a> {
    fn of(
        run: &'a Run,
        wholeness: Wholeness,
        measures: &[Measure],
        mut inspect: impl FnMut(&mut CallRecord, usize),
    ) -> Result<Self> {
        let slices: Vec<_> = measures.iter().map(|measure| measure.slice).collect();
        let mut rankings = Rankings::new(measures);
        let evidence = Evidence::gather(run, wholeness, &slices, |call, (phase, class)| {
            inspect(call, class);
            rankings.add(call, (phase, class), &run.workload.classes[class]);
        })?;
        Ok(Self { evidence, rankings })
    }

    fn into_wholeness(self) -> Wholeness {
        self.evidence.wholeness
    }

    fn read(
        &self,
        measures: &[Measure],
        summary: &Summary,
        outran_surge: bool,
    ) -> Vec<(Measure, Reading)> {
        let workload = &self.evidence.run.workload;
        let recovery = self.evidence.recovery(outran_surge);
        let mut readings: Vec<_> = measures.iter().map(|_| None).collect();
        for (&slice, tallies) in &self.evidence.tallies.slices {
            let has_deadline = match slice.class {
                Some(class) => workload.classes[class].deadline.is_some(),
                None => workload.has_deadline(),
            };
            let repeats =
                tallies.iter().map(|(&repeat, all)| (repeat, all.stats(has_deadline, true)));
            let repeats: Vec<_> = repeats.collect();
            let own = measures.iter().zip(&mut readings).filter(|(own, _)| own.slice == slice);
            for (&measure, reading) in own {
                let [seen, worst] = [false, true].map(|at_worst| {
                    if !measure.figure.is_per_repeat() {
                        return of_whole_run(measure.figure, summary, recovery.as_ref());
                    }
                    if repeats.is_empty() {
                        return Err("the run has no such repeat".to_owned());
                    }
                    let point = |(repeat, stats): &(Repeat, Stats)| {
                        let point = self.point(measure, *repeat, stats, summary, at_worst);
                        point.ok_or_else(|| why_unknown(measure.figure, *repeat, summary))
                    };
                    repeats.iter().map(point).collect()
                });
                *reading = Some((measure, Reading { seen, worst }));
            }
        }
        readings.into_iter().flatten().collect()
    }

    fn point(
        &self,
        measure: Measure,
        repeat: Repeat,
        stats: &Stats,
        summary: &Summary,
        at_worst: bool,
    ) -> Option<Point> {
        // A limit that asks for a bad figure has no worst case to fear.
        let at_worst =
            at_worst && measure.figure.good_way().is_none_or(|way| way == measure.wanted);
        let price_per_hour = self.evidence.run.workload.price_per_hour;
        let setting =
            Setting { wanted: measure.wanted, max_tokens: summary.max_tokens, price_per_hour };
        match measure.figure {
            Figure::Amount(amount) if measure.figure.pace().is_none() => {
                let value =
                    if at_worst { (amount.worst)(stats, setting) } else { (amount.pick)(stats) };
                Some(Point::exact(value?, stats.calls))
            }
            Figure::Share(share) => {
                let pick = if at_worst { share.worst } else { share.pick };
                let [part, whole] = pick(stats).filter(|&[_, whole]| whole > 0)?;
                Some(Point::exact(part as f64 * 100.0 / whole as f64, whole))
            }
            _ => self.rankings.point(measure, repeat, at_worst),
        }
    }
}

fn of_whole_run(figure: Figure, summary: &Summary, recovery: Option<&Recovery>) -> Values {
    let value = if figure == Figure::LoadTime {
        let load_ms = summary.cold_start.as_ref().and_then(|cold| cold.load_ms);
        load_ms.ok_or("no cold repeat loaded the model")?
    } else {
        let needs = "a verdict on recovery needs a deadline, and either a lighter phase after the heaviest or a fault under a steady load";
        let Recovery { recovered, after_s, why, .. } = recovery.ok_or(needs)?;
        let recovered = recovered.ok_or_else(|| why.clone().unwrap_or_default())?;
        match figure {
            Figure::Recovered => recovered.into(),
            _ => after_s.map_or(f64::INFINITY, |seconds| seconds * 1e3),
        }
    };
    Ok(vec![Point::exact(value, 1)])
}

fn why_unknown(figure: Figure, repeat: Repeat, summary: &Summary) -> String {
    let source = match figure {
        Figure::Time(clock, _) => clock.source,
        Figure::Amount(amount) => amount.source,
        Figure::Share(share) => share.source,
        _ => "",
    };
    let why = summary.sources.get(source).and_then(|why| why.strip_prefix("unknown: "));
    why.map_or_else(|| format!("{repeat} has no calls or samples to take it from"), str::to_owned)
}
