//! Has Prometheus's own `promtool` check the metrics and the dashboard's queries.

use std::collections::BTreeSet;

use super::*;
use crate::gateway::Gateway;
use crate::harness::{Mock, REPOSITORY};

#[test]
fn promtool_accepts_the_metrics_and_every_query_of_the_dashboard_names_one() {
    let (sandbox, promtool) = (Sandbox::new(), installed("prometheus/usr/bin/promtool"));
    let (server, settings) = (Mock::serving_slowly(1, 200), "max_in_flight = 1\nmax_queue = 0");
    let gateway = Gateway::with(&sandbox, &server, settings, "");
    let load = format!("run -u {} --burst 3 --deadline 1m --cold 0 --warm 1", server.url);
    sandbox.expect(0, &format!("{load} --via {} --out through", gateway.url));
    sandbox.expect(0, &format!("{load} --policy gateway.toml --out run"));
    let texts =
        [sandbox.expect(0, "report run --format prometheus").stdout, gateway.get("/metrics").body];
    for text in &texts {
        sandbox.write("metrics.txt", text);
        sandbox.start(&format!("'{promtool}' check metrics <metrics.txt")).expect(0);
    }

    let dashboard =
        std::fs::read_to_string(format!("{REPOSITORY}/dashboards/grafana.json")).unwrap();
    let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries: Vec<_> = targets
        .map(|target| target["expr"].as_str().unwrap().replace("$__rate_interval", "1m"))
        .collect();
    let rules: Value = (0..)
        .zip(&queries)
        .map(|(number, query)| json!({ "record": format!("query{number}"), "expr": query }))
        .collect();
    sandbox.write(
        "rules.yml",
        json!({ "groups": [{ "name": "dashboard", "rules": rules }] }).to_string(),
    );
    sandbox.start(&format!("'{promtool}' check rules rules.yml")).expect(0);
    let names = |text: &str| -> BTreeSet<_> {
        let words = text.split(|symbol: char| !symbol.is_alphanumeric() && symbol != '_');
        words.filter(|word| word.starts_with("stormgauge_")).map(str::to_owned).collect()
    };
    let (asked, served) = (names(&queries.join(" ")), names(&texts.concat()));
    assert!(asked.len() > 10 && asked.is_subset(&served), "{:?}", asked.difference(&served));
}
