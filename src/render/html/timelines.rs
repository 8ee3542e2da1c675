//! Charts of the warm repeats over time. All charts share the time axis, and the arms of one chart
//! share its scale.

use maud::{Markup, html};

use super::chart::{Band, Chart, Line, Scale, legend, round};
use super::{Arm, any_simulated};
use crate::analysis::{FaultSummary, Step, Summary};
use crate::render::mark;
use crate::units::{figure, time_ms};

const NARROWEST_FAULT: f64 = 0.005;

/// Reads a value from a step. The second argument is the step's seconds, summed over all repeats.
type Pick = fn(&Step, f64) -> Option<f64>;

struct Panel {
    title: &'static str,
    /// Each line has a name, a CSS class and a value. The first line is drawn last, on top.
    lines: &'static [(&'static str, &'static str, Pick)],
    show: fn(f64) -> String,
    is_log: bool,
    /// This key of the summary's `sources` gives the reason when there is nothing to draw.
    source: &'static str,
}

const PANELS: [Panel; 5] = [
    Panel {
        title: "Load, a second",
        lines: &[
            ("calls", "c0", |step, seconds| Some(step.calls as f64 / seconds)),
            ("attempts", "c1 dashed", |step, seconds| Some(step.storm.attempts as f64 / seconds)),
            ("executions", "c2 wide", |step, seconds| {
                Some(step.storm.executions? as f64 / seconds)
            }),
        ],
        show: figure,
        is_log: false,
        source: "",
    },
    Panel {
        title: "Queue depth",
        lines: &[
            ("calls with no first token yet, mean", "c0", |step, _| step.waiting_calls),
            ("the server's queue, peak", "c1 dashed", |step, _| step.peak_server_queue),
        ],
        show: figure,
        is_log: false,
        source: "",
    },
    Panel {
        title: "p95 TTFT by arrival, log scale; × is unanswered",
        lines: &[("p95 TTFT", "c0", |step, _| {
            step.ttft_p95_ms.map(|p95| p95.ms().unwrap_or(f64::INFINITY))
        })],
        show: time_ms,
        is_log: true,
        source: "ttft_ms",
    },
    Panel {
        title: "Share of calls, by arrival",
        lines: &[
            ("timely", "c0", |step, _| {
                Some(step.timely? as f64 * 100.0 / step.with_deadline as f64)
            }),
            ("completed", "c2 wide", |step, _| {
                (step.calls > 0).then(|| step.completed as f64 * 100.0 / step.calls as f64)
            }),
        ],
        show: |percent| format!("{percent:.0}%"),
        is_log: false,
        source: "",
    },
    Panel {
        title: "GPU memory",
        lines: &[("peak", "c0", |step, _| step.peak_gpu_memory_mib.map(|mib| mib / 1024.0))],
        show: |gib| format!("{} GiB", figure(gib)),
        is_log: false,
        source: "gpu_memory",
    },
];

pub fn draw(arms: &[Arm]) -> Markup {
    let length =
        |arm: &Arm| arm.summary.timeline.during_phases().len() as f64 * arm.summary.timeline.step_s;
    let length_s = arms.iter().map(length).fold(0.0, f64::max);
    if arms.iter().all(|arm| arm.summary.warm.calls == 0) || length_s == 0.0 {
        return html! { p.quiet { "No warm call was recorded." } };
    }
    html! { @for panel in &PANELS { (panel.draw(arms, length_s)) } }
}

fn values(summary: &Summary, pick: Pick) -> impl Iterator<Item = Option<f64>> {
    let seconds = summary.timeline.step_s * summary.repeats.len().max(1) as f64;
    summary.timeline.during_phases().iter().map(move |step| pick(step, seconds))
}

