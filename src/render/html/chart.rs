//! A line chart in SVG. Lines stretch with the page and text does not, so a phone can read it.

use maud::{Markup, html};

const HEIGHT: f64 = 112.0;
const TALL: f64 = 260.0;
/// This is the height of a row of text above the plot.
const ROW: f64 = 18.0;
const AXIS: f64 = 20.0;

pub type Place = (f64, f64);

/// All positions in a chart run from 0 to 1, left to right and bottom to top.
#[derive(Default)]
pub struct Chart {
    pub description: String,
    pub lines: Vec<Line>,
    pub x_ticks: Vec<(f64, String)>,
    pub y_ticks: Vec<(f64, String)>,
    pub bands: Vec<Band>,
    pub names: Vec<Name>,
    /// Each entry holds a start, an end, and the text shown on hovering between them.
    pub readings: Vec<(f64, f64, String)>,
    /// A chart that stands alone is drawn taller.
    pub is_tall: bool,
    /// The names of bands and the marks of values off the scale each get a row above the plot.
    pub has_second_row: bool,
}

pub struct Line {
    /// These CSS classes style the line.
    pub class: String,
    /// A height of `None` leaves a gap, and an infinite height is marked above the plot.
    pub points: Vec<(f64, Option<f64>)>,
}

#[derive(Clone)]
pub struct Band {
    pub from: f64,
    pub to: f64,
    /// This is the CSS class of its shading. A band with none has a line at its start.
    pub shade: Option<&'static str>,
}

/// The name of a band, centred above the plot.
pub struct Name {
    pub at: f64,
    pub text: String,
    pub is_bold: bool,
    pub needs_wide_chart: bool,
}

/// A scale turns values into positions from 0 to 1.
pub struct Scale {
    low: f64,
    high: f64,
    is_log: bool,
}

impl Scale {
    /// Makes a scale from zero to a round number that is at least `peak`.
    pub fn linear(peak: f64) -> Self {
        let peak = if peak > 0.0 { peak } else { 1.0 };
        let power = 10f64.powf(peak.log10().floor());
        let round = [1.0, 1.2, 1.6, 2.0, 3.0, 4.0, 5.0, 6.0, 8.0].map(|digit| digit * power);
        let high = round.into_iter().find(|&top| top >= peak).unwrap_or(10.0 * power);
        Self { low: 0.0, high, is_log: false }
    }

    /// Makes a log scale between the powers of ten that enclose the finite values. Latencies need
    /// one, because a storm multiplies them.
    pub fn log(values: impl Iterator<Item = f64>) -> Self {
        let powers: Vec<_> =
            values.filter(|value| value.is_finite()).map(|value| value.max(0.1).log10()).collect();
        let low = powers.iter().copied().reduce(f64::min).unwrap_or(0.0).floor();
        Self { low, high: powers.into_iter().fold(low + 1.0, f64::max).ceil(), is_log: true }
    }

    pub fn height(&self, value: f64) -> f64 {
        let value = if self.is_log { value.max(0.1).log10() } else { value };
        (value - self.low) / (self.high - self.low)
    }

    pub fn ticks(&self, show: fn(f64) -> String) -> Vec<(f64, String)> {
        let values: Vec<f64> = match self.is_log {
            true => {
                let gap = ((self.high - self.low) / 4.0).ceil() as usize;
                let powers = (self.low as i32..=self.high as i32).step_by(gap.max(1));
                powers.map(|power| 10f64.powi(power)).collect()
            }
            false => vec![0.0, self.high / 2.0, self.high],
        };
        values.into_iter().map(|value| (self.height(value), round(show(value)))).collect()
    }
}

/// Aligns a text so that it stays within the chart.
fn anchor(x: f64) -> &'static str {
    match x {
        ..0.02 => "start",
        _ if x > 0.97 => "end",
        _ => "middle",
    }
}

fn percent(position: f64) -> String {
    format!("{:.2}%", position * 100.0)
}

impl Line {
    /// Returns SVG path data for a box of 1000 by 1000. A point between two gaps becomes a dot.
    fn path(&self) -> String {
        let runs = self.points.split(|(_, height)| !height.is_some_and(f64::is_finite));
        let run = |points: &[(f64, Option<f64>)]| {
            let place = |&(x, height): &(f64, Option<f64>)| {
                format!("{:.0},{:.0}", x * 1e3, (1.0 - height.unwrap_or(0.0)) * 1e3)
            };
            format!("M{}h0", points.iter().map(place).collect::<Vec<_>>().join(" "))
        };
        runs.filter(|points| !points.is_empty()).map(run).collect()
    }
}

