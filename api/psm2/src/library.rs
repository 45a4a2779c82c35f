//! What the process has one of: the reference count, the list of endpoints, the receive thread.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};
use std::hash::{BuildHasher, RandomState};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::abi::*;
use crate::error::{Failure, Outcome, array, call, given};
use crate::{Endpoint, psm2_ep_close};

/// How often the receive thread looks for endpoints that the program neglects.
const ROUND: Duration = Duration::from_millis(50);
/// The same, while it finds work there.
const BUSY_ROUND: Duration = Duration::from_millis(1);

/// What [`psm2_get_capability_mask`] reports. Some programs look for the symbol itself.
#[unsafe(no_mangle)]
#[allow(non_upper_case_globals)]
pub static psm2_capabilities_bitset: u64 = PSM2_MULTI_EP_CAP | PSM2_LIB_REFCOUNT_CAP;

pub(crate) struct Library {
    users: u32,
    finalized: bool,
    /// The open ones, oldest first.
    pub endpoints: Vec<&'static Endpoint>,
    /// By network id, for messages.
    pub hostnames: BTreeMap<u64, String>,
    /// It ends when the sender is dropped.
    receive_thread: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

/// No endpoint is locked by one who holds this.
pub(crate) fn library() -> MutexGuard<'static, Library> {
    static LIBRARY: Mutex<Library> = Mutex::new(Library {
        users: 0,
        finalized: false,
        endpoints: Vec::new(),
        hostnames: BTreeMap::new(),
        receive_thread: None,
    });
    LIBRARY.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn initialized() -> Outcome<MutexGuard<'static, Library>> {
    let uninitialized = || Failure::new(PSM2_INIT_NOT_INIT, "psm2_init must be called first");
    Some(library())
        .filter(|library| library.users > 0)
        .ok_or_else(uninitialized)
}

impl Library {
    pub fn start_receive_thread(&mut self) -> Outcome<()> {
        if self.receive_thread.is_none() {
            let (stop, stopped) = mpsc::channel();
            let thread = tagwire_os_posix::thread::spawn("tagwire-psm2", move || {
                let mut pause = ROUND;
                while stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                    let worked = help_endpoints(|endpoint| endpoint.wants_thread);
                    pause = if worked { BUSY_ROUND } else { ROUND };
                }
            })?;
            self.receive_thread = Some((stop, thread));
        }
        Ok(())
    }
}

/// Makes progress on the `chosen` endpoints that no one polls, and returns whether there was any.
pub(crate) fn help_endpoints(chosen: impl Fn(&Endpoint) -> bool) -> bool {
    let endpoints = (0..).map_while(|at| library().endpoints.get(at).copied());
    let helped = endpoints.filter(|endpoint| chosen(endpoint) && endpoint.help());
    helped.count() > 0
}

/// Adds a user of the library, and reports its version.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_init(major: Option<&mut c_int>, minor: Option<&mut c_int>) -> Code {
    call(None, || {
        let mut library = library();
        if library.finalized {
            return Ok(PSM2_IS_FINALIZED);
        }
        let (major, minor) = (given(major, "the version")?, given(minor, "the version")?);
        if ![PSM2_VERNO_MAJOR, PSM2_VERNO_COMPAT_MAJOR].contains(major) {
            let message = format_args!("the library lacks version {major}.{minor} of PSM2");
            return Err(Failure::news(PSM2_INIT_BAD_API_VERSION, message));
        }
        library.users += 1;
        (*major, *minor) = (PSM2_VERNO_MAJOR, PSM2_VERNO_MINOR);
        Ok(PSM2_OK)
    })
}

/// Removes a user. The last one closes every endpoint, and ends the library's use for good.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_finalize() -> Code {
    call(None, || {
        let mut library = initialized()?;
        library.users -= 1;
        if library.users > 0 {
            return Ok(PSM2_OK);
        }
        library.finalized = true;
        let (endpoints, thread) = (library.endpoints.clone(), library.receive_thread.take());
        drop(library);
        for endpoint in endpoints {
            psm2_ep_close(Some(endpoint), PSM2_EP_CLOSE_GRACEFUL, 2_000_000_000);
        }
        if let Some((stop, thread)) = thread {
            drop(stop);
            // A panic has been printed already.
            let _ = thread.join();
        }
        Ok(PSM2_OK)
    })
}

/// Which of the `wanted` capabilities the library has.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_get_capability_mask(wanted: u64) -> u64 {
    wanted & psm2_capabilities_bitset
}

/// Draws a job key.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_uuid_generate(out: Out<Uuid>) {
    call(None, || {
        // The standard library seeds this hash from the system's randomness, with 128 bits.
        let random = RandomState::new();
        let bytes = std::array::from_fn(|at| random.hash_one(at) as u8);
        let key = uuid::Builder::from_random_bytes(bytes).into_uuid();
        given(out, "the UUID")?.write(key.into_bytes());
        Ok(PSM2_OK)
    });
}

/// Gives network ids the names that messages call them by.
///
/// # Safety
/// The arrays have `count` items, and the names are C strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_map_nid_hostname(
    count: c_int,
    nids: *const u64,
    hostnames: *const *const c_char,
) -> Code {
    call(None, || {
        let mut library = initialized()?;
        if nids.is_null() || hostnames.is_null() {
            return Ok(PSM2_PARAM_ERR);
        }
        // SAFETY: the caller's promise.
        let (nids, names) = unsafe {
            (
                array(nids, count, "nids")?,
                array(hostnames, count, "hostnames")?,
            )
        };
        for (nid, name) in nids.iter().zip(names).filter(|(_, name)| !name.is_null()) {
            // SAFETY: the caller's promise.
            let name = unsafe { CStr::from_ptr(*name) }.to_string_lossy();
            library.hostnames.entry(*nid).or_insert(name.into());
        }
        Ok(PSM2_OK)
    })
}
