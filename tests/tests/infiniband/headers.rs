//! Our layouts and numbers against those of the C headers.

use std::mem::offset_of;

use tagwire_core::device::Direction;
use tagwire_core::mmio::{Dma, Region, Scratch};
use tagwire_core::rings::{
    self, CompletionMemory, CompletionRing, Generation, MappedBus, OwnedRing, Page, Record, Slots,
    register,
};
use tagwire_devices::mellanox::{encode, layout};
use tagwire_devices::rdma::path::{Mask, Port, Transition};
use tagwire_devices::rdma::{Access, Piece, Work, alarm};
use tagwire_devices::verbs::abi as verbs;
use tagwire_os_linux::rdma::uverbs::abi as uverbs;
use tagwire_tests::c_header::{HeaderCheck, field_size};
use tagwire_tests::{c_constants, c_struct};

/// `c_struct!` without the size, for a structure of which we declare only a part.
macro_rules! c_fields {
    ($check:expr, $rust:ty = $c:literal { $($field:ident $(= $name:literal)?),* $(,)? }) => {$(
        let size = field_size(|value: &$rust| &raw const value.$field);
        $check.field($c, [$($name,)? stringify!($field)][0], offset_of!($rust, $field), size);
    )*};
}

#[test]
#[ignore = "needs libibverbs-dev; run by make cards"]
fn hermon_agrees_with_mlx4dv() {
    use layout::*;
    let mut check = HeaderCheck::new(&["infiniband/mlx4dv.h"]);
    c_struct!(check, Control = "struct mlx4_wqe_ctrl_seg" { flags = "srcrb_flags", immediate = "imm" });
    c_struct!(check, RemoteAddress = "struct mlx4_wqe_raddr_seg" { address = "raddr", key = "rkey" });
    c_struct!(check, Data = "struct mlx4_wqe_data_seg" { len = "byte_count", key = "lkey", address = "addr" });
    c_struct!(check, HermonCompletion = "struct mlx4_cqe" {
        pair = "vlan_my_qpn", immediate = "immed_rss_invalid", len = "byte_cnt",
        kind = "owner_sr_opcode",
    });
    c_struct!(check, HermonCompletion = "struct mlx4_err_cqe" {
        pair = "vlan_my_qpn", vendor = "vendor_err", syndrome, kind = "owner_sr_opcode",
    });
    for (name, ours) in [
        ("MLX4_OPCODE_RDMA_WRITE", OPCODE_RDMA_WRITE.into()),
        ("MLX4_OPCODE_SEND_IMM", OPCODE_SEND_IMMEDIATE.into()),
        ("MLX4_OPCODE_RDMA_READ", OPCODE_RDMA_READ.into()),
        (
            "MLX4_RECV_OPCODE_SEND_IMM",
            HERMON_RECEIVED_IMMEDIATE.into(),
        ),
        ("MLX4_CQE_OPCODE_ERROR", HERMON_ERROR.into()),
        ("MLX4_CQE_OPCODE_MASK", HERMON_OPCODE_MASK.into()),
        ("MLX4_CQE_IS_SEND_MASK", HERMON_IS_SEND.into()),
        ("MLX4_CQE_QPN_MASK", PAIR_MASK.into()),
        ("MLX4_WQE_CTRL_CQ_UPDATE", HERMON_SIGNALLED.into()),
        ("MLX4_INLINE_SEG", INLINE.into()),
        ("MLX4_INLINE_ALIGN", rings::CHUNK as i128),
        ("MLX4_INVALID_LKEY", rings::INVALID_KEY.into()),
        ("MLX4_SEND_DOORBELL", register::HERMON_SEND as i128),
        ("MLX4_CQ_DOORBELL", register::COMPLETION as i128),
    ] {
        check.value(name, ours);
    }
    check.run().unwrap();
}

