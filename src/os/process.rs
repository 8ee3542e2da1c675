//! A server or a client that stormgauge starts, and that cannot outlive it.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};

use crate::secrets::Secrets;

/// This script leads the server's process group, and ends the group when its standard input closes.
/// The kernel closes that however stormgauge ends, `kill -9` included. Until the guard is reaped,
/// the group's id cannot be reused by other processes.
const GUARD: &str = "trap '' TERM HUP INT; read _; kill -s TERM 0; sleep 3; kill -s KILL 0";
/// The guard is stopped along with its group. So this script stands outside the group, and lets it
/// go on when its own standard input closes.
const RESUMER: &str = "trap '' TERM HUP INT; read _; kill -s CONT -- -$0";
const GRACE: Duration = Duration::from_secs(10);
const KEPT_OUTPUT: usize = 16 << 10;
const SHOWN_LINES: usize = 8;

pub struct Process {
    guard: Child,
    /// It is started before the group is first stopped.
    resumer: OnceLock<Mutex<Child>>,
    server: Mutex<Child>,
    /// The tail of the server's output. It is never saved, because servers log their keys.
    output: Arc<Mutex<VecDeque<u8>>>,
    secrets: Secrets,
}

pub struct Stopped<'a>(&'a Process);

impl Drop for Stopped<'_> {
    fn drop(&mut self) {
        self.0.signal(Signal::CONT);
    }
}

/// Starts a shell in a process group of its own. Its standard input stays open while we live.
fn watcher(arguments: &[&str]) -> io::Result<Child> {
    let mut shell = Command::new("/bin/sh");
    shell.args(arguments).process_group(0);
    shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Process {
    pub fn start(mut command: Command, secrets: Secrets) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;

        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);

        let mut guard = watcher(&["-c", GUARD])?;
        let group = Pid::from_child(&guard).as_raw_nonzero().get();
        let server = command.process_group(group).spawn().inspect_err(|_| {
            let _ = guard.kill().and_then(|()| guard.wait());
        })?;
        let output = Arc::default();
        keep_tail(reader, Arc::clone(&output));
        Ok(Self { guard, resumer: OnceLock::new(), server: Mutex::new(server), output, secrets })
    }

    /// Freezes all of the server's processes until the result is dropped, or stormgauge ends.
    pub fn stop(&self) -> io::Result<Stopped<'_>> {
        if self.resumer.get().is_none() {
            let resumer = watcher(&["-c", RESUMER, &self.guard.id().to_string()])?;
            self.resumer.get_or_init(|| Mutex::new(resumer));
        }
        self.signal(Signal::STOP);
        Ok(Stopped(self))
    }

    /// Ends all of the processes at once, as a crash would.
    pub fn kill(&self) {
        self.signal(Signal::KILL);
    }

    fn signal(&self, signal: Signal) {
        let _ = kill_process_group(Pid::from_child(&self.guard), signal);
    }

    /// Returns how the process ended, or `None` while it runs.
    pub fn status(&self) -> Option<ExitStatus> {
        lock(&self.server).try_wait().ok()?
    }

    /// Describes how the server's process ended, or returns `None` while it runs.
    pub fn exit(&self) -> Option<String> {
        self.status().map(|status| format!("its process ended ({status})"))
    }

    /// Returns the server's last lines of output, indented to follow a message.
    pub fn last_output(&self) -> String {
        // Give the reader thread time to collect the last output of a process that has just ended.
        thread::sleep(Duration::from_millis(50));
        let mut output = lock(&self.output);
        let first_line_is_cut = output.len() >= KEPT_OUTPUT;
        let text = String::from_utf8_lossy(output.make_contiguous());
        let whole_lines = text.lines().skip(first_line_is_cut.into());
        let lines: Vec<&str> = whole_lines.filter(|line| !line.trim().is_empty()).collect();
        let shown = &lines[lines.len().saturating_sub(SHOWN_LINES)..];
        shown.iter().map(|line| format!("\n  | {}", self.secrets.quote(line))).collect()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let group = Pid::from_child(&self.guard);
        // The resumer goes first, because the group's id is free once the guard is reaped.
        if let Some(mut resumer) = self.resumer.get().map(lock) {
            let _ = resumer.kill().and_then(|()| resumer.wait());
        }
        self.signal(Signal::TERM);
        wait_for(GRACE, || self.exit().is_some());
        self.kill();
        let _ = self.guard.wait();
        // Workers hold the port and the GPU's memory until they are gone.
        wait_for(Duration::from_secs(2), || {
            self.exit().is_some() && test_kill_process_group(group).is_err()
        });
    }
}

/// Kills the process group that our child `leader` leads. The child must not have been reaped yet,
/// or its id could belong to another process.
pub fn kill_group(leader: u32) {
    let _ = Pid::from_raw(leader as i32).map(|group| kill_process_group(group, Signal::KILL));
}

fn wait_for(patience: Duration, done: impl Fn() -> bool) {
    let started = Instant::now();
    while !done() && started.elapsed() < patience {
        thread::sleep(Duration::from_millis(10));
    }
}

fn keep_tail(mut reader: io::PipeReader, tail: Arc<Mutex<VecDeque<u8>>>) {
    thread::spawn(move || {
        let mut buffer = [0; 8192];
        while let Ok(read @ 1..) = reader.read(&mut buffer) {
            let mut tail = lock(&tail);
            tail.extend(&buffer[..read]);
            let excess = tail.len().saturating_sub(KEPT_OUTPUT);
            tail.drain(..excess);
        }
    });
}
