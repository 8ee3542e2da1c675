//! A stretch of load, as the user wrote it.

use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};

use crate::error::Result;
use crate::input::{Node, Table, written};
use crate::schedule::MOST_CALLS;

const MOST_PHASES: usize = 100;
const MOST_AT_ONCE: u64 = 1_000_000;

#[derive(Clone, Debug, PartialEq)]
pub struct Phase {
    pub name: String,
    pub load: Load,
    pub length: Length,
    pub arrivals: Arrivals,
    /// The most calls in flight: the workers of a closed loop, or else a cap.
    pub concurrency: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Load {
    /// Calls a second.
    Rate(f64),
    /// Percent of measured capacity.
    Share(f64),
    /// This many calls at once.
    Burst(u64),
    /// A call arrives when a worker frees.
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Length {
    Duration(Duration),
    Calls(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Arrivals {
    Poisson,
    Even,
}

pub fn read_all(list: &Node) -> Result<Vec<Phase>> {
    let nodes = list.items()?;
    if !(1..=MOST_PHASES).contains(&nodes.len()) {
        return Err(list.must_be(format_args!("a list of 1 to {MOST_PHASES} phases")));
    }
    let phases: Vec<_> =
        (1..).zip(nodes).map(|(number, node)| Phase::read(node, number)).collect::<Result<_>>()?;
    list.require_unique_names(phases.iter().map(|phase| &phase.name))?;
    Ok(phases)
}

impl Phase {
    fn read(node: &Node, number: usize) -> Result<Self> {
        let keys =
            ["name", "duration", "calls", "rate", "load", "burst", "concurrency", "arrivals"];
        let table = Table::new(node, &keys)?;
        let concurrency = table.get("concurrency", |node| node.whole(1..=MOST_AT_ONCE))?;
        let load = match table.one_of(&["rate", "load", "burst"])? {
            Some(node) => read_load(node)?,
            None if concurrency.is_some() => Load::Closed,
            None => {
                return Err(node.error("this phase has no load").help(
                    r#"add one of rate = 5.0, load = "60%", burst = 50 or concurrency = 8"#,
                ));
            }
        };
        table.one_of(&["burst", "calls"])?;
        let length = match (table.one_of(&["duration", "calls"])?, load) {
            (Some(node), _) if node.key == "calls" => Length::Calls(node.whole(1..=MOST_CALLS)?),
            (Some(node), _) => Length::Duration(node.duration()?),
            (None, Load::Burst(calls)) => Length::Calls(calls),
            (None, _) => {
                return Err(node
                    .error("this phase has no length")
                    .help(r#"add duration = "60s" or calls = 300"#));
            }
        };
        if let (Some(node), Load::Burst(_) | Load::Closed) = (table.node("arrivals"), load) {
            return Err(node
                .error("`arrivals` has no effect without `rate` or `load`")
                .help("remove it, or give the phase a rate"));
        }
        Ok(Self {
            name: table.get("name", Node::name)?.unwrap_or_else(|| format!("phase-{number}")),
            load,
            length,
            arrivals: table
                .get("arrivals", |node| node.choice(&[Arrivals::Poisson, Arrivals::Even]))?
                .unwrap_or(Arrivals::Poisson),
            concurrency,
        })
    }

    /// The calls that are sure to be open together, whatever the server does.
    pub fn calls_at_once(&self) -> Option<u64> {
        match self.load {
            Load::Burst(calls) => Some(calls),
            Load::Closed => self.concurrency,
            Load::Rate(_) | Load::Share(_) => None,
        }
    }

    pub fn resolved(&self) -> Value {
        let mut phase = json!({ "name": self.name, "concurrency": self.concurrency });
        match self.load {
            Load::Rate(rate) => phase["rate"] = rate.into(),
            Load::Share(percent) => phase["load"] = format!("{percent}%").into(),
            Load::Burst(calls) => phase["burst"] = calls.into(),
            Load::Closed => {}
        }
        if matches!(self.load, Load::Rate(_) | Load::Share(_)) {
            phase["arrivals"] = json!(self.arrivals);
        }
        match (self.length, self.load) {
            (Length::Duration(duration), _) => phase["duration"] = written(duration).into(),
            (Length::Calls(_), Load::Burst(_)) => {}
            (Length::Calls(calls), _) => phase["calls"] = calls.into(),
        }
        phase
    }
}

fn read_load(node: &Node) -> Result<Load> {
    match node.key.as_str() {
        "rate" => node.number(0.0001..=1e6).map(Load::Rate).map_err(|error| {
            error.help("give the calls that arrive each second, such as 5 or 0.5")
        }),
        "burst" => node.whole(1..=MOST_AT_ONCE).map(Load::Burst),
        _ => node.percent(0.1..=100_000.0).map(Load::Share).map_err(|error| {
            error.help(r#"write it like "60%" of capacity; for calls a second, use `rate`"#)
        }),
    }
}
