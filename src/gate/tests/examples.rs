//! Worked examples of runs that look better than they are, each with its right verdict.

use serde_json::json;
use tempfile::TempDir;

use super::limits;
use super::runs::{Call, Fate, SECOND, Script};
use crate::analysis::Finding::{self, Fail, Inconclusive, Pass};
use crate::analysis::Summary;
use crate::compare::{Comparison, Direction};
use crate::gate::Gate;
use crate::record::Run;
use crate::terms::WarningCode;

/// Returns three repeats with evenly spaced calls. Each phase has its load, seconds and calls, and
/// capacity is one call a second. An answer has 20 tokens and takes 0.4 s, against a 1 s deadline.
fn script(phases: &[(&str, u64, u64)]) -> Script {
    let (mut calls, mut start_us) = (Vec::new(), 0);
    for (phase, &(_, seconds, count)) in phases.iter().enumerate() {
        let call = |index: u64| Call {
            repeat: index / count,
            phase,
            prompt: index % count,
            planned_us: start_us + index % count * seconds * SECOND / count,
            prefill_us: 20_000,
            token_us: 20_000,
            tokens: 20,
            ..Call::default()
        };
        calls.extend((0..3 * count).map(call));
        start_us += seconds * SECOND;
    }
    let phase = |&(load, seconds, _): &(&str, u64, u64)| {
        (json!({ "load": load, "duration": format!("{seconds}s") }), seconds * SECOND)
    };
    let (phases, streams) = (phases.iter().map(phase).collect(), vec![true]);
    let (has_judge, started_hour, peak_queue) = (false, 0, 0);
    Script {
        phases,
        streams,
        deadline_ms: 1000,
        cold: 0,
        warm: 3,
        has_judge,
        started_hour,
        peak_queue,
        is_sequential: false,
        calls,
    }
}

fn steady() -> Script {
    script(&[("50%", 2, 200)])
}

fn storm() -> Script {
    script(&[("270%", 20, 54), ("60%", 140, 84)])
}

fn changed(script: &Script, change: impl FnMut(&mut Call)) -> Script {
    let mut script = script.clone();
    script.calls.iter_mut().for_each(change);
    script
}

struct Pair {
    runs: [Run; 2],
    _folder: TempDir,
}

impl Pair {
    fn of(baseline: &Script, candidate: &Script) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let sides = [(baseline, "old"), (candidate, "new")];
        Self { runs: sides.map(|(it, name)| it.open(&folder.path().join(name))), _folder: folder }
    }

    fn gate(&self, texts: &[&str]) -> Gate {
        let [baseline, run] = &self.runs;
        Gate::judge(run, Some(baseline), &limits(texts, run), None).unwrap()
    }

    fn result(&self, texts: &[&str]) -> Finding {
        self.gate(texts).result
    }

    fn result_alone(&self, text: &str) -> Finding {
        Gate::judge(&self.runs[1], None, &limits(&[text], &self.runs[1]), None).unwrap().result
    }

    fn compare(&self) -> Comparison<'_> {
        Comparison::of(&self.runs).unwrap()
    }

    #[track_caller]
    fn assert_verdict(&self, words: &str) {
        let verdict = self.compare().verdict;
        assert!(verdict.contains(words), "{verdict}");
    }

    fn summary(&self) -> Summary {
        Summary::of(&self.runs[1]).unwrap()
    }
}

#[test]
fn failing_the_late_calls_and_more_lowers_every_rate() {
    let slow =
        changed(&steady(), |call| call.queue_us = u64::from(call.prompt % 10 == 9) * 2_600_000);
    let failing = changed(&slow, |call| {
        if call.prompt % 10 >= 6 {
            call.fate = Fate::Status(500);
        }
    });
    let pair = Pair::of(&slow, &failing);
    for figure in ["timely_per_hour", "completed_per_hour", "correct_per_hour"] {
        let gate = pair.gate(&[&format!("{figure} > -5%")]);
        let ratio = gate.limits[0].change.unwrap().estimate;
        assert!(gate.result == Fail && (ratio - 120.0 / 180.0).abs() < 0.01, "{figure}: {ratio}");
        let row = pair.compare().candidates[0].row(figure).unwrap().direction;
        assert_eq!(row, Some(Direction::Worse));
    }
}

#[test]
fn giving_up_on_late_calls_leaves_timely_per_hour_as_it_was() {
    let late = changed(&steady(), |call| call.queue_us = call.prompt / 50 * 20 * SECOND);
    let given_up = changed(&late, |call| {
        if call.queue_us > 0 {
            call.fate = Fate::TimesOut;
        }
    });
    let pair = Pair::of(&late, &given_up);
    assert_eq!(pair.summary().warm.timely_per_hour, Some(50.0 / 2.0 * 3600.0));
    assert_eq!(pair.gate(&["timely_per_hour > +20%"]).limits[0].change.unwrap().estimate, 1.0);
    assert_eq!(pair.result(&["timely_per_hour > +20%"]), Fail);
}

