//! The heads of libfabric's objects, and their tables of control calls. `T` is our type for the
//! object.

use std::ffi::c_int;

use super::arguments::*;
use super::attributes::*;
use super::declare::structures;
use super::handle::*;
use super::transfers::*;

structures! {
    FidFabric<T> = fid_fabric {
        fid: Fid,
        ops: &'static FabricOps<T>,
        api_version: u32,
    }

    FabricOps<T> <= fi_ops_fabric {
        size: usize,
        domain: extern "C" fn(Handle<T>, Option<&Info>, Out, Context) -> c_int,
        passive_ep: Missing,
        eq_open: extern "C" fn(Handle<T>, Option<&EqAttr>, Out, Context) -> c_int,
        wait_open: extern "C" fn(Handle<T>, Option<&WaitAttr>, Out) -> c_int,
        trywait: extern "C" fn(Handle<T>, Array<Object>, c_int) -> c_int,
    }

    FidDomain<T> = fid_domain {
        fid: Fid,
        ops: &'static DomainOps<T>,
        mr: &'static MrOps<T>,
    }

    DomainOps<T> <= fi_ops_domain {
        size: usize,
        av_open: extern "C" fn(Handle<T>, Option<&mut AvAttr>, Out, Context) -> c_int,
        cq_open: extern "C" fn(Handle<T>, Option<&mut CqAttr>, Out, Context) -> c_int,
        endpoint: extern "C" fn(Handle<T>, Option<&Info>, Out, Context) -> c_int,
        scalable_ep: extern "C" fn(Handle<T>, Option<&Info>, Out, Context) -> c_int,
        cntr_open: extern "C" fn(Handle<T>, Option<&CntrAttr>, Out, Context) -> c_int,
        poll_open: extern "C" fn(Handle<T>, Buffer, Out) -> c_int,
        stx_ctx: extern "C" fn(Handle<T>, Option<&TxAttr>, Out, Context) -> c_int,
        srx_ctx: extern "C" fn(Handle<T>, Option<&RxAttr>, Out, Context) -> c_int,
        query_atomic: extern "C" fn(
            Handle<T>, c_int, c_int, Option<&mut AtomicAttr>, u64,
        ) -> c_int,
        query_collective: Missing,
    }

    FidMr = fid_mr {
        fid: Fid,
        mem_desc: Desc,
        key: u64,
    }

    MrOps<T> = fi_ops_mr {
        size: usize,
        reg: extern "C" fn(
            Handle<T>, Buffer, usize, u64, u64, u64, u64, Out, Context,
        ) -> c_int,
        regv: extern "C" fn(
            Handle<T>, Array<IoVec>, usize, u64, u64, u64, u64, Out, Context,
        ) -> c_int,
        regattr: extern "C" fn(Handle<T>, Option<&MrAttr>, u64, Out) -> c_int,
    }

    FidAv<T> = fid_av {
        fid: Fid,
        ops: &'static AvOps<T>,
    }

    AvOps<T> <= fi_ops_av {
        size: usize,
        insert: extern "C" fn(Handle<T>, Buffer, usize, Array<FiAddr>, u64, Buffer) -> c_int,
        insertsvc: extern "C" fn(Handle<T>, Text, Text, Array<FiAddr>, u64, Buffer) -> c_int,
        insertsym: extern "C" fn(
            Handle<T>, Text, usize, Text, usize, Array<FiAddr>, u64, Buffer,
        ) -> c_int,
        remove: extern "C" fn(Handle<T>, Array<FiAddr>, usize, u64) -> c_int,
        lookup: extern "C" fn(Handle<T>, FiAddr, Buffer, Option<&mut usize>) -> c_int,
        straddr: extern "C" fn(Handle<T>, Buffer, Buffer, Option<&mut usize>) -> *const u8,
        av_set: Missing,
    }

    FidCq<T> = fid_cq {
        fid: Fid,
        ops: &'static CqOps<T>,
    }

    CqOps<T> <= fi_ops_cq {
        size: usize,
        read: extern "C" fn(Handle<T>, Buffer, usize) -> isize,
        readfrom: extern "C" fn(Handle<T>, Buffer, usize, Array<FiAddr>) -> isize,
        readerr: extern "C" fn(Handle<T>, Buffer, u64) -> isize,
        sread: extern "C" fn(Handle<T>, Buffer, usize, Buffer, c_int) -> isize,
        sreadfrom: extern "C" fn(
            Handle<T>, Buffer, usize, Array<FiAddr>, Buffer, c_int,
        ) -> isize,
        signal: extern "C" fn(Handle<T>) -> c_int,
        strerror: extern "C" fn(Handle<T>, c_int, Buffer, Buffer, usize) -> *const u8,
    }

    FidCntr<T> = fid_cntr {
        fid: Fid,
        ops: &'static CntrOps<T>,
    }

    CntrOps<T> <= fi_ops_cntr {
        size: usize,
        read: extern "C" fn(Handle<T>) -> u64,
        readerr: extern "C" fn(Handle<T>) -> u64,
        add: extern "C" fn(Handle<T>, u64) -> c_int,
        set: extern "C" fn(Handle<T>, u64) -> c_int,
        wait: extern "C" fn(Handle<T>, u64, c_int) -> c_int,
        adderr: extern "C" fn(Handle<T>, u64) -> c_int,
        seterr: extern "C" fn(Handle<T>, u64) -> c_int,
    }

    FidEq<T> = fid_eq {
        fid: Fid,
        ops: &'static EqOps<T>,
    }

    EqOps<T> = fi_ops_eq {
        size: usize,
        read: extern "C" fn(Handle<T>, Array<u32>, Buffer, usize, u64) -> isize,
        readerr: extern "C" fn(Handle<T>, Buffer, u64) -> isize,
        write: extern "C" fn(Handle<T>, u32, Buffer, usize, u64) -> isize,
        sread: extern "C" fn(
            Handle<T>, Array<u32>, Buffer, usize, c_int, u64,
        ) -> isize,
        strerror: extern "C" fn(Handle<T>, c_int, Buffer, Buffer, usize) -> *const u8,
    }

    FidWait<T> = fid_wait {
        fid: Fid,
        ops: &'static WaitOps<T>,
    }

    WaitOps<T> = fi_ops_wait {
        size: usize,
        wait: extern "C" fn(Handle<T>, c_int) -> c_int,
    }

    FidPoll<T> = fid_poll {
        fid: Fid,
        ops: &'static PollOps<T>,
    }

    PollOps<T> = fi_ops_poll {
        size: usize,
        poll: extern "C" fn(Handle<T>, Array<Context>, c_int) -> c_int,
        poll_add: extern "C" fn(Handle<T>, Object, u64) -> c_int,
        poll_del: extern "C" fn(Handle<T>, Object, u64) -> c_int,
    }

    FidEp<T> = fid_ep {
        fid: Fid,
        ops: &'static EpOps<T>,
        cm: &'static CmOps<T>,
        msg: &'static MsgOps<T>,
        rma: &'static RmaOps<T>,
        tagged: &'static TaggedOps<T>,
        atomic: &'static AtomicOps<T>,
        collective: &'static CollectiveOps,
    }

    EpOps<T> <= fi_ops_ep {
        size: usize,
        cancel: extern "C" fn(Handle<T>, Context) -> isize,
        getopt: extern "C" fn(Handle<T>, c_int, c_int, Buffer, Option<&mut usize>) -> c_int,
        setopt: extern "C" fn(Handle<T>, c_int, c_int, Buffer, usize) -> c_int,
        tx_ctx: extern "C" fn(Handle<T>, c_int, Option<&TxAttr>, Out, Context) -> c_int,
        rx_ctx: extern "C" fn(Handle<T>, c_int, Option<&RxAttr>, Out, Context) -> c_int,
        rx_size_left: Missing,
        tx_size_left: Missing,
    }

    CmOps<T> = fi_ops_cm {
        size: usize,
        setname: Missing,
        getname: extern "C" fn(Handle<T>, Buffer, Option<&mut usize>) -> c_int,
        getpeer: Missing,
        connect: Missing,
        listen: Missing,
        accept: Missing,
        reject: Missing,
        shutdown: Missing,
        join: Missing,
    }

    CollectiveOps <= fi_ops_collective {
        size: usize,
        barrier: Missing,
        broadcast: Missing,
        alltoall: Missing,
        allreduce: Missing,
        allgather: Missing,
        reduce_scatter: Missing,
        reduce: Missing,
        scatter: Missing,
        gather: Missing,
        msg: Missing,
    }
}
