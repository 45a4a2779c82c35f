//! How each generation writes completions, and raises their event.

use tagwire_core::Result;
use tagwire_core::mmio::fence;
use tagwire_core::rings::{CompletionMemory, Generation};

use super::Design;
use super::ring::{RecordMemory, Ring};
use super::violation::Violation::*;
use super::violation::{Checked, require};

const FIRST_NUMBER: u32 = 0x8c;
/// What the model puts where a card has a code of its maker's.
const VENDOR_CODE: u8 = 0x4d;

pub(super) enum Ending {
    Sent { opcode: u8 },
    Received { len: u32, immediate: Option<u32> },
    Failed { is_send: bool, syndrome: u8 },
}

pub(super) struct CompletionQueue {
    generation: Generation,
    pub number: u32,
    pub ring: Ring,
    pub consumed_record: RecordMemory,
    pub arm_record: RecordMemory,
    /// How many entries Tavor's doorbells have freed.
    freed: u32,
    produced: u32,
    armed: bool,
    events: u32,
    /// An event that the kernel has not passed on.
    pub event_waits: bool,
}

impl CompletionQueue {
    /// A queue that is made after `earlier` others.
    pub fn new(design: Design, earlier: usize, entries: u32) -> Result<(Self, CompletionMemory)> {
        let queue = Self {
            generation: design.generation,
            number: FIRST_NUMBER + earlier as u32,
            ring: Ring::new(
                (entries + 1).next_power_of_two(),
                design.completion_stride,
                0,
            )?,
            consumed_record: RecordMemory::new()?,
            arm_record: RecordMemory::new()?,
            freed: 0,
            produced: 0,
            armed: false,
            events: 0,
            event_waits: false,
        };
        let has_records = design.generation != Generation::Tavor;
        let record = |it: &RecordMemory| has_records.then(|| it.for_driver()).transpose();
        let memory = CompletionMemory {
            number: queue.number,
            slots: queue.ring.for_driver()?,
            consumed: record(&queue.consumed_record)?,
            arm: record(&queue.arm_record)?,
        };
        Ok((queue, memory))
    }

    fn unconsumed(&self) -> u32 {
        match self.generation {
            Generation::Tavor => self.produced.wrapping_sub(self.freed),
            Generation::Arbel => self.produced.wrapping_sub(self.consumed_record.read(0)),
            Generation::Hermon => {
                self.produced.wrapping_sub(self.consumed_record.read(0)) & 0xff_ffff
            }
        }
    }

    fn raise(&mut self) {
        (self.armed, self.event_waits) = (false, true);
        self.events += 1;
    }

    /// Completes the request of `pair` that goes by `name`.
    pub fn push(&mut self, pair: u32, name: u32, ending: Ending) -> Checked {
        require(
            self.unconsumed() < self.ring.count - 1,
            Overrun("completion queue"),
        )?;
        let start = self.ring.offset(self.produced) + self.ring.stride - 32;
        let owner = self.ring.memory.at::<u8>(start + 31);
        let owner = owner.ok_or(Overrun("completion queue"))?;
        // What a driver may not rely on is filled with something other than zeros.
        let mut entry = [0xa5; 32];
        entry[1..4].copy_from_slice(&pair.to_be_bytes()[1..]);
        entry[24..28].copy_from_slice(&name.to_be_bytes());
        if self.generation == Generation::Hermon {
            describe_for_hermon(&mut entry, ending);
            entry[31] |= (self.ring.lap(self.produced) as u8) << 7;
        } else {
            let is_ours = owner.read() & 0x80 != 0;
            require(
                is_ours,
                BadDoorbell("freed a completion that was not handed back"),
            )?;
            describe_for_infinihost(&mut entry, ending);
        }
        let copied = self.ring.memory.copy_in(start, &entry[..31]);
        debug_assert!(copied);
        fence::to_device();
        owner.write(entry[31]);
        self.produced = self.produced.wrapping_add(1);
        if self.armed {
            self.raise();
        }
        Ok(())
    }

    pub fn doorbell(&mut self, [first, second]: [u32; 2]) -> Checked {
        let (sequence, command) = (first >> 28, first >> 24 & 0xf);
        let record = [0, 1].map(|index| self.arm_record.read(index));
        let (is_recorded, unseen) = match (self.generation, command) {
            (Generation::Tavor, 1) => {
                require(
                    second < self.unconsumed(),
                    BadDoorbell("frees too many completions"),
                )?;
                self.freed = self.freed.wrapping_add(second + 1);
                return Ok(());
            }
            (Generation::Tavor, 2) => (second == u32::MAX, self.unconsumed()),
            (Generation::Arbel, 2) => (
                record == [second, self.number << 8 | 0x40 | sequence << 3 | 2],
                self.produced.wrapping_sub(second),
            ),
            (Generation::Hermon, 2) => (
                record[0] == first & 0xff00_0000 | second,
                self.produced.wrapping_sub(second) & 0xff_ffff,
            ),
            _ => return Err(BadDoorbell("has a command that the model lacks")),
        };
        require(is_recorded, BadDoorbell("disagrees with its record"))?;
        let expected = if self.generation == Generation::Tavor {
            0
        } else {
            (self.events + 1) % 4
        };
        require(
            sequence == expected,
            BadDoorbell("arms with the wrong sequence number"),
        )?;
        self.armed = true;
        if unseen > 0 {
            self.raise();
        }
        Ok(())
    }
}

fn describe_for_hermon(entry: &mut [u8; 32], ending: Ending) {
    entry[31] = match ending {
        Ending::Sent { opcode } => 0x40 | opcode,
        Ending::Received { len, immediate } => {
            entry[4..8].copy_from_slice(&immediate.unwrap_or(0).to_be_bytes());
            entry[20..24].copy_from_slice(&len.to_be_bytes());
            if immediate.is_some() { 2 } else { 1 }
        }
        Ending::Failed { is_send, syndrome } => {
            (entry[26], entry[27]) = (VENDOR_CODE, syndrome);
            if is_send { 0x5e } else { 0x1e }
        }
    };
}

fn describe_for_infinihost(entry: &mut [u8; 32], ending: Ending) {
    entry[31] = 0;
    (entry[28], entry[29]) = match ending {
        Ending::Sent { opcode } => (opcode, 0x80),
        Ending::Received { len, immediate } => {
            entry[16..20].copy_from_slice(&immediate.unwrap_or(0).to_be_bytes());
            entry[20..24].copy_from_slice(&len.to_be_bytes());
            // The opcode is that of the last packet, which is the only one of a short message.
            let packet = if len <= 2048 { 4 } else { 2 };
            (packet + u8::from(immediate.is_some()), 0)
        }
        Ending::Failed { is_send, syndrome } => {
            entry[16..20].copy_from_slice(&[syndrome, VENDOR_CODE, 0, 0]);
            (0xfe | u8::from(is_send), 0)
        }
    };
}
