//! Settings for nginx.

use std::time::Duration;

use url::Url;

use super::{LONGEST_TIMEOUT, Translation, comment, millis, with_attempts};
use crate::config::{OnDisconnect, Preset, RetryRule, Trigger};

/// nginx can retry no other status.
const STATUSES: [u16; 7] = [403, 404, 429, 500, 502, 503, 504];

/// `next_hop` is the address that nginx passes to, where that is known.
pub fn translate(layer: &RetryRule, next_hop: Option<&Url>) -> Translation {
    let idle = layer.patience().unwrap_or(LONGEST_TIMEOUT);
    let connect = layer.connect_timeout.unwrap_or(idle);
    let continues = layer.on_disconnect == OnDisconnect::Continue;
    let (retry_on, conditions): (Vec<_>, Vec<_>) =
        layer.retry_on.iter().flat_map(|&trigger| conditions(trigger)).unzip();
    let retries = layer.attempts > 1 && !conditions.is_empty();

    let mut lines = if retries { upstream(layer.attempts, next_hop) } else { Vec::new() };
    lines.push("# In the location block:".to_owned());
    if retries {
        lines.push(format!("proxy_pass {}://model;", next_hop.map_or("http", Url::scheme)));
        // Without non_idempotent, nginx retries no POST that it has sent.
        lines.push(format!("proxy_next_upstream {} non_idempotent;", conditions.join(" ")));
        lines.push(format!("proxy_next_upstream_tries {};", layer.attempts));
        let within = layer.retry_within.map(time);
        lines.extend(within.map(|within| format!("proxy_next_upstream_timeout {within};")));
    } else {
        lines.push("proxy_next_upstream off;".to_owned());
    }
    lines.push(format!("proxy_read_timeout {};", time(idle)));
    lines.push(format!("proxy_connect_timeout {};", time(connect)));
    lines.push("proxy_buffering off;".to_owned());
    lines.extend(continues.then(|| "proxy_ignore_client_abort on;".to_owned()));

    let behaviour = RetryRule {
        idle_timeout: Some(idle),
        connect_timeout: Some(connect),
        on_disconnect: if continues { OnDisconnect::Continue } else { OnDisconnect::Cancel },
        retry_on,
        retry_within: layer.retry_within,
        ..with_attempts(Preset::Nginx, layer)
    };
    Translation::new("nginx", lines, behaviour)
}

/// Returns the conditions of `proxy_next_upstream` for a trigger, each with what it retries.
fn conditions(trigger: Trigger) -> Vec<(Trigger, String)> {
    let status = |code| (Trigger::Status(code), format!("http_{code}"));
    match trigger {
        Trigger::Timeout => vec![(trigger, "timeout".to_owned())],
        Trigger::Connection => vec![(trigger, "error".to_owned())],
        _ => STATUSES.into_iter().filter(|&code| trigger.covers_status(code)).map(status).collect(),
    }
}

fn upstream(attempts: u32, next_hop: Option<&Url>) -> Vec<String> {
    let address = |url: &Url| Some(format!("{}:{}", url.host_str()?, url.port_or_known_default()?));
    let address = next_hop.and_then(address);
    let placeholder =
        address.is_none().then_some(" ADDRESS is the host and port that it passes to.");
    let words = format!(
        "In the http block. nginx makes one attempt for each server line.{}",
        placeholder.unwrap_or_default()
    );
    let server = format!("  server {} max_fails=0;\n", address.as_deref().unwrap_or("ADDRESS"));
    vec![comment("#", &words), format!("upstream model {{\n{}}}", server.repeat(attempts as usize))]
}

/// nginx reads no fractions.
fn time(time: Duration) -> String {
    match millis(time) {
        ms if ms % 1000 == 0 => format!("{}s", ms / 1000),
        ms => format!("{ms}ms"),
    }
}
