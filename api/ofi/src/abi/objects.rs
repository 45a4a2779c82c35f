//! The heads of libfabric's objects, and their tables of control calls.

use super::*;
use crate::completion::{CompletionQueue, Counter, EventQueue, PollSet, WaitSet};
use crate::{domain::Domain, endpoint::Endpoint, fabric::Fabric, vector::Vector};

structures! {
    Fid = fid {
        fclass: usize,
        context: Context,
        ops: &'static FidOps,
    }

    FidOps <= fi_ops {
        size: usize,
        close: extern "C" fn(Object) -> c_int,
        bind: extern "C" fn(Object, Object, u64) -> c_int,
        control: extern "C" fn(Object, c_int, Buffer) -> c_int,
        ops_open: Missing,
    }

    FidFabric = fid_fabric {
        fid: Fid,
        ops: &'static FabricOps,
        api_version: u32,
    }

    FabricOps <= fi_ops_fabric {
        size: usize,
        domain: extern "C" fn(Handle<Fabric>, Option<&Info>, Out, Context) -> c_int,
        passive_ep: Missing,
        eq_open: extern "C" fn(Handle<Fabric>, Option<&EqAttr>, Out, Context) -> c_int,
        wait_open: extern "C" fn(Handle<Fabric>, Option<&WaitAttr>, Out) -> c_int,
        trywait: extern "C" fn(Handle<Fabric>, Array<Object>, c_int) -> c_int,
    }

    FidDomain = fid_domain {
        fid: Fid,
        ops: &'static DomainOps,
        mr: &'static MrOps,
    }

    DomainOps <= fi_ops_domain {
        size: usize,
        av_open: extern "C" fn(Handle<Domain>, Option<&mut AvAttr>, Out, Context) -> c_int,
        cq_open: extern "C" fn(Handle<Domain>, Option<&mut CqAttr>, Out, Context) -> c_int,
        endpoint: extern "C" fn(Handle<Domain>, Option<&Info>, Out, Context) -> c_int,
        scalable_ep: extern "C" fn(Handle<Domain>, Option<&Info>, Out, Context) -> c_int,
        cntr_open: extern "C" fn(Handle<Domain>, Option<&CntrAttr>, Out, Context) -> c_int,
        poll_open: extern "C" fn(Handle<Domain>, Buffer, Out) -> c_int,
        stx_ctx: extern "C" fn(Handle<Domain>, Option<&TxAttr>, Out, Context) -> c_int,
        srx_ctx: extern "C" fn(Handle<Domain>, Option<&RxAttr>, Out, Context) -> c_int,
        query_atomic: extern "C" fn(
            Handle<Domain>, c_int, c_int, Option<&mut AtomicAttr>, u64,
        ) -> c_int,
        query_collective: Missing,
    }

    FidMr = fid_mr {
        fid: Fid,
        mem_desc: *mut c_void,
        key: u64,
    }

    MrOps = fi_ops_mr {
        size: usize,
        reg: extern "C" fn(
            Handle<Domain>, Buffer, usize, u64, u64, u64, u64, Out, Context,
        ) -> c_int,
        regv: extern "C" fn(
            Handle<Domain>, Array<IoVec>, usize, u64, u64, u64, u64, Out, Context,
        ) -> c_int,
        regattr: extern "C" fn(Handle<Domain>, Option<&MrAttr>, u64, Out) -> c_int,
    }

    FidAv = fid_av {
        fid: Fid,
        ops: &'static AvOps,
    }

    AvOps <= fi_ops_av {
        size: usize,
        insert: extern "C" fn(Handle<Vector>, Buffer, usize, Array<FiAddr>, u64, Buffer) -> c_int,
        insertsvc: extern "C" fn(Handle<Vector>, Text, Text, Array<FiAddr>, u64, Buffer) -> c_int,
        insertsym: extern "C" fn(
            Handle<Vector>, Text, usize, Text, usize, Array<FiAddr>, u64, Buffer,
        ) -> c_int,
        remove: extern "C" fn(Handle<Vector>, Array<FiAddr>, usize, u64) -> c_int,
        lookup: extern "C" fn(Handle<Vector>, FiAddr, Buffer, Option<&mut usize>) -> c_int,
        straddr: extern "C" fn(Handle<Vector>, Buffer, Buffer, Option<&mut usize>) -> *const u8,
        av_set: Missing,
    }

    FidCq = fid_cq {
        fid: Fid,
        ops: &'static CqOps,
    }

    CqOps <= fi_ops_cq {
        size: usize,
        read: extern "C" fn(Handle<CompletionQueue>, Buffer, usize) -> isize,
        readfrom: extern "C" fn(Handle<CompletionQueue>, Buffer, usize, Array<FiAddr>) -> isize,
        readerr: extern "C" fn(Handle<CompletionQueue>, Buffer, u64) -> isize,
        sread: extern "C" fn(Handle<CompletionQueue>, Buffer, usize, Buffer, c_int) -> isize,
        sreadfrom: extern "C" fn(
            Handle<CompletionQueue>, Buffer, usize, Array<FiAddr>, Buffer, c_int,
        ) -> isize,
        signal: extern "C" fn(Handle<CompletionQueue>) -> c_int,
        strerror: extern "C" fn(Handle<CompletionQueue>, c_int, Buffer, Buffer, usize) -> *const u8,
    }

    FidCntr = fid_cntr {
        fid: Fid,
        ops: &'static CntrOps,
    }

    CntrOps <= fi_ops_cntr {
        size: usize,
        read: extern "C" fn(Handle<Counter>) -> u64,
        readerr: extern "C" fn(Handle<Counter>) -> u64,
        add: extern "C" fn(Handle<Counter>, u64) -> c_int,
        set: extern "C" fn(Handle<Counter>, u64) -> c_int,
        wait: extern "C" fn(Handle<Counter>, u64, c_int) -> c_int,
        adderr: extern "C" fn(Handle<Counter>, u64) -> c_int,
        seterr: extern "C" fn(Handle<Counter>, u64) -> c_int,
    }

    FidEq = fid_eq {
        fid: Fid,
        ops: &'static EqOps,
    }

    EqOps = fi_ops_eq {
        size: usize,
        read: extern "C" fn(Handle<EventQueue>, Option<&mut u32>, Buffer, usize, u64) -> isize,
        readerr: extern "C" fn(Handle<EventQueue>, Buffer, u64) -> isize,
        write: extern "C" fn(Handle<EventQueue>, u32, Buffer, usize, u64) -> isize,
        sread: extern "C" fn(
            Handle<EventQueue>, Option<&mut u32>, Buffer, usize, c_int, u64,
        ) -> isize,
        strerror: extern "C" fn(Handle<EventQueue>, c_int, Buffer, Buffer, usize) -> *const u8,
    }

    FidWait = fid_wait {
        fid: Fid,
        ops: &'static WaitOps,
    }

    WaitOps = fi_ops_wait {
        size: usize,
        wait: extern "C" fn(Handle<WaitSet>, c_int) -> c_int,
    }

    FidPoll = fid_poll {
        fid: Fid,
        ops: &'static PollOps,
    }

    PollOps = fi_ops_poll {
        size: usize,
        poll: extern "C" fn(Handle<PollSet>, Array<Context>, c_int) -> c_int,
        poll_add: extern "C" fn(Handle<PollSet>, Object, u64) -> c_int,
        poll_del: extern "C" fn(Handle<PollSet>, Object, u64) -> c_int,
    }

    FidEp = fid_ep {
        fid: Fid,
        ops: &'static EpOps,
        cm: &'static CmOps,
        msg: &'static MsgOps,
        rma: &'static RmaOps,
        tagged: &'static TaggedOps,
        atomic: &'static AtomicOps,
        collective: &'static CollectiveOps,
    }

    EpOps <= fi_ops_ep {
        size: usize,
        cancel: extern "C" fn(Handle<Endpoint>, Context) -> isize,
        getopt: extern "C" fn(Handle<Endpoint>, c_int, c_int, Buffer, Option<&mut usize>) -> c_int,
        setopt: extern "C" fn(Handle<Endpoint>, c_int, c_int, Buffer, usize) -> c_int,
        tx_ctx: extern "C" fn(Handle<Endpoint>, c_int, Option<&TxAttr>, Out, Context) -> c_int,
        rx_ctx: extern "C" fn(Handle<Endpoint>, c_int, Option<&RxAttr>, Out, Context) -> c_int,
        rx_size_left: Missing,
        tx_size_left: Missing,
    }

    CmOps = fi_ops_cm {
        size: usize,
        setname: Missing,
        getname: extern "C" fn(Handle<Endpoint>, Buffer, Option<&mut usize>) -> c_int,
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
