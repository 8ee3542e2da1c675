//! One execution: a request to the server, read to its end on a task of its own.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use reqwest::{RequestBuilder, Response};
use tokio::task::JoinHandle;

use super::endpoint::TransportFailure;
use super::stream::Decoder;
use super::{Requests, Server, retry_after};
use crate::policy::Ending;
use crate::prompts::Prompt;
use crate::record::Observed;
use crate::units::Time;

/// How long to read on after the answer's end, so that the connection can be used again.
const LINGER: Duration = Duration::from_secs(1);

pub enum ExchangeEnd {
    Answered {
        at: Time,
        ending: Ending,
    },
    /// The request could not be sent because this machine ran out of something.
    OurFault(String),
}

pub struct Exchange {
    server: Arc<Server>,
    /// Shared with the task, so that hanging up still tells what had been seen.
    decoder: Arc<Mutex<Decoder>>,
    task: JoinHandle<()>,
}

impl Exchange {
    pub fn start(
        server: &Arc<Server>,
        requests: &Requests,
        (prompt, request_id): (&Prompt, &str),
        (clock, keep_text): (Instant, bool),
        on_end: impl FnOnce(ExchangeEnd) + Send + 'static,
    ) -> Self {
        let body = requests.body(prompt, request_id).to_string().into_bytes();
        let request =
            server.endpoint.load_request(server.endpoint.route(requests.route), request_id, body);
        let decoder =
            Arc::new(Mutex::new(Decoder::new(clock.elapsed(), requests.streams, keep_text)));
        let reader = Reader { server: server.clone(), decoder: decoder.clone(), clock };
        Self { server: server.clone(), decoder, task: tokio::spawn(reader.run(request, on_end)) }
    }

    /// Hangs up if the answer is still coming, and returns what was seen until `at`.
    pub fn close(self, at: Time) -> Observed {
        let mut decoder = lock(&self.decoder);
        if !decoder.has_ended() {
            self.task.abort();
        }
        decoder.observed(at, &self.server.endpoint.secrets)
    }
}

struct Reader {
    server: Arc<Server>,
    decoder: Arc<Mutex<Decoder>>,
    clock: Instant,
}

impl Reader {
    async fn run(self, request: RequestBuilder, on_end: impl FnOnce(ExchangeEnd)) {
        lock(&self.decoder).sent(self.clock.elapsed());
        let mut response = match request.send().await {
            Ok(response) => response,
            Err(error) => return on_end(self.fail(self.server.endpoint.failure(error))),
        };
        let hint = retry_after::parse(response.headers(), SystemTime::now());
        lock(&self.decoder).headers(response.status().as_u16(), hint);
        on_end(self.read(&mut response).await);
        let rest = async { while let Ok(Some(_)) = response.chunk().await {} };
        let _ = tokio::time::timeout(LINGER, rest).await;
    }

    async fn read(&self, response: &mut Response) -> ExchangeEnd {
        loop {
            let bytes = response.chunk().await;
            // Stamped before parsing, so that our own work is not counted as the server's.
            let at = self.clock.elapsed();
            let ending = match bytes {
                Ok(Some(bytes)) => lock(&self.decoder).feed(&bytes, at),
                Ok(None) => Some(lock(&self.decoder).finish(at, None)),
                Err(error) => return self.fail(self.server.endpoint.failure(error)),
            };
            if let Some(ending) = ending {
                return ExchangeEnd::Answered { at, ending };
            }
        }
    }

    fn fail(&self, failure: TransportFailure) -> ExchangeEnd {
        if failure.is_ours {
            return ExchangeEnd::OurFault(failure.words);
        }
        let at = self.clock.elapsed();
        ExchangeEnd::Answered { at, ending: lock(&self.decoder).finish(at, Some(failure.words)) }
    }
}

fn lock(decoder: &Mutex<Decoder>) -> MutexGuard<'_, Decoder> {
    decoder.lock().unwrap_or_else(PoisonError::into_inner)
}
