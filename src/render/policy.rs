//! A policy in words: a line for each retry layer, and one for each thing that the gateway does.

use std::time::Duration;

use super::page::Facts;
use crate::config::{
    AimdRule, Backoff, BreakerRule, BudgetRule, Cancel, GatewayRule, Jitter, OnDisconnect,
    OnTimeout, Order, Policy, Ramp, RetryRule, Route, Signal, Workload,
};
use crate::input::written;
use crate::units::{count, counted, figure};

pub fn policy(policy: &Policy, workload: &Workload) -> Facts {
    let classes = &workload.classes;
    let owner = policy.owner.as_ref().map(|owner| format!(", and {owner} owns the retries"));
    let reason = policy.reason.as_ref().map(|reason| format!(". {reason}"));
    let most = counted(policy.most_attempts(classes), "attempt");
    let remarks = owner.unwrap_or_default() + &reason.unwrap_or_default();
    let heading = format!("{}: the clients make at most {most} a call{remarks}", policy.name);
    let of_classes = classes.iter().flat_map(|class| {
        let name = class.name.as_deref().unwrap_or_default();
        let layers = class.layers.iter();
        layers.map(move |(rule, _)| format!("{} (for {name}) {}", rule.name, layer(rule)))
    });
    let own = policy.layers.iter().map(|rule| format!("{} {}", rule.name, layer(rule)));
    let layers = of_classes.chain(own).map(|words| ("Layer", words));
    [("Policy", heading)].into_iter().chain(layers).chain(gateway(policy)).collect()
}

/// Lists what the policy's gateway does, if it has one.
pub fn gateway(policy: &Policy) -> Facts {
    let Some(rule) = &policy.gateway else { return Facts::new() };
    let mut actions = gateway_actions(rule);
    actions.extend(actions.is_empty().then(|| "passes every request on, with no limit".to_owned()));
    actions.into_iter().map(|action| ("Gateway", action)).collect()
}

/// Joins clauses as in "a, b and c".
fn listed(clauses: impl IntoIterator<Item = Option<String>>, last: &str) -> Option<String> {
    let mut clauses: Vec<_> = clauses.into_iter().flatten().collect();
    let end = clauses.pop()?;
    Some(if clauses.is_empty() { end } else { format!("{} {last} {end}", clauses.join(", ")) })
}

/// Describes a layer in words that follow its name.
fn layer(rule: &RetryRule) -> String {
    let limit = |time: Option<Duration>, of: &str| Some(format!("{} {of}", written(time?)));
    let timeouts = [
        limit(rule.timeout, "for an answer"),
        limit(rule.connect_timeout, "to connect"),
        limit(rule.header_timeout, "for the headers"),
        limit(rule.idle_timeout, "for the next byte"),
        limit(rule.total_timeout, "over all attempts"),
    ];
    let timeouts = listed(timeouts, "and")
        .map_or("has no timeout".to_owned(), |timeouts| format!("waits {timeouts}"));
    let attempts = match rule.attempts {
        1 => "does not retry".to_owned(),
        most => format!("makes up to {most} attempts"),
    };
    let on_disconnect = match rule.on_disconnect {
        OnDisconnect::Cancel => None,
        OnDisconnect::Continue => Some("a call"),
        OnDisconnect::ContinueUnstreamed => Some("an unstreamed call"),
    };
    let habits = [
        (rule.on_timeout == OnTimeout::Abandon)
            .then(|| "leaves a timed-out attempt running".to_owned()),
        on_disconnect.map(|call| format!("goes on with {call} after its caller has hung up")),
        rule.backoff.map(backoff),
        rule.startup_jitter
            .map(|most| format!("delays a first attempt by up to {}", written(most))),
        rule.budget.map(budget),
        rule.max_concurrent_retries
            .map(|most| format!("keeps its open retries to {} at once", count(most))),
    ];
    let habits = listed(habits, "and").map(|habits| format!(". It {habits}"));
    format!("{attempts}, and {timeouts}{}", habits.unwrap_or_default())
}

fn backoff(rule: Backoff) -> String {
    let cap = rule.cap.map(|cap| format!(" up to {}", written(cap))).unwrap_or_default();
    let jitter = if rule.jitter == Jitter::None { "" } else { " with jitter" };
    format!("backs off from {}{cap}{jitter}", written(rule.base))
}

fn budget(rule: BudgetRule) -> String {
    let reserve = (rule.reserve > 0).then(|| format!(" plus {}", count(rule.reserve)));
    let percent = (rule.ratio * 1e4).round() / 100.0;
    format!("limits retries to {percent}% of calls{}", reserve.unwrap_or_default())
}

