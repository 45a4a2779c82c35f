//! Our layouts and numbers against the kernel's `hfi1_user.h` and the vendor's `opa_user.h`.

use std::mem::offset_of;

use tagwire_core::header_queue::{self, Flags};
use tagwire_core::mmio::Field;
use tagwire_devices::hfi1::packet::{Header, bth, kdeth, lrh, pbc};
use tagwire_devices::hfi1::{Events, Status};
use tagwire_os_linux::hfi1::abi::{self, BaseInfo, ContextInfo, StatusPage, UserInfo};
use tagwire_tests::c_header::HeaderCheck;
use tagwire_tests::{c_constants, c_struct};

#[test]
#[ignore = "needs the kernel's headers; run by make cards"]
fn the_kernel_interface_is_that_of_hfi1_user_h() {
    let mut check = HeaderCheck::new(&["rdma/hfi/hfi1_user.h"]);
    c_constants!(
        check,
        abi::HFI1_USER_SWMAJOR,
        abi::HFI1_USER_SWMINOR,
        abi::HFI1_SWMAJOR_SHIFT,
        abi::HFI1_CAP_DMA_RTAIL,
        abi::HFI1_CAP_MULTI_PKT_EGR,
        abi::HFI1_POLL_TYPE_ANYRCV,
        abi::HFI1_IOCTL_ASSIGN_CTXT,
        abi::HFI1_IOCTL_CTXT_INFO,
        abi::HFI1_IOCTL_USER_INFO,
        abi::HFI1_IOCTL_RECV_CTRL,
        abi::HFI1_IOCTL_POLL_TYPE,
        abi::HFI1_IOCTL_ACK_EVENT,
        abi::HFI1_IOCTL_SET_PKEY,
        abi::HFI1_IOCTL_CTXT_RESET,
        abi::HFI1_IOCTL_GET_VERS,
    );
    c_struct!(check, UserInfo = "struct hfi1_user_info" {
        userversion, pad, subctxt_cnt, subctxt_id, uuid,
    });
    c_struct!(check, ContextInfo = "struct hfi1_ctxt_info" {
        runtime_flags, rcvegr_size, num_active, unit, ctxt, subctxt, rcvtids, credits, numa_node,
        rec_cpu, send_ctxt, egrtids, rcvhdrq_cnt, rcvhdrq_entsize, sdma_ring_size,
    });
    c_struct!(check, BaseInfo = "struct hfi1_base_info" {
        hw_version, sw_version, jkey, padding1, bthqp, sc_credits_addr, pio_bufbase_sop,
        pio_bufbase, rcvhdr_bufbase, rcvegr_bufbase, sdma_comp_bufbase, user_regbase,
        events_bufbase, status_bufbase, rcvhdrtail_base, subctxt_uregbase, subctxt_rcvegrbuf,
        subctxt_rcvhdrbuf,
    });
    c_struct!(check, StatusPage = "struct hfi1_status" { dev, port });

    for (name, ours) in [
        ("HFI1_EVENT_FROZEN", Events::FROZEN.bits()),
        ("HFI1_EVENT_LINKDOWN", Events::LINK_DOWN.bits()),
        ("HFI1_EVENT_LID_CHANGE", Events::LID_CHANGE.bits()),
        ("HFI1_EVENT_LMC_CHANGE", Events::LMC_CHANGE.bits()),
        ("HFI1_EVENT_SL2VL_CHANGE", Events::SL2VL_CHANGE.bits()),
        ("HFI1_STATUS_IB_READY", Status::LINK_ACTIVE.bits()),
        ("HFI1_STATUS_IB_CONF", Status::LINK_CONFIGURED.bits()),
        ("HFI1_STATUS_HWERROR", Status::FATAL.bits()),
        ("8 * ur_rcvhdrhead", header_queue::HEAD_REGISTER as u64),
        (
            "8 * ur_rcvegrindextail",
            header_queue::EAGER_TAIL_REGISTER as u64,
        ),
        (
            "8 * ur_rcvegrindexhead",
            header_queue::EAGER_HEAD_REGISTER as u64,
        ),
    ] {
        check.value(name, ours.into());
    }

    // Their struct starts with the eight bytes of the PBC.
    check.size("struct hfi1_pkt_header", 8 + size_of::<Header>());
    for (theirs, offset, size) in [
        ("lrh[0]", offset_of!(Header, link), 2),
        ("lrh[1]", offset_of!(Header, destination), 2),
        ("lrh[2]", offset_of!(Header, length), 2),
        ("lrh[3]", offset_of!(Header, source), 2),
        ("bth[0]", offset_of!(Header, operation), 4),
        ("bth[1]", offset_of!(Header, target), 4),
        ("bth[2]", offset_of!(Header, sequence), 4),
        ("kdeth.ver_tid_offset", offset_of!(Header, kdeth), 4),
        ("kdeth.jkey", offset_of!(Header, job_key), 2),
        ("kdeth.hcrc", offset_of!(Header, crc), 2),
        ("kdeth.swdata", offset_of!(Header, software), 28),
    ] {
        check.field("struct hfi1_pkt_header", theirs, 8 + offset, size);
    }
    println!("{} values agree", check.run().unwrap());
}

