//! libdladm, loaded when a card is looked for: it is private to illumos, and large.

use std::ffi::{CString, c_char, c_int, c_void};
use std::io;
use std::mem::offset_of;
use std::ptr::null_mut;

use libloading::Library;
use zerocopy::FromZeros;

use crate::{Links, Partition};

const CLASS_PARTITION: u32 = 0x100;
const ACTIVE: u32 = 1;

type Status = c_int;
type Raw = *mut c_void;

/// `dladm_ib_attr_t`.
#[derive(FromZeros)]
#[repr(C)]
struct Attributes {
    link_ids: [u32; 2],
    key: u16,
    flags: u32,
    names: [usize; 2],
    port: u32,
    instance: i32,
    card_guid: u64,
    port_guid: u64,
    key_count: u32,
    keys: usize,
}

#[cfg(target_pointer_width = "64")]
const _: () = assert!(size_of::<Attributes>() == 72 && offset_of!(Attributes, card_guid) == 40);

/// A `dladm_handle_t`, and the functions that take it.
pub struct Handle {
    raw: Raw,
    close: unsafe extern "C" fn(Raw),
    name_to_info:
        unsafe extern "C" fn(Raw, *const c_char, &mut u32, *mut u32, &mut u32, *mut u32) -> Status,
    partition_info: unsafe extern "C" fn(Raw, u32, &mut Attributes, u32) -> Status,
    _library: Library,
}

fn succeeded(call: &str, status: Status) -> io::Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(io::Error::other(format!("{call} gave status {status}"))),
    }
}

impl Handle {
    pub(super) fn open() -> io::Result<Self> {
        // SAFETY: the library is the system's own, and each function gets the type in its header.
        unsafe {
            let library = Library::new("libdladm.so.1").map_err(io::Error::other)?;
            let open: unsafe extern "C" fn(&mut Raw) -> Status =
                *library.get(b"dladm_open").map_err(io::Error::other)?;
            let close = *library.get(b"dladm_close").map_err(io::Error::other)?;
            let name_to_info = *library.get(b"dladm_name2info").map_err(io::Error::other)?;
            let partition_info = *library.get(b"dladm_part_info").map_err(io::Error::other)?;
            let mut raw = null_mut();
            succeeded("dladm_open", open(&mut raw))?;
            Ok(Self {
                raw,
                close,
                name_to_info,
                partition_info,
                _library: library,
            })
        }
    }
}

impl Links for Handle {
    fn partition(&self, name: &str) -> io::Result<Option<Partition>> {
        let (name, unwanted) = (CString::new(name)?, null_mut());
        let (mut id, mut class, mut found) = (0, 0, Attributes::new_zeroed());
        // SAFETY: the handle is open, the name is a C string, and unwanted results may be null.
        let status = unsafe {
            (self.name_to_info)(
                self.raw,
                name.as_ptr(),
                &mut id,
                unwanted,
                &mut class,
                unwanted,
            )
        };
        if status != 0 || class != CLASS_PARTITION {
            return Ok(None);
        }
        // SAFETY: the handle is open.
        let status = unsafe { (self.partition_info)(self.raw, id, &mut found, ACTIVE) };
        succeeded("dladm_part_info", status)?;
        Ok(Some(Partition {
            card: found.card_guid,
            port: found.port,
            key: found.key,
        }))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and the library is unloaded only afterwards.
        unsafe { (self.close)(self.raw) };
    }
}
