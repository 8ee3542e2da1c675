//! Holds the published schemas to the readers, by trying values at and beyond each key's limits.
//!
//! A key's limits can depend on other keys, so each value is tried in several valid files. The
//! schema must accept it exactly if the reader accepts it in one of them.

use serde_json::{Value, json};

use super::{Policy, Workload};
use crate::input::{Node, Origin};

const LAYER: &str = r#"backoff.base = "0s", retry_after = {}, budget.ratio = 1"#;

/// `Workload::read` does not look at the files that these keys name, an owner must name a layer,
/// and a schema cannot parse an address.
const TEXTS_BEYOND_A_SCHEMA: [&str; 7] = [
    "/extend",
    "/policy",
    "/owner",
    "/server/url",
    "/server/via",
    "/server/replicas",
    "/class/0/url",
];

/// Lists the JSON pointer and the shape of every key under `shape`.
fn keys_of<'a>(shape: &'a Value, pointer: &str) -> Vec<(String, &'a Value)> {
    let alternatives = shape["anyOf"].as_array().into_iter().flatten();
    let mut keys: Vec<_> = alternatives.flat_map(|one| keys_of(one, pointer)).collect();
    if let Some(item) = shape.get("items") {
        keys.extend(keys_of(item, &format!("{pointer}/0")));
    }
    for (name, shape) in shape["properties"].as_object().into_iter().flatten() {
        let pointer = format!("{pointer}/{name}");
        keys.extend(keys_of(shape, &pointer));
        keys.push((pointer, shape));
    }
    keys
}

/// Where the shape states no bound, a far value takes its place.
fn values_to_try(shape: &Value) -> Vec<Value> {
    let alternatives = shape["anyOf"].as_array().into_iter().flatten();
    let mut values: Vec<_> = alternatives.flat_map(values_to_try).collect();
    if let Some(choices) = shape["enum"].as_array() {
        values.extend(choices.iter().cloned().chain([json!("no-such-choice")]));
    }
    match shape["type"].as_str().unwrap_or_default() {
        "boolean" => values.extend([json!(true), json!("yes")]),
        "integer" => {
            let least = shape["minimum"].as_i64().unwrap_or(i64::MIN + 1);
            let most = shape["maximum"].as_u64().unwrap_or(u64::MAX);
            values.extend([json!(least - 1), json!(least), json!(least as f64 + 0.5), json!(most)]);
            // The validator compares floats, so a huge bound needs a step that a float can show.
            values.push(most.checked_add(1 + (most >> 52)).map_or(json!(1e20), Value::from));
        }
        "number" => {
            let least = shape["minimum"].as_f64().unwrap_or(-1e300);
            let most = shape["maximum"].as_f64().unwrap_or(1e300);
            values.extend([least.next_down(), least, most, most.next_up()].map(Value::from));
        }
        "string" if shape["minLength"] == 1 => {
            values.extend(["", "A", "a/b", "a\nb", "é 1"].map(Value::from));
            values.extend([40, 41].map(|length| json!("A".repeat(length))));
        }
        "string" => values.extend(["", "0s", "1s", "50%", "100", "soon"].map(Value::from)),
        "array" if shape["items"]["type"] == "object" => {
            let most = shape["maxItems"].as_u64().unwrap_or(1000);
            values.extend([0, 1, most, most + 1].map(|count| tables(&shape["items"], count)));
        }
        "array" => {
            let length = shape["minItems"].as_u64().unwrap_or(1) as usize;
            values.extend([json!([]), json!(vec!["A"; length])]);
            let items = values_to_try(&shape["items"]);
            values.extend(items.into_iter().map(|item| json!(vec![item; length])));
        }
        "object" if shape["additionalProperties"].is_object() => {
            let entries = values_to_try(&shape["additionalProperties"]);
            values.extend(entries.into_iter().map(|value| json!({ "key": value })));
            values.extend([json!({ "a-key": "A" }), json!({ "a key": "A" })]);
        }
        "object" => values.extend([json!({ "model": 1 }), json!({ "options": { "model": 1 } })]),
        _ => {}
    }
    values
}

/// Makes a list of classes, phases, faults or layers that only its length can make invalid.
fn tables(shape: &Value, count: u64) -> Value {
    let table = |number| match &shape["properties"] {
        keys if keys["at"].is_object() => {
            json!({ "kind": "cache_loss", "at": format!("{number}s") })
        }
        keys if keys["share"].is_object() => {
            json!({ "name": format!("c{number}"), "share": format!("{}%", 100.0 / count as f64) })
        }
        keys if keys["burst"].is_object() => json!({ "burst": 1 }),
        _ => json!({}),
    };
    (0..count).map(table).collect()
}

/// Returns `None` if the file lacks the table that the key belongs in.
fn with_value(file: &Value, pointer: &str, value: &Value) -> Option<Value> {
    let (table, key) = pointer.rsplit_once('/')?;
    let mut file = file.clone();
    file.pointer_mut(table)?.as_object_mut()?.insert(key.to_owned(), value.clone());
    Some(file)
}

