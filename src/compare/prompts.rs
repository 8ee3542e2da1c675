//! Lists the prompts whose answers went from right to wrong and back, and judges that change as paired.
//!
//! Prompts that both sides get right, or both get wrong, say nothing of a change. So the test is a
//! sign test on the others, which is McNemar's exact test.

use serde::Serialize;
use statrs::distribution::{Binomial, DiscreteCDF};

use super::Direction;
use crate::analysis::{Measured, PromptTally, Rulings};
use crate::console::excerpt;
use crate::error::Result;
use crate::record::Run;
use crate::terms::{CacheState, Prompt};

const LEVEL: f64 = 0.05;
/// Each list holds this many prompts at most. The counts cover all.
const MOST_LISTED: usize = 1000;
const LONGEST_TEXT: usize = 300;

#[derive(Serialize)]
pub struct PromptChanges {
    /// Both runs have checked answers to this many prompts.
    pub compared: u64,
    pub right_to_wrong: u64,
    pub wrong_to_right: u64,
    /// This is the chance of so uneven a split, in this direction, if neither run were better.
    pub chance: f64,
    pub direction: Option<Direction>,
    pub now_wrong: Vec<Changed>,
    pub now_right: Vec<Changed>,
    /// The candidate is clearly worse if each call with no checked answer counts as wrong.
    #[serde(skip)]
    pub may_be_worse: bool,
}

/// The texts are null unless the run stored them.
#[derive(Serialize)]
pub struct Changed {
    /// This is the prompt's place among the workload's prompts, from 0.
    pub prompt: usize,
    pub baseline: PromptTally,
    pub candidate: PromptTally,
    pub text: Option<String>,
    pub baseline_answer: Option<String>,
    pub candidate_answer: Option<String>,
}

/// Returns the chance that a fair coin comes up `these` times or more, in `these + others` throws.
fn chance_of(these: u64, others: u64) -> f64 {
    Binomial::new(0.5, these + others).map_or(1.0, |coin| coin.cdf(others))
}

impl PromptChanges {
    /// Returns `None` if no prompt has checked answers in both runs.
    pub(super) fn of(baseline: &Measured, candidate: &Measured) -> Option<Self> {
        let pairs = || {
            let checked = baseline.by_prompt.iter().filter(|(_, before)| before.checked > 0);
            checked.filter_map(|(&prompt, &before)| {
                Some((prompt, before, *candidate.by_prompt.get(&prompt)?))
            })
        };
        let turned = |is_right: bool| {
            pairs().filter(move |(_, before, after)| {
                before.is_right() == Some(!is_right) && after.is_right() == Some(is_right)
            })
        };
        let turned_at_worst = |is_right: bool| {
            let has_turned = |(_, before, after): &(_, PromptTally, PromptTally)| {
                before.is_right_at_worst() != is_right && after.is_right_at_worst() == is_right
            };
            pairs().filter(has_turned).count() as u64
        };
        let listed = |is_right| {
            let changed = |(prompt, baseline, candidate)| Changed {
                prompt,
                baseline,
                candidate,
                text: None,
                baseline_answer: None,
                candidate_answer: None,
            };
            turned(is_right).take(MOST_LISTED).map(changed).collect()
        };
        let [lost, gained] = [false, true].map(|is_right| turned(is_right).count() as u64);
        let [lost_at_worst, gained_at_worst] = [false, true].map(turned_at_worst);
        let chance = chance_of(lost.max(gained), lost.min(gained));
        // A gain must also stand if the candidate's lost calls had been wrong.
        let is_gain = gained > lost && chance_of(gained_at_worst, lost_at_worst) < LEVEL;
        let direction =
            (lost > gained).then_some(Direction::Worse).or(is_gain.then_some(Direction::Better));
        Some(Self {
            compared: pairs().filter(|(_, _, after)| after.checked > 0).count() as u64,
            right_to_wrong: lost,
            wrong_to_right: gained,
            chance,
            direction: direction.filter(|_| chance < LEVEL),
            now_wrong: listed(false),
            now_right: listed(true),
            may_be_worse: chance_of(lost_at_worst, gained_at_worst) < LEVEL,
        })
        .filter(|changes| changes.compared > 0 || changes.may_be_worse)
    }

    /// Adds each listed prompt's text, and an answer of each run that is typical of how it fared.
    pub(super) fn add_texts(&mut self, runs: [&Run; 2]) -> Result<()> {
        for (run, is_candidate) in
            runs.into_iter().zip([false, true]).filter(|(run, _)| run.workload.store_text)
        {
            let rulings = Rulings::read(run)?;
            run.calls(|call| {
                let Some(passed) = rulings
                    .grade(&call)
                    .passed()
                    .filter(|_| call.place.repeat.state == CacheState::Warm)
                else {
                    return Ok(());
                };
                let list =
                    if passed == is_candidate { &mut self.now_right } else { &mut self.now_wrong };
                if let Ok(place) = list.binary_search_by_key(&call.prompt, |changed| changed.prompt)
                {
                    let Changed { text, baseline_answer, candidate_answer, .. } = &mut list[place];
                    let question = call
                        .messages
                        .and_then(|messages| Vec::from(messages).last().map(Prompt::text_of));
                    *text = text.take().or(question.map(|text| excerpt(&text, LONGEST_TEXT)));
                    let answer = call.last_execution.and_then(|last| last.answer);
                    let own = if is_candidate { candidate_answer } else { baseline_answer };
                    *own = own.take().or(answer.map(|text| excerpt(&text, LONGEST_TEXT)));
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}