#[test]
#[ignore = "needs libibverbs-dev; run by make cards"]
fn a_hermon_request_has_the_bytes_that_mlx4dv_makes() {
    let mut check = HeaderCheck::new(&["infiniband/mlx4dv.h"]);
    check.define(
        "static unsigned char byte(int at) {
            struct {
                struct mlx4_wqe_ctrl_seg control;
                struct mlx4_wqe_raddr_seg remote;
                struct mlx4_wqe_data_seg data;
            } request = {.remote = {htobe64(0x1122334455667788), htobe32(0x99aabbcc)}};
            mlx4dv_set_ctrl_seg(&request.control, MLX4_OPCODE_RDMA_READ, sizeof request / 16,
                                MLX4_WQE_CTRL_CQ_UPDATE, 0);
            mlx4dv_set_data_seg(&request.data, 0x12345, 0x0708090a, 0x01020304);
            return ((unsigned char *)&request)[at];
        }",
    );
    let piece = |address, key| Piece {
        address,
        len: 0x12345,
        key,
    };
    let work = Work::Transfer {
        direction: Direction::Read,
        local: piece(0x0102_0304, 0x0708_090a),
        remote: piece(0x1122_3344_5566_7788, 0x99aa_bbcc),
    };
    let (page, memory) = scratch_card();
    let slots = Slots::new(memory.part(0, 4096).unwrap(), 64, 64, 0).unwrap();
    let mut ring = OwnedRing::new(slots, 1, 0).unwrap();
    ring.post(page.bus(), &encode(Generation::Hermon, work, true));
    for at in 0..48 {
        let byte = memory.at::<u8>(at).unwrap().read();
        check.value(&format!("byte({at})"), byte.into());
    }
    check.run().unwrap();
}

#[test]
#[ignore = "needs libibverbs-dev; run by make cards"]
fn a_hermon_completion_queue_is_owned_and_armed_as_mlx4dv_says() {
    const QUEUE: usize = 1024;
    let (page, memory) = scratch_card();
    let queue = CompletionMemory {
        number: 0x83,
        slots: Slots::new(memory.part(QUEUE, 64).unwrap(), 2, 32, 0).unwrap(),
        consumed: Record::new(&memory, QUEUE + 64).ok(),
        arm: Record::new(&memory, QUEUE + 68).ok(),
    };
    let mut ring = CompletionRing::new(Generation::Hermon, queue).unwrap();
    ring.arm(page.bus());
    let owner = memory.at::<u8>(QUEUE + 31).unwrap().read();
    let doorbell = u32::from_be(memory.at(register::COMPLETION).unwrap().read());

    let mut check = HeaderCheck::new(&["infiniband/mlx4dv.h"]);
    check.value("MLX4_CQE_OWNER_MASK", owner.into());
    // The top four bits number the request, which the header does not describe.
    check.value("MLX4_CQ_DB_REQ_NOT | 0x83", (doorbell << 4 >> 4).into());
    check.run().unwrap();
}

/// A page of memory, which also takes the doorbells.
fn scratch_card() -> (Page<MappedBus>, Region<Dma>) {
    let memory = Scratch::new(4096).unwrap();
    // SAFETY: one thread uses both.
    let (doorbells, memory) = unsafe { (memory.region(), memory.region()) };
    (Page::mapped(doorbells, None).unwrap(), memory)
}

