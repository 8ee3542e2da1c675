//! Tests tasks that make several calls: conversations and fan-outs.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::*;
use crate::harness::number;

const CHATS: &str = "prompts.synthetic = { tokens = 100, output_tokens = 20 }";

fn by_task(calls: &[Value]) -> Vec<Vec<Value>> {
    let mut tasks = BTreeMap::<_, Vec<_>>::new();
    for (task, call) in each(calls, "/task").into_iter().zip(calls) {
        tasks.entry(task).or_default().push(call.clone());
    }
    tasks.into_values().collect()
}

#[test]
fn each_turn_carries_the_models_own_answers_also_when_it_is_retried() {
    let server = Mock::start(|request, reply| match request.number {
        1 => reply.whole("503 Busy", ""),
        number => reply.say(&format!("<think>hm</think>real {number}")),
    });
    let sandbox = Sandbox::new();
    let call = r#"{"name": "f", "arguments": {}}"#;
    let turns = [
        ("system", "s"),
        ("human", "a"),
        ("gpt", "old"),
        ("human", "b"),
        ("function_call", call),
        ("observation", "9"),
        ("gpt", "old"),
        ("human", "c"),
    ];
    let turns = turns.map(|(from, value)| json!({ "from": from, "value": value }));
    sandbox.write(
        "p.jsonl",
        lines(&[json!({ "conversations": turns, "expect": { "contains": "real 4" } })]),
    );
    sandbox.write("twice.toml", "retry = [{ attempts = 2 }]");
    let settings = "policy = 'twice.toml'\nprompts = { file = 'p.jsonl', reuse = 'cached' }\n\
                    quality.judge = ['sh', '-c', 'cat >>cases']\nconversation = {}\nphase = [{ burst = 1 }]";
    let summary = run(&sandbox, &server, settings);

    let whole = [
        "system: s",
        "user: a",
        "assistant: real 0",
        "user: b",
        "assistant: ",
        "tool: 9",
        "assistant: real 3",
        "user: c",
    ];
    let sent: Vec<_> = server.attempts().iter().map(|request| dialogue(&request.body)).collect();
    assert_eq!(sent, [2, 4, 4, 6, 8].map(|messages| &whole[..messages]));
    let calls = calls(&sandbox);
    assert_eq!((each(&calls, "/turn"), each(&calls, "/task")), (vec![1, 2, 3, 4], vec![0; 4]));
    assert_eq!(summary["warm"]["quality"]["passed"], 4);
    assert!(sandbox.lines("cases").iter().any(|case| dialogue(case) == whole));
    assert!(!sandbox.everything_in("run").contains("real 0"));
}

#[test]
fn under_fresh_a_conversation_is_new_but_keeps_its_own_prefix() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    sandbox.write("p.jsonl", r#"{"turns": ["a", "b", "c"]}"#);
    let settings = "prompts.file = 'p.jsonl'\nconversation.turns = 2\nphase = [{ concurrency = 1, calls = 4 }]";
    run(&sandbox, &server, settings);
    let openings: Vec<_> =
        server.attempts().iter().map(|one| dialogue(&one.body).remove(0)).collect();
    assert!(openings.len() == 4 && openings[0] == openings[1] && openings[2] == openings[3]);
    assert_ne!(openings[0], openings[2]);
    assert_eq!(sandbox.expect(0, "check w.toml --json").json()["calls"], 4);
}

#[test]
fn a_turn_that_fails_ends_its_conversation_and_frees_its_worker() {
    let server = Mock::start(|request, reply| match request.number {
        1 => reply.whole("500 Oops", ""),
        _ => reply.answer(),
    });
    let sandbox = Sandbox::new();
    run(
        &sandbox,
        &server,
        &format!("{CHATS}\nconversation.turns = 3\nphase = [{{ concurrency = 1, calls = 6 }}]"),
    );
    assert_eq!(each(&calls(&sandbox), "/turn"), [1, 2, 1, 2, 3]);
}

#[test]
fn a_turn_is_planned_its_think_time_after_the_answer_and_finds_its_history_cached() {
    let sandbox = Sandbox::new();
    let settings = "conversation = { turns = 3, think_time = ['2s', '4s'] }\nphase = [{ rate = 6, calls = 60 }]";
    let tasks = by_task(&simulate(&sandbox, &format!("{CHATS}\n{settings}")));
    assert_eq!(tasks.len(), 20);
    let mut thinking = BTreeSet::new();
    for turns in &tasks {
        assert_eq!(each(turns, "/last_execution/prompt_tokens"), [100, 220, 340]);
        // vLLM reuses the whole blocks of 16 in histories of 120 and 240 tokens, but for the answer's
        // last token, which was never fed back.
        assert_eq!(each(turns, "/last_execution/cached_tokens"), [0, 112, 224]);
        let (planned, ended) = (each(turns, "/planned_us"), each(turns, "/ended_us"));
        thinking.extend([planned[1] - ended[0], planned[2] - ended[1]]);
    }
    assert_eq!(thinking.range(2_000_000..=4_000_000).count(), 40);
    // The last turns arrive after the phase's 10 s, so its throughput must not be based on 10 s.
    let phase = &sandbox.json("run/summary.json")["phases"]["phase-1"];
    assert!(number(&phase["completed_per_hour"]) < 60.0 / 12.0 * 3600.0, "{phase}");
}

