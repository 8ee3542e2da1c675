//! The headers that a proxy passes on, and the replies that it makes itself.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{CONNECTION, CONTENT_TYPE, RETRY_AFTER};
use axum::http::{HeaderMap, HeaderValue, Response, StatusCode};

use crate::http::add_retry_after;
use crate::terms::{Hint, error_json};

const HOP_BY_HOP: [&str; 9] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// Returns the headers that are not hop-by-hop. The values are copied, because each would otherwise
/// keep its connection's whole read buffer alive.
pub fn end_to_end(headers: &HeaderMap) -> HeaderMap {
    let named = headers.get_all(CONNECTION).iter().filter_map(|list| list.to_str().ok());
    let named: Vec<_> = named.flat_map(|list| list.split(',')).map(str::trim).collect();
    let stays =
        |name: &str| !HOP_BY_HOP.iter().chain(&named).any(|hop| hop.eq_ignore_ascii_case(name));
    let kept = headers.iter().filter(|(name, _)| stays(name.as_str()));
    kept.filter_map(|(name, value)| Some((name.clone(), value.as_bytes().try_into().ok()?)))
        .collect()
}

/// Returns the headers to send upstream. The framing headers are dropped, because the body has been
/// read whole and reqwest frames it again.
pub fn for_upstream(headers: &HeaderMap, peer: IpAddr) -> HeaderMap {
    let mut headers = end_to_end(headers);
    for name in ["host", "content-length", "expect"] {
        headers.remove(name);
    }
    let hops = headers.get_all("x-forwarded-for").iter().filter_map(|hop| hop.to_str().ok());
    let hops: Vec<_> = hops.map(str::to_owned).chain([peer.to_string()]).collect();
    if let Ok(hops) = hops.join(", ").try_into() {
        headers.insert("x-forwarded-for", hops);
    }
    headers
}

/// Builds an error reply in the shape that the route's clients expect.
pub fn error(path: &str, status: StatusCode, words: &str) -> Response<Body> {
    let message = format!("stormgauge gateway: {words}");
    let body = error_json(path, status.as_u16(), "gateway_error", &message);
    let mut response = Response::new(body.to_string().into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// Returns a retry hint for a refusal outside the policy. It is random, so that refused clients do
/// not all come back together.
pub fn varied_wait() -> Duration {
    Duration::from_millis(1000 + RandomState::new().hash_one(()) % 3000)
}

/// Adds the hint's headers. An existing `Retry-After` from the server is kept.
pub fn add_hint(headers: &mut HeaderMap, hint: Hint) {
    if let Some(wait) = hint.retry_after.filter(|_| !headers.contains_key(RETRY_AFTER)) {
        add_retry_after(headers, wait.max(Duration::from_millis(1)));
    }
    if hint.should_retry == Some(false) {
        headers.insert("x-should-retry", HeaderValue::from_static("false"));
    }
}
