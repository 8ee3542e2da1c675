//! Finds the server under which the replay is most like the run.
//!
//! The plainest server is fitted first: one that is limited by its slots. A limit of the KV cache,
//! another batch size or a cost of the queue is then taken only if it explains clearly more.

use std::time::{Duration, Instant};

use super::minimise::minimise;
use super::misfit::Misfit;
use super::peaks::Peaks;
use super::requests::{Request, Requests};
use super::told::Told;
use super::unknown::{SHORTEST_STEP_S, Unknown};
use crate::console;
use crate::sim::{POOLS_KV_CACHE, ServerProfile};
use crate::terms::{Warning, WarningCode};
use crate::units::{count, counted};

/// With shorter contexts, or a narrower range of lengths, the cost of attention cannot be told from
/// the other costs.
const LONG_CONTEXT: u64 = 512;
const WIDE_RANGE: u64 = 2;
/// Each starting point puts this share of a quick request's time down to the batch, and the rest to
/// its tokens. A full server shows only the sum, so one search would barely change the split.
const STEP_SHARES: [f64; 3] = [0.1, 0.5, 0.9];
/// A further key must bring the misfit down to this share.
const CLEARLY_BETTER: f64 = 0.75;
/// A misfit of up to this many times another's is as good.
const AS_GOOD: f64 = 1.1;
/// A misfit this small is that of errors under 1%, which no further key should be spent on.
const NEGLIGIBLE: f64 = 2e-5;
/// The cost of a queue shows only with this many requests in it, and counts only from this slowness.
const DEEP_QUEUE: u64 = 20;
const NOTICEABLY_SLOWER: f64 = 1.1;
/// The speeds of an earlier search are moved this far at first, beside their full scatter.
const NEARBY: f64 = 0.3;
/// For each unknown, a search has as many generations as replay about this many requests and output
/// tokens. So a small run, whose replays are quick, is searched more thoroughly.
const REPLAYED_REQUESTS: usize = 3000;
const REPLAYED_TOKENS: u64 = 2_100_000;
const PROGRESS_GAP: Duration = Duration::from_secs(2);

struct Search<'a> {
    requests: &'a Requests,
    misfit: Misfit<'a>,
    last_progress: Instant,
}

struct Candidate {
    server: ServerProfile,
    unknowns: Vec<Unknown>,
    misfit: f64,
}

pub fn fit(
    told: Told,
    requests: &Requests,
    peaks: &Peaks,
    warnings: &mut Vec<Warning>,
) -> ServerProfile {
    let all = counted(requests.all().count() as u64, "request");
    console::progress(format_args!("Fitting the simulated server to {all}"));
    let mut search =
        Search { requests, misfit: Misfit::new(requests), last_progress: Instant::now() };
    let (starts, mut unknowns) = first_guesses(&told.server, requests, warnings);
    let speeds = unknowns.clone();
    let has_slot_range = told.sizes.slots.is_none() && peaks.running[0] < peaks.running[1];
    unknowns.extend(has_slot_range.then_some(Unknown::Slots(peaks.running)));
    let mut best = search.run("speeds", &starts, unknowns, &[], f64::INFINITY);

    let may_pool = told.server.kind.simulated().pools_kv_cache || !told.is_kind_known;
    let has_waited = peaks.open > peaks.running[0];
    if may_pool && has_waited && (told.sizes.kv_tokens.is_none() || told.sizes.slots.is_none()) {
        best = search.try_kv_limit(best, &speeds, &told, peaks);
    }
    if told.sizes.batch_tokens.is_none() {
        best = search.try_also(best, "batch size", Unknown::BatchTokens, 2048.0, |_| true);
    }
    best = search.try_round_slots(best);
    let queue = peaks.open.saturating_sub(peaks.running[0].max(told.sizes.slots.unwrap_or(0)));
    if queue >= DEEP_QUEUE {
        let is_felt =
            |server: &ServerProfile| server.slowness_with(queue as usize) >= NOTICEABLY_SLOWER;
        best = search.try_also(
            best,
            "cost of the queue",
            Unknown::QueueDoublesAt,
            queue as f64 * 25.0,
            is_felt,
        );
    } else {
        let words = format!(
            "under {DEEP_QUEUE} requests waited together, which cannot show whether the server slows \
             as its queue grows; end the run with a short overload, as the built-in workload `calm` does"
        );
        warnings.push(Warning::new(WarningCode::NotFitted, words));
    }

    if best.server.kv_tokens == ServerProfile::LARGEST {
        best.server.kv_tokens =
            ServerProfile::USUAL_KV_TOKENS.max(peaks.held_tokens * 2).min(ServerProfile::LARGEST);
        let words = format!(
            "the KV cache was never seen to be full, and held only about {} tokens, so kv_tokens is a \
             guess; give it with --kv-tokens",
            count(peaks.held_tokens)
        );
        warnings.extend(may_pool.then(|| Warning::new(WarningCode::NotFitted, words)));
    }
    best.server
}

