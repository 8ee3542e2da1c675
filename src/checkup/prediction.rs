//! The searches of a checkup, all on the fitted server: users, tipping points and a cure.

use std::fs;
use std::time::Duration;

use super::{
    CAPACITY_CALLS, CLIENTS_FILE, Cure, Examiner, Limit, ONE_WARM_REPEAT, PIN_FILE, SimulatedStorm,
    Users, WORKLOAD_FILE,
};
use crate::config::Policy;
use crate::error::{Error, Exit, Result};
use crate::files;
use crate::find::policy::{self, Aim};
use crate::find::tipping::{self, Edge};
use crate::find::{
    Answer, Entry, Found, GATEWAY, POLICY_FILE, SearchContext, Standing, capacity, percent,
};
use crate::input::{Node, Origin};
use crate::plan::{STORM_HEIGHT, SizedStorm, Trigger};
use crate::record::Capacity;
use crate::sim::ServerProfile;
use crate::terms::{Warning, WarningCode};
use crate::units::{exactly, round_up};

/// With no deadline, users are taken to accept this many times the time of a call that runs alone.
const ACCEPTED_SLOWDOWN: f64 = 3.0;
/// Each load that is tried for the number of users has at least this many calls.
const STEP_CALLS: f64 = 600.0;
const SIMULATED_CAPACITY_CALLS: u64 = 3000;
const SIMULATED_STORM_REPEATS: u64 = 3;
const LEAST_CALIBRATION_S: f64 = 20.0;
/// The cure is sought for a trigger this many times the one that nearly always tips the server over.
const BEYOND_TIPPING: f64 = 1.25;
/// If only a higher surge than this tips the server over, a stall is the likelier danger.
const LIKELY_HEIGHT: f64 = 4.0;
/// A bisection that meets no failure still ends a little below the most that it may try.
const NEARLY_THE_MOST: f64 = 0.9;

impl<'a> Examiner<'a> {
    /// Returns the storm that `workload.toml` holds.
    pub(super) async fn predict(
        &mut self,
        profile: &ServerProfile,
        capacity: Capacity,
    ) -> Result<(SizedStorm, Trigger)> {
        let request = self.request;
        let timeout = request.timeout();
        let storm =
            SizedStorm::for_own_clients(capacity, timeout, request.deadline, request.load_pct);
        let shorter = request.deadline.filter(|&own| own < storm.deadline);
        if shorter.is_some() {
            let words = format!(
                "the storms were judged by a deadline of {}, because with yours each would have too \
                 many calls to search; the number of users holds for your own",
                exactly(storm.deadline.as_secs_f64())
            );
            self.warn([Warning::new(WarningCode::DeadlineLengthened, words)]);
        }
        let point = &mut self.found.tipping_point;
        point.shorter_deadline_s = shorter.map(|own| own.as_secs_f64());
        [point.surge_s, point.after_s, point.deadline_s] =
            [storm.surge, storm.after, storm.deadline].map(|time| Some(time.as_secs_f64()));
        (point.is_default_deadline, point.time_scale) =
            (request.deadline.is_none(), Some(storm.time_scale));
        self.save_workload(storm, Trigger::Surge(STORM_HEIGHT))?;
        // Chance matters less in a storm of many calls, and each of its runs takes longer.
        let seeds =
            match storm.length(Trigger::Surge(STORM_HEIGHT)).as_secs_f64() * capacity.calls_per_s {
                ..=2500.0 => 11,
                ..=10_000.0 => 5,
                _ => 3,
            };

        self.begin("searching the simulation for the number of users");
        self.count_users(profile, capacity).await?;
        self.found.standing = Standing::Predicted;
        self.begin("searching the simulation for the surge that tips the server over");
        self.find_tipping_point(profile, storm, Trigger::Surge(STORM_HEIGHT), seeds).await?;
        self.begin("searching the simulation for the stall that tips the server over");
        self.find_tipping_point(profile, storm, Trigger::Stall(storm.surge * 2), seeds).await?;

        let point = &self.found.tipping_point;
        let beyond = |value: f64, limit: Option<Limit>| {
            round_up(limit.and_then(|limit| limit.range?.1).unwrap_or(value) * BEYOND_TIPPING)
        };
        let surge =
            point.height.map(|height| beyond(height, point.height_search).max(STORM_HEIGHT));
        let stall = point.outage_s.map(|length_s| beyond(length_s, point.outage_search).ceil());
        let mut triggers = [
            surge.map(Trigger::Surge),
            stall.map(|length_s| Trigger::Stall(Duration::from_secs_f64(length_s))),
        ];
        if point.height.is_some_and(|height| height > LIKELY_HEIGHT) {
            triggers.reverse();
        }
        let mut triggers = triggers.into_iter().flatten();
        let Some(trigger) = triggers.next() else {
            let usual = Trigger::Surge(STORM_HEIGHT);
            self.found.without_cure =
                self.simulate("usual-surge", CLIENTS_FILE, profile, storm, usual).await?;
            return Ok((storm, usual));
        };
        self.save_workload(storm, trigger)?;
        self.begin("searching the simulation for a cure");
        self.find_cure(profile, storm, trigger, seeds).await?;
        if let Some(other) = triggers.next().filter(|_| self.found.cure.is_some()) {
            let tried = self.simulate("cure-other", POLICY_FILE, profile, storm, other).await?;
            self.found.cure.iter_mut().for_each(|cure| cure.other_trigger = tried);
        }
        Ok((storm, trigger))
    }

