//! The little of `infiniband/verbs.h` that we use, under its own names.
//!
//! What the library allocates is declared only up to the last field that we read.

#![allow(missing_docs, non_camel_case_types)]

use core::ffi::{c_char, c_int, c_void};

use zerocopy::FromZeros;

pub const IBV_QPT_RC: u32 = 2;
pub const IBV_WR_RDMA_WRITE: u32 = 0;
pub const IBV_WR_SEND_WITH_IMM: u32 = 3;
pub const IBV_WR_RDMA_READ: u32 = 4;
pub const IBV_WR_ATOMIC_CMP_AND_SWP: u32 = 5;
pub const IBV_WR_ATOMIC_FETCH_AND_ADD: u32 = 6;
pub const IBV_QPS_ERR: u32 = 6;
pub const IBV_EVENT_QP_LAST_WQE_REACHED: u32 = 16;
pub const IBV_ATOMIC_NONE: u32 = 0;
pub const IBV_ATOMIC_GLOB: u32 = 2;
pub const IBV_ACCESS_ON_DEMAND: u32 = 1 << 6;
pub const IBV_ACCESS_RELAXED_ORDERING: u32 = 1 << 20;
pub const IBV_ODP_SUPPORT_IMPLICIT: u64 = 1 << 1;
pub const IBV_ODP_SUPPORT_WRITE: u32 = 1 << 2;
pub const IBV_ODP_SUPPORT_READ: u32 = 1 << 3;
pub const IBV_FORK_DISABLED: c_int = 0;
pub const IBV_SEND_FENCE: u32 = 1;
pub const IBV_SEND_SIGNALED: u32 = 1 << 1;
pub const IBV_SEND_INLINE: u32 = 1 << 3;
pub const IBV_WC_RECV: u32 = 1 << 7;
pub const IBV_WC_WITH_IMM: u32 = 1 << 1;

/// The syndrome that each `ibv_wc_status` stands for, from `IBV_WC_SUCCESS` on.
pub const SYNDROMES: [u8; 17] = [
    0, 0x01, 0x02, 0x03, 0x04, 0x05, 0x06, 0x10, 0x11, 0x12, 0x13, 0x14, 0x15, 0x16, 0x20, 0x21,
    0x22,
];

pub enum ibv_device {}
pub enum ibv_pd {}
pub enum ibv_cq {}
pub enum ibv_srq {}

