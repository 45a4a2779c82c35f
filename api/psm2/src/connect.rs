//! From ids to addresses, and back to nothing.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use tagwire::Peer;

use crate::abi::*;
use crate::endpoint::{Open, closed, timeout_of};
use crate::epaddr::{Way, name_of};
use crate::error::{Failure, Outcome, array, call, code_of, given, invalid};
use crate::library::initialized;
use crate::units::cards;
use crate::{Endpoint, Epaddr, epid, psm2_epaddr_setctxt, psm2_epid_nid};

/// The places in a call's arrays that `mask` leaves in.
///
/// # Safety
/// `mask` is null, or has `count` items.
unsafe fn unmasked(mask: *const c_int, count: usize) -> Vec<usize> {
    // SAFETY: the caller's promise.
    let wanted = |at: &usize| mask.is_null() || unsafe { *mask.add(*at) } != 0;
    (0..count).filter(wanted).collect()
}

impl Open {
    fn dial(&mut self, id: u64) -> tagwire::Result<Peer> {
        // A peer that called has told us more routes than its id holds.
        let known = self.engine.find_peer(id);
        let peer = known.map_or_else(|| self.engine.add_peer(&epid::address_of(id)), Ok)?;
        self.engine.connect(peer).map(|()| peer)
    }

    /// The address, or why there is none; `None` while the peer has not answered.
    fn verdict(&mut self, dialed: &tagwire::Result<Peer>) -> Outcome<Option<Verdict>> {
        let state = (dialed.clone()).and_then(|peer| Ok((peer, self.engine.is_connected(peer)?)));
        Ok(match state {
            Ok((_, false)) => None,
            Ok((peer, true)) => Some(Ok(self.peers.address(&self.engine, peer)?)),
            Err(error) => Some(Err(error)),
        })
    }

    fn lookup(&mut self, id: u64) -> Outcome<Addr> {
        let Some(peer) = self.engine.find_peer(id) else {
            return Ok(None);
        };
        let address = match self.peers.known(peer) {
            None => self.verdict(&Ok(peer))?.and_then(Result::ok),
            known => known,
        };
        Ok(address.filter(|address| !address.disconnected.load(Relaxed)))
    }
}

type Verdict = tagwire::Result<&'static Epaddr>;

/// Connects to all of `ids` at once. One that has not answered in time has no verdict. With no
/// timeout, the first failure ends the wait.
fn connect(endpoint: &Endpoint, ids: &[u64], timeout: i64) -> Outcome<Vec<Option<Verdict>>> {
    let dialed: Vec<_> = endpoint.with(|open| Ok(ids.iter().map(|id| open.dial(*id)).collect()))?;
    let mut verdicts = vec![None; ids.len()];
    let timeout = endpoint.timeouts.connect.or(timeout_of(timeout));
    let timeout = timeout.filter(|timeout| !timeout.is_zero());
    endpoint.wait(timeout, |open| {
        for (verdict, peer) in verdicts.iter_mut().zip(&dialed) {
            if verdict.is_none() {
                *verdict = open.verdict(peer)?;
            }
        }
        let gives_up = timeout.is_none() && verdicts.iter().flatten().any(Result::is_err);
        Ok((gives_up || verdicts.iter().all(Option::is_some)).then_some(()))
    })?;
    Ok(verdicts)
}

/// Connects to peers, and gives each an address or an error.
///
/// # Safety
/// The arrays have `count` items; `mask` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_ep_connect(
    ep: Ep,
    count: c_int,
    ids: *const u64,
    mask: *const c_int,
    errors: *mut Code,
    addresses: *mut Addr,
    timeout: i64,
) -> Code {
    call(ep, || {
        if count < 1 || ids.is_null() || errors.is_null() || addresses.is_null() {
            return Err(invalid("psm2_ep_connect needs an id, and room for results"));
        }
        // SAFETY: the caller's promise. Masked ids may be unset, and are not read.
        let (places, ids): (Vec<_>, Vec<_>) = unsafe {
            let places = unmasked(mask, count as usize).into_iter();
            places.map(|at| (at, *ids.add(at))).unzip()
        };
        let verdicts = connect(given(ep, "the endpoint")?, &ids, timeout)?;
        // SAFETY: the caller's promise. Masked places get `PSM2_OK`, as in the real library.
        unsafe { errors.write_bytes(0, count as usize) };
        let (mut failed, mut late) = (None, None);
        for ((at, id), verdict) in places.into_iter().zip(ids).zip(verdicts) {
            let code = match verdict {
                Some(Ok(address)) => {
                    address.disconnected.store(false, Relaxed);
                    address.loss_reported.store(false, Relaxed);
                    // SAFETY: the caller's promise.
                    unsafe { addresses.add(at).write(Some(address)) };
                    PSM2_OK
                }
                Some(Err(error)) => {
                    let code = code_of(error.kind());
                    failed.get_or_insert((code, id, error.to_string()));
                    code
                }
                None => {
                    late.get_or_insert((PSM2_TIMEOUT, id, "it did not answer in time".into()));
                    PSM2_EPID_UNKNOWN
                }
            };
            // SAFETY: the caller's promise.
            unsafe { errors.add(at).write(code) };
        }
        failed.or(late).map_or(Ok(PSM2_OK), |(code, id, cause)| {
            let message = format!("cannot connect to {}: {cause}", name_of(id));
            Err(Failure::news(code, message))
        })
    })
}

