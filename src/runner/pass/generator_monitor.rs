//! Measures the generator itself during one repeat: event loop delay, CPU, open files and ports.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use crate::http::timed::Sockets;
use crate::os::{self, Alarm, TIME_WAIT};
use crate::record::Effort;
use crate::units::micros;

/// The interval between the timer ticks (beats) that measure a loop's delay. It is not a round
/// number, so that it does not synchronise with an evenly paced load.
const BEAT: Duration = Duration::from_micros(19_873);
const WINDOW: Duration = Duration::from_secs(1);

/// A beat that is later than this shows that its loop has stalled.
const STALL: Duration = Duration::from_millis(5);

thread_local! {
    /// When this loop's next beat is due, and until when its reads count as late after a stall.
    static BEATS: Cell<Option<(Instant, Instant)>> = const { Cell::new(None) };
}

#[derive(Clone)]
pub struct GeneratorMonitor {
    state: Arc<Mutex<State>>,
    began: (Instant, Duration),
}

struct State {
    sockets: Arc<Sockets>,
    /// How late each loop's beats were.
    delays_us: Vec<Histogram<u64>>,
    busiest_share: Option<f64>,
    closed_lately: VecDeque<(Instant, u64)>,
    peak_connections: u64,
    peak_ports: u64,
    late_first_tokens: u64,
}

impl GeneratorMonitor {
    pub fn start(sockets: Arc<Sockets>) -> Self {
        sockets.take();
        let state = State {
            sockets,
            delays_us: Vec::new(),
            busiest_share: None,
            closed_lately: VecDeque::new(),
            peak_connections: 0,
            peak_ports: 0,
            late_first_tokens: 0,
        };
        let began = (Instant::now(), os::process_cpu_time());
        Self { state: Arc::new(Mutex::new(state)), began }
    }

    /// Returns a task that must run on an event loop for as long as the loop carries load.
    pub fn watch_loop(&self) -> impl Future<Output = ()> + Send + 'static {
        let (shared, mut due) = (self.state.clone(), Instant::now());
        let mut state = lock(&self.state);
        let thread = state.delays_us.len();
        state.delays_us.push(Histogram::new(2).expect("2 digits are valid"));
        async move {
            let (mut alarm, mut late_until) = (Alarm::new(), due);
            let mut window = (Instant::now(), os::thread_cpu_time());
            loop {
                // Every beat that a stall has missed is counted, or a long stall would be only one
                // sample.
                due += BEAT;
                BEATS.set(Some((due, late_until)));
                alarm.at(due).await;
                let (now, mut state) = (Instant::now(), lock(&shared));
                let _ = state.delays_us[thread].record(micros(now - due));
                if now > due + STALL {
                    late_until = now + BEAT;
                }
                if now - window.0 >= WINDOW {
                    let used = os::thread_cpu_time();
                    let share = used.saturating_sub(window.1).div_duration_f64(now - window.0);
                    state.busiest_share = Some(state.busiest_share.unwrap_or(0.0).max(share));
                    state.count_sockets();
                    window = (now, used);
                }
            }
        }
    }

    /// Takes note that one read held an answer's first token and later ones, which all got the time
    /// of the last. It is counted only if this loop has just stalled, and so let the tokens pile
    /// up.
    pub fn note_shared_first_token(&self) {
        let now = Instant::now();
        let is_late =
            BEATS.get().is_some_and(|(due, late_until)| now > due + STALL || now < late_until);
        lock(&self.state).late_first_tokens += u64::from(is_late);
    }

    pub fn finish(&self, shard: u64) -> Effort {
        let mut state = lock(&self.state);
        state.count_sockets();
        let slowest = state.delays_us.iter().max_by_key(|delays| delays.value_at_quantile(0.99));
        let delays = slowest.into_iter().flat_map(Histogram::iter_recorded);
        Effort {
            shard,
            wall_us: micros(self.began.0.elapsed()),
            cpu_us: micros(os::process_cpu_time().saturating_sub(self.began.1)),
            loops: state.delays_us.len() as u64,
            busiest_loop_pct: state.busiest_share.map(|share| (share * 100.0).round().min(100.0)),
            loop_delays_us: delays
                .map(|at| (at.value_iterated_to(), at.count_at_value()))
                .collect(),
            peak_connections: state.peak_connections,
            open_file_limit: os::open_file_limit(),
            peak_ports: state.peak_ports,
            port_limit: os::port_limit(),
            late_first_tokens: Some(state.late_first_tokens),
        }
    }
}

impl State {
    fn count_sockets(&mut self) {
        let (open, closed) = self.sockets.take();
        while self.closed_lately.pop_front_if(|(at, _)| at.elapsed() > TIME_WAIT).is_some() {}
        let held: u64 = self.closed_lately.iter().map(|&(_, closed)| closed).sum();
        self.closed_lately.push_back((Instant::now(), closed));
        self.peak_connections = self.peak_connections.max(open);
        self.peak_ports = self.peak_ports.max(held + open.max(closed));
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}
