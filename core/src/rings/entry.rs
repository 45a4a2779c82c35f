//! A send entry, put together before it goes into a ring.

/// Entries are measured in units of this many bytes.
pub const UNIT: usize = 16;
/// Hermon prefetches entries in chunks of this many bytes.
pub const CHUNK: usize = 64;
/// The longest entry that we build.
pub const MAX_ENTRY: usize = 256;

/// The bytes of an entry. The first eight belong to the ring, which puts ownership or links there.
#[repr(C, align(8))]
pub struct Entry {
    /// Zero beyond `len`.
    pub bytes: [u8; MAX_ENTRY],
    /// How many bytes are in use. It is no more than the ring's stride.
    pub len: usize,
    /// What the entry asks for.
    pub opcode: u8,
    /// Whether it gains from BlueFlame, because the card need fetch no data for it.
    pub self_contained: bool,
}

impl Entry {
    /// An entry of one zeroed unit.
    #[inline]
    pub fn new(opcode: u8) -> Self {
        Self {
            bytes: [0; MAX_ENTRY],
            len: UNIT,
            opcode,
            self_contained: false,
        }
    }

    /// Appends bytes, for which the caller has made sure of room.
    #[inline]
    pub fn push(&mut self, bytes: &[u8]) {
        self.bytes[self.len..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
    }

    #[inline]
    pub(super) fn units(&self) -> u32 {
        self.len.div_ceil(UNIT) as u32
    }
}
