//! Bad input is reported with its file, line and fix, before any load is sent or file is written.

use serde_json::Value;

use crate::harness::{Mock, ONCE, Sandbox, assert_says, dead_address};

const PHASE: &str = "[[phase]]\nrate = 5\ncalls = 2";

#[test]
fn a_bad_workload_is_named_by_line_before_the_server_is_contacted() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    // `workload` puts the server and the prompts on lines 1 and 2, so each case starts on line 3.
    let cases: &[(&str, &[&str])] = &[
        ("dedline = '5s'", &["w.toml:3: unknown key `dedline`", "did you mean `deadline`?"]),
        ("[sampling]\ntemprature = 1", &["w.toml:4:", "did you mean `temperature`?"]),
        ("[[phase]]\ncalls = 1\nrate = -5", &["w.toml:5: `rate` must be", "not -5", "help:"]),
        ("[[phase]]\ncalls = 1\nrate = nan", &["w.toml:5:", "help:"]),
        ("[[phase]]\nrate = 1\nduration = 60", &["w.toml:5:", "with its unit", "\"1.5s\""]),
        ("[[phase]]\nrate = 1", &["w.toml:3: this phase has no length", "add duration"]),
        ("[[phase]]\nrate = 1\nload = '5%'", &["w.toml:5:", "cannot both be set"]),
        ("[[phase]]\ncalls = 1\nload = 0.6", &["w.toml:5:", "like \"60%\""]),
        ("[[phase]]\nrate = 1e6\nduration = '1h'", &["w.toml:3:", "lower the load"]),
        ("deadline = “5s”", &["w.toml:3: this is not valid TOML", "straight quotes"]),
        ("[repeats]\nwarm = 0", &["w.toml:4: `warm` must be a whole number from 1"]),
        ("format = 2\nnew_key = 1", &["w.toml:3: this is format 2", "upgrade stormgauge"]),
        ("server.api_key_env = 'UNSET_KEY'", &["w.toml:3:", "export UNSET_KEY"]),
        ("prompts.file = 'gone.jsonl'", &["w.toml:3: cannot read gone.jsonl", "help:"]),
        ("pin = 'gone.toml'", &["w.toml:3: there is no pin", "stormgauge pin"]),
        ("[[class]]\nname = 'a'\nshare = '60%'", &["w.toml:3:", "add up to 60%"]),
        (
            "[[class]]\nname = 'a'\nshare = '100%'\npriority = 'high'",
            &["w.toml:6:", "\"best-effort\""],
        ),
        ("time_scale = 0", &["w.toml:3: `time_scale` must be"]),
        ("sampling.extra.n = 2", &["w.toml:3:", "sets itself"]),
    ];
    for (settings, phrases) in cases {
        sandbox.workload(&server.url, &format!("{settings}\n{PHASE}"));
        sandbox.expect(2, "run w.toml").complains(phrases);
    }
    assert!(server.requests().is_empty() && !sandbox.path("reports").exists());
}

#[test]
fn a_bad_flag_prompt_line_or_policy_is_named_too() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    sandbox.write("p.jsonl", "{\"prompt\": \"a\"}\n\n{\"prompt\": \"b\n");
    sandbox.write("empty.jsonl", "");
    sandbox.write("latin1.jsonl", b"{\"prompt\": \"a\"}\n{\"prompt\": \"caf\xe9\"}\n");
    sandbox
        .write("policy.toml", "[[retry]]\nattempts = 2\nbackoff = { base = '1s', jitter = 'ful' }");
    let cases: &[(&str, &[&str])] = &[
        ("--rate -1", &["--rate: `rate` must be", "help:"]),
        ("--max-concurrency many", &["--concurrency: `concurrency` must be a whole number"]),
        (
            "--prompts p.jsonl",
            &["p.jsonl:3: this line is not valid JSON", "one JSON object a line"],
        ),
        ("--prompts empty.jsonl", &["empty.jsonl: the file holds no prompts"]),
        ("--prompts latin1.jsonl", &["latin1.jsonl:2:", "save the file as UTF-8"]),
        ("--policy policy.toml", &["policy.toml:3: `jitter` must be one of", "\"full\""]),
        ("--policy empty.jsonl", &["empty.jsonl:1: this policy is empty"]),
        ("--policy backof", &["no policy file backof", "no-retry, immediate, backoff"]),
        ("--policy backoff --policy backoff", &["two arms are named `backoff`"]),
        ("--simulate tgi", &["no server file tgi", "vllm, llamacpp or ollama"]),
        ("--like nowhere", &["nowhere holds no run"]),
    ];
    for (flags, phrases) in cases {
        sandbox.expect(2, &format!("run --url {} {flags}", server.url)).complains(phrases);
    }
    assert!(server.requests().is_empty() && !sandbox.path("reports").exists());
}

