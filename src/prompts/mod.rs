//! The prompts of a workload, read and checked before any load is sent.

mod jsonl;
mod prompt;

use std::path::Path;

use sha2::{Digest, Sha256};

pub use prompt::Prompt;

use crate::digest;
use crate::error::Result;
use crate::input::read_text;
use crate::workload::Workload;

pub const BUILTIN: &str = include_str!("../../workloads/prompts/support.jsonl");
const LARGEST_FILE_MIB: u64 = 512;

/// Never empty.
pub struct PromptSet {
    pub prompts: Vec<Prompt>,
    /// Of the prompts' content and order, not of how the file was saved.
    pub sha256: String,
    /// How many system messages open every prompt alike.
    pub shared_messages: usize,
    /// What the file holds that will not be sent.
    pub notes: Vec<String>,
}

impl PromptSet {
    pub fn load(workload: &Workload) -> Result<Self> {
        let Some(path) = &workload.prompts.file else {
            return Self::parse(BUILTIN, Path::new("the built-in prompts"));
        };
        let text = read_text(path, LARGEST_FILE_MIB)
            .map_err(|error| error.at(workload.origin("prompts.file")))?;
        Self::parse(&text, path)
    }

    fn parse(text: &str, path: &Path) -> Result<Self> {
        let (prompts, notes) = jsonl::read(text, path)?;
        let hashes = prompts.iter().fold(Sha256::new(), |all, one| all.chain_update(&one.sha256));
        let shared_messages = shared_messages(&prompts);
        Ok(Self { prompts, sha256: digest::finish(hashes), shared_messages, notes })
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
        PromptSet::parse(&lines.join("\n"), Path::new("p.jsonl"))
    }

    fn chat(system: &str, user: &str) -> String {
        let turn = |role, content| serde_json::json!({ "role": role, "content": content });
        serde_json::json!({ "messages": [turn("system", system), turn("user", user)] }).to_string()
    }

    #[test]
    fn a_prefix_is_shared_only_when_different_prompts_all_open_with_it() {
        let shared = |lines: &[&str]| parse(lines).unwrap().shared_messages;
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