/// [`psm2_ep_disconnect2`], gracefully.
///
/// # Safety
/// As there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_ep_disconnect(
    ep: Ep,
    count: c_int,
    addresses: *mut Addr,
    mask: *const c_int,
    errors: *mut Code,
    timeout: i64,
) -> Code {
    let mode = PSM2_EP_CLOSE_GRACEFUL;
    // SAFETY: the caller's promise.
    unsafe { psm2_ep_disconnect2(ep, count, addresses, mask, errors, mode, timeout) }
}

/// Gives up addresses, once the sends to them have ended. In PSM2 the peer may go on sending, and
/// our one link serves both ways, so it is cut only to end sends by force.
///
/// # Safety
/// The arrays have `count` items; `mask` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_ep_disconnect2(
    ep: Ep,
    count: c_int,
    addresses: *mut Addr,
    mask: *const c_int,
    errors: *mut Code,
    mode: c_int,
    timeout: i64,
) -> Code {
    call(ep, || {
        let endpoint = given(ep, "the endpoint")?;
        if count < 1 || errors.is_null() {
            return Err(invalid(
                "a disconnect needs an address, and room for results",
            ));
        }
        // SAFETY: the caller's promise.
        let leaving = unsafe {
            let all = array(addresses, count, "the array of addresses")?;
            let places = unmasked(mask, all.len()).into_iter();
            let checked =
                places.map(|at| Ok((at, given(all[at], "an address")?.peer_of(endpoint)?)));
            checked.collect::<Outcome<Vec<_>>>()?
        };
        let forced = mode == PSM2_EP_CLOSE_FORCE || timeout < 0;
        if !forced {
            endpoint.wait(timeout_of(timeout), |open| {
                let busy = open.requests.destinations();
                let settled = leaving.iter().all(|(_, peer)| !busy.contains(peer));
                Ok(settled.then_some(()))
            })?;
        }
        endpoint.with(|open| {
            let (busy, mut worst) = (open.requests.destinations(), PSM2_OK);
            for (at, peer) in leaving {
                if busy.contains(&peer) && !forced {
                    worst = PSM2_TIMEOUT;
                    // SAFETY: the caller's promise.
                    unsafe { errors.add(at).write(PSM2_TIMEOUT) };
                    continue;
                }
                if busy.contains(&peer) {
                    open.engine.disconnect(peer);
                }
                let address = open.peers.address(&open.engine, peer)?;
                address.disconnected.store(true, Relaxed);
                psm2_epaddr_setctxt(Some(address), ptr::null_mut());
                // SAFETY: the caller's promise.
                unsafe {
                    errors.add(at).write(PSM2_OK);
                    addresses.add(at).write(None);
                }
            }
            open.collect();
            Ok(worst)
        })
    })
}

fn lookup(endpoints: &[&'static Endpoint], id: u64, out: Out<Connection>) -> Outcome {
    let out = given(out, "epconn")?;
    for endpoint in endpoints {
        if let addr @ Some(_) = endpoint.with(|open| open.lookup(id))? {
            let ep = Some(*endpoint);
            out.write(Connection { addr, ep, mq: ep });
            return Ok(PSM2_OK);
        }
    }
    match endpoints {
        [] => Err(closed()),
        _ => Err(Failure::new(PSM2_EPID_UNKNOWN, "this id is not connected")),
    }
}

/// Finds the first endpoint that is connected to `id`.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_ep_epid_lookup(id: u64, out: Out<Connection>) -> Code {
    call(None, || {
        let endpoints = initialized()?.endpoints.clone();
        lookup(&endpoints, id, out)
    })
}

/// Finds one endpoint's address for `id`.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_ep_epid_lookup2(ep: Ep, id: u64, out: Out<Connection>) -> Code {
    call(ep, || lookup(ep.as_slice(), id, out))
}

/// Whether shared memory carries the link to `id`. Before there is one, the ids are compared.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_ep_epid_share_memory(ep: Ep, id: u64, result: Out<c_int>) -> Code {
    call(ep, || {
        let endpoint = given(ep, "the endpoint")?;
        let is_ours = |lid| cards().iter().any(|unit| unit.lid == lid);
        let is_near = || {
            psm2_epid_nid(id) == psm2_epid_nid(endpoint.id) || epid::lid_of(id).is_some_and(is_ours)
        };
        let shares = endpoint.with(|Open { engine, .. }| {
            let device = engine.find_peer(id).and_then(|peer| engine.device_of(peer));
            let has_shm = engine.devices().any(|name| Way::of(name) == Way::Shm);
            Ok(match device {
                Some(name) => Way::of(name) != Way::Network,
                None => id == endpoint.id || (has_shm && is_near()),
            })
        })?;
        given(result, "the result")?.write(shares.into());
        Ok(PSM2_OK)
    })
}
