//! What a run was measured on: model, tokenizer, template, runtime, sampling and hardware.

mod field;
mod file;
pub mod probes;

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use serde_json::Value;

pub use field::{Field, Source, pick};
pub use file::declared;

use crate::terms::{SIMULATED_BUILD, ServerKind};

/// The fields, in the order that files and diffs list them.
const SECTIONS: [(&str, &[&str]); 6] = [
    ("model", &["name", "weights", "adapter", "quantisation", "architecture", "size_bytes"]),
    ("tokenizer", &["fingerprint"]),
    ("template", &["text", "rendered"]),
    (
        "runtime",
        &[
            "server",
            "build",
            "context_length",
            "slots",
            "engines",
            "batch_tokens",
            "kv_tokens",
            "block_tokens",
            "prompt_cache_mib",
        ],
    ),
    (
        "sampling",
        &[
            "temperature",
            "top_p",
            "top_k",
            "min_p",
            "repetition_penalty",
            "presence_penalty",
            "frequency_penalty",
            "seed",
            "stop",
            "max_tokens",
            "ignore_eos",
            "stream",
            "extra",
            "omit",
            "classes",
            "server_defaults",
        ],
    ),
    ("hardware", &["gpu", "driver"]),
];

/// A pin has these fields only where they apply.
const OCCASIONAL: [&str; 2] = ["model.adapter", "sampling.omit"];
/// A pin has these fields only if the server tells them, and the first release's pins never do. So a
/// pin that lacks one does not differ from a pin that has it.
const IF_TOLD: [&str; 5] = [
    "runtime.engines",
    "runtime.batch_tokens",
    KV_TOKENS,
    "runtime.block_tokens",
    "runtime.prompt_cache_mib",
];
const KV_TOKENS: &str = "runtime.kv_tokens";
/// vLLM gives its KV cache the memory that is free at its start, which varies a little.
const KV_TOLERANCE: f64 = 1.1;
const FINGERPRINT: &str = "tokenizer.fingerprint";

/// What a tokenizer's fingerprint was made from, which depends on what the server offers.
#[derive(PartialEq)]
enum Fingerprint {
    Tokens,
    TokenCount,
    Vocabulary,
}

/// Replicas must agree on these fields, or their figures would be those of different models.
const IDENTITY: [&str; 7] = [
    "model.weights",
    "model.adapter",
    "model.quantisation",
    "model.size_bytes",
    FINGERPRINT,
    "template.text",
    "template.rendered",
];
/// This stands between the label of a further model or replica and the name of its field.
const OF: &str = ": ";

/// Splits a field's name into the label of its further model or replica, if any, and the rest.
pub fn split_label(name: &str) -> (Option<&str>, &str) {
    name.rsplit_once(OF).map_or((None, name), |(label, field)| (Some(label), field))
}

/// Fields by their dotted names, such as `model.weights`. The second map holds the pins of further
/// models and replicas by their labels, and their fields have names like `replica 1: model.weights`.
#[derive(Clone, Debug, Default)]
pub struct Pin(BTreeMap<String, Field>, BTreeMap<String, Pin>);

/// What a server says of itself.
#[derive(Default)]
pub struct Found {
    pub pin: Pin,
    /// The file, folder or hub name by which the server knows its weights.
    pub weights: Option<String>,
    /// The hub revision of the weights, if the server reports it.
    pub revision: Option<String>,
    /// The folder or hub name of the LoRA adapter that is applied to the weights.
    pub adapter: Option<String>,
}

pub struct Difference {
    pub name: String,
    pub pinned: Field,
    pub found: Field,
}

impl Found {
    pub fn at(weights: Result<Value, String>) -> Self {
        let weights = weights.ok().and_then(|path| path.as_str().map(str::to_owned));
        Self { weights, ..Self::default() }
    }
}

impl Pin {
    pub fn unknown(why: &str) -> Self {
        Self(usual_names().map(|name| (name, Field::unknown(why))).collect(), BTreeMap::new())
    }

    /// Adds the pin of a further model or replica, without the settings that all of them share.
    pub fn add_other(&mut self, label: String, mut other: Self) {
        let is_shared =
            |name: &str| name.starts_with("sampling.") && name != "sampling.server_defaults";
        other.0.retain(|name, _| !is_shared(name));
        self.1.insert(label, other);
    }