    pub(super) fn storm_text(&self, storm: SizedStorm, trigger: Trigger) -> String {
        let keys = format!(
            "{ONE_WARM_REPEAT}\ncalibration = \"{}\"\npin = \"{PIN_FILE}\"\npolicy = \"{CLIENTS_FILE}\"\n",
            self.time_for(CAPACITY_CALLS)
        );
        storm.workload(trigger, &keys, &self.request.tables)
    }

    fn save_workload(&mut self, storm: SizedStorm, trigger: Trigger) -> Result<()> {
        (self.found.storm_height, self.found.storm_outage_s) = height_or_length(trigger);
        files::replace(&self.request.out.join(WORKLOAD_FILE), &self.storm_text(storm, trigger))
    }

    fn search_context(
        &self,
        name: &str,
        text: &str,
        profile: &ServerProfile,
    ) -> Result<SearchContext<'a>> {
        let out = self.request.out.join(name);
        fs::create_dir_all(&out).map_err(|cause| Error::unwritable(&out, &cause))?;
        let mut context = self.context(name, text, Some(profile), out)?;
        // In virtual time, many more calls cost next to nothing.
        let length = self.time_for(SIMULATED_CAPACITY_CALLS).into();
        context.tree.put(&[], Node::from_json("calibration", &length, &Origin::flag("checkup")));
        Ok(context)
    }

    /// Returns a `calibration` of so many calls. Every load is a share of the capacity, which few calls
    /// would leave to chance.
    fn time_for(&self, calls: u64) -> String {
        format!("{}s", self.calibration_s(calls))
    }

    pub(super) fn calibration_s(&self, calls: u64) -> f64 {
        (calls as f64 / self.found.capacity_per_s.unwrap_or(1.0)).ceil().max(LEAST_CALIBRATION_S)
    }

    fn keep(&mut self, name: &str, found: Found) -> Result<Answer> {
        (self.request.savers.search)(&found, &self.request.out.join(name))?;
        self.warn(found.warnings);
        Ok(found.answer)
    }

    async fn count_users(&mut self, profile: &ServerProfile, capacity: Capacity) -> Result<()> {
        let alone_s = self.found.speed.as_ref().map_or(0.0, |speed| speed.warm.e2e_ms / 1e3);
        let full_s = capacity.enough_in_flight() as f64 / capacity.calls_per_s;
        let usual_s = round_up((alone_s * ACCEPTED_SLOWDOWN).max(full_s * 1.5));
        let within_s = self.request.deadline.map_or(usual_s, |deadline| deadline.as_secs_f64());
        let text = self.workload_text(&format!(
            "policy = '{CLIENTS_FILE}'\ndeadline = '{}ms'\nphase = [{{ rate = 1, calls = 1 }}]",
            (within_s * 1e3).ceil()
        ));
        let duration =
            Duration::from_secs_f64((STEP_CALLS / capacity.calls_per_s).max(full_s * 10.0));
        let think_time = self.request.think_time;
        let settings = capacity::Settings {
            sweep: None,
            limits: Vec::new(),
            duration,
            think_time: Some(think_time),
        };
        // The count must not be flattered by a simulation that the test has found too quick.
        let slowness =
            self.found.overload_test.map_or(1.0, |test| test.slowness().clamp(1.0, 10.0));
        let context = self.search_context("users", &text, &profile.slowed(slowness))?;
        let found = capacity::find(context, settings).await?;
        if let Answer::Capacity(curve) = self.keep("users", found)? {
            let measured_share =
                curve.rate.map_or(1.0, |rate| (capacity.calls_per_s / rate).min(1.0));
            self.found.users = Some(Users {
                count: curve.users.map(|users| (users as f64 * measured_share) as u64),
                calls_per_s: curve.rate.map(|rate| rate * measured_share),
                think_time_s: think_time.as_secs_f64(),
                within_s,
            });
        }
        Ok(())
    }

    async fn find_tipping_point(
        &mut self,
        profile: &ServerProfile,
        storm: SizedStorm,
        trigger: Trigger,
        seeds: u64,
    ) -> Result<()> {
        let name = if matches!(trigger, Trigger::Surge(_)) { "surge" } else { "stall" };
        let context = self.search_context(name, &self.storm_text(storm, trigger), profile)?;
        let found = tipping::find(context, Some(seeds), true).await?;
        let (answer, point) = (self.keep(name, found)?, &mut self.found.tipping_point);
        match answer {
            Answer::TippingPoint(map) => {
                let (height, limit) = limit_of(map.height, map.heights, map.height_range, 1.0);
                (point.height, point.height_search) = (height, Some(limit));
            }
            Answer::Outage(outages) => {
                let tried = [outages.tried.first(), outages.tried.last()]
                    .map(|one| one.map_or(0.0, |one| one.length_s));
                let (length_s, limit) = limit_of(outages.length_s, tried, None, storm.time_scale);
                (point.outage_s, point.outage_search) = (length_s, Some(limit));
            }
            _ => {}
        }
        Ok(())
    }

    async fn find_cure(
        &mut self,
        profile: &ServerProfile,
        storm: SizedStorm,
        trigger: Trigger,
        seeds: u64,
    ) -> Result<()> {
        let mut context = self.search_context("cure", &self.storm_text(storm, trigger), profile)?;
        // The search writes its policy into this folder.
        context.out.clone_from(&self.request.out);
        let found = policy::find(context, Aim::Timely, Some(seeds), true).await?;
        let Answer::Proposal(proposal) = self.keep("cure", found)? else { return Ok(()) };
        let (best, is_cure) = (proposal.timely.clone(), proposal.file.is_some());
        self.found.clients_recover = proposal.original.recovers();
        let mut settings = proposal.settings;
        settings.retain(|setting| setting.tool == GATEWAY || setting.is_changed);
        let adds_gateway = self.request.clients.gateway.is_none()
            && settings.iter().any(|setting| setting.tool == GATEWAY);
        let slowest = proposal.range.map(|[slowest, _]| slowest);
        let after_s =
            slowest.iter().chain([&best.outcomes]).filter_map(|runs| runs.recovered_after_s);
        let recovered_after_s = after_s.reduce(f64::max).map(|after_s| after_s / storm.time_scale);
        let mut all_runs = [Some(best.outcomes), best.selection, slowest].into_iter().flatten();
        self.found.cure = (is_cure && !best.changes.is_empty()).then(|| Cure {
            changes: best.changes,
            adds_gateway,
            recovered: best.outcomes.recovered,
            repeats: best.outcomes.repeats,
            recovered_after_s,
            recovered_if_slowest: slowest.map(|runs| runs.recovered),
            never_failed: all_runs.all(|runs| runs.recovered == runs.repeats),
            timely_after_pct: percent(best.outcomes.timely_after),
            timely_after_without_pct: percent(proposal.original.timely_after),
            delivered_pct: percent(best.outcomes.delivered),
            delivered_without_pct: percent(proposal.original.delivered),
            other_trigger: None,
            settings,
        });
        Ok(())
    }

    /// Simulates a few runs of a storm with the policy in `file`. The answer stands without them, so
    /// the end of the budget gives `None` and no error.
    async fn simulate(
        &self,
        name: &str,
        file: &str,
        profile: &ServerProfile,
        storm: SizedStorm,
        trigger: Trigger,
    ) -> Result<Option<SimulatedStorm>> {
        let mut context = self.search_context(name, &self.storm_text(storm, trigger), profile)?;
        (context.out, context.repeats) = (self.request.out.clone(), SIMULATED_STORM_REPEATS);
        let (job, policy) = (context.job(|_| {})?, Policy::load(&context.out.join(file))?);
        let entry = Entry { name: name.to_owned(), policy: job.policy_under(Some(&policy))?, job };
        let recovery = match context.run(vec![entry], Some(profile.slowed(1.0))).await {
            Err(error) if error.exit == Exit::Inconclusive => return Ok(None),
            ran => ran?.remove(0).1.recovery.unwrap_or_default(),
        };
        let (height, outage_s) = height_or_length(trigger);
        let recovered_after_s = recovery.after_s.map(|after_s| after_s / storm.time_scale);
        Ok(Some(SimulatedStorm {
            height,
            outage_s,
            repeats: SIMULATED_STORM_REPEATS,
            recovered: recovery.recovered,
            recovered_after_s,
        }))
    }
}

