//! Samples the GPUs, and the servers' metrics and loaded models, for as long as one repeat runs.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::sync::mpsc::Sender;

use super::Host;
use super::destinations::{Connected, by_server};
use super::event_loop::Aside;
use super::model_watch::ModelWatch;
use super::pass::Pass;
use super::target::Target;
use crate::backend::Server;
use crate::error::{Error, Result};
use crate::os::LocalServer;
use crate::record::{GpuInfo, Reading, Record, Recorder, RunEvent, Sample};
use crate::telemetry::{Gpus, scrape};
use crate::terms::{Gauges, Repeat};
use crate::units::micros;

const GPU_INTERVAL: Duration = Duration::from_millis(100);
/// Even a tiny model takes several times as long to load.
const MODELS_INTERVAL: Duration = Duration::from_millis(25);
/// The last scrape is given up after this time, because llama.cpp answers one only between batches.
const LAST_SCRAPE_PATIENCE: Duration = Duration::from_secs(2);

/// Dropping it stops the sampling.
pub struct Samplers {
    log: Log,
    /// The servers are asked from a thread of its own, because vLLM's metrics take a millisecond to
    /// parse.
    aside: Option<Aside>,
    scraped: Vec<Sampled>,
    watched: Vec<(Sampled, Arc<Mutex<ModelWatch>>)>,
    /// The GPU thread ends when this is dropped. It is never joined, as a driver can hang.
    _gpu_lifeline: mpsc::Sender<()>,
}

/// One server.
#[derive(Clone)]
struct Sampled {
    /// This is `None` if there is only one.
    replica: Option<usize>,
    /// Holds each model that the server is asked for, with its name in the records.
    models: Arc<[(Arc<Server>, Option<String>)]>,
}

#[derive(Clone)]
struct Log {
    recorder: Recorder,
    repeat: Repeat,
    clock: Instant,
    gateway: Sender<Gauges>,
    gpus: Arc<[GpuInfo]>,
    /// The gateway has one cap for all servers, so it steers by the fullest of these.
    kv_use_pct: Arc<Mutex<BTreeMap<Option<usize>, f64>>>,
}

impl Samplers {
    pub async fn start(
        host: &Host,
        recorder: &Recorder,
        &Pass { target, repeat, clock, schedule, .. }: &Pass<'_>,
        gateway: Sender<Gauges>,
    ) -> Result<Self> {
        let surroundings = gpus_of_all(host, target).await;
        let gpus = surroundings.iter().flat_map(|(_, gpus)| gpus.devices.clone()).collect();
        let log = Log {
            recorder: recorder.clone(),
            repeat,
            clock,
            gateway,
            gpus,
            kv_use_pct: Arc::default(),
        };
        let (_gpu_lifeline, alive) = mpsc::channel();
        let mut samplers = Self {
            log: log.clone(),
            aside: None,
            scraped: Vec::new(),
            watched: Vec::new(),
            _gpu_lifeline,
        };
        if schedule.shard.index > 0 {
            ["server_metrics", "swaps"]
                .into_iter()
                .for_each(|figure| log.unavailable(figure, "shard 0 reads them".to_owned()));
        } else {
            for models in by_server(target.connected()) {
                samplers.add_server(target, models).await?;
            }
        }
        match surroundings {
            Ok((local, gpus)) => {
                drop(thread::spawn(move || keep_reading(&gpus, &local, &log, &alive)))
            }
            Err(why) => log.unavailable("gpu", why),
        }
        Ok(samplers)
    }

    /// The first samples come before the load, so that counters and swaps have a starting point.
    async fn add_server(&mut self, target: &Target, models: &[Connected]) -> Result<()> {
        let (first, log, has_several) = (&models[0], self.log.clone(), models.len() > 1);
        let named = |one: &Connected| (one.server.clone(), target.recorded(&one.destination).1);
        let replica =
            Some(first.destination.place).filter(|_| target.job.workload.urls().len() > 1);
        let sampled = Sampled { replica, models: models.iter().map(named).collect() };
        if has_several && first.server.is_router {
            log.unavailable(
                "server_metrics",
                "asking a router for a model's metrics would load that model".to_owned(),
            );
        } else if log.scrape(&sampled).await {
            self.aside()?.spawn(keep_scraping(sampled.clone(), log.clone()));
            self.scraped.push(sampled.clone());
        }
        if has_several {
            let watch = Arc::default();
            let looked = match first.pin.is_of_serve() {
                true => Err("`stormgauge serve` does not list its loaded models".to_owned()),
                false => log.look_at_models(&sampled, &watch).await,
            };
            match looked {
                Ok(()) => {
                    self.aside()?.spawn(keep_watching(sampled.clone(), watch.clone(), log));
                    self.watched.push((sampled, watch));
                }
                Err(why) => log.unavailable("swaps", why),
            }
        }
        Ok(())
    }

