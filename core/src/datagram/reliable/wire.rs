//! The packets of an open link.
//!
//! Positions count the bytes of a stream in 64 bits, which never wrap. Only their low 24 bits are
//! sent, but the check covers them whole, so a packet from an earlier lap is as good as forged.

use core::ops::Range;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::datagram::MIN_MTU;
use crate::hash::{GOLDEN, mix};

/// Changes with the meaning of anything in this file.
pub const TERMS: u64 = 1;
/// The position of a stream's first byte: just short of a wrap, so that every link meets one early.
pub const START: u64 = (1 << 32) - 3000;
/// The most bytes that may be unacknowledged: a quarter of what 24 bits tell apart.
pub const MAX_WINDOW: usize = 1 << 22;
/// The least window that a receiver can ask for.
pub const MIN_WINDOW: usize = 1 << 12;
/// Link numbers have 24 bits.
pub const LINK_MASK: u32 = (1 << 24) - 1;
/// The most runs of early bytes that a receiver keeps, all of which fit one status.
pub const MAX_RUNS: usize = (MIN_MTU - HEADER - size_of::<Status>()) / size_of::<Run>();
pub const HEADER: usize = size_of::<Header>();

const _: () = assert!(HEADER == 14);

/// The first byte of a packet. The manager's packets start with other values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Bytes of the stream follow.
    Data = 0x10,
    /// The same, and the sender is running out of window.
    UrgentData,
    /// A [`Status`] follows.
    Ack,
    /// The same, and it asks for an `Echo` on the same route.
    Ping,
    /// The same, and it accounts for all that arrived before the ping.
    Echo,
}

impl Kind {
    #[inline]
    pub fn of(byte: u8) -> Option<Self> {
        use Kind::*;
        let index = byte.wrapping_sub(Data as u8);
        [Data, UrgentData, Ack, Ping, Echo]
            .get(usize::from(index))
            .copied()
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(transparent)]
struct U24([u8; 3]);

impl U24 {
    #[inline]
    fn get(self) -> u32 {
        let [a, b, c] = self.0;
        u32::from_le_bytes([a, b, c, 0])
    }

    /// The position with these low bits that is closest to `near`.
    #[inline]
    fn widen(self, near: u64) -> u64 {
        let distance = (self.get().wrapping_sub(near as u32) << 8).cast_signed() >> 8;
        near.wrapping_add_signed(distance.into())
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    pub kind: u8,
    link: U24,
    position: U24,
    ack: U24,
    check: U32,
}

/// A [`Header`], as it is put together.
#[derive(IntoBytes)]
#[repr(C)]
struct Words(U64, U16, U32);

impl Header {
    /// The receiver's number for the link.
    #[inline]
    pub fn link(&self) -> u32 {
        self.link.get()
    }
}

/// Where a packet stands in the two streams of its link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// Of its first byte, or else of the next byte that its sender will send.
    pub position: u64,
    /// Its sender has every byte before this one.
    pub ack: u64,
}

/// Makes and checks the headers of one direction of a link. This keeps out whoever cannot see the
/// traffic; it is no defence against those who can.
#[derive(Clone, Copy)]
pub struct Stamp {
    key: [u64; 2],
    link: u32,
}

impl Stamp {
    pub fn new(key: [u8; 16], from_caller: bool, link: u32) -> Self {
        let [a, b]: [U64; 2] = zerocopy::transmute!(key);
        let key = [a.get(), if from_caller { b.get() } else { !b.get() }];
        Self { key, link }
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn header(&self, kind: Kind, place: Place) -> Header {
        // Made of whole words, which takes a third of the stores.
        let first = u32::from(kind as u8) | self.link << 8;
        let places = place.position & 0xff_ffff | place.ack << 24;
        zerocopy::transmute!(Words(
            (u64::from(first) | places << 32).into(),
            ((places >> 32) as u16).into(),
            self.check(kind as u8, place).into(),
        ))
    }

    /// The place of a genuine header, which lies within 8 MiB of `near`.
    #[inline]
    pub fn verify(&self, header: &Header, near: Place) -> Option<Place> {
        let place = Place {
            position: header.position.widen(near.position),
            ack: header.ack.widen(near.ack),
        };
        (header.link() == self.link && header.check == self.check(header.kind, place))
            .then_some(place)
    }

    #[inline]
    fn check(&self, kind: u8, place: Place) -> u32 {
        let both = mix(place.position ^ self.key[0], place.ack ^ self.key[1]);
        mix(both ^ u64::from(kind), GOLDEN) as u32
    }
}

/// Which ping a packet is, or answers.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct PingId {
    /// The pinging side's number for the path.
    pub path: u8,
    /// The ping's place among the packets of that path.
    pub serial: U64,
}

/// The state of a receiver. Its [`Run`]s follow, in order.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Status {
    pub window: U32,
    pub ping: PingId,
}

