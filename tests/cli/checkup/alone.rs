//! A whole checkup measures in real time, so `ci/test` runs no other test beside this one.

use super::{SERVER, start};
use crate::gateway::Gateway;
use crate::harness::{Sandbox, number};

#[test]
fn a_checkup_finds_what_a_long_search_finds_and_its_files_and_commands_work() {
    let sandbox = Sandbox::new();
    let (server, running) =
        start(&sandbox, SERVER, "--client stacked --budget 150s -H 'Key: s3cret'");
    let ran = running.wait();
    ran.complains(&["takes at most 3 minutes", "Ctrl-C", "answered within 2 minutes"]);
    ran.prints(&[
        "Simulated: with these clients",
        "export it as KEY before each run",
        "users who pause",
        "new calls were on time again",
        "It also came back from a stall of",
    ]);
    let found = sandbox.json("c/checkup.json");
    assert!(found["complete"] == true && number(&found["elapsed_s"]) < 150.0, "{found:#}");
    let often = if found["cure"]["never_failed"] == true { "" } else { " usually" };
    ran.prints(&[&format!("It{often} comes back from a surge of")]);
    assert!(!(sandbox.everything_in("c") + &ran.stdout + &ran.stderr).contains("s3cret"));

    // The true server, and not the fitted one, must bear the answer out.
    sandbox.shell("sed -i.old /header_env/d c/workload.toml");
    let truth = "c/workload.toml --simulate server.toml";
    let map =
        sandbox.expect(0, &format!("find tipping-point {truth} --seeds 11 --format json")).json();
    let (map, point) = (&map["tipping_point"], &found["tipping_point"]);
    for (ours, true_value) in [
        (&found["capacity_per_s"], &map["capacity_per_s"]),
        (&point["height"], &map["height"]["half_recover"]),
    ] {
        assert!((number(ours) / number(true_value) - 1.0).abs() < 0.15, "{ours} for {true_value}");
    }
    // A stall must leave more work than one timeout of 120 s, at 60% of capacity.
    assert!((100.0..300.0).contains(&number(&point["outage_s"])), "{point:#}");
    let command = found["confirm_command"].as_str().unwrap().strip_prefix("stormgauge ").unwrap();
    sandbox.expect(0, &format!("{command} --simulate server.toml --out both"));
    let recovered = |arm: &str| {
        sandbox.json(&format!("both/{arm}/summary.json"))["recovery"]["recovered"].take()
    };
    assert_eq!([recovered("clients"), recovered("policy")], [false, true]);

    if let Some(quick) = found["quick_command"].as_str() {
        let quick = quick.strip_prefix("stormgauge ").unwrap();
        let summary = sandbox.summary_of(&format!("{quick} --simulate server.toml --out run"));
        assert_eq!(summary["recovery"]["recovered"], true);
    }

    // A standing of "confirmed" needs both arms on the server itself.
    let checks = found["checks"].as_array().unwrap();
    let expected = match checks.len() {
        // A busy machine may fail to send a storm on time.
        _ if checks.iter().any(|check| check["agrees"].is_null()) => ("undecided", 3),
        2 if checks.iter().all(|check| check["quick"] == false) => ("confirmed", 0),
        _ => ("predicted", 0),
    };
    assert_eq!((found["standing"].as_str().unwrap(), ran.code.unwrap()), expected);
    let users = &found["users"];
    assert!(number(&users["calls_per_s"]) <= number(&found["capacity_per_s"]), "{users}");
    let gateway =
        ran.stdout.lines().find_map(|line| line.trim().strip_prefix("stormgauge gateway "));
    assert!(gateway.unwrap().contains(&server.url));
    Gateway::start(&sandbox, gateway.unwrap());
    crate::manual::follow_the_readme_and_the_guides(&sandbox.path("c"));
}
