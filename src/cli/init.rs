//! `stormgauge init`

use std::fs;
use std::path::{Path, PathBuf};

use super::flags::{ServerFlags, set};
use super::pin;
use crate::config::{ServerSettings, Workload};
use crate::error::{Error, Result};
use crate::input::{Node, Origin};
use crate::runner::Host;
use crate::{console, files, prompts, secrets};

/// `init` writes this example workload, with its server and its pin replaced.
const STARTER: &str = include_str!("../../workloads/chat.toml");
const STARTER_URL: &str = "url = \"http://127.0.0.1:8080\"\n";
const STARTER_PIN: &str = "# pin = \"../pinned/chat.toml\"";
const PROMPTS: &str = "workloads/prompts/support.jsonl";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// The server's address, such as http://127.0.0.1:8080
    url: String,
    /// Writes workloads/NAME.toml and pinned/NAME.toml
    #[arg(long, default_value = "chat")]
    name: String,
    /// Where to write them [default: the current folder]
    #[arg(long)]
    dir: Option<PathBuf>,
    #[command(flatten)]
    server: ServerFlags,
}

const AFTER_HELP: &str = "\
Examples:
  stormgauge init http://127.0.0.1:8080
  stormgauge init http://127.0.0.1:11434 --model smollm2:135m --name ollama";

pub async fn execute(args: Args) -> Result<()> {
    let name = Node::from_flag("--name", &args.name).name()?;
    let root = args.dir.unwrap_or_default();
    let [workload_path, pin_path] =
        ["workloads", "pinned"].map(|folder| root.join(format!("{folder}/{name}.toml")));
    if let Some(taken) = [&workload_path, &pin_path].iter().find(|path| path.exists()) {
        return Err(Error::input(format!("{} exists already", taken.display()))
            .help("choose another --name; to renew a pin, use `stormgauge pin`"));
    }

    let mut tree = Node::from_toml(STARTER, Path::new("the command line"))?;
    tree.put(&[], Node::empty_table("server", &Origin::flag("the command line")));
    set(&mut tree, "server.url", "URL", Some(args.url.into()));
    args.server.apply(&mut tree)?;
    let workload = Workload::read(tree)?;
    let mut host = Host::default();
    let server = host.connect(&workload).await?;
    let found = host.take_pin(&server, &workload).await;

    // A server that loads models on demand may gain more, so the workload names the model. Any
    // other server has one model, which the pin records.

    let model =
        workload.server.model.as_ref().or(server.loads_on_demand().then_some(&server.model));
    let folder = files::folder_of(&workload_path);
    fs::create_dir_all(folder).map_err(|cause| Error::unwritable(folder, &cause))?;
    let text = STARTER
        .replacen(STARTER_PIN, &format!("pin = {}", quoted(&format!("../pinned/{name}.toml"))), 1)
        .replacen(STARTER_URL, &server_keys(&workload.server, model, folder), 1);
    let prompts_path = root.join(PROMPTS);
    if !prompts_path.exists() {
        files::replace(&prompts_path, prompts::BUILTIN)?;
    }
    pin::save(&found, &pin_path, &server, &workload)?;
    files::replace(&workload_path, &text)?;
    let path = workload_path.display();
    console::progress(format_args!("Wrote {path}\nNext: stormgauge run {path} --policy backoff"));
    Ok(())
}

/// Returns the keys of `[server]` as TOML. Secrets are left out, with a warning that says how to
/// supply them.
fn server_keys(settings: &ServerSettings, model: Option<&String>, folder: &Path) -> String {
    let mut url = settings.url.clone();
    if !secrets::in_url(&url).is_empty() {
        console::warning(
            "the URL's credentials and query are not saved: give them with --url on each run",
        );
        url.set_query(None);
        let _ = (url.set_password(None), url.set_username(""));
    }
    let from_folder = |path: &PathBuf| {
        let route =
            files::route(folder, files::folder_of(path)).ok().filter(|_| path.is_relative());
        let path =
            route.zip(path.file_name()).map_or(path.clone(), |(route, name)| route.join(name));
        path.to_string_lossy().into_owned()
    };
    let kind = settings.kind.and_then(|kind| serde_json::json!(kind).as_str().map(str::to_owned));
    let keys = [
        ("url", Some(secrets::masked_url(&url))),
        ("kind", kind),
        ("model", model.cloned()),
        ("api_key_env", settings.api_key_env.clone()),
        ("ca_file", settings.ca_file.as_ref().map(from_folder)),
        ("weights", settings.weights.as_ref().map(from_folder)),
    ];
    let mut text: String = keys
        .iter()
        .filter_map(|(key, value)| Some(format!("{key} = {}\n", quoted(value.as_ref()?))))
        .collect();
    for header in settings.headers.keys() {
        let variable =
            header.to_uppercase().replace(|symbol: char| !symbol.is_ascii_alphanumeric(), "_");
        console::warning(format_args!(
            "the value of {header} is not saved: export it as {variable} before each run"
        ));
        text.push_str(&format!("header_env.{} = {}\n", quoted(header), quoted(&variable)));
    }
    text
}

fn quoted(text: &str) -> toml::Value {
    text.into()
}
