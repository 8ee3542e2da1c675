//! Sends one execution's request to an upstream and reads the reply, on a task of its own.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use tokio::time::{Instant, timeout_at};

use super::reply_buffer::{Held, ReplyBuffer};
use super::request_summary::RequestSummary;
use super::upstream::RelayedRequest;
use super::{Lease, Proxy, Upstream, http, lock};
use crate::api::ReplyObserver;
use crate::api::stream::NO_ROOM;
use crate::http::{content, hint};
use crate::policy::Event;
use crate::record::Way;
use crate::secrets::Secrets;
use crate::terms::{Ending, Hint, Progress};

/// How long the bytes that follow an answer's end may take.
const LINGER: Duration = Duration::from_secs(5);
const TOO_LARGE: &str =
    "the answer is over 16 MiB before its first token, which is too large to hold";
const NO_UPSTREAM: &[u8] = b"no upstream is ready";

/// A request that the core has taken on.
pub struct AdmittedRequest {
    pub call: u64,
    pub class: usize,
    pub summary: RequestSummary,
    pub secrets: Secrets,
    /// The request is dropped once it is answered, because the answer may be kept for minutes.
    pub request: Mutex<Option<(RelayedRequest, Lease)>>,
}

pub struct UpstreamExecution {
    pub execution: u64,
    pub work: Arc<AdmittedRequest>,
    pub is_retry: bool,
    pub observer: ReplyObserver,
    pub buffer: ReplyBuffer,
    /// The upstream that the request was last sent to, or `None` if it has not been sent.
    pub replica: Mutex<Option<usize>>,
}

impl UpstreamExecution {
    /// Dropping the future hangs up.
    pub async fn run(self: Arc<Self>, proxy: Arc<Proxy>, replica: Option<usize>) {
        let is_clean = match self.send(&proxy, replica).await {
            Ok((response, upstream)) => self.read(&proxy, response, upstream).await,
            Err(cut) => {
                self.tell(&proxy, &mut vec![self.observer.finish(proxy.now(), cut)]);
                false
            }
        };
        self.buffer.end(is_clean);
    }

