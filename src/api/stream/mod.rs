//! Turns the bytes of one response, with the times that they arrived, into what was observed.
//!
//! This decoder alone decides how a reply ended, in a run and in the gateway.

#[cfg(test)]
mod api_tests;
mod chunk;
mod ending;
mod frames;
mod memory;
mod opaque;
mod outline;
mod output;
#[cfg(test)]
mod output_tests;
mod payload;
mod piece;
mod replay;
mod reply_observer;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod wire_tests;
mod withholding;

use serde_json::Value;

pub use chunk::read_chat_payload;
pub use memory::{NO_ROOM, Share};
pub use outline::{ReadOutline, Results};
pub use payload::{Payload, ReadPayload, is_tool_call, tool_name};
pub use replay::{LONGEST_REPLAY, ReplayBuffer};
pub use reply_observer::{ObserverSettings, ReplyObserver};

use crate::policy::Report;
use crate::quality::Answer;
use crate::record::Observed;
use crate::secrets::Secrets;
use crate::terms::{Api, Content, Ending, Hint, is_error};
use crate::units::{Time, micros};
use frames::{Frame, Frames};
use opaque::{Format, Opaque};
use output::{Delta, Output};
use piece::Piece;

/// No more than this is kept of an error body, or of any other text that ends up in a message.
const LARGEST_ERROR_BODY: usize = 64 << 10;
const LATE_ERROR: &str = "the server reported an error just as the request was given up";
const HOW_TO_SEE_IT: &str = "it may be part of the answer, so only store_text keeps it";

pub struct Decoder {
    observed: Observed,
    frames: Frames,
    piece: Piece,
    output: Output,
    memory: Share,
    api: Api,
    /// Whether the payloads have the shapes that `Piece` reads.
    has_fast_path: bool,
    /// Only a reply of an API with no payload reader has this.
    opaque: Option<Box<Opaque>>,
    /// A run knows how many vectors or scores it asked for. A gateway leaves this at 0.
    expected_results: u64,
    has_payload: bool,
    is_finished: bool,
    ending: Option<Ending>,
    hint: Hint,
    coding: Option<String>,
    error_body: Vec<u8>,
    first_stray_line: Option<String>,
    is_delivered: bool,
    keep_text: bool,
    /// The error holds the server's own words, and they have not been compared with the request.
    may_quote_texts: bool,
}

impl Decoder {
    pub fn new(api: Api, now: Time, streamed: bool, keep_text: bool) -> Self {
        let streamed = streamed && api.is_decoded();
        Self {
            observed: Observed { sent_us: micros(now), streamed, ..Observed::default() },
            frames: Frames::default(),
            piece: Piece::default(),
            output: Output::default(),
            memory: Share::default(),
            api,
            has_fast_path: matches!(api, Api::Chat | Api::Completions),
            opaque: (!api.is_decoded()).then(|| Opaque::new(api.protocol().read_outline.is_some())),
            expected_results: 0,
            has_payload: false,
            is_finished: false,
            ending: None,
            hint: Hint::default(),
            coding: None,
            error_body: Vec::new(),
            first_stray_line: None,
            is_delivered: false,
            keep_text,
            may_quote_texts: false,
        }
    }

    pub fn sent(&mut self, at: Time) {
        self.observed.sent_us = micros(at);
    }

    pub fn delivered(&mut self) {
        self.is_delivered = true;
    }

    pub fn content(&mut self, Content { coding, is_binary }: Content) {
        if let Some(opaque) = self.opaque.as_mut().filter(|_| is_binary || coding.is_some()) {
            opaque.format = Format::Binary;
        }
        self.coding = coding;
    }

    pub fn headers(&mut self, status: u16, hint: Hint) {
        self.observed.status = Some(status);
        self.hint = hint;
    }

    pub fn has_output(&self) -> bool {
        self.output.exists
    }

    pub fn answer(&self) -> &Answer {
        &self.output.answer
    }

    /// Returns the ending as soon as the bytes so far settle it.
    pub fn feed(&mut self, bytes: &[u8], at: Time) -> Option<Ending> {
        if self.ending.is_some() {
            return self.ending;
        }
        if self.bad_status().is_some() {
            let room = LARGEST_ERROR_BODY - self.error_body.len();
            self.error_body.extend_from_slice(&bytes[..bytes.len().min(room)]);
            return (bytes.len() >= room).then(|| self.finish(at, None));
        }
        let ending = match (&self.opaque, &self.coding) {
            (Some(_), _) => self.feed_opaque(bytes, at),
            (None, Some(coding)) => Some(self.fail(Ending::ErrorEvent, compressed(coding))),
            (None, None) => self.feed_payloads(bytes, at),
        };
        let outline = self.opaque.as_ref().map_or(0, |opaque| opaque.outline_bytes());
        match ending {
            Some(ending) => Some(self.settle(ending)),
            None if self
                .memory
                .covers(self.frames.held_bytes() + self.answer().bytes() + outline) =>
            {
                None
            }
            None => Some(self.give_up(NO_ROOM)),
        }
    }

