//! CSV for spreadsheets and data frames. An unknown value leaves its cell empty.

use std::io::{self, Write};

use serde_json::{Value, json};

use crate::analysis::{Grade, Rulings};
use crate::compare::Comparison;
use crate::console::inert;
use crate::error::Result;
use crate::history::{FIGURES, History};
use crate::record::{CallRecord, Figures, Observed, Run};
use crate::terms::Prompt;
use crate::units::{millis, seconds};

struct Line<'a> {
    run: &'a Run,
    call: &'a CallRecord,
    figures: Option<Figures>,
    seen: Option<&'a Observed>,
    timely: Option<bool>,
    grade: Grade,
}

type Column = (&'static str, fn(&Line) -> Value);

/// Scripts rely on these names and their order, so add new columns at the end.
const COLUMNS: [Column; 38] = [
    ("state", |line| json!(line.call.place.repeat.state)),
    ("repeat", |line| json!(line.call.place.repeat.repeat)),
    ("call", |line| json!(line.call.place.call)),
    ("phase", |line| json!(line.call.place.phase)),
    ("class", |line| json!(line.call.place.class)),
    ("prompt", |line| json!(line.call.prompt)),
    ("planned_s", |line| json!(seconds(line.call.planned_us))),
    ("ended_s", |line| json!(seconds(line.call.ended_us))),
    ("outcome", |line| json!(line.call.outcome)),
    ("timely", |line| json!(line.timely)),
    ("attempts", |line| json!(line.call.attempts.len())),
    ("ttft_ms", |line| line.time(|figures| figures.ttft_us)),
    ("e2e_ms", |line| line.time(|figures| Some(figures.e2e_us))),
    ("client_wait_ms", |line| line.time(|figures| Some(figures.client_wait_us))),
    ("send_lag_ms", |line| json!(line.call.send_lag_us().map(millis))),
    ("retry_ms", |line| line.time(|figures| Some(figures.retry_us))),
    ("gateway_wait_ms", |line| line.time(|figures| Some(figures.gateway_wait_us))),
    ("queue_wait_ms", |line| line.time(|figures| figures.queue_wait_us)),
    ("prefill_ms", |line| line.time(|figures| figures.prefill_us)),
    ("decode_ms", |line| line.time(|figures| figures.decode_us)),
    ("tpot_ms", |line| line.time(|figures| figures.tpot_us)),
    ("prompt_tokens", |line| json!(line.seen.and_then(|seen| seen.prompt_tokens))),
    ("cached_tokens", |line| json!(line.seen.and_then(|seen| seen.cached_tokens))),
    ("output_tokens", |line| json!(line.seen.and_then(|seen| seen.output_tokens))),
    ("finish_reason", |line| json!(line.seen.and_then(|seen| seen.finish_reason.as_ref()))),
    ("passed", |line| json!(line.grade.passed())),
    ("missed", |line| {
        if let Grade::Failed(checks) = &line.grade { json!(checks.join(" ")) } else { Value::Null }
    }),
    ("looping", |line| json!(line.call.quality.as_ref().map(|quality| quality.looping))),
    ("status", |line| json!(line.call.deciding_attempt().and_then(|attempt| attempt.status))),
    ("error", |line| json!(line.call.error())),
    ("request_id", |line| json!(line.call.request_id)),
    ("simulated", |line| json!(line.run.header.simulated)),
    ("prompt_text", |line| {
        json!(
            line.call
                .messages
                .clone()
                .map(Vec::<Value>::from)
                .unwrap_or_default()
                .last()
                .map(Prompt::text_of)
        )
    }),
    ("answer_text", |line| json!(line.seen.and_then(|seen| seen.answer.as_ref()))),
    ("longest_gap_ms", |line| line.time(|figures| figures.longest_gap_us)),
    ("reasoning_tokens", |line| json!(line.seen.and_then(|seen| seen.reasoning_tokens))),
    ("model", |line| json!(line.call.context.model)),
    ("replica", |line| json!(line.call.context.replica)),
];

/// Writes a row for each call, in the order that they ended. The outer error comes from reading the
/// run, and the inner one from writing to `out`.
pub fn calls(run: &Run, out: impl Write) -> Result<io::Result<()>> {
    let (rulings, mut writer) = (Rulings::read(run)?, csv::Writer::from_writer(out));
    let mut written = writer.write_record(COLUMNS.map(|(name, _)| name));
    run.calls(|call| {
        let (_, class) = run.phase_and_class(&call.place)?;
        let (figures, timely) = (call.figures(), call.is_timely(&run.workload.classes[class]));
        let (seen, grade) = (call.last_execution.as_ref(), rulings.grade(&call));
        let line = Line { run, call: &call, figures, seen, timely, grade };
        if written.is_ok() {
            written = writer.write_record(COLUMNS.iter().map(|(_, pick)| cell(pick(&line))));
        }
        Ok(())
    })?;
    Ok(written.map_err(cause).and_then(|()| writer.flush()))
}

/// Writes a row for each candidate and figure. A change is a ratio, or a difference in points.
pub fn figures(comparison: &Comparison, out: impl Write) -> io::Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    let head = "candidate figure unit baseline_value candidate_value change_kind change low high direction simulated";
    writer.write_record(head.split(' ')).map_err(cause)?;
    for candidate in &comparison.candidates {
        for row in &candidate.figures {
            let change = json!(row.change);
            let cells = [
                json!(candidate.name),
                json!(row.figure),
                json!(row.unit),
                json!(row.baseline),
                json!(row.candidate),
                change["kind"].clone(),
                change["estimate"].clone(),
                change["interval"][0].clone(),
                change["interval"][1].clone(),
                json!(row.direction),
                json!(comparison.simulated),
            ];
            writer.write_record(cells.map(cell)).map_err(cause)?;
        }
    }
    writer.flush()
}

