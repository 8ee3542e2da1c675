//! This machine's GPUs, and which of them are the server's.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use super::amd::Amd;
use super::driver::{Driver, Gauge};
use super::nvidia::Nvidia;
use crate::os::{self, LocalServer};
use crate::record::{GpuInfo, GpuReading};

/// A hung driver blocks its callers for ever, so a wait for it has a timeout.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Gpus {
    driver: Arc<dyn Driver>,
    version: Result<String, String>,
    /// All GPUs of this machine.
    pub devices: Vec<GpuInfo>,
    /// The GPUs that the user says are the server's. If there are none, they are traced.
    named: BTreeSet<u32>,
    /// The GPUs that last held each server's processes, by its port. A server that has unloaded its
    /// model is on no GPU, and keeps these.
    traced: Arc<Mutex<BTreeMap<u16, BTreeSet<u32>>>>,
}

impl Gpus {
    /// Opens NVML or else amdgpu, or returns the reason why there will be no GPU figures.
    pub async fn open() -> Result<Self, String> {
        let opening = tokio::time::timeout(PATIENCE, tokio::task::spawn_blocking(Self::load));
        opening
            .await
            .ok()
            .and_then(Result::ok)
            .unwrap_or(Err("the GPU driver did not answer".to_owned()))
    }

    fn load() -> Result<Self, String> {
        if !os::HAS_GPU_DRIVERS {
            return Err("stormgauge reads GPUs only on Linux".to_owned());
        }
        let (driver, devices): (Arc<dyn Driver>, _) = match Nvidia::open() {
            Ok((nvidia, devices)) => (Arc::new(nvidia), devices),
            Err(why) => Amd::open(Path::new("/sys"))
                .map(|(amd, devices)| (Arc::new(amd) as _, devices))
                .ok_or(why)?,
        };
        let version = driver.version();
        Ok(Self { driver, version, devices, named: BTreeSet::new(), traced: Arc::default() })
    }

    /// Takes the GPUs with these numbers for the server's. An empty list leaves them to be traced.
    pub fn naming(self, numbers: &[u64]) -> Result<Self, String> {
        let find = |&number: &u64| {
            let mut indices = self.devices.iter().map(|device| device.index);
            indices.find(|&index| u64::from(index) == number).ok_or_else(|| {
                let all: Vec<_> = self.devices.iter().map(|gpu| gpu.index.to_string()).collect();
                format!("this machine has no GPU {number}; it has {}", all.join(", "))
            })
        };
        Ok(Self { named: numbers.iter().map(find).collect::<Result<_, _>>()?, ..self })
    }

    pub fn driver(&self) -> Result<String, String> {
        self.version.clone()
    }

    /// Lists the GPUs by model and not by UUID, so that a pin holds on any machine with such cards.
    pub fn models(&self, is_listed: impl Fn(u32) -> bool) -> String {
        let mut counts = BTreeMap::<&str, u32>::new();
        let listed = self.devices.iter().filter(|device| is_listed(device.index));
        listed.for_each(|device| *counts.entry(&device.name).or_default() += 1);
        let models = counts.iter().map(|(name, count)| format!("{count} x {name}"));
        models.collect::<Vec<_>>().join(", ")
    }

    /// Returns the numbers of the server's GPUs, or `None` if they are neither named nor traced.
    pub async fn of_server(&self, server: LocalServer) -> Option<BTreeSet<u32>> {
        let gpus = self.clone();
        let tracing = tokio::task::spawn_blocking(move || gpus.trace(&server));
        tokio::time::timeout(PATIENCE, tracing).await.ok()?.ok()?
    }

    /// Says why the readings may be of other programs' GPUs, if they may.
    pub async fn doubt(&self, server: LocalServer) -> Option<String> {
        (self.devices.len() > 1 && self.of_server(server).await.is_none()).then(|| {
            format!(
                "no process on a GPU could be traced to the server, so GPU figures and a policy's \
                 `gpu_memory` cover all {} GPUs of this machine, and whatever else runs on them",
                self.devices.len()
            )
        })
    }

    fn trace(&self, server: &LocalServer) -> Option<BTreeSet<u32>> {
        if !self.named.is_empty() {
            return Some(self.named.clone());
        }
        let holds_server = |&index: &u32| self.driver.holds(index, server);
        let now: BTreeSet<_> =
            self.devices.iter().map(|gpu| gpu.index).filter(holds_server).collect();
        let mut traced = self.traced.lock().unwrap_or_else(PoisonError::into_inner);
        if !now.is_empty() {
            traced.insert(server.port, now);
        }
        traced.get(&server.port).cloned()
    }

    /// Reads the server's GPUs with blocking calls, or all if the server's are not known. The reason
    /// for each missing figure goes into `gaps`.
    pub fn read(
        &self,
        server: &LocalServer,
        gaps: &mut BTreeMap<&'static str, String>,
    ) -> Vec<GpuReading> {
        let mut read_device = |info: &GpuInfo| {
            let mut figure = |name, gauge| {
                self.driver
                    .read(info.index, gauge, server)
                    .map_err(|why| gaps.insert(name, why))
                    .ok()
            };
            GpuReading {
                index: info.index,
                memory_mib: figure("gpu_memory", Gauge::Memory),
                server_memory_mib: figure("gpu_server_memory", Gauge::ServerMemory),
                utilisation_pct: figure("gpu_utilisation", Gauge::Utilisation),
                power_w: figure("gpu_power", Gauge::Power),
                energy_j: figure("gpu_energy", Gauge::Energy),
            }
        };
        let own = self.trace(server);
        let is_own = |info: &&GpuInfo| own.as_ref().is_none_or(|own| own.contains(&info.index));
        self.devices.iter().filter(is_own).map(&mut read_device).collect()
    }
}
