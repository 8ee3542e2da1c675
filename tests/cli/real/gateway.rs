//! Tests the stand-alone gateway with real client packages, real servers and real nginx.

use std::net::{Shutdown, TcpListener};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::*;
use crate::gateway::via::{refusing_twice, run_via};
use crate::gateway::{CHAT, Gateway};
use crate::harness::{REPOSITORY, warning};

type Watcher = Box<dyn FnMut(&[u8]) + Send>;

fn python(sandbox: &Sandbox, arguments: &str) -> String {
    let script = format!("'{REPOSITORY}/tests/cli/real/clients.py'");
    sandbox.shell(&format!("env -i '{}' {script} {arguments}", installed("openai/bin/python")))
}

/// Starts a TCP relay in front of `server`. Returns the relay's URL, and a buffer that collects
/// what the server sends on each connection once that connection has carried a POST.
fn tee(server: &Real) -> (String, Arc<Mutex<Vec<u8>>>) {
    let (listener, latest) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<u8>>>::default());
    let (url, address, kept) = (
        format!("http://{}", listener.local_addr().unwrap()),
        server.url[7..].to_owned(),
        latest.clone(),
    );
    let copy = |mut from: TcpStream, mut to: TcpStream, mut see: Watcher| {
        thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(length @ 1..) = from.read(&mut bytes) {
                see(&bytes[..length]);
                let _ = to.write_all(&bytes[..length]);
            }
            let _ = to.shutdown(Shutdown::Write);
        })
    };
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(&address) else { return };
            let (is_post, kept) = (crate::gateway::Latch::default(), kept.clone());
            let seen_post = is_post.clone();
            let asks = move |bytes: &[u8]| {
                if bytes.starts_with(b"POST") {
                    seen_post.open()
                }
            };
            copy(near.try_clone().unwrap(), far.try_clone().unwrap(), Box::new(asks));
            copy(
                far,
                near,
                Box::new(move |bytes| {
                    kept.lock().unwrap().extend(bytes.iter().filter(|_| is_post.is_open()))
                }),
            );
        }
    });
    (url, latest)
}

fn dechunked(reply: &str) -> String {
    let (mut rest, mut body) = (reply.split_once("\r\n\r\n").unwrap().1, String::new());
    while let Some((size, after)) = rest.split_once("\r\n") {
        let (chunk, after) = after.split_at(usize::from_str_radix(size, 16).unwrap());
        body.push_str(chunk);
        rest = after.trim_start_matches("\r\n");
    }
    body
}

fn assert_clients_get_the_same(server: &Real, model: &str, packages: &[&str], route: &str) {
    let (sandbox, (teed, sent)) = (Sandbox::new(), tee(server));
    sandbox.write("p.toml", "gateway = { coalesce = true, cancel = '10s', max_in_flight = 1 }");
    let gateway = Gateway::start(&sandbox, &format!("--upstream {teed} --policy p.toml"));
    // Use greedy decoding, because a sampled answer can end before it has streamed several chunks.
    let body = json!({
        "model": model, "stream": true, "max_tokens": 9, "temperature": 0,
        "options": { "num_predict": 9, "temperature": 0 },
        "messages": [{ "role": "user", "content": "Write a long story about a café." }],
    });
    let got = sandbox.shell(&format!("curl -sS --noproxy '*' -d '{body}' {}{route}", gateway.url));
    assert!(got.lines().count() > 5, "{got}");
    assert_eq!(got, dechunked(&String::from_utf8(sent.lock().unwrap().clone()).unwrap()));

    for package in packages {
        // The first round fills the prompt cache, which can change an answer.
        let urls = [&server.url, &server.url, &gateway.url];
        let [_, direct, proxied] =
            urls.map(|url| python(&sandbox, &format!("{package} {url} {model}")));
        assert!(direct.lines().count() > 10, "{direct}");
        assert_eq!(proxied, direct, "{package}");
    }
    gateway.wait_for(
        r#"attempts_total{class="normal",outcome="completed""#,
        1 + 4 * packages.len() as u32,
    );
}

#[test]
fn clients_of_llamacpp_get_the_same_through_the_gateway() {
    assert_clients_get_the_same(&llamacpp::start(), "smol", &["openai"], CHAT);
}

#[test]
fn clients_of_ollama_get_the_same_through_the_gateway() {
    assert_clients_get_the_same(&ollama::start(), "smol:q8_0", &["openai", "ollama"], "/api/chat");
}

