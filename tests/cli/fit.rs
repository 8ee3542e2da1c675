//! Tests `fit` on runs of servers whose speeds are known.

use serde_json::Value;

use crate::harness::{Mock, ONCE, Sandbox, assert_says, number, shipped, warning};

const TRUTH: &str = "kind = 'llamacpp'\nslots = 4\nstep = '20ms'\nload_time = '7s'\n\
    prefill_tokens_per_s = 4000\ndecode_tokens_per_s = 400\nprefill_doubles_at = 3000\n\
    prompt_tokens = { scale = 1.25, plus = 30 }\nshort_answers = { share = '50%', tokens = [4, 8] }";
const CALM: &str = "server.url = 'http://127.0.0.1:1'\nsampling.max_tokens = 16\nrepeats.warm = 1\n\
    prompts.synthetic = { words = 1000, spread = '95%' }\n\
    phase = [{ calls = 120, load = '40%' }, { calls = 120, concurrency = 8 }]";

#[track_caller]
fn assert_near(found: &Value, known: f64, tolerance: f64) {
    assert!((number(found) / known - 1.0).abs() <= tolerance, "{found} is not about {known}");
}

#[test]
fn the_fit_finds_a_known_server_and_predicts_another_load_on_it() {
    let sandbox = Sandbox::new();
    sandbox.write("truth.toml", TRUTH);
    sandbox.write("calm.toml", CALM);
    sandbox.expect(0, "run calm.toml --simulate truth.toml --out calm");
    let fit = sandbox.expect(0, "fit calm --out fitted.toml --format json").json();
    let server = &fit["server"];
    assert!(server["slots"] == 4 && server["load_time"] == "7s" && server["kind"] == "llamacpp");
    assert_near(&server["prefill_tokens_per_s"], 4000.0, 0.05);
    assert_near(&server["prefill_doubles_at"], 3000.0, 0.15);
    assert_near(&server["prompt_tokens"]["scale"], 1.25, 0.01);
    let share = server["short_answers"]["share"].as_str().unwrap().trim_end_matches('%');
    assert_near(&share.parse().unwrap(), 50.0, 0.2);
    assert_eq!([&fit["fitted_requests"], &fit["held_out_requests"]], [180, 60]);
    assert!(number(&fit["errors"][2]["median_error_pct"]) < 2.0, "{fit:#}");
    assert!(fit["verdict"].as_str().unwrap().starts_with("Simulated: "));

    sandbox.write(
        "other.toml",
        "extend = 'calm.toml'\nseed = 5\nphase = [{ calls = 200, concurrency = 3 }]",
    );
    let [truth, fitted] = ["truth", "fitted"].map(|server| {
        sandbox.expect(0, &format!("run other.toml --simulate {server}.toml --out {server}"));
        sandbox.report(server)["warm"]["e2e_ms"]["mean"].take()
    });
    assert_near(&fitted, number(&truth), 0.04);
}

#[test]
fn what_every_batch_costs_is_not_put_down_to_its_tokens() {
    let sandbox = Sandbox::new();
    sandbox.write("truth.toml", "kind = 'llamacpp'\nslots = 4\nstep = '250ms'");
    sandbox.expect(0, &format!("run {} --simulate truth.toml --out calm", shipped("calm.toml")));
    let fit = sandbox.expect(0, "fit calm --out fitted.toml --format json").json();
    let step = humantime::parse_duration(fit["server"]["step"].as_str().unwrap()).unwrap();
    assert_near(&step.as_secs_f64().into(), 0.25, 0.1);
}

#[test]
fn the_times_of_held_out_requests_move_the_error_and_not_the_server() {
    let sandbox = Sandbox::new();
    sandbox.write("truth.toml", "kind = 'llamacpp'\nslots = 2");
    sandbox.workload(
        "http://127.0.0.1:1",
        "sampling.max_tokens = 4\nphase = [{ calls = 120, rate = 20 }]",
    );
    sandbox.expect(0, &format!("run w.toml --simulate truth.toml {ONCE}"));
    let before = sandbox.expect(0, "fit run --out a.toml --format json").json();
    let slowed = sandbox.lines("run/executions.jsonl").into_iter().map(|mut line| {
        if (40..60).contains(&line["execution"].as_u64().unwrap()) {
            line["ended_us"] = (line["ended_us"].as_u64().unwrap() + 50_000).into();
        }
        format!("{line}\n")
    });
    sandbox.write("run/executions.jsonl", slowed.collect::<String>());
    let after = sandbox.expect(0, "fit run --out b.toml --format json").json();
    for key in ["step", "prefill_tokens_per_s", "decode_tokens_per_s"] {
        assert_eq!(before["server"][key], after["server"][key]);
    }
    assert!(warning(&before, "poor_fit").is_empty() && !warning(&after, "poor_fit").is_empty());
}