/// Writes a row for each run.
pub fn history(history: &History, out: impl Write) -> io::Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    let head = "run folder series started_at commit policy simulated used marks shifts".split(' ');
    writer.write_record(head.chain(FIGURES.map(|(name, _)| name))).map_err(cause)?;
    for (place, entry) in history.runs.iter().enumerate() {
        let marks: Vec<_> = entry.marks.iter().map(|mark| mark.code.word()).collect();
        let shifts =
            history.changes.iter().filter(|shift| shift.place == place).map(|shift| shift.figure);
        let mut fields = json!(entry);
        let own =
            ["run", "folder", "series", "started_at", "commit", "policy", "simulated", "used"]
                .map(|name| fields[name].take());
        let lists = [marks.join(" "), shifts.collect::<Vec<_>>().join(" ")].map(Value::from);
        let figures = FIGURES.map(|(name, _)| json!(entry.figures.get(name)));
        writer
            .write_record(own.into_iter().chain(lists).chain(figures).map(cell))
            .map_err(cause)?;
    }
    writer.flush()
}

/// Unwraps the I/O error, so that the caller can recognise a closed pipe by its kind.
fn cause(error: csv::Error) -> io::Error {
    match error.into_kind() {
        csv::ErrorKind::Io(cause) => cause,
        other => io::Error::other(format!("{other:?}")),
    }
}

impl Line<'_> {
    fn time(&self, pick: fn(Figures) -> Option<u64>) -> Value {
        json!(self.figures.and_then(pick).map(millis))
    }
}

fn cell(value: Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => as_text(&text),
        other => other.to_string(),
    }
}

/// Escapes text that a spreadsheet would run as a formula, which starts with `=`, `+`, `-` or `@`.
/// Where the separator is a semicolon, a new cell also starts after a semicolon or a newline.
fn as_text(text: &str) -> String {
    let guarded = |part: &str| {
        let is_formula = part.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@']);
        format!("{}{part}", if is_formula { "'" } else { "" })
    };
    inert(text).split_inclusive([';', '\n']).map(guarded).collect()
}
