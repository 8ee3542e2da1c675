//! Reads the requests of a run that can be replayed, because the server's work on them is known in
//! full.

use std::collections::{BTreeMap, HashSet};

use crate::config::{Load, PromptSource, Synthetic};
use crate::error::Result;
use crate::record::{ExecutionRecord, Run, RunEvent};
use crate::terms::{CacheState, Outcome, Repeat};
use crate::units::seconds;

/// Every fourth stretch of this many requests is held out, or of fewer in a small run. Single
/// requests would not do, as those that share a batch share its time.
const STRETCH: usize = 20;
/// The fit makes thousands of replays, so the phases share about this many requests.
const MOST_REQUESTS: usize = 2000;
const FEWEST_OF_A_PHASE: usize = 100;
/// A closed loop is replayed for at least this many rounds of its workers.
const FEWEST_ROUNDS: u64 = 4;
/// This length is beyond any model's context, and keeps a damaged record from being replayed for
/// ever.
const LONGEST: u64 = 1 << 20;

pub struct Requests {
    /// Each repeat lists its requests in the order of sending, and starts with an idle server.
    pub repeats: Vec<Vec<Request>>,
    /// Only the first requests are fitted to, and nothing at all is learnt from the others' times.
    holds_out_the_end: bool,
}

pub struct Request {
    execution: u64,
    pub sent_s: f64,
    pub ended_s: f64,
    pub times: Times,
    /// This is the server's own time for the prompt and the answer, if the server reports it.
    pub served_s: Option<f64>,
    pub prompt_tokens: u64,
    pub cached_tokens: Option<u64>,
    pub output_tokens: u64,
    /// This is our estimate, unless the prompt was made up to a count of tokens or is a later turn.
    pub estimated_tokens: Option<u64>,
    pub stopped_short: bool,
    /// The request was sent because another had ended, and not by the clock.
    pub is_closed_loop: bool,
    pub phase: usize,
    role: Role,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Fitted,
    HeldOut,
    /// The request shared the server with work of unknown size, so its times are not used.
    Disturbed,
    /// The request was imported with its lengths, but without its times.
    Untimed,
}

/// These times count from when the request was sent.
#[derive(Clone, Copy, Default)]
pub struct Times {
    /// This is `None` unless the answer is streamed.
    pub first_token_s: Option<f64>,
    pub end_s: f64,
    /// This is true if the answer has a second token.
    pub decodes: bool,
}

/// The requests of one repeat, and the spans in which the server also did work that is not replayed.
#[derive(Default)]
struct Found {
    requests: Vec<Request>,
    gaps_s: Vec<(f64, f64)>,
}

impl Times {
    pub fn decode_s(&self) -> Option<f64> {
        Some(self.end_s - self.first_token_s?).filter(|&time| self.decodes && time > 0.0)
    }
}

impl Requests {
    /// With `first`, so many requests are fitted to, and all later ones are held out.
    pub fn read(run: &Run, first: Option<usize>) -> Result<Self> {
        let mut later_turns = HashSet::new();
        run.calls(|call| {
            later_turns.extend(
                (call.context.turn > Some(1)).then_some((call.place.repeat, call.place.call)),
            );
            Ok(())
        })?;
        let mut found: BTreeMap<Repeat, Found> = BTreeMap::new();
        run.events(|event| {
            // Nothing that follows a fault is replayed, as its times are not the server's own.
            if let RunEvent::Fault { repeat, record } = event
                && repeat.state == CacheState::Warm
            {
                found
                    .entry(repeat)
                    .or_default()
                    .gaps_s
                    .push((seconds(record.from_us), f64::INFINITY));
            }
            Ok(())
        })?;
        run.executions(|execution| {
            let (place, seen) = (&execution.place, &execution.observed);
            let (phase, class) = run.phase_and_class(place)?;
            if place.repeat.state == CacheState::Cold || execution.outcome == Outcome::Refused {
                return Ok(());
            }
            let Found { requests, gaps_s } = found.entry(place.repeat).or_default();
            let is_later_turn = later_turns.contains(&(place.repeat, place.call));
            // Nobody saw how long the server went on with a request that we gave up.
            let is_given_up = matches!(execution.outcome, Outcome::TimedOut | Outcome::Unfinished);
            let goes_on = is_given_up && run.header.has_own_load();
            match Request::of(run, &execution, phase, class, is_later_turn) {
                Some(request) => requests.push(request),
                // A bad request is turned away before it costs anything.
                None if matches!(seen.status, Some(400..500)) => {}
                None if goes_on => gaps_s.push((seconds(seen.sent_us), f64::INFINITY)),
                None => gaps_s.push((seconds(seen.sent_us), seconds(seen.ended_us))),
            }
            Ok(())
        })?;

        let (mut repeats, mut taken) = (Vec::new(), 0);
        for repeat in found.into_values() {
            if taken < MOST_REQUESTS {
                repeats.push(repeat.thinned(run));
                taken += repeats.last().map_or(0, Vec::len);
            }
        }
        let scored: Vec<_> = repeats.iter_mut().flatten().filter(|one| one.is_fitted()).collect();
        let stretch = if scored.len() < 5 * STRETCH { scored.len().div_ceil(8) } else { STRETCH };
        for (index, request) in scored.into_iter().enumerate() {
            if first.map_or(index / stretch % 4 == 2, |first| index >= first) {
                request.role = Role::HeldOut;
            }
        }
        Ok(Self { repeats, holds_out_the_end: first.is_some() })
    }

