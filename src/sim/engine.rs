//! One engine of the simulated server: it runs batches, replies, and notices hang-ups.

use std::time::Duration;

use super::reply::{Replies, SimReply, Usage};
use super::scheduler::Scheduler;
use super::sequence::Sequence;
use super::{Cache, ServerProfile};
use crate::terms::{AbandonedQueued, AbandonedRunning, HeadersSent, Work};
use crate::units::Time;

/// A server that notices hang-ups late looks for them only after this long without a token.
const QUIET: Duration = Duration::from_secs(1);

pub struct Engine {
    pub scheduler: Scheduler,
    /// When this is false, a stream sends only its first and last token, which is quicker.
    sends_every_token: bool,
    pub batch_end: Option<Time>,
    /// This is false while the engine only waits until `batch_end`, as in a stall.
    is_computing: bool,
    last_token: Time,
    has_abandoned_waiting: bool,
    work: Work,
}

impl Engine {
    pub fn new(profile: ServerProfile, cache: Cache, sends_every_token: bool) -> Self {
        Self {
            scheduler: Scheduler::new(profile, cache),
            sends_every_token,
            batch_end: None,
            is_computing: false,
            last_token: Time::ZERO,
            has_abandoned_waiting: false,
            work: Work::default(),
        }
    }

    pub fn enqueue(&mut self, now: Time, sequence: Sequence) {
        self.scheduler.waiting.push_back(sequence);
        if self.batch_end.is_none() {
            // An empty batch goes first, so that all who arrive at this moment start together.
            (self.batch_end, self.last_token) = (Some(now), now);
        }
    }

    /// Returns the tokens that the client had been streamed, or `None` if the request is not here.
    pub fn hang_up(&mut self, ticket: u64) -> Option<u64> {
        let Scheduler { waiting, prefilling, decoding, profile, .. } = &mut self.scheduler;
        let abandon = |sequence: &mut Sequence| {
            sequence.is_abandoned = true;
            sequence.streamed_tokens()
        };
        if let Some(place) = decoding.place_of(ticket) {
            let streamed = abandon(decoding.get(place));
            if is_stopped(decoding.get(place), profile.abandoned_running, false) {
                decoding.stop_after_this_batch(place);
            }
            return Some(streamed);
        } else if let Ok(place) = prefilling.binary_search_by_key(&ticket, |one| one.ticket) {
            return Some(abandon(&mut prefilling[place]));
        }
        let place = waiting.binary_search_by_key(&ticket, |one| one.ticket).ok()?;
        let streamed = abandon(&mut waiting[place]);
        match profile.abandoned_queued {
            AbandonedQueued::Dropped => count(&mut self.work, &waiting.remove(place)?),
            AbandonedQueued::Kept => self.has_abandoned_waiting = true,
        }
        Some(streamed)
    }

    pub fn end_batch(&mut self, now: Time, replies: &mut Replies) {
        if std::mem::take(&mut self.is_computing) {
            self.end_decoding(now, replies);
            self.end_prefill(now, replies);
        }
        let handling = self.scheduler.profile.abandoned_running;
        let is_quiet = now >= self.last_token + QUIET && handling != AbandonedRunning::Finished;
        while let prefilling = &mut self.scheduler.prefilling
            && let Some(place) =
                prefilling.iter().position(|one| is_stopped(one, handling, is_quiet))
            && let Some(stopped) = prefilling.remove(place)
        {
            self.end(&stopped);
        }
        if is_quiet && std::mem::take(&mut self.has_abandoned_waiting) {
            let waiting = &mut self.scheduler.waiting;
            let abandoned = waiting.iter().filter(|one| one.is_abandoned);
            abandoned.for_each(|sequence| count(&mut self.work, sequence));
            waiting.retain(|one| !one.is_abandoned);
        }
    }

