//! Reads and checks the prompts and traces of a workload before any load is sent.

mod checks;
mod entry;
mod file;
mod hasher;
mod images;
mod loader;
mod synthetic;
mod synthetic_text;
#[cfg(test)]
mod tests;
mod token_sizer;
mod trace;
mod traffic;
mod unused;

use std::borrow::Cow;
use std::collections::HashMap;
use std::io::Cursor;
use std::iter::successors;
use std::path::Path;
use std::sync::OnceLock;

pub use entry::Entry;
pub use images::made_up as made_up_images;
pub use synthetic_text::random_words;
pub use token_sizer::TokenSizer;
pub use trace::{Window, numbers};
pub use traffic::Traffic;

use crate::config::{Class, PromptSource, Shipped, Synthetic, TaskShape, Workload};
use crate::error::Result;
use crate::input::DataFile;
use crate::schedule::calls_per_task;
use crate::terms::{Api, DOCUMENT, Prompt, message};
use entry::Text;
use loader::{Draft, Loader};
use synthetic_text::{Blocks, SyntheticText};

pub const BUILTIN: &str = include_str!("../../workloads/prompts/support.jsonl");

#[derive(Default)]
pub struct PromptSet {
    /// The prompts of each class come first, then the rows of traces, then the later turns of
    /// conversations.
    pub prompts: Vec<Entry>,
    /// Each class has one part, which is never empty.
    pub parts: Vec<Part>,
    /// Holds the models that each class's prompts name. `None` stands for the class's own.
    models: Vec<Vec<Option<String>>>,
    /// This part holds the rows of all traces.
    pub traced: Part,
    /// Each phase with a trace has one window.
    pub windows: Vec<Window>,
    /// The hash covers the prompts' content and order, and not how the files were saved.
    pub sha256: String,
    /// The notes say what the files hold that will not be sent, and what was assumed of them.
    pub notes: Vec<String>,
    /// This is true if any text is made up to a count of tokens, and so needs `sizer`.
    pub needs_sizer: bool,
    /// The sizer is empty until a tokenizer or the server has counted.
    pub sizer: OnceLock<TokenSizer>,
}

#[derive(Clone, Copy, Default)]
pub struct Part {
    pub first: usize,
    pub size: usize,
    /// Every prompt opens with this many identical system messages, of about `shared_tokens` in
    /// all.
    pub shared_messages: usize,
    pub shared_tokens: u64,
    /// The part's prompts have this many turns in all, and its longest conversation has
    /// `most_turns`.
    pub turns: u64,
    pub most_turns: u64,
    /// A call also takes this many of the prompts after its own, as a batch or as documents.
    pub further: usize,
}

impl PromptSet {
    pub fn load(workload: &Workload) -> Result<Self> {
        read(workload, true)
    }

    /// Checks, counts and hashes everything, but keeps no text.
    pub fn survey(workload: &Workload) -> Result<Self> {
        read(workload, false)
    }

    /// Gives `workload` what its schedule must know of the files, so that a stored run needs none.
    pub fn settle(&self, workload: &mut Workload) {
        for (class, part) in workload.classes.iter_mut().zip(&self.parts) {
            if let TaskShape::Conversation { mean_turns, .. } = &mut class.task_shape {
                *mean_turns = part.turns as f64 / part.size as f64;
            }
        }
        for (class, models) in workload.classes.iter_mut().zip(&self.models) {
            // The rows of a trace name no model.
            let has_rows = self.traced.size > 0 && !models.contains(&None);
            class.prompt_models = models.iter().cloned().chain(has_rows.then_some(None)).collect();
        }
        let mean =
            calls_per_task(workload.classes.iter().map(|class| (class.share, class.task_shape)));
        workload.phases.iter_mut().for_each(|phase| phase.calls_per_task = mean);
        let traces = workload.phases.iter_mut().flat_map(|phase| &mut phase.trace);
        traces.zip(&self.windows).for_each(|(trace, window)| trace.replay = window.replay.clone());
    }

    pub fn sizes(&self) -> Vec<usize> {
        self.parts.iter().map(|part| part.size).collect()
    }

    /// Counts the prompts that classes deal from. A conversation counts once.
    pub fn count(&self) -> usize {
        self.parts.iter().map(|part| part.first + part.size).max().unwrap_or(0)
    }

    pub fn by_class(&self) -> impl Iterator<Item = &[Entry]> {
        self.parts.iter().map(|part| &self.prompts[part.first..][..part.size])
    }

    /// Returns a key for each prompt, which the prompt's copies within its class share.
    pub fn content_keys(&self) -> Vec<u64> {
        let mut first_places = HashMap::new();
        let key = |(place, prompt): (usize, _)| {
            let class = self.parts.iter().position(|part| place < part.first + part.size);
            *first_places.entry((class, &Entry::content(prompt).sha256)).or_insert(place as u64)
        };
        self.prompts.iter().enumerate().map(key).collect()
    }

