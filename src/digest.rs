//! SHA-256 in lower-case hex, as pins and records store it.

use std::io::{self, Read};

use sha2::{Digest, Sha256};

/// Hashes with ring, which is several times as fast as sha2 on a CPU with no SHA instructions.
pub fn of(bytes: impl AsRef<[u8]>) -> String {
    in_hex(ring::digest::digest(&ring::digest::SHA256, bytes.as_ref()).as_ref())
}

pub fn of_stream(mut stream: impl Read) -> io::Result<String> {
    let (mut hasher, mut buffer) = (Sha256::new(), vec![0; 1 << 20]);
    while let read @ 1.. = stream.read(&mut buffer)? {
        hasher.update(&buffer[..read]);
    }
    Ok(finish(hasher))
}

pub fn finish(hasher: Sha256) -> String {
    in_hex(&hasher.finalize())
}

fn in_hex(bytes: &[u8]) -> String {
    let mut hex = String::with_capacity(2 * bytes.len());
    for byte in bytes {
        for digit in [byte >> 4, byte & 15] {
            hex.push(b"0123456789abcdef"[usize::from(digit)].into());
        }
    }
    hex
}

/// Returns the first 60 bits of the hash.
pub fn as_number(text: &str) -> u64 {
    u64::from_str_radix(&of(text)[..15], 16).unwrap_or_default()
}
