//! Translates a tested policy into settings for the programs that its layers stand for.

mod changes;
mod clients;
mod envoy;
mod gaps;
mod haproxy;
mod litellm;
mod nginx;
mod servers;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::time::Duration;

use serde::Serialize;
use serde_json::json;

use crate::config::{Policy, Preset, RetryRule, Workload, toml_text};
use crate::console::{path_word, shell_word};
use crate::record::Capacity;
use crate::secrets::masked_url;
use crate::sim::ServerProfile;
use crate::units::counted;

/// The proposed policy is saved under this name, which the settings refer to.
pub const FILE: &str = "policy.toml";
/// This stands in for no timeout where a program must have one. It fits 32 bits of milliseconds.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 24 * 3600);
pub const GATEWAY: &str = "stormgauge gateway";
const OWN_CODE: &str = "your own code";
const COMMENT_WIDTH: usize = 96;

#[derive(Clone, Serialize)]
pub struct Setting {
    pub tool: &'static str,
    /// The settings are for this layer. The gateway and the server have none.
    pub layer: Option<String>,
    /// This text is ready to paste. It ends with the gaps, as comments.
    pub text: String,
    /// Each sentence names a part of the tested policy that the tool cannot express.
    pub gaps: Vec<String>,
    /// The layer differs from the one that the user has now.
    #[serde(skip)]
    pub is_changed: bool,
}

/// All that was tested together.
pub struct Stack<'a> {
    /// The policy must not have the time scale applied.
    pub policy: &'a Policy,
    /// This is the policy before the search changed it. It has the same layers.
    pub original: &'a Policy,
    pub workload: &'a Workload,
    pub server: &'a ServerProfile,
    pub capacity: Capacity,
    /// Where the policy is saved, and the workload that it was tested with.
    pub files: (&'a Path, Option<&'a Path>),
}

/// One layer in the terms of one program.
struct Translation {
    tool: &'static str,
    lines: Vec<String>,
    /// This is how the program behaves with these lines. Where it differs from the layer that was
    /// tested, there is a gap.
    behaviour: RetryRule,
    /// These are further gaps, which no key of a layer can show.
    gaps: Vec<String>,
    comment_mark: &'static str,
}

impl Translation {
    fn new(tool: &'static str, lines: Vec<String>, behaviour: RetryRule) -> Self {
        Self { tool, lines, behaviour, gaps: Vec::new(), comment_mark: "#" }
    }
}

impl Setting {
    fn new(tool: &'static str, mut lines: Vec<String>, gaps: Vec<String>, mark: &str) -> Self {
        lines.extend(gaps.iter().map(|gap| comment(mark, &format!("Not as tested: {gap}"))));
        Self { tool, layer: None, text: lines.join("\n"), gaps, is_changed: false }
    }
}

