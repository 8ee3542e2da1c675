//! Holds `src/` to the layers that `docs/development.md` draws.
//!
//! A folder may import only the folders that its line in `LAYERS` names. Within a folder, no files
//! may import each other in a cycle, except a module and its own children. Test code counts too.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// Every folder may import these files and `terms`. They may import only each other.
const BASE: &str = "units error digest console files parallel secrets testing";

/// Each folder, and what else it may import. A line names only folders that stand above it, so the
/// folders cannot form a cycle. `*` is every folder above, and `-name` takes one away from that.
const LAYERS: &[(&str, &str)] = &[
    ("terms", ""),
    ("os", ""),
    ("input", ""),
    ("pin", "input"),
    ("quality", "input"),
    ("config", "input pin quality"),
    ("schedule", "input config"),
    ("record", "os input pin config schedule"),
    ("prompts", "input quality config schedule record"),
    ("judge", "os input quality config record prompts"),
    ("policy", "input config schedule prompts"),
    ("http", "input config os"),
    ("api", "quality config record policy"),
    ("inject", "input config policy http api"),
    ("backend", "input pin config record os http api"),
    ("telemetry", "record os http backend"),
    ("sim", "input pin quality config schedule record prompts policy api"),
    ("analysis", "input config schedule record api"),
    ("compare", "input pin config schedule record analysis"),
    ("gate", "input config schedule record analysis compare"),
    ("merge", "input config schedule record analysis compare"),
    ("import", "input pin config record prompts"),
    ("fit", "input config schedule record analysis sim"),
    ("plan", "* -http -backend -telemetry"),
    ("archive", "* -http -backend -telemetry"),
    ("history", "input config schedule record analysis compare gate archive"),
    ("runner", "*"),
    ("proxy", "* -runner"),
    ("find", "* -proxy"),
    ("checkup", "* -proxy"),
    ("learn", "* -runner -find -checkup"),
    ("render", "*"),
    ("fuzzing", "*"),
    ("cli", "*"),
];

/// A module's path from the crate's root, such as `["policy", "gateway"]`.
type ModulePath = Vec<String>;

struct Source {
    /// The path that each name in a `use` stands for, in each file.
    names: BTreeMap<ModulePath, BTreeMap<String, ModulePath>>,
    /// Every path that each file mentions.
    mentions: BTreeMap<ModulePath, Vec<ModulePath>>,
}

impl Source {
    /// `files` pairs a path under `src/` with that file's text.
    fn new(files: &[(String, String)]) -> Self {
        let module_of = |file: &str| -> ModulePath {
            let parts = file.trim_end_matches(".rs").split('/');
            parts.filter(|part| !matches!(*part, "mod" | "lib")).map(str::to_owned).collect()
        };
        let names = files.iter().map(|(file, _)| (module_of(file), BTreeMap::new())).collect();
        let mut source = Self { names, mentions: BTreeMap::new() };
        for (file, text) in files {
            source.scan(module_of(file), &tokens(text));
        }
        source
    }

    fn scan(&mut self, file: ModulePath, tokens: &[String]) {
        // Inside `mod tests { .. }`, `super` is the file itself.
        let (mut scope, mut scope_ends, mut depth) = (file.clone(), Vec::new(), 0);
        let mut at = 0;
        while at < tokens.len() {
            let before = |back: usize| at.checked_sub(back).map_or("", |at| tokens[at].as_str());
            let is_use = before(1) == "use";
            let starts_path = tokens.get(at + 1).is_some_and(|next| next == "::");
            if (is_use || starts_path) && before(1) != "::" && tokens[at] != ">" {
                let mut leaves = Vec::new();
                at = read_tree(tokens, at, Vec::new(), &mut leaves);
                for (path, name) in leaves {
                    let Some(path) = self.absolute(&scope, path) else { continue };
                    if is_use && scope == file {
                        self.names.get_mut(&file).unwrap().insert(name, path.clone());
                    }
                    self.mentions.entry(file.clone()).or_default().push(path);
                }
                continue;
            }
            if tokens[at] == "{" {
                if before(2) == "mod" {
                    scope.push(before(1).to_owned());
                    scope_ends.push(depth);
                }
                depth += 1;
            } else if tokens[at] == "}" {
                depth -= 1;
                if scope_ends.pop_if(|end| *end == depth).is_some() {
                    scope.pop();
                }
            }
            at += 1;
        }
    }

