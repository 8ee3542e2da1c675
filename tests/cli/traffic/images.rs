//! Tests images in prompts: from files in the shapes that data sets have, and made up.

use serde_json::{Value, json};

use crate::harness::{Mock, ONCE, Sandbox};

/// The base64 of a GIF of one pixel.
const PIXEL: &str = "R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7";

fn with_pixel() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox
        .shell(&format!("mkdir -p data/pictures; echo {PIXEL} | base64 -d >data/pictures/a.gif"));
    sandbox
}

fn run(server: &Mock) -> String {
    format!("run -u {} --prompts data/p.jsonl --reuse cached --burst 1 {ONCE}", server.url)
}

#[test]
fn every_shape_of_a_record_with_an_image_sends_the_same_message() {
    let (path, url) = ("pictures/a.gif", format!("data:image/gif;base64,{PIXEL}"));
    let text = json!({ "type": "text", "text": "What is it?" });
    let asking =
        |image: Value| json!({ "messages": [{ "role": "user", "content": [image, text] }] });
    let mut beside = asking(json!({ "type": "image" }));
    beside["images"] = json!([path]);
    let records = [
        json!({ "text": "What is it?", "image": path }),
        json!({ "prompt": "What is it?", "image_url": url }),
        json!({ "question": "What is it?", "image": { "bytes": null, "path": path } }),
        json!({ "image": path, "conversations": [{ "from": "human", "value": "<image>\nWhat is it?" }] }),
        json!({ "messages": [{ "role": "user", "content": "What is it?", "images": [PIXEL] }] }),
        asking(json!({ "type": "image", "image": path })),
        asking(json!({ "type": "image_url", "image_url": { "url": path } })),
        beside,
    ];
    let expected = asking(json!({ "type": "image_url", "image_url": { "url": url } }));
    for record in records {
        let (server, sandbox) = (Mock::answering(), with_pixel());
        sandbox.write("data/p.jsonl", record.to_string());
        sandbox.expect(0, &format!("{} --own-fields images", run(&server)));
        assert_eq!(server.attempts()[0].body["messages"], expected["messages"], "{record}");
    }
}

#[test]
fn an_image_is_sent_only_on_request_so_that_stored_workloads_stay_as_they_were() {
    let (server, sandbox) = (Mock::answering(), with_pixel());
    sandbox.write("data/p.jsonl", r#"{"text": "What is it?", "image": "pictures/a.gif"}"#);
    sandbox.expect(0, &run(&server)).complains(&["`image` is not sent", "prompts.own_fields"]);
    assert_eq!(server.attempts()[0].last_message(), "What is it?");
}

#[test]
fn an_image_that_cannot_be_read_is_named_with_its_line_before_any_request() {
    let (server, sandbox) = (Mock::answering(), with_pixel());
    sandbox.shell("head -c 20 data/pictures/a.gif >data/cut.gif; echo words >data/words.png");
    let cases = [
        ("gone.png", "No such file"),
        ("words.png", "not a PNG, JPEG, GIF or WebP"),
        ("cut.gif", "cut short"),
        ("pictures", "not a file"),
        ("data:image/png;base64,!!", "valid base64"),
    ];
    for (image, why) in cases {
        sandbox.write(
            "data/p.jsonl",
            format!("{{\"text\": \"Hi\"}}\n{}", json!({ "text": "Hi", "image": image })),
        );
        sandbox.expect(2, &format!("{} --own-fields images", run(&server))).complains(&[
            "p.jsonl:2",
            "cannot be read",
            why,
        ]);
    }
    assert!(server.requests().is_empty());
}

#[test]
fn made_up_images_have_their_size_and_differ_from_call_to_call() {
    let (server, sandbox) = (Mock::answering(), Sandbox::new());
    sandbox.workload(
        &server.url,
        "prompts.images = { width = 100, height = 30, count = 2 }\nphase = [{ burst = 3 }]",
    );
    sandbox.expect(0, &format!("run w.toml {ONCE}"));
    let mut urls = std::collections::BTreeSet::new();
    for attempt in server.attempts() {
        let messages = attempt.body["messages"].as_array().unwrap();
        let parts = messages.iter().filter_map(|message| message["content"].as_array()).flatten();
        urls.extend(parts.filter_map(|part| part["image_url"]["url"].as_str().map(str::to_owned)));
    }
    assert_eq!(urls.len(), 6);
    let png = urls.first().unwrap().strip_prefix("data:image/png;base64,").unwrap();
    let size = sandbox.shell(&format!("echo {png} | base64 -d | od -An -tu1 -j16 -N8"));
    assert_eq!(
        Vec::from_iter(size.split_whitespace()),
        ["0", "0", "0", "100", "0", "0", "0", "30"]
    );
}
