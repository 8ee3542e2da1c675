//! Loads the HTML reports in a real browser, and checks that every format escapes untrusted text.

use serde_json::{Value, json};

use crate::harness::{Mock, REPOSITORY, Sandbox, Setup, assert_says};

const HOSTILE: &str = "=1+1 <script>console.log(1)</script><img src=x>]]> \u{1b}[2J | [a](b) \"";

/// Loads a page in headless Chromium. Returns its console messages, requested URLs and DOM.
fn browse(sandbox: &Sandbox, page: &str) -> (Vec<String>, Vec<String>, String) {
    // Every DNS lookup fails, so that the browser's own background services contact nobody.
    let flags = "--headless --disable-gpu --user-data-dir=profile --enable-logging=stderr \
        --host-resolver-rules='MAP * ~NOTFOUND' --no-proxy-server --log-net-log=net.json --dump-dom";
    // Chromium's sandbox refuses to start as root.
    let root = if rustix::process::geteuid().is_root() { "--no-sandbox" } else { "" };
    let url = format!("file://{}", sandbox.path(page).display());
    let ran = sandbox.start(&format!("exec timeout 120 chromium {flags} {root} '{url}'")).expect(0);
    let console = ran.stderr.lines().filter(|line| line.contains(":CONSOLE")).map(str::to_owned);
    // Requests from a `file://` page have the initiator "null". The browser's own have no origin.
    let log = sandbox.read("net.json");
    let events = log
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line.trim_end_matches([',', ']'])).ok());
    let requests = events.filter(|event| event["params"]["initiator"] == "null");
    (
        console.collect(),
        requests.map(|event| event["params"]["url"].to_string()).collect(),
        ran.stdout,
    )
}

/// Asserts that the page logs nothing and requests nothing, and returns its DOM.
#[track_caller]
fn assert_quiet(sandbox: &Sandbox, page: &str) -> String {
    let (console, requests, dom) = browse(sandbox, page);
    assert_eq!((console, requests), (vec![], vec![]), "{page}");
    assert!(dom.contains("What the figures mean"), "{dom}");
    dom
}

#[test]
fn reports_load_with_no_error_and_no_request() {
    let sandbox = Sandbox::new();
    sandbox
        .write("control.html", "<script>missing()</script><img src='http://page.invalid/a.png'>");
    let (console, requests, _) = browse(&sandbox, "control.html");
    assert!(!console.is_empty() && !requests.is_empty(), "the browser's faults go unseen");

    let pair = format!(
        "'{REPOSITORY}/tests/stored/format-1-signed/before' '{REPOSITORY}/tests/stored/format-1-signed/after'"
    );
    sandbox.write("both.html", sandbox.expect(0, &format!("compare {pair} --format html")).stdout);
    assert!(assert_quiet(&sandbox, "both.html").contains("What differs"));

    sandbox.expect(0, "demo --out demo");
    let dom = assert_quiet(&sandbox, "demo/stacked/report.html");
    let order = [
        "did not recover",
        "Retries kept the server overloaded",
        "Next: ",
        "What became of the calls",
        "Calls that completed",
        "class=\"surge\"",
        ">surge</text>",
        "Calls and requests per second",
        "Queue depth",
        "p95 latency",
        "GPU memory",
        "Where the time went",
        "The slowest calls",
        "<summary>Quality",
        "as if it alone retried",
        "<summary>Pin",
        "<summary>When to test again",
    ];
    order
        .iter()
        .fold(&dom[..], |rest, part| rest.split_once(part).unwrap_or_else(|| panic!("{part}")).1);
}

