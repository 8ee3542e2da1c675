//! Files that users stored with one release must open in every later release. Never edit
//! `tests/stored`.

use serde_json::Value;

use crate::harness::{Mock, REPOSITORY, Sandbox};

const FORMAT_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/format-1");
/// These fields' values are not compared, because a release may reword text and add warnings.
const PROSE: [&str; 4] = ["verdict", "warnings", "sources", "why"];

/// These rates once ran to the last completion, and so rose when a late answer was lost. They may
/// now be higher than they were, but never lower.
const CORRECTED_RATES: [&str; 3] = ["completed_per_hour", "timely_per_hour", "correct_per_hour"];

#[track_caller]
fn assert_holds_all_of(new: &Value, old: &Value, path: &str) {
    match old {
        Value::Object(fields) => {
            for (name, old) in fields {
                let new = new.get(name).unwrap_or_else(|| panic!("{path}.{name} is gone"));
                let path = format!("{path}.{name}");
                match new.as_f64().zip(old.as_f64()) {
                    Some((new, old)) if CORRECTED_RATES.contains(&name.as_str()) => {
                        assert!(new >= old, "{path}")
                    }
                    Some((new, old)) if name == "span_s" => assert!(new <= old, "{path}"),
                    _ if PROSE.contains(&name.as_str()) => {}
                    _ => assert_holds_all_of(new, old, &path),
                }
            }
        }
        Value::Array(items) => {
            assert_eq!(new.as_array().map(Vec::len), Some(items.len()), "{path}");
            (0..items.len()).for_each(|index| assert_holds_all_of(&new[index], &old[index], path));
        }
        _ => assert_eq!(new, old, "{path}"),
    }
}

#[test]
fn a_format_1_run_gives_every_figure_that_it_gave_then() {
    let sandbox = Sandbox::new();
    let then = sandbox.json(&format!("{FORMAT_1}/run/summary.json"));
    assert_holds_all_of(&sandbox.report(&format!("'{FORMAT_1}/run'")), &then, "summary");
}

#[test]
fn signed_format_1_runs_give_every_figure_that_they_were_signed_with() {
    let (sandbox, example) = (Sandbox::new(), format!("{REPOSITORY}/tests/stored/format-1-signed"));
    for arm in ["before", "after"] {
        let then = sandbox.json(&format!("{example}/{arm}/summary.json"));
        assert_holds_all_of(&sandbox.report(&format!("'{example}/{arm}'")), &then, arm);
    }
    sandbox.expect(0, &format!("gate '{example}/after' --limit recovered --limit 'quality > 80%'"));
    // Every pair meets the limit. One is far better, which once left the gate undecided, so that a
    // worse candidate would have passed.
    let gate = sandbox.expect(0, &format!("gate '{example}/after' --baseline '{example}/before'"));
    gate.prints(&["lies far from the limit and widens it"]);
}

#[test]
fn a_format_1_workload_policy_and_pin_mean_what_they_meant_then() {
    let sandbox = Sandbox::new();
    let check =
        format!("check '{FORMAT_1}/workload.toml' --policy '{FORMAT_1}/policy.toml' --json");
    let now = sandbox.expect(0, &check).json();
    let then = sandbox.json(&format!("{FORMAT_1}/run/run.json"));
    assert_holds_all_of(&now["policy"], &then["policy"], "policy");
    assert_eq!(now["prompts_sha256"], then["prompts"]["sha256"]);
    for key in
        ["seed", "deadline", "drain", "calibration", "declared", "sampling", "repeats", "phase"]
    {
        assert_holds_all_of(&now["workload"][key], &then["workload"][key], key);
    }
}

#[test]
fn a_format_1_run_can_be_replayed() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    let flags = format!("--url {} --model tiny --allow-drift --out run", server.url);
    sandbox.expect(0, &format!("run --like '{FORMAT_1}/run' {flags}"));
    let hash =
        |folder: &str| sandbox.json(&format!("{folder}run/run.json"))["schedule_sha256"].take();
    assert_eq!(hash(""), hash(&format!("{FORMAT_1}/")));
}

#[test]
fn a_newer_run_gets_a_clear_refusal() {
    let sandbox = Sandbox::new();
    sandbox.write("run/run.json", r#"{"format": 2, "all": "new"}"#);
    sandbox.expect(2, "report run").complains(&["this run is format 2", "upgrade stormgauge"]);
}
