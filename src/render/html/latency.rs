//! Charts of where a call's time went, and of latency by percentile.

use maud::{Markup, html};

use super::chart::{Chart, Line, Scale, legend};
use super::{Arm, any_simulated};
use crate::analysis::{Curve, Latency, Stats};
use crate::render::mark;
use crate::units::{counted, share, time_ms};

const PARTS: [&str; 7] =
    ["in client", "retries", "gateway", "queue", "prefill", "server, not split", "decode"];
const COLOURS: usize = 8;

/// Lists the cold and warm figures of every arm, each with the arm's number and a label.
fn groups<'a>(arms: &'a [Arm]) -> Vec<(usize, String, &'a Stats)> {
    let of_arm = |(number, arm): (usize, &'a Arm)| {
        let prefix = if arms.len() > 1 { format!("{}, ", arm.name) } else { String::new() };
        let states = arm.summary.states().into_iter();
        states.map(move |(state, stats)| (number, format!("{prefix}{state}"), stats))
    };
    arms.iter().enumerate().flat_map(of_arm).collect()
}

fn parts(stats: &Stats) -> Option<[f64; 7]> {
    let ms = stats.breakdown_ms.as_ref()?;
    let [queue, prefill, decode] =
        [ms.queue_wait, ms.prefill, ms.decode].map(|part| part.unwrap_or(0.0));
    let in_client = ms.client_wait + ms.send_lag;
    Some([in_client, ms.retry, ms.gateway_wait, queue, prefill, ms.unsplit, decode])
}

pub fn bars(arms: &[Arm]) -> Markup {
    let bars: Vec<_> = groups(arms)
        .into_iter()
        .filter_map(|(_, label, stats)| Some((label, parts(stats)?, stats)))
        .collect();
    let longest =
        bars.iter().map(|(_, parts, _)| parts.iter().sum()).fold(f64::MIN_POSITIVE, f64::max);
    let is_used = |&index: &usize| bars.iter().any(|(_, parts, _)| parts[index] > 0.0);
    let used: Vec<_> = (0..PARTS.len()).filter(is_used).collect();
    html! { @if !bars.is_empty() { figure {
        figcaption {
            b { "The mean completed call" (mark(any_simulated(arms))) }
            span.legend { @for &index in &used { span { i class={ "p" (index) } {} (PARTS[index]) } } }
        }
        @for (label, parts, stats) in &bars {
            p.arm {
                (label) ": " b { (time_ms(parts.iter().sum())) }
                span.quiet { " · " (share(stats.completed, stats.calls)) " of " (counted(stats.calls, "call")) " completed" }
            }
            div.bar { @for &index in used.iter().filter(|&&index| parts[index] > 0.0) {
                span class={ "p" (index) } style=(format!("width:{:.2}%", parts[index] / longest * 100.0))
                    title={ (PARTS[index]) " " (time_ms(parts[index])) } {
                    @if parts[index] / longest > 0.17 { (time_ms(parts[index])) }
                }
            } }
        }
    } } }
}

/// Returns the curve up to and including its first unanswered point.
fn shown(curve: &Curve) -> &[(f64, Latency)] {
    curve.split_inclusive(|(_, latency)| latency.ms().is_none()).next().unwrap_or_default()
}

pub fn curves(arms: &[Arm]) -> Markup {
    let groups = groups(arms);
    let style = |(arm, label, _): &(usize, String, &Stats)| {
        format!("c{}{}", arm % COLOURS, if label.ends_with("cold") { " dashed" } else { "" })
    };
    // The steps from p90 to p99 and from p99 to p99.9 are equally wide, to show the tail.
    let nines = |percent: f64| -(1.0 - percent / 100.0).log10();
    let chart = |kind: usize, title: &str| {
        let curves: Vec<_> = groups.iter().map(|(.., stats)| shown(&stats.curves[kind])).collect();
        let points = || curves.iter().copied().flatten();
        let width = points().map(|&(percent, _)| nines(percent)).reduce(f64::max)?.max(1.0);
        let scale = Scale::log(points().filter_map(|(_, latency)| latency.ms()));
        let line = |(group, curve): (_, &&[(f64, Latency)])| {
            let point = |&(percent, latency): &(f64, Latency)| {
                let height = latency.ms().map_or(f64::INFINITY, |ms| scale.height(ms));
                (nines(percent) / width, Some(height))
            };
            Line { class: style(group), points: curve.iter().map(point).collect() }
        };
        let ticks = [50.0, 90.0, 95.0, 99.0, 99.9]
            .map(|percent| (nines(percent) / width, format!("p{percent}")));
        Some(Chart {
            description: format!("{title} by percentile"),
            lines: groups.iter().zip(&curves).map(line).collect(),
            x_ticks: ticks.into_iter().filter(|&(x, _)| x <= 1.001).collect(),
            y_ticks: scale.ticks(time_ms),
            ..Chart::default()
        })
    };
    html! { figure {
        figcaption {
            b { "Latency by percentile on a log scale; the calls beyond × got no answer" (mark(any_simulated(arms))) }
            (legend(groups.iter().map(|group| (style(group), group.1.clone()))))
        }
        div.arms { @for (kind, title) in ["TTFT", "End to end"].into_iter().enumerate() {
            @if let Some(chart) = chart(kind, title) { div { p.arm { (title) } (chart.draw()) } }
        } }
    } }
}
