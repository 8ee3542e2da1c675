//! Runs the fuzz targets on valid input with seeded damage.

use std::fs;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::Config;

use crate::testing::seeded;

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

/// Generates one of `samples`, with some stretches replaced by one of `words` or by any byte.
fn damaged(
    samples: Vec<Vec<u8>>,
    words: &'static [&'static str],
) -> impl Strategy<Value = Vec<u8>> {
    let new = prop_oneof![3 => select(words).prop_map(Vec::from), 1 => any::<[u8; 1]>().prop_map(Vec::from)];
    let edits = prop::collection::vec((any::<Index>(), 0..6usize, new), 0..4);
    (select(samples), edits).prop_map(|(mut bytes, edits)| {
        for (place, length, new) in edits {
            let start = place.index(bytes.len() + 1);
            bytes.splice(start..bytes.len().min(start + length), new);
        }
        bytes
    })
}

/// Reads the files in `folders` that have `word` in their name.
fn files(folders: &[&str], word: &str) -> Vec<Vec<u8>> {
    let listed =
        folders.iter().flat_map(|folder| fs::read_dir(format!("{REPOSITORY}/{folder}")).unwrap());
    let mut paths: Vec<_> = listed.map(|file| file.unwrap().path()).collect();
    paths.retain(|path| path.file_name().unwrap().to_string_lossy().contains(word));
    paths.sort();
    paths.iter().map(|path| fs::read(path).unwrap()).collect()
}

fn texts(samples: &[&str]) -> Vec<Vec<u8>> {
    samples.iter().map(|&sample| sample.into()).collect()
}

/// Generates chunks with any mix of the keys that the decoder knows, in any place and of any type.
fn chunk() -> impl Strategy<Value = String> {
    fn object(
        keys: &'static [&str],
        value: impl Strategy<Value = String>,
    ) -> impl Strategy<Value = String> {
        let field = (select(keys), value).prop_map(|(key, value)| format!("\"{key}\":{value}"));
        prop::collection::vec(field, 0..3).prop_map(|fields| format!("{{{}}}", fields.join(",")))
    }
    let plain = || {
        select(
            &[
                "null",
                "null",
                "false",
                "true",
                "0",
                "\"\"",
                "\"a\"",
                "\"\\n\\u00e9\"",
                "\"error\"",
                "{}",
                "[]",
                "[{}]",
            ][..],
        )
        .prop_map(String::from)
    };
    let delta = || {
        object(
            &["content", "content", "role", "reasoning", "thinking", "refusal", "tool_calls"],
            plain(),
        )
    };
    let choice = object(
        &["delta", "delta", "text", "index", "finish_reason", "message"],
        prop_oneof![plain(), delta()],
    );
    let choices =
        prop::collection::vec(choice, 0..3).prop_map(|all| format!("[{}]", all.join(",")));
    let top = &[
        "choices", "choices", "choices", "message", "content", "response", "object", "done",
        "error", "usage",
    ];
    object(top, prop_oneof![plain(), delta(), choices])
}

proptest! {
    #![proptest_config(Config { cases: 4000, ..seeded() })]

    #[test]
    fn the_fast_path_agrees_with_the_general_one_on_any_chunk(
        events in prop::collection::vec((select(&["data: ", "data:", ""][..]), chunk(), select(&["\n\n", "\n\n", "\r\n\r\n", "\n", "\r"][..])), 1..4),
    ) {
        super::stream(events.iter().flat_map(|(start, json, end)| [*start, json, *end]).collect::<String>().as_bytes());
    }

    #[test]
    fn and_on_chunks_that_differ_only_in_a_text(
        json in prop_oneof![chunk(), Just(r#"{"choices":[{"delta":{"content":"a"}}]}"#.to_owned())],
        texts in prop::collection::vec(select(&["a", "é", "", "\t", "\\n", "\\", "error", "\"", r#"b","thinking":"c"#][..]), 2..5),
    ) {
        let event = |text| format!("data: {}\n\n", json.replace("\"a\"", &format!("\"{text}\"")));
        super::stream(texts.iter().map(event).collect::<String>().as_bytes());
    }

    #[test]
    fn damaged_streams(bytes in damaged(files(&["tests/wire/llamacpp", "tests/wire/ollama", "tests/wire/vllm"], "stream"), &["\n", "\r", "\r\n", "\"", "\\", "0", "ff", "data:", "\u{feff}", "}", ""])) {
        super::stream(&bytes);
    }

    #[test]
    fn damaged_replies_of_the_other_apis(bytes in damaged(files(&["fuzz/seeds/stream"], ""), &["[", "]", "\"", "\\", "null", "-1", "1e999", "99999999999999999999", "}", "\n", ""])) {
        super::stream(&bytes);
    }

    #[test]
    fn damaged_gguf_headers(bytes in damaged(vec![crate::backend::gguf::tests::sample()], &["\0", "\u{8}", "\t", "\u{7f}\u{7f}\u{7f}\u{7f}", ""])) {
        super::gguf(&bytes);
    }
}

proptest! {
    #![proptest_config(Config { cases: 400, ..seeded() })]

    #[test]
    fn damaged_metrics(bytes in damaged(
        texts(&["vllm:num_requests_waiting{a=\"}\"} 1.0\nvllm:num_requests_waiting 2\nvllm:kv_cache_usage_perc 0.5 17\n"]),
        &["1e308", "NaN", "-Inf", "{", "}", "\n", " ", "e", ""],
    )) {
        super::prometheus(&bytes);
    }

    #[test]
    fn damaged_limits(bytes in damaged(
        texts(&["ttft.p95{phase=after,refused=skip} < +10%\nfailed < 1%", "gpu_memory <= 70GiB", "recovered", "e2e.p99.9{class=chat} < 1.5s"]),
        &["1e999", "{", "}", "=", ",", "≤", "−", "%", "pt", ".", ""],
    )) {
        super::limits(&bytes);
    }

    #[test]
    fn damaged_prompt_files_and_traces(bytes in damaged(
        files(&["fuzz/seeds/prompts"], ""),
        &["\"", "\n", ",", "[", "{", "}", "-", "99999999999999999999", "1e999", "\0", "é", "null", ""],
    )) {
        super::prompts(&bytes);
    }

    #[test]
    fn damaged_run_folders(choice: u8, edits in prop::collection::vec(any::<[u8; 4]>(), 0..3)) {
        super::run_folder(&[&[choice], edits.as_flattened()].concat());
    }
}
