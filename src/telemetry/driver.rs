//! What stormgauge asks of a maker's GPU driver. Every call may block.

use crate::os::LocalServer;

pub const MIB: f64 = (1 << 20) as f64;

/// The units are those of `GpuReading`.
#[derive(Clone, Copy)]
pub enum Gauge {
    Memory,
    ServerMemory,
    Utilisation,
    Power,
    Energy,
}

pub trait Driver: Send + Sync {
    fn version(&self) -> Result<String, String>;

    /// Tells whether one of the server's processes is known to be on this GPU.
    fn holds(&self, index: u32, server: &LocalServer) -> bool;

    fn read(&self, index: u32, gauge: Gauge, server: &LocalServer) -> Result<f64, String>;
}
