//! The figures that limits and comparisons can name, and how each is read from a run.

use serde::Serialize;

use super::Stats;
use super::energy::Energy;
use super::worst::{self, Setting, Way};
use crate::config::Class;
use crate::record::Figures;
use crate::terms::Outcome;
use crate::units::{figure, time_ms};

/// A percentile is stored as a whole number out of this many parts, so that ranks need no floats.
const PARTS: u64 = 100_000;
const FEWEST_BEYOND: u64 = 5;

#[derive(Clone, Copy)]
pub enum Figure {
    /// A time has one value for each call, which the statistic summarises.
    Time(&'static Clock, Statistic),
    /// An amount has one value for each repeat.
    Amount(&'static Amount),
    Share(&'static Share),
    /// This figure and the next two have one value for the whole run.
    Recovered,
    RecoveryTime,
    LoadTime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Statistic {
    /// The percentile is given in thousandths of a percent, so p95 is 95,000.
    Percentile(u64),
    Mean,
    Max,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Ms,
    Mib,
    Percent,
    Number,
    Boolean,
}

pub struct Clock {
    pub name: &'static str,
    pub pick: fn(&Figures) -> Option<u64>,
    /// This key finds the figure in the summary's `sources`.
    pub source: &'static str,
}

pub struct Amount {
    pub name: &'static str,
    pub pick: fn(&Stats) -> Option<f64>,
    /// Returns the worst that the figure could be if every call had been answered in full.
    pub worst: fn(&Stats, Setting) -> Option<f64>,
    pub source: &'static str,
    unit: Unit,
    good: Option<Way>,
}

pub struct Share {
    pub name: &'static str,
    /// Returns the share's numerator and denominator.
    pub pick: fn(&Stats) -> Option<[u64; 2]>,
    /// Returns the worst that they could be if every call had been answered in full.
    pub worst: fn(&Stats) -> Option<[u64; 2]>,
    pub source: &'static str,
    good: Way,
}

/// The gaps between chunks. Unlike any other time, it has many values for each call.
pub const GAPS: &str = "itl";

/// No limit names this time. `prompt_tokens_per_s_per_user` is taken from it.
static PROMPT_PACE: Clock = Clock {
    name: "prompt_pace",
    pick: |call| call.prompt_pace_us,
    source: "prompt_tokens_per_s_per_user",
};

/// No limit names this time either. `prefill_cost` is taken from it.
static PREFILL_PACE: Clock =
    Clock { name: "prefill_pace", pick: |call| call.prefill_pace_us, source: "prompt_tokens" };
/// The fastest calls had the server most to themselves, so a cost is taken at this percentile.
const UNHINDERED: Statistic = Statistic::Percentile(10_000);

static CLOCKS: [Clock; 13] = {
    const fn clock(
        name: &'static str,
        source: &'static str,
        pick: fn(&Figures) -> Option<u64>,
    ) -> Clock {
        Clock { name, pick, source }
    }
    [
        clock("ttft", "ttft_ms", |call| call.ttft_us),
        clock("e2e", "e2e_ms", |call| Some(call.e2e_us)),
        clock("queue_wait", "queue_wait_ms", |call| call.queue_wait_us),
        clock("prefill", "prefill_ms", |call| call.prefill_us),
        clock("decode", "decode_ms", |call| call.decode_us),
        clock("tpot", "tpot_ms", |call| call.tpot_us),
        clock(GAPS, "itl_ms", |call| call.longest_gap_us),
        clock("longest_gap", "itl_ms", |call| call.longest_gap_us),
        // A reply that held only reasoning has no first answer. `u64::MAX` marks it as unanswered.
        clock("first_answer", "ttft_ms", |call| {
            call.ttft_us.map(|_| call.first_answer_us.unwrap_or(u64::MAX))
        }),
        clock("client_wait", "e2e_ms", |call| Some(call.client_wait_us)),
        clock("retry", "e2e_ms", |call| Some(call.retry_us)),
        clock("gateway_wait", "e2e_ms", |call| Some(call.gateway_wait_us)),
        clock("send_lag", "e2e_ms", |call| Some(call.send_lag_us)),
    ]
};

static AMOUNTS: [Amount; 22] = {
    use Way::{Down, Up};
    const fn number(
        name: &'static str,
        source: &'static str,
        good: Option<Way>,
        pick: fn(&Stats) -> Option<f64>,
        worst: fn(&Stats, Setting) -> Option<f64>,
    ) -> Amount {
        Amount { name, pick, worst, source, unit: Unit::Number, good }
    }
    [
        number(
            "timely_per_hour",
            "timely",
            Some(Up),
            |stats| stats.timely_per_hour,
            |stats, _| worst::rate(stats, stats.timely_per_hour),
        ),
        number(
            "completed_per_hour",
            "",
            Some(Up),
            |stats| stats.completed_per_hour,
            |stats, _| worst::rate(stats, stats.completed_per_hour),
        ),
        number(
            "correct_per_hour",
            "quality",
            Some(Up),
            |stats| stats.correct_per_hour.or((stats.completed == 0).then_some(0.0)),
            |stats, _| worst::quality(stats).and(worst::rate(stats, stats.correct_per_hour)),
        ),
        number(
            "output_tokens",
            "output_tokens",
            None,
            |stats| Some(stats.output_tokens? as f64),
            worst::output_tokens,
        ),
        number(
            "answer_tokens",
            "output_tokens",
            None,
            |stats| {
                let mean = stats.output_tokens? as f64 / stats.gaps.tokens.generated() as f64;
                (stats.completed > 0).then_some(mean)
            },
            worst::answer_tokens,
        ),
        number(
            "reasoning_tokens",
            "reasoning_tokens",
            None,
            |stats| Some(stats.rates.reasoning_tokens? as f64),
            |stats, setting| worst::tokens(stats, stats.gaps.tokens.reasoning, setting),
        ),
        number(
            "output_tokens_per_s",
            "output_tokens",
            Some(Up),
            |stats| stats.rates.output_tokens_per_s,
            |stats, _| worst::tokens_per_s(stats, stats.gaps.tokens.output),
        ),
        number(
            "prompt_tokens_per_s",
            "prompt_tokens",
            Some(Up),
            |stats| stats.rates.prompt_tokens_per_s,
            |stats, _| worst::tokens_per_s(stats, stats.gaps.tokens.prompt),
        ),
        // These four are taken from the ranks of a time: see `Figure::pace`.
        Amount {
            unit: Unit::Ms,
            ..number("prefill_cost", PREFILL_PACE.source, Some(Down), |_| None, |_, _| None)
        },
        Amount {
            unit: Unit::Ms,
            ..number("decode_cost", "tpot_ms", Some(Down), |_| None, |_, _| None)
        },
        number("output_tokens_per_s_per_user", "tpot_ms", Some(Up), |_| None, |_, _| None),
        number("prompt_tokens_per_s_per_user", PROMPT_PACE.source, Some(Up), |_| None, |_, _| None),
        number(
            "cost_per_million_output_tokens",
            "cost",
            Some(Down),
            |stats| stats.rates.cost_per_million_output_tokens,
            |stats, setting| worst::cost(stats, stats.gaps.tokens.output, setting),
        ),
        number(
            "cost_per_million_prompt_tokens",
            "cost",
            Some(Down),
            |stats| stats.rates.cost_per_million_prompt_tokens,
            |stats, setting| worst::cost(stats, stats.gaps.tokens.prompt, setting),
        ),
        number(
            "energy_j",
            "gpu_energy",
            Some(Down),
            |stats| stats.energy_j,
            |stats, _| worst::energy(stats, stats.energy_j),
        ),
        number(
            "joules_per_output_token",
            "gpu_energy",
            Some(Down),
            |stats| Energy::of(&[stats]).joules_per_output_token,
            |stats, _| worst::energy(stats, Energy::of(&[stats]).joules_per_output_token),
        ),
        number(
            "wasted_energy_j",
            "gpu_energy",
            Some(Down),
            |stats| Energy::of(&[stats]).wasted_energy_j,
            |stats, _| worst::energy(stats, Energy::of(&[stats]).wasted_energy_j),
        ),
        number(
            "amplification",
            "executions",
            Some(Down),
            |stats| stats.amplification,
            |stats, _| worst::amplification(stats),
        ),
        number(
            "attempts",
            "",
            Some(Down),
            |stats| Some(stats.storm.attempts as f64),
            |stats, _| Some(stats.storm.attempts as f64),
        ),
        number(
            "server_queue",
            "server_queue",
            Some(Down),
            |stats| stats.peak_server_queue,
            |stats, _| stats.peak_server_queue,
        ),
        Amount {
            unit: Unit::Percent,
            ..number(
                "kv_use",
                "kv_use",
                Some(Down),
                |stats| stats.peak_kv_use_pct,
                |stats, _| stats.peak_kv_use_pct,
            )
        },
        Amount {
            unit: Unit::Mib,
            ..number(
                "gpu_memory",
                "gpu_memory",
                Some(Down),
                |stats| stats.peak_gpu_memory_mib,
                |stats, _| stats.peak_gpu_memory_mib,
            )
        },
    ]
};

static SHARES: [Share; 10] = {
    use Way::{Down, Up};
    type Pick = fn(&Stats) -> Option<[u64; 2]>;
    /// A share of all calls cannot hide a lost one, so it is its own worst case.
    const fn of_calls(name: &'static str, source: &'static str, good: Way, pick: Pick) -> Share {
        Share { name, pick, worst: pick, source, good }
    }
    const fn of_answers(name: &'static str, pick: Pick, worst: Pick) -> Share {
        Share { name, pick, worst, source: "answers", good: Down }
    }
    [
        of_calls("failed", "", Down, |stats| Some([stats.calls - stats.answered(), stats.calls])),
        of_calls("completed", "", Up, |stats| Some([stats.answered(), stats.calls])),
        of_calls("timely", "timely", Up, |stats| Some([stats.timely?, stats.with_deadline])),
        of_calls("refused", "", Down, |stats| {
            Some([stats.outcomes[&Outcome::Refused], stats.calls])
        }),
        of_calls("timed_out", "", Down, |stats| {
            Some([stats.outcomes[&Outcome::TimedOut], stats.calls])
        }),
        Share {
            name: "wasted",
            pick: |stats| Some([stats.storm.wasted?.executions, stats.storm.executions?]),
            worst: worst::wasted,
            source: "wasted",
            good: Down,
        },
        Share {
            name: "quality",
            pick: |stats| stats.quality.as_ref().map(|all| [all.passed, all.checked]),
            worst: worst::quality,
            source: "quality",
            good: Up,
        },
        of_answers("empty", |stats| stats.answers.map(|all| [all.empty, all.count]), worst::empty),
        of_answers(
            "cut_off",
            |stats| stats.answers.map(|all| [all.cut_off, all.count]),
            |stats| worst::faults(stats, stats.answers?.cut_off),
        ),
        of_answers(
            "looping",
            |stats| stats.answers.map(|all| [all.looping, all.count]),
            |stats| worst::faults(stats, stats.answers?.looping),
        ),
    ]
};

impl PartialEq for Figure {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Time(_, own), Self::Time(_, others)) if own != others => false,
            _ => self.name() == other.name(),
        }
    }
}

impl Figure {
    /// Parses a figure's name, such as `ttft.p95` or `failed`.
    pub fn named(name: &str) -> Option<Self> {
        // The summary has the figures of energy under `gpu`.
        if let Some(own) = name.strip_prefix("gpu.") {
            return Self::all().find(|figure| figure.is_of_energy() && figure.name() == own);
        }
        if let Some((clock, statistic)) = name.split_once('.') {
            let clock = CLOCKS.iter().find(|known| known.name == clock)?;
            return Some(Self::Time(clock, Statistic::named(statistic)?));
        }
        Self::all().find(|figure| figure.name() == name && !matches!(figure, Self::Time(..)))
    }