#[test]
fn the_openai_client_timing_out_twice_causes_one_execution_and_gets_the_whole_answer() {
    let (server, sandbox) = (llamacpp::start(), Sandbox::new());
    let ask = |url: &str, timeout_s: u32| -> Value {
        serde_json::from_str(&python(&sandbox, &format!("impatient {url} smol {timeout_s}")))
            .unwrap()
    };
    let alone = ask(&server.url, 600);
    sandbox.write("p.toml", "gateway = { coalesce = true, cancel = '10s' }");
    let gateway = Gateway::start(
        &sandbox,
        &format!("--upstream {} --policy p.toml --record run", server.url),
    );
    // The server is paused until the client has timed out twice, whatever the machine's speed.
    let timeout_s = (number(&alone["answer"]["timings"]["predicted_ms"]) / 400.0) as u32 + 2;
    server.signal(Signal::STOP);
    let retried = thread::scope(|scope| {
        let client = scope.spawn(|| ask(&gateway.url, timeout_s));
        gateway.wait_for("in_flight", 1);
        gateway.wait_for(r#"attempts_total{class="normal",outcome="timed_out""#, 2);
        server.signal(Signal::CONT);
        client.join().unwrap()
    });
    assert_eq!([&retried["retries"], &retried["answer"]["usage"]["completion_tokens"]], [2, 40]);
    assert_eq!(retried["answer"]["choices"], alone["answer"]["choices"]);
    gateway.stop();
    let summary = sandbox.report("run");
    assert_eq!(
        ["calls", "attempts", "executions", "completed"].map(|name| &summary["warm"][name]),
        [1, 3, 1, 1]
    );
    println!("{}", sandbox.expect(0, "report run").stdout);
    assert!(summary["clients"][0]["name"].as_str().unwrap().starts_with("OpenAI/Python"));
}

#[test]
fn nginx_set_to_retry_posts_is_exposed_with_the_right_count() {
    let (_turn, sandbox, server) = (take_turn(), Sandbox::new(), refusing_twice());
    let recorder = Gateway::start(&sandbox, &format!("--upstream {} --record seen", server.url));
    let (port, thrice) =
        (free_port(), format!("server {} max_fails=0;", &recorder.url[7..]).repeat(3));
    let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path .;"));
    sandbox.write("nginx.conf", format!(
        "daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            access_log off; {}
            upstream model {{ {thrice} }}
            proxy_next_upstream error timeout http_503 non_idempotent;
            server {{
                listen 127.0.0.1:{port};
                location / {{ proxy_pass http://model; }}
                location /anonymous/ {{ proxy_pass http://model/; proxy_set_header X-Request-Id ''; }}
            }}
        }}",
        folders.join(" ")
    ));
    let nginx = sandbox.start(&format!(
        "exec '{}' -p . -c nginx.conf -e stderr",
        installed("nginx/usr/sbin/nginx")
    ));
    nginx.wait_until("nginx listens", || is_ready(port).unwrap_or(false));

    for path in ["", "anonymous"] {
        let settings =
            format!("server.via = 'http://127.0.0.1:{port}/{path}'\nserver.recording = 'seen'");
        let summary = run_via(&sandbox, &server, &settings, &format!("run-{path}"));
        let warm = &summary["warm"];
        assert_eq!(
            [&warm["completed"], &warm["attempts"], &warm["executions"], &warm["retries"]["via"]],
            [20, 20, 40, 20]
        );
        assert_eq!(warning(&summary, "joined_by_time").is_empty(), path.is_empty());
    }
    println!("{}", sandbox.expect(0, "report run-").stdout);
}

#[test]
fn a_second_llamacpp_gets_no_call_before_it_is_warm_and_then_a_growing_share() {
    let (sandbox, port) = (Sandbox::new(), free_port());
    // Each server gets one thread, because the machine may have only two cores.
    let first = Real::start(|port| llamacpp::command(port, "-t 1"));
    let flags = format!("--upstream {} http://127.0.0.1:{port} --slow-start 15s", first.url);
    let gateway = Gateway::start(&sandbox, &flags);
    gateway.wait_for("upstream_serving", 1);
    let of_second =
        |metric: &str| gateway.metric(&format!("{metric}{{upstream=\"http://127.0.0.1:{port}\""));
    // Sends one call, and returns whether the second server received it.
    let call = || {
        let (before, body) =
            (of_second("upstream_requests_total"), r#"{"prompt": "Hi", "n_predict": 1}"#);
        let heard =
            crate::gateway::Connection::send(&gateway.url, "POST /completion", &[], body).finish();
        assert_eq!(heard.status, 200, "{heard:?}");
        of_second("upstream_requests_total") > before
    };

    let second = llamacpp::command(port, "-t 1");
    let words = [second.get_program()]
        .into_iter()
        .chain(second.get_args())
        .map(|word| format!("'{}'", word.display()));
    let second = sandbox.start(&format!("exec {}", words.collect::<Vec<_>>().join(" ")));
    let mut before_warm = 0;
    second.wait_until("the second server is warm", || {
        let is_warm = || of_second("upstream_serving") == 1.0;
        if !is_warm() {
            before_warm += 1;
            assert!(!call() || is_warm());
        }
        is_warm()
    });
    let joined = Instant::now();
    let shares = [5, 10, 15, 20].map(|until_s| {
        let calls: Vec<_> =
            std::iter::from_fn(|| (joined.elapsed() < Duration::from_secs(until_s)).then(call))
                .collect();
        calls.iter().filter(|&&got| got).count() as f64 / calls.len() as f64
    });
    println!("{before_warm} calls before it was warm; its share in each 5 s after: {shares:.2?}");
    assert!(before_warm > 0 && shares[0] < shares[1] && shares[1] < shares[3] && shares[3] > 0.4);
}
