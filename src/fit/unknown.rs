//! The keys of a server file that the search can move.

use std::time::Duration;

use crate::sim::ServerProfile;
use crate::units::significant;

/// A simulated server's file may not give a shorter step than this.
pub const SHORTEST_STEP_S: f64 = 0.001;

#[derive(Clone, Copy, PartialEq)]
pub enum Unknown {
    Step,
    Delay,
    Prefill,
    Decode,
    /// Answers of one token never decode, so decoding is taken to cost what prefill does.
    PrefillAndDecode,
    PrefillDoublesAt,
    DecodeDoublesAt,
    QueueDoublesAt,
    /// The slots lie within these bounds.
    Slots([u64; 2]),
    KvTokens,
    BatchTokens,
}

impl Unknown {
    pub fn get(self, server: &ServerProfile) -> f64 {
        match self {
            Self::Step => server.step.as_secs_f64(),
            Self::Delay => server.delay.as_secs_f64().max(1e-4),
            Self::Prefill | Self::PrefillAndDecode => server.prefill_tokens_per_s,
            Self::Decode => server.decode_tokens_per_s,
            Self::PrefillDoublesAt => server.prefill_doubles_at.unwrap_or(1e9),
            Self::DecodeDoublesAt => server.decode_doubles_at.unwrap_or(1e9),
            Self::QueueDoublesAt => server.queue_doubles_at.unwrap_or(1e9),
            Self::Slots(_) => server.slots as f64,
            Self::KvTokens => server.kv_tokens as f64,
            Self::BatchTokens => server.batch_tokens as f64,
        }
    }

    /// Rounds the value as the file will have it, so that the reported error holds for the file.
    pub fn set(self, server: &mut ServerProfile, value: f64) {
        let value = significant(value, 4);
        let at_least_one = value.clamp(1.0, ServerProfile::LARGEST as f64);
        let time =
            |least_s| Duration::from_micros((value.clamp(least_s, 3600.0) * 1e6).round() as u64);
        match self {
            Self::Step => server.step = time(SHORTEST_STEP_S),
            Self::Delay => server.delay = time(0.0),
            Self::Prefill => server.prefill_tokens_per_s = at_least_one,
            Self::Decode => server.decode_tokens_per_s = at_least_one,
            Self::PrefillAndDecode => {
                (server.prefill_tokens_per_s, server.decode_tokens_per_s) =
                    (at_least_one, at_least_one)
            }
            Self::PrefillDoublesAt => server.prefill_doubles_at = Some(at_least_one),
            Self::DecodeDoublesAt => server.decode_doubles_at = Some(at_least_one),
            Self::QueueDoublesAt => server.queue_doubles_at = Some(at_least_one),
            Self::Slots([least, most]) => server.slots = (value.round() as u64).clamp(least, most),
            Self::KvTokens => server.kv_tokens = at_least_one as u64,
            // Servers are started with a power of two.
            Self::BatchTokens => {
                server.batch_tokens = 1 << value.log2().round().clamp(7.0, 16.0) as u32
            }
        }
    }

    /// The search moves costs, and not speeds. A batch's time is a sum of costs, so the servers that
    /// have the same capacity lie on a straight line, which is easy to follow.
    pub fn coordinate(self, value: f64) -> f64 {
        value.powf(self.power())
    }

    pub fn value_at(self, coordinate: f64) -> f64 {
        coordinate.powf(1.0 / self.power())
    }

    fn power(self) -> f64 {
        match self {
            Self::Step | Self::Delay | Self::Slots(_) | Self::KvTokens | Self::BatchTokens => 1.0,
            Self::Prefill | Self::Decode | Self::PrefillAndDecode => -1.0,
            Self::PrefillDoublesAt | Self::DecodeDoublesAt => -1.0,
            Self::QueueDoublesAt => -0.5,
        }
    }

    /// The search begins up to this far from a first guess's coordinate, in natural logarithms.
    pub fn scatter(self) -> f64 {
        match self {
            Self::Slots([least, most]) => (most as f64 / least as f64).ln().min(0.5),
            Self::KvTokens => 0.15,
            Self::Delay | Self::BatchTokens => 2.0,
            _ => 1.0,
        }
    }
}
