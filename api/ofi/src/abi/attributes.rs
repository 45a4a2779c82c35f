//! What `fi_getinfo` describes, and what objects are opened with.

use std::ffi::{c_char, c_int, c_void};

use super::arguments::*;
use super::declare::structures;
use super::handle::*;
use super::transfers::IoVec;

structures! {
    Info <= fi_info {
        next: *mut Info,
        caps: u64,
        mode: u64,
        addr_format: u32,
        src_addrlen: usize,
        dest_addrlen: usize,
        src_addr: Buffer,
        dest_addr: Buffer,
        handle: *mut Fid,
        tx_attr: Part<TxAttr>,
        rx_attr: Part<RxAttr>,
        ep_attr: Part<EpAttr>,
        domain_attr: Part<DomainAttr>,
        fabric_attr: Part<FabricAttr>,
    }

    TxAttr <= fi_tx_attr {
        caps: u64,
        mode: u64,
        op_flags: u64,
        msg_order: u64,
        comp_order: u64,
        inject_size: usize,
        size: usize,
        iov_limit: usize,
        rma_iov_limit: usize,
    }

    RxAttr <= fi_rx_attr {
        caps: u64,
        mode: u64,
        op_flags: u64,
        msg_order: u64,
        comp_order: u64,
        total_buffered_recv: usize,
        size: usize,
        iov_limit: usize,
    }

    EpAttr <= fi_ep_attr {
        r#type: c_int,
        protocol: u32,
        protocol_version: u32,
        max_msg_size: usize,
        msg_prefix_size: usize,
        max_order_raw_size: usize,
        max_order_war_size: usize,
        max_order_waw_size: usize,
        mem_tag_format: u64,
        tx_ctx_cnt: usize,
        rx_ctx_cnt: usize,
        auth_key_size: usize,
        auth_key: Buffer,
    }

    DomainAttr <= fi_domain_attr {
        domain: *mut Fid,
        name: Text,
        threading: c_int,
        control_progress: c_int,
        data_progress: c_int,
        resource_mgmt: c_int,
        av_type: c_int,
        mr_mode: c_int,
        mr_key_size: usize,
        cq_data_size: usize,
        cq_cnt: usize,
        ep_cnt: usize,
        tx_ctx_cnt: usize,
        rx_ctx_cnt: usize,
        max_ep_tx_ctx: usize,
        max_ep_rx_ctx: usize,
        max_ep_stx_ctx: usize,
        max_ep_srx_ctx: usize,
        cntr_cnt: usize,
        mr_iov_limit: usize,
        caps: u64,
        mode: u64,
        auth_key: Buffer,
        auth_key_size: usize,
        max_err_data: usize,
        mr_cnt: usize,
    }

    FabricAttr = fi_fabric_attr {
        fabric: *mut Fid,
        name: Text,
        prov_name: Text,
        prov_version: u32,
        api_version: u32,
    }

    AvAttr = fi_av_attr {
        r#type: c_int,
        rx_ctx_bits: c_int,
        count: usize,
        ep_per_node: usize,
        name: Text,
        map_addr: *mut c_void,
        flags: u64,
    }

    MrAttr <= fi_mr_attr {
        mr_iov: Array<IoVec>,
        iov_count: usize,
        access: u64,
        offset: u64,
        requested_key: u64,
        context: Context,
        auth_key_size: usize,
        auth_key: Buffer,
    }

    CqAttr <= fi_cq_attr {
        size: usize,
        flags: u64,
        format: c_int,
        wait_obj: c_int,
        signaling_vector: c_int,
        wait_cond: c_int,
        wait_set: Object,
    }

    CntrAttr <= fi_cntr_attr {
        events: c_int,
        wait_obj: c_int,
        wait_set: Object,
        flags: u64,
    }

    EqAttr = fi_eq_attr {
        size: usize,
        flags: u64,
        wait_obj: c_int,
        signaling_vector: c_int,
        wait_set: Object,
    }

    WaitAttr = fi_wait_attr {
        wait_obj: c_int,
        flags: u64,
    }

    AtomicAttr = fi_atomic_attr {
        count: usize,
        size: usize,
    }

    Alias = fi_alias {
        fid: Out,
        flags: u64,
    }

    Provider = fi_provider {
        version: u32,
        fi_version: u32,
        context: [usize; 4],
        name: *const c_char,
        getinfo: extern "C" fn(
            u32, Text, Text, u64, Option<&Info>, Option<&mut Part<Info>>,
        ) -> c_int,
        fabric: extern "C" fn(Option<&FabricAttr>, Out, Context) -> c_int,
        cleanup: extern "C" fn(),
    }
}
