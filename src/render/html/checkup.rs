//! The HTML page of a checkup: its answer, and links to the pages of its parts.

use std::path::Path;

use maud::html;

use super::parts::{self, block};
use crate::checkup::Checkup;
use crate::record::REPORT;
use crate::render::checkup::details;
use crate::render::mark;

/// These are the folders that a checkup may have, in the order in which it makes them.
const PARTS: [(&str, &str); 11] = [
    ("speed", "One call at a time, cold and warm"),
    ("calm", "The run that the simulation was fitted to"),
    ("overload", "The overload that tested the fit"),
    ("overload-simulated", "The same overload, simulated"),
    ("users", "Latency against load, simulated"),
    ("surge", "The chance of recovery from each surge, simulated"),
    ("stall", "The chance of recovery from each stall, simulated"),
    ("cure", "The policies that were tried, simulated"),
    ("cure-other", "The change under the other trigger, a stall or a surge, simulated"),
    ("real-cure", "A storm on the server itself, with the change"),
    ("real-clients", "A storm on the server itself, with your clients"),
];

pub fn checkup(found: &Checkup, folder: &Path) -> String {
    let cautions: Vec<_> = found.warnings.iter().map(|warning| warning.message.clone()).collect();
    let scale = found.tipping_point.time_scale.filter(|&scale| scale < 1.0);
    let links = html! {
        @if let Some(scale) = scale {
            p { "The pages of the storms show shortened times, which are " (scale) " times those above." }
        }
        ul {
            @for (name, title) in PARTS.iter().filter(|(name, _)| folder.join(name).join(REPORT).exists()) {
                li { a href={ (name) "/" (REPORT) } { (title) } }
            }
        }
    };
    let body = html! {
        header {
            p.quiet { b { "stormgauge" } " · checkup" }
            (parts::verdict(&found.verdict))
        }
        @for part in details(found) { (block(&part)) }
        (parts::cautions(&cautions))
        (parts::section("The runs and searches behind this", &links))
    };
    parts::page(&format!("checkup{}", mark(found.simulated)), &body)
}
