//! Gathers a workload's prompts one at a time, so that a survey never holds their text.

use std::collections::BTreeSet;
use std::mem;
use std::num::NonZeroU32;
use std::sync::Arc;

use serde_json::{Value, json};

use super::checks::Checks;
use super::entry::{Content, Entry, Text};
use super::hasher::SetHasher;
use super::{Part, PromptSet, SyntheticText, TokenSizer};
use crate::config::{Class, OwnField, PromptSource, Synthetic, Workload};
use crate::digest;
use crate::error::{Error, Result};
use crate::quality::Expect;
use crate::terms::{Api, Prompt};
use crate::units::count;

/// This limit also counts later turns and the rows of traces.
const MOST_PROMPTS: usize = 10_000_000;
/// Each model is pinned and has figures of its own.
const MOST_MODELS: usize = 32;
/// Images are held in memory, as base64.
const MOST_IMAGE_BYTES: u64 = 4 << 30;

pub struct Loader<'a> {
    pub workload: &'a Workload,
    pub keeps_text: bool,
    pub set: PromptSet,
    pub checks: Checks,
    /// `finish` appends these turns to the other prompts. Until then, links to them count from 1.
    later_turns: Vec<Entry>,
    hasher: SetHasher,
    part: Part,
    opening: Option<Opening>,
    /// This is the class whose prompts are being added, or `None` for the rows of traces.
    pub class: Option<&'a Class>,
    models: BTreeSet<Option<String>>,
    image_bytes: u64,
}

/// A draft is a prompt that has not yet been added to the set.
pub struct Draft {
    pub text: Text,
    /// The prompt's hash is taken of these bytes.
    pub canonical: Vec<u8>,
    pub estimated_tokens: u64,
    pub max_tokens: Option<u64>,
    pub expect: Option<Arc<Expect>>,
    pub marked: bool,
    pub model: Option<String>,
}

/// An opening holds the system messages that all prompts of a part have shared so far.
struct Opening {
    messages: Vec<Value>,
    first_canonical: Vec<u8>,
    has_variety: bool,
}

impl Draft {
    pub fn written(prompt: Prompt) -> Self {
        let (canonical, estimated_tokens) = (prompt.canonical(), prompt.estimated_tokens());
        let text = Text::Written(prompt);
        Self {
            text,
            canonical,
            estimated_tokens,
            max_tokens: None,
            expect: None,
            marked: false,
            model: None,
        }
    }

    /// The hash covers the lengths and not the words, so it is the same under any tokenizer.
    /// `rest` stands for all else that shapes the text.
    pub fn made_up(synthetic_text: SyntheticText, max_tokens: Option<u64>, rest: u64) -> Self {
        let SyntheticText { tokens, shared_tokens, stream: [part, place], .. } = synthetic_text;
        let words = [tokens, shared_tokens, part, place, max_tokens.unwrap_or(0), rest];
        let canonical = words.map(u64::to_le_bytes).concat();
        let text = Text::MadeUp(synthetic_text);
        Self {
            text,
            canonical,
            estimated_tokens: tokens,
            max_tokens,
            expect: None,
            marked: false,
            model: None,
        }
    }

    /// Takes over what the prompt's record says of its call. Both are a part of the load.
    pub fn adopt(&mut self, model: Option<&str>, max_tokens: Option<u64>) {
        self.canonical.extend(model.into_iter().flat_map(str::bytes));
        self.canonical.extend(max_tokens.into_iter().flat_map(u64::to_le_bytes));
        (self.model, self.max_tokens) = (model.map(str::to_owned), max_tokens);
    }
}

impl<'a> Loader<'a> {
    pub fn new(workload: &'a Workload, keeps_text: bool) -> Self {
        let (set, checks, later_turns, hasher, part, opening) = Default::default();
        let (class, models, image_bytes) = Default::default();
        Self {
            workload,
            keeps_text,
            set,
            checks,
            later_turns,
            hasher,
            part,
            opening,
            class,
            models,
            image_bytes,
        }
    }

