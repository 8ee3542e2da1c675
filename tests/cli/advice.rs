//! Tests that a search claims only what it tried, and that the presets' keys act.

use std::net::TcpStream;
use std::sync::mpsc;
use std::time::Duration;

use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

use crate::harness::{Mock, ONCE, Sandbox, assert_says, number, wait_until};

/// This server finishes only six calls in one deadline, so chance decides whether it recovers.
const SLOW_SERVER: &str = "kind = 'ollama'\nslots = 1\nstep = '1s'\nprefill_tokens_per_s = 1e12";
const STORM: &str = "deadline = '6s'\nsampling = { max_tokens = 1, stream = false }\n\
    repeats = { cold = 0, warm = 1 }\n\
    phase = [{ load = '200%', duration = '12s' }, { name = 'after', load = '80%', duration = '400s' }]";

fn slow_storm(policy: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.workload("http://127.0.0.1:1", STORM);
    sandbox.write("s.toml", SLOW_SERVER);
    sandbox.write("p.toml", policy);
    sandbox
}

#[test]
fn where_chance_decides_each_height_has_its_chance_and_no_bound_is_contradicted() {
    let sandbox = slow_storm("retry = [{ timeout = '1m' }]");
    let flags = "w.toml --policy p.toml --simulate s.toml";
    let ran = sandbox.expect(0, &format!("find tipping-point {flags} --seeds 5 --out f"));
    let map = sandbox.json("f/found.json")["tipping_point"].take();
    let tried = map["tried"].as_array().unwrap();
    let is_own =
        |one: &&Value| ["height", "length_s"].iter().all(|key| one[key] == map["surge"][key]);
    let own = tried.iter().find(is_own).unwrap();
    let recovered = number(&own["recovered"]);
    assert!((1.0..5.0).contains(&recovered), "chance must decide this case: {own}");

    // The search's seeds are the repeats of a run, so a run must be as undecided.
    sandbox.expect(0, &format!("run {flags} --warm 5 --out run"));
    assert_eq!(sandbox.report("run")["recovery"]["recovered"], Value::Null);

    let chance = &own["recovery_chance"];
    assert_eq!(number(&chance["pct"]), recovered * 20.0);
    let [low, high] = [number(&chance["low_pct"]).floor(), number(&chance["high_pct"]).ceil()];
    let interval = format!("{low}% to {high}%");
    ran.prints(&[&format!("in {recovered} of 5 simulated runs"), &format!("% {interval}")]);
    assert_says(&sandbox.read("f/report.html"), &["The chance of recovery", &interval]);

    for column in map["map"].as_array().unwrap() {
        let safe = column["height"]["all_recover"].as_f64().unwrap_or(0.0);
        let is_milder = |one: &&Value| {
            number(&one["height"]) <= safe
                && number(&one["length_s"]) <= number(&column["length_s"])
        };
        assert!(tried.iter().filter(is_milder).all(|one| one["recovered"] == 5), "{column}");
    }
}

#[test]
fn a_user_of_litellm_and_ollama_gets_the_tested_values_for_those_and_the_cure() {
    let sandbox = slow_storm(
        "retry = [{ preset = 'openai-python', idle_timeout = '6s', controlled = false }, \
         { preset = 'litellm', attempts = 1 }]",
    );
    sandbox.write("w.toml", sandbox.read("w.toml").replace("80%", "40%").replace("400s", "800s"));
    sandbox.expect(0, "find policy w.toml --policy p.toml --simulate s.toml --seeds 1 --out f");
    let proposal = sandbox.json("f/found.json")["proposal"].take();
    let settings = proposal["settings"].as_array().unwrap();
    let mut tools: Vec<_> = settings.iter().map(|one| one["tool"].as_str().unwrap()).collect();
    tools.retain(|&tool| tool != "stormgauge gateway");
    assert_eq!(tools, ["LiteLLM", "Ollama", "the other layers"]);

    let check = "check w.toml --policy f/policy.toml --json";
    let tested = sandbox.expect(0, check).json()["policy"]["retry"][1].take();
    let idle = humantime::parse_duration(tested["idle_timeout"].as_str().unwrap()).unwrap();
    let lines = format!(
        "num_retries: {} timeout: {} general_settings: cancel_on_disconnect: {}",
        number(&tested["attempts"]) - 1.0,
        idle.as_secs_f64(),
        tested["on_disconnect"].is_null()
    );
    assert_says(settings[0]["text"].as_str().unwrap(), &[&lines, "cancel_on_disconnect: true"]);
    let cure = json!(["calls cancelled when their client leaves"]);
    assert!(proposal["tried"].as_array().unwrap().iter().any(|one| one["changes"] == cure));
}

