//! Keeps the outline of a JSON reply, without its vectors and its long texts.
//!
//! For example, `{"data":[{"embedding":[0.1,0.2,0.3]}]}` becomes `{"data":[{"embedding":[3]}]}`. A
//! list within a list is replaced by the count of its numbers, or by 0 if it holds a null, which is
//! how servers write a NaN.

use serde_json::Value;

use crate::record::Observed;

/// A batch of 2,048 results takes a tenth of this. A larger outline is not read.
const LARGEST_OUTLINE: usize = 1 << 20;
/// A longer text, such as a document or a vector in base64, is replaced by `+`.
const LONGEST_TEXT: usize = 64;

/// Copies the server's counts to `Observed`. Returns `None` for a shape that is not known.
pub type ReadOutline = fn(&Value, &mut Observed) -> Option<Results>;

/// The vectors or the scores of one reply.
pub struct Results {
    pub count: u64,
    /// This stands for the answer, in its checks and in the records.
    pub text: String,
    pub flaw: Option<&'static str>,
}

#[derive(Default)]
pub struct Outline {
    kept: Vec<u8>,
    lists: u64,
    /// Where the open text starts in `kept`.
    text_from: Option<usize>,
    after_backslash: bool,
    numbers: u64,
    in_number: bool,
    has_null: bool,
}

impl Outline {
    pub fn feed(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            if self.kept.len() > LARGEST_OUTLINE {
                return;
            }
            match self.text_from {
                Some(from) => self.feed_text(from, byte),
                None if self.lists > 1 => self.feed_inner_list(byte),
                None if byte.is_ascii_whitespace() => {}
                None => {
                    self.kept.push(byte);
                    match byte {
                        b'"' => self.text_from = Some(self.kept.len()),
                        b'[' => self.lists += 1,
                        b']' => self.lists = 0,
                        _ => {}
                    }
                }
            }
        }
    }

    pub fn held_bytes(&self) -> usize {
        self.kept.len()
    }

    pub fn finish(&mut self) -> Option<Value> {
        serde_json::from_slice(&std::mem::take(self).kept).ok()
    }

    fn feed_text(&mut self, from: usize, byte: u8) {
        let is_end = byte == b'"' && !self.after_backslash;
        self.after_backslash = byte == b'\\' && !self.after_backslash;
        let (is_full, is_inner) = (self.kept.len() - from >= LONGEST_TEXT, self.lists > 1);
        if is_end && is_full {
            self.kept.truncate(from);
            self.kept.extend((!is_inner).then_some(b'+'));
        }
        self.kept.extend((!is_inner && (is_end || !is_full)).then_some(byte));
        self.text_from = (!is_end).then_some(from);
    }

    fn feed_inner_list(&mut self, byte: u8) {
        let in_number = matches!(byte, b'0'..=b'9' | b'-' | b'+' | b'.' | b'e' | b'E');
        self.numbers += u64::from(in_number && !self.in_number);
        self.in_number = in_number;
        match byte {
            b'"' => self.text_from = Some(self.kept.len()),
            b'n' | b'N' | b'I' => self.has_null = true,
            b'[' => self.lists += 1,
            b']' => self.lists -= 1,
            _ => {}
        }
        if self.lists == 1 {
            let numbers = if self.has_null { 0 } else { self.numbers };
            self.kept.extend(format!("{numbers}]").bytes());
            (self.numbers, self.has_null) = (0, false);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn vectors_become_their_sizes_and_long_texts_go_however_the_bytes_are_split() {
        let reply = json!({
            "data": [
                { "embedding": [0.25, -1e-7, 3], "text": "a \"]\\" },
                { "embedding": [0.5, null], "text": "\"".repeat(99) },
                [[1, 2], ["]", 3]],
            ],
            "usage": { "prompt_tokens": 7 },
        });
        let expected = json!({
            "data": [{ "embedding": [3], "text": "a \"]\\" }, { "embedding": [0], "text": "+" }, [3]],
            "usage": { "prompt_tokens": 7 },
        });
        for size in [1, 2, 7, 1000] {
            let mut outline = Outline::default();
            format!("{reply:#}").as_bytes().chunks(size).for_each(|bytes| outline.feed(bytes));
            assert_eq!(outline.finish().as_ref(), Some(&expected));
        }
    }
}
