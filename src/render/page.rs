//! The content of a report, independent of whether it is shown as text, Markdown or HTML.

use crate::analysis::Distribution;

pub const NONE: &str = "-";
const UNANSWERED: &str =
    "\"unanswered\" means that too many calls got no answer for that percentile to have a time.";

/// Each fact is a label and its text. An empty label continues the fact above.
pub type Facts = Vec<(&'static str, String)>;

pub enum Block {
    /// The verdict gives the answer in one sentence.
    Verdict(String),
    Heading(String),
    Facts(Facts),
    Table(Grid),
    /// These lines need a fixed-width font.
    Drawing(String),
    Next(NextStep),
}

/// Tells the reader what to do now.
pub struct NextStep {
    /// These are whole sentences, which also make sense without the command.
    pub words: String,
    /// This has a command on each line. No format wraps it, so that it can be copied.
    pub command: Option<String>,
}

impl NextStep {
    pub fn new(words: impl Into<String>, command: Option<String>) -> Self {
        Self { words: words.into(), command }
    }

    pub fn command_lines(&self) -> impl Iterator<Item = &str> {
        self.command.iter().flat_map(|command| command.lines())
    }
}

/// A grid is a table with labels in the first column and figures in the others.
pub struct Grid {
    pub title: String,
    /// A newline in a column heading marks where a narrow page breaks it.
    pub head: Vec<String>,
    pub rows: Vec<Vec<String>>,
    /// These sentences explain what some cells say, and stand below the table.
    pub notes: Vec<&'static str>,
}

impl Grid {
    /// Builds a table, and leaves out each column of figures that holds nothing but `-`.
    pub fn new(
        title: impl Into<String>,
        head: &[impl AsRef<str>],
        mut rows: Vec<Vec<String>>,
    ) -> Self {
        let mut head: Vec<_> = head.iter().map(|title| title.as_ref().to_owned()).collect();
        for column in (1..head.len()).rev() {
            if rows.iter().all(|row| row[column] == NONE) {
                rows.iter_mut().chain([&mut head]).for_each(|row| drop(row.remove(column)));
            }
        }
        let has_unanswered = rows.iter().flat_map(|row| &row[1..]).any(|cell| cell == "unanswered");
        let notes = has_unanswered.then_some(UNANSWERED).into_iter().collect();
        Self { title: title.into(), head, rows, notes }
    }

    pub fn unbroken_head(&self) -> Vec<String> {
        self.head.iter().map(|title| title.replace("-\n", "").replace('\n', " ")).collect()
    }
}

impl Block {
    pub fn is_empty(&self) -> bool {
        match self {
            Self::Verdict(text) | Self::Heading(text) | Self::Drawing(text) => text.is_empty(),
            Self::Facts(facts) => facts.is_empty(),
            Self::Table(grid) => grid.rows.is_empty(),
            Self::Next(step) => step.words.is_empty(),
        }
    }
}

/// Puts `label` on the first of the `lines`, so that the others continue it.
pub fn under(label: &'static str, lines: impl IntoIterator<Item = String>) -> Facts {
    [label].into_iter().chain(std::iter::repeat("")).zip(lines).collect()
}

pub fn cell<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or(NONE.to_owned(), show)
}

pub fn p50(times: Option<Distribution>) -> String {
    cell(times, |times| times.p50.to_string())
}

pub fn p95(times: Option<Distribution>) -> String {
    cell(times, |times| times.p95.to_string())
}
