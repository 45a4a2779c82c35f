//! Memory in which a process shows its state, even while it computes or is stopped.

use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use memmap2::MmapMut;
use zerocopy::FromZeros;

/// What the link to a public sheet in `/proc/PID/fd` begins with.
pub const LINK: &str = "/memfd:status-of-tagwire";

/// A `T` in pages of its own, which starts as all zeros. Only the pages that are written take memory.
pub struct Sheet<T> {
    map: MmapMut,
    _file: Option<File>,
    value: PhantomData<T>,
}

impl<T: FromZeros> Sheet<T> {
    /// One that only this process sees.
    pub fn private() -> io::Result<Self> {
        Ok(Self::new(MmapMut::map_anon(size_of::<T>())?, None))
    }

    /// One that is found through `/proc`, by those whom the kernel lets read all our memory anyway.
    /// It has no name in the file system, so nothing is left of it when the process ends.
    #[cfg(target_os = "linux")]
    pub fn public() -> io::Result<Self> {
        let len = size_of::<T>() as u64;
        crate::shm::check_limits(len)?;
        let name = c"status-of-tagwire".as_ptr();
        // SAFETY: the name is a C string, and the descriptor is new.
        let file =
            File::from(unsafe { crate::errno::own(libc::memfd_create(name, libc::MFD_CLOEXEC)) }?);
        file.set_len(len)?;
        // SAFETY: others only read the file.
        Ok(Self::new(unsafe { MmapMut::map_mut(&file) }?, Some(file)))
    }

    /// Only Linux has a way to find one.
    #[cfg(not(target_os = "linux"))]
    pub fn public() -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn new(map: MmapMut, _file: Option<File>) -> Self {
        const { assert!(align_of::<T>() <= 4096) };
        let value = PhantomData;
        Self { map, _file, value }
    }
}

impl<T> Deref for Sheet<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the mapping is aligned and long enough, and began as zeros, which are a `T`.
        unsafe { &*self.map.as_ptr().cast() }
    }
}

impl<T> DerefMut for Sheet<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above.
        unsafe { &mut *self.map.as_mut_ptr().cast() }
    }
}
