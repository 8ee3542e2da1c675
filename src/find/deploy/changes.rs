//! Says what a proposed policy changes in one layer, because the layer's settings hold its other values too.

use std::time::Duration;

use crate::config::RetryRule;
use crate::input::written;

/// Returns `None` if the layer is unchanged.
pub fn between(old: &RetryRule, new: &RetryRule) -> Option<String> {
    let attempts = (old.attempts != new.attempts).then(|| {
        let retries = |layer: &RetryRule| match layer.attempts - 1 {
            0 => "no retries".to_owned(),
            1 => "1 retry".to_owned(),
            some => format!("{some} retries"),
        };
        format!("{} in place of {}", retries(new), retries(old))
    });
    let limit = |name: &str, [old, new]: [Option<Duration>; 2]| {
        let [was, is] = [old, new].map(|time| time.map_or("none".to_owned(), written));
        (old != new).then(|| format!("a {name} of {is} in place of {was}"))
    };
    let changes = [
        attempts,
        limit("timeout", [old, new].map(RetryRule::patience)),
        limit("total timeout", [old.total_timeout, new.total_timeout]),
        (old.budget != new.budget).then(|| "a retry budget".to_owned()),
        (old.on_disconnect != new.on_disconnect)
            .then(|| "calls cancelled when their client leaves".to_owned()),
    ];
    let changes: Vec<_> = changes.into_iter().flatten().collect();
    let changes =
        if changes.is_empty() { "other timeouts".to_owned() } else { changes.join(" and ") };
    (old != new).then(|| {
        format!("The change here is {changes}. Any other value is the one that it was tested with.")
    })
}
