//! Makes a run folder from the results of another load tester.

mod formats;
mod records;
mod stage;

use std::fs::File;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::config::{Policy, Workload};
use crate::error::{Error, Result};
use crate::input::{Node, Origin};
use crate::pin::{Field, Pin, Source};
use crate::record::{Claim, Header, Imported, ImportedFile};
use crate::{console, digest};
use formats::Results;
use stage::{LONGEST_S, Stage};

/// `settings` are the keys of a workload that the command line gives, such as the deadline.
pub fn write(paths: &[PathBuf], mut settings: Node, out: &Path) -> Result<()> {
    let files = paths.iter().map(|path| read(path)).collect::<Result<Vec<_>>>()?;
    let (tool, model) = (files[0].tool, files[0].model.clone());
    if let Some((other, path)) = files.iter().zip(paths).find(|(other, _)| other.tool != tool) {
        let words = format!("this file is from {}, and the first from {tool}", other.tool);
        return Err(Error::input(words)
            .at(path.display())
            .help("import each tool's results by themselves"));
    }
    let repeats = repeats(files.into_iter().map(|file| file.stages).collect());
    let origin = Origin::flag("the imported files");
    for (key, value) in described(&repeats).as_object().into_iter().flatten() {
        settings.put(&[], Node::from_json(key, value, &origin));
    }
    settings.put(&["server"], Node::from_json("url", &"http://imported.invalid".into(), &origin));
    let workload = Workload::read(settings)?;

    let mut pin = Pin::unknown("the imported results do not say");
    let kind = workload
        .server
        .kind
        .map(|kind| ("runtime.server", Field::known(Source::Declared, json!(kind))));
    let model = model
        .map(|name| ("model.name", Field::known(Source::Declared, console::excerpt(&name, 200))));
    kind.into_iter().chain(model).for_each(|(name, field)| pin.set(name, field));
    let lengths = || {
        repeats
            .iter()
            .flatten()
            .flat_map(|stage| &stage.requests)
            .filter_map(|one| one.input_tokens)
    };
    let imported = Imported {
        from: tool.to_owned(),
        files: paths.iter().map(|path| identify(path)).collect::<Result<_>>()?,
        mean_prompt_tokens: lengths().sum::<u64>().checked_div(lengths().count() as u64),
    };
    let header = Header {
        imported: Some(imported),
        ..Header::of_others("imported", &workload, &Policy::default(), pin)
    };
    let writer = Claim::new(out)?.start(&header)?;
    records::write(&repeats, &workload, &writer.recorder);
    writer.finish()
}

fn read(path: &Path) -> Result<Results> {
    let mut results = formats::read(path)?;
    results.notes.iter().for_each(console::warning);
    results.stages.iter_mut().for_each(Stage::start_at_zero);
    if results.stages.iter().any(|stage| stage.end_s() > LONGEST_S) {
        let words = "the requests are spread over more than 7 days";
        return Err(Error::input(words)
            .at(path.display())
            .help("give their times in seconds, on one clock"));
    }
    Ok(results)
}

/// Files that had the same load are repeats. Otherwise all their stages are the phases of one.
fn repeats(files: Vec<Vec<Stage>>) -> Vec<Vec<Stage>> {
    let is_like_first = |stages: &Vec<Stage>| {
        stages.len() == files[0].len()
            && stages.iter().zip(&files[0]).all(|(a, b)| a.has_load_of(b))
    };
    if files.iter().all(is_like_first) {
        files
    } else {
        vec![files.into_iter().flatten().collect()]
    }
}

/// Returns the keys of a workload that describe the load.
fn described(repeats: &[Vec<Stage>]) -> Value {
    let name =
        |number| if repeats[0].len() == 1 { "load".to_owned() } else { format!("stage-{number}") };
    let phases: Vec<_> =
        (1..).zip(&repeats[0]).map(|(number, stage)| stage.phase(&name(number))).collect();
    let requests = || repeats.iter().flatten().flat_map(|stage| &stage.requests);
    let longest = requests().filter_map(|one| one.output_tokens).max().unwrap_or(1).max(1);
    json!({
        "prompts": { "builtin": true },
        "sampling": { "max_tokens": longest, "stream": requests().any(|one| one.first_token_s.is_some()) },
        "repeats": { "cold": 0, "warm": repeats.len() },
        "phase": phases,
    })
}

fn identify(path: &Path) -> Result<ImportedFile> {
    let sha256 = File::open(path).and_then(digest::of_stream).map_err(|cause| {
        Error::input(format!("the file cannot be read: {cause}")).at(path.display())
    })?;
    Ok(ImportedFile { name: path.file_name().unwrap_or_default().display().to_string(), sha256 })
}
