//! Reads from a run's times how much the server held at once.

use super::requests::{Request, Requests};
use crate::error::Result;
use crate::record::{Reading, Run};

pub struct Peaks {
    /// The most requests that were open together.
    pub open: u64,
    /// The most requests that ran together are at least the first of these, and at most the second.
    pub running: [u64; 2],
    /// The most that the server's own gauge showed to run.
    pub gauged: u64,
    /// About the most tokens that running requests held.
    pub held_tokens: u64,
}

impl Peaks {
    pub fn of(run: &Run, requests: &Requests) -> Result<Self> {
        let mut gauged = 0;
        run.samples(|sample| {
            if let Reading::Server(reading) = sample.reading {
                gauged = gauged.max(reading.running.unwrap_or(0.0) as u64);
            }
            Ok(())
        })?;
        let open = overlapping(requests, |request| Some(request.times.end_s), 0.0);
        // The spans are trimmed, so that a late end does not overlap the start of the request that
        // took its slot. Trimming too much hides some that did run together.
        let served = |request: &Request| request.served_s.or(request.times.decode_s());
        let seen = [0.1, 0.01].map(|trimmed| overlapping(requests, served, trimmed));
        let mut running = seen.map(|seen| seen.max(gauged).min(open));
        // Requests with no times may have run beside the others.
        if running[0] > 0 && requests.timed().count() < requests.all().count() {
            running[1] = running[1].max(requests.all().count() as u64);
        }
        Ok(Self { open, running, gauged: gauged.min(open), held_tokens: held_tokens(requests) })
    }
}

/// Returns the most spans that overlap, where each span lasts until its request's end.
fn overlapping(requests: &Requests, span_s: fn(&Request) -> Option<f64>, trimmed: f64) -> u64 {
    let edges = |request: &Request| {
        let (span_s, end_s) = (span_s(request)?, request.ended_s);
        Some([(end_s - span_s * (1.0 - trimmed), 1), (end_s - span_s * trimmed - 1e-6, -1)])
    };
    let mut edges: Vec<(f64, i64)> = requests.timed().filter_map(edges).flatten().collect();
    edges.sort_by(|a, b| a.0.total_cmp(&b.0));
    let open = edges.iter().scan(0, |open, (_, change)| {
        *open += change;
        Some(*open)
    });
    open.fold(0, i64::max).unsigned_abs()
}

/// Looks at the moment of each first token, and takes every answer to grow evenly.
fn held_tokens(requests: &Requests) -> u64 {
    let began_s = |one: &Request| one.sent_s + one.times.first_token_s.unwrap_or(0.0);
    let held_at = |at_s: f64| {
        let running = requests.timed().filter(|one| (began_s(one)..=one.ended_s).contains(&at_s));
        let held = |one: &Request| {
            let done = (at_s - began_s(one)) / (one.ended_s - began_s(one)).max(1e-6);
            one.computed_tokens() + (one.output_tokens as f64 * done) as u64
        };
        running.map(held).sum()
    };
    requests.timed().map(|one| held_at(began_s(one))).max().unwrap_or(0)
}