fn gateway_actions(rule: &GatewayRule) -> Vec<String> {
    // The pattern names every key, so that a new one cannot go undescribed.
    let GatewayRule {
        cancel,
        coalesce,
        keep_answer: _,
        coalesce_identical,
        max_in_flight,
        max_in_flight_tokens,
        max_queue,
        max_queue_tokens,
        max_queue_wait,
        drop_late,
        order,
        route,
        retry_hint: _,
        backpressure,
        max_held: _,
        headroom,
        aimd,
        token_rate,
        pressure,
        breaker,
        retry,
    } = rule;
    let size = |requests: &Option<u64>, tokens: &Option<u64>| {
        let requests = requests.map(|most| counted(most, "request"));
        listed([requests, tokens.map(|most| counted(most, "prompt token"))], "or")
    };
    let cancel = match *cancel {
        Cancel::After(Duration::ZERO) => None,
        Cancel::After(grace) => {
            Some(format!("cancels a request {} after its client has left", written(grace)))
        }
        Cancel::Never => Some("lets a request run on after its client has left".to_owned()),
    };
    let route = match route {
        Route::LeastOpen => None,
        Route::RoundRobin => Some("to each replica in turn"),
        Route::Random => Some("to a random replica"),
        Route::Prefix => Some("that start alike to the same replica"),
    };
    let held =
        backpressure.iter().map(|priority| serde_json::json!(priority).as_str().map(str::to_owned));
    let actions = [
        size(max_in_flight, max_in_flight_tokens)
            .map(|most| format!("sends the server at most {most} at once")),
        aimd.map(adaptive_limit),
        token_rate.map(|rate| format!("admits {} tokens a second", figure(rate.per_second))),
        pressure.map(|rule| pressure_limit(rule.kv_use, rule.gpu_memory, rule.stall)),
        (*headroom > 0)
            .then(|| format!("keeps {} free of best-effort work", counted(*headroom, "slot"))),
        size(max_queue, max_queue_tokens)
            .map(|most| format!("queues at most {most}, and refuses the rest")),
        max_queue_wait
            .map(|wait| format!("refuses requests that would queue for over {}", written(wait))),
        drop_late.then(|| "refuses calls that would miss their deadline anyway".to_owned()),
        (*order == Order::NewestFirst).then(|| "serves the newest request first".to_owned()),
        listed(held, "and")
            .map(|held| format!("makes {held} requests wait, and does not refuse them")),
        breaker.map(circuit_breaker),
        cancel,
        coalesce.then(|| "joins a retry to the request that is already running".to_owned()),
        coalesce_identical.map(|time| {
            format!("answers identical calls within {} with one request", written(time))
        }),
        route.map(|route| format!("sends requests {route}")),
        (retry.attempts > 1 || retry.patience() < GatewayRule::default().retry.patience())
            .then(|| layer(retry)),
    ];
    actions.into_iter().flatten().collect()
}

fn adaptive_limit(rule: AimdRule) -> String {
    let signal = match rule.signal {
        Signal::Ttft => "the first token takes",
        Signal::QueueWait => "requests queue in the server for",
    };
    format!("admits fewer requests at once while {signal} over {}", written(rule.target))
}

fn pressure_limit(
    kv_use: Option<Ramp>,
    gpu_memory: Option<Ramp>,
    stall: Option<Duration>,
) -> String {
    let full = |ramp: Option<Ramp>, what| Some(format!("{what} is over {}% full", ramp?.from));
    let signs = [
        full(kv_use, "the KV cache"),
        full(gpu_memory, "GPU memory"),
        stall.map(|time| format!("no token has come for {}", written(time))),
    ];
    format!("admits fewer requests at once while {}", listed(signs, "or").unwrap_or_default())
}

fn circuit_breaker(rule: BreakerRule) -> String {
    let early_signs = [
        rule.memory_growth.map(|points| format!("memory use up by {points} points")),
        rule.queue_depth.map(|most| format!("over {} waiting", counted(most, "request"))),
        rule.ttft.map(|time| format!("no first token for {}", written(time))),
    ];
    let signs = [
        rule.error_rate.map(|percent| format!("{percent}% of the requests fail")),
        listed(early_signs, "and").map(|signs| format!("it sees two of these: {signs}")),
    ];
    let signs = listed(signs, "or").unwrap_or_default();
    format!("refuses new work for {} when {signs}", written(rule.open_for))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::input::Node;

    fn gateway_of(settings: &str) -> Vec<String> {
        let node = Node::from_toml(&format!("[gateway]\n{settings}"), "p".as_ref()).unwrap();
        let policy = Policy::read("p".to_owned(), &node).unwrap();
        gateway(&policy).into_iter().map(|(_, action)| action).collect()
    }

    #[test]
    fn a_gateway_is_described_by_what_it_does_and_not_by_its_keys() {
        assert_eq!(gateway_of(""), ["passes every request on, with no limit"]);
        let settings = "max_in_flight = 8\nmax_queue = 1\ncancel = '10s'\n\
            pressure = { kv_use = { from = '70%', to = '95%' }, stall = '5s' }\n\
            breaker = { error_rate = '50%' }\nretry = { attempts = 2, budget = { ratio = 0.07 } }";
        let actions = [
            "sends the server at most 8 requests at once",
            "admits fewer requests at once while the KV cache is over 70% full or no token has come for 5s",
            "queues at most 1 request, and refuses the rest",
            "refuses new work for 10s when 50% of the requests fail",
            "cancels a request 10s after its client has left",
            "makes up to 2 attempts, and waits 1h for an answer. It limits retries to 7% of calls",
        ];
        assert_eq!(gateway_of(settings), actions);
    }
}
