//! Settings for LiteLLM's proxy.

use super::{LONGEST_TIMEOUT, Translation, comment, seconds, with_attempts};
use crate::config::{OnDisconnect, Preset, RetryRule};

pub fn translate(layer: &RetryRule) -> Translation {
    let timeout = layer.patience().unwrap_or(LONGEST_TIMEOUT);
    let cancels = !layer.on_disconnect.continues(false);
    let mut lines = vec![
        "# In config.yaml. A model's own num_retries, timeout or stream_timeout overrides these."
            .to_owned(),
        "router_settings:".to_owned(),
        format!("  num_retries: {}", layer.attempts - 1),
        format!("  timeout: {}", seconds(timeout)),
        "general_settings:".to_owned(),
        format!("  cancel_on_disconnect: {cancels}"),
    ];
    lines.extend((!cancels).then(|| {
        let words = "That is what was tested: an unstreamed call runs on after its client has left. \
                     `cancel_on_disconnect: true` would save that work, but is not needed for this result.";
        comment("#", words)
    }));
    let behaviour = RetryRule {
        idle_timeout: Some(timeout),
        on_disconnect: match cancels {
            true => OnDisconnect::Cancel,
            false => OnDisconnect::ContinueUnstreamed,
        },
        ..with_attempts(Preset::LiteLlm, layer)
    };
    Translation::new("LiteLLM", lines, behaviour)
}
