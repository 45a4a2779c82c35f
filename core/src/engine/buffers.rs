//! The memory of an operation.
//!
//! A caller describes it with [`Buffers`], which promise nothing. The engine's public calls turn
//! them into [`Lent`] or [`LentSpan`], on the caller's word, and from there on they are safe to use.

use alloc::vec::Vec;
use core::mem::ManuallyDrop;

use crate::device::{Device, Direction, Exposure, Link};
use crate::memory::{self, Span};
use crate::{Result, error};

/// The bytes of one operation, in one piece or several.
pub struct Buffers(ManuallyDrop<Pieces>);

enum Pieces {
    One(Span),
    Many(Vec<Span>, usize),
    Copied(Vec<u8>),
}

impl From<Span> for Buffers {
    #[inline(always)]
    fn from(span: Span) -> Self {
        Self(ManuallyDrop::new(Pieces::One(span)))
    }
}

/// The compiler's own would be a call, which keeps even a single piece out of registers.
impl Drop for Buffers {
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        fn free(_: Pieces) {}

        if !matches!(*self.0, Pieces::One(_)) {
            free(core::mem::replace(&mut self.0, Pieces::One(Span::EMPTY)));
        }
    }
}

impl Buffers {
    /// Several pieces, taken in order. Empty ones are left out.
    pub fn vectored(spans: impl IntoIterator<Item = Span>) -> Result<Self> {
        let mut spans = spans.into_iter().filter(|span| span.len > 0).peekable();
        let first = spans.next().unwrap_or(Span::EMPTY);
        if spans.peek().is_none() {
            return Ok(first.into());
        }
        let (mut all, mut len) = (Vec::new(), 0usize);
        for span in core::iter::once(first).chain(spans) {
            len = len
                .checked_add(span.len)
                .ok_or_else(|| error!(Invalid, "the buffers are longer than the address space"))?;
            memory::try_push(&mut all, span)?;
        }
        Ok(Self(ManuallyDrop::new(Pieces::Many(all, len))))
    }

    /// A copy of the bytes, for an operation that only reads them.
    ///
    /// # Safety
    /// They are readable.
    pub(crate) unsafe fn copy(&self) -> Result<Self> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(self.len())?;
        for piece in self.pieces(0, self.len()) {
            // SAFETY: the caller's promise.
            bytes.extend_from_slice(unsafe { piece.bytes() });
        }
        Ok(Self(ManuallyDrop::new(Pieces::Copied(bytes))))
    }

    /// Stores as much of `bytes` as fits, and returns how much that was.
    ///
    /// # Safety
    /// The buffers are writable.
    pub(crate) unsafe fn store(self, bytes: &[u8]) -> usize {
        // SAFETY: the caller's promise.
        unsafe { Lent::new(self) }.store(0, bytes)
    }

    /// The same pieces again.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn alias(&self) -> Result<Self> {
        match self.contiguous() {
            Some(span) => Ok(span.into()),
            None => Self::vectored(self.pieces(0, self.len())),
        }
    }

    /// The length of all pieces together.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn len(&self) -> usize {
        match &*self.0 {
            Pieces::One(span) => span.len,
            Pieces::Many(_, len) => *len,
            Pieces::Copied(bytes) => bytes.len(),
        }
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes, if they lie in one piece.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn contiguous(&self) -> Option<Span> {
        match &*self.0 {
            Pieces::One(span) => Some(*span),
            Pieces::Many(..) => None,
            Pieces::Copied(bytes) => Some(Span::of(bytes)),
        }
    }

    /// The pieces that hold `len` bytes from `offset`.
    fn pieces(&self, offset: usize, len: usize) -> impl Iterator<Item = Span> {
        let many = if let Pieces::Many(spans, _) = &*self.0 {
            &spans[..]
        } else {
            &[]
        };
        let one = self.contiguous().map(|span| span.skip(offset).take(len));
        one.into_iter()
            .filter(|span| span.len > 0)
            .chain(memory::pieces(many, offset, len))
    }
}

/// Buffers that are the engine's to use for as long as it holds this.
pub(super) struct Lent(Buffers);

impl Lent {
    /// # Safety
    /// The buffers stay readable while this lives, and writable if the operation stores into them.
    #[inline(always)]
    pub unsafe fn new(buffers: Buffers) -> Self {
        Self(buffers)
    }

    #[inline(always)]
    pub fn nothing() -> Self {
        Self(Span::EMPTY.into())
    }

