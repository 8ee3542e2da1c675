//! SHA-256 in the one spelling that pins and records use.

use std::io::{self, Read};

use sha2::{Digest, Sha256};

pub fn of(bytes: impl AsRef<[u8]>) -> String {
    finish(Sha256::new_with_prefix(bytes))
}

pub fn of_stream(mut stream: impl Read) -> io::Result<String> {
    let (mut hasher, mut buffer) = (Sha256::new(), vec![0; 1 << 20]);
    while let read @ 1.. = stream.read(&mut buffer)? {
        hasher.update(&buffer[..read]);
    }
    Ok(finish(hasher))
}

pub fn finish(hasher: Sha256) -> String {
    hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}
