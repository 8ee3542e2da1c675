//! The servers and the models that a workload's calls go to.

use std::collections::{BTreeMap, BTreeSet};

use url::Url;

use super::{Class, OwnField, Workload};
use crate::terms::Api;

/// One model on one server. The workload's own model on `url` sorts first.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Destination {
    /// The server's place in `Workload::urls`.
    pub place: usize,
    /// `None` stands for `server.model`, or else for the only model that the server has.
    pub model: Option<String>,
}

impl Workload {
    /// Lists every server: `url`, its replicas, and then the classes' own.
    pub fn urls(&self) -> Vec<&Url> {
        let mut urls: Vec<_> =
            [&self.server.url].into_iter().chain(&self.server.replicas).collect();
        for url in self.classes.iter().flat_map(|class| &class.url) {
            urls.extend((!urls.contains(&url)).then_some(url));
        }
        urls
    }

    /// Counts `url` and its replicas.
    pub fn pool_size(&self) -> usize {
        1 + self.server.replicas.len()
    }

    /// Counts the servers that calls are routed among. The user's own proxy does its own routing.
    pub fn routed_servers(&self) -> usize {
        if self.server.via.is_some() { 1 } else { self.pool_size() }
    }

    /// Returns the place of the class's own server, if it has one.
    pub fn own_place(&self, class: &Class) -> Option<usize> {
        let own = class.url.as_ref()?;
        self.urls().into_iter().position(|url| url == own)
    }

    /// `named` is the model that the call's prompt names, if any.
    pub fn destination(&self, class: &Class, place: usize, named: Option<&str>) -> Destination {
        let is_own =
            |model: &&str| place < self.pool_size() && self.server.model.as_deref() == Some(model);
        let model = named.or(class.model.as_deref()).filter(|model| !is_own(model));
        Destination { place, model: model.map(str::to_owned) }
    }

    /// Lists every destination with the classes that call it. There is at least one.
    pub fn destinations(&self) -> BTreeMap<Destination, Vec<&Class>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for class in &self.classes {
            let places = self.own_place(class).map_or(0..self.pool_size(), |own| own..own + 1);
            for place in places {
                let of = |named: &Option<String>| self.destination(class, place, named.as_deref());
                let own: BTreeSet<_> = class.prompt_models.iter().map(of).collect();
                own.into_iter()
                    .for_each(|destination| all.entry(destination).or_default().push(class));
            }
        }
        all
    }

    /// This needs no prompts, so it holds for a stored run too.
    pub fn has_several_destinations(&self) -> bool {
        self.destinations().len() > 1 || self.prompts.own_fields.contains(&OwnField::Model)
    }

    /// Returns the settings with which a destination is found and pinned, as if it were the only one.
    pub fn seen_from(&self, destination: &Destination, api: Api) -> Self {
        let mut own = self.clone();
        let server = &mut own.server;
        server.url = self.urls()[destination.place].clone();
        let is_in_pool = destination.place < self.pool_size();
        if !is_in_pool {
            (server.via, server.kind, server.model) = (None, None, None);
            (server.command, server.replicas) = (Vec::new(), Vec::new());
        }
        // What the workload says of its own model does not hold for another.
        if !is_in_pool || destination.model.is_some() {
            (server.weights, server.model) = (None, destination.model.clone());
            own.declared.retain(|name, _| is_in_pool && name.starts_with("runtime."));
        }
        own.prompts.endpoint = api;
        own
    }
}
