//! The `[gateway]` table. Everything that is left out is off.

use std::time::Duration;

use serde::{Serialize, Serializer};
use serde_json::json;

use super::retry::{LayerDefaults, OnTimeout, RetryRule, Streams};
use crate::error::Result;
use crate::input::shape::*;
use crate::input::{Node, Origin, as_percent, as_written, settings, written};
use crate::terms::Priority;

const MOST: u64 = 1_000_000;
const MOST_TOKENS: u64 = 1 << 40;

settings! {
    #[derive(Clone, Debug, PartialEq, Serialize)]
    pub struct GatewayRule, fn read(node) {
        /// When work ends once its last listener has gone
        pub cancel: Cancel = Cancel::shape(), default Cancel::After(Duration::ZERO);
        /// A retry attaches to its call's execution
        pub coalesce: bool = switch(), default false;
        /// How long a finished answer waits for its call; default 5m
        #[serde(serialize_with = "as_written")]
        pub keep_answer: Duration = duration(), default Duration::from_secs(300);
        /// Identical calls within this time share an execution
        #[serde(serialize_with = "as_written")]
        pub coalesce_identical: Option<Duration> = duration();
        /// Executions at once
        pub max_in_flight: Option<u64> = whole(1..=MOST);
        /// Their tokens
        pub max_in_flight_tokens: Option<u64> = whole(1..=MOST_TOKENS);
        /// Waiting, on top of those in flight
        pub max_queue: Option<u64> = whole(0..=MOST);
        /// Their tokens
        pub max_queue_tokens: Option<u64> = whole(0..=MOST_TOKENS);
        /// What has waited longer is refused
        #[serde(serialize_with = "as_written")]
        pub max_queue_wait: Option<Duration> = duration();
        /// Refuse what can no longer meet its deadline
        pub drop_late: bool = switch(), default false;
        /// Default fifo
        pub order: Order = choice(&[Order::Fifo, Order::NewestFirst]), default Order::Fifo;
        /// How a replica is chosen; default least-open
        pub route: Route = choice(&Route::ALL), default Route::LeastOpen;
        /// A refusal's Retry-After is from this to twice this
        #[serde(serialize_with = "as_written")]
        pub retry_hint: Duration = duration(), default Duration::from_secs(1);
        /// These are made to wait, and not refused
        pub backpressure: Vec<Priority> = list(choice(&Priority::ALL)), default Vec::new();
        /// The most that are made to wait
        pub max_held: u64 = whole(0..=MOST), default 10_000;
        /// Slots that best-effort work cannot take
        pub headroom: u64 = whole(0..=MOST).stating("maximum", MOST - 1), default 0;
        /// A limit that adapts to latency
        pub aimd: Option<AimdRule> = AimdRule::shape(0), read_as AimdRule::shape(headroom);
        /// Admission by tokens a second
        pub token_rate: Option<TokenRate> = Shape::new(TokenRate::schema(), TokenRate::read);
        /// Shrinks max_in_flight under pressure
        pub pressure: Option<PressureRule> = Shape::new(PressureRule::schema(), PressureRule::read);
        /// Refuses all work for a while
        pub breaker: Option<BreakerRule> = Shape::new(BreakerRule::schema(), BreakerRule::read);
        /// The gateway's own retries
        pub retry: RetryRule = own_retry(), default read_own_retry(&node.section("retry"))?;
    }
    check Self::refuse_idle_keys;
}