#[test]
fn an_overloaded_server_completes_calls_at_its_own_rate_and_not_the_offered_one() {
    // One call ends every 50 ms, five times as slowly as they arrive.
    let behind = changed(&steady(), |call| call.queue_us = call.prompt * 40_000);
    let per_hour = Pair::of(&behind, &behind).summary().warm.completed_per_hour.unwrap();
    assert!((per_hour / 3600.0 - 200.0 / (0.4 + 199.0 * 0.05)).abs() < 1e-6, "{per_hour}");
}

#[test]
fn a_burst_that_ends_sooner_by_failing_cannot_pass_on_its_rate() {
    let mut burst = changed(&steady(), |call| {
        (call.planned_us, call.queue_us) = (0, call.prompt / 199 * SECOND)
    });
    burst.phases = vec![(json!({ "burst": 200 }), 0)];
    let failing = changed(&burst, |call| {
        call.fate = if call.queue_us > 0 { Fate::Status(500) } else { call.fate }
    });
    assert_eq!(Pair::of(&burst, &burst).result(&["completed_per_hour > -5%"]), Pass);
    assert_eq!(Pair::of(&burst, &failing).result(&["completed_per_hour > -5%"]), Inconclusive);
}

#[test]
fn a_class_gains_no_rate_when_another_class_ends_the_burst_sooner() {
    // The one slow call of each repeat is in class c1.
    let mut burst = changed(&steady(), |call| {
        call.class = call.prompt as usize % 2;
        (call.planned_us, call.queue_us) = (0, call.prompt / 199 * SECOND);
    });
    (burst.phases, burst.streams) = (vec![(json!({ "burst": 200 }), 0)], vec![true; 2]);
    let failing = changed(&burst, |call| {
        call.fate = if call.queue_us > 0 { Fate::Status(500) } else { call.fate }
    });
    for selector in ["class=c0", "class=c0,phase=p0"] {
        let [same, faster] =
            ["-5%", "+20%"].map(|by| format!("completed_per_hour{{{selector}}} > {by}"));
        assert_eq!(Pair::of(&burst, &burst).result(&[&same]), Pass);
        let ruling = &Pair::of(&burst, &failing).gate(&[&faster]).limits[0];
        assert_eq!(ruling.result, Inconclusive);
        assert!(ruling.reasons[0].starts_with("3 calls got no answer"), "{:?}", ruling.reasons);
    }
}

#[test]
fn shorter_answers_are_seen_whichever_answers_lack_usage() {
    let without_usage = |script: &Script, every: u64| {
        changed(script, |call| call.lacks_usage = call.prompt % every == 0)
    };
    let short = changed(&steady(), |call| call.tokens = 8);
    for (baseline, every) in [(steady(), 100), (steady(), 1), (without_usage(&steady(), 1), 1)] {
        let pair = Pair::of(&baseline, &without_usage(&short, every));
        assert_eq!(pair.result(&["e2e.p95 < +10%"]), Inconclusive);
        pair.assert_verdict("new is faster, but it gives fewer, shorter or worse answers");
        assert_eq!(
            Pair::of(&baseline, &without_usage(&steady(), every)).result(&["e2e.p95 < +10%"]),
            Pass
        );
    }
}

#[test]
fn shorter_answers_that_the_limits_allow_pass_but_save_no_time() {
    let pair = Pair::of(&steady(), &changed(&steady(), |call| call.tokens = 8));
    assert_eq!(pair.result(&["e2e.p95 < +10%", "answer_tokens > -70%"]), Pass);
    assert_eq!(pair.result(&["e2e.p95 < -10%", "answer_tokens > -70%"]), Inconclusive);
}

#[test]
fn cutting_only_the_longest_answers_cannot_pass_even_where_lengths_vary() {
    let drawn = |shift: u64| {
        changed(&steady(), |call| {
            let draw = (call.prompt * 37 + shift) % 100;
            call.tokens = if draw < 8 { 40 } else { 16 + draw % 5 };
        })
    };
    assert_eq!(Pair::of(&drawn(0), &drawn(13)).result(&["e2e.p95 < +10%"]), Pass);
    for (shift, is_admitted) in [(0, true), (0, false), (13, true), (13, false)] {
        let cut = changed(&drawn(shift), |call| {
            (call.is_cut_off, call.tokens) = (is_admitted && call.tokens > 20, call.tokens.min(20));
        });
        assert_eq!(Pair::of(&drawn(0), &cut).result(&["e2e.p95 < -20%"]), Inconclusive);
    }
}

#[test]
fn blank_answers_are_failures_and_no_recovery() {
    let blank = changed(&storm(), |call| call.is_blank = true);
    let pair = Pair::of(&storm(), &blank);
    assert_eq!(pair.summary().recovery.unwrap().recovered, Some(false));
    let results =
        ["recovered", "failed < 1%", "timely > 1%", "e2e.p50 < 1h", "completed_per_hour > 1"];
    assert_eq!(
        results.map(|text| pair.result_alone(text)),
        [Fail, Fail, Fail, Inconclusive, Inconclusive]
    );
}

