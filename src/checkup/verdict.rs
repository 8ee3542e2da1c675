//! Sums a checkup up in a few sentences and an exit code.

use std::time::Duration;

use super::Checkup;
use crate::analysis::sentence;
use crate::error::{Error, Exit};
use crate::find::Standing;
use crate::units::{about, times};

impl Checkup {
    pub(super) fn conclude(&mut self, error: Option<&Error>, elapsed: Duration) {
        self.elapsed_s = elapsed.as_secs_f64();
        let stop = error.map(|error| match error.exit {
            Exit::Interrupted => "it was interrupted",
            _ => &error.message,
        });
        let sentences = match stop {
            Some(why) if !self.complete => vec![
                format!("the checkup ended before it had an answer, because {why}"),
                "What it had found by then is below".to_owned(),
            ],
            _ => vec![self.danger(), self.remedy(), self.trust().to_owned()],
        };
        self.verdict = sentence(&sentences.join(". "), self.simulated);
    }

    /// Returns the exit code of a checkup that came to its end.
    pub fn exit(&self) -> Exit {
        let is_hopeless = self.tipping_point.is_found() && self.cure.is_none();
        self.standing.exit(if is_hopeless { Exit::No } else { Exit::Done })
    }

    fn danger(&self) -> String {
        let point = &self.tipping_point;
        let seconds = |seconds: f64| about(Duration::from_secs_f64(seconds));
        let surge = point.height.zip(point.surge_s).map(|(height, length_s)| {
            format!(
                "a surge of over {} times its capacity for {}",
                times(height),
                seconds(length_s)
            )
        });
        let stall = point.outage_s.map(|length_s| format!("a stall of over {}", seconds(length_s)));
        let triggers: Vec<_> = surge.into_iter().chain(stall).collect();

        match triggers.is_empty() {
            true => {
                "with these clients, the server comes back from each surge and stall that was tried"
                    .to_owned()
            }
            false => format!(
                "with these clients, the server does not come back after {}",
                triggers.join(", or after ")
            ),
        }
    }

    fn remedy(&self) -> String {
        match &self.cure {
            Some(cure) => {
                format!("The change that brings it back is to have {}", cure.changes.join(" and "))
            }
            None if self.tipping_point.is_found() => {
                "No retry policy that was tried brings it back, so lower the load or add capacity"
                    .to_owned()
            }
            None => {
                "If your own code or a proxy retries too, name it with --client and check again"
                    .to_owned()
            }
        }
    }

    fn trust(&self) -> &'static str {
        match self.standing {
            Standing::Confirmed => "This was predicted, and a storm on the server itself agreed",
            Standing::Refuted => {
                "This was predicted, but a storm on the server itself did not agree, so do not rely on it"
            }
            Standing::Undecided => {
                "This is a prediction, and a storm on the server itself gave no verdict"
            }
            _ if !self.checks.is_empty() => "This is a prediction, of which a part was confirmed",
            Standing::Predicted | Standing::Measured => {
                "This is a prediction, and is not yet confirmed"
            }
        }
    }
}
