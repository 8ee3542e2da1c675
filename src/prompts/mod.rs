//! The prompts of a workload, read and checked before any load is sent.

mod jsonl;
mod prompt;
mod synthetic;

use std::collections::HashMap;
use std::iter::repeat_n;
use std::path::Path;

use sha2::{Digest, Sha256};

pub use prompt::Prompt;

use crate::digest;
use crate::error::Result;
use crate::input::read_text;
use crate::workload::{Class, Source, Workload};

pub const BUILTIN: &str = include_str!("../../workloads/prompts/support.jsonl");
const LARGEST_FILE_MIB: u64 = 512;

/// The prompts of all classes, one class after another.
#[derive(Default)]
pub struct PromptSet {
    pub prompts: Vec<Prompt>,
    /// One for each class. None is empty.
    pub parts: Vec<Part>,
    /// Of the prompts' content and order, not of how the file was saved.
    pub sha256: String,
    /// What the files hold that will not be sent.
    pub notes: Vec<String>,
}

pub struct Part {
    pub size: usize,
    /// How many system messages open every prompt alike, and about how long they are.
    pub shared_messages: usize,
    pub shared_tokens: u64,
}

impl PromptSet {
    pub fn load(workload: &Workload) -> Result<Self> {
        let read = |(index, class): (usize, &Class)| match &class.prompts {
            Source::Builtin => jsonl::read(BUILTIN, Path::new("the built-in prompts")),
            Source::Synthetic(shape) => Ok((synthetic::make(*shape, index), Vec::new())),
            Source::File(path, origin) => jsonl::read(
                &read_text(path, LARGEST_FILE_MIB).map_err(|error| error.at(origin))?,
                path,
            ),
        };
        Ok(Self::of(workload.classes.iter().enumerate().map(read).collect::<Result<_>>()?))
    }

    fn of(classes: Vec<(Vec<Prompt>, Vec<String>)>) -> Self {
        let mut set = Self::default();
        for (prompts, notes) in classes {
            let shared_messages = shared_messages(&prompts);
            let shared_tokens = Prompt::estimate(&prompts[0].messages[..shared_messages]);
            set.parts.push(Part { size: prompts.len(), shared_messages, shared_tokens });
            set.prompts.extend(prompts);
            set.notes.extend(notes);
        }
        let hashes =
            set.prompts.iter().fold(Sha256::new(), |all, one| all.chain_update(&one.sha256));
        Self { sha256: digest::finish(hashes), ..set }
    }

    pub fn sizes(&self) -> Vec<usize> {
        self.parts.iter().map(|part| part.size).collect()
    }

    pub fn by_class(&self) -> impl Iterator<Item = &[Prompt]> {
        self.parts.iter().scan(&self.prompts[..], |rest, part| rest.split_off(..part.size))
    }

    /// For each prompt, a key that its copies within its class share.
    pub fn content_keys(&self) -> Vec<u64> {
        let classes = (0..).zip(&self.parts).flat_map(|(class, part)| repeat_n(class, part.size));
        let mut first_places = HashMap::<(usize, &str), u64>::new();
        let places = (0..).zip(classes.zip(&self.prompts));
        places
            .map(|(place, (class, prompt))| {
                *first_places.entry((class, &prompt.sha256)).or_insert(place)
            })
            .collect()
    }
}

fn shared_messages(prompts: &[Prompt]) -> usize {
    let [first, others @ ..] = prompts else { return 0 };
    // Copies of one prompt do not show which part of it would stay the same in real traffic.
    if others.iter().all(|other| other.sha256 == first.sha256) {
        return 0;
    }
    let is_shared = |&index: &usize| {
        matches!(first.messages[index]["role"].as_str(), Some("system" | "developer"))
            && prompts.iter().all(|prompt| {
                index + 1 < prompt.messages.len() && prompt.messages[index] == first.messages[index]
            })
    };
    (0..first.messages.len()).take_while(is_shared).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(lines: &[&str]) -> Result<PromptSet> {
        jsonl::read(&lines.join("\n"), Path::new("p.jsonl")).map(|read| PromptSet::of(vec![read]))
    }

    fn chat(system: &str, user: &str) -> String {
        let turn = |role, content| serde_json::json!({ "role": role, "content": content });
        serde_json::json!({ "messages": [turn("system", system), turn("user", user)] }).to_string()
    }

    #[test]
    fn a_prefix_is_shared_only_when_different_prompts_all_open_with_it() {
        let shared = |lines: &[&str]| parse(lines).unwrap().parts[0].shared_messages;
        assert_eq!(shared(&[&chat("s", "a"), &chat("s", "b")]), 1);
        assert_eq!(shared(&[&chat("s", "a"), &chat("t", "b")]), 0);
        assert_eq!(shared(&[&chat("s", "a"), &chat("s", "a")]), 0);
        assert_eq!(shared(&[&chat("s", "a"), r#"{"prompt":"b"}"#]), 0);
    }

    #[test]
    fn a_recorded_answer_is_not_sent_and_the_user_is_told() {
        let record = r#"{"messages":[{"role":"user","content":"q"},{"role":"assistant"}],"tools":[1],"max_tokens":5}"#;
        let set = parse(&[record]).unwrap();
        assert_eq!(set.prompts[0].messages.len(), 1);
        assert_eq!(set.prompts[0].tools["tools"], serde_json::json!([1]));
        assert!(set.notes[0].contains("assistant") && set.notes[1].contains("max_tokens"));
    }

    #[test]
    fn the_hash_follows_the_content_and_not_its_spelling() {
        let hash = |line| parse(&[line, ""]).unwrap().sha256;
        let plain = hash(r#"{"prompt":"a"}"#);
        assert_eq!(plain, hash(r#" {"id": 1, "messages": [{"content": "a", "role": "user"}]}"#));
        assert_ne!(plain, hash(r#"{"prompt":"b"}"#));
    }

    #[test]
    fn a_bad_record_is_named_by_its_line() {
        let bad = [
            "42",
            r#"{"text":"x"}"#,
            r#"{"prompt":" "}"#,
            r#"{"prompt":"a""#,
            r#"{"prompt":"a","messages":[{"role":"user","content":"b"}]}"#,
            r#"{"messages":[]}"#,
            r#"{"messages":["a"]}"#,
            r#"{"messages":[{"role":"human","content":"a"}]}"#,
            r#"{"messages":[{"role":"user"}]}"#,
            r#"{"messages":[{"role":"assistant","content":"a"}]}"#,
        ];
        for record in bad {
            let message = parse(&[r#"{"prompt":"ok"}"#, "", record]).err().unwrap().to_string();
            assert!(message.starts_with("p.jsonl:3: ") && message.contains("help:"), "{message}");
        }
        assert!(parse(&["", " "]).is_err());
    }
}
