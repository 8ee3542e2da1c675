//! A warning about a run, which is saved with it.

use std::fmt::{self, Display};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::console;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Warning {
    #[schemars(with = "String")]
    pub code: WarningCode,
    pub message: String,
}

/// Stored runs and scripts know each code by its name in snake case, so no variant may be renamed.
/// Reports list the misleading warnings in the order of these variants.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WarningCode {
    ServerDied,
    FaultMissed,
    SimulatedServer,
    GeneratorLag,
    GeneratorBound,
    LateReads,
    ShardsApart,
    PinDrift,
    PinUnchecked,
    NotDrained,
    StormTooSmall,
    QuickStorm,
    ShortStormAnswers,
    CapacityCutShort,
    PromptTruncated,
    BrokenAnswers,
    Unjudged,
    JudgePassedNone,
    PolicyIdle,
    LoadOffPlan,
    HiddenRetries,
    JoinedByTime,
    SpeedDrift,
    BufferedStream,
    ProxyOutput,
    UnknownOutput,
    ChangedSinceSigning,
    Incomplete,
    Unfinished,
    GeneratorLimits,
    ShardAddresses,
    PromptCache,
    ShortOutput,
    HiddenReasoning,
    NoUsage,
    LimitOutOfReach,
    TraceChanged,
    TraceTooLong,
    LengthsEstimated,
    FewCalls,
    BelowCapacity,
    CapacityErrors,
    LikeDiffers,
    PolicySignal,
    SamplingIgnored,
    DeclaredDiffers,
    Incomparable,
    FasterButWorse,
    MeanNotTail,
    Confounded,
    FewRepeats,
    RanApart,
    NeverFull,
    NotFitted,
    PoorFit,
    UnevenFit,
    BeyondFit,
    LimitLeftOut,
    SentFresh,
    AllGpus,
    SignerSkipped,
    ClocksUnchecked,
    FitUntested,
    DeadlineLengthened,
    /// A stored run has a code that this release does not know.
    #[serde(untagged)]
    Other(String),
}

impl Warning {
    pub fn new(code: WarningCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    /// Wraps only the first line, because any further lines are a diff that is laid out already.
    pub fn for_terminal(&self) -> String {
        let (first, rest) =
            self.message.split_at(self.message.find('\n').unwrap_or(self.message.len()));
        console::wrapped(&format!("warning ({}): {first}", self.code), "", "  ") + rest
    }
}

impl WarningCode {
    /// Tells whether the warning puts figures in doubt. Such a warning is shown wherever they are.
    pub fn is_misleading(&self) -> bool {
        use WarningCode::*;
        match self {
            ServerDied | GeneratorLag | GeneratorBound | LateReads | ShardsApart | PinDrift
            | PinUnchecked | NotDrained | StormTooSmall | PromptTruncated | BrokenAnswers
            | Unjudged | JudgePassedNone | PolicyIdle | LoadOffPlan | HiddenRetries
            | JoinedByTime | SpeedDrift | BufferedStream | ProxyOutput | UnknownOutput
            | ChangedSinceSigning | QuickStorm | ShortStormAnswers | CapacityCutShort
            | FaultMissed | SimulatedServer => true,
            Incomplete | Unfinished | GeneratorLimits | ShardAddresses | PromptCache
            | ShortOutput | HiddenReasoning | NoUsage | LimitOutOfReach | TraceChanged
            | TraceTooLong | LengthsEstimated | FewCalls | BelowCapacity | CapacityErrors
            | LikeDiffers | PolicySignal | SamplingIgnored | DeclaredDiffers | Incomparable
            | FasterButWorse | MeanNotTail | Confounded | FewRepeats | RanApart | NeverFull
            | NotFitted | PoorFit | UnevenFit | BeyondFit | LimitLeftOut | SentFresh | AllGpus
            | SignerSkipped | ClocksUnchecked | FitUntested | DeadlineLengthened | Other(_) => {
                false
            }
        }
    }
}

impl Display for WarningCode {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(out)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_stored_code_keeps_its_spelling_whether_or_not_this_release_knows_it() {
        let later = WarningCode::Other("of_a_later_release".to_owned());
        for (spelling, code) in
            [("pin_drift", WarningCode::PinDrift), ("of_a_later_release", later)]
        {
            assert_eq!(serde_json::from_value::<WarningCode>(json!(spelling)).unwrap(), code);
            assert_eq!((json!(code), code.to_string()), (json!(spelling), spelling.to_owned()));
        }
    }
}
