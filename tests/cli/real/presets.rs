//! Holds each preset to its real client: `learn` must find in the client what the preset says.
//!
//! No budget outlasts the clients' own timeouts of minutes, so each is given one of 2 s. That checks
//! the kind of the timeout, and not its default.

use std::time::Instant;

use super::*;
use crate::harness::REPOSITORY;

const IDLE: &str = "idle_timeout = '2s'";

fn python(environment: &str, arguments: &str) -> String {
    let python = installed(&format!("{environment}/bin/python"));
    format!("'{python}' '{REPOSITORY}/tests/clients/call.py' {arguments}")
}

fn through_proxy(kind: &str, program: &str, settings: &str) -> String {
    format!(
        "python3 '{REPOSITORY}/tests/clients/through_proxy.py' {kind} '{program}' {{url}} '{settings}'"
    )
}

fn seconds(time: &Value) -> Option<f64> {
    humantime::parse_duration(time.as_str()?).ok().map(|time| time.as_secs_f64())
}

/// Returns the mean of all of a layer's waits together.
fn mean_waits_s(layer: &Value) -> f64 {
    let (backoff, retries) = (&layer["backoff"], number(&layer["attempts"]) as i32 - 1);
    let [base, floor, extra] =
        ["base", "floor", "extra"].map(|key| seconds(&backoff[key]).unwrap_or(0.0));
    let share =
        if backoff["jitter"] == "full" { 1.0 } else { backoff["jitter"].as_f64().unwrap_or(0.0) };
    let mean = |retry| {
        let top = (base * 2f64.powi(retry)).min(seconds(&backoff["cap"]).unwrap_or(f64::INFINITY));
        (top + (top * (1.0 - share)).max(floor) + extra) / 2.0
    };
    (0..retries).map(mean).sum()
}

/// `layers` are the TOML tables that the command must equal. `unseen` are keys that it cannot show.
#[track_caller]
fn assert_learns(layers: &str, command: &str, unseen: &[&str]) {
    let (_turn, sandbox, began) = (take_turn(), Sandbox::new(), Instant::now());
    sandbox.expect(0, &format!("learn --out learned.toml --split -- {command}"));
    let took_s = began.elapsed().as_secs();
    sandbox.write("preset.toml", format!("retry = [{layers}]"));
    sandbox.workload("http://127.0.0.1:1", "phase = [{ burst = 1 }]");
    let [found, wanted] = ["learned", "preset"].map(|name| {
        let plan = sandbox.expect(0, &format!("check w.toml --policy {name}.toml --json")).json();
        plan["policy"]["retry"].as_array().unwrap().clone()
    });
    let file = sandbox.read("learned.toml");
    println!("{layers}: learned in {took_s} s\n{file}");
    assert_eq!(found.len(), wanted.len(), "{file}");
    for (found, wanted) in found.iter().zip(&wanted) {
        let assert_near = |what: &str, found: Option<f64>, wanted: Option<f64>| {
            let is_near = found.zip(wanted).is_some_and(|(a, b)| (0.9 * b..=1.1 * b).contains(&a));
            assert!(
                is_near || found == wanted || unseen.contains(&what),
                "{what}: {found:?}, not {wanted:?}\n{file}"
            );
        };
        for key in ["timeout", "idle_timeout", "header_timeout", "total_timeout"] {
            assert_near(
                key,
                seconds(&found[key]),
                seconds(&wanted[key]).filter(|&limit| limit < 100.0),
            );
        }
        let [base, preset_base] =
            [found, wanted].map(|layer| seconds(&layer["backoff"]["base"]).or(Some(0.0)));
        assert_near("base", base, preset_base);
        assert_near("waits", Some(mean_waits_s(found)), Some(mean_waits_s(wanted)));
        let [longest, preset_longest] =
            [found, wanted].map(|layer| seconds(&layer["retry_after"]["max"]));
        assert_near("retry_after", longest, preset_longest);
        let rules = |layer: &Value| {
            let mut rules =
                json!({ "attempts": layer["attempts"], "on_timeout": layer["on_timeout"] });
            if layer["attempts"] != 1 {
                for key in ["retry_on", "streams", "should_retry_header", "retry_after"] {
                    rules[key] =
                        if unseen.contains(&key) { Value::Null } else { layer[key].clone() };
                }
                rules["retry_after"].as_object_mut().map(|hints| hints.remove("max"));
            }
            rules
        };
        assert_eq!(rules(found), rules(wanted), "{file}");
    }
}

#[test]
fn openai_for_python() {
    assert_learns(
        &format!("{{ preset = 'openai-python', {IDLE} }}"),
        &python("openai", "openai --stream --timeout 2"),
        &[],
    );
}

#[test]
fn ollama_for_python() {
    assert_learns(
        &format!("{{ preset = 'ollama-python', {IDLE} }}"),
        &python("openai", "ollama --stream --timeout 2"),
        &[],
    );
}