#[test]
fn a_search_and_a_run_measure_the_same_capacity_and_so_offer_the_same_load() {
    // On this server a call's cost depends on its prompt.
    let sandbox = slow_storm("");
    sandbox.write("s.toml", SLOW_SERVER.replace("1e12", "50"));
    sandbox.expect(0, "run w.toml --simulate s.toml --out run");
    sandbox.expect(0, "find capacity w.toml --simulate s.toml --limit 'e2e.p50 < 1h' --out f");
    assert_eq!(
        sandbox.json("f/found.json")["capacity"]["saturation_per_s"],
        sandbox.json("run/run.json")["capacity"]["calls_per_s"]
    );
}

#[test]
fn a_sweep_does_not_deny_a_heavier_load_that_passed() {
    // Only the lighter step lasts long enough to meet the stall.
    let sandbox = slow_storm("");
    let stall = "fault = [{ kind = 'stall', at = '35s', duration = '20s' }]";
    sandbox.write("s.toml", format!("{}\n{stall}", SLOW_SERVER.replace("'1s'", "'10ms'")));
    let search = "capacity w.toml --simulate s.toml --rate 1,4 --limit 'e2e.p95 < 1s' --out f";
    let ran = sandbox.expect(3, &format!("find {search}"));
    ran.prints(&["the capacity is not known", "The heavier load of 4.00 calls/s did pass"]);
    assert_eq!(sandbox.json("f/found.json")["capacity"]["rate"], Value::Null);
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "it needs the silence of a full Linux accept queue")]
fn a_connect_timeout_ends_and_retries_an_attempt_that_a_full_accept_queue_holds_up() {
    // The first attempt stops the server, and puts a listener that never accepts in its place.
    let (arrived, first_attempt) = mpsc::channel();
    let server = Mock::start(move |_, reply| {
        arrived.send(()).unwrap();
        reply.hang();
    });
    let sandbox = Sandbox::new();
    let layer = "attempts = 3, connect_timeout = '300ms', backoff = { base = '2s', cap = '2s' }";
    sandbox.write("p.toml", format!("retry = [{{ {layer}, timeout = '20s' }}]"));
    let run = sandbox.spawn(&format!("run --url {} --burst 1 --policy p.toml {ONCE}", server.url));
    first_attempt.recv_timeout(Duration::from_secs(60)).unwrap();
    server.die();
    let full = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    full.set_reuse_address(true).unwrap();
    wait_until("the port is free", || full.bind(&server.address.into()).is_ok());
    full.listen(0).unwrap();
    let _filler = TcpStream::connect_timeout(&server.address, Duration::from_secs(1));
    run.wait_until("the call has ended", || sandbox.read("run/calls.jsonl").ends_with('\n'));
    drop((full, run));

    let attempts = sandbox.lines("run/calls.jsonl")[0]["attempts"].take();
    assert_eq!(attempts.as_array().unwrap().len(), 3);
    for attempt in &attempts.as_array().unwrap()[1..] {
        let took_ms = (number(&attempt["ended_us"]) - number(&attempt["sent_us"])) / 1e3;
        assert!((290.0..5000.0).contains(&took_ms), "{attempt}");
    }
    assert_eq!(sandbox.read("run/executions.jsonl").matches("connect_timeout").count(), 2);
}