impl Chart {
    pub fn draw(&self) -> Markup {
        let plot = if self.is_tall { TALL } else { HEIGHT };
        let top = if self.has_second_row { 2.0 * ROW } else { ROW };
        let stagger = if self.has_second_row { 0.0 } else { 5.0 };
        let y = |height: f64| format!("{:.1}", top + (1.0 - height) * plot);
        html! {
            div.plot { svg role="img" aria-label=(self.description) width="100%" height=(top + plot + AXIS) {
                @for band in &self.bands {
                    @if let Some(shade) = band.shade {
                        rect class=(shade) x=(percent(band.from)) width=(percent(band.to - band.from)) y="0" height=(top + plot) {}
                    } @else if band.from > 0.0 {
                        line.grid x1=(percent(band.from)) x2=(percent(band.from)) y1="0" y2=(y(0.0)) {}
                    }
                }
                @for name in &self.names {
                    text.named[name.is_bold].crowded[name.needs_wide_chart] x=(percent(name.at)) y="12" text-anchor="middle" { (name.text) }
                }
                @for (height, label) in &self.y_ticks {
                    line.grid x1="0" x2="100%" y1=(y(*height)) y2=(y(*height)) {}
                    text x="-6" y=(y(*height)) dy="4" text-anchor="end" { (label) }
                }
                @for (x, label) in &self.x_ticks {
                    line.tick x1=(percent(*x)) x2=(percent(*x)) y1=(y(0.0)) y2=(top + plot + 4.0) {}
                    text x=(percent(*x)) y=(top + plot + 16.0) text-anchor=(anchor(*x)) { (label) }
                }
                svg.lines y=(top) width="100%" height=(plot) viewBox="0 0 1000 1000" preserveAspectRatio="none" {
                    @for line in &self.lines { path class=(line.class) d=(line.path()) {} }
                }
                @for (row, line) in (0..).zip(&self.lines) {
                    @for (x, _) in line.points.iter().filter(|(_, height)| height.is_some_and(f64::is_infinite)) {
                        text class={ "off " (line.class) } x=(percent(*x)) y=(top - 3.0 - stagger * f64::from(row % 3)) text-anchor="middle" { "×" }
                    }
                }
                @for (from, to, words) in &self.readings {
                    rect.reading x=(percent(*from)) width=(percent(to - from)) height=(top + plot) { title { (words) } }
                }
            } }
        }
    }
}

/// Draws a legend from pairs of a CSS class and a name.
pub fn legend(entries: impl IntoIterator<Item = (String, String)>) -> Markup {
    html! { span.legend { @for (class, name) in entries {
        span { svg width="20" height="10" aria-hidden="true" { path class=(class) d="M1,5h18" {} } (name) }
    } } }
}

/// Drops the trailing zeros of a label's number, so that `1.50 s` becomes `1.5 s`.
pub fn round(label: String) -> String {
    let (number, unit) = label.split_at(label.find([' ', '%']).unwrap_or(label.len()));
    match number.contains('.') {
        true => format!("{}{unit}", number.trim_end_matches('0').trim_end_matches('.')),
        false => label,
    }
}

pub fn line(class: &str, places: impl IntoIterator<Item = Place>) -> Line {
    let points = places.into_iter().map(|(x, y)| (x, Some(y)));
    Line { class: class.to_owned(), points: points.collect() }
}

pub fn dots(class: &str, places: impl IntoIterator<Item = Place>) -> Line {
    let points = places.into_iter().flat_map(|(x, y)| [(x, Some(y)), (x, None)]);
    Line { class: class.to_owned(), points: points.collect() }
}

pub fn plot(
    description: String,
    lines: Vec<Line>,
    x_ticks: Vec<(f64, String)>,
    y_ticks: Vec<(f64, String)>,
) -> Markup {
    Chart { description, lines, x_ticks, y_ticks, is_tall: true, ..Chart::default() }.draw()
}

pub fn framed(title: &str, keys: &[(&str, &str)], content: &Markup) -> Markup {
    let keys = keys.iter().map(|&(class, name)| (class.to_owned(), name.to_owned()));
    html! { figure { figcaption { b { (title) } (legend(keys)) } (content) } }
}
