//! Policy files, and the policies that are built in.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};

use super::gateway::GatewayRule;
use super::retry::{RetryRule, layers};
use super::shipped::Shipped;
use super::workload::{Class, Workload};
use crate::error::{Error, Result};
use crate::files;
use crate::input::shape::*;
use crate::input::{FORMAT, Node, Origin, scale_times, settings};
use crate::units::count;

const GATEWAY: &str = "gateway";
/// The most attempts of one call. Refusals take no time, so more could keep the generator spinning.
const MOST_ATTEMPTS: u64 = 100_000;

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub name: String,
    pub reason: Option<String>,
    /// The one layer that may retry.
    pub owner: Option<String>,
    /// The client layers, outermost first. There is always at least one.
    pub layers: Vec<RetryRule>,
    pub gateway: Option<GatewayRule>,
}

settings! {
    struct PolicyKeys, fn read(node) {
        /// Why this policy exists; it is copied into the report
        pub reason: Option<String> = text();
        /// The one layer that may retry
        pub owner: Option<String> = text();
        /// Client layers, outermost first
        pub retry: Vec<(RetryRule, Origin)> = layers("client"), default Vec::new();
        /// What stands between the clients and the server
        pub gateway: Option<GatewayRule> = Shape::new(GatewayRule::schema(), GatewayRule::read);
        /// The version of the file's format
        let format = format_version();
    }
}

impl Default for Policy {
    fn default() -> Self {
        let layers = vec![RetryRule::default()];
        Self { name: "default".to_owned(), reason: None, owner: None, layers, gateway: None }
    }
}

impl Policy {
    pub fn file_schema() -> Value {
        PolicyKeys::schema()
    }

    /// Reads the file at `path`, or else the built-in policy of that name.
    pub fn load(path: &Path) -> Result<Self> {
        Self::find(path, &path.to_string_lossy(), &Origin::flag("--policy"))
    }

    /// Loads the file or built-in policy that a workload's `policy` key names.
    pub fn named_by(node: &Node) -> Result<Self> {
        Self::find(&node.path()?, &node.text()?, &node.origin)
    }

    fn find(path: &Path, name: &str, origin: &Origin) -> Result<Self> {
        if !path.exists() || path.is_dir() {
            return Self::builtin(name).map_err(|error| error.at(origin));
        }
        let node = Node::load(path)?;
        if node.entries()?.is_empty() {
            return Err(node.error("this policy is empty").help("add a [[retry]] or a `reason`"));
        }
        Self::read(files::stem(path), &node)
    }

    /// Reads the built-in policy of this name, or makes one of the client that has it.
    pub fn builtin(name: &str) -> Result<Self> {
        let text = Shipped::Policy.text(name).or(Shipped::Client.text(name)).ok_or_else(|| {
            let [clients, policies] =
                [Shipped::Client, Shipped::Policy].map(|kind| kind.names().join(", "));
            Error::input(format!("there is no policy file {name}")).help(format!(
                "give a file, a client ({clients}), or a built-in policy ({policies})"
            ))
        })?;
        Self::read(name.to_owned(), &Node::from_toml(&text, name.as_ref())?)
    }

    /// Puts the layers of several policies into one, the first outermost. Each is a file or a name.
    pub fn stack(paths: &[PathBuf]) -> Result<Self> {
        let origin = Origin::flag("--client");
        let find = |path: &PathBuf| Self::find(path, &path.to_string_lossy(), &origin);
        let mut parts = paths.iter().map(find).collect::<Result<Vec<_>>>()?;
        let mut whole = parts.pop().unwrap_or_default();
        for outer in parts.into_iter().rev() {
            if outer.gateway.is_some() {
                let words =
                    format!("{} has a [gateway], but further clients follow it", outer.name);
                let cure = "name the clients outermost first, and the file with the gateway last";
                return Err(Error::input(words).at(&origin).help(cure));
            }
            for mut layer in outer.layers.into_iter().rev() {
                if whole.layers.iter().any(|inner| inner.name == layer.name) {
                    layer.name = format!("{}-{}", layer.name, whole.layers.len() + 1);
                }
                // A layer that retries in spite of the gateway's ownership is one that is not controlled.
                layer.controlled &= !(whole.is_owned_by_gateway() && layer.attempts > 1);
                whole.layers.insert(0, layer);
            }
            whole.name = format!("{}, {}", outer.name, whole.name);
            // Only the gateway acts on its ownership. That of a client is a check of its own file.
            whole.owner = whole.is_owned_by_gateway().then(|| GATEWAY.to_owned());
            whole.reason = None;
        }
        Self::read(whole.name.clone(), &Node::from_json("", &whole.resolved(), &origin))
    }

