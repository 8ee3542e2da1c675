//! Writes records on a thread of its own, so that disk I/O does not disturb the timing.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, SyncSender, TrySendError, sync_channel};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use serde::Serialize;

use super::events::EventLine;
use super::{CALLS, EVENTS, EXECUTIONS, HEADER, SAMPLES, STRAGGLERS, VERDICTS};
use super::{CallRecord, ExecutionRecord, Figures, Header, RunEvent, Sample, Straggler, Verdict};
use super::{OPEN_CALLS, OpenCallLine, PASSAGES, Passage, RELAYED, Relayed, Run};
use crate::error::{Error, Result};

/// Every folder has these files. The others are created with their first record.
const LINE_FILES: [&str; 6] = [CALLS, EXECUTIONS, SAMPLES, EVENTS, STRAGGLERS, VERDICTS];
/// Records are flushed whenever none is waiting, and under a steady flow at least this often.
const FLUSH_INTERVAL: Duration = Duration::from_millis(20);
const BATCH: Duration = Duration::from_millis(40);
/// Past this backlog the generator waits for the disk, which then shows as send lag.
const BACKLOG: usize = 1 << 16;

pub enum Record {
    Call(Box<CallRecord>),
    OpenCall(Box<OpenCallLine>),
    Execution(Box<ExecutionRecord>),
    Sample(Box<Sample>),
    Event(Box<RunEvent>),
    Straggler(Box<Straggler>),
    Verdict(Box<Verdict>),
    Passage(Box<Passage>),
    Relayed(Box<Relayed>),
    /// This is no record. The sender is told once all records before it can be read from the files.
    Flush(SyncSender<()>),
}

/// Reserves a folder for a run. Dropping it before the run starts removes what it created.
pub struct Claim {
    folder: PathBuf,
    /// The deepest folder comes first, which is the order for removing them.
    made_folders: Vec<PathBuf>,
    files: Vec<File>,
}

#[derive(Clone)]
pub struct Recorder {
    /// Sending `None` asks the thread to finish.
    sender: SyncSender<Option<Record>>,
    folder: Arc<Path>,
    failure: Arc<OnceLock<io::Error>>,
}

pub struct Writer {
    pub recorder: Recorder,
    thread: JoinHandle<()>,
}

/// The open files of a run, each with its number of records so far.
struct LineFiles {
    folder: PathBuf,
    open: BTreeMap<&'static str, (BufWriter<File>, u64)>,
}

impl Claim {
    pub fn new(folder: &Path) -> Result<Self> {
        let taken = || {
            Error::input(format!("{} already holds a run", folder.display()))
                .help("a run is never overwritten: choose another folder with --out")
        };
        if folder.join(HEADER).exists() {
            return Err(taken());
        }
        let missing = folder.ancestors().take_while(|path| !path.exists()).map(Path::to_owned);
        let mut claim =
            Self { folder: folder.into(), made_folders: missing.collect(), files: Vec::new() };
        fs::create_dir_all(folder).map_err(|cause| Error::unwritable(folder, &cause))?;
        for name in LINE_FILES {
            let path = folder.join(name);
            claim.files.push(File::create_new(&path).map_err(|cause| match cause.kind() {
                io::ErrorKind::AlreadyExists => taken(),
                _ => Error::unwritable(&path, &cause),
            })?);
        }
        Ok(claim)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn start(mut self, header: &Header) -> Result<Writer> {
        header.write(&self.folder)?;
        // Settings that are too large to be read back would lose the run after its load.
        if let Err(error) = Run::open(&self.folder) {
            let _ = fs::remove_file(self.folder.join(HEADER));
            let words =
                format!("a run with these settings could not be read back: {}", error.message);
            return Err(Error::input(words)
                .help("make the largest setting smaller, such as `sampling.extra`"));
        }
        self.made_folders.clear();
        let files = LineFiles::new(&self.folder, self.files.drain(..));
        let (sender, receiver) = sync_channel(BACKLOG);
        let recorder =
            Recorder { sender, folder: self.folder.as_path().into(), failure: Arc::default() };
        let failure = recorder.failure.clone();
        let thread = thread::spawn(move || {
            if let Err(cause) = write_all(&receiver, files, Instant::now) {
                let _ = failure.set(cause);
            }
        });
        Ok(Writer { recorder, thread })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        for name in &LINE_FILES[..self.files.len()] {
            let _ = fs::remove_file(self.folder.join(name));
        }
        for folder in &self.made_folders {
            let _ = fs::remove_dir(folder);
        }
    }
}

impl Recorder {
    /// Queues a record, and waits if the backlog is full. `health` reports any failure to write.
    pub fn record(&self, record: Record) {
        let _ = self.sender.send(Some(record));
    }

    /// Queues a record without ever waiting. If the disk falls behind, the recording fails.
    pub fn record_or_fail(&self, record: Record) {
        if self.failure.get().is_none()
            && let Err(TrySendError::Full(_)) = self.sender.try_send(Some(record))
        {
            let _ = self.failure.set(io::Error::other("the disk does not keep up"));
        }
    }

    pub fn event(&self, event: RunEvent) {
        // Records were dropped after a failure, and an end would make the rest pass for whole.
        if matches!(event, RunEvent::RunEnded { .. }) && self.failure.get().is_some() {
            return;
        }
        self.record(Record::Event(event.into()));
    }

    pub fn health(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |cause| Err(Error::unwritable(&self.folder, cause)))
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }
}

impl Writer {
    /// Returns once everything recorded so far is on the disk.
    pub fn finish(self) -> Result<()> {
        let _ = self.recorder.sender.send(None);
        let _ = self.thread.join();
        self.recorder.health()
    }
}

