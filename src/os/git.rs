//! Asks git which commit a folder is at.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use tokio::process::Command;

const PATIENCE: Duration = Duration::from_secs(2);

/// Returns the commit's hash, with `-dirty` after it if tracked files have changed. Returns `None`
/// outside a repository, or without git.
pub async fn commit_of(folder: &Path) -> Option<String> {
    let mut git = Command::new("git");
    git.arg("-C").arg(folder).args(["--no-optional-locks", "-c", "core.fsmonitor=false"]);
    git.args(["describe", "--always", "--dirty", "--abbrev=64", "--exclude=*"]);
    let asking = git.stdin(Stdio::null()).kill_on_drop(true).output();
    let output = tokio::time::timeout(PATIENCE, asking).await.ok()?.ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
