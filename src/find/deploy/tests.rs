use super::*;
use crate::input::Node;

fn settings(server: &str, streams: bool, policy: &str) -> Vec<Setting> {
    changed(server, streams, [policy, policy])
}

fn changed(server: &str, streams: bool, [original, policy]: [&str; 2]) -> Vec<Setting> {
    let read = |text: &str| Node::from_toml(text, "t".as_ref()).unwrap();
    let workload = format!(
        "server.url = 'http://user:secret@h:81'\nprompts.builtin = true\n\
         sampling.stream = {streams}\nphase = [{{ burst = 1 }}]"
    );
    let capacity = json!({
        "calls_per_s": 2.0, "concurrency": 4, "calls": 8, "failed": 0, "on_cache_hits": false,
    });
    let stack = Stack {
        files: (FILE.as_ref(), None),
        original: &Policy::read("p".to_owned(), &read(original)).unwrap(),
        policy: &Policy::read("p".to_owned(), &read(policy)).unwrap(),
        workload: &Workload::read(read(&workload)).unwrap(),
        server: &ServerProfile::read(&read(&format!("kind = '{server}'\nslots = 2"))).unwrap(),
        capacity: serde_json::from_value(capacity).unwrap(),
    };
    stack.settings()
}

/// Returns the first setting for one streamed layer.
fn of(keys: &str) -> Setting {
    settings("vllm", true, &format!("retry = [{{ {keys} }}]")).remove(0)
}

#[track_caller]
fn assert_has(setting: &Setting, lines: &[&str]) {
    for line in lines {
        let has_it = setting.text.lines().any(|own| own.trim() == *line);
        assert!(has_it, "`{line}` is no line of:\n{}", setting.text);
    }
}

#[test]
fn each_layer_gets_its_own_values_and_only_the_stacks_tools_are_named() {
    let layers = "retry = [{ preset = 'openai-python' }, { preset = 'nginx', name = 'edge' }, \
                  { preset = 'litellm', attempts = 2, idle_timeout = '90s', on_disconnect = 'cancel' }]";
    let all = settings("ollama", false, layers);
    let tools: Vec<_> = all.iter().map(|setting| setting.tool).collect();
    assert_eq!(tools, ["OpenAI SDK", "nginx", "LiteLLM", "Ollama"]);
    assert_has(&all[0], &["client = OpenAI(max_retries=2, timeout=Timeout(600, connect=5))"]);
    assert_has(&all[1], &["proxy_read_timeout 60s;", "proxy_next_upstream off;"]);
    assert_has(&all[2], &["num_retries: 1", "timeout: 90", "cancel_on_disconnect: true"]);
    assert_has(&all[3], &["OLLAMA_NUM_PARALLEL=2"]);
    assert!(all.iter().all(|setting| setting.gaps.is_empty()));
}

#[test]
fn a_layer_that_changes_says_which_of_its_values_are_new() {
    let layers = |keys| {
        format!("retry = [{{ preset = 'openai-node' }}, {{ preset = 'langchain', {keys} }}]")
    };
    let [old, new] = ["attempts = 3", "attempts = 1, idle_timeout = '2m'"].map(layers);
    let all = changed("vllm", true, [&old, &new]);
    assert!(!all[0].is_changed && !all[0].text.contains("change"), "{}", all[0].text);
    let words = "# Changed: retries from 2 to 0; idle timeout from none to 2m. The other";
    assert!(all[1].is_changed && all[1].text.starts_with(words), "{}", all[1].text);
}

#[test]
fn every_preset_can_express_itself_and_says_what_it_cannot() {
    for preset in Preset::ALL {
        let layer = format!("preset = '{}'", preset.name());
        for setting in settings("vllm", true, &format!("retry = [{{ {layer} }}]")) {
            assert_eq!(setting.gaps, [""; 0], "{layer}");
        }
        let all =
            settings("vllm", true, &format!("retry = [{{ {layer}, startup_jitter = '3s' }}]"));
        let own = &all[all.len() - 2];
        assert!(own.gaps.len() == 1 && own.text.contains("startup_jitter"), "{}", own.text);
    }
}

#[test]
fn the_sdk_is_said_to_lack_a_budget_a_whole_timeout_and_retries_of_streams() {
    let keys = "attempts = 3, timeout = '2m', budget.ratio = 0.1";
    let sdk = of(keys);
    assert_has(&sdk, &["client = OpenAI(max_retries=2, timeout=120)"]);
    let gaps = sdk.gaps.join("\n");
    for words in ["A slow stream", "retries no stream once its headers", "no `budget`"] {
        assert!(gaps.contains(words), "{gaps}");
    }
    let unstreamed = settings("vllm", false, &format!("retry = [{{ {keys} }}]")).remove(0);
    assert!(
        !unstreamed.gaps.iter().any(|gap| gap.contains("`timeout") || gap.contains("`streams"))
    );
}

