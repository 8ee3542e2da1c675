//! Finds out what a real server does with abandoned work, and when it sends a stream's headers.
//!
//! Each trial fills every slot with a long stream, queues requests behind them, and hangs up on one
//! stream. The time until the last request gets its first token shows what the server did before.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::pass::Exchange;
use super::reset;
use super::target::{Site, Target};
use crate::api::stream::{ObserverSettings, ReplyObserver};
use crate::api::{Freshness, Requests};
use crate::backend::Server;
use crate::config::Sampling;
use crate::console;
use crate::http::timed::ConnectionPool;
use crate::os::unique_id;
use crate::policy::Event;
use crate::terms::{
    AbandonedQueued, AbandonedRunning, Ending, Handling, HeadersSent, Progress, Prompt,
};

/// It breaks off in a sentence, so that a bare completion goes on with text and not with an end token.
const LONG_ANSWER: &str =
    "Write a very long story about a ship, in many chapters. It begins: The ship left the";
/// This sentence of about 12 tokens is repeated to make a prompt long.
const FILLER: &str = "On the next day the ship sailed on through the rain. ";
const FILLER_TOKENS: u64 = 12;
const USUAL_CONTEXT: u64 = 2048;
const MOST_TOKENS: u64 = 4096;
const MOST_STREAMS: usize = 2048;
const MOST_TRIES: u32 = 5;
/// A prefill of this length stands out from the time that any request takes.
const CLEAR_PREFILL: Duration = Duration::from_millis(150);
/// Shorter times than this are not told apart.
const SHORTEST: Duration = Duration::from_millis(20);
/// llama.cpp looks for closed connections once a second, so a server gets this long to notice one.
const TIME_TO_NOTICE: Duration = Duration::from_millis(1500);
/// A request that has had no token after this long is taken to be in the queue.
const TIME_TO_QUEUE: Duration = Duration::from_millis(300);
/// No wait for the server lasts longer.
const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(5);

struct Probe<'a> {
    target: &'a Target,
    server: &'a Arc<Server>,
    most_tokens: u64,
    slots: Option<usize>,
    /// A long prompt has this many sentences, and takes this long on an idle server.
    sentences: u64,
    prefill: Duration,
}

/// Dropping a request hangs up on it.
struct Request {
    sent: Instant,
    seen: Arc<Seen>,
    task: JoinHandle<()>,
}

#[derive(Default)]
struct Seen {
    headers: OnceLock<Instant>,
    first_token: OnceLock<Instant>,
    end: OnceLock<Instant>,
}

pub async fn run(target: &Target) -> Handling {
    let server = match &target.site {
        Site::Real(all) => &all[0].server,
        Site::Simulated(simulated) => return simulated.profile.handling(),
    };
    console::progress("Probing what the server does with abandoned requests");
    let pinned = |name| target.pin.count(name);
    let mut probe = Probe {
        target,
        server,
        most_tokens: (pinned("runtime.context_length").unwrap_or(USUAL_CONTEXT) / 2)
            .min(target.job.preparation.probe_tokens.unwrap_or(MOST_TOKENS).min(MOST_TOKENS)),
        slots: pinned("runtime.slots").map(|slots| slots as usize),
        sentences: 4,
        prefill: Duration::ZERO,
    };
    let mut found = Handling::default();
    let limit = target.job.preparation.time_limit.unwrap_or(Duration::MAX);
    // What was not found out in time stays unknown.
    let _ = tokio::time::timeout(limit, probe.fill_in(&mut found)).await;
    console::progress(format_args!("The probe found that {}", found.words()));
    found
}

