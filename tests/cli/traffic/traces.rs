//! A replayed trace keeps its times and lengths, and any change to them is reported.

use serde_json::json;

use super::*;
use crate::harness::{assert_says, warning};

const BURSTGPT: &str = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n";
const WHOLE: &str = "phase = [{ trace = 't' }]";

fn burstgpt(rows: impl IntoIterator<Item = [u64; 3]>) -> String {
    let row = |[at, input, output]: [u64; 3]| format!("{at},GPT-4,{input},{output},0,API log\n");
    BURSTGPT.to_owned() + &rows.into_iter().map(row).collect::<String>()
}

fn mooncake(at: u64, input: u64, blocks: &[u64]) -> Value {
    json!({ "timestamp": at, "input_length": input, "output_length": 3, "hash_ids": blocks })
}

#[test]
fn each_format_has_its_own_unit_of_time() {
    let sandbox = Sandbox::new();
    let azure = "TIMESTAMP,ContextTokens,GeneratedTokens\r\n\
                 2023-11-16 18:15:46.6805900,374,44\r\n2023-11-16 18:15:46.6815900,396,109";
    let cases = [
        (azure.to_owned(), 1_000, [44, 109]),
        (lines(&[mooncake(1000, 374, &[]), mooncake(4000, 396, &[])]), 3_000_000, [3, 3]),
        (burstgpt([[1000, 374, 7], [4000, 396, 8]]), 3_000_000_000, [7, 8]),
    ];
    for (trace, gap_us, outputs) in cases {
        sandbox.write("t", trace);
        let calls = simulate(&sandbox, WHOLE);
        assert_eq!(offsets_us(&calls), [0, gap_us]);
        assert_eq!(each(&calls, "/last_execution/prompt_tokens"), [374, 396]);
        assert_eq!(each(&calls, "/last_execution/output_tokens"), outputs);
        assert_eq!(each(&calls, "/max_tokens"), outputs);
    }
}

#[test]
fn six_hundred_rows_are_six_hundred_calls_in_order_with_their_ties() {
    let sandbox = Sandbox::new();
    sandbox.write("t", burstgpt((0..600).map(|row| [row / 10, 600 - row, 1])));
    let calls = simulate(&sandbox, WHOLE);
    assert!(each(&calls, "/last_execution/prompt_tokens").into_iter().eq((1..=600).rev()));
    assert!(offsets_us(&calls).into_iter().eq((0..600).map(|row| row / 10 * 1_000_000)));
    let plan = sandbox.expect(0, "check w.toml --json").json();
    assert_eq!([&plan["prompts"], &plan["calls"]], [600, 600]);
    assert_eq!(plan["prompts_sha256"], sandbox.json("run/run.json")["prompts"]["sha256"]);
}

#[test]
fn phases_take_a_trace_up_in_turn_sped_up_or_windowed() {
    let sandbox = Sandbox::new();
    sandbox.write("t", burstgpt((0..20).rev().map(|second| [second, 100 + second, 1])));
    let phases = "phase = [
        { trace = 't', from = '1.14s', duration = '2.86s' },
        { trace = 't', speed = 2.0, duration = '2s' },
        { trace = 't', calls = 2 },
    ]";
    let calls = simulate(&sandbox, phases);
    assert!(each(&calls, "/last_execution/prompt_tokens").into_iter().eq(102..110));
    assert_eq!(offsets_us(&calls), [0, 10, 20, 25, 30, 35, 40, 50].map(|tenths| tenths * 100_000));
    sandbox.expect(0, "check w.toml").complains(&["time goes backwards in 19 places"]);
}

#[test]
fn a_surge_on_top_of_a_trace_is_judged_and_the_run_outlives_the_file() {
    let sandbox = Sandbox::new();
    sandbox.write("t", burstgpt((0..800).map(|row| [row / 2, 50, 2])));
    let phases = "deadline = '5s'\nrepeats = { cold = 0, warm = 1 }\nphase = [
        { name = 'before', trace = 't', duration = '10s' },
        { name = 'surge', trace = 't', duration = '10s', rate = 30 },
        { name = 'after', trace = 't' },
    ]";
    simulate(&sandbox, phases);
    let summary = sandbox.json("run/summary.json");
    assert_eq!(
        ["before", "surge", "after"].map(|name| &summary["phases"][name]["calls"]),
        [20, 320, 760]
    );
    assert_eq!(
        (&summary["recovery"]["surge"], &summary["recovery"]["recovered"]),
        (&json!("surge"), &json!(true))
    );
    assert_eq!(summary["tested"]["calls_per_s"], 32.0);

    for workload in ["", "w.toml"] {
        let like = format!("run {workload} --like run --simulate vllm --out again{workload}");
        assert!(!sandbox.expect(0, &like).stderr.contains("the phases"));
    }
    sandbox.write("t", burstgpt((0..800).map(|row| [row / 2 + row / 799, 50, 2])));
    sandbox.expect(2, "run --like run --simulate vllm").complains(&["this run's schedule"]);
    std::fs::remove_file(sandbox.path("t")).unwrap();
    assert_eq!(sandbox.report("run"), summary);
    sandbox.expect(0, "compare run again");
    sandbox.expect(0, "gate run --limit recovered");
}