    /// Lists every figure, with p95 as the statistic of each time.
    pub fn all() -> impl Iterator<Item = Self> {
        let times = CLOCKS.iter().map(|clock| Self::Time(clock, Statistic::Percentile(95_000)));
        let others = AMOUNTS.iter().map(Self::Amount).chain(SHARES.iter().map(Self::Share));
        times.chain(others).chain([Self::Recovered, Self::RecoveryTime, Self::LoadTime])
    }

    /// Returns the name without a statistic: `ttft` for `ttft.p95`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Time(clock, _) => clock.name,
            Self::Amount(amount) => amount.name,
            Self::Share(share) => share.name,
            Self::Recovered => "recovered",
            Self::RecoveryTime => "recovery_time",
            Self::LoadTime => "load_time",
        }
    }

    pub fn unit(self) -> Unit {
        match self {
            Self::Time(..) | Self::RecoveryTime | Self::LoadTime => Unit::Ms,
            Self::Amount(amount) => amount.unit,
            Self::Share(_) => Unit::Percent,
            Self::Recovered => Unit::Boolean,
        }
    }

    /// Returns the direction of improvement, or `None` if neither more nor less is better in
    /// itself.
    pub fn good_way(self) -> Option<Way> {
        match self {
            Self::Time(..) | Self::RecoveryTime | Self::LoadTime => Some(Way::Down),
            Self::Amount(amount) => amount.good,
            Self::Share(share) => Some(share.good),
            Self::Recovered => Some(Way::Up),
        }
    }

    pub fn is_per_repeat(self) -> bool {
        matches!(self, Self::Time(..) | Self::Amount(_) | Self::Share(_))
    }

    /// Returns whether the figure is of the whole server or GPU, and so has no class.
    pub fn is_sampled(self) -> bool {
        matches!(self.name(), "server_queue" | "kv_use" | "gpu_memory")
            || self.is_of_energy()
            || self.needs_price()
    }

    /// A phase's calls use energy in later phases too, so such a figure has no phase either.
    pub fn is_of_energy(self) -> bool {
        matches!(self, Self::Amount(amount) if amount.source == "gpu_energy")
    }

    pub fn needs_price(self) -> bool {
        matches!(self, Self::Amount(amount) if amount.source == "cost")
    }

    pub fn needs_gaps(self) -> bool {
        matches!(self, Self::Time(clock, _) if clock.source == "itl_ms")
    }

    /// If the figure is a cost or a speed for each user, returns the time that it is taken from. A
    /// speed is the inverse of that time, and also has the tokens that the time is for.
    pub(super) fn pace(self) -> Option<(Self, Option<f64>)> {
        match self.name() {
            "prefill_cost" => Some((Self::Time(&PREFILL_PACE, UNHINDERED), None)),
            "decode_cost" => Some((
                Self::Time(CLOCKS.iter().find(|clock| clock.name == "tpot")?, UNHINDERED),
                None,
            )),
            "output_tokens_per_s_per_user" => Some((Self::named("tpot.p50")?, Some(1.0))),
            "prompt_tokens_per_s_per_user" => {
                Some((Self::Time(&PROMPT_PACE, Statistic::Percentile(50_000)), Some(1000.0)))
            }
            _ => None,
        }
    }

    pub fn needs_deadline(self) -> bool {
        matches!(self.name(), "timely" | "timely_per_hour" | "recovered" | "recovery_time")
    }

    pub fn needs_checks(self) -> bool {
        matches!(self.name(), "quality" | "correct_per_hour")
    }

    /// Returns whether refusing calls makes the figure worse.
    pub fn counts_lost_calls(self) -> bool {
        let shares = ["failed", "completed", "timely", "refused", "recovered", "recovery_time"];
        shares.contains(&self.name()) || self.is_throughput() || self.needs_price()
    }

    /// Below capacity, such a figure only echoes the load that is offered.
    pub fn is_throughput(self) -> bool {
        self.name().ends_with("_per_hour") || self.name().ends_with("_per_s")
    }

    /// Returns how many calls each repeat needs for `FEWEST_BEYOND` to lie beyond the percentile.
    pub fn fewest_calls(self) -> u64 {
        match self {
            Self::Time(_, Statistic::Percentile(parts)) => {
                (FEWEST_BEYOND * PARTS).div_ceil(PARTS - parts)
            }
            _ => 0,
        }
    }
}

