//! Tests `import` on results that the tools themselves wrote, and on the plain CSV.

use serde_json::{Value, json};

use crate::harness::{REPOSITORY, Sandbox, assert_says, number};

const HEAD: &str = "input_tokens,output_tokens,sent_s,first_token_s,end_s\n";

/// Imports a file of `tests/imported`, and returns the summary and the file's own records.
fn import(sandbox: &Sandbox, name: &str) -> (Value, Vec<Value>) {
    let path = format!("'{REPOSITORY}/tests/imported/{name}'");
    let ran = sandbox.expect(0, &format!("import {path} --kind llamacpp --out run"));
    ran.prints(&["Imported from", name]);
    let text = sandbox.shell(&format!("gzip -cdf {path}"));
    let records = serde_json::Deserializer::from_str(&text).into_iter().map(Result::unwrap);
    (sandbox.report("run"), records.collect())
}

#[track_caller]
fn assert_same(ours: &Value, theirs: &Value) {
    assert!((number(ours) / number(theirs) - 1.0).abs() < 0.002, "{ours} is not {theirs}");
}

#[test]
fn vllms_benchmark_gives_the_figures_that_it_printed_and_can_be_fitted() {
    let sandbox = Sandbox::new();
    let (summary, records) = import(&sandbox, "vllm-bench.json");
    let (warm, theirs) = (&summary["warm"], &records[0]);
    assert_eq!(
        [&warm["completed"], &warm["output_tokens"]],
        [&theirs["completed"], &theirs["total_output_tokens"]]
    );
    assert_same(&warm["ttft_ms"]["mean"], &theirs["mean_ttft_ms"]);
    assert_same(&warm["tpot_ms"]["mean"], &theirs["mean_tpot_ms"]);
    assert_eq!(
        [&summary["imported"]["from"], &summary["sources"]["ttft_ms"]],
        ["vllm bench serve", "imported"]
    );
    assert!(warm["send_lag_ms"].is_null() && summary["complete"] == true);

    let fit = sandbox.expect(0, "fit run --out s.toml --format json").json();
    // The fixture's server ran with two slots.
    assert!(fit["server"]["slots"] == 2 && fit["server"]["kind"] == "llamacpp", "{fit:#}");
    sandbox
        .expect(2, "run --like run --simulate s.toml")
        .complains(&["an imported run", "`trace`"]);
    let replayed =
        sandbox.summary_of("run --trace run --simulate s.toml --cold 0 --warm 1 --out replayed");
    assert_eq!(replayed["warm"]["calls"], 40);
}

#[test]
fn each_of_guidellms_benchmarks_is_a_phase_and_its_cut_off_requests_are_counted() {
    let sandbox = Sandbox::new();
    let (summary, records) = import(&sandbox, "guidellm.json.gz");
    for (name, theirs) in
        ["stage-1", "stage-2"].iter().zip(records[0]["benchmarks"].as_array().unwrap())
    {
        let (ours, totals) = (&summary["phases"][name], &theirs["metrics"]["request_totals"]);
        assert_eq!([&ours["completed"], &ours["calls"]], [&totals["successful"], &totals["total"]]);
        let latency_s = &theirs["metrics"]["request_latency"]["successful"]["mean"];
        assert_same(&ours["e2e_ms"]["mean"], &json!(number(latency_s) * 1e3));
    }
    let phases = sandbox.json("run/run.json")["workload"]["phase"].take();
    assert_eq!([&phases[0]["concurrency"], &phases[1]["concurrency"]], [1, 4]);
}

#[test]
fn aiperfs_warm_up_is_left_out() {
    let sandbox = Sandbox::new();
    let (summary, mut records) = import(&sandbox, "aiperf.jsonl.gz");
    records.retain(|record| record["metadata"]["benchmark_phase"] == "profiling");
    assert_eq!([&summary["warm"]["calls"], &json!(records.len())], [12, 12]);
    for (ours, theirs) in [("ttft_ms", "time_to_first_token"), ("e2e_ms", "request_latency")] {
        let sum: f64 =
            records.iter().map(|record| number(&record["metrics"][theirs]["value"])).sum();
        assert_same(&summary["warm"][ours]["mean"], &json!(sum / 12.0));
    }
    assert_eq!(sandbox.json("run/run.json")["workload"]["phase"][0]["concurrency"], 3);
}

