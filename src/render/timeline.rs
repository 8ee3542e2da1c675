//! The run over time, as rows of bars for a terminal.

use std::iter::{once, repeat};

use crate::analysis::{Step, Summary};
use crate::console::{excerpt, inert};
use crate::units::figure;

const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const LABEL: usize = 13;

type Pick = fn(&Step) -> Option<f64>;

/// Returns an empty string if there are under 20 warm calls, or one phase with no retry or fault.
pub fn draw(summary: &Summary) -> String {
    let (series, warm) = (&summary.timeline, &summary.warm);
    let steps = series.during_phases();
    if warm.calls < 20
        || (summary.phases.len() < 2 && warm.storm.retries.is_empty() && summary.faults.is_empty())
    {
        return String::new();
    }
    let peak = |pick: Pick| steps.iter().filter_map(pick).reduce(f64::max);
    let per_second = |count: f64| {
        format!("peak {}/s", figure(count / series.step_s / summary.repeats.len() as f64))
    };
    let counts: [(&str, Pick); 4] = [
        ("calls", |step| Some(step.calls as f64)),
        ("attempts", |step| Some(step.storm.attempts as f64)),
        ("executions", |step| Some(step.storm.executions? as f64)),
        ("wasted", |step| Some(step.storm.wasted?.executions as f64)),
    ];
    // The four rows share one scale, so that amplification shows as height.
    let top = counts.iter().filter_map(|&(_, pick)| peak(pick)).fold(1.0, f64::max);
    let mark = super::mark(summary.simulated);
    let mut rows = vec![
        format!("Over time, {} s a column{mark}", figure(series.step_s)),
        format!("{:LABEL$}{}", "", phase_labels(steps)),
    ];
    if !summary.faults.is_empty() {
        let marks: String =
            steps.iter().map(|step| if step.fault.is_some() { '█' } else { ' ' }).collect();
        let kinds: Vec<_> = summary.faults.iter().map(|fault| fault.kind.to_string()).collect();
        rows.push(format!("{:LABEL$}{marks}  {}", "fault", excerpt(&kinds.join(", "), 24)));
    }
    let mut row = |label: &str, pick: Pick, top: f64, note: String| {
        let bars: String = steps.iter().map(|step| bar(pick(step), top)).collect();
        rows.push(format!("{label:LABEL$}{bars}  {note}"));
    };
    let is_known = |pick: Pick| steps.first().and_then(pick).is_some();
    for (label, pick) in counts.into_iter().filter(|&(_, pick)| is_known(pick)) {
        row(label, pick, top, per_second(peak(pick).unwrap_or(0.0)));
    }
    let queue: Pick = |step| step.peak_server_queue;
    if let Some(longest) = peak(queue) {
        row("server queue", queue, longest.max(1.0), format!("peak {longest}"));
    }
    let shares: [(&str, Pick); 2] = [
        ("completed", |step| (step.calls > 0).then(|| step.completed as f64 / step.calls as f64)),
        ("timely", |step| Some(step.timely? as f64 / step.with_deadline as f64)),
    ];
    for (label, pick) in shares.into_iter().filter(|&(_, pick)| peak(pick).is_some()) {
        row(label, pick, 1.0, "0 to 100% of calls".to_owned());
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
