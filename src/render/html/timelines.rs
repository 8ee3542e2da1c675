//! Charts of the warm repeats over time. All charts share the time axis, and the arms of one chart
//! share its scale.

use maud::{Markup, html};

use super::chart::{Band, Chart, Line, Name, Scale, legend, round};
use super::{Arm, any_simulated};
use crate::analysis::{FaultSummary, Latency, Step, Stretch, Summary};
use crate::console::excerpt;
use crate::render::mark;
use crate::units::{figure, time_ms};

const LOAD: &str = "Calls and requests per second";
const NARROWEST_FAULT: f64 = 0.005;
/// About this many letters fit across a chart on a phone, and across one that the style calls wide.
const LETTERS_ACROSS: [f64; 2] = [44.0, 70.0];

const LONGEST_GAP_S: f64 = 5.0;

type Pick = fn(Stretch) -> Option<f64>;

struct Panel {
    title: &'static str,
    /// Each line has a name, a CSS class and a value. The first line is drawn last, on top.
    lines: &'static [(&'static str, &'static str, Pick)],
    show: fn(f64) -> String,
    is_log: bool,
    /// A figure of calls is pooled where calls are few. A level, such as a queue's depth, never is.
    is_of_calls: bool,
    /// This key of the summary's `sources` gives the reason when there is nothing to draw.
    source: &'static str,
}

const PANELS: [Panel; 5] = [
    Panel {
        title: "Calls that completed, by when they arrived",
        lines: &[
            ("within the deadline", "c0", |part| part.timely_pct()),
            ("completed", "c2 wide", |part| part.completed_pct()),
        ],
        show: |percent| format!("{}%", percent.floor()),
        is_log: false,
        is_of_calls: true,
        source: "",
    },
    Panel {
        title: LOAD,
        lines: &[
            ("new calls", "c0", |part| part.per_second(|step| Some(step.calls))),
            ("attempts", "c1 dashed", |part| part.per_second(|step| Some(step.storm.attempts))),
            ("requests to the server", "c2 wide", |part| {
                part.per_second(|step| step.storm.executions)
            }),
        ],
        show: figure,
        is_log: false,
        is_of_calls: true,
        source: "",
    },
    Panel {
        title: "Queue depth",
        lines: &[
            ("calls with no first token yet, mean", "c0", |part| {
                part.peak(|step| step.waiting_calls)
            }),
            ("the server's queue, peak", "c1 dashed", |part| {
                part.peak(|step| step.peak_server_queue)
            }),
        ],
        show: figure,
        is_log: false,
        is_of_calls: false,
        source: "",
    },
    Panel {
        title: "p95 latency on a log scale; × means that over 5% got no answer",
        lines: &[
            ("first token (TTFT)", "c0", |part| part.ttft_p95().map(endless_if_unanswered)),
            ("end to end", "c2 wide", |part| part.e2e_p95().map(endless_if_unanswered)),
        ],
        show: time_ms,
        is_log: true,
        is_of_calls: true,
        source: "",
    },
    Panel {
        title: "GPU memory",
        lines: &[("peak", "c0", |part| Some(part.peak(|step| step.peak_gpu_memory_mib)? / 1024.0))],
        show: |gib| format!("{} GiB", figure(gib)),
        is_log: false,
        is_of_calls: false,
        source: "gpu_memory",
    },
];

/// A level holds from one sample to the next, so a step with none is no gap in its line. A long time
/// with none is one, because the server may have been down.
fn without_short_gaps<'a>(each_step: &[Stretch<'a>], pick: Pick, step_s: f64) -> Vec<Stretch<'a>> {
    let runs = each_step.chunk_by(|&a, &b| pick(a).is_some() == pick(b).is_some());
    let is_drawn =
        |run: &&[Stretch]| pick(run[0]).is_some() || run.len() as f64 * step_s > LONGEST_GAP_S;
    runs.filter(is_drawn).flatten().copied().collect()
}

fn endless_if_unanswered(latency: Latency) -> f64 {
    latency.ms().unwrap_or(f64::INFINITY)
}

