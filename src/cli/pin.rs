//! `stormgauge pin`

use std::path::{Path, PathBuf};

use super::flags::TargetFlags;
use crate::backend::Server;
use crate::config::{OwnField, Workload, load_tree};
use crate::error::{Error, Result};
use crate::pin::Pin;
use crate::prompts::PromptSet;
use crate::runner::Host;
use crate::runner::destinations::{self, OtherModel};
use crate::{console, render};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true, after_help = AFTER_HELP)]
pub struct Args {
    workload: PathBuf,
    #[command(flatten)]
    target: TargetFlags,
}

const AFTER_HELP: &str = "\
Examples:
  stormgauge pin chat --url http://127.0.0.1:8080 --pin chat-pin.toml
  stormgauge pin w.toml --pin pinned/w.toml";

pub async fn execute(args: Args) -> Result<()> {
    let mut tree = load_tree(&args.workload)?;
    args.target.apply(&mut tree)?;
    let workload = with_prompt_models(Workload::read(tree)?)?;
    let path = workload.pin.as_deref().ok_or_else(|| {
        Error::input("this workload names no pin")
            .at(workload.origin("pin"))
            .help(r#"add pin = "../pinned/NAME.toml" above its first table, or give --pin"#)
    })?;
    // A file that cannot be read as a pin is not overwritten. It may be a newer pin, or no pin.
    let earlier = path.exists().then(|| Pin::load(path)).transpose()?;

    let mut host = Host::default();
    let all = destinations::connect(&mut host, &workload, OtherModel::Refuse).await?;
    destinations::odd_replica(&all, &workload).into_iter().for_each(console::warning);
    let pin = destinations::whole_pin(&all);
    for change in earlier.iter().flat_map(|earlier| earlier.differences(&pin)) {
        let (name, pinned, found) = (change.name, change.pinned, change.found);
        console::progress(format_args!("Changed {name}: {pinned} -> {found}"));
    }
    save(&pin, path, &all[0].server, &workload)
}

/// Reads the prompts only if they name models, which must be pinned too.
pub fn with_prompt_models(mut workload: Workload) -> Result<Workload> {
    if workload.prompts.own_fields.contains(&OwnField::Model) {
        PromptSet::survey(&workload)?.settle(&mut workload);
    }
    Ok(workload)
}

fn save(pin: &Pin, path: &Path, server: &Server, workload: &Workload) -> Result<()> {
    pin.save(path)?;
    console::result(&render::pin(pin))?;
    (server.kind.backend().ignored_sampling)(&workload.sampling).iter().for_each(console::warning);
    console::progress(format_args!("Wrote {}", path.display()));
    Ok(())
}