#[test]
fn a_total_timeout_is_a_gap_where_it_covers_a_stream_or_several_attempts() {
    let gaps = |streams, attempts| {
        let keys = format!("preset = 'openai-python', attempts = {attempts}, total_timeout = '9s'");
        settings("vllm", streams, &format!("retry = [{{ {keys} }}]")).remove(0).gaps.join(" ")
    };
    assert_eq!(gaps(false, 1), "");
    assert!([gaps(true, 1), gaps(false, 2)].iter().all(|gaps| gaps.contains("no `total_timeout`")));
}

#[test]
fn llamaindex_cannot_set_its_two_layers_apart() {
    let all = settings("vllm", true, "retry = [{ preset = 'llamaindex', attempts = 1 }]");
    assert_has(&all[1], &["OpenAILike(max_retries=0, timeout=60)"]);
    assert!(all[0].gaps[0].contains("had `attempts = 3`, but this tool will have `attempts = 1`"));
}

#[test]
fn nginx_retries_through_one_server_line_for_each_attempt() {
    let nginx = of(
        "preset = 'nginx', attempts = 3, retry_on = ['timeout', 408, 429], idle_timeout = '1500ms'",
    );
    assert_eq!(nginx.text.matches("server h:81 max_fails=0;").count(), 3);
    assert_has(
        &nginx,
        &["proxy_next_upstream timeout http_429 non_idempotent;", "proxy_read_timeout 1500ms;"],
    );
    assert!(
        nginx.gaps.len() == 1 && nginx.gaps[0].contains("408") && !nginx.text.contains("secret")
    );
}

#[test]
fn envoy_gets_the_tested_limit_on_retries() {
    let limit = |keys: &str, line| {
        assert_has(&of(&format!("preset = 'envoy', attempts = 3{keys}")), &[line])
    };
    limit("", "max_retries: 3");
    limit(", max_concurrent_retries = 'unlimited'", "max_retries: 1000000");
    limit(
        ", budget.ratio = 0.1",
        "retry_budget: { budget_percent: { value: 10 }, min_retry_concurrency: 1 }",
    );
    limit(
        ", budget = { ratio = 0.07, reserve = 5 }",
        "retry_budget: { budget_percent: { value: 7 }, min_retry_concurrency: 5 }",
    );
}

#[test]
fn envoy_gets_the_tested_statuses_backoff_and_hints() {
    let keys = "attempts = 3, retry_on = [429, '5xx'], backoff = { base = '2s', cap = '1m' }";
    let lines = [
        "num_retries: 2",
        "retry_on: \"5xx,retriable-status-codes\"",
        "retriable_status_codes: [429]",
        "retry_back_off: { base_interval: 2s, max_interval: 60s }",
        "reset_headers: [{ name: Retry-After, format: SECONDS }]",
    ];
    assert_has(&of(&format!("preset = 'envoy', retry_after = true, {keys}")), &lines);
}

#[test]
fn envoy_gets_each_timeout_in_the_setting_that_covers_the_same_stretch() {
    let with = |keys: &str| of(&format!("preset = 'envoy', total_timeout = 'never', {keys}"));
    let idle = with("idle_timeout = '8m'");
    assert_has(&idle, &["timeout: 0s", "idle_timeout: 480s"]);
    assert_eq!(idle.gaps, [""; 0]);
    assert_has(&with("timeout = '8m'"), &["timeout: 480s", "idle_timeout: 0s"]);
    let retrying = with("attempts = 3, timeout = '8m'");
    assert_has(
        &retrying,
        &["timeout: 0s", "idle_timeout: 0s", "per_try_timeout: 480s", "per_try_idle_timeout: 480s"],
    );
    assert!(retrying.gaps.len() == 1 && retrying.gaps[0].contains("A slow stream"));
}

#[test]
fn a_layer_that_is_not_the_users_gets_no_settings_and_a_queue_limit_needs_the_gateway() {
    let policy = "gateway = { max_in_flight = 2, max_queue_wait = '5s' }\n\
                  retry = [{ name = 'job', attempts = 2 }, { preset = 'nginx', name = 'lb', controlled = false }, \
                  { preset = 'langchain' }]";
    let all = settings("ollama", true, policy);
    let tools: Vec<_> = all.iter().map(|setting| setting.tool).collect();
    assert_eq!(tools, [OWN_CODE, "LangChain", "stormgauge gateway", "Ollama", "the other layers"]);
    assert_has(&all[0], &["attempts = 2", "timeout = \"10m\""]);
    assert!(all[3].text.contains("cannot limit its queue") && all[4].text.contains("Layer lb"));
    assert!(settings("vllm", true, policy)[3].text.contains("--max-num-queued-reqs 12 "));
}
