//! Real clients against `serve`, and the manual's example of a stall.

use super::*;
use crate::gateway::Gateway;
use crate::harness::REPOSITORY;

/// Runs a command of `tests/clients`, streamed and not.
pub fn assert_answers(sandbox: &Sandbox, Gateway { url, .. }: &Gateway, command: &str) {
    let variables = format!(
        "OPENAI_BASE_URL={url}/v1 OPENAI_API_BASE={url}/v1 ANTHROPIC_BASE_URL={url} OLLAMA_HOST={url}"
    );
    for flag in ["", "--stream"] {
        let answer = sandbox.shell(&format!(
            "{variables} OPENAI_API_KEY=none ANTHROPIC_API_KEY=none {command} {flag}"
        ));
        assert!(
            answer.starts_with("Simulated: ") && answer.split(' ').count() >= 8,
            "{command} {flag}: {answer}"
        );
    }
}

#[test]
fn the_openai_and_ollama_packages_read_its_answers() {
    let (_turn, sandbox) = (take_turn(), Sandbox::new());
    let call = format!("'{}' '{REPOSITORY}/tests/clients/call.py'", installed("openai/bin/python"));
    for (kind, client) in [
        ("vllm", "openai"),
        ("vllm", "openai_responses"),
        ("llamacpp", "openai"),
        ("ollama", "ollama"),
    ] {
        sandbox.write("server.toml", format!("kind = '{kind}'\nstep = '1ms'"));
        let server = Gateway::start_as(&sandbox, "serve", "--simulate server.toml");
        assert_answers(&sandbox, &server, &format!("{call} {client}"));
    }
}

#[test]
fn the_sdks_own_retries_make_a_stall_last_and_the_gateway_cures_that() {
    let (_turn, example) = (take_turn(), format!("{REPOSITORY}/examples/stall"));
    let timely_at_the_end = |has_cure: bool| {
        let sandbox = Sandbox::new();
        let flags = format!("--simulate '{example}/server.toml' --faults '{example}/stall.toml'");
        let server = Gateway::start_as(&sandbox, "serve", &flags);
        let cure =
            format!("--upstream {} --policy '{example}/cure.toml' --deadline 3s", server.url);
        let gateway = has_cure.then(|| Gateway::start(&sandbox, &cure));
        let (url, python) =
            (&gateway.as_ref().unwrap_or(&server).url, installed("openai/bin/python"));
        let rows =
            sandbox.shell(&format!("OPENAI_BASE_URL={url}/v1 '{python}' '{example}/app.py'"));
        println!("{rows}");
        let counts = |row: &str| -> Vec<f64> {
            row.split_once(':').unwrap().1.split(' ').filter_map(|word| word.parse().ok()).collect()
        };
        let (first, last) =
            (counts(rows.lines().next().unwrap()), counts(rows.lines().last().unwrap()));
        assert!(first[0] > 0.8 * first[1], "the server did not keep up before the stall:\n{rows}");
        last[0] / last[1]
    };
    let shares = std::thread::scope(|scope| {
        let halves = [false, true].map(|has_cure| scope.spawn(move || timely_at_the_end(has_cure)));
        halves.map(|half| half.join().unwrap())
    });
    assert_eq!(shares, [0.0, 1.0]);
}
