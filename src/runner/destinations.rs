//! Finds, checks and pins every model on every server of a workload.

use std::sync::Arc;

use super::Host;
use crate::backend::{Server, Unready};
use crate::config::{Class, Destination, Workload};
use crate::error::{Error, Result};
use crate::pin::Pin;
use crate::terms::{Api, Prompt};

/// One model on one server, which has answered.
pub struct Connected {
    pub destination: Destination,
    /// The workload as this server and model see it.
    pub settings: Workload,
    pub server: Arc<Server>,
    pub pin: Pin,
    /// This names it in the pin and in messages.
    pub label: String,
}

/// What to do if a server lacks the model, but lists exactly one other.
#[derive(Clone, Copy, PartialEq)]
pub enum OtherModel {
    Refuse,
    /// The pin then shows the change.
    PinIt,
}

/// The result is in the order of `Workload::destinations`, and is never empty.
pub async fn connect(
    host: &mut Host,
    workload: &Workload,
    other: OtherModel,
) -> Result<Vec<Connected>, Unready> {
    let (mut all, destinations) = (Vec::<Connected>::new(), workload.destinations());
    for (destination, classes) in &destinations {
        let settings = workload.seen_from(destination, classes[0].api);
        let server = match host.connect(&settings).await {
            Err(Unready::OtherModel { serving: Some(serving), .. })
                if other == OtherModel::PinIt =>
            {
                *serving
            }
            Err(unready) if *destination != Destination::default() => {
                return Err(placed(unready.into(), workload, destination, classes[0]).into());
            }
            found => found?,
        };
        // Chat on the only server needs no request of its own, as its route was found already.
        let is_unusual = |class: &&&Class| destinations.len() > 1 || class.api != Api::Chat;
        for class in classes.iter().filter(is_unusual) {
            require_api(&server, class, workload).await?;
        }
        let pin = host.take_pin(&server, &settings).await;
        let label = label(workload, destination, classes[0]);
        all.push(Connected {
            destination: destination.clone(),
            settings,
            server: server.into(),
            pin,
            label,
        });
    }
    Ok(all)
}

/// Returns the first one's pin, with those of the others inside it.
pub fn whole_pin(all: &[Connected]) -> Pin {
    let mut pin = all[0].pin.clone();
    all[1..].iter().for_each(|other| pin.add_other(other.label.clone(), other.pin.clone()));
    pin
}

/// Says which replica serves another model than `url` does, if one does.
pub fn odd_replica(all: &[Connected], workload: &Workload) -> Option<String> {
    let is_replica = |one: &&Connected| (1..workload.pool_size()).contains(&one.destination.place);
    all.iter().filter(is_replica).find_map(|replica| {
        let first = all.iter().find(|one| one.destination.model == replica.destination.model)?;
        let differences = first.pin.other_model_in(&replica.pin);
        let (own, theirs) = (&first.server.endpoint.shown, &replica.server.endpoint.shown);
        let listed = differences.iter().map(|one| {
            format!("\n  {}\n    url      {}\n    replica  {}", one.name, one.pinned, one.found)
        });
        (!differences.is_empty()).then(|| {
            format!(
                "the replica {theirs} serves another model than {own}{}",
                listed.collect::<String>()
            )
        })
    })
}

/// Yields the models of each server together.
pub fn by_server(all: &[Connected]) -> impl Iterator<Item = &[Connected]> {
    all.chunk_by(|a, b| a.destination.place == b.destination.place)
}

/// Keeps the first model of each server.
pub fn each_server(all: &[Connected]) -> impl Iterator<Item = &Connected> {
    by_server(all).map(|models| &models[0])
}

fn label(workload: &Workload, Destination { place, model }: &Destination, class: &Class) -> String {
    let server = match *place {
        0 => None,
        replica if replica < workload.pool_size() => Some(format!("replica {replica}")),
        _ => Some(format!("server of {}", class.name.as_deref().unwrap_or_default())),
    };
    model.iter().cloned().chain(server).collect::<Vec<_>>().join(" on ")
}

/// Points an error at the setting that named the destination, where that is not `[server]`'s own.
fn placed(error: Error, workload: &Workload, destination: &Destination, class: &Class) -> Error {
    let (key, cure) = match (&class.url, &destination.model, &class.model) {
        (Some(_), ..) => ("class", "start that server, or correct the class's `url` or `model`"),
        (None, None, _) => {
            ("server.replicas", "start that replica with the same model, or correct its address")
        }
        (None, own, of_class) if own == of_class => {
            ("class", "give the class a `model` that the server has")
        }
        (None, ..) => (
            "prompts.own_fields",
            "a prompt's record names this model: have it served, or correct the record",
        ),
    };
    let whose = class
        .name
        .as_ref()
        .filter(|_| key == "class")
        .map(|name| format!("for the class `{name}`, "));
    Error::new(error.exit, whose.unwrap_or_default() + &error.message)
        .at(workload.origin(key))
        .help(cure)
}

/// Sends the class's smallest request. A server that is only busy or failing is left to the load.
async fn require_api(server: &Server, class: &Class, workload: &Workload) -> Result<()> {
    let sampling = class.sampling(&workload.sampling);
    // A strict server's refusal of a default is found and mended when it is pinned.
    let requests = server.probes(
        class.api,
        &sampling.without(&["temperature", "top_p", "presence_penalty", "frequency_penalty"]),
    );
    // Inference would warm a server that a stored workload of completions has always found cold, so
    // that route is sent a prompt that it must refuse.
    let is_invalid = class.api == Api::Completions;
    let body = match is_invalid {
        true => serde_json::json!({ "model": server.model, "prompt": {} }),
        false => requests.body(&Prompt::from_user("Hi")),
    };
    let Ok(reply) =
        server.endpoint.post(requests.route, &body, workload.server.startup_timeout).await
    else {
        return Ok(());
    };
    if !matches!((reply.status, is_invalid), (404 | 405 | 501, _) | (400 | 422, false)) {
        return Ok(());
    }
    let (endpoint, api) = (&server.endpoint, class.api.name());
    let words = format!(
        "{} at {} does not offer `{api}` for the model {}: {} answers {}",
        server.kind.title(),
        endpoint.shown,
        endpoint.secrets.quote(&server.model),
        requests.route,
        endpoint.complaint(&reply)
    );
    let key = if class.name.is_some() { "class" } else { "prompts.endpoint" };
    Err(Error::failed(words)
        .at(workload.origin(key))
        .help("choose another `endpoint`, or a `model` or `url` that offers this one"))
}
