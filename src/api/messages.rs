//! Anthropic's Messages API.

use serde_json::{Value, json};

use super::stream::{Payload, is_tool_call, tool_name};
use super::{Protocol, agent_sampling, merge};
use crate::record::Observed;
use crate::terms::{Prompt, filled, message};

pub const PROTOCOL: Protocol = Protocol {
    routes: &["/v1/messages"],
    prompt_fields: &["messages", "system", "tools"],
    limit_fields: &["max_tokens"],
    standard_limit: Some("max_tokens"),
    write_prompt,
    own_sampling: Some(|sampling| {
        agent_sampling(
            sampling,
            json!({ "stop_sequences": Some(&sampling.stop).filter(|stop| !stop.is_empty()) }),
        )
    }),
    // llama.cpp copies only the fields that it knows from such a request.
    passes_cache_switch: false,
    read_payload: Some(read_payload),
    read_outline: None,
};

/// Converts a prompt from the shapes of chat.
fn write_prompt(prompt: Prompt, body: &mut Value) {
    let (mut system, mut turns) = (Vec::new(), Vec::<Value>::new());
    for said in &prompt.messages {
        match said["role"].as_str().unwrap_or_default() {
            "system" | "developer" => system.push(Prompt::text_of(said)),
            "tool" | "function" => {
                let result = json!({ "type": "tool_result", "tool_use_id": said["tool_call_id"], "content": Prompt::text_of(said) });
                // The results of one turn's calls must stand in one message.
                let last = turns.last_mut().and_then(|last| last["content"].as_array_mut());
                match last.filter(|blocks| {
                    blocks.first().is_some_and(|first| first["type"] == "tool_result")
                }) {
                    Some(blocks) => blocks.push(result),
                    None => turns.push(message("user", vec![result])),
                }
            }
            role => turns.push(message(role, content(said))),
        }
    }
    body["messages"] = turns.into();
    let tool = |tool: &Value| {
        let Some(function) = tool.get("function") else { return tool.clone() };
        let mut own = json!({ "input_schema": { "type": "object" } });
        merge(
            &mut own,
            json!({ "name": function["name"], "description": function["description"], "input_schema": function["parameters"] }),
        );
        own
    };
    let tools = prompt.tools.get("tools").and_then(Value::as_array);
    let choice = prompt.tools.get("tool_choice").map(|choice| match choice.as_str() {
        Some("required") => json!({ "type": "any" }),
        Some(kind) => json!({ "type": kind }),
        None => json!({ "type": "tool", "name": choice["function"]["name"] }),
    });
    let further = json!({
        "system": (!system.is_empty()).then(|| system.join("\n\n")),
        "tools": tools.map(|tools| tools.iter().map(tool).collect::<Value>()),
        "tool_choice": choice,
    });
    merge(body, further);
}

fn content(said: &Value) -> Value {
    let block = |part: &Value| {
        let Some(url) = part["image_url"]["url"].as_str() else { return part.clone() };
        let source = match url.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,")) {
            Some((media_type, data)) => {
                json!({ "type": "base64", "media_type": media_type, "data": data })
            }
            None => json!({ "type": "url", "url": url }),
        };
        json!({ "type": "image", "source": source })
    };
    let tool_use = |call: &Value| {
        let (name, arguments) = (&call["function"]["name"], &call["function"]["arguments"]);
        let input = arguments
            .as_str()
            .map_or(arguments.clone(), |text| serde_json::from_str(text).unwrap_or(json!({})));
        json!({ "type": "tool_use", "id": call["id"], "name": name, "input": input })
    };
    let calls = said["tool_calls"].as_array();
    let blocks = match &said["content"] {
        Value::Array(parts) => parts.iter().map(block).collect(),
        text if calls.is_none() => return text.clone(),
        text => Vec::from_iter(filled(text).map(|text| json!({ "type": "text", "text": text }))),
    };
    blocks.into_iter().chain(calls.into_iter().flatten().map(tool_use)).collect()
}

/// Reads an event of a stream, or the whole message that an unstreamed request gets.
fn read_payload<'a>(json: &'a Value, observed: &mut Observed) -> Payload<'a> {
    let mut payload = Payload::default();
    let (index, block, delta) = (&json["index"], &json["content_block"], &json["delta"]);
    match json["type"].as_str().unwrap_or("message") {
        // Its count of output tokens is only a placeholder.
        "message_start" => count_prompt(&json["message"]["usage"], observed),
        "content_block_start" if block["type"].as_str().is_some_and(is_tool_call) => {
            payload.add_tool_call(index, tool_name(block), &Value::Null)
        }
        "content_block_start" if block["type"] == "text" => payload.add_content(&block["text"]),
        "content_block_start" => payload.add_content(block),
        "content_block_delta" if delta["type"] == "input_json_delta" => {
            payload.add_tool_call(index, &Value::Null, &delta["partial_json"])
        }
        "content_block_delta" => payload.add_content(delta),
        "message_delta" => {
            count_all(&json["usage"], observed);
            payload.finish_reason = finish_reason(delta);
        }
        "message_stop" => (payload.finishes, payload.is_last) = (true, true),
        "message" => {
            observed.streamed &= !json["content"].is_array();
            count_all(&json["usage"], observed);
            payload.add_content(&json["content"]);
            payload.finish_reason = finish_reason(json);
            (payload.finishes, payload.is_last) = [payload.finish_reason.is_some(); 2].into();
        }
        _ => {}
    }
    payload
}

fn finish_reason(message: &Value) -> Option<&str> {
    filled(&message["stop_reason"]).map(|reason| match reason {
        "end_turn" | "stop_sequence" => "stop",
        "max_tokens" | "model_context_window_exceeded" => "length",
        "tool_use" => "tool_calls",
        other => other,
    })
}

/// This API's `input_tokens` leaves out the tokens that were read from the cache or written to it.
fn count_prompt(usage: &Value, observed: &mut Observed) {
    let Some(uncached) = usage["input_tokens"].as_u64() else { return };
    observed.cached_tokens = usage["cache_read_input_tokens"].as_u64().or(observed.cached_tokens);
    let written = usage["cache_creation_input_tokens"].as_u64();
    let all = written.into_iter().chain(observed.cached_tokens).fold(uncached, u64::saturating_add);
    // A later event may repeat only some of the counts.
    observed.prompt_tokens = observed.prompt_tokens.max(Some(all));
}

fn count_all(usage: &Value, observed: &mut Observed) {
    count_prompt(usage, observed);
    observed.output_tokens = usage["output_tokens"].as_u64().or(observed.output_tokens);
}
