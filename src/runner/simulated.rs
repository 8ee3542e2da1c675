//! A simulated server as a run keeps it between passes.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::record::GpuInfo;
use crate::sim::{Cache, ServerProfile};
use crate::units::Time;

/// The clock and the caches last from pass to pass. Each pass finds the server idle.
pub struct Simulated {
    pub profile: ServerProfile,
    pub now: Shared<Time>,
    /// Holds the caches of each server's engines.
    pub caches: Shared<Vec<Vec<Cache>>>,
}

impl Simulated {
    pub fn new(profile: ServerProfile) -> Self {
        Self { profile, now: Shared::default(), caches: Shared::default() }
    }

    /// Each server has one GPU.
    pub fn gpus(&self, servers: usize) -> Vec<GpuInfo> {
        let (name, total_memory_mib) = ("simulated GPU", Some(self.profile.gpu_mib));
        (0..servers as u32)
            .map(|index| GpuInfo { index, name: name.to_owned(), uuid: None, total_memory_mib })
            .collect()
    }
}

/// A cell that does not tie its target to one thread, so that trials can run side by side.
#[derive(Default)]
pub struct Shared<T>(Mutex<T>);

impl<T: Default> Shared<T> {
    pub fn get(&self) -> T
    where
        T: Copy,
    {
        *self.lock()
    }

    pub fn take(&self) -> T {
        std::mem::take(&mut self.lock())
    }

    pub fn set(&self, value: T) {
        *self.lock() = value;
    }

    fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
