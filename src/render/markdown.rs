//! Blocks as Markdown for a pull request. No outside text can become markup, a link or a mention.

use super::page::{Block, Grid};
use crate::console::excerpt;

pub fn page(blocks: &[Block]) -> String {
    let filled = blocks.iter().filter(|block| !block.is_empty());
    filled.map(block).collect::<Vec<_>>().join("\n\n")
}

fn block(block: &Block) -> String {
    match block {
        Block::Verdict(text) => format!("**{}**", escaped(text)),
        Block::Heading(text) => format!("### {}", escaped(text)),
        Block::Facts(facts) => {
            let line = |(label, text): &(&str, String)| match *label {
                "" => format!("  - {}", escaped(text)),
                _ => format!("- **{label}:** {}", escaped(text)),
            };
            facts.iter().map(line).collect::<Vec<_>>().join("\n")
        }
        Block::Table(grid) => table(grid),
        Block::Next(step) => {
            let commands = step.command_lines().map(|line| format!("\n    {line}"));
            let words = format!("**Next:** {}\n", escaped(&step.words));
            commands.fold(words, |all, line| all + &line).trim_end().to_owned()
        }
        // The lines are indented and not fenced, because their text could close a fence.
        Block::Drawing(lines) => {
            let (title, rest) = lines.split_once('\n').unwrap_or((lines, ""));
            rest.lines().fold(escaped(title) + "\n", |all, line| format!("{all}\n    {line}"))
        }
    }
}

fn table(grid: &Grid) -> String {
    let row = |cells: &[String]| {
        let indent = if cells[0].starts_with(' ') { "&emsp;" } else { "" };
        let cells: Vec<_> = cells.iter().map(|cell| escaped(cell)).collect();
        format!("| {indent}{} |", cells.join(" | "))
    };
    let rule = format!("|---|{}", "--:|".repeat(grid.head.len() - 1));
    let title = Some(escaped(&grid.title) + "\n").filter(|_| !grid.title.is_empty());
    let lines = title.into_iter().chain([row(&grid.unbroken_head()), rule]);
    let notes = grid.notes.iter().map(|note| format!("\n{}", escaped(note)));
    lines
        .chain(grid.rows.iter().map(|cells| row(cells)))
        .chain(notes)
        .collect::<Vec<_>>()
        .join("\n")
}

fn escaped(text: &str) -> String {
    let (line, mut safe) = (excerpt(text, usize::MAX), String::new());
    for (at, symbol) in line.char_indices() {
        let (before, after) = (&line[..at], &line[at + symbol.len_utf8()..]);
        let next = after.chars().next();
        let precedes_word = next.is_some_and(char::is_alphanumeric);
        let opens_list = next == Some(' ') && before.bytes().all(|byte| byte.is_ascii_digit());
        match symbol {
            '<' => safe.push_str("&lt;"),
            '&' => safe.push_str("&amp;"),
            // An invisible space keeps an address, a name or a number from becoming a link.
            '@' | '#' if precedes_word => safe.push_str(&format!("{symbol}&#8203;")),
            ':' if after.starts_with("//") => safe.push_str(":&#8203;"),
            '.' if before.ends_with("www") => safe.push_str("&#8203;."),
            '_' if before.ends_with(char::is_alphanumeric) && precedes_word => safe.push('_'),
            '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '$' | '#' => {
                safe.extend(['\\', symbol])
            }
            '>' | '/' if at == 0 => safe.extend(['\\', symbol]),
            '-' | '+' | '.' | ')' if opens_list => safe.extend(['\\', symbol]),
            _ => safe.push(symbol),
        }
    }
    safe
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markup_is_disarmed_and_plain_words_are_left_alone() {
        assert_eq!(escaped("timely_per_hour > -5%"), "timely_per_hour > -5%");
        assert_eq!(escaped("<b>|\n![a](b) *c* _d_"), r"&lt;b>\| !\[a\](b) \*c\* \_d\_");
        assert_eq!(escaped("@all http://h"), "@&#8203;all http:&#8203;//h");
        assert_eq!(
            ["1. a", "- a", "> a", "# a"].map(escaped),
            [r"1\. a", r"\- a", r"\> a", r"\# a"]
        );
    }
}
