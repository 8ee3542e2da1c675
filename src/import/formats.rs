//! Reads the results of each tool. A file's format is told from the fields of its records.

use std::path::Path;

use serde_json::Value;

use super::stage::{Request, Stage};
use crate::error::{Error, Result};
use crate::input::{DataFile, Fields, Wanted, is_named};
use crate::prompts::numbers::{decimal, quoted, tokens};
use crate::terms::{MOST_CALLS, Outcome};

const COLUMNS: [&str; 5] = ["input_tokens", "output_tokens", "sent_s", "first_token_s", "end_s"];
const FORMATS: &str = "give a CSV with the columns input_tokens, output_tokens, sent_s, first_token_s \
    and end_s, the result of `vllm bench serve --save-result --save-detailed`, GuideLLM's JSON, or \
    AIPerf's profile_export.jsonl";
/// vLLM's benchmark and GuideLLM write all their requests as one JSON record.
const LARGEST_RECORD: usize = 256 << 20;

/// The results in one file.
#[derive(Default)]
pub struct Results {
    pub tool: &'static str,
    pub model: Option<String>,
    pub stages: Vec<Stage>,
    pub notes: Vec<String>,
}

pub fn read(path: &Path) -> Result<Results> {
    let is_column = &|name: &str| COLUMNS.iter().any(|column| is_named(name, column));
    let wanted = Wanted { is_column, columns_help: FORMATS, takes_lines: false };
    let mut results = Results::default();
    let file = DataFile::open(path)?.with_largest_record(LARGEST_RECORD);
    let notes = file.read_records(&wanted, &mut |_, record| results.add(record))?;
    results.stages.retain(|stage| !stage.requests.is_empty());
    if results.stages.is_empty() {
        return Err(Error::input("this file holds no requests").at(path.display()).help(FORMATS));
    }
    Ok(Results { notes, ..results })
}

impl Results {
    fn add(&mut self, record: Value) -> Result<()> {
        let tool = if record["benchmarks"].is_array() {
            self.add_guidellm(&record).map(|()| "GuideLLM")
        } else if record["num_prompts"].is_number() {
            self.add_vllm(&record).map(|()| "vllm bench serve")
        } else if record["metadata"]["request_start_ns"].is_number() {
            aiperf(&record).and_then(|request| self.add_to_last_stage(request)).map(|()| "AIPerf")
        } else if record["aiperf_version"].is_string() {
            Err(Error::input("this is AIPerf's summary, which has no single requests")
                .help("give the profile_export.jsonl beside it"))
        } else if let Value::Object(fields) = record {
            let request = plain(&Fields::new(fields))?;
            self.add_to_last_stage(Some(request)).map(|()| "CSV")
        } else {
            Err(Error::input("this is no record of a request").help(FORMATS))
        }?;
        match std::mem::replace(&mut self.tool, tool) {
            earlier if earlier.is_empty() || earlier == tool => Ok(()),
            earlier => Err(Error::input(format!(
                "this record is from {tool}, and those above from {earlier}"
            ))
            .help("import each tool's results by themselves")),
        }
    }

    fn add_to_last_stage(&mut self, request: Option<Request>) -> Result<()> {
        self.stages.resize_with(1, Stage::default);
        let requests = &mut self.stages[0].requests;
        requests.extend(request.map(Request::checked).transpose()?);
        match requests.len() as u64 > MOST_CALLS {
            true => {
                Err(Error::input("this file holds more requests than a repeat may")
                    .help("split it"))
            }
            false => Ok(()),
        }
    }

    fn add_vllm(&mut self, result: &Value) -> Result<()> {
        let Some(starts) = result["start_times"].as_array() else {
            return Err(Error::input("this result of `vllm bench serve` has no `start_times`").help(
                "run it with --save-detailed, in a release of vLLM that saves when each request was sent",
            ));
        };
        let request = |(index, start): (usize, &Value)| {
            let own = |list: &str| &result[list][index];
            let (sent_s, ttft_s) = (required(start, "start_times")?, own("ttfts").as_f64());
            let gaps_s: f64 =
                own("itls").as_array().into_iter().flatten().filter_map(Value::as_f64).sum();
            let has_failed = own("errors").as_str().is_some_and(|error| !error.is_empty());
            // Older releases save no latencies.
            let took_s = own("latencies").as_f64().or(ttft_s.map(|ttft_s| ttft_s + gaps_s));
            let request = Request {
                input_tokens: count(own("input_lens"), "input_lens")?,
                output_tokens: count(own("output_lens"), "output_lens")?.filter(|_| !has_failed),
                cached_tokens: None,
                sent_s,
                first_token_s: ttft_s.filter(|&time| time > 0.0).map(|time| sent_s + time),
                end_s: Some(sent_s + required(&took_s.into(), "ttfts")?.max(ttft_s.unwrap_or(0.0))),
                outcome: if has_failed { Outcome::Error } else { Outcome::Completed },
            };
            request.checked()
        };
        let requests = starts.iter().enumerate().map(request).collect::<Result<_>>()?;
        self.stages.push(Stage { requests, rate: result["request_rate"].as_f64() });
        self.model = result["model_id"].as_str().map(str::to_owned);
        Ok(())
    }

