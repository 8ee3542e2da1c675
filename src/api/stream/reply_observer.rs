//! Decodes one execution's reply, real or simulated, into events for the core.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::{Decoder, ReplayBuffer};
use crate::policy::Event;
use crate::quality::Answer;
use crate::record::Observed;
use crate::secrets::Secrets;
use crate::terms::{Api, Content, Ending, Hint, Progress};
use crate::units::Time;

#[derive(Clone, Copy)]
pub struct ObserverSettings {
    pub keep_text: bool,
    pub keep_replay: bool,
    /// The shortest interval between two reports of progress. With `None`, only the headers and the
    /// first token are reported.
    pub byte_grain: Option<Duration>,
}

/// The reading task and the driver share the observer, so what was read is still known after a
/// hang-up.
#[derive(Clone)]
pub struct ReplyObserver(Arc<Mutex<State>>);

struct State {
    execution: u64,
    api: Api,
    settings: ObserverSettings,
    decoder: Decoder,
    replay: Option<ReplayBuffer>,
    last_told: Time,
    ended: Option<Time>,
}

impl ReplyObserver {
    pub fn new(
        execution: u64,
        api: Api,
        now: Time,
        streamed: bool,
        settings: ObserverSettings,
    ) -> Self {
        Self(Arc::new(Mutex::new(State {
            execution,
            api,
            settings,
            decoder: Decoder::new(api, now, streamed, settings.keep_text),
            replay: settings.keep_replay.then(ReplayBuffer::default),
            last_told: now,
            ended: None,
        })))
    }

    pub fn sent(&self, at: Time) {
        self.lock().decoder.sent(at);
    }

    pub fn skip_gaps(&self) {
        self.lock().decoder.output.skips_gaps = true;
    }

    /// Takes note of how many vectors or scores the request asks for. A reply with fewer is not whole.
    pub fn expect_results(&self, results: u64) {
        self.lock().decoder.expected_results = results;
    }

    /// Takes note that the server has been given the whole request.
    pub fn delivered(&self) {
        self.lock().decoder.delivered();
    }

    /// Takes note of what the headers say about the body. It must come before `feed`.
    pub fn content(&self, content: Content) {
        self.lock().decoder.content(content);
    }

    pub fn headers(&self, status: u16, hint: Hint, at: Time, mut tell: impl FnMut(Event)) {
        let mut state = self.lock();
        state.decoder.headers(status, hint);
        if (200..300).contains(&status) {
            tell(state.progress(at, Progress::Bytes));
        }
    }

    /// Returns true once the bytes so far decide how the answer ends.
    pub fn feed(&self, bytes: &[u8], at: Time, mut tell: impl FnMut(Event)) -> bool {
        let mut state = self.lock();
        if state.replay.as_mut().is_some_and(|replay| !replay.push(bytes)) {
            state.replay = None;
            tell(Event::Overflowed { execution: state.execution });
        }
        let had_output = state.decoder.has_output();
        let ending = state.decoder.feed(bytes, at);
        let is_due = state.settings.byte_grain.is_some_and(|grain| at >= state.last_told + grain);
        if state.decoder.has_output() && !had_output {
            tell(state.progress(at, Progress::FirstToken));
        } else if is_due && state.decoder.bad_status().is_none() {
            tell(state.progress(at, Progress::Bytes));
        }
        ending.map(|ending| tell(state.answered(at, ending))).is_some()
    }

    /// Returns the final event once the body is over. `cut` is the failure that ended it early, if
    /// any.
    pub fn finish(&self, at: Time, cut: Option<String>) -> Event {
        let mut state = self.lock();
        let ending = state.decoder.finish(at, cut);
        state.answered(at, ending)
    }

    /// Returns the final event of a reply that the reader has no room for.
    pub fn give_up(&self, at: Time, why: &str) -> Event {
        let mut state = self.lock();
        let ending = state.decoder.give_up(why);
        state.answered(at, ending)
    }

    /// Removes the prompt and the answer from the server's error message, unless texts are kept.
    /// `request` returns the request's body, and is called only if there is such a message. An
    /// empty body leaves the message as it is. Until this is called, `observed` hides the message.
    pub fn withhold_texts<B: AsRef<[u8]>>(&self, secrets: &Secrets, request: impl FnOnce() -> B) {
        if self.lock().decoder.may_quote_texts {
            let request = request();
            self.lock().decoder.withhold_texts(request.as_ref(), secrets);
        }
    }

    /// Counts the chunks of output that were streamed so far.
    pub fn chunks(&self) -> u64 {
        self.lock().decoder.observed.chunks
    }

    pub fn has_ended(&self) -> bool {
        self.lock().ended.is_some()
    }

    pub fn answer(&self) -> Answer {
        self.lock().decoder.answer().clone()
    }

    /// Returns what was observed up to `at`.
    pub fn observed(&self, at: Time, secrets: &Secrets) -> Observed {
        let state = self.lock();
        state.decoder.observed(state.ended.map_or(at, |ended| ended.min(at)), secrets)
    }

    /// Returns what was observed, but with the answer decoded from the replay buffer, as a request
    /// that attached late receives it.
    pub fn replayed(&self, at: Time, secrets: &Secrets) -> Observed {
        let live = self.observed(at, secrets);
        let state = self.lock();
        let (Some(replay), Some(status)) = (&state.replay, live.status) else { return live };
        let mut decoder = Decoder::new(state.api, at, live.streamed, state.settings.keep_text);
        decoder.headers(status, Hint::default());
        decoder.feed(replay.bytes(), at);
        decoder.finish(at, None);
        let Observed { answer, answer_sha256, output_tokens, .. } = decoder.observed(at, secrets);
        Observed { answer, answer_sha256, output_tokens, ..live }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn progress(&mut self, at: Time, progress: Progress) -> Event {
        self.last_told = at;
        Event::Progress { execution: self.execution, at, progress }
    }

    fn answered(&mut self, at: Time, ending: Ending) -> Event {
        self.ended = Some(at);
        Event::Answered { execution: self.execution, at, ending, report: self.decoder.report(at) }
    }
}