#[test]
fn a_surge_that_the_server_outran_shows_no_recovery() {
    // The surge's calls queue for a server that ends one a second.
    let overloaded = changed(&storm(), |call| {
        call.queue_us = u64::from(call.phase == 0) * call.prompt * 630_000
    });
    let sound = Pair::of(&overloaded, &overloaded);
    assert!(sound.summary().warning(WarningCode::SpeedDrift).is_none());
    assert_eq!(sound.result_alone("recovered"), Pass);

    let outran = Pair::of(&storm(), &storm());
    let summary = outran.summary();
    assert!(
        summary
            .warning(WarningCode::SpeedDrift)
            .unwrap()
            .message
            .contains("2.70 calls/s in phase p0")
    );
    assert_eq!(summary.recovery.unwrap().recovered, None);
    assert_eq!(
        [outran.result_alone("recovered"), outran.result(&["recovery_time < 1h"])],
        [Inconclusive; 2]
    );
    // A faster server may earn a pass on a surge that did overload its baseline.
    assert_eq!(Pair::of(&overloaded, &storm()).result(&["recovered"]), Pass);
}

#[test]
fn a_server_with_a_backlog_that_cleared_did_not_keep_up() {
    let kept_up = |script: &Script| {
        Pair::of(script, script).summary().warning(WarningCode::BelowCapacity).is_some()
    };
    let calm = script(&[("50%", 200, 100)]);
    let queued = changed(&calm, |call| {
        call.queue_us = u64::from((30..60).contains(&call.prompt)) * 9 * SECOND
    });
    let patient = Script { deadline_ms: 60_000, ..queued.clone() };
    let late = Script { deadline_ms: 100, ..calm.clone() };
    assert_eq!([&calm, &queued, &patient, &late].map(kept_up), [true, false, false, false]);
}

#[test]
fn losing_the_wrong_answers_does_not_raise_quality() {
    let wrong = changed(&steady(), |call| call.is_wrong = call.prompt < 40);
    let losing = |fate| {
        Pair::of(
            &steady(),
            &changed(&wrong, |call| call.fate = if call.is_wrong { fate } else { call.fate }),
        )
    };
    let results = [Fate::Answered, Fate::Status(503), Fate::Shed]
        .map(|fate| losing(fate).result_alone("quality > 90%"));
    assert_eq!(results, [Fail, Inconclusive, Pass]);
}

#[test]
fn replies_that_are_all_empty_pass_no_more_than_errors_do() {
    let cut = changed(&steady(), |call| call.is_cut_off = call.prompt < 100);
    for fate in [Fate::Status(500), Fate::Empty] {
        let pair = Pair::of(&cut, &changed(&cut, |call| call.fate = fate));
        assert_eq!(pair.gate(&["cut_off < +90pt"]).limits[0].result, Inconclusive, "{fate:?}");
    }
    let empty = changed(&cut, |call| call.fate = Fate::Empty);
    for limit in ["empty < 5%", "quality > 90%"] {
        assert_eq!(Pair::of(&cut, &empty).result_alone(limit), Fail, "{limit}");
    }
}

#[test]
fn a_part_of_the_time_explains_a_verdict_and_never_decides_it() {
    let before = changed(&steady(), |call| (call.queue_us, call.prefill_us) = (10_000, 90_000));
    let after = changed(&steady(), |call| (call.queue_us, call.prefill_us) = (50_000, 50_000));
    Pair::of(&before, &after)
        .assert_verdict("no clear difference to its callers, though the mean queue wait");
}

#[test]
fn runs_that_did_not_take_turns_must_differ_by_more_than_drift() {
    let faster = |token_us, started_hour| {
        Pair::of(
            &steady(),
            &Script { started_hour, ..changed(&steady(), |call| call.token_us = token_us) },
        )
    };
    faster(19_000, 0).assert_verdict("new is better");
    faster(19_000, 1).assert_verdict("new shows no clear difference.");
    faster(21_000, 1).assert_verdict("new shows no clear difference.");
    faster(15_000, 1).assert_verdict("in the typical repeat (no setting differs");
}

#[test]
fn the_gate_and_compare_give_one_size_for_a_large_change() {
    let pair = Pair::of(
        &steady(),
        &changed(&steady(), |call| call.queue_us = (2 + call.repeat) * 200_000),
    );
    let gated = pair.gate(&["e2e.p95 < +10%"]).limits[0].change.unwrap();
    assert_eq!(Some(gated), pair.compare().candidates[0].row("e2e.p95").unwrap().change);
    assert!((gated.estimate - (2.0 * 2.5 * 3.0f64).cbrt()).abs() < 1e-9 && !gated.clamped);
}
