//! Settings for client libraries and job queues.

use std::time::Duration;

use super::{LONGEST_TIMEOUT, Translation, comment, millis, seconds, with_attempts};
use crate::config::{Backoff, Jitter, Preset, RetryRule};

pub fn openai_python(layer: &RetryRule) -> Translation {
    python_sdk("OpenAI SDK", ("openai", "OpenAI"), Preset::PythonSdk, layer)
}

pub fn anthropic_python(layer: &RetryRule) -> Translation {
    python_sdk("Anthropic SDK", ("anthropic", "Anthropic"), Preset::Anthropic, layer)
}

fn python_sdk(
    tool: &'static str,
    (package, class): (&str, &str),
    preset: Preset,
    layer: &RetryRule,
) -> Translation {
    let (timeout, behaviour) = python_timeout(preset, layer);
    let further_import = if layer.connect_timeout.is_some() { ", Timeout" } else { "" };
    let lines = vec![
        format!("from {package} import {class}{further_import}"),
        format!("client = {class}(max_retries={}, timeout={timeout})", layer.attempts - 1),
    ];
    Translation::new(tool, lines, behaviour)
}

/// The package cannot retry, so a layer with several attempts shows up as a gap.
pub fn ollama_python(layer: &RetryRule) -> Translation {
    let (timeout, behaviour) = python_timeout(Preset::PythonOllama, layer);
    let import = layer.connect_timeout.map(|_| "from httpx import Timeout".to_owned());
    let lines = import.into_iter().chain([format!("client = ollama.Client(timeout={timeout})")]);
    Translation::new(
        "Python's ollama package",
        lines.collect(),
        RetryRule { attempts: 1, ..behaviour },
    )
}

pub fn langchain(layer: &RetryRule) -> Translation {
    let (timeout, behaviour) = python_timeout(Preset::LangChain, layer);
    let import = layer.connect_timeout.map(|_| "from openai import Timeout".to_owned());
    let model = format!("ChatOpenAI(max_retries={}, timeout={timeout})", layer.attempts - 1);
    Translation::new("LangChain", import.into_iter().chain([model]).collect(), behaviour)
}

/// Writes the `timeout` of the Python SDK. A plain number would replace its connect timeout too.
fn python_timeout(preset: Preset, layer: &RetryRule) -> (String, RetryRule) {
    let (idle_timeout, connect_timeout) = (layer.patience(), layer.connect_timeout);
    let idle = idle_timeout.map_or("None".to_owned(), |time| seconds(time).to_string());
    let text = match connect_timeout {
        Some(connect) => format!("Timeout({idle}, connect={})", seconds(connect)),
        None => idle,
    };
    (text, RetryRule { idle_timeout, connect_timeout, ..with_attempts(preset, layer) })
}

/// LlamaIndex has one `max_retries` for two layers: its own loop, and the SDK inside that.
pub fn llamaindex(layer: &RetryRule, inner: Option<&RetryRule>) -> Translation {
    if let Some(sdk) = inner.filter(|inner| inner.preset == Some(Preset::LlamaIndex)) {
        let attempts = (sdk.attempts - 1).max(1);
        let words = format!("The max_retries of layer {} sets this loop too.", sdk.name);
        let behaviour = RetryRule { attempts, ..Preset::LlamaIndex.layers().swap_remove(0) };
        return Translation::new("LlamaIndex", vec![comment("#", &words)], behaviour);
    }
    let timeout = layer.patience().unwrap_or(LONGEST_TIMEOUT);
    let line =
        format!("OpenAILike(max_retries={}, timeout={})", layer.attempts - 1, seconds(timeout));
    let behaviour =
        RetryRule { idle_timeout: Some(timeout), ..with_attempts(Preset::LlamaIndex, layer) };
    Translation::new("LlamaIndex", vec![line], behaviour)
}

pub fn openai_node(layer: &RetryRule) -> Translation {
    // The SDK's own timeout must not run out before those of fetch.
    let timeout = millis(layer.patience().unwrap_or(LONGEST_TIMEOUT));
    let retries = layer.attempts - 1;
    let line =
        format!("const client = new OpenAI({{ maxRetries: {retries}, timeout: {timeout} }});");
    over_fetch("OpenAI SDK for Node", Preset::NodeSdk, layer, line)
}

pub fn vercel_ai(layer: &RetryRule) -> Translation {
    let line = format!("maxRetries: {},  // in generateText or streamText", layer.attempts - 1);
    over_fetch("Vercel AI SDK", Preset::VercelAi, layer, line)
}

/// Sets the timeouts of Node's fetch, in which 0 means none.
fn over_fetch(tool: &'static str, preset: Preset, layer: &RetryRule, line: String) -> Translation {
    let idle_timeout = [layer.idle_timeout, layer.timeout].into_iter().flatten().min();
    let (connect_timeout, header_timeout) = (layer.connect_timeout, layer.patience());
    let [connect, headers, body] =
        [connect_timeout, header_timeout, idle_timeout].map(|limit| limit.map_or(0, millis));
    let lines = vec![
        r#"import { Agent, setGlobalDispatcher } from "undici";"#.to_owned(),
        format!(
            "setGlobalDispatcher(new Agent({{\n  connectTimeout: {connect}, headersTimeout: \
             {headers}, bodyTimeout: {body},\n}}));"
        ),
        line,
    ];
    let behaviour =
        RetryRule { connect_timeout, header_timeout, idle_timeout, ..with_attempts(preset, layer) };
    Translation { comment_mark: "//", ..Translation::new(tool, lines, behaviour) }
}

pub fn tenacity(layer: &RetryRule) -> Translation {
    let backoff = layer.backoff.map(|own| Backoff {
        jitter: if own.jitter == Jitter::None { Jitter::None } else { Jitter::Full },
        extra: None,
        cumulative: false,
        ..own
    });
    let wait = backoff.map(|Backoff { base, cap, jitter, floor, .. }| {
        let kind = if jitter == Jitter::None { "exponential" } else { "random_exponential" };
        let limits = [("multiplier", Some(base)), ("min", floor), ("max", cap)];
        let limits =
            limits.iter().filter_map(|(key, time)| Some(format!("{key}={}", seconds((*time)?))));
        format!(", wait=wait_{kind}({})", limits.collect::<Vec<_>>().join(", "))
    });
    let line =
        format!("@retry(stop=stop_after_attempt({}){})", layer.attempts, wait.unwrap_or_default());
    let behaviour = RetryRule { backoff, ..with_attempts(Preset::Tenacity, layer) };
    Translation::new("tenacity", vec![line], behaviour)
}

pub fn celery(layer: &RetryRule) -> Translation {
    let usual = with_attempts(Preset::Celery, layer);
    let delay = layer.backoff.map_or(Duration::ZERO, |backoff| backoff.base);
    let fixed = |usual| Backoff { base: delay, cap: Some(delay), ..usual };
    let (backoff, timeout) = (layer.backoff.and(usual.backoff).map(fixed), layer.patience());
    let limit = timeout.map(|time| format!(", soft_time_limit={}", seconds(time)));
    let line = format!(
        "@app.task(autoretry_for=(Exception,), max_retries={}, default_retry_delay={}{})",
        layer.attempts - 1,
        seconds(delay),
        limit.unwrap_or_default()
    );
    Translation::new("Celery", vec![line], RetryRule { backoff, timeout, ..usual })
}
