//! Decides which of an engine's requests run, and what each batch computes.
//!
//! A batch gives every decoding request one token, and spends the rest of its budget on prompts,
//! oldest first. So requests pass from `waiting` through `prefilling` to `decoding` in the order of
//! their arrival.

use std::collections::VecDeque;
use std::time::Duration;

use super::decoding::Decoding;
use super::sequence::Sequence;
use super::{Cache, ServerProfile, SimRequest};
use crate::units::Time;

pub struct Scheduler {
    /// Its slots and its KV cache are those of this one engine.
    pub profile: ServerProfile,
    pools_kv_cache: bool,
    pub cache: Cache,
    pub waiting: VecDeque<Sequence>,
    pub prefilling: VecDeque<Sequence>,
    pub decoding: Decoding,
    has_preempted: bool,
}

impl Scheduler {
    pub fn new(profile: ServerProfile, cache: Cache) -> Self {
        Self {
            pools_kv_cache: profile.kind.simulated().pools_kv_cache,
            profile,
            cache,
            waiting: VecDeque::new(),
            prefilling: VecDeque::new(),
            decoding: Decoding::default(),
            has_preempted: false,
        }
    }

    pub fn running(&self) -> usize {
        self.prefilling.len() + self.decoding.len()
    }

    /// Counts the room that the running requests need by the end of the batch.
    pub fn kv_used(&self) -> u64 {
        let shared = if self.pools_kv_cache { self.cache.held_tokens } else { 0 };
        let own = |one: &Sequence| (one.held + one.in_batch).saturating_sub(one.shared);
        let decoding = self.decoding.context + self.decoding.len() as u64 - self.decoding.shared;
        let unfilled = self.running() as u64 * self.unfilled_block();
        shared + decoding + self.prefilling.iter().map(own).sum::<u64>() + unfilled
    }

    /// On average, half of a request's last block is empty.
    fn unfilled_block(&self) -> u64 {
        self.profile.block_tokens / 2
    }

    /// Returns the requests that have failed, because the KV cache overflowed.
    pub fn fill_batch(&mut self, now: Time) -> Vec<Sequence> {
        let mut budget = self.profile.batch_tokens.saturating_sub(self.decoding.len() as u64);
        (0..self.prefilling.len()).for_each(|place| self.schedule(place, &mut budget));
        self.has_preempted = false;
        // The newest request goes back to the queue, and what is evicted of it is computed again.
        while self.pools_kv_cache
            && self.kv_used() > self.profile.kv_tokens
            && self.running() > 1
            && let Some(newest) = self.stop_newest()
        {
            self.waiting.push_front(Sequence { held: 0, in_batch: 0, shared: 0, ..newest });
            self.has_preempted = true;
        }
        while budget > 0 && !self.has_preempted && self.admit(now) {
            self.schedule(self.prefilling.len() - 1, &mut budget);
        }
        let overflows = !self.pools_kv_cache && self.kv_used() > self.profile.kv_tokens;
        let failed = if overflows { self.stop_all() } else { Vec::new() };
        self.evict();
        failed
    }

    /// Returns when the batch ends. If it only decodes, then the batches after it are just like it,
    /// and those of them that end before `quiet_until` and end no request are done at once.
    pub fn run_batch(&mut self, now: Time, quiet_until: Time) -> Time {
        let (profile, decoding) = (&self.profile, self.decoding.len() as u64);
        let prompts = self.prefilling.iter().map(|one| profile.prefill_s(one.held, one.in_batch));
        let fixed_s = profile.step.as_secs_f64() + prompts.sum::<f64>();
        let slowness = profile.slowness_with(self.waiting.len());
        // The time is rounded to microseconds, because records hold no finer times.
        let takes_us = |done: u64| {
            let decode_s = profile.decode_s(decoding, self.decoding.context + done * decoding);
            ((fixed_s + decode_s) * slowness * 1e6 + 0.5) as u64
        };
        let (mut end_us, mut done) = (takes_us(0), 0);
        if self.prefilling.is_empty() && !self.has_preempted && quiet_until > now {
            let room = profile.kv_tokens.saturating_sub(self.kv_used()) / decoding.max(1);
            let (most, quiet_us) =
                (room.min(self.decoding.uneventful_batches()), (quiet_until - now).as_micros());
            while done < most && u128::from(end_us) < quiet_us {
                done += 1;
                end_us = end_us.saturating_add(takes_us(done));
            }
            self.decoding.advance(done);
            self.evict();
        }
        now + Duration::from_micros(end_us)
    }

    pub fn stop_all(&mut self) -> Vec<Sequence> {
        let mut stopped: Vec<_> = std::iter::from_fn(|| self.stop_newest()).collect();
        stopped.reverse();
        stopped
    }

    /// Frees the room of a request that no longer runs.
    pub fn free(&mut self, sequence: &Sequence) {
        let SimRequest { parts, cached_tokens, .. } = &sequence.request;
        match self.pools_kv_cache || parts.is_empty() {
            true => self.cache.release(parts, sequence.held - cached_tokens),
            false => self.cache.leave_in_slot(parts, sequence.held - cached_tokens),
        }
    }

    fn stop_newest(&mut self) -> Option<Sequence> {
        let newest = self.prefilling.pop_back().or_else(|| self.decoding.pop_newest())?;
        self.free(&newest);
        Some(newest)
    }

    /// Gives a prompt its part of the batch.
    fn schedule(&mut self, place: usize, budget: &mut u64) {
        let sequence = &mut self.prefilling[place];
        sequence.in_batch = sequence.missing().min(*budget);
        *budget -= sequence.in_batch;
        // vLLM caches a block as soon as it is scheduled, so a retry resumes an aborted prefill.
        if self.pools_kv_cache && !sequence.request.parts.is_empty() {
            sequence.shared = sequence.shared.max(sequence.held + sequence.in_batch);
            let SimRequest { parts, cached_tokens, .. } = &sequence.request;
            self.cache.store(parts, sequence.shared - cached_tokens);
        }
    }

    fn admit(&mut self, now: Time) -> bool {
        let free_slots = self.profile.slots.saturating_sub(self.running() as u64);
        let Some(next) = self.waiting.front().filter(|_| free_slots > 0) else { return false };
        let SimRequest { parts, cached_tokens, .. } = &next.request;
        let wanted = next.missing() - cached_tokens;
        if self.pools_kv_cache && self.running() > 0 {
            let room =
                self.profile.kv_tokens.saturating_sub(self.kv_used() + self.unfilled_block());
            if wanted > room && wanted - self.cache.held_by_others(parts, wanted) > room {
                return false;
            }
        }
        let Some(mut next) = self.waiting.pop_front() else { return false };
        let SimRequest { parts, cached_tokens, .. } = &next.request;
        let found = self.cache.hold(parts, wanted);
        if !self.pools_kv_cache && !parts.is_empty() {
            self.cache.take_slot(parts, free_slots - 1);
        }
        // Only whole blocks are reused, and the last token is always computed.
        let block = self.profile.block_tokens;
        next.held = cached_tokens + found.min(wanted - 1) / block * block;
        next.shared = cached_tokens + if self.pools_kv_cache { found } else { 0 };
        if next.started.is_none() {
            (next.started, next.cached) = (Some(now), next.held);
        }
        self.prefilling.push_back(next);
        true
    }

    fn evict(&mut self) {
        let unused = self.profile.kv_tokens.saturating_sub(self.kv_used());
        let in_pool = if self.pools_kv_cache { unused } else { 0 };
        self.cache.evict_down_to(in_pool.saturating_add(self.profile.ram_cache_tokens));
    }
}
