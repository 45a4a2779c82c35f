//! The tables of data transfers, their arguments and their completions.

use std::ffi::c_int;

use super::arguments::*;
use super::declare::structures;
use super::handle::*;

/// The union in a triggered context, as a threshold uses it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Trigger(pub TriggerThreshold, usize);

structures! {
    IoVec = iovec {
        iov_base: Buffer,
        iov_len: usize,
    }

    Ioc = fi_ioc {
        addr: Buffer,
        count: usize,
    }

    RmaIov = fi_rma_iov {
        addr: u64,
        len: usize,
        key: u64,
    }

    RmaIoc = fi_rma_ioc {
        addr: u64,
        count: usize,
        key: u64,
    }

    Msg = fi_msg {
        msg_iov: Array<IoVec>,
        desc: Desc,
        iov_count: usize,
        addr: FiAddr,
        context: Context,
        data: u64,
    }

    MsgTagged = fi_msg_tagged {
        msg_iov: Array<IoVec>,
        desc: Desc,
        iov_count: usize,
        addr: FiAddr,
        tag: u64,
        ignore: u64,
        context: Context,
        data: u64,
    }

    MsgRma = fi_msg_rma {
        msg_iov: Array<IoVec>,
        desc: Desc,
        iov_count: usize,
        addr: FiAddr,
        rma_iov: Array<RmaIov>,
        rma_iov_count: usize,
        context: Context,
        data: u64,
    }

    MsgAtomic = fi_msg_atomic {
        msg_iov: Array<Ioc>,
        desc: Desc,
        iov_count: usize,
        addr: FiAddr,
        rma_iov: Array<RmaIoc>,
        rma_iov_count: usize,
        datatype: c_int,
        op: c_int,
        context: Context,
        data: u64,
    }

    TriggerThreshold = fi_trigger_threshold {
        cntr: Object,
        threshold: usize,
    }

    TriggeredContext = fi_triggered_context {
        event_type: c_int,
        trigger: Trigger,
    }

    DeferredWork = fi_deferred_work {
        context: [usize; 8],
        threshold: u64,
        triggering_cntr: Object,
        completion_cntr: Object,
        op_type: c_int,
        op: Buffer,
    }

    MsgFetch = fi_msg_fetch {
        msg_iov: Array<Ioc>,
        desc: Desc,
        iov_count: usize,
    }

    OpMsg = fi_op_msg {
        ep: Object,
        msg: Msg,
        flags: u64,
    }

    OpTagged = fi_op_tagged {
        ep: Object,
        msg: MsgTagged,
        flags: u64,
    }

    OpRma = fi_op_rma {
        ep: Object,
        msg: MsgRma,
        flags: u64,
    }

    OpAtomic = fi_op_atomic {
        ep: Object,
        msg: MsgAtomic,
        flags: u64,
    }

    OpFetchAtomic = fi_op_fetch_atomic {
        ep: Object,
        msg: MsgAtomic,
        fetch: MsgFetch,
        flags: u64,
    }

    OpCompareAtomic = fi_op_compare_atomic {
        ep: Object,
        msg: MsgAtomic,
        fetch: MsgFetch,
        compare: MsgFetch,
        flags: u64,
    }

    OpCntr = fi_op_cntr {
        cntr: Object,
        value: u64,
    }

    CqEntry = fi_cq_entry {
        op_context: usize,
    }

    CqMsgEntry = fi_cq_msg_entry {
        op_context: usize,
        flags: u64,
        len: usize,
    }

    CqDataEntry = fi_cq_data_entry {
        op_context: usize,
        flags: u64,
        len: usize,
        buf: usize,
        data: u64,
    }

    CqTaggedEntry = fi_cq_tagged_entry {
        op_context: usize,
        flags: u64,
        len: usize,
        buf: usize,
        data: u64,
        tag: u64,
    }

    CqErrEntry = fi_cq_err_entry {
        op_context: usize,
        flags: u64,
        len: usize,
        buf: usize,
        data: u64,
        tag: u64,
        olen: usize,
        err: c_int,
        prov_errno: c_int,
        err_data: usize,
        err_data_size: usize,
        src_addr: FiAddr,
    }

    MsgOps<T> = fi_ops_msg {
        size: usize,
        recv: extern "C" fn(Handle<T>, Buffer, usize, Desc, FiAddr, Context) -> isize,
        recvv: extern "C" fn(Handle<T>, Array<IoVec>, Desc, usize, FiAddr, Context) -> isize,
        recvmsg: extern "C" fn(Handle<T>, Option<&Msg>, u64) -> isize,
        send: extern "C" fn(Handle<T>, Buffer, usize, Desc, FiAddr, Context) -> isize,
        sendv: extern "C" fn(Handle<T>, Array<IoVec>, Desc, usize, FiAddr, Context) -> isize,
        sendmsg: extern "C" fn(Handle<T>, Option<&Msg>, u64) -> isize,
        inject: extern "C" fn(Handle<T>, Buffer, usize, FiAddr) -> isize,
        senddata: extern "C" fn(
            Handle<T>, Buffer, usize, Desc, u64, FiAddr, Context,
        ) -> isize,
        injectdata: extern "C" fn(Handle<T>, Buffer, usize, u64, FiAddr) -> isize,
    }

    TaggedOps<T> = fi_ops_tagged {
        size: usize,
        recv: extern "C" fn(
            Handle<T>, Buffer, usize, Desc, FiAddr, u64, u64, Context,
        ) -> isize,
        recvv: extern "C" fn(
            Handle<T>, Array<IoVec>, Desc, usize, FiAddr, u64, u64, Context,
        ) -> isize,
        recvmsg: extern "C" fn(Handle<T>, Option<&MsgTagged>, u64) -> isize,
        send: extern "C" fn(Handle<T>, Buffer, usize, Desc, FiAddr, u64, Context) -> isize,
        sendv: extern "C" fn(
            Handle<T>, Array<IoVec>, Desc, usize, FiAddr, u64, Context,
        ) -> isize,
        sendmsg: extern "C" fn(Handle<T>, Option<&MsgTagged>, u64) -> isize,
        inject: extern "C" fn(Handle<T>, Buffer, usize, FiAddr, u64) -> isize,
        senddata: extern "C" fn(
            Handle<T>, Buffer, usize, Desc, u64, FiAddr, u64, Context,
        ) -> isize,
        injectdata: extern "C" fn(Handle<T>, Buffer, usize, u64, FiAddr, u64) -> isize,
    }

    RmaOps<T> = fi_ops_rma {
        size: usize,
        read: extern "C" fn(
            Handle<T>, Buffer, usize, Desc, FiAddr, u64, u64, Context,
        ) -> isize,
        readv: extern "C" fn(
            Handle<T>, Array<IoVec>, Desc, usize, FiAddr, u64, u64, Context,
        ) -> isize,
        readmsg: extern "C" fn(Handle<T>, Option<&MsgRma>, u64) -> isize,
        write: extern "C" fn(
            Handle<T>, Buffer, usize, Desc, FiAddr, u64, u64, Context,
        ) -> isize,
        writev: extern "C" fn(
            Handle<T>, Array<IoVec>, Desc, usize, FiAddr, u64, u64, Context,
        ) -> isize,
        writemsg: extern "C" fn(Handle<T>, Option<&MsgRma>, u64) -> isize,
        inject: extern "C" fn(Handle<T>, Buffer, usize, FiAddr, u64, u64) -> isize,
        writedata: extern "C" fn(
            Handle<T>, Buffer, usize, Desc, u64, FiAddr, u64, u64, Context,
        ) -> isize,
        injectdata: extern "C" fn(Handle<T>, Buffer, usize, u64, FiAddr, u64, u64) -> isize,
    }

    AtomicOps<T> = fi_ops_atomic {
        size: usize,
        write: extern "C" fn(
            Handle<T>, Buffer, usize, Desc, FiAddr, u64, u64, c_int, c_int, Context,
        ) -> isize,
        writev: extern "C" fn(
            Handle<T>, Array<Ioc>, Desc, usize, FiAddr, u64, u64, c_int, c_int, Context,
        ) -> isize,
        writemsg: extern "C" fn(Handle<T>, Option<&MsgAtomic>, u64) -> isize,
        inject: extern "C" fn(
            Handle<T>, Buffer, usize, FiAddr, u64, u64, c_int, c_int,
        ) -> isize,
        readwrite: extern "C" fn(
            Handle<T>, Buffer, usize, Desc, Buffer, Desc, FiAddr, u64, u64, c_int, c_int,
            Context,
        ) -> isize,
        readwritev: extern "C" fn(
            Handle<T>, Array<Ioc>, Desc, usize, Array<Ioc>, Desc, usize, FiAddr, u64, u64,
            c_int, c_int, Context,
        ) -> isize,
        readwritemsg: extern "C" fn(
            Handle<T>, Option<&MsgAtomic>, Array<Ioc>, Desc, usize, u64,
        ) -> isize,
        compwrite: extern "C" fn(
            Handle<T>, Buffer, usize, Desc, Buffer, Desc, Buffer, Desc, FiAddr, u64, u64,
            c_int, c_int, Context,
        ) -> isize,
        compwritev: extern "C" fn(
            Handle<T>, Array<Ioc>, Desc, usize, Array<Ioc>, Desc, usize, Array<Ioc>, Desc,
            usize, FiAddr, u64, u64, c_int, c_int, Context,
        ) -> isize,
        compwritemsg: extern "C" fn(
            Handle<T>, Option<&MsgAtomic>, Array<Ioc>, Desc, usize, Array<Ioc>, Desc, usize,
            u64,
        ) -> isize,
        writevalid: extern "C" fn(Handle<T>, c_int, c_int, Option<&mut usize>) -> c_int,
        readwritevalid: extern "C" fn(Handle<T>, c_int, c_int, Option<&mut usize>) -> c_int,
        compwritevalid: extern "C" fn(Handle<T>, c_int, c_int, Option<&mut usize>) -> c_int,
    }
}

/// Each shorter format of a completion is the start of the tagged one.
macro_rules! shorten {
    ($($format:ident { $($field:ident),+ })*) => {$(
        impl From<CqTaggedEntry> for $format {
            #[inline(always)]
            fn from(entry: CqTaggedEntry) -> Self {
                Self { $($field: entry.$field),+ }
            }
        }
    )*};
}

shorten! {
    CqEntry { op_context }
    CqMsgEntry { op_context, flags, len }
    CqDataEntry { op_context, flags, len, buf, data }
}
