//! Chooses the replica for each execution, and keeps track of which replicas are healthy.

mod history;
#[cfg(test)]
mod tests;

use std::mem;
use std::time::Duration;

pub use history::Finding;

use crate::config::Route;
use crate::terms::Dice;
use crate::units::Time;
use history::History;

/// Each replica's health is checked this often, by a gateway and by a run alike.
pub const PROBE_GAP: Duration = Duration::from_millis(500);
/// A spare stops serving once the other replicas could have done without it for this long.
const SPARE_LINGER: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Default)]
pub struct RoutingRule {
    /// A joining replica's share grows from nothing to full over this time.
    pub slow_start: Duration,
    /// The least time between two replicas joining.
    pub stagger: Duration,
    /// A spare is brought in above this many open calls per serving replica.
    pub spare_at: u64,
}

pub struct Router {
    rule: RoutingRule,
    route: Route,
    replicas: Vec<Replica>,
    last_join: Option<Time>,
    /// When a serving spare was last needed.
    last_need: Time,
    picks: u64,
}

#[derive(Default)]
struct Replica {
    is_spare: bool,
    state: ReplicaState,
    /// Why the replica was last taken out.
    outage: Outage,
    history: History,
    /// During slow start, other replicas are preferred until this credit has reached one.
    credit: f64,
    last_pick: u64,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Outage {
    /// It refused a connection, failed a probe, or alone answered with errors.
    #[default]
    Broken,
    /// It failed calls in a way that the load or the requests may explain. `had_served` says whether
    /// it had completed any since it joined.
    Unserving { had_served: bool },
    /// It answered neither probes nor executions.
    Frozen,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ReplicaState {
    /// No health check has finished yet.
    #[default]
    Unprobed,
    /// The replica has failed a health check or too many requests, or has refused a connection.
    Down,
    /// The replica waits for its turn to join or, as a spare, to be needed.
    Warm,
    /// The replica gets executions. `ramp_from` is when its slow start began, if it has one.
    Serving { ramp_from: Option<Time> },
}

/// What a probe of one replica found.
#[derive(Clone, Copy, Debug)]
pub enum Health {
    Down,
    /// The probe has had no answer so far.
    Silent,
    Up,
    /// The replica is up, and has answered a warm-up call if it needed one.
    Warmed,
}

impl ReplicaState {
    pub fn is_up(self) -> bool {
        !matches!(self, Self::Unprobed | Self::Down)
    }
}

impl Router {
    pub fn new(rule: RoutingRule, spares: impl Iterator<Item = bool>) -> Self {
        let replicas = spares.map(|is_spare| Replica { is_spare, ..Replica::default() }).collect();
        Self {
            rule,
            route: Route::default(),
            replicas,
            last_join: None,
            last_need: Time::ZERO,
            picks: 0,
        }
    }

    /// Makes the router for a run, which has checked all its replicas before the load.
    pub fn all_serving(replicas: usize) -> Self {
        let mut router = Self::new(RoutingRule::default(), std::iter::repeat_n(false, replicas));
        (0..replicas).for_each(|replica| router.warmed(replica));
        router
    }

    pub fn by(self, route: Route) -> Self {
        Self { route, ..self }
    }

    pub fn replica_count(&self) -> usize {
        self.replicas.len()
    }

    pub fn probed(&mut self, now: Time, replica: usize, health: Health, demand: u64) {
        let Replica { state, history, .. } = &mut self.replicas[replica];
        match health {
            Health::Silent if *state != ReplicaState::Down && history.is_frozen(now) => {
                self.take_out(replica, Outage::Frozen)
            }
            Health::Silent => {}
            Health::Down => self.lost(replica),
            Health::Up => history.heard(now),
            Health::Warmed => {
                history.heard(now);
                self.warmed(replica);
            }
        }
        self.review(now, demand);
    }

    pub fn state(&self, replica: usize) -> ReplicaState {
        self.replicas[replica].state
    }

    pub fn in_flight(&self, replica: usize) -> u64 {
        self.replicas[replica].history.in_flight()
    }

    fn warmed(&mut self, replica: usize) {
        let replica = &mut self.replicas[replica];
        // Only a replica that may have restarted needs a slow start. One that was up before the
        // gateway, or was only overloaded, is needed at its full share.
        let was_up = match replica.state {
            ReplicaState::Unprobed => true,
            ReplicaState::Down => {
                matches!(replica.outage, Outage::Frozen | Outage::Unserving { had_served: true })
            }
            ReplicaState::Warm | ReplicaState::Serving { .. } => return,
        };
        let joins = was_up && !replica.is_spare;
        replica.state =
            if joins { ReplicaState::Serving { ramp_from: None } } else { ReplicaState::Warm };
        replica.history.forget_failures();
    }

    pub fn lost(&mut self, replica: usize) {
        self.take_out(replica, Outage::Broken);
    }

    fn take_out(&mut self, replica: usize, outage: Outage) {
        let replica = &mut self.replicas[replica];
        (replica.state, replica.outage, replica.credit) = (ReplicaState::Down, outage, 0.0);
    }

    /// Takes note of bytes from an execution. `is_output` is false before its first token.
    pub fn heard(&mut self, replica: usize, execution: u64, at: Time, is_output: bool) {
        let Replica { state, outage, history, .. } = &mut self.replicas[replica];
        if !is_output {
            return history.heard(at);
        }
        history.gave_output(execution, at);
        if (*state, *outage) == (ReplicaState::Down, Outage::Frozen) {
            self.warmed(replica);
        }
    }

    /// Ends an execution. Failures are counted, because a replica that fails at once always looks
    /// the least loaded. The last replica that is up stays, because the requests may be at fault.
    pub fn release(&mut self, replica: usize, execution: u64, at: Time, finding: Finding) {
        if finding == Finding::Completed {
            self.heard(replica, execution, at, true);
        }
        let Replica { state, history, .. } = &mut self.replicas[replica];
        let is_failure = history.ended(execution, at, finding) && state.is_up();
        let Some(since) = history.failing_since().filter(|_| is_failure) else { return };
        let is_broken = history.is_broken();
        let others = self.replicas.iter().enumerate().filter(|&(place, _)| place != replica);
        let mut others = others.map(|(_, other)| other).filter(|other| other.state.is_up());
        let has_other = others.clone().next().is_some();
        // Where the others fail or time out too, the cause is the load or the requests.
        let is_alone = others.any(|Replica { history, .. }| {
            let may_be_overload = finding == Finding::Timeout && !history.has_kept_up(since);
            !history.has_failures() && !may_be_overload
        });
        if is_alone || (is_broken && has_other) {
            let had_served = mem::take(&mut self.replicas[replica].history.has_completed);
            let outage = match is_broken && is_alone {
                true => Outage::Broken,
                false => Outage::Unserving { had_served },
            };
            self.take_out(replica, outage);
        }
    }

    pub fn serving(&self) -> impl Iterator<Item = usize> {
        (0..self.replicas.len())
            .filter(|&replica| matches!(self.state(replica), ReplicaState::Serving { .. }))
    }

    /// Lets the next replica join, or a spare rest. `demand` counts the calls that run or wait.
    fn review(&mut self, now: Time, demand: u64) {
        let serving = self.serving().count() as u64;
        let is_starting =
            self.replicas.iter().any(|replica| replica.state == ReplicaState::Unprobed);
        let is_short =
            |serving: u64| (serving == 0 && !is_starting) || demand > serving * self.rule.spare_at;
        if is_short(serving.saturating_sub(1)) {
            self.last_need = now;
        }
        let is_due =
            serving == 0 || self.last_join.is_none_or(|last| now >= last + self.rule.stagger);
        let waiting =
            self.replicas.iter_mut().filter(|replica| replica.state == ReplicaState::Warm);
        let next = waiting
            .filter(|replica| !replica.is_spare || is_short(serving))
            .min_by_key(|replica| replica.is_spare);
        if let Some(replica) = next.filter(|_| is_due) {
            // A spare has been kept warm so that it can take its whole share at once.
            replica.state = ReplicaState::Serving { ramp_from: (!replica.is_spare).then_some(now) };
            self.last_join = Some(now);
        } else if now >= self.last_need + SPARE_LINGER
            && let Some(spare) =
                self.serving().filter(|&replica| self.replicas[replica].is_spare).last()
        {
            (self.replicas[spare].state, self.last_need) = (ReplicaState::Warm, now);
        }
    }

    /// Picks a replica among those that may take more work. The caller must `release` it afterwards.
    /// Under `Route::Random` and `Route::Prefix`, the same `key` gets the same replica while that is up.
    pub fn pick(
        &mut self,
        now: Time,
        execution: u64,
        demand: u64,
        avoid: Option<usize>,
        key: u64,
    ) -> Option<usize> {
        if self.replicas.len() == 1 {
            // A single replica is always tried, because its own reply or refusal tells the client
            // more than a 503 would.
            return Some(self.occupy(0, execution, now));
        }
        self.review(now, demand);
        let mut weights: Vec<_> =
            self.serving().map(|replica| (replica, self.weight(replica, now))).collect();
        if weights.is_empty() {
            // Replicas that only look dead under a great load must not all be cut off.
            let doubtful = self.replicas.iter().enumerate().filter(|(_, replica)| {
                replica.state == ReplicaState::Down && replica.outage != Outage::Broken
            });
            weights.extend(doubtful.map(|(place, _)| (place, 1.0)));
        }
        let total: f64 = weights.iter().map(|(_, weight)| weight).sum();
        for &(replica, weight) in &weights {
            let credit = &mut self.replicas[replica].credit;
            *credit = if weight < 1.0 { (*credit + weight / total).min(2.0) } else { 2.0 };
        }
        let rank = |&(place, _): &(usize, f64)| {
            let Replica { history, credit, last_pick, .. } = &self.replicas[place];
            let is_passed_over = (avoid == Some(place), history.is_full(now), *credit < 1.0);
            let preference = match self.route {
                Route::LeastOpen => history.in_flight(),
                Route::RoundRobin => 0,
                // Each key ranks all replicas, so a replica that goes moves only its own keys.
                Route::Random | Route::Prefix => {
                    Dice { seed: key, stream: 0 }.roll(place as u64).between([0, u32::MAX.into()])
                }
            };
            (is_passed_over, preference, *last_pick)
        };
        let (chosen, _) = weights.into_iter().min_by_key(rank)?;
        Some(self.occupy(chosen, execution, now))
    }

    fn occupy(&mut self, chosen: usize, execution: u64, now: Time) -> usize {
        self.picks += 1;
        let replica = &mut self.replicas[chosen];
        replica.history.sent(execution, now);
        replica.last_pick = self.picks;
        replica.credit = (replica.credit - 1.0).max(0.0);
        chosen
    }

    fn weight(&self, replica: usize, now: Time) -> f64 {
        let slow_start = self.rule.slow_start;
        match self.state(replica) {
            ReplicaState::Serving { ramp_from: Some(from) } if now < from + slow_start => {
                now.saturating_sub(from).div_duration_f64(slow_start).max(0.01)
            }
            _ => 1.0,
        }
    }
}
