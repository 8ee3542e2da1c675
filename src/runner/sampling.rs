//! Samples the GPUs and the server's metrics for as long as one repeat runs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use tokio::sync::mpsc::Sender;
use tokio::task::JoinHandle;

use super::Host;
use crate::policy::Gauges;
use crate::record::{GpuInfo, Reading, Record, Recorder, RunEvent, Sample};
use crate::schedule::Repeat;
use crate::server::Server;
use crate::server::local::LocalServer;
use crate::telemetry::{Gpus, scrape, scrape_gap};
use crate::units::micros;

const GPU_INTERVAL: Duration = Duration::from_millis(100);
/// llama.cpp answers a scrape only between batches, and a repeat does not wait for that.
const LAST_SCRAPE_PATIENCE: Duration = Duration::from_secs(2);

/// Dropping it stops the sampling.
pub struct Samplers {
    log: Log,
    scraper: Option<(Arc<Server>, JoinHandle<()>)>,
    /// The GPU thread ends when this is dropped. It is never joined, as a driver can hang.
    _gpu_lifeline: mpsc::Sender<()>,
}

#[derive(Clone)]
struct Log {
    recorder: Recorder,
    repeat: Repeat,
    clock: Instant,
    gateway: Sender<Gauges>,
    gpus: Arc<[GpuInfo]>,
}

impl Samplers {
    pub async fn start(
        host: &Host,
        server: &Arc<Server>,
        recorder: &Recorder,
        (repeat, clock): (Repeat, Instant),
        gateway: Sender<Gauges>,
    ) -> Self {
        let surroundings = host.surroundings(server).await;
        let gpus = surroundings.1.iter().flat_map(|gpus| gpus.devices.clone()).collect();
        let log = Log { recorder: recorder.clone(), repeat, clock, gateway, gpus };
        // Before the load, so that counters have a starting point.
        let scraper = log
            .scrape(server)
            .await
            .then(|| (server.clone(), tokio::spawn(keep_scraping(server.clone(), log.clone()))));
        let (_gpu_lifeline, alive) = mpsc::channel();
        match surroundings {
            (Ok(local), Ok(gpus)) => {
                let log = log.clone();
                thread::spawn(move || keep_reading(&gpus, &local, &log, &alive));
            }
            (_, Err(why)) | (Err(why), _) => log.unavailable("gpu", why),
        }
        Self { log, scraper, _gpu_lifeline }
    }

    /// Scrapes once more, so that counters include the last calls.
    pub async fn finish(self) {
        if let Some((server, task)) = &self.scraper {
            task.abort();
            let _ = tokio::time::timeout(LAST_SCRAPE_PATIENCE, self.log.scrape(server)).await;
        }
    }
}

impl Drop for Samplers {
    fn drop(&mut self) {
        self.scraper.iter().for_each(|(_, task)| task.abort());
    }
}

impl Log {
    fn sample(&self, reading: Reading) {
        // A reading that finds the core busy is dropped: a newer one will follow.
        let _ = self.gateway.try_send(reading.gauges(&self.gpus));
        let sample = Sample { repeat: self.repeat, at_us: micros(self.clock.elapsed()), reading };
        self.recorder.record(Record::Sample(sample.into()));
    }

    fn unavailable(&self, figure: &str, why: String) {
        self.recorder.event(RunEvent::Unavailable { figure: figure.to_owned(), why });
    }

    async fn scrape(&self, server: &Server) -> bool {
        let reading = scrape(server).await.map_err(|why| self.unavailable("server_metrics", why));
        reading.map(|reading| self.sample(Reading::Server(reading))).is_ok()
    }
}

async fn keep_scraping(server: Arc<Server>, log: Log) {
    loop {
        tokio::time::sleep(scrape_gap(server.kind)).await;
        if let Ok(reading) = scrape(&server).await {
            log.sample(Reading::Server(reading));
        }
    }
}

fn keep_reading(gpus: &Gpus, server: &LocalServer, log: &Log, alive: &mpsc::Receiver<()>) {
    let mut told = BTreeMap::new();
    let mut due = Instant::now();
    loop {
        let mut gaps = BTreeMap::new();
        log.sample(Reading::Gpus(gpus.read(server, &mut gaps)));
        for (figure, why) in gaps {
            told.entry(figure).or_insert_with(|| log.unavailable(figure, why));
        }
        due = (due + GPU_INTERVAL).max(Instant::now());
        let wait = alive.recv_timeout(due.saturating_duration_since(Instant::now()));
        if wait != Err(RecvTimeoutError::Timeout) {
            return;
        }
    }
}
