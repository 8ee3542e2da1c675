//! Draws pairs of runs, and the ways in which a run can be made worse.

use std::fs;
use std::path::Path;

use serde_json::json;

use super::runs::{Call, Fate, MAX_TOKENS, SECOND, Script};
use crate::terms::{Purpose, Random};

pub struct Dice(Random);

#[derive(Clone, Copy, Debug)]
pub enum Harm {
    /// Fails, refuses or hangs the answer.
    Lose(Fate),
    /// Adds this time at one stage of the answer, which puts off all later stages.
    Delay(Stage, u64),
    /// Keeps this share of the tokens, and tells whether the reply admits that it was cut off.
    Shorten(f64, bool),
    /// Leaves only white space, and tells whether that takes a single token.
    Blank(bool),
    DropUsage,
}

#[derive(Clone, Copy, Debug)]
pub enum Stage {
    Gateway,
    Queue,
    Prefill,
    Decode,
    /// The server refuses the attempt, and a retry gets the answer.
    Retry,
}

impl Dice {
    pub fn new(seed: u64, stream: u64) -> Self {
        Self(Random::new(seed, Purpose::Jitter, [stream, 0]))
    }

    pub fn chance(&mut self, share: f64) -> bool {
        self.0.unit() < share
    }

    pub fn between(&mut self, least: f64, most: f64) -> f64 {
        least + self.0.unit() * (most - least)
    }