impl Search<'_> {
    /// Moves the `unknowns` of each of `starts`. Those that are `settled` stay near where they are.
    fn run(
        &mut self,
        what: &str,
        starts: &[ServerProfile],
        unknowns: Vec<Unknown>,
        settled: &[Unknown],
        to_beat: f64,
    ) -> Candidate {
        let with = |point: &[f64]| {
            let mut server = starts[0].clone();
            unknowns
                .iter()
                .zip(point)
                .for_each(|(one, &at)| one.set(&mut server, one.value_at(at)));
            server
        };
        let point = |server: &ServerProfile| {
            unknowns.iter().map(|one| one.coordinate(one.get(server))).collect()
        };
        let scatter =
            |one: &Unknown| one.scatter() * if settled.contains(one) { NEARBY } else { 1.0 };
        let generations = self.generations_for_each_unknown() * unknowns.len().max(4);
        let tell = |done: f64| {
            if self.last_progress.elapsed() > PROGRESS_GAP {
                self.last_progress = Instant::now();
                console::progress(format_args!(
                    "Fitting the {what}: {:.0}% done",
                    (done * 100.0).floor()
                ));
            }
        };
        let points: Vec<_> = starts.iter().map(point).collect();
        let scatters: Vec<_> = unknowns.iter().map(scatter).collect();
        let (misfit, found) = minimise(
            &points,
            &scatters,
            generations,
            to_beat,
            |at| self.misfit.of(&with(at)),
            tell,
        );
        Candidate { server: with(&found), unknowns, misfit }
    }

    fn generations_for_each_unknown(&self) -> usize {
        // A replay ends with the last request that is fitted to.
        let (mut tokens, mut replayed_tokens) = (0, 1);
        for request in self.requests.all() {
            tokens += request.output_tokens;
            replayed_tokens = if request.is_fitted() { tokens } else { replayed_tokens };
        }
        let by_requests = (REPLAYED_REQUESTS / self.requests.fitted().count()).clamp(12, 40);
        by_requests.min((REPLAYED_TOKENS / replayed_tokens).max(10) as usize)
    }

    /// Tries a server whose requests waited for room in the KV cache, and not for a slot.
    fn try_kv_limit(
        &mut self,
        best: Candidate,
        speeds: &[Unknown],
        told: &Told,
        peaks: &Peaks,
    ) -> Candidate {
        let pooling = POOLS_KV_CACHE.simulated();
        let mut server = ServerProfile {
            slots: told.sizes.slots.unwrap_or(pooling.slots.max(peaks.running[0] * 2)),
            kv_tokens: told.sizes.kv_tokens.unwrap_or(peaks.held_tokens),
            ..best.server.clone()
        };
        if !told.is_kind_known {
            (server.kind, server.block_tokens) = (POOLS_KV_CACHE, pooling.block_tokens);
            server.ram_cache_tokens = pooling.ram_cache_tokens;
        }
        let longest = self.requests.all().map(|one| one.prompt_tokens + one.output_tokens).max();
        let shortest = self.requests.all().map(Request::computed_tokens).min();
        let [fewest, most] =
            [longest, shortest].map(|each| each.map(|each| server.kv_tokens / each));
        let (unknowns, enough) = match told.sizes.kv_tokens {
            Some(tokens) if peaks.held_tokens < tokens / 2 => return best,
            Some(_) => (speeds.to_vec(), AS_GOOD),
            // A cache that always holds the same number of requests cannot be told from slots.
            None if most <= fewest.map(|fewest| fewest + 1) => return best,
            None if longest >= Some(peaks.held_tokens / 2) || best.misfit < NEGLIGIBLE => {
                return best;
            }
            None => ([speeds, &[Unknown::KvTokens]].concat(), CLEARLY_BETTER),
        };
        let limited = self.run("KV cache", &[server], unknowns, &[], best.misfit * 2.0);
        if limited.misfit < best.misfit * enough { limited } else { best }
    }

    /// Servers are mostly started with a power of two, so one is taken if it explains the run as well.
    fn try_round_slots(&mut self, best: Candidate) -> Candidate {
        let slots = 1 << (best.server.slots as f64).log2().round() as u32;
        let allows = |one: &Unknown| matches!(*one, Unknown::Slots([least, most]) if (least..=most).contains(&slots));
        let others: Vec<_> = best.unknowns.iter().copied().filter(|one| !allows(one)).collect();
        if slots == best.server.slots || others == best.unknowns {
            return best;
        }
        let round = self.run(
            "slots",
            &[ServerProfile { slots, ..best.server.clone() }],
            others.clone(),
            &others,
            best.misfit * 2.0,
        );
        if best.misfit < round.misfit * CLEARLY_BETTER { best } else { round }
    }

    /// Fits again with one more unknown, and keeps that fit if it `matters` and is clearly better.
    fn try_also(
        &mut self,
        best: Candidate,
        what: &str,
        unknown: Unknown,
        guess: f64,
        matters: impl Fn(&ServerProfile) -> bool,
    ) -> Candidate {
        let with = |value| {
            let mut server = best.server.clone();
            unknown.set(&mut server, value);
            server
        };
        let has_effect =
            |value| (self.misfit.of(&with(value)) / best.misfit).ln().abs() > AS_GOOD.ln();
        if best.misfit < NEGLIGIBLE || ![guess / 4.0, guess].into_iter().any(has_effect) {
            return best;
        }
        let unknowns = [&best.unknowns[..], &[unknown]].concat();
        // The speeds that were fitted without the cost of a queue have taken up much of it.
        let settled = if unknown == Unknown::QueueDoublesAt { &[][..] } else { &best.unknowns };
        let other = self.run(what, &[with(guess)], unknowns, settled, best.misfit);
        if other.misfit < best.misfit * CLEARLY_BETTER && matters(&other.server) {
            other
        } else {
            best
        }
    }
}

