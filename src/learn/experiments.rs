//! Puts a command through all experiments, and makes one layer of what they show.

use std::time::Duration;

use super::failures::Failures;
use super::scripted::{Script, Treatment};
use super::trial::{Trial, Trials};
use super::{Attempt, Learned, hints, timeouts, waits};
use crate::console;
use crate::error::{Error, Result};
use crate::units::{self, counted};

/// A command that has its answer must end within this time.
const EXIT_PATIENCE: Duration = Duration::from_secs(15);
/// Up to this many runs wait out timeouts, and would leave fewer jobs no room for anything else.
const TIMEOUT_RUNS: usize = 3;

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
    let ((hints, mut failures), silences) = match jobs > TIMEOUT_RUNS {
        true => tokio::try_join!(biased; failing, timeouts::provoke(trials))?,
        false => (failing.await?, timeouts::provoke(trials).await?),
    };
    let spans_attempts = silences.limit_spans_attempts(trials, failures.retried_status()).await?;
    failures.sample_pauses(trials).await?;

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