#[test]
fn mooncake_rows_share_the_blocks_that_they_name_and_only_within_a_repeat() {
    let (sandbox, server) = (Sandbox::new(), counting_server(4096));
    sandbox.write("t", lines(&[mooncake(0, 1024, &[0, 1]), mooncake(1, 1024, &[0, 2])]));
    workload(&sandbox, &server.url, "phase = [{ trace = 't', concurrency = 1 }]");
    sandbox.expect(0, "run w.toml --cold 0 --warm 2 --out run");
    let sent = server.attempts();
    let shared_words = |a: usize, b: usize| {
        let [a, b] = [a, b].map(|call| sent[call].last_message().split(' '));
        a.zip(b).take_while(|(a, b)| a == b).count()
    };
    // The shared prefix is the cache-busting tag plus 256 words, which are one 512-token block.
    assert_eq!([shared_words(0, 1), shared_words(2, 3), shared_words(0, 2)], [257, 257, 0]);
    assert!(sent.iter().all(|request| tokens_of(request).abs_diff(1024) <= 1));

    sandbox.write("t", lines(&[mooncake(0, 1024, &[0, 1]), mooncake(900, 1024, &[0, 2])]));
    let twice = simulate(&sandbox, "phase = [{ trace = 't' }, { trace = 't' }]");
    assert_eq!(each(&twice, "/last_execution/cached_tokens"), [0, 512, 0, 512]);
}

#[test]
fn failed_and_oversized_rows_are_skipped_or_clamped_with_a_count() {
    let (sandbox, server) = (Sandbox::new(), counting_server(4096));
    sandbox.write("t", burstgpt([[0, 101, 5], [0, 0, 0], [0, 40, 0], [0, 121_298, 9]]));
    let summary = run(&sandbox, &server, "phase = [{ trace = 't', concurrency = 1 }]");
    let changes = ["skipped 2 rows", "clamped 1 of 2 calls to fit a context of 4,096"];
    assert_says(&summary["warnings"].to_string(), &changes);
    let sent = server.attempts();
    assert_eq!(sent.iter().map(|one| &one.body["max_tokens"]).collect::<Vec<_>>(), [5, 9]);
    assert!(sent.iter().all(|one| one.body["ignore_eos"] == true));
    assert!(tokens_of(&sent[0]) == 101 && (3900..4087).contains(&tokens_of(&sent[1])));

    // A server with a smaller context gets shorter prompts, so its run must not be comparable.
    let smaller = counting_server(2048);
    sandbox.expect(0, &format!("run w.toml --url {} --cold 0 --warm 1 --out less", smaller.url));
    sandbox.expect(3, "compare run less");
    sandbox.expect(0, &format!("run --like run --url {} --out like", smaller.url));
    assert_eq!(tokens_of(smaller.attempts().last().unwrap()), tokens_of(&sent[1]));
    assert_says(warning(&sandbox.report("like"), "trace_too_long"), &["2,048"]);
}

#[test]
fn times_that_could_be_misread_are_refused() {
    let sandbox = Sandbox::new();
    workload(&sandbox, NOWHERE, WHOLE);
    let cases = [
        ("start_time,time,input_tokens,output_tokens\n0,2.5,9,9", "both `time` and `start_time`"),
        ("timestamp,input_tokens,output_tokens\n1.70016E+12,9,9", "lost its last digits"),
        ("timestamp,input_length,output_length\n0.52,9,9", "does not show its unit"),
    ];
    for (trace, words) in cases {
        sandbox.write("t", trace);
        sandbox.expect(2, "check w.toml").complains(&["t:2:", words]);
    }
}

#[test]
fn a_time_scale_shortens_the_phases_from_the_same_place_in_the_trace() {
    let sandbox = Sandbox::new();
    sandbox.write("t", burstgpt((0..200).map(|at| [at, 100, at + 1])));
    let phases =
        "[{ trace = 't', from = '100s', duration = '20s' }, { trace = 't', duration = '10s' }]";
    let calls = simulate(&sandbox, &format!("time_scale = 0.1\nphase = {phases}"));
    assert_eq!(each(&calls, "/max_tokens"), [101, 102, 103]);
}

