//! Tests against real servers, run one at a time. A test fails if its server is not installed.

mod apis;
mod gateway;
mod llamacpp;
mod ollama;
mod openai_sdk;
mod presets;
mod printed_settings;
mod prometheus;
mod serve;
mod traffic;
mod vllm;

use std::env;
use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};

use crate::harness::{Sandbox, free_port, number, show_if_failing, wait_until};

/// Returns the path of a file that `ci/setup.sh` has installed in its cache.
fn installed(name: &str) -> String {
    let home = || PathBuf::from(env::var_os("HOME").unwrap()).join(".cache");
    let cache = env::var_os("STORMGAUGE_CI_CACHE").map_or_else(
        || env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("stormgauge-ci"),
        PathBuf::from,
    );
    let path = cache.join(name);
    assert!(path.exists(), "{} is missing: ci/test installs it", path.display());
    path.display().to_string()
}

fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Real {
    url: String,
    child: Child,
    log: File,
    _turn: MutexGuard<'static, ()>,
}

impl Real {
    /// Starts a server and waits until it is ready. `command` is given the port to listen on.
    fn start(command: impl FnOnce(u16) -> Command) -> Self {
        let (_turn, port) = (take_turn(), free_port());
        let mut command = command(port);
        let log = tempfile::tempfile().unwrap();
        command.process_group(0).stdout(Stdio::null()).stderr(log.try_clone().unwrap());
        let child = command.spawn().unwrap();
        let mut server = Self { url: format!("http://127.0.0.1:{port}"), child, log, _turn };
        wait_until("the server is ready", || {
            assert_eq!(server.child.try_wait().unwrap(), None, "{command:?} has ended");
            is_ready(port).unwrap_or(false)
        });
        server
    }

    fn signal(&self, signal: Signal) {
        kill_process_group(Pid::from_child(&self.child), signal).unwrap();
    }
}

impl Drop for Real {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        let _ = self.child.wait();
        show_if_failing(&self.log);
    }
}

fn is_ready(port: u16) -> std::io::Result<bool> {
    let (mut socket, mut status) = (TcpStream::connect(("127.0.0.1", port))?, [0; 12]);
    socket.set_read_timeout(Some(std::time::Duration::from_secs(10)))?;
    socket.write_all(b"GET /v1/models HTTP/1.1\r\nhost: 127.0.0.1\r\n\r\n")?;
    socket.read_exact(&mut status)?;
    Ok(status.ends_with(b"200"))
}

/// Writes `p.jsonl`: one prompt of some 200 tokens, which asks for a long answer.
fn long_prompt(sandbox: &Sandbox) {
    let notes: String =
        (1..=12).map(|day| format!("On day {day} the ship sailed on through rain. ")).collect();
    let prompt = format!("{notes}Write a long and detailed story about this voyage.");
    sandbox.write("p.jsonl", json!({ "prompt": prompt }).to_string());
}

/// Sends three calls for each slot at once. The wait of a call that finds the slots full is then
/// known without the server's help: it lasts until the call whose slot it takes has ended.
fn assert_queue_wait_is_the_known_wait(
    server: &Real,
    slots: usize,
    flags: &str,
) -> (Sandbox, Value) {
    let sandbox = Sandbox::new();
    long_prompt(&sandbox);
    let load =
        format!("--prompts p.jsonl --burst {} --max-tokens 96 --warm 1 --out run", 3 * slots);
    let summary = sandbox.summary_of(&format!("run --url {} {load} {flags}", server.url));
    let mut calls = sandbox.lines("run/calls.jsonl");
    calls.retain(|call| call["state"] == "warm" && call["outcome"] == "completed");
    assert_eq!(calls.len(), 3 * slots, "{summary:#}");

    let seen = |call: &Value, name: &str| number(&call["last_execution"][name]) / 1e3;
    let figure = |call: &Value, name: &str| number(&call["figures"][name]) / 1e3;
    let is_close = |a: f64, known: f64| (a - known).abs() <= (known * 0.05).max(50.0);
    let mut slot_frees: Vec<_> = calls.iter().map(|call| seen(call, "ended_us")).collect();
    slot_frees.sort_by(f64::total_cmp);
    calls.sort_by(|a, b| seen(a, "first_token_us").total_cmp(&seen(b, "first_token_us")));

    for (call, freed) in calls[slots..].iter().zip(slot_frees) {
        let (known, took) =
            (freed - seen(call, "sent_us"), seen(call, "ended_us") - seen(call, "sent_us"));
        let [wait, prefill, decode] =
            ["queue_wait_us", "prefill_us", "decode_us"].map(|name| figure(call, name));
        // Our decode time is the remainder, so our own parts always add up. Using the server's
        // decode time makes this a check that can fail.
        let sum = wait + prefill + seen(call, "server_decode_us");
        println!("known wait {known:.0} ms, reported {wait:.0}; took {took:.0} ms, parts {sum:.0}");
        assert!(known > 200.0, "the slots were not full");
        assert!(is_close(wait, known) && is_close(sum, took), "{call:#}");
        assert!((wait + prefill + decode - took).abs() < 0.001);
    }
    (sandbox, summary)
}

/// Sends one long prompt three times per repeat, with `--reuse fresh` and then `--reuse cached`.
/// Returns the figures of the second warm repeat for each.
fn fresh_and_cached(server: &Real, flags: &str) -> [Value; 2] {
    ["fresh", "cached"].map(|reuse| {
        let sandbox = Sandbox::new();
        long_prompt(&sandbox);
        let load = "--prompts p.jsonl --calls 3 --max-tokens 2 --cold 0 --warm 2 --out run";
        let run = format!("run --url {} {load} --reuse {reuse} {flags}", server.url);
        sandbox.summary_of(&run)["repeats"][1].take()
    })
}

#[track_caller]
fn assert_only_cached_hits_the_cache([fresh, cached]: [Value; 2]) {
    assert_eq!((&fresh["completed"], &fresh["cached_tokens"]), (&json!(3), &json!(0)));
    assert!(number(&cached["cached_tokens"]) > number(&cached["prompt_tokens"]) / 2.0);
}

#[track_caller]
fn assert_pin_sources(sandbox: &Sandbox, source: &str, fields: &[&str]) {
    let pin = sandbox.json("run/run.json")["pin"].take();
    for (section, key) in fields.iter().filter_map(|field| field.split_once('.')) {
        assert_eq!(pin[section][key]["source"], source, "{section}.{key}: {}", pin[section][key]);
    }
}

/// Returns what the probe found out about the server.
fn probe(server: &Real, flags: &str) -> Value {
    let sandbox = Sandbox::new();
    sandbox.workload(&server.url, "probe = true\nsampling.max_tokens = 1\nphase = [{ burst = 1 }]");
    sandbox.expect(0, &format!("run w.toml --cold 0 --warm 1 --out run {flags}"));
    let mut events = sandbox.lines("run/events.jsonl").into_iter();
    events.find(|event| event["event"] == "probed").unwrap()
}

const HASHED: [&str; 4] =
    ["model.weights", "tokenizer.fingerprint", "template.text", "template.rendered"];
