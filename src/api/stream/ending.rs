//! Decides how a reply ended, and words the error.

use serde::de::IgnoredAny;

use super::frames::Frame;
use super::opaque::Format;
use super::{Decoder, HOW_TO_SEE_IT, Results, compressed, opening, withholding};
use crate::terms::{Api, Ending, error_code, error_text};
use crate::units::{Time, counted};

const HALF_A_DOCUMENT: &str = "it stops in the middle of a JSON document";
const WEB_PAGE: &str = "it is a web page, perhaps from a proxy in front of the server";

impl Decoder {
    pub(super) fn ending_at_close(&mut self, at: Time, cut: Option<String>) -> Ending {
        if let Some(code) = self.bad_status() {
            let body = std::mem::take(&mut self.error_body);
            let words = self.coding.as_deref().map(compressed);
            let words = words.unwrap_or_else(|| self.servers_words(&body));
            return self
                .fail(Ending::Status { code, hint: self.hint }, format!("HTTP {code} {words}"));
        }
        if self.observed.status.is_none() {
            self.observed.dropped = self.is_delivered;
            return self.fail(Ending::ConnectionFailed, cut.unwrap_or_default());
        }
        let is_cut_short = |frame: &Frame| match frame {
            Frame::Data(data) => {
                data.trim() != "[DONE]" && serde_json::from_str::<IgnoredAny>(data).is_err()
            }
            Frame::Unreadable(_) => true,
            Frame::Error(_) | Frame::Stray(_) => false,
        };
        let cut = match self.frames.finish() {
            Some(rest) if is_cut_short(&rest) => cut.or(Some(HALF_A_DOCUMENT.to_owned())),
            Some(rest) => match self.take(rest, at) {
                Some(ending) => return ending,
                None => cut,
            },
            None => cut,
        };
        if self.opaque.is_some() {
            return self.conclude_opaque(cut);
        }
        // A whole document with no output, such as Ollama's rendered prompt, did not break off.
        let is_whole = !self.has_payload || !(self.observed.streamed || self.has_output());
        self.conclude(is_whole && self.first_stray_line.is_none() && cut.is_none(), cut)
    }

    pub(super) fn error_event(&mut self, data: &str) -> Ending {
        let data = opening(data);
        let words = self.servers_words(data.as_bytes());
        match error_code(data) {
            Some(code) => {
                let ending = Ending::Status { code, hint: self.hint };
                self.fail(ending, format!("{code} inside HTTP 200: {words}"))
            }
            None => self.fail(Ending::ErrorEvent, format!("error inside HTTP 200: {words}")),
        }
    }

    fn servers_words(&mut self, body: &[u8]) -> String {
        self.may_quote_texts = !self.keep_text && !body.is_empty();
        if self.keep_text { error_text(body) } else { withholding::message_without_texts(body) }
    }

    /// Decides the ending. Success requires a finish reason, because every server also ends a
    /// failed answer cleanly at the HTTP level.
    pub(super) fn conclude(&mut self, ended_empty: bool, cut: Option<String>) -> Ending {
        match self.observed.finish_reason.as_deref() {
            Some(reason @ ("abort" | "error")) => self
                .fail(Ending::ErrorEvent, format!("the server ended the answer with `{reason}`")),
            _ if self.is_finished && self.has_output() => Ending::Completed,
            _ if self.is_finished || ended_empty => {
                let unknown = self.observed.unknown_output.as_ref();
                self.observed.error = unknown
                    .map(|what| format!("the reply has no output that can be read, only {what}"));
                Ending::Empty
            }
            reason => {
                let lack = if reason.is_some() {
                    "before its last event"
                } else {
                    "with no finish reason"
                };
                let stray = self.first_stray_line.take().map(|line| match self.keep_text {
                    true => format!("it holds the line {line}"),
                    false if line.trim_start().starts_with('<') => WEB_PAGE.to_owned(),
                    false => format!("it holds a line that is not JSON; {HOW_TO_SEE_IT}"),
                });
                let detail = cut.or(stray).map(|detail| format!(": {detail}")).unwrap_or_default();
                self.fail(Ending::BrokenStream, format!("the reply ended {lack}{detail}"))
            }
        }
    }

    fn conclude_opaque(&mut self, cut: Option<String>) -> Ending {
        let Some(opaque) = &self.opaque else { return Ending::Empty };
        let is_any_body_fine = self.api == Api::Other;
        let fault = match opaque.format {
            _ if cut.is_some() => cut.as_deref(),
            Format::Json if opaque.is_within_document() => Some(HALF_A_DOCUMENT),
            Format::Page => Some(WEB_PAGE),
            _ if is_any_body_fine => None,
            Format::Undecided if opaque.held.is_empty() => return Ending::Empty,
            Format::Undecided | Format::Text => Some("it is not JSON"),
            _ if !self.has_output() => return Ending::Empty,
            _ => None,
        };
        let words = fault.map(|fault| format!("the reply is not a whole answer: {fault}"));
        match words {
            Some(words) => self.fail(Ending::BrokenStream, words),
            None => self.conclude_results(),
        }
    }

    fn conclude_results(&mut self) -> Ending {
        let outline = self.opaque.as_mut().and_then(|opaque| opaque.outline.as_mut()?.finish());
        let read = self.api.protocol().read_outline.zip(outline);
        let results = read.and_then(|(read, outline)| read(&outline, &mut self.observed));
        let expected = self.expected_results;
        let flaw = match results {
            // A gateway passes on a shape that it does not know.
            None if expected == 0 => return Ending::Completed,
            None => "it holds no list of results".to_owned(),
            Some(Results { count: 0, .. }) if expected > 0 => return Ending::Empty,
            Some(Results { count, .. }) if count < expected => {
                format!("it has {} for {}", counted(count, "result"), counted(expected, "text"))
            }
            Some(Results { flaw: Some(flaw), .. }) if expected > 0 => flaw.to_owned(),
            Some(Results { count, text, .. }) => {
                self.observed.results = Some(count);
                self.output.answer.add_text(&text);
                return Ending::Completed;
            }
        };
        self.fail(Ending::BrokenStream, format!("the reply is not a whole answer: {flaw}"))
    }
}
