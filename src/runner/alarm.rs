//! A timer that is finer than tokio's tick of 1 ms, and does not spin.

use std::time::Instant;

#[cfg(target_os = "linux")]
pub struct Alarm {
    /// `None` if no file is to be had. tokio's timer then stands in.
    timer: Option<tokio::io::unix::AsyncFd<std::os::fd::OwnedFd>>,
    set_for: Option<Instant>,
}

#[cfg(target_os = "linux")]
impl Alarm {
    pub fn new() -> Self {
        use rustix::time::{TimerfdClockId, TimerfdFlags, timerfd_create};
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC).ok();
        #[allow(deprecated, reason = "sound for an OwnedFd, and its successor is unsafe")]
        let timer = timer.and_then(|timer| tokio::io::unix::AsyncFd::new(timer).ok());
        Self { timer, set_for: None }
    }

    pub async fn at(&mut self, deadline: Instant) {
        if self.ring_at(deadline).await.is_none() {
            by_the_tick(deadline).await;
        }
    }

    async fn ring_at(&mut self, deadline: Instant) -> Option<()> {
        use rustix::time::{Itimerspec, TimerfdTimerFlags, timerfd_settime};
        let timer = self.timer.as_ref()?;
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return Some(());
            }
            if self.set_for.replace(deadline) != Some(deadline) {
                let once =
                    Itimerspec { it_interval: Default::default(), it_value: left.try_into().ok()? };
                timerfd_settime(timer, TimerfdTimerFlags::empty(), &once).ok()?;
            }
            timer.readable().await.ok()?.clear_ready();
            self.set_for = None;
        }
    }
}

#[cfg(not(target_os = "linux"))]
pub struct Alarm;

#[cfg(not(target_os = "linux"))]
impl Alarm {
    pub fn new() -> Self {
        Self
    }

    pub async fn at(&mut self, deadline: Instant) {
        by_the_tick(deadline).await;
    }
}

/// tokio rounds a deadline up to its next tick, even one that has passed.
async fn by_the_tick(deadline: Instant) {
    if deadline > Instant::now() {
        tokio::time::sleep_until(deadline.into()).await;
    }
}
