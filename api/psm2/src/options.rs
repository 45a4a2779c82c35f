//! Options that are read and changed while the library runs.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::*;
use crate::active::PARAMETERS;
use crate::epaddr::Way;
use crate::error::{Failure, Outcome, array, call, given, invalid};
use crate::settings::TRACE_MASK;
use crate::{Endpoint, Epaddr, psm2_epaddr_getctxt, psm2_epaddr_setctxt};

/// An option, with the object that it belongs to.
enum Subject {
    TraceMask,
    Context(&'static Epaddr),
    /// Of an endpoint, as used on one way.
    ServiceLevel(&'static Endpoint, Way),
    EagerLimit(&'static Endpoint, Way),
    /// It has no effect in PSM2 either.
    Obsolete,
    Fixed(u32),
}

impl Subject {
    /// # Safety
    /// `object` is null, or the handle that the option takes.
    unsafe fn of(component: c_uint, object: *const c_void, option: c_int) -> Outcome<Self> {
        // SAFETY: the caller's promise.
        let endpoint = || given(unsafe { object.cast::<Endpoint>().as_ref() }, "the handle");
        // SAFETY: the caller's promise.
        let address = || given(unsafe { object.cast::<Epaddr>().as_ref() }, "the address");
        Ok(match (component, option) {
            (PSM2_COMPONENT_CORE, PSM2_CORE_OPT_DEBUG) => Self::TraceMask,
            (PSM2_COMPONENT_CORE, PSM2_CORE_OPT_EP_CTXT) => Self::Context(address()?),
            (PSM2_COMPONENT_IB, PSM2_IB_OPT_DF_SL) => Self::ServiceLevel(endpoint()?, Way::Network),
            (PSM2_COMPONENT_IB, PSM2_IB_OPT_EP_SL) => {
                Self::ServiceLevel(address()?.endpoint, address()?.way)
            }
            (PSM2_COMPONENT_MQ, PSM2_MQ_RNDV_HFI_SZ) => Self::EagerLimit(endpoint()?, Way::Network),
            (PSM2_COMPONENT_MQ, PSM2_MQ_RNDV_SHM_SZ) => Self::EagerLimit(endpoint()?, Way::Shm),
            (PSM2_COMPONENT_MQ, PSM2_MQ_MAX_SYSBUF_MBYTES) => Self::Obsolete,
            (PSM2_COMPONENT_AM, PSM2_AM_OPT_FRAG_SZ) => Self::Fixed(PARAMETERS.max_request_short),
            (PSM2_COMPONENT_AM, PSM2_AM_OPT_NARGS) => Self::Fixed(PARAMETERS.max_nargs),
            (PSM2_COMPONENT_AM, PSM2_AM_OPT_HANDLERS) => Self::Fixed(PARAMETERS.max_handlers),
            _ => {
                let message = format!("component {component} has no option {option:#x}");
                return Err(invalid(message));
            }
        })
    }

    /// The size of its value, in a buffer of `len` bytes. The header calls a service level 32 bits
    /// wide and the real library 8, so it may be either.
    fn width(&self, len: u64) -> u64 {
        match self {
            Self::Context(_) => size_of::<usize>() as u64,
            Self::ServiceLevel(..) if len < 4 => 1,
            _ => 4,
        }
    }

    fn get(&self) -> Outcome<usize> {
        match *self {
            Self::TraceMask => Ok(TRACE_MASK.load(Relaxed) as usize),
            Self::Context(address) => Ok(psm2_epaddr_getctxt(Some(address)) as usize),
            Self::ServiceLevel(endpoint, _) => endpoint.with(|open| Ok(open.service_level.into())),
            Self::EagerLimit(endpoint, way) => {
                endpoint.with(|open| Ok(open.peers.eager_limit(way)))
            }
            Self::Obsolete => Ok(0),
            Self::Fixed(value) => Ok(value as usize),
        }
    }

    fn set(&self, value: usize) -> Outcome<()> {
        let fixed = |why| Err(Failure::new(PSM2_OPT_READONLY, why));
        match *self {
            Self::TraceMask => TRACE_MASK.store(value as u32, Relaxed),
            Self::Context(address) => psm2_epaddr_setctxt(Some(address), value as *mut c_void),
            Self::ServiceLevel(..) if value > 31 => return Err(invalid("a level is at most 31")),
            Self::ServiceLevel(_, Way::Network) if value != self.get()? => {
                return fixed("the service level is chosen when the endpoint opens: set HFI_SL");
            }
            Self::EagerLimit(endpoint, way) => endpoint.with(|open| {
                open.peers.set_eager_limit(&mut open.engine, way, value);
                Ok(())
            })?,
            Self::ServiceLevel(..) | Self::Obsolete => {}
            Self::Fixed(_) => return fixed("the limits of active messages are fixed"),
        }
        Ok(())
    }
}

/// Changes an option. The context of an address is `value` itself, as in the real library.
///
/// # Safety
/// `object` is the handle that the option takes, and `value` has `len` readable bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_setopt(
    component: c_uint,
    object: *const c_void,
    option: c_int,
    value: *const c_void,
    len: u64,
) -> Code {
    call(None, || {
        // SAFETY: the caller's promise.
        let subject = unsafe { Subject::of(component, object, option) }?;
        let width = subject.width(len);
        subject.set(match subject {
            _ if len < width => return Err(invalid(format!("the value has {width} bytes"))),
            Subject::Context(_) => value as usize,
            _ if value.is_null() => return given(None, "the value"),
            // SAFETY: the caller's promise.
            _ if width == 1 => unsafe { value.cast::<u8>().read() }.into(),
            // SAFETY: the caller's promise.
            _ => (unsafe { value.cast::<u32>().read_unaligned() }) as usize,
        })?;
        Ok(PSM2_OK)
    })
}

/// Reads an option, and sets `len` to its size.
///
/// # Safety
/// `object` is the handle that the option takes, and `value` has `len` writable bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_getopt(
    component: c_uint,
    object: *const c_void,
    option: c_int,
    value: *mut c_void,
    len: Option<&mut u64>,
) -> Code {
    call(None, || {
        // SAFETY: the caller's promise.
        let subject = unsafe { Subject::of(component, object, option) }?;
        let len = given(len, "the length")?;
        let room = std::mem::replace(len, subject.width(*len));
        if room < *len {
            return Err(Failure::new(PSM2_NO_MEMORY, "the value does not fit"));
        }
        let (number, out) = (
            subject.get()?,
            given(std::ptr::NonNull::new(value), "the value")?,
        );
        // SAFETY: the caller's promise.
        unsafe {
            match *len {
                1 => out.cast().write(number as u8),
                4 => out.cast().write_unaligned(number as u32),
                _ => out.cast().write_unaligned(number),
            }
        }
        Ok(PSM2_OK)
    })
}

fn object_of(mq: Ep) -> *const c_void {
    mq.map_or(std::ptr::null(), |mq| std::ptr::from_ref(mq).cast())
}

/// Changes an option of a matched queue.
///
/// # Safety
/// `value` has 4 readable bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_mq_setopt(mq: Ep, option: c_int, value: *const c_void) -> Code {
    // SAFETY: the caller's promise.
    unsafe { psm2_setopt(PSM2_COMPONENT_MQ, object_of(mq), option, value, 4) }
}

