//! Decides which failures to put a command through, and reads its attempts and its triggers off them.

use std::time::Duration;

use futures_util::future::try_join_all;

use super::scripted::{Failure, Script, Treatment};
use super::trial::{Trial, Trials};
use super::{Attempt, Learned, hints, timeouts, waits};
use crate::config::{Streams, Trigger};
use crate::console;
use crate::error::{Error, Result};
use crate::units::{self, counted};

/// If 400 is retried, every 4xx is taken to be. The same goes for 500 and 503 together.
const STATUSES: [u16; 6] = [503, 500, 429, 408, 409, 400];
/// These are tried only if a client tells 500 from 503.
const FURTHER_STATUSES: [u16; 2] = [502, 504];
/// One run that keeps failing gets this share of the budget, so that an endless one leaves time.
const SHARE_OF_ONE_RUN: f64 = 0.6;
/// A command that has its answer must end within this time.
const EXIT_PATIENCE: Duration = Duration::from_secs(15);
/// Up to this many runs wait out timeouts, and would leave fewer jobs no room for anything else.
const TIMEOUT_RUNS: usize = 3;

/// The runs in which every attempt failed in one way.
pub(super) struct Failures {
    pub statuses: Vec<(u16, Trial)>,
    closed: Trial,
    broken_after_token: Trial,
    /// Only a client that streams is put through this.
    broken_after_headers: Option<Trial>,
}

pub async fn from_command(
    name: &str,
    command: Vec<String>,
    budget: Duration,
    jobs: usize,
) -> Result<Learned> {
    let trials = &Trials::new(command, budget, jobs)?;
    let streams = try_an_answer(trials).await?;
    let how = if streams { "streamed" } else { "not streamed" };
    console::progress(format_args!(
        "The command makes one call, which is {how}. Making it fail in many ways, for at most {}",
        units::time(budget)
    ));
    let failing = async {
        let failures = Failures::provoke(trials, streams).await?;
        Ok::<_, Error>((hints::provoke(trials, &failures).await?, failures))
    };
    let ((hints, failures), silences) = match jobs > TIMEOUT_RUNS {
        true => tokio::try_join!(biased; failing, timeouts::provoke(trials))?,
        false => (failing.await?, timeouts::provoke(trials).await?),
    };
    let spans_attempts = silences.limit_spans_attempts(trials, failures.retried_status()).await?;

    let mut learned = Learned::new(
        name,
        format!("{} of `{}`", counted(trials.runs.get(), "run"), trials.program()),
    );
    let all: Vec<&Trial> = failures.all().chain([&silences.before_headers]).collect();
    let longest =
        all.iter().max_by_key(|trial| (trial.attempts.len(), trial.exit.is_some())).copied();
    let longest = longest.cloned().unwrap_or_default();
    learned.attempts_are_exact = (longest.exit.is_some() && longest.attempts.len() > 1)
        || failures.all().all(|trial| trial.exit.is_some());
    if !learned.attempts_are_exact {
        learned.note_unseen(
            "attempts",
            "the command had not given up when watching ended, so there may be more",
        );
    }
    // A call that only one of two loops retried would put its pauses in the wrong places.
    let whole_calls = all
        .iter()
        .filter(|trial| trial.exit.is_none() || trial.attempts.len() == longest.attempts.len());
    let pauses: Vec<_> = whole_calls.flat_map(|trial| waits::of_call(&trial.attempts)).collect();
    let loops = learned.set_retries(&longest.attempts, &pauses);
    silences.set_timeouts(&mut learned, spans_attempts);
    hints.set_rules(&mut learned);
    let retried = |is_retried: &dyn Fn(&[Attempt]) -> bool| {
        (failures.triggers(&silences.before_headers, is_retried), failures.streams(is_retried))
    };
    (learned.layer.retry_on, learned.layer.streams) = retried(&|attempts| attempts.len() > 1);
    failures.note_gaps(&mut learned);
    if let Some(loops @ (inner, _)) = loops {
        let by_inner = |attempts: &[Attempt]| match attempts.get(1).map(|second| second.sdk_retries)
        {
            Some(Some(retries)) => retries > 0,
            second => second.is_some() && attempts.len().is_multiple_of(inner as usize),
        };
        let by_outer = |attempts: &[Attempt]| {
            attempts.len() > if by_inner(attempts) { inner as usize } else { 1 }
        };
        learned.split(loops, [retried(&by_outer), retried(&by_inner)]);
    }
    Ok(learned)
}

/// Checks that the command makes one call and then ends. Returns whether that call is streamed.
async fn try_an_answer(trials: &Trials) -> Result<bool> {
    let lingers = |attempts: &[Attempt], now| {
        attempts.first().is_some_and(|first| now > first.arrived + EXIT_PATIENCE)
    };
    let Trial { attempts, exit, output, refusal, watched_until } =
        trials.run(Script::always(Treatment::Answer), lingers).await?;
    let (program, waited) = (trials.program(), units::time(watched_until));
    let use_url =
        "have it take its base URL from OPENAI_BASE_URL, or put {url} among its arguments";
    let (words, cure) = match (&attempts[..], exit, refusal) {
        ([], _, Some(refusal)) => (
            format!(
                "asked for something that cannot be answered ({})",
                console::excerpt(&refusal, 200)
            ),
            "have it call chat completions, completions, Responses, Messages, or Ollama's chat or generate",
        ),
        ([], None, _) => (format!("made no call in {waited}, and did not end"), use_url),
        ([], Some(status), _) if status.success() => {
            ("ended without making a call".to_owned(), use_url)
        }
        ([], Some(status), _) => {
            (format!("failed before it made a call ({status})"), "run it by hand, and correct it")
        }
        ([_], None, _) => (
            format!("got its answer, but had not ended after {waited}"),
            "have it end after one call, as only its end shows that it has given up",
        ),
        ([only], Some(status), _) => {
            if !status.success() {
                console::warning(format_args!(
                    "`{program}` failed although its call got a made-up answer ({status}){output}"
                ));
            }
            return Ok(only.streams);
        }
        (several, ..) => (
            format!("made {} although none failed", counted(several.len() as u64, "call")),
            "have it make one call, as further ones cannot be told from retries",
        ),
    };
    Err(Error::failed(format!("`{program}` {words}{output}")).help(cure))
}