    /// Builds the turn that follows `answers`, in the conversation that opens with prompt
    /// `opening`.
    pub fn text(&self, opening: usize, answers: &[String], is_tagged: bool) -> Cow<'_, Prompt> {
        let sizer = self.sizer.get().copied().unwrap_or_default();
        let write = |place: usize| match &self.prompts[place].content().text {
            Text::Written(prompt) => Cow::Borrowed(prompt),
            Text::MadeUp(synthetic_text) if place == opening => {
                Cow::Owned(synthetic_text.opening(&sizer, is_tagged))
            }
            Text::MadeUp(synthetic_text) => Cow::Owned(synthetic_text.later_turn(&sizer)),
        };
        let mut whole = write(opening);
        for place in self.further(opening) {
            let text = match &self.prompts[place].content().text {
                Text::Written(prompt) => prompt.text(),
                Text::MadeUp(synthetic_text) => synthetic_text.opening(&sizer, is_tagged).text(),
            };
            whole.to_mut().messages.push(message(DOCUMENT, text));
        }
        let turns = successors(Some(opening), |&turn| self.prompts[turn].next_turn()).skip(1);
        for (answer, turn) in answers.iter().zip(turns.map(write)) {
            let messages = &mut whole.to_mut().messages;
            // A recorded tool result fits only the recorded call that it answers.
            if turn.messages[0]["role"] != "assistant" {
                messages.push(message("assistant", answer.as_str()));
            }
            messages.extend_from_slice(&turn.messages);
        }
        whole
    }

    /// Counts the vectors or the scores that a call of this prompt asks for.
    pub fn results(&self, prompt: usize, api: Api) -> u64 {
        let own = match &self.prompts[prompt].content().text {
            Text::Written(prompt) => prompt.documents(),
            Text::MadeUp(_) => 0,
        };
        let documents = own + self.further(prompt).count() as u64;
        if api == Api::Embeddings { 1 + documents } else { documents.max(1) }
    }

    /// Yields the prompts that go into one call with `prompt`. After a class's last comes its first.
    fn further(&self, prompt: usize) -> impl Iterator<Item = usize> + use<> {
        let part = self
            .parts
            .iter()
            .find(|part| prompt < part.first + part.size)
            .copied()
            .unwrap_or_default();
        (1..=part.further).map(move |step| part.first + (prompt - part.first + step) % part.size)
    }

    /// Makes each estimate cover the whole call, where a call takes several prompts.
    fn add_up_batches(&mut self) {
        let own: Vec<_> =
            self.prompts[..self.count()].iter().map(|one| one.estimated_tokens).collect();
        for prompt in 0..own.len() {
            self.prompts[prompt].estimated_tokens +=
                self.further(prompt).map(|place| own[place]).sum::<u64>();
        }
    }
}

fn read(workload: &Workload, keeps_text: bool) -> Result<PromptSet> {
    let mut loader = Loader::new(workload, keeps_text);
    for (index, class) in workload.classes.iter().enumerate() {
        loader.class = Some(class);
        read_class(&mut loader, index, class)?;
        let further = class
            .batch
            .map_or(0, |batch| batch as usize - usize::from(class.api == Api::Embeddings));
        let (part, models) = (loader.end_part(&class.prompts), loader.take_models());
        loader.set.parts.push(Part { further, ..part });
        loader.set.models.push(models);
    }
    loader.class = None;
    trace::add_all(&mut loader)?;
    let mut set = loader.check_and_finish()?;
    if set.parts.iter().any(|part| part.further > 0) {
        set.add_up_batches();
    }
    Ok(set)
}

fn read_class(loader: &mut Loader, index: usize, class: &Class) -> Result<()> {
    match &class.prompts {
        PromptSource::Builtin => {
            let file = DataFile::of_text(BUILTIN.as_bytes(), Path::new("the built-in prompts"))?;
            file::read(loader, file, None, class)
        }
        PromptSource::File { path, column, origin } => {
            let file = match Shipped::Prompts.in_place_of(path, &path.to_string_lossy()) {
                Some(text) => DataFile::of_text(Cursor::new(text), path)?,
                None => DataFile::open(path).map_err(|error| error.at(origin))?,
            };
            file::read(loader, file, column.as_deref(), class)
        }
        PromptSource::Synthetic(Synthetic::Words(shape)) => synthetic::in_words(*shape, index)
            .try_for_each(|prompt| loader.add(vec![Draft::written(prompt)])),
        PromptSource::Synthetic(Synthetic::Tokens(shape)) => {
            loader.set.notes.extend(synthetic::raised(*shape));
            synthetic::in_tokens(*shape, index, class.task_shape)
                .try_for_each(|turns| loader.add(turns))
                .map_err(|error| error.at(loader.workload.origin("prompts.synthetic")))
        }
        PromptSource::Traces => Ok(()),
    }
}