/// Returns a CSV of 40 requests that are sent `gap_s` apart, and each take `took_s`.
fn steady(gap_s: f64, took_s: f64) -> String {
    let row = |request| {
        let sent = 1_800_000_000.0 + f64::from(request) * gap_s;
        format!("100,20,{sent},{},{}\n", sent + took_s / 4.0, sent + took_s)
    };
    HEAD.to_owned() + &(0..40).map(row).collect::<String>()
}

#[test]
fn files_of_one_load_are_repeats_that_can_be_compared_and_others_are_phases() {
    let sandbox = Sandbox::new();
    for (name, gap_s, took_s) in [("a", 0.5, 2.25), ("b", 0.5, 1.25), ("light", 4.0, 1.0)] {
        sandbox.write(&format!("{name}.csv"), steady(gap_s, took_s));
    }
    for (files, out) in [
        ("a.csv a.csv a.csv", "before"),
        ("b.csv b.csv b.csv", "after"),
        ("light.csv a.csv", "sweep"),
    ] {
        sandbox.expect(0, &format!("import {files} --deadline 2 --out {out}"));
    }
    let before = sandbox.report("before");
    assert_eq!(
        (before["repeats"].as_array().unwrap().len(), &before["warm"]["timely"]),
        (3, &json!(0))
    );
    assert_same(&before["warm"]["offered_per_s"], &json!(2));
    sandbox.expect(0, "compare before after").prints(&["after is better"]);
    let sweep = sandbox.report("sweep");
    assert_eq!(
        [&sweep["phases"]["stage-1"]["timely"], &sweep["phases"]["stage-2"]["timely"]],
        [40, 0]
    );
    sandbox.expect(3, "compare before sweep").prints(&["different loads"]);
}

#[test]
fn failed_and_unfinished_rows_count_as_calls() {
    let sandbox = Sandbox::new();
    let rows = "9,5,0,1,2,1\n9,5,1,,3,0\n9,5,2,,,\n9,0,3,,4,1\n";
    sandbox.write("r.csv", HEAD.replace('\n', ",success\n") + rows);
    sandbox.expect(0, "import r.csv --out run");
    let outcomes = sandbox.report("run")["warm"]["outcomes"].take();
    assert_eq!(["completed", "error", "unfinished", "empty"].map(|name| &outcomes[name]), [1; 4]);
}

#[test]
fn a_bad_file_is_refused_with_its_line_and_leaves_no_folder() {
    let sandbox = Sandbox::new();
    let cases = [
        (format!("{HEAD}9,5,0,1,2\n9,5,10,0.2,1.5\n"), "r:3", "not as durations"),
        (format!("{HEAD}9,5,soon,1,2\n"), "r:2", "`sent_s` is \"soon\""),
        (
            format!("{HEAD}9,5,0,1,2\n9,5,1800000000,1800000001,1800000002\n"),
            "r",
            "over more than 7 days",
        ),
        ("input_tokens,output_tokens,sent_s\n9,5,0\n".to_owned(), "r:2", "no `first_token_s`"),
        (HEAD.to_owned(), "r", "holds no requests"),
        (r#"{"num_prompts": 4, "mean_ttft_ms": 1}"#.to_owned(), "r:1", "--save-detailed"),
        (r#"{"aiperf_version": "0.13.0"}"#.to_owned(), "r:1", "profile_export.jsonl"),
    ];
    for (text, place, why) in cases {
        sandbox.write("r", text);
        assert_says(&sandbox.expect(2, "import r --out run").stderr, &[place, why]);
    }
    assert!(!sandbox.path("run").exists());
}