fn height_or_length(trigger: Trigger) -> (Option<f64>, Option<f64>) {
    match trigger {
        Trigger::Surge(height) => (Some(height), None),
        Trigger::Stall(length) => (None, Some(length.as_secs_f64())),
    }
}

/// Returns a search's tipping point and its range, both divided by `scale`. `by_fit` holds the tipping
/// points on the slowest and on the fastest server that the fit allows.
fn limit_of(
    edge: Edge,
    [least, most]: [f64; 2],
    by_fit: Option<[Option<f64>; 2]>,
    scale: f64,
) -> (Option<f64>, Limit) {
    let point =
        Some(edge.half_recover.unwrap_or(least)).filter(|_| edge.half_recover != Some(most));
    let [slowest, fastest] = by_fit.unwrap_or([edge.all_recover, None]);
    let low = edge.all_recover.unwrap_or(least).min(slowest.unwrap_or(least));
    let high = edge.none_recover.map(|none| none.max(fastest.unwrap_or(0.0)));
    let has_failures = edge.all_recover != Some(most) || low < most * NEARLY_THE_MOST;
    let range = has_failures.then(|| (low / scale, high.map(|high| high / scale)));
    let fails_at_least = edge.half_recover.is_none();
    (
        point.map(|point| point / scale),
        Limit { range, fails_at_least, least_tried: least / scale, most_tried: most / scale },
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(
        edge: [Option<f64>; 3],
        by_fit: Option<[Option<f64>; 2]>,
    ) -> (Option<f64>, Option<(f64, Option<f64>)>) {
        let [all_recover, half_recover, none_recover] = edge;
        let (point, limit) =
            limit_of(Edge { all_recover, half_recover, none_recover }, [1.0, 10.0], by_fit, 0.5);
        (point, limit.range)
    }

    #[test]
    fn the_range_holds_both_chance_and_the_error_of_the_fit() {
        let edge = [2.0, 2.5, 3.0].map(Some);
        assert_eq!(limit(edge, None), (Some(5.0), Some((4.0, Some(6.0)))));
        assert_eq!(limit(edge, Some([Some(1.5), Some(2.75)])).1, Some((3.0, Some(6.0))));
        assert_eq!(limit(edge, Some([None, Some(4.0)])).1, Some((2.0, Some(8.0))));
    }

    #[test]
    fn a_server_that_never_recovers_has_a_tipping_point_and_one_that_always_does_has_none() {
        assert_eq!(limit([None, None, Some(1.0)], None).0, Some(2.0));
        assert_eq!(limit([Some(10.0), Some(10.0), None], None), (None, None));
        // Most runs recover from everything, but not all, or not on the slowest server.
        assert_eq!(limit([Some(3.0), Some(10.0), None], None), (None, Some((6.0, None))));
        assert_eq!(limit([Some(9.5), Some(10.0), None], None), (None, Some((19.0, None))));
        let slowest = Some([Some(4.0), Some(9.6)]);
        assert_eq!(limit([Some(10.0), Some(10.0), None], slowest), (None, Some((8.0, None))));
    }
}
