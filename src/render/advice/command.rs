//! The commands that a next step can print. Each is `None` if it would not work as printed.

use std::path::Path;

use crate::analysis::Summary;
use crate::console::{inert, path_word, shell_word};
use crate::record::Run;
use crate::secrets::MASK;
use crate::terms::Api;

/// How a command names the run's folder.
#[derive(Clone, Copy, PartialEq)]
pub enum Folder {
    /// By the path that the user gave.
    AsGiven,
    /// As `.`, for a page that is kept in the folder and moves with it.
    Current,
}

/// Output escapes control characters, so a word that has one cannot be printed.
fn word(text: &str) -> Option<String> {
    (inert(text) == text && !text.contains('\n')).then(|| shell_word(text))
}

fn path(folder: &Path) -> Option<String> {
    word(folder.to_str()?).map(|_| path_word(folder))
}

pub fn report_command(folder: &Path) -> Option<String> {
    Some(format!("stormgauge report {}", path(folder)?))
}

pub fn compare_command(baseline: &Path, candidate: &Path) -> Option<String> {
    Some(format!("stormgauge compare {} {}", path(baseline)?, path(candidate)?))
}

pub fn gate_command(baseline: &Run, candidate: &Run) -> Option<String> {
    let [before, after] = [path(&baseline.folder)?, path(&candidate.folder)?];
    (!baseline.workload.limits.is_empty())
        .then(|| format!("stormgauge gate {after} --baseline {before}"))
}

/// A run's folder lacks its secrets and the file of its simulated server.
fn can_run_again(run: &Run) -> bool {
    let header = &run.header;
    header.has_own_load()
        && header.simulation.is_none()
        && header.part().is_none()
        && !header.sequential
        && !header.workload.to_string().contains(MASK)
}

/// Returns the run's folder, and a folder for a new run. That one lies outside the first, as a
/// signature covers every file of a run.
fn folders(run: &Run, folder: Folder, suffix: &str) -> Option<[String; 2]> {
    let id: String = run.header.id.chars().filter(char::is_ascii_alphanumeric).take(6).collect();
    let own = if folder == Folder::Current { Path::new(".") } else { &run.folder };
    let name = format!("{id}-{suffix}");
    let beside = own.file_name().map_or(own.join("..").join(&name), |_| own.with_file_name(&name));
    let beside = beside.strip_prefix(".").unwrap_or(&beside);
    Some([path(own)?, path(beside)?]).filter(|_| can_run_again(run))
}

/// `flags` is empty, or starts with a space.
pub fn run_again(run: &Run, folder: Folder, flags: &str) -> Option<String> {
    let [own, new] = folders(run, folder, "again")?;
    Some(format!("stormgauge run {own}{flags} --out {new}"))
}

pub fn replay_under(policy: &str, run: &Run, folder: Folder) -> Option<String> {
    let [own, new] = folders(run, folder, policy)?;
    Some(format!(
        "stormgauge run --like {own} --policy {policy} --out {new}\nstormgauge compare {own} {new}"
    ))
}

pub fn run_in_turns(baseline: &Run, candidate: &Run, repeats: u64) -> Option<String> {
    let [before, after] = [path(&baseline.folder)?, path(&candidate.folder)?];
    let is_possible = can_run_again(baseline)
        && can_run_again(candidate)
        && baseline.name() != candidate.name()
        && crate::compare::can_take_turns(baseline, candidate);
    is_possible.then(|| format!("stormgauge run {before} {after} --warm {repeats}"))
}

/// `checkup` takes only an address and a model, and needs a server that is running and answers chats.
pub fn checkup(run: &Run, summary: &Summary) -> Option<String> {
    let server = &run.workload.server;
    let needs_more = server.is_started_by_us()
        || run.workload.classes.iter().any(|class| class.api == Api::Completions)
        || server.api_key_env.is_some()
        || server.ca_file.is_some()
        || !server.headers.is_empty()
        || !server.header_env.is_empty()
        || server.url.as_str().contains(MASK)
        || run.workload.has_several_destinations();
    let writes_text = summary.headline().1.no_output_why.is_none();
    if needs_more || !writes_text || !run.header.has_own_load() || run.header.simulation.is_some() {
        return None;
    }
    let model = match &server.model {
        Some(model) => format!(" --model={}", word(model)?),
        None => String::new(),
    };
    Some(format!("stormgauge checkup {}{model}", word(server.url.as_str().trim_end_matches('/'))?))
}