#[test]
#[ignore = "needs linux-libc-dev; run by make cards"]
fn uverbs_agrees_with_the_kernel() {
    use uverbs::*;
    let headers = [
        "rdma/ib_user_verbs.h",
        "rdma/ib_user_ioctl_verbs.h",
        "rdma/mlx4-abi.h",
    ];
    let mut check = HeaderCheck::new(&headers);
    for &(name, size, fields) in LAYOUTS {
        let name = format!("struct {name}");
        check.size(&name, size);
        for &(field, offset, size) in fields.iter().filter(|it| !it.0.starts_with("skipped")) {
            check.field(&name, field, offset, size);
        }
    }
    c_constants!(
        check,
        IB_USER_VERBS_CMD_GET_CONTEXT,
        IB_USER_VERBS_CMD_QUERY_DEVICE,
        IB_USER_VERBS_CMD_QUERY_PORT,
        IB_USER_VERBS_CMD_ALLOC_PD,
        IB_USER_VERBS_CMD_REG_MR,
        IB_USER_VERBS_CMD_DEREG_MR,
        IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL,
        IB_USER_VERBS_CMD_CREATE_CQ,
        IB_USER_VERBS_CMD_DESTROY_CQ,
        IB_USER_VERBS_CMD_CREATE_QP,
        IB_USER_VERBS_CMD_MODIFY_QP,
        IB_USER_VERBS_CMD_DESTROY_QP,
        IB_UVERBS_QPT_RC,
        MLX4_IB_UVERBS_NO_DEV_CAPS_ABI_VERSION,
        MLX4_IB_UVERBS_ABI_VERSION,
        MLX4_USER_DEV_CAP_LARGE_CQE,
    );
    for (name, flag) in Access::all().iter_names() {
        check.value(&format!("IB_UVERBS_ACCESS_{name}"), flag.bits().into());
    }
    check.value("IB_UVERBS_QPF_GRH_REQUIRED", Port::GLOBAL_REQUIRED.into());
    check.run().unwrap();
}