    pub fn below(&mut self, end: usize) -> usize {
        self.0.between([0, end as u64 - 1]) as usize
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Returns a baseline and a candidate with the same load. Either may have faults of its own.
    pub fn pair(&mut self) -> [Script; 2] {
        let plan = self.plan();
        let (noise, lengths_vary) = (self.pick(&[0.0, 0.01, 0.1, 0.4]), self.chance(0.15));
        let speeds = [1.0, self.pick(&[0.4, 0.7, 0.9, 1.0, 1.0, 1.05, 1.3, 2.0])];
        let mut pair = speeds.map(|speed| self.served(&plan, speed, noise, lengths_vary));
        pair[1].started_hour = self.chance(0.2).into();
        for (script, share) in pair.iter_mut().zip([0.3, 0.6]) {
            if self.chance(share) {
                self.harms(script).iter().for_each(|(harm, calls)| harm.apply(script, calls));
            }
        }
        pair
    }

    fn plan(&mut self) -> Script {
        // Some runs are large enough for a p95, and the rest are as small as their figures allow.
        let size = if self.chance(0.03) { 104 } else { 20 };
        let paced = |load: &str, seconds: u64| {
            (json!({ "load": load, "duration": format!("{seconds}s") }), seconds * SECOND)
        };
        // Each phase has its number of calls, and the share of its length that passes before them.
        let (phases, arrivals) = match self.below(8) {
            0..=2 => (vec![paced("400%", 3), paced("50%", 16)], vec![(14, 0.0), (size, 0.76)]),
            3..=5 => (vec![paced("50%", 4)], vec![(size, 0.0)]),
            6 => (vec![(json!({ "burst": size }), 0)], vec![(size, 0.0)]),
            _ => (vec![(json!({ "concurrency": 4, "calls": size }), SECOND)], vec![(size, 0.0)]),
        };
        let streams: Vec<_> = (0..self.pick(&[1, 1, 2])).map(|_| self.chance(0.85)).collect();
        let (cold, warm) = (self.chance(0.15).into(), self.pick(&[1, 3, 3, 3, 3, 3, 4, 5, 8]));
        let lengths = [(); 8].map(|()| self.pick(&[1, 4, 12, 20, 20, 20, 40, 40, MAX_TOKENS]));
        let backlog_us = self.pick(&[0, 600_000, 600_000]);
        let mut calls = Vec::new();
        for repeat in 0..cold + warm {
            let mut start_us = 0;
            for (phase, (&(count, lead), (_, length_us))) in
                arrivals.iter().zip(&phases).enumerate()
            {
                for index in 0..count {
                    let place = lead + (1.0 - lead) * (index as f64 + 0.5) / count as f64;
                    let prompt = self.below(lengths.len());
                    let waits = if phase + 1 < phases.len() { index * backlog_us } else { 0 };
                    calls.push(Call {
                        repeat,
                        phase,
                        class: index as usize % streams.len(),
                        prompt: prompt as u64,
                        planned_us: start_us + (*length_us as f64 * place) as u64,
                        queue_us: waits + self.pick(&[5_000, 20_000, 50_000, 400_000]),
                        prefill_us: self.pick(&[20_000, 60_000]),
                        token_us: 10_000,
                        tokens: lengths[prompt],
                        is_cut_off: lengths[prompt] == MAX_TOKENS,
                        ..Call::default()
                    });
                }
                start_us += length_us;
            }
        }
        let (deadline_ms, has_judge) = (self.pick(&[500, 1000, 1300, 3000]), self.chance(0.25));
        Script {
            phases,
            streams,
            deadline_ms,
            cold,
            warm,
            has_judge,
            started_hour: 0,
            peak_queue: 0,
            is_sequential: warm == 8,
            calls,
        }
    }

    fn served(&mut self, plan: &Script, speed: f64, noise: f64, lengths_vary: bool) -> Script {
        let mut script = Script { peak_queue: self.pick(&[3, 4, 9]), ..plan.clone() };
        let by_repeat = [(); 9].map(|()| speed * self.between(-noise, noise).exp());
        let [wrong, looping, retried, unjudged, untimed] =
            [(); 5].map(|()| self.pick(&[0.0, 0.0, 0.0, 0.03, 0.3]));
        let lag_us = if self.chance(0.1) { self.pick(&[20_000, 80_000, 150_000]) } else { 100 };
        for call in &mut script.calls {
            let factor = by_repeat[call.repeat as usize] * self.between(0.98, 1.02);
            for time in [&mut call.queue_us, &mut call.prefill_us, &mut call.token_us] {
                *time = (*time as f64 * factor) as u64;
            }
            if lengths_vary && !call.is_cut_off {
                // The shortest answer that ends of itself has one token of text and the end token.
                call.tokens = ((call.tokens as f64 * self.between(0.5, 1.5)).ceil() as u64).max(2);
            }
            if self.chance(retried) {
                call.failed_attempts.push(self.pick(&[500, 503]));
            }
            (call.lag_us, call.gateway_us) = (lag_us, 1000);
            [call.is_wrong, call.is_looping, call.is_unjudged, call.lacks_timings] =
                [wrong, looping, unjudged, untimed].map(|share| self.chance(share));
        }
        script
    }

    /// Returns some harms, each with the indexes of the answers that it strikes.
    pub fn harms(&mut self, script: &Script) -> Vec<(Harm, Vec<usize>)> {
        (0..self.pick(&[1, 1, 1, 2, 2, 3, 5])).map(|_| (self.harm(), self.subset(script))).collect()
    }

    fn harm(&mut self) -> Harm {
        use Fate::*;
        use Stage::*;
        match self.below(12) {
            0 | 1 => Harm::Lose(self.pick(&[Status(500), Status(400), BreaksOff, Empty])),
            2 | 3 => Harm::Lose(self.pick(&[Status(503), Status(429), Shed])),
            4 => Harm::Lose(self.pick(&[TimesOut, NeverEnds])),
            5..=7 => Harm::Delay(
                self.pick(&[Gateway, Queue, Prefill, Decode, Retry]),
                self.between(8.0, 15.5).exp() as u64,
            ),
            8 | 9 => Harm::Shorten(self.pick(&[0.0, 0.3, 0.6, 0.92, 0.97]), self.chance(0.5)),
            10 => Harm::Blank(self.chance(0.5)),
            _ => Harm::DropUsage,
        }
    }

    /// Chance alone would seldom pick just the calls whose loss flatters, so most subsets aim.
    fn subset(&mut self, script: &Script) -> Vec<usize> {
        let (share, like) =
            (self.pick(&[0.02, 0.1, 0.3, 0.6, 1.0]), self.below(script.calls.len()));
        let (kind, other) = (self.below(11), &script.calls[like]);
        let is_struck = |&index: &usize| {
            let call = &script.calls[index];
            match kind {
                0 => index == like,
                1 | 2 => self.chance(share),
                3 => call.server_us() >= other.server_us(),
                4 => call.planned_us + call.server_us() >= other.planned_us + other.server_us(),
                5 => call.repeat == other.repeat && self.chance(share * 2.0),
                6 => (call.phase, call.class) == (other.phase, other.class),
                7 => (call.tokens >= other.tokens) == (share < 0.5),
                8 => call.is_wrong || call.is_looping || call.is_cut_off || call.is_blank,
                9 => call.lacks_usage || call.lacks_timings || call.is_unjudged,
                _ => !call.failed_attempts.is_empty(),
            }
        };
        (0..script.calls.len()).filter(is_struck).collect()
    }

    /// Cuts one file of a folder at a line or within one, or removes it. Returns what it did.
    pub fn cut(&mut self, folder: &Path) -> String {
        let mut paths: Vec<_> =
            fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()).collect();
        paths.sort();
        let path = &paths[self.below(paths.len())];
        let bytes = fs::read(path).unwrap();
        let within = self.below(bytes.len() + 1);
        let line_start = |end: usize| memchr::memrchr(b'\n', &bytes[..end]).map_or(0, |at| at + 1);
        let kept = match self.below(8) {
            0 => None,
            1 => Some(0),
            2 => Some(line_start(bytes.len().saturating_sub(1))),
            3 | 4 => Some(within),
            _ => Some(line_start(within)),
        };
        kept.map_or_else(|| fs::remove_file(path), |kept| fs::write(path, &bytes[..kept])).unwrap();
        format!("{:?} cut to {kept:?} of {} bytes", path.file_name().unwrap(), bytes.len())
    }
}

impl Harm {
    pub fn apply(self, script: &mut Script, indexes: &[usize]) {
        for &index in indexes {
            let call = &mut script.calls[index];
            match self {
                _ if !call.is_answered() => {}
                Self::Lose(fate) => call.fate = fate,
                Self::Delay(Stage::Gateway, micros) => call.gateway_us += micros,
                Self::Delay(Stage::Queue, micros) => call.queue_us += micros,
                Self::Delay(Stage::Prefill, micros) => call.prefill_us += micros,
                Self::Delay(Stage::Decode, micros) => call.token_us += micros / 20,
                Self::Delay(Stage::Retry, _) => call.failed_attempts.push(503),
                Self::Shorten(_, _) if call.tokens == 1 => {}
                Self::Shorten(share, is_admitted) => {
                    call.tokens = ((call.tokens as f64 * share) as u64).max(1);
                    // An answer that ends of itself has an end token beside its text.
                    call.is_cut_off |= is_admitted || call.tokens == 1;
                }
                Self::Blank(is_brief) => {
                    (call.is_blank, call.tokens) = (true, if is_brief { 1 } else { call.tokens })
                }
                Self::DropUsage => call.lacks_usage = true,
            }
        }
    }
}
