//! AMD GPUs, from the files of the kernel's amdgpu driver.

use std::fs;
use std::path::{Path, PathBuf};

use super::driver::{Driver, Gauge, MIB};
use crate::os::LocalServer;
use crate::record::GpuInfo;

const AMD: &str = "0x1002";

pub struct Amd {
    sysfs: PathBuf,
    /// Holds each card's folder, in the order of their PCI addresses.
    cards: Vec<PathBuf>,
}

impl Amd {
    /// Returns `None` if the machine has no such GPU. `sysfs` is where the kernel's files are.
    pub fn open(sysfs: &Path) -> Option<(Self, Vec<GpuInfo>)> {
        let devices = folders(&sysfs.join("class/drm"))
            .filter_map(|card| card.join("device").canonicalize().ok());
        let is_gpu = |device: &PathBuf| {
            text(&device.join("vendor")).is_ok_and(|vendor| vendor == AMD)
                && device.join("mem_info_vram_total").exists()
        };
        // A card stands there once as `card0` and once as `renderD128`.
        let mut cards: Vec<_> = devices.filter(is_gpu).collect();
        cards.sort();
        cards.dedup();
        let describe = |(index, card): (u32, &PathBuf)| {
            let name = text(&card.join("product_name")).ok().filter(|name| !name.is_empty());
            GpuInfo {
                index,
                name: name.unwrap_or_else(|| {
                    format!("AMD GPU {}", text(&card.join("device")).unwrap_or_default())
                }),
                uuid: text(&card.join("unique_id")).ok(),
                total_memory_mib: number(&card.join("mem_info_vram_total"))
                    .ok()
                    .map(|bytes| bytes / MIB),
            }
        };
        let infos: Vec<_> = (0..).zip(&cards).map(describe).collect();
        (!cards.is_empty()).then(|| (Self { sysfs: sysfs.to_owned(), cards }, infos))
    }
}

impl Driver for Amd {
    fn version(&self) -> Result<String, String> {
        let version = text(&self.sysfs.join("module/amdgpu/version"));
        version.map_err(|_| "the kernel's own amdgpu has no version of its own".to_owned())
    }

    fn holds(&self, _: u32, _: &LocalServer) -> bool {
        false
    }

    fn read(&self, index: u32, gauge: Gauge, _: &LocalServer) -> Result<f64, String> {
        let card = &self.cards[index as usize];
        // The sensors count millionths of a watt and of a joule.
        let sensor = |name: &str| {
            let found =
                folders(&card.join("hwmon")).find_map(|sensors| number(&sensors.join(name)).ok());
            found
                .map(|millionths| millionths / 1e6)
                .ok_or(format!("this AMD GPU has no sensor {name}"))
        };
        match gauge {
            Gauge::Memory => Ok(number(&card.join("mem_info_vram_used"))? / MIB),
            Gauge::ServerMemory => Err("an AMD GPU's memory is not read by process".to_owned()),
            Gauge::Utilisation => number(&card.join("gpu_busy_percent")),
            Gauge::Power => sensor("power1_average").or_else(|_| sensor("power1_input")),
            Gauge::Energy => sensor("energy1_input"),
        }
    }
}

fn folders(within: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(within).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn text(file: &Path) -> Result<String, String> {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    fs::read_to_string(file)
        .map(|text| text.trim().to_owned())
        .map_err(|cause| format!("amdgpu's {name} cannot be read: {cause}"))
}

fn number(file: &Path) -> Result<f64, String> {
    text(file)?
        .parse::<u64>()
        .map(|value| value as f64)
        .map_err(|_| "amdgpu gave no number".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amd_cards_are_read_in_our_units_and_a_missing_sensor_is_unknown() {
        let sysfs = tempfile::tempdir().unwrap();
        assert!(Amd::open(sysfs.path()).is_none());
        let files = [
            ("card0/device/vendor", "0x8086"),
            ("card1/device/vendor", AMD),
            ("card1/device/product_name", "AMD Instinct MI210"),
            ("card1/device/mem_info_vram_total", "68719476736"),
            ("card1/device/mem_info_vram_used", "1073741824"),
            ("card1/device/gpu_busy_percent", "87"),
            ("card1/device/hwmon/hwmon3/power1_input", "212000000"),
        ];
        for (name, content) in files {
            let path = sysfs.path().join("class/drm").join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{content}\n")).unwrap();
        }
        let (amd, infos) = Amd::open(sysfs.path()).unwrap();
        let described: Vec<_> =
            infos.iter().map(|gpu| (gpu.name.as_str(), gpu.total_memory_mib)).collect();
        assert_eq!(described, [("AMD Instinct MI210", Some(65_536.0))]);
        let read = |gauge| amd.read(0, gauge, &LocalServer::default());
        assert_eq!(
            [Gauge::Memory, Gauge::Utilisation, Gauge::Power].map(read),
            [Ok(1024.0), Ok(87.0), Ok(212.0)]
        );
        assert!(read(Gauge::Energy).unwrap_err().contains("energy1_input"));
    }
}
