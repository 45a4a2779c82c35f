//! Where a process stands among a host's cards.

use std::sync::atomic::{AtomicU32, Ordering};

#[derive(Clone, Copy)]
pub(crate) struct Placement {
    pub numa_node: Option<u32>,
    /// Differs between processes that start together, and between one process's endpoints.
    pub turn: u32,
}

impl Placement {
    /// `opened` counts the turns that this process has had with one kind of card.
    pub fn current(opened: &AtomicU32) -> Self {
        let (mut cpu, mut node) = (0u32, 0u32);
        // SAFETY: both words are writable, and the third argument is unused.
        let known = unsafe { libc::syscall(libc::SYS_getcpu, &raw mut cpu, &raw mut node, 0usize) };
        Self {
            numa_node: (known == 0).then_some(node),
            turn: std::process::id().wrapping_add(opened.fetch_add(1, Ordering::Relaxed)),
        }
    }
}
