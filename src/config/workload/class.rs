//! A kind of traffic with its own prompts, share, priority, deadline and retry layers.

use std::time::Duration;

use serde_json::{Value, json};
use url::Url;

use super::{
    Images, PromptSettings, PromptSource, Sampling, TaskShape, prompts, server, task_shape,
};
use crate::config::retry::{RetryRule, layers};
use crate::error::{Error, Result};
use crate::input::shape::*;
use crate::input::{Node, Origin, settings, written};
use crate::secrets::masked_url;
use crate::terms::{Api, Priority};

const MOST_CLASSES: usize = 32;

settings! {
    #[derive(Clone)]
    pub struct Class, fn read(node, defaults: &Defaults) {
        /// Figures and limits go by it
        let name = name(), required r#"name = "chat""#;
        /// Of each phase's calls
        pub share: f64 = percent(0.001..=100.0), required r#"share = "50%""#;
        /// At the gateway; default normal
        pub priority: Priority = choice(&Priority::ALL), default Priority::Normal;
        /// Default: the workload's
        pub deadline: Option<Duration> = duration().map(Some), default defaults.deadline;
        /// Default: the workload's
        pub max_tokens: u64 = whole(1..=i32::MAX as u64), default defaults.sampling.max_tokens;
        /// Default: the workload's
        let stream = switch(), default defaults.sampling.stream;
        /// Default: the workload's
        let prompts = PromptSource::shape();
        /// Default: the workload's
        let endpoint = choice(&Api::ALL), default defaults.asked.endpoint;
        /// Default: the workload's, or else the only one at the class's own `url`
        pub model: Option<String> = text();
        /// A server of its own, which is already running; default: the workload's
        pub url: Option<Url> = server::address();
        /// For embeddings, the prompts in one call; for rerank, the prompts that are its documents
        let batch = prompts::batch();
        /// Made-up images to add to each prompt; default: the workload's
        let images = Shape::new(Images::schema(), Images::read);
        /// Its own layers, outside the policy's
        let retry = layers("class"), read_as layers(&name), default Vec::new();
        /// Default: the workload's
        let conversation = task_shape::conversation();
        /// Default: the workload's
        let fan_out = task_shape::fan_out();
    }
    derived {
        /// The name is `None` for the one class of a workload that names none.
        pub name: Option<String> = Some(name);
        pub streams: bool = stream && endpoint.generates_tokens();
        pub api: Api = endpoint;
        pub batch: Option<u64> =
            batch.or(defaults.asked.batch.filter(|_| !endpoint.generates_tokens()));
        pub images: Option<Images> =
            images.or(defaults.asked.images.filter(|_| endpoint.takes_dialogues()));
        /// `sampling.extra` is meant for the workload's own API, and another kind may refuse it.
        pub takes_extra: bool =
            endpoint.generates_tokens() == defaults.asked.endpoint.generates_tokens();
        /// The models that its prompts name, once they are read. `None` stands for the class's own.
        pub prompt_models: Vec<Option<String>> = vec![None];
        pub prompts: PromptSource =
            prompts.or(defaults.prompts.cloned()).ok_or_else(|| PromptSource::missing(node))?;
        pub task_shape: TaskShape = conversation.or(fan_out).unwrap_or(defaults.task_shape);
        /// A class's layers stand outside the policy's.
        pub layers: Vec<(RetryRule, Origin)> = retry;
    }
    check_keys task_shape::refuse_both;
}

/// What a class takes from its workload, where it says nothing else.
pub struct Defaults<'a> {
    pub deadline: Option<Duration>,
    pub asked: &'a PromptSettings,
    pub sampling: &'a Sampling,
    pub prompts: Option<&'a PromptSource>,
    pub task_shape: TaskShape,
}

pub fn list_schema() -> Value {
    list(unread(Class::schema())).stating("minItems", 1).stating("maxItems", MOST_CLASSES).schema
}

pub fn read_all(top: &Node, defaults: &Defaults) -> Result<Vec<Class>> {
    let Some(list) = top.find("class") else {
        return match defaults.prompts {
            Some(prompts) => Ok(vec![defaults.class(prompts)]),
            None => Err(PromptSource::missing(top.require("prompts", "[prompts] with its file")?)),
        };
    };
    let classes = list.list(|node| Class::read(node, defaults))?;
    if classes.len() > MOST_CLASSES {
        return Err(list.must_be(format_args!("a list of at most {MOST_CLASSES} classes")));
    }
    list.require_unique_names(classes.iter().flat_map(|class| &class.name))?;
    let total: f64 = classes.iter().map(|class| class.share).sum();
    if (total - 100.0).abs() > 0.5 {
        return Err(list
            .error(format!("the classes' shares add up to {total}%"))
            .help("make them add up to 100%: they divide each phase's calls"));
    }
    Ok(classes)
}

impl Defaults<'_> {
    fn class(&self, prompts: &PromptSource) -> Class {
        Class {
            name: None,
            share: 100.0,
            priority: Priority::Normal,
            deadline: self.deadline,
            max_tokens: self.sampling.max_tokens,
            streams: self.sampling.stream && self.asked.endpoint.generates_tokens(),
            api: self.asked.endpoint,
            model: None,
            url: None,
            batch: self.asked.batch,
            images: self.asked.images,
            takes_extra: true,
            prompt_models: vec![None],
            prompts: prompts.clone(),
            task_shape: self.task_shape,
            layers: Vec::new(),
        }
    }
}

impl Class {
    pub fn sampling(&self, shared: &Sampling) -> Sampling {
        let extra = if self.takes_extra { shared.extra.clone() } else { Default::default() };
        Sampling { max_tokens: self.max_tokens, stream: self.streams, extra, ..shared.clone() }
    }

    /// Refuses a setting that the class's API cannot carry. `origin` is the table that has it.
    pub fn refuse_unfit_settings(&self, origin: &Origin) -> Result<()> {
        let (api, generates) = (self.api.name(), self.api.generates_tokens());
        let unfit = [
            (
                "`batch`",
                self.batch.is_some() && generates,
                r#"set endpoint = "embeddings" or "rerank""#,
            ),
            (
                "`images`",
                self.images.is_some() && !self.api.takes_dialogues(),
                r#"set endpoint = "chat""#,
            ),
            (
                "a conversation",
                self.task_shape.conversation().is_some() && !generates,
                "move it to the classes that chat",
            ),
        ];
        match unfit.into_iter().find(|&(_, is_unfit, _)| is_unfit) {
            Some((what, _, cure)) => {
                Err(Error::input(format!("{what} has no meaning for the endpoint `{api}`"))
                    .at(origin)
                    .help(format!("remove it, or {cure}")))
            }
            None => Ok(()),
        }
    }

    /// Returns `None` for the unnamed class, which has only defaults.
    pub fn resolved(&self) -> Option<Value> {
        Some(json!({
            "name": self.name.as_ref()?,
            "share": format!("{}%", self.share),
            "priority": self.priority,
            "deadline": self.deadline.map(written),
            "max_tokens": self.max_tokens,
            "stream": self.streams,
            "endpoint": self.api,
            "model": self.model,
            "url": self.url.as_ref().map(masked_url),
            "batch": self.batch,
            "images": self.images,
            "prompts": self.prompts.resolved(),
            "conversation": self.task_shape.conversation(),
            "fan_out": self.task_shape.fan_out(),
            "retry": self.layers.iter().map(|(rule, _)| rule).collect::<Vec<_>>(),
        }))
    }
}