    /// Returns `None` for a path that leads out of the crate.
    fn absolute(&self, scope: &[String], path: ModulePath) -> Option<ModulePath> {
        let ups = path.iter().take_while(|part| *part == "super").count();
        match path.first()?.as_str() {
            "crate" => Some(path[1..].to_vec()),
            "self" => Some([scope, &path[1..]].concat()),
            "super" => Some([&scope[..scope.len() - ups], &path[ups..]].concat()),
            _ if self.names.contains_key(&[scope, &path[..1]].concat()) => {
                Some([scope, &path].concat())
            }
            _ => None,
        }
    }

    /// Returns the file that `path` names, and then each file that a re-export leads on to.
    fn files_behind(&self, path: &[String]) -> Vec<ModulePath> {
        let length = (0..=path.len()).rfind(|&length| self.names.contains_key(&path[..length]));
        let (file, rest) = path.split_at(length.unwrap_or(0));
        let mut files = vec![file.to_vec()];
        let source = rest.first().and_then(|name| self.names.get(file)?.get(name));
        if let Some(source) = source.filter(|source| !path.starts_with(source)) {
            files.extend(self.files_behind(&[source, &rest[1..]].concat()));
        }
        files
    }

    /// Returns each pair of an importing and an imported file.
    fn imports(&self) -> BTreeSet<(&ModulePath, ModulePath)> {
        let mentions =
            self.mentions.iter().flat_map(|(file, all)| all.iter().map(move |path| (file, path)));
        mentions
            .flat_map(|(file, path)| self.files_behind(path).into_iter().map(move |to| (file, to)))
            .collect()
    }

    fn imports_against_the_layers(&self) -> BTreeSet<String> {
        let mut faults = BTreeSet::new();
        for folder in self.names.keys().filter_map(|file| file.first()) {
            if allowed_in(folder).is_none() {
                faults.insert(format!("{folder} has no place in the layers"));
            }
        }
        for (from, to) in self.imports() {
            let (Some(own), Some(other)) = (from.first(), to.first()) else { continue };
            if own != other && allowed_in(own).is_some_and(|all| !all.contains(&other.as_str())) {
                faults.insert(format!("{} imports {other}", from.join("/")));
            }
        }
        faults
    }

    /// A subfolder counts as one file of the folder that holds it.
    fn cycles(&self) -> BTreeSet<String> {
        let mut edges = BTreeMap::<String, BTreeSet<String>>::new();
        for (from, to) in self.imports() {
            if let Some(fork) = from.iter().zip(&to).position(|(own, other)| own != other) {
                edges.entry(from[..=fork].join("/")).or_default().insert(to[..=fork].join("/"));
            }
        }
        let reached_from = |start: &String| {
            let (mut reached, mut open) = (BTreeSet::new(), Vec::from_iter(&edges[start]));
            while let Some(file) = open.pop() {
                if reached.insert(file) {
                    open.extend(edges.get(file).into_iter().flatten());
                }
            }
            reached
        };
        let cycle_through = |file: &String| {
            let members = reached_from(file)
                .into_iter()
                .filter(|&to| edges.contains_key(to) && reached_from(to).contains(file));
            members.cloned().collect::<Vec<_>>().join(", ")
        };
        edges.keys().map(cycle_through).filter(|members| !members.is_empty()).collect()
    }
}

/// Returns the path under `src/` and the text of each of the library's files.
fn source_files() -> Vec<(String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (mut folders, mut files) = (vec![root.clone()], Vec::new());
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let name = path.strip_prefix(&root).unwrap().to_str().unwrap().to_owned();
            if path.is_dir() {
                folders.push(path);
            } else if name.ends_with(".rs") && name != "main.rs" {
                files.push((name, fs::read_to_string(path).unwrap()));
            }
        }
    }
    files
}

