//! Settings for the model server.

use super::{Setting, Stack, comment};

pub fn setting(stack: &Stack) -> Option<Setting> {
    let (server, queue) = (stack.server, gateway_limit(stack));
    let (title, kind) = (server.kind.title(), server.kind.simulated());
    let mut lines = vec![
        format!("{}{}", kind.slots_setting?, server.slots),
        comment("#", "The simulated server ran this many calls at once."),
    ];
    let mut gaps = Vec::new();
    match kind.max_requests_setting {
        Ok(flag) => {
            lines.extend(server.max_requests.map(|most| format!("{flag}{most}")));
            lines.extend(queue.map(|most| {
                let words = format!(
                    "If you cannot run the gateway, {flag}{most} comes nearest to its queue limit. \
                     That counts running and waiting requests together, and was not tested."
                );
                comment("#", &words)
            }));
        }
        Err(cannot) => {
            let words = format!("{title} {cannot}. Only the gateway can.");
            lines.extend(queue.map(|_| comment("#", &words)));
            gaps.extend(server.max_requests.map(|most| {
                format!("the simulated server refused calls beyond {most}, but {title} {cannot}.")
            }));
        }
    }
    Some(Setting::new(title, lines, gaps, "#"))
}

/// Counts the calls that the gateway lets run and wait together, if it limits its queue. A limit on
/// the wait becomes a count at the simulated capacity.
fn gateway_limit(stack: &Stack) -> Option<u64> {
    let (gateway, capacity) = (stack.policy.gateway.as_ref()?, stack.capacity);
    let waited = gateway.max_queue_wait.map(|wait| wait.as_secs_f64() * capacity.calls_per_s);
    let waiting = waited.map(|calls| calls as u64).into_iter().chain(gateway.max_queue).min()?;
    Some(gateway.max_in_flight.unwrap_or(capacity.enough_in_flight()) + waiting)
}
