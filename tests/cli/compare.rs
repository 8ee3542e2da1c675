//! Tests the differences, verdicts and warnings that `compare` reports.

use serde_json::{Value, json};

use crate::cheats::{baseline, candidate, timing_out_at};
use crate::harness::{Sandbox, assert_says, number};

fn compared(sandbox: &Sandbox) -> Value {
    sandbox.expect(0, "compare base run --format json").json()["candidates"][0].take()
}

fn entry<'a>(list: &'a Value, key: &str, name: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|one| one[key] == name).unwrap_or(&Value::Null)
}

fn callout<'a>(compared: &'a Value, code: &str) -> &'a str {
    entry(&compared["callouts"], "code", code)["message"].as_str().unwrap_or_default()
}

#[test]
fn the_same_run_twice_shows_no_difference() {
    let sandbox = baseline();
    candidate(&sandbox, "run", "server", "");
    let table = sandbox.expect(0, "compare base run").stdout;
    assert!(
        table.starts_with("Simulated: compared with base, run shows no clear difference."),
        "{table}"
    );
    let compared = compared(&sandbox);
    assert_eq!([&compared["differences"], &compared["callouts"]], [&json!([]); 2]);
}

#[test]
fn a_policy_that_arrives_with_another_change_is_not_given_the_credit() {
    let sandbox = baseline();
    sandbox.write("p.toml", "gateway.coalesce = true");
    candidate(&sandbox, "run", "slow", "policy = 'p.toml'\nsampling.temperature = 1");
    let table = sandbox.expect(0, "compare base run").stdout;
    let (before_figures, _) = table.split_once("90% interval").unwrap();
    assert_says(before_figures, &["run is worse", "gateway: not set -> coalesce = true"]);
    assert_says(before_figures, &["sampling.temperature: 0.0 -> 1.0", "step: 8ms -> 14ms"]);

    let compared = compared(&sandbox);
    assert_says(callout(&compared, "confounded"), &["sampling.temperature", "simulation.step"]);
    let row = entry(&compared["figures"], "figure", "e2e.p95");
    let (ratio, interval) = (number(&row["change"]["estimate"]), &row["change"]["interval"]);
    assert!((number(&row["candidate"]) / number(&row["baseline"]) - ratio).abs() < 1e-9);
    assert!(1.0 < number(&interval[0]) && ratio < number(&interval[1]), "{row:#}");
    assert_eq!(row["direction"], "worse");
}

#[test]
fn a_better_mean_from_answering_fewer_calls_is_called_out() {
    let sandbox = baseline();
    candidate(&sandbox, "run", "server", timing_out_at(&sandbox, "mean"));
    let compared = compared(&sandbox);
    assert_says(
        callout(&compared, "mean_not_tail"),
        &["the slowest calls did not", "to unanswered"],
    );
    assert_says(callout(&compared, "faster_but_worse"), &["failed calls went from 0% to"]);
}

#[test]
fn speed_from_shorter_answers_is_in_the_verdict() {
    let sandbox = baseline();
    candidate(&sandbox, "run", "server", "sampling.max_tokens = 2");
    let ran = sandbox.expect(0, "compare base run");
    ran.prints(&[
        "run is faster, but it gives fewer, shorter or worse answers",
        "its answers average 2",
    ]);
}

#[test]
fn runs_under_different_loads_are_shown_but_not_weighed() {
    let sandbox = baseline();
    sandbox.expect(0, "run w.toml --simulate slow.toml --out run");
    let all = sandbox.expect(3, "compare base run --format json").json();
    assert_says(all["verdict"].as_str().unwrap(), &["cannot be compared", "different schedules"]);
    let rows = all["candidates"][0]["figures"].as_array().unwrap();
    assert!(rows.len() > 10 && rows.iter().all(|row| row["change"].is_null()));
}

#[test]
fn several_candidates_come_in_every_format() {
    let sandbox = baseline();
    candidate(&sandbox, "first", "server", "");
    candidate(&sandbox, "second", "slow", "");
    for format in ["table", "json", "markdown", "html"] {
        let ran = sandbox.expect(0, &format!("compare base first second --format {format}"));
        ran.prints(&[
            "Simulated: compared with base, first shows no clear difference; second is worse",
        ]);
    }
    let csv = sandbox.expect(0, "compare base first second --format csv").stdout;
    let row = csv.lines().find(|row| row.starts_with("second,e2e.p95,ms,")).unwrap();
    assert!(row.ends_with(",worse,true"), "{row}");
}
