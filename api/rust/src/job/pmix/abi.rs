//! The part of the PMIx ABI that we use, which is the same from version 2 on.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;

use libloading::Library;

pub type Status = c_int;
pub const SUCCESS: Status = 0;
/// A nonblocking call finished at once, and will not call back.
pub const OPERATION_SUCCEEDED: Status = -157;

pub const RANK_WILDCARD: u32 = u32::MAX - 1;
pub const SCOPE_GLOBAL: u8 = 3;

pub const BOOL: u16 = 1;
pub const STRING: u16 = 3;
pub const UINT32: u16 = 14;

pub const JOB_SIZE: &CStr = c"pmix.job.size";
pub const COLLECT_DATA: &CStr = c"pmix.collect";

/// `pmix_proc_t`
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Process {
    pub namespace: [u8; 256],
    pub rank: u32,
}

/// `pmix_value_t`
#[repr(C)]
pub struct Value {
    pub kind: u16,
    pub data: Data,
}

#[repr(C)]
pub union Data {
    pub flag: bool,
    pub string: *const c_char,
    pub uint32: u32,
    largest: [usize; 3],
}

/// `pmix_info_t`
#[repr(C)]
pub struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

#[cfg(target_pointer_width = "64")]
const _: () = assert!(size_of::<Value>() == 32 && size_of::<Info>() == 552);

impl Info {
    /// A directive that is switched on.
    pub const fn flag(name: &CStr) -> Self {
        let (mut key, name) = ([0; 512], name.to_bytes());
        key.split_at_mut(name.len()).0.copy_from_slice(name);
        let value = Value {
            kind: BOOL,
            data: Data { flag: true },
        };
        Self {
            key,
            flags: 0,
            value,
        }
    }
}

// SAFETY: the only `Info` that can be made holds a flag, not a pointer.
unsafe impl Sync for Info {}

pub type Callback = extern "C" fn(Status, *mut c_void);

/// The library's functions.
pub struct Functions {
    pub init: unsafe extern "C" fn(*mut Process, *const Info, usize) -> Status,
    pub finalize: unsafe extern "C" fn(*const Info, usize) -> Status,
    pub abort: unsafe extern "C" fn(c_int, *const c_char, *const Process, usize) -> Status,
    pub put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> Status,
    pub commit: unsafe extern "C" fn() -> Status,
    pub get: unsafe extern "C" fn(
        *const Process,
        *const c_char,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> Status,
    pub fence_nb: unsafe extern "C" fn(
        *const Process,
        usize,
        *const Info,
        usize,
        Callback,
        *mut c_void,
    ) -> Status,
    pub error_string: unsafe extern "C" fn(Status) -> *const c_char,
}

impl Functions {
    /// Loads the library for good: it starts a thread, so unloading it is never safe.
    pub fn load(path: &Path) -> Result<Self, libloading::Error> {
        // SAFETY: the library is PMIx, whose standard gives these functions these signatures.
        unsafe {
            let library = Box::leak(Box::new(Library::new(path)?));
            Ok(Self {
                init: *library.get(b"PMIx_Init")?,
                finalize: *library.get(b"PMIx_Finalize")?,
                abort: *library.get(b"PMIx_Abort")?,
                put: *library.get(b"PMIx_Put")?,
                commit: *library.get(b"PMIx_Commit")?,
                get: *library.get(b"PMIx_Get")?,
                fence_nb: *library.get(b"PMIx_Fence_nb")?,
                error_string: *library.get(b"PMIx_Error_string")?,
            })
        }
    }
}