/// Returns the files outside `folders` whose code holds one of `words`. Tests and comments may.
fn files_that_say(words: &[&str], folders: &[&str]) -> BTreeSet<String> {
    let says_one = |(name, text): &(String, String)| {
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
        let mut code = code.filter(|line| !line.trim_start().starts_with("//"));
        !name.contains("tests")
            && !folders.iter().any(|folder| name.starts_with(folder))
            && code.any(|line| words.iter().any(|word| line.contains(word)))
    };
    source_files().into_iter().filter(says_one).map(|(name, _)| name).collect()
}

/// Returns `None` for a folder that has no place in the layers.
fn allowed_in(folder: &str) -> Option<Vec<&'static str>> {
    let mut allowed: Vec<_> = BASE.split(' ').collect();
    if allowed.contains(&folder) {
        return Some(allowed);
    }
    let place = LAYERS.iter().position(|&(name, _)| name == folder)?;
    let above: Vec<_> = LAYERS[..place].iter().map(|&(name, _)| name).collect();
    allowed.push("terms");
    for word in LAYERS[place].1.split_whitespace() {
        match word.strip_prefix('-') {
            Some(excluded) => allowed.retain(|name| *name != excluded),
            None if word == "*" => allowed.extend(&above),
            None if above.contains(&word) => allowed.push(word),
            None => panic!("the line of {folder} names {word}, which does not stand above it"),
        }
    }
    Some(allowed)
}

/// Reads a path such as `a::{b, c::d as e}` into its leaves, each with the name that it binds.
/// Returns the place of the first token after it.
fn read_tree(
    tokens: &[String],
    mut at: usize,
    mut path: ModulePath,
    leaves: &mut Vec<(ModulePath, String)>,
) -> usize {
    while tokens[at] != "{" {
        if tokens[at] != "self" || path.is_empty() {
            path.push(tokens[at].clone());
        }
        if tokens[at + 1] != "::" {
            let is_renamed = tokens[at + 1] == "as";
            let name = if is_renamed { &tokens[at + 2] } else { &path[path.len() - 1] }.clone();
            leaves.push((path, name));
            return at + if is_renamed { 3 } else { 1 };
        }
        at += 2;
    }
    while tokens[at] != "}" {
        at += 1;
        if tokens[at] != "}" {
            at = read_tree(tokens, at, path.clone(), leaves);
        }
    }
    at + 1
}

/// Splits Rust into words, `::` and single signs. Comments and literals are left out.
fn tokens(mut text: &str) -> Vec<String> {
    let is_word = |symbol: char| symbol.is_alphanumeric() || symbol == '_';
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        let past = |from: usize, end: &str| from + text[from..].find(end).unwrap() + end.len();
        let raw = text.strip_prefix("r").or(text.strip_prefix("br"));
        let length = if text.starts_with("//") {
            past(0, "\n")
        } else if text.starts_with("/*") {
            past(0, "*/")
        } else if let Some(raw) = raw.filter(|raw| raw.trim_start_matches('#').starts_with('"')) {
            past(past(0, "\""), &format!("\"{}", &raw[..raw.find('"').unwrap()]))
        } else if first == '"' {
            let mut is_escaped = false;
            let is_end = |symbol| {
                let is_end = symbol == '"' && !is_escaped;
                is_escaped = symbol == '\\' && !is_escaped;
                is_end
            };
            text[1..].find(is_end).unwrap() + 2
        } else if text.starts_with("'\\") {
            past(3, "'")
        } else if first == '\'' && text.chars().nth(2) == Some('\'') {
            past(1, "'")
        } else {
            let sign = if text.starts_with("::") { 2 } else { first.len_utf8() };
            let length = text.find(|symbol| !is_word(symbol)).unwrap_or(text.len()).max(sign);
            tokens.extend((!first.is_whitespace()).then(|| text[..length].to_owned()));
            length
        };
        text = &text[length..];
    }
    tokens
}