    /// The engine's own copy of bytes to send.
    pub fn copied(bytes: Vec<u8>) -> Self {
        Self(Buffers(ManuallyDrop::new(Pieces::Copied(bytes))))
    }

    /// Takes out the engine's own copy, if that is what this is.
    pub fn take_copy(&mut self) -> Option<Vec<u8>> {
        let Pieces::Copied(bytes) = &mut *self.0.0 else {
            return None;
        };
        let bytes = core::mem::take(bytes);
        *self = Self::nothing();
        Some(bytes)
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The caller's buffer, if it is in one piece.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn as_span(&self) -> Option<LentSpan> {
        match &*self.0.0 {
            Pieces::One(span) => Some(LentSpan(*span)),
            Pieces::Many(..) | Pieces::Copied(_) => None,
        }
    }

    /// The bytes, if they lie in one piece.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn as_slice(&self) -> Option<&[u8]> {
        // SAFETY: the promise made to `new`.
        self.0.contiguous().map(|span| unsafe { span.bytes() })
    }

    /// The pieces that hold `len` bytes from `offset`.
    pub fn slices(&self, offset: usize, len: usize) -> impl Iterator<Item = &[u8]> {
        // SAFETY: the promise made to `new`.
        self.0
            .pieces(offset, len)
            .map(|piece| unsafe { piece.bytes() })
    }

    /// Where those pieces lie, for code that stores into them by other means.
    pub fn spans(&self, offset: usize, len: usize) -> impl Iterator<Item = Span> {
        self.0.pieces(offset, len)
    }

    /// Stores as much of `bytes` at `offset` as fits, and returns how much that was.
    pub fn store(&self, offset: usize, bytes: &[u8]) -> usize {
        match &*self.0.0 {
            Pieces::Copied(_) => 0,
            // SAFETY: the promise made to `new`.
            _ => unsafe { memory::scatter(self.0.pieces(offset, bytes.len()), bytes) },
        }
    }

    /// Lets the peer on `link` copy directly, if the bytes are in one piece.
    ///
    /// # Safety
    /// This lives until the exposure is concealed, or the link disconnected.
    pub unsafe fn expose(
        &self,
        device: &mut dyn Device,
        link: Link,
        direction: Direction,
    ) -> Option<Exposure> {
        // SAFETY: the caller's promise, and that made to `new`.
        unsafe { device.expose(link, self.0.contiguous()?, direction) }
    }
}

/// Like [`Lent`], for the one piece of a receive. It is kept only until that receive has ended.
#[derive(Clone, Copy)]
pub(super) struct LentSpan(Span);

impl LentSpan {
    /// No place at all.
    pub const NOWHERE: Self = Self(Span {
        start: core::ptr::null_mut(),
        len: 0,
    });

    /// # Safety
    /// The span stays writable, and otherwise unused, until the receive has ended.
    #[inline(always)]
    pub unsafe fn new(span: Span) -> Self {
        Self(span)
    }

    #[inline(always)]
    pub fn span(self) -> Span {
        self.0
    }

    /// At most `len` bytes from `offset`.
    #[inline(always)]
    pub fn part(self, offset: usize, len: usize) -> Self {
        Self(self.0.skip(offset).take(len))
    }

    /// Stores as much of `bytes` as fits, and returns how much that was.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn store(self, bytes: &[u8]) -> usize {
        // SAFETY: the promise made to `new`.
        unsafe { self.0.store(bytes) }
    }

    /// Stores `bytes`, if they are at most 32 and fit, with no call.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn store_short(self, bytes: &[u8]) {
        if bytes.len() <= 32 && bytes.len() <= self.0.len {
            // SAFETY: the promise made to `new`.
            unsafe { crate::memory::copy_short(bytes, self.0.start) }
        }
    }
}

/// Lets a trusted device write into the spare room of `bytes`, up to `most`, and keeps what it wrote.
pub(super) fn fill_spare(
    bytes: &mut Vec<u8>,
    most: usize,
    fill: &mut dyn FnMut(Span) -> usize,
) -> usize {
    let spare = bytes.spare_capacity_mut();
    let len = spare.len().min(most);
    let start = spare.as_mut_ptr().cast();
    let stored = fill(Span { start, len }).min(len);
    // SAFETY: only a trusted device gets here, and it initialises as many bytes as it says.
    unsafe { bytes.set_len(bytes.len() + stored) };
    stored
}
