//! OpenAI's Responses API.

use serde_json::{Value, json};

use super::stream::{Payload, is_tool_call, tool_name};
use super::{Protocol, agent_sampling, merge};
use crate::record::Observed;
use crate::terms::{Prompt, message};

pub const PROTOCOL: Protocol = Protocol {
    routes: &["/v1/responses", "/responses"],
    prompt_fields: &["input", "instructions", "tools"],
    limit_fields: &["max_output_tokens"],
    standard_limit: Some("max_output_tokens"),
    write_prompt,
    own_sampling: Some(|sampling| {
        // A server that stored each response would grow through the run.
        let stop = Some(&sampling.stop).filter(|stop| !stop.is_empty());
        agent_sampling(sampling, json!({ "store": false, "stop": stop }))
    }),
    passes_cache_switch: true,
    read_payload: Some(read_payload),
    read_outline: None,
};

/// Converts a prompt from the shapes of chat.
fn write_prompt(prompt: Prompt, body: &mut Value) {
    body["input"] = prompt.messages.iter().flat_map(items).collect();
    // A tool, and the choice of one, have the fields of their `function` at the top.
    let flat = |tool: &Value| {
        let Some(function) = tool.get("function") else { return tool.clone() };
        let mut own = json!({ "type": "function" });
        merge(&mut own, function.clone());
        own
    };
    for (name, value) in &prompt.tools {
        body[name] =
            value.as_array().map_or_else(|| flat(value), |tools| tools.iter().map(flat).collect());
    }
}

fn items(said: &Value) -> Vec<Value> {
    let role = said["role"].as_str().unwrap_or_default();
    if matches!(role, "tool" | "function") {
        return vec![
            json!({ "type": "function_call_output", "call_id": said["tool_call_id"], "output": Prompt::text_of(said) }),
        ];
    }
    let part = |part: &Value| match part["image_url"]["url"].as_str() {
        Some(url) => json!({ "type": "input_image", "image_url": url, "detail": "auto" }),
        None if part["type"] == "text" => json!({ "type": "input_text", "text": part["text"] }),
        None => part.clone(),
    };
    let content = match said["content"].as_array() {
        Some(parts) if role != "assistant" => parts.iter().map(part).collect(),
        _ => Value::from(Prompt::text_of(said)),
    };
    let calls = said["tool_calls"].as_array().into_iter().flatten().map(|call| {
        let (name, arguments) = (&call["function"]["name"], &call["function"]["arguments"]);
        let arguments = arguments.as_str().map_or_else(|| arguments.to_string(), str::to_owned);
        json!({ "type": "function_call", "call_id": call["id"], "name": name, "arguments": arguments })
    });
    let text = (content != "" || said["tool_calls"].is_null()).then(|| {
        let mut item = message(role, content);
        item["type"] = "message".into();
        item
    });
    text.into_iter().chain(calls).collect()
}

/// Reads an event of a stream, or the whole response that an unstreamed request gets.
fn read_payload<'a>(json: &'a Value, observed: &mut Observed) -> Payload<'a> {
    let Some(event) = json["type"].as_str().and_then(|name| name.strip_prefix("response.")) else {
        let status = json["status"].as_str().unwrap_or_default();
        observed.streamed &= !json["output"].is_array();
        return read_response(json, status, observed);
    };
    let (mut payload, delta, index) = (Payload::default(), &json["delta"], &json["output_index"]);
    match (event, event.strip_suffix(".delta")) {
        ("completed" | "incomplete" | "failed" | "cancelled", _) => {
            return read_response(&json["response"], event, observed);
        }
        ("output_item.added", _) if json["item"]["type"].as_str().is_some_and(is_tool_call) => {
            payload.add_tool_call(index, tool_name(&json["item"]), &Value::Null)
        }
        (_, Some("output_text" | "refusal")) => payload.add_content(delta),
        (_, Some(kind)) if kind.starts_with("reasoning") => {
            payload.reasoning += delta.as_str().unwrap_or_default()
        }
        (_, Some(kind)) if kind.contains("_call_") => {
            payload.add_tool_call(index, &Value::Null, delta)
        }
        (_, Some(_)) => payload.add_unknown_output("an event of type", event),
        // The other events open or close an item, and `response.created` precedes the queue.
        (_, None) => {}
    }
    payload
}

/// `status` is the response's own, or the one that the event around it names.
fn read_response<'a>(response: &'a Value, status: &str, observed: &mut Observed) -> Payload<'a> {
    let usage = &response["usage"];
    let counts = [
        (&mut observed.prompt_tokens, &usage["input_tokens"]),
        (&mut observed.cached_tokens, &usage["input_tokens_details"]["cached_tokens"]),
        (&mut observed.output_tokens, &usage["output_tokens"]),
        (&mut observed.reasoning_tokens, &usage["output_tokens_details"]["reasoning_tokens"]),
    ];
    for (field, count) in counts {
        *field = count.as_u64().or(*field);
    }
    let mut payload = Payload { repeats_answer: true, ..Payload::default() };
    payload.add_content(&response["output"]);
    // A server may end every stream with `response.completed`, and tell the true status inside.
    let own =
        response["status"].as_str().filter(|&own| status == "completed" && own != "in_progress");
    payload.finish_reason = match own.unwrap_or(status) {
        "completed" if payload.tool_calls.is_empty() => Some("stop"),
        "completed" => Some("tool_calls"),
        "incomplete" => match response["incomplete_details"]["reason"].as_str() {
            None | Some("max_output_tokens") => Some("length"),
            reason => reason,
        },
        "cancelled" => Some("abort"),
        "failed" => Some("error"),
        _ => None,
    };
    payload.failure = Some(&response["error"]).filter(|error| error.is_object());
    (payload.finishes, payload.is_last) = [payload.finish_reason.is_some(); 2].into();
    payload
}
