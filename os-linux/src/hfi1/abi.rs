//! The interface of Linux's hfi1 driver, under the names that `rdma/hfi/hfi1_user.h` gives it.

#![allow(missing_docs)]

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const HFI1_USER_SWMAJOR: u32 = 6;
pub const HFI1_USER_SWMINOR: u32 = 3;
pub const HFI1_SWMAJOR_SHIFT: u32 = 16;

pub const HFI1_CAP_DMA_RTAIL: u64 = 1 << 0;
pub const HFI1_CAP_MULTI_PKT_EGR: u64 = 1 << 7;
pub const HFI1_POLL_TYPE_ANYRCV: i32 = 0;

const MAGIC: u32 = 0x1b;

pub const HFI1_IOCTL_ASSIGN_CTXT: u32 = libc::_IOWR::<UserInfo>(MAGIC, 0xe1) as u32;
// The kernel writes these two, whatever their numbers say.
pub const HFI1_IOCTL_CTXT_INFO: u32 = libc::_IOW::<ContextInfo>(MAGIC, 0xe2) as u32;
pub const HFI1_IOCTL_USER_INFO: u32 = libc::_IOW::<BaseInfo>(MAGIC, 0xe3) as u32;
pub const HFI1_IOCTL_RECV_CTRL: u32 = libc::_IOW::<i32>(MAGIC, 0xe8) as u32;
pub const HFI1_IOCTL_POLL_TYPE: u32 = libc::_IOW::<i32>(MAGIC, 0xe9) as u32;
pub const HFI1_IOCTL_ACK_EVENT: u32 = libc::_IOW::<u64>(MAGIC, 0xea) as u32;
pub const HFI1_IOCTL_SET_PKEY: u32 = libc::_IOW::<u16>(MAGIC, 0xeb) as u32;
pub const HFI1_IOCTL_CTXT_RESET: u32 = libc::_IO(MAGIC, 0xec) as u32;
pub const HFI1_IOCTL_GET_VERS: u32 = libc::_IOR::<i32>(MAGIC, 0xee) as u32;

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct UserInfo {
    pub userversion: u32,
    pub pad: u32,
    pub subctxt_cnt: u16,
    pub subctxt_id: u16,
    pub uuid: [u8; 16],
}

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ContextInfo {
    pub runtime_flags: u64,
    pub rcvegr_size: u32,
    pub num_active: u16,
    pub unit: u16,
    pub ctxt: u16,
    pub subctxt: u16,
    pub rcvtids: u16,
    pub credits: u16,
    pub numa_node: u16,
    pub rec_cpu: u16,
    pub send_ctxt: u16,
    pub egrtids: u16,
    pub rcvhdrq_cnt: u16,
    pub rcvhdrq_entsize: u16,
    pub sdma_ring_size: u16,
    pub padding: u16,
}

/// From `sc_credits_addr` on, each field is a token: an offset to map, plus a place in the page.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct BaseInfo {
    pub hw_version: u32,
    pub sw_version: u32,
    pub jkey: u16,
    pub padding1: u16,
    pub bthqp: u32,
    pub sc_credits_addr: u64,
    pub pio_bufbase_sop: u64,
    pub pio_bufbase: u64,
    pub rcvhdr_bufbase: u64,
    pub rcvegr_bufbase: u64,
    pub sdma_comp_bufbase: u64,
    pub user_regbase: u64,
    pub events_bufbase: u64,
    pub status_bufbase: u64,
    pub rcvhdrtail_base: u64,
    pub subctxt_uregbase: u64,
    pub subctxt_rcvegrbuf: u64,
    pub subctxt_rcvhdrbuf: u64,
}

#[repr(C)]
pub struct StatusPage {
    pub dev: u64,
    pub port: u64,
}
