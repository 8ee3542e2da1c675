//! Checks that a job can be sharded, and keeps the shards in step without a coordinator.

mod server_clock;

use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};

use crate::config::Policy;
use crate::error::{Error, Result};
use crate::http::Endpoint;
use crate::plan::Job;
use crate::record::{ClockOffset, Sharding};
use crate::schedule::{PlannedPhase, Schedule};
use crate::{console, digest, units};

/// The gap between repeats, for a workload with no deadline.
const USUAL_GAP: Duration = Duration::from_secs(10);
/// The work just before a repeat, such as the first scrape, begins this much earlier.
pub const RUN_UP: Duration = Duration::from_millis(500);
/// A shard moves its start by at most this much to follow the server's clock.
const LARGEST_CORRECTION: Duration = Duration::from_secs(300);
const GATEWAY: &str = "run that part as `stormgauge gateway --policy FILE` in front of the server, \
                       send the load through it with --via, and leave it out of the shards' policy";

/// Refuses settings that would change their meaning if each shard applied them separately.
pub fn check(job: &Job, policy: &Policy) -> Result<()> {
    let workload = &job.workload;
    let refuse =
        |key, words: &str, cure: &str| Err(Error::input(words).at(workload.origin(key)).help(cure));
    let of_classes = workload.classes.iter().flat_map(|class| &class.layers);
    let mut layers = policy.layers.iter().chain(of_classes.map(|(layer, _)| layer));
    let budget = layers.find(|layer| layer.budget.is_some());
    let budget = budget.map(|layer| format!("the retry budget of layer `{}`", layer.name));
    if let Some(part) = policy.gateway.as_ref().map(|_| "its gateway".to_owned()).or(budget) {
        let words =
            format!("shards share no state, and policy {} needs that for {part}", policy.name);
        return Err(Error::input(words).at("--shard").help(GATEWAY));
    }
    if workload.phases.iter().any(|phase| phase.concurrency.is_some()) {
        let cure = "give each phase a `rate` or a `burst`; `stormgauge gateway` can cap the calls in flight";
        let words = "shards cannot count calls in flight together, as `concurrency` needs";
        return refuse("phase", words, cure);
    }
    if workload.quick || workload.probe {
        let key = if workload.quick { "quick" } else { "probe" };
        let words = format!("`{key}` needs to see all of the server's load, and no shard does");
        return refuse(key, &words, "remove it, or run without --shard");
    }
    if !workload.faults.is_empty() {
        let cure = "move them to a file for `stormgauge serve --upstream URL --faults FILE`, and send the load there";
        return refuse("fault", "a shard can cause faults only for its own calls", cure);
    }
    if workload.needs_capacity() && job.like.is_none() {
        let cure =
            "give each phase a `rate`, or make one run without --shard and name it with --like";
        return refuse("phase", "capacity must be settled before the load is sharded", cure);
    }
    if workload.server.is_started_by_us() {
        let cure = "start the server yourself, and remove `command`";
        return refuse("server.command", "each shard would start a server of its own", cure);
    }
    if workload.server.recording.is_some() {
        let cure = "remove `recording`, and read that folder with `stormgauge report`";
        return refuse("server.recording", "each shard would count the whole recording", cure);
    }
    Ok(())
}

/// Returns an id that all shards of an arm share, so that they tag a shared prefix alike. It needs
/// a common start time.
pub fn common_id(sharding: &Sharding, arm: &str, schedule_sha256: &str) -> Option<String> {
    let identity = format!("{} {arm} {schedule_sha256}", sharding.start_at?);
    Some(digest::of(identity)[..12].to_owned())
}

/// When this shard starts each of its repeats.
pub struct Timetable {
    pub sharding: Sharding,
    /// This is `--start-at` by this machine's clock.
    own_start: Option<Instant>,
    next: Option<Instant>,
}

impl Timetable {
    /// Reads the server's clock. `started_at` is when `clock` began.
    pub async fn new(
        mut sharding: Sharding,
        server: Option<&Endpoint>,
        clock: Instant,
        started_at: DateTime<Utc>,
    ) -> Self {
        if let Some(server) = server.filter(|_| sharding.shard.count > 1) {
            sharding.server_clock = server_clock::measure(server, clock, started_at).await;
        }
        let wait = sharding.start_at.map(|start| (start - started_at).to_std().unwrap_or_default());
        Self { sharding, own_start: wait.map(|wait| clock + wait), next: None }
    }

    /// Returns `--start-at` by the server's clock, which all shards share. If that time has passed
    /// or is far off, the server's clock may be the wrong one, so the shard goes by its own.
    fn first_start(&self) -> Option<Instant> {
        let own = self.own_start?;
        let offset_us = self.sharding.server_clock.and_then(ClockOffset::precise_us).unwrap_or(0);
        if offset_us == 0 {
            return Some(own);
        }
        let apart = Duration::from_micros(offset_us.unsigned_abs());
        let (side, by_server) = match offset_us > 0 {
            true => ("ahead of", own.checked_sub(apart)),
            false => ("behind", own.checked_add(apart)),
        };
        let (shard, shown) = (self.sharding.shard, units::time(apart));
        let found = format!("the server's clock is {shown} {side} this machine's");
        match by_server.filter(|&start| start > Instant::now() && apart <= LARGEST_CORRECTION) {
            Some(start) => {
                console::progress(format_args!("{shard} starts by the server's clock, as {found}"));
                Some(start)
            }
            None => {
                console::warning(format_args!(
                    "{found}, which is too much to start by it; {shard} goes by its own clock, \
                     and `merge` will refuse shards whose clocks differ"
                ));
                Some(own)
            }
        }
    }

    /// Returns when the next repeat starts. A late repeat does not delay those after it.
    pub fn book(&mut self, job: &Job, schedule: &Schedule) -> Instant {
        let start = self.next.or_else(|| self.first_start()).unwrap_or(Instant::now() + RUN_UP);
        let deadline = job.workload.deadlines().into_iter().flatten().max();
        let usual = deadline.unwrap_or(USUAL_GAP).min(job.workload.drain) + 2 * RUN_UP;
        let length: Duration = schedule.phases.iter().filter_map(PlannedPhase::length).sum();
        let gap = self.sharding.repeat_gap_us.map_or(usual, Duration::from_micros);
        self.next = Some(start + length + gap);
        start
    }
}
