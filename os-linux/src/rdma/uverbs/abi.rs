//! The commands of `rdma/ib_user_verbs.h` and `rdma/mlx4-abi.h` that we use, under their own names.
//!
//! Where the kernel's request starts with the address of the response, [`Context`](super::Context)
//! fills it in.

#![allow(missing_docs, non_camel_case_types)]

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const IB_USER_VERBS_CMD_GET_CONTEXT: u32 = 0;
pub const IB_USER_VERBS_CMD_QUERY_DEVICE: u32 = 1;
pub const IB_USER_VERBS_CMD_QUERY_PORT: u32 = 2;
pub const IB_USER_VERBS_CMD_ALLOC_PD: u32 = 3;
pub const IB_USER_VERBS_CMD_REG_MR: u32 = 9;
pub const IB_USER_VERBS_CMD_DEREG_MR: u32 = 13;
pub const IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL: u32 = 17;
pub const IB_USER_VERBS_CMD_CREATE_CQ: u32 = 18;
pub const IB_USER_VERBS_CMD_DESTROY_CQ: u32 = 20;
pub const IB_USER_VERBS_CMD_CREATE_QP: u32 = 24;
pub const IB_USER_VERBS_CMD_MODIFY_QP: u32 = 26;
pub const IB_USER_VERBS_CMD_DESTROY_QP: u32 = 27;
pub const IB_UVERBS_QPT_RC: u8 = 2;

pub const MLX4_IB_UVERBS_NO_DEV_CAPS_ABI_VERSION: u64 = 3;
pub const MLX4_IB_UVERBS_ABI_VERSION: u64 = 4;
pub const MLX4_USER_DEV_CAP_LARGE_CQE: u32 = 1;

/// Declares structures without padding, and lists their fields for the comparison with C.
macro_rules! structures {
    ($($name:ident { $($field:ident: $kind:ty,)* })*) => {
        $(
            #[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
            #[repr(C)]
            pub struct $name { $(pub $field: $kind,)* }
        )*

        /// Each structure's name and size, with the name, offset and size of each field. A field
        /// whose name starts with `skipped` stands for several that we do not read.
        pub const LAYOUTS: &[(&str, usize, &[(&str, usize, usize)])] = &[$((
            stringify!($name),
            size_of::<$name>(),
            &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$kind>()),)*],
        ),)*];
    };
}

structures! {
    ib_uverbs_cmd_hdr { command: u32, in_words: u16, out_words: u16, }
    ib_uverbs_async_event_desc { element: u64, event_type: u32, reserved: u32, }
    ib_uverbs_comp_event_desc { cq_handle: u64, }

    ib_uverbs_get_context { response: u64, }
    ib_uverbs_get_context_resp { async_fd: u32, num_comp_vectors: u32, }

    ib_uverbs_query_device { response: u64, }
    ib_uverbs_query_device_resp {
        skipped_to_cqe: [u32; 19], max_cqe: u32,
        skipped_to_responder: [u32; 2], max_qp_rd_atom: u32,
        skipped_to_requester: [u32; 2], max_qp_init_rd_atom: u32,
        skipped: [u32; 18],
    }

    ib_uverbs_query_port { response: u64, port_num: u8, reserved: [u8; 7], }
    ib_uverbs_query_port_resp {
        port_cap_flags: u32, max_msg_sz: u32,
        skipped_to_lid: [u16; 7], lid: u16,
        skipped_to_mtu: [u8; 4], active_mtu: u8,
        skipped_to_flags: [u8; 9], flags: u8, reserved: u8,
    }

    ib_uverbs_alloc_pd { response: u64, }
    ib_uverbs_alloc_pd_resp { pd_handle: u32, }

    ib_uverbs_reg_mr {
        response: u64, start: u64, length: u64, hca_va: u64, pd_handle: u32, access_flags: u32,
    }
    ib_uverbs_reg_mr_resp { mr_handle: u32, lkey: u32, rkey: u32, }
    ib_uverbs_dereg_mr { mr_handle: u32, }

    ib_uverbs_create_comp_channel { response: u64, }
    ib_uverbs_create_comp_channel_resp { fd: u32, }

    ib_uverbs_create_cq {
        response: u64, user_handle: u64, cqe: u32, comp_vector: u32, comp_channel: i32,
        reserved: u32,
    }
    ib_uverbs_create_cq_resp { cq_handle: u32, cqe: u32, }
    ib_uverbs_destroy_cq { response: u64, cq_handle: u32, reserved: u32, }
    ib_uverbs_destroy_cq_resp { comp_events_reported: u32, async_events_reported: u32, }

    ib_uverbs_create_qp {
        response: u64, user_handle: u64, pd_handle: u32, send_cq_handle: u32, recv_cq_handle: u32,
        srq_handle: u32, max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32, sq_sig_all: u8, qp_type: u8, is_srq: u8, reserved: u8,
    }
    ib_uverbs_create_qp_resp {
        qp_handle: u32, qpn: u32, max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32,
        max_recv_sge: u32, max_inline_data: u32, reserved: u32,
    }
    ib_uverbs_qp_dest {
        dgid: [u8; 16], flow_label: u32, dlid: u16, reserved: u16, sgid_index: u8, hop_limit: u8,
        traffic_class: u8, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
    }
    ib_uverbs_modify_qp {
        dest: ib_uverbs_qp_dest, alt_dest: ib_uverbs_qp_dest, qp_handle: u32, attr_mask: u32,
        qkey: u32, rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32,
        pkey_index: u16, alt_pkey_index: u16, qp_state: u8, cur_qp_state: u8, path_mtu: u8,
        path_mig_state: u8, en_sqd_async_notify: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8,
        min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        alt_port_num: u8, alt_timeout: u8, reserved: [u8; 2],
    }
    ib_uverbs_destroy_qp { response: u64, qp_handle: u32, reserved: u32, }
    ib_uverbs_destroy_qp_resp { events_reported: u32, }

    mlx4_ib_alloc_ucontext_resp_v3 { qp_tab_size: u32, bf_reg_size: u16, bf_regs_per_page: u16, }
    mlx4_ib_alloc_ucontext_resp {
        dev_caps: u32, qp_tab_size: u32, bf_reg_size: u16, bf_regs_per_page: u16, cqe_size: u32,
    }
    mlx4_ib_alloc_pd_resp { pdn: u32, reserved: u32, }
    mlx4_ib_create_cq { buf_addr: u64, db_addr: u64, }
    mlx4_ib_create_cq_resp { cqn: u32, reserved: u32, }
    mlx4_ib_create_qp {
        buf_addr: u64, db_addr: u64, log_sq_bb_count: u8, log_sq_stride: u8, sq_no_prefetch: u8,
        reserved: u8, inl_recv_sz: u32,
    }
}
