//! Fits the simulated server to a real run.
//!
//! The run's requests are replayed on the simulated server, and its speeds are moved until the
//! times agree. The times of a quarter of the requests take no part in that, and show the error.

mod lengths;
mod minimise;
mod misfit;
mod peaks;
mod range;
mod replay;
mod requests;
mod search;
mod told;
mod unknown;

use serde::Serialize;
use serde_json::json;

use crate::analysis::{Summary, sentence};
use crate::error::{Error, Exit, Result};
use crate::record::{self, Run};
use crate::sim::{Fitted, ServerProfile};
use crate::terms::{Warning, WarningCode};
use crate::units::{count, figure};
use peaks::Peaks;
use requests::{Request, Requests, Times};
pub use told::Sizes;
use told::Told;

/// A fit needs this many requests, of which a quarter are held out.
pub const FEWEST_REQUESTS: usize = 12;
/// With fewer requests than this, the fit is said to be rough.
const ENOUGH_REQUESTS: usize = 30;
/// With `first`, at least this many must be on each side.
const FEWEST_ON_A_SIDE: usize = 5;
/// Past this error, a verdict on recovery can flip.
const TOLERATED_BIAS: f64 = 0.15;
const TOLERATED_ERROR: f64 = 0.3;

#[derive(Serialize)]
pub struct Fit {
    pub format: u64,
    pub verdict: String,
    pub server: ServerProfile,
    pub fitted_requests: u64,
    pub held_out_requests: u64,
    /// The errors are measured on the held-out requests.
    pub errors: Vec<Miss>,
    /// How many times as long as the fit has it the server took, in each stretch of the run.
    pub slowness_by_stretch: Vec<f64>,
    pub warnings: Vec<Warning>,
}

/// A miss says how far the simulated times lie from the real ones.
#[derive(Serialize)]
pub struct Miss {
    pub figure: &'static str,
    pub measured_mean_ms: f64,
    pub predicted_mean_ms: f64,
    /// This is the median of the requests' absolute errors, each as a share of the real time.
    pub median_error_pct: f64,
    pub p90_error_pct: f64,
}

impl Fit {
    /// With `first`, so many requests are fitted to, and all later ones are held out.
    pub fn of(run: &Run, given: Sizes, first: Option<usize>) -> Result<Self> {
        refuse_indirect(run)?;
        // Lost requests would make the server look slow for the load that is left.
        run.refuse_damage()?;
        let requests = Requests::read(run, first)?;
        let (fitted, held_out) = (requests.fitted().count(), requests.held_out().count());
        if fitted + held_out < FEWEST_REQUESTS {
            return Err(too_thin(format!(
                "it takes {FEWEST_REQUESTS} completed warm requests with token counts, before any \
                 that was given up, and there are {}",
                fitted + held_out
            )));
        }
        if first.is_some() && fitted.min(held_out) < FEWEST_ON_A_SIDE {
            let words = format!("that would fit to {fitted} requests, and hold out {held_out}");
            let cure = format!("leave at least {FEWEST_ON_A_SIDE} on each side");
            return Err(Error::input(words).at("--first").help(cure));
        }
        let (mut warnings, summary, peaks) =
            (Vec::new(), Summary::of(run)?, Peaks::of(run, &requests)?);
        let told = Told::of(run, given, &requests, &peaks, &mut warnings)?;
        warnings.extend(check_slots(told.sizes, &peaks)?);
        let mut model = search::fit(told, &requests, &peaks, &mut warnings);
        model.prompt_tokens = lengths::prompt_tokens(&requests);
        model.short_answers = lengths::short_answers(&requests);
        match summary.cold_start.as_ref().and_then(|cold| cold.load_ms) {
            Some(ms) => model.load_time = std::time::Duration::from_millis(ms as u64),
            None => warnings.push(Warning::new(
                WarningCode::NotFitted,
                "no cold repeat loaded the model, so load_time is the default",
            )),
        }

        let predicted = replay::times(&model, &requests, false);
        let pairs: Vec<_> = requests.all().zip(predicted).collect();
        let e2e = Miss::of("e2e", &pairs, |times| Some(times.end_s));
        let e2e = e2e.ok_or_else(|| too_thin("no request is left to hold out"))?;
        let slowness_by_stretch = range::by_stretch(&model, &requests);
        let slowness @ [least, most] = range::of(&slowness_by_stretch);
        warnings.extend(e2e.doubt().into_iter().chain(range::doubt(&slowness_by_stretch)));
        if fitted + held_out < ENOUGH_REQUESTS {
            let words = format!(
                "the fit rests on only {} requests, so it is rough, and so is its error",
                fitted + held_out
            );
            warnings.push(Warning::new(WarningCode::FewCalls, words));
        }
        let of_run = [
            WarningCode::GeneratorLag,
            WarningCode::Incomplete,
            WarningCode::ChangedSinceSigning,
            WarningCode::SpeedDrift,
        ];
        warnings.extend(of_run.into_iter().filter_map(|code| summary.warning(code).cloned()));
        let range = |tokens: fn(&Request) -> u64| {
            let all = || requests.fitted().map(tokens);
            [all().min().unwrap_or(0), all().max().unwrap_or(0)]
        };
        model.fitted = Some(Fitted {
            run: run.header.id.chars().filter(char::is_ascii_alphanumeric).take(32).collect(),
            simulated: run.header.simulated,
            error: (e2e.median_error_pct * 10.0).ceil() / 10.0,
            slowness: Some(slowness),
            prompt_tokens: range(|request| request.prompt_tokens),
            output_tokens: range(|request| request.output_tokens),
        });
        let words = format!(
            "fitted to {} requests; on {} others, the time end to end is off by {}% at the median, \
             and its mean by {:+.1}%. Expect the real server to take {least} to {most} times as long as \
             the simulated one",
            count(fitted as u64),
            count(held_out as u64),
            figure(e2e.median_error_pct),
            e2e.bias() * 100.0
        );
        let ttft = Miss::of("ttft", &pairs, |times| times.first_token_s);
        let decode = Miss::of("decode", &pairs, Times::decode_s);
        Ok(Self {
            format: record::FORMAT,
            verdict: sentence(&words, run.header.simulated),
            server: model,
            fitted_requests: fitted as u64,
            held_out_requests: held_out as u64,
            errors: [ttft, decode, Some(e2e)].into_iter().flatten().collect(),
            slowness_by_stretch,
            warnings,
        })
    }