    pub fn read(name: String, node: &Node) -> Result<Self> {
        let PolicyKeys { reason, owner, retry: mut placed, gateway } = PolicyKeys::read(node)?;
        if placed.is_empty() {
            placed.push((RetryRule::default(), node.origin.clone()));
        }
        let layers = placed.iter().map(|(rule, _)| rule.clone()).collect();
        let policy = Self { name, reason, owner, layers, gateway };
        if let Some(gateway) = &policy.gateway {
            let origin = &node.find("gateway.retry").unwrap_or(node).origin;
            placed.push((
                RetryRule { name: GATEWAY.to_owned(), ..gateway.retry.clone() },
                origin.clone(),
            ));
        }
        let names: Vec<&str> = placed.iter().map(|(rule, _)| rule.name.as_str()).collect();
        if let Some(owner) = node.find("owner") {
            owner
                .choice(&names)
                .map_err(|error| error.help("name a [[retry]], or add [gateway]"))?;
        }
        policy.check_stack(&placed)?;
        Ok(policy)
    }

    /// Scales the policy to the workload's time, and checks it with the layers of each class.
    pub fn for_workload(&self, workload: &Workload) -> Result<Self> {
        let scale = workload.time_scale;
        let origin = Origin::flag(&format!("policy {} at time scale {scale}", self.name));
        let own = || self.layers.iter().map(|rule| (rule.clone(), origin.clone()));
        for class in &workload.classes {
            self.check_stack(&own().chain(class.layers.clone()).collect::<Vec<_>>())?;
        }
        Self::read(
            self.name.clone(),
            &Node::from_json("", &scale_times(self.resolved(), scale), &origin),
        )
    }

    fn check_stack(&self, layers: &[(RetryRule, Origin)]) -> Result<()> {
        let mut product = 1;
        for (index, (rule, origin)) in layers.iter().enumerate() {
            product *= rule.most_attempts(false);
            let other_owner = self
                .owner
                .as_ref()
                .filter(|&owner| *owner != rule.name && rule.attempts > 1 && rule.controlled);
            let (words, cure) = if layers[..index]
                .iter()
                .any(|(earlier, _)| earlier.name == rule.name)
            {
                (
                    format!("two layers are named `{}`", rule.name),
                    "give one another `name`: retries are counted by layer",
                )
            } else if let Some(owner) = other_owner {
                (
                    format!(
                        "layer `{}` makes {} attempts, but `{owner}` owns the retries",
                        rule.name, rule.attempts
                    ),
                    "set attempts = 1; or, if the layer is not yours to change, controlled = false",
                )
            } else if product > MOST_ATTEMPTS {
                (
                    format!("the layers multiply to over {} attempts a call", count(MOST_ATTEMPTS)),
                    "lower their attempts",
                )
            } else {
                continue;
            };
            return Err(Error::input(words).at(origin).help(cure));
        }
        Ok(())
    }

    pub fn is_owned_by_gateway(&self) -> bool {
        self.gateway.is_some() && self.owner.as_deref() == Some(GATEWAY)
    }

    /// The client layers of a class's calls: its own, and inside them the policy's.
    pub fn layers_of<'a>(&'a self, class: &'a Class) -> impl Iterator<Item = &'a RetryRule> {
        class.layers.iter().map(|(rule, _)| rule).chain(&self.layers)
    }

