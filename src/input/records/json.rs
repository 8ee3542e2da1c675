//! Reads JSON records: one a line, the items of an array, or indented objects one after another.

use std::io::Read;
use std::mem;

use memchr::memchr_iter;
use serde_json::{Deserializer, Value};

use super::stream::broken;
use super::{Each, Stream};
use crate::error::{Error, Result};
use crate::input::text::not_utf8;
use crate::input::typos;

const CURE: &str = "write one JSON object a line, or one array of them";
const SMALLEST_WINDOW: usize = 1 << 18;
/// Python writes these for numbers that JSON lacks, and pandas writes the first for an empty cell.
const NOT_NUMBERS: [&[u8]; 3] = [b"NaN", b"Infinity", b"-Infinity"];

pub fn read_lines(stream: &mut Stream, each: Each) -> Result<()> {
    let mut bytes = Vec::new();
    while stream.next_line(&mut bytes)? {
        let line = stream.line;
        let text = str::from_utf8(&bytes).map_err(|_| not_utf8(&stream.path, line))?;
        // Files that were joined have a byte order mark at each seam.
        let text = text.trim_start_matches('\u{feff}');
        if text.trim().is_empty() {
            continue;
        }
        let record = serde_json::from_str(text).or_else(|_| {
            let mended = without_nan(text.as_bytes());
            serde_json::from_slice(&mended).map_err(|cause| invalid(stream, line, &mended, &cause))
        });
        each(line, record?)?;
    }
    Ok(())
}

/// serde could walk an array too, but it would neither limit an item's size nor report its line.
pub fn read_values(stream: &mut Stream, each: Each) -> Result<()> {
    let is_array = stream.head.trim_start().starts_with('[');
    let (mut window, mut is_in_array) = (Window::default(), is_array);
    if is_array && window.skip_to_value(stream)?.is_some() {
        window.start += 1;
    }
    while let Some(first) = window.skip_to_value(stream)? {
        let line = stream.line + 1;
        if is_array && !is_in_array {
            return Err(stream.error(line, "the file goes on after its array").help(CURE));
        } else if first == b']' && is_in_array {
            window.start += 1;
            is_in_array = false;
        } else {
            each(line, window.take_value(stream)?)?;
        }
    }
    if is_in_array {
        return Err(stream
            .error(stream.line + 1, "the file ends inside its array")
            .help("it may be cut short: copy it again, or close the array with ]"));
    }
    Ok(())
}

/// Writes null for each of `NOT_NUMBERS` that stands outside quotes.
fn without_nan(mut json: &[u8]) -> Vec<u8> {
    let (mut mended, mut is_quoted) = (Vec::with_capacity(json.len()), false);
    while let Some(&byte) = json.first() {
        let word = NOT_NUMBERS.iter().find(|word| !is_quoted && json.starts_with(word));
        let length = word.map_or(1 + usize::from(byte == b'\\'), |word| word.len());
        let (taken, rest) = json.split_at(length.min(json.len()));
        mended.extend_from_slice(if word.is_some() { b"null" } else { taken });
        is_quoted ^= byte == b'"';
        json = rest;
    }
    mended
}

/// `json` is the text that the parser was given, which starts in `first_line`.
fn invalid(stream: &Stream, first_line: u64, json: &[u8], cause: &serde_json::Error) -> Error {
    let (lines_before, column) = (cause.line().saturating_sub(1), cause.column());
    let line = json.split(|&byte| byte == b'\n').nth(lines_before).unwrap_or_default();
    let reason = cause.to_string();
    let reason = reason.split(" at line ").next().unwrap_or_default();
    let (reason, cure) = if reason == "recursion limit exceeded" {
        ("it is nested over 127 deep".to_owned(), CURE)
    } else if reason.contains("surrogate") || reason.contains("end of hex escape") {
        ("a \\u escape is half of a character".to_owned(), "remove that escape, or the record")
    } else if reason.starts_with("control character") {
        let cure = r"close the quote, or write \n for a line break and \t for a tab";
        ("a line break, tab or control character stands inside quotes".to_owned(), cure)
    } else if cause.is_eof() {
        let cure = "the file may be cut short; write one JSON object a line, or one array of them";
        ("it ends in the middle of a record".to_owned(), cure)
    } else {
        let typo = typos::in_json(&String::from_utf8_lossy(line), column.saturating_sub(1));
        typo.unwrap_or_else(|| (reason.to_owned(), CURE))
    };
    let words = format!("this line is not valid JSON: {reason} at column {column}");
    stream.error(first_line + lines_before as u64, words).help(cure)
}