#[test]
fn nginx() {
    let settings = "proxy_read_timeout 2s; proxy_buffering off; proxy_http_version 1.1; proxy_next_upstream error timeout non_idempotent;";
    let layer = format!(
        "{{ preset = 'nginx', {IDLE}, attempts = 2, retry_on = ['timeout', 'connection', 'broken_stream'] }}"
    );
    assert_learns(
        &layer,
        &through_proxy("nginx", &installed("nginx/usr/sbin/nginx"), settings),
        &[],
    );
}

/// `ci/presets` installs these clients, and runs these tests.
mod opt_in {
    use super::*;
    use crate::gateway::Gateway;
    use crate::harness::free_port;

    fn node(arguments: &str) -> String {
        format!(
            "node '{REPOSITORY}/tests/clients/call.mjs' '{}' {arguments}",
            installed("node-clients/node_modules")
        )
    }

    #[test]
    #[ignore = "ci/presets"]
    fn an_sdk_in_an_applications_own_loop() {
        let outer = "{ attempts = 3, timeout = 'never', backoff = { base = '2s', cap = '2s' }, retry_after = false, \
            retry_on = ['timeout', 'connection', 'broken_stream', '4xx', '5xx'] }";
        let layers = format!("{outer}, {{ preset = 'openai-python', {IDLE} }}");
        let python = installed("openai/bin/python");
        assert_learns(&layers, &format!("'{python}' '{REPOSITORY}/examples/one_call.py'"), &[]);
    }

    #[test]
    #[ignore = "ci/presets"]
    fn tenacity() {
        let command = python("tenacity", "tenacity --stream --timeout 2");
        assert_learns(&format!("{{ preset = 'tenacity', {IDLE} }}"), &command, &[]);
    }

    #[test]
    #[ignore = "ci/presets"]
    fn anthropic_for_python() {
        let command = python("anthropic", "anthropic --stream --timeout 2");
        assert_learns(&format!("{{ preset = 'anthropic-python', {IDLE} }}"), &command, &[]);
    }

    #[test]
    #[ignore = "ci/presets"]
    fn langchain() {
        let command = python("langchain", "langchain --stream --timeout 2");
        assert_learns(&format!("{{ preset = 'langchain', {IDLE} }}"), &command, &[]);
    }

    #[test]
    #[ignore = "ci/presets"]
    fn llamaindex() {
        let command = python("llamaindex", "llamaindex --timeout 2");
        assert_learns(
            &format!("{{ preset = 'llamaindex', {IDLE} }}"),
            &command,
            &["streams", "retry_after"],
        );
    }

    #[test]
    #[ignore = "ci/presets"]
    fn litellm_as_an_sdk() {
        let command = python("litellm", "litellm --stream --timeout 2");
        assert_learns(&format!("{{ preset = 'openai-python', {IDLE} }}"), &command, &[]);
    }

    #[test]
    #[ignore = "ci/presets"]
    fn litellm_as_a_router() {
        let command = python("litellm", "litellm_router --stream --timeout 2");
        assert_learns(&format!("{{ preset = 'litellm', {IDLE} }}"), &command, &[]);
    }

    #[test]
    #[ignore = "ci/presets"]
    fn openai_for_node() {
        assert_learns(
            "{ preset = 'openai-node', header_timeout = '2s' }",
            &node("openai --stream --timeout 2"),
            &[],
        );
    }

    #[test]
    #[ignore = "ci/presets"]
    fn vercel_ai() {
        assert_learns(
            // Its own timeout ends the call. Those that it retries are fetch's, and take five minutes.
            "{ preset = 'vercel-ai', total_timeout = '20s', retry_on = ['connection', 'broken_stream', 408, 409, 429, '5xx'] }",
            &node("vercel --stream --timeout 20"),
            &[],
        );
    }

    #[test]
    #[ignore = "ci/presets"]
    fn haproxy() {
        let settings = "timeout server 2s;timeout connect 5s;option http-buffer-request;\
                        retry-on conn-failure empty-response response-timeout 503";
        let retry_on = "retry_on = ['timeout', 'connection', 'broken_stream', 503]";
        let layer = format!("{{ preset = 'haproxy', {IDLE}, {retry_on}, backoff.base = '0s' }}");
        let command = through_proxy("haproxy", "haproxy", settings);
        assert_learns(&layer, &command, &[]);

        // Only a refused connection, which `learn` does not try, gets the preset's pauses of 1 s.
        let (dead, began) = (format!("http://127.0.0.1:{}", free_port()), Instant::now());
        assert!(Sandbox::new().shell(&command.replace("{url}", &dead)).contains("503"));
        assert_eq!(began.elapsed().as_secs(), 3);
    }

    #[test]
    #[ignore = "ci/presets"]
    fn the_other_clients_read_the_answers_of_serve() {
        let (_turn, sandbox) = (take_turn(), Sandbox::new());
        let server = Gateway::start_as(&sandbox, "serve", "");
        let pythons =
            ["litellm", "anthropic", "langchain", "llamaindex"].map(|name| python(name, name));
        for command in pythons.into_iter().chain(["openai", "vercel"].map(node)) {
            super::super::serve::assert_answers(&sandbox, &server, &command);
        }
    }
}
