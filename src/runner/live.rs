//! Progress while a repeat runs: one redrawn line on a terminal, plain lines elsewhere.

use std::collections::VecDeque;
use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use crate::config::FaultKind;
use crate::console;
use crate::record::CallRecord;
use crate::schedule::Schedule;
use crate::units::{self, count};

const REDRAW: Duration = Duration::from_millis(200);
const PLAIN_LINE_GAP: Duration = Duration::from_secs(10);
/// The rolling p95 covers this many of the latest completed calls.
const ROLLING_CALLS: usize = 100;
const BAR_STEPS: f64 = 1000.0;

/// Draws on its own thread, so that a stalled terminal cannot delay the load.
pub struct Live {
    state: Arc<Mutex<State>>,
    notes: Sender<String>,
    thread: JoinHandle<()>,
}

#[derive(Clone)]
struct State {
    label: String,
    phases: Arc<[String]>,
    planned_length: Option<Duration>,
    planned_calls: Option<u64>,
    started: Instant,
    phase: usize,
    fault: Option<FaultKind>,
    open: usize,
    completed: u64,
    failed: u64,
    streamed: bool,
    latest_us: VecDeque<u64>,
}

impl Live {
    pub fn start(label: String, schedule: &Schedule) -> Self {
        let lengths =
            schedule.phases.iter().map(|phase| phase.length().filter(|length| !length.is_zero()));
        let state = Arc::new(Mutex::new(State {
            label,
            phases: schedule.phases.iter().map(|phase| phase.name.clone()).collect(),
            planned_length: lengths.sum(),
            planned_calls: schedule.calls().map(|calls| calls.div_ceil(schedule.shard.count)),
            started: Instant::now(),
            phase: 0,
            fault: None,
            open: 0,
            completed: 0,
            failed: 0,
            streamed: true,
            latest_us: VecDeque::new(),
        }));
        let (notes, inbox) = mpsc::channel();
        let drawn = state.clone();
        Self { state, notes, thread: thread::spawn(move || draw(&drawn, &inbox)) }
    }

    pub fn phase_ended(&self, phase: usize) {
        lock(&self.state).phase = phase + 1;
    }

    /// Names the fault that is under way, if one is.
    pub fn fault(&self, fault: Option<FaultKind>) {
        lock(&self.state).fault = fault;
    }

    pub fn open_calls(&self, open: usize) {
        lock(&self.state).open = open;
    }

    pub fn call_ended(&self, call: &CallRecord) {
        let mut state = lock(&self.state);
        let Some(figures) = call.figures() else { return state.failed += 1 };
        state.completed += 1;
        state.streamed = figures.ttft_us.is_some();
        if state.latest_us.len() == ROLLING_CALLS {
            state.latest_us.pop_front();
        }
        state.latest_us.push_back(figures.ttft_us.unwrap_or(figures.e2e_us));
    }

    pub fn note(&self, text: String) {
        let _ = self.notes.send(text);
    }

    pub fn finish(self) {
        drop(self.notes);
        let _ = self.thread.join();
    }
}

fn draw(state: &Mutex<State>, inbox: &Receiver<String>) {
    let is_terminal =
        io::stderr().is_terminal() && std::env::var_os("TERM").is_some_and(|term| term != "dumb");
    let bar = if is_terminal { ProgressBar::new(BAR_STEPS as u64) } else { ProgressBar::hidden() };
    if let Ok(style) = ProgressStyle::with_template("{prefix} [{bar:10}] {wide_msg}") {
        bar.set_style(style.progress_chars("=> "));
    }
    let mut printed: Option<(Instant, String)> = None;
    loop {
        let now = lock(state).clone();
        bar.set_prefix(console::inert(&now.heading()));
        bar.set_position((now.progress() * BAR_STEPS) as u64);
        bar.set_message(now.counts());
        if !is_terminal
            && printed.as_ref().is_none_or(|(at, heading)| {
                at.elapsed() > PLAIN_LINE_GAP || *heading != now.heading()
            })
        {
            let percent = now.progress() * 100.0;
            console::progress(format_args!("{} {percent:.0}%: {}", now.heading(), now.counts()));
            printed = Some((Instant::now(), now.heading()));
        }
        match inbox.recv_timeout(REDRAW) {
            Ok(note) => bar.suspend(|| console::warning(note)),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    bar.finish_and_clear();
    let State { label, completed, failed, started, .. } = lock(state).clone();
    let took = units::time(started.elapsed());
    let counts = format!("{} completed, {} failed", count(completed), count(failed));
    console::progress(format_args!("{label} ended: {counts}, in {took}"));
}

impl State {
    fn heading(&self) -> String {
        let phase = self.phases.get(self.phase).map_or("last calls", String::as_str);
        let fault = self.fault.map(|kind| format!(", {}", kind.noun())).unwrap_or_default();
        format!("{}, {phase}{fault}", self.label)
    }

    fn progress(&self) -> f64 {
        let share = match (self.planned_length, self.planned_calls) {
            (Some(length), _) => self.started.elapsed().div_duration_f64(length),
            (None, Some(calls)) => (self.completed + self.failed) as f64 / calls as f64,
            (None, None) => self.phase as f64 / self.phases.len() as f64,
        };
        share.min(1.0)
    }

    fn counts(&self) -> String {
        let mut latest = Vec::from(self.latest_us.clone());
        latest.sort_unstable();
        let p95 = (latest.len() * 95).div_ceil(100).checked_sub(1).map(|rank| latest[rank]);
        format!(
            "{} in flight, {} done, {} failed, p95 {} {}",
            count(self.open as u64),
            count(self.completed),
            count(self.failed),
            if self.streamed { "TTFT" } else { "e2e" },
            p95.map_or("-".to_owned(), |us| units::time_ms(units::millis(us))),
        )
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}
