//! Tests the APIs beside chat: what is sent, what counts as an answer, and what is refused early.

use serde_json::{Value, json};

use crate::gateway::Gateway;
use crate::harness::{Mock, ONCE, Reply, Request, Sandbox, Setup, assert_says, number};

/// Starts a server that answers every request for `route`, the probes too.
fn offering(
    route: &'static str,
    answer: impl Fn(&Request, &mut Reply) + Send + Sync + 'static,
) -> Mock {
    Setup::routes(move |request, reply| {
        (request.path() == route).then(|| answer(request, reply)).is_some()
    })
    .answering()
}

fn vectors(count: usize, first: Value) -> Value {
    let data = vec![json!({ "embedding": [first, 0.5, -1e-3] }); count];
    json!({ "data": data, "usage": { "prompt_tokens": 1000 * count, "total_tokens": 1000 * count } })
}

fn inputs(request: &Request) -> usize {
    request.body["input"].as_array().map_or(1, Vec::len)
}

/// Sends one call for the one record, and returns the body that the server got.
fn body_sent(endpoint: &str, route: &'static str, record: Value) -> Value {
    let server = offering(route, |_, reply| {
        reply.json(json!({ "status": "completed", "output": [{ "type": "output_text", "text": "Hi" }],
                           "content": [{ "type": "text", "text": "Hi" }], "stop_reason": "end_turn" }))
    });
    let sandbox = Sandbox::new();
    sandbox.write("p.jsonl", record.to_string());
    let flags = "--prompts p.jsonl --reuse cached --burst 1 --max-tokens 9 --no-stream";
    let summary =
        sandbox.summary_of(&format!("run -u {} --endpoint {endpoint} {flags} {ONCE}", server.url));
    assert_eq!(summary["warm"]["completed"], 1);
    server.attempts().remove(0).body
}

fn agents_dialogue() -> Value {
    let image =
        json!({ "type": "image_url", "image_url": { "url": "data:image/png;base64,AAAA" } });
    let call = json!({ "id": "c1", "type": "function", "function": { "name": "f", "arguments": "{\"a\":1}" } });
    json!({
        "messages": [
            { "role": "system", "content": "Be brief." },
            { "role": "user", "content": [image, { "type": "text", "text": "What is it?" }] },
            { "role": "assistant", "content": null, "tool_calls": [call] },
            { "role": "tool", "tool_call_id": "c1", "content": "A cat." },
        ],
        "tools": [{ "type": "function", "function": { "name": "f", "parameters": { "type": "object" } } }],
        "tool_choice": "required",
    })
}