/// What becomes of work once its last listener has gone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cancel {
    Never,
    After(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Order {
    Fifo,
    NewestFirst,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Route {
    #[default]
    LeastOpen,
    RoundRobin,
    Random,
    /// Requests that open alike go to the same replica, whose cache then holds their prefix.
    Prefix,
}

impl Route {
    const ALL: [Self; 4] = [Self::LeastOpen, Self::RoundRobin, Self::Random, Self::Prefix];
}

settings! {
    #[derive(Clone, Copy, Debug, PartialEq, Serialize)]
    pub struct AimdRule, fn read(node, least: u64) {
        /// Default ttft
        pub signal: Signal = choice(&[Signal::QueueWait, Signal::Ttft]), default Signal::Ttft;
        /// The limit shrinks while the signal is over this
        #[serde(serialize_with = "as_written")]
        pub target: Duration = duration(), required r#"target = "2s""#;
        /// The least limit
        pub min: u64 = whole(1..=MOST + 1), read_as whole(least..=MOST + 1), default least;
        /// What the limit is multiplied by; default 0.75
        pub decrease: f64 = number(0.1..=0.99), default 0.75;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Signal {
    QueueWait,
    Ttft,
}

settings! {
    #[derive(Clone, Copy, Debug, PartialEq, Serialize)]
    pub struct TokenRate, fn read(node) {
        /// Tokens a second
        pub per_second: f64 = number(0.1..=1e12), required "per_second = 5000";
        /// The most that can be saved up
        pub burst: u64 = whole(1..=MOST_TOKENS), default per_second.ceil() as u64;
    }
}

settings! {
    #[derive(Clone, Copy, Debug, PartialEq, Serialize)]
    pub struct PressureRule, fn read(node) {
        /// By the server's KV cache
        pub kv_use: Option<Ramp> = Shape::new(Ramp::schema(), Ramp::read);
        /// By the GPU's memory
        pub gpu_memory: Option<Ramp> = Shape::new(Ramp::schema(), Ramp::read);
        /// By how long the server has been silent
        #[serde(serialize_with = "as_written")]
        pub stall: Option<Duration> = duration();
        /// The least cap; default 1
        pub min: u64 = whole(1..=MOST), default 1;
    }
    check require_pressure;
}

settings! {
    #[derive(Clone, Copy, Debug, PartialEq, Serialize)]
    pub struct Ramp, fn read(node) {
        /// The cap starts to shrink
        #[serde(serialize_with = "as_percent")]
        pub from: f64 = percent(0.0..=99.0), required r#"from = "70%""#;
        /// It is at its least
        #[serde(serialize_with = "as_percent")]
        pub to: f64 = percent(0.1..=100.0), read_as percent(from + 0.1..=100.0),
            required r#"to = "95%""#;
    }
}

settings! {
    #[derive(Clone, Copy, Debug, PartialEq, Serialize)]
    pub struct BreakerRule, fn read(node) {
        /// Opens at this share of errors
        #[serde(serialize_with = "as_percent")]
        pub error_rate: Option<f64> = percent(0.1..=100.0);
        /// Among at least this many; default 10
        pub min_calls: u64 = whole(1..=MOST), default 10;
        /// Errors and growth are counted over this; default 30s
        #[serde(serialize_with = "as_written")]
        pub window: Duration = duration(), default Duration::from_secs(30);
        // The growth is measured in percentage points of KV use or of GPU memory.
        /// An early sign
        #[serde(serialize_with = "as_percent")]
        pub memory_growth: Option<f64> = percent(0.1..=100.0);
        /// An early sign
        pub queue_depth: Option<u64> = whole(1..=MOST);
        /// An early sign
        #[serde(serialize_with = "as_written")]
        pub ttft: Option<Duration> = duration();
        /// How long two early signs must last; default 5s
        #[serde(serialize_with = "as_written")]
        pub hold: Duration = duration(), default Duration::from_secs(5);
        /// Default 10s
        #[serde(serialize_with = "as_written")]
        pub open_for: Duration = duration(), default Duration::from_secs(10);
    }
    check require_signs;
}

impl Default for GatewayRule {
    fn default() -> Self {
        let empty = Node::empty_table("gateway", &Origin::flag("the defaults"));
        Self::read(&empty).expect("no key of the gateway is required")
    }
}

impl GatewayRule {
    pub fn steers_by_queue_wait(&self) -> bool {
        self.aimd.is_some_and(|aimd| aimd.signal == Signal::QueueWait)
    }

    /// Says whether the gateway takes a late first token for a sign of trouble.
    pub fn watches_first_tokens(&self) -> bool {
        self.aimd.is_some_and(|aimd| aimd.signal == Signal::Ttft)
            || self.pressure.is_some_and(|pressure| pressure.stall.is_some())
            || self.breaker.is_some_and(|breaker| breaker.ttft.is_some())
    }

    /// Refuses a key that could never act, because a run would still credit it as a cure.
    fn refuse_idle_keys(&self, table: &Node) -> Result<()> {
        let makes_a_queue = self.max_in_flight.is_some()
            || self.max_in_flight_tokens.is_some()
            || self.aimd.is_some()
            || self.token_rate.is_some();
        let queue_keys = [
            ("max_queue", self.max_queue.is_some()),
            ("max_queue_tokens", self.max_queue_tokens.is_some()),
            ("max_queue_wait", self.max_queue_wait.is_some()),
            ("drop_late", self.drop_late),
            ("order", self.order != Order::Fifo),
            ("backpressure", !self.backpressure.is_empty()),
        ];
        let idle = queue_keys.map(|(key, is_set)| (key, is_set && !makes_a_queue));
        let pressure = ("pressure", self.pressure.is_some() && self.max_in_flight.is_none());
        let first_idle = idle.into_iter().chain([pressure]).find(|&(_, is_idle)| is_idle);
        if let Some(node) = first_idle.and_then(|(key, _)| table.find(key)) {
            return Err(node
                .error(format!(
                    "`{}` has no effect, as nothing limits the work in flight",
                    node.key
                ))
                .help("add max_in_flight, such as the server's slots"));
        }
        let leaves_no_slot = self.headroom > 0 && self.max_in_flight <= Some(self.headroom);
        match table.find("headroom").filter(|_| leaves_no_slot) {
            Some(node) => Err(node.must_be("less than `max_in_flight`").help("set both")),
            None => Ok(()),
        }
    }
}

impl Cancel {
    fn shape() -> Shape<Self> {
        let named = choice(&[Self::After(Duration::ZERO), Self::Never]);
        let either = named.or(duration_or_zero().map(Self::After));
        either.deferred().then(|cancel, node| {
            cancel.map_err(|_| node.must_be(r#""immediate", "never", or a grace such as "10s""#))
        })
    }
}

impl Serialize for Cancel {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Never => serializer.serialize_str("never"),
            Self::After(Duration::ZERO) => serializer.serialize_str("immediate"),
            Self::After(grace) => serializer.serialize_str(&written(grace)),
        }
    }
}

/// The gateway's layer takes the keys of a client's, less what `read_own_retry` refuses.
fn own_retry() -> Shape<RetryRule> {
    let mut schema = RetryRule::schema();
    let keys = &mut schema["properties"];
    keys["on_timeout"]["enum"] = json!([OnTimeout::Cancel]);
    keys["streams"]["enum"] =
        json!([Streams::UntilFirstToken, Streams::UntilHeaders, Streams::Never]);
    for key in ["preset", "connect_timeout", "on_disconnect"] {
        keys.as_object_mut().and_then(|keys| keys.shift_remove(key));
    }
    Shape::new(schema, read_own_retry)
}

fn read_own_retry(node: &Node) -> Result<RetryRule> {
    // The timeout ends an execution that nobody waits for and that the server never ends.
    let timeout = Duration::from_secs(3600);
    let defaults = LayerDefaults { name: "gateway", timeout, streams: Streams::UntilFirstToken };
    let rule = RetryRule::read(node, &defaults)?;
    let impossible = [
        ("preset", node.find("preset").is_some(), "presets are for client layers"),
        (
            "connect_timeout",
            node.find("connect_timeout").is_some(),
            "`connect_timeout` is for client layers; the gateway's `header_timeout` covers connecting",
        ),
        (
            "on_disconnect",
            node.find("on_disconnect").is_some(),
            "the gateway's `cancel` says what it does when its caller leaves",
        ),
        ("on_timeout", rule.on_timeout == OnTimeout::Abandon, "the gateway always hangs up"),
        (
            "streams",
            rule.streams == Streams::Always,
            "a token that was passed on cannot be taken back",
        ),
    ];
    match impossible.into_iter().find(|&(_, is_set, _)| is_set) {
        Some((key, _, why)) => {
            Err(node.find(key).unwrap_or(node).error(why).help(format!("remove `{key}`")))
        }
        None => Ok(rule),
    }
}

impl AimdRule {
    /// The limit stays above `headroom`, or best-effort work could never start and raise it.
    fn shape(headroom: u64) -> Shape<Self> {
        Shape::new(Self::schema(), move |node| Self::read(node, headroom + 1))
    }
}

fn require_pressure(rule: &PressureRule, node: &Node) -> Result<()> {
    if (rule.kv_use, rule.gpu_memory, rule.stall) == (None, None, None) {
        return Err(node.error("this names no pressure").help("add kv_use, gpu_memory or stall"));
    }
    Ok(())
}

fn require_signs(rule: &BreakerRule, node: &Node) -> Result<()> {
    let signs = [rule.memory_growth.is_some(), rule.queue_depth.is_some(), rule.ttft.is_some()];
    match signs.iter().filter(|&&is_set| is_set).count() {
        0 if rule.error_rate.is_some() => Ok(()),
        0 | 1 => Err(node
            .error("this breaker has no error rate, or only one early sign")
            .help("give error_rate, or two or three of memory_growth, queue_depth and ttft")),
        _ => Ok(()),
    }
}
