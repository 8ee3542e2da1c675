//! Runs the user's command against scripted servers, several times at once and within a budget.

use std::cell::Cell;
use std::env;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::Attempt;
use super::scripted::{Script, ScriptedServer};
use crate::config::RetryRule;
use crate::error::{Error, Result};
use crate::os::Process;
use crate::secrets::{self, Secrets};
use crate::sim::{POOLS_KV_CACHE, ServerProfile};
use crate::units::Time;

const POLL: Duration = Duration::from_millis(20);
/// These get the base URL that ends in `/v1`, and the next ones the server's root.
const V1_VARIABLES: [&str; 2] = ["OPENAI_BASE_URL", "OPENAI_API_BASE"];
const ROOT_VARIABLES: [&str; 2] = ["ANTHROPIC_BASE_URL", "OLLAMA_HOST"];
/// The SDKs refuse to start without a key. Replacing a real one also keeps a command that ignores
/// the base URL from running up a bill.
const KEY_VARIABLES: [&str; 2] = ["OPENAI_API_KEY", "ANTHROPIC_API_KEY"];

pub struct Trials {
    command: Vec<String>,
    secrets: Secrets,
    profile: ServerProfile,
    clock: Instant,
    pub budget: Duration,
    running: Semaphore,
    /// An interpreter's start takes a whole core, and more of them would delay the timed ones.
    starting: Semaphore,
    pub runs: Cell<u64>,
}

/// What one run of the command did.
#[derive(Clone, Default)]
pub struct Trial {
    pub attempts: Vec<Attempt>,
    /// It is `None` if the command was still running, or was never started for lack of time.
    pub exit: Option<ExitStatus>,
    /// The time at which watching ended.
    pub watched_until: Time,
    /// The command's last lines, indented to follow a message.
    pub output: String,
    /// The route and the reason, if a request for inference could not be answered.
    pub refusal: Option<String>,
}

impl Trial {
    /// Tells whether the command had neither retried nor given up when watching ended.
    pub fn is_undecided(&self) -> bool {
        self.exit.is_none() && self.attempts.len() <= 1
    }
}

impl Trials {
    pub fn new(command: Vec<String>, budget: Duration, jobs: usize) -> Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Ok(Self {
            secrets: secrets::of_child(&command),
            command,
            profile: ServerProfile::named(POOLS_KV_CACHE)?,
            clock: Instant::now(),
            budget,
            running: Semaphore::new(jobs),
            starting: Semaphore::new(cores),
            runs: Cell::new(0),
        })
    }

    /// Returns the program's name, which is safe to print.
    pub fn program(&self) -> String {
        self.secrets.quote(&self.command[0])
    }

    /// Runs the command until it ends, the budget is spent, or `is_enough` says so of the attempts
    /// so far and the present time.
    pub async fn run(
        &self,
        script: Script,
        is_enough: impl Fn(&[Attempt], Time) -> bool,
    ) -> Result<Trial> {
        let _running = self.running.acquire().await;
        let mut starting = Some(self.starting.acquire().await);
        if self.clock.elapsed() >= self.budget {
            return Ok(Trial::default());
        }
        let server = ScriptedServer::start(script, self.profile.clone(), self.clock).await;
        let server = server.map_err(|cause| Error::unstartable(&cause))?;
        let process = self.start(server.port)?;
        self.runs.set(self.runs.get() + 1);
        let (exit, watched_until) = loop {
            sleep(POLL).await;
            let (exit, now, attempts) = (process.status(), self.clock.elapsed(), server.attempts());
            starting.take_if(|_| !attempts.is_empty());
            let is_endless = attempts.len() > RetryRule::MOST_ATTEMPTS as usize;
            if exit.is_some() || is_endless || now >= self.budget || is_enough(&attempts, now) {
                break (exit, now);
            }
        };
        drop(starting);
        if exit.is_some() {
            // The server needs a moment to notice the connections that the command's end has closed.
            sleep(POLL).await;
        }
        let (attempts, refusal) = (server.attempts().clone(), server.refusal());
        let output = spawn_blocking(move || process.last_output()).await.unwrap_or_default();
        Ok(Trial { attempts, exit, watched_until, output, refusal })
    }

    fn start(&self, port: u16) -> Result<Process> {
        let root = format!("http://127.0.0.1:{port}");
        let url = format!("{root}/v1");
        let mut command = Command::new(&self.command[0]);
        command.args(self.command[1..].iter().map(|argument| argument.replace("{url}", &url)));
        command
            .envs(V1_VARIABLES.map(|name| (name, &url)))
            .envs(ROOT_VARIABLES.map(|name| (name, &root)));
        command.envs(KEY_VARIABLES.map(|name| (name, "not-needed")));
        for name in ["NO_PROXY", "no_proxy"] {
            let others = env::var(name).map(|hosts| hosts + ",").unwrap_or_default();
            command.env(name, others + "127.0.0.1");
        }
        Process::start(command, self.secrets.clone()).map_err(|cause| {
            Error::input(format!("cannot start `{}`: {cause}", self.program())).help(
                "put the program on the PATH, or give its path; each argument after -- is one word",
            )
        })
    }
}
