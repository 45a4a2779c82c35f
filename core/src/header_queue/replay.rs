//! Runs the reader over plain bytes in place of a card, for fuzzing.

use super::{Fault, Geometry, HeaderQueue, Memory, Packet};
use crate::Result;
use crate::mmio::{Dma, ReadOnly, Region, Scratch};

pub(super) const REGISTERS: usize = 64;
/// Where the tail lies, among the registers.
pub(super) const TAIL: usize = 56;

/// A queue over heap memory, and that memory: registers, then entries, then eager buffers.
///
/// # Safety
/// The memory is not written during a `pop`.
pub(super) unsafe fn on_heap(
    geometry: Geometry,
    with_tail: bool,
) -> Result<(HeaderQueue, Region<Dma>)> {
    let headers = geometry.entries * geometry.entry_size;
    let eager = geometry.buffers * geometry.buffer_size;
    let scratch = Scratch::new(REGISTERS + headers + eager)?;
    // SAFETY: the caller's promise.
    let (all, registers, card): (Region<Dma, ReadOnly>, _, _) =
        unsafe { (scratch.region(), scratch.region(), scratch.region()) };
    let memory = Memory {
        headers: all.part(REGISTERS, headers)?,
        eager: all.part(REGISTERS + headers, eager)?,
        registers,
        tail: with_tail.then(|| all.register(TAIL)).transpose()?,
    };
    Ok((HeaderQueue::new(geometry, memory)?, card))
}

/// Reads a small queue whose mode is the first of `bytes` and whose registers, entries and buffers
/// are the rest, and shows `visit` each entry of up to two laps.
pub fn replay(bytes: &[u8], mut visit: impl FnMut(Result<Packet<'_>, Fault>)) -> Result<()> {
    let (&mode, contents) = bytes.split_first().unwrap_or((&0, &[]));
    let geometry = Geometry {
        entries: 16,
        entry_size: 64 << (mode & 1),
        buffers: 8,
        buffer_size: 1024,
    };
    // SAFETY: the memory is written only here, before the first `pop`.
    let (mut queue, card) = unsafe { on_heap(geometry, mode & 2 != 0) }?;
    let copied = card.copy_in(0, &contents[..contents.len().min(card.size())]);
    debug_assert!(copied);
    for _ in 0..2 * geometry.entries {
        queue.pop(&mut visit);
    }
    Ok(())
}
