//! Reads a run folder, whether the run finished or was cut short.

use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::lines::{self, RESTORE, open_plain};
use super::open_calls::OpenCalls;
use super::{CALLS, CallRecord, EVENTS, EXECUTIONS, ExecutionRecord, FORMAT, HEADER, Header};
use super::{OPEN_CALLS, Straggler, VERDICTS, Verdict};
use super::{PASSAGES, Passage, Place, RELAYED, Relayed, RunEvent, SAMPLES, STRAGGLERS, Sample};
use crate::config::{Policy, Workload};
use crate::error::{Error, Result};
use crate::input::{Node, Origin, read_text};
use crate::schedule::Schedule;

const TAIL: u64 = 16 << 10;

pub struct Run {
    pub folder: PathBuf,
    pub header: Header,
    pub workload: Workload,
    pub policy: Policy,
    pub schedule: Schedule,
    /// The run is between two repeats, and is read as if it had ended there.
    pub is_paused: bool,
}

impl Run {
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(HEADER);
        if !path.exists() {
            let words = format!("{} holds no run: it has no {HEADER}", folder.display());
            let cure =
                "name a folder that `stormgauge run` wrote; with several arms, one inside it";
            return Err(Error::input(words).help(cure));
        }
        open_plain(&path).map_err(|cause| lines::unreadable(&path, &cause))?;
        let damaged = |cause: serde_json::Error| {
            Error::input(format!("this file is damaged: {cause}")).at(path.display()).help(RESTORE)
        };
        let json: Value = serde_json::from_str(&read_text(&path, 16)?).map_err(damaged)?;
        if let Some(newer) = json["format"].as_u64().filter(|&format| format > FORMAT) {
            let words = format!("this run is format {newer}, and this release reads {FORMAT}");
            return Err(Error::input(words).at(path.display()).help("upgrade stormgauge"));
        }
        let header: Header = serde_json::from_value(json).map_err(damaged)?;
        let origin = Origin { place: path.display().to_string(), base: Path::new("").into() };
        let mut workload = Workload::read(Node::from_json("", &header.workload, &origin))?;
        workload.time_scale = header.time_scale;
        let policy = Node::from_json("", &header.policy, &origin);
        let policy = Policy::read(header.policy_name.clone(), &policy)?;
        let capacity = header.capacity.map(|capacity| capacity.calls_per_s);
        let schedule = Schedule::new(&workload, capacity, &header.prompts.per_class)?;
        Ok(Self { folder: folder.into(), header, workload, policy, schedule, is_paused: false })
    }

    /// Returns the name of the run's folder, which is what output calls the run.
    pub fn name(&self) -> String {
        let folder = self.folder.canonicalize().unwrap_or_else(|_| self.folder.clone());
        folder.file_name().unwrap_or_default().display().to_string()
    }

    pub fn header_path(&self) -> PathBuf {
        self.folder.join(HEADER)
    }

    /// Says whether nothing on record tells this run's server from the other's.
    pub fn has_server_of(&self, other: &Self) -> bool {
        let (own, theirs) = (&self.header, &other.header);
        own.workload["server"] == theirs.workload["server"]
            && own.simulation == theirs.simulation
            && own.pin.differences(&theirs.pin).is_empty()
    }

    /// Returns the indexes of a record's phase and class in the workload.
    pub fn phase_and_class(&self, place: &Place) -> Result<(usize, usize), String> {
        let Place { phase, class, .. } = place;
        let found = self.schedule.phases.iter().position(|plan| plan.name == *phase);
        let found = found.zip(self.workload.classes.iter().position(|own| own.name == *class));
        found.ok_or_else(|| "the run has no such phase or class".to_owned())
    }

    pub fn events(&self, each: impl FnMut(RunEvent) -> Result<(), String>) -> Result<()> {
        self.lines(EVENTS, each)
    }

    pub fn calls(&self, mut each: impl FnMut(CallRecord) -> Result<(), String>) -> Result<()> {
        // The open calls are read first, so that none is missed as a live gateway writes it out.
        let (mut open, path) = (OpenCalls::default(), self.folder.join(OPEN_CALLS));
        if self.header.recorded && path.exists() {
            self.lines(OPEN_CALLS, |line| open.add(line))?;
        }
        self.lines(CALLS, |call: CallRecord| {
            open.remove(call.place.call);
            each(call)
        })?;
        open.finish().try_for_each(each).map_err(|why| lines::damaged(path.display(), why))
    }

    pub fn executions(
        &self,
        each: impl FnMut(ExecutionRecord) -> Result<(), String>,
    ) -> Result<()> {
        self.lines(EXECUTIONS, each)
    }

    pub fn stragglers(&self, each: impl FnMut(Straggler) -> Result<(), String>) -> Result<()> {
        self.lines(STRAGGLERS, each)
    }

    pub fn verdicts(&self, each: impl FnMut(Verdict) -> Result<(), String>) -> Result<()> {
        if self.workload.quality.judge.is_some() { self.lines(VERDICTS, each) } else { Ok(()) }
    }

    pub fn samples(&self, each: impl FnMut(Sample) -> Result<(), String>) -> Result<()> {
        self.lines(SAMPLES, each)
    }

    pub fn relayed(&self, each: impl FnMut(Relayed) -> Result<(), String>) -> Result<()> {
        self.lines(RELAYED, each)
    }

    pub(super) fn passages(
        &self,
        from_byte: u64,
        each: impl FnMut(Passage) -> Result<(), String>,
    ) -> Result<()> {
        let is_begun = self.folder.join(PASSAGES).exists();
        if is_begun { self.lines_from(PASSAGES, from_byte, each) } else { Ok(()) }
    }

    /// Returns the offset after the last whole line of a file that another process is writing. Its
    /// lines must be shorter than `TAIL`.
    pub(super) fn whole_lines_end(&self, name: &str) -> u64 {
        let find = || -> io::Result<u64> {
            let (mut file, mut tail) = (open_plain(&self.folder.join(name))?, Vec::new());
            let start = file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(TAIL)))?;
            file.take(TAIL).read_to_end(&mut tail)?;
            Ok(start + tail.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end as u64 + 1))
        };
        find().unwrap_or(0)
    }

    fn lines<T: DeserializeOwned>(
        &self,
        name: &str,
        each: impl FnMut(T) -> Result<(), String>,
    ) -> Result<()> {
        self.lines_from(name, 0, each)
    }

    fn lines_from<T: DeserializeOwned>(
        &self,
        name: &str,
        from_byte: u64,
        each: impl FnMut(T) -> Result<(), String>,
    ) -> Result<()> {
        lines::read(&self.folder.join(name), from_byte, each).map(drop)
    }
}