/// Reads an option of a matched queue.
///
/// # Safety
/// `value` has 4 writable bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_mq_getopt(mq: Ep, option: c_int, value: *mut c_void) -> Code {
    // SAFETY: the caller's promise.
    unsafe {
        psm2_getopt(
            PSM2_COMPONENT_MQ,
            object_of(mq),
            option,
            value,
            Some(&mut 4),
        )
    }
}

/// Gives the matched queue of an endpoint, after setting these options. As in the real library,
/// though not in its header, every call sets them.
///
/// # Safety
/// `options` has `count` items, each as [`psm2_mq_setopt`] requires.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn psm2_mq_init(
    ep: Ep,
    _order_mask: u64,
    options: *const OptionKey,
    count: c_int,
    mq: Out<Ep>,
) -> Code {
    call(ep, || {
        given(ep, "the endpoint")?.with(|_| Ok(()))?;
        // SAFETY: the caller's promise.
        for OptionKey { key, value } in unsafe { array(options, count, "opts") }? {
            // SAFETY: the caller's promise.
            match unsafe { psm2_mq_setopt(ep, *key as c_int, *value) } {
                PSM2_OK => {}
                handled => return Ok(handled),
            }
        }
        given(mq, "mq")?.write(ep);
        Ok(PSM2_OK)
    })
}

/// Ends the use of a matched queue. What it holds is its endpoint's, and goes when that closes.
#[unsafe(no_mangle)]
pub extern "C" fn psm2_mq_finalize(mq: Ep) -> Code {
    call(mq, || given(mq, "the queue")?.with(|_| Ok(PSM2_OK)))
}
