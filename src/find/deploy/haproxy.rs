//! Settings for HAProxy.

use super::{Translation, comment, millis, with_attempts};
use crate::config::{Preset, RetryRule, Trigger};

/// HAProxy 2.6 can retry no other status.
const STATUSES: [u16; 10] = [401, 403, 404, 408, 425, 500, 501, 502, 503, 504];

pub fn translate(layer: &RetryRule) -> Translation {
    let (retry_on, conditions): (Vec<_>, Vec<_>) =
        layer.retry_on.iter().flat_map(|&trigger| conditions(trigger)).unzip();
    let (idle_timeout, connect_timeout) = (layer.patience(), layer.connect_timeout);
    let mut lines =
        vec!["# In the backend section:".to_owned(), format!("retries {}", layer.attempts - 1)];
    lines.push(format!(
        "retry-on {}",
        if conditions.is_empty() { "none".to_owned() } else { conditions.join(" ") }
    ));
    // Without this, HAProxy does not retry a request whose body came a moment after its headers.
    lines.extend((layer.attempts > 1).then(|| "option http-buffer-request".to_owned()));
    lines.extend(idle_timeout.map(|time| format!("timeout server {}ms", millis(time))));
    lines.extend(connect_timeout.map(|time| format!("timeout connect {}ms", millis(time))));
    lines.extend((layer.attempts > 1).then(|| {
        comment("#", "A request that has been sent is retried only if it fits in tune.bufsize, by default 16 KiB.")
    }));
    let stock = with_attempts(Preset::HaProxy, layer);
    // HAProxy pauses only after a connection that could not be made.
    let backoff = stock.backoff.filter(|_| retry_on == [Trigger::Connection]);
    let behaviour = RetryRule { backoff, idle_timeout, connect_timeout, retry_on, ..stock };
    Translation::new("HAProxy", lines, behaviour)
}

/// Returns the conditions of `retry-on` for a trigger, each with what it retries.
fn conditions(trigger: Trigger) -> Vec<(Trigger, String)> {
    match trigger {
        Trigger::Timeout => vec![(trigger, "response-timeout".to_owned())],
        Trigger::Connection => vec![(trigger, "conn-failure empty-response".to_owned())],
        _ => STATUSES
            .into_iter()
            .filter(|&code| trigger.covers_status(code))
            .map(|code| (Trigger::Status(code), code.to_string()))
            .collect(),
    }
}
