//! One execution: its request to an upstream, read to its end on a task of its own.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, SystemTime};

use tokio::time::timeout;

use super::asked::Asked;
use super::tape::{Held, Tape};
use super::upstream::Outgoing;
use super::{Lease, Proxy, http, lock};
use crate::policy::{Event, Hint, Progress};
use crate::secrets::Secrets;
use crate::server::{Tap, hint};

/// How long the bytes that follow an answer's end may take.
const LINGER: Duration = Duration::from_secs(5);
const NO_UPSTREAM: &[u8] = b"no upstream is ready";
const NO_UPSTREAM_HINT: Duration = Duration::from_secs(2);

/// A request that the core has taken on.
pub struct Work {
    pub call: u64,
    pub class: usize,
    pub asked: Asked,
    pub secrets: Secrets,
    /// Gone once it has been answered, as the answer may be kept for minutes.
    pub request: Mutex<Option<(Outgoing, Lease)>>,
}

pub struct Flight {
    pub execution: u64,
    pub work: Arc<Work>,
    pub is_retry: bool,
    pub tap: Tap,
    pub tape: Tape,
    /// Unset if no upstream was ready for it.
    pub was_sent: OnceLock<()>,
}

/// Counts an execution against its upstream, however its task ends.
struct Seat<'a> {
    proxy: &'a Proxy,
    member: usize,
}

impl Flight {
    /// Dropping the future hangs up. `demand` counts the calls that run or wait.
    pub async fn run(self: Arc<Self>, proxy: Arc<Proxy>, demand: u64) {
        let is_clean = match self.send(&proxy, demand).await {
            Ok((response, seat)) => self.read(&proxy, response, &seat).await,
            Err(cut) => {
                proxy.tell([self.tap.finish(proxy.now(), cut)]);
                false
            }
        };
        self.tape.end(is_clean);
    }

    async fn send<'a>(
        &self,
        proxy: &'a Proxy,
        demand: u64,
    ) -> Result<(reqwest::Response, Seat<'a>), Option<String>> {
        let request =
            lock(&self.work.request).as_ref().map(|(request, _)| request.clone()).ok_or(None)?;
        // A request that reached no server can go to the next one, whatever the policy.
        for tries_left in (0..proxy.settings.upstreams.len()).rev() {
            let Some(seat) = Seat::take(proxy, demand) else { break };
            if self.was_sent.set(()).is_ok() {
                proxy
                    .recording
                    .iter()
                    .for_each(|recording| recording.forwarded(proxy.now(), &self.work));
            }
            self.tap.sent(proxy.now());
            let upstream = &proxy.settings.upstreams[seat.member];
            match upstream.send(request.clone()).await {
                Err(failure) if failure.never_sent && !failure.is_ours => {
                    lock(&proxy.pool).lost(seat.member);
                    if tries_left == 0 {
                        return Err(Some(failure.words));
                    }
                }
                sent => {
                    proxy.metrics.sent_to(&upstream.endpoint.shown);
                    return sent
                        .map(|response| (response, seat))
                        .map_err(|failure| Some(failure.words));
                }
            }
        }
        let hint = Hint { retry_after: Some(NO_UPSTREAM_HINT), should_retry: None };
        self.tap.headers(503, hint, proxy.now(), drop);
        self.tap.feed(NO_UPSTREAM, proxy.now(), drop);
        Err(None)
    }

    /// Says whether the body ended cleanly.
    async fn read(
        &self,
        proxy: &Arc<Proxy>,
        mut response: reqwest::Response,
        seat: &Seat<'_>,
    ) -> bool {
        let (status, mut events) = (response.status(), Vec::new());
        self.tape.begin(status, http::end_to_end(response.headers()));
        let hint = hint(response.headers(), SystemTime::now());
        self.tap.headers(status.as_u16(), hint, proxy.now(), |event| events.push(event));
        let mut is_committed = !events.is_empty() && proxy.settings.policy.gateway.is_none();
        proxy.tell(events.drain(..));
        let mut is_settled = false;
        loop {
            let chunk = match is_settled {
                true => timeout(LINGER, response.chunk()).await.unwrap_or(Ok(None)),
                false => response.chunk().await,
            };
            let at = proxy.now();
            let cut = match chunk {
                Ok(Some(bytes)) => match self.tape.hold(&bytes) {
                    Held::Full => {
                        Some("the answer is too large to hold until its first token".to_owned())
                    }
                    held => {
                        let execution = self.execution;
                        events.extend(
                            (held == Held::NoReplay).then_some(Event::Overflowed { execution }),
                        );
                        is_settled =
                            is_settled || self.tap.feed(&bytes, at, |event| events.push(event));
                        is_committed |= is_settled || events.iter().any(is_first_token);
                        // Before the bytes: a client that hangs up on the last of them has its answer.
                        proxy.tell(events.drain(..));
                        self.tape.release(is_committed);
                        continue;
                    }
                },
                Ok(None) => None,
                Err(error) => {
                    Some(proxy.settings.upstreams[seat.member].endpoint.failure(error).words)
                }
            };
            let is_clean = cut.is_none();
            proxy.tell((!is_settled).then(|| self.tap.finish(at, cut)));
            return is_clean;
        }
    }
}

fn is_first_token(event: &Event) -> bool {
    matches!(event, Event::Progress { progress: Progress::FirstToken, .. })
}

impl<'a> Seat<'a> {
    fn take(proxy: &'a Proxy, demand: u64) -> Option<Self> {
        let mut pool = lock(&proxy.pool);
        if !proxy.has_choice() {
            // Its own answer, or its refusal of the connection, says more than we could.
            return Some(Self { proxy, member: pool.occupy(0) });
        }
        pool.pick(proxy.now(), demand).map(|member| Self { proxy, member })
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        lock(&self.proxy.pool).release(self.member);
    }
}