impl Panel {
    fn draw(&self, arms: &[Arm], length_s: f64) -> Markup {
        let of_line =
            |pick: Pick| arms.iter().flat_map(move |arm| values(arm.summary, pick)).flatten();
        let lines: Vec<_> =
            self.lines.iter().filter(|(.., pick)| of_line(*pick).next().is_some()).collect();
        if lines.is_empty() {
            let why = arms[0].summary.sources.get(self.source).map_or("unknown", String::as_str);
            return html! { p.quiet { (self.title.split(" by ").next().unwrap_or_default()) " is " (why) "." } };
        }
        let all = lines.iter().flat_map(|(.., pick)| of_line(*pick));
        let scale =
            if self.is_log { Scale::log(all) } else { Scale::linear(all.fold(0.0, f64::max)) };
        let chart = |Arm { summary, name, .. }: &Arm| {
            let step = summary.timeline.step_s / length_s;
            let line = |&&(_, class, pick): &&(&str, &str, Pick)| {
                let heights =
                    values(summary, pick).map(|value| value.map(|value| scale.height(value)));
                let middles = (0..).map(|index| (f64::from(index) + 0.5) * step);
                Line { class: class.to_owned(), points: middles.zip(heights).collect() }
            };
            let reading = |&Step { at_s, .. }: &Step| {
                (at_s / length_s, at_s / length_s + step, format!("{} s", figure(at_s)))
            };
            let mut readings: Vec<_> =
                summary.timeline.during_phases().iter().map(reading).collect();
            for (name, _, pick) in &lines {
                for ((.., words), value) in readings.iter_mut().zip(values(summary, *pick)) {
                    let shown = value.map(|value| {
                        if value.is_finite() { (self.show)(value) } else { "unanswered".to_owned() }
                    });
                    words.extend(shown.map(|shown| format!("\n{name}: {shown}")));
                }
            }
            Chart {
                is_tall: false,
                description: format!("{} over time, in {name}", self.title),
                lines: lines.iter().rev().map(line).collect(),
                x_ticks: time_ticks(length_s),
                y_ticks: scale.ticks(self.show),
                bands: phases(summary, length_s, !self.is_log),
                faults: summary.faults.iter().map(|fault| extent(fault, length_s)).collect(),
                readings,
            }
        };
        // The legend names the faults in the order of their bands.
        let mut faults = Vec::new();
        for noun in arms.iter().flat_map(|arm| &arm.summary.faults).map(|fault| fault.kind.noun()) {
            if !faults.contains(&noun) {
                faults.push(noun);
            }
        }
        html! { figure {
            figcaption {
                b { (self.title) (mark(any_simulated(arms))) }
                @if self.title == PANELS[0].title && let Some(surge) = &arms[0].summary.surge {
                    span.legend { span { i.shade {} "phase " (surge) } }
                }
                @if self.title == PANELS[0].title && !faults.is_empty() {
                    span.legend { span { i.shade.fault {} (faults.join(", ")) } }
                }
                @if self.lines.len() > 1 { (legend(lines.iter().map(|&&(name, class, _)| (class.to_owned(), name.to_owned())))) }
            }
            div.arms { @for arm in arms { div {
                @if arms.len() > 1 { p.arm { (arm.name) } }
                (chart(arm).draw())
            } } }
        } }
    }
}

/// Returns where a fault starts and ends on the time axis. A fault of no length stays visible.
fn extent(fault: &FaultSummary, length_s: f64) -> (f64, f64) {
    let from = (fault.at_s / length_s).min(1.0 - NARROWEST_FAULT);
    (from, (from + (fault.lasted_s / length_s).max(NARROWEST_FAULT)).min(1.0))
}

fn phases(summary: &Summary, length_s: f64, are_named: bool) -> Vec<Band> {
    let surge = summary.surge.as_ref();
    // About 40 letters fit across a chart on a phone. The legend still names the shaded phase.
    let fits = |name: &str, steps: &[Step]| {
        name.chars().count() as f64
            <= steps.len() as f64 * summary.timeline.step_s / length_s * 40.0
    };
    let band = |steps: &[Step]| Band {
        from: steps[0].at_s / length_s,
        to: (steps[steps.len() - 1].at_s + summary.timeline.step_s) / length_s,
        label: steps[0]
            .phase
            .clone()
            .filter(|name| are_named && summary.phases.len() > 1 && fits(name, steps))
            .unwrap_or_default(),
        is_shaded: surge.is_some() && steps[0].phase.as_ref() == surge,
    };
    summary.timeline.during_phases().chunk_by(|a, b| a.phase == b.phase).map(band).collect()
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