#[test]
fn a_turn_belongs_to_the_phase_that_it_arrives_in_and_none_follows_a_timed_end() {
    let sandbox = Sandbox::new();
    let settings = "conversation = { turns = 9, think_time = '4s' }\nphase = [
        { name = 'a', burst = 1, duration = '5s' },
        { name = 'b', rate = 0.01, duration = '5s', arrivals = 'even' },
    ]";
    let tasks = by_task(&simulate(&sandbox, &format!("{CHATS}\n{settings}")));
    let phases = |turns: &Vec<Value>| {
        turns.iter().map(|call| call["phase"].as_str().unwrap().to_owned()).collect()
    };
    assert_eq!(tasks.iter().map(phases).collect::<Vec<String>>(), ["aab", "bb"]);
    assert!(sandbox.expect(0, "check w.toml --json").json()["calls"].is_null());
}

#[test]
fn a_share_of_capacity_counts_calls_and_not_conversations() {
    let sandbox = Sandbox::new();
    let settings = "calibration = '2s'\nconversation = { turns = 4, think_time = '100ms' }\n\
                    phase = [{ load = '2%', duration = '60s' }]";
    let calls = simulate(&sandbox, &format!("{CHATS}\n{settings}")).len() as f64;
    let capacity = number(&sandbox.report("run")["capacity"]["calls_per_s"]);
    assert!(
        capacity > 100.0 && (calls / (capacity * 0.02 * 60.0) - 1.0).abs() < 0.05,
        "{calls} {capacity}"
    );
}

#[test]
fn an_agent_fans_out_in_quick_succession_and_its_class_keeps_its_share_of_the_calls() {
    let sandbox = Sandbox::new();
    let settings = "prompts.builtin = true\nsampling.max_tokens = 1\nclass = [
        { name = 'chat', share = '10%' },
        { name = 'agent', share = '90%', fan_out = { calls = [40, 50], gap = '20ms' } },
    ]\nphase = [{ rate = 50, calls = 5000 }]";
    let (agent, chat): (Vec<_>, Vec<_>) =
        simulate(&sandbox, settings).into_iter().partition(|call| call["class"] == "agent");
    assert!((450..550).contains(&chat.len()) && (3700..5300).contains(&agent.len()));
    assert!(chat.iter().all(|call| call["task"].is_null()));
    let tasks = by_task(&agent);
    assert!(tasks.iter().map(Vec::len).collect::<BTreeSet<_>>().into_iter().eq(40..=50));
    for calls in tasks {
        assert!(
            offsets_us(&calls).into_iter().eq((0..calls.len() as u64).map(|place| place * 20_000))
        );
        assert!(each(&calls, "/prompt").into_iter().collect::<BTreeSet<_>>().len() > 20);
    }
}

#[test]
fn a_closed_loops_agent_waits_for_its_whole_fan() {
    let sandbox = Sandbox::new();
    let settings =
        "prompts.builtin = true\nfan_out.calls = 5\nphase = [{ concurrency = 1, calls = 10 }]";
    let tasks = by_task(&simulate(&sandbox, settings));
    assert_eq!(tasks.iter().map(Vec::len).collect::<Vec<_>>(), [5, 5]);
    assert_eq!(each(&tasks[0], "/ended_us").into_iter().max(), tasks[1][0]["planned_us"].as_u64());
}

#[test]
fn the_report_has_figures_for_each_turn_and_for_whole_tasks() {
    let simulate = |settings: &str| {
        let sandbox = Sandbox::new();
        sandbox.write(
            "w.toml",
            format!("{CHATS}\n{settings}\nphase = [{{ concurrency = 1, calls = 6 }}]"),
        );
        let table = sandbox.expect(0, "run w.toml --simulate vllm --warm 1 --out run").stdout;
        (sandbox.report("run"), table)
    };
    let (summary, table) = simulate("conversation.turns = 3");
    let turns = summary["turns"].as_array().unwrap();
    assert_eq!(
        [each(turns, "/calls"), each(turns, "/prompt_tokens")],
        [[2, 2, 2], [200, 440, 680]]
    );
    assert!(table.contains("turn 3") && summary["tasks"].is_null());

    let (summary, table) = simulate("fan_out.calls = 3");
    let (tasks, slowest) = (&summary["tasks"], &summary["warm"]["e2e_ms"]["max"]);
    assert_eq!([&tasks["count"], &tasks["completed"]], [2, 2]);
    assert!(
        number(&tasks["e2e_all_ms"]["max"]) >= number(slowest) && table.contains("whole tasks")
    );
}

#[test]
fn a_surge_of_tasks_that_never_arrived_is_neither_survived_nor_tested() {
    let sandbox = Sandbox::new();
    let load = "deadline = '5s'\nphase = [{ rate = 30, duration = '20s' }, { rate = 5, duration = '300s' }]";
    let talking = |turns: u32, think: &str| {
        format!("{CHATS}\nconversation = {{ turns = {turns}, think_time = '{think}' }}\n{load}")
    };
    simulate(&sandbox, &talking(10, "0s"));
    assert_eq!(sandbox.report("run")["recovery"]["recovered"], true);

    simulate(&sandbox, &talking(10, "20s"));
    let summary = sandbox.report("run");
    assert_eq!(summary["recovery"]["recovered"], Value::Null);
    assert!(crate::harness::warning(&summary, "load_off_plan").contains("not the 30.0 planned"));
    sandbox.expect(0, "retest run --workload w.toml");
    sandbox.expect(1, "retest run --rate 25");
    let outgrown = [
        (talking(99, "20s"), "context: the workload has"),
        (
            format!("{CHATS}\nfan_out.calls = 200\nphase = [{{ concurrency = 4, calls = 800 }}]"),
            "has 800 calls at once",
        ),
        (
            format!("{CHATS}\nphase = [{{ rate = 0.1, ramp_to = 9, duration = '1m' }}]"),
            "has 9 calls/s",
        ),
    ];
    for (settings, words) in outgrown {
        workload(&sandbox, NOWHERE, &settings);
        sandbox.expect(1, "retest run --workload w.toml").prints(&["Outdated", words]);
    }
}