    /// Returns the keys that were fitted. All other keys keep their defaults.
    pub fn settings(&self) -> serde_json::Value {
        let keys = "kind slots engines batch_tokens kv_tokens block_tokens ram_cache_tokens prefix_cache \
                    delay step prefill_tokens_per_s decode_tokens_per_s prefill_doubles_at \
                    decode_doubles_at queue_doubles_at headers abandoned_queued abandoned_running \
                    load_time prompt_tokens short_answers fitted";
        let all = json!(self.server);
        keys.split_whitespace().map(|key| (key, all[key].clone())).collect()
    }
}

impl Miss {
    fn of(
        figure: &'static str,
        pairs: &[(&Request, Times)],
        time: fn(&Times) -> Option<f64>,
    ) -> Option<Self> {
        let held_out = pairs.iter().filter(|(request, _)| request.is_held_out());
        let times: Vec<_> = held_out
            .filter_map(|(request, predicted)| time(&request.times).zip(time(predicted)))
            .collect();
        let mut errors: Vec<_> =
            times.iter().map(|(real, predicted)| (predicted / real - 1.0).abs() * 100.0).collect();
        errors.sort_by(f64::total_cmp);
        let mean_ms = |side: fn(&(f64, f64)) -> f64| {
            times.iter().map(side).sum::<f64>() * 1e3 / times.len() as f64
        };
        Some(Self {
            figure,
            median_error_pct: *errors.get(errors.len() / 2)?,
            p90_error_pct: errors[errors.len() * 9 / 10],
            measured_mean_ms: mean_ms(|pair| pair.0),
            predicted_mean_ms: mean_ms(|pair| pair.1),
        })
    }

    pub fn bias(&self) -> f64 {
        self.predicted_mean_ms / self.measured_mean_ms - 1.0
    }

    fn doubt(&self) -> Option<Warning> {
        let is_poor =
            self.bias().abs() > TOLERATED_BIAS || self.median_error_pct > TOLERATED_ERROR * 100.0;
        let words = "the simulated server follows this run badly; confirm whatever it predicts";
        is_poor.then(|| Warning::new(WarningCode::PoorFit, words))
    }
}

/// Refuses a run that shows nothing of the slots, and warns if the server was never full.
fn check_slots(Sizes { slots, kv_tokens, .. }: Sizes, peaks: &Peaks) -> Result<Option<Warning>> {
    let (open, running) = (peaks.open, slots.unwrap_or(peaks.running[0]));
    if running == 0 {
        return Err(too_thin(
            "the server tells neither its slots nor its times, and no answer was streamed",
        ));
    } else if open < 2 && slots != Some(1) {
        return Err(too_thin("no two requests were open together, so it shows nothing of batches"));
    }
    let words = format!(
        "at most {open} requests were open together, and none was seen to wait for a slot, so the \
         server's capacity is a guess; end the run with a short overload"
    );
    let filled_kv = kv_tokens.is_some_and(|tokens| peaks.held_tokens as f64 >= tokens as f64 * 0.9);
    Ok((open <= running && !filled_kv).then(|| Warning::new(WarningCode::NeverFull, words)))
}

fn refuse_indirect(run: &Run) -> Result<()> {
    let has_tokenless = run.workload.classes.iter().any(|class| !class.api.generates_tokens());
    if !run.header.recorded && (has_tokenless || run.workload.has_several_destinations()) {
        return Err(Error::input(
            "a fit is of one model that writes text on one server, and this run has others",
        )
        .at(run.folder.display())
        .help(
            "fit to a run of that model alone; the simulation then uses the fit for each replica",
        ));
    }
    if !run.header.recorded && run.workload.server.via.is_none() {
        return Ok(());
    }
    Err(Error::input("this run's requests went through a proxy, so its times are not one server's")
        .at(run.folder.display())
        .help("fit to a run that was sent straight to the server"))
}

fn too_thin(why: impl std::fmt::Display) -> Error {
    Error::new(Exit::Inconclusive, format!("this run is too thin to fit: {why}"))
        .help("run more calls, from a light load to a short overload, as the built-in workload `calm` does")
}
