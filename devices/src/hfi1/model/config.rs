//! The shape of a modelled card, and the faults to inject.

use tagwire_core::Result;
use tagwire_core::settings::{Kind, Setting, Settings, parse_number};

/// The settings of this module.
pub static SETTINGS: &[&Setting] = &[&MODEL];

/// Describes the model.
pub static MODEL: Setting = Setting {
    name: "TAGWIRE_HFI1_MODEL",
    kind: Kind::Text(
        "name=number pairs: loss, corrupt, halt, freeze or flap (once in that many packets), seed, \
         node (1-12286), units (1-4), fabrics (1-4), contexts (0-160), credits (32-1024), entries (32-16352, in \
         32s), entry (64 or 128), buffers (8-2048, in 8s), buffer (4096-262144, a power of two), \
         mtu (2048-10240), chip (7-9), and tail, packed, remap or unforgiving (0 or 1)",
    ),
    default: "",
    help: "The sizes of the hfi1-model card, and the faults that it injects.",
};

/// The value of [`MODEL`]. A rate of 0 means never.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// One packet in this many vanishes on the wire.
    pub loss: u64,
    /// One packet in this many arrives with a bad CRC.
    pub corrupt: u64,
    /// One packet in this many halts the send context.
    pub halt: u64,
    /// One packet in this many freezes the card.
    pub freeze: u64,
    /// One packet in this many takes the link down for a while.
    pub flap: u64,
    /// Decides which packets those are.
    pub seed: u64,
    /// Processes that name the same node have the same cards. With 0, each has its own.
    pub node: u32,
    /// The number of cards.
    pub units: u64,
    /// The number of subnets that they are dealt among.
    pub fabrics: u64,
    /// The user contexts of each.
    pub contexts: u64,
    /// The blocks in a send ring.
    pub credits: usize,
    /// The entries in a header queue.
    pub entries: usize,
    /// The bytes in each.
    pub entry: usize,
    /// The eager buffers of a context.
    pub buffers: usize,
    /// The bytes in each.
    pub buffer: usize,
    /// The longest payload.
    pub mtu: usize,
    /// The generation of the chip: 7 is the first, and later ones are only said to be such.
    pub chip: u8,
    /// Whether the card writes its tail to memory, in place of sequence numbers.
    pub tail: bool,
    /// Whether payloads share eager buffers.
    pub packed: bool,
    /// Whether the lanes change while the link is down.
    pub remap: bool,
    /// Whether a context that broke a rule stays halted, so that a reset cannot hide the fault.
    pub unforgiving: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            loss: 0,
            corrupt: 0,
            halt: 0,
            freeze: 0,
            flap: 0,
            seed: 0,
            node: 0,
            units: 1,
            fabrics: 1,
            contexts: 160,
            credits: 1000,
            entries: 2048,
            entry: 128,
            buffers: 32,
            buffer: 256 << 10,
            mtu: 10240,
            chip: 7,
            tail: false,
            packed: true,
            remap: false,
            unforgiving: false,
        }
    }
}

impl Config {
    /// Reads and checks it.
    pub fn read(settings: &Settings) -> Result<Self> {
        let mut config = Self::default();
        for item in settings.list(&MODEL) {
            config.set(item).ok_or_else(|| MODEL.reject(item))?;
        }
        Ok(config)
    }

    fn set(&mut self, item: &str) -> Option<()> {
        let (name, value) = item.split_once('=')?;
        let number = parse_number(value)?;
        let size = number as usize;
        match (name, number) {
            ("loss", _) => self.loss = number,
            ("corrupt", _) => self.corrupt = number,
            ("halt", _) => self.halt = number,
            ("freeze", _) => self.freeze = number,
            ("flap", _) => self.flap = number,
            ("seed", _) => self.seed = number,
            ("node", 1..=12286) => self.node = number as u32,
            ("units", 1..=4) => self.units = number,
            ("fabrics", 1..=4) => self.fabrics = number,
            ("contexts", 0..=160) => self.contexts = number,
            ("credits", 32..=1024) => self.credits = size,
            ("entries", 32..=16352) if size.is_multiple_of(32) => self.entries = size,
            ("entry", 64 | 128) => self.entry = size,
            ("buffers", 8..=2048) if size.is_multiple_of(8) => self.buffers = size,
            ("buffer", 4096..=262144) if size.is_power_of_two() => self.buffer = size,
            ("mtu", 2048..=10240) => self.mtu = size,
            ("chip", 7..=9) => self.chip = number as u8,
            ("tail", 0 | 1) => self.tail = number == 1,
            ("packed", 0 | 1) => self.packed = number == 1,
            ("remap", 0 | 1) => self.remap = number == 1,
            ("unforgiving", 0 | 1) => self.unforgiving = number == 1,
            _ => return None,
        }
        Some(())
    }
}
