//! Checks a reply whose payloads are not read, such as embeddings or speech.
//!
//! Such a body can be hundreds of megabytes, so only its outline is followed. That is enough to tell
//! an answer from an error inside a 200, half a document, and a proxy's web page.

use serde_json::Value;

use super::LARGEST_ERROR_BODY;
use super::outline::Outline;
use crate::terms::is_error;

const OPENINGS: [(&str, Format); 11] = [
    ("{", Format::Json),
    ("[", Format::Json),
    ("data:", Format::Events),
    ("event:", Format::Events),
    (": ", Format::Events),
    (":\n", Format::Events),
    ("<!doctype html", Format::Page),
    ("<html", Format::Page),
    ("<head", Format::Page),
    ("<body", Format::Page),
    ("<h1", Format::Page),
];

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Format {
    #[default]
    Undecided,
    Json,
    /// The decoder splits these into frames, as it does for any stream.
    Events,
    Page,
    Text,
    /// The headers say that the body is binary or compressed.
    Binary,
}

#[derive(Default)]
pub struct Opaque {
    pub format: Format,
    /// This holds the body's opening, and then the JSON document so far if it may be an error.
    pub held: Vec<u8>,
    /// A document has ended that is no error, or has grown too large to be one.
    pub has_document: bool,
    /// Only an API with a reader for it has this.
    pub outline: Option<Outline>,
    depth: u64,
    in_string: bool,
    after_backslash: bool,
}

impl Opaque {
    pub fn new(keeps_outline: bool) -> Box<Self> {
        Box::new(Self { outline: keeps_outline.then(Outline::default), ..Self::default() })
    }

    /// Decides the format from the body's opening. Returns the body so far once it is decided.
    pub fn open(&mut self, bytes: &[u8]) -> Option<Vec<u8>> {
        self.held.extend(if self.held.is_empty() { bytes.trim_ascii_start() } else { bytes });
        let agrees = |opening: &str| {
            opening.bytes().zip(&self.held).all(|(one, other)| one.eq_ignore_ascii_case(other))
        };
        self.format = match OPENINGS.iter().find(|(opening, _)| agrees(opening)) {
            Some((opening, _)) if self.held.len() < opening.len() => return None,
            Some(&(_, format)) => format,
            None => Format::Text,
        };
        Some(std::mem::take(&mut self.held))
    }

    /// Follows one JSON document or several. Returns the first that is an error.
    pub fn follow_json(&mut self, bytes: &[u8]) -> Option<Vec<u8>> {
        self.outline.iter_mut().for_each(|outline| outline.feed(bytes));
        let mut start = 0;
        for (index, &byte) in bytes.iter().enumerate() {
            match byte {
                _ if self.after_backslash => self.after_backslash = false,
                b'\\' if self.in_string => self.after_backslash = true,
                b'"' if self.depth > 0 => self.in_string = !self.in_string,
                _ if self.in_string => {}
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' if self.depth > 1 => self.depth -= 1,
                b'}' | b']' if self.depth == 1 => {
                    self.hold(&bytes[start..=index]);
                    let document = std::mem::take(&mut self.held);
                    if serde_json::from_slice::<Value>(&document).is_ok_and(|json| is_error(&json))
                    {
                        return Some(document);
                    }
                    (self.depth, self.has_document, start) = (0, true, index + 1);
                }
                _ if self.depth > 0 || byte.is_ascii_whitespace() => {}
                // A transcript may begin with a word in brackets.
                _ => {
                    self.format = Format::Text;
                    return None;
                }
            }
        }
        self.hold(&bytes[start..]);
        None
    }

    pub fn outline_bytes(&self) -> usize {
        self.outline.as_ref().map_or(0, Outline::held_bytes)
    }

    pub fn is_within_document(&self) -> bool {
        self.depth > 0
    }

    fn hold(&mut self, bytes: &[u8]) {
        let room = LARGEST_ERROR_BODY - self.held.len();
        self.held.extend_from_slice(&bytes[..bytes.len().min(room)]);
        self.has_document |= bytes.len() > room;
    }
}
