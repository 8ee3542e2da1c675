//! Runs the core against a real server, on tokio.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::mpsc::{Receiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;

use super::action_executor::ActionExecutor;
use super::generator_monitor::GeneratorMonitor;
use super::io_threads::IoThreads;
use super::request_sender::RequestSender;
use super::{Pass, PassEvent};
use crate::backend::Server;
use crate::error::Result;
use crate::os::{Alarm, Interrupt};
use crate::policy::{Event, FaultTimetable, Health, PROBE_GAP};
use crate::runner::destinations::{Connected, each_server};
use crate::runner::event_loop;
use crate::terms::Gauges;
use crate::units::Time;

pub async fn run(
    pass: &Pass<'_>,
    all: &[Connected],
    start: Time,
    interrupt: &Interrupt,
    mut gauges: Option<Receiver<Gauges>>,
    mut sink: impl FnMut(PassEvent) -> Result<()>,
) -> Result<()> {
    let (traffic, server) = (pass.traffic(), &all[0].server);
    let mut engine = pass.engine(&traffic, start);
    let mut executor = ActionExecutor::new(pass, server.endpoint.secrets.clone());
    // The open executions bound this channel, because each sends a few events and reports its bytes
    // only at intervals.
    let (tell, mut told) = unbounded_channel();
    let (mut health_checks, replicas) = (JoinSet::new(), pass.target.job.workload.routed_servers());
    for (replica, one) in each_server(all).take(replicas).enumerate().filter(|_| replicas > 1) {
        let faults = pass.faults_at(&pass.fault_timetable(start), replica);
        health_checks.spawn(keep_checking(
            replica,
            one.server.clone(),
            faults,
            pass.clock,
            tell.clone(),
        ));
    }
    let monitor =
        pass.is_measured.then(|| GeneratorMonitor::start(server.endpoint.dialler.sockets.clone()));
    let mut sender =
        RequestSender::new(pass, all, &traffic, start, IoThreads::new(tell, monitor.as_ref()));
    let (mut alarm, mut interrupted) = (Alarm::new(), std::pin::pin!(interrupt.raised()));
    let mut verdict = Ok(());
    // Once the pass must stop, this counts the events that had already arrived and must still be
    // handled.
    let mut events_left = None;

    while let Some(wake) = engine.next_wake().map(|wake| pass.clock + wake) {
        if verdict.is_err() {
            events_left.get_or_insert(told.len());
        } else if told.is_empty() && sender.is_empty() {
            engine.next_arrival().into_iter().for_each(|arrival| sender.prepare(arrival));
        }
        event_loop::be_awake_at(wake);
        event_loop::register_waker().await;
        let next = match &mut events_left {
            Some(0) => Ok(Event::Stop),
            Some(left) => {
                *left -= 1;
                told.try_recv().unwrap_or(Ok(Event::Stop))
            }
            // Answers go before timers, so that one which came in time is never timed out.
            None => tokio::select! {
                biased;
                error = &mut interrupted => Err(error),
                Some(event) = told.recv() => event,
                Some(read) = async { gauges.as_mut()?.recv().await } => Ok(Event::Read(read)),
                () = alarm.at(wake) => Ok(Event::Wake),
                () = std::future::ready(()), if !sender.is_empty() => Ok(Event::Wake),
            },
        };
        verdict = verdict.and(next.and_then(|event| {
            executor.step(&mut engine, pass.clock.elapsed(), event, &mut sender, &mut sink)
        }));
        if verdict.is_ok() && !sender.is_empty() {
            sender.send_some();
            // Yield, so that the requests leave before this loop does anything else.
            event_loop::be_awake_at(Instant::now());
            tokio::task::yield_now().await;
        }
    }
    let effort = monitor.as_ref().map(|monitor| monitor.finish(pass.schedule.shard.index));
    verdict.and(effort.map_or(Ok(()), |effort| sink(PassEvent::Effort(effort.into()))))
}

/// Checks one replica's health as a gateway does, so that the router takes it out and back in.
async fn keep_checking(
    replica: usize,
    server: Arc<Server>,
    faults: FaultTimetable,
    clock: Instant,
    tell: UnboundedSender<Result<Event>>,
) {
    loop {
        tokio::time::sleep(PROBE_GAP).await;
        // A fault on the connections must strike the check too.
        let health = match faults.health(clock.elapsed()) {
            Some(health) => health,
            None => match server.endpoint.get_within("/health", PROBE_GAP).await {
                Ok(reply) if reply.status < 500 => Health::Warmed,
                Err(failure) if !failure.refused => Health::Silent,
                _ => Health::Down,
            },
        };
        let _ = tell.send(Ok(Event::Probed { replica, health }));
    }
}
