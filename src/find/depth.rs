//! Measures speed and memory against the length of the prompt, up to the longest that meets the limits.

use serde::Serialize;

use super::search_context::Entry;
use super::{Answer, Found, SearchContext, Standing, Step, limits};
use crate::analysis::{Finding, Summary};
use crate::config::{
    InTokens, Length, Lengths, Load, Phase, PromptSource, Reuse, Synthetic, TaskShape,
};
use crate::console;
use crate::error::{Error, Exit, Result};
use crate::input::Origin;
use crate::plan::Job;
use crate::record::Run;
use crate::terms::WarningCode;
use crate::units::{count, figure};

const FIRST_LENGTH: u64 = 256;
/// A server that does not tell its context length is tried up to this.
const LONGEST_UNTOLD: u64 = 131_072;
/// No made-up prompt is longer.
const LONGEST: u64 = 1_000_000;
/// This much of the context stays free, as a prompt's size is not exact.
const SPARE_SHARE: f64 = 0.01;
const SPARE_TOKENS: u64 = 8;
/// The search ends once a length that misses is at most this many times one that passes.
const NEAR_ENOUGH: f64 = 1.1;

pub struct Settings {
    /// These lengths are tried in place of a search, unless there are none.
    pub lengths: Vec<u64>,
    /// These limits replace the workload's, unless there are none.
    pub limits: Vec<String>,
    pub concurrency: u64,
    /// Each repeat has at least this many calls for each call in flight.
    pub rounds: u64,
}

#[derive(Serialize)]
pub struct Depths {
    pub limits: Vec<String>,
    pub concurrency: u64,
    /// This is the server's limit for a prompt and its answer together, if it tells it.
    pub context_length: Option<u64>,
    /// This is the length of the last step before the first that did not pass.
    pub longest: Option<u64>,
    /// The steps are sorted by length, shortest first.
    pub steps: Vec<Depth>,
}

#[derive(Clone, Serialize)]
pub struct Depth {
    /// The prompts were made to this many tokens, and the server counted the next field's mean.
    pub length: u64,
    pub prompt_tokens: Option<f64>,
    /// This goes by the server's own prefill time, or else by TTFT.
    pub prefill_tokens_per_s: Option<f64>,
    /// This is the speed of one answer.
    pub decode_tokens_per_s: Option<f64>,
    pub peak_gpu_memory_mib: Option<f64>,
    pub peak_kv_use_pct: Option<f64>,
    #[serde(flatten)]
    pub step: Step,
}

struct Search<'a> {
    context: SearchContext<'a>,
    limits: Vec<(String, Origin)>,
    calls: u64,
    depths: Depths,
    has_died: bool,
}

pub async fn find(mut context: SearchContext<'_>, settings: Settings) -> Result<Found> {
    let workload = context.workload()?;
    if workload.classes.len() > 1 {
        return Err(Error::input(
            "a depth is that of one kind of traffic, and this workload has several classes",
        )
        .at(workload.origin("class"))
        .help("give --url and --model in place of the workload"));
    }
    let (limits, fewest_calls) = limits::steady(&mut context, &workload, &settings.limits, true)?;
    let depths = Depths {
        limits: limits.iter().map(|(text, _)| text.clone()).collect(),
        concurrency: settings.concurrency,
        context_length: None,
        longest: None,
        steps: Vec::new(),
    };
    let calls = fewest_calls.max(settings.rounds * settings.concurrency);
    let mut search = Search { context, limits, calls, depths, has_died: false };
    let job = search.job(settings.lengths.last().copied().unwrap_or(FIRST_LENGTH))?;
    let policy = job.policy_under(search.context.policy.as_ref())?;
    search.context.warn_about_fit(&job);
    let answer_tokens = job.workload.classes[0].max_tokens;
    if settings.lengths.is_empty() {
        search.narrow(answer_tokens).await?;
    }
    for &length in &settings.lengths {
        if !search.take(length).await? {
            break;
        }
    }

    let (best, missed) = search.edge();
    let words = search.words(best.as_ref(), missed.as_ref(), settings.lengths.is_empty());
    let exit = match (&best, &missed) {
        (Some(_), _) => Exit::Done,
        (None, Some(first)) if first.step.result == Finding::Inconclusive => Exit::Inconclusive,
        (None, _) => Exit::No,
    };
    let Search { context, depths, .. } = search;
    let standing = if context.profile.is_some() { Standing::Predicted } else { Standing::Measured };
    let depths = Depths { longest: best.map(|best| best.length), ..depths };
    Ok(context.found(&job.workload, &policy, standing, exit, &words, Answer::Depth(depths)))
}

