//! Says what a proposed policy changes in one layer. The layer's settings do not show that, because
//! they hold its other values too.

use std::time::Duration;

use crate::config::RetryRule;
use crate::input::written;

/// Returns `None` if the layer is unchanged. It covers every change that `candidates` makes.
pub fn between(old: &RetryRule, new: &RetryRule) -> Option<String> {
    let values = |layer: &RetryRule| {
        let time = |limit: Option<Duration>| limit.map_or("none".to_owned(), written);
        [
            ("retries", (layer.attempts - 1).to_string()),
            ("timeout", time(layer.timeout)),
            ("header timeout", time(layer.header_timeout)),
            ("idle timeout", time(layer.idle_timeout)),
            ("total timeout", time(layer.total_timeout)),
        ]
    };
    let pairs = values(old).into_iter().zip(values(new)).filter(|(was, is)| was != is);
    let mut changes: Vec<_> =
        pairs.map(|((name, was), (_, is))| format!("{name} from {was} to {is}")).collect();
    if old.on_disconnect != new.on_disconnect {
        changes.push("a call is now cancelled when its client leaves".to_owned());
    }
    if let Some(budget) = new.budget.filter(|_| old.budget != new.budget) {
        changes.push(format!("a new retry budget of {}%", budget.ratio * 100.0));
    }
    (old != new)
        .then(|| format!("Changed: {}. The other values are as you have them.", changes.join("; ")))
}
