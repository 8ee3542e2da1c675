//! Numbers as people read them, and times as records store them.

use std::time::Duration;

/// A time is counted from the start of the run, on a monotonic clock that is real or virtual.
pub type Time = Duration;

pub fn micros(time: Duration) -> u64 {
    u64::try_from(time.as_micros()).unwrap_or(u64::MAX)
}

pub fn millis(micros: u64) -> f64 {
    micros as f64 / 1e3
}

pub fn seconds(micros: u64) -> f64 {
    micros as f64 / 1e6
}

/// Formats a number with about three significant digits, and never with an exponent.
pub fn figure(value: f64) -> String {
    match value.abs() {
        0.0 => "0".to_owned(),
        size if size >= 99.95 => {
            format!("{}{}", if value < 0.0 { "-" } else { "" }, count(size.round() as u64))
        }
        size if size >= 9.995 => format!("{value:.1}"),
        size if size >= 0.0995 => format!("{value:.2}"),
        _ => format!("{value:.3}"),
    }
}

pub fn time_ms(ms: f64) -> String {
    match ms {
        0.0 => "0".to_owned(),
        ms if ms < 9.95 => format!("{ms:.1} ms"),
        ms if ms < 999.5 => format!("{ms:.0} ms"),
        ms => format!("{} s", figure(ms / 1e3)),
    }
}

pub fn time(duration: Duration) -> String {
    time_ms(duration.as_secs_f64() * 1e3)
}

/// Gives a length of time in words, to the precision that a person plans by.
pub fn about(duration: Duration) -> String {
    match duration.as_secs_f64() {
        0.0 => "0 seconds".to_owned(),
        seconds if seconds < 1.0 => time(duration),
        seconds if seconds < 99.5 => counted(seconds.round() as u64, "second"),
        seconds if seconds < 99.5 * 60.0 => counted((seconds / 60.0).round() as u64, "minute"),
        seconds => format!("{:.1} hours", seconds / 3600.0),
    }
}

/// Does the same for an upper bound, which is rounded up so that it still holds.
pub fn at_most(seconds: f64) -> String {
    let unit = match seconds {
        ..=99.0 => 1.0,
        ..=5940.0 => 60.0,
        _ => 360.0,
    };
    about(Duration::from_secs_f64((seconds / unit).ceil() * unit))
}

/// Gives a setting in words and without rounding, because a result holds only for that very value.
pub fn exactly(seconds: f64) -> String {
    match seconds {
        100.0.. if seconds % 60.0 == 0.0 => counted(seconds as u64 / 60, "minute"),
        _ if seconds.fract() == 0.0 => counted(seconds as u64, "second"),
        _ => format!("{} seconds", significant(seconds, 9)),
    }
}

/// Formats a limit that is a multiple, such as the height of a surge. It is rounded down, so that it
/// never seems safer than it is.
pub fn times(multiple: f64) -> String {
    ((multiple * 10.0 + 1e-9).floor() / 10.0).to_string()
}

/// Does the same for a limit that is a number of seconds.
pub fn lasting(seconds: f64) -> String {
    match seconds {
        ..10.0 => format!("{} seconds", times(seconds)),
        ..600.0 => counted(seconds as u64, "second"),
        ..6000.0 => counted((seconds / 60.0) as u64, "minute"),
        _ => format!("{} hours", times(seconds / 3600.0)),
    }
}

/// Rounds to so many significant digits, so that a value that is used can be printed exactly.
pub fn significant(value: f64, digits: usize) -> f64 {
    format!("{value:.*e}", digits - 1).parse().unwrap_or(value)
}

/// Rounds a positive number up to two significant digits.
pub fn round_up(value: f64) -> f64 {
    let unit = 10f64.powf(value.log10().floor() - 1.0);
    // Rounding again undoes the error of multiplying by a tenth.
    significant((value / unit - 1e-9).ceil() * unit, 2)
}

pub fn count(number: u64) -> String {
    let digits = number.to_string();
    let mut grouped = String::new();
    for (index, digit) in digits.chars().enumerate() {
        if index > 0 && (digits.len() - index).is_multiple_of(3) {
            grouped.push(',');
        }
        grouped.push(digit);
    }
    grouped
}

pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

/// Formats a percentage, rounded down so that only all shows as 100%. Only none shows as 0%.
pub fn share(part: u64, whole: u64) -> String {
    if whole == 0 {
        return "-".to_owned();
    }
    match u128::from(part) * 1000 / u128::from(whole) {
        0 if part > 0 => "<0.1%".to_owned(),
        tenths if tenths.is_multiple_of(10) => format!("{}%", tenths / 10),
        tenths => format!("{}.{}%", tenths / 10, tenths % 10),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_negative_figure_keeps_its_sign_and_size() {
        assert_eq!(
            [-1234.5, -99.96, -12.34, 1234.4].map(figure),
            ["-1,235", "-100", "-12.3", "1,234"]
        );
    }

    #[test]
    fn a_number_is_rounded_up_to_two_digits_and_a_round_one_stays() {
        assert_eq!(
            [0.00123, 0.3, 0.991, 1080.0, 1100.0].map(round_up),
            [0.0013, 0.3, 1.0, 1100.0, 1100.0]
        );
    }

    #[test]
    fn an_upper_bound_is_never_rounded_down() {
        let shown = [0.2, 98.1, 99.2, 121.0, 5941.0].map(at_most);
        assert_eq!(shown, ["1 second", "99 seconds", "2 minutes", "3 minutes", "1.7 hours"]);
    }

    #[test]
    fn a_setting_is_not_rounded() {
        let shown = [1.0, 1.14, 60.0, 120.0, 140.0].map(exactly);
        assert_eq!(shown, ["1 second", "1.14 seconds", "60 seconds", "2 minutes", "140 seconds"]);
    }

    #[test]
    fn a_share_never_rounds_a_failure_away() {
        assert_eq!(share(99_999, 100_000), "99.9%");
        assert_eq!(share(1, 100_000), "<0.1%");
        assert_eq!([share(7, 7), share(0, 7), share(0, 0)], ["100%", "0%", "-"]);
    }

    #[test]
    fn times_keep_their_size_at_the_edges_of_a_unit() {
        let shown = [0.44, 9.96, 999.4, 999.6, 12_340.0, 1_234_000.0].map(time_ms);
        assert_eq!(shown, ["0.4 ms", "10 ms", "999 ms", "1.00 s", "12.3 s", "1,234 s"]);
    }
}
