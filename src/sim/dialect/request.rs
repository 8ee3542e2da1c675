//! Turns a client's request for inference into the work that the simulated server does for it.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::MODEL;
use super::answer::{AnswerWriter, Style};
use crate::api::RequestSize;
use crate::sim::{Part, ServerProfile, SimRequest};
use crate::terms::{Api, NO_SUCH_MODEL, Purpose, Random};

/// An answer has this many tokens if neither the request nor the server's file limits it.
const USUAL_ANSWER_TOKENS: u64 = 128;
/// The cache knows a prompt in blocks of this many bytes, and only in so many of them.
const BLOCK_BYTES: usize = 256;
const MOST_BLOCKS: usize = 4096;
/// OpenAI takes no larger batch.
const MOST_TEXTS: usize = 2048;

pub struct Inference {
    pub request: SimRequest,
    pub writer: AnswerWriter,
}

/// Texts stay as they were written, because they are only hashed.
#[derive(Deserialize)]
struct Fields<'a> {
    model: Option<String>,
    #[serde(borrow, alias = "instructions")]
    system: Option<&'a RawValue>,
    #[serde(borrow)]
    messages: Option<Vec<&'a RawValue>>,
    #[serde(borrow, alias = "input", alias = "query")]
    prompt: Option<&'a RawValue>,
    #[serde(borrow)]
    keep_alive: Option<&'a RawValue>,
    documents: Option<Vec<IgnoredAny>>,
    cache_salt: Option<String>,
    cache_prompt: Option<bool>,
    ignore_eos: Option<bool>,
    stream_options: Option<StreamOptions>,
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

impl Inference {
    /// `number` is the request's own among all. An error has the status and the words of the reply.
    pub fn read(
        profile: &ServerProfile,
        number: u64,
        (api, route): (Api, &str),
        streams: bool,
        body: &[u8],
    ) -> Result<Self, (u16, &'static str)> {
        let style = Style::of(api, route).ok_or((404, "the simulated server has no such route"))?;
        let fields: Fields = serde_json::from_slice(body)
            .map_err(|_| (400, "the body is not a JSON object, or a field has the wrong type"))?;
        if fields.model.as_deref() == Some(NO_SUCH_MODEL) {
            // A run asks for this name to tell whether an answer under its own name proves anything.
            return Err((404, "the simulated server has no such model"));
        } else if fields.messages.is_none() && fields.prompt.is_none() {
            return Err(match fields.keep_alive {
                Some(_) => (501, "the simulated model is always loaded"),
                None => (400, "the request has no prompt and no messages"),
            });
        }
        let blocks = fields.blocks();
        let batch = fields
            .prompt
            .and_then(|input| serde_json::from_str::<Vec<&RawValue>>(input.get()).ok());
        // A list of numbers is the tokens of one text.
        let batch =
            batch.filter(|texts| texts.iter().all(|text| text.get().starts_with(['"', '['])));
        let texts =
            fields.documents.as_ref().map(Vec::len).or(batch.map(|texts| texts.len())).unwrap_or(1);
        if texts > MOST_TEXTS && !api.generates_tokens() {
            return Err((400, "the request has over 2,048 texts"));
        }
        let streams = streams && api.generates_tokens();
        // All attempts of a call have the same body, and so they get the same lengths.
        let mut chance = Random::new(hash(body), Purpose::Lengths, [0, 0]);
        let RequestSize { prompt_tokens: estimate, max_tokens, .. } = RequestSize::read(api, body);
        let prompt_tokens =
            profile.prompt_tokens.map_or(estimate, |by| by.of_prompt(estimate, chance.unit()));
        let short = profile.short_answers.as_ref().filter(|_| fields.ignore_eos != Some(true));
        let ends = [
            max_tokens,
            (!api.generates_tokens()).then_some(1),
            short.and_then(|short| short.draw(chance.unit())),
        ];
        let output_tokens = ends.into_iter().flatten().min().unwrap_or(USUAL_ANSWER_TOKENS);
        let bytes: usize = blocks.iter().map(|&(_, bytes)| bytes).sum();
        let mut counted = (0, 0);
        let part = |(key, length): (u64, usize)| {
            // Each block gets its share of the tokens, and the shares add up exactly.
            let earlier = counted.1;
            counted =
                (counted.0 + length, prompt_tokens * (counted.0 + length) as u64 / bytes as u64);
            Part { key, tokens: counted.1 - earlier }
        };
        let uses_cache = api.generates_tokens()
            && (fields.cache_prompt != Some(false)
                || !profile.kind.simulated().fresh_turns_cache_off);
        let parts = blocks.into_iter().filter(|_| uses_cache).map(part).collect();
        let writer = AnswerWriter {
            style,
            kind: profile.kind,
            number,
            model: fields.model.unwrap_or(MODEL.to_owned()),
            streams,
            streams_usage: fields
                .stream_options
                .is_some_and(|options| options.include_usage == Some(true)),
            reaches_limit: max_tokens == Some(output_tokens),
            texts,
            text: String::new(),
            words: chance,
        };
        let request = SimRequest {
            execution: number,
            prompt_tokens,
            max_tokens: output_tokens,
            streams,
            cached_tokens: 0,
            parts,
        };
        Ok(Self { request, writer })
    }
}

impl Fields<'_> {
    /// Returns the key and the bytes of each block. A key covers all the text before it too.
    fn blocks(&self) -> Vec<(u64, usize)> {
        let texts = self.system.iter().chain(self.messages.iter().flatten()).chain(&self.prompt);
        let mut key = hash(&self.cache_salt);
        let mut blocks: Vec<(u64, usize)> = Vec::new();
        for block in texts.flat_map(|text| text.get().as_bytes().chunks(BLOCK_BYTES)) {
            key = hash((key, block));
            let earlier = if blocks.len() == MOST_BLOCKS { blocks.pop() } else { None };
            blocks.push((key, block.len() + earlier.map_or(0, |(_, bytes)| bytes)));
        }
        blocks
    }
}

fn hash(of: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    of.hash(&mut hasher);
    hasher.finish()
}
