//! What is done to the server between repeats: making it cold, and letting it drain.

use std::time::Duration;

use super::Host;
use super::destinations::{Connected, by_server};
use super::target::{Site, Target};
use crate::api::Requests;
use crate::backend::{NOT_RESTARTED, Server};

use crate::console;
use crate::error::{Error, Result};
use crate::os::unique_id;
use crate::record::{ColdMethod, Recorder, RunEvent};
use crate::telemetry::scrape;
use crate::terms::{Prompt, Warning, WarningCode};
use crate::units::{self, micros};

const DRAIN_POLL: Duration = Duration::from_millis(250);

/// Makes the server as cold as it allows. No inference is sent afterwards, since that would warm it
/// again.
pub async fn make_cold(
    host: &mut Host,
    target: &Target,
    recorder: &Recorder,
    is_sharded: bool,
) -> Result<ColdMethod> {
    if let Site::Simulated(simulated) = &target.site {
        simulated.caches.take();
        let (method, startup_us) = (ColdMethod::Restart, Some(micros(simulated.profile.load_time)));
        recorder.event(RunEvent::MadeCold { method, startup_us, why: None });
        return Ok(method);
    }
    let mut all = Vec::new();
    for models in by_server(target.connected()) {
        all.push(make_one_cold(host, models, is_sharded).await?);
    }
    // The report names the least that was achieved on any server, and the longest start.
    let startup_us = all.iter().filter_map(|&(_, startup, _)| startup.map(micros)).max();
    let least = all.into_iter().max_by_key(|&(method, ..)| method as u8);
    let (method, _, why) = least.unwrap_or((ColdMethod::CacheBypassed, None, None));
    recorder.event(RunEvent::MadeCold { method, startup_us, why });
    Ok(method)
}

/// Takes the models of one server. Returns what was done, how long the server then took to be ready,
/// and why nothing colder was done.
async fn make_one_cold(
    host: &Host,
    models: &[Connected],
    is_sharded: bool,
) -> Result<(ColdMethod, Option<Duration>, Option<String>)> {
    let Connected { server, settings, .. } = &models[0];
    let mut startup = None;
    let (method, why) = if is_sharded {
        (ColdMethod::CacheBypassed, Some("shards leave the server as it is".to_owned()))
    } else if settings.server.is_started_by_us() {
        startup = Some(host.restart(settings, &server.endpoint).await?);
        (ColdMethod::Restart, None)
    } else {
        let mut done = Ok(ColdMethod::CacheBypassed);
        for Connected { server, .. } in models {
            let own = (server.kind.backend().make_cold)(server).await;
            done = done.and(own);
        }
        match done {
            Ok(ColdMethod::Unload) => (ColdMethod::Unload, None),
            Ok(method) => (method, Some(NOT_RESTARTED.to_owned())),
            Err(why) => (ColdMethod::CacheBypassed, Some(why)),
        }
    };
    if matches!(method, ColdMethod::Restart | ColdMethod::Unload) {
        // A router reports no load time with a call, so the load is timed here.
        let loading = server.load_model(settings.server.startup_timeout).await.map_err(|why| {
            Error::failed(format!("the server did not load its model again: {why}"))
                .help("look at the server's log, or run with --cold 0")
        })?;
        startup = startup.into_iter().chain(loading).reduce(Duration::saturating_add);
    }
    Ok((method, startup, why))
}

/// Waits until the server has finished the calls that we hung up on. If it does not, returns a
/// warning for the next repeat.
pub async fn drain(target: &Target, patience: Duration) -> Option<Warning> {
    target.server()?;
    console::progress(format_args!(
        "Letting the server finish abandoned work, for up to {}",
        units::time(patience)
    ));
    wait_until_idle(target, patience).await
}

/// Does what `drain` does, without saying so.
pub async fn wait_until_idle(target: &Target, patience: Duration) -> Option<Warning> {
    let mut last_refusal = None;
    let idle = async {
        for Connected { server, settings, .. } in target.connected() {
            let probes = server.probes(settings.prompts.endpoint, &target.job.workload.sampling);
            until_idle(server, &probes, patience, &mut last_refusal).await?;
        }
        Ok::<_, String>(())
    };
    let state = match tokio::time::timeout(patience, idle).await {
        Ok(death) => format!("was not working ({})", death.err()?),
        Err(_) => format!("was still busy {}", units::time(patience)),
    };
    let probe =
        last_refusal.map(|words| format!("; our last probe got {words}")).unwrap_or_default();
    let words = format!(
        "the server {state} after the repeat before one of these, which may have inherited its work{probe}"
    );
    Some(Warning::new(WarningCode::NotDrained, words))
}

/// Fails with the sign of death if the server has died, because waiting longer would not help.
async fn until_idle(
    server: &Server,
    requests: &Requests,
    patience: Duration,
    last_refusal: &mut Option<String>,
) -> Result<(), String> {
    // Two idle readings in a row are needed, because vLLM's gauges can show no work between two
    // steps.
    let mut idle_readings = 0;
    while idle_readings < 2 {
        let reading = scrape(server).await.ok();
        let Some((waiting, running)) =
            reading.and_then(|reading| reading.waiting.zip(reading.running))
        else {
            // Without gauges, send a probe. The server answers it only once the queue before it is
            // gone.

            let body = requests.body(&Prompt::from_user(&unique_id()));
            *last_refusal = match server.endpoint.post(requests.route, &body, patience * 2).await {
                Ok(reply) if (200..300).contains(&reply.status) => return Ok(()),
                // An error does not show that the server is idle, because it can come at once
                // however long the queue is.
                Ok(reply) => Some(server.endpoint.complaint(&reply)),
                Err(failure) => Some(failure.words),
            };
            server.sign_of_death().await.map_or(Ok(()), Err)?;
            tokio::time::sleep(DRAIN_POLL).await;
            continue;
        };
        idle_readings = if waiting + running > 0.0 { 0 } else { idle_readings + 1 };
        tokio::time::sleep(DRAIN_POLL).await;
    }
    Ok(())
}
