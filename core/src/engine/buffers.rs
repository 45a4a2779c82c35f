//! The memory of an operation, and a pool for the copies that the engine makes.

use alloc::vec::Vec;
use core::mem::ManuallyDrop;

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
    #[inline(always)]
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

    /// The same pieces again.
    #[inline(always)]
    pub(crate) fn alias(&self) -> Result<Self> {
        match self.contiguous() {
            Some(span) => Ok(span.into()),
            None => Self::vectored(self.pieces(0, self.len())),
        }
    }

    pub(super) fn copied(bytes: Vec<u8>) -> Self {
        Self(ManuallyDrop::new(Pieces::Copied(bytes)))
    }

    /// The length of all pieces together.
    #[inline(always)]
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
    #[inline(always)]
    pub(crate) fn contiguous(&self) -> Option<Span> {
        match &*self.0 {
            Pieces::One(span) => Some(*span),
            Pieces::Many(..) => None,
            Pieces::Copied(bytes) => Some(Span::of(bytes)),
        }
    }

    /// The pieces that hold `len` bytes from `offset`.
    pub(super) fn pieces(&self, offset: usize, len: usize) -> impl Iterator<Item = Span> {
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

    /// Stores as much of `bytes` at `offset` as fits, and returns how much that was.
    ///
    /// # Safety
    /// The pieces are the caller's, and writable.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) unsafe fn store(&self, offset: usize, bytes: &[u8]) -> usize {
        // SAFETY: the caller's promise.
        unsafe {
            match &*self.0 {
                Pieces::One(span) => span.skip(offset).store(bytes),
                Pieces::Many(spans, _) => {
                    memory::scatter(memory::pieces(spans, offset, bytes.len()), bytes)
                }
                Pieces::Copied(_) => 0,
            }
        }
    }

    /// Appends the bytes to `copy`, which has room for them.
    ///
    /// # Safety
    /// The pieces are readable.
    pub(super) unsafe fn append_to(&self, copy: &mut Vec<u8>) {
        for piece in self.pieces(0, self.len()) {
            // SAFETY: the caller's promise.
            copy.extend_from_slice(unsafe { piece.bytes() });
        }
    }

    /// Copies the bytes to `target`, which is as long.
    ///
    /// # Safety
    /// The pieces are readable and `target` is writable.
    #[inline(always)]
    pub(super) unsafe fn copy_to(&self, target: Span) {
        // SAFETY: the caller's promise.
        let store = |target: Span, piece: Span| target.skip(unsafe { target.store(piece.bytes()) });
        match self.contiguous() {
            Some(whole) => store(target, whole),
            None => self.pieces(0, target.len).fold(target, store),
        };
    }

    /// Takes out the engine's own copy, if that is what these are.
    #[inline(always)]
    pub(super) fn take_copy(&mut self) -> Option<Vec<u8>> {
        match &mut *self.0 {
            Pieces::Copied(bytes) => {
                let bytes = core::mem::take(bytes);
                *self = Span::EMPTY.into();
                Some(bytes)
            }
            _ => None,
        }
    }
}

/// Vectors that were used before, by capacity, which is a power of two.
pub(super) struct Pool {
    classes: [Vec<Vec<u8>>; 21],
    /// How many more bytes may be kept idle.
    room: usize,
}

impl Pool {
    pub fn new(room: usize) -> Self {
        Self {
            classes: Default::default(),
            room,
        }
    }

    /// An empty vector with room for `len` bytes.
    pub fn take(&mut self, len: usize) -> Result<Vec<u8>> {
        let capacity = len.checked_next_power_of_two().unwrap_or(len);
        let class = self.classes.get_mut(capacity.ilog2() as usize);
        let capacity = if class.is_some() { capacity } else { len };
        if let Some(bytes) = class.and_then(Vec::pop) {
            self.room += bytes.capacity();
            return Ok(bytes);
        }
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(capacity)?;
        Ok(bytes)
    }

    pub fn give(&mut self, mut bytes: Vec<u8>) {
        let capacity = bytes.capacity();
        if (1..=self.room).contains(&capacity)
            && let Some(class) = self.classes.get_mut(capacity.ilog2() as usize)
            && class.try_reserve(1).is_ok()
        {
            bytes.clear();
            class.push(bytes);
            self.room -= capacity;
        }
    }
}
