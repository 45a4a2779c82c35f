//! Shared mappings of memory files.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use memmap2::{MmapOptions, MmapRaw};
use tagwire_core::memory::{SharedMemory, Span};
use tagwire_core::{Result, error};

use super::Sharing;
use crate::errno::OrExplain;

/// Rings get their page tables at once, so that no message meets a fault. Large windows do not,
/// as each peer may touch little of them.
const POPULATED: usize = 1 << 20;

/// A memory file, mapped.
pub struct Mapping {
    map: MmapRaw,
    /// Kept only while the memory may yet be passed on.
    file: Option<OwnedFd>,
    process: u32,
}

impl Mapping {
    pub(super) fn create<S: Sharing>(len: usize) -> Result<Self> {
        let len = len.max(1);
        let file = check_limits(len as u64)
            .and_then(|()| S::memory_file(len as u64))
            .or_explain(format_args!("allocate {len} bytes of shared memory"))?;
        Ok(Self {
            map: map(&file, len)?,
            file: Some(file),
            process: std::process::id(),
        })
    }

    pub(super) fn adopt<S: Sharing>(file: OwnedFd) -> Result<Self> {
        if !S::is_stable(file.as_fd()) {
            return Err(error!(Protocol, "the peer's memory is not sealed"));
        }
        let file = File::from(file);
        let len = file.metadata().or_explain("measure a peer's memory")?.len();
        Ok(Self {
            map: map(&file, usize::try_from(len).unwrap_or(usize::MAX))?,
            file: None,
            process: std::process::id(),
        })
    }

    pub(super) fn close_file(&mut self) {
        self.file = None;
    }
}

fn map(file: &impl AsRawFd, len: usize) -> Result<MmapRaw> {
    let mut options = MmapOptions::new();
    if len <= POPULATED {
        options.populate();
    }
    let mapped = options.len(len).map_raw(file.as_raw_fd());
    mapped.or_explain(format_args!("map {len} bytes of shared memory"))
}

/// The limit of `ulimit -f`, in bytes.
pub fn longest_file() -> u64 {
    let mut limit = libc::rlimit {
        rlim_cur: libc::RLIM_INFINITY,
        rlim_max: libc::RLIM_INFINITY,
    };
    // SAFETY: `limit` is writable.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    limit.rlim_cur as _
}

/// The kernel answers these two excesses with a signal, not an error.
pub(crate) fn check_limits(len: u64) -> io::Result<()> {
    // SAFETY: `sysconf` has no requirements.
    let [pages, page] =
        [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|it| unsafe { libc::sysconf(it) });
    if len > longest_file() {
        return Err(io::Error::from_raw_os_error(libc::EFBIG));
    }
    if len > (pages as u64).saturating_mul(page as u64) {
        return Err(io::Error::from_raw_os_error(libc::ENOMEM));
    }
    Ok(())
}

impl SharedMemory for Mapping {
    fn span(&self) -> Span {
        Span {
            start: self.map.as_mut_ptr(),
            len: self.map.len(),
        }
    }

    fn is_inherited(&self) -> bool {
        std::process::id() != self.process
    }

    fn handle(&self) -> u64 {
        self.file
            .as_ref()
            .map_or(u64::MAX, |file| file.as_raw_fd() as u64)
    }
}
