//! A job with its server found and its pin checked.

use std::sync::Arc;

use super::simulated::Simulated;
use super::{Host, fault_method, pinning, sizing};
use crate::api::Freshness;
use crate::backend::{Server, Unready};
use crate::config::Reuse;
use crate::console;
use crate::error::{Error, Exit, Result};
use crate::pin::{Difference, Pin};
use crate::plan::Job;
use crate::record::{Recorder, RunEvent};
use crate::sim::ServerProfile;
use crate::terms::{Warning, WarningCode};

pub struct Target {
    pub job: Job,
    pub site: Site,
    /// The pin as it was found before any load.
    pub pin: Pin,
    /// The process of `server.command` is the server itself, so faults can be done to it.
    pub owns_process: bool,
    /// The warnings that go into every arm's records.
    pub warnings: Vec<Warning>,
}

pub enum Site {
    /// The replicas that serve the model. There is at least one.
    Real(Vec<Arc<Server>>),
    Simulated(Box<Simulated>),
}

/// How far a pass may hit the server's prompt cache.
pub enum Caching {
    /// The workload's `reuse` decides.
    AsAsked,
    /// The workload's `reuse` decides, but under `cached` only passes with this mark share cache
    /// entries.
    Apart(String),
    /// The pass runs as if `reuse` were `fresh`.
    Fresh,
    /// Nothing may hit the cache, not even a shared prefix.
    Bypassed,
}

impl Target {
    pub fn simulated(mut job: Job, model: ServerProfile) -> Result<Self> {
        let pin = pinning::of_simulation(&model, &job.workload);
        let simulated = Simulated::new(model);
        let warnings = sizing::fit_context(&mut job, &pin)?;
        Ok(Self {
            job,
            site: Site::Simulated(simulated.into()),
            pin,
            owns_process: false,
            warnings,
        })
    }

    /// Returns the first replica, or `None` if the server is simulated.
    pub fn server(&self) -> Option<&Arc<Server>> {
        if let Site::Real(replicas) = &self.site { replicas.first() } else { None }
    }

    pub fn replica_count(&self) -> usize {
        if let Site::Real(replicas) = &self.site { replicas.len() } else { 1 }
    }

    pub async fn open(host: &mut Host, mut job: Job, allow_drift: bool) -> Result<Self> {
        let server = match host.connect(&job.workload).await {
            // The workload and its pin agree on the model, so it is the server that has changed.
            Err(Unready::OtherModel { serving: Some(serving), .. })
                if !allow_drift && pins_its_model(&job) =>
            {
                *serving
            }
            other => other?,
        };
        let pin = host.take_pin(&server, &job.workload).await;
        let ignored = (server.kind.backend().ignored_sampling)(&job.workload.sampling).into_iter();
        let mut warnings: Vec<_> =
            ignored.map(|words| Warning::new(WarningCode::SamplingIgnored, words)).collect();
        let sent = pinning::as_sent(&job.workload.sampling, &pin);
        let refused = sent.omit.iter().filter(|name| !job.workload.sampling.omits(name));
        warnings.extend(refused.map(|name| left_out(name)));
        if pin.is_of_serve() {
            let words = "the server at this address is the simulated one of `stormgauge serve`, so no figure is a real server's";
            warnings.push(Warning::new(WarningCode::SimulatedServer, words));
        }
        job.workload.sampling = sent;
        warnings.extend(host.gpu_doubt(&server, &job.workload).await?);
        for (name, declared) in &job.workload.declared {
            if let Some(found) = pin.value(name).filter(|&found| found != declared) {
                let words = format!(
                    "{name} is declared as {declared} but found to be {found}, which counts"
                );
                warnings.push(Warning::new(WarningCode::DeclaredDiffers, words));
            }
        }

        let drift = job.pinned.as_ref().map(|pinned| pinned.differences(&pin)).unwrap_or_default();
        if !drift.is_empty() {
            let path = job.workload.pin.clone().unwrap_or_default();
            let (path, drift) = (path.display(), listed(&drift));
            let words = format!("the server or the settings differ from {path}{drift}");
            if !allow_drift {
                return Err(Error::new(Exit::Drift, words).at(job.workload.origin("pin")).help(
                    "undo the change, accept it with `stormgauge pin`, or run with --allow-drift",
                ));
            }
            warnings.push(Warning::new(WarningCode::PinDrift, words));
        }
        if let Some(like) = &job.like {
            let fields = like.pin.differences(&pin).into_iter().map(|difference| difference.name);
            let changed: Vec<_> =
                like.changed.iter().map(|&key| key.to_owned()).chain(fields).collect();
            if !changed.is_empty() {
                let (id, changed) = (&like.id, changed.join(", "));
                let words =
                    format!("the load is that of run {id}, but these differ from it: {changed}");
                warnings.push(Warning::new(WarningCode::LikeDiffers, words));
            }
        }
        let model = server.endpoint.secrets.quote(&server.model);
        let (kind, address) = (server.kind.title(), &server.endpoint.shown);
        console::progress(format_args!("Found {kind} at {address}, serving {model}"));
        warnings.extend(sizing::fit_context(&mut job, &pin)?);
        warnings.extend(sizing::find_sizer(&mut job, &server).await);
        let owns_process = fault_method::prepare(host, &server, &job.workload, &pin).await?;
        Ok(Self { job, site: Site::Real(vec![server.into()]), pin, owns_process, warnings })
    }

