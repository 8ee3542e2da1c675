//! What `init` and `checkup` share: from an address and a few flags to a pin and a workload's text.

use std::path::{Path, PathBuf};

use super::flags::{LoadFlags, ServerFlags, number, set, text};
use crate::config::{PromptSource, ServerSettings, Workload};
use crate::error::Result;
use crate::input::Node;
use crate::pin::Pin;
use crate::plan::Job;
use crate::runner::Host;
use crate::units::counted;
use crate::{console, files, secrets};

#[derive(clap::Args)]
pub struct StarterFlags {
    /// The server's address, such as http://127.0.0.1:8080
    url: String,
    /// Your prompts: JSON Lines, JSON, CSV, Parquet or text [default: built-in support requests]
    #[arg(long, value_name = "FILE")]
    prompts: Option<String>,
    /// The field or column that holds the prompts [default: recognised by its name]
    #[arg(long, value_name = "NAME", requires = "prompts")]
    column: Option<String>,
    /// The most tokens in an answer [default: 256 for checkup, and 64 for init]
    #[arg(long, value_name = "N")]
    max_tokens: Option<String>,
    /// Your clients ask for whole answers, and not for streams
    #[arg(long)]
    no_stream: bool,
    #[command(flatten)]
    server: ServerFlags,
}

/// A server that has been reached and pinned.
pub struct Starter {
    pub job: Job,
    pub pin: Pin,
    /// The workload must name this model, because the server has others or may gain them.
    model: Option<String>,
}

impl StarterFlags {
    /// Returns a workload with the server, the sampling and the prompts that the flags give.
    pub fn tree(&self, usual_max_tokens: u64) -> Result<Node> {
        let mut tree = LoadFlags::default().workload();
        let max_tokens = number(&self.max_tokens).unwrap_or(usual_max_tokens.into());
        set(&mut tree, "server.url", "URL", Some(self.url.as_str().into()));
        set(&mut tree, "prompts.file", "--prompts", text(&self.prompts));
        set(&mut tree, "prompts.column", "--column", text(&self.column));
        set(&mut tree, "sampling.max_tokens", "--max-tokens", Some(max_tokens));
        set(&mut tree, "sampling.stream", "--no-stream", self.no_stream.then_some(false.into()));
        self.server.apply(&mut tree)?;
        Ok(tree)
    }
}

impl Starter {
    pub async fn connect(tree: Node) -> Result<Self> {
        let job = Job::load("starter".to_owned(), Workload::read(tree)?)?;
        job.prompts.notes.iter().for_each(console::warning);
        let mut host = Host::default();
        let server = host.connect(&job.workload).await?;
        let pin = host.take_pin(&server, &job.workload).await;
        let on_demand = server.loads_on_demand().then(|| server.model.clone());
        Ok(Self { model: job.workload.server.model.clone().or(on_demand), job, pin })
    }

    /// Names the server and its model, as in "vLLM with the model llama".
    pub fn title(&self) -> String {
        let model = self.pin.text("model.name").map(|name| console::excerpt(&name, 60));
        let model = model.map(|name| format!(" with the model {name}")).unwrap_or_default();
        format!("{}{model}", self.pin.server_kind().unwrap_or_default().title())
    }

    /// Describes the prompts and the answers, so that the user can see that theirs were used.
    pub fn calls(&self) -> String {
        let class = &self.job.workload.classes[0];
        let name = class.prompts.file().and_then(|path| path.file_name());
        let source = name.map_or("the built-in set".into(), |name| name.to_string_lossy());
        format!(
            "{} from {source}, with {} answers of at most {}",
            counted(self.job.prompts.count() as u64, "prompt"),
            if class.streams { "streamed" } else { "unstreamed" },
            counted(class.max_tokens, "token")
        )
    }

    /// Says how to supply each secret that `tables` leaves out.
    pub fn unsaved(&self) -> Vec<String> {
        let server = &self.job.workload.server;
        let in_url =
            "the URL's credentials and query are not saved: give them with --url on each run";
        let headers = server.headers.keys().map(|header| {
            let variable = variable_for(header);
            format!("the value of {header} is not saved: export it as {variable} before each run")
        });
        let has_secret_url = !secrets::in_url(&server.url).is_empty();
        has_secret_url.then(|| in_url.to_owned()).into_iter().chain(headers).collect()
    }

    /// Writes the tables of a workload in `folder`. `usual_prompts` stands if the flags name none.
    pub fn tables(&self, folder: &Path, usual_prompts: &str) -> String {
        let Workload { server, classes, .. } = &self.job.workload;
        let prompts = match &classes[0].prompts {
            PromptSource::File { path, column, .. } => {
                let path = if path.exists() { seen_from(folder, path) } else { files::stem(path) };
                let column = column.as_ref().map(|name| format!("\ncolumn = {}", quoted(name)));
                format!("file = {}{}", quoted(&path), column.unwrap_or_default())
            }
            _ => usual_prompts.to_owned(),
        };
        format!(
            "[server]\n{}
# The pin holds these too. After a change, accept it with `stormgauge pin` and this file's name.
[sampling]\nmax_tokens = {}\nstream = {}\n\n[prompts]\n{prompts}\n",
            server_keys(server, self.model.as_ref(), folder),
            classes[0].max_tokens,
            classes[0].streams,
        )
    }
}

fn seen_from(folder: &Path, path: &Path) -> String {
    let route = files::route(folder, files::folder_of(path)).ok().filter(|_| path.is_relative());
    let path =
        route.zip(path.file_name()).map_or(path.to_owned(), |(route, name)| route.join(name));
    path.to_string_lossy().into_owned()
}

/// Returns the keys of `[server]` as TOML. Secrets are left out.
fn server_keys(settings: &ServerSettings, model: Option<&String>, folder: &Path) -> String {
    let mut url = settings.url.clone();
    if !secrets::in_url(&url).is_empty() {
        url.set_query(None);
        let _ = (url.set_password(None), url.set_username(""));
    }
    let from_folder = |path: &PathBuf| seen_from(folder, path);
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
        let variable = variable_for(header);
        text.push_str(&format!("header_env.{} = {}\n", quoted(header), quoted(&variable)));
    }
    text
}

fn variable_for(header: &str) -> String {
    header.to_uppercase().replace(|symbol: char| !symbol.is_ascii_alphanumeric(), "_")
}

pub fn quoted(text: &str) -> toml::Value {
    text.into()
}
