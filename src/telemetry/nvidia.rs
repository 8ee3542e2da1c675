//! NVIDIA GPUs through NVML. Any call can fail on its own, so each reading is optional.

use std::collections::BTreeMap;

use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper::{Device, Nvml};

use super::driver::{Driver, Gauge, MIB};
use crate::os::LocalServer;
use crate::record::GpuInfo;

pub struct Nvidia(Nvml);

impl Nvidia {
    pub fn open() -> Result<(Self, Vec<GpuInfo>), String> {
        let nvml = Nvml::init().map_err(|error| match error {
            NvmlError::LibloadingError(_) => {
                "no NVIDIA driver here (libnvidia-ml.so.1 is missing)".to_owned()
            }
            other => why(other),
        })?;
        // In a container, a GPU that was not passed in is counted but cannot be opened.
        let describe = |index| {
            let device = nvml.device_by_index(index).ok()?;
            Some(GpuInfo {
                index,
                name: device.name().unwrap_or_else(|_| "NVIDIA GPU".to_owned()),
                uuid: device.uuid().ok(),
                total_memory_mib: device.memory_info().ok().map(|memory| memory.total as f64 / MIB),
            })
        };
        let devices: Vec<_> = (0..nvml.device_count().map_err(why)?).filter_map(describe).collect();
        if devices.is_empty() {
            return Err("NVML finds no GPU".to_owned());
        }
        Ok((Self(nvml), devices))
    }
}

impl Driver for Nvidia {
    fn version(&self) -> Result<String, String> {
        self.0.sys_driver_version().map_err(why)
    }

    fn holds(&self, index: u32, server: &LocalServer) -> bool {
        let found = self.0.device_by_index(index).map_err(why);
        found.and_then(|gpu| server_processes(&gpu, server)).is_ok_and(|own| !own.is_empty())
    }

    fn read(&self, index: u32, gauge: Gauge, server: &LocalServer) -> Result<f64, String> {
        let gpu = self.0.device_by_index(index).map_err(why)?;
        Ok(match gauge {
            // NVML's v2 `used` leaves out what the driver reserves, as nvidia-smi does.
            Gauge::Memory => gpu.memory_info().map_err(why)?.used as f64 / MIB,
            Gauge::ServerMemory => server_memory(&gpu, server)?,
            Gauge::Utilisation => gpu.utilization_rates().map_err(why)?.gpu.into(),
            Gauge::Power => f64::from(gpu.power_usage().map_err(why)?) / 1e3,
            Gauge::Energy => gpu.total_energy_consumption().map_err(why)? as f64 / 1e3,
        })
    }
}

fn server_processes(device: &Device, server: &LocalServer) -> Result<Vec<ProcessInfo>, String> {
    let mut processes = device.running_compute_processes().map_err(why)?;
    processes.extend(device.running_graphics_processes().unwrap_or_default());
    processes.retain(|process| server.owns(process.pid));
    Ok(processes)
}

fn server_memory(device: &Device, server: &LocalServer) -> Result<f64, String> {
    // The map is keyed by process id, because a Vulkan server is in both lists with the same bytes.
    let mut ours = BTreeMap::new();
    for process in server_processes(device, server)? {
        let UsedGpuMemory::Used(bytes) = process.used_gpu_memory else {
            return Err("the driver does not report memory by process".to_owned());
        };
        ours.insert(process.pid, bytes as f64 / MIB);
    }
    ours.into_values().reduce(|a, b| a + b).ok_or_else(|| {
        "no process on the GPU could be traced to the server, as happens in containers".to_owned()
    })
}

fn why(error: NvmlError) -> String {
    match error {
        NvmlError::NotSupported => "this GPU does not support the query".to_owned(),
        NvmlError::NoPermission => "NVML denies permission for the query".to_owned(),
        NvmlError::FailedToLoadSymbol(_) => "this driver is too old for the query".to_owned(),
        other => format!("NVML: {other}"),
    }
}
