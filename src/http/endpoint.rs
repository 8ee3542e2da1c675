//! The server's address and credentials, and bounded requests to its side routes.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::header::{ACCEPT_ENCODING, USER_AGENT};
use reqwest::{Client, Method, RequestBuilder};
use rustls::ClientConfig;
use serde_json::Value;
use url::Url;

use super::timed::{Dialler, Outgoing};
use super::{IDLE_CONNECTION, tls};
use crate::config::Workload;
use crate::error::{Error, Result};
use crate::os::{self, loopbacks};
use crate::secrets::{self, Secrets};
use crate::terms::error_text;

pub const SIDE_TIMEOUT: Duration = Duration::from_secs(20);
/// Ollama's vocabulary is the largest reply: tens of megabytes for the largest tokenizers.
const LARGEST_REPLY: usize = 128 << 20;

#[derive(Clone)]
pub struct Endpoint {
    pub url: Url,
    /// The URL with its secrets masked, which is safe to print.
    pub shown: String,
    pub secrets: Secrets,
    own: Base,
    /// The user's proxy, which gets the load in place of the server.
    via: Option<Base>,
    pub dialler: Arc<Dialler>,
    load_headers: HeaderMap,
    relays: Client,
    /// The client for side routes. It is separate, so that a slow scrape never holds up a call.
    side: Client,
}

#[derive(Clone)]
struct Base {
    url: Url,
    root: String,
    openai: String,
}

pub struct Reply {
    pub status: u16,
    pub body: Vec<u8>,
}

#[derive(Default)]
pub struct TransportFailure {
    pub words: String,
    pub refused: bool,
    /// No connection was made, so the server has seen nothing.
    pub never_sent: bool,
    /// This machine ran out of files or ports, which is not the server's doing.
    pub is_ours: bool,
}

impl TransportFailure {
    pub fn saying(words: impl Into<String>) -> Self {
        Self { words: words.into(), ..Self::default() }
    }
}

impl Endpoint {
    pub fn new(workload: &Workload) -> Result<Self> {
        Self::connecting_within(workload, None)
    }

    /// Sets a connect timeout, which suits a caller that has another server to fall back on.
    pub fn connecting_within(workload: &Workload, limit: Option<Duration>) -> Result<Self> {
        let url = workload.server.url.clone();
        let mut secrets = Secrets::default();
        let headers = headers(workload, &mut secrets)?;
        let urls = || [&url].into_iter().chain(&workload.server.via);
        // One set of secrets masks the replies of all the workload's servers.
        let in_settings = workload
            .urls()
            .into_iter()
            .chain(&workload.server.via)
            .flat_map(secrets::in_url)
            .chain(workload.server.command_secrets());
        in_settings.for_each(|secret| secrets.add(secret));
        secrets::in_fields(&workload.sampling.extra).iter().for_each(|secret| secrets.add(secret));

        let tls = tls::settings(workload)?;
        let relays = client(&headers, &tls, usize::MAX, limit)?;
        let side = client(&headers, &tls, 0, limit)?;
        // reqwest turns the URL's credentials into a Basic header, which a server could echo too.
        let basic =
            |url: &Url| side.get(url.clone()).build().ok()?.headers_mut().remove(AUTHORIZATION);
        for basic in urls().filter_map(basic) {
            basic.to_str().into_iter().for_each(|basic| secrets.add(basic));
        }
        let loaded = workload.server.via.as_ref().unwrap_or(&url);
        let mut load_headers = headers;
        load_headers.extend(basic(loaded).map(|basic| (AUTHORIZATION, basic)));
        load_headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let (shown, dialler) = (secrets::masked_url(&url), Dialler::new(loaded, &tls).into());
        let (own, via) = (Base::of(&url), workload.server.via.as_ref().map(Base::of));
        Ok(Self { url, shown, secrets, own, via, dialler, load_headers, relays, side })
    }

    /// Reads the address as the base of the OpenAI routes, with no `/v1` added. Returns `None` if
    /// none was added.
    pub fn without_v1(&self) -> Option<Self> {
        let added = self.own.openai.len() > self.own.url.path().trim_end_matches('/').len();
        added.then(|| self.rooted_at(&self.own.root, &self.own.root))
    }

