//! A minimal HTTP/1.1 server connection that lets a test send any bytes at any moment.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

pub trait Socket: Read + Write + Send {}
impl<T: Read + Write + Send> Socket for T {}

#[derive(Clone, Debug)]
pub struct Request {
    /// The request's path and query string.
    pub target: String,
    pub headers: BTreeMap<String, String>,
    pub body: Value,
    pub at: Instant,
    /// The number of measured attempts that arrived before this request.
    pub number: usize,
}

pub struct Reply {
    socket: BufReader<Box<dyn Socket>>,
    /// The connection under `socket`.
    tcp: Arc<TcpStream>,
    /// Whether the connection can carry another request after this reply.
    pub keeps_alive: bool,
}

impl Request {
    pub fn path(&self) -> &str {
        self.target.split('?').next().unwrap()
    }

    pub fn id(&self) -> &str {
        self.headers.get("x-request-id").map_or("", String::as_str)
    }

    pub fn is_measured(&self) -> bool {
        !self.id().is_empty() && !self.id().starts_with("unmeasured")
    }

    pub fn last_message(&self) -> &str {
        self.body["messages"].as_array().unwrap().last().unwrap()["content"].as_str().unwrap()
    }
}

impl Reply {
    pub fn new(socket: Box<dyn Socket>, tcp: Arc<TcpStream>) -> Self {
        Self { socket: BufReader::new(socket), tcp, keeps_alive: true }
    }

    pub fn next_request(&mut self) -> Option<Request> {
        let mut lines = (&mut self.socket).lines().map_while(Result::ok);
        let target = lines.next()?.split(' ').nth(1)?.to_owned();
        let header = |line: String| {
            line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()))
        };
        let headers: BTreeMap<_, _> = lines.map_while(header).collect();
        let mut body = vec![0; headers.get("content-length").map_or(0, |n| n.parse().unwrap())];
        self.socket.read_exact(&mut body).ok()?;
        let body = serde_json::from_slice(&body).unwrap_or_default();
        Some(Request { target, headers, body, at: Instant::now(), number: 0 })
    }

    /// Writes the bytes as they are. Returns false if the client has disconnected.
    pub fn raw(&mut self, bytes: impl AsRef<[u8]>) -> bool {
        let socket = self.socket.get_mut();
        socket.write_all(bytes.as_ref()).and_then(|()| socket.flush()).is_ok()
    }

    /// Sends a complete reply. Extra header lines may follow the status in `status`.
    pub fn whole(&mut self, status: &str, body: impl ToString) {
        let body = body.to_string();
        self.raw(format!("HTTP/1.1 {status}\r\ncontent-length: {}\r\n\r\n{body}", body.len()));
    }

    pub fn json(&mut self, body: Value) {
        self.whole("200 OK", body);
    }

    pub fn begin(&mut self) {
        self.raw("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n");
        self.keeps_alive = false;
    }

    pub fn chunk(&mut self, text: &str) -> bool {
        self.raw(format!("{:x}\r\n{text}\r\n", text.len()))
    }

    pub fn event(&mut self, data: Value) {
        self.chunk(&format!("data: {data}\n\n"));
    }

    /// Says whether the client has disconnected. It waits a moment for that.
    pub fn is_hung_up(&mut self) -> bool {
        self.tcp.set_read_timeout(Some(Duration::from_millis(1))).unwrap();
        let is_closed = matches!(self.tcp.peek(&mut [0]), Ok(0));
        self.tcp.set_read_timeout(None).unwrap();
        is_closed
    }

    pub fn token(&mut self, text: &str) {
        self.event(json!({ "choices": [{ "delta": { "content": text } }] }));
    }

    pub fn end(&mut self) {
        self.keeps_alive = self.chunk("");
    }

    /// Ends the stream. `last` holds the final chunk's other fields, such as usage and timings.
    pub fn finish(&mut self, mut last: Value) {
        last["choices"] = json!([{ "delta": {}, "finish_reason": "length" }]);
        self.event(last);
        self.chunk("data: [DONE]\n\n");
        self.end();
    }

    pub fn answer_with(&mut self, last: Value) {
        self.begin();
        self.token("Hi");
        self.finish(last);
    }

    pub fn answer(&mut self) {
        self.answer_with(json!({ "usage": { "prompt_tokens": 500, "completion_tokens": 100 } }));
    }

    /// Streams `text` as a complete answer with finish reason `stop`, counting one token per word.
    pub fn say(&mut self, text: &str) {
        let words = text.split_whitespace().count().max(1);
        self.begin();
        self.event(json!({
            "choices": [{ "delta": { "content": text }, "finish_reason": "stop" }],
            "usage": { "prompt_tokens": 500, "completion_tokens": words },
        }));
        self.chunk("data: [DONE]\n\n");
        self.end();
    }

    /// Sends nothing more, and blocks until the client disconnects.
    pub fn hang(&mut self) {
        let _ = self.socket.read(&mut [0]);
        self.keeps_alive = false;
    }
}
