//! Finds the place at which an answer is cut.

use crate::api::stream::Decoder;
use crate::policy::tokens_before_cut;
use crate::secrets::Secrets;
use crate::terms::{Api, Hint};
use crate::units::Time;

/// Reads ahead of the client, so that the end of a short answer never gets through.
pub struct Cutter {
    /// An answer that is not streamed has no decoder.
    decoder: Option<Decoder>,
    chunks: u64,
}

impl Cutter {
    pub fn new(api: Api, streams: bool, max_tokens: u64) -> Self {
        let mut decoder =
            (streams && api.is_decoded()).then(|| Decoder::new(api, Time::ZERO, true, false));
        decoder.iter_mut().for_each(|decoder| decoder.headers(200, Hint::default()));
        Self { decoder, chunks: tokens_before_cut(max_tokens) }
    }

    /// Returns how many of the reply's next bytes get through, if the cut falls among them.
    pub fn length_before_cut(&mut self, bytes: &[u8]) -> Option<usize> {
        let Some(decoder) = &mut self.decoder else { return Some(bytes.len() / 2) };
        let mut length = 0;
        for line in bytes.split_inclusive(|&byte| byte == b'\n') {
            // A server-sent event counts only at its blank line, so one is added to judge it now.
            let blank: &[u8] = if line.ends_with(b"\n") { b"\n" } else { b"" };
            let has_ended = decoder.feed(&[line, blank].concat(), Time::ZERO).is_some();
            let seen = decoder.observed(Time::ZERO, &Secrets::default());
            if has_ended || seen.finish_reason.is_some() || seen.chunks > self.chunks {
                return Some(length);
            }
            length += line.len();
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::terms::Ending;

    /// Returns how the client's decoder sees the cut answer, and its count of chunks.
    fn heard(pieces: &[String], max_tokens: u64) -> (Ending, u64) {
        let mut cutter = Cutter::new(Api::Chat, true, max_tokens);
        let mut client = Decoder::new(Api::Chat, Time::ZERO, true, false);
        client.headers(200, Hint::default());
        for piece in pieces.iter().map(String::as_bytes) {
            let kept = cutter.length_before_cut(piece);
            assert_eq!(client.feed(&piece[..kept.unwrap_or(piece.len())], Time::ZERO), None);
            if kept.is_some() {
                break;
            }
        }
        let ending = client.finish(Time::ZERO, Some("cut".to_owned()));
        (ending, client.observed(Time::ZERO, &Secrets::default()).chunks)
    }

    #[test]
    fn an_answer_breaks_after_half_its_limit_or_before_its_end_however_it_is_split() {
        let token = r#"{"choices":[{"delta":{"content":"a"}}]}"#;
        let last = r#"{"choices":[{"delta":{},"finish_reason":"stop"}]}"#;
        for (before, after) in [("data: ", "\n\n"), ("data: ", "\r\n\r\n"), ("", "\n")] {
            let events = [token, token, token, last].map(|json| format!("{before}{json}{after}"));
            for pieces in [&events[..], &[events.concat()]] {
                assert_eq!(heard(pieces, 4), (Ending::BrokenStream, 2), "{pieces:?}");
                assert_eq!(heard(pieces, 100), (Ending::BrokenStream, 3), "{pieces:?}");
            }
        }
    }
}