    fn add_guidellm(&mut self, report: &Value) -> Result<()> {
        let groups = [
            ("successful", Outcome::Completed),
            ("errored", Outcome::Error),
            ("incomplete", Outcome::Unfinished),
        ];
        for benchmark in report["benchmarks"].as_array().into_iter().flatten() {
            let mut stage = Stage {
                rate: benchmark["config"]["strategy"]["rate"].as_f64(),
                requests: Vec::new(),
            };
            for (group, outcome) in groups {
                let listed = benchmark["requests"][group].as_array().map_or(&[][..], Vec::as_slice);
                let made = benchmark["metrics"]["request_totals"][group].as_u64();
                if made.is_some_and(|made| made > listed.len() as u64) {
                    return Err(Error::input("this report keeps only a sample of its requests")
                        .help("run GuideLLM again without sampling them"));
                }
                for request in listed {
                    stage
                        .requests
                        .extend(guidellm(request, outcome)?.map(Request::checked).transpose()?);
                }
            }
            self.stages.push(stage);
            self.model = benchmark["config"]["backend"]["model"].as_str().map(str::to_owned);
        }
        Ok(())
    }
}

/// Returns `None` for a request that was cancelled before it was sent.
fn guidellm(request: &Value, outcome: Outcome) -> Result<Option<Request>> {
    let timings = &request["info"]["timings"];
    if outcome == Outcome::Unfinished && timings["request_start"].is_null() {
        return Ok(None);
    }
    let first_of = |names: [&str; 2]| names.iter().find_map(|&name| timings[name].as_f64());
    Ok(Some(Request {
        input_tokens: count(&request["prompt_tokens"], "prompt_tokens")?,
        output_tokens: count(&request["output_tokens"], "output_tokens")?
            .filter(|_| outcome.is_answer()),
        cached_tokens: count(&request["cached_tokens"], "cached_tokens")?,
        sent_s: required(&first_of(["request_start", "resolve_start"]).into(), "request_start")?,
        first_token_s: timings["first_token_iteration"].as_f64(),
        end_s: first_of(["request_end", "resolve_end"]),
        outcome,
    }))
}

/// Returns `None` for a request of the warm-up.
fn aiperf(record: &Value) -> Result<Option<Request>> {
    let (about, metric) = (&record["metadata"], |name: &str| &record["metrics"][name]["value"]);
    let at_s = |name| required(&about[name], name).map(|ns| ns / 1e9);
    let outcome = match &record["error"] {
        _ if about["was_cancelled"] == true => Outcome::TimedOut,
        Value::Null => Outcome::Completed,
        error if error["code"] == 429 || error["code"] == 503 => Outcome::Refused,
        _ => Outcome::Error,
    };
    let counted = |by_server: &str, by_client: &str| -> Result<_> {
        Ok(count(metric(by_server), by_server)?.or(count(metric(by_client), by_client)?))
    };
    let sent_s = at_s("request_start_ns")?;
    let after = |name| metric(name).as_f64().map(|ms| sent_s + ms / 1e3);
    let request = Request {
        input_tokens: counted("usage_prompt_tokens", "input_sequence_length")?,
        output_tokens: counted("usage_completion_tokens", "output_sequence_length")?,
        cached_tokens: count(
            metric("usage_prompt_cache_read_tokens"),
            "usage_prompt_cache_read_tokens",
        )?,
        sent_s,
        first_token_s: after("time_to_first_token"),
        end_s: after("request_latency").or(Some(at_s("request_end_ns")?)),
        outcome,
    };
    Ok((about["benchmark_phase"] != "warmup").then_some(request))
}

fn plain(row: &Fields) -> Result<Request> {
    if let Some(column) = COLUMNS.iter().find(|column| !row.declares(column)) {
        let words = format!("there is no `{column}` among {}", row.names());
        return Err(Error::input(words).help(FORMATS));
    }
    let cell = |name| row.get(name).unwrap_or(&Value::Null);
    let time = |name| row.get(name).map(|value| required(value, name)).transpose();
    let end_s = time("end_s")?;
    let success = cell("success").to_string().trim_matches('"').to_lowercase();
    Ok(Request {
        input_tokens: count(cell("input_tokens"), "input_tokens")?,
        output_tokens: count(cell("output_tokens"), "output_tokens")?,
        cached_tokens: count(cell("cached_tokens"), "cached_tokens")?,
        sent_s: required(cell("sent_s"), "sent_s")?,
        first_token_s: time("first_token_s")?,
        end_s,
        outcome: match (success.trim(), end_s) {
            ("0" | "false" | "no", _) => Outcome::Error,
            ("null" | "1" | "true" | "yes", None) => Outcome::Unfinished,
            ("null" | "1" | "true" | "yes", _) => Outcome::Completed,
            _ => {
                let words = format!("`success` is {}", quoted(cell("success")));
                return Err(Error::input(words).help("write 1 or 0"));
            }
        },
    })
}

fn count(value: &Value, name: &str) -> Result<Option<u64>> {
    (!value.is_null()).then(|| tokens(value, name).map(u64::from)).transpose()
}

fn required(time: &Value, name: &str) -> Result<f64> {
    time.as_f64().or_else(|| decimal(time.as_str()?.trim())).ok_or_else(|| {
        let found = if time.is_null() { "empty".to_owned() } else { quoted(time) };
        Error::input(format!("`{name}` is {found}, which is not a time"))
            .help("write seconds, such as 12.5")
    })
}
