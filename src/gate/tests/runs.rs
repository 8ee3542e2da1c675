//! Describes a run call by call, and writes it as a run folder.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::record::Run;

pub const SECOND: u64 = 1_000_000;
pub const MAX_TOKENS: u64 = 64;
const REPEAT_GAP: u64 = 1000 * SECOND;
const TIMEOUT: u64 = 30 * SECOND;
const BACKOFF: u64 = 20_000;

#[derive(Clone, Debug)]
pub struct Script {
    /// Holds each phase's settings in the workload, and its length. Phases are named `p0` and so on.
    pub phases: Vec<(Value, u64)>,
    /// Tells for each class whether it is streamed. Several classes are named `c0` and so on.
    pub streams: Vec<bool>,
    pub deadline_ms: u64,
    pub cold: u64,
    pub warm: u64,
    pub has_judge: bool,
    /// Runs with different values here did not take turns.
    pub started_hour: u64,
    pub peak_queue: u64,
    /// The run was judged after every repeat.
    pub is_sequential: bool,
    pub calls: Vec<Call>,
}

#[derive(Clone, Debug, Default)]
pub struct Call {
    /// The cold repeats come first, and all are numbered from 0.
    pub repeat: u64,
    pub phase: usize,
    pub class: usize,
    pub prompt: u64,
    /// This counts from the start of the repeat.
    pub planned_us: u64,
    pub lag_us: u64,
    /// Holds the status of each attempt before the last.
    pub failed_attempts: Vec<u16>,
    pub gateway_us: u64,
    pub queue_us: u64,
    pub prefill_us: u64,
    pub token_us: u64,
    pub tokens: u64,
    pub fate: Fate,
    pub lacks_usage: bool,
    pub lacks_timings: bool,
    pub is_blank: bool,
    pub is_cut_off: bool,
    pub is_looping: bool,
    pub is_wrong: bool,
    pub is_unjudged: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Fate {
    #[default]
    Answered,
    /// The server gives this status at once.
    Status(u16),
    BreaksOff,
    /// The reply ends properly, with no output at all.
    Empty,
    TimesOut,
    NeverEnds,
    /// The gateway refuses the last attempt.
    Shed,
}

#[derive(Default)]
struct Files {
    events: String,
    calls: String,
    executions: String,
    samples: String,
    verdicts: String,
}

impl Call {
    pub fn is_answered(&self) -> bool {
        self.fate == Fate::Answered
    }

    pub fn server_us(&self) -> u64 {
        self.queue_us + self.prefill_us + self.token_us * (self.tokens - 1)
    }
}

impl Script {
    pub fn write(&self, folder: &Path) {
        let mut files = Files::default();
        if self.cold > 0 {
            files.events +=
                "{\"event\":\"made_cold\",\"method\":\"restart\",\"startup_us\":900000}\n";
        }
        (0..self.cold + self.warm).for_each(|repeat| self.write_repeat(repeat, &mut files));
        let Files { mut events, calls, executions, samples, verdicts } = files;
        let mut texts = vec![
            ("calls.jsonl", calls),
            ("executions.jsonl", executions),
            ("samples.jsonl", samples),
            ("verdicts.jsonl", verdicts),
            ("stragglers.jsonl", String::new()),
        ];
        let counts = texts.iter().map(|(name, text)| (*name, text.lines().count()));
        let counts = counts.chain([("events.jsonl", events.lines().count() + 1)]);
        let records: Value = counts.map(|(name, count)| (name.to_owned(), json!(count))).collect();
        let end = json!({ "event": "run_ended", "how": "finished", "records": records });
        writeln!(events, "{end}").unwrap();
        texts.extend([("events.jsonl", events), ("run.json", self.header().to_string())]);
        fs::create_dir_all(folder).unwrap();
        texts.into_iter().for_each(|(name, text)| fs::write(folder.join(name), text).unwrap());
    }

    pub fn open(&self, folder: &Path) -> Run {
        self.write(folder);
        Run::open(folder).unwrap()
    }