pub fn draw(arms: &[Arm]) -> Markup {
    let length =
        |arm: &Arm| arm.summary.timeline.during_phases().len() as f64 * arm.summary.timeline.step_s;
    let length_s = arms.iter().map(length).fold(0.0, f64::max);
    if arms.iter().all(|arm| arm.summary.warm.calls == 0) || length_s == 0.0 {
        return html! { p.quiet { "No warm call was recorded." } };
    }
    let is_pooled =
        |arm: &Arm| PANELS[0].stretches(arm.summary).iter().any(|part| part.steps.len() > 1);
    html! {
        @for panel in &PANELS { (panel.draw(arms, length_s)) }
        @if arms.iter().any(is_pooled) {
            p.quiet { "Where calls are few, a flat step of a line stands for all the calls of that time." }
        }
    }
}

impl Panel {
    fn stretches<'a>(&self, summary: &'a Summary) -> Vec<Stretch<'a>> {
        let series = &summary.timeline;
        if self.is_of_calls { series.pooled() } else { series.each_step() }
    }

    fn draw(&self, arms: &[Arm], length_s: f64) -> Markup {
        let of_line =
            |pick: Pick| arms.iter().flat_map(|arm| self.stretches(arm.summary)).filter_map(pick);
        // With no retry or refusal, the lines of the load would lie on top of each other.
        let is_plain = self.title == LOAD
            && arms.iter().all(|Arm { summary: Summary { warm, .. }, .. }| {
                warm.storm.attempts == warm.calls && warm.storm.executions == Some(warm.calls)
            });
        let lines: Vec<_> = self
            .lines
            .iter()
            .take(if is_plain { 1 } else { usize::MAX })
            .filter(|(.., pick)| of_line(*pick).next().is_some())
            .collect();
        if lines.is_empty() {
            let why = arms[0].summary.sources.get(self.source).map_or("unknown", String::as_str);
            return html! { p.quiet { (self.title) " is " (why) "." } };
        }
        let all = lines.iter().flat_map(|(.., pick)| of_line(*pick));
        let scale =
            if self.is_log { Scale::log(all) } else { Scale::linear(all.fold(0.0, f64::max)) };
        let chart = |Arm { summary, name, .. }: &Arm| {
            let stretches = self.stretches(summary);
            let across = |steps: &[Step]| span_s(steps, summary).map(|at_s| at_s / length_s);
            let line = |&&(_, class, pick): &&(&str, &str, Pick)| {
                let points = |&part: &Stretch| {
                    let ([from, to], height) =
                        (across(part.steps), pick(part).map(|it| scale.height(it)));
                    match height {
                        Some(level) if self.is_of_calls && level.is_finite() => {
                            vec![(from, height), (to, height)]
                        }
                        _ => vec![(from.midpoint(to), height)],
                    }
                };
                let drawn = match self.is_of_calls {
                    true => stretches.clone(),
                    false => without_short_gaps(&stretches, pick, summary.timeline.step_s),
                };
                Line { class: class.to_owned(), points: drawn.iter().flat_map(points).collect() }
            };
            let reading = |&part: &Stretch| {
                let value = |&&(name, _, pick): &&(&str, &str, Pick)| {
                    let value = pick(part)?;
                    let shown =
                        if value.is_finite() { (self.show)(value) } else { "unanswered".into() };
                    Some(format!("\n{name}: {shown}"))
                };
                let ([from, to], [from_s, to_s]) =
                    (across(part.steps), span_s(part.steps, summary).map(figure));
                (
                    from,
                    to,
                    format!(
                        "{from_s} to {to_s} s{}",
                        lines.iter().filter_map(value).collect::<String>()
                    ),
                )
            };
            let bands = bands(summary, length_s);
            Chart {
                is_tall: false,
                has_second_row: self.is_log,
                description: format!("{} over time, in {name}", self.title),
                lines: lines.iter().rev().map(line).collect(),
                x_ticks: time_ticks(length_s),
                y_ticks: scale.ticks(self.show),
                names: names(&bands),
                bands: bands.into_iter().map(|(band, _)| band).collect(),
                readings: stretches.iter().map(reading).collect(),
            }
        };
        html! { figure {
            figcaption {
                b { (self.title) (mark(any_simulated(arms))) }
                @if self.lines.len() > 1 && !is_plain { (legend(lines.iter().map(|&&(name, class, _)| (class.to_owned(), name.to_owned())))) }
            }
            div.arms { @for arm in arms { div {
                @if arms.len() > 1 { p.arm { (arm.name) } }
                (chart(arm).draw())
            } } }
        } }
    }
}

