//! Reads traces, whose calls have times and lengths of their own.

mod blocks;
mod clock;
mod columns;
mod date;
pub mod numbers;
mod recording;
mod rows;
mod selection;

use std::ops::Range;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Map, Value};

use super::loader::{Draft, Loader};
use super::{Blocks, SyntheticText};
use crate::config::{Cue, Length, Phase, Replay, Trace};
use crate::error::{Error, Result};
use crate::input::written;
use crate::terms::{Dice, MOST_CALLS, Prompt};
use crate::units::{self, count, counted};
use selection::Stretch;

/// No class has this random stream, so no class shares a trace's words.
const STREAM: u64 = u64::MAX;

/// A window is the part of a trace that one phase plays.
#[derive(Serialize)]
pub struct Window {
    pub phase: String,
    /// The whole file has this many rows.
    pub rows: u64,
    pub calls: u64,
    /// Rows with no tokens in or none out are skipped, because they failed at the source.
    pub skipped: u64,
    /// This many calls were cut to fit `max_context`.
    pub clamped: u64,
    /// The longest prompt and its answer have this many tokens together.
    #[serde(skip)]
    longest: u64,
    #[serde(skip)]
    pub replay: Replay,
    /// These notes tell the user how the calls that are played differ from the file.
    #[serde(skip)]
    pub changes: Vec<String>,
}

struct Row {
    /// The time counts from the first row, once all rows have been read.
    at_us: i64,
    input: u32,
    output: u32,
    /// This hash stands for `detail`, which a survey does not keep.
    fingerprint: u64,
    detail: Option<Box<Detail>>,
}

#[derive(Clone, Default, PartialEq, Serialize)]
struct Detail {
    blocks: Vec<u64>,
    messages: Option<Vec<Value>>,
    marked: bool,
    class: Option<u8>,
}

struct Rows {
    /// Of a long file, only the rows that are played and the last are kept.
    all: Vec<Row>,
    in_file: u64,
    /// This is the time of the earliest row, where that may not have been kept.
    start_us: Option<i64>,
    block_tokens: u64,
    keeps_text: bool,
}

impl Row {
    fn new(at_us: i64, [input, output]: [u32; 2], detail: Detail, keeps_text: bool) -> Self {
        let detail = Some(detail).filter(|detail| *detail != Detail::default());
        let fingerprint = (detail.as_ref())
            .map_or(0, |detail| blocks::number_for(serde_json::to_vec(detail).unwrap_or_default()));
        let detail = detail.filter(|_| keeps_text).map(Box::new);
        Self { at_us, input, output, fingerprint, detail }
    }

    fn has_failed(&self) -> bool {
        self.input == 0 || self.output == 0
    }
}

impl Rows {
    fn new(keeps_text: bool) -> Self {
        let block_tokens = blocks::USUAL_TOKENS;
        Self { all: Vec::new(), in_file: 0, start_us: None, block_tokens, keeps_text }
    }

    /// Adds a recorded call. A recording is kept whole.
    fn add(&mut self, at_us: i64, lengths: [u32; 2], detail: Detail) -> Result<()> {
        if self.in_file == MOST_CALLS {
            return Err(Error::input(format!(
                "the recording has over {} calls",
                count(MOST_CALLS)
            ))
            .help("use a shorter one"));
        }
        self.all.push(Row::new(at_us, lengths, detail, self.keeps_text));
        self.in_file += 1;
        Ok(())
    }
}

impl Window {
    pub fn fits(&self, context: u64) -> bool {
        self.longest <= room_in(context)
    }
}

/// Part of the context is kept free for a chat template, and for a count that is a little off.
fn room_in(context: u64) -> u64 {
    context - (64 + context / 100).min(context / 2)
}

pub fn add_all(loader: &mut Loader) -> Result<()> {
    let (mut rows, mut read_as) = (Rows::new(false), None);
    // Rows that are played a second time get other blocks, or the cache would hold them whole.
    let (mut playing, mut played_rows) = (0, 0);
    let phases = loader.workload.phases.iter();
    let traced = phases.filter_map(|phase| Some((phase, phase.trace.as_ref()?)));
    let source = |trace: &Trace| Some((trace.path.clone(), trace.time_unit));
    for (phase, trace) in traced.clone() {
        if read_as != source(trace) {
            let alike = traced.clone().filter(|(_, other)| source(other) == source(trace));
            let stretches: Vec<_> =
                alike.map(|(phase, trace)| Stretch::new(trace, phase.length)).collect();
            rows = read(trace, &stretches, loader).map_err(|error| error.at(&trace.origin))?;
            (read_as, played_rows) = (source(trace), usize::MAX);
        }
        let range = Stretch::new(trace, phase.length).among(&rows.all, 0);
        playing += u64::from(range.start < played_rows);
        played_rows = range.end;
        play(loader, phase, trace, &rows, range, playing)
            .map_err(|error| error.at(&trace.origin))?;
    }
    Ok(())
}