#[test]
fn a_comparison_of_two_models_opens_with_speed_and_quality_and_folds_the_hashes_away() {
    let sandbox = Sandbox::new();
    sandbox.write("p.jsonl", r#"{"prompt": "Capital of Peru?", "expect": {"contains": "Lima"}}"#);
    for (name, answer) in [("right", "Lima"), ("wrong", "Cusco")] {
        let server = Mock::start(move |_, reply| reply.say(answer));
        let flags = format!("--prompts p.jsonl --calls 8 --cold 0 --store-text --out {name}");
        sandbox.expect(0, &format!("run -u {} {flags}", server.url));
    }
    let mut header = sandbox.json("wrong/run.json");
    let weights = format!("sha256:{}", "ab".repeat(32));
    header["pin"]["model"]["weights"] = json!({ "value": weights, "source": "declared" });
    sandbox.write("wrong/run.json", header.to_string());
    let page = sandbox.expect(0, "compare right wrong --format html").stdout;
    let (open, folded) = page.split_once("<details>").unwrap();
    let order = ["<h1>", "Next: ", "Speed and quality", "Capital of Peru?", "Cusco", "<svg"];
    order
        .iter()
        .fold(open, |rest, part| rest.split_once(part).unwrap_or_else(|| panic!("{part}")).1);
    assert!(!open.contains("sha256:") && folded.contains(&weights));
}

#[test]
fn at_a_fifth_of_a_call_a_second_the_charts_are_unbroken_lines_with_named_phases_and_faults() {
    let sandbox = Sandbox::new();
    let workload = "deadline = '30s'\nprompts.builtin = true\nrepeats = { cold = 0, warm = 1 }\n\
        phase = [{ name = 'rush', rate = 0.5, duration = '1m' }, { name = 'calm', rate = 0.2, duration = '4m' }]\n\
        fault = [{ kind = 'stall', at = '2m', duration = '20s' }]";
    sandbox.write("w.toml", workload);
    let ran = sandbox.expect(0, "run w.toml --simulate vllm --out run");
    let steps = sandbox.report("run")["timeline"]["steps"].take();
    assert!(steps.as_array().unwrap()[..60].iter().filter(|step| step["calls"] == 0).count() > 10);
    let row = ran.stdout.lines().find(|line| line.starts_with("timely  ")).unwrap();
    assert!(row.chars().skip(13).take(60).all(|column| column != ' '), "{row}");

    let page = sandbox.read("run/report.html");
    let charts = page.split_once("Over time").unwrap().1.split_once("Where the time").unwrap().0;
    for chart in charts.split("<div class=\"plot\">").skip(1) {
        assert_says(chart, &[">rush</text>", ">calm</text>", ">stall</text>"]);
    }
    let paths: Vec<_> =
        charts.split(" d=\"").skip(1).map(|rest| rest.split('"').next().unwrap()).collect();
    assert!(
        paths.len() > 10 && paths.iter().all(|path| path.matches('M').count() == 1),
        "{paths:?}"
    );
}

/// Starts a server that uses `HOSTILE` as its model name, its answers and its error messages.
fn hostile_server() -> Mock {
    Setup::routes(|request, reply| {
        let is_listing = request.path() == "/v1/models";
        if is_listing {
            reply.json(json!({ "data": [{ "id": HOSTILE }] }));
        } else if !request.id().is_empty() && !request.is_measured() {
            reply.answer();
            return true;
        }
        is_listing
    })
    .start(|request, reply| match request.number % 2 {
        0 => reply.say(HOSTILE),
        _ => reply.whole("500 Oops", json!({ "error": { "message": HOSTILE } })),
    })
}

#[test]
fn outside_text_stays_text_in_every_output() {
    let (sandbox, server) = (Sandbox::new(), hostile_server());
    let quoted = json!(HOSTILE);
    sandbox.write("p.jsonl", json!({ "prompt": HOSTILE }).to_string());
    sandbox.write("p.toml", format!("reason = {quoted}"));
    let top = format!("server.url = '{}'\nstore_text = true\nprompts.file = 'p.jsonl'", server.url);
    sandbox.write("w.toml", format!("{top}\nphase = [{{ concurrency = 1, calls = 4 }}]"));
    let ran = sandbox.expect(0, "run w.toml --policy p.toml --out run");
    assert!(!(ran.stdout + &ran.stderr).contains('\u{1b}'));
    let plain = Mock::answering();
    sandbox.expect(0, &format!("run w.toml --url {} --out plain", plain.url));
    // The run folder gets a hostile name too, because `gate` and `compare` print that name.
    sandbox.shell("cp -r run \"$(printf '=<img src=x>\\033[2J')\"");
    let named = "\"$(printf '=<img src=x>\\033[2J')\"";

    let commands = [
        ("report run", 0, "table json markdown html csv"),
        (&format!("compare plain {named}"), 0, "table json markdown html csv"),
        (
            &format!("gate {named} --baseline plain --limit 'failed < 1%'"),
            1,
            "table json markdown junit",
        ),
        ("retest .", 0, "table json markdown"),
    ];
    for (command, code, formats) in commands {
        for format in formats.split(' ') {
            let text = sandbox.expect(code, &format!("{command} --format {format}")).stdout;
            assert!(
                text.contains("img src=x") && !text.contains('\u{1b}'),
                "{command} {format}:\n{text}"
            );
            sandbox.write("out", &text);
            match format {
                "markdown" => assert!(!text.contains('<') && !text.contains("[a](b)"), "{text}"),
                "html" => {
                    sandbox.write("out.html", &text);
                    let dom = assert_quiet(&sandbox, "out.html");
                    assert!(dom.contains("&lt;script&gt;") && !dom.contains("<script"));
                }
                "csv" => {
                    for row in csv::Reader::from_reader(text.as_bytes()).records() {
                        assert!(row.unwrap().iter().all(|cell| !cell.starts_with(['=', '@'])));
                    }
                }
                "junit" => {
                    let tags =
                        "import xml.etree.ElementTree as x; print(x.parse('out').find('.//img'))";
                    assert_eq!(sandbox.shell(&format!("python3 -c \"{tags}\"")), "None\n");
                }
                _ => {}
            }
        }
    }
}

#[test]
fn the_csv_has_a_row_for_each_call_and_leaves_the_unknown_empty() {
    let (sandbox, server) = (Sandbox::new(), Mock::answering());
    sandbox.expect(0, &format!("run --url {} --burst 3 --out run", server.url));
    let text = sandbox.expect(0, "report run --format csv").stdout;
    let rows: Vec<std::collections::HashMap<String, String>> =
        csv::Reader::from_reader(text.as_bytes()).deserialize().map(Result::unwrap).collect();
    let calls = sandbox.lines("run/calls.jsonl");
    assert_eq!((rows.len(), calls.len()), (12, 12));
    for (row, call) in rows.iter().zip(&calls) {
        let e2e_us = (row["e2e_ms"].parse::<f64>().unwrap() * 1e3).round();
        assert_eq!(
            (json!(e2e_us as u64), &row["prefill_ms"][..]),
            (call["figures"]["e2e_us"].clone(), "")
        );
    }
}
