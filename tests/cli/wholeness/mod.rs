//! A run folder knows when it is whole, and every command that reads one notices when it is not.

mod headline;

use serde_json::json;

use crate::gateway::{Gateway, upstream};
use crate::harness::{Mock, ONCE, REPOSITORY, Sandbox, assert_says, warning};

/// Each script harms the file `$f`.
const HARMS: [(&str, &str); 8] = [
    ("emptied", ": >$f"),
    ("cut in a line", "truncate -s -9 $f"),
    ("cut between lines", "sed -i '$d' $f"),
    ("padded with NULs", "n=$(wc -c <$f); sed -i '$d' $f; truncate -s $n $f"),
    ("followed by NULs", "truncate -s +4096 $f"),
    ("short of a middle line", "sed -i 2d $f"),
    ("with a line twice", "sed -i 2p $f"),
    ("doubled", "cat $f $f >t; mv t $f"),
];
/// The outer layer abandons the inner one, which goes on retrying and so makes stragglers.
const ABANDONING: &str = "retry = [\n\
    { name = 'job', attempts = 1, timeout = '1s', on_timeout = 'abandon' },\n\
    { name = 'sdk', attempts = 3, timeout = '700ms' }]\n";
const GATE: &str = "--limit 'failed <= 100%'";

fn with_storm(more_policy: &str, flags: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("p.toml", format!("{ABANDONING}{more_policy}"));
    let load = "--rate 6 --calls 12 --max-tokens 300 --policy p.toml";
    sandbox.expect(0, &format!("run --simulate llamacpp {load} {ONCE} {flags}"));
    sandbox
}

/// Makes a folder as the release wrote it, with no counts in its last event.
fn drop_counts(sandbox: &Sandbox, folder: &str) {
    let file = format!("{folder}/events.jsonl");
    let mut events = sandbox.lines(&file);
    assert!(events.last_mut().unwrap().as_object_mut().unwrap().remove("records").is_some());
    sandbox.write(&file, events.iter().map(|event| format!("{event}\n")).collect::<String>());
}

/// Makes `harmed`, a copy of `folder` on one of whose files `script` has run.
fn harm(sandbox: &Sandbox, folder: &str, file: &str, script: &str) {
    let copy = format!("rm -rf harmed; cp -r '{folder}' harmed; chmod -R u+w harmed");
    sandbox.shell(&format!("{copy}; f=harmed/{file}.jsonl; {script}"));
}

#[track_caller]
fn assert_every_harm_is_noticed(sandbox: &Sandbox, folder: &str, files: &[&str]) {
    assert_eq!(sandbox.report(&format!("'{folder}'"))["complete"], true, "{folder}");
    for file in files {
        assert!(sandbox.lines(&format!("{folder}/{file}.jsonl")).len() > 1, "{file} is too short");
        for (how, script) in HARMS {
            harm(sandbox, folder, file, script);
            let summary = sandbox.report("harmed");
            assert_eq!(summary["complete"], false, "{file} {how}");
            assert_says(summary["verdict"].as_str().unwrap(), &["ncomplete, as"]);
        }
    }
}

#[test]
fn any_harm_to_any_file_of_a_run_makes_it_incomplete() {
    let files = ["calls", "executions", "stragglers", "samples", "events"];
    assert_every_harm_is_noticed(&with_storm("", ""), "run", &files);
}

#[test]
fn the_verdicts_of_a_judge_are_counted_although_they_come_after_the_load() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    sandbox.workload(&server.url, "quality.judge = ['true']\nphase = [{ burst = 3 }]");
    sandbox.expect(0, &format!("run w.toml {ONCE}"));
    assert_every_harm_is_noticed(&sandbox, "run", &["verdicts"]);
    drop_counts(&sandbox, "run");
    assert_every_harm_is_noticed(&sandbox, "run", &["verdicts"]);
}

#[test]
fn a_recording_and_the_run_that_is_joined_with_it_count_the_requests_that_passed() {
    let (sandbox, server) = (Sandbox::new(), upstream(|_, reply| reply.answer()));
    let gateway = Gateway::start(&sandbox, &format!("--upstream {} --record seen", server.url));
    let via = format!("server.via = '{}'\nserver.recording = 'seen'", gateway.url);
    sandbox.workload(&server.url, &format!("{via}\nphase = [{{ burst = 3 }}]"));
    sandbox.expect(0, &format!("run w.toml {ONCE}"));
    gateway.stop();
    assert_every_harm_is_noticed(&sandbox, "run", &["relayed"]);
    assert_every_harm_is_noticed(&sandbox, "seen", &["calls", "executions", "passages"]);
    harm(&sandbox, "seen", "passages", "rm $f");
    assert_eq!(sandbox.report("harmed")["complete"], false);

    ["run", "seen"].iter().for_each(|folder| drop_counts(&sandbox, folder));
    assert_every_harm_is_noticed(&sandbox, "seen", &["calls", "executions", "passages"]);
    assert_eq!(sandbox.report("run")["complete"], true);
    for script in [": >$f", "sed -i '$d' $f", "sed -i 2p $f"] {
        harm(&sandbox, "run", "relayed", script);
        assert_eq!(sandbox.report("harmed")["complete"], false, "{script}");
    }
}

#[test]
fn a_folder_with_no_counts_is_checked_by_how_its_records_refer_to_each_other() {
    for gateway in ["", "[gateway]\nmax_in_flight = 100"] {
        let sandbox = with_storm(gateway, "");
        drop_counts(&sandbox, "run");
        sandbox.shell("rm run/summary.json");
        assert_every_harm_is_noticed(&sandbox, "run", &["calls", "executions", "stragglers"]);
    }
}

