//! The `[quality]` table: what every answer is checked for.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::server::command;
use crate::input::shape::*;
use crate::input::{settings, written};
use crate::quality::Expect;
use crate::secrets;

settings! {
    #[derive(Clone)]
    pub struct QualitySettings, fn read(node) {
        /// For prompts that have no `expect` of their own
        pub expect: Option<Arc<Expect>> = Expect::shape().map(Arc::new);
        /// Reads a case as JSON, and exits 0 to pass it or 1 to fail it
        let judge = command();
        /// Where the judge runs
        let judge_directory = path(), default node.section("judge").origin.base.join(".");
        /// For each answer; default 30s
        let judge_timeout = duration(), default Duration::from_secs(30);
        /// Answers judged at once; default 4
        let judge_workers = whole(1..=256), default 4;
    }
    derived {
        pub judge: Option<JudgeSettings> = judge.map(|command| JudgeSettings {
            command,
            directory: judge_directory,
            timeout: judge_timeout,
            workers: judge_workers,
        });
    }
}

/// This type has no `Debug`, because the command can hold credentials.
#[derive(Clone)]
pub struct JudgeSettings {
    pub command: Vec<String>,
    pub directory: PathBuf,
    pub timeout: Duration,
    pub workers: u64,
}

impl QualitySettings {
    pub fn resolved(&self) -> Value {
        let judge = self.judge.as_ref();
        json!({
            "expect": self.expect.as_ref().map(|expect| &expect.written),
            "judge": judge.map(JudgeSettings::masked_command),
            "judge_directory": judge.map(|judge| judge.directory.to_string_lossy()),
            "judge_timeout": judge.map(|judge| written(judge.timeout)),
            "judge_workers": judge.map(|judge| judge.workers),
        })
    }
}

impl JudgeSettings {
    pub fn masked_command(&self) -> Vec<String> {
        let found = secrets::in_command(&self.command);
        self.command.iter().map(|argument| secrets::without(argument, &found)).collect()
    }
}