    pub fn others(&self) -> impl Iterator<Item = (&String, &Self)> {
        self.1.iter()
    }

    /// Lists what shows that `replica` serves another model than this pin's.
    pub fn other_model_in(&self, replica: &Self) -> Vec<Difference> {
        let mut differences = self.differences(replica);
        differences
            .retain(|one| IDENTITY.contains(&one.name.as_str()) && one.found.value().is_some());
        differences
    }

    pub fn fields_mut(&mut self) -> impl Iterator<Item = &mut Field> {
        self.0.values_mut()
    }

    pub fn set(&mut self, name: &str, field: Field) {
        self.0.insert(name.to_owned(), field);
    }

    pub fn retain(&mut self, is_kept: impl Fn(&Field) -> bool) {
        let others = self.1.values_mut().map(|other| &mut other.0);
        others.chain([&mut self.0]).for_each(|fields| fields.retain(|_, field| is_kept(field)));
    }

    pub fn get(&self, name: &str) -> Option<&Field> {
        match name.rsplit_once(OF) {
            Some((label, name)) => self.1.get(label)?.get(name),
            None => self.0.get(name),
        }
    }

    pub fn value(&self, name: &str) -> Option<&Value> {
        self.get(name)?.value()
    }

    /// Returns a size or a count. A server that says 0 does not know it.
    pub fn count(&self, name: &str) -> Option<u64> {
        self.value(name)?.as_u64().filter(|&count| count > 0)
    }

    /// Sets a field that a pin has only if the server tells it.
    pub fn set_if_told(&mut self, name: &str, source: Source, value: Option<u64>) {
        self.0.extend(value.map(|value| (name.to_owned(), Field::known(source, value))));
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.value(name).and(self.get(name)).map(Field::to_string)
    }

    /// Tells whether the server on the port was the simulated one of `stormgauge serve`.
    pub fn is_of_serve(&self) -> bool {
        self.text("runtime.build").is_some_and(|build| build == SIMULATED_BUILD)
    }

    pub fn is_generic(&self) -> bool {
        self.server_kind().is_some_and(ServerKind::is_generic)
    }

    pub fn server_kind(&self) -> Option<ServerKind> {
        serde_json::from_value(self.value("runtime.server")?.clone()).ok()
    }

    pub fn fields(&self) -> impl Iterator<Item = (String, &Field)> {
        let of_others = self.1.iter().flat_map(|(label, other)| {
            other.own_fields().map(move |(name, field)| (format!("{label}{OF}{name}"), field))
        });
        self.own_fields().chain(of_others)
    }

    fn own_fields(&self) -> impl Iterator<Item = (String, &Field)> {
        names().filter_map(|name| self.get(&name).map(|field| (name, field)))
    }

    /// Returns the request fields that were left out.
    pub fn omitted(&self) -> Vec<String> {
        let list = self.text("sampling.omit").and_then(|list| serde_json::from_str(&list).ok());
        list.unwrap_or_default()
    }

    /// Whether the pins differ in a field. Values that were made from different things, and so
    /// cannot be compared, are no difference.
    pub fn differs_on(&self, name: &str, other: &Self) -> bool {
        if let Some((label, name)) = name.rsplit_once(OF) {
            return self
                .1
                .get(label)
                .zip(other.1.get(label))
                .is_none_or(|(own, theirs)| own.differs_on(name, theirs));
        }
        match (self.get(name), other.get(name)) {
            (Some(own), Some(theirs)) => !agree(name, own, theirs) && self.can_compare(name, other),
            (own, theirs) => own.or(theirs).is_some() && !IF_TOLD.contains(&name),
        }
    }

    fn can_compare(&self, name: &str, other: &Self) -> bool {
        // Ollama's pins always hold the hash of the vocabulary too.
        name != FINGERPRINT
            || self.server_kind() == other.server_kind()
            || self.fingerprint().zip(other.fingerprint()).is_none_or(|(own, theirs)| own == theirs)
    }

    fn fingerprint(&self) -> Option<Fingerprint> {
        let field = self.get(FINGERPRINT).filter(|field| field.value().is_some())?;
        Some(match self.server_kind()? {
            kind if kind.is_generic() => Fingerprint::TokenCount,
            kind if !kind.has_tokenize_route() && field.revision().is_none() => {
                Fingerprint::Vocabulary
            }
            _ => Fingerprint::Tokens,
        })
    }

