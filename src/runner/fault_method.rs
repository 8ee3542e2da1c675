//! Decides how each of a workload's faults is caused on a real server, and refuses one that cannot be.

use std::time::Duration;

use super::Host;
use super::destinations::{Connected, each_server};

use crate::config::{Fault, FaultKind, Workload};
use crate::error::{Error, Result};

use crate::record::FaultMethod;

/// A stopped process is taken for the server if the server then stays silent for this long.
const SILENCE: Duration = Duration::from_millis(500);

/// Checks that each of the workload's faults can be caused. Returns whether the process of
/// `server.command` is the server itself, and not a client such as `docker run`.
pub async fn prepare(host: &Host, all: &[Connected], workload: &Workload) -> Result<bool> {
    let Connected { server, settings, .. } = &all[0];
    let has = |kinds: &[FaultKind]| workload.faults.iter().any(|fault| kinds.contains(&fault.kind));
    let refuse =
        |words: String, cure: &str| Error::input(words).at(workload.origin("fault")).help(cure);
    let process = host.process(settings);
    if has(&[FaultKind::Restart]) && process.is_none() {
        return Err(refuse(
            "a `restart` needs `server.command`, as stormgauge ends only a server that it started"
                .into(),
            r#"add the command that starts the server, or use kind = "down" for as long as a restart takes"#,
        ));
    }
    let mut owns_process = false;
    if let Some(process) =
        process.filter(|_| has(&[FaultKind::Restart, FaultKind::Stall, FaultKind::Slow]))
    {
        let _stopped = process.stop().map_err(|cause| Error::unstartable(&cause))?;
        owns_process = server.endpoint.get_within("/v1/models", SILENCE).await.is_err();
    }
    let on_connections =
        |fault: &&Fault| method(fault.kind, owns_process) == FaultMethod::Connections;
    if let Some(fault) =
        workload.faults.iter().find(on_connections).filter(|_| workload.server.via.is_some())
    {
        return Err(refuse(
            format!(
                "the `{}` would strike in front of the `via` proxy, and so not test it",
                fault.kind
            ),
            "put `stormgauge serve --upstream URL --faults FILE` between the proxy and the server",
        ));
    }
    let pool = each_server(all).filter(|one| one.destination.place < workload.pool_size());
    for Connected { server, pin, .. } in pool.filter(|_| has(&[FaultKind::CacheLoss])) {
        (server.kind.backend().lose_cache)(server, pin).await.map_err(|why| {
            let words = format!("a `cache_loss` cannot be caused on this server: {why}");
            refuse(words, r#"change that, or use kind = "restart", which loses the cache too"#)
        })?;
    }
    Ok(owns_process)
}

pub fn method(kind: FaultKind, owns_process: bool) -> FaultMethod {
    match kind {
        FaultKind::Restart => FaultMethod::Process,
        FaultKind::Stall | FaultKind::Slow if owns_process => FaultMethod::Process,
        FaultKind::CacheLoss => FaultMethod::Route,
        _ => FaultMethod::Connections,
    }
}