    /// Reads the address without the `ending` of its path, if it has that ending.
    pub fn above(&self, ending: &str) -> Option<Self> {
        let root = self.own.root.strip_suffix(ending)?;
        Some(self.rooted_at(root, &format!("{root}/v1")))
    }

    /// A proxy that was given with the same path is read in the same way.
    fn rooted_at(&self, root: &str, openai: &str) -> Self {
        let mut moved = self.clone();
        let bases = [&mut moved.own].into_iter().chain(&mut moved.via);
        for base in bases.filter(|base| base.openai == self.own.openai) {
            (base.root, base.openai) = (root.to_owned(), openai.to_owned());
        }
        moved
    }

    pub fn route(&self, route: &str) -> Url {
        self.own.route(route)
    }

    /// Starts the request that a gateway passes on for a client. No `route` can change the host.
    pub fn relay(&self, method: Method, route: &str) -> RequestBuilder {
        self.relays.request(method, self.route(route))
    }

    pub fn outgoing(&self, route: &str, further: HeaderMap) -> Outgoing {
        let mut headers = self.load_headers.clone();
        headers.extend(further);
        Outgoing::post(&self.via.as_ref().unwrap_or(&self.own).route(route), headers)
    }

    pub async fn get(&self, route: &str) -> Result<Reply, TransportFailure> {
        self.get_within(route, SIDE_TIMEOUT).await
    }

    pub async fn get_within(
        &self,
        route: &str,
        limit: Duration,
    ) -> Result<Reply, TransportFailure> {
        self.send(self.side.get(self.route(route)), limit).await
    }

    pub async fn post(
        &self,
        route: &str,
        body: &Value,
        timeout: Duration,
    ) -> Result<Reply, TransportFailure> {
        let request = self.side.post(self.route(route)).header(CONTENT_TYPE, "application/json");
        self.send(request.body(body.to_string()), timeout).await
    }

    /// Returns the JSON that a route answers with, or the reason why there is none.
    pub async fn get_json(&self, route: &str) -> Result<Value, String> {
        self.json(route, self.get(route).await)
    }

    pub async fn post_json(&self, route: &str, body: &Value) -> Result<Value, String> {
        self.json(route, self.post(route, body, SIDE_TIMEOUT).await)
    }

    pub fn json(
        &self,
        route: &str,
        reply: Result<Reply, TransportFailure>,
    ) -> Result<Value, String> {
        match reply {
            Ok(reply) if reply.status == 200 => serde_json::from_slice(&reply.body)
                .map_err(|_| format!("{route} did not answer with JSON")),
            Ok(reply) => Err(format!("{route} answered {}", self.complaint(&reply))),
            Err(failure) => Err(format!("{route} did not answer: {}", failure.words)),
        }
    }

    /// Describes a bad reply by its status and the server's own message.
    pub fn complaint(&self, reply: &Reply) -> String {
        match self.secrets.quote(&error_text(&reply.body)) {
            words if words.is_empty() => reply.status.to_string(),
            words => format!("{} \"{words}\"", reply.status),
        }
    }

    async fn send(
        &self,
        request: RequestBuilder,
        timeout: Duration,
    ) -> Result<Reply, TransportFailure> {
        let mut response = request.timeout(timeout).send().await.map_err(|e| self.failure(e))?;
        let mut body = Vec::new();
        while let Some(bytes) = response.chunk().await.map_err(|e| self.failure(e))? {
            if body.len() + bytes.len() > LARGEST_REPLY {
                let words = format!("the reply is over {} MiB", LARGEST_REPLY >> 20);
                return Err(TransportFailure::saying(words));
            }
            body.extend_from_slice(&bytes);
        }
        Ok(Reply { status: response.status().as_u16(), body })
    }

    pub fn failure(&self, error: reqwest::Error) -> TransportFailure {
        let never_sent = error.is_connect();
        TransportFailure { never_sent, ..self.failure_from(&error.without_url()) }
    }

    pub fn failure_from(&self, error: &(dyn std::error::Error + 'static)) -> TransportFailure {
        let causes: Vec<_> = std::iter::successors(Some(error), |&cause| cause.source()).collect();
        let mut io_errors = causes.iter().filter_map(|cause| cause.downcast_ref::<io::Error>());
        let os_error = io_errors.find(|cause| cause.raw_os_error().is_some());
        let words = causes.last().unwrap_or(&error).to_string();

        TransportFailure {
            words: self.secrets.quote(&words),
            refused: os_error.is_some_and(|cause| cause.kind() == io::ErrorKind::ConnectionRefused),
            never_sent: false,
            is_ours: os_error.is_some_and(os::is_exhaustion),
        }
    }
}

impl Base {
    fn of(url: &Url) -> Self {
        let (root, openai) = split_path(url.path());
        Self { url: url.clone(), root, openai }
    }

