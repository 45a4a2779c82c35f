//! The calls of `fi_fabric(3)`.

use super::domain;
use crate::abi::*;
use crate::completion::events::EventQueue;
use crate::completion::poll::trywait;
use crate::completion::wait::WaitSet;
use crate::domain::Fabric;
use crate::info::limits::NAME;
use crate::libfabric;
use crate::object::{Control, fid};

impl Control for Fabric {}

static CALLS: FabricOps<Fabric> = FabricOps {
    size: size_of::<FabricOps<Fabric>>(),
    domain: domain::open,
    passive_ep: missing,
    eq_open: EventQueue::open,
    wait_open: WaitSet::open,
    trywait,
};

pub extern "C" fn open(attr: Option<&FabricAttr>, out: Out, context: Context) -> c_int {
    status(|| {
        libfabric::forward_log();
        if required(attr)?.name.c_str() != Some(NAME) {
            return Err(refuse!(FI_ENODATA, "the only fabric is {NAME:?}"));
        }
        let head = FidFabric {
            fid: fid::<Fabric>(context),
            ops: &CALLS,
            api_version: 0,
        };
        out.give(Fabric { head })
    })
}
