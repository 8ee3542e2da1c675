//! Decides which requests are work for the model.
//!
//! Servers keep adding routes for inference. So every POST counts as work, unless it is known not
//! to be.

use axum::http::Method;

use crate::terms::Api;

/// The ends of the paths that manage a server or only count tokens. `*` is any one step. These must
/// get through while the model's queue is full, and must never be retried or answered from a replay.
const MANAGEMENT: &str = "\
    tokenize detokenize apply-template render count_tokens input_tokens ping health \
    props slots slots/* lora-adapters models/load models/unload completions/control \
    api/show api/pull api/push api/create api/copy api/delete api/blobs/* api/me api/signout \
    responses/*/cancel v1/files load_lora_adapter unload_lora_adapter \
    reset_prefix_cache reset_mm_cache reset_encoder_cache flush_cache abort_request abort_requests \
    sleep wake_up pause resume collective_rpc start_profile stop_profile \
    scale_elastic_ep is_scaling_elastic_ep";

/// The known routes under /api/ are Ollama's, which stream unless they are told not to.
pub fn streams_unasked(api: Api, route: &str) -> bool {
    route.contains("/api/") && matches!(api, Api::Chat | Api::Completions)
}

/// Returns the API and the plain spelling of the route, or `None` if the request is no work.
pub fn work_at(method: &Method, path: &str) -> Option<(Api, String)> {
    if method != Method::POST {
        return None;
    }
    if let Some((api, route)) = Api::at(path) {
        return Some((api, route.to_owned()));
    }
    let path = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
    let steps: Vec<_> = path.split('/').filter(|step| !step.is_empty()).collect();
    let ends_with = |ending: &str| {
        let mut steps = steps.iter().rev();
        ending.rsplit('/').all(|own| steps.next().is_some_and(|&step| own == "*" || own == step))
    };
    if MANAGEMENT.split(' ').any(ends_with) {
        return None;
    }
    // A router such as llama-swap offers the known routes under a prefix too. A last step alone,
    // such as `completions`, is too common a word to go by.
    let tail = |length| Api::at(&steps[steps.len().checked_sub(length)?..].join("/"));
    let api = tail(3).or_else(|| tail(2)).map_or(Api::Other, |(api, _)| api);
    Some((api, format!("/{}", steps.join("/"))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_post_is_work_unless_it_manages_the_server() {
        let api = |path| work_at(&Method::POST, path).map(|(api, _)| api);
        for path in ["/score", "/v1/chat/completions/batch", "/v1/audio/speech", "/", "/api/new"] {
            assert_eq!(api(path), Some(Api::Other), "{path}");
        }
        for path in ["/tokenize", "/v1/messages/count_tokens", "/slots/0", "/upstream/m/tokenize/"]
        {
            assert_eq!(api(path), None, "{path}");
        }
        assert_eq!(api("/upstream/m/v1/chat/completions"), Some(Api::Chat));
        assert_eq!(work_at(&Method::POST, "//v1/%73core/"), Some((Api::Other, "/v1/score".into())));
        assert_eq!(work_at(&Method::GET, "/v1/chat/completions"), None);
    }
}