#[test]
fn a_thin_run_is_refused_with_its_reason_and_no_file() {
    let sandbox = Sandbox::new();
    let loads = [
        ("few", "--calls 11 --concurrency 8", "there are 11"),
        ("single", "--calls 200 --concurrency 1", "no two requests were open together"),
        (
            "storm",
            "--burst 5000 --policy no-retry --time-scale 0.001",
            "before any that was given up",
        ),
    ];
    for (name, load, why) in loads {
        sandbox.expect(
            0,
            &format!(
                "run --simulate llamacpp --max-tokens 2 {load} --cold 0 --warm 1 --out {name}"
            ),
        );
        sandbox.expect(3, &format!("fit {name} --out s.toml")).complains(&["too thin to fit", why]);
    }
    assert!(!sandbox.path("s.toml").exists());
}

#[test]
fn the_slots_of_a_server_that_does_not_tell_them_are_counted_and_what_is_unknown_is_said() {
    let (sandbox, server) = (Sandbox::new(), Mock::serving_slowly(3, 20));
    sandbox.expect(
        0,
        &format!("run --url {} --calls 150 --concurrency 6 --max-tokens 2 {ONCE}", server.url),
    );
    let ran = sandbox.expect(0, "fit run --out s.toml");
    ran.prints(&["slots = 3", "median"])
        .complains(&["kind is unknown", "load_time is the default"]);
    sandbox.write(
        "long.toml",
        "prompts.synthetic.words = 9000\ndeadline = '1h'\nphase = [{ burst = 1 }]",
    );
    let beyond =
        sandbox.spawn("find capacity long.toml --simulate s.toml --concurrency 1 --warm 1").wait();
    beyond.complains(&["fitted to prompts of 500 to 500 tokens", "fitted to answers of 2 to 2"]);
}

/// Runs a load on a simulated server, and imports the times, so that nothing tells `fit` its sizes.
fn import_from(sandbox: &Sandbox, server: &str, load: &str) {
    sandbox.write("truth.toml", server);
    let lengths = "{ tokens = [200, 1500], output_tokens = [100, 400] }";
    sandbox.write("w.toml", format!("prompts.synthetic = {lengths}\nphase = [{load}]"));
    sandbox.expect(0, "run w.toml --simulate truth.toml --cold 0 --warm 1 --out truth");
    let rows = sandbox.lines("truth/executions.jsonl").into_iter().map(|line| {
        let [sent, first, end] =
            ["sent_us", "first_token_us", "ended_us"].map(|at| number(&line[at]) / 1e6);
        format!("{},{},{sent},{first},{end}\n", line["prompt_tokens"], line["output_tokens"])
    });
    let head = "input_tokens,output_tokens,sent_s,first_token_s,end_s\n".to_owned();
    sandbox.write("r.csv", head + &rows.collect::<String>());
    sandbox.expect(0, "import r.csv --out run");
}

#[test]
fn a_full_kv_cache_is_not_taken_for_a_limit_on_slots() {
    let sandbox = Sandbox::new();
    let server = "kind = 'vllm'\nkv_tokens = 20000\nstep = '15ms'\nprefill_tokens_per_s = 9000";
    import_from(&sandbox, server, "{ calls = 150, rate = 10 }");
    let fit = sandbox.expect(0, "fit run --first 60 --out s.toml --format json").json();
    assert_near(&fit["server"]["kv_tokens"], 20_000.0, 0.03);
    assert_eq!([&fit["fitted_requests"], &fit["held_out_requests"]], [60, 90]);
    assert!(fit["server"]["slots"] == 256 && fit["server"]["kind"] == "vllm", "{fit:#}");
    assert!(number(&fit["errors"][0]["median_error_pct"]) < 3.0, "{fit:#}");
    // Nothing showed what this server does with abandoned work, so the worst is assumed.
    assert_eq!(fit["server"]["abandoned_queued"], "kept");
}

#[test]
fn a_limit_on_slots_is_not_taken_for_a_full_kv_cache_and_given_sizes_are_kept() {
    let sandbox = Sandbox::new();
    import_from(&sandbox, "kind = 'vllm'\nslots = 12\nstep = '15ms'", "{ calls = 80, rate = 10 }");
    let fit = sandbox.expect(0, "fit run --batch-tokens 4096 --out s.toml --format json").json();
    let sizes = ["slots", "kv_tokens", "batch_tokens"].map(|key| &fit["server"][key]);
    assert_eq!(sizes, [12, 1_000_000, 4096]);
    assert!(fit["server"]["queue_doubles_at"].is_null(), "{fit:#}");
    assert_says(&fit["warnings"].to_string(), &["kv_tokens is a guess"]);
}