#[test]
fn the_size_of_a_block_is_worked_out_from_the_rows() {
    let sandbox = Sandbox::new();
    let bailian = |at: f64, input: u64, ids: Vec<u64>| json!({ "parent_chat_id": -1, "timestamp": at, "input_length": input, "output_length": 3, "hash_ids": ids });
    let mut rows = [
        bailian(0.0, 100, (0..7).collect()),
        bailian(1.5, 100, vec![0, 1, 2, 7, 8, 9, 10]),
        bailian(3.0, 130, (0..6).chain(11..14).collect()),
    ];
    sandbox.write("t", lines(&rows));
    let calls = simulate(&sandbox, WHOLE);
    assert_eq!(offsets_us(&calls), [0, 1_500_000, 3_000_000]);
    assert_eq!(each(&calls, "/last_execution/cached_tokens"), [0, 48, 96]);

    let server = counting_server(4096);
    run(
        &Sandbox::new(),
        &server,
        &format!(
            "phase = [{{ trace = '{}', speed = 100, concurrency = 1 }}]",
            sandbox.path("t").display()
        ),
    );
    let sent = server.attempts();
    let [first, second] = [0, 1].map(|call| sent[call].last_message().split(' '));
    // These are the tag, and three blocks of eight words.
    assert_eq!(first.zip(second).take_while(|(a, b)| a == b).count(), 25);

    rows.iter_mut().for_each(|row| row["block_size"] = 10.into());
    sandbox.write("t", lines(&rows));
    // The rows share 30 and 60 tokens, of which vLLM reuses its own whole blocks of 16.
    assert_eq!(each(&simulate(&sandbox, WHOLE), "/last_execution/cached_tokens"), [0, 16, 48]);
}

#[test]
fn a_stretch_of_a_long_trace_is_the_same_in_any_order_of_its_rows() {
    let sandbox = Sandbox::new();
    let phases = "phase = [{ trace = 't', from = '100s', duration = '3s' }, \
                  { trace = 't', from = '5h', calls = 2 }]";
    let rows: Vec<_> = (0..20_000).map(|at| [at, 10, at % 1000 + 1]).collect();
    for rows in [rows.clone(), rows.into_iter().rev().collect()] {
        sandbox.write("t", burstgpt(rows));
        assert_eq!(each(&simulate(&sandbox, phases), "/max_tokens"), [101, 102, 103, 1, 2]);
    }
    assert_eq!(sandbox.expect(0, "check w.toml --json").json()["traces"][0]["rows"], 20_000);
}

#[test]
fn a_late_date_settles_that_the_month_comes_first() {
    let sandbox = Sandbox::new();
    let rows = ["01/11", "01/12", "01/13"].map(|day| format!("{day}/2024 10:00:00,5,1\n"));
    sandbox.write("t", format!("timestamp,input_tokens,output_tokens\n{}", rows.concat()));
    let calls = simulate(&sandbox, "phase = [{ trace = 't', speed = 86400 }]");
    assert_eq!(offsets_us(&calls), [0, 1_000_000, 2_000_000]);
}

#[test]
fn a_spreadsheets_days_and_an_empty_first_cell_are_named() {
    let sandbox = Sandbox::new();
    let days = "45425.375,5,1\n45425.41667,5,1";
    let cases = [
        (days, "", "spreadsheet's count of days"),
        (days, ", time_unit = 's'", "spreadsheet's count of days"),
        (",5,1\n9,5,1", "", "nothing in `timestamp`"),
        ("1701388799,,1", "", "nothing in `ContextTokens`"),
    ];
    for (rows, unit, cause) in cases {
        sandbox.write("t", format!("TIMESTAMP,ContextTokens,GeneratedTokens\n{rows}"));
        workload(&sandbox, NOWHERE, &format!("phase = [{{ trace = 't'{unit} }}]"));
        sandbox.expect(2, "check w.toml").complains(&["t:2:", cause]);
    }
    sandbox.write("t", format!("timestamp_s,ContextTokens,GeneratedTokens\n{days}"));
    assert_eq!(offsets_us(&simulate(&sandbox, WHOLE)), [0, 41_670]);
}

#[test]
fn a_missing_column_and_an_infinite_time_are_named() {
    let sandbox = Sandbox::new();
    workload(&sandbox, NOWHERE, WHOLE);
    for (file, cause) in [
        ("time_s,ContextTokens\n0,5", "lacks `GeneratedTokens`"),
        ("time_s,osl\n0,5", "lacks `isl`"),
        ("time_s,size\n0,5", "lacks its tokens in and out"),
        (r#"{"timestamp": Infinity, "input_length": 5, "output_length": 1}"#, "Infinity"),
    ] {
        sandbox.write("t", file);
        sandbox.expect(2, "check w.toml").complains(&[cause]);
    }
}

#[test]
fn a_traces_images_are_named_once_a_row_has_some() {
    let sandbox = Sandbox::new();
    workload(&sandbox, NOWHERE, WHOLE);
    for images in [0, 2] {
        sandbox.write(
            "t",
            format!("time_s,NumImages,ContextTokens,GeneratedTokens\n0,0,5,1\n1,{images},5,1"),
        );
        assert_eq!(sandbox.expect(0, "check w.toml").stderr.contains("`NumImages`"), images > 0);
    }
}
