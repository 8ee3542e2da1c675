//! What is done to the server between repeats: making it cold, and letting it drain.

use std::time::Duration;

use super::target::Target;
use super::{Host, unique_id};
use crate::console;
use crate::error::Result;
use crate::prompts::Prompt;
use crate::record::{ColdMethod, Recorder, RunEvent, Warning};
use crate::server::Requests;
use crate::telemetry::scrape;
use crate::units::{self, micros};
use crate::workload::Kind;

const DRAIN_POLL: Duration = Duration::from_millis(250);

/// Does the coldest thing that this server allows. No inference follows it.
pub async fn make_cold(
    host: &mut Host,
    target: &Target,
    recorder: &Recorder,
) -> Result<ColdMethod> {
    let (server, workload) = (&target.server, &target.job.workload);
    let not_restarted = "a restart needs server.command";
    let mut startup_us = None;
    let (method, why) = match server.kind {
        _ if workload.server.is_started_by_us() => {
            startup_us = Some(micros(host.restart(workload, &server.endpoint).await?));
            (ColdMethod::Restart, None)
        }
        Kind::Ollama => match server.unload_model().await {
            Ok(()) => (ColdMethod::Unload, None),
            Err(why) => (ColdMethod::CacheBypassed, Some(why)),
        },
        Kind::Vllm => match server.empty_prompt_cache().await {
            Ok(()) => (ColdMethod::CacheEmptied, Some(not_restarted.to_owned())),
            Err(why) => (ColdMethod::CacheBypassed, Some(format!("{why}; {not_restarted}"))),
        },
        // Erasing llama.cpp's slots is not enough: its cache in RAM gives the prompts back.
        Kind::LlamaCpp | Kind::OpenAi => {
            (ColdMethod::CacheBypassed, Some(not_restarted.to_owned()))
        }
    };
    recorder.event(RunEvent::MadeCold { method, startup_us, why });
    Ok(method)
}

/// Waits until the server is rid of calls that we hung up on, which it may well still be working
/// through. Otherwise the next repeat would inherit this one's backlog.
pub async fn drain(target: &Target, patience: Duration, recorder: &Recorder) {
    console::progress("Letting the server finish abandoned work");
    if tokio::time::timeout(patience, until_idle(target, patience)).await.is_err() {
        let words = format!(
            "the server was still busy {} after a repeat, so the next one may have inherited its work",
            units::time(patience)
        );
        recorder.event(RunEvent::Warning(Warning::new("not_drained", words)));
    }
}

async fn until_idle(target: &Target, patience: Duration) {
    let server = &target.server;
    // Twice in a row, because vLLM's gauges can show none between two steps.
    let mut idle_readings = 0;
    while idle_readings < 2 {
        let reading = scrape(server).await.ok();
        let Some((waiting, running)) =
            reading.and_then(|reading| reading.waiting.zip(reading.running))
        else {
            // With no gauges, a call of our own is answered once the queue before it is gone.
            let requests = Requests::smallest(server, &target.job.workload.sampling);
            let body = requests.body(&Prompt::from_user(&unique_id()), "");
            let _ = server.endpoint.post(requests.route, &body, patience * 2).await;
            return;
        };
        idle_readings = if waiting + running > 0.0 { 0 } else { idle_readings + 1 };
        tokio::time::sleep(DRAIN_POLL).await;
    }
}
