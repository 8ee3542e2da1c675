//! Reranking: a score for each document, against one query.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::Protocol;
use super::stream::Results;
use crate::record::Observed;

pub const PROTOCOL: Protocol = Protocol {
    routes: &["/v1/rerank", "/rerank", "/v2/rerank", "/v1/reranking", "/reranking"],
    prompt_fields: &["query", "documents", "texts"],
    limit_fields: &[],
    standard_limit: None,
    write_prompt: |prompt, body| {
        let (query, documents) = prompt.text_and_documents();
        // A probe has no documents, so its text is scored against itself.
        body["documents"] = if documents.is_empty() { json!([query]) } else { documents.into() };
        body["query"] = query.into();
    },
    own_sampling: Some(|_| json!({})),
    passes_cache_switch: true,
    read_payload: None,
    read_outline: Some(read_outline),
};

/// Reads Cohere's and Jina's `results`, or the bare list that SGLang and TEI give.
fn read_outline(json: &Value, observed: &mut Observed) -> Option<Results> {
    let usage = &json["usage"];
    observed.prompt_tokens = usage["prompt_tokens"].as_u64().or(usage["total_tokens"].as_u64());

    let items = [&json["results"], &json["data"], json].into_iter().find_map(Value::as_array)?;
    let scored = |item: &Value| {
        let score = item["relevance_score"].as_f64().or(item["score"].as_f64());
        score.zip(item["index"].as_u64())
    };
    let mut ranked: Vec<_> = items.iter().filter_map(scored).collect();
    let places: HashSet<_> = ranked
        .iter()
        .map(|&(_, index)| index)
        .filter(|&index| index < items.len() as u64)
        .collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    Some(Results {
        count: items.len() as u64,
        text: ranked.iter().map(|(_, index)| index.to_string()).collect::<Vec<_>>().join(", "),
        flaw: (places.len() < items.len())
            .then_some("a document has no result with its index and a score"),
    })
}
