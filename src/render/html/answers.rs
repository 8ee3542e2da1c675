//! The prompts whose answers went from right to wrong or back, with an answer from each run.

use maud::{Markup, html};

use super::parts;
use crate::analysis::{PromptTally, sentence};
use crate::compare::{Candidate, Changed};
use crate::render::comparison::{NO_TEXT, SHOWN_PROMPTS, prompt_counts};

pub fn changed(baseline: &str, candidate: &Candidate) -> Markup {
    let Some(changes) = &candidate.prompts else { return html! {} };
    let names = [baseline, &candidate.name];
    let lacks_text =
        changes.now_wrong.iter().chain(&changes.now_right).any(|one| one.text.is_none());
    html! {
        p { (sentence(&prompt_counts(changes), false)) }
        @for (title, listed) in [("Now wrong", &changes.now_wrong), ("Now right", &changes.now_right)] {
            @let (first, rest) = listed.split_at(listed.len().min(SHOWN_PROMPTS));
            (table(title, names, first))
            (parts::folded(&format!("{} more", rest.len()), &table(title, names, rest)))
        }
        @if lacks_text { p.note { (sentence(NO_TEXT, false)) } }
    }
}

fn table(title: &str, names: [&str; 2], prompts: &[Changed]) -> Markup {
    let answer = |name: &str, tally: PromptTally, text: &Option<String>| {
        html! { td data-head=(name) {
            @if let Some(text) = text { (text) " " }
            span.quiet { "(" (tally.passed) " of " (tally.checked) " right)" }
        } }
    };
    html! { @if !prompts.is_empty() { figure {
        figcaption { b { (title) } }
        table.texts {
            thead { tr { th scope="col" { "prompt" } @for name in names { th scope="col" { (name) } } } }
            tbody { @for one in prompts { tr {
                th scope="row" { span.quiet { (one.prompt) " " } @if let Some(text) = &one.text { (text) } }
                (answer(names[0], one.baseline, &one.baseline_answer))
                (answer(names[1], one.candidate, &one.candidate_answer))
            } } }
        }
    } } }
}
