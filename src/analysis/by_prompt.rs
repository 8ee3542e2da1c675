//! Counts how the answers to one prompt fared.

use serde::Serialize;

use super::quality::Grade;

#[derive(Clone, Copy, Default, Serialize)]
pub struct PromptTally {
    pub calls: u64,
    pub checked: u64,
    pub passed: u64,
}

impl PromptTally {
    pub(super) fn add(&mut self, grade: &Grade) {
        self.calls += 1;
        self.checked += u64::from(grade.passed().is_some());
        self.passed += u64::from(grade.passed() == Some(true));
    }

    /// Says whether most of the checked answers passed. Returns `None` if there are none.
    pub fn is_right(self) -> Option<bool> {
        (self.checked > 0).then_some(self.passed * 2 > self.checked)
    }

    /// Says whether most passed, with each call that got no checked answer counted as wrong.
    pub fn is_right_at_worst(self) -> bool {
        self.passed * 2 > self.calls
    }
}
