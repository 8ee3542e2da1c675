//! Handles Ctrl-C and SIGTERM. The first signal stops the run cleanly, and the second exits at
//! once.

use std::time::Instant;

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::error::{Error, Exit, Result};

#[derive(Clone)]
pub struct Interrupt {
    raised: watch::Receiver<bool>,
    /// The work is interrupted at this time too, though no signal has come.
    budget_end: Option<Instant>,
}

impl Interrupt {
    pub fn listen() -> Result<Self> {
        let listen = |kind| {
            signal(kind)
                .map_err(|cause| Error::failed(format!("cannot listen for signals: {cause}")))
        };
        let (mut interrupt, mut terminate) =
            (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
        // With SIGXFSZ handled, a write past `ulimit -f` fails like one to a full disk, and does
        // not kill the process.
        _ = listen(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?;
        let (raise, raised) = watch::channel(false);
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    _ = interrupt.recv() => {}
                    _ = terminate.recv() => {}
                }
                if raise.send_replace(true) {
                    // The records are already on disk, and a server that we started is ended by its
                    // guard process.
                    std::process::exit(Exit::Interrupted as i32);
                }
            }
        });
        Ok(Self { raised, budget_end: None })
    }

    /// Keeps the earlier of the two ends, so that a part of the work cannot outlast the whole's budget.
    pub fn or_at(&self, budget_end: Option<Instant>) -> Self {
        Self { budget_end: self.budget_end.into_iter().chain(budget_end).min(), ..self.clone() }
    }

    pub fn without_budget(&self) -> Self {
        Self { budget_end: None, ..self.clone() }
    }

    pub async fn raised(&self) -> Error {
        let mut raised = self.raised.clone();
        let budget_end =
            tokio::time::sleep_until(self.budget_end.unwrap_or_else(Instant::now).into());
        tokio::select! {
            _ = raised.wait_for(|&raised| raised) => interrupted(),
            () = budget_end, if self.budget_end.is_some() => out_of_budget(),
        }
    }

    /// Fails if a signal has come. Work that never awaits must poll this.
    pub fn check(&self) -> Result<()> {
        match self.budget_end {
            _ if *self.raised.borrow() => Err(interrupted()),
            Some(end) if Instant::now() >= end => Err(out_of_budget()),
            _ => Ok(()),
        }
    }

    /// Runs `work`, and drops it if a signal comes first.
    pub async fn or<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            error = self.raised() => Err(error),
            result = work => result,
        }
    }
}

fn interrupted() -> Error {
    Error::new(Exit::Interrupted, "interrupted")
}

fn out_of_budget() -> Error {
    Error::new(Exit::Inconclusive, "the budget ran out while load was being sent")
        .help("give a longer --budget")
}
