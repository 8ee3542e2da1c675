//! Checks whether the load generator kept up, from what it recorded about itself in each repeat.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;

use super::Summary;
use super::distribution::{Distribution, Times};
use crate::record::Effort;
use crate::terms::CacheState;
use crate::units::{count, counted, time_ms};

/// A delay matters only if it exceeds both this and a tenth of the time being measured.
pub const TOLERATED_DELAY_MS: f64 = 5.0;
/// A delay counts only if this many timer ticks had it. In a short run the p99 is a single tick,
/// and one late tick is no bottleneck.
const FEWEST_LATE_BEATS: u64 = 5;
const SATURATED_PCT: f64 = 95.0;
const CROWDED_SHARE: f64 = 0.8;

/// Of the warm repeats. Of a merged run, each is the worst of any shard.
#[derive(Debug, Default, Serialize, JsonSchema)]
pub struct Generator {
    /// Of the whole process, where 100 is one core.
    pub cpu_pct: f64,
    /// Threads that read replies.
    pub loops: u64,
    /// The most CPU that one of them used in a second. Null if no repeat was that long.
    pub busiest_loop_pct: Option<f64>,
    /// How late the slowest of them noticed a timer.
    pub loop_delay_ms: Option<Distribution>,
    #[serde(skip)]
    lasting_delay_ms: Option<f64>,
    pub peak_connections: u64,
    pub open_file_limit: Option<u64>,
    /// Those of open connections, and of those closed in the last minute.
    pub peak_ports: u64,
    pub port_limit: Option<u64>,
    /// First tokens that were read late, together with later tokens, and so got a time that may be
    /// too late. It is the sum over all shards, and null for a run that did not count them.
    pub late_first_tokens: Option<u64>,
}

#[derive(Default)]
pub struct Efforts(BTreeMap<CacheState, BTreeMap<u64, Vec<Effort>>>);

impl Efforts {
    pub fn add(&mut self, state: CacheState, effort: Effort) {
        self.0.entry(state).or_default().entry(effort.shard).or_default().push(effort);
    }

    /// Summarises the warm repeats, or the cold ones if the run got no further.
    pub fn summary(&self) -> Option<Generator> {
        let (_, shards) = self.0.last_key_value()?;
        let all = || shards.values().flatten();
        let cpu_pct = |efforts: &Vec<Effort>| {
            let sum =
                |part: fn(&Effort) -> u64| efforts.iter().map(|one| part(one) as f64).sum::<f64>();
            (sum(|one| one.cpu_us) * 1000.0 / sum(|one| one.wall_us).max(1.0)).round() / 10.0
        };
        let delays = |efforts: &Vec<Effort>| {
            let mut times = Times::default();
            for &(delay_us, beats) in efforts.iter().flat_map(|one| &one.loop_delays_us) {
                times.add_many(delay_us, beats.min(u32::MAX.into()));
            }
            times
        };
        let p99 = |delays: &Times| delays.distribution().and_then(|delays| delays.p99.ms());
        let slowest =
            shards.values().map(delays).reduce(|a, b| if p99(&b) > p99(&a) { b } else { a })?;
        Some(Generator {
            cpu_pct: shards.values().map(cpu_pct).fold(0.0, f64::max),
            loops: all().map(|one| one.loops).max()?,
            busiest_loop_pct: all().filter_map(|one| one.busiest_loop_pct).reduce(f64::max),
            loop_delay_ms: slowest.distribution(),
            lasting_delay_ms: slowest.nth_slowest_ms(FEWEST_LATE_BEATS),
            peak_connections: all().map(|one| one.peak_connections).max()?,
            open_file_limit: all().filter_map(|one| one.open_file_limit).min(),
            peak_ports: all().map(|one| one.peak_ports).max()?,
            port_limit: all().filter_map(|one| one.port_limit).min(),
            late_first_tokens: all()
                .try_fold(0, |sum: u64, one| Some(sum.saturating_add(one.late_first_tokens?))),
        })
    }
}

impl Generator {
    pub fn is_saturated(&self) -> bool {
        self.busiest_loop_pct.is_some_and(|busy| busy >= SATURATED_PCT)
    }

    /// Returns the p99 event-loop delay if it is long enough to distort a time of `measured_ms`.
    pub fn telling_delay_ms(&self, measured_ms: f64) -> Option<f64> {
        let p99 = self.loop_delay_ms?.p99.ms()?;
        (p99.min(self.lasting_delay_ms?) > TOLERATED_DELAY_MS.max(measured_ms / 10.0))
            .then_some(p99)
    }
}

pub fn bottleneck(summary: &Summary) -> Option<String> {
    let (generator, (_, stats)) = (summary.generator.as_ref()?, summary.headline());
    let e2e_ms = stats.e2e_ms.and_then(|times| times.p95.ms());
    let signs = [
        (generator.busiest_loop_pct.filter(|_| generator.is_saturated()))
            .map(|busy| format!("one of its threads was {busy}% busy for a second or more")),
        (e2e_ms.and_then(|e2e_ms| generator.telling_delay_ms(e2e_ms)))
            .map(|p99| format!("its event loop ran late (p99 {})", time_ms(p99))),
    ];
    let signs: Vec<_> = signs.into_iter().flatten().collect();
    (!signs.is_empty()).then(|| {
        format!(
            "the load generator was a bottleneck, so the figures are not the server's alone: {}; give \
             it cores of its own, or spread the load with --shard",
            signs.join(", and ")
        )
    })
}

/// Warns of first tokens that were read late, unless they are under 1% of the calls and so cannot
/// move a p99.
pub fn late_reads(summary: &Summary) -> Option<String> {
    let (late, calls) =
        (summary.generator.as_ref()?.late_first_tokens?, summary.headline().1.calls);
    (late > 0 && late >= calls / 100).then(|| {
        format!(
            "the load generator stalled, and read the first token of {} together with later tokens, so \
             their TTFT may be too long and their decode time too short; give stormgauge a core of \
             its own",
            counted(late, "answer")
        )
    })
}

pub fn crowding(summary: &Summary) -> Option<String> {
    let own = summary.generator.as_ref()?;
    let port_range = "net.ipv4.ip_local_port_range, or on macOS lower net.inet.ip.portrange.first";
    let uses = [
        (own.peak_connections, own.open_file_limit, "open files", "`ulimit -n`"),
        (own.peak_ports, own.port_limit, "local ports", port_range),
    ];
    uses.into_iter().find_map(|(used, limit, what, setting)| {
        let limit = limit.filter(|&limit| used as f64 > limit as f64 * CROWDED_SHARE)?;
        Some(format!(
            "the load generator held up to {} of its {} {what}, and a run that needs more stops; raise {setting}",
            count(used),
            count(limit)
        ))
    })
}
