//! What `learn` found: as a sentence, as facts, and as a policy file.

use std::time::Duration;

use serde_json::{Value, json};

use super::page::Block;
use crate::analysis::sentence;
use crate::config::{OnTimeout, RetryRule, Trigger, toml_text};
use crate::console::{excerpt, wrapped};
use crate::learn::Learned;
use crate::units::{count, figure, time};

/// The keys that `learn` can find or must assume, in the order in which they are written.
const KEYS: [&str; 13] = [
    "name",
    "attempts",
    "timeout",
    "idle_timeout",
    "header_timeout",
    "total_timeout",
    "connect_timeout",
    "on_timeout",
    "retry_on",
    "backoff",
    "streams",
    "retry_after",
    "should_retry_header",
];
const SHOWN_WAITS: usize = 12;

/// Says what one call can become.
pub fn verdict(learned: &Learned) -> String {
    let (layer, attempts) = (&learned.layer, count(learned.layer.attempts.into()));
    let requests = match (learned.attempts_are_exact, layer.attempts, &learned.loops) {
        (true, 1, _) => "one call stays one request, as this client retried nothing".to_owned(),
        (false, 1, _) => {
            "no retry was seen, but the client had not given up when watching ended".to_owned()
        }
        (false, ..) => format!(
            "one call can become {attempts} requests or more, as the client was not seen to give up"
        ),
        (true, _, None) => format!("one call can become {attempts} requests"),
        (true, _, Some([outer, inner])) => format!(
            "one call can become {attempts} requests, as a loop of {} attempts stands around another of {}",
            outer.attempts, inner.attempts
        ),
    };
    let pauses = Duration::from_secs_f64(learned.waits_s.iter().sum());
    let tries = if layer.retry_on.contains(&Trigger::Timeout) { layer.attempts } else { 1 };
    let whole = |each: Duration| {
        (each * tries + pauses * u32::from(tries > 1))
            .min(layer.total_timeout.unwrap_or(Duration::MAX))
    };
    let silence = match (layer.patience(), layer.on_timeout) {
        (None, _) => "no timeout was seen".to_owned(),
        (Some(each), _) if tries == 1 => {
            format!("it gives up on a silent server after {}", time(each))
        }
        (Some(each), OnTimeout::Cancel) => {
            format!(
                "on a silent server it hangs up after {} each time, and gives up after about {}",
                time(each),
                time(whole(each))
            )
        }
        (Some(each), OnTimeout::Abandon) => {
            format!(
                "on a silent server it tries again after {}, and leaves the earlier requests open",
                time(each)
            )
        }
    };
    sentence(&format!("{requests}; {silence}"), false)
}

pub fn blocks(learned: &Learned, file: &str) -> Vec<Block> {
    let mut facts = vec![("Seen in", learned.source.clone())];
    facts.extend(waits(learned).map(|words| ("Pauses", words)));
    let layers: Vec<_> = file.lines().filter(|line| !line.starts_with('#')).collect();
    let values = layers.iter().map(|line| line.split("  # ").next().unwrap_or(line));
    let unseen = learned.unseen.iter().enumerate().map(|(index, (key, words))| {
        (if index == 0 { "Not seen" } else { "" }, format!("{key}: {words}"))
    });
    vec![
        Block::Verdict(verdict(learned)),
        Block::Facts(facts),
        Block::Drawing(values.collect::<Vec<_>>().join("\n").trim().to_owned()),
        Block::Facts(unseen.collect()),
    ]
}

/// Writes the policy file. With `splits`, two loops become two layers.
pub fn file(learned: &Learned, splits: bool) -> String {
    let mut notes =
        vec![format!("Learned from {}. {}", excerpt(&learned.source, 200), verdict(learned))];
    notes.extend(waits(learned).map(|words| format!("Its median pauses were {words}.")));
    let layers = match &learned.loops {
        Some([outer, inner]) if splits => {
            let assumed = "an outer loop's own rule was not told from the inner one's";
            layer(outer, |key| (key == "retry_after").then_some(assumed))
                + &layer(inner, |key| learned.unseen.get(key).map(String::as_str))
        }
        loops => {
            notes.extend(loops.as_ref().map(|_| {
                "As one layer, it has the inner loop's backoff throughout, and every failure that either loop \
                 retries gets all the attempts. `learn --split` writes the two loops as two layers."
                    .to_owned()
            }));
            layer(&learned.layer, |key| learned.unseen.get(key).map(String::as_str))
        }
    };
    format!("{}\n{layers}", wrapped(&notes.join(" "), "# ", "# "))
}

fn layer<'a>(rule: &RetryRule, unseen: impl Fn(&str) -> Option<&'a str>) -> String {
    let mut settings = json!(rule);
    settings["backoff"] = rule
        .backoff
        .map(|all| {
            toml_text::changed(&json!(all), &json!({ "jitter": "none", "cumulative": false }))
        })
        .into();
    if let Some(hints) = rule.retry_after {
        let changed = toml_text::changed(&json!(hints), &json!(crate::config::HintRule::default()));
        settings["retry_after"] = if changed == json!({}) { true.into() } else { changed };
    }
    let line = |key: &str| {
        let value = match (&settings[key], unseen(key)) {
            (Value::Null, Some(_)) if key.ends_with("timeout") => json!("never"),
            (Value::Null, Some(_)) => json!({ "base": "0s" }),
            (value, _) => value.clone(),
        };
        let line = toml_text::lines(&json!({ key: value }));
        unseen(key)
            .map_or(line.clone(), |words| format!("{}  # not seen: {words}\n", line.trim_end()))
    };
    format!("\n[[retry]]\n{}", KEYS.map(line).concat())
}

fn waits(learned: &Learned) -> Option<String> {
    let shown: Vec<_> =
        learned.waits_s.iter().take(SHOWN_WAITS).map(|&seconds| figure(seconds)).collect();
    let more = if learned.waits_s.len() > SHOWN_WAITS { ", and so on" } else { "" };
    (!shown.is_empty()).then(|| format!("{} s{more}", shown.join(", ")))
}
