//! The files through which cards are found and opened: all that differs between a card and a model.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use tagwire_os_posix::errno::{check, retry};
use tagwire_os_posix::wait::readable;

/// The cards of a machine.
pub trait Machine: Send + Sync {
    /// The name of the device in `TAGWIRE_DEVICES`.
    fn name(&self) -> &'static str;

    /// The contents of the file at `path` under a unit's directory in sysfs.
    fn attribute(&self, unit: u32, path: &str) -> io::Result<String>;

    /// Opens a unit's device node.
    fn open(&self, unit: u32) -> io::Result<Box<dyn Node>>;
}

/// An open device node.
///
/// # Safety
/// It behaves as Linux's hfi1 driver does. In particular, what `backing` names can be mapped.
pub unsafe trait Node: Send {
    /// Makes an ioctl.
    ///
    /// # Safety
    /// `argument` is as long as `request` says, and holds no pointer.
    unsafe fn ioctl(&self, request: u32, argument: &mut [u8]) -> io::Result<()>;

    /// The descriptor and offset that `mmap` needs in order to map `len` bytes at `offset`.
    fn backing(&self, offset: u64, len: usize, protection: i32) -> io::Result<(RawFd, i64)>;

    /// Whether a packet is waiting. If not, the next one makes the descriptor readable.
    fn poll(&self) -> bool;

    /// What to sleep on.
    fn descriptor(&self) -> RawFd;
}

/// The cards that this machine really has.
pub(super) struct Installed;

impl Machine for Installed {
    fn name(&self) -> &'static str {
        "hfi1"
    }

    fn attribute(&self, unit: u32, path: &str) -> io::Result<String> {
        fs::read_to_string(format!("/sys/class/infiniband/hfi1_{unit}/{path}"))
    }

    fn open(&self, unit: u32) -> io::Result<Box<dyn Node>> {
        let path = format!("/dev/hfi1_{unit}");
        let file = File::options().read(true).write(true).open(path)?;
        Ok(Box::new(DeviceFile(file)))
    }
}

struct DeviceFile(File);

// SAFETY: this is that driver.
unsafe impl Node for DeviceFile {
    unsafe fn ioctl(&self, request: u32, argument: &mut [u8]) -> io::Result<()> {
        let (file, argument) = (self.descriptor(), argument.as_mut_ptr());
        // SAFETY: the caller's promise.
        retry(|| check(unsafe { libc::ioctl(file, request as _, argument) })).map(drop)
    }

    fn backing(&self, offset: u64, _len: usize, _protection: i32) -> io::Result<(RawFd, i64)> {
        Ok((self.descriptor(), offset as i64))
    }

    fn poll(&self) -> bool {
        readable([self.descriptor()], Some(Duration::ZERO)).is_ok_and(|[ready]| ready)
    }

    fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
