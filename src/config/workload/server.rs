//! The `[server]` table: where the server is, how to get in, and how to start it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use reqwest::header::{HeaderName, HeaderValue};
use serde_json::{Value, json};
use url::Url;

use crate::config::fault::MOST_REPLICAS;
use crate::error::Result;
use crate::input::shape::*;
use crate::input::{Node, settings, written};
use crate::secrets::{self, MASK};
use crate::terms::ServerKind;

const PORT: &str = "{port}";

settings! {
    /// This type has no `Debug`, because its URL, headers, command and environment can hold secrets.
#[derive(Clone)]
    pub struct ServerSettings, fn read(node) {
        /// Such as http://127.0.0.1:8080
        pub url: Url = address(), required r#"url = "http://127.0.0.1:8080""#;
        /// Further servers of the same model, which share the load with `url`
        pub replicas: Vec<Url> = list(address()).stating("maxItems", MOST_REPLICAS), default Vec::new();
        /// Your own proxy, which the load goes through
        pub via: Option<Url> = address();
        /// The folder of a gateway that records behind that proxy
        pub recording: Option<PathBuf> = path();
        /// Default auto
        pub kind: Option<ServerKind> = kind_or_auto(), default None;
        /// Default: the only one served
        pub model: Option<String> = text();
        /// The environment variable that holds the API key
        pub api_key_env: Option<String> = variable();
        /// Further headers; their values are kept secret
        pub headers: BTreeMap<String, String> = headers_of(header_value()), default BTreeMap::new();
        /// Further headers, by the variables that hold their values
        pub header_env: BTreeMap<String, String> = headers_of(variable()), default BTreeMap::new();
        /// PEM file of the authority that signed the server's certificate
        pub ca_file: Option<PathBuf> = path();
        /// The weights to hash, where the server knows them under another path
        pub weights: Option<PathBuf> = path();
        /// The server's GPUs, by their numbers in nvidia-smi; default: those that hold its processes
        pub gpus: Vec<u64> = list(whole(0..=1023)), default Vec::new();
        /// Starts the server; with replicas, once for each, with its port in place of {port}
        pub command: Vec<String> = command(), default Vec::new();
        /// The command's further environment
        pub env: BTreeMap<String, String> = map_of(|entry| Ok(entry.key.clone()), argument()),
            default BTreeMap::new();
        /// Where the command runs
        pub directory: PathBuf = path(), default node.section("command").origin.base.join(".");
        /// Default 10m
        pub startup_timeout: Duration = duration(), default Duration::from_secs(600);
    }
    derived {
        /// The pin or the run to go by is from a release that knew fewer kinds of server.
        pub is_pinned_as_generic: bool = false;
    }
    check_keys require_via_to_record;
    check Self::check_replicas;
}

fn require_via_to_record(node: &Node) -> Result<()> {
    if node.find("recording").is_some() {
        node.require("via", "the `via` proxy that the recording gateway stands behind")?;
    }
    Ok(())
}

