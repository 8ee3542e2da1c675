//! Unpacks and decodes a data file as it is read, and limits its size.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Chain, Cursor, Read, Take};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use crate::error::{Error, Result};
use crate::input::mistaken;
use crate::input::text::{
    HEAD, LARGEST_FILE, LineDecoder, LineFeeds, has_nul, too_large, unreadable,
};

pub const LARGEST_RECORD: usize = 16 << 20;
/// Text packs to about a fifth of its size and a gzip bomb to a thousandth, so this ratio lies
/// between the two.
const MOST_EXPANSION: u64 = 200;
const GZIP: &[u8] = b"\x1f\x8b";

pub type Rewound = Chain<Cursor<Vec<u8>>, Box<dyn Read>>;

/// Every line ends in LF, whatever the file has.
pub struct Stream {
    pub path: PathBuf,
    /// The file's layout is told from this copy of its beginning.
    pub(super) head: String,
    /// This many lines have been read.
    pub(super) line: u64,
    pub(super) reader: BufReader<Rewound>,
    pub(super) decoder: LineDecoder,
    pub(super) largest_record: usize,
}

impl Stream {
    /// `raw` reads the bytes of `file`.
    pub fn unpacked(raw: Rewound, file: &File, path: &Path) -> Result<Self> {
        if file.metadata().map_err(|cause| unreadable(path, &cause))?.len() > LARGEST_FILE {
            return Err(broken(path, &too_large()));
        }
        let plain: Box<dyn Read> = match raw.get_ref().0.get_ref().starts_with(GZIP) {
            true => Box::new(Unpacked { gzip: MultiGzDecoder::new(raw.take(u64::MAX)), bytes: 0 }),
            false => Box::new(raw),
        };
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(plain);
        Self::of(text, path)
    }

    pub fn of(text: impl Read + 'static, path: &Path) -> Result<Self> {
        let reader =
            peeked(Box::new(LineFeeds::new(text))).map_err(|cause| broken(path, &cause))?;
        mistaken::refuse(reader.get_ref().0.get_ref(), path)?;
        let head = String::from_utf8_lossy(reader.get_ref().0.get_ref()).into_owned();
        if let Some((before, _)) = head.split_once('\0') {
            return Err(has_nul(path, before.split('\n').count() as u64));
        }
        let reader = BufReader::with_capacity(1 << 18, reader);
        let (decoder, largest_record) = (LineDecoder::default(), LARGEST_RECORD);
        Ok(Self { path: path.into(), head, line: 0, reader, decoder, largest_record })
    }

    /// Returns false at the end of the file.
    pub(super) fn next_line(&mut self, line: &mut Vec<u8>) -> Result<bool> {
        line.clear();
        let read = (&mut self.reader).take(self.largest_record as u64 + 1).read_until(b'\n', line);
        if read.map_err(|cause| broken(&self.path, &cause))? == 0 {
            return Ok(false);
        }
        self.line += 1;
        line.pop_if(|last| *last == b'\n');
        if line.len() > self.largest_record { Err(self.too_long(self.line)) } else { Ok(true) }
    }

    pub(super) fn next_text(&mut self) -> Result<Option<String>> {
        let mut bytes = Vec::new();
        if !self.next_line(&mut bytes)? {
            return Ok(None);
        }
        self.decoder.decode(bytes, &self.path, self.line).map(Some)
    }

    pub(super) fn error(&self, line: u64, message: impl Into<String>) -> Error {
        Error::input(message).at(format_args!("{}:{line}", self.path.display()))
    }

    pub(super) fn too_long(&self, line: u64) -> Error {
        self.error(line, format!("this record is larger than {} MiB", self.largest_record >> 20))
            .help("look for a quote or a bracket that is never closed, or leave the record out")
    }
}

pub(super) fn broken(path: &Path, cause: &io::Error) -> Error {
    let cure = match cause.kind() {
        io::ErrorKind::FileTooLarge => {
            "check that this is the file you meant; use a part, unpacked"
        }
        _ => "it may be damaged or cut short: copy it again",
    };
    Error::input(format!("the file cannot be read: {cause}")).at(path.display()).help(cure)
}

/// Reads the beginning ahead and chains it back on, because a pipe cannot seek.
pub fn peeked(mut reader: Box<dyn Read>) -> io::Result<Rewound> {
    let mut head = Vec::new();
    (&mut reader).take(HEAD).read_to_end(&mut head)?;
    Ok(Cursor::new(head).chain(reader))
}

struct Unpacked {
    /// `Take` counts the packed bytes.
    gzip: MultiGzDecoder<Take<Rewound>>,
    bytes: u64,
}

impl Read for Unpacked {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.gzip.read(buffer)?;
        self.bytes += read as u64;
        let packed = u64::MAX - self.gzip.get_ref().limit();
        if self.bytes > (packed * MOST_EXPANSION).max(LARGEST_RECORD as u64) {
            let words = format!("it unpacks to over {MOST_EXPANSION} times its size");
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, words));
        }
        Ok(read)
    }
}
