//! Tests that what a server says of itself is read rightly, and that it gets requests that it takes.

mod addresses;
mod engines;
mod other_servers;
mod router;
mod strict;

use serde_json::Value;

use crate::harness::{Sandbox, capture};

const PINNED: &str = "pin = 'pin.toml'\nphase = [{ burst = 1 }]";

/// Returns the body of a captured reply.
fn captured(name: &str) -> Value {
    serde_json::from_str(capture(name).split_once("\r\n\r\n").unwrap().1).unwrap()
}

/// Returns a field's value in the pin of the run in `run`.
fn pinned(sandbox: &Sandbox, field: &str) -> Value {
    let (section, key) = field.split_once('.').unwrap();
    sandbox.json("run/run.json")["pin"][section][key]["value"].take()
}

/// Writes a pin of one field, as the first release did.
fn write_old_pin(sandbox: &Sandbox, field: &str, value: &Value) {
    sandbox.write("pin.toml", format!("{field} = {{ value = {value}, source = 'reported' }}"));
}