    /// Decodes without the fast path. The fast path must give the same result.
    pub fn feed_frames(&mut self, bytes: &[u8], at: Time) -> Option<Ending> {
        let mut frames = Vec::new();
        self.frames.feed(bytes, &mut frames);
        self.ending = frames.into_iter().find_map(|frame| self.take(frame, at));
        self.ending
    }

    /// Returns the ending once the body is over. `cut` is the failure that ended it early, if any.
    pub fn finish(&mut self, at: Time, cut: Option<String>) -> Ending {
        let ending = self.ending.unwrap_or_else(|| self.ending_at_close(at, cut));
        self.settle(ending)
    }

    /// Ends a reply that cannot be read to its end, for a reason of the reader's own.
    pub fn give_up(&mut self, why: &str) -> Ending {
        let ending = self.ending.unwrap_or_else(|| self.fail(Ending::ErrorEvent, why.to_owned()));
        self.settle(ending)
    }

    /// Returns what was observed, for the records. Secrets are masked in every text from the
    /// server.
    pub fn observed(&self, ended: Time, secrets: &Secrets) -> Observed {
        let mut observed = self.observed.clone();
        observed.ended_us = micros(ended).max(observed.sent_us);
        // The error may have come on another thread since the caller had its texts withheld.
        if self.may_quote_texts {
            observed.error = Some(LATE_ERROR.to_owned());
        }
        let Observed { error, finish_reason, unknown_output, .. } = &mut observed;
        for text in [error, finish_reason, unknown_output].into_iter().flatten() {
            *text = secrets.quote(text);
        }
        let keeps_answer = self.keep_text && (self.opaque.is_none() || observed.results.is_some());
        observed.answer = keeps_answer.then(|| secrets.mask(&self.answer().whole()));
        observed.answer_sha256 = self.output.sha256();
        observed.first_burst_tokens = self.output.first_burst_tokens(&observed);
        observed
    }

    /// Returns the queue wait and the token counts, which the gateway's limits adapt to.
    pub fn report(&self, ended: Time) -> Report {
        let seen = &self.observed;
        let until_end = Observed { ended_us: micros(ended).max(seen.sent_us), ..seen.clone() };
        let output_tokens = seen.output_tokens.unwrap_or(seen.chunks.max(self.output.bytes / 4));
        Report {
            queue_wait: until_end.queue_wait_us().map(Time::from_micros),
            tokens: seen.prompt_tokens.zip(seen.output_tokens).map(|(a, b)| a.saturating_add(b)),
            output_tokens: (self.api != Api::Other).then_some(output_tokens),
            was_never_sent: seen.status.is_none() && !self.is_delivered,
        }
    }

    pub fn bad_status(&self) -> Option<u16> {
        self.observed.status.filter(|status| !(200..300).contains(status))
    }

    /// Secrets are masked first, because one that is partly withheld could no longer be found.
    fn withhold_texts(&mut self, request: &[u8], secrets: &Secrets) {
        if let Some(error) = self.observed.error.as_mut().filter(|_| !request.is_empty()) {
            let answer = self.output.answer.whole();
            *error = withholding::without_quotes(&secrets.mask(error), request, &answer);
        }
        self.may_quote_texts = false;
    }

    fn feed_payloads(&mut self, mut bytes: &[u8], at: Time) -> Option<Ending> {
        while self.ending.is_none() && !bytes.is_empty() {
            let whole = self.frames.whole_at_front(bytes).filter(|_| self.has_fast_path);
            let (front, rest) = bytes.split_at(whole.map_or(bytes.len(), |(_, length)| length));
            if !whole.is_some_and(|(json, _)| self.take_piece(json, at)) {
                self.feed_frames(front, at);
            }
            bytes = rest;
        }
        self.ending
    }

    /// This is the fast path. Returns false if it declines the payload.
    fn take_piece(&mut self, json: &str, at: Time) -> bool {
        let text = match self.piece.text_within_template(json) {
            Some(text) => text,
            None if self.piece.read(json) => &self.piece.text,
            None => return false,
        };
        let Piece { reasoning_bytes, is_named, .. } = self.piece;
        // The first reasoning may be a proxy's banner, which only its text can tell.
        if reasoning_bytes > 0 && !self.output.exists {
            return false;
        }
        self.has_payload = true;
        let delta = Delta { text, reasoning_bytes, other_bytes: 0, is_named };
        self.output.add(delta, &mut self.observed, micros(at));
        true
    }

