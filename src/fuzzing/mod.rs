//! Each of our own parsers behind a function that takes any bytes, and panics if it misbehaves.
//!
//! The targets in `fuzz/` call these, and so do the seeded tests beside this file.

mod run_folder;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::Path;

pub use run_folder::run_folder;

use crate::api::RequestSize;
use crate::api::stream::Decoder;
use crate::backend::gguf;
use crate::config::Workload;
use crate::error::Result;
use crate::gate::Limit;
use crate::http::timed::reply;
use crate::input::{Node, Origin};
use crate::plan::Job;
use crate::secrets::Secrets;
use crate::telemetry;
use crate::terms::{Api, Ending, Hint};
use crate::units::Time;

/// Derives a read size from the input, so that different inputs are split in different places.
fn read_size(bytes: &[u8]) -> usize {
    bytes.iter().map(|&byte| usize::from(byte)).sum::<usize>() % 300 + 1
}

/// Checks that a reply is unframed alike however it is split into reads, and that the fast decoder
/// agrees with the general one. Then it checks that each API's decoder gives the same answer however
/// the body is split.
pub fn stream(bytes: &[u8]) {
    let whole = reply::read([bytes]);
    assert_eq!(reply::read(bytes.chunks(read_size(bytes))), whole);

    let body = if whole.0.is_some() { &whole.1 } else { bytes };
    let decoded = |feed: &dyn Fn(&mut Decoder)| {
        let mut decoder = Decoder::new(Api::Chat, Time::ZERO, true, true);
        decoder.headers(200, Hint::default());
        feed(&mut decoder);
        (decoder.finish(Time::ZERO, None), decoder.observed(Time::ZERO, &Secrets::default()))
    };
    let general = decoded(&|decoder| _ = decoder.feed_frames(body, Time::ZERO));
    for size in [usize::MAX, read_size(bytes)] {
        let fast = decoded(&|decoder| {
            body.chunks(size).for_each(|read| _ = decoder.feed(read, Time::ZERO))
        });
        assert_eq!(fast, general);
    }
    for (api, streams) in Api::ALL.into_iter().flat_map(|api| [(api, true), (api, false)]) {
        let [whole, split] = [usize::MAX, read_size(bytes)].map(|size| {
            let mut decoder = Decoder::new(api, Time::ZERO, streams, true);
            decoder.headers(200, Hint::default());
            body.chunks(size).for_each(|read| _ = decoder.feed(read, Time::ZERO));
            let ending = decoder.finish(Time::ZERO, None);
            let seen = decoder.observed(Time::ZERO, &Secrets::default());
            (ending == Ending::Completed).then_some((
                seen.answer,
                seen.prompt_tokens,
                seen.output_tokens,
                seen.results,
            ))
        });
        assert_eq!(whole, split, "{api:?}");
        RequestSize::read(api, body);
    }
}

/// Checks that a reading survives being stored as JSON, which has no infinity.
pub fn prometheus(bytes: &[u8]) {
    let reading = telemetry::metrics::read(&String::from_utf8_lossy(bytes));
    let stored = serde_json::to_string(&reading).unwrap();
    assert_eq!(reading, serde_json::from_str(&stored).unwrap());
}

/// Checks that the bytes after a GGUF header do not change how it is parsed.
pub fn gguf(bytes: &[u8]) {
    if let Ok(header) = gguf::parse(&mut &*bytes) {
        assert_eq!(gguf::parse(&mut &*[bytes, b"weights"].concat()).unwrap(), header);
    }
}

/// Reads each line as a limit, and checks that an error names the flag and gives help.
pub fn limits(bytes: &[u8]) {
    let settings = "prompts.builtin = true\ndeadline = '1s'\nphase = [{ name = 'after', burst = 1 }]\n\
                    class = [{ name = 'chat', share = '100%' }]";
    let text = String::from_utf8_lossy(bytes);
    let written: Vec<_> =
        text.lines().map(|line| (line.to_owned(), Origin::flag("--limit"))).collect();
    if let Err(error) = Limit::read_all(&written, &workload(settings, Path::new("")).unwrap()) {
        let words = error.to_string();
        assert!(words.starts_with("--limit") && words.contains("help:"), "{words}");
    }
}

/// Reads the bytes as a prompt file and as a trace. `check` and `run` must read them alike, and an
/// error must name the file.
pub fn prompts(bytes: &[u8]) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("given"), bytes).unwrap();
    let with = |keys| format!("prompts = {{ file = 'given'{keys} }}\nphase = [{{ burst = 1 }}]");
    let further = ["", ", own_fields = ['model', 'max_tokens', 'images']", ", endpoint = 'rerank'"];
    for settings in
        &[&further.map(with)[..], &["phase = [{ trace = 'given' }]".to_owned()]].concat()
    {
        let [loaded, surveyed] = [Job::load, Job::survey].map(|read| {
            let job = read(String::new(), workload(settings, folder.path()).unwrap());
            job.map(|job| (job.prompts.count(), job.prompts.sha256.clone()))
                .map_err(|error| error.to_string())
        });
        assert_eq!(loaded, surveyed);
        if let Err(words) = &loaded {
            assert!(words.contains("given") || words.contains("w.toml"), "{loaded:?}");
        }
    }
}

fn workload(settings: &str, folder: &Path) -> Result<Workload> {
    let text = format!("server.url = 'http://127.0.0.1:1'\n{settings}");
    Workload::read(Node::from_toml(&text, &folder.join("w.toml"))?)
}
