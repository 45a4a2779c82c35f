//! Reads the segments of a send request.

use alloc::vec::Vec;

use tagwire_core::rings::Generation;

use super::ring::{double_word, word};
use super::violation::Violation::BadRequest;
use super::violation::{Checked, require};

pub(super) const WRITE: u8 = 0x08;
pub(super) const SEND: u8 = 0x0a;
pub(super) const SEND_IMMEDIATE: u8 = 0x0b;
pub(super) const READ: u8 = 0x10;

/// A range of registered memory.
#[derive(Clone, Copy, Default)]
pub(super) struct Extent {
    pub address: u64,
    pub len: u32,
    pub key: u32,
}

impl Extent {
    pub fn from_data_segment(segment: &[u8]) -> Self {
        let len = word(segment, 0);
        Self {
            len: if len == 0 { 1 << 31 } else { len },
            key: word(segment, 4),
            address: double_word(segment, 8),
        }
    }
}

pub(super) struct Request {
    pub opcode: u8,
    pub signalled: bool,
    pub immediate: u32,
    pub remote: Extent,
    /// The inline bytes; once a send has left, all of its bytes.
    pub bytes: Vec<u8>,
    pub extents: Vec<Extent>,
    /// How its completion names it.
    pub name: u32,
}

impl Request {
    /// `entry` is cut to the size that the ring gave, which is at least one unit.
    pub fn parse(generation: Generation, opcode: u8, entry: &[u8], name: u32) -> Checked<Self> {
        let (flags, is_hermon) = (word(entry, 8), generation == Generation::Hermon);
        let signalled = match (is_hermon, flags & !0b10) {
            (true, 0) | (false, 0b0001) => false,
            (true, 0b1100) | (false, 0b1001) => true,
            _ => return Err(BadRequest("has flags that do not go together")),
        };
        let mut request = Self {
            opcode,
            signalled,
            immediate: word(entry, 12),
            remote: Extent::default(),
            bytes: Vec::new(),
            extents: Vec::new(),
            name,
        };
        let start = match opcode {
            SEND | SEND_IMMEDIATE => 16,
            READ | WRITE => {
                let has_address = entry.len() >= 32 && word(entry, 28) == 0;
                require(has_address, BadRequest("lacks its remote address"))?;
                let has_bytes = is_hermon || entry.len() > 32;
                require(
                    has_bytes,
                    BadRequest("moves no bytes, which only Hermon can"),
                )?;
                request.remote.address = double_word(entry, 16);
                request.remote.key = word(entry, 24);
                32
            }
            _ => return Err(BadRequest("has an opcode that the model lacks")),
        };
        if start < entry.len() && word(entry, start) >> 31 == 1 {
            require(opcode != READ, BadRequest("reads into inline data"))?;
            request.bytes = inline_bytes(entry, start, is_hermon)?;
        } else {
            for segment in entry[start..].chunks(16) {
                let is_data = word(segment, 0) >> 31 == 0;
                require(is_data, BadRequest("mixes inline and data segments"))?;
                request.extents.push(Extent::from_data_segment(segment));
            }
        }
        Ok(request)
    }

    pub fn len(&self) -> u64 {
        match self.extents.is_empty() {
            true => self.bytes.len() as u64,
            false => self.extents.iter().map(|it| u64::from(it.len)).sum(),
        }
    }
}

fn inline_bytes(entry: &[u8], mut at: usize, is_hermon: bool) -> Checked<Vec<u8>> {
    let mut bytes = Vec::new();
    loop {
        let count = word(entry, at);
        require(
            count >> 31 == 1,
            BadRequest("mixes inline and data segments"),
        )?;
        let end = at + 4 + (count & 0x7fff_ffff) as usize;
        require(
            end <= entry.len(),
            BadRequest("has inline data beyond its size"),
        )?;
        let crosses = is_hermon && at / 64 != (end - 1) / 64;
        require(
            !crosses,
            BadRequest("has an inline segment that crosses 64 bytes"),
        )?;
        bytes.extend_from_slice(&entry[at + 4..end]);
        at = end.next_multiple_of(16);
        if at == entry.len() {
            return Ok(bytes);
        }
        require(is_hermon, BadRequest("is longer than its inline segment"))?;
    }
}
