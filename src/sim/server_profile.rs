//! The settings of a simulated server, as `--simulate` reads them.

use std::path::Path;
use std::time::Duration;

use serde::Serialize;
use serde_json::json;

use super::{Fitted, PromptTokens, ShortAnswers};
use crate::config::{Fault, Shipped, require_replicas};
use crate::error::{Error, Result};
use crate::input::shape::*;
use crate::input::{Node, Origin, as_written, settings};
use crate::terms::{AbandonedQueued, AbandonedRunning, Handling, HeadersSent, ServerKind};

const KINDS: [ServerKind; 3] = [ServerKind::Vllm, ServerKind::LlamaCpp, ServerKind::Ollama];
const MOST: u64 = 1_000_000_000;

settings! {
    /// The defaults are round figures for a 7B model on an 80 GB GPU. They are fitted to nothing.
    #[derive(Clone, Serialize)]
    pub struct ServerProfile, fn read(node) {
        /// The server whose KV cache is simulated, and whose defaults the other keys have
        pub kind: ServerKind = choice(&KINDS), required r#"kind = "vllm""#;
        /// The most requests that run at once, over all engines
        pub slots: u64 = whole(1..=MOST), default kind.simulated().slots;
        /// The data-parallel engines, which each have the speeds and the batches below
        pub engines: u64 = whole(1..=ServerProfile::MOST_ENGINES),
            read_as whole(1..=ServerProfile::MOST_ENGINES.min(slots)), default 1;
        /// The time that a request spends outside the engine: network, templating and tokenising
        #[serde(serialize_with = "as_written")]
        pub delay: Duration = duration_or_zero(), default Duration::ZERO;
        /// What every batch costs, whatever is in it
        #[serde(serialize_with = "as_written")]
        pub step: Duration = duration(), default Duration::from_millis(8);
        /// Prompt tokens a second over all slots, on top of the steps
        pub prefill_tokens_per_s: f64 = number(1.0..=1e12), default 30_000.0;
        /// Output tokens a second over all slots, on top of the steps
        pub decode_tokens_per_s: f64 = number(1.0..=1e12), default 10_000.0;
        /// The length of context at which a prompt token costs twice what the first does
        pub prefill_doubles_at: Option<f64> = number(1.0..=1e12);
        /// The length of context at which an output token costs twice what the first does
        pub decode_doubles_at: Option<f64> = number(1.0..=1e12);
        /// The number of waiting requests at which a batch takes twice as long as with none
        pub queue_doubles_at: Option<f64> = number(1.0..=1e12);
        /// The most tokens in one batch
        pub batch_tokens: u64 = whole(1..=MOST), default kind.simulated().batch_tokens;
        /// The tokens that the KV cache holds, over all engines
        pub kv_tokens: u64 = whole(1..=MOST), default ServerProfile::USUAL_KV_TOKENS;
        /// The KV cache is handed out and reused in blocks of this many tokens
        pub block_tokens: u64 = whole(1..=MOST), default kind.simulated().block_tokens;
        /// The tokens of earlier prompts that are kept in RAM, beside the KV cache
        pub ram_cache_tokens: u64 = whole(0..=MOST), default kind.simulated().ram_cache_tokens;
        /// Whether a prefix that was seen before is served from the cache
        pub prefix_cache: bool = switch(), default true;
        /// The most requests that run and wait together; further ones are answered 503
        pub max_requests: Option<u64> = whole(1..=MOST);
        /// When a stream's headers are sent
        pub headers: HeadersSent = choice(&HeadersSent::ALL), default kind.simulated().headers;
        /// What becomes of a waiting request whose client hangs up
        pub abandoned_queued: AbandonedQueued = choice(&AbandonedQueued::ALL),
            default kind.simulated().abandoned_queued;
        /// What becomes of a running request whose client hangs up
        pub abandoned_running: AbandonedRunning = choice(&AbandonedRunning::ALL),
            default kind.simulated().abandoned_running;
        /// How long the model takes to load
        #[serde(serialize_with = "as_written")]
        pub load_time: Duration = duration_or_zero(), default Duration::from_secs(30);
        /// The models that fit at once. Any other must replace one, which takes load_time
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max_models: Option<u64> = whole(1..=1000);
        /// The GPU's memory
        pub gpu_mib: f64 = number(1.0..=1e12), default 81_920.0;
        /// The part of the GPU's memory that the weights take
        pub weights_mib: f64 = number(0.0..=1e12), read_as number(0.0..=gpu_mib),
            default gpu_mib / 5.0;
        /// The stretches in which the server fails
        let fault = list(Shape::new(Fault::schema(), Fault::read)), default Vec::new();
        /// How the server counts the tokens of a written prompt
        pub prompt_tokens: Option<PromptTokens> =
            Shape::new(PromptTokens::schema(), PromptTokens::read);
        /// The answers that end before max_tokens
        pub short_answers: Option<ShortAnswers> =
            Shape::new(ShortAnswers::schema(), ShortAnswers::read);
        /// The run that these settings were fitted to
        pub fitted: Option<Fitted> = Shape::new(Fitted::schema(), Fitted::read);
        /// The version of the file's format
        let format = format_version();
    }
    derived {
        #[serde(rename = "fault")]
        pub faults: Vec<Fault> = fault;
    }
    check Self::refuse_replicas;
}

