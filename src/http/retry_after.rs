//! A server's hint of when to try again.

use std::time::{Duration, SystemTime};

use reqwest::header::{HeaderMap, RETRY_AFTER};

use crate::terms::Hint;

/// This cap is longer than any run waits, and short enough to add to a clock without overflow.
const LONGEST_HINT: Duration = Duration::from_secs(30 * 24 * 3600);

pub fn add_retry_after(headers: &mut HeaderMap, wait: Duration) {
    // Whole seconds are all that some clients read.
    headers.insert(RETRY_AFTER, (wait.as_secs_f64().ceil() as u64).into());
    headers.insert("retry-after-ms", (wait.as_millis() as u64).into());
}

pub fn hint(headers: &HeaderMap, now: SystemTime) -> Hint {
    let should_retry =
        headers.get("x-should-retry").and_then(|value| value.to_str().ok()?.parse().ok());
    Hint { retry_after: parse(headers, now), should_retry }
}

fn parse(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = |name| Some(headers.get(name)?.to_str().ok()?.trim());
    let span = |name, per_second: f64| {
        let number = text(name)?.parse::<f64>().ok().filter(|number| *number >= 0.0)?;
        Some(Duration::from_secs_f64((number / per_second).min(LONGEST_HINT.as_secs_f64())))
    };
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    span("retry-after-ms", 1e3).or_else(|| span("retry-after", 1.0)).or_else(|| {
        // The date is compared with the server's own `Date` header if there is one, as our clock
        // may differ.
        let wait = date("retry-after")?.duration_since(date("date").unwrap_or(now));
        Some(wait.unwrap_or_default().min(LONGEST_HINT))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hint(pairs: &[(&'static str, &str)]) -> Option<f64> {
        let headers =
            pairs.iter().map(|&(name, value)| (name.try_into().unwrap(), value.parse().unwrap()));
        let now = httpdate::parse_http_date("Sun, 06 Nov 1994 08:49:30 GMT").unwrap();
        parse(&headers.collect(), now).map(|wait| wait.as_secs_f64())
    }

    #[test]
    fn seconds_milliseconds_and_all_three_date_forms_are_understood() {
        assert_eq!(hint(&[("retry-after", "120")]), Some(120.0));
        assert_eq!(hint(&[("retry-after", "1.5")]), Some(1.5));
        assert_eq!(hint(&[("retry-after", "9"), ("retry-after-ms", "250")]), Some(0.25));
        for date in [
            "Sun, 06 Nov 1994 08:49:37 GMT",
            "Sunday, 06-Nov-94 08:49:37 GMT",
            "Sun Nov  6 08:49:37 1994",
        ] {
            assert_eq!(hint(&[("retry-after", date)]), Some(7.0), "{date}");
            assert_eq!(
                hint(&[("retry-after", date), ("date", "Sun, 06 Nov 1994 08:49:35 GMT")]),
                Some(2.0)
            );
        }
    }

    #[test]
    fn nonsense_is_no_hint_and_a_huge_hint_does_not_overflow() {
        for nonsense in ["soon", "-1", "NaN", ""] {
            assert_eq!(hint(&[("retry-after", nonsense)]), None, "{nonsense}");
        }
        assert_eq!(hint(&[("retry-after", "1e999")]), Some(LONGEST_HINT.as_secs_f64()));
    }
}
