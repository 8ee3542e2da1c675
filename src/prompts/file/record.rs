//! Finds the prompt in one record, by the names of its fields.

use serde_json::{Map, Value, json};

use super::joining::{DOCUMENTS, after_documents, join_columns, joined};
use super::own_fields::{Asked, Own};
use super::{LeftOut, SHAPE, dialogue, messages};
use crate::error::{Error, Result};
use crate::input::{Fields, is_named};
use crate::terms::{Api, DOCUMENT, Prompt, message};

/// These fields may hold a prompt, and the likeliest come first. A file keeps to the rank of its
/// first record, so that a record which lacks its prompt is an error, and is not read from some
/// other field.
const RANKS: [&[&str]; 5] = [
    &["prompt", "messages"],
    &["conversations", "conversation", "turns", "instruction", "question", "body"],
    &["text", "input", "query", "content", "prompts", "problem"],
    &["inputs", "text_input", "prompt_text", "user_prompt", "user_input"],
    &["dialog", "dialogue", "utterances", "chat", "contents", "texts"],
];
/// These fields hold nothing but lists of turns.
const LISTS: [&str; 4] = ["messages", "conversations", "conversation", "turns"];
/// In these fields, turns with no speaker are all the user's, as in MT-Bench and AIPerf.
const USER_TURNS: [&str; 2] = ["turns", "questions"];
/// A prompt in one of these fields asks about a document, where the record has one.
const QUESTIONS: [&str; 4] = ["question", "input", "query", "problem"];

/// These fields hold the documents that a query is ranked against.
const CANDIDATES: [&str; 3] = ["documents", "passages", "texts"];
const IMAGE_CURE: &str =
    "mend the image or its path, which starts from this file's folder; or leave the record out";

pub struct Record {
    /// A null among the prompt's messages stands for an answer that the file does not have.
    pub prompt: Prompt,
    pub expect: Option<Value>,
    pub own: Own,
}

pub struct Reader<'a> {
    api: Api,
    asked: Asked<'a>,
    column: Option<&'a str>,
    rank: Option<&'static [&'static str]>,
    /// The file's `prompt` only repeats one of its `messages`, as in UltraChat.
    repeats_prompt: bool,
    pub left_out: LeftOut,
}

pub fn is_column(written: &str, column: Option<&str>) -> bool {
    match column {
        Some(column) => column.split('+').chain([column]).any(|name| is_named(written, name)),
        // The last rank's words are as likely to be a line of plain text, or a title.
        None => RANKS[..RANKS.len() - 1].concat().iter().any(|name| is_named(written, name)),
    }
}

impl<'a> Reader<'a> {
    pub fn new(column: Option<&'a str>, api: Api, asked: Asked<'a>) -> Self {
        Self { api, asked, column, rank: None, repeats_prompt: false, left_out: LeftOut::default() }
    }

    /// Returns `None` for a record that is skipped, and counts it in `left_out`.
    pub fn read(&mut self, record: Value) -> Result<Option<Record>> {
        let mut fields = match record {
            Value::Object(fields) => Fields::new(fields),
            Value::String(text) if !text.trim().is_empty() && self.column.is_none() => {
                return Ok(Some(Record {
                    prompt: Prompt::from_user(&text),
                    expect: None,
                    own: Own::default(),
                }));
            }
            Value::Array(items) if dialogue::names_speakers(&items) && self.column.is_none() => {
                Fields::new(Map::from_iter([("messages".to_owned(), items.into())]))
            }
            _ => return Err(Error::input("this record is not a JSON object").help(SHAPE)),
        };
        let (name, value) = match self.column {
            Some(column) if column.contains('+') && !fields.has(column) => {
                (column, join_columns(column, &mut fields)?.into())
            }
            _ => {
                let name = self.find(&mut fields)?;
                (name, fields.take(name).unwrap_or("".into()))
            }
        };
        self.read_field(name, value, &mut fields).map_err(|reason| {
            let cure = if reason.starts_with("the image") { IMAGE_CURE } else { SHAPE };
            Error::input(reason).help(cure)
        })
    }

