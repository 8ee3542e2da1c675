//! JSON Lines with `prompt` or `messages`.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value};

use super::Prompt;
use crate::error::{Error, Result};
use crate::input::{Node, Origin};
use crate::quality::Expect;
use crate::units::counted;

const SHAPE: &str = r#"write one JSON object a line: {"prompt": "..."} or {"messages": [{"role": "user", "content": "..."}]}"#;
const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "function"];

/// Fields that a reader could take for settings of that one call.
const NOT_SENT: [&str; 6] =
    ["system", "max_tokens", "output_tokens", "temperature", "top_p", "response_format"];

pub fn read(text: &str, path: &Path) -> Result<(Vec<Prompt>, Vec<String>)> {
    let mut prompts = Vec::new();
    let mut left_out = LeftOut::default();
    // A schema that every prompt repeats is compiled once.
    let mut compiled = HashMap::new();
    for (index, line) in text.lines().enumerate().filter(|(_, line)| !line.trim().is_empty()) {
        let place = || format!("{}:{}", path.display(), index + 1);
        let (mut prompt, expect) = read_record(line, &mut left_out)
            .map_err(|reason| Error::input(reason).at(place()).help(SHAPE))?;
        if let Some(written) = expect {
            let shared = match compiled.entry(written.to_string()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let node = Node::from_json("expect", &written, &Origin::flag(&place()));
                    new.insert(Arc::new(Expect::read(&node, written)?))
                }
            };
            prompt.expect = Some(shared.clone());
        }
        prompts.push(prompt);
    }
    if prompts.is_empty() {
        return Err(Error::input("the file holds no prompts").at(path.display()).help(SHAPE));
    }
    Ok((prompts, left_out.notes(path)))
}

#[derive(Default)]
struct LeftOut {
    answers: u64,
    fields: BTreeSet<&'static str>,
}

impl LeftOut {
    fn notes(self, path: &Path) -> Vec<String> {
        let path = path.display();
        let answers = (self.answers > 0).then(|| {
            let prompts = counted(self.answers, "prompt");
            format!(
                "{path}: the closing assistant message of {prompts} is an answer, and is not sent"
            )
        });
        let fields = self.fields.iter().map(|field| {
            format!(
                "{path}: the field `{field}` is not sent; a record gives only messages and tools"
            )
        });
        answers.into_iter().chain(fields).collect()
    }
}

/// The prompt, and its `expect` as written.
fn read_record(line: &str, left_out: &mut LeftOut) -> Result<(Prompt, Option<Value>), String> {
    let record = serde_json::from_str(line).map_err(|cause: serde_json::Error| {
        let reason = cause.to_string();
        let reason = reason.split(" at line ").next().unwrap_or_default();
        format!("this line is not valid JSON: {reason} at column {}", cause.column())
    })?;
    let Value::Object(mut record) = record else {
        return Err("this line is not a JSON object".to_owned());
    };
    record.retain(|_, value| !value.is_null());
    left_out.fields.extend(NOT_SENT.iter().filter(|&&field| record.contains_key(field)));
    let messages = match (record.remove("prompt"), record.remove("messages")) {
        (Some(Value::String(text)), None) if !text.trim().is_empty() => {
            Prompt::from_user(&text).messages
        }
        (None, Some(Value::Array(messages))) => read_messages(messages, left_out)?,
        (Some(_), None) => return Err("`prompt` must be text, and not blank".to_owned()),
        (None, Some(_)) => return Err("`messages` must be a list".to_owned()),
        (Some(_), Some(_)) => return Err("this record has both `prompt` and `messages`".to_owned()),
        (None, None) => return Err("this record has no `prompt` and no `messages`".to_owned()),
    };
    let tools: Map<_, _> =
        ["tools", "tool_choice"].iter().filter_map(|&key| record.remove_entry(key)).collect();
    if tools.get("tools").is_some_and(|tools| !tools.is_array()) {
        return Err("`tools` must be a list".to_owned());
    }
    Ok((Prompt::new(messages, tools), record.remove("expect")))
}

fn read_messages(mut messages: Vec<Value>, left_out: &mut LeftOut) -> Result<Vec<Value>, String> {
    for (number, message) in (1..).zip(&messages) {
        let role =
            message["role"].as_str().filter(|role| ROLES.contains(role)).ok_or_else(|| {
                format!("message {number} needs a `role`, one of {}", ROLES.join(", "))
            })?;
        let has_content = match &message["content"] {
            Value::String(_) => true,
            Value::Array(parts) => parts.iter().all(Value::is_object),
            Value::Null => role == "assistant",
            _ => false,
        };
        if !has_content {
            return Err(format!("message {number} needs a `content`: text, or a list of parts"));
        }
    }
    let last_asked = messages.iter().rposition(|message| message["role"] != "assistant");
    let asked = 1 + last_asked.ok_or("`messages` holds nothing to answer")?;
    left_out.answers += u64::from(asked < messages.len());
    messages.truncate(asked);
    Ok(messages)
}
