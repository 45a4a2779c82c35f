//! What a packet's first block holds: the control word (PBC) and the 9B header.
//!
//! The card leaves 32 bytes of the header to software, and we fill them with the start of the
//! datagram, so a short one is a single block and needs no eager buffer.

use core::mem::offset_of;

use tagwire_core::header_queue::{CRC, HEADER};
use tagwire_core::mmio::Field;
use zerocopy::byteorder::{big_endian as be, little_endian as le};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned, transmute, transmute_ref};

/// The bytes of a datagram that the header can hold.
pub const INLINE: usize = 32;

/// The per-buffer control word, which the card reads and does not send.
pub mod pbc {
    use super::Field;

    /// Dwords in the ring: this word, the header and the payload.
    pub const LENGTH: Field = Field::bits(11, 0);
    /// The virtual lane.
    pub const LANE: Field = Field::bits(15, 12);
    /// Asks for the ring's credits to be returned once the packet has left.
    pub const RETURN_CREDITS: Field = Field::bit(25);
    /// The fifth bit of the service channel.
    pub const CHANNEL_HIGH: Field = Field::bit(30);
}

/// The local route header.
pub mod lrh {
    use super::Field;

    /// In the first word: the low bits of the service channel.
    pub const CHANNEL: Field = Field::bits(15, 12);
    /// In the first word: the low bits of the service level.
    pub const LEVEL: Field = Field::bits(7, 4);
    /// In the first word: a transport header follows.
    pub const NEXT_IS_BTH: u64 = 2;
    /// Dwords on the wire: the header, the payload and the CRC.
    pub const LENGTH: Field = Field::bits(11, 0);
}

/// The base transport header.
pub mod bth {
    use super::Field;

    /// In the first word, above the partition key.
    pub const OPCODE: Field = Field::bits(31, 24);
    /// In the second word: the value that marks a packet for a user context.
    pub const QUEUE_PAIR: Field = Field::bits(23, 16);
    /// In the second word: the destination among those who share a context. The card ignores it.
    pub const SUBCONTEXT: Field = Field::bits(10, 8);
    /// In the second word: the destination context.
    pub const CONTEXT: Field = Field::bits(7, 0);
    /// Our opcode. User contexts may send 0xC0 and above, and PSM2 keeps those below 0xE0.
    pub const TAGWIRE: u64 = 0xf7;
}

/// The first word of the header that is particular to Omni-Path. An eager packet has no use for
/// its low 20 bits, which are therefore ours.
pub mod kdeth {
    use super::Field;

    /// The version, which is 1.
    pub const VERSION: Field = Field::bits(31, 30);
    /// The sender's context.
    pub const SOURCE: Field = Field::bits(7, 0);
    /// How many bytes of the datagram lie in the header.
    pub const INLINE: Field = Field::bits(13, 8);
    /// How many bytes pad the payload to whole dwords.
    pub const PADDING: Field = Field::bits(15, 14);
    /// The sender's subcontext.
    pub const SUBCONTEXT: Field = Field::bits(18, 16);
}

/// The 9B header of a packet to a user context.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    /// Channel, level and next header.
    pub link: be::U16,
    /// The LID of the receiver.
    pub destination: be::U16,
    /// The [length](lrh::LENGTH).
    pub length: be::U16,
    /// The LID of the sender.
    pub source: be::U16,
    /// Opcode and partition key.
    pub operation: be::U32,
    /// Queue pair and context.
    pub target: be::U32,
    /// The first inline bytes, in place of a sequence number that the card does not read.
    pub sequence: [u8; 4],
    /// See [`kdeth`].
    pub kdeth: le::U32,
    /// The job key that the kernel gave the context.
    pub job_key: le::U16,
    /// The card fills it in.
    pub crc: le::U16,
    /// The other inline bytes.
    pub software: [u8; INLINE - 4],
}

/// How a port carries our service level. The fabric's manager may change it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    /// The port's LID.
    pub lid: u16,
    /// The service level.
    pub level: u8,
    /// The service channel of that level.
    pub channel: u8,
    /// The virtual lane of that channel.
    pub lane: u8,
    /// The longest payload on that lane.
    pub mtu: usize,
}

/// What stays the same for the life of a context.
#[derive(Clone, Copy, Debug)]
pub struct Identity {
    /// The number of its unit.
    pub unit: u32,
    /// The subnet prefix of its port.
    pub subnet: u64,
    /// Its number on the unit.
    pub context: u8,
    /// The value that marks packets for user contexts.
    pub queue_pair: u8,
    /// The kernel's key for this user.
    pub job_key: u16,
    /// The partition that it joined.
    pub partition_key: u16,
}

/// The words of a first block that hold more than inline bytes.
const SHARED_WORDS: usize = 5;

/// Those, with everything filled in that all of a context's packets share.
#[derive(Clone, Copy)]
pub(super) struct Template([u64; SHARED_WORDS]);