#[test]
fn the_calm_workload_shows_a_queue_that_slows_the_server_and_how_it_treats_abandoned_work() {
    let sandbox = Sandbox::new();
    let keys = "queue_doubles_at = 500\nabandoned_queued = 'dropped'\nheaders = 'on_start'";
    sandbox.write("truth.toml", format!("kind = 'llamacpp'\nslots = 4\nstep = '500ms'\n{keys}"));
    sandbox.expect(0, &format!("run {} --simulate truth.toml --out calm", shipped("calm.toml")));
    let server = sandbox.expect(0, "fit calm --out s.toml --format json").json()["server"].take();
    assert_near(&server["queue_doubles_at"], 500.0, 0.25);
    assert_eq!([&server["abandoned_queued"], &server["headers"]], ["dropped", "on_start"]);
    assert_says(&sandbox.read("s.toml"), &["abandoned_queued = \"dropped\"", "queue_doubles_at"]);
}

#[test]
fn thirty_requests_give_a_fit_whose_range_holds_the_drift_that_it_saw() {
    let sandbox = Sandbox::new();
    // The second half of the requests takes 1.5 times as long.
    let rows = (0..30).map(|request| {
        let (sent, took) = (f64::from(request / 2) * 2.0, if request < 15 { 1.0 } else { 1.5 });
        format!("100,20,{sent},{},{}\n", sent + took / 5.0, sent + took)
    });
    let head = "input_tokens,output_tokens,sent_s,first_token_s,end_s\n".to_owned();
    sandbox.write("r.csv", head + &rows.collect::<String>());
    sandbox.expect(0, "import r.csv --out run");
    let fit = sandbox.expect(0, "fit run --out s.toml --format json").json();
    let [least, most] = [0, 1].map(|end| number(&fit["server"]["fitted"]["slowness"][end]));
    assert!(least < 0.9 && most > 1.1 && most / least >= 1.5, "{fit:#}");
    assert!(!warning(&fit, "uneven_fit").is_empty());
}

#[test]
fn a_fits_range_is_carried_into_every_prediction() {
    let sandbox = Sandbox::new();
    let fitted = "run = 'r'\nerror = '5%'\nprompt_tokens = [1, 99]\noutput_tokens = [1, 1]\nslowness = [0.7, 1.4]";
    let server = "kind = 'llamacpp'\nslots = 1\nstep = '100ms'\nprefill_tokens_per_s = 1e12";
    sandbox.write("s.toml", format!("{server}\n[fitted]\n{fitted}"));
    sandbox.write("p.toml", "gateway.cancel = 'never'\nretry = [{ attempts = 4, timeout = '8s' }]");
    let phases =
        "{ name = 'surge', load = '200%', duration = '8s' }, { load = '50%', duration = '72s' }";
    let settings = "policy = 'p.toml'\ndeadline = '8s'\ndrain = '60s'\nsampling.max_tokens = 1";
    sandbox.workload("localhost:1", &format!("{settings}\nphase = [{phases}]"));

    let summary = sandbox.summary_of(&format!("run w.toml --simulate s.toml {ONCE}"));
    let range = &summary["predicted_range"];
    assert_eq!([&range["fastest"]["recovered"], &range["slowest"]["recovered"]], [true, false]);
    assert_says(summary["verdict"].as_str().unwrap(), &["recovers at its fastest, and does not"]);

    let find = |search: &str| {
        let out = search.split(' ').next().unwrap();
        let flags = format!("w.toml --simulate s.toml --warm 1 --format json --out {out}");
        let found = sandbox.expect(0, &format!("find {search} {flags}")).json();
        assert_says(found["verdict"].as_str().unwrap(), &["Within the fit's range"]);
        found
    };
    let encloses = |range: &Value, middle: &Value| {
        assert!(
            number(&range[0]) < number(middle) && number(middle) < number(&range[1]),
            "{range} {middle}"
        );
    };
    let map = find("tipping-point --seeds 1")["tipping_point"].take();
    encloses(&map["height_range"], &map["height"]["half_recover"]);
    let curve = find("capacity --limit 'e2e.p50 < 1s'")["capacity"].take();
    encloses(&curve["range"], &curve["rate"]);
    let ends = find("policy --seeds 1")["proposal"]["range"].take();
    assert!(number(&ends[0]["timely_pct"]) < number(&ends[1]["timely_pct"]), "{ends}");
}

#[test]
fn a_small_run_gets_a_rough_fit_that_says_so() {
    let sandbox = Sandbox::new();
    sandbox
        .expect(0, "run --simulate llamacpp --max-tokens 8 --burst 12 --cold 0 --warm 1 --out run");
    sandbox.expect(0, "fit run --out s.toml").complains(&["rests on only 12 requests"]);
    sandbox.expect(0, "run --simulate s.toml --burst 1 --out again");
}
