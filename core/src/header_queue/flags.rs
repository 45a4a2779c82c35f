//! The receive header flags (RHF), which the card writes last, at the end of each entry.

use crate::mmio::Field;

/// The flags of one entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flags(pub u64);

impl Flags {
    /// The packet's length in dwords, header and CRC included.
    pub const LENGTH: Field = Field::bits(11, 0);
    /// How the card received it.
    pub const KIND: Field = Field::bits(14, 12);
    /// Whether the payload lies in an eager buffer.
    pub const USES_EAGER: Field = Field::bit(15);
    /// Which eager buffer.
    pub const EAGER_INDEX: Field = Field::bits(26, 16);
    /// Counts entries from 1 to 13, over and over.
    pub const SEQUENCE: Field = Field::bits(31, 28);
    /// Where in the eager buffer, in blocks.
    pub const EAGER_OFFSET: Field = Field::bits(43, 32);
    /// Where in the entry the header starts, in dwords.
    pub const HEADER_OFFSET: Field = Field::bits(52, 44);
    /// Every error.
    pub const ERRORS: Field = Field::bits(63, 53);
    /// The error that, on an eager packet, means that no buffer was free.
    pub const TID_ERROR: Field = Field::bit(59);
    /// The [`KIND`](Self::KIND) of a packet that is meant for the eager buffers.
    pub const EAGER: usize = 1;

    #[inline(always)]
    pub(super) fn get(self, field: Field) -> usize {
        field.get(self.0) as usize
    }
}