#[test]
#[ignore = "needs libpsm2-dev; run by make cards"]
fn the_bit_fields_are_those_of_opa_user_h() {
    let mut check = HeaderCheck::new(&["opa_user.h"]);
    check.flag("-I/usr/include/hfi1diag");
    check.flag("-I/usr/include/hfi1diag/linux-x86_64");
    check
        .define("#define BITS(name) ((unsigned long long)HFI_##name##_MASK << HFI_##name##_SHIFT)");
    let bits = |field: Field| field.put(u64::MAX);
    let ours_in_kdeth = bits(kdeth::SOURCE) | bits(kdeth::INLINE) | bits(kdeth::PADDING);
    for (theirs, ours) in [
        ("BITS(PBC_LENGTHDWS)", bits(pbc::LENGTH)),
        ("BITS(PBC_VL)", bits(pbc::LANE)),
        ("1 << HFI_PBC_CREDITRETURN_SHIFT", bits(pbc::RETURN_CREDITS)),
        ("1 << HFI_PBC_DCINFO_SHIFT", bits(pbc::CHANNEL_HIGH)),
        ("BITS(LRH_SC)", bits(lrh::CHANNEL)),
        ("BITS(LRH_SL)", bits(lrh::LEVEL)),
        ("HFI_LRH_BTH", lrh::NEXT_IS_BTH),
        ("HFI_LRH_PKTLEN_MASK", bits(lrh::LENGTH)),
        ("BITS(BTH_OPCODE)", bits(bth::OPCODE)),
        ("BITS(BTH_QP)", bits(bth::QUEUE_PAIR)),
        ("(1 << HFI_BTH_SUBCTXT_SHIFT) - 1", bits(bth::CONTEXT)),
        ("BITS(BTH_SUBCTXT)", bits(bth::SUBCONTEXT)),
        ("7 << HFI_KHDR_TINYLEN_SHIFT", bits(kdeth::SUBCONTEXT)),
        ("BITS(KHDR_KVER)", bits(kdeth::VERSION)),
        ("HFI_KHDR_MSGSEQ_MASK", ours_in_kdeth),
        ("BITS(RHF_USE_EGRBFR)", bits(Flags::USES_EAGER)),
        ("BITS(RHF_EGRBFR_INDEX)", bits(Flags::EAGER_INDEX)),
        ("BITS(RHF_SEQ)", bits(Flags::SEQUENCE)),
        ("BITS(RHF_EGRBFR_OFFSET) << 32", bits(Flags::EAGER_OFFSET)),
        ("BITS(RHF_HDRQ_OFFSET) << 32", bits(Flags::HEADER_OFFSET)),
        ("1ULL * HFI_RHF_TIDERR << 32", bits(Flags::TID_ERROR)),
        ("RCVHQ_RCV_TYPE_EAGER", Flags::EAGER as u64),
        ("HFI_MESSAGE_HDR_SIZE", header_queue::HEADER as u64),
        ("HFI_CRC_SIZE_IN_BYTES", header_queue::CRC as u64),
    ] {
        check.value(theirs, ours.into());
    }
    println!("{} values agree", check.run().unwrap());
}
