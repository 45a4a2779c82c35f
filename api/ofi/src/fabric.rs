//! The fabric, of which there is one.

use crate::abi::*;
use crate::completion::{EventQueue, WaitSet, trywait};
use crate::domain::Domain;
use crate::error::{refuse, required, status};
use crate::host::Host;
use crate::object::Class;
use crate::provider::NAME;

#[repr(C)]
pub struct Fabric {
    /// libfabric fills in the application's version of the interface.
    pub head: FidFabric,
}

// SAFETY: `head` comes first.
unsafe impl Class for Fabric {
    const CLASSES: &[usize] = &[FI_CLASS_FABRIC];
}

static CALLS: FabricOps = FabricOps {
    size: size_of::<FabricOps>(),
    domain: Domain::open,
    passive_ep: missing,
    eq_open: EventQueue::open,
    wait_open: WaitSet::open,
    trywait,
};

pub extern "C" fn open(attr: Option<&FabricAttr>, out: Out, context: Context) -> c_int {
    status(|| {
        Host::get()?.forward_log();
        if required(attr)?.name.c_str() != Some(NAME) {
            return Err(refuse!(FI_ENODATA, "the only fabric is {NAME:?}"));
        }
        let head = FidFabric {
            fid: Fabric::fid(context),
            ops: &CALLS,
            api_version: 0,
        };
        out.give(Fabric { head })
    })
}
