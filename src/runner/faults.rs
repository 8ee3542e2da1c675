//! Causes a workload's faults on a real server, and records when each one happened.
//!
//! Faults on the connections are caused by each request's own task, from the same timetable.

use std::cell::Cell;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::Host;
use super::fault_method::method;
use super::live::Live;
use super::pass::Pass;
use crate::backend::Server;
use crate::config::FaultKind;
use crate::os::{Alarm, Process};
use crate::record::{FaultMethod, FaultRecord, Recorder, RunEvent};
use crate::units::Time;

/// A slowed server is stopped for a part of each period. A token seldom takes less.
const SLOW_PERIOD: Duration = Duration::from_millis(20);

/// Goes through the faults of one repeat, beside its load.
pub struct FaultPlayer<'a> {
    pub pass: &'a Pass<'a>,
    pub host: &'a Host,
    pub server: &'a Server,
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
            let caused = match (method, fault.kind) {
                (FaultMethod::Process, FaultKind::Restart) => self.restart(fault.duration).await,
                (FaultMethod::Process, _) => self.hold_back(fault.pace(), clock + until).await,
                (FaultMethod::Route, _) => self.lose_cache(timetable.cache_losses(fault)).await,
                _ => {
                    self.wait_until(clock + until).await;
                    Ok(())
                }
            };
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
    async fn hold_back(&self, pace: f64, until: Instant) -> Result<(), String> {
        let process = self.host.process(&self.pass.target.job.workload);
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

    async fn restart(&self, pause: Duration) -> Result<(), String> {
        let (target, began) = (self.pass.target, Instant::now());
        let workload = &target.job.workload;
        self.is_restarting.set(true);
        self.host.end_server(target.owns_process).await;
        self.wait_until(began + pause).await;
        let restarted = async {
            self.host
                .restart(workload, &self.server.endpoint)
                .await
                .map_err(|error| error.message)?;
            self.server.load_model(workload.server.startup_timeout).await.map(drop)
        };
        let restarted = restarted.await;
        self.is_restarting.set(false);
        restarted
    }

    async fn lose_cache(&self, times: impl Iterator<Item = Time>) -> Result<(), String> {
        for at in times {
            if !self.wait_until(self.pass.clock + at).await {
                break;
            }
            (self.server.kind.backend().lose_cache)(self.server, &self.pass.target.pin).await?;
        }
        Ok(())
    }
}
