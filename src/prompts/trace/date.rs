//! Dates with a time of day, in the spellings of logs and spreadsheets.

use chrono::{Datelike, NaiveDate};

pub const DAY_US: i64 = 86_400_000_000;

const UNAMBIGUOUS: [&str; 9] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%Y",
    "%d %B %Y",
    "%d-%B-%Y",
    "%d/%B/%Y",
    "%B %d, %Y",
    "%B %d %Y",
];
const DAY_OR_MONTH_FIRST: [[&str; 2]; 2] = [["%d/%m/%Y", "%m/%d/%Y"], ["%d-%m-%Y", "%m-%d-%Y"]];

pub struct Moment<'a> {
    /// Empty if there is only a time of day.
    pub date: &'a str,
    /// From that date's midnight, in UTC where a zone is given.
    pub time_us: i64,
    pub has_zone: bool,
}

/// The day's number if the day comes first, and if the month does.
pub fn days(date: &str) -> [Option<i64>; 2] {
    let read = |format: &str| {
        // chrono's %Y would take the 16 of 16.11.23 for a year.
        let in_full = NaiveDate::parse_from_str(date, format).ok().filter(|day| day.year() >= 1900);
        let short = || {
            NaiveDate::parse_from_str(date, &(format.strip_suffix("%Y")?.to_owned() + "%y")).ok()
        };
        let day = in_full.or_else(short).filter(|day| day.year() < 10_000)?;
        Some(i64::from(day.num_days_from_ce()))
    };
    if date.is_empty() {
        return [Some(0); 2];
    }
    if let Some(day) = UNAMBIGUOUS.into_iter().find_map(read) {
        return [Some(day); 2];
    }
    let mut readings = DAY_OR_MONTH_FIRST.into_iter().map(|formats| formats.map(read));
    readings.find(|days| *days != [None; 2]).unwrap_or_default()
}

/// It must have seconds: a spreadsheet that has dropped them would make a burst of each minute.
pub fn moment(text: &str) -> Option<Moment<'_>> {
    let (before, rest) = text.split_once(':')?;
    let date = before.trim_end_matches(|symbol: char| symbol.is_ascii_digit());
    let (minutes, rest) = rest.split_once(':')?;
    let is_seconds = |symbol: char| symbol.is_ascii_digit() || matches!(symbol, '.' | ',');
    let (seconds, rest) =
        rest.split_at(rest.find(|symbol| !is_seconds(symbol)).unwrap_or(rest.len()));
    let seconds = seconds.replace(',', ".").parse().ok().filter(|seconds: &f64| *seconds < 61.0)?;
    let (hours, rest) = (under(24, &before[date.len()..])?, rest.trim().to_ascii_uppercase());
    let (hours, zone) = match (rest.strip_prefix("AM"), rest.strip_prefix("PM")) {
        (Some(zone), _) => (hours % 12, zone),
        (_, Some(zone)) => (hours % 12 + 12, zone),
        _ => (hours, rest.as_str()),
    };
    let minutes = hours * 60 + under(60, minutes)? - zone_minutes(zone.trim())?;
    Some(Moment {
        date: date.trim_end_matches(['T', ' ', ',', '_']),
        time_us: minutes * 60_000_000 + (seconds * 1e6).round() as i64,
        has_zone: !zone.is_empty(),
    })
}

fn zone_minutes(zone: &str) -> Option<i64> {
    let offset =
        ["Z", "UTC", "GMT"].iter().find_map(|name| zone.strip_prefix(name)).unwrap_or(zone);
    if offset.is_empty() {
        return Some(0);
    }
    let (sign, digits) =
        offset.split_at_checked(1).filter(|(sign, _)| matches!(*sign, "+" | "-"))?;
    let (hours, minutes) = digits.split_once(':').or(digits.split_at_checked(2))?;
    let minutes = under(24, hours)? * 60 + if minutes.is_empty() { 0 } else { under(60, minutes)? };
    Some(if sign == "-" { -minutes } else { minutes })
}

fn under(limit: u8, digits: &str) -> Option<i64> {
    digits.parse().ok().filter(|&number: &u8| number < limit).map(i64::from)
}
