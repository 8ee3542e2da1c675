//! Grades answers by their checks and the judge, and counts the results.

use std::collections::{BTreeMap, HashMap};

use schemars::JsonSchema;
use serde::Serialize;

use crate::error::Result;
use crate::record::{CallRecord, Run};
use crate::terms::Repeat;

/// There are few kinds of check, so only a damaged run folder could reach this cap.
const MOST_KINDS: usize = 32;

/// Of the answers that have an `expect` or a judge.
#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct Quality {
    pub checked: u64,
    pub passed: u64,
    /// Answers that the judge gave no verdict on. They are not among the checked.
    pub unjudged: u64,
    /// By the check that failed. One answer can fail several.
    pub missed: BTreeMap<String, u64>,
}

/// Of all calls that completed or came back empty, checked or not. Embeddings and rerank are left out.
#[derive(Clone, Copy, Debug, Default, Serialize, JsonSchema)]
pub struct Answers {
    pub count: u64,
    pub empty: u64,
    pub cut_off: u64,
    pub looping: u64,
}

pub enum Grade {
    Unchecked,
    Unjudged,
    Passed,
    Failed(Vec<String>),
}

/// Holds the judge's verdicts on a run's answers.
pub struct Rulings {
    /// Maps a repeat and a call's number to its verdict. It is `None` if there is no judge.
    passed: Option<HashMap<(Repeat, u64), bool>>,
    pub first_error: Option<String>,
}

#[derive(Default)]
pub struct QualityTally {
    answers: Answers,
    quality: Quality,
}

impl Grade {
    pub fn passed(&self) -> Option<bool> {
        match self {
            Self::Unchecked | Self::Unjudged => None,
            Self::Passed => Some(true),
            Self::Failed(_) => Some(false),
        }
    }
}

impl Rulings {
    pub fn read(run: &Run) -> Result<Self> {
        let (mut passed, mut first_error) = (HashMap::new(), None);
        run.verdicts(|verdict| {
            passed
                .extend(verdict.passed.map(|is| ((verdict.place.repeat, verdict.place.call), is)));
            first_error = first_error.take().or(verdict.error);
            Ok(())
        })?;
        Ok(Self { passed: run.workload.quality.judge.is_some().then_some(passed), first_error })
    }

    pub fn grade(&self, call: &CallRecord) -> Grade {
        let Some(assessment) = &call.quality else { return Grade::Unchecked };
        let failed = |check: &str| Grade::Failed(vec![check.to_owned()]);
        match (&assessment.missed, &self.passed) {
            (Some(missed), _) if !missed.is_empty() => Grade::Failed(missed.clone()),
            (None, None) => Grade::Unchecked,
            (Some(_), None) => Grade::Passed,
            (_, Some(_)) if assessment.empty => failed("empty"),
            (_, Some(passed)) => match passed.get(&(call.place.repeat, call.place.call)) {
                Some(true) => Grade::Passed,
                Some(false) => failed("judge"),
                None => Grade::Unjudged,
            },
        }
    }
}

impl QualityTally {
    pub fn add(&mut self, call: &CallRecord, grade: &Grade) {
        let Some(assessment) = &call.quality else { return };
        let Self { answers, quality } = self;
        // Vectors and scores cannot loop or be cut off, so they must not dilute those shares.
        answers.count += u64::from(call.answer().is_none_or(|answer| answer.results.is_none()));
        answers.empty += u64::from(assessment.empty);
        answers.cut_off += u64::from(assessment.cut_off);
        answers.looping += u64::from(assessment.looping);
        quality.checked += u64::from(grade.passed().is_some());
        quality.passed += u64::from(matches!(grade, Grade::Passed));
        quality.unjudged += u64::from(matches!(grade, Grade::Unjudged));
        let Grade::Failed(checks) = grade else { return };
        for check in checks {
            if quality.missed.len() < MOST_KINDS {
                *quality.missed.entry(check.clone()).or_default() += 1;
            }
        }
    }

    pub fn answers(&self) -> Option<Answers> {
        Some(self.answers).filter(|answers| answers.count > 0)
    }

    pub fn checked(&self) -> Option<Quality> {
        Some(&self.quality).filter(|quality| quality.checked + quality.unjudged > 0).cloned()
    }
}
