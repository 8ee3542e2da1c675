//! Finds out what answers at an address, and whether it serves the model.

use std::time::{Duration, Instant};

use serde_json::Value;

use super::compatible::Product;
use super::{Backend, Server, address, router};
use crate::config::Workload;
use crate::error::Error;
use crate::http::{Endpoint, Reply, SIDE_TIMEOUT};
use crate::os::Process;
use crate::terms::{NO_SUCH_MODEL, ServerKind};
use crate::{console, units};

const POLL: Duration = Duration::from_millis(20);

pub enum Unready {
    /// The server is up, but lacks the model. If it lists exactly one other, `serving` uses that
    /// one.
    OtherModel { error: Error, serving: Option<Box<Server>> },
    /// Anything else went wrong.
    Other(Error),
}

impl From<Error> for Unready {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// Waits until the server has started and loaded its model, and returns its reply to `/v1/models`.
pub async fn wait_until_ready(
    endpoint: &Endpoint,
    workload: &Workload,
    process: Option<&Process>,
) -> Result<Reply, Error> {
    let (started, patience) = (Instant::now(), workload.server.startup_timeout);
    let mut said_loading = false;
    loop {
        let state = match endpoint.get("/v1/models").await {
            Ok(reply) if is_loading(&reply, process.is_some()) => endpoint.complaint(&reply),
            // Some builds of llama.cpp list a model that they are still loading.
            Ok(reply) => match endpoint.get("/health").await {
                Ok(health) if is_loading(&health, process.is_some()) => endpoint.complaint(&health),
                _ => return Ok(reply),
            },
            Err(failure) if process.is_some() => failure.words,
            Err(failure) => return Err(unreachable(endpoint, workload, &failure.words)),
        };
        if let Some(exit) = process.and_then(Process::exit) {
            let output = process.map(Process::last_output).unwrap_or_default();
            return Err(Error::failed(format!("the server never became ready: {exit}{output}"))
                .at(workload.origin("server.command"))
                .help("run the command by hand, and correct it"));
        }
        if started.elapsed() > patience {
            let waited = units::time(patience);
            let words = format!("{} is not ready after {waited}: {state}", endpoint.shown);
            return Err(Error::failed(words)
                .at(workload.origin("server.url"))
                .help("check that the server listens there, or raise server.startup_timeout"));
        }
        if process.is_none() && !std::mem::replace(&mut said_loading, true) {
            console::progress("Waiting for the server to load its model");
        }
        tokio::time::sleep(POLL).await;
    }
}

fn is_loading(reply: &Reply, just_started: bool) -> bool {
    let says_so = String::from_utf8_lossy(&reply.body).contains("Loading model");
    (reply.status == 503 && says_so) || (just_started && matches!(reply.status, 502..=504))
}

fn unreachable(endpoint: &Endpoint, workload: &Workload, words: &str) -> Error {
    let cure = if words.contains("certificate") {
        "name the authority that signed its certificate with server.ca_file, or --ca-file"
    } else {
        "start the server, or correct the address: its host, its port, http or https"
    };
    Error::failed(format!("cannot reach {}: {words}", endpoint.shown))
        .at(workload.origin("server.url"))
        .help(cure)
}

impl Server {
    /// Identifies the server and chooses the model. `models` is what `wait_until_ready` returned.
    pub async fn detect(
        endpoint: Endpoint,
        workload: &Workload,
        models: Reply,
    ) -> Result<Self, Unready> {
        let (endpoint, models) = address::settle(endpoint, workload, models).await?;
        if (300..400).contains(&models.status) {
            return Err(unreachable(&endpoint, workload, "it redirects to another address").into());
        }
        check_access(&endpoint, workload, &models)?;
        let listed = address::listed_models(&models).unwrap_or_default();

        let found = recognise(&endpoint, &listed).await;
        let kind = choose_kind(&endpoint, workload, found)?;
        let mut is_router = false;
        if let Some(route) = kind.backend().guarded_route.or(found.backend().guarded_route)
            && let Ok(reply) = endpoint.get(route).await
        {
            if !kind.is_generic() {
                check_access(&endpoint, workload, &reply)?;
            }
            is_router = router::says_router(&reply);
        }
        let product =
            if found.is_generic() { Product::recognise(&endpoint, &listed).await } else { None };
        let chosen = choose_model(&endpoint, workload, kind, &listed).await;
        match (chosen, &listed[..]) {
            (Ok((model, listing)), _) => {
                Ok(Self { endpoint, kind, model, listing, is_router, product })
            }
            (Err(error), [only]) => {
                let (model, listing) = (id(only).to_owned(), only.clone());
                let serving = Self { endpoint, kind, model, listing, is_router, product };
                Err(Unready::OtherModel { error, serving: Some(serving.into()) })
            }
            (Err(error), []) => Err(error.into()),
            (Err(error), _) => Err(Unready::OtherModel { error, serving: None }),
        }
    }
}

fn check_access(endpoint: &Endpoint, workload: &Workload, reply: &Reply) -> Result<(), Error> {
    if !matches!(reply.status, 401 | 403) {
        return Ok(());
    }
    let words = format!("{} denies access: {}", endpoint.shown, endpoint.complaint(reply));
    let cure =
        "put the right key in a variable, and name it with server.api_key_env or --api-key-env";
    Err(Error::failed(words).at(workload.origin("server.api_key_env")).help(cure))
}

async fn recognise(endpoint: &Endpoint, listed: &[Value]) -> ServerKind {
    let first = |fits: &dyn Fn(&Backend) -> bool| {
        ServerKind::ALL.into_iter().find(|kind| fits(kind.backend()))
    };
    let owner = listed.first().and_then(|entry| entry["owned_by"].as_str());
    if let Some(kind) = owner.and_then(|owner| first(&|one| one.owned_by == Some(owner))) {
        return kind;
    }
    let root = endpoint.get("/").await.map(|reply| reply.body).unwrap_or_default();
    first(&|one| one.banner.is_some_and(|banner| root.starts_with(banner.as_bytes())))
        .unwrap_or_default()
}

fn choose_kind(
    endpoint: &Endpoint,
    workload: &Workload,
    found: ServerKind,
) -> Result<ServerKind, Error> {
    match workload.server.kind {
        // A server would accept another kind's names for sampling values, and silently ignore them.
        Some(wanted)
            if wanted != found
                && !wanted.is_generic()
                && !found.is_generic()
                && !found.was_generic() =>
        {
            let words = format!("{} is {}, not {}", endpoint.shown, found.title(), wanted.title());
            Err(Error::failed(words)
                .at(workload.origin("server.kind"))
                .help(r#"correct the address, or set kind = "auto""#))
        }
        // The stored pin must go on holding, and so the same requests must be sent.
        None if workload.server.is_pinned_as_generic && found.was_generic() => {
            Ok(ServerKind::OpenAi)
        }
        wanted => Ok(wanted.unwrap_or(found)),
    }
}

async fn choose_model(
    endpoint: &Endpoint,
    workload: &Workload,
    kind: ServerKind,
    listed: &[Value],
) -> Result<(String, Value), Error> {
    let origin = workload.origin("server.model");
    let names = endpoint.secrets.quote(&listed.iter().map(id).collect::<Vec<_>>().join(", "));
    let served = if listed.is_empty() {
        "it lists no models".to_owned()
    } else {
        format!("it serves {names}")
    };
    let Some(wanted) = &workload.server.model else {
        if let [only] = listed {
            return Ok((id(only).to_owned(), only.clone()));
        }
        let words = format!("no model is named for {}, and {served}", endpoint.shown);
        let cure = match listed {
            [] => {
                "name one with server.model, or --model; if the server has a list, correct the path in its address"
            }
            _ => "name one with server.model, or --model",
        };
        return Err(Error::input(words).at(origin).help(cure));
    };
    if let Some(entry) = listed.iter().find(|entry| is_listed_as(wanted, entry, kind)) {
        return Ok((wanted.clone(), entry.clone()));
    }

    let list_is_open = listed.is_empty() || listed.iter().any(|entry| id(entry).contains('*'));
    let takes_any_name = kind.is_generic() && list_is_open;
    let ask = async |model: &str, patience| {
        let (route, hello) = workload.prompts.endpoint.probe(model);
        endpoint.post(route, &hello, patience).await.ok()
    };
    // The first call for an alias may have to load its model.
    let patience = if takes_any_name { SIDE_TIMEOUT } else { workload.server.startup_timeout };
    let reply = ask(wanted, patience).await;
    reply.iter().try_for_each(|reply| check_access(endpoint, workload, reply))?;
    let refusal = reply.as_ref().filter(|reply| matches!(reply.status, 400 | 404 | 422));
    if takes_any_name && refusal.is_none() {
        return Ok((wanted.clone(), Value::Null));
    }
    // A list may lack aliases. But llama.cpp answers under any name, so an answer counts only if a
    // made-up name gets none.
    let is_taken = |reply: &Reply| matches!(reply.status, 200..300 | 429 | 503);
    if let Some(answer) = reply.as_ref().filter(|reply| is_taken(reply))
        && ask(NO_SUCH_MODEL, SIDE_TIMEOUT).await.is_some_and(|reply| !is_taken(&reply))
    {
        let answer = serde_json::from_slice::<Value>(&answer.body).unwrap_or_default();
        let behind = listed.iter().find(|entry| entry["id"] == answer["model"]);
        return Ok((wanted.clone(), behind.cloned().unwrap_or_default()));
    }
    let said = refusal.map(|reply| format!(" (it answers {})", endpoint.complaint(reply)));
    let said = said.unwrap_or_default();
    Err(Error::failed(format!("{} does not serve `{wanted}`{said}; {served}", endpoint.shown))
        .at(origin)
        .help("name a model that it serves with server.model, or --model"))
}

fn id(entry: &Value) -> &str {
    entry["id"].as_str().unwrap_or_default()
}

fn is_listed_as(wanted: &str, entry: &Value, kind: ServerKind) -> bool {
    let aliases = entry["aliases"].as_array().map_or(&[][..], Vec::as_slice);
    (kind.backend().is_same_model)(wanted, id(entry)) || aliases.iter().any(|alias| alias == wanted)
}

impl From<Unready> for Error {
    fn from(unready: Unready) -> Self {
        let (Unready::OtherModel { error, .. } | Unready::Other(error)) = unready;
        error
    }
}
