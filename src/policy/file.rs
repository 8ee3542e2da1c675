//! Policy files, and the policies that are built in.

use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};

use super::{Backoff, Jitter, RetryRule, Trigger};
use crate::error::{Error, Result};
use crate::files;
use crate::input::{FORMAT, Node, Table};
use crate::units;
use crate::workload::written;

const BUILTIN: [(&str, &str); 3] = [
    ("no-retry", include_str!("../../workloads/policies/no-retry.toml")),
    ("immediate", include_str!("../../workloads/policies/immediate.toml")),
    ("backoff", include_str!("../../workloads/policies/backoff.toml")),
];

const NAMED_TRIGGERS: [(&str, Trigger); 4] = [
    ("timeout", Trigger::Timeout),
    ("connection", Trigger::Connection),
    ("broken_stream", Trigger::BrokenStream),
    ("5xx", Trigger::AnyServerError),
];

const MOST_ATTEMPTS: u64 = 1000;
const NO_CAP: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub name: String,
    pub reason: Option<String>,
    pub retry: RetryRule,
}

impl Default for Policy {
    fn default() -> Self {
        Self { name: "default".to_owned(), reason: None, retry: RetryRule::default() }
    }
}

impl Default for RetryRule {
    fn default() -> Self {
        let named = NAMED_TRIGGERS.map(|(_, trigger)| trigger);
        Self {
            name: "client".to_owned(),
            attempts: 1,
            timeout: Duration::from_secs(600),
            backoff: None,
            retry_on: [&named[..], &[Trigger::Status(408), Trigger::Status(429)]].concat(),
            obeys_retry_after: true,
        }
    }
}

impl Policy {
    /// A file, or else a built-in name.
    pub fn load(path: &Path) -> Result<Self> {
        let builtin = BUILTIN.iter().find(|(name, _)| path == Path::new(name));
        let node = match builtin {
            Some((_, text)) if !path.is_file() => Node::from_toml(text, path)?,
            _ if path.exists() => Node::load(path)?,
            _ => {
                let names = BUILTIN.map(|(name, _)| name).join(", ");
                return Err(Error::input(format!("there is no policy file {}", path.display()))
                    .at("--policy")
                    .help(format!("give a file, or a built-in name: {names}")));
            }
        };
        if node.entries()?.is_empty() {
            return Err(node.error("this policy is empty").help("add a [[retry]] or a `reason`"));
        }
        Self::read(files::stem(path), &node)
    }

    pub fn read(name: String, node: &Node) -> Result<Self> {
        let top = Table::versioned(node, &["reason", "retry"])?;
        let layers =
            top.get("retry", |list| list.list(|node| Ok(node.clone())))?.unwrap_or_default();
        if let Some(second) = layers.get(1) {
            return Err(second
                .error("this release runs one retry layer")
                .help("keep a single [[retry]]"));
        }
        let retry = layers.first().map(read_rule).transpose()?.unwrap_or_default();
        Ok(Self { name, reason: top.get("reason", Node::text)?, retry })
    }

    /// With defaults filled in, in a shape that `read` takes.
    pub fn resolved(&self) -> Value {
        let rule = &self.retry;
        let backoff = rule.backoff.map(|Backoff { base, cap, jitter }| {
            json!({ "base": written(base), "cap": written(cap), "jitter": jitter })
        });
        let trigger = |trigger: &Trigger| match trigger {
            Trigger::Status(code) => json!(code),
            _ => {
                json!(NAMED_TRIGGERS.iter().find(|named| named.1 == *trigger).map(|named| named.0))
            }
        };
        json!({
            "format": FORMAT,
            "reason": self.reason,
            "retry": [{
                "name": rule.name,
                "attempts": rule.attempts,
                "timeout": written(rule.timeout),
                "backoff": backoff,
                "retry_on": rule.retry_on.iter().map(trigger).collect::<Vec<_>>(),
                "retry_after": rule.obeys_retry_after,
            }],
        })
    }

    pub fn describe(&self) -> String {
        let rule = &self.retry;
        let waits = match rule.backoff {
            _ if rule.attempts == 1 => String::new(),
            None => ", no backoff".to_owned(),
            Some(Backoff { base, cap, jitter }) => format!(
                ", backoff from {}{}, jitter {}",
                written(base),
                if cap < NO_CAP { format!(" to {}", written(cap)) } else { String::new() },
                json!(jitter).as_str().unwrap_or_default()
            ),
        };
        let attempts = units::counted(rule.attempts.into(), "attempt");
        format!("{}: {attempts}, timeout {}{waits}", self.name, written(rule.timeout))
    }
}

fn read_rule(node: &Node) -> Result<RetryRule> {
    let keys = ["name", "attempts", "timeout", "backoff", "retry_on", "retry_after"];
    let (table, default) = (Table::new(node, &keys)?, RetryRule::default());
    Ok(RetryRule {
        name: table.get("name", Node::name)?.unwrap_or(default.name),
        attempts: table.get("attempts", |node| node.whole(1..=MOST_ATTEMPTS))?.unwrap_or(1) as u32,
        timeout: table.get("timeout", Node::duration)?.unwrap_or(default.timeout),
        backoff: table.get("backoff", read_backoff)?,
        retry_on: table
            .get("retry_on", |node| node.list(read_trigger))?
            .unwrap_or(default.retry_on),
        obeys_retry_after: table.get("retry_after", Node::switch)?.unwrap_or(true),
    })
}

fn read_backoff(node: &Node) -> Result<Backoff> {
    let table = Table::new(node, &["base", "cap", "jitter"])?;
    let base = table.require("base", r#"base = "500ms""#)?.duration_or_zero()?;
    let cap = table.get("cap", |node| match node.duration_or_zero()? {
        cap if cap < base => Err(node.must_be("at least `base`")),
        cap => Ok(cap),
    })?;
    let jitters = [Jitter::None, Jitter::Full, Jitter::Equal, Jitter::Decorrelated];
    let jitter = table.get("jitter", |node| node.choice(&jitters))?.unwrap_or(Jitter::None);
    Ok(Backoff { base, cap: cap.unwrap_or(NO_CAP.max(base)), jitter })
}

fn read_trigger(node: &Node) -> Result<Trigger> {
    let named = NAMED_TRIGGERS.iter().find(|(name, _)| node.as_text() == Some(name));
    let status = || node.whole(400..=599).ok().map(|code| Trigger::Status(code as u16));
    named.map(|&(_, trigger)| trigger).or_else(status).ok_or_else(|| {
        node.must_be(r#"a list of "timeout", "connection", "broken_stream", "5xx" and statuses"#)
            .help(r#"for example, retry_on = ["timeout", 429, 503]"#)
    })
}