impl ServerSettings {
    fn check_replicas(&self, node: &Node) -> Result<()> {
        let Some(list) = node.find("replicas").filter(|_| !self.replicas.is_empty()) else {
            return Ok(());
        };
        if self.replicas.len() as u64 > MOST_REPLICAS {
            return Err(list.must_be(format_args!("a list of at most {MOST_REPLICAS} addresses")));
        }
        let is_repeated =
            |(place, url): (usize, &Url)| *url == self.url || self.replicas[..place].contains(url);
        if self.replicas.iter().enumerate().any(is_repeated) {
            return Err(list
                .error("an address is given twice")
                .help("list only the further servers, beside `url`"));
        }
        let mut texts = self.command.iter().chain(self.env.values());
        if self.is_started_by_us() && !texts.any(|text| text.contains(PORT)) {
            return Err(node
            .section("command")
            .error("the command runs once for each replica, but it does not take the replica's port")
            .help(r#"write {port} where the port belongs, as in "--port", "{port}""#));
        }
        Ok(())
    }

    /// Returns the port that stands for `{port}` in the command, if it runs for several replicas.
    pub fn launch_port(&self) -> Option<u16> {
        self.url.port_or_known_default().filter(|_| !self.replicas.is_empty())
    }

    pub fn with_port(&self, text: &str) -> String {
        self.launch_port().map_or(text.to_owned(), |port| text.replace(PORT, &port.to_string()))
    }

    pub fn is_started_by_us(&self) -> bool {
        !self.command.is_empty()
    }

    /// Returns the credentials that are handed to the server's own process.
    pub fn command_secrets(&self) -> Vec<&str> {
        let in_env = self.env.iter().filter(|(name, _)| secrets::names_a_secret(name));
        let mut found = secrets::in_command(&self.command);
        found.extend(self.env.values().flat_map(|value| secrets::in_command([value])));
        found.extend(in_env.map(|(_, value)| value.as_str()));
        found.retain(|secret| !secret.is_empty());
        found
    }

    pub fn masked_command(&self) -> Vec<String> {
        self.command.iter().map(|argument| self.mask(argument)).collect()
    }

    fn mask(&self, text: &str) -> String {
        secrets::without(text, &self.command_secrets())
    }

    pub fn resolved(&self) -> Value {
        let started = self.is_started_by_us();
        let env = self.env.iter().map(|(name, value)| (name, self.mask(value)));
        json!({
            "url": secrets::masked_url(&self.url),
            "replicas": (!self.replicas.is_empty()).then(|| self.replicas.iter().map(secrets::masked_url).collect::<Vec<_>>()),
            "via": self.via.as_ref().map(secrets::masked_url),
            "recording": self.recording.as_ref().map(|path| path.to_string_lossy()),
            "kind": self.kind.map_or(json!("auto"), |kind| json!(kind)),
            "model": self.model,
            "api_key_env": self.api_key_env,
            "headers": self.headers.keys().map(|name| (name, MASK)).collect::<BTreeMap<_, _>>(),
            "header_env": self.header_env,
            "ca_file": self.ca_file.as_ref().map(|path| path.to_string_lossy()),
            "weights": self.weights.as_ref().map(|path| path.to_string_lossy()),
            "gpus": Some(&self.gpus).filter(|gpus| !gpus.is_empty()),
            "command": started.then(|| self.masked_command()),
            "env": env.collect::<BTreeMap<_, _>>(),
            "directory": started.then(|| self.directory.to_string_lossy()),
            "startup_timeout": written(self.startup_timeout),
        })
    }
}

pub(super) fn address() -> Shape<Url> {
    text().then(read_url)
}

fn read_url(text: String, node: &Node) -> Result<Url> {
    let text = text.trim();
    let full = if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
    Url::parse(&full).ok().filter(|url| matches!(url.scheme(), "http" | "https")).ok_or_else(|| {
        node.must_be("an http or https address").help("write it like http://127.0.0.1:8080")
    })
}

/// `"auto"` is read as `None`, which asks for detection.
fn kind_or_auto() -> Shape<Option<ServerKind>> {
    let kinds = ServerKind::ALL;
    let names: Vec<_> = [json!("auto")].into_iter().chain(kinds.map(|kind| json!(kind))).collect();
    let either = choice(&kinds).map(Some).or(choice(&["auto"]).map(|_| None));
    Shape::new(json!({ "enum": names }), move |node| either.read(node))
        .help(r#"or "auto", to have it detected"#)
}

pub(super) fn command() -> Shape<Vec<String>> {
    let example = r#"one item an argument: ["llama-server", "-m", "model.gguf"]"#;
    list(argument()).help(example).stating("minItems", 1).then(move |command, node| {
        if command.is_empty() {
            return Err(node.must_be("a program and its arguments").help(example));
        }
        Ok(command)
    })
}

/// An argument may be a number too, as in `"--port", 8080`.
fn argument() -> Shape<String> {
    Shape::new(json!({ "type": ["string", "number"] }), |node| match node.to_json() {
        Value::String(text) => Ok(text),
        Value::Number(number) => Ok(number.to_string()),
        _ => Err(node.must_be("text in quotes")),
    })
}

fn map_of(
    key: fn(&Node) -> Result<String>,
    value: Shape<String>,
) -> Shape<BTreeMap<String, String>> {
    Shape::new(json!({ "type": "object", "additionalProperties": value.schema }), move |node| {
        node.entries()?.iter().map(|entry| Ok((key(entry)?, value.read(entry)?))).collect()
    })
}

fn headers_of(value: Shape<String>) -> Shape<BTreeMap<String, String>> {
    let names = json!({ "pattern": "^[a-zA-Z0-9!#$%&'*+.^_`|~-]+$" });
    map_of(header_name, value).stating("propertyNames", names)
}

fn header_name(entry: &Node) -> Result<String> {
    HeaderName::try_from(&entry.key).map(|name| name.to_string()).map_err(|_| {
        entry.error("this is not a header name").help("use letters, digits and -, as in X-Team")
    })
}

fn header_value() -> Shape<String> {
    text().stating("pattern", r"^[\t -~]+$").then(|value, node| {
        HeaderValue::try_from(&value).map_err(|_| node.must_be("one line of printable text"))?;
        Ok(value)
    })
}

fn variable() -> Shape<String> {
    Shape::new(text().schema, variable_name).stating("pattern", "^[A-Z0-9_]+$")
}

pub fn variable_name(node: &Node) -> Result<String> {
    let name = node.text()?;
    // Lower case is refused too: a key pasted here by mistake would be printed and stored.
    if name.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_')) {
        return Ok(name);
    }
    Err(node
        .must_be("the upper-case name of an environment variable, not the secret itself")
        .help("export MY_SECRET=..., and write MY_SECRET here"))
}
