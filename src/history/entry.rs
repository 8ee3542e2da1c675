//! One run of a history: its figures, and whatever keeps it from being trusted.

use std::collections::BTreeMap;
use std::path::Path;

use chrono::{DateTime, Utc};
use serde::Serialize;

use super::FIGURES;
use crate::analysis::{Figure, Measure, Measured, Slice, Value};
use crate::archive::{self, Signers};
use crate::error::Result;
use crate::record::Run;
use crate::terms::{CacheState, WarningCode};

#[derive(Serialize)]
pub struct Entry {
    /// This is the name of the run's folder, and the next field its path.
    pub run: String,
    pub folder: String,
    pub series: String,
    pub started_at: DateTime<Utc>,
    pub commit: Option<String>,
    pub policy: String,
    pub simulated: bool,
    /// The run counts in the search for shifts.
    pub used: bool,
    pub marks: Vec<Mark>,
    /// Holds each figure in the typical warm repeat, if it is known.
    pub figures: BTreeMap<&'static str, Value>,
    /// Its `schedule_sha256` is that of its first warm repeat alone.
    #[serde(skip)]
    pub stored: Run,
}

#[derive(Serialize)]
pub struct Mark {
    pub code: MarkCode,
    pub message: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum MarkCode {
    Unsigned,
    Untrusted,
    Altered,
    Incomplete,
    Incomparable,
    Duplicate,
}

impl MarkCode {
    pub const ALL: [Self; 6] = [
        Self::Unsigned,
        Self::Untrusted,
        Self::Altered,
        Self::Incomplete,
        Self::Incomparable,
        Self::Duplicate,
    ];

    pub fn word(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().to_owned()
    }
}

impl Entry {
    /// With `signers`, only a run that one of them signed is used.
    pub fn read(folder: &Path, signers: Option<&Signers>) -> Result<Self> {
        let mut run = Run::open(folder)?;
        let measure = |name| Some((name, Measure::of(Figure::named(name)?, Slice::WARM)));
        let (names, measures): (Vec<_>, Vec<_>) =
            FIGURES.iter().filter_map(|&(name, _)| measure(name)).unzip();
        let measured = Measured::take(&run, &measures, None)?;
        let typical = |(name, measure): (&'static str, Measure)| {
            Some((name, Value(measure.typical(measured.seen(measure)?))))
        };
        // A quick storm stops when its verdict is settled, so its other figures mean nothing.
        let is_meaningful = |&(name, _): &(&str, _)| !run.workload.quick || name == "recovered";
        let figures =
            names.into_iter().zip(measures).filter(is_meaningful).filter_map(typical).collect();
        let warned = |code| measured.summary.warning(code).map(|warning| warning.message.clone());
        let signature = match archive::has_signature(folder) {
            false => Some((MarkCode::Unsigned, "it has no signature".to_owned())),
            true => match (
                warned(WarningCode::ChangedSinceSigning).or_else(|| archive::forgery(folder)),
                signers,
            ) {
                (Some(words), _) => Some((MarkCode::Altered, words)),
                (None, Some(signers)) => {
                    archive::signer(folder, signers).err().map(|why| (MarkCode::Untrusted, why))
                }
                (None, None) => None,
            },
        };
        let incomplete = warned(WarningCode::Incomplete).map(|words| (MarkCode::Incomplete, words));

        // Runs that differ only in how many repeats they had are still runs of one load.
        if run.header.has_own_load() && run.workload.traces().next().is_none() {
            let mut first = run.schedule.clone();
            first.repeats.retain(|repeat| repeat.state == CacheState::Warm && repeat.repeat == 1);
            run.header.schedule_sha256 = first.sha256(&run.header.prompts.sha256);
        }
        let mut entry = Self {
            run: run.name(),
            folder: folder.display().to_string(),
            series: run.header.workload_name.clone(),
            started_at: run.header.started_at,
            commit: run.header.commit.clone(),
            policy: run.policy.name.clone(),
            simulated: run.header.simulated,
            used: true,
            marks: Vec::new(),
            figures,
            stored: run,
        };
        signature.into_iter().chain(incomplete).for_each(|(code, words)| entry.mark(code, words));
        entry.used &= signers.is_none() || entry.marks.is_empty();
        Ok(entry)
    }

    pub fn mark(&mut self, code: MarkCode, message: String) {
        self.used &= code == MarkCode::Unsigned;
        self.marks.push(Mark { code, message });
    }
}
