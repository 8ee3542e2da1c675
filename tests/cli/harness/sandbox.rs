//! Runs the binary in a folder of its own, and reads what it leaves there.

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use serde_json::Value;
use tempfile::TempDir;

use super::{assert_says, wait_until};

pub struct Sandbox {
    folder: TempDir,
    env: Vec<(String, String)>,
    /// Shell commands to run before the binary starts, such as a `ulimit`.
    pub prelude: &'static str,
}

/// A running process. It is killed on drop, so that a failed test leaves nothing running.
pub struct Running {
    child: Child,
    output: [File; 2],
}

pub struct Ran {
    /// The exit code, or `None` if a signal killed the process.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Sandbox {
    pub fn new() -> Self {
        // The scripted servers hold hundreds of connections.
        rlimit::increase_nofile_limit(u64::MAX).unwrap();
        Self { folder: TempDir::new().unwrap(), env: Vec::new(), prelude: "" }
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.to_owned(), value.to_owned()));
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    /// Writes `w.toml` with the server's `url`, the built-in prompts and then `settings`.
    pub fn workload(&self, url: &str, settings: &str) {
        self.write("w.toml", format!("server.url = '{url}'\nprompts.builtin = true\n{settings}\n"));
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }

    pub fn lines(&self, name: &str) -> Vec<Value> {
        self.read(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Returns the concatenated text of every file under `name`.
    pub fn everything_in(&self, name: &str) -> String {
        fn gather(path: &Path) -> String {
            match fs::read_dir(path) {
                Ok(entries) => entries.map(|entry| gather(&entry.unwrap().path())).collect(),
                Err(_) => fs::read_to_string(path).unwrap(),
            }
        }
        gather(&self.path(name))
    }

    /// Starts the binary. The shell splits `arguments`, with globbing turned off.
    pub fn spawn(&self, arguments: &str) -> Running {
        self.start(&format!("set -f\n{}\nexec \"$0\" {arguments}", self.prelude))
    }

    /// Runs a script, which must succeed, and returns what it printed.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        self.start(&format!("set -e\n{script}")).expect(0).stdout
    }

    /// Starts a shell script, in which `$0` is the path of the binary.
    pub fn start(&self, script: &str) -> Running {
        let output = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let child = Command::new("sh")
            .args(["-c", script, env!("CARGO_BIN_EXE_stormgauge")])
            .current_dir(self.folder.path())
            .env("XDG_CACHE_HOME", self.path("cache"))
            .envs(self.env.iter().cloned())
            .stdin(Stdio::null())
            .stdout(output[0].try_clone().unwrap())
            .stderr(output[1].try_clone().unwrap())
            .spawn()
            .unwrap();
        Running { child, output }
    }

    /// Runs the binary to completion, and asserts that it exits with `code`.
    #[track_caller]
    pub fn expect(&self, code: i32, arguments: &str) -> Ran {
        self.spawn(arguments).expect(code)
    }

    /// Runs the binary, asserts that it succeeds, and returns `run/summary.json`.
    #[track_caller]
    pub fn summary_of(&self, arguments: &str) -> Value {
        self.expect(0, arguments);
        self.json("run/summary.json")
    }

    #[track_caller]
    pub fn report(&self, folder: &str) -> Value {
        self.expect(0, &format!("report {folder} --format json")).json()
    }
}

impl Running {
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn stderr_so_far(&self) -> String {
        text_so_far(&self.output[1])
    }

    /// Waits for something that this process must do. If it ends first, the test fails at once.
    #[track_caller]
    pub fn wait_until(&self, what: &str, mut is_so: impl FnMut() -> bool) {
        // NOWAIT leaves the exit status for `wait`.
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        wait_until(what, || {
            let end = waitid(WaitId::Pid(Pid::from_child(&self.child)), options).unwrap();
            let is_done = is_so();
            assert!(
                is_done || end.is_none(),
                "waited until {what}, but the process ended: {end:?}"
            );
            is_done
        });
    }

    pub fn wait(mut self) -> Ran {
        wait_until("stormgauge ends", || self.child.try_wait().unwrap().is_some());
        let [stdout, stderr] = self.output.each_mut().map(|file| {
            let mut text = String::new();
            file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
            text
        });
        Ran { code: self.child.wait().unwrap().code(), stdout, stderr }
    }

    #[track_caller]
    pub fn expect(self, code: i32) -> Ran {
        let ran = self.wait();
        assert_eq!(ran.code, Some(code), "\n{}\n{}", ran.stdout, ran.stderr);
        ran
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        show_if_failing(&self.output[1]);
    }
}

fn text_so_far(log: &File) -> String {
    // The child process shares this file's offset, so the read must not move it.
    let mut bytes = vec![0; log.metadata().unwrap().len() as usize];
    log.read_exact_at(&mut bytes, 0).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Prints the end of a process's standard error if the test is failing, because it often says why.
pub fn show_if_failing(log: &File) {
    if std::thread::panicking() {
        let text = text_so_far(log);
        let lines: Vec<_> = text.lines().collect();
        let last = lines[lines.len().saturating_sub(20)..].join("\n");
        eprintln!("The standard error of a process of this test ended with:\n{last}");
    }
}

impl Ran {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    #[track_caller]
    pub fn prints(&self, phrases: &[&str]) -> &Self {
        assert_says(&self.stdout, phrases);
        self
    }

    #[track_caller]
    pub fn complains(&self, phrases: &[&str]) -> &Self {
        assert_says(&self.stderr, phrases);
        self
    }
}