    pub fn all(&self) -> impl Iterator<Item = &Request> + Clone {
        self.repeats.iter().flatten()
    }

    pub fn fitted(&self) -> impl Iterator<Item = &Request> + Clone {
        self.all().filter(|request| request.is_fitted())
    }

    pub fn held_out(&self) -> impl Iterator<Item = &Request> {
        self.all().filter(|request| request.is_held_out())
    }

    /// Yields the requests whose times may show how much the server held at once.
    pub fn timed(&self) -> impl Iterator<Item = &Request> + Clone {
        let is_hidden = |one: &Request| self.holds_out_the_end && one.is_held_out();
        self.all().filter(move |one| one.role != Role::Untimed && !is_hidden(one))
    }
}

impl Found {
    /// Keeps the first requests of each phase, and marks those that other work may have slowed.
    fn thinned(self, run: &Run) -> Vec<Request> {
        let Self { mut requests, mut gaps_s } = self;
        // The records are in the order of ending, which must not settle a tie.
        requests.sort_by(|a, b| a.sent_s.total_cmp(&b.sent_s).then(a.execution.cmp(&b.execution)));
        let phases = &run.workload.phases;
        let share = (MOST_REQUESTS / phases.len()).max(FEWEST_OF_A_PHASE) as u64;
        let workers = phases.iter().map(|phase| phase.concurrency.unwrap_or(0));
        let mut room: Vec<_> = workers.map(|workers| share.max(workers * FEWEST_ROUNDS)).collect();
        let given_up = gaps_s.iter().filter(|(_, end_s)| end_s.is_infinite());
        let known_until_s = given_up.fold(f64::INFINITY, |earliest, gap| earliest.min(gap.0));
        requests.retain(|request| {
            let is_kept = room[request.phase] > 0 && request.sent_s < known_until_s;
            room[request.phase] -= u64::from(is_kept);
            gaps_s.extend((!is_kept).then_some((request.sent_s, request.ended_s)));
            is_kept
        });

        gaps_s.sort_by(|a, b| a.0.total_cmp(&b.0));
        (1..gaps_s.len()).for_each(|next| gaps_s[next].1 = gaps_s[next].1.max(gaps_s[next - 1].1));
        for request in requests.iter_mut().filter(|request| request.is_fitted()) {
            let begun = gaps_s.partition_point(|&(start_s, _)| start_s < request.ended_s);
            if gaps_s[..begun].last().is_some_and(|&(_, end_s)| end_s > request.sent_s) {
                request.role = Role::Disturbed;
            }
        }
        requests
    }
}

impl Request {
    fn of(
        run: &Run,
        execution: &ExecutionRecord,
        place: usize,
        class: usize,
        is_later_turn: bool,
    ) -> Option<Self> {
        let (seen, phase) = (&execution.observed, &run.workload.phases[place]);
        let (class, is_imported) = (&run.workload.classes[class], run.header.imported.is_some());
        let since_sent = |at_us: u64| seconds(at_us.saturating_sub(seen.sent_us).max(1));
        let is_made_up = is_imported
            || phase.trace.is_some()
            || matches!(class.prompts, PromptSource::Synthetic(Synthetic::Tokens(_)));
        let plausible = |tokens: Option<u64>| Some(tokens.filter(|&all| all <= LONGEST)?.max(1));
        let (role, output_tokens) = match execution.outcome {
            outcome if outcome.is_answer() => (Role::Fitted, plausible(seen.output_tokens)?),
            Outcome::Unfinished if is_imported => (Role::Untimed, plausible(execution.max_tokens)?),
            _ => return None,
        };
        let end_s = since_sent(seen.ended_us);
        let first_token_s = seen.first_token_us.filter(|_| seen.streamed).map(since_sent);
        let served_us = seen.server_prefill_us.zip(seen.server_decode_us);
        Some(Self {
            execution: execution.execution,
            sent_s: seconds(seen.sent_us),
            ended_s: seconds(seen.ended_us.max(seen.sent_us.saturating_add(1))),
            times: Times { first_token_s, end_s, decodes: output_tokens > 1 },
            served_s: served_us.map(|(prefill, decode)| seconds(prefill) + seconds(decode)),
            prompt_tokens: plausible(seen.prompt_tokens)?,
            cached_tokens: seen.cached_tokens,
            output_tokens,
            estimated_tokens: (!is_made_up && !is_later_turn)
                .then_some(execution.estimated_prompt_tokens),
            stopped_short: output_tokens < execution.max_tokens.unwrap_or(class.max_tokens),
            is_closed_loop: phase.load == Load::Closed,
            phase: place,
            role,
        })
    }

    pub fn is_fitted(&self) -> bool {
        self.role == Role::Fitted
    }

    pub fn is_held_out(&self) -> bool {
        self.role == Role::HeldOut
    }

    pub fn computed_tokens(&self) -> u64 {
        self.prompt_tokens.saturating_sub(self.cached_tokens.unwrap_or(0)).max(1)
    }
}
