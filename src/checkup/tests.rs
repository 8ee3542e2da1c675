//! Tests a checkup's predictions in virtual time, on a simulated server that needs no fit.

use std::fs;

use serde_json::json;

use super::*;

/// It finishes about two calls a second.
const SERVER: &str = "kind = 'llamacpp'\nslots = 1\nstep = '500ms'";
const TABLES: &str = "prompts.builtin = true\nsampling.max_tokens = 1";

/// In its test, the real server took `slowness` times as long as was predicted.
async fn predicted(abandoned_queued: &str, slowness: f64) -> Checkup {
    let out = tempfile::tempdir().unwrap();
    let read = |text: &str| Node::from_toml(text, "t".as_ref()).unwrap();
    let server = read("server.url = 'http://h'");
    let workload = format!("server.url = 'http://h'\n{TABLES}\nphase = [{{ burst = 1 }}]");
    let prompts = PromptSet::load(&Workload::read(read(&workload)).unwrap()).unwrap();
    let request = Request {
        server: server.section("server"),
        tables: TABLES.to_owned(),
        prompts: prompts.into(),
        clients: Policy::read("p".to_owned(), &read("retry = [{ timeout = '100s' }]")).unwrap(),
        deadline: Some(Duration::from_secs(50)),
        load_pct: 40.0,
        think_time: Duration::from_secs(100),
        began: Instant::now(),
        budget: Duration::from_secs(600),
        out: out.path().to_owned(),
        savers: Savers {
            run: |folder| {
                let run = Run::open(folder)?;
                Summary::of(&run).map(|summary| (run, summary))
            },
            search: |_, _| Ok(()),
            fit: |_, _| Ok(()),
        },
    };
    fs::write(out.path().join(CLIENTS_FILE), toml_text::policy_file(&request.clients)).unwrap();
    let mut found = Checkup::new(String::new(), String::new(), String::new(), request.load_pct);
    found.capacity_per_s = Some(2.0);
    found.overload_test =
        Some(OverloadTest { calls: 100, predicted_ms: 1.0, measured_ms: slowness });
    let capacity = json!({
        "calls_per_s": 2.0, "concurrency": 2, "calls": 100, "failed": 0, "on_cache_hits": false,
    });
    let mut examiner = Examiner {
        request: &request,
        interrupt: &Interrupt::listen().unwrap(),
        found: &mut found,
        preparation: Preparation::default(),
        has_died: false,
        activity: "",
    };
    let profile =
        ServerProfile::read(&read(&format!("{SERVER}\nabandoned_queued = '{abandoned_queued}'")))
            .unwrap();
    examiner.predict(&profile, serde_json::from_value(capacity).unwrap()).await.unwrap();
    found
}

#[tokio::test]
async fn a_server_that_was_slower_than_predicted_holds_fewer_users_and_a_faster_one_no_more() {
    let mut counts = Vec::new();
    for slowness in [1.0, 2.0, 0.5] {
        counts.push(predicted("dropped", slowness).await.users.unwrap().count.unwrap());
    }
    assert!(counts[1] * 10 < counts[0] * 6 && counts[2] == counts[0], "{counts:?}");
}

#[tokio::test]
async fn a_server_that_nothing_tips_over_is_told_how_soon_it_recovers_at_full_length() {
    let found = predicted("dropped", 1.0).await;
    assert_eq!([found.tipping_point.height, found.tipping_point.outage_s], [None, None]);
    assert!(found.tipping_point.time_scale < Some(0.6));
    // The surge leaves a wait of 100 s, the timeout. At 40% load, that falls to the deadline in 83 s.
    let after_s = found.without_cure.unwrap().recovered_after_s.unwrap();
    assert!((70.0..130.0).contains(&after_s), "{after_s}");
}

#[tokio::test]
async fn a_queue_that_is_kept_shorter_than_the_deadline_recovers_at_once() {
    let found = predicted("kept", 1.0).await;
    let cure = found.cure.unwrap();
    assert_eq!(cure.changes, ["a wait of at most 37.5s in the gateway's queue"]);
    assert!(cure.adds_gateway);
    assert!(cure.recovered_after_s == Some(0.0) && found.without_cure.is_none());
}