    async fn send<'a>(
        &self,
        proxy: &'a Arc<Proxy>,
        mut chosen: Option<usize>,
    ) -> Result<(reqwest::Response, &'a Upstream), Option<String>> {
        let request =
            lock(&self.work.request).as_ref().map(|(request, _)| request.clone()).ok_or(None)?;
        while let Some(replica) = chosen {
            *lock(&self.replica) = Some(replica);
            let log = |way| {
                if let Some(recording) = &proxy.recording {
                    recording.pass(proxy.now(), &self.work, way);
                }
            };
            log(Way::Forwarded);
            self.observer.sent(proxy.now());
            let upstream = &proxy.settings.upstreams[replica];
            let work = Some((self.execution, &self.work.summary));
            match proxy.send(replica, request.clone(), work).await {
                Err(failure) if failure.never_sent => {
                    log(Way::Undelivered);
                    chosen = proxy.with_driver(|driver, _, now| {
                        let may_go_on = driver.core.undelivered(self.execution, !failure.is_ours);
                        let next = may_go_on.then(|| driver.core.route(now, self.execution));
                        next.ok_or(Some(failure.words))
                    })?;
                }
                sent => {
                    proxy.metrics.sent_to(&upstream.endpoint.shown);
                    self.observer.delivered();
                    let response = sent.map_err(|failure| Some(failure.words))?;
                    return Ok((response, upstream));
                }
            }
        }
        let hint = Hint { retry_after: Some(http::varied_wait()), should_retry: None };
        self.observer.headers(503, hint, proxy.now(), drop);
        self.observer.feed(NO_UPSTREAM, proxy.now(), drop);
        Err(None)
    }

    /// Reads the reply into the buffer, and returns whether the clients have all of it. The observer
    /// alone decides the outcome, as it does in a run.
    async fn read(
        &self,
        proxy: &Arc<Proxy>,
        mut response: reqwest::Response,
        upstream: &Upstream,
    ) -> bool {
        let (status, mut events) = (response.status(), Vec::new());
        self.buffer.begin(status, http::end_to_end(response.headers()));
        let hint = hint(response.headers(), SystemTime::now());
        self.observer.content(content(response.headers()));
        self.observer.headers(status.as_u16(), hint, proxy.now(), |event| events.push(event));
        let mut is_committed = !events.is_empty() && proxy.settings.policy.gateway.is_none();
        self.tell(proxy, &mut events);
        let no_replay = Event::Overflowed { execution: self.execution };
        loop {
            let (chunk, at) = (response.chunk().await, proxy.now());
            let bytes = match chunk {
                Ok(Some(bytes)) => bytes,
                end => {
                    let cut = end.err().map(|error| upstream.endpoint.failure(error).words);
                    let is_clean = cut.is_none();
                    let answered = self.observer.finish(at, cut);
                    // A body that broke after its finish reason would break for every retry too.
                    let is_spoilt = !is_clean && ending_of(&answered) == Some(Ending::Completed);
                    events.extend(is_spoilt.then_some(no_replay).into_iter().chain([answered]));
                    self.tell(proxy, &mut events);
                    return is_clean;
                }
            };
            match self.buffer.hold(&bytes) {
                Held::Fine => {}
                Held::NoReplay => events.push(no_replay),
                Held::Full => return self.give_up(proxy, TOO_LARGE),
            }
            self.observer.feed(&bytes, at, |event| events.push(event));
            let ending = events.iter().find_map(ending_of);
            is_committed |= ending.is_some() || events.iter().any(is_first_token);
            // The core is told before the bytes go out, so a client that hangs up after the last
            // byte counts as answered.
            self.tell(proxy, &mut events);
            let has_room = self.buffer.release(is_committed);
            match ending {
                Some(ending) => return self.read_rest(proxy, response, ending).await,
                None if has_room => {}
                None => return self.give_up(proxy, NO_ROOM),
            }
        }
    }

    /// Passes on what follows the end that the observer saw, and returns whether the clients have
    /// all that matters. After a failure the rest may be most of the answer, so it must come whole.
    async fn read_rest(
        &self,
        proxy: &Proxy,
        mut response: reqwest::Response,
        ending: Ending,
    ) -> bool {
        let is_answered = ending.outcome().is_answer();
        // Under a policy the execution has given up its slot, so it may not run on.
        let may_run_on = !is_answered && proxy.settings.policy.gateway.is_none();
        loop {
            let deadline = Instant::now() + LINGER;
            while Instant::now() < deadline
                && let Ok(chunk) = timeout_at(deadline, response.chunk()).await
            {
                match chunk {
                    Ok(None) => return true,
                    Ok(Some(bytes)) if self.buffer.hold(&bytes) != Held::Full => {
                        self.buffer.release(true);
                    }
                    _ => return is_answered,
                }
            }
            if !(may_run_on && self.buffer.has_listeners()) {
                return is_answered;
            }
        }
    }

    fn give_up(&self, proxy: &Arc<Proxy>, why: &str) -> bool {
        proxy.tell([self.observer.give_up(proxy.now(), why)]);
        false
    }

    /// An ending is recorded as soon as the core hears of it, so its error is cleaned first.
    fn tell(&self, proxy: &Arc<Proxy>, events: &mut Vec<Event>) {
        if events.iter().any(|event| ending_of(event).is_some()) {
            let body = || lock(&self.work.request).as_ref().map(|(sent, _)| sent.body.clone());
            self.observer.withhold_texts(&self.work.secrets, || body().unwrap_or_default());
        }
        proxy.tell(events.drain(..));
    }
}

fn ending_of(event: &Event) -> Option<Ending> {
    if let Event::Answered { ending, .. } = event { Some(*ending) } else { None }
}

fn is_first_token(event: &Event) -> bool {
    matches!(event, Event::Progress { progress: Progress::FirstToken, .. })
}
