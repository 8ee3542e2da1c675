//! One retry layer's rule: what it retries, when it gives up waiting, and how long it pauses.

mod backoff;
mod presets;

use std::time::Duration;

use serde::{Serialize, Serializer};

pub use backoff::{Backoff, Jitter};
pub use presets::Preset;

use crate::error::Result;
use crate::input::shape::*;
use crate::input::{Node, Origin, as_written, or_never, scale_times, settings};
use crate::terms::{Ending, Hint, Progress};

const MOST_LAYERS: usize = 16;

settings! {
    #[derive(Clone, Debug, PartialEq, Serialize)]
    pub struct RetryRule, fn read(node, defaults: &LayerDefaults) {
        /// Retries are counted by it
        pub name: String = name(), default defaults.name.to_owned();
        // `presets::expand` has already added the preset's keys. Its name is not stored, so that a
        // stored run keeps the values that it had when a preset is corrected.
        /// The defaults of a real client
        #[serde(skip)]
        pub preset: Option<Preset> = choice(&Preset::ALL).map(Some),
            default Preset::with_layer(&name);
        /// The first included; default 1
        pub attempts: u32 = whole(1..=RetryRule::MOST_ATTEMPTS).map(|count| count as u32), default 1;
        /// For each attempt; default 10m
        #[serde(serialize_with = "or_never")]
        pub timeout: Option<Duration> = duration_or_never(), default Some(defaults.timeout);
        /// Until the connection to the server is made
        #[serde(serialize_with = "as_written", skip_serializing_if = "Option::is_none")]
        pub connect_timeout: Option<Duration> = duration_or_never(), default None;
        /// Until the headers of a 200
        #[serde(serialize_with = "as_written")]
        pub header_timeout: Option<Duration> = duration_or_never(), default None;
        // The first silence is counted from the attempt's start.
        /// Between bytes
        #[serde(serialize_with = "as_written")]
        pub idle_timeout: Option<Duration> = duration_or_never(), default None;
        /// Over all attempts and their backoff
        #[serde(serialize_with = "as_written")]
        pub total_timeout: Option<Duration> = duration_or_never(), default None;
        /// Whether the inner layers stop too; default cancel
        pub on_timeout: OnTimeout = choice(&[OnTimeout::Cancel, OnTimeout::Abandon]),
            default OnTimeout::Cancel;
        /// What this layer does when the one above hangs up; default cancel
        #[serde(skip_serializing_if = "OnDisconnect::is_default")]
        pub on_disconnect: OnDisconnect = choice(&OnDisconnect::ALL),
            default OnDisconnect::default();
        /// The wait before a retry
        pub backoff: Option<Backoff> = Shape::new(Backoff::schema(), Backoff::read);
        /// The first attempt waits for up to this long
        #[serde(serialize_with = "as_written")]
        pub startup_jitter: Option<Duration> = duration_or_zero();
        /// The failures that are retried
        pub retry_on: Vec<Trigger> = list(Trigger::shape()), default Trigger::USUAL.to_vec();
        // This time is counted from the first attempt's start.
        /// A later failure is not retried
        #[serde(serialize_with = "as_written")]
        pub retry_within: Option<Duration> = duration_or_never(), default None;
        /// How far a stream may come and be retried
        pub streams: Streams = choice(&Streams::ALL), default defaults.streams;
        /// Whether and how Retry-After is obeyed
        #[serde(serialize_with = "or_false")]
        pub retry_after: Option<HintRule> = HintRule::shape(), default Some(HintRule::default());
        /// Obey x-should-retry
        pub should_retry_header: bool = switch(), default false;
        /// Pass timeouts up as 504, and lost connections as 502
        pub proxy: bool = switch(), default false;
        /// Limits retries over all calls
        pub budget: Option<BudgetRule> = Shape::new(BudgetRule::schema(), BudgetRule::read);
        /// The most retries that may wait for an answer at once, over all calls
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max_concurrent_retries: Option<u64> = whole_or_unlimited(), default None;
        /// False for a layer that is someone else's
        pub controlled: bool = switch(), default true;
    }
}

/// The defaults in which the gateway's layer differs from a client's.
pub struct LayerDefaults<'a> {
    pub name: &'a str,
    pub timeout: Duration,
    pub streams: Streams,
}