/// Receives the next item, but first sleeps if there is none so that items gather. A thread that
/// blocks on the channel costs its sender a wake-up.
pub fn next_in_batches<T>(receiver: &Receiver<T>) -> Option<T> {
    receiver.try_recv().ok().or_else(|| {
        thread::sleep(BATCH);
        receiver.recv().ok()
    })
}

fn write_all(
    receiver: &Receiver<Option<Record>>,
    mut files: LineFiles,
    mut clock: impl FnMut() -> Instant,
) -> io::Result<()> {
    let (mut flushed, mut end) = (clock(), None);
    let mut next = receiver.recv().ok();
    while let Some(Some(record)) = next {
        match record {
            // The end counts all other records, and a sampler may still send one after it.
            Record::Event(event) if matches!(*event, RunEvent::RunEnded { .. }) => {
                end = Some(*event)
            }
            other => files.write(other)?,
        }
        next = receiver.try_recv().ok();
        let now = clock();
        if next.is_none() || now - flushed > FLUSH_INTERVAL {
            files.flush()?;
            flushed = now;
        }
        next = next.or_else(|| next_in_batches(receiver));
    }
    files.sync()?;
    end.map_or(Ok(()), |end| files.end_with(end))
}

impl LineFiles {
    /// `files` are those of `LINE_FILES`, in that order.
    fn new(folder: &Path, files: impl Iterator<Item = File>) -> Self {
        let files = files.map(|file| (BufWriter::with_capacity(1 << 16, file), 0));
        Self { folder: folder.into(), open: LINE_FILES.into_iter().zip(files).collect() }
    }

    fn write(&mut self, record: Record) -> io::Result<()> {
        match record {
            Record::Call(call) => {
                self.write_line(CALLS, &CallLine { call: &call, figures: call.figures() })
            }
            Record::OpenCall(line) => self.write_line(OPEN_CALLS, &line),
            Record::Execution(execution) => self.write_line(EXECUTIONS, &execution),
            Record::Sample(sample) => self.write_line(SAMPLES, &sample),
            Record::Event(event) => self.write_line(EVENTS, &event),
            Record::Straggler(straggler) => self.write_line(STRAGGLERS, &straggler),
            Record::Verdict(verdict) => self.write_line(VERDICTS, &verdict),
            Record::Passage(passage) => self.write_line(PASSAGES, &passage),
            Record::Relayed(relayed) => self.write_line(RELAYED, &relayed),
            Record::Flush(done) => self.flush().map(|()| _ = done.try_send(())),
        }
    }

    fn write_line(&mut self, name: &'static str, record: &impl Serialize) -> io::Result<()> {
        let (file, records) = match self.open.entry(name) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(new) => {
                new.insert((BufWriter::new(File::create(self.folder.join(name))?), 0))
            }
        };
        *records += 1;
        serde_json::to_writer(&mut *file, record)?;
        file.write_all(b"\n")
    }

    fn flush(&mut self) -> io::Result<()> {
        self.open.values_mut().try_for_each(|(file, _)| file.flush())
    }

    fn sync(&mut self) -> io::Result<()> {
        self.flush()?;
        self.open.values().try_for_each(|(file, _)| file.get_ref().sync_data())
    }

    /// Writes the run's end, with the number of records in each file. All other records must be on
    /// the disk, so that a crash cannot leave an end without them.
    fn end_with(mut self, event: RunEvent) -> io::Result<()> {
        // The gateway removes this file, as every call is in `calls.jsonl` by now.
        self.open.remove(OPEN_CALLS);
        let counts = self
            .open
            .iter()
            .map(|(&name, &(_, records))| (name.to_owned(), records + u64::from(name == EVENTS)));
        let line = EventLine { event, records: Some(counts.collect()) };
        self.write_line(EVENTS, &line)?;
        self.sync()
    }
}

/// A line of `calls.jsonl`. Its figures are for the user's own scripts, as reports compute them
/// anew.
#[derive(Serialize)]
struct CallLine<'a> {
    #[serde(flatten)]
    call: &'a CallRecord,
    figures: Option<Figures>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::terms::{CacheState, Repeat};

    #[test]
    fn under_a_steady_flow_each_record_is_on_disk_within_100_ms() {
        const RECORDS: u32 = 40;
        const EACH: Duration = Duration::from_millis(5);
        let (sender, receiver) = sync_channel(BACKLOG);
        let repeat = Repeat { state: CacheState::Warm, repeat: 1 };
        for _ in 0..RECORDS {
            let event = RunEvent::Joined { repeat, unplaced_retries: None };
            sender.send(Some(Record::Event(event.into()))).unwrap();
        }
        sender.send(None).unwrap();

        let folder = tempfile::tempdir().unwrap();
        let create = |name| File::create(folder.path().join(name)).unwrap();
        let on_disk = || fs::read_to_string(folder.path().join(EVENTS)).unwrap().lines().count();
        // The writer reads the clock at the start and after each record.
        let (start, mut written) = (Instant::now(), 0);
        let clock = || {
            // A record may also have waited in the channel while a batch gathered.
            let oldest = BATCH + EACH * (written - on_disk() as u32);
            assert!(oldest <= Duration::from_millis(100), "{oldest:?} at record {written}");
            written += 1;
            start + EACH * written
        };
        let files = LineFiles::new(folder.path(), LINE_FILES.into_iter().map(create));
        write_all(&receiver, files, clock).unwrap();
        assert_eq!((written, on_disk()), (RECORDS + 1, RECORDS as usize));
    }
}