    fn header(&self) -> Value {
        let phases = self.phases.iter().enumerate().map(|(index, (phase, _))| {
            let mut phase = phase.clone();
            phase["name"] = format!("p{index}").into();
            phase
        });
        let mut workload = json!({
            "server": { "url": "http://127.0.0.1:1" },
            "prompts": { "builtin": true },
            "deadline": format!("{}ms", self.deadline_ms),
        "price_per_hour": 2,
            "sampling": { "max_tokens": MAX_TOKENS, "stream": self.streams[0] },
            "repeats": { "cold": self.cold, "warm": self.warm },
            "phase": phases.collect::<Value>(),
        });
        if self.streams.len() > 1 {
            let share = format!("{}%", 100 / self.streams.len());
            let class = |(index, streams)| json!({ "name": format!("c{index}"), "share": share, "stream": streams });
            workload["class"] = self.streams.iter().enumerate().map(class).collect();
        }
        if self.has_judge {
            workload["quality"] = json!({ "judge": ["true"] });
        }
        json!({
            "format": 1, "stormgauge": "0.1.0", "id": "test", "simulated": false, "time_scale": 1.0,
            "started_at": format!("2026-01-01T{:02}:00:00Z", self.started_hour),
            "directory": ".", "workload_name": "w", "workload": workload,
            "policy_name": "p", "policy": {}, "pin": {},
            "prompts": { "count": 8, "per_class": vec![8; self.streams.len()], "sha256": "", "shared_messages": 0 },
            "checks_sha256": "", "schedule_sha256": "", "sequential": self.is_sequential,
            "capacity": { "calls_per_s": 1.0, "concurrency": 2, "calls": 40, "failed": 0, "on_cache_hits": false },
            "machine": { "os": "", "kernel": "", "arch": "", "gpus": [] },
        })
    }