    /// Unless `replies` give a client cause to act, nobody will do so before `quiet_until`.
    pub fn start_batch(&mut self, now: Time, quiet_until: Time, replies: &mut Replies) {
        let failed = self.scheduler.fill_batch(now);
        for sequence in &failed {
            count(&mut self.work, sequence);
            let (words, streamed_tokens) =
                ("the simulated KV cache is full", sequence.streamed_tokens());
            let failure =
                SimReply::Failed { status: 500, words, streamed_tokens, retry_after: None };
            replies.push_back((sequence.request.execution, failure));
        }
        if self.scheduler.profile.headers == HeadersSent::OnStart {
            let started = self.scheduler.prefilling.iter().filter(|one| one.started == Some(now));
            let streams = started.filter(|one| one.request.streams);
            replies.extend(streams.map(|one| (one.request.execution, SimReply::Headers)));
        }
        self.is_computing = self.scheduler.running() > 0 || !failed.is_empty();
        let is_unwatched = replies.is_empty() && !self.sends_every_token;
        let quiet_until = if is_unwatched { quiet_until } else { now };
        self.batch_end = self.is_computing.then(|| self.scheduler.run_batch(now, quiet_until));
    }

    /// Drops every request and the cache, and returns the work that was done until now.
    pub fn restart(&mut self) -> Work {
        let new =
            Self::new(self.scheduler.profile.clone(), Cache::default(), self.sends_every_token);
        std::mem::replace(self, new).finish().0
    }

    /// Returns the work that was done, and the cache for the next pass.
    pub fn finish(mut self) -> (Work, Cache) {
        self.scheduler.stop_all().iter().for_each(|sequence| count(&mut self.work, sequence));
        (self.work, self.scheduler.cache)
    }

    fn end_decoding(&mut self, now: Time, replies: &mut Replies) {
        let Scheduler { decoding, profile, .. } = &mut self.scheduler;
        let headers = profile.headers;
        if decoding.len() > 0 {
            self.last_token = now;
        }
        decoding.advance(1);
        while let Some(ended) = self.scheduler.decoding.pop_ended() {
            send_token(&ended, now, headers, replies);
            self.end(&ended);
        }
        if self.sends_every_token {
            let decoding = &mut self.scheduler.decoding;
            (0..decoding.len())
                .for_each(|place| send_token(decoding.get(place), now, headers, replies));
        }
    }

    fn end_prefill(&mut self, now: Time, replies: &mut Replies) {
        let ServerProfile { headers, abandoned_running, .. } = self.scheduler.profile;
        // The budget goes to the oldest prompts, so those after an unfinished one have had none.
        while let Some(done) =
            self.scheduler.prefilling.pop_front_if(|one| one.end_prefill_batch(now))
        {
            self.last_token = now;
            send_token(&done, now, headers, replies);
            match done.is_complete() || is_stopped(&done, abandoned_running, false) {
                true => self.end(&done),
                false => self.scheduler.decoding.add(done),
            }
        }
    }

    fn end(&mut self, sequence: &Sequence) {
        self.scheduler.free(sequence);
        count(&mut self.work, sequence);
    }
}

fn is_stopped(sequence: &Sequence, handling: AbandonedRunning, is_quiet: bool) -> bool {
    sequence.is_abandoned
        && match handling {
            AbandonedRunning::Stopped => true,
            AbandonedRunning::StoppedAfterPrefill => sequence.output > 0,
            AbandonedRunning::StoppedAtNextWrite => is_quiet || sequence.streamed_tokens() > 0,
            AbandonedRunning::Finished => false,
        }
}

fn count(work: &mut Work, gone: &Sequence) {
    work.prompt_tokens += gone.computed;
    work.aborted_prompt_tokens += if gone.is_abandoned { gone.computed } else { 0 };
}

/// Sends what a request's newest token calls for.
fn send_token(sequence: &Sequence, now: Time, headers: HeadersSent, replies: &mut Replies) {
    let (request, is_last) = (&sequence.request, sequence.is_complete());
    let sends_headers = match request.streams {
        true => sequence.output == 1 && headers == HeadersSent::WithFirstToken,
        false => is_last,
    };
    let mut send = |reply| replies.push_back((request.execution, reply));
    if sends_headers {
        send(SimReply::Headers);
    }
    if request.streams {
        send(SimReply::Token);
    }
    if is_last {
        let first_token = sequence.first_token.unwrap_or(now);
        send(SimReply::Done(Usage {
            streamed: request.streams,
            prompt_tokens: request.prompt_tokens,
            cached_tokens: sequence.cached,
            output_tokens: sequence.output,
            prefill: first_token - sequence.started.unwrap_or(first_token),
            decode: now - first_token,
        }));
    }
}