/// The calls on the path of a message are inline functions in C, which go through this table.
#[repr(C)]
pub struct ibv_context {
    pub device: *mut ibv_device,
    before_poll_cq: [usize; 11],
    pub poll_cq: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    pub req_notify_cq: unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int,
    before_post_srq_recv: [usize; 7],
    pub post_srq_recv: Option<
        unsafe extern "C" fn(*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
    >,
    before_post_send: [usize; 4],
    pub post_send:
        unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int,
    pub post_recv:
        unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
    after_post_recv: [usize; 5],
    cmd_fd: c_int,
    pub async_fd: c_int,
}

/// The end of `verbs_context`, which lies just before the `ibv_context` of every provider since
/// rdma-core 17.
#[repr(C)]
pub struct verbs_context_end {
    pub query_device_ex: Option<
        unsafe extern "C" fn(
            *mut ibv_context,
            *const c_void,
            *mut ibv_device_attr_ex,
            usize,
        ) -> c_int,
    >,
    later_calls: [usize; 10],
    placeholder: u64,
    pub sz: usize,
}

#[derive(FromZeros)]
#[repr(C)]
pub struct ibv_device_attr_ex {
    orig_attr: ibv_device_attr,
    comp_mask: u32,
    pub general_odp_caps: u64,
    pub rc_odp_caps: u32,
    rest: [u32; 3],
}

#[derive(FromZeros)]
#[repr(C)]
pub struct ibv_srq_init_attr {
    srq_context: usize,
    pub max_wr: u32,
    pub max_sge: u32,
    srq_limit: u32,
}

#[derive(FromZeros)]
#[repr(C)]
pub struct ibv_async_event {
    /// The address of the object that it is about.
    pub element: usize,
    pub event_type: u32,
}

#[repr(C)]
pub struct ibv_comp_channel {
    context: *mut ibv_context,
    pub fd: c_int,
}

#[repr(C)]
pub struct ibv_mr {
    context_pd_addr_length: [usize; 4],
    handle: u32,
    pub lkey: u32,
    pub rkey: u32,
}

#[repr(C)]
pub struct ibv_qp {
    contexts_pd_cqs_srq: [usize; 6],
    handle: u32,
    pub qp_num: u32,
}

#[derive(FromZeros)]
#[repr(C)]
pub struct ibv_device_attr {
    before_vendor_part_id: [u32; 25],
    pub vendor_part_id: u32,
    before_max_cqe: [u32; 7],
    pub max_cqe: u32,
    max_mr_pd: [u32; 2],
    pub max_qp_rd_atom: u32,
    max_ee_res_rd_atom: [u32; 2],
    pub max_qp_init_rd_atom: u32,
    max_ee_init_rd_atom: u32,
    pub atomic_cap: u32,
    before_max_srq: [u32; 11],
    pub max_srq: u32,
    pub max_srq_wr: u32,
    rest: [u32; 2],
    alignment: [u64; 0],
}

#[derive(FromZeros)]
#[repr(C)]
pub struct ibv_port_attr {
    state_max_mtu: [u32; 2],
    pub active_mtu: u32,
    gid_tbl_len_cap_flags: [u32; 2],
    pub max_msg_sz: u32,
    counters_pkey_tbl_len: [u16; 5],
    pub lid: u16,
    before_flags: [u8; 11],
    pub flags: u8,
    /// Later versions have more fields.
    rest: [u32; 8],
}

#[derive(FromZeros)]
#[repr(C)]
pub struct ibv_qp_cap {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}

#[repr(C)]
pub struct ibv_qp_init_attr {
    pub qp_context: *mut c_void,
    pub send_cq: *mut ibv_cq,
    pub recv_cq: *mut ibv_cq,
    pub srq: *mut c_void,
    pub cap: ibv_qp_cap,
    pub qp_type: u32,
    pub sq_sig_all: c_int,
}

#[derive(FromZeros)]
#[repr(C)]
pub struct ibv_global_route {
    pub dgid: [u64; 2],
    pub flow_label: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

#[derive(FromZeros)]
#[repr(C)]
pub struct ibv_ah_attr {
    pub grh: ibv_global_route,
    pub dlid: u16,
    pub sl: u8,
    pub src_path_bits: u8,
    pub static_rate: u8,
    pub is_global: u8,
    pub port_num: u8,
}

#[derive(FromZeros)]
#[repr(C)]
pub struct ibv_qp_attr {
    pub qp_state: u32,
    pub cur_qp_state: u32,
    pub path_mtu: u32,
    pub path_mig_state: u32,
    pub qkey: u32,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub dest_qp_num: u32,
    pub qp_access_flags: u32,
    pub cap: ibv_qp_cap,
    pub ah_attr: ibv_ah_attr,
    pub alt_ah_attr: ibv_ah_attr,
    pub pkey_index: u16,
    pub alt_pkey_index: u16,
    pub en_sqd_async_notify: u8,
    pub sq_draining: u8,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub port_num: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    pub alt_port_num: u8,
    pub alt_timeout: u8,
    pub rate_limit: u32,
}

#[derive(Clone, Copy, FromZeros)]
#[repr(C)]
pub struct ibv_sge {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

#[derive(FromZeros)]
#[repr(C)]
pub struct ibv_send_wr {
    pub wr_id: u64,
    next: usize,
    pub sg_list: *mut ibv_sge,
    pub num_sge: c_int,
    pub opcode: u32,
    pub send_flags: u32,
    pub imm_data: u32,
    pub remote_addr: u64,
    pub rkey: u32,
    rest: [u64; 9],
}

/// `ibv_send_wr`, for an atomic.
#[derive(FromZeros)]
#[repr(C)]
pub struct ibv_atomic_wr {
    pub wr_id: u64,
    next: usize,
    pub sg_list: *mut ibv_sge,
    pub num_sge: c_int,
    pub opcode: u32,
    pub send_flags: u32,
    imm_data: u32,
    pub remote_addr: u64,
    pub compare_add: u64,
    pub swap: u64,
    pub rkey: u32,
    rest: [u64; 7],
}

#[repr(C)]
pub struct ibv_recv_wr {
    pub wr_id: u64,
    pub next: *mut ibv_recv_wr,
    pub sg_list: *mut ibv_sge,
    pub num_sge: c_int,
}

#[derive(Clone, Copy, zerocopy::FromBytes)]
#[repr(C)]
pub struct ibv_wc {
    pub wr_id: u64,
    pub status: u32,
    pub opcode: u32,
    pub vendor_err: u32,
    pub byte_len: u32,
    pub imm_data: u32,
    pub qp_num: u32,
    src_qp: u32,
    pub wc_flags: u32,
    rest: [u32; 2],
}

macro_rules! functions {
    (
        $($name:ident($($argument:ty),*) $(-> $result:ty)?;)*
        @optional $($newer:ident($($parameter:ty),*) -> $returned:ty;)*
    ) => {
        /// The functions that the library exports.
        pub struct Functions {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub(super) $newer: Option<unsafe extern "C" fn($($parameter),*) -> $returned>,)*
        }

        impl Functions {
            /// Looks each up, or returns the name of one that is missing.
            ///
            /// # Safety
            /// `find` gives the addresses of libibverbs' functions, which stay loaded.
            pub unsafe fn load(find: impl Fn(&str) -> Option<*mut c_void>) -> Result<Self, &'static str> {
                Ok(Self {$(
                    $name: {
                        let address = find(stringify!($name)).ok_or(stringify!($name))?;
                        // SAFETY: the caller's promise, and this is the function's type.
                        unsafe {
                            core::mem::transmute::<*mut c_void, unsafe extern "C" fn($($argument),*) $(-> $result)?>(address)
                        }
                    },
                )* $(
                    // SAFETY: as above.
                    $newer: find(stringify!($newer)).map(|address| unsafe {
                        core::mem::transmute::<*mut c_void, unsafe extern "C" fn($($parameter),*) -> $returned>(address)
                    }),
                )*})
            }
        }
    };
}

functions! {
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_get_device_name(*mut ibv_device) -> *const c_char;
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event(*mut ibv_async_event);
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, u32);
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    ibv_destroy_srq(*mut ibv_srq) -> c_int;
    ibv_fork_init() -> c_int;
    @optional
    ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, u32) -> *mut ibv_mr;
    ibv_is_fork_initialized() -> c_int;
}