fn read(trace: &Trace, stretches: &[Stretch], loader: &mut Loader) -> Result<Rows> {
    let mut rows = Rows::new(loader.keeps_text);
    if trace.path.is_dir() {
        recording::read(&trace.path, loader.workload, &mut rows)?;
    } else {
        loader.set.notes.extend(rows::read(trace, stretches, &mut rows)?);
    }
    rows.all.sort_by_key(|row| row.at_us);
    let start = rows.start_us.or(rows.all.first().map(|row| row.at_us)).ok_or_else(|| {
        Error::input("the trace holds no calls").at(trace.path.display()).help(columns::HELP)
    })?;
    rows.all.iter_mut().for_each(|row| row.at_us -= start);
    Ok(rows)
}

/// Adds the rows in `range` to the set.
fn play(
    loader: &mut Loader,
    phase: &Phase,
    trace: &Trace,
    rows: &Rows,
    range: Range<usize>,
    playing: u64,
) -> Result<()> {
    let (mut cues, mut clamped, mut longest) = (Vec::new(), 0, 0);
    let room = trace.max_context.map_or(u64::MAX, room_in);
    let stretch = Stretch::new(trace, phase.length);
    for row in rows.all[range.clone()].iter().filter(|row| !row.has_failed()) {
        let asked = [row.input, row.output].map(u64::from);
        let output = asked[1].min(room.saturating_sub(asked[0]).max(room / 2));
        let lengths = [asked[0].min(room - output), output];
        clamped += u64::from(lengths != asked);
        longest = longest.max(lengths[0] + output);
        let (prompt, class) =
            (loader.set.prompts.len(), row.detail.as_ref().and_then(|detail| detail.class));
        loader.add(vec![draft(row, lengths, prompt as u64, playing, rows.block_tokens)])?;
        cues.push(Cue {
            at_us: stretch.offset_us(row.at_us).round() as u64,
            prompt: prompt as u32,
            class,
        });
    }
    let (calls, skipped) = (cues.len() as u64, (range.len() - cues.len()) as u64);
    let last =
        Duration::from_micros(cues.last().ok_or_else(|| nothing_to_play(trace, &rows.all))?.at_us);
    let length = if let Length::Duration(length) = phase.length { length } else { last };
    if length.is_zero() && phase.load.has_rate() {
        return Err(Error::input("these rows all have one time, so a rate cannot be laid on top")
            .help("give the phase a `duration`"));
    }
    let runs_out = range.end == rows.all.len()
        && match phase.length {
            Length::ALL => false,
            Length::Calls(wanted) => calls < wanted,
            Length::Duration(_) => last < length.mul_f64(0.9),
        };
    let changes = [
        (skipped > 0)
            .then(|| format!("skipped {} with no tokens in or none out", counted(skipped, "row"))),
        trace.max_context.filter(|_| clamped > 0).map(|context| {
            let (cut, all, context) = (count(clamped), counted(calls, "call"), count(context));
            format!(
                "clamped {cut} of {all} to fit a context of {context} tokens; the load is lighter"
            )
        }),
        runs_out.then(|| {
            format!("the trace runs out after {} and {}", counted(calls, "call"), units::time(last))
        }),
    ];
    let in_phase = |words| format!("{}, phase {}: {words}", trace.path.display(), phase.name);
    loader.set.windows.push(Window {
        phase: phase.name.clone(),
        rows: rows.in_file,
        calls,
        skipped,
        clamped,
        longest,
        replay: Replay { calls, length, cues: cues.into() },
        changes: changes.into_iter().flatten().map(in_phase).collect(),
    });
    Ok(())
}

fn draft(
    row: &Row,
    [tokens, output]: [u64; 2],
    place: u64,
    playing: u64,
    block_tokens: u64,
) -> Draft {
    let Detail { blocks, messages, marked, .. } =
        row.detail.as_deref().cloned().unwrap_or_default();
    let ids = blocks.into_iter().map(|id| Dice::derive(id, playing)).collect();
    let blocks = Blocks { ids, tokens: block_tokens };
    let synthetic_text =
        SyntheticText { tokens, shared_tokens: 0, stream: [STREAM, place], blocks };
    // The usual size of a block leaves the hash as it is in stored runs.
    let rest = row.fingerprint ^ block_tokens ^ blocks::USUAL_TOKENS;
    let made_up = Draft::made_up(synthetic_text, Some(output), rest);
    // The hash stays that of the synthetic text, so that a survey, which keeps no text, agrees.
    let recorded = messages.filter(|_| tokens == u64::from(row.input));
    let text = recorded.map(|messages| super::Text::Written(Prompt::new(messages, Map::new())));
    Draft { text: text.unwrap_or(made_up.text), marked, ..made_up }
}

fn nothing_to_play(trace: &Trace, rows: &[Row]) -> Error {
    let span = Duration::from_micros(rows.last().map_or(0, |row| row.at_us as u64));
    let (path, from) = (trace.path.display(), written(trace.from));
    Error::input(format!("{path} has no call for this phase, which starts {from} into it"))
        .help(format!("it spans {}: change `from` or `duration`", units::time(span)))
}
