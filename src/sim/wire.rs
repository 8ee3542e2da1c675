//! Puts what the simulated server says into bytes, so that the real decoder reads it.

use super::SimReply;
use super::reply::Usage;
use crate::api::ReplyObserver;
use crate::policy::{BROKEN_BY_FAULT, Event, REFUSED_BY_FAULT};
use crate::terms::Hint;
use crate::units::Time;

/// The replies are JSON lines, which the decoder reads as it reads Ollama's.
const TOKEN: &str = "{\"choices\":[{\"delta\":{\"content\":\"x\"}}]}\n";

pub fn deliver(
    reply: SimReply,
    observer: &ReplyObserver,
    generates_tokens: bool,
    at: Time,
    mut tell: impl FnMut(Event),
) {
    let bytes = match reply {
        SimReply::Headers => return observer.headers(200, Hint::default(), at, tell),
        SimReply::Token => {
            observer.feed(TOKEN.as_bytes(), at, tell);
            return;
        }
        SimReply::Done(usage) if generates_tokens => last_line(usage),
        SimReply::Done(Usage { prompt_tokens, .. }) => {
            let result = serde_json::json!({ "index": 0, "score": 1, "embedding": [1] });
            serde_json::json!({ "data": [result], "usage": { "prompt_tokens": prompt_tokens } })
                .to_string()
        }
        SimReply::Refused => return tell(observer.finish(at, Some(REFUSED_BY_FAULT.to_owned()))),
        SimReply::Broken { streamed_tokens } => {
            if streamed_tokens > 0 {
                count_tokens(streamed_tokens, observer, at);
            }
            observer.delivered();
            return tell(observer.finish(at, Some(BROKEN_BY_FAULT.to_owned())));
        }
        SimReply::Failed { status, words, streamed_tokens, retry_after } => {
            match streamed_tokens {
                0 => observer.headers(
                    status,
                    Hint { retry_after, should_retry: None },
                    at,
                    &mut tell,
                ),
                tokens => count_tokens(tokens, observer, at),
            }
            format!("{{\"error\":{{\"code\":{status},\"message\":\"{words}\"}}}}\n")
        }
    };
    if !observer.feed(bytes.as_bytes(), at, &mut tell) {
        tell(observer.finish(at, None));
    }
}

/// Tells the observer how many tokens had come before an early end, because not every one was sent.
pub fn count_tokens(tokens: u64, observer: &ReplyObserver, at: Time) {
    observer.feed(
        format!("{{\"usage\":{{\"completion_tokens\":{tokens}}}}}\n").as_bytes(),
        at,
        drop,
    );
}

fn last_line(usage: Usage) -> String {
    let line = serde_json::json!({
        "choices": [{
            "message": (!usage.streamed).then(|| serde_json::json!({ "content": "x" })),
            "finish_reason": "length",
        }],
        "timings": usage.timings(),
    });
    format!("{line}\n")
}
