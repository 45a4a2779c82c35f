//! The PMIx client, for Open MPI's `mpirun` and Slurm's `srun --mpi=pmix`.

#![allow(unsafe_code)]

mod abi;

use std::env;
use std::ffi::{CStr, CString, c_void};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::path::PathBuf;
use std::ptr::{null, null_mut};

use tagwire_core::settings::{Kind, Setting, Settings};
use tagwire_core::{ErrorKind, Result, error};
use tagwire_os_posix::errno::OrExplain;

use super::launcher::{Launcher, Place};
use abi::{Data, Functions, Info, Process, Status, Value};

pub static LIBRARY: Setting = Setting {
    name: "TAGWIRE_PMIX_LIBRARY",
    kind: Kind::Text("the path of a shared library"),
    default: "",
    help: "The PMIx library to load under a launcher that serves PMIx. If unset: the system's, \
           else the one installed with an mpirun on PATH.",
};

const SONAME: &str = "libpmix.so.2";
static COLLECT: Info = Info::flag(abi::COLLECT_DATA);

pub struct Pmix {
    functions: Functions,
    own: Process,
    place: Place,
    /// The library's thread writes each barrier's outcome here.
    outcomes: (PipeReader, PipeWriter),
}

impl Pmix {
    pub fn load(settings: &Settings) -> Result<Self> {
        let mut pmix = Self {
            functions: find_library(settings)?,
            own: Process {
                namespace: [0; 256],
                rank: 0,
            },
            place: Place::ALONE,
            outcomes: io::pipe().or_explain("open a pipe")?,
        };
        // SAFETY: `own` is writable, and there are no directives.
        let status = unsafe { (pmix.functions.init)(&mut pmix.own, null(), 0) };
        pmix.check(status, "reach the launcher")?;
        let size = pmix.get(abi::RANK_WILDCARD, abi::JOB_SIZE)?.number();
        let size = size.ok_or_else(|| error!(Protocol, "PMIx gave no size for the job"))?;
        pmix.place = Place::new(pmix.own.rank as usize, size as usize)?;
        Ok(pmix)
    }

    fn get(&self, rank: u32, key: &CStr) -> Result<Fetched> {
        let (process, mut value) = (Process { rank, ..self.own }, null_mut());
        // SAFETY: the pointers are valid for the call, and there are no directives.
        let status = unsafe { (self.functions.get)(&process, key.as_ptr(), null(), 0, &mut value) };
        self.check(status, &format!("get {key:?}"))?;
        Ok(Fetched(value))
    }

    fn check(&self, status: Status, what: &str) -> Result<()> {
        if status == abi::SUCCESS {
            return Ok(());
        }
        // SAFETY: the library returns a static string for any status.
        let reason = unsafe { CStr::from_ptr((self.functions.error_string)(status)) };
        let reason = reason.to_string_lossy();
        Err(error!(System, "PMIx cannot {what}: {reason}"))
    }
}

impl Launcher for Pmix {
    fn place(&self) -> Place {
        self.place
    }

    fn publish(&mut self, suffix: &str, address: &str) -> Result<()> {
        let (key, address) = (address_key(suffix)?, c_string(address)?);
        let string = address.as_ptr();
        let mut value = Value {
            kind: abi::STRING,
            data: Data { string },
        };
        // SAFETY: both strings outlive the call, which copies them.
        let status = unsafe { (self.functions.put)(abi::SCOPE_GLOBAL, key.as_ptr(), &mut value) };
        self.check(status, "store our address")?;
        // SAFETY: the library is initialised.
        self.check(unsafe { (self.functions.commit)() }, "publish our address")
    }

    fn look_up(&mut self, suffix: &str, rank: usize) -> Result<String> {
        let text = self.get(rank as u32, &address_key(suffix)?)?.text();
        text.ok_or_else(|| error!(Protocol, "PMIx gave an address that is not text"))
    }