#[test]
fn no_import_goes_against_the_layers() {
    let faults = Source::new(&source_files()).imports_against_the_layers();
    assert!(faults.is_empty(), "move the item down, or its user up: {faults:#?}");
}

#[test]
fn no_folders_or_files_import_each_other_in_a_cycle() {
    let cycles = Source::new(&source_files()).cycles();
    assert!(cycles.is_empty(), "move what they share into a file of its own: {cycles:#?}");
}

#[test]
fn only_os_depends_on_the_operating_system() {
    let words = ["target_os", "/proc", "rustix::", "rlimit::", " nix::"];
    assert!(files_that_say(&words, &[]).contains("os/linux.rs"));
    assert_eq!(files_that_say(&words, &["os/"]), [].into());
}

/// Elsewhere, code asks `ServerKind` or `Backend` for a fact, so that a new server gets no default.
#[test]
fn few_files_outside_backend_and_sim_name_a_kind_of_server() {
    let words =
        ["::Vllm", "::LlamaCpp", "::Ollama", "::OpenAi", "\"vllm", "\"llamacpp", "\"ollama"];
    // The second file lists keys that clients send as placeholders, and "ollama" is one of them.
    // The third names the tool `vllm bench serve`, which can measure any server. The fourth names
    // the client package `ollama`.
    let expected =
        ["terms/server_kind.rs", "proxy/sender.rs", "import/formats.rs", "config/retry/presets.rs"]
            .map(str::to_owned);
    assert_eq!(files_that_say(&words, &["backend/", "sim/"]), expected.into());
}

fn source(files: &[(&str, &str)]) -> Source {
    let owned = files.iter().map(|&(file, text)| (file.to_owned(), format!("{text}\n")));
    Source::new(&owned.collect::<Vec<_>>())
}

#[test]
fn every_spelling_of_a_forbidden_import_is_noticed() {
    let faults = |text| {
        let api = "pub use crate::policy::Engine; pub struct Decoder;";
        let others = [("lib.rs", ""), ("units.rs", ""), ("policy/mod.rs", ""), ("api/mod.rs", api)];
        source(&[&others[..], &[("backend/mod.rs", ""), ("backend/vllm.rs", text)]].concat())
            .imports_against_the_layers()
    };
    for forbidden in [
        "use crate::policy::Engine;",
        "use crate::{units, policy};",
        "use crate::{units::{self, Time}, policy::{Engine as Core}};",
        "use super::super::policy::*;",
        "fn run() { let quote = '\"'; crate::policy::step::<u8>(); }",
        "mod tests { use super::super::super::policy; }",
        "use crate::api::Engine;",
    ] {
        assert_eq!(
            faults(forbidden),
            ["backend/vllm imports policy".to_owned()].into(),
            "{forbidden}"
        );
    }
    for harmless in [
        "use crate::api::Decoder;",
        "// use crate::policy;",
        r###"const TEXT: [&str; 2] = ["\" crate::policy::A", r#"" crate::policy::B"#];"###,
    ] {
        assert_eq!(faults(harmless), [].into(), "{harmless}");
    }
    let stray = source(&[("misc/mod.rs", "")]).imports_against_the_layers();
    assert_eq!(stray, ["misc has no place in the layers".to_owned()].into());
}

#[test]
fn a_cycle_is_noticed_through_a_re_export_but_a_parent_and_its_child_are_none() {
    let cycles = |cache| {
        let parent = "mod cache; mod server; pub use server::Server; pub struct Shared;";
        let server = "use super::{Shared, cache::Cache};";
        source(&[("sim/mod.rs", parent), ("sim/server.rs", server), ("sim/cache.rs", cache)])
            .cycles()
    };
    assert_eq!(cycles("use super::Shared;"), [].into());
    for cache in ["use super::Server;", "use crate::sim::server::Server;"] {
        assert_eq!(cycles(cache), ["sim/cache, sim/server".to_owned()].into(), "{cache}");
    }
}
