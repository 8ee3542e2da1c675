//! Takes a pin of a running server.

use serde_json::{Value, json};

use crate::backend::{Server, weights};
use crate::config::{Sampling, Workload};
use crate::os::LocalServer;
use crate::pin::{Field, Pin, Source, usual_names};
use crate::sim::ServerProfile;
use crate::telemetry::Gpus;

/// Takes the pin. An error in `local` or `gpus` says why this machine's files or GPUs are not the
/// server's.
pub async fn take(
    server: &Server,
    workload: &Workload,
    local: &Result<LocalServer, String>,
    gpus: &Result<Gpus, String>,
) -> Pin {
    let mut found = (server.kind.backend().describe)(server, workload).await;
    let mut pin = std::mem::take(&mut found.pin);
    pin.set("model.name", Field::known(Source::Reported, server.model.as_str()));

    let (given, local_files) = (workload.server.weights.clone(), local.clone());
    let inspect = move || weights::inspect(given, found, &local_files);
    let on_disk = tokio::task::spawn_blocking(inspect).await.unwrap_or_default();
    for (name, field) in on_disk.fields() {
        // Our own hash of the weights replaces a reported one. For other fields, the server knows
        // best what it loaded.
        if pin.value(&name).is_none() || (name == "model.weights" && field.value().is_some()) {
            pin.set(&name, field.clone());
        }
    }

    pin.set("hardware.gpu", gpu_models(local, gpus).await);
    let driver = gpus.as_ref().map_err(String::clone).and_then(Gpus::driver);
    pin.set("hardware.driver", Field::new(Source::Reported, driver));
    for field in pin.fields_mut() {
        if let Field::Known { value: Value::String(text), source: Source::Reported, .. } = field {
            *text = server.endpoint.secrets.quote(text);
        }
    }

    pin.set("runtime.server", Field::known(Source::Reported, json!(server.kind)));
    with_settings(pin, workload)
}

/// Lists the server's GPUs, or all of the machine's if the server's are not known. The model must be
/// loaded already, or no process of the server is on a GPU.
async fn gpu_models(local: &Result<LocalServer, String>, gpus: &Result<Gpus, String>) -> Field {
    let (local, gpus) = match (local, gpus) {
        (Ok(local), Ok(gpus)) => (local.clone(), gpus.clone()),
        (_, Err(why)) | (Err(why), _) => return Field::unknown(why),
    };
    let all = Field::known(Source::Reported, gpus.models(|_| true));
    match gpus.of_server(local).await {
        Some(own) => {
            Field::known(Source::Reported, gpus.models(|index| own.contains(&index))).revising(&all)
        }
        None => all,
    }
}

/// Returns the pin of a simulated server. All its values are marked as declared.
pub fn of_simulation(profile: &ServerProfile, workload: &Workload) -> Pin {
    let mut pin = Pin::default();
    pin.set("model.name", Field::known(Source::Declared, "simulated"));
    pin.set("runtime.server", Field::known(Source::Declared, json!(profile.kind)));
    pin.set("runtime.build", Field::known(Source::Declared, "simulated"));
    pin.set("runtime.slots", Field::known(Source::Declared, profile.slots));
    let sizes = [
        ("runtime.engines", profile.engines),
        ("runtime.batch_tokens", profile.batch_tokens),
        ("runtime.kv_tokens", profile.kv_tokens),
        ("runtime.block_tokens", profile.block_tokens),
    ];
    sizes.into_iter().for_each(|(name, size)| pin.set(name, Field::known(Source::Declared, size)));
    with_settings(pin, workload)
}

/// Returns the fields that a workload and its pin file state, without asking a server.
pub fn as_written(mut pinned: Pin, workload: &Workload) -> Pin {
    if let Some(model) = &workload.server.model {
        pinned.set("model.name", Field::known(Source::Declared, model.as_str()));
    }
    let mut pin = with_settings(pinned, workload);
    pin.retain(|field| field.value().is_some());
    pin
}

/// Returns the sampling without the fields that the pinned server refused.
pub fn as_sent(sampling: &Sampling, pin: &Pin) -> Sampling {
    let (mut refused, dispensable) = (pin.omitted(), sampling.dispensable());
    refused.retain(|name| dispensable.contains(&name.as_str()));
    sampling.without(&refused)
}

fn with_settings(mut pin: Pin, workload: &Workload) -> Pin {
    let sampling = as_sent(&workload.sampling, &pin);
    for (name, value) in json!(sampling).as_object().into_iter().flatten() {
        // An omitted limit on tokens is still sent, under another name.
        let is_sent = !sampling.omits(name) || name == "max_tokens";
        let value = if is_sent { value.clone() } else { "not sent".into() };
        pin.set(&format!("sampling.{name}"), Field::known(Source::Declared, value));
    }
    let by_class = workload.classes.iter().filter_map(|class| {
        let settings = json!({ "max_tokens": class.max_tokens, "stream": class.streams });
        Some((class.name.clone()?, settings))
    });
    pin.set("sampling.classes", Field::known(Source::Declared, by_class.collect::<Value>()));
    for name in usual_names().chain(workload.declared.keys().cloned()) {
        match (pin.get(&name), workload.declared.get(&name)) {
            (Some(Field::Known { .. }), _) | (Some(_), None) => {}
            (_, Some(value)) => pin.set(&name, Field::known(Source::Declared, value.clone())),
            (None, None) => pin.set(&name, Field::unknown(Field::NOT_REPORTED)),
        }
    }
    pin
}