/// Bytes that arrived early, counted from the packet's `ack`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Run {
    start: U32,
    end: U32,
}

impl Run {
    pub fn new(ack: u64, run: &Range<u64>) -> Self {
        let [start, end] = [run.start, run.end].map(|position| ((position - ack) as u32).into());
        Self { start, end }
    }

    pub fn positions(&self, ack: u64) -> Range<u64> {
        ack + u64::from(self.start.get())..ack + u64::from(self.end.get())
    }
}

/// The private data of the handshake: what the other side needs in order to send to this one.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Offer {
    pub link: U32,
    pub window: U32,
    pub longest_packet: U32,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::golden::assert_bytes;

    const NEAR: Place = Place {
        position: START,
        ack: START,
    };

    #[test]
    fn golden_headers() {
        let position = START + 4000;
        for (kind, from_caller, sample) in [
            (Kind::Data, true, "10 070809 e80300 48f4ff 5cba0cce"),
            (Kind::UrgentData, false, "11 070809 e80300 48f4ff 39c7e2ef"),
            (Kind::Ack, true, "12 070809 e80300 48f4ff 04b267cd"),
            (Kind::Ping, false, "13 070809 e80300 48f4ff 62df7fed"),
            (Kind::Echo, true, "14 070809 e80300 48f4ff 33aaf2cb"),
        ] {
            let stamp = Stamp::new(*b"0123456789abcdef", from_caller, 0x09_0807);
            let header = stamp.header(kind, Place { position, ..NEAR });
            assert_bytes(header.as_bytes(), sample);
        }
    }

    #[test]
    fn golden_bodies() {
        let (window, path, serial) = (1.into(), 2, 3.into());
        let ping = PingId { path, serial };
        let status = Status { window, ping };
        assert_bytes(status.as_bytes(), "01000000 02 0300000000000000");
        assert_bytes(Run::new(10, &(14..15)).as_bytes(), "04000000 05000000");
        let offer = Offer {
            link: 6.into(),
            window,
            longest_packet: 7.into(),
        };
        assert_bytes(offer.as_bytes(), "06000000 01000000 07000000");
        assert_eq!((TERMS, MAX_RUNS, MAX_WINDOW), (1, 60, 4 << 20));
    }

    #[test]
    fn positions_are_recovered_on_both_sides_of_a_wrap() {
        let stamp = Stamp::new(*b"0123456789abcdef", true, 7);
        for distance in [-(1 << 23), -1, 0, 2999, 3000, (1 << 23) - 1] {
            let position = START.wrapping_add_signed(distance);
            let place = Place { position, ..NEAR };
            let header = stamp.header(Kind::Data, place);
            assert_eq!(stamp.verify(&header, NEAR), Some(place));
        }
    }

    #[test]
    fn another_lap_direction_or_bit_fails_the_check() {
        let key = *b"0123456789abcdef";
        let stamp = Stamp::new(key, true, 7);
        let header = stamp.header(Kind::Data, NEAR);
        let lap = START + (1 << 24);
        for (position, ack) in [(lap, START), (START, lap)] {
            assert_eq!(stamp.verify(&header, Place { position, ack }), None);
        }
        assert_eq!(Stamp::new(key, false, 7).verify(&header, NEAR), None);
        for bit in 0..HEADER * 8 {
            let mut altered = header;
            altered.as_mut_bytes()[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(stamp.verify(&altered, NEAR), None, "bit {bit}");
        }
    }
}
