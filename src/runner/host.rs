//! Manages the server that stormgauge starts, and finds this machine's GPUs.

use std::cell::{Cell, RefCell};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::OnceCell;

use super::pinning;
use crate::backend::{Server, Unready, wait_until_ready};
use crate::config::{ServerSettings, Workload};
use crate::console;
use crate::error::{Error, Result};
use crate::http::Endpoint;
use crate::os::{LocalServer, Process};
use crate::pin::Pin;
use crate::telemetry::Gpus;
use crate::terms::{Warning, WarningCode};

/// Runs the servers of at most one workload at a time, so that no other competes for the machine.
#[derive(Default)]
pub struct Host {
    /// A fault can restart the server while the load is borrowing the host.
    running: RefCell<Vec<(Launch, Arc<Process>)>>,
    latest_startup: Cell<Duration>,
    gpus: OnceCell<Result<Gpus, String>>,
}

/// A command with its surroundings, and the port of the replica that it was run for.
type Launch = (String, Option<u16>);

impl Host {
    pub async fn connect(&mut self, workload: &Workload) -> Result<Server, Unready> {
        workload.require_own_addresses()?;
        let endpoint = Endpoint::new(workload)?;
        self.switch_to(workload, &endpoint).await?;
        let models = wait_until_ready(&endpoint, workload, None).await?;
        Server::detect(endpoint, workload, models).await
    }

    /// Starts the workload's server, if it has a command and that command is not already running.
    pub async fn switch_to(&mut self, workload: &Workload, endpoint: &Endpoint) -> Result<()> {
        if workload.server.is_started_by_us() && self.process(workload).is_none() {
            self.restart(workload, endpoint).await?;
        }
        Ok(())
    }

    /// Returns the time from starting the process until it was ready.
    pub async fn restart(&self, workload: &Workload, endpoint: &Endpoint) -> Result<Duration> {
        let (settings, origin) = (&workload.server, workload.origin("server.command"));
        let own = launch_key(settings);
        self.end_servers(false, |key| *key == own || key.0 != own.0).await;
        if endpoint.get("/v1/models").await.is_ok() {
            let words = format!("a server already answers at {}", endpoint.shown);
            let cure = "stop it, so that the command's own server is measured; or remove `command`";
            return Err(Error::failed(words).at(origin).help(cure));
        }
        let command: Vec<_> =
            settings.masked_command().iter().map(|one| settings.with_port(one)).collect();
        console::progress(format_args!("Starting {}", console::excerpt(&command.join(" "), 90)));
        let started = Instant::now();
        let mut launch = Command::new(&settings.command[0]);
        launch.args(settings.command[1..].iter().map(|argument| settings.with_port(argument)));
        launch.envs(settings.env.iter().map(|(name, value)| (name, settings.with_port(value))));
        launch.current_dir(&settings.directory);
        let process = Process::start(launch, endpoint.secrets.clone()).map_err(|cause| {
            Error::failed(format!("cannot start `{}`: {cause}", command[0]))
                .at(origin)
                .help("put the program on the PATH, or give its path from the workload's folder")
        })?;
        let process = Arc::new(process);
        self.running.borrow_mut().push((own, process.clone()));
        wait_until_ready(endpoint, workload, Some(&process)).await?;
        self.latest_startup.set(started.elapsed());
        Ok(self.latest_startup.get())
    }

    /// Ends the server, if stormgauge started one. With `crashes`, it gets no time to tidy up.
    pub async fn end_server(&self, workload: &Workload, crashes: bool) {
        let own = launch_key(&workload.server);
        self.end_servers(crashes, |key| *key == own).await;
    }

    async fn end_servers(&self, crashes: bool, is_ended: impl Fn(&Launch) -> bool) {
        let ended: Vec<_> =
            self.running.borrow_mut().extract_if(.., |(key, _)| is_ended(key)).collect();
        ended.iter().filter(|_| crashes).for_each(|(_, process)| process.kill());
        // Waiting for the processes to go must not hold up the load.
        let _ = tokio::task::spawn_blocking(move || drop(ended)).await;
    }

    /// Returns how long the latest start took, or `None` if stormgauge did not start this server.
    pub fn startup_time(&self, workload: &Workload) -> Option<Duration> {
        self.process(workload).map(|_| self.latest_startup.get())
    }

    pub fn process(&self, workload: &Workload) -> Option<Arc<Process>> {
        let own = launch_key(&workload.server);
        self.running
            .borrow()
            .iter()
            .find(|(key, _)| *key == own)
            .map(|(_, process)| process.clone())
    }

    /// Returns the server's processes and GPUs, or the reasons why this machine has none of them.
    pub async fn surroundings(
        &self,
        server: &Server,
    ) -> (Result<LocalServer, String>, Result<Gpus, String>) {
        let url = server.endpoint.url.clone();
        let search = tokio::task::spawn_blocking(move || LocalServer::find(&url));
        let local = search.await.unwrap_or_else(|cause| Err(cause.to_string()));
        let gpus = match &local {
            Ok(_) => self.gpus.get_or_init(Gpus::open).await.clone(),
            Err(why) => Err(why.clone()),
        };
        (local, gpus)
    }

    pub async fn take_pin(&self, server: &Server, workload: &Workload) -> Pin {
        let (local, gpus) = self.surroundings(server).await;
        let gpus = gpus.and_then(|gpus| gpus.naming(&workload.server.gpus));
        pinning::take(server, workload, &local, &gpus).await
    }

    /// Returns a warning if the GPU figures will be the whole machine's. It fails if the workload
    /// names a GPU that is not here.
    pub async fn gpu_doubt(&self, server: &Server, workload: &Workload) -> Result<Option<Warning>> {
        let (Ok(local), Ok(gpus)) = self.surroundings(server).await else { return Ok(None) };
        let gpus = gpus.naming(&workload.server.gpus).map_err(|why| {
            Error::input(why)
                .at(workload.origin("server.gpus"))
                .help("give the numbers that nvidia-smi shows for the server's GPUs")
        })?;
        Ok(gpus.doubt(local).await.map(|doubt| {
            let words = format!("{doubt}; name the server's own, as in server.gpus = [0, 1]");
            Warning::new(WarningCode::AllGpus, words)
        }))
    }
}

fn launch_key(settings: &ServerSettings) -> Launch {
    (
        format!("{:?}", (&settings.command, &settings.env, &settings.directory)),
        settings.launch_port(),
    )
}