    /// Returns every layer once, and for each class the places of its layers in that list.
    pub fn stacks(&self, classes: &[Class]) -> (Vec<RetryRule>, Vec<Vec<usize>>) {
        let mut rules = self.layers.clone();
        let mut stack = |class: &Class| {
            let first_own = rules.len();
            rules.extend(class.layers.iter().map(|(rule, _)| rule.clone()));
            (first_own..rules.len()).chain(0..self.layers.len()).collect()
        };
        let stacks = classes.iter().map(&mut stack).collect();
        (rules, stacks)
    }

    /// Counts the attempts of one call if every layer uses all of its attempts.
    pub fn most_attempts(&self, classes: &[Class]) -> u64 {
        let of = |class: &Class| {
            self.layers_of(class).map(|rule| rule.most_attempts(class.streams)).product()
        };
        classes.iter().map(of).max().unwrap_or(1)
    }

    /// Counts the server's executions of one call, if neither coalescing nor a budget spares any.
    pub fn most_executions(&self, classes: &[Class]) -> u64 {
        self.most_attempts(classes)
            * self.gateway.as_ref().map_or(1, |gateway| gateway.retry.attempts.into())
    }

    /// The shortest time after which a client layer gives up on a silent server.
    pub fn patience(&self, classes: &[Class]) -> Option<Duration> {
        classes.iter().flat_map(|class| self.layers_of(class)).filter_map(RetryRule::patience).min()
    }

    /// Returns how long a class's request may take to connect to the server. A layer outside a
    /// proxy or the gateway connects to that, so its own limit does not count.
    pub fn connect_timeout(&self, class: &Class) -> Option<Duration> {
        let nearest = |limit: Option<Duration>, rule: &RetryRule| {
            limit.filter(|_| !rule.proxy).into_iter().chain(rule.connect_timeout).min()
        };
        self.layers_of(class).fold(None, nearest).filter(|_| self.gateway.is_none())
    }

    /// Says how often the core must hear that bytes still come, or `None` if no rule watches that.
    pub fn byte_grain(&self, classes: &[Class]) -> Option<Duration> {
        let layers = classes.iter().flat_map(|class| self.layers_of(class));
        let idle = layers
            .chain(self.gateway.iter().map(|gateway| &gateway.retry))
            .filter_map(|rule| rule.idle_timeout);
        let stall = self.gateway.as_ref().and_then(|gateway| gateway.pressure?.stall);
        idle.chain(stall).min().map(|shortest| shortest / 200)
    }

    /// The gauges that the gateway steers by: KV use, and GPU memory. A breaker takes either.
    pub fn needed_gauges(&self) -> Vec<&'static [&'static str]> {
        let pressure = self.gateway.as_ref().and_then(|gateway| gateway.pressure);
        let breaker = self.gateway.as_ref().and_then(|gateway| gateway.breaker);
        let needs: [(bool, &[&str]); 3] = [
            (pressure.is_some_and(|rule| rule.kv_use.is_some()), &["kv_use"]),
            (pressure.is_some_and(|rule| rule.gpu_memory.is_some()), &["gpu_memory"]),
            (breaker.is_some_and(|rule| rule.memory_growth.is_some()), &["kv_use", "gpu_memory"]),
        ];
        needs.into_iter().filter_map(|(is_needed, any_of)| is_needed.then_some(any_of)).collect()
    }

    pub fn replays_answers(&self) -> bool {
        self.gateway
            .as_ref()
            .is_some_and(|gateway| gateway.coalesce || gateway.coalesce_identical.is_some())
    }

    /// Returns the policy with presets spelt out and defaults filled in, as `read` takes it.
    pub fn resolved(&self) -> Value {
        json!({
            "format": FORMAT,
            "reason": self.reason,
            "owner": self.owner,
            "retry": self.layers,
            "gateway": self.gateway,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gateway_that_owns_the_retries_still_does_behind_further_clients() {
        let alone = Policy::builtin("one-owner").unwrap();
        let stack = Policy::stack(&["litellm".into(), "one-owner".into()]).unwrap();
        assert!(alone.is_owned_by_gateway() && stack.is_owned_by_gateway());
        let (outer, inner) = stack.layers.split_first().unwrap();
        assert!(outer.attempts > 1 && !outer.controlled);
        assert_eq!((inner, &stack.gateway), (&alone.layers[..], &alone.gateway));
    }
}
