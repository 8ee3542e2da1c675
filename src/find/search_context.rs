//! The settings that all searches share, and the full runs that they make.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Answer, Found, Standing};
use crate::analysis::{Summary, sentence};
use crate::config::{Policy, Repeats, Workload};
use crate::error::{Exit, Result};
use crate::input::Node;
use crate::os::Interrupt;
use crate::plan::{Arm, Job, Plan};
use crate::prompts::PromptSet;
use crate::record::{self, Run};
use crate::runner;
use crate::sim::ServerProfile;
use crate::terms::{Warning, WarningCode};
use crate::units::count;

/// A prediction is a guess for lengths that are beyond the fitted range by more than this factor.
const REACH: u64 = 2;

pub struct SearchContext<'a> {
    pub name: String,
    pub tree: Node,
    /// The file or the built-in name that `tree` comes from.
    pub workload_path: Option<PathBuf>,
    /// If these are set, every run shares them, and the workload's prompts are not read again.
    pub prompts: Option<Arc<PromptSet>>,
    /// This policy replaces the workload's own.
    pub policy: Option<Policy>,
    /// The search runs on this simulated server, or on the real one if this is `None`.
    pub profile: Option<ServerProfile>,
    pub confirms: bool,
    /// Each full run has this many warm repeats.
    pub repeats: u64,
    pub allow_drift: bool,
    pub out: PathBuf,
    pub interrupt: &'a Interrupt,
    /// Saves the summary and the page of a run that has ended.
    pub conclude: fn(&Path) -> Result<(Run, Summary)>,
    pub warnings: Vec<Warning>,
}

/// An entry is one arm of a full run. Its name is also the name of its folder.
pub struct Entry {
    pub name: String,
    pub job: Job,
    pub policy: Policy,
}

impl SearchContext<'_> {
    /// Loads the workload with warm repeats only, after `change` has edited it.
    pub fn job(&self, change: impl FnOnce(&mut Workload)) -> Result<Job> {
        let mut workload = self.workload()?;
        change(&mut workload);
        let job = match &self.prompts {
            Some(prompts) => Job::of(self.name.clone(), prompts.clone(), workload)?,
            None => Job::load(self.name.clone(), workload)?,
        };
        if self.profile.is_none() || self.confirms {
            job.require_pin()?;
        }
        Ok(job)
    }

    pub(super) fn workload(&self) -> Result<Workload> {
        let mut workload = Workload::read(self.tree.clone())?;
        workload.repeats = Repeats { cold: 0, warm: self.repeats };
        Ok(workload)
    }

    /// Runs the entries as arms that take turns and share one measurement of capacity.
    pub async fn run(
        &mut self,
        entries: Vec<Entry>,
        simulation: Option<ServerProfile>,
    ) -> Result<Vec<(Run, Summary)>> {
        let arm = |(index, Entry { name, job, policy })| {
            (job, Arm { folder: self.out.join(&name), name, job: index, policy })
        };
        let (jobs, arms) = entries.into_iter().enumerate().map(arm).unzip();
        let plan = Plan { allow_drift: self.allow_drift, ..Plan::of(jobs, arms, simulation) };
        let finished = runner::run(plan, self.interrupt).await?;
        let runs: Vec<_> = finished.folders.iter().map(|folder| (self.conclude)(folder)).collect();
        finished.verdict?;
        let runs = runs.into_iter().collect::<Result<Vec<_>>>()?;
        for (run, summary) in &runs {
            for Warning { code, message } in summary.misleading_warnings() {
                self.warn(code.clone(), format!("in the run \"{}\", {message}", run.name()));
            }
        }
        Ok(runs)
    }

    pub(super) fn warn(&mut self, code: WarningCode, words: impl Into<String>) {
        self.warnings.push(Warning::new(code, words));
    }

    /// Warns if the profile was fitted to no real run, or to lengths unlike this job's.
    pub(super) fn warn_about_fit(&mut self, job: &Job) {
        let Some(profile) = &self.profile else { return };
        let Some(fitted) = profile.fitted.clone().filter(|fitted| !fitted.simulated) else {
            let words = "this simulated server is fitted to no real run, so the figures show how a \
                         policy behaves and not what your server does; make one with `stormgauge fit`";
            return self.warn(WarningCode::NotFitted, words);
        };
        let prompts = &job.prompts.prompts;
        let counted = prompts.iter().map(|prompt| match profile.prompt_tokens {
            Some(by) if !prompt.is_made_up() => by.of_prompt(prompt.estimated_tokens, 0.5),
            _ => prompt.estimated_tokens,
        });
        let mean_prompt = counted.sum::<u64>() / prompts.len().max(1) as u64;
        let own = prompts.iter().filter_map(|prompt| prompt.max_tokens()).max();
        let longest_answer =
            own.or(job.workload.classes.iter().map(|class| class.max_tokens).max());
        // A larger `max_tokens` changes nothing if nearly all answers ended before the limit.
        let all_stop = profile.short_answers.as_ref().is_some_and(|short| short.share > 90.0)
            && !job.workload.sampling.ignore_eos;
        let lengths = [
            ("prompts", Some(mean_prompt), fitted.prompt_tokens),
            ("answers", longest_answer.filter(|_| !all_stop), fitted.output_tokens),
        ];
        for (noun, tokens, [least, most]) in lengths {
            let reach = least / REACH..=most.saturating_mul(REACH) - u64::from(most == 1);
            if let Some(tokens) = tokens.filter(|tokens| !reach.contains(tokens)) {
                let [tokens, least, most] = [tokens, least, most].map(count);
                let words = format!(
                    "the server was fitted to {noun} of {least} to {most} tokens, and these have \
                     {tokens}; fit it to a run with these"
                );
                self.warn(WarningCode::BeyondFit, words);
            }
        }
    }

    pub(super) fn found(
        self,
        workload: &Workload,
        policy: &Policy,
        standing: Standing,
        exit: Exit,
        words: &str,
        answer: Answer,
    ) -> Found {
        Found {
            format: record::FORMAT,
            standing,
            verdict: sentence(&format!("{}: {words}", standing.label()), false),
            workload: self.name,
            policy: policy.name.clone(),
            time_scale: workload.time_scale,
            simulation: self.profile,
            answer,
            warnings: self.warnings,
            exit: standing.exit(exit),
        }
    }
}
