//! Feeds the settings that `find policy` prints to real nginx and the real `openai` package.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Instant;

use super::*;
use crate::harness::{Mock, ONCE, Running, Setup};

/// Every call of this storm is timely, so the search keeps the policy as it is.
const MILD_STORM: &str = "deadline = '1s'\nsampling = { max_tokens = 1, stream = false }\n\
    phase = [{ rate = 20, duration = '1s' }, { rate = 10, duration = '40s' }]";
const SERVER: &str = "kind = 'llamacpp'\nstep = '10ms'\nprefill_tokens_per_s = 1e12";
/// A measured wait may be too short by the first amount, or too long by the second.
const SLACK_MS: (u128, u128) = (100, 300);

/// The server answers the prompts "busy" and "bad" with 503 and 400, and "silent" never.
struct Upstream {
    mock: Mock,
    /// Each attempt adds how many milliseconds it was open.
    held_ms: Arc<Mutex<Vec<u128>>>,
    /// This many attempts have been checked.
    checked: Cell<usize>,
}

impl Upstream {
    fn start() -> Self {
        let held_ms = Arc::<Mutex<Vec<u128>>>::default();
        let held = held_ms.clone();
        let routes = Setup::routes(move |request, reply| {
            let began = Instant::now();
            match request.body["messages"][0]["content"].as_str() {
                Some("busy") => reply.whole("503 Busy", ""),
                Some("bad") => reply.whole("400 Bad", ""),
                Some("silent") => reply.hang(),
                _ => return false,
            }
            held.lock().unwrap().push(began.elapsed().as_millis());
            true
        });
        Self { mock: routes.answering(), held_ms, checked: Cell::new(0) }
    }

    /// Asserts how many attempts have come since the last check, and how long each was open.
    #[track_caller]
    fn assert_saw(&self, attempts: usize, timeout_ms: u128) {
        let is_scripted =
            |prompt: &Value| ["busy", "bad", "silent"].iter().any(|one| prompt == one);
        let requests = self.mock.requests();
        let came = requests.iter().filter(|one| is_scripted(&one.body["messages"][0]["content"]));
        let came = came.count();
        wait_until("every attempt has ended", || self.held_ms.lock().unwrap().len() == came);
        let held = self.held_ms.lock().unwrap()[self.checked.replace(came)..].to_vec();
        println!("attempts were open for {held:?} ms; tested: {attempts} of {timeout_ms} ms");
        let allowed = timeout_ms.saturating_sub(SLACK_MS.0)..=timeout_ms + SLACK_MS.1;
        assert!(held.len() == attempts && held.iter().all(|ms| allowed.contains(ms)), "{held:?}");
    }
}

/// Returns the printed text for the SDK and for nginx.
fn printed(sandbox: &Sandbox, upstream: &Upstream, layers: &str) -> [String; 2] {
    sandbox.workload(&upstream.mock.url, MILD_STORM);
    sandbox.write("s.toml", SERVER);
    sandbox.write("p.toml", layers);
    sandbox.expect(0, "find policy w.toml --policy p.toml --simulate s.toml --seeds 1 --out f");
    let proposal = sandbox.json("f/found.json")["proposal"].take();
    assert_eq!(proposal["timely"]["changes"], json!([]));
    ["OpenAI SDK", "nginx"].map(|tool| {
        let all = proposal["settings"].as_array().unwrap();
        let own = all.iter().find(|one| one["tool"] == tool).unwrap();
        assert_eq!(own["gaps"], json!([]));
        own["text"].as_str().unwrap().to_owned()
    })
}

fn nginx(sandbox: &Sandbox, upstream: &Upstream, text: &str) -> (Running, String) {
    let (in_http, in_location) = text.split_once("# In the location block:").unwrap();
    let own_pass = format!("proxy_pass {};", upstream.mock.url);
    let pass = if in_location.contains("proxy_pass") { "" } else { &own_pass };
    let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path .;"))
        .join(" ");
    let port = free_port();
    let file = format!(
        "daemon off; master_process off; pid nginx.pid; events {{}}\n\
         http {{ access_log off; {folders}\n{in_http}\n\
         server {{ listen 127.0.0.1:{port}; location / {{ {pass}\n{in_location}\n}} }} }}"
    );
    sandbox.write("nginx.conf", file);
    let program = format!("'{}' -p . -c nginx.conf -e stderr", installed("nginx/usr/sbin/nginx"));
    sandbox.shell(&format!("{program} -t"));
    let running = sandbox.start(&format!("exec {program}"));
    running.wait_until("nginx listens", || is_ready(port).unwrap_or(false));
    (running, format!("http://127.0.0.1:{port}"))
}

/// Makes one call, which must fail, with the client that `text` builds.
fn call(sandbox: &Sandbox, text: &str, url: &str, prompt: &str) {
    let script = format!(
        "{text}\nimport openai\ntry:\n    client.chat.completions.create(model='tiny', \
         messages=[{{'role': 'user', 'content': '{prompt}'}}])\nexcept openai.APIError:\n    \
         print('failed', client.timeout.connect)"
    );
    sandbox.write("call.py", script);
    let python = installed("openai/bin/python");
    let said = sandbox
        .shell(&format!("env -i OPENAI_API_KEY=none OPENAI_BASE_URL={url}/v1 '{python}' call.py"));
    assert_eq!(said.trim(), "failed 5");
}

/// Makes the same call through stormgauge's own layers, from the policy that the search saved.
fn call_as_tested(sandbox: &Sandbox, upstream: &Upstream, prompt: &str) {
    sandbox.write("p.jsonl", json!({ "prompt": prompt }).to_string());
    let _ = std::fs::remove_dir_all(sandbox.path("run"));
    let load = "--burst 1 --prompts p.jsonl --reuse cached --no-stream --policy f/policy.toml";
    sandbox.spawn(&format!("run --url {} {load} {ONCE}", upstream.mock.url)).wait();
}

#[test]
fn nginx_and_the_sdk_make_the_tested_attempts_with_the_tested_timeouts() {
    let _turn = take_turn();
    let retrying = "attempts = 3, retry_on = ['timeout', 503], ";
    for (nginx_keys, nginx_attempts) in [("", 1), (retrying, 3)] {
        let (sandbox, upstream) = (Sandbox::new(), Upstream::start());
        let layers = format!(
            "retry = [{{ preset = 'openai-python', attempts = 2, idle_timeout = '2500ms' }}, \
             {{ preset = 'nginx', {nginx_keys}idle_timeout = '600ms' }}]"
        );
        let [sdk, proxy] = printed(&sandbox, &upstream, &layers);
        let (_nginx, url) = nginx(&sandbox, &upstream, &proxy);
        let all = 2 * nginx_attempts;
        for (prompt, attempts, timeout_ms) in
            [("busy", all, 0), ("bad", 1, 0), ("silent", all, 600)]
        {
            call(&sandbox, &sdk, &url, prompt);
            upstream.assert_saw(attempts, timeout_ms);
            call_as_tested(&sandbox, &upstream, prompt);
            upstream.assert_saw(attempts, timeout_ms);
        }
        // Without nginx in between, the SDK's own timeout shows.
        if nginx_attempts == 1 {
            call(&sandbox, &sdk, &upstream.mock.url, "silent");
            upstream.assert_saw(2, 2500);
        }
    }
}