    /// Lists the pinned values that `found` does not confirm. A field pinned as unknown may vary.
    pub fn differences(&self, found: &Self) -> Vec<Difference> {
        let differing = |(name, pinned): (String, &Field)| {
            let field = found.get(&name)?;
            if pinned.value().is_none() || agree(&name, pinned, field) {
                return None;
            }
            let found = match self.can_compare(&name, found) {
                true => field.clone(),
                false => Field::unknown("this kind of server is fingerprinted in another way"),
            };
            Some(Difference { name, pinned: pinned.clone(), found })
        };
        self.fields().filter_map(differing).collect()
    }
}

impl Display for Difference {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "\n  {}\n    pinned  {}\n    found   {}", self.name, self.pinned, self.found)
    }
}

fn agree(name: &str, one: &Field, other: &Field) -> bool {
    let size = |field: &Field| field.value()?.as_f64().filter(|_| name.ends_with(KV_TOKENS));
    let is_near = |(a, b): (f64, f64)| a.max(b) <= a.min(b) * KV_TOLERANCE;
    one.agrees_with(other) || size(one).zip(size(other)).is_some_and(is_near)
}

/// Returns the names of the fields that every pin has, known or not.
pub fn usual_names() -> impl Iterator<Item = String> {
    names().filter(|name| !OCCASIONAL.iter().chain(&IF_TOLD).any(|rare| rare == name))
}

fn names() -> impl Iterator<Item = String> {
    SECTIONS
        .iter()
        .flat_map(|(section, keys)| keys.iter().map(move |key| format!("{section}.{key}")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pin(server: &str, name: &str, field: Field) -> Pin {
        let mut pin = Pin::default();
        pin.set("runtime.server", Field::known(Source::Reported, server));
        pin.set(name, field);
        serde_json::from_value(json!(pin)).unwrap()
    }

    fn known(value: impl Into<Value>) -> Field {
        Field::known(Source::Reported, value)
    }

    #[test]
    fn a_better_method_is_no_drift_from_an_old_pin_and_hides_none_from_a_new_one() {
        let slots = |field| pin("vllm", "runtime.slots", field);
        let (old, one_engine) = (slots(known(4)), slots(known(4).revising(&known(4))));
        let eight_engines = slots(known(32).revising(&known(4)));
        let drifts = |pinned: &Pin, found: &Pin| !pinned.differences(found).is_empty();
        assert!(!drifts(&old, &eight_engines) && !drifts(&eight_engines, &old));
        assert!(!drifts(&old, &one_engine));
        assert!(drifts(&one_engine, &eight_engines) && drifts(&eight_engines, &one_engine));
        assert!(drifts(&slots(known(8)), &eight_engines));
    }

    #[test]
    fn a_kv_size_differs_only_if_both_pins_have_one_and_they_are_far_apart() {
        let kv = |tokens: u64| pin("vllm", KV_TOKENS, known(tokens));
        let old = pin("vllm", "runtime.slots", known(4));
        let differs = |a: &Pin, b: &Pin| [a.differs_on(KV_TOKENS, b), !a.differences(b).is_empty()];
        assert_eq!([differs(&old, &kv(41_408)), differs(&kv(41_408), &old)], [[false; 2]; 2]);
        assert_eq!(differs(&kv(41_408), &kv(40_000)), [false; 2]);
        assert_eq!(differs(&kv(41_408), &kv(30_000)), [true; 2]);
    }

    #[test]
    fn fingerprints_of_different_things_do_not_show_a_changed_tokenizer() {
        let of = |server, field| pin(server, FINGERPRINT, field);
        let llamacpp = of("llamacpp", known("tokens"));
        let differs = |other: &Pin| llamacpp.differs_on(FINGERPRINT, other);
        assert!(!differs(&of("ollama", known("vocabulary"))));
        assert!(!differs(&of("openai", known("204 tokens"))));
        assert!(differs(&of("vllm", known("other tokens"))));
        assert!(differs(&of("ollama", known("other tokens").revising(&known("vocabulary")))));
        let unconfirmed = llamacpp.differences(&of("ollama", known("vocabulary")));
        assert_eq!(unconfirmed[0].found.value(), None);
    }
}