    /// Checks the prompts against the workload, once every class and trace has been added.
    pub fn check_and_finish(mut self) -> Result<PromptSet> {
        let workload = self.workload;
        self.set.traced = self.end_part(&PromptSource::Traces);
        for (class, part) in workload.classes.iter().zip(&mut self.set.parts) {
            if let PromptSource::Traces = class.prompts {
                *part = Part { further: part.further, ..self.set.traced };
            }
            if part.size == 0 {
                return Err(Error::input("no prompts are named, and these phases have no trace")
                    .at(workload.origin("prompts"))
                    .help("name some with prompts.file or --prompts"));
            }
            if class.task_shape.most_turns().is_some() && part.most_turns < 2 {
                let key = if class.name.is_some() { "class" } else { "conversation" };
                let cure = "use ShareGPT, MT-Bench or `messages` with several user turns, or give \
                            `turns` to synthetic prompts that are sized in `tokens`";
                let words = "a conversation is asked for, but no prompt has a second turn";
                return Err(Error::input(words).at(workload.origin(key)).help(cure));
            }
        }
        if workload.prompts.endpoint == Api::Completions {
            self.hasher.update("completions");
        }
        for (index, Class { api, batch, images, .. }) in workload.classes.iter().enumerate() {
            // The first release knew only these requests, and their hash must stay as it was.
            let is_plain =
                *api == workload.prompts.endpoint && matches!(api, Api::Chat | Api::Completions);
            if !is_plain || images.is_some() {
                self.hasher.update(&json!([index, api, batch, images]).to_string());
            }
        }
        if let Some(path) = &workload.prompts.tokenizer {
            let origin = workload.origin("prompts.tokenizer");
            if !self.set.needs_sizer {
                return Err(Error::input(
                    "`tokenizer` has no effect, as no prompt is made up to a count of tokens",
                )
                .at(origin)
                .help("remove it; it is for traces, and for synthetic prompts sized in `tokens`"));
            }
            self.set.sizer =
                TokenSizer::of_tokenizer(path).map_err(|error| error.at(origin))?.into();
            // A tokenizer's counts leave the chat template out, so the prompts are longer.
            self.hasher.update("tokenizer");
        }
        Ok(self.finish())
    }

    pub fn finish(mut self) -> PromptSet {
        self.set.notes.extend(self.checks.note);
        let before = self.set.prompts.len() as u32 - 1;
        self.set.prompts.append(&mut self.later_turns);
        for link in self.set.prompts.iter_mut().flat_map(|prompt| &mut prompt.next_turn) {
            *link = link.saturating_add(before);
        }
        PromptSet { sha256: self.hasher.finish(), ..self.set }
    }

    /// Adds one prompt, or the turns of one conversation.
    pub fn add(&mut self, mut turns: Vec<Draft>) -> Result<()> {
        self.hold_to_tools(&mut turns)?;
        let length = turns.len();
        if self.set.prompts.len() + self.later_turns.len() + length > MOST_PROMPTS {
            return Err(Error::input(format!(
                "there are over {} prompts",
                count(MOST_PROMPTS as u64)
            ))
            .help("use a part of them"));
        }
        self.part.turns += length as u64;
        self.part.most_turns = self.part.most_turns.max(length as u64);
        for (turn, draft) in turns.into_iter().enumerate() {
            match turn {
                0 => self.compare_opening(&draft),
                _ => self.hasher.update("then"),
            }
            let link = self.later_turns.len() + 1 + usize::from(turn > 0);
            let next_turn = NonZeroU32::new(link as u32).filter(|_| turn + 1 < length);
            let entry = Entry { next_turn, ..self.entry(draft)? };
            if turn == 0 { &mut self.set.prompts } else { &mut self.later_turns }.push(entry);
        }
        Ok(())
    }

    /// The first turn carries the tools for the whole conversation, unless the workload does.
    fn hold_to_tools(&mut self, turns: &mut [Draft]) -> Result<()> {
        let own = match turns.first().map(|turn| &turn.text) {
            Some(Text::Written(prompt)) => prompt.tools.get("tools"),
            _ => None,
        };
        let Some(tools) = own.or(self.workload.sampling.extra.get("tools")) else { return Ok(()) };
        let mut held = Vec::new();
        for turn in turns.iter() {
            let expect = turn.expect.as_ref().or(self.workload.quality.expect.as_ref());
            held.push(expect.map_or(Ok(None), |expect| self.checks.with_tools(expect, tools))?);
        }
        for (turn, held) in turns.iter_mut().zip(held) {
            turn.expect = held.or(turn.expect.take());
        }
        Ok(())
    }

