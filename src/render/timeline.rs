//! The run over time, as rows of bars for a terminal.

use std::iter::{once, repeat, repeat_n};

use crate::analysis::{Step, Stretch, Summary};
use crate::console::{excerpt, inert};
use crate::units::figure;

const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const LABEL: usize = 13;

type Pick = fn(Stretch) -> Option<f64>;

/// Returns an empty string if there are under 20 warm calls, or one phase with no retry or fault.
pub fn draw(summary: &Summary) -> String {
    let (series, warm) = (&summary.timeline, &summary.warm);
    let steps = series.during_phases();
    if warm.calls < 20
        || (summary.phases.len() < 2 && warm.storm.retries.is_empty() && summary.faults.is_empty())
    {
        return String::new();
    }

    let (pooled, each_step) = (series.pooled(), series.each_step());
    let peak = |pick: Pick| pooled.iter().copied().filter_map(pick).reduce(f64::max);
    let rates: [(&str, Pick); 4] = [
        ("calls", |part| part.per_second(|step| Some(step.calls))),
        ("attempts", |part| part.per_second(|step| Some(step.storm.attempts))),
        ("executions", |part| part.per_second(|step| step.storm.executions)),
        ("wasted", |part| part.per_second(|step| Some(step.storm.wasted?.executions))),
    ];
    // The four rows share one scale, so that amplification shows as height.
    let top = rates.iter().filter_map(|&(_, pick)| peak(pick)).fold(0.0, f64::max);
    let mark = super::mark(summary.simulated);
    let averaged = if pooled.len() < steps.len() { ", averaged where calls are few" } else { "" };
    let mut rows = vec![
        format!("Over time, {} s a column{averaged}{mark}", figure(series.step_s)),
        format!("{:LABEL$}{}", "", phase_labels(steps)),
    ];
    if !summary.faults.is_empty() {
        let marks: String =
            steps.iter().map(|step| if step.fault.is_some() { '█' } else { ' ' }).collect();
        let kinds: Vec<_> = summary.faults.iter().map(|fault| fault.kind.to_string()).collect();
        rows.push(format!("{:LABEL$}{marks}  {}", "fault", excerpt(&kinds.join(", "), 24)));
    }
    let mut row = |label: &str, stretches: &[Stretch], pick: Pick, top: f64, note: String| {
        let columns = |&part: &Stretch| repeat_n(bar(pick(part), top), part.steps.len());
        let bars: String = stretches.iter().flat_map(columns).collect();
        rows.push(format!("{label:LABEL$}{bars}  {note}"));
    };
    for (label, pick) in rates {
        if let Some(most) = peak(pick) {
            row(label, &pooled, pick, top, format!("peak {}/s", figure(most)));
        }
    }
    let queue: Pick = |part| part.peak(|step| step.peak_server_queue);
    if let Some(longest) = peak(queue) {
        row("server queue", &each_step, queue, longest.max(1.0), format!("peak {longest}"));
    }
    let shares: [(&str, Pick); 2] =
        [("completed", |part| part.completed_pct()), ("timely", |part| part.timely_pct())];
    for (label, pick) in shares.into_iter().filter(|&(_, pick)| peak(pick).is_some()) {
        row(label, &pooled, pick, 100.0, "0 to 100% of calls".to_owned());
    }
    rows.join("\n")
}

/// Picks the character for a value. Only `top` gets a full bar, and only zero gets a dot.
fn bar(value: Option<f64>, top: f64) -> char {
    match value {
        None => ' ',
        Some(0.0) => '.',
        Some(value) => BARS[((value / top * 7.0) as usize).min(7)],
    }
}

fn phase_labels(steps: &[Step]) -> String {
    let stretch = |steps: &[Step]| {
        let name = inert(steps[0].phase.as_deref().unwrap_or_default());
        let letters = once('|').chain(name.chars()).chain(repeat(' '));
        letters.take(steps.len()).collect::<String>()
    };
    steps.chunk_by(|a, b| a.phase == b.phase).map(stretch).collect::<String>().trim_end().to_owned()
}