impl Clock {
    pub fn needs_stream(&self) -> bool {
        matches!(self.name, "ttft" | "first_answer" | GAPS | "longest_gap" | "prompt_pace")
    }

    pub fn applies_to(&self, class: &Class) -> bool {
        (class.streams || !self.needs_stream())
            && (class.api.generates_tokens() || !self.needs_output())
    }

    /// Embeddings and rerank have no such time, so their calls do not count for it.
    pub fn needs_output(&self) -> bool {
        self.needs_stream()
            || matches!(self.name, "queue_wait" | "prefill" | "decode" | "tpot" | "prefill_pace")
    }
}

impl Statistic {
    fn named(name: &str) -> Option<Self> {
        match name {
            "mean" => Some(Self::Mean),
            "max" => Some(Self::Max),
            _ => {
                let parts = (name.strip_prefix('p')?.parse::<f64>().ok()? * 1e3).round() as u64;
                (1..PARTS).contains(&parts).then_some(Self::Percentile(parts))
            }
        }
    }

    /// Computes the statistic of `values`, which must not be empty. A percentile is the value of
    /// rank ceil(q n), with no interpolation.
    pub fn of(self, values: &mut [f64]) -> f64 {
        match self.rank(values.len() as u64) {
            Some(rank) => *values.select_nth_unstable_by(rank as usize - 1, f64::total_cmp).1,
            None => values.iter().sum::<f64>() / values.len() as f64,
        }
    }

    /// Returns the statistic's rank among `count` values, from 1. The mean has none.
    pub fn rank(self, count: u64) -> Option<u64> {
        match self {
            Self::Mean => None,
            Self::Max => Some(count),
            Self::Percentile(parts) => Some(count.saturating_mul(parts).div_ceil(PARTS)),
        }
    }
}

impl Unit {
    pub fn show(self, value: f64) -> String {
        match self {
            _ if value.is_infinite() => "unanswered".to_owned(),
            Self::Ms => time_ms(value),
            Self::Mib => format!("{} MiB", figure(value)),
            Self::Percent if value > 0.0 && value < 0.1 => "<0.1%".to_owned(),
            // Every share is rounded down. The epsilon keeps float error from turning 0.3 into 0.2.
            Self::Percent => format!("{}%", (value * 10.0 + 1e-9).floor() / 10.0),
            Self::Number => figure(value),
            Self::Boolean => if value > 0.0 { "yes" } else { "no" }.to_owned(),
        }
    }
}