/// Returns servers to start from, and the speeds that the run can show.
fn first_guesses(
    told: &ServerProfile,
    requests: &Requests,
    warnings: &mut Vec<Warning>,
) -> (Vec<ServerProfile>, Vec<Unknown>) {
    let quantile = |value: &dyn Fn(&Request) -> Option<f64>, tenths: usize| {
        let mut values: Vec<_> = requests.fitted().filter_map(value).collect();
        values.sort_by(f64::total_cmp);
        values.get(values.len() * tenths / 10).copied().unwrap_or(1.0)
    };
    let decodes = requests.fitted().filter(|request| request.times.decodes).count() >= 10;
    let [short, long] =
        [1, 9].map(|tenths| quantile(&|one| Some(one.prompt_tokens as f64), tenths) as u64);
    let context = quantile(&|one| Some((one.prompt_tokens + one.output_tokens) as f64), 9) as u64;
    let is_wide = |longest: u64| longest >= LONG_CONTEXT.max(short * WIDE_RANGE);
    if !decodes {
        let words = "the answers have one token, so decoding is taken to cost what prefill does; \
                     use this fit only for such answers";
        warnings.push(Warning::new(WarningCode::NotFitted, words));
    }
    if !is_wide(long) {
        let words = format!(
            "most prompts have {short} to {long} tokens, which cannot show how a token's cost \
             grows with length; use this fit only for such prompts"
        );
        warnings.push(Warning::new(WarningCode::NotFitted, words));
    }
    let unknowns = [
        Some(Unknown::Step),
        Some(Unknown::Delay),
        Some(if decodes { Unknown::Prefill } else { Unknown::PrefillAndDecode }),
        decodes.then_some(Unknown::Decode),
        is_wide(long).then_some(Unknown::PrefillDoublesAt),
        (is_wide(context) && decodes).then_some(Unknown::DecodeDoublesAt),
    ];
    let unknowns: Vec<_> = unknowns.into_iter().flatten().collect();

    let per_output = |one: &Request| {
        let first = one.times.decode_s().map(|time| time / (one.output_tokens - 1) as f64);
        first.or(Some(one.times.end_s / one.output_tokens as f64))
    };
    let first_s = |one: &Request| one.times.first_token_s.unwrap_or(one.times.end_s);
    let per_prompt = |one: &Request, step_s: f64| {
        Some((first_s(one) - step_s).max(first_s(one) / 20.0) / one.computed_tokens() as f64)
    };
    let output_s = quantile(&per_output, 1);
    // Even the quick requests of a busy run shared their batches with others.
    let beside = |one: &Request| {
        let began_s = |other: &Request| other.sent_s + first_s(other);
        let at_s = began_s(one).midpoint(one.ended_s);
        Some(
            requests
                .timed()
                .filter(|other| (began_s(other)..=other.ended_s).contains(&at_s))
                .count() as f64,
        )
    };
    let together = quantile(&beside, 1).max(1.0);
    let guess = |share: f64| {
        let mut server = told.clone();
        for &unknown in &unknowns {
            let value = match unknown {
                Unknown::Step => (output_s * share).max(SHORTEST_STEP_S * 2.0),
                Unknown::Delay => quantile(&|one| Some(first_s(one)), 0) / 20.0,
                Unknown::Decode => together / (output_s * (1.0 - share)),
                Unknown::PrefillDoublesAt => long as f64 * 4.0,
                Unknown::DecodeDoublesAt => context as f64,
                _ => 1.0 / quantile(&|one| per_prompt(one, output_s * share), 1),
            };
            unknown.set(&mut server, value);
        }
        server
    };
    (STEP_SHARES.map(guess).into(), unknowns)
}