const CLIENT: LayerDefaults =
    LayerDefaults { name: "client", timeout: RetryRule::DEFAULT_TIMEOUT, streams: Streams::Always };

/// Client layers, outermost first, each with its place. A layer with no name is named after `stem`.
pub fn layers(stem: &str) -> Shape<Vec<(RetryRule, Origin)>> {
    let stem = stem.to_owned();
    let written = list(Shape::new(RetryRule::schema(), presets::expand));
    written.stating("maxItems", MOST_LAYERS).then(move |expanded, list| {
        let nodes = expanded.concat();
        if nodes.len() > MOST_LAYERS {
            return Err(list.must_be(format_args!("a list of at most {MOST_LAYERS} layers")));
        }
        let read = |(number, node): (u32, &Node)| {
            let name = if nodes.len() == 1 { stem.clone() } else { format!("{stem}-{number}") };
            let rule = RetryRule::read(node, &LayerDefaults { name: &name, ..CLIENT })?;
            Ok((rule, node.origin.clone()))
        };
        (1..).zip(&nodes).map(read).collect()
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum OnTimeout {
    Cancel,
    /// The inner layers carry on unaware.
    Abandon,
}

/// What a layer does with a call whose caller has hung up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum OnDisconnect {
    #[default]
    Cancel,
    /// The layer goes on with the call, its own retries included.
    Continue,
    /// The layer cancels a streamed call, and goes on with any other.
    ContinueUnstreamed,
}

impl OnDisconnect {
    const ALL: [Self; 3] = [Self::Cancel, Self::Continue, Self::ContinueUnstreamed];

    fn is_default(&self) -> bool {
        *self == Self::default()
    }

    pub fn continues(self, streams: bool) -> bool {
        self == Self::Continue || (self == Self::ContinueUnstreamed && !streams)
    }
}

/// `"unlimited"` lets a layer lift the limit that its preset has.
fn whole_or_unlimited() -> Shape<Option<u64>> {
    whole(0..=1_000_000)
        .map(Some)
        .or(choice(&["unlimited"]).map(|_| None))
        .help(r#"or "unlimited""#)
}

/// How far a streamed call may have come, and still be retried.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Streams {
    Always,
    UntilFirstToken,
    UntilHeaders,
    Never,
}

impl Streams {
    const ALL: [Self; 4] = [Self::Always, Self::UntilFirstToken, Self::UntilHeaders, Self::Never];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Trigger {
    Timeout,
    Connection,
    BrokenStream,
    #[serde(rename = "4xx")]
    AnyClientError,
    #[serde(rename = "5xx")]
    AnyServerError,
    #[serde(untagged)]
    Status(u16),
}

settings! {
    /// How a layer treats Retry-After. Like the model SDKs, a layer adds no jitter to the hint.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
    pub struct HintRule, fn read(node) {
        /// The longest hint that is obeyed
        #[serde(serialize_with = "as_written")]
        pub max: Option<Duration> = duration();
        /// What a longer one does
        pub above_max: AboveMax = choice(&[AboveMax::Cap, AboveMax::Backoff, AboveMax::GiveUp]),
            default AboveMax::default();
        /// Whether 0 means at once
        pub obey_zero: bool = switch(), default false;
        /// The one status whose hints count
        pub only_on: Option<u16> = status();
    }
}

impl HintRule {
    /// `false` is read as `None`, which ignores hints.
    fn shape() -> Shape<Option<Self>> {
        let table = Shape::new(Self::schema(), Self::read).map(Some);
        switch().map(|obeys| obeys.then(Self::default)).or_table(table)
    }
}

fn status() -> Shape<u16> {
    whole(400..=599).map(|code| code as u16)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum AboveMax {
    #[default]
    Cap,
    Backoff,
    GiveUp,
}

impl Default for RetryRule {
    fn default() -> Self {
        let empty = Node::empty_table("retry", &Origin::flag("the defaults"));
        Self::read(&empty, &CLIENT).expect("no key of a layer is required")
    }
}

impl RetryRule {
    pub const MOST_ATTEMPTS: u64 = 1000;
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

    pub fn scaled(&self, scale: f64, origin: &Origin) -> Result<Self> {
        let scaled = scale_times(serde_json::json!(self), scale);
        Self::read(&Node::from_json("retry", &scaled, origin), &CLIENT)
    }

    pub fn most_attempts(&self, streams: bool) -> u64 {
        if streams && self.streams == Streams::Never { 1 } else { self.attempts.into() }
    }

    /// How long this layer waits for a server that says nothing.
    pub fn patience(&self) -> Option<Duration> {
        let all = [self.timeout, self.header_timeout, self.idle_timeout, self.total_timeout];
        all.into_iter().flatten().min()
    }

    pub fn can_retry_stream(&self, seen: Option<Progress>) -> bool {
        match self.streams {
            Streams::Always => true,
            Streams::UntilFirstToken => seen < Some(Progress::FirstToken),
            Streams::UntilHeaders => seen.is_none(),
            Streams::Never => false,
        }
    }

    /// Says whether the layer above hears of `seen`. A layer that may yet retry passes nothing on.
    pub fn passes_on(&self, seen: Option<Progress>) -> bool {
        seen >= Some(if self.streams == Streams::UntilFirstToken {
            Progress::FirstToken
        } else {
            Progress::Bytes
        })
    }

    pub fn is_retryable(&self, ending: Ending) -> bool {
        match ending {
            Ending::Status { hint, .. }
                if self.should_retry_header && hint.should_retry.is_some() =>
            {
                hint.should_retry == Some(true)
            }
            _ => self.retry_on.iter().any(|trigger| trigger.matches(ending)),
        }
    }

    /// Returns the server's hint where it counts, or else `backoff`. `None` means giving up.
    pub fn wait(&self, ending: Ending, backoff: Duration) -> Option<Duration> {
        let (Ending::Status { code, hint }, Some(rule)) = (ending, self.retry_after) else {
            return Some(backoff);
        };
        let counts = |wait: &Duration| {
            (rule.obey_zero || !wait.is_zero()) && rule.only_on.is_none_or(|only| only == code)
        };
        let Some(hint) = hint.retry_after.filter(counts) else { return Some(backoff) };
        match (rule.max.filter(|&max| hint > max), rule.above_max) {
            (None, _) => Some(hint),
            (Some(max), AboveMax::Cap) => Some(max),
            (Some(_), AboveMax::Backoff) => Some(backoff.min(hint)),
            (Some(_), AboveMax::GiveUp) => None,
        }
    }
}

impl Trigger {
    const USUAL: [Self; 6] = [
        Self::Timeout,
        Self::Connection,
        Self::BrokenStream,
        Self::Status(408),
        Self::Status(429),
        Self::AnyServerError,
    ];

    fn shape() -> Shape<Self> {
        use Trigger::{AnyClientError, AnyServerError, BrokenStream, Connection, Timeout};
        choice(&[Timeout, Connection, BrokenStream, AnyClientError, AnyServerError])
            .or(status().map(Self::Status))
            .help(r#"or a status; for example, retry_on = ["timeout", 429, 503]"#)
    }

    pub fn covers_status(self, code: u16) -> bool {
        self.matches(Ending::Status { code, hint: Hint::default() })
    }

    fn matches(self, ending: Ending) -> bool {
        match (self, ending) {
            (Self::Timeout, Ending::TimedOut)
            | (Self::Connection, Ending::ConnectionFailed)
            | (Self::BrokenStream, Ending::BrokenStream | Ending::ErrorEvent)
            | (Self::AnyClientError, Ending::Status { code: 400..500, .. })
            | (Self::AnyServerError, Ending::Status { code: 500.., .. }) => true,
            (Self::Status(wanted), Ending::Status { code, .. }) => code == wanted,
            _ => false,
        }
    }
}

fn or_false<S: Serializer>(rule: &Option<HintRule>, serializer: S) -> Result<S::Ok, S::Error> {
    match rule {
        Some(rule) => rule.serialize(serializer),
        None => serializer.serialize_bool(false),
    }
}

settings! {
    #[derive(Clone, Copy, Debug, PartialEq, Serialize)]
    pub struct BudgetRule, fn read(node) {
        /// Retries for each first attempt
        pub ratio: f64 = number(0.0..=1000.0), required "ratio = 0.1";
        /// Retries that are free; default 0
        pub reserve: u64 = whole(0..=1_000_000), default 0;
        // A window keeps a calm day from saving up retries for a storm.
        /// How long attempts count; by default for good
        #[serde(serialize_with = "as_written")]
        pub window: Option<Duration> = duration();
    }
}
