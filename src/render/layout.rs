//! Grids and paragraphs that fit the page, whatever text they are given.

use tabled::builder::Builder;
use tabled::settings::object::Columns;
use tabled::settings::{Alignment, Padding, Style};

use crate::console::{excerpt, inert};

const WIDTH: usize = 100;
const GAP: usize = 2;

pub fn wrapped(text: &str, first_indent: &str, indent: &str) -> String {
    let options = textwrap::Options::new(WIDTH)
        .initial_indent(first_indent)
        .subsequent_indent(indent)
        // A flag or a path must stay whole, to be copied.
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::fill(&inert(&excerpt(text, usize::MAX)), options)
}

pub fn labelled(facts: &[(impl AsRef<str>, String)]) -> String {
    let width = facts.iter().map(|(label, _)| label.as_ref().len() + GAP).max().unwrap_or(0);
    let lines = facts.iter().map(|(label, text)| {
        wrapped(text, &format!("{:width$}", label.as_ref()), &" ".repeat(width))
    });
    lines.collect::<Vec<_>>().join("\n")
}

/// Labels on the left, figures on the right. A column with nothing but `-` under its head is left
/// out, and labels are folded where the figures need the room.
pub fn grid(mut rows: Vec<Vec<String>>, head_rows: usize) -> String {
    let columns = rows.first().map_or(0, Vec::len);
    for column in (1..columns).rev() {
        if rows[head_rows..].iter().all(|row| row[column] == "-") {
            rows.iter_mut().for_each(|row| drop(row.remove(column)));
        }
    }
    let width = |column: usize| rows.iter().map(|row| row[column].len() + GAP).max().unwrap_or(0);
    let room = WIDTH.saturating_sub((1..rows.first().map_or(0, Vec::len)).map(width).sum()).max(4);
    for row in &mut rows {
        row[0] = textwrap::fill(&inert(&row[0]), room);
    }
    let mut table = Builder::from(rows).build();
    table.with(Style::empty()).with(Padding::zero());
    table.modify(Columns::new(1..), (Alignment::right(), Padding::new(GAP, 0, 0, 0)));
    table.to_string().lines().map(str::trim_end).collect::<Vec<_>>().join("\n")
}