#[test]
fn the_stored_runs_of_the_release_are_whole_until_they_are_harmed() {
    let sandbox = Sandbox::new();
    let stored = format!("{REPOSITORY}/tests/stored/format-1/run");
    assert_every_harm_is_noticed(&sandbox, &stored, &["calls", "executions"]);
    // Without its signature, the example has only its own records to go by.
    sandbox.shell(&format!(
        "cp -r '{REPOSITORY}/tests/stored/format-1-signed/before' a; rm -f a/SHA256SUMS*"
    ));
    assert_eq!(sandbox.report("a")["complete"], true);
    for file in ["executions", "stragglers"] {
        harm(&sandbox, "a", file, "sed -i '$d' $f");
        assert_says(warning(&sandbox.report("harmed"), "incomplete"), &[file]);
    }
    harm(&sandbox, "a", "samples", r#"sed -i -E '/"waiting":[1-9]/d' $f"#);
    assert_says(warning(&sandbox.report("harmed"), "incomplete"), &["peak_server_queue"]);
}

#[test]
fn every_command_that_reads_a_run_notices_lost_executions() {
    let sandbox = with_storm("", "");
    let all = sandbox.lines("run/executions.jsonl").len();
    sandbox.expect(1, "gate run --limit 'amplification < 1.2'");
    harm(&sandbox, "run", "executions", "sed -i '13,$d' $f");
    let lost = format!("executions.jsonl has 12 records, and should have {all}");
    let lost = [lost.as_str()];
    sandbox.expect(3, "gate harmed --limit 'amplification < 1.2'").prints(&lost);
    sandbox.expect(3, "gate run --baseline harmed --limit 'amplification < +5%'").prints(&lost);
    sandbox.expect(3, "compare run harmed").prints(&["incomplete"]);
    sandbox.expect(0, "retest harmed").prints(&lost);
    sandbox.shell("ssh-keygen -q -t ed25519 -N '' -f key");
    sandbox.write("t.toml", "prompts.builtin = true\nphase = [{ trace = 'harmed' }]");
    let replay = format!("run t.toml --simulate vllm {}", ONCE.replace("run", "replayed"));
    for (exit, command) in [
        (0, "report harmed --format csv"),
        (2, "retest run --traffic harmed"),
        (2, "fit harmed --out s.toml"),
        (0, "run --like harmed --simulate llamacpp --out again"),
        (0, &replay),
        (0, "sign harmed --key key"),
    ] {
        sandbox.expect(exit, command).complains(&lost);
    }
    harm(&sandbox, "run", "calls", "sed -i 1d $f");
    sandbox.expect(2, &replay).complains(&["calls.jsonl has 11 records, and should have 12"]);
}

#[test]
fn a_shard_that_lost_records_or_holds_another_shards_is_not_merged() {
    let (sandbox, shards) = (Sandbox::new(), format!("{REPOSITORY}/tests/stored/format-1-shards"));
    let merge = format!("merge '{shards}/0' harmed --out run");
    let faults = [
        ("sed -i '$d' $f", "executions.jsonl lacks 1 execution"),
        (&format!("cp '{shards}'/0/*.jsonl harmed"), "which shard 1/2 did not send"),
    ];
    for (script, words) in faults {
        harm(&sandbox, &format!("{shards}/1"), "executions", script);
        sandbox.expect(2, &merge).complains(&[words]);
    }
    harm(&sandbox, &format!("{shards}/1"), "executions", "");
    sandbox.expect(0, &merge);
    assert_eq!(
        sandbox.lines("run/events.jsonl").pop().unwrap()["records"]["calls.jsonl"],
        json!(12)
    );
    assert_every_harm_is_noticed(&sandbox, "run", &["executions", "events"]);
}

#[test]
fn a_pipe_or_a_device_in_place_of_a_file_is_refused_and_a_link_to_a_file_is_read() {
    let sandbox = with_storm("", "");
    for file in ["calls", "executions", "stragglers", "samples", "events", "verdicts"] {
        for script in ["rm $f; mkfifo $f", "ln -sf /dev/zero $f"] {
            harm(&sandbox, "run", file, script);
            for command in ["report harmed", &format!("gate harmed {GATE}"), "retest harmed"] {
                sandbox.expect(2, command).complains(&[file, "not a plain file"]);
            }
        }
    }
    harm(&sandbox, "run", "calls", "ln -sf ../run/calls.jsonl $f");
    sandbox.expect(0, &format!("gate harmed {GATE}"));
}

#[test]
fn settings_are_refused_before_the_load_unless_their_run_can_be_read_back() {
    for (depth, exit) in [(70, 0), (140, 2)] {
        let (sandbox, server) = (Sandbox::new(), Mock::answering());
        let half = vec!["a"; depth / 2].join(".");
        let nested = format!("phase = [{{ burst = 1 }}]\n[sampling.extra.{half}]\n{half} = 1");
        sandbox.workload(&server.url, &nested);
        sandbox.expect(exit, &format!("run w.toml {ONCE}"));
        assert_eq!(server.requests().is_empty(), exit == 2);
    }
}

#[test]
fn settings_that_make_too_large_a_header_leave_no_folder_and_get_no_load() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    // Each item gets a line of its own in `run.json`, which is indented by its depth.
    let (path, items) = (vec!["a"; 70].join("."), "1,".repeat(120_000));
    let wide = format!("phase = [{{ burst = 1 }}]\n[sampling.extra.{path}]\nb = [{items}]");
    sandbox.workload(&server.url, &wide);
    sandbox.expect(2, &format!("run w.toml {ONCE}")).complains(&["could not be read back"]);
    assert!(server.attempts().is_empty() && !sandbox.path("run").exists());
}
