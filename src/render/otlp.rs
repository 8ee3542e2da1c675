//! A run as OpenTelemetry traces, in OTLP's JSON. Each call is a trace, with a span for each of its
//! attempts, and under those a span for each execution. No prompt or answer is written.

use std::collections::HashMap;
use std::io::{self, Write};

use serde_json::{Value, json};

use crate::console::inert;
use crate::digest;
use crate::error::Result;
use crate::record::{AttemptRecord, ExecutionRecord, Place, Run};
use crate::terms::{Outcome, Repeat};

/// These are OTLP's numbers for the kinds of span and for their statuses.
const INTERNAL: u8 = 1;
const CLIENT: u8 = 3;
const OK: u8 = 1;
const ERROR: u8 = 2;

struct Span<'a> {
    name: &'static str,
    place: &'a Place,
    /// This tells the span from the others of its trace, and the next field names its parent so.
    id: String,
    parent: Option<String>,
    span_us: [u64; 2],
    outcome: Outcome,
    attributes: Value,
    first_token_us: Option<u64>,
}

struct Spans<'a, W> {
    run: &'a Run,
    out: W,
    written: io::Result<()>,
    count: u64,
    /// Holds the attempt that started each execution. An execution that the gateway retried has
    /// none, and stands under its call.
    starters: HashMap<(Repeat, u64), String>,
}

/// The outer error comes from reading the run, and the inner one from writing to `out`.
pub fn traces(run: &Run, mut out: impl Write) -> Result<io::Result<()>> {
    let header = &run.header;
    let resource = attributes(json!({
        "service.name": "stormgauge",
        "stormgauge.run": header.id,
        "stormgauge.workload": header.workload_name,
        "stormgauge.policy": header.policy_name,
        "stormgauge.simulated": header.simulated,
    }));
    let (resource, scope) = (
        inert(&resource.to_string()),
        json!({ "name": "stormgauge", "version": header.stormgauge }),
    );
    let written = write!(
        out,
        r#"{{"resourceSpans":[{{"resource":{{"attributes":{resource}}},"scopeSpans":[{{"scope":{},"spans":["#,
        inert(&scope.to_string())
    );
    let mut spans = Spans { run, out, written, count: 0, starters: HashMap::new() };
    run.calls(|call| {
        let place = &call.place;
        spans.write(Span {
            name: "call",
            place,
            id: "call".to_owned(),
            parent: None,
            span_us: [call.planned_us, call.ended_us],
            outcome: call.outcome,
            attributes: json!({
                "stormgauge.request_id": call.request_id,
                "stormgauge.repeat": place.repeat.to_string(),
                "stormgauge.phase": place.phase,
                "stormgauge.class": place.class,
            }),
            first_token_us: None,
        });
        call.attempts.iter().for_each(|attempt| spans.write_attempt(place, attempt));
        Ok(())
    })?;
    run.stragglers(|late| {
        spans.write_attempt(&late.place, &late.attempt);
        Ok(())
    })?;
    run.executions(|execution| {
        spans.write_execution(&execution);
        Ok(())
    })?;
    Ok(spans.written.and_then(|()| writeln!(spans.out, "]}}]}}]}}")))
}

impl<W: Write> Spans<'_, W> {
    fn write_attempt(&mut self, place: &Place, attempt: &AttemptRecord) {
        let id = self.count.to_string();
        if let Some(execution) = attempt.execution.filter(|_| !attempt.attached) {
            self.starters.insert((place.repeat, execution), id.clone());
        }
        self.write(Span {
            name: "attempt",
            place,
            id,
            parent: Some("call".to_owned()),
            span_us: [attempt.sent_us, attempt.ended_us],
            outcome: attempt.outcome,
            attributes: json!({
                "http.response.status_code": attempt.status,
                "stormgauge.retried_by": attempt.retried_by,
                "stormgauge.attached": attempt.attached,
                "stormgauge.shed": attempt.shed,
            }),
            first_token_us: None,
        });
    }

    fn write_execution(&mut self, execution: &ExecutionRecord) {
        let (seen, place) = (&execution.observed, &execution.place);
        let parent = self.starters.remove(&(place.repeat, execution.execution));
        self.write(Span {
            name: "execution",
            place,
            id: self.count.to_string(),
            parent: parent.or(Some("call".to_owned())),
            span_us: [seen.sent_us, seen.ended_us],
            outcome: execution.outcome,
            attributes: json!({
                "http.response.status_code": seen.status,
                "gen_ai.request.model": execution.model.clone().or(self.run.header.pin.text("model.name")),
                "gen_ai.usage.input_tokens": seen.prompt_tokens,
                "gen_ai.usage.output_tokens": seen.output_tokens,
                "stormgauge.replica": execution.replica,
            }),
            first_token_us: seen.first_token_us,
        });
    }

    fn write(&mut self, mut span: Span) {
        let (header, Place { repeat, call, .. }) = (&self.run.header, span.place);
        let trace = format!("{} {repeat} {call}", header.id);
        let span_id = |id: &str| digest::of(format!("{trace} {id}"))[..16].to_owned();
        let start_us = i128::from(header.started_at.timestamp_micros());
        let nanos = |at_us: u64| ((start_us + i128::from(at_us)) * 1000).to_string();
        span.attributes["stormgauge.outcome"] = json!(span.outcome);
        let events = span
            .first_token_us
            .map(|at_us| json!({ "name": "first token", "timeUnixNano": nanos(at_us) }));
        let json = json!({
            "traceId": digest::of(&trace)[..32],
            "spanId": span_id(&span.id),
            "parentSpanId": span.parent.as_deref().map(span_id).unwrap_or_default(),
            "name": span.name,
            "kind": if span.name == "execution" { CLIENT } else { INTERNAL },
            "startTimeUnixNano": nanos(span.span_us[0]),
            "endTimeUnixNano": nanos(span.span_us[1]),
            "attributes": attributes(span.attributes),
            "events": Vec::from_iter(events),
            "status": { "code": if span.outcome == Outcome::Completed { OK } else { ERROR } },
        });
        if self.written.is_ok() {
            let comma = if self.count > 0 { "," } else { "" };
            self.written = write!(self.out, "{comma}{}", inert(&json.to_string()));
        }
        self.count += 1;
    }
}

/// Turns an object into OTLP's list of typed values. A null is left out.
fn attributes(fields: Value) -> Value {
    let typed = |(key, value): (&String, &Value)| {
        let value = match value {
            Value::Null => return None,
            Value::Bool(_) => json!({ "boolValue": value }),
            Value::Number(number) => json!({ "intValue": number.to_string() }),
            _ => json!({ "stringValue": value }),
        };
        Some(json!({ "key": key, "value": value }))
    };
    fields.as_object().into_iter().flatten().filter_map(typed).collect()
}