/// A window holds the next part of the file in memory, because serde reads a slice much faster
/// than it reads a stream.
#[derive(Default)]
struct Window {
    bytes: Vec<u8>,
    /// The bytes before this offset have been parsed.
    start: usize,
}

impl Window {
    fn skip_to_value(&mut self, stream: &mut Stream) -> Result<Option<u8>> {
        loop {
            match self.bytes.get(self.start).copied() {
                Some(byte) if byte == b',' || byte.is_ascii_whitespace() => {
                    stream.line += u64::from(byte == b'\n');
                    self.start += 1;
                }
                None if self.read_more(stream)? => {}
                other => return Ok(other),
            }
        }
    }

    fn take_value(&mut self, stream: &mut Stream) -> Result<Value> {
        let lines_in = |bytes: &[u8]| memchr_iter(b'\n', bytes).count() as u64;
        let cause = loop {
            let rest = &self.bytes[self.start..];
            let mut values = Deserializer::from_slice(rest).into_iter();
            match values.next().expect("skip_to_value found a byte that is not white space") {
                Ok(value) => {
                    stream.line += lines_in(&rest[..values.byte_offset()]);
                    self.start += values.byte_offset();
                    return Ok(value);
                }
                Err(cause) if cause.is_eof() && self.read_more(stream)? => {}
                Err(cause) if cause.is_eof() => break cause,
                Err(cause) if !self.mend(stream)? => break cause,
                Err(_) => {}
            }
        };
        // The end of the window may split a character, which is no fault of the file.
        let (rest, line) = (&self.bytes[self.start..], stream.line + 1);
        let bad = str::from_utf8(rest).err().filter(|bad| bad.error_len().is_some());
        Err(match bad.map(|bad| lines_in(&rest[..bad.valid_up_to()])) {
            Some(lines) if lines < cause.line() as u64 => not_utf8(&stream.path, line + lines),
            _ => invalid(stream, line, rest, &cause),
        })
    }

    /// Returns true if the window has changed, so that another try may succeed.
    fn mend(&mut self, stream: &mut Stream) -> Result<bool> {
        let rest = &self.bytes[self.start..];
        let mended = without_nan(rest);
        if mended != rest {
            (self.bytes, self.start) = (mended, 0);
            return Ok(true);
        }
        let splits = |word: &&[u8]| (1..word.len()).any(|length| rest.ends_with(&word[..length]));
        Ok(NOT_NUMBERS.iter().any(splits) && self.read_more(stream)?)
    }

    /// Returns false at the end of the file. The window doubles, so that a long record is parsed
    /// only a few times.
    fn read_more(&mut self, stream: &mut Stream) -> Result<bool> {
        self.bytes.drain(..mem::take(&mut self.start));
        let held = self.bytes.len();
        if held >= stream.largest_record {
            return Err(stream.too_long(stream.line + 1));
        }
        let wanted = (held * 2).clamp(SMALLEST_WINDOW, stream.largest_record) - held;
        let read = (&mut stream.reader).take(wanted as u64).read_to_end(&mut self.bytes);
        Ok(read.map_err(|cause| broken(&stream.path, &cause))? > 0)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use super::*;

    #[test]
    fn a_record_is_read_whole_wherever_the_window_ends() {
        let record =
            "{\"é\\n\\ud83d\\ude00\":\n[-1.5e+3, true, null, NaN, -Infinity, \"\\\"NaN\"]}";
        let value = serde_json::json!({ "é\n😀": [-1.5e3, true, null, null, null, "\"NaN"] });
        for held in 0..=record.len() {
            let padding = "x".repeat(SMALLEST_WINDOW - held - r#"["","#.len());
            let text = format!("[\"{padding}\",{record},{record}]");
            let mut stream = Stream::of(Cursor::new(text), "p.json".as_ref()).unwrap();
            let mut read = Vec::new();
            let mut keep = |line, value| {
                read.push((line, value));
                Ok(())
            };
            read_values(&mut stream, &mut keep).unwrap();
            assert_eq!(read[1..], [(1, value.clone()), (2, value.clone())], "{held}");
        }
    }
}
