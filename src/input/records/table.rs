//! Reads CSV and similar tables. The `csv` crate is not used, as it reads on past a stray or
//! unclosed quote, which silently makes one prompt of many.

use std::mem;

use serde_json::Value;

use super::{Each, Stream, Wanted, is_named};
use crate::error::Result;
use crate::units::counted;

pub const MOST_COLUMNS: usize = 1000;
const QUOTING: &str =
    "put a cell that holds the separator or a quote in \"quotes\", and double each quote inside";

#[derive(Clone, Copy)]
pub struct Header {
    pub line: u64,
    pub separator: char,
}

/// Returns notes on what was left out.
pub fn read(stream: &mut Stream, at: Header, wanted: &Wanted, each: Each) -> Result<Vec<String>> {
    let mut titles = 0;
    while stream.line + 1 < at.line
        && let Some(line) = stream.next_text()?
    {
        titles += u64::from(line.contains(char::is_alphanumeric) && !line.starts_with("sep="));
    }
    let (_, names) = next_row(stream, at.separator)?.unwrap_or_default();
    for (index, name) in names.iter().enumerate().filter(|(_, name)| (wanted.is_column)(name)) {
        if names[..index].iter().any(|earlier| is_named(earlier, name)) {
            return Err(stream
                .error(at.line, format!("two columns are named `{name}`"))
                .help("rename or remove one"));
        }
    }
    let width = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
    let mut repeated_headers = 0;
    while let Some((line, cells)) = next_row(stream, at.separator)? {
        let is_rule = |cell: &String| cell.bytes().all(|byte| b"-=".contains(&byte));
        if cells.iter().all(is_rule) {
            continue;
        } else if cells == names {
            repeated_headers += 1;
            continue;
        } else if cells.len() < width || cells[width..].iter().any(|cell| !cell.is_empty()) {
            let found = counted(cells.len() as u64, "cell");
            let words = format!("this row has {found}, and the header has {width}");
            return Err(stream.error(line, words).help(QUOTING));
        }
        let cells = cells.into_iter().map(|cell| Some(cell).filter(|cell| !cell.is_empty()).into());
        each(line, Value::Object(names.iter().cloned().zip(cells).collect()))?;
    }
    let left_out = [(titles, "above the header"), (repeated_headers, "repeating the header")];
    let notes = left_out.into_iter().filter(|&(lines, _)| lines > 0).map(|(lines, which)| {
        format!("{}: skipped {} {which}", stream.path.display(), counted(lines, "line"))
    });
    Ok(notes.collect())
}

/// Returns `None` unless the line is a whole row.
pub fn cells_of(line: &str, separator: char) -> Option<Vec<String>> {
    let mut row = Row::default();
    (row.add_line(line, separator) == Ok(true)).then_some(row.cells)
}

/// Returns the number of the row's first line, and the row's cells.
fn next_row(stream: &mut Stream, separator: char) -> Result<Option<(u64, Vec<String>)>> {
    let (mut row, first_line, mut bytes) = (Row::default(), stream.line + 1, 0);
    while let Some(line) = stream.next_text()? {
        bytes += line.len() + 1;
        match row.add_line(&line, separator) {
            Ok(true) => return Ok(Some((first_line, row.cells))),
            Ok(false) if bytes > stream.largest_record => return Err(stream.too_long(first_line)),
            Ok(false) => {}
            Err(fault) => return Err(stream.error(first_line, fault).help(QUOTING)),
        }
    }
    match row.open_cell {
        Some(_) => {
            Err(stream.error(first_line, "a quote in this row is never closed").help(QUOTING))
        }
        None => Ok(None),
    }
}

#[derive(Default)]
struct Row {
    cells: Vec<String>,
    /// This holds the text so far of a cell whose closing quote has not been read.
    open_cell: Option<String>,
}

impl Row {
    /// Returns true if the row ends with this line.
    fn add_line(&mut self, mut rest: &str, separator: char) -> Result<bool, &'static str> {
        while self.cells.len() < MOST_COLUMNS {
            let mut quoted = None;
            if let Some(cell) = &mut self.open_cell {
                let Some((inside, after)) = rest.split_once('"') else {
                    cell.extend([rest, "\n"]);
                    return Ok(false);
                };
                cell.push_str(inside);
                rest = after;
                if let Some(after) = after.strip_prefix('"') {
                    cell.push('"');
                    rest = after;
                    continue;
                }
                quoted = mem::take(&mut self.open_cell);
            } else if let Some(inside) = rest.trim_start_matches(' ').strip_prefix('"') {
                (self.open_cell, rest) = (Some(String::new()), inside);
                continue;
            }
            let (bare, after) =
                rest.split_once(separator).map_or((rest, None), |(a, b)| (a, Some(b)));
            if quoted.is_some() && !bare.trim().is_empty() {
                return Err("a cell of this row goes on after its closing quote");
            }
            self.cells.push(quoted.as_deref().unwrap_or(bare).trim().to_owned());
            let Some(after) = after else { return Ok(true) };
            rest = after;
        }
        Err("this row has over 1,000 cells")
    }
}
