//! The reference server against which `ci/bench` compares load generators. It never queues a
//! request, and it records its own timings.
//!
//! usage: reference-server PORT FIRST_TOKEN_MS GAP_MS
//!
//! `GET /truth` returns the statistics since the previous `GET /truth`. Pin the generator to CPU 1,
//! because its CPU time is derived from that core's idle time.

use std::sync::Mutex;
use std::time::Duration;
use std::{fs, io, mem};

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{Instant, sleep_until};

const LARGEST_REQUEST: usize = 1 << 20;
const STREAM_HEAD: &str =
    "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n";

static LOG: Mutex<Option<Log>> = Mutex::new(None);

struct Log {
    /// The time and the generator's CPU seconds at two moments: when the first request arrived, and when
    /// the number of open requests last fell to zero.
    span: [(Instant, f64); 2],
    arrivals_ms: Vec<f64>,
    first_tokens_ms: Vec<f64>,
    tokens: u64,
    open: u64,
    most_open: u64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> io::Result<()> {
    let numbers: Vec<u16> = std::env::args().skip(1).map_while(|text| text.parse().ok()).collect();
    let [port, first_ms, gap_ms] = numbers[..] else {
        return Err(io::Error::other("usage: reference-server PORT FIRST_TOKEN_MS GAP_MS"));
    };
    let pace = [first_ms, gap_ms].map(|ms| Duration::from_millis(ms.into()));
    rlimit::increase_nofile_limit(u64::MAX)?;
    let socket = TcpSocket::new_v4()?;
    socket.bind(([127, 0, 0, 1], port).into())?;
    let listener = socket.listen(u16::MAX.into())?;
    loop {
        tokio::spawn(converse(listener.accept().await?.0, pace));
    }
}

async fn converse(mut client: TcpStream, pace: [Duration; 2]) -> io::Result<()> {
    client.set_nodelay(true)?;
    let mut unread = Vec::with_capacity(2048);
    loop {
        let Some((route, body)) = take_request(&mut unread) else {
            if unread.len() > LARGEST_REQUEST || client.read_buf(&mut unread).await? == 0 {
                return Ok(());
            }
            continue;
        };
        let (status, text) = match route.as_str() {
            "/v1/chat/completions" => {
                answer(&mut client, &body, pace).await?;
                continue;
            }
            "/v1/models" => (200, json!({ "data": [{ "id": "smol" }] }).to_string()),
            "/health" => (200, "{}".to_owned()),
            "/truth" => (
                200,
                LOG.lock().unwrap().take().map_or(json!({ "requests": 0 }), truth).to_string(),
            ),
            _ => (404, "{}".to_owned()),
        };
        let reply = format!("HTTP/1.1 {status} -\r\ncontent-length: {}\r\n\r\n{text}", text.len());
        client.write_all(reply.as_bytes()).await?;
    }
}

fn take_request(unread: &mut Vec<u8>) -> Option<(String, Vec<u8>)> {
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut head = httparse::Request::new(&mut headers);
    let httparse::Status::Complete(start) = head.parse(unread).ok()? else { return None };
    let length =
        head.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
    let length: usize =
        length.map_or(Some(0), |header| str::from_utf8(header.value).ok()?.parse().ok())?;
    let request = (head.path?.to_owned(), unread.get(start..start + length)?.to_vec());
    unread.drain(..start + length);
    Some(request)
}

async fn answer(
    client: &mut TcpStream,
    body: &[u8],
    [first, gap]: [Duration; 2],
) -> io::Result<()> {
    let arrived = Instant::now();
    LOG.lock().unwrap().get_or_insert_with(|| Log::new(arrived)).arrive(arrived);
    let asked: Value = serde_json::from_slice(body)?;
    let tokens =
        asked["max_tokens"].as_u64().or(asked["max_completion_tokens"].as_u64()).unwrap_or(1)
            as u32;
    let streamed = async {
        client.write_all(STREAM_HEAD.as_bytes()).await?;
        // Every chunk with a choice carries a token. A chunk with only a role or a finish reason
        // would make the tools disagree on what TTFT means.
        let usual = token("", "null");
        for number in 1..=tokens {
            sleep_until(arrived + first + gap * (number - 1)).await;
            let (role, reason) = (
                if number == 1 { r#""role":"assistant","# } else { "" },
                if number == tokens { r#""length""# } else { "null" },
            );
            let special = (number == 1 || number == tokens).then(|| token(role, reason));
            note(|log| {
                log.tokens += 1;
                log.first_tokens_ms.extend((number == 1).then(|| millis(arrived.elapsed())));
            });
            client.write_all(special.as_ref().unwrap_or(&usual).as_bytes()).await?;
        }
        let usage = json!({ "prompt_tokens": 128, "completion_tokens": tokens, "total_tokens": 128 + tokens });
        let end = chunk(&format!(r#"[],"usage":{usage}"#)) + &event("[DONE]") + "0\r\n\r\n";
        client.write_all(end.as_bytes()).await
    };
    let streamed = streamed.await;
    note(Log::leave);
    streamed
}

fn token(role: &str, finish_reason: &str) -> String {
    chunk(&format!(
        r#"[{{"index":0,"delta":{{{role}"content":" rain"}},"logprobs":null,"finish_reason":{finish_reason}}}]"#
    ))
}

/// Builds a stream chunk with the same size and shape as vLLM's.
fn chunk(choices: &str) -> String {
    let labels = r#""id":"chatcmpl-5b0e7c1f92d4a683","object":"chat.completion.chunk","created":1800000000,"model":"smol""#;
    event(&format!(r#"{{{labels},"choices":{choices}}}"#))
}

fn event(data: &str) -> String {
    let event = format!("data: {data}\n\n");
    format!("{:x}\r\n{event}\r\n", event.len())
}

fn note(change: impl FnOnce(&mut Log)) {
    LOG.lock().unwrap().as_mut().map(change);
}

impl Log {
    fn new(now: Instant) -> Self {
        let span = [(now, generator_cpu_s()); 2];
        Self {
            span,
            arrivals_ms: Vec::new(),
            first_tokens_ms: Vec::new(),
            tokens: 0,
            open: 0,
            most_open: 0,
        }
    }

    fn arrive(&mut self, at: Instant) {
        self.arrivals_ms.push(millis(at - self.span[0].0));
        self.open += 1;
        self.most_open = self.most_open.max(self.open);
    }

    fn leave(&mut self) {
        self.open = self.open.saturating_sub(1);
        // Reading the CPU time takes milliseconds, so a load that often has no open call is spared it.
        if self.open == 0 && self.span[1].0.elapsed() > Duration::from_millis(500) {
            self.span[1] = (Instant::now(), generator_cpu_s());
        }
    }
}

fn truth(mut log: Log) -> Value {
    let (calls, span_ms) = (log.arrivals_ms.len(), log.arrivals_ms.last().copied().unwrap_or(0.0));
    // Jitter is an arrival's distance from an even grid between the first and last arrival, after
    // the median offset is subtracted.
    let step_ms = span_ms / (calls.max(2) - 1) as f64;
    let off_grid =
        || (0..).zip(&log.arrivals_ms).map(|(place, at)| at - f64::from(place) * step_ms);
    let usual = percentile(off_grid().collect(), 50).unwrap_or(0.0);
    let jitter = percentile(off_grid().map(|off| (off - usual).abs()).collect(), 99);
    let [(_, cpu_then), (_, cpu_now)] = log.span;
    json!({
        "requests": calls,
        "tokens": log.tokens,
        "most_open": log.most_open,
        "arrival_span_s": span_ms / 1e3,
        "arrival_jitter_p99_ms": jitter,
        "ttft_p50_ms": percentile(log.first_tokens_ms.clone(), 50),
        "ttft_p99_ms": percentile(mem::take(&mut log.first_tokens_ms), 99),
        "client_cpu_s": cpu_now - cpu_then,
    })
}

fn percentile(mut values: Vec<f64>, percent: usize) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get((values.len() * percent).div_ceil(100).checked_sub(1)?).copied()
}

fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// Returns the CPU seconds of all processes that may run only on CPU 1: the generator's, and that
/// core's own kernel threads. The scheduler counts a process's time exactly. A core's busy and idle
/// times may be only sampled, which misreads a load as regular as this one by up to nine times.
fn generator_cpu_s() -> f64 {
    let of_process = |process: fs::DirEntry| {
        let read = |name| fs::read_to_string(process.path().join(name)).ok();
        read("status").filter(|status| status.contains("Cpus_allowed_list:\t1\n"))?;
        let stat = read("stat")?;
        // These are the user's and the kernel's time, and the same of children that have ended.
        let ticks = stat.rsplit_once(") ")?.1.split(' ').skip(11).take(4);
        ticks.map(|ticks| ticks.parse::<f64>().ok()).sum::<Option<f64>>()
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(of_process).sum::<f64>()
        / 100.0
}
