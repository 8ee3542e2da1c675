//! Sends one execution's request to a real server and reads the reply, on a task of its own.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use tokio::time::timeout;

use super::generator_monitor::GeneratorMonitor;
use crate::api::stream::ReplyObserver;
use crate::backend::Server;
use crate::error::{Error, Result};
use crate::http::timed::reply::Part;
use crate::http::timed::{ConnectionPool, Transfer};
use crate::http::{TransportFailure, content, hint};
use crate::inject::{FaultyExchange, Inlet, Piece};
use crate::policy::Event;
use crate::units::{Time, time};

/// How long to read on after the answer's end, so that the connection can be used again.
const LINGER: Duration = Duration::from_secs(1);

pub struct Exchange {
    pub server: Arc<Server>,
    pub request: Vec<u8>,
    pub closes: bool,
    pub connect_timeout: Option<Duration>,
    pub observer: ReplyObserver,
    pub clock: Instant,
    /// Only a measured repeat has a monitor.
    pub monitor: Option<GeneratorMonitor>,
    /// Only a repeat with faults on its connections has this.
    pub faulty: Option<Box<FaultyExchange>>,
}

impl Exchange {
    /// Dropping the future hangs up. `tell` gets an error if this machine could not send at all.
    pub async fn run(mut self, pool: &ConnectionPool, tell: impl Fn(Result<Event>)) {
        let request = std::mem::take(&mut self.request);
        self.observer.sent(self.clock.elapsed());
        if let Some(faulty) = self.faulty.take() {
            return Box::pin(self.run_with_faults(*faulty, request, pool, tell)).await;
        }
        let (observer, clock, monitor) = (&self.observer, self.clock, &self.monitor);
        let tell_event = |event| tell(Ok(event));
        let mut transfer = match self.connect(pool, request).await {
            Ok(transfer) => transfer,
            Err(cause) => return tell(self.fail(self.failure(&cause), clock.elapsed())),
        };
        let (mut first_read, mut is_shared) = (None, false);
        // The closure runs for every token. With hundreds of streams its data is seldom in the
        // CPU's cache, so it holds what it needs by value, in one place.
        let stream = observer.clone();
        let read = transfer.read(move |part, at| match part {
            Part::Head(status, headers) => {
                stream.content(content(&headers));
                stream.headers(status, hint(&headers, SystemTime::now()), at - clock, tell_event);
                false
            }
            Part::Body(bytes) => {
                let has_ended = stream.feed(bytes, at - clock, tell_event);
                // The parts of one read all have the same time.
                if !is_shared && first_read.is_none_or(|first| first == at) {
                    let chunks = stream.chunks();
                    (first_read, is_shared) = ((chunks > 0).then_some(at), chunks > 1);
                    if is_shared && let Some(monitor) = monitor {
                        monitor.note_shared_first_token();
                    }
                }
                has_ended
            }
        });
        match read.await {
            Err(cause) => {
                if transfer.is_sent {
                    observer.delivered();
                }
                return tell(self.fail(self.failure(&cause), clock.elapsed()));
            }
            Ok(()) if observer.has_ended() => {}
            Ok(()) => tell_event(observer.finish(transfer.arrived() - clock, None)),
        }
        let _ = timeout(LINGER, transfer.read(|_, _| false)).await;
        if !self.closes {
            pool.keep(transfer);
        }
    }

    async fn run_with_faults(
        &self,
        faulty: FaultyExchange,
        request: Vec<u8>,
        pool: &ConnectionPool,
        tell: impl Fn(Result<Event>),
    ) {
        let (observer, clock) = (&self.observer, self.clock);
        let fetch = async |inlet: Inlet| {
            let read = async {
                let mut transfer = self.connect(pool, request).await?;
                observer.delivered();
                let push = |part: Part, at| match part {
                    Part::Head(status, headers) => {
                        !inlet.push(Piece::Head(status, headers), at - clock)
                    }
                    Part::Body(bytes) => {
                        !inlet.push(Piece::Body(bytes.to_vec().into()), at - clock)
                    }
                };
                transfer.read(push).await?;
                if !self.closes {
                    pool.keep(transfer);
                }
                Ok(())
            };
            let failure = read.await.err().map(|cause| self.failure(&cause));
            inlet.push(Piece::End(failure), clock.elapsed());
        };
        let take =
            move |piece, at| match piece {
                Piece::Head(status, headers) => {
                    observer.content(content(&headers));
                    observer.headers(status, hint(&headers, SystemTime::now()), at, |event| {
                        tell(Ok(event))
                    });
                    false
                }
                Piece::Body(bytes) => observer.feed(&bytes, at, |event| tell(Ok(event))),
                Piece::End(failure) => {
                    tell(failure.map_or_else(
                        || Ok(observer.finish(at, None)),
                        |cause| self.fail(cause, at),
                    ));
                    true
                }
            };
        faulty.run(fetch, take).await;
    }

    async fn connect(&self, pool: &ConnectionPool, request: Vec<u8>) -> io::Result<Transfer> {
        let connecting = pool.send(&self.server.endpoint.dialler, request);
        match self.connect_timeout {
            Some(limit) => {
                timeout(limit, connecting).await.unwrap_or_else(|_| Err(too_slow(limit)))
            }
            None => connecting.await,
        }
    }

    fn failure(&self, cause: &io::Error) -> TransportFailure {
        self.server.endpoint.failure_from(cause)
    }

    fn fail(&self, failure: TransportFailure, at: Time) -> Result<Event> {
        if failure.is_ours {
            let words =
                format!("this machine could not open another connection: {}", failure.words);
            return Err(Error::failed(words).help(
                "raise `ulimit -n` or the range of local ports, cap the calls in flight with \
                 `concurrency`, or spread the load over machines with --shard",
            ));
        }
        Ok(self.observer.finish(at, Some(failure.words)))
    }
}

fn too_slow(limit: Duration) -> io::Error {
    let words = format!("no connection was made within the connect_timeout of {}", time(limit));
    io::Error::new(io::ErrorKind::TimedOut, words)
}