#[test]
fn files_read_the_same_however_an_editor_saved_them() {
    let sandbox = Sandbox::new();
    let workload = format!("server.url = 'localhost:1'\nprompts.file = 'p.jsonl'\n{PHASE}\n");
    let prompts = "{\"prompt\": \"café {{name}}\"}\n{\"prompt\": \"b\"}\n";
    let spellings: [fn(&str) -> Vec<u8>; 4] = [
        |text| text.into(),
        |text| format!("\u{feff}{text}\n\n").replace('\n', "\r\n").into(),
        |text| text.trim_end().replace('\n', "\r").into(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ];
    let plans = spellings.map(|spell| {
        sandbox.write("w.toml", spell(&workload));
        sandbox.write("p.jsonl", spell(prompts));
        sandbox.expect(0, "check w.toml --policy backoff --json").stdout
    });
    assert!(plans.iter().all(|plan| *plan == plans[0]));
    let plan: Value = serde_json::from_str(&plans[0]).unwrap();
    assert_eq!([&plan["prompts"], &plan["calls"], &plan["max_attempts"]], [2, 2, 3]);
}

#[test]
fn an_unreachable_server_is_named_by_its_line() {
    let sandbox = Sandbox::new();
    sandbox.workload(&format!("http://{}", dead_address()), PHASE);
    sandbox.expect(5, "run w.toml").complains(&["w.toml:1: cannot reach", "start the server"]);
    assert!(!sandbox.path("reports").exists());
}

#[test]
fn a_wrong_model_stops_the_run_with_the_servers_words_and_its_models() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    sandbox.workload(&server.url, &format!("server.model = 'huge'\n{PHASE}"));
    let phrases = ["w.toml:3:", "`huge`", "no such model here", "it serves tiny", "help:"];
    sandbox.expect(5, "run w.toml").complains(&phrases);
    assert!(!server.got_load());
}

#[test]
fn a_command_that_fails_shows_what_it_printed() {
    let (sandbox, url) = (Sandbox::new(), format!("http://{}", dead_address()));
    let cases = [
        (
            "['sh', '-c', 'echo model $((6*7)) is gone; exit 3']",
            ["exit status: 3", "model 42 is gone"],
        ),
        ("['no-such-program']", ["cannot start `no-such-program`", "PATH"]),
    ];
    for (command, phrases) in cases {
        sandbox.workload(&url, &format!("server.command = {command}\n{PHASE}"));
        sandbox.expect(5, "run w.toml").complains(&["w.toml:3:"]).complains(&phrases);
    }
}

#[test]
fn a_command_is_not_started_where_another_server_answers() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    sandbox.workload(&server.url, &format!("server.command = ['touch', 'started']\n{PHASE}"));
    sandbox.expect(5, "run w.toml").complains(&["a server already answers"]);
    assert!(!sandbox.path("started").exists() && !server.got_load());
}

#[test]
fn an_unwritable_or_used_folder_fails_before_the_run() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    sandbox.write("file", "");
    sandbox.workload(&server.url, PHASE);
    sandbox.expect(5, "run w.toml --out file/run").complains(&["cannot write file/run"]);
    assert!(server.requests().is_empty());

    sandbox.expect(0, &format!("run w.toml {ONCE}"));
    let (stored, requests) = (sandbox.everything_in("run"), server.requests().len());
    sandbox.expect(2, &format!("run w.toml {ONCE}")).complains(&["already holds a run", "--out"]);
    assert_eq!((sandbox.everything_in("run"), server.requests().len()), (stored, requests));
}

#[test]
fn every_shipped_workload_and_policy_is_valid() {
    let sandbox = Sandbox::new();
    let shipped = |folder: &str| {
        let entries =
            std::fs::read_dir(format!("{}/{folder}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let paths = entries.map(|entry| entry.unwrap().path().display().to_string());
        paths.filter(|path| path.ends_with(".toml")).collect::<Vec<_>>()
    };
    for workload in shipped("workloads") {
        assert_eq!(sandbox.expect(0, &format!("check '{workload}'")).stderr, "");
    }
    sandbox.workload("localhost:1", PHASE);
    for policy in shipped("workloads/policies") {
        let name = policy.rsplit('/').next().unwrap().trim_end_matches(".toml");
        let [as_file, as_name] = [&policy, name]
            .map(|way| sandbox.expect(0, &format!("check w.toml --policy '{way}'")).stdout);
        assert_eq!(as_file, as_name);
        assert_says(&as_name, &[&format!("Policy {name}: the clients make at most")]);
    }
}