    fn find(&mut self, fields: &mut Fields) -> Result<&'a str> {
        if self.column.is_none() && fields.has("messages") && fields.has("prompt") {
            self.repeats_prompt = self.repeats_prompt || repeats_prompt(fields);
            self.repeats_prompt.then(|| fields.take("prompt"));
        }
        let is_filled = |name: &&str| fields.has(name);
        // A task that only summarises its document has an empty question, which a table stores as
        // no value at all.
        let is_blank_question = |name: &&str| {
            is_any(name, &QUESTIONS)
                && fields.declares(name)
                && DOCUMENTS.iter().any(|document| fields.has(document))
        };
        let rank_of =
            |has: &dyn Fn(&&str) -> bool| RANKS.into_iter().find(|rank| rank.iter().any(has));
        self.rank = self.rank.or_else(|| {
            let is_declared = |name: &&str| fields.declares(name);
            rank_of(&is_filled).or_else(|| rank_of(&is_declared))
        });
        let names = match &self.column {
            Some(column) => std::slice::from_ref(column),
            None => self.rank.unwrap_or(RANKS[0]),
        };
        let mut found = names.iter().copied().filter(is_filled);
        let first = found.next().or_else(|| names.iter().copied().find(is_blank_question));
        let words = match (first, found.next()) {
            (Some(only), None) => return Ok(only),
            (Some(one), Some(other)) => format!("this record has both `{one}` and `{other}`"),
            (None, _) => {
                let declared = names.iter().find(|name| fields.declares(name));
                let names = declared.map_or(names, std::slice::from_ref).join("` or `");
                format!("this record has nothing in `{names}`; its fields are {}", fields.names())
            }
        };
        Err(Error::input(words)
            .help("mend the record, or name the prompts' field with prompts.column or --column"))
    }

    fn read_field(
        &mut self,
        name: &str,
        value: Value,
        fields: &mut Fields,
    ) -> Result<Option<Record>, String> {
        let is = |other| is_named(name, other);
        let mut expect = fields.take("expect").map(embedded);
        let own = self.asked.take(fields)?;
        let mut documents = Vec::new();
        if self.api == Api::Rerank
            && let Some(listed) = fields.take_any(&CANDIDATES)
        {
            documents = texts(&embedded(listed)).ok_or("the documents must be a list of texts")?;
        }
        let value = match (self.api == Api::Embeddings).then(|| texts(&value)).flatten() {
            Some(mut batch) => {
                documents = batch.split_off(1);
                batch.remove(0).into()
            }
            None => value,
        };
        let value = match if is_any(name, &LISTS) { embedded(value) } else { value } {
            // A line of an OpenAI batch holds its request in `body`.
            Value::Object(body) if is("body") || body.contains_key("messages") => {
                let mut body = Fields::new(body);
                let name = ["prompt", "messages", "input", "query"]
                    .into_iter()
                    .find(|name| body.has(name));
                let name = name.ok_or("the request has no `messages` or `prompt`")?;
                let value = body.take(name).unwrap_or_default();
                let record = self.read_field(name, value, &mut body)?;
                self.left_out.fields.judge(fields.filled());
                return Ok(record.map(|record| Record { expect, ..record }));
            }
            // BFCL wraps the messages of a single turn in a second list.
            Value::Array(mut turns) if turns.len() == 1 && turns[0][0].is_object() => {
                turns.remove(0)
            }
            Value::Object(turns) => dialogue::items_of(turns).into(),
            Value::Array(texts) if is("texts") && texts.iter().all(Value::is_string) => {
                joined(&texts.into()).into()
            }
            other => other,
        };
        let mut has_bare_tools = false;
        let mut messages = match value {
            Value::Array(items)
                if dialogue::is_chat(&items) && !(items.is_empty() && is("conversations")) =>
            {
                self.checked(items, fields)?
            }
            Value::Array(items) => {
                has_bare_tools = !(is("turns") && items.iter().all(Value::is_string));
                let Some(said) = self.read_dialogue(name, items)? else { return Ok(None) };
                let system = has_bare_tools.then(|| system(fields)).into_iter().flatten();
                self.checked(system.chain(said).collect(), fields)?
            }
            _ if is_any(name, &LISTS) => return Err(format!("`{name}` must be a list")),
            Value::String(text) => {
                let text =
                    if is_any(name, &QUESTIONS) { after_documents(text, fields) } else { text };
                if text.trim().is_empty() {
                    return Err(format!("`{name}` is blank"));
                }
                expect = expect.or_else(|| final_number(fields).filter(|_| is("question")));
                let mut said = if is("instruction") {
                    alpaca(text, fields)?
                } else {
                    vec![message("user", text)]
                };
                self.asked.place_images(&mut said, fields)?;
                said
            }
            _ => return Err(format!("`{name}` must be text")),
        };
        messages.extend(documents.into_iter().map(|text| message(DOCUMENT, text)));
        let prompt = Prompt::new(messages, tools(fields, has_bare_tools)?);
        self.left_out.fields.judge(fields.filled());
        Ok(Some(Record { prompt, expect, own }))
    }

    fn checked(&mut self, mut said: Vec<Value>, fields: &mut Fields) -> Result<Vec<Value>, String> {
        self.asked.place_images(&mut said, fields)?;
        messages::read(said, &mut self.left_out)
    }

    fn read_dialogue(
        &mut self,
        name: &str,
        items: Vec<Value>,
    ) -> Result<Option<Vec<Value>>, String> {
        let is_for_dialogues = is_any(name, &LISTS)
            || is_any(name, RANKS[RANKS.len() - 1])
            || !RANKS.iter().any(|rank| is_any(name, rank));
        if items.len() > 1 && !is_for_dialogues && !dialogue::names_speakers(&items) {
            return Err(format!(
                "`{name}` is a list of prompts, and each needs a record of its own"
            ));
        }
        let are_all_asked = is_any(name, &USER_TURNS) || items.len() == 1;
        if are_all_asked && items.iter().any(|item| !is_filled(item)) {
            return Err(format!("a turn in `{name}` is blank"));
        }
        dialogue::read(items, !are_all_asked, &mut self.left_out)
    }
}