#[test]
fn a_dialogue_with_tools_and_an_image_goes_out_in_the_shapes_of_responses() {
    let image = json!({ "type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "auto" });
    let expected = json!({
        "model": "tiny", "stream": false, "store": false, "temperature": 0.0, "max_output_tokens": 9,
        "input": [
            { "type": "message", "role": "system", "content": "Be brief." },
            { "type": "message", "role": "user", "content": [image, { "type": "input_text", "text": "What is it?" }] },
            { "type": "function_call", "call_id": "c1", "name": "f", "arguments": "{\"a\":1}" },
            { "type": "function_call_output", "call_id": "c1", "output": "A cat." },
        ],
        "tools": [{ "type": "function", "name": "f", "parameters": { "type": "object" } }],
        "tool_choice": "required",
    });
    assert_eq!(body_sent("responses", "/v1/responses", agents_dialogue()), expected);
}

#[test]
fn a_dialogue_with_tools_and_an_image_goes_out_in_the_shapes_of_messages() {
    let source = json!({ "type": "base64", "media_type": "image/png", "data": "AAAA" });
    let expected = json!({
        "model": "tiny", "stream": false, "temperature": 0.0, "max_tokens": 9, "system": "Be brief.",
        "messages": [
            { "role": "user", "content": [{ "type": "image", "source": source }, { "type": "text", "text": "What is it?" }] },
            { "role": "assistant", "content": [{ "type": "tool_use", "id": "c1", "name": "f", "input": { "a": 1 } }] },
            { "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "c1", "content": "A cat." }] },
        ],
        "tools": [{ "name": "f", "input_schema": { "type": "object" } }],
        "tool_choice": { "type": "any" },
    });
    assert_eq!(body_sent("messages", "/v1/messages", agents_dialogue()), expected);
}

#[test]
fn embeddings_beside_chat_go_in_batches_and_take_no_figure_from_chat() {
    let server =
        offering("/v1/embeddings", |request, reply| reply.json(vectors(inputs(request), json!(1))));
    let sandbox = Sandbox::new();
    let classes = "class = [{ name = 'chat', share = '50%' }, { name = 'search', share = '50%', endpoint = 'embeddings', batch = 4 }]";
    sandbox.workload(
        &server.url,
        &format!("{classes}\nsampling.extra.top_a = 1\nphase = [{{ burst = 20 }}]"),
    );
    let summary = sandbox.summary_of(&format!("run w.toml {ONCE}"));
    let (all, chat, search) =
        (&summary["warm"], &summary["classes"]["chat"], &summary["classes"]["search"]);
    assert_eq!([&all["completed"], &all["output_tokens"]], [&json!(20), &chat["output_tokens"]]);
    assert_eq!(number(&search["prompt_tokens"]), 4000.0 * number(&search["calls"]));
    for figure in
        ["output_tokens", "output_tokens_per_s", "ttft_ms", "itl_ms", "tpot_ms", "answers"]
    {
        assert_eq!(search[figure], Value::Null, "{figure}");
    }
    assert_eq!(all["answers"]["count"], chat["calls"]);
    assert_says(search["no_output_why"].as_str().unwrap(), &["no output tokens"]);
    let batch = server.attempts().into_iter().find(|one| one.path() == "/v1/embeddings").unwrap();
    assert_eq!(Vec::from_iter(batch.body.as_object().unwrap().keys()), ["model", "input"]);
    sandbox.expect(0, "gate run --limit 'ttft.max < 1m' --limit 'answer_tokens > 0.9'");
}

#[test]
fn results_that_hold_no_vector_or_score_one_document_twice_are_no_answer() {
    let twice = json!({ "index": 0, "relevance_score": 1 });
    let cases = [
        ("embeddings", json!({ "error": "out of memory" }), 0),
        ("embeddings", json!({ "embedding": "" }), 0),
        ("embeddings", json!({ "embedding": {} }), 0),
        ("embeddings", json!({ "embedding": "AACAPw".repeat(99) }), 1),
        ("rerank", twice, 0),
    ];
    for (api, item, completed) in cases {
        let route = if api == "rerank" { "/v1/rerank" } else { "/v1/embeddings" };
        let server = offering(route, move |_, reply| reply.json(json!({ "data": [item, item] })));
        let run = format!("run -u {} --endpoint {api} --batch 2 --burst 1 {ONCE}", server.url);
        assert_eq!(Sandbox::new().summary_of(&run)["warm"]["completed"], completed, "{run}");
    }
}

#[test]
fn a_batch_that_lacks_a_vector_or_holds_a_nan_or_an_error_is_no_answer() {
    let server = offering("/v1/embeddings", |request, reply| match request.number {
        _ if !request.is_measured() => reply.json(vectors(inputs(request), json!(1))),
        0 => reply.json(vectors(2, json!(1))),
        1 => reply.json(vectors(3, Value::Null)),
        2 => reply.json(json!({ "error": { "message": "out of memory" } })),
        3 => reply.json(json!({ "status": "ok" })),
        4 => reply.json(vectors(0, json!(1))),
        _ => reply.json(vectors(3, json!(1))),
    });
    let sandbox = Sandbox::new();
    sandbox.write(
        "p.jsonl",
        r#"{"input": ["a", "b", "c"], "expect": {"equals": "3 vectors of 3 dimensions"}}"#,
    );
    let ran = sandbox.expect(
        0,
        &format!("run -u {} --endpoint embeddings --prompts p.jsonl --calls 6 {ONCE}", server.url),
    );
    let outcomes: Vec<_> =
        sandbox.lines("run/calls.jsonl").iter().map(|call| call["outcome"].clone()).collect();
    assert_eq!(
        outcomes,
        ["broken_stream", "broken_stream", "error", "broken_stream", "empty", "completed"]
    );
    ran.prints(&["2 results for 3 texts"]);
    let summary = sandbox.report("run");
    assert_eq!(summary["warm"]["quality"]["passed"], 1);
    assert_says(
        summary["sources"]["ttft_ms"].as_str().unwrap(),
        &["unknown: ", "no output tokens"],
    );
}

#[test]
fn a_reranking_is_checked_by_its_order() {
    let server = offering("/v1/rerank", |request, reply| {
        let documents = request.body["documents"].as_array().unwrap().iter().enumerate();
        let result = |(index, text): (usize, &Value)| json!({ "index": index, "relevance_score": text.as_str().unwrap().len(), "document": { "text": text } });
        reply.json(json!({ "results": documents.map(result).collect::<Value>(), "usage": { "total_tokens": 77 } }))
    });
    let sandbox = Sandbox::new();
    let record = |order| json!({ "query": "q", "documents": ["bb", "a", "c".repeat(500)], "expect": { "equals": order } });
    sandbox.write("p.jsonl", format!("{}\n{}", record("2, 0, 1"), record("0, 1, 2")));
    let run = format!("run -u {} --endpoint rerank --calls 2 {ONCE}", server.url);
    let warm = sandbox.summary_of(&format!("{run} --prompts p.jsonl"))["warm"].take();
    assert_eq!(
        [&warm["quality"]["checked"], &warm["quality"]["passed"], &warm["prompt_tokens"]],
        [2, 1, 154]
    );
    sandbox.expect(2, &format!("{run}-2")).complains(&["no documents to rank", "batch = 20"]);
}

#[test]
fn an_endpoint_that_the_server_lacks_stops_the_run_before_any_load() {
    let (server, sandbox) = (Mock::answering(), Sandbox::new());
    let classes = "class = [{ name = 'chat', share = '99%' }, { name = 'agent', share = '1%', endpoint = 'messages' }]";
    sandbox.workload(&server.url, &format!("{classes}\nphase = [{{ burst = 1 }}]"));
    sandbox.expect(5, "run w.toml").complains(&[
        "w.toml:3",
        "does not offer `messages`",
        "/v1/messages answers",
        "404",
    ]);
    sandbox
        .expect(5, &format!("run -u {} --endpoint completions", server.url))
        .complains(&["does not offer `completions`"]);
    assert!(!server.got_load());
    sandbox.expect(2, "run w.toml --batch 4 --endpoint embeddings --isl 0").complains(&["--isl"]);
    sandbox
        .expect(2, &format!("run -u {} --batch 4", server.url))
        .complains(&["`batch` has no meaning"]);
}

#[test]
fn every_api_runs_against_serve_through_a_gateway_and_in_the_simulation() {
    let sandbox = Sandbox::new();
    for kind in ["vllm", "ollama"] {
        let server = Gateway::start_as(&sandbox, "serve", &format!("--simulate {kind}"));
        let gateway = Gateway::start(&sandbox, &format!("--upstream {}", server.url));
        let apis = [
            ("chat", ""),
            ("completions", ""),
            ("responses", ""),
            ("messages", ", stream = false"),
            ("embeddings", ", batch = 3"),
        ];
        let class = |(api, more)| {
            format!("{{ name = '{api}', endpoint = '{api}', share = '16.67%'{more} }}")
        };
        let classes: Vec<_> =
            apis.into_iter().chain([("rerank", ", batch = 5")]).map(class).collect();
        let settings = format!(
            "sampling.max_tokens = 4\nphase = [{{ burst = 48 }}]\nclass = [{}]",
            classes.join(",")
        );
        sandbox.workload(&server.url, &settings);
        for (name, place) in
            [("via", format!("--via {}", gateway.url)), ("simulated", format!("--simulate {kind}"))]
        {
            let folder = format!("{kind}-{name}");
            sandbox.expect(0, &format!("run w.toml {place} --cold 0 --warm 1 --out {folder}"));
            for (api, stats) in sandbox.report(&folder)["classes"].as_object().unwrap() {
                let calls = stats["calls"].as_u64().unwrap();
                let tokens =
                    (!["embeddings", "rerank"].contains(&api.as_str())).then_some(4 * calls);
                assert_eq!(
                    [&stats["completed"], &stats["output_tokens"]],
                    [&json!(calls), &json!(tokens)],
                    "{folder} {api}"
                );
                assert!(number(&stats["prompt_tokens"]) > 0.0);
                assert!(
                    name != "via" || stats["answers"]["cut_off"] == json!(tokens.map(|_| calls)),
                    "{folder} {api}"
                );
            }
        }
    }
}
