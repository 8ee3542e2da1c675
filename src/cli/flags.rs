//! Flags that stand for a workload's keys. They pass through the same checks as a file.

use clap::Args;
use serde_json::{Number, Value};

use crate::error::{Error, Result};
use crate::input::{Item, Node, Origin};

#[derive(Args)]
#[command(next_help_heading = "Server")]
pub struct ServerFlags {
    /// The model to ask for [default: the only one served]
    #[arg(long, short, value_name = "NAME")]
    pub model: Option<String>,
    /// vllm, llamacpp, ollama, sglang or openai [default: detected]
    #[arg(long)]
    pub kind: Option<String>,
    /// The environment variable that holds the API key
    #[arg(long, value_name = "VARIABLE")]
    pub api_key_env: Option<String>,
    /// A further header, as 'Name: value'; the value is kept secret
    #[arg(long, short = 'H')]
    pub header: Vec<String>,
    /// PEM file of the authority that signed an https server's certificate
    #[arg(long, value_name = "FILE")]
    pub ca_file: Option<String>,
    /// The weights to hash, where the server knows them under another path
    #[arg(long, value_name = "PATH")]
    pub weights: Option<String>,
}

/// What `pin` and `run` have in common.
#[derive(Args)]
pub struct TargetFlags {
    /// The server's address
    #[arg(long, short, visible_alias = "base-url")]
    pub url: Option<String>,
    /// A further server of the same model; repeat it for several
    #[arg(long, value_name = "URL")]
    replica: Vec<String>,
    /// What the servers cost for an hour, for the cost of a million tokens
    #[arg(long, value_name = "PRICE")]
    price_per_hour: Option<String>,
    /// Your own proxy, which the load goes through; pins and metrics still come from --url
    #[arg(long, value_name = "URL")]
    via: Option<String>,
    /// The folder of a gateway that records between that proxy and the server
    #[arg(long, value_name = "DIR")]
    recording: Option<String>,
    /// The pin file, in place of the workload's
    #[arg(long, value_name = "FILE")]
    pin: Option<String>,
    #[command(flatten)]
    server: ServerFlags,
    /// The most tokens in an answer [default: 256]
    #[arg(long, value_name = "N", visible_alias = "osl", help_heading = "Sampling")]
    max_tokens: Option<String>,
    /// [default: 0]
    #[arg(long, value_name = "T", help_heading = "Sampling")]
    temperature: Option<String>,
    /// Generate max-tokens even after the model would stop
    #[arg(long, help_heading = "Sampling")]
    ignore_eos: bool,
    /// Ask for whole answers; they have no TTFT
    #[arg(long, help_heading = "Sampling")]
    no_stream: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Prompts")]
pub struct PromptFlags {
    /// JSON Lines, JSON, CSV or text, plain or gzipped [default: the built-in set]
    #[arg(long, value_name = "FILE", visible_aliases = ["dataset-path", "input-file"])]
    prompts: Option<String>,
    /// The field or column that holds the prompts [default: recognised by its name]
    #[arg(long, value_name = "NAME")]
    column: Option<String>,
    /// Made-up prompts of this many tokens, in place of a file
    #[arg(long, value_name = "N", visible_alias = "input-tokens", conflicts_with_all = ["prompts", "column"])]
    isl: Option<String>,
    /// chat, completions, responses, messages, embeddings or rerank [default: chat]
    #[arg(long, value_name = "API")]
    endpoint: Option<String>,
    /// For embeddings, the prompts in one call; for rerank, the prompts that are its documents
    #[arg(long, value_name = "N")]
    batch: Option<String>,
    /// The fields of a record to obey: any of model, max_tokens and images
    #[arg(long, value_name = "FIELDS", value_delimiter = ',')]
    own_fields: Vec<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Traffic")]
pub struct TrafficFlags {
    /// fresh defeats the prompt cache; cached lets it hit [default: fresh]
    #[arg(long, value_name = "HOW")]
    reuse: Option<String>,
    /// A call is timely if it completes within this time
    #[arg(long, value_name = "TIME")]
    deadline: Option<String>,
    /// How long to wait for open calls after the last arrival [default: 10m]
    #[arg(long, value_name = "TIME")]
    drain: Option<String>,
    /// Multiply the times of the workload and the policy, to run a long storm short
    #[arg(long, value_name = "X", conflicts_with = "like")]
    time_scale: Option<String>,
    /// The duration of the workload's last phase, before the time scale
    #[arg(long, value_name = "TIME", conflicts_with = "like")]
    last_phase: Option<String>,
    /// Start a storm with its backlog built, and stop as soon as its verdict is settled
    #[arg(long, conflicts_with = "like")]
    quick: bool,
    /// [default: 0]
    #[arg(long, value_name = "N", visible_alias = "random-seed", conflicts_with = "like")]
    seed: Option<String>,
    /// Cold repeats [default: 1]
    #[arg(long, value_name = "N", conflicts_with = "like")]
    cold: Option<String>,
    /// Warm repeats [default: 3]
    #[arg(long, value_name = "N", conflicts_with = "like")]
    warm: Option<String>,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Load, without a workload file")]
#[group(conflicts_with_all = ["workloads", "like"])]
pub struct LoadFlags {
    /// Calls a second; inf sends them all at once
    #[arg(long, value_name = "R", visible_alias = "request-rate")]
    rate: Option<String>,
    /// A share of the measured capacity, such as 60%
    #[arg(long, value_name = "SHARE")]
    load: Option<String>,
    /// This many calls at once
    #[arg(long, value_name = "N")]
    burst: Option<String>,
    /// Calls in flight: alone a closed loop, beside a rate a cap [default: 1, if no load is given]
    #[arg(long, value_name = "N", visible_alias = "max-concurrency")]
    concurrency: Option<String>,
    /// Calls in each repeat
    #[arg(long, value_name = "N", visible_aliases = ["num-prompts", "request-count"])]
    calls: Option<String>,
    /// The length of each repeat [default: 30s]
    #[arg(long, value_name = "TIME", visible_alias = "benchmark-duration")]
    duration: Option<String>,
    /// poisson or even [default: poisson]
    #[arg(long, value_name = "HOW", visible_alias = "arrival-pattern")]
    arrivals: Option<String>,
    /// The shape of gamma-distributed gaps: 1 is Poisson, and less is burstier
    #[arg(long, value_name = "SHAPE")]
    burstiness: Option<String>,
    /// Replay a trace file or a recorded run; another load comes on top of it
    #[arg(long, value_name = "FILE")]
    trace: Option<String>,
    /// How many times faster the trace plays [default: 1]
    #[arg(long, value_name = "X")]
    speed: Option<String>,
}

/// Sets the key at a dotted `path`, if its flag was given.
pub fn set(tree: &mut Node, path: &str, flag: &str, value: Option<Value>) {
    let mut keys: Vec<&str> = path.split('.').collect();
    if let Some((key, value)) = keys.pop().zip(value) {
        tree.put(&keys, Node::from_json(key, &value, &Origin::flag(flag)));
    }
}

pub fn text(flag: &Option<String>) -> Option<Value> {
    flag.as_deref().map(Value::from)
}

/// Parses a flag as a number. Anything else stays text, for the workload's reader to reject.
pub fn number(flag: &Option<String>) -> Option<Value> {
    let text = flag.as_deref()?;
    let number = text.parse::<Number>().ok().or_else(|| Number::from_f64(text.parse().ok()?));
    Some(number.map_or(text.into(), Value::Number))
}

/// Reads a bare number as seconds, as other tools' flags do.
pub fn time(flag: &Option<String>) -> Option<Value> {
    flag.as_ref().map(|text| {
        if text.parse::<f64>().is_ok() { format!("{text}s") } else { text.clone() }.into()
    })
}

impl ServerFlags {
    pub fn apply(&self, tree: &mut Node) -> Result<()> {
        set(tree, "server.model", "--model", text(&self.model));
        set(tree, "server.kind", "--kind", text(&self.kind));
        set(tree, "server.api_key_env", "--api-key-env", text(&self.api_key_env));
        set(tree, "server.ca_file", "--ca-file", text(&self.ca_file));
        set(tree, "server.weights", "--weights", text(&self.weights));
        for header in &self.header {
            let (name, value) = header.split_once([':', '=']).ok_or_else(|| {
                Error::input("this header has no colon")
                    .at("--header")
                    .help("write it as 'Name: value'")
            })?;
            let name = name.trim().to_lowercase();
            let header = Node::from_json(&name, &value.trim().into(), &Origin::flag("--header"));
            tree.put(&["server", "headers"], header);
        }
        Ok(())
    }
}

impl TargetFlags {
    pub fn apply(&self, tree: &mut Node) -> Result<()> {
        set(tree, "server.url", "--url", text(&self.url));
        set(
            tree,
            "server.replicas",
            "--replica",
            (!self.replica.is_empty()).then(|| self.replica.clone().into()),
        );
        set(tree, "price_per_hour", "--price-per-hour", number(&self.price_per_hour));
        set(tree, "server.via", "--via", text(&self.via));
        set(tree, "server.recording", "--recording", text(&self.recording));
        set(tree, "pin", "--pin", text(&self.pin));
        set(tree, "sampling.max_tokens", "--max-tokens", number(&self.max_tokens));
        set(tree, "sampling.temperature", "--temperature", number(&self.temperature));
        set(tree, "sampling.ignore_eos", "--ignore-eos", self.ignore_eos.then_some(true.into()));
        set(tree, "sampling.stream", "--no-stream", self.no_stream.then_some(false.into()));
        self.server.apply(tree)
    }
}

impl PromptFlags {
    pub fn apply(&self, tree: &mut Node) {
        if self.prompts.is_some() || self.isl.is_some() {
            ["synthetic", "column", "file"]
                .into_iter()
                .for_each(|key| drop(tree.take(&format!("prompts.{key}"))));
        }
        set(tree, "prompts.file", "--prompts", text(&self.prompts));
        set(tree, "prompts.column", "--column", text(&self.column));
        set(tree, "prompts.synthetic.tokens", "--isl", number(&self.isl));
        set(tree, "prompts.endpoint", "--endpoint", text(&self.endpoint));
        set(tree, "prompts.batch", "--batch", number(&self.batch));
        set(
            tree,
            "prompts.own_fields",
            "--own-fields",
            (!self.own_fields.is_empty()).then(|| self.own_fields.clone().into()),
        );
    }
}

impl TrafficFlags {
    pub fn apply(&self, tree: &mut Node) {
        set(tree, "time_scale", "--time-scale", number(&self.time_scale));
        if let Some(duration) = time(&self.last_phase)
            && let Some(mut phases) = tree.take("phase")
        {
            if let Item::List(all) = &mut phases.item
                && let Some(last) = all.last_mut()
            {
                last.take("calls");
                set(last, "duration", "--last-phase", Some(duration));
            }
            tree.put(&[], phases);
        }
        set(tree, "quick", "--quick", self.quick.then_some(true.into()));
        set(tree, "prompts.reuse", "--reuse", text(&self.reuse));
        set(tree, "deadline", "--deadline", time(&self.deadline));
        set(tree, "drain", "--drain", time(&self.drain));
        set(tree, "seed", "--seed", number(&self.seed));
        set(tree, "repeats.cold", "--cold", number(&self.cold));
        set(tree, "repeats.warm", "--warm", number(&self.warm));
    }
}

impl LoadFlags {
    /// Builds a workload of one phase, to which the other flags add the server.
    pub fn workload(&self) -> Node {
        let origin = Origin::flag("the command line");
        let mut phase = Node::empty_table("phase", &origin);
        // In vLLM's benchmark an infinite rate means a burst, or with a cap a closed loop.
        let is_unpaced = self.rate.as_deref().is_some_and(|rate| rate.parse() == Ok(f64::INFINITY));
        let is_burst = is_unpaced && self.concurrency.is_none() && self.calls.is_some();
        let arrivals = self.arrivals.as_deref();
        let arrivals = arrivals.map(|name| if name == "constant" { "even" } else { name }.into());

        set(&mut phase, "name", "", Some("load".into()));
        set(&mut phase, "rate", "--rate", number(&self.rate).filter(|_| !is_unpaced));
        set(&mut phase, "load", "--load", text(&self.load));
        set(&mut phase, "burst", "--burst", number(&self.burst));
        set(&mut phase, if is_burst { "burst" } else { "calls" }, "--calls", number(&self.calls));
        set(&mut phase, "concurrency", "--concurrency", number(&self.concurrency));
        set(&mut phase, "duration", "--duration", time(&self.duration));
        set(&mut phase, "arrivals", "--arrivals", arrivals);
        set(&mut phase, "burstiness", "--burstiness", number(&self.burstiness));
        set(&mut phase, "trace", "--trace", text(&self.trace));
        set(&mut phase, "speed", "--speed", number(&self.speed));
        let are_unset = |flags: &[&Option<String>]| flags.iter().all(|flag| flag.is_none());
        if are_unset(&[&self.rate, &self.load, &self.burst, &self.concurrency, &self.trace]) {
            set(&mut phase, "concurrency", "", Some(1.into()));
        }
        if are_unset(&[&self.duration, &self.calls, &self.burst, &self.trace]) {
            set(&mut phase, "duration", "", Some("30s".into()));
        }

        let mut tree = Node::empty_table("", &origin);
        set(&mut tree, "prompts.builtin", "--prompts", self.trace.is_none().then_some(true.into()));
        tree.put(&[], Node { key: "phase".to_owned(), item: Item::List(vec![phase]), origin });
        tree
    }
}
