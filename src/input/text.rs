//! Reads a user's text file, whichever Unicode form their editor saved it in.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs::WINDOWS_1252;

use crate::console;
use crate::error::{Error, Result};

pub fn read_text(path: &Path, limit_mib: u64) -> Result<String> {
    decode(read_bytes(path, limit_mib)?).map_err(|line| not_utf8(path, line as u64))
}

/// For files that people type, which Notepad may have saved as Windows-1252.
pub fn read_typed_text(path: &Path, limit_mib: u64) -> Result<String> {
    let bytes = read_bytes(path, limit_mib)?;
    decode(bytes.clone()).or_else(|line| {
        let has_utf8 = bytes.utf8_chunks().any(|chunk| !chunk.valid().is_ascii());
        let legacy = WINDOWS_1252.decode_without_bom_handling(&bytes).0.into_owned();
        let text = decode(legacy.into()).ok().filter(|_| !has_utf8);
        let text = text.ok_or_else(|| not_utf8(path, line as u64))?;
        console::warning(legacy_note(path, line as u64));
        Ok(text)
    })
}

fn read_bytes(path: &Path, limit_mib: u64) -> Result<Vec<u8>> {
    let limit = limit_mib << 20;
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .map_err(|cause| unreadable(path, &cause))?;
    if bytes.len() as u64 > limit {
        return Err(Error::input(format!("the file is larger than {limit_mib} MiB"))
            .at(path.display())
            .help("check that this is the file you meant, or use a part of it"));
    }
    Ok(bytes)
}

pub(super) fn unreadable(path: &Path, cause: &io::Error) -> Error {
    Error::input(format!("cannot read {}: {cause}", path.display()))
        .help("check the path; one written in a file is relative to that file")
}

pub(super) fn not_utf8(path: &Path, line: u64) -> Error {
    Error::input("this line is not UTF-8 text")
        .at(format_args!("{}:{line}", path.display()))
        .help("save the file as UTF-8")
}

pub(super) fn legacy_note(path: &Path, line: u64) -> String {
    format!(
        "{}:{line}: this is not UTF-8, so the file is read as Windows-1252; if it is in another \
         encoding, save it as UTF-8",
        path.display()
    )
}

/// Fails with the number of the first bad line.
fn decode(bytes: Vec<u8>) -> Result<String, usize> {
    let mut text = match bytes.as_slice() {
        [0xFF, 0xFE, units @ ..] => decode_utf16(units, u16::from_le_bytes)?,
        [0xFE, 0xFF, units @ ..] => decode_utf16(units, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes)
            .map_err(|bad| line_at(bad.as_bytes(), bad.utf8_error().valid_up_to()))?,
    };
    if let Some(nul) = text.find('\0') {
        return Err(line_at(text.as_bytes(), nul));
    }
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    // Neither TOML nor JSON allows a bare CR inside a value, so each one is a line end.
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text })
}

fn decode_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, usize> {
    let (pairs, odd_byte) = bytes.as_chunks();
    let mut text = String::new();
    for symbol in char::decode_utf16(pairs.iter().copied().map(unit)) {
        text.push(symbol.map_err(|_| line_at(text.as_bytes(), text.len()))?);
    }
    if odd_byte.is_empty() { Ok(text) } else { Err(line_at(text.as_bytes(), text.len())) }
}

fn line_at(bytes: &[u8], offset: usize) -> usize {
    1 + bytes[..offset].iter().filter(|&&byte| byte == b'\n').count()
}
