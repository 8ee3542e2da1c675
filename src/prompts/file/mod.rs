//! Reads a prompt file, in any of the shapes that data sets come in.

mod dialogue;
mod joining;
mod messages;
mod own_fields;
mod record;

use std::path::Path;

use serde_json::Value;

use super::loader::{Draft, Loader};
use super::unused::Unused;
use crate::config::{Class, TaskShape};
use crate::error::{Error, Result};
use crate::files;
use crate::input::{DataFile, Origin, Wanted};
use crate::terms::Prompt;
use crate::units::counted;
use own_fields::Asked;
use record::{Reader, Record};

const SHAPE: &str = r#"write one JSON object a line: {"prompt": "..."} or {"messages": [{"role": "user", "content": "..."}]}"#;
const COLUMNS: &str = "name the prompts' column with prompts.column or --column; a file with no \
                       header needs one, or the name .txt if each line is a prompt";

pub fn read(
    loader: &mut Loader,
    file: DataFile,
    column: Option<&str>,
    class: &Class,
) -> Result<()> {
    let (path, task_shape) = (file.path.clone(), class.task_shape);
    let asked =
        Asked { fields: &loader.workload.prompts.own_fields, folder: files::folder_of(&path) };
    let is_column = &|name: &str| record::is_column(name, column);
    let wanted = Wanted { is_column, columns_help: COLUMNS, takes_lines: column.is_none() };
    let (mut reader, mut prompts) = (Reader::new(column, class.api, asked), 0);
    let notes = file.read_records(&wanted, &mut |line, value| {
        let Some(Record { prompt, expect, own }) = reader.read(value)? else { return Ok(()) };
        let origin = || Origin::flag(&format!("{}:{line}", path.display()));
        let expect = expect.map(|written| loader.checks.read(written, &origin()));
        let (mut turns, is_whole) = turns_of(prompt, task_shape, &mut reader.left_out);
        if let Some(last) = turns.last_mut() {
            last.expect = expect.transpose()?.filter(|_| is_whole);
        }
        turns.iter_mut().for_each(|turn| turn.adopt(own.model.as_deref(), own.max_tokens));
        prompts += 1;
        loader.add(turns)
    })?;
    if task_shape.most_turns().is_some() {
        reader.left_out.histories = 0;
    }
    if prompts == 0 {
        return Err(Error::input("the file holds no prompts").at(path.display()).help(SHAPE));
    }
    loader.set.notes.extend(notes.into_iter().chain(reader.left_out.notes(&path)));
    Ok(())
}

/// Returns the turns to play, and whether they reach the record's last turn, which `expect` is for.
fn turns_of(
    mut prompt: Prompt,
    task_shape: TaskShape,
    left_out: &mut LeftOut,
) -> (Vec<Draft>, bool) {
    let has_gaps = prompt.messages.iter().any(Value::is_null);
    if task_shape.most_turns().is_none() && !has_gaps {
        return (vec![Draft::written(prompt)], true);
    }
    let mut turns = messages::split_turns(prompt.messages);
    let unplayed = turns.len().saturating_sub(task_shape.most_turns().unwrap_or(1) as usize);
    turns.truncate(turns.len() - unplayed);
    if task_shape.most_turns().is_none() {
        left_out.later_turns += unplayed as u64;
    }
    // The first turn carries the tools for the whole conversation.
    let draft = |messages| Draft::written(Prompt::new(messages, std::mem::take(&mut prompt.tools)));
    (turns.into_iter().map(draft).collect(), unplayed == 0)
}

#[derive(Default)]
struct LeftOut {
    answers: u64,
    greetings: u64,
    unasked: u64,
    later_turns: u64,
    histories: u64,
    guessed_roles: u64,
    ollama_images: u64,
    fields: Unused,
}

impl LeftOut {
    fn notes(self, path: &Path) -> Vec<String> {
        let by_turn = "a [conversation] plays every turn, on the model's own answers";
        let counts = [
            (
                self.answers,
                "prompt",
                "the closing assistant message of {} is an answer, and is not sent",
            ),
            (self.greetings, "assistant message", "skipped {} before the user's first"),
            (
                self.guessed_roles,
                "dialogue",
                "no speaker is known in {}, so the first is taken for the user and the second for \
                 the assistant",
            ),
            (self.ollama_images, "message", "only Ollama reads the `images` that are sent in {}"),
            (self.unasked, "record", "skipped {} with no message from the user"),
            (self.later_turns, "later turn", &format!("skipped {{}}; {by_turn}")),
            (
                self.histories,
                "conversation",
                &format!(
                    "{{}} will go out whole, a call each, with the recorded answers; {by_turn}"
                ),
            ),
        ];
        let counts = counts.into_iter().filter(|&(number, ..)| number > 0);
        let counts =
            counts.map(|(number, noun, words)| words.replace("{}", &counted(number, noun)));
        let fields = self.fields.subject().map(|subject| {
            let speakers = match self.fields.has_a_speaker() {
                true => ", and a row's text goes out as the user's, whoever said it",
                false => "",
            };
            let cure = "prompts.own_fields can add its model, max_tokens and images";
            format!("{subject} not sent; a record gives only messages and tools{speakers}; {cure}")
        });
        counts.chain(fields).map(|words| format!("{}: {words}", path.display())).collect()
    }
}
