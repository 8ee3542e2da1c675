//! The body of an error reply: finds its message and code wherever a server puts them, and writes one.

use serde_json::{Value, json};

/// Writes an error in the shape that the clients of `route` expect.
pub fn error_json(route: &str, code: u16, kind: &str, message: &str) -> Value {
    match route.starts_with("/api/") {
        true => json!({ "error": message }),
        false => json!({ "error": { "message": message, "type": kind, "code": code } }),
    }
}

/// Returns the message in an error body, or the whole body if its shape is unknown.
pub fn error_text(body: &[u8]) -> String {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    error_message(&json).unwrap_or_else(|| String::from_utf8_lossy(body).into_owned())
}

pub fn error_message(json: &Value) -> Option<String> {
    let (error, detail) = (&json["error"], &json["detail"]);
    let places = [&error["message"], error, &json["message"], detail, &detail["message"]];
    places.into_iter().find_map(filled).map(str::to_owned).or_else(|| invalid_fields(detail))
}

/// Describes FastAPI's list of invalid fields, without the values that it repeats.
fn invalid_fields(detail: &Value) -> Option<String> {
    let describe = |fault: &Value| {
        let step = |step: &Value| step.as_str().map_or_else(|| step.to_string(), str::to_owned);
        let path: Vec<_> = fault["loc"].as_array()?.iter().map(step).collect();
        Some(format!("{}: {}", path.join("."), filled(&fault["msg"])?))
    };
    let faults: Option<Vec<_>> = detail.as_array()?.iter().map(describe).collect();
    faults.filter(|faults| !faults.is_empty()).map(|faults| faults.join("; "))
}

/// Returns the HTTP status that an error inside a 200 stands for.
pub fn error_code(body: &str) -> Option<u16> {
    let json: Value = serde_json::from_str(body).ok()?;
    let number = |value: &Value| value.as_u64().or_else(|| value.as_str()?.parse().ok());
    // The Responses and Messages APIs give a refusal a name, and no number.
    let named = |value: &Value| match value.as_str()? {
        "overloaded_error" | "server_is_overloaded" => Some(503),
        "rate_limit_error" | "rate_limit_exceeded" => Some(429),
        _ => None,
    };
    let codes = [&json["error"]["code"], &json["code"]];
    let names = codes.into_iter().chain([&json["error"]["type"]]);
    let code = codes.into_iter().find_map(number).or_else(|| names.into_iter().find_map(named))?;
    u16::try_from(code).ok().filter(|code| (400..600).contains(code))
}

pub fn filled(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

/// Tells whether a payload inside a 200 is an error.
pub fn is_error(json: &Value) -> bool {
    let has_error = json["error"].is_object() || filled(&json["error"]).is_some();
    has_error || json["object"] == "error" || json["type"] == "error"
}