    fn enter_barrier(&mut self) -> Result<RawFd> {
        let writer = self.outcomes.1.try_clone().or_explain("copy a pipe")?;
        let writer = Box::into_raw(Box::new(writer)).cast();
        // SAFETY: no list of processes means the whole job, and the directive is static.
        match unsafe { (self.functions.fence_nb)(null(), 0, &COLLECT, 1, report, writer) } {
            abi::SUCCESS => {}
            abi::OPERATION_SUCCEEDED => report(abi::SUCCESS, writer),
            failure => report(failure, writer),
        }
        Ok(self.outcomes.0.as_raw_fd())
    }

    fn leave_barrier(&mut self) -> Result<()> {
        let mut status = [0; size_of::<Status>()];
        let read = self.outcomes.0.read_exact(&mut status);
        read.or_explain("wait for the barrier")?;
        self.check(Status::from_ne_bytes(status), "finish the barrier")
    }

    fn finish(&mut self) -> Result<()> {
        // SAFETY: the library is initialised, and there are no directives.
        self.check(unsafe { (self.functions.finalize)(null(), 0) }, "finish")
    }

    fn abort(&mut self, status: u8) -> Result<()> {
        let reason = c"a rank has failed".as_ptr();
        // SAFETY: the reason is static, and no list of processes means the whole job.
        let outcome = unsafe { (self.functions.abort)(status.into(), reason, null(), 0) };
        self.check(outcome, "end the job")
    }
}

fn address_key(suffix: &str) -> Result<CString> {
    c_string(&format!("tagwire.address{suffix}"))
}

fn c_string(text: &str) -> Result<CString> {
    Ok(CString::new(text).map_err(|_| ErrorKind::Invalid)?)
}

extern "C" fn report(status: Status, writer: *mut c_void) {
    // SAFETY: `enter_barrier` boxed the writer for this one call.
    let mut writer = unsafe { Box::from_raw(writer.cast::<PipeWriter>()) };
    // This fails only if no one waits any longer.
    let _ = writer.write_all(&status.to_ne_bytes());
}

fn find_library(settings: &Settings) -> Result<Functions> {
    let search = env::var_os("PATH").unwrap_or_default();
    let beside_mpirun = env::split_paths(&search)
        .filter(|folder| folder.join("mpirun").exists())
        .map(|folder| folder.join("../lib").join(SONAME));
    let chosen = settings.chosen(&LIBRARY);
    let first = Functions::load(&PathBuf::from(chosen.unwrap_or(SONAME)));
    first.or_else(|cause| {
        let mut others = beside_mpirun.filter(|_| chosen.is_none());
        let found = others.find_map(|path| Functions::load(&path).ok());
        found.ok_or_else(|| {
            error!(
                Unsupported,
                "the launcher serves PMIx, whose library cannot be loaded: {cause}; set {} to \
                 the launcher's {SONAME}",
                LIBRARY.name
            )
        })
    })
}

/// What `PMIx_Get` allocated, or null.
struct Fetched(*mut Value);

impl Fetched {
    fn data(&self, kind: u16) -> Option<&Data> {
        // SAFETY: the value is ours until we free it.
        let value = unsafe { self.0.as_ref() }?;
        (value.kind == kind).then_some(&value.data)
    }

    fn number(&self) -> Option<u32> {
        // SAFETY: the kind says which field is in use.
        self.data(abi::UINT32).map(|data| unsafe { data.uint32 })
    }

    fn text(&self) -> Option<String> {
        // SAFETY: the kind says that this is null or a C string.
        let text = unsafe {
            let string = self.data(abi::STRING)?.string;
            (!string.is_null()).then(|| CStr::from_ptr(string))
        };
        Some(text?.to_str().ok()?.into())
    }
}

impl Drop for Fetched {
    fn drop(&mut self) {
        // SAFETY: the library allocated the value and its string with `malloc`, for us to free.
        unsafe {
            if let Some(data) = self.data(abi::STRING) {
                libc::free(data.string.cast_mut().cast());
            }
            libc::free(self.0.cast());
        }
    }
}
