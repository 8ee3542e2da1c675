//! The frame of an HTML page, and blocks as HTML. maud escapes all text that is put into them.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::console::inert;
use crate::render::page::{Block, Facts, Grid, NONE, NextStep};

const STYLE: &str = include_str!("style.css");
/// This Content Security Policy stops the browser from running or fetching anything.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";

const MEANINGS: [(&str, &str); 16] = [
    (
        "Call",
        "One answer that an application wants. It is timed from its planned arrival, retries included, and belongs to the phase that it arrived in.",
    ),
    ("Attempt", "One try at a call by a client. Each retry is a further attempt."),
    ("Execution", "One request sent to the model server. It is wasted if no call got its answer."),
    (
        "Cold, warm",
        "A repeat is one pass over all the phases. A cold one follows a restart or an emptied cache, and a warm one does not. The charts over time combine the warm repeats.",
    ),
    ("Timely", "Completed within the workload's deadline, which is the same under every policy."),
    (
        "Recovered",
        "The server recovered if, in every warm repeat, at least 95% of the calls in the last quarter of the last phase were timely. It did not if under half were, in every repeat. Anything else is undecided.",
    ),
    (
        "TTFT",
        "Time to first token: from the call's planned arrival to the first token of the attempt that completed.",
    ),
    (
        "Unanswered",
        "Calls that got no answer count as the slowest, so that dropping slow calls cannot improve a percentile. A p95 is unanswered if over 5% of the calls got no answer.",
    ),
    (
        "Queue wait",
        "The time from sending a request to its first token, minus the prefill time. It includes the network and tokenising.",
    ),
    ("Prefill", "The time that the server says it took to read the prompt."),
    ("Decode", "From the first token to the end of the answer."),
    (
        "Per hour",
        "Calls divided by the length of the repeat. If the server kept up, this is the load that was sent, and not its capacity.",
    ),
    (
        "Passed",
        "The share of the checked answers that were right. A call with no answer counts as a failed call, and is left out here.",
    ),
    (
        "Cut off, looping",
        "An answer is cut off if max_tokens or the context length stopped it. It is looping if it ends by repeating itself.",
    ),
    (
        "Typical repeat",
        "The geometric mean over the warm repeats, or for a share the mean. It differs a little from a figure of all repeats pooled.",
    ),
    (
        "90% interval",
        "The range that the true change probably lies in, given the number of calls and how much the repeats differ. A change is called better or worse only if it is beyond that noise, and is at least 2% or half a point.",
    ),
];

pub struct Tile {
    pub label: String,
    pub value: String,
    pub note: String,
    /// This is the tile's CSS class: `better`, `worse`, or anything else for a neutral tile.
    pub tone: &'static str,
}

pub fn page(title: &str, body: &Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                link rel="icon" href="data:,";
                title { (title) " · stormgauge" }
                style { (PreEscaped(STYLE)) }
            }
            body { main {
                (body)
                (folded("What the figures mean", &facts(&MEANINGS.map(|(word, meaning)| (word, meaning.to_owned())).into())))
            } }
        }
    };
    inert(&page.into_string()) + "\n"
}

pub fn section(title: &str, content: &Markup) -> Markup {
    html! { @if !content.0.is_empty() { section { h2 { (title) } (content) } } }
}

/// Makes a section that the reader has to open.
pub fn folded(title: &str, content: &Markup) -> Markup {
    html! { @if !content.0.is_empty() { details { summary { (title) } (content) } } }
}

/// Shows a verdict's first sentence as the page's heading, and the others below it.
pub fn verdict(text: &str) -> Markup {
    let starts_sentence = |&(at, _): &(usize, &str)| text[at + 2..].starts_with(char::is_uppercase);
    let end = text.match_indices(". ").find(starts_sentence).map_or(text.len(), |(at, _)| at + 1);
    let (first, rest) = text.split_at(end);
    html! { h1 { (first) } @if !rest.is_empty() { p.lead { (with_code(rest)) } } }
}

pub fn cause(all: &Facts) -> Markup {
    html! { div.cause { (facts(all)) } }
}

pub fn next_step(step: &NextStep) -> Markup {
    html! { div.next {
        p { b { "Next: " } (with_code(&step.words)) }
        @if let Some(command) = &step.command { pre { (command) } }
    } }
}

/// Sets the parts between backticks as code, if the backticks come in pairs.
fn with_code(text: &str) -> Markup {
    let parts: Vec<_> = text.split('`').collect();
    html! { @if parts.len() % 2 == 0 { (text) } @else { @for (place, part) in parts.iter().enumerate() {
        @if place % 2 == 1 { code { (part) } } @else { (part) }
    } } }
}

pub fn tiles(tiles: &[Tile]) -> Markup {
    html! { div.tiles { @for tile in tiles {
        div class=(tile.tone) { span { (tile.label) } b { (tile.value) } span { (tile.note) } }
    } } }
}

pub fn cautions(all: &[String]) -> Markup {
    html! { @if !all.is_empty() { ul.cautions { @for words in all { li { (with_code(words)) } } } } }
}

pub fn block(block: &Block) -> Markup {
    match block {
        _ if block.is_empty() => html! {},
        Block::Verdict(text) => verdict(text),
        Block::Next(step) => next_step(step),
        Block::Heading(text) => html! { h3 { (text) } },
        Block::Facts(all) => facts(all),
        Block::Table(grid) => table(grid),
        Block::Drawing(lines) => html! { pre { (lines) } },
    }
}

pub fn facts(facts: &Facts) -> Markup {
    html! { @if !facts.is_empty() { dl { @for (label, text) in facts {
        @if !label.is_empty() { dt { (label) } }
        dd { (text) }
    } } } }
}

pub fn table(grid: &Grid) -> Markup {
    let tone = |cell: &str| ["better", "worse"].into_iter().find(|&tone| tone == cell);
    let head = grid.unbroken_head();
    html! { figure {
        figcaption { b { (grid.title) } }
        div.scroll { table {
            thead { tr { @for title in &head { th scope="col" { (title) } } } }
            tbody { @for row in &grid.rows { tr {
                th.within[row[0].starts_with(' ')] scope="row" { (row[0].trim_start()) }
                @for (cell, title) in row.iter().zip(&head).skip(1) { td class=[tone(cell).or((cell == NONE).then_some("none"))] data-head=(title) { (cell) } }
            } } }
        } }
        @for note in &grid.notes { p.note { (note) } }
    } }
}
