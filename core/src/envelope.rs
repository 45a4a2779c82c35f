//! What a message is matched by.

use core::fmt;

use zerocopy::{FromZeros, Immutable, IntoBytes, Unaligned};

const TAG_BITS: u32 = 96;
const TAG_MASK: u128 = (1 << TAG_BITS) - 1;
const CONTEXT_SHIFT: u32 = 112;

/// A 96-bit tag. Most programs use a `u64`, which converts to one, as do `&usize` and `&u32`.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Tag {
    high: u32,
    low: u64,
}

impl Tag {
    /// Every bit set.
    pub const ALL: Self = Self::wide(u64::MAX, u32::MAX);

    /// A tag of the full width.
    pub const fn wide(low: u64, high: u32) -> Self {
        Self { high, low }
    }

    /// Bits 0 to 63.
    pub const fn low(self) -> u64 {
        self.low
    }

    /// Bits 64 to 95.
    pub const fn high(self) -> u32 {
        self.high
    }

    const fn bits(self) -> u128 {
        (self.high as u128) << 64 | self.low as u128
    }
}

impl From<u64> for Tag {
    #[inline]
    fn from(low: u64) -> Self {
        Self::wide(low, 0)
    }
}

/// By reference, since a second kind of integer would leave a literal tag without a type.
impl From<&usize> for Tag {
    #[inline]
    fn from(low: &usize) -> Self {
        Self::from(*low as u64)
    }
}

/// By reference, as for `usize`.
impl From<&u32> for Tag {
    #[inline]
    fn from(low: &u32) -> Self {
        Self::from(u64::from(*low))
    }
}

impl fmt::Debug for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tag({:#x})", self.bits())
    }
}

/// Kinds of message that never match each other's receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromZeros, IntoBytes, Immutable, Unaligned)]
#[repr(u8)]
pub enum Class {
    /// A tagged message.
    Tagged,
    /// An untagged one.
    Untagged,
    /// An active message, whose tag is of no interest.
    Active,
    /// Part of a collective, which its tag names.
    Group,
}

/// The tag, with the class and the receive context above it, so that one comparison matches all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Default)]
pub(crate) struct Key(pub u128);

impl Key {
    #[inline]
    pub const fn new(class: Class, tag: Tag) -> Self {
        Self((class as u128) << TAG_BITS | tag.bits())
    }

    #[inline]
    pub const fn tag(self) -> Tag {
        Tag::wide(self.0 as u64, (self.0 >> 64) as u32)
    }

    #[inline]
    pub const fn is_tagged(self) -> bool {
        (self.0 >> TAG_BITS) as u16 == Class::Tagged as u16
    }

    /// One that only a later version knows passes for untagged.
    pub fn class(self) -> Class {
        let is_own = |class: &Class| *class as u16 == (self.0 >> TAG_BITS) as u16;
        let others = [Class::Tagged, Class::Active, Class::Group];
        others.into_iter().find(is_own).unwrap_or(Class::Untagged)
    }

    pub const fn context(self) -> u16 {
        (self.0 >> CONTEXT_SHIFT) as u16
    }

    #[inline]
    pub const fn in_context(self, context: u16) -> Self {
        Self(self.0 & ((1 << CONTEXT_SHIFT) - 1) | (context as u128) << CONTEXT_SHIFT)
    }
}

/// What travels with a message. A bare tag converts to one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub(crate) key: Key,
    pub(crate) data: Option<u64>,
}

impl Envelope {
    /// For a tagged message.
    #[inline]
    pub fn tagged(tag: impl Into<Tag>) -> Self {
        Self {
            key: Key::new(Class::Tagged, tag.into()),
            data: None,
        }
    }

    /// For an untagged message, which only untagged receives take.
    #[inline]
    pub fn untagged() -> Self {
        Self {
            key: Key::new(Class::Untagged, Tag::default()),
            data: None,
        }
    }

    /// Adds a word of immediate data, which the receiver finds in its status.
    #[inline]
    pub fn with_data(self, data: u64) -> Self {
        Self {
            data: Some(data),
            ..self
        }
    }

    /// Addresses one of the peer's receive contexts, in place of context 0.
    #[inline]
    pub fn to_context(self, context: u16) -> Self {
        Self {
            key: self.key.in_context(context),
            ..self
        }
    }
}

/// Which messages a receive takes. A bare tag converts to one that takes only that tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Filter {
    pub(crate) key: Key,
    /// The bits of the key that must be equal.
    pub(crate) mask: u128,
}

impl Filter {
    /// Messages with this tag.
    #[inline]
    pub fn tagged(tag: impl Into<Tag>) -> Self {
        Self {
            key: Envelope::tagged(tag).key,
            mask: u128::MAX,
        }
    }

    /// Tagged messages, whatever their tag.
    #[inline]
    pub fn any_tag() -> Self {
        Self::tagged(0).ignoring(Tag::ALL)
    }

    /// Untagged messages.
    #[inline]
    pub fn untagged() -> Self {
        Self {
            key: Envelope::untagged().key,
            mask: u128::MAX,
        }
    }

    /// Every message, of any class and context.
    pub(crate) const ALL: Self = Self {
        key: Key(0),
        mask: 0,
    };

    /// Active messages, whatever their handler.
    pub(crate) const ACTIVE: Self = Self {
        key: Key::new(Class::Active, Tag::wide(0, 0)),
        mask: !TAG_MASK,
    };

    /// Leaves these bits of the tag out of the comparison.
    #[inline]
    pub fn ignoring(self, bits: impl Into<Tag>) -> Self {
        Self {
            mask: self.mask & !bits.into().bits(),
            ..self
        }
    }

    /// Takes what was sent to this receive context, in place of context 0. Contexts need no
    /// set-up, and each has a tag space of its own.
    #[inline]
    pub fn in_context(self, context: u16) -> Self {
        Self {
            key: self.key.in_context(context),
            ..self
        }
    }
}

macro_rules! from_tag {
    ($($tag:ty => $target:ty),*) => {$(
        impl From<$tag> for $target {
            #[inline]
            fn from(tag: $tag) -> Self {
                Self::tagged(tag)
            }
        }
    )*};
}

from_tag!(u64 => Envelope, Tag => Envelope, &usize => Envelope, &u32 => Envelope);
from_tag!(u64 => Filter, Tag => Filter, &usize => Filter, &u32 => Filter);
