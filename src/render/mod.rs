//! Summaries and pins as text for a terminal, in 100 columns.

mod arms;
mod facts;
mod layout;
mod policy;
mod tables;
mod timeline;

use serde_json::json;

pub use arms::side_by_side;
pub use layout::labelled;
pub use policy::policy;

use crate::analysis::Summary;
use crate::console::excerpt;
use crate::pin::{Field, Pin};
use crate::record::{Run, Warning};

pub fn report(run: &Run, summary: &Summary) -> String {
    let sections = [
        layout::wrapped(&summary.verdict, "", ""),
        labelled(&facts::set_up(run, summary)),
        tables::calls(summary, run.policy.gateway.is_some()),
        timeline::draw(summary),
        tables::time_spent(summary),
        tables::percentiles(summary),
        labelled(&facts::findings(run, summary)),
    ];
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n\n")
}

/// The verdict, and the storm behind it.
pub fn brief(run: &Run, summary: &Summary) -> String {
    let facts = [policy(&run.policy, &run.workload), facts::storm(&summary.warm)].concat();
    [layout::wrapped(&summary.verdict, "", ""), labelled(&facts), timeline::draw(summary)]
        .join("\n\n")
}

pub fn warning(warning: &Warning) -> String {
    // Further lines are a diff, which is laid out already.
    let (first, rest) =
        warning.message.split_at(warning.message.find('\n').unwrap_or(warning.message.len()));
    layout::wrapped(&format!("warning ({}): {first}", warning.code), "", "  ") + rest
}

pub fn pin(pin: &Pin) -> String {
    let line = |(name, field): (String, &Field)| match field {
        Field::Known { source, .. } => {
            let source = json!(source);
            (
                name,
                format!(
                    "{} ({})",
                    excerpt(&field.to_string(), 55),
                    source.as_str().unwrap_or_default()
                ),
            )
        }
        Field::Unknown { .. } => (name, field.to_string()),
    };
    labelled(&pin.fields().map(line).collect::<Vec<_>>())
}