pub(super) fn status(status: u16) -> Failure {
    Failure { status, ..Failure::default() }
}

impl Failures {
    async fn provoke(trials: &Trials, streams: bool) -> Result<Self> {
        let patience = trials.budget.mul_f64(SHARE_OF_ONE_RUN);
        let is_endless = |attempts: &[Attempt], now| {
            attempts.first().is_some_and(|first| now > first.arrived + patience)
        };
        let always = |treatment| trials.run(Script::always(treatment), is_endless);
        let of_status =
            async |code| Ok::<_, Error>((code, always(Treatment::Fail(status(code))).await?));
        let after_headers = async {
            if streams { always(Treatment::BreakAfterHeaders).await.map(Some) } else { Ok(None) }
        };
        let (mut statuses, closed, broken_after_token, broken_after_headers) = tokio::try_join!(
            biased;
            try_join_all(STATUSES.map(of_status)),
            always(Treatment::Close),
            always(Treatment::BreakAfterToken),
            after_headers
        )?;
        if statuses[0].1.attempts.len() != statuses[1].1.attempts.len() {
            statuses.extend(try_join_all(FURTHER_STATUSES.map(of_status)).await?);
        }
        Ok(Self { statuses, closed, broken_after_token, broken_after_headers })
    }

    fn all(&self) -> impl Iterator<Item = &Trial> {
        let others =
            [&self.closed, &self.broken_after_token].into_iter().chain(&self.broken_after_headers);
        self.statuses.iter().map(|(_, trial)| trial).chain(others)
    }

    pub fn retried_statuses(&self) -> impl Iterator<Item = &(u16, Trial)> {
        self.statuses.iter().filter(|(_, trial)| trial.attempts.len() > 1)
    }

    fn retried_status(&self) -> Option<u16> {
        self.retried_statuses().next().map(|&(code, _)| code)
    }

    /// Lists the failures after which `is_retried` holds. One that was not seen counts as retried,
    /// because a storm that is too mild would flatter.
    fn triggers(&self, silence: &Trial, is_retried: &dyn Fn(&[Attempt]) -> bool) -> Vec<Trigger> {
        let holds = |trial: &Trial| is_retried(&trial.attempts) || trial.is_undecided();
        let of_status =
            |code| self.statuses.iter().any(|(tried, trial)| *tried == code && holds(trial));
        let (any_4xx, any_5xx) = (of_status(400), of_status(500) && of_status(503));
        let mut codes: Vec<_> = self.statuses.iter().map(|&(code, _)| code).collect();
        codes.retain(|&code| of_status(code) && !if code < 500 { any_4xx } else { any_5xx });
        codes.sort_unstable();
        // An SDK does not retry a stream that broke, but does retry any other answer that did.
        let is_broken_retried = holds(&self.broken_after_token)
            || (self.broken_after_headers.is_some() && holds(&self.closed));
        let kinds = [
            (holds(silence), Trigger::Timeout),
            (holds(&self.closed), Trigger::Connection),
            (is_broken_retried, Trigger::BrokenStream),
        ];
        let classes = [(any_4xx, Trigger::AnyClientError), (any_5xx, Trigger::AnyServerError)];
        let held = |(holds, trigger): (bool, Trigger)| holds.then_some(trigger);
        let codes = codes.into_iter().map(Trigger::Status);
        kinds
            .into_iter()
            .filter_map(held)
            .chain(codes)
            .chain(classes.into_iter().filter_map(held))
            .collect()
    }

    /// Tells how far a stream may come, and `is_retried` still hold.
    fn streams(&self, is_retried: &dyn Fn(&[Attempt]) -> bool) -> Streams {
        match &self.broken_after_headers {
            Some(trial) if !is_retried(&self.broken_after_token.attempts) => {
                match is_retried(&trial.attempts) {
                    true => Streams::UntilFirstToken,
                    false => Streams::UntilHeaders,
                }
            }
            _ => Streams::Always,
        }
    }

    fn note_gaps(&self, learned: &mut Learned) {
        if self.broken_after_headers.is_none() {
            learned.note_unseen("streams", "the command's call is not streamed");
        }
        if self.all().any(Trial::is_undecided) {
            learned.note_unseen(
                "retry_on",
                "some failures were neither retried nor given up in time, and count as retried",
            );
        }
        if !learned.layer.retry_on.contains(&Trigger::Connection) {
            learned.note_unseen(
                "retry_on",
                "a connection that is refused was not tried, only one that is closed",
            );
        }
    }
}

impl Trial {
    /// Tells whether the command had neither retried nor given up when watching ended.
    pub(super) fn is_undecided(&self) -> bool {
        self.exit.is_none() && self.attempts.len() <= 1
    }
}
