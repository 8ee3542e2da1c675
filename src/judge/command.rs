//! Runs the user's command as a judge. Each answer gets a process, which reads JSON on standard
//! input and gives its verdict as an exit code.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::{env, fs, io};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

use crate::config::JudgeSettings;
use crate::error::{Error, Result};
use crate::input::written;
use crate::os;
use crate::secrets::{self, Secrets};

const KEPT_OUTPUT: u64 = 64 << 10;
const LARGEST_SCRIPT: u64 = 1 << 20;

pub struct Judge {
    pub settings: JudgeSettings,
    program: PathBuf,
    secrets: Secrets,
}

/// `said` is the judge's last line of standard error. It may quote the answer, so it is not stored.
pub enum JudgeRuling {
    Passed,
    Failed {
        said: String,
    },
    /// The judge gave no verdict.
    Broke {
        how: String,
        said: String,
    },
}

/// Kills the judge's process group when dropped. The id is cleared once the judge has been reaped,
/// because another process may then get it.
struct Group(Option<u32>);

impl Judge {
    /// Looks the program up before the run, so that no load is sent if it is missing.
    pub fn find(settings: &JudgeSettings) -> Result<Self> {
        let name = &settings.command[0];
        let folders = match name.contains('/') {
            true => vec![settings.directory.clone()],
            false => env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect(),
        };
        let can_run = |path: &PathBuf| {
            path.metadata()
                .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
        };
        let found = folders.iter().map(|folder| folder.join(name)).find(can_run);
        let program = found.and_then(|path| std::path::absolute(path).ok()).ok_or_else(|| {
            Error::input(format!("there is no program `{}` to run", settings.masked_command()[0]))
                .help("put it on the PATH, or make it executable and give its path from the workload's folder")
        })?;
        let secrets = secrets::of_child(&settings.command);
        Ok(Self { settings: settings.clone(), program, secrets })
    }

    pub async fn rule_on(&self, case: &[u8]) -> JudgeRuling {
        let broke = |how| JudgeRuling::Broke { how, said: String::new() };
        match tokio::time::timeout(self.settings.timeout, self.run(case)).await {
            Ok(Ok(ruling)) => ruling,
            Ok(Err(cause)) => broke(format!("it could not be run: {cause}")),
            Err(_) => broke(format!("it took longer than {}", written(self.settings.timeout))),
        }
    }

    async fn run(&self, case: &[u8]) -> io::Result<JudgeRuling> {
        let mut child = Command::new(&self.program)
            .args(&self.settings.command[1..])
            .current_dir(&self.settings.directory)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()?;
        let mut group = Group(child.id());
        let (input, errors) = (child.stdin.take(), child.stderr.take());
        // A judge need not read all of its input.
        let feed = async { input?.write_all(case).await.ok() };
        let (_, said) = tokio::join!(feed, last_line(errors));
        let status = child.wait().await?;
        group.0 = None;
        let said = self.secrets.quote(&said);
        Ok(match status.code() {
            Some(0) => JudgeRuling::Passed,
            Some(1) => JudgeRuling::Failed { said },
            _ => JudgeRuling::Broke { how: format!("it ended with {status}"), said },
        })
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.0.into_iter().for_each(os::kill_group);
    }
}

async fn last_line(output: Option<impl AsyncRead + Unpin>) -> String {
    let (Some(mut output), mut kept) = (output, Vec::new()) else { return String::new() };
    let _ = (&mut output).take(KEPT_OUTPUT).read_to_end(&mut kept).await;
    let rest = tokio::io::copy(&mut output, &mut tokio::io::sink()).await;
    let text = String::from_utf8_lossy(&kept);
    // The last line of truncated output is skipped, because it may end in half a secret.
    let mut whole = text.trim_end().lines().rev().skip(rest.is_ok_and(|rest| rest > 0).into());
    whole.next().unwrap_or_default().to_owned()
}

/// Reads the judge's script, which is the first file that the command names by a relative path.
pub fn script(settings: &JudgeSettings) -> Option<Vec<u8>> {
    let named = settings.command.iter().filter(|argument| Path::new(argument).is_relative());
    let path =
        named.map(|argument| settings.directory.join(argument)).find(|path| path.is_file())?;
    let is_small = path.metadata().is_ok_and(|file| file.len() <= LARGEST_SCRIPT);
    if is_small { fs::read(path).ok() } else { None }
}
