//! A `[[fault]]` table: a stretch of time in which the server is out, slow or failing.

use std::fmt::{self, Display};
use std::path::Path;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::input::shape::*;
use crate::input::{Node, Origin, as_percent, as_written, scale_time, settings, written};

const MOST_FAULTS: usize = 100;
/// A workload may have this many further servers beside its `url`.
pub const MOST_REPLICAS: u64 = 63;
const DEFAULT_STATUS: u16 = 500;

settings! {
    /// A stretch of each measured repeat in which the server is out, slow or failing.
    #[derive(Clone, Copy, Debug, PartialEq, Serialize)]
    pub struct Fault, fn read(node) {
        /// What goes wrong
        pub kind: FaultKind = choice(&FaultKind::ALL), required r#"kind = "stall""#;
        /// When the fault starts, from the start of the repeat
        #[serde(serialize_with = "as_written")]
        pub at: Duration = duration_or_zero(), required r#"at = "60s""#;
        /// How long the fault lasts. Only restart and cache_loss can do without it
        #[serde(serialize_with = "as_written")]
        pub duration: Duration = duration_or_zero(), default Duration::ZERO;
        /// The share of requests that errors or cut strikes; default 100%
        #[serde(serialize_with = "as_percent")]
        pub share: f64 = percent(0.0..=100.0), default 100.0;
        /// The HTTP status of errors; default 500
        #[serde(skip_serializing_if = "Option::is_none")]
        pub status: Option<u16> = whole(400..=599).map(|code| code as u16);
        /// The Retry-After header of errors; by default there is none
        #[serde(serialize_with = "as_written", skip_serializing_if = "Option::is_none")]
        pub retry_after: Option<Duration> = duration_or_zero();
        /// The share of its usual speed that the server keeps during slow
        #[serde(serialize_with = "as_percent", skip_serializing_if = "Option::is_none")]
        pub speed: Option<f64> = percent(1.0..=100.0);
        /// The server that the fault strikes: 0 is `url`, and 1 its first replica. Default: all
        #[serde(skip_serializing_if = "Option::is_none")]
        pub replica: Option<u64> = whole(0..=MOST_REPLICAS);
    }
    check Self::refuse_keys_of_other_kinds;
}

settings! {
    struct FaultFile, fn read(node) {
        /// The faults, timed from the first request for inference
        pub fault: Vec<Fault> = timetable(), required "a [[fault]] with its kind, at and duration";
        /// The version of the file's format
        let format = format_version();
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FaultKind {
    /// Connections are refused, and open ones break.
    Down,
    /// The server is killed, and started again after the fault's duration.
    Restart,
    /// Requests and output are held.
    Stall,
    /// The server works at a share of its speed.
    Slow,
    /// Requests are answered with an error status at once.
    Errors,
    /// Answers break off part-way.
    Cut,
    /// The prompt cache is emptied.
    CacheLoss,
}

impl FaultKind {
    const ALL: [Self; 7] = [
        Self::Down,
        Self::Restart,
        Self::Stall,
        Self::Slow,
        Self::Errors,
        Self::Cut,
        Self::CacheLoss,
    ];

    /// Tells whether the server answers nothing during such a fault.
    pub fn is_outage(self) -> bool {
        matches!(self, Self::Down | Self::Restart | Self::Stall)
    }

    /// Returns the noun for a sentence, as in "recovered after the slow spell".
    pub fn noun(self) -> &'static str {
        match self {
            Self::Down => "outage",
            Self::Restart => "restart",
            Self::Stall => "stall",
            Self::Slow => "slow spell",
            Self::Errors => "spell of errors",
            Self::Cut => "spell of cut answers",
            Self::CacheLoss => "cache loss",
        }
    }
}

impl Display for FaultKind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(out)
    }
}

impl Fault {
    /// Reads a file of `[[fault]]` tables.
    pub fn load_all(path: &Path) -> Result<Vec<Self>> {
        let node = Node::load(path)?;
        let faults = FaultFile::read(&node)?.fault;
        require_replicas(&faults, 1, &node.section("fault").origin)?;
        Ok(faults)
    }

