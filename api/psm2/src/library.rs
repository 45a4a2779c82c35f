//! What the process has one of: the reference count, the list of endpoints, the receive thread.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};
use std::hash::{BuildHasher, RandomState};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tagwire::ProgressThread;
use tagwire::raw::host::{Hosted, Progress};

use crate::Endpoint;
use crate::abi::*;
use crate::endpoint::Slot;
use crate::error::{Failure, Outcome, array, call, given};

/// How long the receive thread leaves an endpoint alone after the program has polled it.
const RECEIVE_THREAD_GRACE: Duration = Duration::from_millis(50);
/// How long the last `psm2_finalize` waits for sends that have not completed.
const FINAL_GRACE: Duration = Duration::from_secs(2);

static HAS_SEVERAL_ENDPOINTS: AtomicBool = AtomicBool::new(false);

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
}

/// No endpoint is locked by one who holds this.
pub(crate) fn library() -> MutexGuard<'static, Library> {
    static LIBRARY: Mutex<Library> = Mutex::new(Library {
        users: 0,
        finalized: false,
        endpoints: Vec::new(),
        hostnames: BTreeMap::new(),
    });
    LIBRARY.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn initialized() -> Outcome<MutexGuard<'static, Library>> {
    let uninitialized = || Failure::new(PSM2_INIT_NOT_INIT, "psm2_init must be called first");
    Some(library())
        .filter(|library| library.users > 0)
        .ok_or_else(uninitialized)
}

type ReceiveThread = Progress<Slot, &'static Hosted<Slot>>;

/// It has its own lock, since the thread may need the library's while we wait for it.
fn receive_thread() -> MutexGuard<'static, Option<ReceiveThread>> {
    static THREAD: Mutex<Option<ReceiveThread>> = Mutex::new(None);
    THREAD.lock().unwrap_or_else(PoisonError::into_inner)
}

#[inline(always)]
pub(crate) fn has_several_endpoints() -> bool {
    HAS_SEVERAL_ENDPOINTS.load(Relaxed)
}

/// Adds an endpoint to the open ones, and to those of the receive thread if it `wants_thread`.
pub(crate) fn enlist(endpoint: &'static Endpoint, wants_thread: bool) -> Outcome<()> {
    if wants_thread {
        let mut thread = receive_thread();
        // A forked child needs a thread of its own.
        thread.take_if(|thread| thread.is_inherited());
        if thread.is_none() {
            let how = ProgressThread::from_env()?.grace(RECEIVE_THREAD_GRACE);
            *thread = Some(Progress::start(how)?);
        }
        thread.iter().try_for_each(|it| it.add(&endpoint.host))?;
    }
    let endpoints = &mut library().endpoints;
    endpoints.push(endpoint);
    HAS_SEVERAL_ENDPOINTS.store(endpoints.len() > 1, Relaxed);
    Ok(())
}

/// Undoes [`enlist`]. `None` if another call has.
pub(crate) fn unlist(endpoint: &'static Endpoint) -> Option<()> {
    {
        let endpoints = &mut library().endpoints;
        endpoints.remove(endpoints.iter().position(|it| ptr::eq(*it, endpoint))?);
        HAS_SEVERAL_ENDPOINTS.store(endpoints.len() > 1, Relaxed);
    }
    receive_thread()
        .iter()
        .for_each(|it| it.remove(&endpoint.host));
    Some(())
}

/// Adds a user of the library, and reports its version.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_init(major: Option<&mut c_int>, minor: Option<&mut c_int>) -> Code {
    call(None, || {
        tagwire::diagnosis::Dialect::Psm2.speak();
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
        let endpoints = library.endpoints.clone();
        drop(library);
        for endpoint in endpoints {
            // It has told the user of any loss.
            let _ = endpoint.close(None, FINAL_GRACE);
        }
        receive_thread().take();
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
