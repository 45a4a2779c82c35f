//! A modelled port, and what sysfs says of it.

use alloc::format;
use alloc::string::String;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU8};

use super::Config;

const PARTITION_KEYS: [u16; 4] = [0x8001, 0x7fff, 0xffff, 0x8002];
/// Service levels from here on have no lane.
const LEVELS: u8 = 24;

/// The port of one unit.
pub struct Port {
    /// The shape of the card.
    pub config: Config,
    /// The number of the unit.
    pub unit: u16,
    /// Its LID.
    pub lid: u16,
    /// Its subnet prefix.
    pub subnet: u64,
    pub(super) is_up: AtomicBool,
    /// How often the lanes have been changed.
    pub(super) remaps: AtomicU8,
}

impl Port {
    /// The port of `unit` in the machine numbered `node`, on the fabrics numbered `site`.
    pub fn new(config: Config, site: u32, node: u32, unit: u16) -> Self {
        // Later units get lower prefixes, so that ordering by prefix shows.
        let fabric = 15 - u64::from(unit) % config.fabrics;
        Self {
            config,
            unit,
            lid: (node % 0x2fff) as u16 * 4 + unit + 1,
            subnet: 0xfe80 << 48 | u64::from(site) << 4 | fabric,
            is_up: AtomicBool::new(true),
            remaps: AtomicU8::new(0),
        }
    }

    pub(super) fn has_partition(&self, key: u16) -> bool {
        PARTITION_KEYS.contains(&key)
    }

    pub(super) fn lane(&self, channel: u8) -> Option<u8> {
        (channel < LEVELS).then(|| channel.wrapping_add(self.remaps.load(Relaxed)) % 7)
    }

    /// The contents of the file at `path` under the unit's directory in sysfs.
    pub fn attribute(&self, path: &str) -> Option<String> {
        let indexed = |table, len: u8| {
            let index = path.strip_prefix("ports/1/")?.strip_prefix(table)?;
            index.parse::<u8>().ok().filter(|index| *index < len)
        };
        let value = if let Some(index) = indexed("pkeys/", 16) {
            format!(
                "{:#06x}",
                PARTITION_KEYS.get(usize::from(index)).unwrap_or(&0)
            )
        } else if let Some(level) = indexed("sl2sc/", 32) {
            format!(
                "{}",
                if level < LEVELS {
                    LEVELS - 1 - level
                } else {
                    31
                }
            )
        } else if let Some(channel) = indexed("sc2vl/", 32) {
            format!("{}", self.lane(channel).unwrap_or(15))
        } else if let Some(lane) = indexed("vl2mtu/", 16) {
            format!("{}", if lane < 8 { self.config.mtu } else { 2048 })
        } else {
            let [a, b, c, d] = [48, 32, 16, 0].map(|shift| (self.subnet >> shift) as u16);
            match path {
                "nctxts" | "nfreectxts" => format!("{}", self.config.contexts),
                "device/numa_node" => "0".into(),
                "ports/1/phys_state" if self.is_up.load(Relaxed) => "5: LinkUp".into(),
                "ports/1/phys_state" => "2: Polling".into(),
                "ports/1/lid" => format!("{:#x}", self.lid),
                "ports/1/lid_mask_count" => "0".into(),
                "ports/1/rate" => "100 Gb/sec (4X EDR)".into(),
                "ports/1/gids/0" => {
                    format!(
                        "{a:04x}:{b:04x}:{c:04x}:{d:04x}:0011:7501:0000:{:04x}",
                        self.lid
                    )
                }
                _ => return None,
            }
        };
        Some(value + "\n")
    }
}