impl Template {
    pub(super) fn new(identity: &Identity, subcontext: u8, path: &Path) -> Self {
        let channel = u64::from(path.channel);
        let link = lrh::CHANNEL.put(channel) | lrh::LEVEL.put(path.level.into()) | lrh::NEXT_IS_BTH;
        let operation = bth::OPCODE.put(bth::TAGWIRE) as u32 | u32::from(identity.partition_key);
        let kdeth = kdeth::VERSION.put(1)
            | kdeth::SOURCE.put(identity.context.into())
            | kdeth::SUBCONTEXT.put(subcontext.into());
        let control = pbc::LANE.put(path.lane.into()) | pbc::CHANNEL_HIGH.put(channel >> 4);
        let header = Header {
            link: (link as u16).into(),
            source: path.lid.into(),
            operation: operation.into(),
            target: (bth::QUEUE_PAIR.put(identity.queue_pair.into()) as u32).into(),
            kdeth: (kdeth as u32).into(),
            job_key: identity.job_key.into(),
            ..transmute!([0u8; HEADER])
        };
        let block: [u64; 8] = transmute!(FirstBlock(control.into(), header));
        Self(core::array::from_fn(|at| block[at]))
    }

    /// The first block of a packet with `payload` bytes after it.
    #[inline(always)]
    pub(super) fn block(
        &self,
        to: Party,
        inline: &Inline,
        payload: usize,
        return_credits: bool,
    ) -> [u64; 8] {
        let padded = payload.next_multiple_of(4);
        let dwords = |extra: usize| ((HEADER + padded + extra) / 4) as u64;
        let lengths =
            kdeth::INLINE.put(inline.len as u64) | kdeth::PADDING.put((padded - payload) as u64);
        let target =
            bth::CONTEXT.put(to.place.context.into()) | bth::SUBCONTEXT.put(to.subcontext.into());
        let control = pbc::LENGTH.put(dwords(size_of::<u64>()))
            | pbc::RETURN_CREDITS.put(return_credits.into());
        let Split(sequence, first_software, [a, b, c]) = transmute!(inline.bytes);

        // Whole words stay in registers, where a `Header` would be put together field by field.
        let mut words = self.0;
        words[0] |= control.to_le();
        let mut set = |offset: usize, bytes: u32| {
            words[1 + offset / 8] |= (u64::from(bytes) << (offset % 8 * 8)).to_le();
        };
        let length = lrh::LENGTH.put(dwords(CRC)) as u16;
        set(
            offset_of!(Header, destination),
            to.place.lid.swap_bytes().into(),
        );
        set(offset_of!(Header, length), length.swap_bytes().into());
        set(offset_of!(Header, target), (target as u32).swap_bytes());
        set(offset_of!(Header, sequence), sequence.get());
        set(offset_of!(Header, kdeth), lengths as u32);
        set(offset_of!(Header, software), first_software.get());
        [words[0], words[1], words[2], words[3], words[4], a, b, c]
    }
}

/// The inline bytes: two halves of words that they share with other fields, and three whole ones.
#[derive(FromBytes)]
#[repr(C)]
struct Split(le::U32, le::U32, [u64; 3]);

#[derive(IntoBytes)]
#[repr(C)]
struct FirstBlock(le::U64, Header);

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Scattered([u8; 4], [u8; INLINE - 4]);

/// A context somewhere on the fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The LID of its port.
    pub lid: u16,
    /// Its number there.
    pub context: u8,
}

/// One of the endpoints at a place. The only one of a context that is not shared is subcontext 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Party {
    pub place: Place,
    pub subcontext: u8,
}

/// The bytes of a datagram that travel in the header.
#[derive(Default)]
pub struct Inline {
    bytes: [u8; INLINE],
    len: usize,
}

impl Inline {
    /// For a packet that carries no datagram: [`parse`] turns this length down.
    pub(super) const VOID: Self = Self {
        bytes: [0; INLINE],
        len: INLINE + 1,
    };

    /// Appends `part` if all of it fits.
    #[inline(always)]
    pub(super) fn push(&mut self, part: &[u8]) -> bool {
        let Some(place) = self.bytes.get_mut(self.len..self.len + part.len()) else {
            return false;
        };
        // Two overlapping moves of a fixed size cost less than a call.
        match part.len() {
            16.. => copy_ends::<16>(part, place),
            8.. => copy_ends::<8>(part, place),
            0 => {}
            _ => place.copy_from_slice(part),
        }
        self.len += part.len();
        true
    }

    /// The bytes.
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

#[inline(always)]
fn copy_ends<const N: usize>(from: &[u8], to: &mut [u8]) {
    let last = from.len() - N;
    to[..N].copy_from_slice(&from[..N]);
    to[last..][..N].copy_from_slice(&from[last..]);
}

/// The sender of a packet, and its datagram in two pieces, unless the packet is not one of ours.
#[inline(always)]
pub fn parse<'a>(header: &[u8; HEADER], payload: &'a [u8]) -> Option<(Place, Inline, &'a [u8])> {
    let header: &Header = transmute_ref!(header);
    let word = u64::from(header.kdeth.get());
    let inline = Inline {
        bytes: transmute!(Scattered(header.sequence, header.software)),
        len: kdeth::INLINE.get(word) as usize,
    };
    if bth::OPCODE.get(header.operation.get().into()) != bth::TAGWIRE || inline.len > INLINE {
        return None;
    }
    let len = payload
        .len()
        .checked_sub(kdeth::PADDING.get(word) as usize)?;
    let from = Place {
        lid: header.source.get(),
        context: kdeth::SOURCE.get(word) as u8,
    };
    Some((from, inline, &payload[..len]))
}

/// The subcontexts that one of our packets comes from and goes to.
#[inline(always)]
pub(super) fn subcontexts(header: &[u8; HEADER]) -> (u8, u8) {
    let header: &Header = transmute_ref!(header);
    (
        kdeth::SUBCONTEXT.get(header.kdeth.get().into()) as u8,
        bth::SUBCONTEXT.get(header.target.get().into()) as u8,
    )
}
