//! What a newcomer meets in an empty folder: built-in files, `init`, and a storm that is too small.

use crate::gateway::Gateway;
use crate::harness::{Mock, Sandbox, assert_says, number, shipped, warning};

fn serve(sandbox: &Sandbox, speed: &str) -> Gateway {
    sandbox.write("server.toml", format!("kind = 'llamacpp'\nslots = 2\n{speed}"));
    Gateway::start_as(sandbox, "serve", "--simulate server.toml")
}

#[test]
fn each_built_in_workload_is_its_file_by_name_when_printed_and_when_extended() {
    let sandbox = Sandbox::new();
    let names = sandbox.expect(0, "print workload").stdout;
    assert!(names.lines().count() > 10);
    for name in names.lines() {
        sandbox
            .write("printed/w.toml", sandbox.expect(0, &format!("print workload {name}")).stdout);
        sandbox.write("printed/extends.toml", format!("extend = '{name}'"));
        let plan = |workload: &str| {
            let mut plan = sandbox.expect(0, &format!("check {workload} --json")).json();
            // These hold paths.
            ["prompts", "class", "server"]
                .iter()
                .for_each(|key| drop(plan["workload"][key].take()));
            plan
        };
        let of_file = plan(&shipped(&format!("{name}.toml")));
        for way in [name, "printed/w.toml", "printed/extends.toml"] {
            assert_eq!(plan(way), of_file, "{name} as {way}");
        }
    }
}

#[test]
fn each_client_and_policy_is_the_same_by_name_and_when_printed() {
    let sandbox = Sandbox::new();
    for kind in ["client", "policy"] {
        for name in sandbox.expect(0, &format!("print {kind}")).stdout.lines() {
            sandbox.write("p.toml", sandbox.expect(0, &format!("print {kind} {name}")).stdout);
            let [named, printed] = [name, "p.toml"].map(|policy| {
                sandbox.expect(0, &format!("check chat-and-batch --policy {policy} --json")).json()
                    ["policy"]
                    .take()
            });
            assert_eq!(named, printed, "{name}");
        }
    }
    let plan = sandbox.expect(0, "check storm --policy openai-python --json").json();
    let layer = &plan["policy"]["retry"][0];
    // The time scale of 0.125 shortens the wait for an answer, but not that for a connection.
    assert_eq!([&layer["idle_timeout"], &layer["connect_timeout"]], ["1m 15s", "5s"]);
    sandbox.expect(2, "check storm --policy litelm").complains(&["litellm", "one-owner"]);
    sandbox.expect(2, "print client litelm").complains(&["litellm"]);
}

#[test]
fn a_file_of_the_users_comes_before_a_built_in_name_and_a_wrong_path_gets_none() {
    let sandbox = Sandbox::new();
    sandbox.write("storm", "extend = 'chat'\nseed = 99");
    assert_eq!(sandbox.expect(0, "check storm --json").json()["workload"]["seed"], 99);
    sandbox.expect(2, "check workloads/calm.toml").complains(&["by its name alone: calm"]);
    sandbox.expect(2, "check clam").complains(&["built-in workload", "calm"]);
    sandbox.expect(2, "run --simulate vllm --prompts data/support").complains(&["data/support"]);
}

#[test]
fn the_example_address_of_a_built_in_workload_is_never_contacted() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    sandbox.write("mine.toml", "extend = 'calm'");
    for command in ["run storm", "run mine.toml", "pin chat --pin p.toml", "find capacity chat"] {
        sandbox.expect(2, command).complains(&["does not know your server's address", "--url"]);
    }
    sandbox.expect(2, &format!("run replica-drill --url {}", server.url)).complains(&["--replica"]);
    assert!(server.requests().is_empty());
    sandbox.expect(0, &format!("pin chat --pin p.toml --url {}", server.url));
}

#[test]
fn init_writes_a_workload_and_a_pin_that_hold_and_overwrites_nothing() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    let init = format!("init {}", server.url);
    let ran = sandbox.expect(0, &init);
    ran.complains(&["serving tiny", "Next: stormgauge run workloads/chat.toml"]);
    assert_eq!(sandbox.expect(0, "check workloads/chat.toml").stderr, "");
    sandbox.expect(4, "run workloads/chat.toml --max-tokens 9").complains(&["sampling.max_tokens"]);
    assert!(server.attempts().is_empty());
    sandbox.expect(2, &init).complains(&["exists already"]);
}

#[test]
fn the_storm_of_init_is_large_enough_for_a_quick_server_and_for_a_slow_one() {
    let scales = ["step = '1ms'", "step = '20ms'"].map(|speed| {
        let sandbox = Sandbox::new();
        let server = serve(&sandbox, speed);
        sandbox.write("data/mine.txt", "What is a storm?\nWhat is a surge?\n");
        sandbox.expect(0, &format!("init {} --prompts data/mine.txt", server.url));
        let summary = sandbox.summary_of(
            "run workloads/chat.toml --policy one-owner --simulate server.toml --cold 0 --warm 1 --out run",
        );
        assert_eq!(warning(&summary, "storm_too_small"), "");
        assert_eq!(summary["recovery"]["recovered"], true);
        assert_eq!(sandbox.json("run/run.json")["prompts"]["count"], 2);
        number(&sandbox.json("run/run.json")["time_scale"])
    });
    assert!(scales[1] > scales[0] * 3.0, "{scales:?}");
}

#[test]
fn a_storm_that_is_too_small_gets_one_warning_with_a_command_that_is_large_enough() {
    let sandbox = Sandbox::new();
    let server = serve(&sandbox, "step = '2ms'");
    sandbox.write("w.toml", "extend = 'chat'\ncalibration = '1s'");
    let said_before_the_load = |url: &str, out: &str| {
        let flags = "--policy stacked --policy one-owner --time-scale=0.01 --cold 0 --warm 1";
        let running = sandbox.spawn(&format!("run w.toml --url '{url}' {flags} --out {out}"));
        running
            .wait_until("the load begins", || running.stderr_so_far().contains("stacked warm 1"));
        running.stderr_so_far()
    };
    let said = said_before_the_load(&server.url, "small");
    assert_eq!(said.matches("storm_too_small").count(), 1, "{said}");
    assert_says(&said, &["calls in one timeout", "under 9 timeouts", "and then takes"]);
    let secret = said_before_the_load(&server.url.replace("http://", "me:s3cret@"), "secret");
    assert!(!secret.contains("s3cret") && secret.contains("\n  --time-scale"), "{secret}");

    let command = said.lines().find_map(|line| line.trim().strip_prefix("stormgauge ")).unwrap();
    sandbox.expect(0, &format!("{command} --simulate server.toml --out big"));
    let [stacked, cured] =
        ["stacked", "one-owner"].map(|arm| sandbox.json(&format!("big/{arm}/summary.json")));
    assert_eq!(warning(&stacked, "storm_too_small"), "");
    assert!(
        cured["recovery"]["recovered"].is_boolean()
            && stacked["recovery"]["recovered"].is_boolean()
    );
}
