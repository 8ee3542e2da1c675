//! Reads users' data files, of any size, as a stream of records: JSON, tables, plain lines and
//! Parquet.

mod fields;
mod header;
mod json;
mod parquet;
mod stream;
mod table;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::Value;

pub use fields::{Fields, is_named};

use super::text::unreadable;
use crate::error::Result;
use header::Layout;
use stream::Stream;

/// This describes what the reader of a file is looking for.
pub struct Wanted<'a> {
    /// Says whether the reader knows a column of this name. Such names tell a header from a title.
    pub is_column: &'a dyn Fn(&str) -> bool,
    /// This advice is given for a table that has no known column.
    pub columns_help: &'a str,
    /// The reader can use lines of plain text, so a `.txt` file needs no known column.
    pub takes_lines: bool,
}

/// This callback takes a record with the number of its first line. A table's row is an object of
/// its filled cells, and a line of plain text is a string.
type Each<'a> = &'a mut dyn FnMut(u64, Value) -> Result<()>;

pub struct DataFile {
    pub path: PathBuf,
    content: Content,
}

enum Content {
    Text(Box<Stream>),
    Parquet(File),
}

impl DataFile {
    pub fn open(path: &Path) -> Result<Self> {
        let opened = File::open(path)
            .and_then(|file| Ok((stream::peeked(Box::new(file.try_clone()?))?, file)));
        let (raw, file) = opened.map_err(|cause| unreadable(path, &cause))?;
        let head = raw.get_ref().0.get_ref();
        // Text may start with Parquet's mark too, but it has no control characters after it.
        let is_parquet = head
            .strip_prefix(parquet::MARK)
            .is_some_and(|rest| rest.iter().any(|&byte| byte == 0x15 || byte == 0));
        let content = match is_parquet {
            true => Content::Parquet(file),
            false => Content::Text(Stream::unpacked(raw, &file, path)?.into()),
        };
        Ok(Self { path: path.into(), content })
    }

    pub fn of_text(text: impl Read + 'static, path: &Path) -> Result<Self> {
        Ok(Self { path: path.into(), content: Content::Text(Stream::of(text, path)?.into()) })
    }

    /// Allows records of text that are larger than usual.
    pub fn with_largest_record(mut self, bytes: usize) -> Self {
        if let Content::Text(stream) = &mut self.content {
            stream.largest_record = bytes;
        }
        self
    }

    /// Returns notes on how the file was read. An error from `each` is given the record's place.
    pub fn read_records(self, wanted: &Wanted, each: Each) -> Result<Vec<String>> {
        let path = &self.path;
        let each = &mut |line, record| {
            each(line, record).map_err(|error| error.at(format_args!("{}:{line}", path.display())))
        };
        match self.content {
            Content::Text(mut stream) => read_text(&mut stream, wanted, each),
            Content::Parquet(file) => parquet::read(file, path, wanted, each),
        }
    }
}

fn read_text(stream: &mut Stream, wanted: &Wanted, each: Each) -> Result<Vec<String>> {
    let mut notes = Vec::new();
    match header::layout(stream, wanted)? {
        Layout::JsonLines => json::read_lines(stream, each)?,
        Layout::Json => json::read_values(stream, each)?,
        Layout::Table(header) => notes = table::read(stream, header, wanted, each)?,
        Layout::Lines => {
            while let Some(line) = stream.next_text()? {
                if !line.trim().is_empty() {
                    each(stream.line, line.trim().into())?;
                }
            }
        }
    }
    notes.extend(stream.decoder.note(&stream.path));
    Ok(notes)
}
