//! Causes a workload's faults on a real server, and records when each one happened.
//!
//! Faults on the connections are caused by each request's own task, from the same timetable.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::sync::watch;

use super::Host;
use super::destinations::{Connected, each_server};
use super::fault_method::method;
use super::live::Live;
use super::pass::Pass;
use crate::config::{Fault, FaultKind};
use crate::os::{Alarm, Process};
use crate::record::{FaultMethod, FaultRecord, Recorder, RunEvent};
use crate::units::Time;

/// A slowed server is stopped for a part of each period. A token seldom takes less.
const SLOW_PERIOD: Duration = Duration::from_millis(20);

/// Goes through the faults of one repeat, beside its load.
pub struct FaultPlayer<'a> {
    pub pass: &'a Pass<'a>,
    pub host: &'a Host,

    pub recorder: &'a Recorder,
    pub live: &'a Live,
    /// It becomes true when the load has ended.
    pub load_is_over: watch::Receiver<bool>,
    /// While this is true, a server that refuses connections has not died.
    pub is_restarting: &'a Cell<bool>,
}

impl FaultPlayer<'_> {
    /// Returns when the last fault or the load has ended, and the server is back.
    pub async fn play(&self, start: Time) {
        let (timetable, clock) = (self.pass.fault_timetable(start), self.pass.clock);
        for (number, fault) in timetable.faults.iter().enumerate() {
            let [from, until] = timetable.span(fault);
            if !self.wait_until(clock + from).await {
                return;
            }
            let method = method(fault.kind, self.pass.target.owns_process);
            // A restart that takes long delays the next fault, unless that strikes the connections.
            let began = if method == FaultMethod::Connections { from } else { clock.elapsed() };
            self.live.fault(Some(fault.kind));
            let cause = async |one| match (method, fault.kind) {
                (FaultMethod::Process, FaultKind::Restart) => {
                    self.restart(one, fault.duration).await
                }
                (FaultMethod::Process, _) => self.hold_back(one, fault.pace(), clock + until).await,
                (FaultMethod::Route, _) => {
                    self.lose_cache(one, timetable.cache_losses(fault)).await
                }
                _ => {
                    self.wait_until(clock + until).await;
                    Ok(())
                }
            };
            self.is_restarting.set(fault.kind == FaultKind::Restart);
            let caused: Result<(), _> =
                join_all(self.struck(fault).map(cause)).await.into_iter().collect();
            self.is_restarting.set(false);
            self.live.fault(None);
            let now = clock.elapsed();
            let ended = if method == FaultMethod::Connections { until.min(now) } else { now };
            let record = FaultRecord {
                failure: caused.err(),
                ..FaultRecord::new(number, fault.kind, method, [began, ended])
            };
            if let Some(why) = &record.failure {
                self.live.note(format!("the {} went wrong: {why}", fault.kind.noun()));
            }
            self.recorder.event(RunEvent::Fault { repeat: self.pass.repeat, record });
        }
    }

    /// A fault never strikes a class's own server.
    fn struck(&self, fault: &Fault) -> impl Iterator<Item = &Connected> {
        let (target, fault) = (self.pass.target, *fault);
        let is_struck =
            move |place| place < target.job.workload.pool_size() && fault.strikes(place);
        each_server(target.connected()).filter(move |one| is_struck(one.destination.place))
    }

    /// Returns false if the load ends first.
    async fn wait_until(&self, time: Instant) -> bool {
        let (mut alarm, mut is_over) = (Alarm::new(), self.load_is_over.clone());
        tokio::select! {
            biased;
            () = alarm.at(time) => true,
            _ = is_over.wait_for(|&is_over| is_over) => false,
        }
    }

    /// Lets the server's processes run for only the share `pace` of the time.
    async fn hold_back(&self, one: &Connected, pace: f64, until: Instant) -> Result<(), String> {
        let process = self.host.process(&one.settings);
        let process: &Process = process.as_ref().ok_or("the server's process is gone")?;
        let began = Instant::now();
        if began >= until {
            return Err("its time had passed when the fault before it ended".to_owned());
        }
        let mut stopped_for = Duration::ZERO;
        while Instant::now() < until && !*self.load_is_over.borrow() {
            // The time that is still owed makes up for timers that woke late.
            let (now, period_end) = (Instant::now(), Instant::now() + SLOW_PERIOD);
            let owed = (period_end - began).mul_f64(1.0 - pace).saturating_sub(stopped_for);
            let stopped = process.stop().map_err(|cause| cause.to_string())?;
            self.wait_until(if pace == 0.0 { until } else { until.min(now + owed) }).await;
            drop(stopped);
            stopped_for += now.elapsed();
            self.wait_until(until.min(period_end)).await;
        }
        Ok(())
    }

    async fn restart(&self, one: &Connected, pause: Duration) -> Result<(), String> {
        let (Connected { settings, server, .. }, began) = (one, Instant::now());
        self.host.end_server(settings, self.pass.target.owns_process).await;
        self.wait_until(began + pause).await;
        self.host.restart(settings, &server.endpoint).await.map_err(|error| error.message)?;
        server.load_model(settings.server.startup_timeout).await.map(drop)
    }

    async fn lose_cache(
        &self,
        one: &Connected,
        times: impl Iterator<Item = Time>,
    ) -> Result<(), String> {
        for at in times {
            if !self.wait_until(self.pass.clock + at).await {
                break;
            }
            (one.server.kind.backend().lose_cache)(&one.server, &one.pin).await?;
        }
        Ok(())
    }
}