    /// `/v1/...` goes under the OpenAI base that the user gave; any other route under the root.
    fn route(&self, route: &str) -> Url {
        let (path, query) = route.split_once('?').map_or((route, None), |(a, b)| (a, Some(b)));
        let mut url = self.url.clone();
        url.set_path(&match path.strip_prefix("/v1/") {
            Some(rest) => format!("{}/{rest}", self.openai),
            None => format!("{}{path}", self.root),
        });
        let queries: Vec<&str> = [self.url.query(), query].into_iter().flatten().collect();
        url.set_query(Some(queries.join("&").as_str()).filter(|query| !query.is_empty()));
        url
    }
}

/// Returns the server's root and the base of its OpenAI routes, from any route that a user may
/// paste.
fn split_path(path: &str) -> (String, String) {
    let path = path.trim_end_matches('/');
    let without = |endings: &[&str]| endings.iter().find_map(|ending| path.strip_suffix(ending));
    if let Some(root) = without(&["/api/chat", "/api/generate"]) {
        return (root.to_owned(), format!("{root}/v1"));
    }
    let base = without(&["/chat/completions", "/completions", "/models"])
        .or(path.ends_with("/v1").then_some(path))
        .map_or_else(|| format!("{path}/v1"), str::to_owned);
    (base.strip_suffix("/v1").unwrap_or(&base).to_owned(), base)
}

fn headers(workload: &Workload, secrets: &mut Secrets) -> Result<HeaderMap> {
    let settings = &workload.server;
    let from_env = |variable: &str, key| {
        let value = std::env::var(variable).unwrap_or_default().trim().to_owned();
        if value.is_empty() || HeaderValue::try_from(&value).is_err() {
            return Err(Error::input(format!("${variable} is not set to one line of text"))
                .at(workload.origin(key))
                .help(format!("export {variable}=... before you run stormgauge")));
        }
        Ok(value)
    };
    let mut pairs = Vec::new();
    if let Some(variable) = &settings.api_key_env {
        let key = from_env(variable, "server.api_key_env")?;
        pairs.push(("authorization", format!("Bearer {key}")));
    }
    for (name, variable) in &settings.header_env {
        pairs.push((name, from_env(variable, "server.header_env")?));
    }
    pairs.extend(settings.headers.iter().map(|(name, value)| (name.as_str(), value.clone())));

    let agent = concat!("stormgauge/", env!("CARGO_PKG_VERSION"));
    // Without `Accept-Encoding`, a server may compress its reply in any way.
    let usual = [(ACCEPT, "*/*"), (ACCEPT_ENCODING, "identity"), (USER_AGENT, agent)];
    let mut headers: HeaderMap =
        usual.into_iter().map(|(name, value)| (name, HeaderValue::from_static(value))).collect();
    for (name, value) in pairs {
        secrets.add(&value);
        // The name and the value were both checked where they were read.
        if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) {
            headers.insert(name, value);
        }
    }
    Ok(headers)
}

/// Builds a client that never retries, and contacts no address but the one that it is given.
fn client(
    headers: &HeaderMap,
    tls: &ClientConfig,
    idle_connections: usize,
    connect_timeout: Option<Duration>,
) -> Result<Client> {
    let mut builder = Client::builder()
        .default_headers(headers.clone())
        .tls_backend_preconfigured(tls.clone())
        .retry(reqwest::retry::never())
        .redirect(reqwest::redirect::Policy::none())
        .no_proxy()
        .pool_idle_timeout(IDLE_CONNECTION)
        .pool_max_idle_per_host(idle_connections)
        .resolve_to_addrs("localhost", &loopbacks());
    if let Some(limit) = connect_timeout {
        builder = builder.connect_timeout(limit);
    }
    // The policy's timeout must be the only one, because an overloaded server may not read for a
    // long time.
    os::without_tcp_user_timeout(builder)
        .build()
        .map_err(|cause| Error::failed(format!("cannot make a client: {cause}")))
}
