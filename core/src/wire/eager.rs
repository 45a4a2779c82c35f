//! The four headers of an eager message: choosing one, and reading any.

use zerocopy::IntoBytes;

use super::{Body, Eager, Frame, Tiny, TinyData, TinyWide};
use crate::{Envelope, Tag};

/// Calls `take` with the shortest header for a message of `len` bytes. Each form has its own call,
/// so that its header stays in registers.
#[cfg_attr(not(target_os = "none"), inline(always))]
pub(crate) fn with_eager_header<R>(
    envelope: Envelope,
    len: usize,
    is_revised: bool,
    take: impl FnOnce(&[u8]) -> R,
) -> R {
    let tag = (envelope.key.0 as u64).into();
    let above_tag = (envelope.key.0 >> 64) as u64;
    if let Ok(len) = u8::try_from(len) {
        match (above_tag, envelope.data) {
            (0, None) => return take(Tiny { len, tag }.header().as_bytes()),
            (0, Some(data @ ..=0xffff_ffff)) if is_revised => {
                let data = (data as u32).into();
                return take(TinyData { len, tag, data }.header().as_bytes());
            }
            (high @ ..=0xffff_ffff, None) if is_revised => {
                let high = (high as u32).into();
                return take(TinyWide { len, tag, high }.header().as_bytes());
            }
            _ => {}
        }
    }
    let (label, len) = (envelope.into(), (len as u32).into());
    take(Eager { label, len }.header().as_bytes())
}

/// If `bytes` start with a whole eager message: its envelope, its payload and what follows.
#[cfg_attr(not(target_os = "none"), inline(always))]
pub(crate) fn first_message(bytes: &[u8]) -> Option<(Envelope, &[u8], &[u8])> {
    let kind = *bytes.first()?;
    if kind == TinyData::KIND {
        return TinyData::split_message(bytes);
    }
    if kind == Tiny::KIND {
        return Tiny::split_message(bytes);
    }
    // This keeps the two tests above from becoming a jump through a table.
    core::hint::cold_path();
    match kind {
        TinyWide::KIND => TinyWide::split_message(bytes),
        Eager::KIND => Eager::split_message(bytes),
        _ => None,
    }
}

impl Frame {
    /// The envelope and the length of the eager message that this header begins, if it does.
    pub fn message(&self) -> Option<(Envelope, usize)> {
        match self {
            Self::Tiny(header) => Some(header.message()),
            Self::TinyData(header) => Some(header.message()),
            Self::TinyWide(header) => Some(header.message()),
            Self::Eager(header) => Some(header.message()),
            _ => None,
        }
    }
}

/// The header of an eager message.
pub(crate) trait Announces: Body {
    /// The envelope, and the length of the payload.
    fn message(&self) -> (Envelope, usize);

    /// [`first_message`], for `bytes` that are known to start with this kind.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn split_message(bytes: &[u8]) -> Option<(Envelope, &[u8], &[u8])> {
        let (header, rest) = Self::split(bytes)?;
        let (envelope, len) = header.message();
        let (payload, rest) = rest.split_at_checked(len)?;
        Some((envelope, payload, rest))
    }

    /// The message that is all of `bytes`, if it is of this kind and has at most `most` bytes.
    #[inline(always)]
    fn only_message(bytes: &[u8], most: usize) -> Option<(Envelope, &[u8])> {
        let len = bytes.len().wrapping_sub(1 + size_of::<Self>());
        if len > most || *bytes.first()? != Self::KIND {
            return None;
        }
        let (header, payload) = bytes.get(1..)?.split_at_checked(size_of::<Self>())?;
        let (envelope, said) = Self::ref_from_bytes(header).ok()?.message();
        (said == len).then_some((envelope, payload))
    }
}

impl Announces for Tiny {
    #[inline(always)]
    fn message(&self) -> (Envelope, usize) {
        (Envelope::tagged(self.tag.get()), self.len.into())
    }
}

impl Announces for TinyData {
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn message(&self) -> (Envelope, usize) {
        let envelope = Envelope::tagged(self.tag.get()).with_data(self.data.get().into());
        (envelope, self.len.into())
    }
}

impl Announces for TinyWide {
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn message(&self) -> (Envelope, usize) {
        let tag = Tag::wide(self.tag.get(), self.high.get());
        (Envelope::tagged(tag), self.len.into())
    }
}

impl Announces for Eager {
    #[inline(always)]
    fn message(&self) -> (Envelope, usize) {
        (self.label.into(), self.len.get() as usize)
    }
}
