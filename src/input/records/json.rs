//! JSON records: one a line, the items of an array, or indented objects one after another.

use std::io::BufRead;
use std::path::Path;

use memchr::memchr3;
use serde_json::Value;

use super::stream::{LARGEST_RECORD, broken};
use super::{Each, Stream};
use crate::error::{Error, Result};
use crate::input::text::not_utf8;

const CURE: &str = "write one JSON object a line, or one array of them";

pub fn read_lines(stream: &mut Stream, each: Each) -> Result<()> {
    let mut line = Vec::new();
    while stream.next_line(&mut line)? {
        if let Some(record) = parse(&line, &stream.path, stream.line)? {
            each(stream.line, record)?;
        }
    }
    Ok(())
}

/// serde could walk an array too, but with no limit on an item's size, and no word of its line.
pub fn read_values(stream: &mut Stream, each: Each) -> Result<()> {
    let mut is_in_array = stream.head.trim_start().starts_with('[');
    let is_array = is_in_array;
    if is_array {
        skip_to_value(stream)?;
        stream.reader.consume(1);
    }
    let mut bytes = Vec::new();
    while let Some(first) = skip_to_value(stream)? {
        let line = stream.line + 1;
        if is_array && !is_in_array {
            return Err(stream.error(line, "the file goes on after its array").help(CURE));
        } else if first == b']' && is_in_array {
            stream.reader.consume(1);
            is_in_array = false;
        } else {
            cut_value(stream, &mut bytes)?;
            let record = parse(&bytes, &stream.path, line)?;
            each(line, record.ok_or_else(|| stream.error(line, "this is not JSON").help(CURE))?)?;
        }
    }
    if is_in_array {
        return Err(stream
            .error(stream.line + 1, "the file ends inside its array")
            .help("it may be cut short: copy it again, or close the array with ]"));
    }
    Ok(())
}

/// `None` if it is blank. `line` is where it begins.
fn parse(bytes: &[u8], path: &Path, line: u64) -> Result<Option<Value>> {
    let text = str::from_utf8(bytes).map_err(|bad| {
        let lines = bytes[..bad.valid_up_to()].iter().filter(|&&byte| byte == b'\n');
        not_utf8(path, line + lines.count() as u64)
    })?;
    // Files that were joined have a byte order mark at each seam.
    let text = text.trim_start_matches('\u{feff}');
    if text.trim().is_empty() {
        return Ok(None);
    }
    serde_json::from_str(text).map(Some).map_err(|cause| {
        let reason = cause.to_string();
        let reason = match reason.split(" at line ").next().unwrap_or_default() {
            "recursion limit exceeded" => "it is nested over 127 deep",
            other => other,
        };
        Error::input(format!("this line is not valid JSON: {reason} at column {}", cause.column()))
            .at(format_args!("{}:{}", path.display(), line + cause.line().max(1) as u64 - 1))
            .help(CURE)
    })
}

fn skip_to_value(stream: &mut Stream) -> Result<Option<u8>> {
    loop {
        let ahead = stream.reader.fill_buf().map_err(|cause| broken(&stream.path, &cause))?;
        match ahead.first().copied() {
            Some(byte) if byte == b',' || byte.is_ascii_whitespace() => {
                stream.line += u64::from(byte == b'\n');
                stream.reader.consume(1);
            }
            other => return Ok(other),
        }
    }
}

/// Takes the bytes of one value. Whether they are valid is for the parser to say.
fn cut_value(stream: &mut Stream, bytes: &mut Vec<u8>) -> Result<()> {
    let (first_line, mut scan) = (stream.line + 1, Scan::default());
    bytes.clear();
    loop {
        let ahead = stream.reader.fill_buf().map_err(|cause| broken(&stream.path, &cause))?;
        let end = scan.find_end(ahead);
        let taken = end.unwrap_or(ahead.len());
        bytes.extend_from_slice(&ahead[..taken]);
        stream.reader.consume(taken);
        if bytes.len() > LARGEST_RECORD {
            return Err(stream.too_long(first_line));
        }
        if end.is_some() || taken == 0 {
            stream.line += scan.lines;
            return Ok(());
        }
    }
}

#[derive(Default)]
struct Scan {
    depth: i64,
    is_in_text: bool,
    is_escaped: bool,
    lines: u64,
}

impl Scan {
    /// How many of these further bytes end the value, if they do.
    fn find_end(&mut self, bytes: &[u8]) -> Option<usize> {
        let mut seen = 0;
        loop {
            if self.is_in_text && !self.is_escaped {
                seen += memchr3(b'"', b'\\', b'\n', &bytes[seen..])?;
            }
            let byte = *bytes.get(seen)?;
            seen += 1;
            match (byte, self.is_in_text) {
                _ if self.is_escaped => self.is_escaped = false,
                (b'"', _) => self.is_in_text = !self.is_in_text,
                (b'\\', true) => self.is_escaped = true,
                // A line break in text is an error, and best named where it is.
                (_, true) => return Some(seen),
                (b'{' | b'[', _) => self.depth += 1,
                (b'}' | b']', _) => self.depth -= 1,
                _ => self.lines += u64::from(byte == b'\n'),
            }
            if self.depth <= 0 && !self.is_in_text {
                return Some(seen);
            }
        }
    }
}
