//! Finds the answers that are shorter than the baseline's, as saying less is the easiest way to be
//! fast.

use std::collections::HashMap;

use super::worst;
use crate::config::Workload;
use crate::record::CallRecord;
use crate::units::{counted, figure};

/// An answer, or a mean, is markedly shorter if it is under this share of the baseline's.
const SHORTER: f64 = 0.9;
/// With fewer answers than this, the mean length is too noisy to compare.
const FEWEST_ANSWERS: usize = 30;
/// The lengths at these percentiles are compared, since cutting the longest hardly moves the mean.
const TAILS: [usize; 3] = [90, 95, 98];
const MOST_ADDED_GAPS: usize = 1 << 16;

/// Holds the length of each answer that is not blank. The fields are narrow, as there may be
/// millions.
#[derive(Default)]
pub struct Lengths {
    by_call: Vec<Length>,
    /// Holds the shortest answer to each prompt.
    by_prompt: HashMap<u32, Length>,
}

#[derive(Clone, Copy)]
struct Length {
    /// The repeat, the turn, and the number of the call or conversation are the same in every run
    /// of a schedule.
    key: [u32; 3],
    prompt: u32,
    class: u32,
    tokens: Option<u32>,
    chunks: u32,
    is_streamed: bool,
    is_cut_off: bool,
}

pub struct Shorter<'a> {
    baseline: &'a Lengths,
    /// Tells for each class whether chance explains its shorter answers.
    by_chance: Vec<bool>,
    pub words: String,
}

impl Length {
    fn of(call: &CallRecord, class: usize) -> Option<Self> {
        let answer = call.answer().filter(|_| !call.is_blank())?;
        let narrow = |number: u64| u32::try_from(number).unwrap_or(u32::MAX);
        let (turn, number) =
            call.context.turn.zip(call.context.task).unwrap_or((0, call.place.call));
        Some(Self {
            key: [call.place.repeat.stream(), turn, number].map(narrow),
            prompt: narrow(call.prompt as u64),
            class: narrow(class as u64),
            tokens: answer.output_tokens.map(narrow),
            chunks: narrow(answer.chunks),
            is_streamed: answer.streamed,
            is_cut_off: answer.finish_reason.as_deref() == Some("length"),
        })
    }

    /// Returns the baseline's length and this one in the same unit. Chunks stand in for tokens that
    /// were not counted, and errors then fall on the short side, since a chunk may hold several.
    fn beside(self, baseline: Self) -> [f64; 2] {
        let lengths = match (baseline.tokens, self.tokens) {
            (Some(before), Some(after)) => [before, after],
            (Some(before), None) if before > baseline.chunks => [before, self.chunks_and_end()],
            (Some(before), None) => [before, self.chunks],
            (None, _) => [baseline.chunks_and_end(), self.chunks_and_end()],
        };
        lengths.map(f64::from)
    }

    /// The token that ends an answer has no text, and so no chunk.
    fn chunks_and_end(self) -> u32 {
        self.chunks.saturating_add(u32::from(self.is_streamed && !self.is_cut_off))
    }

    fn size(self) -> u32 {
        self.tokens.unwrap_or(self.chunks_and_end())
    }
}

impl Lengths {
    pub fn add(&mut self, call: &CallRecord, class: usize) {
        self.by_call.extend(Length::of(call, class));
    }

    pub fn finish(&mut self) {
        self.by_call.sort_unstable_by_key(|length| length.key);
        self.by_call.shrink_to_fit();
        for &length in &self.by_call {
            let shortest = self.by_prompt.entry(length.prompt).or_insert(length);
            if length.size() < shortest.size() {
                *shortest = length;
            }
        }
    }

    fn of_same_call(&self, other: &Length) -> Option<Length> {
        let place = self.by_call.binary_search_by_key(&other.key, |length| length.key);
        Some(self.by_call[place.ok()?])
    }

    /// Falls back on the same prompt if this run lost the call.
    fn matching(&self, other: &Length) -> Option<Length> {
        self.of_same_call(other).or_else(|| self.by_prompt.get(&other.prompt).copied())
    }
}