fn assert_agreement(name: &str, texts: &[String], reads: fn(Node) -> bool) {
    let path = format!("{}/tests/schemas/{name}.json", env!("CARGO_MANIFEST_DIR"));
    let schema: Value = serde_json::from_str(&std::fs::read_to_string(path).unwrap()).unwrap();
    let (mut compiler, mut schemas) = (boon::Compiler::new(), boon::Schemas::new());
    compiler.add_resource("test:///schema", schema.clone()).unwrap();
    let index = compiler.compile("test:///schema", &mut schemas).unwrap();
    let fits = |file: &Value| schemas.validate(file, index).is_ok();
    let is_read = |file: &Value| reads(Node::from_json("", file, &Origin::flag("file")));

    let files: Vec<Value> = texts.iter().map(|text| toml::from_str(text).unwrap()).collect();
    files.iter().for_each(|file| assert!(fits(file) && is_read(file), "{file}"));
    let keys = keys_of(&schema, "");
    assert!(keys.len() > 100);
    let mut disagreements = Vec::new();
    for (pointer, shape) in keys.iter().filter(|key| !TEXTS_BEYOND_A_SCHEMA.contains(&&*key.0)) {
        for value in values_to_try(shape) {
            let tried: Vec<_> =
                files.iter().filter_map(|file| with_value(file, pointer, &value)).collect();
            assert!(!tried.is_empty(), "no file has the table of {pointer}");
            let (fit, read) = (tried.iter().any(fits), tried.iter().any(is_read));
            if fit != read {
                disagreements.push(format!("{pointer} = {:.60}: fits {fit}", value.to_string()));
            }
        }
    }
    assert!(disagreements.is_empty(), "{}", disagreements.join("\n"));
}

#[test]
fn the_workload_schema_accepts_what_the_reader_accepts() {
    let around = |mean| format!("{{ mean = {mean}, sd = 1 }}");
    let in_tokens =
        |mean| format!("synthetic = {{ tokens = {0}, output_tokens = {0} }}", around(mean));
    let variants = [
        ["builtin = true".to_owned(), "rate = 1, calls = 1".into(), "conversation = {}".into()],
        ["file = 'p'".into(), "load = '1%', duration = '1s'".into(), "fan_out.calls = 1".into()],
        ["synthetic.words = 1".into(), "burst = 1".into(), "deadline = '1s'".into()],
        [
            "synthetic.words = 1000000".into(),
            "trace = 't', found = {}".into(),
            "deadline = '1s'".into(),
        ],
        [in_tokens(1), "burst = 1".into(), "deadline = '1s'".into()],
        [in_tokens(1_000_000), "burst = 1".into(), "deadline = '1s'".into()],
    ];
    // The later files have no fault, which `quick` needs.
    let mut faults = ["'errors'", "'slow', speed = '1%'", "'restart'"]
        .map(|kind| format!("fault = [{{ kind = {kind}, at = '0s', duration = '1s' }}]"))
        .into_iter();
    let files = variants.map(|[prompts, load, task]| {
        let fault = faults.next().unwrap_or_default();
        let ports = (1..=63).filter(|_| fault.contains("slow"));
        let replicas: Vec<_> = ports.map(|port| format!("http://r:{port}")).collect();
 // `batch` needs an API with no tokens, which takes neither images nor a conversation.
        let api = if load.contains("burst") { "endpoint = 'rerank'" } else { "images.width = 1" };
        format!(
            "server = {{ url = 'http://h', via = 'http://v', replicas = {replicas:?} }}
            declared = {{ model = {{}}, tokenizer = {{}}, template = {{}}, runtime = {{}}, hardware = {{}} }}
            sampling.extra = {{}}
            repeats = {{}}
            gate = {{}}
            retest = {{}}
            quality.expect.number = 1
            prompts = {{ {prompts}, {api} }}
            phase = [{{ {load} }}]
            {fault}
            {task}
            [[class]]
            name = 'a'
            share = '50%'
            prompts = {{ {prompts} }}
            retry = [{{ {LAYER} }}]
            {api}
            {task}
            [[class]]
            name = 'b'
            share = '50%'"
        )
    });
    assert_agreement("workload", &files, |node| Workload::read(node).is_ok());
}

#[test]
fn the_policy_schema_accepts_what_the_reader_accepts() {
    let file = format!(
        "retry = [{{ {LAYER} }}]
        [gateway]
        max_in_flight = 1000000
        aimd.target = '1s'
        token_rate.per_second = 1
        pressure.kv_use = {{ from = '0%', to = '100%' }}
        pressure.gpu_memory = {{ from = '0%', to = '100%' }}
        breaker = {{ memory_growth = '1%', queue_depth = 1, ttft = '1s' }}
        retry = {{ {LAYER} }}"
    );
    assert_agreement("policy", &[file], |node| Policy::read(String::new(), &node).is_ok());
}