    fn refuse_keys_of_other_kinds(&self, node: &Node) -> Result<()> {
        use FaultKind::{CacheLoss, Errors, Restart, Slow};
        let owners = [("status", Errors), ("retry_after", Errors), ("speed", Slow)];
        for (key, owner) in owners.into_iter().filter(|&(_, owner)| owner != self.kind) {
            if let Some(idle) = node.find(key) {
                return Err(idle
                    .error(format!("`{key}` has no effect on a fault of the kind `{}`", self.kind))
                    .help(format!(r#"remove it, or set kind = "{owner}""#)));
            }
        }
        if self.kind == Slow {
            node.require("speed", r#"speed = "50%""#)?;
        }
        if !matches!(self.kind, Restart | CacheLoss) {
            node.require("duration", r#"duration = "30s""#)?.duration()?;
        }
        Ok(())
    }

    pub fn strikes(&self, replica: usize) -> bool {
        self.replica.is_none_or(|own| own == replica as u64)
    }

    pub fn end(&self) -> Duration {
        self.at + self.duration
    }

    pub fn error_status(&self) -> u16 {
        self.status.unwrap_or(DEFAULT_STATUS)
    }

    /// Returns the share of its usual speed, from 0 to 1, at which the server works meanwhile.
    pub fn pace(&self) -> f64 {
        match self.kind {
            FaultKind::Stall => 0.0,
            _ => self.speed.map_or(1.0, |percent| percent / 100.0),
        }
    }

    pub fn scaled(self, scale: f64) -> Self {
        let [at, end] = [self.at, self.end()].map(|time| scale_time(time, scale));
        // The end is scaled, and not the length, so that rounding cannot make two faults overlap.
        let least = Duration::from_millis((!self.duration.is_zero()).into());
        let retry_after = self.retry_after.map(|wait| scale_time(wait, scale));
        Self { at, duration: (end - at).max(least), retry_after, ..self }
    }

    /// Tells whether surviving this fault shows that `other` would be survived too.
    pub fn covers(&self, other: &Self) -> bool {
        let reply = |fault: &Self| (fault.kind, fault.error_status(), fault.retry_after);
        reply(self) == reply(other)
            && self.replica.is_none_or(|_| other.replica.is_some())
            && self.duration >= other.duration
            && self.share >= other.share
            && self.pace() <= other.pace()
    }
}

/// Describes the fault, as in "slow at 1m for 30s, at 50% of the usual speed".
impl Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let whose = self.replica.map(|replica| format!(" of replica {replica}"));
        write!(out, "{}{} at {}", self.kind, whose.unwrap_or_default(), written(self.at))?;
        if !self.duration.is_zero() {
            write!(out, " for {}", written(self.duration))?;
        }
        match self.kind {
            FaultKind::Slow => {
                write!(out, ", at {}% of the usual speed", self.speed.unwrap_or(100.0))
            }
            FaultKind::Cut => write!(out, ", for {}% of the requests", self.share),
            FaultKind::Errors => {
                write!(
                    out,
                    ", with HTTP {} for {}% of the requests",
                    self.error_status(),
                    self.share
                )?;
                let hint = self.retry_after.map(written);
                hint.map_or(Ok(()), |wait| write!(out, " and a Retry-After of {wait}"))
            }
            _ => Ok(()),
        }
    }
}

/// Fails if a fault names a server beyond the first `servers`.
pub fn require_replicas(faults: &[Fault], servers: usize, origin: &Origin) -> Result<()> {
    let Some(replica) =
        faults.iter().filter_map(|fault| fault.replica).find(|&own| own >= servers as u64)
    else {
        return Ok(());
    };
    let cure = match servers {
        1 => "there is only one server, so remove `replica`".to_owned(),
        _ => format!("0 is `url`, and the last of its replicas is {}", servers - 1),
    };
    Err(Error::input(format!("a fault is for replica {replica}, which does not exist"))
        .at(origin)
        .help(cure))
}

/// Reads a list of faults that do not overlap, and puts them in order of time.
pub fn timetable() -> Shape<Vec<Fault>> {
    list(unread(Fault::schema())).stating("maxItems", MOST_FAULTS).then(|nodes, list| {
        if nodes.len() > MOST_FAULTS {
            return Err(list.must_be(format_args!("a list of at most {MOST_FAULTS} faults")));
        }
        let read = |node| Ok((read_strictly(node)?, node));
        let mut placed = nodes.iter().map(read).collect::<Result<Vec<_>>>()?;
        placed.sort_by_key(|(fault, _)| (fault.at, fault.duration));
        for pair in placed.windows(2) {
            let [(earlier, _), (later, node)] = [pair[0], pair[1]];
            if later.at < earlier.end() {
                let free = written(earlier.end());
                return Err(node
                    .error(format!("two faults overlap: {earlier}; and {later}"))
                    .help(format!(
                        r#"start the second at "{free}" or later, or shorten the first"#
                    )));
            }
        }
        Ok(placed.into_iter().map(|(fault, _)| fault).collect())
    })
}

/// A simulated server's file may give a stall a `share`, which is ignored. No other file may.
fn read_strictly(node: &Node) -> Result<Fault> {
    let fault = Fault::read(node)?;
    if fault.share < 100.0 && !matches!(fault.kind, FaultKind::Errors | FaultKind::Cut) {
        return Err(node
            .section("share")
            .error(format!("a fault of the kind `{}` strikes every request", fault.kind))
            .help(r#"remove `share`, or set kind = "errors" or "cut""#));
    }
    Ok(fault)
}
