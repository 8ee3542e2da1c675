//! Workloads that extend another, and that name their own policy.

use serde_json::json;

use crate::harness::{Mock, Sandbox};

#[test]
fn tables_merge_lists_are_replaced_and_paths_stay_with_their_file() {
    let sandbox = Sandbox::new();
    let base = "server.url = 'http://127.0.0.1:1'\nprompts.file = 'p.jsonl'\npolicy = 'p.toml'\n\
        sampling = { max_tokens = 9, temperature = 1 }\nphase = [{ burst = 1 }, { burst = 2 }]";
    sandbox.write("shared/base.toml", base);
    sandbox.write("shared/p.jsonl", r#"{"prompt": "Hi"}"#);
    sandbox.write("shared/p.toml", "retry = [{ attempts = 7 }]");
    sandbox.write(
        "w.toml",
        "extend = 'shared/base.toml'\nsampling.max_tokens = 5\nphase = [{ burst = 4 }]",
    );
    let plan = sandbox.expect(0, "check w.toml --json").json();
    assert_eq!([&plan["prompts"], &plan["calls"], &plan["max_attempts"]], [1, 4, 7]);
    let sampling = &plan["workload"]["sampling"];
    assert_eq!([&sampling["max_tokens"], &sampling["temperature"]], [&json!(5), &json!(1.0)]);
    assert_eq!(
        sandbox.expect(0, "check w.toml --policy no-retry --json").json()["max_attempts"],
        1
    );

    sandbox.write("shared/base.toml", format!("{base}\nseeed = 1"));
    sandbox.expect(2, "check w.toml").complains(&["shared/base.toml:6:", "`seed`"]);
    sandbox.write("shared/base.toml", "extend = '../w.toml'");
    sandbox.expect(2, "check w.toml").complains(&["in a circle"]);
    sandbox.workload("http://127.0.0.1:1", "phase = [{ burst = 1 }]\npolicy = 'absent'");
    sandbox.expect(2, "check w.toml").complains(&["w.toml:4:", "no policy file absent"]);
}

#[test]
fn two_workloads_take_turns_each_under_its_own_policy() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    let load = "phase = [{ burst = 1 }]\nrepeats = { cold = 0, warm = 3 }\nsampling.max_tokens = 1";
    sandbox.workload(&server.url, load);
    sandbox.write("b.toml", "extend = 'w.toml'\nsampling.max_tokens = 2\npolicy = 'backoff'");
    sandbox.expect(0, "run w.toml b.toml --out r").complains(&["stormgauge compare r/w r/b"]);
    let order: Vec<_> =
        server.attempts().iter().map(|one| one.body["max_tokens"].clone()).collect();
    assert_eq!(order, [1, 2, 2, 1, 1, 2]);
    let policy = |arm: &str| sandbox.json(&format!("r/{arm}/run.json"))["policy_name"].take();
    assert_eq!([policy("w"), policy("b")], ["default", "backoff"]);
}
