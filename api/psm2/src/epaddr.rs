//! Endpoint addresses: the program's handles for peers.

use std::ffi::{CStr, c_char, c_void};
use std::net::Ipv4Addr;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed};

use tagwire::Peer;
use tagwire::raw::memory::try_box;
use tagwire::raw::{Engine, MAX_INJECT};

use crate::abi::*;
use crate::error::{Outcome, call, given, invalid};
use crate::library::library;
use crate::{Endpoint, epid, psm2_epid_context, psm2_epid_nid};

/// The three devices of PSM2, one of which each of ours counts as.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Way {
    Itself,
    Shm,
    Network,
}

impl Way {
    pub fn of(device: &str) -> Self {
        match device {
            "self" => Self::Itself,
            "shm" => Self::Shm,
            _ => Self::Network,
        }
    }
}

/// What `psm2_epaddr_t` points to.
pub struct Epaddr {
    pub(crate) endpoint: &'static Endpoint,
    pub(crate) peer: Peer,
    pub(crate) way: Way,
    /// The program has given it up, so lookups miss it.
    pub(crate) disconnected: AtomicBool,
    /// The user has been told that the peer was lost.
    pub(crate) loss_reported: AtomicBool,
    id: u64,
    context: AtomicPtr<c_void>,
    label: AtomicPtr<c_char>,
}

impl Epaddr {
    /// The peer, if this address belongs to `endpoint`.
    #[inline(always)]
    pub(crate) fn peer_of(&self, endpoint: &Endpoint) -> Outcome<Peer> {
        match ptr::eq(self.endpoint, endpoint) {
            true => Ok(self.peer),
            false => Err(invalid("the address belongs to another endpoint")),
        }
    }

    /// What messages call it.
    pub(crate) fn name(&self) -> String {
        let label = self.label.load(Relaxed);
        if label.is_null() {
            return name_of(self.id);
        }
        // SAFETY: the promise made when the label was set.
        unsafe { CStr::from_ptr(label) }.to_string_lossy().into()
    }
}

pub(crate) fn name_of(id: u64) -> String {
    let (nid, context) = (psm2_epid_nid(id), psm2_epid_context(id));
    let host = match library().hostnames.get(&nid) {
        Some(name) => name.clone(),
        None if !epid::has_route(id) => return format!("endpoint {id:#x}"),
        None if epid::lid_of(id).is_some() => format!("LID {nid}"),
        None => Ipv4Addr::from(nid as u32).to_string(),
    };
    format!("endpoint {id:#x} at {host}:{context}")
}

/// The addresses of one endpoint, by the engine's number for the peer.
pub(crate) struct Peers {
    endpoint: &'static Endpoint,
    addresses: Vec<Addr>,
    /// The engine's eager limit for each [`Way`].
    eager: [usize; 3],
    /// For each, the longest send that completes at once, by a copy if it cannot leave.
    buffered: [usize; 3],
}

impl Peers {
    pub fn new(endpoint: &'static Endpoint, engine: &Engine) -> Self {
        let limit = |way| {
            let mut devices = engine.devices().filter(|name| Way::of(name) == way);
            let limit = devices.find_map(|name| engine.eager_limit(name));
            limit.unwrap_or(MAX_INJECT)
        };
        let eager = [Way::Itself, Way::Shm, Way::Network].map(limit);
        let [_, shm, network] = eager.map(|limit| limit.min(MAX_INJECT));
        Self {
            endpoint,
            addresses: Vec::new(),
            eager,
            // In PSM2, a send to oneself ends without its receive, whatever its size.
            buffered: [usize::MAX, shm, network],
        }
    }

    #[inline(always)]
    pub fn eager_limit(&self, way: Way) -> usize {
        self.eager[way as usize]
    }

    #[inline(always)]
    pub fn buffered_limit(&self, way: Way) -> usize {
        self.buffered[way as usize]
    }

    /// Those who choose a limit rely on sends below it completing without their receives.
    pub fn set_eager_limit(&mut self, engine: &mut Engine, way: Way, limit: usize) {
        let devices: Vec<_> = engine.devices().collect();
        self.eager[way as usize] = limit;
        self.buffered[way as usize] = limit;
        for name in devices.into_iter().filter(|name| Way::of(name) == way) {
            engine.set_eager_limit(name, limit);
        }
    }

    #[inline(always)]
    pub fn known(&self, peer: Peer) -> Addr {
        *self.addresses.get(peer.index() as usize)?
    }

    /// The address of a peer, which is made if the peer called us.
    #[inline(always)]
    pub fn address(&mut self, engine: &Engine, peer: Peer) -> Outcome<&'static Epaddr> {
        self.known(peer).map_or_else(|| self.add(engine, peer), Ok)
    }

    #[cold]
    fn add(&mut self, engine: &Engine, peer: Peer) -> Outcome<&'static Epaddr> {
        let at = peer.index() as usize;
        let more = (at + 1).saturating_sub(self.addresses.len());
        (self.addresses.try_reserve(more)).map_err(tagwire::Error::from)?;
        self.addresses.extend(std::iter::repeat_n(None, more));
        let address = Box::leak(try_box(Epaddr {
            endpoint: self.endpoint,
            peer,
            way: engine.device_of(peer).map_or(Way::Network, Way::of),
            disconnected: AtomicBool::new(false),
            loss_reported: AtomicBool::new(false),
            id: engine.peer_address(peer)?.id(),
            context: AtomicPtr::default(),
            label: AtomicPtr::default(),
        })?);
        self.addresses[at] = Some(address);
        Ok(address)
    }
}

/// The id of the endpoint that an address leads to.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_epaddr_to_epid(address: Addr, id: Out<u64>) -> Code {
    call(None, || {
        given(id, "epid")?.write(given(address, "the address")?.id);
        Ok(PSM2_OK)
    })
}

/// Gives a peer the name that messages call it by.
///
/// # Safety
/// `label` is null, or a C string that lasts while the endpoint is open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_epaddr_setlabel(address: Addr, label: *const c_char) {
    if let Some(address) = address {
        address.label.store(label.cast_mut(), Relaxed);
    }
}

/// Keeps a pointer of the program's with an address.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_epaddr_setctxt(address: Addr, context: *mut c_void) {
    if let Some(address) = address {
        address.context.store(context, Relaxed);
    }
}

/// What [`psm2_epaddr_setctxt`] kept, or null.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_epaddr_getctxt(address: Addr) -> *mut c_void {
    address.map_or(ptr::null_mut(), |address| address.context.load(Relaxed))
}
