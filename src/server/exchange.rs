//! One execution on a real server: its request, read to its end on a task of its own.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use reqwest::RequestBuilder;

use super::{Server, Tap, retry_after};
use crate::error::{Error, Result};
use crate::policy::Event;

/// How long to read on after the answer's end, so that the connection can be used again.
const LINGER: Duration = Duration::from_secs(1);

pub struct Exchange {
    pub server: Arc<Server>,
    pub tap: Tap,
    pub clock: Instant,
}

impl Exchange {
    /// Dropping the future hangs up. `tell` gets an error if this machine could not send at all.
    pub async fn run(self, request: RequestBuilder, tell: impl Fn(Result<Event>)) {
        let Self { tap, clock, .. } = &self;
        let tell_event = |event| tell(Ok(event));
        tap.sent(clock.elapsed());
        let mut response = match request.send().await {
            Ok(response) => response,
            Err(error) => return tell(self.fail(error)),
        };
        let hint = retry_after::hint(response.headers(), SystemTime::now());
        tap.headers(response.status().as_u16(), hint, clock.elapsed(), tell_event);
        loop {
            let bytes = response.chunk().await;
            // Stamped before parsing, so that our own work is not counted as the server's.
            let at = clock.elapsed();
            match bytes {
                Ok(Some(bytes)) if tap.feed(&bytes, at, tell_event) => break,
                Ok(Some(_)) => {}
                Ok(None) => return tell_event(tap.finish(at, None)),
                Err(error) => return tell(self.fail(error)),
            }
        }
        let rest = async { while let Ok(Some(_)) = response.chunk().await {} };
        let _ = tokio::time::timeout(LINGER, rest).await;
    }

    fn fail(&self, error: reqwest::Error) -> Result<Event> {
        let failure = self.server.endpoint.failure(error);
        if failure.is_ours {
            let words =
                format!("this machine could not open another connection: {}", failure.words);
            return Err(Error::failed(words)
                .help("raise `ulimit -n`, or cap the calls in flight with `concurrency`"));
        }
        Ok(self.tap.finish(self.clock.elapsed(), Some(failure.words)))
    }
}
