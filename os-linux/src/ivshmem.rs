//! The ivshmem device on Linux: the file behind a guest's region, mapped.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use memmap2::MmapRaw;
use tagwire_core::memory::Span;
use tagwire_core::settings::{Kind, Setting, Settings};
use tagwire_core::{Platform, Result, error};
use tagwire_devices::ivshmem::{self, Hold, Ivshmem, Region};
use tagwire_os_posix::errno::{OrExplain, check, retry};

/// The file to attach to.
pub static FILE: Setting = Setting {
    name: "TAGWIRE_IVSHMEM_FILE",
    kind: Kind::Text("a path"),
    default: "",
    help: "The file behind the guests' ivshmem region. It must exist, and hold only zeros at first.",
};

/// The settings of this module.
pub static SETTINGS: &[&Setting] = &[&FILE];

/// Takes a seat in the file that the settings name.
pub fn open(settings: &Settings, platform: Arc<dyn Platform>) -> Result<Ivshmem> {
    let unset = || error!(Unsupported, "set {} to the guests' file", FILE.name);
    let path = settings.chosen(&FILE).ok_or_else(unset)?;
    let attachment = Attachment::new(path);
    let attachment = attachment.or_explain(format_args!("attach to {}={path:?}", FILE.name))?;
    ivshmem::open(Box::new(attachment), settings, platform)
}

struct Attachment {
    map: MmapRaw,
    file: File,
}

impl Attachment {
    fn new(path: &str) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        let len = file.metadata()?.len();
        if len == 0 {
            return Err(io::Error::other("it is empty; try `truncate -s 16M`"));
        }
        // Touching a hole in a full file system would raise SIGBUS. A signal undoes a whole call.
        const STEP: u64 = 1 << 20;
        for start in (0..len).step_by(STEP as usize) {
            let (file, step) = (file.as_raw_fd(), STEP.min(len - start));
            // SAFETY: the call takes no pointer.
            match retry(|| check(unsafe { libc::fallocate(file, 0, start as _, step as _) })) {
                Err(cause) if cause.raw_os_error() == Some(libc::EOPNOTSUPP) => break,
                allocated => allocated?,
            };
        }
        let map = MmapRaw::map_raw(&file)?;
        Ok(Self { map, file })
    }

    /// Applies a command to the lock on the byte numbered `seat`, and returns the kind that it
    /// reports. Such locks belong to the open file, so endpoints of one process exclude each other.
    fn lock(&self, command: libc::c_int, kind: libc::c_int, seat: usize) -> io::Result<i32> {
        // SAFETY: it is a struct of numbers.
        let mut lock: libc::flock = unsafe { std::mem::zeroed() };
        (lock.l_type, lock.l_start, lock.l_len) = (kind as _, seat as _, 1);
        // SAFETY: each of these commands takes a `flock`.
        retry(|| check(unsafe { libc::fcntl(self.file.as_raw_fd(), command, &raw mut lock) }))?;
        Ok(lock.l_type.into())
    }
}

// SAFETY: the mapping lives as long as `self`. A guest cannot shorten the file under it.
unsafe impl Region for Attachment {
    fn span(&self) -> Span {
        Span {
            start: self.map.as_mut_ptr(),
            len: self.map.len(),
        }
    }

    fn hold(&self, seat: usize) -> Hold {
        match self.lock(libc::F_OFD_SETLK, libc::F_WRLCK, seat) {
            Ok(_) => Hold::Held,
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Hold::Taken,
            Err(_) => Hold::Unsupported,
        }
    }

    fn release(&self, seat: usize) {
        // If this fails, closing the file releases it.
        let _ = self.lock(libc::F_OFD_SETLK, libc::F_UNLCK, seat);
    }

    fn is_released(&self, seat: usize) -> bool {
        let found = self.lock(libc::F_OFD_GETLK, libc::F_WRLCK, seat);
        found.is_ok_and(|kind| kind == libc::F_UNLCK)
    }
}