    fn aside(&mut self) -> Result<&Aside> {
        let aside = self.aside.take().map_or_else(Aside::start, Ok);
        Ok(self.aside.insert(aside.map_err(|cause| Error::unstartable(&cause))?))
    }

    /// Scrapes once more, so that counters include the last calls.
    pub async fn finish(self) {
        let Self { log, aside, scraped, watched, .. } = self;
        drop(aside);
        for (Sampled { replica, .. }, watch) in watched {
            let loads = lock(&watch).finish(log.now_us());
            log.recorder.event(RunEvent::ModelLoads { repeat: log.repeat, replica, loads });
        }
        let scrapes = join_all(scraped.iter().map(|sampled| log.scrape(sampled)));
        let _ = tokio::time::timeout(LAST_SCRAPE_PATIENCE, scrapes).await;
    }
}

/// Returns the processes of all the servers, and this machine's GPUs. If any server is elsewhere,
/// these GPUs would be only a part of the whole.
async fn gpus_of_all(host: &Host, target: &Target) -> Result<(LocalServer, Gpus), String> {
    let mut found = None::<(LocalServer, Gpus)>;
    for Connected { server, .. } in target.connected() {
        let (local, gpus) = host.surroundings(server).await;
        let (local, gpus) = (local?, gpus?.naming(&target.job.workload.server.gpus)?);
        found = Some((found.map_or(local.clone(), |(earlier, _)| earlier.and(local)), gpus));
    }
    found.ok_or_else(String::new)
}

impl Log {
    fn now_us(&self) -> u64 {
        micros(self.clock.elapsed())
    }

    fn sample(&self, replica: Option<usize>, reading: Reading) {
        let mut gauges = reading.gauges(&self.gpus);
        if let Some(own) = gauges.kv_use_pct {
            let mut all = lock(&self.kv_use_pct);
            all.insert(replica, own);
            gauges.kv_use_pct = all.values().copied().reduce(f64::max);
        }
        // A reading that finds the core busy is dropped: a newer one will follow.
        let _ = self.gateway.try_send(gauges);
        let sample = Sample { repeat: self.repeat, at_us: self.now_us(), replica, reading };
        self.recorder.record(Record::Sample(sample.into()));
    }

    fn unavailable(&self, figure: &str, why: String) {
        self.recorder.event(RunEvent::Unavailable { figure: figure.to_owned(), why });
    }

    async fn scrape(&self, sampled: &Sampled) -> bool {
        let reading =
            scrape(sampled.server()).await.map_err(|why| self.unavailable("server_metrics", why));
        reading.map(|reading| self.sample(sampled.replica, Reading::Server(reading))).is_ok()
    }

    async fn look_at_models(
        &self,
        sampled: &Sampled,
        watch: &Mutex<ModelWatch>,
    ) -> Result<(), String> {
        let mut loaded = sampled.server().loaded_models().await?;
        for model in &mut loaded {
            let own = sampled.models.iter().find(|(server, _)| server.is_listed_as(&model.name));
            let own = own.and_then(|(_, name)| name.clone());
            model.name =
                own.unwrap_or_else(|| sampled.server().endpoint.secrets.quote(&model.name));
        }
        lock(watch).see(&loaded, self.now_us());
        Ok(())
    }
}

impl Sampled {
    fn server(&self) -> &Server {
        &self.models[0].0
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

async fn keep_scraping(sampled: Sampled, log: Log) {
    loop {
        tokio::time::sleep(sampled.server().kind.backend().scrape_gap).await;
        if let Ok(reading) = scrape(sampled.server()).await {
            log.sample(sampled.replica, Reading::Server(reading));
        }
    }
}

async fn keep_watching(sampled: Sampled, watch: Arc<Mutex<ModelWatch>>, log: Log) {
    loop {
        tokio::time::sleep(MODELS_INTERVAL).await;
        let _ = log.look_at_models(&sampled, &watch).await;
    }
}

fn keep_reading(gpus: &Gpus, server: &LocalServer, log: &Log, alive: &mpsc::Receiver<()>) {
    let mut told = BTreeMap::new();
    let mut due = Instant::now();
    loop {
        let mut gaps = BTreeMap::new();
        log.sample(None, Reading::Gpus(gpus.read(server, &mut gaps)));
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
