//! New `fi_info` structures. We allocate them ourselves, because an MPI that links libfabric
//! statically does not export `fi_dupinfo`.

#![allow(unsafe_code)]

use super::arguments::{Buffer, Part};
use super::attributes::Info;
use super::error::Result;

/// Where libfabric 2's `fi_domain_attr` has `max_cntr_value` and then `max_err_cntr_value`.
const COUNTER_LIMITS: usize = 208;

/// An `fi_info` with all its parts, for libfabric to free. `fill` starts from zeros, and stores no
/// pointers but copies on C's heap.
pub fn new_info(fill: impl FnOnce(&mut Info) -> Result) -> Result<Part<Info>> {
    // SAFETY: it holds only numbers and pointers that may be null.
    let mut whole = unsafe { Part::<Info>::zeroed() }?;
    let info = whole.get_mut()?;
    let Err(errno) = add_parts(info).and_then(|()| fill(info)) else {
        return Ok(whole);
    };
    let names = [
        info.domain_attr.get().map(|domain| domain.name.bytes()),
        info.fabric_attr.get().map(|fabric| fabric.name.bytes()),
    ];
    let parts: [Buffer; _] = [
        info.src_addr,
        info.dest_addr,
        info.tx_attr.bytes(),
        info.rx_attr.bytes(),
        info.ep_attr.bytes(),
        info.domain_attr.bytes(),
        info.fabric_attr.bytes(),
        whole.bytes(),
    ];
    for block in names.into_iter().flatten().chain(parts) {
        // SAFETY: each is null or a block of C's heap, which nobody else has seen.
        unsafe { libc::free(block.span(0).start.cast()) };
    }
    Err(errno)
}

fn add_parts(info: &mut Info) -> Result {
    // SAFETY: they hold only numbers and pointers that may be null.
    unsafe {
        info.tx_attr = Part::zeroed()?;
        info.rx_attr = Part::zeroed()?;
        info.ep_attr = Part::zeroed()?;
        info.domain_attr = Part::zeroed()?;
        info.fabric_attr = Part::zeroed()?;
    }
    let limits = info.domain_attr.bytes().skip(COUNTER_LIMITS);
    limits.cast().set(0, [u64::MAX; 2]);
    Ok(())
}