impl Stack<'_> {
    /// Returns the settings in the order in which a call meets them.
    pub fn settings(&self) -> Vec<Setting> {
        let layers = (0..self.policy.layers.len()).flat_map(|place| self.of_layer(place));
        layers.chain(self.gateway()).chain(servers::setting(self)).chain(self.unchanged()).collect()
    }

    fn of_layer(&self, place: usize) -> Vec<Setting> {
        let layer = &self.policy.layers[place];
        let inner = self.policy.layers.get(place + 1);
        let translations = match layer.preset {
            _ if !layer.controlled => Vec::new(),
            Some(Preset::PythonSdk) => vec![clients::openai_python(layer)],
            Some(Preset::NodeSdk) => vec![clients::openai_node(layer)],
            Some(Preset::LangChain) => vec![clients::langchain(layer)],
            Some(Preset::LlamaIndex) => vec![clients::llamaindex(layer, inner)],
            Some(Preset::VercelAi) => vec![clients::vercel_ai(layer)],
            Some(Preset::Tenacity) => vec![clients::tenacity(layer)],
            Some(Preset::Celery) => vec![clients::celery(layer)],
            Some(Preset::LiteLlm) => vec![litellm::translate(layer)],
            Some(Preset::Nginx) => vec![nginx::translate(layer, self.next_hop(place))],
            Some(Preset::Envoy) => vec![envoy::translate(layer)],
            Some(Preset::Anthropic) => vec![clients::anthropic_python(layer)],
            Some(Preset::PythonOllama) => vec![clients::ollama_python(layer)],
            Some(Preset::HaProxy) => vec![haproxy::translate(layer)],
            None if layer.proxy => {
                vec![nginx::translate(layer, self.next_hop(place)), envoy::translate(layer)]
            }
            None if self.may_be_the_sdk(place) => vec![clients::openai_python(layer)],
            None => vec![own_code(layer)],
        };
        let streams = self.workload.classes.iter().any(|class| class.streams);
        let change = changes::between(&self.original.layers[place], layer);
        let setting = |one: Translation| {
            let Translation { tool, mut lines, behaviour, gaps, comment_mark } = one;
            lines.splice(..0, change.iter().map(|words| comment(comment_mark, words)));
            if layer.preset.is_none() && tool != OWN_CODE {
                let guess = format!("Layer {} names no preset, so {tool} is a guess.", layer.name);
                lines.insert(0, comment(comment_mark, &guess));
            }
            let gaps = [gaps::between(layer, &behaviour, streams), gaps].concat();
            let layer = Some(layer.name.clone());
            Setting {
                layer,
                is_changed: change.is_some(),
                ..Setting::new(tool, lines, gaps, comment_mark)
            }
        };
        translations.into_iter().map(setting).collect()
    }

    /// Tells whether this is the innermost client, in a policy that names no model client.
    fn may_be_the_sdk(&self, place: usize) -> bool {
        let is_model_client = |layer: &RetryRule| {
            !layer.proxy && !matches!(layer.preset, None | Some(Preset::Tenacity | Preset::Celery))
        };
        let layers = &self.policy.layers;
        layers.iter().rposition(|layer| !layer.proxy) == Some(place)
            && !layers.iter().any(is_model_client)
    }

    /// Returns the address that a layer passes its requests to, if that is the model server's.
    fn next_hop(&self, place: usize) -> Option<&url::Url> {
        let is_last = place + 1 == self.policy.layers.len() && self.policy.gateway.is_none();
        self.server_url().filter(|_| is_last)
    }

    /// A search that was given only a simulated server has no address.
    fn server_url(&self) -> Option<&url::Url> {
        let url = &self.workload.server.url;
        (!url.host_str()?.ends_with(".invalid")).then_some(url)
    }

    fn gateway(&self) -> Option<Setting> {
        let gateway = self.policy.gateway.as_ref()?;
        let upstream =
            self.server_url().map_or("URL".to_owned(), |url| shell_word(&masked_url(url)));
        let (policy, workload) = self.files;
        let workload =
            workload.map(|path| format!(" --workload {}", path_word(path))).unwrap_or_default();
        let mut lines = vec![
            format!(
                "stormgauge gateway --upstream {upstream} --policy {}{workload}",
                path_word(policy)
            ),
            comment(
                "#",
                "Run it directly in front of the model server, and point whatever calls the server now at its port, 8100.",
            ),
        ];
        lines.extend(gateway.max_in_flight.map(|most| {
            let words = format!("It lets at most {most} through at once and queues the rest. A call that it refuses gets a 503.");
            comment("#", &words)
        }));
        lines.extend(gateway.coalesce.then(|| {
            comment("#", "To coalesce, it needs the same X-Request-Id on every attempt of a call.")
        }));
        Some(Setting::new(GATEWAY, lines, Vec::new(), "#"))
    }

    /// Lists the layers that the search may not change, because the result rests on them too.
    fn unchanged(&self) -> Option<Setting> {
        let foreign = self.policy.layers.iter().filter(|layer| !layer.controlled);
        let foreign = foreign.map(|layer| (layer, "is not yours to change".to_owned()));
        let of_classes = self.workload.classes.iter().flat_map(|class| {
            let why = format!("belongs to class {}", class.name.as_deref().unwrap_or_default());
            class.layers.iter().map(move |(layer, _)| (layer, why.clone()))
        });
        let line = |(layer, why): (&RetryRule, String)| {
            let attempts = counted(layer.attempts.into(), "attempt");
            let name = &layer.name;
            comment("#", &format!("Layer {name} {why}. It was tested as it is, with {attempts}."))
        };
        let lines: Vec<_> = of_classes.chain(foreign).map(line).collect();
        (!lines.is_empty()).then(|| Setting::new("the other layers", lines, Vec::new(), "#"))
    }
}

fn own_code(layer: &RetryRule) -> Translation {
    let mut keys = toml_text::changed(&json!(layer), &json!(RetryRule::default()));
    keys["name"].take();
    (keys["attempts"], keys["timeout"]) = (layer.attempts.into(), json!(layer)["timeout"].take());
    let opening = format!("Layer {} names no preset. It was tested with these values:", layer.name);
    let lines = vec![comment("#", &opening), toml_text::lines(&keys).trim_end().to_owned()];
    Translation::new(OWN_CODE, lines, layer.clone())
}

/// Returns the preset's innermost layer, with the attempts of `tested`.
fn with_attempts(preset: Preset, tested: &RetryRule) -> RetryRule {
    RetryRule { attempts: tested.attempts, ..preset.layers().pop().unwrap_or_default() }
}

fn comment(mark: &str, words: &str) -> String {
    let indent = format!("{mark} ");
    let options = textwrap::Options::new(COMMENT_WIDTH).initial_indent(&indent);
    textwrap::fill(words, options.subsequent_indent(&indent))
}

/// Rounds up to a millisecond, because a timeout of 0 turns itself off in several programs.
fn millis(time: Duration) -> u128 {
    time.as_nanos().div_ceil(1_000_000)
}

fn seconds(time: Duration) -> f64 {
    millis(time) as f64 / 1e3
}
