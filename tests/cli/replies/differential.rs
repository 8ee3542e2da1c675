//! Tests that what is tested is what is deployed: the same replies give the same outcomes through
//! `run` and through `gateway`, and those are the outcomes in one table.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::scripts::{Script, Shape};
use super::*;
use crate::harness::Request;

/// Under this policy a failure before the first token is retried, and an answer is kept.
const POLICY: &str = "coalesce = true\nretry.attempts = 2";

/// For each script, holds the call's outcome and then each execution's.
type Outcomes = BTreeMap<&'static str, Vec<String>>;

struct Trial {
    route: &'static str,
    streams: bool,
    scripts: Arc<Vec<Script>>,
    server: Mock,
}

fn asks_for(request: &Request, script: &Script) -> bool {
    request.body.to_string().contains(&script.prompt())
}

impl Trial {
    fn new(shape: &Shape, streams: bool) -> Self {
        let (route, scripts) = (shape.route, Arc::new(shape.scripts(streams)));
        let played = scripts.clone();
        let server = Setup::routes(move |request, reply| {
            let is_checked = request.path() == "/v1/completions" && !request.is_measured();
            if is_checked {
                reply.whole("400 Bad Request", "the prompt is no text");
            }
            is_checked || (route.starts_with("/api/") && captured_routes("ollama", request, reply))
        });
        let server = server.start(move |request, reply| {
            assert_eq!(request.path(), route);
            played.iter().find(|script| asks_for(request, script)).unwrap().play(reply)
        });
        Self { route, streams, scripts, server }
    }

    fn through_run(&self, policy: Option<&str>) -> Outcomes {
        let sandbox = Sandbox::new();
        let prompts = self.scripts.iter().map(|script| json!({ "prompt": script.prompt() }));
        sandbox.write("p.jsonl", prompt_file(prompts));
        let endpoint = if self.route.contains("chat") { "chat" } else { "completions" };
        let (url, streams, calls) = (&self.server.url, self.streams, self.scripts.len());
        let workload = format!(
            "server.url = '{url}'\nprompts = {{ file = 'p.jsonl', endpoint = '{endpoint}' }}\n\
             sampling.stream = {streams}\nphase = [{{ burst = {calls} }}]"
        );
        sandbox.write("w.toml", workload);
        sandbox.write("p.toml", format!("owner = 'gateway'\n[gateway]\n{}", policy.unwrap_or("")));
        let flag = if policy.is_some() { "--policy p.toml" } else { "" };
        let model = if self.route.starts_with("/api/") { "smolq8" } else { "tiny" };
        sandbox.expect(0, &format!("run w.toml --model {model} {flag} {ONCE}"));
        self.outcomes(&sandbox, "prompt")
    }

    fn through_gateway(&self, policy: Option<&str>) -> Outcomes {
        let sandbox = Sandbox::new();
        let gateway = match policy {
            Some(policy) => Gateway::with(&sandbox, &self.server, policy, "--record run"),
            None => {
                Gateway::start(&sandbox, &format!("--upstream {} --record run", self.server.url))
            }
        };
        self.scripts.iter().for_each(|script| drop(self.ask(&gateway, script)));
        gateway.stop();
        // The gateway numbers its calls as they arrive.
        self.outcomes(&sandbox, "call")
    }

    fn ask(&self, gateway: &Gateway, script: &Script) -> Heard {
        let body = json!({ "prompt": script.prompt(), "stream": self.streams });
        post(gateway, self.route, script.name, &body)
    }

    /// `index` names the field of a call's record that gives its place among the scripts.
    fn outcomes(&self, sandbox: &Sandbox, index: &str) -> Outcomes {
        let executions = sandbox.lines("run/executions.jsonl");
        let of_call = |call: &Value| {
            let own = executions.iter().filter(|execution| execution["call"] == call["call"]);
            let outcome = |record: &Value| record["outcome"].as_str().unwrap().to_owned();
            let script = &self.scripts[call[index].as_u64().unwrap() as usize];
            (script.name, [call].into_iter().chain(own).map(outcome).collect())
        };
        sandbox.lines("run/calls.jsonl").iter().map(of_call).collect()
    }

    #[track_caller]
    fn assert_as_in_table(&self, outcomes: &Outcomes) {
        for Script { name, outcome, .. } in self.scripts.iter() {
            let (call, executions) = outcomes[name].split_first().unwrap();
            let is_right = !executions.is_empty() && executions.iter().all(|one| one == outcome);
            // A failure that the gateway held back reaches the client as a 502.
            let is_passed_on =
                call == outcome || (call, *outcome) == (&"error".into(), "broken_stream");
            assert!(is_right && is_passed_on, "{} {name}: {:?}", self.route, outcomes[name]);
        }
    }

    fn assert_only_answers_are_replayed(&self) {
        let sandbox = Sandbox::new();
        let gateway = Gateway::with(&sandbox, &self.server, "coalesce = true", "");
        for script in self.scripts.iter() {
            let before = self.server.attempts().len();
            let [first, second] = [(); 2].map(|()| self.ask(&gateway, script));
            let is_answer = script.outcome == "completed";
            let executions = self.server.attempts().len() - before;
            assert_eq!(executions, if is_answer { 1 } else { 2 }, "{} {}", self.route, script.name);
            assert!(!is_answer || (second.is_whole && first.body == second.body), "{second:?}");
        }
    }
}

fn assert_run_and_gateway_agree(shape: Shape) {
    for streams in [true, false] {
        let trial = Trial::new(&shape, streams);
        for policy in [None, Some(POLICY)] {
            let tested = trial.through_run(policy);
            assert_eq!(trial.through_gateway(policy), tested, "{streams} {policy:?}");
            trial.assert_as_in_table(&tested);
        }
        trial.assert_only_answers_are_replayed();
    }
}

/// A run cannot send these routes, so they are held to the table alone.
fn assert_gateway_follows_table(shape: Shape, streams: bool) {
    let trial = Trial::new(&shape, streams);
    for policy in [None, Some(POLICY)] {
        trial.assert_as_in_table(&trial.through_gateway(policy));
    }
    trial.assert_only_answers_are_replayed();
}

#[test]
fn run_and_gateway_agree_on_chat() {
    assert_run_and_gateway_agree(Shape::openai("/v1/chat/completions"));
}

#[test]
fn run_and_gateway_agree_on_completions() {
    assert_run_and_gateway_agree(Shape::openai("/v1/completions"));
}

#[test]
fn run_and_gateway_agree_on_ollamas_chat() {
    assert_run_and_gateway_agree(Shape::ollama("/api/chat"));
}

#[test]
fn run_and_gateway_agree_on_ollamas_generate() {
    assert_run_and_gateway_agree(Shape::ollama("/api/generate"));
}

#[test]
fn the_gateway_gives_the_same_outcomes_on_its_other_streaming_routes() {
    for streams in [true, false] {
        for shape in [Shape::responses(), Shape::messages(), Shape::llamacpp("/completion")] {
            assert_gateway_follows_table(shape, streams);
        }
    }
}

#[test]
fn the_gateway_gives_the_same_outcomes_for_embeddings_scores_and_unknown_routes() {
    for route in ["/v1/embeddings", "/api/embed", "/v1/rerank", "/score"] {
        assert_gateway_follows_table(Shape::numbers(route), false);
    }
}
