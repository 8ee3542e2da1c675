use std::io::Cursor;
use std::path::Path;

use super::*;
use crate::config::PromptSource;
use crate::input::DataFile;
use crate::schedule::tests::workload;

fn parse(lines: &[&str]) -> Result<PromptSet> {
    let workload = workload("phase = [{ burst = 1 }]");
    let file = DataFile::of_text(Cursor::new(lines.join("\n")), Path::new("p.jsonl"))?;
    let mut loader = Loader::new(&workload, true);
    file::read(&mut loader, file, None, &workload.classes[0])?;
    let part = loader.end_part(&PromptSource::Builtin);
    Ok(PromptSet { parts: vec![part], ..loader.finish() })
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
    assert_eq!(set.text(0, &[], false).messages.len(), 1);
    assert_eq!(set.text(0, &[], false).tools["tools"], serde_json::json!([1]));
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
        r#"{"messages":[4]}"#,
        r#"{"messages":[{"role":"cat","content":"a"}]}"#,
        r#"{"prompt":["a","b"]}"#,
        r#"{"messages":[{"role":"user"}]}"#,
        r#"{"messages":[{"role":"assistant","content":"a"}]}"#,
    ];
    for record in bad {
        let message = parse(&[r#"{"prompt":"ok"}"#, "", record]).err().unwrap().to_string();
        assert!(message.starts_with("p.jsonl:3: ") && message.contains("help:"), "{message}");
    }
    assert!(parse(&["", " "]).is_err());
}
