//! The HTML page of a history: each figure over time, with its shifts.

use maud::{Markup, html};

use super::chart::{Chart, Scale, dots, framed, line};
use super::parts;
use crate::analysis::{Figure, Unit};
use crate::history::{Entry, History, Shift};
use crate::render::history::{
    figures_of, marks, next_step, runs_of, shifts, show, table, unreadable,
};
use crate::render::mark;
use crate::units::{figure, time_ms};

pub fn history(history: &History) -> String {
    let is_simulated = history.runs.iter().any(|entry| entry.simulated);
    let body = html! {
        header {
            p.quiet { b { "stormgauge" } " · history" @if is_simulated { " " mark { "Holds simulated runs" } } }
            (parts::verdict(&history.verdict))
        }
        @if let Some(step) = next_step(history) { (parts::next_step(&step)) }
        (parts::facts(&unreadable(history)))
        @for series in history.series() {
            (parts::section(&format!("Runs of {series}"), &html! {
                (parts::facts(&[shifts(history, &series), marks(history, &series)].concat()))
                (charts(history, &series))
                (parts::folded("Every run and figure", &parts::table(&table(history, &series, [usize::MAX; 2]))))
            }))
        }
    };
    parts::page(&format!("history{}", mark(is_simulated)), &body)
}

fn charts(history: &History, series: &str) -> Markup {
    let runs = runs_of(history, series);
    let width = 1.0 / runs.len() as f64;
    let across =
        |place: usize| (runs.partition_point(|&(own, _)| own < place) as f64 + 0.5) * width;
    let date = |(_, entry): &(usize, &Entry)| entry.started_at.format("%Y-%m-%d").to_string();
    let chart = |&(name, label): &(&str, &str)| {
        let known = || {
            runs.iter()
                .filter_map(|&(place, entry)| Some((place, entry, entry.figures.get(name)?.0)))
        };
        // A run that is left out must not flatten the others.
        let peak = known()
            .filter(|(_, entry, value)| entry.used && value.is_finite())
            .map(|one| one.2)
            .fold(0.0, f64::max);
        let unit = Figure::named(name).map(Figure::unit);
        let up = Scale::linear(if unit == Some(Unit::Percent) { 100.0 } else { peak });
        let height =
            |value| Some(up.height(value)).filter(|&height| height <= 1.0).unwrap_or(f64::INFINITY);
        let with = |used| {
            known()
                .filter(move |one| one.1.used == used)
                .map(|(place, _, value)| (across(place), height(value)))
        };
        let own: Vec<&Shift> = history
            .changes
            .iter()
            .filter(|shift| shift.series == series && shift.figure == name)
            .collect();
        let steps = own.iter().flat_map(|shift| {
            [shift.before, shift.after]
                .map(|level| (across(shift.place) - width / 2.0, up.height(level)))
        });
        let start = own.first().map(|first| (0.0, up.height(first.before)));
        let end = own.last().map(|last| (1.0, up.height(last.after)));
        let reading = |(place, entry, value): (usize, &Entry, f64)| {
            (
                across(place) - width / 2.0,
                across(place) + width / 2.0,
                format!("{}: {}", entry.run, show(name, value)),
            )
        };
        let chart = Chart {
            description: format!("{label}, run by run"),
            lines: vec![
                dots("c7 dot", with(true)),
                dots("bad dot faint", with(false)),
                line("c0", start.into_iter().chain(steps).chain(end)),
            ],
            x_ticks: [(0.0, runs.first()), (1.0, runs.last())]
                .into_iter()
                .filter_map(|(x, run)| Some((x, date(run?))))
                .collect(),
            y_ticks: up.ticks(match unit {
                Some(Unit::Ms) => time_ms,
                Some(Unit::Percent) => |share| format!("{share}%"),
                _ => figure,
            }),
            readings: known().map(reading).collect(),
            ..Chart::default()
        };
        html! { div { p.arm { (label) @if unit == Some(Unit::Mib) { ", MiB" } } (chart.draw()) } }
    };
    let figures = figures_of(history, series);
    let content =
        html! { @for pair in figures.chunks(2) { div.arms { @for one in pair { (chart(one)) } } } };
    let keys =
        [("c7 dot", "a run"), ("bad dot faint", "left out"), ("c0", "the levels around a shift")];
    framed("Each figure, run by run; × is unanswered or off the scale", &keys, &content)
}
