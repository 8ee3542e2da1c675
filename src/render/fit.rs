//! A fitted server profile, as blocks for the terminal and as a TOML file.

use super::page::{Block, Grid};
use crate::config::toml_text;
use crate::console;
use crate::fit::{Fit, Miss};
use crate::units::{figure, time_ms};

pub fn blocks(fit: &Fit) -> Vec<Block> {
    let head = [
        "",
        "measured\nmean",
        "predicted\nmean",
        "error of\nthe mean",
        "median\nerror",
        "p90\nerror",
    ];
    let row = |miss: &Miss| {
        vec![
            miss.figure.replace("ttft", "TTFT").replace("e2e", "end to end"),
            time_ms(miss.measured_mean_ms),
            time_ms(miss.predicted_mean_ms),
            format!("{:+.1}%", miss.bias() * 100.0),
            format!("{}%", figure(miss.median_error_pct)),
            format!("{}%", figure(miss.p90_error_pct)),
        ]
    };
    let title = "How well the simulated server predicts requests that it was not fitted to";
    vec![
        Block::Verdict(fit.verdict.clone()),
        Block::Table(Grid::new(title, &head, fit.errors.iter().map(row).collect())),
        Block::Drawing(settings(fit)),
    ]
}

pub fn file(fit: &Fit) -> String {
    let warnings = fit.warnings.iter().map(|warning| format!("Note: {}.", warning.message));
    let opening = format!("A simulated server, for --simulate. {}", fit.verdict);
    let comment = |words: String| console::wrapped(&words, "# ", "# ") + "\n";
    let comments: String = [opening].into_iter().chain(warnings).map(comment).collect();
    format!("{comments}\n{}", settings(fit))
}

fn settings(fit: &Fit) -> String {
    let mut settings = fit.settings();
    let fitted = settings["fitted"].take();
    format!("{}\n[fitted]\n{}", toml_text::lines(&settings), toml_text::lines(&fitted))
}
