//! What two devices tell each other beside the stream, if both have said that they take notes.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::keys::Opened;
use super::path::End;
use super::{Access, Piece};

#[derive(Clone, Copy)]
pub(super) enum Note {
    /// A byte that probes may write, for a card that cannot write none.
    Spot(Piece),
    /// Asks for a pair on this rail, to join `end`. It replaces any earlier one.
    AskPair { rail: u8, end: End },
    /// Answers the asker's pair `asker`.
    Pair {
        rail: u8,
        asker: u32,
        end: Option<End>,
    },
    /// Asks how a card reaches the region with this key.
    AskRegion(u64),
    /// The answer.
    Region(u64, Option<Opened>),
    /// The region that had this key, and that one of the card, has ended.
    Withdraw(u64, u32),
    /// Nothing uses this key of the card any more.
    Forgotten(u32),
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Written {
    kind: u8,
    /// A rail, or the bits of an access.
    detail: u8,
    /// A key of the card, or the number of a pair.
    number: U32,
    region: U64,
    base: U64,
    address: U64,
    /// 0 in an answer that says no.
    len: U64,
    end: End,
}

impl Note {
    pub fn write(self) -> Written {
        let mut to = Written::new_zeroed();
        let (kind, number, region) = match self {
            Self::Spot(piece) => {
                to.address = piece.address.into();
                (1, piece.key, 0)
            }
            Self::AskPair { rail, end } => {
                (to.detail, to.end) = (rail, end);
                (2, 0, 0)
            }
            Self::Pair { rail, asker, end } => {
                (to.detail, to.len) = (rail, u64::from(end.is_some()).into());
                to.end = end.unwrap_or(to.end);
                (3, asker, 0)
            }
            Self::AskRegion(region) => (4, 0, region),
            Self::Region(region, None) => (5, 0, region),
            Self::Region(region, Some(opened)) => {
                [to.base, to.address, to.len] =
                    [opened.base, opened.address, opened.len].map(U64::new);
                to.detail = opened.access.bits() as u8;
                (5, opened.key, region)
            }
            Self::Withdraw(region, key) => (6, key, region),
            Self::Forgotten(key) => (7, key, 0),
        };
        (to.kind, to.number, to.region) = (kind, number.into(), region.into());
        to
    }

    /// `None` for a note of a later version, which is ignored.
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let (from, _) = Written::read_from_prefix(bytes).ok()?;
        let (rail, end, key) = (from.detail, from.end, from.number.get());
        let (region, address, len) = (from.region.get(), from.address.get(), from.len.get());
        let says_yes = len > 0 && address.checked_add(len).is_some();
        Some(match from.kind {
            1 => Self::Spot(Piece {
                address,
                len: 1,
                key,
            }),
            2 => Self::AskPair { rail, end },
            3 => Self::Pair {
                rail,
                asker: key,
                end: says_yes.then_some(end),
            },
            4 => Self::AskRegion(region),
            5 => {
                let (base, access) = (
                    from.base.get(),
                    Access::from_bits_truncate(from.detail.into()),
                );
                Self::Region(
                    region,
                    says_yes.then_some(Opened {
                        base,
                        address,
                        len,
                        key,
                        access,
                    }),
                )
            }
            6 => Self::Withdraw(region, key),
            7 => Self::Forgotten(key),
            _ => return None,
        })
    }
}
