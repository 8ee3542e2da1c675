//! `stormgauge completions`

use clap::CommandFactory;
use clap_complete::Shell;

use super::Cli;
use crate::console;
use crate::error::Result;

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    shell: Shell,
}

const AFTER_HELP: &str = r#"Examples:
  echo 'eval "$(stormgauge completions bash)"' >> ~/.bashrc
  echo 'eval "$(stormgauge completions zsh)"' >> ~/.zshrc
  stormgauge completions fish > stormgauge.fish"#;

pub fn execute(args: &Args) -> Result<()> {
    // The script is buffered, because clap_complete panics when it writes to a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "stormgauge", &mut script);
    console::stream(|out| Ok(out.write_all(&script)))
}
