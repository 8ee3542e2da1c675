//! Plays a simulated run again at both ends of the range of speeds that its server's fit allows.

use super::pass::{Pass, PassEvent, virtual_time};
use super::simulated::Simulated;
use crate::analysis::{Aftermath, Milestones, Recovery};
use crate::error::Result;
use crate::os::Interrupt;
use crate::record::{CallRecord, Outlook, PredictedRange};
use crate::schedule::Triggers;
use crate::sim::ServerProfile;
use crate::units::millis;

/// The calls of all passes on one server. A time is `u64::MAX` if the call got no answer.
#[derive(Default)]
struct Calls {
    e2e_us: Vec<u64>,
    ttft_us: Vec<u64>,
    with_deadline: u64,
    timely: u64,
    aftermaths: Vec<Aftermath>,
}

/// `passes` are the run's warm repeats. Returns `None` if the server's file gives no range.
pub fn predict(
    passes: &[Pass],
    profile: &ServerProfile,
    interrupt: &Interrupt,
) -> Result<Option<PredictedRange>> {
    let Some(slowness) = profile.slowness_range() else { return Ok(None) };
    let [fastest, slowest] = slowness.map(|factor| -> Result<Outlook> {
        let (server, mut calls) = (Simulated::new(profile.slowed(factor)), Calls::default());
        passes.iter().try_for_each(|pass| calls.play(pass, &server, interrupt))?;
        Ok(calls.outlook(factor))
    });
    Ok(Some(PredictedRange { fastest: fastest?, slowest: slowest? }))
}

impl Calls {
    fn play(&mut self, pass: &Pass, server: &Simulated, interrupt: &Interrupt) -> Result<()> {
        let triggers = Triggers::of(pass.schedule);
        let (mut after_surge, mut milestones) = (Vec::new(), Milestones::default());
        virtual_time::run(pass, server, interrupt, |event| {
            event.note_in(&mut milestones, pass.schedule);
            if let PassEvent::Call(call, _) = event {
                let phase =
                    pass.schedule.phases.iter().position(|phase| phase.name == call.place.phase);
                let counts =
                    triggers.zip(phase).is_some_and(|(all, phase)| all.is_after_surge(phase));
                let is_timely = self.add(&call, pass).filter(|_| counts);
                after_surge.extend(is_timely.map(|is_timely| (call.planned_us, is_timely)));
            }
            Ok(())
        })?;
        let aftermath =
            |triggers: Triggers| Aftermath::new(&milestones, triggers.surge, after_surge);
        self.aftermaths.extend(triggers.and_then(aftermath));
        Ok(())
    }

    /// Returns whether the call was timely, if it has a deadline.
    fn add(&mut self, call: &CallRecord, pass: &Pass) -> Option<bool> {
        let (_, class) = pass.class_of(&call.place)?;
        let figures = call.figures();
        self.e2e_us.push(figures.map_or(u64::MAX, |figures| figures.e2e_us));
        let ttft_us = figures.and_then(|figures| figures.ttft_us).unwrap_or(u64::MAX);
        self.ttft_us.extend(class.streams.then_some(ttft_us));
        let is_timely = call.is_timely(class)?;
        self.with_deadline += 1;
        self.timely += u64::from(is_timely);
        Some(is_timely)
    }

    fn outlook(self, slowness: f64) -> Outlook {
        let percent =
            |part: u64, whole: u64| (whole > 0).then(|| part as f64 * 100.0 / whole as f64);
        let completed = self.e2e_us.iter().filter(|&&us| us < u64::MAX).count() as u64;
        Outlook {
            slowness,
            completed_pct: percent(completed, self.e2e_us.len() as u64),
            timely_pct: percent(self.timely, self.with_deadline),
            ttft_p95_ms: p95_ms(self.ttft_us),
            e2e_p95_ms: p95_ms(self.e2e_us),
            recovered: Recovery::judge(self.aftermaths).recovered,
        }
    }
}

fn p95_ms(mut times_us: Vec<u64>) -> Option<f64> {
    let rank = (times_us.len() * 95).div_ceil(100).checked_sub(1)?;
    Some(*times_us.select_nth_unstable(rank).1).filter(|&us| us < u64::MAX).map(millis)
}