    fn entry(&mut self, draft: Draft) -> Result<Entry> {
        let Draft { text, canonical, estimated_tokens, max_tokens, expect, marked, model } = draft;
        self.hasher.update_with_hash_of(&canonical);
        self.set.needs_sizer |= matches!(text, Text::MadeUp(_));
        if !self.models.contains(&model) {
            self.models.insert(model.clone());
        }
        self.check_fit(&text, canonical.len())?;
        let content = self.keeps_text.then(|| {
            let least_tokens = match &text {
                Text::Written(prompt) => prompt.least_tokens(),
                Text::MadeUp(synthetic_text) => synthetic_text.tokens * 3 / 4,
            };
            Box::new(Content { text, sha256: digest::of(canonical), least_tokens, marked, model })
        });
        let max_tokens = max_tokens.and_then(|tokens| NonZeroU32::new(tokens.try_into().ok()?));
        Ok(Entry { estimated_tokens, expect, max_tokens, next_turn: None, content })
    }

    /// Refuses a prompt that its class cannot send.
    fn check_fit(&mut self, text: &Text, bytes: usize) -> Result<()> {
        let api = self.class.map_or(self.workload.prompts.endpoint, |class| class.api);
        let batch = self.class.map_or(self.workload.prompts.batch, |class| class.batch);
        let written = if let Text::Written(prompt) = text { Some(prompt) } else { None };
        let is_plain = || written.is_none_or(Prompt::is_plain);
        let has_documents = || written.is_some_and(|prompt| prompt.documents() > 0);
        if self.workload.prompts.own_fields.contains(&OwnField::Images) && !is_plain() {
            self.image_bytes += bytes as u64;
        }
        let (words, cure) = match api {
            Api::Completions if !is_plain() => (
                "a plain completion cannot carry this prompt's tools or images",
                r#"set prompts.endpoint = "chat", or leave the record out"#,
            ),
            Api::Embeddings | Api::Rerank if !is_plain() => (
                "embeddings and rerank cannot carry this prompt's tools or images",
                "give the class prompts of plain text",
            ),
            Api::Rerank if batch.is_none() && !has_documents() => (
                "a prompt has no documents to rank",
                r#"write {"query": "...", "documents": ["...", "..."]}, or set batch = 20 to rank other prompts"#,
            ),
            Api::Embeddings | Api::Rerank if batch.is_some() && has_documents() => (
                "this record has a list of texts of its own, and `batch` would add more",
                "remove `batch`",
            ),
            _ if self.image_bytes > MOST_IMAGE_BYTES => {
                ("the images take over 4 GiB of memory", "use a part of the records")
            }
            _ if self.models.len() > MOST_MODELS => {
                ("the records name over 32 models", "use the records of fewer models")
            }
            _ => return Ok(()),
        };
        Err(Error::input(words).help(cure))
    }

    /// Returns the models that the prompts since the last call have named.
    pub fn take_models(&mut self) -> Vec<Option<String>> {
        mem::take(&mut self.models).into_iter().collect()
    }

    fn compare_opening(&mut self, draft: &Draft) {
        let before_last = match &draft.text {
            Text::Written(prompt) => &prompt.messages[..prompt.messages.len() - 1],
            Text::MadeUp(_) => &[],
        };
        let is_system =
            |message: &&Value| matches!(message["role"].as_str(), Some("system" | "developer"));
        let opening = self.opening.get_or_insert_with(|| Opening {
            messages: before_last.iter().take_while(is_system).cloned().collect(),
            first_canonical: draft.canonical.clone(),
            has_variety: false,
        });
        let alike = opening.messages.iter().zip(before_last).take_while(|(a, b)| a == b).count();
        opening.messages.truncate(alike);
        opening.has_variety |= draft.canonical != opening.first_canonical;
    }

    pub fn end_part(&mut self, source: &PromptSource) -> Part {
        // Copies of one prompt do not show which part of it would stay the same in real traffic.
        let opening = self.opening.take().filter(|opening| opening.has_variety);
        let shared = opening.map(|opening| opening.messages).unwrap_or_default();
        let (shared_messages, shared_tokens) = match source {
            PromptSource::Synthetic(Synthetic::Tokens(shape)) => {
                (usize::from(shape.shared_tokens > 0), shape.shared_tokens)
            }
            _ => (shared.len(), Prompt::estimate(&shared)),
        };
        let end = self.set.prompts.len();
        let part = mem::replace(&mut self.part, Part { first: end, ..Part::default() });
        Part { size: end - part.first, shared_messages, shared_tokens, ..part }
    }
}