    /// Returns the freshness of each class, followed by that of traces.
    pub fn freshness(&self, caching: &Caching) -> Vec<Freshness> {
        let of_class = |shared_messages| match (caching, self.job.workload.prompts.reuse) {
            (Caching::Bypassed, _) => Freshness::Fresh { shared_messages: 0 },
            (Caching::Fresh, _) | (_, Reuse::Fresh) => Freshness::Fresh { shared_messages },
            (Caching::AsAsked, Reuse::Cached) => Freshness::AsIs,
            (Caching::Apart(mark), Reuse::Cached) => {
                Freshness::Apart { shared_messages, mark: mark.clone() }
            }
        };
        self.job.shared_messages().map(of_class).collect()
    }

    /// Takes the pin again after the load, and returns what has changed, in words.
    pub async fn recheck(&self, host: &mut Host, recorder: &Recorder) -> Option<String> {
        self.server()?;
        let workload = &self.job.workload;
        let warn = |code, words| recorder.event(RunEvent::Warning(Warning::new(code, words)));
        // The server is detected again, because it may have come back with another model.
        let server = match host.connect(workload).await {
            Ok(server) => server,
            Err(Unready::OtherModel { serving: Some(serving), .. }) => *serving,
            Err(Unready::OtherModel { error, .. } | Unready::Other(error)) => {
                let words = format!("the pin could not be checked at the end: {}", error.message);
                warn(WarningCode::PinUnchecked, words);
                return None;
            }
        };
        let pin = host.take_pin(&server, workload).await;
        let differences = self.pin.differences(&pin).into_iter();
        // A field that a busy server fails to report counts as unchecked, and not as changed.
        let (changed, unchecked): (Vec<_>, _) =
            differences.partition(|field| field.found.value().is_some());
        recorder.event(RunEvent::PinChecked { pin });
        if !unchecked.is_empty() {
            let words =
                format!("a part of the pin could not be checked at the end{}", listed(&unchecked));
            warn(WarningCode::PinUnchecked, words);
        }
        let words = format!("the server changed during the run{}", listed(&changed));
        (!changed.is_empty())
            .then_some(words)
            .inspect(|words| warn(WarningCode::PinDrift, words.clone()))
    }
}

fn left_out(field: &str) -> Warning {
    let effect = match field {
        "max_tokens" => "the limit is sent as `max_completion_tokens`",
        "stream_options" => "it is left out, and token counts may be unknown",
        "temperature" => {
            "it is left out, and the server samples at its own temperature; to choose one, set \
             sampling.temperature"
        }
        _ => "it is left out, which in the OpenAI API means the same",
    };
    let words = format!("the server refuses the default `{field}`, so {effect}");
    Warning::new(WarningCode::SamplingIgnored, words)
}

fn pins_its_model(job: &Job) -> bool {
    let pinned = job.pinned.as_ref().and_then(|pinned| pinned.text("model.name"));
    pinned.is_some() && pinned == job.workload.server.model
}

fn listed(differences: &[Difference]) -> String {
    differences.iter().map(Difference::to_string).collect()
}