impl Search<'_> {
    async fn narrow(&mut self, answer_tokens: u64) -> Result<()> {
        let mut length = FIRST_LENGTH;
        while self.take(length).await? {
            let room = |context: u64| {
                ((context as f64 * (1.0 - SPARE_SHARE)) as u64)
                    .saturating_sub(answer_tokens + SPARE_TOKENS)
            };
            let longest = self.depths.context_length.map_or(LONGEST_UNTOLD, room).min(LONGEST);
            if length >= longest {
                break;
            }
            length = longest.min(length * 2);
        }
        while let (Some(best), Some(missed)) = self.edge()
            && missed.length as f64 > best.length as f64 * NEAR_ENOUGH
            && !self.has_died
        {
            self.take((best.length * missed.length).isqrt()).await?;
        }
        Ok(())
    }

    /// Returns whether the length passes.
    async fn take(&mut self, length: u64) -> Result<bool> {
        let (job, name) = (self.job(length)?, format!("length-{length}"));
        let policy = job.policy_under(self.context.policy.as_ref())?;
        let (entry, simulation) =
            (Entry { name: name.clone(), job, policy }, self.context.profile.clone());
        let (run, summary) = match self.context.run(vec![entry], simulation).await {
            Ok(mut runs) => runs.remove(0),
            // A server that refuses every prompt of this length has answered the question.
            Err(error) if error.exit == Exit::Failed && !self.depths.steps.is_empty() => {
                (self.context.conclude)(&self.context.out.join(&name)).map_err(|_| error)?
            }
            Err(error) => return Err(error),
        };
        self.has_died = summary.warning(WarningCode::ServerDied).is_some();
        let pin = &run.header.pin;
        let simulated = pin.count("runtime.kv_tokens").filter(|_| run.header.simulation.is_some());
        self.depths.context_length = pin.count("runtime.context_length").or(simulated);
        let depth = Depth::of(length, &run, &summary)?;
        let passes = depth.step.passes() && !self.has_died;
        let outcome = if passes { "passes".to_owned() } else { depth.step.reasons.join("; ") };
        console::progress(format_args!("Prompts of {} tokens: {outcome}", count(length)));
        self.depths.steps.push(depth);
        self.depths.steps.sort_by_key(|depth| depth.length);
        Ok(passes)
    }

    fn job(&self, length: u64) -> Result<Job> {
        self.context.job(|workload| {
            let shape = InTokens {
                tokens: Lengths::Between([length; 2]),
                shared_tokens: 0,
                output_tokens: None,
                count: self.calls.max(2),
            };
            let source = PromptSource::Synthetic(Synthetic::Tokens(shape));
            (workload.classes[0].prompts, workload.classes[0].task_shape) =
                (source.clone(), TaskShape::OneCall);
            (workload.prompts.source, workload.prompts.reuse) = (Some(source), Reuse::Fresh);
            // Made-up words get short answers, which would say little of the speed of decoding.
            workload.sampling.ignore_eos = true;
            workload.faults.clear();
            let first = workload.phases.swap_remove(0);
            let (length, concurrency) = (Length::Calls(self.calls), Some(self.depths.concurrency));
            workload.phases = vec![Phase {
                load: Load::Closed,
                length,
                concurrency,
                ramp_to: None,
                trace: None,
                ..first
            }];
            (workload.quick, workload.probe, workload.quality.expect, workload.quality.judge) =
                (false, false, None, None);
            workload.limits.clone_from(&self.limits);
        })
    }

    /// Returns the last step of those that pass from the shortest up, and the step after it.
    fn edge(&self) -> (Option<Depth>, Option<Depth>) {
        let steps = &self.depths.steps;
        let passed = steps.iter().take_while(|depth| depth.step.passes()).count();
        (steps[..passed].last().cloned(), steps.get(passed).cloned())
    }

    fn words(&self, best: Option<&Depth>, missed: Option<&Depth>, is_search: bool) -> String {
        let meet = if self.limits.is_empty() { "are answered" } else { "meet the limits" };
        let missed = missed.map(|Depth { length, step, .. }| {
            let outcome = if step.result == Finding::Fail { "fail" } else { "are undecided" };
            format!("prompts of {} tokens {outcome} ({})", count(*length), step.reasons.join("; "))
        });
        let Some(best) = best else {
            return format!("no length was found: even {}", missed.unwrap_or_default());
        };
        let is_all = is_search && self.depths.context_length.is_some();
        let beyond = if is_all {
            "that is all that the context holds beside the answer"
        } else {
            "no longer ones were tried"
        };
        let first = &self.depths.steps[0];
        let speeds = first
            .decode_tokens_per_s
            .zip(best.decode_tokens_per_s)
            .filter(|_| first.length < best.length);
        let speeds = speeds.map(|(short, long)| {
            format!(
                ". After a prompt of {} tokens an answer comes at {} tokens a second, against {} after {}", count(best.length),
                figure(long),
                figure(short),
                count(first.length)
            )
        });
        format!(
            "prompts of up to {} tokens {meet}; {}{}",
            count(best.length),
            missed.as_deref().unwrap_or(beyond),
            speeds.unwrap_or_default()
        )
    }
}

impl Depth {
    fn of(length: u64, run: &Run, summary: &Summary) -> Result<Self> {
        let (warm, mut step) = (&summary.warm, Step::of(run, summary, None)?);
        let errors = warm.errors.first().map(|error| console::excerpt(&error.message, 160));
        let truncation = summary
            .warning(WarningCode::PromptTruncated)
            .map(|_| "the server cut the prompts short".to_owned());
        // With so few calls, a single failure says that the length is too long.
        if let Some(why) = truncation.or(errors) {
            step.result = Finding::Fail;
            step.reasons = vec![why];
        }
        let mean = |tokens: u64| tokens as f64 / warm.completed as f64;
        let prompt_tokens = warm.prompt_tokens.filter(|_| warm.completed > 0).map(mean);
        let computed = prompt_tokens.map(|all| all - warm.cached_tokens.map_or(0.0, mean));
        let prefill_ms = warm
            .prefill_ms
            .or(warm.ttft_ms)
            .and_then(|times| times.mean.ms())
            .filter(|&ms| ms > 0.0);
        Ok(Self {
            length,
            prompt_tokens,
            prefill_tokens_per_s: computed.zip(prefill_ms).map(|(tokens, ms)| tokens * 1e3 / ms),
            decode_tokens_per_s: warm.rates.output_tokens_per_s_per_user,
            peak_gpu_memory_mib: warm.peak_gpu_memory_mib,
            peak_kv_use_pct: warm.peak_kv_use_pct,
            step,
        })
    }
}