    fn feed_opaque(&mut self, bytes: &[u8], at: Time) -> Option<Ending> {
        self.output.add_bytes(bytes);
        let opaque = self.opaque.as_mut()?;
        let opening = match opaque.format {
            Format::Undecided => Some(opaque.open(bytes)?),
            _ => None,
        };
        let bytes = opening.as_deref().unwrap_or(bytes);
        if opaque.format == Format::Json
            && let Some(error) = opaque.follow_json(bytes)
        {
            return Some(self.error_event(&String::from_utf8_lossy(&error)));
        }
        self.output.exists |= match opaque.format {
            Format::Events => return self.feed_frames(bytes, at),
            Format::Json => opaque.has_document,
            Format::Text => self.api == Api::Other,
            Format::Binary => true,
            Format::Undecided | Format::Page => false,
        };
        None
    }

    /// Frees the buffers, because the decoder may be kept for minutes with its answer.
    fn settle(&mut self, ending: Ending) -> Ending {
        (self.frames, self.piece, self.memory) = Default::default();
        (self.error_body, self.first_stray_line) = (Vec::new(), None);
        self.opaque.iter_mut().for_each(|opaque| opaque.outline = None);
        *self.ending.insert(ending)
    }

    fn take(&mut self, frame: Frame, at: Time) -> Option<Ending> {
        match frame {
            Frame::Data(data) if data.trim() == "[DONE]" && self.opaque.is_none() => {
                Some(self.conclude(!self.has_output(), None))
            }
            Frame::Data(data) => self.take_data(&data, at),
            Frame::Error(data) => Some(self.error_event(&data)),
            Frame::Unreadable(why) => Some(self.fail(Ending::ErrorEvent, why.to_owned())),
            Frame::Stray(line) => {
                self.first_stray_line.get_or_insert_with(|| opening(&line).to_owned());
                None
            }
        }
    }

    fn take_data(&mut self, data: &str, at: Time) -> Option<Ending> {
        let mut tree_memory = Share::default();
        if !tree_memory.covers(memory::tree_bytes(data)) {
            return Some(self.fail(Ending::ErrorEvent, NO_ROOM.to_owned()));
        }
        match (serde_json::from_str(data), self.api.protocol().read_payload) {
            (Ok(json), _) if is_error(&json) => Some(self.error_event(data)),
            (_, None) => {
                self.output.exists = true;
                None
            }
            // llama.cpp answers a batch of prompts with a list, which is whole once it is closed.
            (Ok(Value::Array(answers)), Some(read)) if !self.observed.streamed => {
                if let Some(error) = answers.iter().find(|answer| is_error(answer)) {
                    return Some(self.error_event(&error.to_string()));
                }
                answers.iter().for_each(|answer| _ = self.take_payload(read, answer, at));
                self.is_finished = true;
                Some(self.conclude(false, None))
            }
            (Ok(json), Some(read)) => {
                let payload = self.take_payload(read, &json, at);
                let failure = payload.failure.map(|error| self.error_event(&error.to_string()));
                failure.or_else(|| payload.is_last.then(|| self.conclude(false, None)))
            }
            (Err(_), Some(_)) => {
                let words = match self.keep_text {
                    true => format!("an event is not JSON: {}", opening(data)),
                    false => format!("an event is not JSON; {HOW_TO_SEE_IT}"),
                };
                Some(self.fail(Ending::ErrorEvent, words))
            }
        }
    }

    fn take_payload<'a>(&mut self, read: ReadPayload, json: &'a Value, at: Time) -> Payload<'a> {
        let payload = read(json, &mut self.observed);
        self.output.add_payload(&payload, &mut self.observed, micros(at));
        self.has_payload = true;
        self.is_finished |= payload.finishes;
        if let Some(reason) = payload.finish_reason {
            self.observed.finish_reason = Some(opening(reason).to_owned());
        }
        payload
    }

    fn fail(&mut self, ending: Ending, words: String) -> Ending {
        self.observed.error = Some(words);
        ending
    }
}

fn compressed(coding: &str) -> String {
    format!(
        "the reply is compressed with {coding}, which stormgauge does not read; turn compression \
         off in the server or the proxy in front of it"
    )
}

fn opening(text: &str) -> &str {
    &text[..text.floor_char_boundary(LARGEST_ERROR_BODY)]
}
