//! The calls on an endpoint that move no data.

use super::Endpoint;
use crate::abi::*;
use crate::error::{Errno, Result, posted, required, status};

pub static CALLS: EpOps = EpOps {
    size: size_of::<EpOps>(),
    cancel,
    getopt,
    setopt,
    tx_ctx,
    rx_ctx,
    rx_size_left: missing,
    tx_size_left: missing,
};

pub static CONNECTION_CALLS: CmOps = CmOps {
    size: size_of::<CmOps>(),
    setname: missing,
    getname,
    getpeer: missing,
    connect: missing,
    listen: missing,
    accept: missing,
    reject: missing,
    shutdown: missing,
    join: missing,
};

pub static COLLECTIVE_CALLS: CollectiveOps = CollectiveOps {
    size: size_of::<CollectiveOps>(),
    barrier: missing,
    broadcast: missing,
    alltoall: missing,
    allreduce: missing,
    allgather: missing,
    reduce_scatter: missing,
    reduce: missing,
    scatter: missing,
    gather: missing,
    msg: missing,
};

/// It is no error if the operation is past cancelling: its completion then tells.
extern "C" fn cancel(this: Handle<Endpoint>, context: Context) -> isize {
    posted(|| {
        let _visit = this.gate.enter();
        let mut port = this.port.get().ok_or(Errno(FI_EOPBADSTATE))?.borrow_mut();
        let engine = &mut port.engine;
        let pending = [&this.receive, &this.transmit]
            .into_iter()
            .flat_map(|side| engine.pending(side.reports().queue));
        let named: Vec<_> = pending
            .filter(|(_, posted)| *posted == context as u64)
            .collect();
        named
            .into_iter()
            .any(|(operation, _)| engine.cancel(operation));
        Ok(())
    })
}

fn check_option(level: c_int, name: c_int, len: usize) -> Result {
    match (level, name) {
        (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV) if len >= size_of::<usize>() => Ok(()),
        (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV) => Err(Errno(FI_ETOOSMALL)),
        _ => Err(Errno(FI_ENOPROTOOPT)),
    }
}

extern "C" fn getopt(
    this: Handle<Endpoint>,
    level: c_int,
    name: c_int,
    value: Buffer,
    len: Option<&mut usize>,
) -> c_int {
    status(|| {
        let _visit = this.gate.enter();
        check_option(
            level,
            name,
            std::mem::replace(required(len)?, size_of::<usize>()),
        )?;
        value.cast().set(0, this.min_multi_recv.get());
        Ok(())
    })
}

extern "C" fn setopt(
    this: Handle<Endpoint>,
    level: c_int,
    name: c_int,
    value: Buffer,
    len: usize,
) -> c_int {
    status(|| {
        let _visit = this.gate.enter();
        check_option(level, name, len)?;
        this.min_multi_recv.set(value.cast().read()?);
        Ok(())
    })
}

extern "C" fn tx_ctx(
    this: Handle<Endpoint>,
    index: c_int,
    attr: Option<&TxAttr>,
    out: Out,
    context: Context,
) -> c_int {
    let attr = attr.map(|attr| (attr.caps, attr.op_flags));
    status(|| {
        let _visit = this.gate.enter();
        out.give(Endpoint::open_context(
            this,
            FI_CLASS_TX_CTX,
            index,
            attr,
            context,
        )?)
    })
}

extern "C" fn rx_ctx(
    this: Handle<Endpoint>,
    index: c_int,
    attr: Option<&RxAttr>,
    out: Out,
    context: Context,
) -> c_int {
    let attr = attr.map(|attr| (attr.caps, attr.op_flags));
    status(|| {
        let _visit = this.gate.enter();
        out.give(Endpoint::open_context(
            this,
            FI_CLASS_RX_CTX,
            index,
            attr,
            context,
        )?)
    })
}

extern "C" fn getname(this: Handle<Endpoint>, into: Buffer, room: Option<&mut usize>) -> c_int {
    status(|| {
        let _visit = this.gate.enter();
        this.domain
            .format
            .store(this.name()?, into, required(room)?)
    })
}
