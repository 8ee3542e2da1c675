//! Reads a user's text file, whichever Unicode form their editor saved it in.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::error::{Error, Result};

pub fn read_text(path: &Path, limit_mib: u64) -> Result<String> {
    let limit = limit_mib << 20;
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes)).map_err(
        |cause| {
            Error::input(format!("cannot read {}: {cause}", path.display()))
                .help("check the path; one written in a file is relative to that file")
        },
    )?;
    if bytes.len() as u64 > limit {
        return Err(Error::input(format!("the file is larger than {limit_mib} MiB"))
            .at(path.display())
            .help("check that this is the file you meant, or use a part of it"));
    }
    decode(bytes).map_err(|line| {
        Error::input("this line is not UTF-8 text")
            .at(format_args!("{}:{line}", path.display()))
            .help("save the file as UTF-8, uncompressed")
    })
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