    fn write_repeat(&self, index: u64, files: &mut Files) {
        let repeat = match index.checked_sub(self.cold) {
            Some(warm) => format!(r#""state":"warm","repeat":{}"#, warm + 1),
            None => format!(r#""state":"cold","repeat":{}"#, index + 1),
        };
        let start = REPEAT_GAP * index;
        let (mut calls, mut executions, mut last_end) = (0, 0, start);
        for call in self.calls.iter().filter(|call| call.repeat == index) {
            let class = match self.streams.len() {
                1 => "null".to_owned(),
                _ => format!("\"c{}\"", call.class),
            };
            let place =
                format!(r#"{repeat},"call":{calls},"phase":"p{}","class":{class}"#, call.phase);
            last_end = last_end.max(self.write_call(call, &place, start, &mut executions, files));
            calls += 1;
        }
        let Files { events, samples, .. } = files;
        writeln!(events, r#"{{"event":"repeat_started",{repeat},"at_us":{start}}}"#).unwrap();
        let mut at = start;
        for (phase, (settings, length)) in self.phases.iter().enumerate() {
            let (queue, memory) = (self.peak_queue + index, 1000 + self.peak_queue);
            let server = format!(r#""server":{{"waiting":{queue},"kv_use_pct":{queue}}}"#);
            let gpus = format!(r#""gpus":[{{"index":0,"memory_mib":{memory},"energy_j":0}}]"#);
            for reading in [server, gpus] {
                writeln!(samples, r#"{{{repeat},"at_us":{at},{reading}}}"#).unwrap();
            }
            at = if settings["concurrency"].is_null() { at + length } else { last_end };
            let ended = format!(r#""event":"phase_ended",{repeat},"phase":"p{phase}""#);
            writeln!(events, r#"{{{ended},"at_us":{at}}}"#).unwrap();
        }
        // The GPU draws 100 W for as long as it works on an answer.
        let answers = self.calls.iter().filter(|call| call.repeat == index && call.is_answered());
        let joules = answers.map(Call::server_us).sum::<u64>() as f64 / 1e4;
        let gpus = format!(r#""gpus":[{{"index":0,"memory_mib":1,"energy_j":{joules}}}]"#);
        writeln!(samples, r#"{{{repeat},"at_us":{},{gpus}}}"#, at.max(last_end)).unwrap();
        let ended = format!(r#""event":"repeat_ended",{repeat},"whole":true,"calls":{calls}"#);
        writeln!(events, r#"{{{ended},"at_us":{}}}"#, at.max(last_end)).unwrap();
    }

    /// Writes a call with its executions and its verdict, and returns when it ended.
    fn write_call(
        &self,
        call: &Call,
        place: &str,
        start: u64,
        executions: &mut u64,
        files: &mut Files,
    ) -> u64 {
        let planned = start + call.planned_us;
        let earlier = call.failed_attempts.iter().map(|&status| Fate::Status(status));
        let (mut due, mut attempts, mut last) = (planned, Vec::new(), None);
        for fate in earlier.chain([call.fate]) {
            let sent = due + call.lag_us;
            let (outcome, ended, observed) = self.observe(call, fate, sent + call.gateway_us);
            let source = match &observed {
                Some(observed) => {
                    let own = r#""gateway_retry":false,"estimated_prompt_tokens":9"#;
                    let fields = format!(r#""execution":{executions},{own},"outcome":"{outcome}""#);
                    writeln!(files.executions, "{{{place},{fields},{observed}}}").unwrap();
                    *executions += 1;
                    format!(r#""execution":{}"#, *executions - 1)
                }
                None => r#""shed":"queue_full""#.to_owned(),
            };
            attempts.push(format!(
                r#"{{{source},"due_us":{due},"sent_us":{sent},"gateway_us":{sent},"ended_us":{ended},"outcome":"{outcome}","abandoned":false,"attached":false}}"#
            ));
            (due, last) = (ended + BACKOFF, Some((outcome, ended, observed)));
        }
        let (outcome, ended, observed) = last.unwrap();
        let is_empty = call.is_blank || call.fate == Fate::Empty;
        let missed = match self.has_judge {
            true => "null",
            false if call.is_wrong || is_empty => r#"["contains"]"#,
            false => "[]",
        };
        let quality = match call.fate {
            Fate::Answered | Fate::Empty => format!(
                r#"{{"empty":{is_empty},"cut_off":{},"looping":{},"missed":{missed}}}"#,
                call.is_cut_off && !is_empty,
                call.is_looping && !is_empty
            ),
            _ => "null".to_owned(),
        };
        writeln!(
            files.calls,
            r#"{{{place},"request_id":"","prompt":{},"prompt_sha256":"","least_prompt_tokens":1,"planned_us":{planned},"ended_us":{ended},"outcome":"{outcome}","attempts":[{}],"decided_by":{},"last_execution":{},"quality":{quality}}}"#,
            call.prompt,
            attempts.join(","),
            attempts.len() - 1,
            observed.map_or("null".to_owned(), |observed| format!("{{{observed}}}")),
        )
        .unwrap();
        if self.has_judge && call.is_answered() && !is_empty {
            let passed = json!((!call.is_unjudged).then_some(!call.is_wrong));
            writeln!(files.verdicts, r#"{{{place},"passed":{passed}}}"#).unwrap();
        }
        ended
    }

    /// Returns an attempt's outcome and end, and the fields of its execution if it had one.
    fn observe(&self, call: &Call, fate: Fate, sent: u64) -> (&'static str, u64, Option<String>) {
        let (outcome, status, took) = match fate {
            Fate::Shed => return ("refused", sent, None),
            Fate::Answered => ("completed", 200, call.server_us()),
            Fate::Status(status @ (429 | 503)) => ("refused", status, 1000),
            Fate::Status(status) => ("error", status, 1000),
            Fate::BreaksOff => ("broken_stream", 200, call.server_us() / 2),
            Fate::Empty => ("empty", 200, 1000),
            Fate::TimesOut => ("timed_out", 200, TIMEOUT),
            Fate::NeverEnds => ("unfinished", 200, 2 * TIMEOUT),
        };
        let (ended, streams) = (sent + took, self.streams[call.class]);
        let mut fields = format!(
            r#""sent_us":{sent},"ended_us":{ended},"status":{status},"streamed":{streams},"saw_reasoning":true"#
        );
        if fate != Fate::Answered {
            return (outcome, ended, Some(fields + r#","chunks":0"#));
        }
        // The token that ends an answer has no chunk.
        let chunks = if streams { (call.tokens - u64::from(!call.is_cut_off)).max(1) } else { 1 };
        let reason = if call.is_cut_off { "length" } else { "stop" };
        write!(fields, r#","chunks":{chunks},"finish_reason":"{reason}","answer_sha256":"""#)
            .unwrap();
        let first = sent + call.queue_us + call.prefill_us;
        if streams {
            let last = first + call.token_us * (chunks - 1);
            let firsts = format!(r#""first_token_us":{first},"first_answer_us":{first}"#);
            let gaps = vec![call.token_us; chunks as usize - 1];
            write!(fields, r#",{firsts},"last_token_us":{last},"gaps_us":{gaps:?}"#).unwrap();
        }
        if !call.lacks_usage {
            write!(fields, r#","output_tokens":{}"#, call.tokens).unwrap();
            let (prompt, reasoning) = (10 + 30 * call.prompt, call.tokens / 2);
            write!(fields, r#","prompt_tokens":{prompt},"reasoning_tokens":{reasoning}"#).unwrap();
        }
        if !call.lacks_timings {
            let (prefill, decode) = (call.prefill_us, ended - first);
            write!(fields, r#","server_prefill_us":{prefill},"server_decode_us":{decode}"#)
                .unwrap();
        }
        (outcome, ended, Some(fields))
    }
}
