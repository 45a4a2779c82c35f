//! Mapping the areas of a context. `memmap2` cannot: the send ring must be write-only.

use std::io;
use std::sync::Arc;

use tagwire_core::Result;
use tagwire_core::memory::Span;
use tagwire_core::mmio::{Access, ReadOnly, ReadWrite, Region, WriteOnly};
use tagwire_os_posix::errno::OrExplain;

use super::Node;

/// The bits of a token that give a place in the first page.
const IN_PAGE: u64 = 0xfff;

/// An access, as `mmap` names it.
pub(super) trait Protection: Access {
    const FLAGS: i32;
}

impl Protection for ReadOnly {
    const FLAGS: i32 = libc::PROT_READ;
}

impl Protection for WriteOnly {
    const FLAGS: i32 = libc::PROT_WRITE;
}

impl Protection for ReadWrite {
    const FLAGS: i32 = libc::PROT_READ | libc::PROT_WRITE;
}

struct Mapping(Span);

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and every region over it is gone.
        unsafe { libc::munmap(self.0.start.cast(), self.0.len) };
    }
}

/// Maps the `len` bytes that `token` names. Rounded up to pages, that must be the whole area.
pub(super) fn map<K, A: Protection>(
    node: &dyn Node,
    what: &str,
    token: u64,
    len: usize,
) -> Result<Region<K, A>> {
    let skipped = (token & IN_PAGE) as usize;
    let whole = skipped + len;
    let mapped = node
        .backing(token & !IN_PAGE, whole, A::FLAGS)
        .and_then(|(file, offset)| {
            let anywhere = std::ptr::null_mut();
            // SAFETY: a new mapping disturbs no other.
            match unsafe { libc::mmap(anywhere, whole, A::FLAGS, libc::MAP_SHARED, file, offset) } {
                libc::MAP_FAILED => Err(io::Error::last_os_error()),
                start => Ok(Span {
                    start: start.cast(),
                    len: whole,
                }),
            }
        });
    let span = mapped.or_explain(format_args!("map the {what} of an hfi1 context"))?;
    // SAFETY: the owner keeps it mapped, and the card confines what a context's writes can do.
    Ok(unsafe { Region::new(span.skip(skipped), Arc::new(Mapping(span))) })
}
