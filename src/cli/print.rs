//! `stormgauge print`

use crate::config::Shipped;
use crate::console;
use crate::error::{Error, Result};

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    #[arg(value_enum)]
    kind: Shipped,
    /// The file to print [default: a list of the names]
    name: Option<String>,
}

const AFTER_HELP: &str = "\
Examples:
  stormgauge print workload
  stormgauge print workload storm > my-storm.toml
  stormgauge print client litellm > my-litellm.toml";

pub fn execute(Args { kind, name }: &Args) -> Result<()> {
    let Some(name) = name else { return console::result(&kind.names().join("\n")) };
    console::result(&kind.text(name).ok_or_else(|| {
        Error::input(format!("nothing of this kind is built in under the name {name}"))
            .help(format!("give one of {}", kind.names().join(", ")))
    })?)
}
