//! A job with its server found and its pin checked.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::destinations::{self, Connected, OtherModel};
use super::simulated::Simulated;
use super::{Host, fault_method, pinning, sizing};
use crate::api::Freshness;
use crate::backend::{Server, Unready};
use crate::config::{Class, Destination, Reuse, Workload};
use crate::console;
use crate::error::{Error, Exit, Result};
use crate::pin::{Difference, Pin};
use crate::plan::Job;
use crate::record::{Recorder, RunEvent};
use crate::sim::ServerProfile;
use crate::terms::{Api, Warning, WarningCode};

pub struct Target {
    pub job: Job,
    pub site: Site,
    /// The pin as it was found before any load.
    pub pin: Pin,
    /// The process of `server.command` is the server itself, so faults can be done to it.
    pub owns_process: bool,
    /// The warnings that go into every arm's records.
    pub warnings: Vec<Warning>,
    /// This is empty unless there are several models.
    model_names: BTreeMap<Destination, String>,
    has_several_servers: bool,
}

pub enum Site {
    /// The list is never empty.
    Real(Vec<Connected>),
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
        Ok(Self::new(job, Site::Simulated(simulated.into()), pin, warnings))
    }

    /// Returns every model on every server. The list is empty if the server is simulated.
    pub fn connected(&self) -> &[Connected] {
        if let Site::Real(all) = &self.site { all } else { &[] }
    }

    /// Returns the first server, or `None` if the server is simulated.
    pub fn server(&self) -> Option<&Arc<Server>> {
        self.connected().first().map(|first| &first.server)
    }

    /// Returns where a call goes, once the router has chosen `replica` for it.
    pub fn destination(&self, class: &Class, prompt: usize, replica: usize) -> Destination {
        let (workload, named) =
            (&self.job.workload, &self.job.prompts.prompts[prompt].content().model);
        workload.destination(class, workload.own_place(class).unwrap_or(replica), named.as_deref())
    }

    /// Returns the place and the model that the records give a destination. Each is `None` if there
    /// is only one, or if the user's proxy chose it.
    pub fn recorded(&self, destination: &Destination) -> (Option<usize>, Option<String>) {
        let workload = &self.job.workload;
        let is_known = workload.server.via.is_none() || destination.place >= workload.pool_size();
        (
            Some(destination.place).filter(|_| self.has_several_servers && is_known),
            self.model_names.get(destination).cloned(),
        )
    }

    pub async fn open(host: &mut Host, mut job: Job, allow_drift: bool) -> Result<Self> {
        // If the workload and its pin agree on the model, then it is the server that has changed.
        let other = if !allow_drift && pins_its_model(&job) {
            OtherModel::PinIt
        } else {
            OtherModel::Refuse
        };
        let all = destinations::connect(host, &job.workload, other).await?;
        let (pin, Connected { server, settings, .. }) = (destinations::whole_pin(&all), &all[0]);
        let mut warnings = ignored_sampling(&all, &job.workload);
        let sent = all
            .iter()
            .fold(job.workload.sampling.clone(), |sent, one| pinning::as_sent(&sent, &one.pin));
        let refused = sent.omit.iter().filter(|name| !job.workload.sampling.omits(name));
        warnings.extend(refused.map(|name| left_out(name)));
        if all.iter().any(|one| one.pin.is_of_serve()) {
            let words = "the server at this address is the simulated one of `stormgauge serve`, so no figure is a real server's";
            warnings.push(Warning::new(WarningCode::SimulatedServer, words));
        }
        job.workload.sampling = sent;
        warnings.extend(host.gpu_doubt(server, &job.workload).await?);
        if let Some(words) = destinations::odd_replica(&all, &job.workload) {
            if !allow_drift {
                return Err(Error::new(Exit::Drift, words)
                    .at(job.workload.origin("server.replicas"))
                    .help("start every replica with the same model, or run with --allow-drift"));
            }
            warnings.push(Warning::new(WarningCode::PinDrift, words));
        }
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
            let path = job.pinned_by.clone().or(job.workload.pin.clone()).unwrap_or_default();
            let (path, drift) = (path.display(), listed(&drift));
            let words = format!("the server or the settings differ from {path}{drift}");
            if !allow_drift {
                let cure = match job.pinned_by {
                    Some(_) => {
                        "start the server that this run was made on, or run with --allow-drift"
                    }
                    None => {
                        "undo the change, accept it with `stormgauge pin`, or run with --allow-drift"
                    }
                };
                return Err(Error::new(Exit::Drift, words)
                    .at(job.workload.origin("pin"))
                    .help(cure));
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
        for Connected { server, .. } in &all {
            let model = server.endpoint.secrets.quote(&server.model);
            let (kind, address) = (server.kind.title(), &server.endpoint.shown);
            console::progress_once(format!("Found {kind} at {address}, serving {model}"));
        }
        warnings.extend(sizing::fit_context(&mut job, &pin)?);
        warnings.extend(sizing::find_sizer(&job, server, settings.prompts.endpoint).await);
        let owns_process = fault_method::prepare(host, &all, &job.workload).await?;
        Ok(Self { owns_process, ..Self::new(job, Site::Real(all), pin, warnings) })
    }

    fn new(job: Job, site: Site, pin: Pin, warnings: Vec<Warning>) -> Self {
        let workload = &job.workload;
        let all = if let Site::Real(all) = &site { &all[..] } else { &[] };
        let name = |destination: Destination| {
            // Replicas may spell their model in other ways, so all go by the name on `url`.
            let place =
                if destination.place < workload.pool_size() { 0 } else { destination.place };
            let first = Destination { place, model: destination.model.clone() };
            let found = all.iter().find(|one| one.destination == first);
            let found = found.map(|one| one.server.endpoint.secrets.quote(&one.server.model));
            let own = workload.server.model.clone().filter(|_| place == 0);
            let name =
                found.or(first.model).or(own).unwrap_or_else(|| format!("simulated {place}"));
            (destination, name)
        };
        let mut model_names: BTreeMap<_, _> =
            workload.destinations().into_keys().map(name).collect();
        if model_names.values().collect::<BTreeSet<_>>().len() == 1 {
            model_names.clear();
        }
        let has_several_servers = workload.urls().len() > 1;
        Self { job, site, pin, owns_process: false, warnings, model_names, has_several_servers }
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
        let pin = match destinations::connect(host, workload, OtherModel::PinIt).await {
            Ok(all) => destinations::whole_pin(&all),
            Err(Unready::OtherModel { error, .. } | Unready::Other(error)) => {
                let words = format!("the pin could not be checked at the end: {}", error.message);
                warn(WarningCode::PinUnchecked, words);
                return None;
            }
        };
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

fn ignored_sampling(all: &[Connected], workload: &Workload) -> Vec<Warning> {
    let mut doubts = Vec::new();
    for (one, classes) in all.iter().zip(workload.destinations().values()) {
        for class in classes {
            doubts.extend(match class.api {
                Api::Chat | Api::Completions => {
                    (one.server.kind.backend().ignored_sampling)(&workload.sampling)
                }
                api => api.doubtful_sampling(&workload.sampling),
            });
        }
    }
    let mut said = BTreeSet::new();
    doubts.retain(|words| said.insert(words.clone()));
    doubts.into_iter().map(|words| Warning::new(WarningCode::SamplingIgnored, words)).collect()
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