impl ServerProfile {
    /// No size in a server file is larger.
    pub const LARGEST: u64 = MOST;
    pub const MOST_ENGINES: u64 = 1024;
    pub const USUAL_KV_TOKENS: u64 = 1_000_000;

    /// The file describes one server, so a fault of a further replica belongs in the workload.
    fn refuse_replicas(&self, node: &Node) -> Result<()> {
        require_replicas(&self.faults, 1, &node.section("fault").origin)
    }

    /// Reads the file at `path`, or else takes the defaults of the kind of that name.
    pub fn load(path: &Path) -> Result<Self> {
        if path.is_file() {
            return Self::read(&Node::load(path)?);
        }
        let name = path.to_string_lossy();
        if let Some(shipped) = Shipped::Server.settings_in_place_of(path, &name) {
            return Self::read(&shipped?);
        }
        Self::named(&name).map_err(|_| {
            Error::input(format!("there is no server file {name}"))
                .at("--simulate")
                .help("give a file, or vllm, llamacpp or ollama")
        })
    }

    /// Returns the defaults of a kind, which is given as a `ServerKind` or by its name.
    pub fn named(kind: impl Serialize) -> Result<Self> {
        Self::read(&Node::from_json("", &json!({ "kind": kind }), &Origin::flag("--simulate")))
    }

    /// Returns the same server, with everything taking `factor` times as long. It has no range.
    pub fn slowed(&self, factor: f64) -> Self {
        Self {
            delay: self.delay.mul_f64(factor),
            step: self.step.mul_f64(factor),
            prefill_tokens_per_s: self.prefill_tokens_per_s / factor,
            decode_tokens_per_s: self.decode_tokens_per_s / factor,
            fitted: self.fitted.clone().map(|fitted| Fitted { slowness: None, ..fitted }),
            ..self.clone()
        }
    }

    /// Returns the least and the most that the real server may take, as multiples of these times.
    pub fn slowness_range(&self) -> Option<[f64; 2]> {
        self.fitted.as_ref()?.slowness
    }

    pub fn handling(&self) -> Handling {
        Handling {
            headers: Some(self.headers),
            abandoned_queued: Some(self.abandoned_queued),
            abandoned_running: Some(self.abandoned_running),
        }
    }

    pub(super) fn of_one_engine(&self) -> Self {
        let [slots, kv_tokens] = [self.slots, self.kv_tokens].map(|all| all.div_ceil(self.engines));
        Self { slots, kv_tokens, engines: 1, ..self.clone() }
    }

    /// Returns the time that `tokens` of a prompt add to a batch, after its first `held` tokens.
    pub(super) fn prefill_s(&self, held: u64, tokens: u64) -> f64 {
        let context = held as f64 + tokens as f64 / 2.0;
        let attention = self.prefill_doubles_at.map_or(0.0, |length| context / length);
        tokens as f64 * (1.0 + attention) / self.prefill_tokens_per_s
    }

    /// Returns the time that decoding adds to a batch, if the `requests` hold `context` together.
    pub(super) fn decode_s(&self, requests: u64, context: u64) -> f64 {
        let attention = self.decode_doubles_at.map_or(0.0, |length| context as f64 / length);
        (requests as f64 + attention) / self.decode_tokens_per_s
    }

    /// Returns how many times as long a batch takes beside a queue. llama.cpp wakes the thread of
    /// every waiting request for each token, and the wake-ups merge as they grow more frequent. So
    /// the cost grows more slowly than the queue, about as its square root.
    pub fn slowness_with(&self, waiting: usize) -> f64 {
        1.0 + self.queue_doubles_at.map_or(0.0, |length| (waiting as f64 / length).sqrt())
    }
}