impl<'a> Shorter<'a> {
    /// Returns `None` if no answer is shorter than chance explains.
    pub fn find(baseline: &'a Lengths, candidate: &Lengths, workload: &Workload) -> Option<Self> {
        let mut pairs = vec![Vec::new(); workload.classes.len()];
        for own in &candidate.by_call {
            pairs[own.class as usize].extend(baseline.of_same_call(own).map(|it| own.beside(it)));
        }
        let by_chance = pairs.iter().map(|pairs| differ_by_chance(pairs)).collect();
        let mut found = Self { baseline, by_chance, words: String::new() };
        let shorter = candidate.by_call.iter().filter(|own| found.shortfall(own).is_some()).count();
        let of_class = workload.classes.iter().zip(&pairs).find_map(|(class, pairs)| {
            let whose = class.name.as_ref().map(|name| format!("{name} ")).unwrap_or_default();
            let [long, short] = fallen_means(pairs)?.map(figure);
            Some(format!("its {whose}answers average {short} tokens against the baseline's {long}"))
        });
        found.words = of_class.unwrap_or_else(|| {
            format!("it gave {} shorter than the baseline's", counted(shorter as u64, "answer"))
        });
        (shorter > 0).then_some(found)
    }

    /// Returns the baseline's length and the answer's, if the answer counts as shorter.
    fn shortfall(&self, own: &Length) -> Option<[f64; 2]> {
        let baseline = self.baseline.matching(own)?;
        let [before, after] = own.beside(baseline);
        // Chance does not cut an answer off at fewer tokens than the baseline was allowed.
        let is_cut_sooner = own.is_cut_off && own.tokens.and(baseline.tokens).is_some();
        let counts = is_cut_sooner || !self.by_chance[own.class as usize];
        (counts && after < before).then_some([before, after])
    }

    /// Takes back what a shorter answer gained. If it is only a little shorter, or `is_allowed` to
    /// be, it ends when an answer of the baseline's length would have. Otherwise it is lost.
    pub fn discount(&self, call: &mut CallRecord, class: usize, is_allowed: bool) {
        let shortfall = Length::of(call, class).and_then(|own| self.shortfall(&own));
        let Some(([before, after], answer)) = shortfall.zip(call.last_execution.as_mut()) else {
            return;
        };
        // The pace of a stream is that of its tokens. Any other reply shows only its whole time.
        let (from, to) = (answer.first_token_us.zip(answer.last_token_us))
            .filter(|(first, last)| answer.streamed && last > first)
            .unwrap_or((answer.sent_us, answer.ended_us));
        let has_end_token = answer.streamed && after == answer.chunks as f64 + 1.0;
        let steps = after - if has_end_token { 2.0 } else { 1.0 };
        if steps < 1.0 || (after < before * SHORTER && !is_allowed) {
            return worst::lose(call);
        }
        let saved_us = (to.saturating_sub(from) as f64 * (before - after) / steps).ceil();
        // The missing chunks might each have taken as long as the slowest.
        let slowest = answer.gaps_us.iter().max().copied().into_iter().cycle();
        answer.gaps_us.extend(slowest.take(((before - after) as usize).min(MOST_ADDED_GAPS)));
        let ends = [&mut answer.ended_us, &mut call.ended_us];
        for time in ends.into_iter().chain(&mut answer.server_decode_us) {
            *time = time.saturating_add(saved_us as u64);
        }
    }
}

/// Returns the baseline's and the candidate's mean length, if the second is markedly lower.
fn fallen_means(pairs: &[[f64; 2]]) -> Option<[f64; 2]> {
    let mean = |side: usize| pairs.iter().map(|pair| pair[side]).sum::<f64>() / pairs.len() as f64;
    Some([mean(0), mean(1)]).filter(|[before, after]| *after < before * SHORTER)
}

/// Returns whether lengths differ both ways, as sampling makes them, with no clear trend down.
fn differ_by_chance(pairs: &[[f64; 2]]) -> bool {
    let count = |holds: &dyn Fn(f64, f64) -> bool| {
        pairs.iter().filter(|&&[before, after]| holds(before, after)).count() as f64
    };
    // Two counts differ clearly if they lie three standard deviations apart.
    let clearly_exceeds = |one: f64, other: f64| one - other > 3.0 * (one + other).sqrt();
    let longer = count(&|before, after| after > before);
    let shorter = count(&|before, after| after < before * SHORTER);
    let mut sorted: Vec<_> = pairs.iter().map(|&[before, _]| before).collect();
    sorted.sort_by(f64::total_cmp);
    let has_lost_tail = |percent: usize| {
        let long = sorted[sorted.len() * percent / 100];
        clearly_exceeds(count(&|it, _| it >= long), count(&|_, it| it >= long * SHORTER))
    };
    let has_trend = || {
        (pairs.len() >= FEWEST_ANSWERS && fallen_means(pairs).is_some())
            || (shorter > 2.0 * longer && clearly_exceeds(shorter, longer))
            || TAILS.into_iter().any(has_lost_tail)
    };
    longer > 0.0 && !has_trend()
}
