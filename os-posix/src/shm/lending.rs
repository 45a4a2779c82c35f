//! Passing memory files by name, where their descriptors cannot be sent.

use std::io;
use std::os::fd::{AsRawFd, RawFd};

use tagwire_devices::shm::MAX_ENCLOSED;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::Sharing;
use super::messages::Files;
use crate::errno::check;

/// For each file, one more than its descriptor, then its device and inode. Zeros mean no file.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Names([[u64; 3]; MAX_ENCLOSED]);

impl Names {
    pub fn of(files: &[RawFd]) -> io::Result<Self> {
        let mut names = Self::new_zeroed();
        for (name, &file) in names.0.iter_mut().zip(files) {
            let [device, inode] = identity(file)?;
            *name = [file as u64 + 1, device, inode];
        }
        Ok(names)
    }
}

/// Opens the files that `text` starts by naming, and returns the rest of it with them.
pub fn borrow<S: Sharing>(lender: Option<libc::pid_t>, text: &[u8]) -> (&[u8], io::Result<Files>) {
    let (Some(lender), Ok((names, rest))) = (lender, Names::read_from_prefix(text)) else {
        return (&[], Err(io::ErrorKind::InvalidData.into()));
    };
    let open = |[number, device, inode]: [u64; 3]| {
        let file = S::borrow(lender, (number - 1) as RawFd)?;
        // The lender may have closed it, and the number may now be another file's.
        let is_same = identity(file.as_raw_fd())? == [device, inode];
        is_same
            .then_some(file)
            .ok_or(io::ErrorKind::NotFound.into())
    };
    let named = names.0.into_iter().take_while(|name| name[0] != 0);
    (rest, named.map(open).collect())
}

fn identity(file: RawFd) -> io::Result<[u64; 2]> {
    // SAFETY: all zeros is a `stat`, which the call fills in.
    let status = unsafe {
        let mut status: libc::stat = std::mem::zeroed();
        check(libc::fstat(file, &mut status)).map(|_| status)
    }?;
    Ok([status.st_dev as _, status.st_ino as _])
}