fn span_s(steps: &[Step], summary: &Summary) -> [f64; 2] {
    [steps[0].at_s, steps[steps.len() - 1].at_s + summary.timeline.step_s]
}

/// Returns the phases and then the faults, each with its name.
fn bands(summary: &Summary, length_s: f64) -> Vec<(Band, String)> {
    let phase = |steps: &[Step]| {
        let ([from, to], name) =
            (span_s(steps, summary).map(|at_s| at_s / length_s), &steps[0].phase);
        let label = name.as_deref().filter(|_| summary.phases.len() > 1).unwrap_or_default();
        let shade = (name.is_some() && *name == summary.surge).then_some("surge");
        (Band { from, to, shade }, excerpt(label, 24))
    };
    let fault = |fault: &FaultSummary| {
        // A fault of no length stays visible.
        let from = (fault.at_s / length_s).min(1.0 - NARROWEST_FAULT);
        let to = (from + (fault.lasted_s / length_s).max(NARROWEST_FAULT)).min(1.0);
        (Band { from, to, shade: Some("fault") }, fault.kind.noun().to_owned())
    };
    let phases = summary.timeline.during_phases().chunk_by(|a, b| a.phase == b.phase).map(phase);
    phases.chain(summary.faults.iter().map(fault)).collect()
}

/// Places as many names as fit: those of faults first, then the surge's, then the other phases'.
fn names(bands: &[(Band, String)]) -> Vec<Name> {
    let mut left: Vec<_> = bands.iter().filter(|(_, text)| !text.is_empty()).collect();
    left.sort_by_key(|(band, _)| (band.shade != Some("fault"), band.shade.is_none()));
    let mut placed: Vec<Name> = Vec::new();
    for (letters, needs_wide_chart) in LETTERS_ACROSS.into_iter().zip([false, true]) {
        let reach = |text: &str| (text.chars().count() + 1) as f64 / letters / 2.0;
        left.retain(|(band, text)| {
            let is_free = |at: &f64| {
                placed.iter().all(|other| (at - other.at).abs() >= reach(text) + reach(&other.text))
            };
            let places = [0.5, 0.25, 0.75].map(|part| band.from + part * (band.to - band.from));
            // A name may reach into the margin on the left, but the page ends on the right.
            let at = places.into_iter().map(|at| at.min(1.0 - reach(text))).find(is_free);
            let is_bold = band.shade.is_some();
            placed.extend(at.map(|at| Name { at, text: text.clone(), is_bold, needs_wide_chart }));
            at.is_none()
        });
    }
    placed
}

fn time_ticks(length_s: f64) -> Vec<(f64, String)> {
    let gaps = [
        0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 15.0, 30.0, 60.0, 120.0, 300.0,
        600.0, 1800.0, 3600.0,
    ];
    let whole_hours = (length_s / 5.0 / 3600.0).ceil() * 3600.0;
    let gap = gaps.into_iter().find(|gap| length_s / gap < 5.5).unwrap_or(whole_hours);
    let label = |at_s: f64| match gap {
        _ if at_s == 0.0 => "0".to_owned(),
        ..60.0 => round(format!("{} s", figure(at_s))),
        ..3600.0 => format!("{} min", at_s / 60.0),
        _ => format!("{} h", at_s / 3600.0),
    };
    let times = (0..=(length_s / gap) as u32).map(|index| f64::from(index) * gap);
    times.map(|at_s| (at_s / length_s, label(at_s))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::Series;

    #[test]
    fn a_line_of_samples_breaks_only_where_they_are_missing_for_long() {
        let mut series = Series::new(60_000_000, &[("a", 60_000_000)]);
        for second in (0..60).filter(|second| second % 2 == 1 && !(20..30).contains(second)) {
            series.at(second * 1_000_000).peak_server_queue = Some(3.0);
        }
        let pick: Pick = |part| part.peak(|step| step.peak_server_queue);
        let drawn = without_short_gaps(&series.each_step(), pick, series.step_s);
        let breaks = drawn.iter().filter(|&&part| pick(part).is_none());
        assert!(breaks.map(|part| part.steps[0].at_s as u64).eq(20..=30));
    }
}