#[test]
#[ignore = "needs libibverbs-dev; run by make cards"]
fn verbs_agrees_with_its_header() {
    use verbs::*;
    let mut check = HeaderCheck::new(&["infiniband/verbs.h", "infiniband/mlx4dv.h"]);
    c_fields!(check, ibv_context = "struct ibv_context" {
        device, poll_cq = "ops.poll_cq", req_notify_cq = "ops.req_notify_cq",
        post_send = "ops.post_send", post_recv = "ops.post_recv", async_fd,
        post_srq_recv = "ops.post_srq_recv",
    });
    for (field, offset) in [
        (
            "query_device_ex",
            offset_of!(verbs_context_end, query_device_ex),
        ),
        ("sz", offset_of!(verbs_context_end, sz)),
    ] {
        let distance = format!(
            "offsetof(struct verbs_context, context) - offsetof(struct verbs_context, {field})"
        );
        check.value(&distance, (size_of::<verbs_context_end>() - offset) as i128);
    }
    c_fields!(check, ibv_device_attr_ex = "struct ibv_device_attr_ex" {
        general_odp_caps = "odp_caps.general_caps",
        rc_odp_caps = "odp_caps.per_transport_caps.rc_odp_caps",
    });
    c_struct!(check, ibv_srq_init_attr = "struct ibv_srq_init_attr" {
        max_wr = "attr.max_wr", max_sge = "attr.max_sge",
    });
    c_struct!(check, ibv_atomic_wr = "struct ibv_send_wr" {
        wr_id, sg_list, num_sge, opcode, send_flags, remote_addr = "wr.atomic.remote_addr",
        compare_add = "wr.atomic.compare_add", swap = "wr.atomic.swap", rkey = "wr.atomic.rkey",
    });
    c_struct!(check, ibv_async_event = "struct ibv_async_event" { element, event_type });
    c_fields!(check, ibv_comp_channel = "struct ibv_comp_channel" { fd });
    c_fields!(check, ibv_mr = "struct ibv_mr" { lkey, rkey });
    c_fields!(check, ibv_qp = "struct ibv_qp" { qp_num });
    c_fields!(check, ibv_port_attr = "struct ibv_port_attr" { active_mtu, max_msg_sz, lid, flags });
    check.value(
        &format!(
            "sizeof(struct ibv_port_attr) <= {}",
            size_of::<ibv_port_attr>()
        ),
        1,
    );
    c_struct!(check, ibv_device_attr = "struct ibv_device_attr" {
        vendor_part_id, max_cqe, max_qp_rd_atom, max_qp_init_rd_atom, atomic_cap, max_srq,
        max_srq_wr,
    });
    c_struct!(check, ibv_qp_cap = "struct ibv_qp_cap" {
        max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data,
    });
    c_struct!(check, ibv_qp_init_attr = "struct ibv_qp_init_attr" {
        qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all,
    });
    c_struct!(check, ibv_global_route = "struct ibv_global_route" {
        dgid, flow_label, sgid_index, hop_limit, traffic_class,
    });
    c_struct!(check, ibv_ah_attr = "struct ibv_ah_attr" { grh, dlid, sl, is_global, port_num, });
    c_struct!(check, ibv_qp_attr = "struct ibv_qp_attr" {
        qp_state, path_mtu, rq_psn, sq_psn, dest_qp_num, qp_access_flags, ah_attr, pkey_index,
        max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num, timeout, retry_cnt, rnr_retry,
    });
    c_struct!(check, ibv_sge = "struct ibv_sge" { addr, length, lkey });
    c_struct!(check, ibv_send_wr = "struct ibv_send_wr" {
        wr_id, sg_list, num_sge, opcode, send_flags, imm_data,
        remote_addr = "wr.rdma.remote_addr", rkey = "wr.rdma.rkey",
    });
    c_struct!(check, ibv_recv_wr = "struct ibv_recv_wr" { wr_id, next, sg_list, num_sge });
    c_struct!(check, ibv_wc = "struct ibv_wc" {
        wr_id, status, opcode, vendor_err, byte_len, imm_data, qp_num, wc_flags,
    });
    c_constants!(
        check,
        IBV_QPT_RC,
        IBV_WR_RDMA_WRITE,
        IBV_WR_SEND_WITH_IMM,
        IBV_WR_RDMA_READ,
        IBV_WR_ATOMIC_CMP_AND_SWP,
        IBV_WR_ATOMIC_FETCH_AND_ADD,
        IBV_QPS_ERR,
        IBV_EVENT_QP_LAST_WQE_REACHED,
        IBV_ATOMIC_NONE,
        IBV_ATOMIC_GLOB,
        IBV_ACCESS_ON_DEMAND,
        IBV_ACCESS_RELAXED_ORDERING,
        IBV_ODP_SUPPORT_IMPLICIT,
        IBV_ODP_SUPPORT_WRITE,
        IBV_ODP_SUPPORT_READ,
        IBV_FORK_DISABLED,
        IBV_SEND_FENCE,
        IBV_SEND_SIGNALED,
        IBV_SEND_INLINE,
        IBV_WC_RECV,
        IBV_WC_WITH_IMM,
        alarm::IBV_EVENT_CQ_ERR,
        alarm::IBV_EVENT_DEVICE_FATAL,
    );
    for (name, flag) in Access::all().iter_names() {
        check.value(&format!("IBV_ACCESS_{name}"), flag.bits().into());
    }
    for (name, flag) in Mask::all().iter_names() {
        check.value(&format!("IBV_QP_{name}"), flag.bits().into());
    }
    check.value("IBV_QPS_INIT", Transition::INIT.into());
    check.value("IBV_QPS_RTR", Transition::READY_TO_RECEIVE.into());
    check.value("IBV_QPS_RTS", Transition::READY_TO_SEND.into());
    let table = SYNDROMES.map(|code| code.to_string()).join(",");
    check.define(&format!("static const int ours[] = {{{table}}};"));
    for (status, syndrome) in [
        ("LOC_LEN", "LOCAL_LENGTH"),
        ("LOC_QP_OP", "LOCAL_QP_OP"),
        ("LOC_PROT", "LOCAL_PROT"),
        ("WR_FLUSH", "WR_FLUSH"),
        ("MW_BIND", "MW_BIND"),
        ("BAD_RESP", "BAD_RESP"),
        ("LOC_ACCESS", "LOCAL_ACCESS"),
        ("REM_INV_REQ", "REMOTE_INVAL_REQ"),
        ("REM_ACCESS", "REMOTE_ACCESS"),
        ("REM_OP", "REMOTE_OP"),
        ("RETRY_EXC", "TRANSPORT_RETRY_EXC"),
        ("RNR_RETRY_EXC", "RNR_RETRY_EXC"),
        ("REM_ABORT", "REMOTE_ABORTED"),
    ] {
        check.value(
            &format!("ours[IBV_WC_{status}_ERR] == MLX4_CQE_SYNDROME_{syndrome}_ERR"),
            1,
        );
    }
    check.run().unwrap();
}
