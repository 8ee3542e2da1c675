//! A stand-in for `libnvidia-ml.so.1`, with two GPUs whose readings are known.
//!
//! `$STAND_IN_SERVER` is the process id that holds GPU memory. `$STAND_IN_MEMORY_ERROR` is an NVML
//! error code for the second GPU's memory query. `$STAND_IN_STRANGER` is the MiB in use on that GPU.

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicU64, Ordering};

const MIB: u64 = 1 << 20;
const SUCCESS: u32 = 0;
const INSUFFICIENT_SIZE: u32 = 7;

#[repr(C)]
pub struct Memory {
    version: u32,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

#[repr(C)]
pub struct Process {
    pid: u32,
    used: u64,
    instances: [u32; 2],
}

fn setting(name: &str) -> Option<u32> {
    std::env::var(name).ok()?.parse().ok()
}

fn put<T>(place: &mut T, value: T) -> u32 {
    *place = value;
    SUCCESS
}

unsafe fn put_text(buffer: *mut c_char, text: &CStr) -> u32 {
    // SAFETY: NVML's callers pass at least 80 bytes, and every text here is shorter.
    unsafe { buffer.copy_from(text.as_ptr(), text.count_bytes() + 1) };
    SUCCESS
}

#[unsafe(export_name = "nvmlInit_v2")]
extern "C" fn init() -> u32 {
    SUCCESS
}

#[unsafe(export_name = "nvmlShutdown")]
extern "C" fn shutdown() -> u32 {
    SUCCESS
}

#[unsafe(export_name = "nvmlSystemGetDriverVersion")]
unsafe extern "C" fn driver(buffer: *mut c_char, _: u32) -> u32 {
    unsafe { put_text(buffer, c"580.1") }
}

#[unsafe(export_name = "nvmlDeviceGetCount_v2")]
extern "C" fn count(count: &mut u32) -> u32 {
    put(count, 2)
}

/// Uses the GPU's index plus one as its handle.
#[unsafe(export_name = "nvmlDeviceGetHandleByIndex_v2")]
extern "C" fn handle(index: u32, gpu: &mut u64) -> u32 {
    put(gpu, u64::from(index) + 1)
}

#[unsafe(export_name = "nvmlDeviceGetName")]
unsafe extern "C" fn name(_: u64, buffer: *mut c_char, _: u32) -> u32 {
    unsafe { put_text(buffer, c"Stand-in") }
}

/// Reports 1,000 MiB used on the first GPU and 2,000 MiB on the second. The first GPU spikes to
/// 9,000 MiB once, in the run's third sample.
#[unsafe(export_name = "nvmlDeviceGetMemoryInfo_v2")]
extern "C" fn memory(gpu: u64, memory: &mut Memory) -> u32 {
    static QUERIES: AtomicU64 = AtomicU64::new(0);
    if let Some(error) = setting("STAND_IN_MEMORY_ERROR").filter(|_| gpu == 2) {
        return error;
    }
    let spikes = gpu == 1 && QUERIES.fetch_add(1, Ordering::Relaxed) == 3;
    let stranger = setting("STAND_IN_STRANGER").filter(|_| gpu == 2).map(u64::from);
    let used = if spikes { 9000 } else { stranger.unwrap_or(1000 * gpu) } * MIB;
    let (total, reserved) = (80_000 * MIB, 480 * MIB);
    put(memory, Memory { version: 2, total, reserved, free: total - reserved - used, used })
}

#[unsafe(export_name = "nvmlDeviceGetUtilizationRates")]
extern "C" fn utilisation(gpu: u64, rates: &mut [u32; 2]) -> u32 {
    put(rates, [40 * gpu as u32, 5])
}

#[unsafe(export_name = "nvmlDeviceGetPowerUsage")]
extern "C" fn power(_: u64, milliwatts: &mut u32) -> u32 {
    put(milliwatts, 150_000)
}

/// Counts millijoules at the same 150 W, from a large start as a real counter does.
#[unsafe(export_name = "nvmlDeviceGetTotalEnergyConsumption")]
extern "C" fn energy(_: u64, millijoules: &mut u64) -> u32 {
    static START: std::sync::LazyLock<std::time::Instant> =
        std::sync::LazyLock::new(std::time::Instant::now);
    put(millijoules, 9_000_000_000 + START.elapsed().as_millis() as u64 * 150)
}

/// Reports 700 MiB for the server on the first GPU, and 200 MiB for another process on each GPU.
#[unsafe(export_name = "nvmlDeviceGetComputeRunningProcesses_v3")]
extern "C" fn compute(gpu: u64, count: &mut u32, list: Option<&mut [Process; 2]>) -> u32 {
    *count = if gpu == 1 { 2 } else { 1 };
    let Some(list) = list else { return INSUFFICIENT_SIZE };
    let process = |pid, mib| Process { pid, used: mib * MIB, instances: [u32::MAX; 2] };
    put(list, [process(u32::MAX, 200), process(setting("STAND_IN_SERVER").unwrap_or(0), 700)])
}

/// Repeats the compute list, because NVML lists a Vulkan server in both with the same memory.
#[unsafe(export_name = "nvmlDeviceGetGraphicsRunningProcesses_v3")]
extern "C" fn graphics(gpu: u64, count: &mut u32, list: Option<&mut [Process; 2]>) -> u32 {
    compute(gpu, count, list)
}
