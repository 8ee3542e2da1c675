//! Lays blocks out as text for a terminal, within 100 columns whatever they hold.

use std::collections::HashSet;

use tabled::builder::Builder;
use tabled::settings::object::Columns;
use tabled::settings::{Alignment, Padding, Style};

use super::page::{Block, Facts, Grid, NextStep};
use crate::console::{WIDTH, excerpt, inert, wrapped};

const LONGEST_HEAD: usize = 20;
const GAP: usize = 2;
const NEXT: &str = "Next";

fn label_width(facts: &[(impl AsRef<str>, String)]) -> usize {
    facts.iter().map(|(label, _)| label.as_ref().len() + GAP).max().unwrap_or(0)
}

pub fn labelled(facts: &[(impl AsRef<str>, String)]) -> String {
    let width = label_width(facts);
    let lines = facts.iter().map(|(label, text)| {
        wrapped(text, &format!("{:width$}", label.as_ref()), &" ".repeat(width))
    });
    lines.collect::<Vec<_>>().join("\n")
}

pub fn text(blocks: &[Block]) -> String {
    let (mut page, mut given_notes) = (String::new(), HashSet::new());
    let mut blocks = blocks.iter().filter(|block| !block.is_empty()).peekable();
    while let Some(block) = blocks.next() {
        page.push_str(&match block {
            Block::Verdict(text) => wrapped(text, "", "") + "\n\n",
            Block::Heading(text) => wrapped(text, "", "") + "\n",
            Block::Facts(facts) => match blocks.next_if(|next| matches!(next, Block::Next(_))) {
                Some(Block::Next(step)) => with_next_step(facts, step) + "\n\n",
                _ => labelled(facts) + "\n\n",
            },
            Block::Table(table) => {
                let new = table.notes.iter().filter(|&&note| given_notes.insert(note));
                new.fold(grid(table), |all, note| all + "\n" + &wrapped(note, "", "")) + "\n\n"
            }
            Block::Drawing(lines) => format!("{lines}\n\n"),
            Block::Next(step) => with_next_step(&Facts::new(), step) + "\n\n",
        });
    }
    page.trim_end().to_owned()
}

/// Lays out a next step as one more of the facts that lead to it.
fn with_next_step(facts: &Facts, step: &NextStep) -> String {
    let facts = [facts.clone(), vec![(NEXT, step.words.clone())]].concat();
    let indent = " ".repeat(label_width(&facts) + GAP);
    step.command_lines().fold(labelled(&facts), |all, line| format!("{all}\n{indent}{line}"))
}

/// Lays out a table, and wraps its labels where the figures need the room.
fn grid(grid: &Grid) -> String {
    // Headings of several lines are aligned at the bottom.
    let height = grid.head.iter().map(|title| title.split('\n').count()).max().unwrap_or(1);
    let head_line = |from_end| {
        let line = |title: &String| {
            inert(&excerpt(title.rsplit('\n').nth(from_end).unwrap_or_default(), LONGEST_HEAD))
        };
        grid.head.iter().map(line).collect()
    };
    let mut rows: Vec<Vec<String>> =
        (0..height).rev().map(head_line).chain(grid.rows.clone()).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].len() + GAP).max().unwrap_or(0);
    let room = WIDTH.saturating_sub((1..grid.head.len()).map(width).sum()).max(4);
    for row in &mut rows {
        row[0] = textwrap::fill(&inert(&row[0].replace('\n', " ")), room);
    }
    let mut table = Builder::from(rows).build();
    table.with(Style::empty()).with(Padding::zero());
    table.modify(Columns::new(1..), (Alignment::right(), Padding::new(GAP, 0, 0, 0)));
    let title = Some(wrapped(&grid.title, "", "")).filter(|title| !title.is_empty());
    let table = table.to_string();
    let lines = table.lines().map(str::trim_end);
    title.as_deref().into_iter().chain(lines).collect::<Vec<_>>().join("\n")
}