impl Probe<'_> {
    /// Stops at the first trial that keeps going wrong, and leaves the rest unknown.
    async fn fill_in(&mut self, found: &mut Handling) -> Option<()> {
        let headers_lead = self.size_long_prompt().await?;
        let comes_late = self.prefill >= SHORTEST * 2 && headers_lead < self.prefill / 2;
        found.headers = comes_late.then_some(HeadersSent::WithFirstToken);

        let (last, freed) = self.retrying(async |probe| probe.queue_behind(0).await).await?;
        if let Some(&headers) = last.seen.headers.get() {
            let early = (headers_lead >= SHORTEST).then_some(HeadersSent::OnStart);
            let on_arrival = (headers < freed).then_some(HeadersSent::OnArrival);
            found.headers = on_arrival.or(found.headers).or(early);
        }
        let Some(plain_wait) = last.first_token_after(freed) else {
            found.abandoned_running = Some(AbandonedRunning::Finished);
            found.abandoned_queued = Some(AbandonedQueued::Kept);
            return Some(());
        };
        drop(last);

        let abandoned = (1.0 / self.prefill.as_secs_f64()).clamp(4.0, 64.0) as u32;
        let (last, freed) =
            self.retrying(async |probe| probe.queue_behind(abandoned).await).await?;
        let half_their_work = self.prefill * abandoned / 2;
        let was_kept =
            last.first_token_after(freed).is_none_or(|wait| wait > plain_wait + half_their_work);
        let queued = if was_kept { AbandonedQueued::Kept } else { AbandonedQueued::Dropped };
        found.abandoned_queued = (half_their_work >= SHORTEST).then_some(queued);
        drop(last);

        let stops = self.retrying(async |probe| probe.stops_unstreamed(plain_wait).await).await?;
        found.abandoned_running = Some(match stops {
            false => AbandonedRunning::StoppedAtNextWrite,
            // Only a prompt of several batches could show whether prefill is cut short.
            true => match self.server.kind.simulated().abandoned_running {
                AbandonedRunning::StoppedAfterPrefill => AbandonedRunning::StoppedAfterPrefill,
                _ => AbandonedRunning::Stopped,
            },
        });
        Some(())
    }

    /// A model that cannot ignore its end token sometimes ends a long answer early, and spoils a trial.
    async fn retrying<T>(&mut self, trial: impl AsyncFn(&mut Self) -> Option<T>) -> Option<T> {
        let began = Instant::now();
        for _ in (0..MOST_TRIES).take_while(|_| began.elapsed() < PATIENCE) {
            if let Some(found) = trial(self).await {
                return Some(found);
            }
        }
        None
    }

    /// Lengthens the long prompt until its prefill stands out, and returns how long before its first
    /// token its headers came.
    async fn size_long_prompt(&mut self) -> Option<Duration> {
        loop {
            let request = self.send(self.sentences, 1, true);
            until(PATIENCE, || request.has_ended()).await;
            self.prefill = request.first_token_after(request.sent)?.max(POLL);
            let longer = self.sentences * 4;
            if self.prefill >= CLEAR_PREFILL || longer * FILLER_TOKENS > self.most_tokens {
                return request.first_token_after(*request.seen.headers.get()?);
            }
            self.sentences = longer;
        }
    }

    /// Queues a long prompt behind `abandoned` others whose clients have gone, and frees one slot.
    /// Returns that request, and when the slot was freed.
    async fn queue_behind(&mut self, abandoned: u32) -> Option<(Request, Instant)> {
        let mut streams = self.fill_slots().await?;
        if abandoned > 0 {
            let long = |_| self.send(self.sentences, 1, true);
            let requests: Vec<_> = (0..abandoned).map(long).collect();
            sleep(TIME_TO_QUEUE).await;
            drop(requests);
            sleep(TIME_TO_NOTICE).await;
        }
        let last = self.send(self.sentences, 1, true);
        let freed = free_a_slot(&mut streams, &last).await?;
        until(TIME_TO_NOTICE * 2 + self.prefill * (abandoned + 4), || last.has_ended()).await;
        // A stream that ended by itself has freed a second slot.
        (!streams.iter().any(Request::has_ended)).then_some((last, freed))
    }

    /// Says whether the server stops an unstreamed answer, to which it has nothing to write.
    async fn stops_unstreamed(&mut self, plain_wait: Duration) -> Option<bool> {
        let mut streams = self.fill_slots().await?;
        let unstreamed = self.send(0, self.most_tokens, false);
        free_a_slot(&mut streams, &unstreamed).await?;
        sleep(plain_wait).await;
        streams.push(unstreamed);
        let last = self.send(0, 1, true);
        free_a_slot(&mut streams, &last).await?;
        until(TIME_TO_NOTICE + plain_wait, || last.has_ended()).await;
        (!streams.iter().any(Request::has_ended)).then(|| last.has_started())
    }

    /// Returns a running stream for each slot. Unknown slots are counted by sending ever more
    /// streams, until some have to wait.
    async fn fill_slots(&mut self) -> Option<Vec<Request>> {
        let (mut streams, began) = (Vec::new(), Instant::now());
        let mut wanted = self.slots.unwrap_or(2);
        self.wait_until_idle().await?;
        while wanted <= MOST_STREAMS && began.elapsed() < PATIENCE {
            let added = (wanted - streams.len()) as u32;
            streams.resize_with(wanted, || self.send(0, self.most_tokens, true));
            // The prompts of one batch all get their first tokens at its end.
            let longest_batch = (self.prefill * added.max(4)).min(PATIENCE);
            until(TIME_TO_QUEUE + longest_batch, || streams.iter().all(Request::has_started)).await;
            let running = streams.iter().filter(|stream| stream.has_started()).count();
            if running == 0 || streams.iter().any(Request::has_ended) {
                return None;
            } else if self.slots == Some(running) {
                return Some(streams);
            } else if running < wanted {
                // The streams that wait may stay in the queue, so the trial begins again without them.
                streams.clear();
                self.wait_until_idle().await?;
                self.slots = Some(running);
            }
            wanted = self.slots.unwrap_or(wanted * 2);
        }
        None
    }

    async fn wait_until_idle(&self) -> Option<()> {
        reset::wait_until_idle(self.target, PATIENCE).await.is_none().then_some(())
    }

    fn send(&self, sentences: u64, max_tokens: u64, stream: bool) -> Request {
        let (server, workload) = (self.server.clone(), &self.target.job.workload);
        let (api, id, clock) =
            (workload.prompts.endpoint, format!("unmeasured-{}", unique_id()), Instant::now());
        let sampling =
            Sampling { stream, ignore_eos: true, stop: Vec::new(), ..workload.sampling.clone() };
        let requests = Requests::new(api, &server.kind.backend().dialect, &server.model, &sampling);
        let prompt = Prompt::from_user(&(FILLER.repeat(sentences as usize) + LONG_ANSWER));
        let body =
            requests.call_body(prompt, &id, &Freshness::Fresh { shared_messages: 0 }, max_tokens);
        let settings = ObserverSettings { keep_text: false, keep_replay: false, byte_grain: None };
        let exchange = Exchange {
            request: server.outgoing(&requests, None).request(&id, body.to_string().as_bytes()),
            server,
            closes: true,
            connect_timeout: Some(PATIENCE),
            observer: ReplyObserver::new(0, api, Duration::ZERO, stream, settings),
            clock,
            monitor: None,
            faulty: None,
        };
        let seen = Arc::<Seen>::default();
        let heard = seen.clone();
        let tell = move |event| {
            // An answer of one token has no text if that token is a special one.
            if let Ok(Event::Answered { ending: Ending::Empty, at, .. }) = event {
                heard.first_token.get_or_init(|| clock + at);
            }
            let (moment, at) = match event {
                Ok(Event::Progress { progress: Progress::Bytes, at, .. }) => (&heard.headers, at),
                Ok(Event::Progress { at, .. }) => (&heard.first_token, at),
                _ => (&heard.end, clock.elapsed()),
            };
            moment.get_or_init(|| clock + at);
        };
        let task =
            tokio::spawn(async move { exchange.run(&ConnectionPool::default(), tell).await });
        Request { sent: clock, seen, task }
    }
}

/// Hangs up on the last of `running`. Returns `None` unless `queued` was waiting for its slot.
async fn free_a_slot(running: &mut Vec<Request>, queued: &Request) -> Option<Instant> {
    sleep(TIME_TO_QUEUE).await;
    let was_full = !running.iter().chain([queued]).any(Request::has_ended) && !queued.has_started();
    running.pop();
    was_full.then(Instant::now)
}

async fn until(limit: Duration, is_so: impl Fn() -> bool) {
    let began = Instant::now();
    while !is_so() && began.elapsed() < limit {
        sleep(POLL).await;
    }
}

impl Request {
    fn has_started(&self) -> bool {
        self.seen.first_token.get().is_some()
    }

    fn has_ended(&self) -> bool {
        self.seen.end.get().is_some()
    }

    fn first_token_after(&self, moment: Instant) -> Option<Duration> {
        Some(self.seen.first_token.get()?.saturating_duration_since(moment))
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.task.abort();
    }
}
