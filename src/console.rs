//! All terminal output goes through here: results to standard output, the rest to standard error.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::sync::Mutex;

use crate::error::{Error, Result};

pub fn result(text: &str) -> Result<()> {
    stream(|out| Ok(writeln!(out, "{}", inert(text.trim_end()))))
}

/// Streams a result that is too large to hold in memory. `write` must apply `inert` to its text.
pub fn stream(write: impl FnOnce(&mut dyn Write) -> Result<io::Result<()>>) -> Result<()> {
    match write(&mut io::stdout().lock())? {
        Err(cause) if cause.kind() != ErrorKind::BrokenPipe => {
            Err(Error::failed(format!("cannot write the result: {cause}")))
        }
        _ => Ok(()),
    }
}

pub fn progress(text: impl Display) {
    // A closed standard error must not cost the user their run.
    let _ = writeln!(io::stderr().lock(), "{}", inert(&text.to_string()));
}

/// Says nothing if this process has said the same before, as a command of several runs would.
pub fn progress_once(text: String) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if SAID.lock().is_ok_and(|mut said| said.insert(text.clone())) {
        progress(text);
    }
}

pub fn warning(text: impl Display) {
    progress(format_args!("warning: {text}"));
}

/// Escapes characters that could control a terminal, or make a CI system take a line of its log for
/// a command. The escapes are JSON's, so JSON stays valid and keeps its meaning.
pub fn inert(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for line in text.split_inclusive('\n') {
        let indent = line.len() - line.trim_start().len();
        for (at, symbol) in line.char_indices() {
            let reorders_text = matches!(symbol, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            let breaks_xml = matches!(symbol, '\u{fffe}' | '\u{ffff}');
            let is_command = (at == indent && opens_line_command(&line[at..], indent))
                || (symbol == '#' && opens_inline_command(&line[at..]));
            if (symbol.is_control() && symbol != '\n') || reorders_text || breaks_xml || is_command
            {
                safe.push_str(&format!("\\u{:04x}", u32::from(symbol)));
            } else {
                safe.push(symbol);
            }
        }
    }
    safe
}

/// GitHub Actions obeys `::error::` after any indent. Buildkite and Travis fold their logs at the
/// other marks.
fn opens_line_command(text: &str, indent: usize) -> bool {
    let marks = ["--- ", "+++ ", "~~~ ", "^^^ +++", "travis_fold:", "travis_time:"];
    text.starts_with("::") || (indent == 0 && marks.iter().any(|mark| text.starts_with(mark)))
}

/// Azure Pipelines obeys `##vso[`, TeamCity `##teamcity[` and GitHub Actions `##[`, anywhere in a line.
fn opens_inline_command(text: &str) -> bool {
    let after = text.strip_prefix("##");
    after.is_some_and(|rest| rest.trim_start_matches(char::is_alphabetic).starts_with('['))
}

/// Quotes a text for a shell, unless it needs no quotes.
pub fn shell_word(text: &str) -> String {
    let is_plain = |symbol: char| symbol.is_ascii_alphanumeric() || "/._-:%".contains(symbol);
    if text.chars().all(is_plain) {
        text.to_owned()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

/// Quotes a path for a shell, so that no command takes it for a flag.
pub fn path_word(path: &Path) -> String {
    let text = path.to_string_lossy();
    shell_word(&format!("{}{text}", if text.starts_with('-') { "./" } else { "" }))
}

/// Puts outside text on one line, so that it cannot pose as a line of stormgauge's own output, and
/// cuts it after `limit` characters.
pub fn excerpt(text: &str, limit: usize) -> String {
    let line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    match line.char_indices().nth(limit) {
        Some((cut, _)) => format!("{}…", &line[..cut]),
        None => line,
    }
}

pub const WIDTH: usize = 100;

pub fn wrapped(text: &str, first_indent: &str, indent: &str) -> String {
    let options = textwrap::Options::new(WIDTH)
        .initial_indent(first_indent)
        .subsequent_indent(indent)
        // A flag or a path must stay whole, so that it can be copied.
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    // Any word may come to start a line, and an escape that is added later would make it too long.
    let words: Vec<_> = text.split_whitespace().map(inert).collect();
    textwrap::fill(&words.join(" "), options)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_ci_command_is_left_and_json_keeps_its_meaning() {
        let hostile = "::error::a\n \u{a0}::add-mask::b\nc ###vso[task.complete] ##[error]\n--- d";
        let safe = r"\u003a:error::a|  \u003a:add-mask::b|c #\u0023#vso[task.complete] \u0023#[error]|\u002d-- d";
        assert_eq!(inert(hostile).replace('\n', "|").replace('\u{a0}', " "), safe);
        assert_eq!(inert(&inert(hostile)), inert(hostile));
        let json = inert(&serde_json::to_string(hostile).unwrap());
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), hostile);
        let harmless = "### a::b [::1] ## [x]\n|---|\n";
        assert_eq!(inert(harmless), harmless);
    }

    #[test]
    fn no_wrapped_line_starts_with_a_ci_command_wherever_it_breaks() {
        for length in 0..2 * WIDTH {
            let text = format!("{} ::error::x {}", "a".repeat(length), "b ".repeat(WIDTH));
            for line in inert(&wrapped(&text, "", "  ")).lines() {
                assert!(!line.trim_start().starts_with("::") && line.len() <= WIDTH, "{line}");
            }
        }
    }
}
