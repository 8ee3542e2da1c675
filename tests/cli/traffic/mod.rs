//! Tests users' own traffic: prompt files, traces, conversations and synthetic prompts.

mod bad_files;
mod data_sets;
mod formats;
mod images;
mod parquet;
mod recordings;
mod sizing;
mod spellings;
mod tasks;
mod traces;

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use crate::harness::{Mock, ONCE, Request, Sandbox, Setup};

const NOWHERE: &str = "http://127.0.0.1:1";
/// The number of tokens that the counting server's chat template adds to each message.
const MARKUP: usize = 7;

/// Writes `w.toml`, which names no prompts unless `settings` does.
fn workload(sandbox: &Sandbox, url: &str, settings: &str) {
    sandbox.write("w.toml", format!("server.url = '{url}'\n{settings}\n"));
}

fn run(sandbox: &Sandbox, server: &Mock, settings: &str) -> Value {
    workload(sandbox, &server.url, settings);
    sandbox.summary_of(&format!("run w.toml {ONCE}"))
}

/// Simulates one warm repeat, and returns its calls in arrival order.
fn simulate(sandbox: &Sandbox, settings: &str) -> Vec<Value> {
    workload(sandbox, NOWHERE, settings);
    let _ = std::fs::remove_dir_all(sandbox.path("run"));
    sandbox.expect(0, &format!("run w.toml --simulate vllm {ONCE}"));
    calls(sandbox)
}

fn calls(sandbox: &Sandbox) -> Vec<Value> {
    let mut calls = sandbox.lines("run/calls.jsonl");
    calls.sort_by_key(|call| call["call"].as_u64());
    calls
}

/// Returns the number at the JSON `pointer` in each call.
fn each(calls: &[Value], pointer: &str) -> Vec<u64> {
    let at = |call: &Value| call.pointer(pointer).and_then(Value::as_u64);
    calls.iter().map(|call| at(call).unwrap_or_else(|| panic!("no {pointer} in {call}"))).collect()
}

/// Returns each call's planned time relative to the first call.
fn offsets_us(calls: &[Value]) -> Vec<u64> {
    let planned = each(calls, "/planned_us");
    planned.iter().map(|at| at - planned[0]).collect()
}

fn lines(records: &[Value]) -> String {
    records.iter().map(|record| format!("{record}\n")).collect()
}

/// Returns each message of a request body as `role: content`.
fn dialogue(body: &Value) -> Vec<String> {
    let said = |message: &Value| {
        let [role, text] = ["role", "content"].map(|key| message[key].as_str().unwrap());
        format!("{role}: {text}")
    };
    body["messages"].as_array().unwrap().iter().map(said).collect()
}

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut packer = GzEncoder::new(Vec::new(), Compression::default());
    packer.write_all(bytes.as_ref()).unwrap();
    packer.finish().unwrap()
}

/// Counts two tokens per word, so that a prompt wrongly sized in words would be far off.
fn tokens_of(request: &Request) -> usize {
    let of = |text: &Value| 2 * text.as_str().unwrap_or_default().split(' ').count();
    match request.body["messages"].as_array() {
        Some(messages) => messages.iter().map(|message| of(&message["content"]) + MARKUP).sum(),
        None => of(&request.body["prompt"]),
    }
}

/// Starts a server that counts prompt tokens with `tokens_of`, for chat and plain completions.
fn counting_server(context: u64) -> Mock {
    let routes = Setup::routes(move |request, reply| {
        if request.path() == "/v1/models" {
            reply.json(json!({ "data": [{ "id": "tiny", "max_model_len": context }] }));
        } else if !request.path().ends_with("/completions") {
            return false;
        } else {
            let usage = json!({ "prompt_tokens": tokens_of(request), "completion_tokens": 1 });
            let choice = json!({ "text": "Hi", "finish_reason": "length" });
            reply.json(json!({ "choices": [choice], "usage": usage }));
        }
        true
    });
    routes.answering()
}