/// Returns the texts of a list that holds nothing else, and is not empty.
fn texts(list: &Value) -> Option<Vec<String>> {
    let text = |item: &Value| item.as_str().or(item["text"].as_str()).map(str::to_owned);
    list.as_array().filter(|items| !items.is_empty())?.iter().map(text).collect()
}

fn is_any(written: &str, names: &[&str]) -> bool {
    names.iter().any(|name| is_named(written, name))
}

fn repeats_prompt(fields: &Fields) -> bool {
    let prompt = fields.get("prompt").and_then(Value::as_str).map(str::trim);
    let messages = embedded(fields.get("messages").cloned().unwrap_or_default());
    let mut texts = messages.as_array().into_iter().flatten().map(Prompt::text_of);
    texts.any(|text| Some(text.trim()) == prompt)
}

/// Tables, and some data sets, hold a list or an object as its JSON text.
fn embedded(value: Value) -> Value {
    let text = value.as_str().filter(|text| text.trim_start().starts_with(['[', '{']));
    text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or(value)
}

fn is_filled(value: &Value) -> bool {
    value.as_str().is_none_or(|text| !text.trim().is_empty())
}

fn system(fields: &mut Fields) -> impl Iterator<Item = Value> + use<> {
    fields.take("system").filter(is_filled).map(|text| message("system", text)).into_iter()
}

fn alpaca(mut asked: String, fields: &mut Fields) -> Result<Vec<Value>, String> {
    for input in
        ["input", "context"].into_iter().flat_map(|name| fields.take(name)).filter(is_filled)
    {
        asked.push_str("\n\n");
        asked.push_str(&input.as_str().map_or_else(|| input.to_string(), str::to_owned));
    }
    let history = fields.take("history").filter(is_filled).map_or(json!([]), embedded);
    let history: Vec<(String, String)> = serde_json::from_value(history)
        .map_err(|_| "`history` must be a list of [question, answer] pairs")?;
    let earlier = history
        .into_iter()
        .flat_map(|(question, answer)| [message("user", question), message("assistant", answer)]);
    Ok(system(fields).chain(earlier).chain([message("user", asked)]).collect())
}

/// A GSM8K answer ends like `#### 2,125`.
fn final_number(fields: &mut Fields) -> Option<Value> {
    let (_, number) = fields.get("answer")?.as_str()?.rsplit_once("####")?;
    let number: serde_json::Number = number.trim().replace(',', "").parse().ok()?;
    Some(json!({ "number": number }))
}

/// ShareGPT's tools are bare functions, which servers want wrapped.
fn tools(fields: &mut Fields, are_bare: bool) -> Result<Map<String, Value>, String> {
    let mut found = Map::new();
    if let Some(written) = fields.take("tools").filter(is_filled) {
        let are_bare = are_bare || written.is_string();
        let Value::Array(mut list) = embedded(written) else {
            return Err("`tools` must be a list".to_owned());
        };
        for tool in list.iter_mut().filter(|tool| are_bare && tool["name"].is_string()) {
            *tool = json!({ "type": "function", "function": tool.take() });
        }
        if !(are_bare && list.is_empty()) {
            found.insert("tools".to_owned(), list.into());
        }
    }
    found.extend(fields.take("tool_choice").map(|choice| ("tool_choice".to_owned(), choice)));
    Ok(found)
}
