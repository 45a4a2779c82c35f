//! The constants and layouts of the C headers, which document them. A test compares the two.

#![allow(missing_docs)]

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::MaybeUninit;

use crate::{Endpoint, Epaddr, Request};

/// `psm2_error_t`.
pub type Code = c_uint;
/// `psm2_ep_t`, and also `psm2_mq_t`: an endpoint has one matched queue.
pub type Ep = Option<&'static Endpoint>;
/// `psm2_epaddr_t`.
pub type Addr = Option<&'static Epaddr>;
/// `psm2_mq_req_t`.
pub type Req = Option<&'static Request>;
/// `psm2_uuid_t`.
pub type Uuid = [u8; 16];
/// Where a function puts a result.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

macro_rules! codes {
    ($($name:ident = $value:literal, $meaning:literal;)*) => {
        $(pub const $name: Code = $value;)*
        /// The name, value and meaning of every code.
        pub const CODES: &[(&str, Code, &CStr)] = &[$((stringify!($name), $name, $meaning)),*];
    };
}

codes! {
    PSM2_OK = 0, c"Success";
    PSM2_OK_NO_PROGRESS = 1, c"There was nothing to do";
    PSM2_PARAM_ERR = 3, c"An argument or a setting is not valid";
    PSM2_NO_MEMORY = 4, c"Out of memory";
    PSM2_INIT_NOT_INIT = 5, c"The library is not initialized";
    PSM2_INIT_BAD_API_VERSION = 6, c"The library lacks this version of the interface";
    PSM2_NO_AFFINITY = 7, c"The CPU affinity cannot be set";
    PSM2_INTERNAL_ERR = 8, c"Internal error";
    PSM2_SHMEM_SEGMENT_ERR = 9, c"Shared memory cannot be set up";
    PSM2_OPT_READONLY = 10, c"The option cannot be changed";
    PSM2_TIMEOUT = 11, c"Timed out";
    PSM2_TOO_MANY_ENDPOINTS = 12, c"Too many endpoints";
    PSM2_IS_FINALIZED = 13, c"The library was finalized";
    PSM2_EP_WAS_CLOSED = 20, c"The endpoint is closed";
    PSM2_EP_NO_DEVICE = 21, c"No device is usable";
    PSM2_EP_UNIT_NOT_FOUND = 22, c"There is no such unit or port";
    PSM2_EP_DEVICE_FAILURE = 23, c"A device failed";
    PSM2_EP_CLOSE_TIMEOUT = 24, c"The endpoint closed before all that it sent was taken";
    PSM2_EP_NO_PORTS_AVAIL = 25, c"No context or port is free";
    PSM2_EP_NO_NETWORK = 26, c"The network is down";
    PSM2_EP_INVALID_UUID_KEY = 27, c"The job key is not valid";
    PSM2_EP_NO_RESOURCES = 28, c"The endpoint has reached a limit";
    PSM2_EPID_UNKNOWN = 40, c"Nothing is known of this endpoint id";
    PSM2_EPID_UNREACHABLE = 41, c"The peer cannot be reached";
    PSM2_EPID_INVALID_NODE = 43, c"The peer's host is not compatible";
    PSM2_EPID_INVALID_MTU = 44, c"The peer's MTU is not valid";
    PSM2_EPID_INVALID_UUID_KEY = 45, c"The peer refused us, perhaps for having another job key";
    PSM2_EPID_INVALID_VERSION = 46, c"The peer speaks another version";
    PSM2_EPID_INVALID_CONNECT = 47, c"The peer broke the protocol";
    PSM2_EPID_ALREADY_CONNECTED = 48, c"The peer is connected already";
    PSM2_EPID_NETWORK_ERROR = 49, c"The peer was lost";
    PSM2_EPID_INVALID_PKEY = 50, c"The peer is in another partition";
    PSM2_EPID_PATH_RESOLUTION = 51, c"No path to the peer was found";
    PSM2_MQ_NO_COMPLETIONS = 60, c"Nothing has completed";
    PSM2_MQ_TRUNCATION = 61, c"The message is longer than the buffer";
    PSM2_AM_INVALID_REPLY = 70, c"This active message takes no reply";
    PSM2_IQ_INVALID_QUERY = 71, c"There is no such query";
}

macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr),* $(,)? })*) => {
        $($(pub const $name: $type = $value;)*)*
        /// The name and value of every other constant.
        #[cfg(test)]
        const CONSTANTS: &[(&str, i128)] = &[$($((stringify!($name), $name as i128),)*)*];
    };
}

constants! {
    c_int {
        PSM2_VERNO_MAJOR = 2,
        PSM2_VERNO_MINOR = 2,
        PSM2_VERNO_COMPAT_MAJOR = 1,
        PSM2_EP_OPEN_AFFINITY_SKIP = 0,
        PSM2_EP_OPEN_AFFINITY_SET = 1,
        PSM2_EP_OPEN_AFFINITY_FORCE = 2,
        PSM2_EP_CLOSE_GRACEFUL = 0,
        PSM2_EP_CLOSE_FORCE = 1,
        PSM2_CORE_OPT_DEBUG = 0x101,
        PSM2_CORE_OPT_EP_CTXT = 0x102,
        PSM2_IB_OPT_DF_SL = 0x201,
        PSM2_IB_OPT_EP_SL = 0x202,
        PSM2_MQ_RNDV_HFI_SZ = 0x301,
        PSM2_MQ_RNDV_SHM_SZ = 0x302,
        PSM2_MQ_MAX_SYSBUF_MBYTES = 0x303,
        PSM2_AM_OPT_FRAG_SZ = 0x401,
        PSM2_AM_OPT_NARGS = 0x402,
        PSM2_AM_OPT_HANDLERS = 0x403,
        PSM2_AM_FLAG_NOREPLY = 2,
    }
    c_uint {
        PSM2_COMPONENT_CORE = 0,
        PSM2_COMPONENT_MQ = 1,
        PSM2_COMPONENT_AM = 2,
        PSM2_COMPONENT_IB = 3,
        PSM2_PATH_RES_NONE = 0,
        PSM2_PATH_RES_OPP = 1,
        PSM2_PATH_RES_UMAD = 2,
        PSM2_MQ_FLAG_SENDSYNC = 1,
        PSM2_MQ_ISEND_FP = 1,
        PSM2_MQ_IRECV_FP = 2,
        PSM2_INFO_QUERY_NUM_UNITS = 0,
        PSM2_INFO_QUERY_NUM_PORTS = 1,
        PSM2_INFO_QUERY_UNIT_STATUS = 2,
        PSM2_INFO_QUERY_UNIT_PORT_STATUS = 3,
        PSM2_INFO_QUERY_NUM_FREE_CONTEXTS = 4,
        PSM2_INFO_QUERY_NUM_CONTEXTS = 5,
        PSM2_INFO_QUERY_CONFIG = 6,
        PSM2_INFO_QUERY_THRESH = 7,
        PSM2_INFO_QUERY_DEVICE_NAME = 8,
        PSM2_INFO_QUERY_MTU = 9,
        PSM2_INFO_QUERY_LINK_SPEED = 10,
        PSM2_INFO_QUERY_NETWORK_TYPE = 11,
        PSM2_INFO_QUERY_FEATURE_MASK = 12,
        PSM2_INFO_QUERY_LAST = 13,
        PSM2_INFO_QUERY_CONFIG_IPS = 1,
        PSM2_INFO_QUERY_CONFIG_AMSH = 2,
        PSM2_INFO_QUERY_CONFIG_SELF = 4,
        PSM2_INFO_QUERY_CONFIG_PIO = 16,
        PSM2_INFO_QUERY_THRESH_IPS_PIO_DMA = 0,
        PSM2_INFO_QUERY_THRESH_IPS_TINY = 1,
        PSM2_INFO_QUERY_THRESH_IPS_DMA_FRAG_SIZE = 3,
        PSM2_INFO_QUERY_THRESH_IPS_RNDV = 4,
        PSM2_INFO_QUERY_THRESH_SELF_END = 6,
    }
    u64 {
        PSM2_MULTI_EP_CAP = 1,
        PSM2_LIB_REFCOUNT_CAP = 2,
        PSM2_EP_OPEN_PKEY_DEFAULT = u64::MAX,
    }
    usize {
        PSM2_ERRSTRING_MAXLEN = 512,
        PSM2_ERRHANDLER_PSM_HANDLER = usize::MAX,
        PSM2_ERRHANDLER_NO_HANDLER = usize::MAX - 1,
    }
}

/// `struct psm2_ep_open_opts`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct OpenOptions {
    pub timeout: i64,
    pub unit: c_int,
    pub affinity: c_int,
    pub shm_mbytes: c_int,
    pub sendbufs_num: c_int,
    pub network_pkey: u64,
    pub port: c_int,
    pub outsl: c_int,
    pub service_id: u64,
    pub path_res_type: c_uint,
    pub senddesc_num: c_int,
    pub imm_size: c_int,
}

/// `struct psm2_optkey`.
#[repr(C)]
pub struct OptionKey {
    pub key: u32,
    pub value: *mut c_void,
}

/// `psm2_epinfo_t`.
#[repr(C)]
pub struct EndpointInfo {
    pub ep: Ep,
    pub epid: u64,
    pub uuid: Uuid,
    pub jkey: u16,
    pub uuid_str: [c_char; 64],
}

/// `psm2_epconn_t`.
#[repr(C)]
pub struct Connection {
    pub addr: Addr,
    pub ep: Ep,
    pub mq: Ep,
}

/// `psm2_info_query_arg_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub union QueryArgument {
    pub unit: u32,
    pub port: u32,
    pub length: usize,
    pub mq: Ep,
    pub epaddr: Addr,
    pub mstq: c_uint,
}

/// The words of a `psm2_mq_tag_t` that count. A fourth pads it, which programs leave unset.
pub type TagWords = [u32; 3];

/// A `psm2_mq_tag_t` within a structure.
#[derive(Default)]
#[repr(C, align(16))]
pub struct PaddedTag(pub Cell<TagWords>);

/// `psm2_mq_status_t`.
#[repr(C)]
pub struct Status {
    pub msg_tag: u64,
    pub msg_length: u32,
    pub nbytes: u32,
    pub error_code: Code,
    pub context: *mut c_void,
}

/// `psm2_mq_status2_t`.
#[repr(C)]
pub struct Status2 {
    pub msg_peer: Addr,
    pub msg_tag: PaddedTag,
    pub msg_length: u32,
    pub nbytes: u32,
    pub error_code: Code,
    pub context: *mut c_void,
}

/// `struct psm2_mq_req_user`, with which a request begins. libfabric writes the last two fields
/// while the request is pending.
#[derive(Default)]
#[repr(C)]
pub struct RequestUser {
    pub peer: Cell<Addr>,
    pub tag: PaddedTag,
    pub tagsel: PaddedTag,
    pub buf: Cell<*mut u8>,
    pub buf_len: Cell<u32>,
    pub error_code: Cell<Code>,
    pub recv_msglen: Cell<u32>,
    pub send_msglen: Cell<u32>,
    pub context: Cell<*mut c_void>,
    pub user_reserved: Cell<[u64; 4]>,
}

/// `psm2_mq_stats_t`.
#[derive(Default)]
#[repr(C)]
pub struct Statistics {
    pub rx_user_bytes: u64,
    pub rx_user_num: u64,
    pub rx_sys_bytes: u64,
    pub rx_sys_num: u64,
    pub tx_num: u64,
    pub tx_eager_num: u64,
    pub tx_eager_bytes: u64,
    pub tx_rndv_num: u64,
    pub tx_rndv_bytes: u64,
    pub tx_shm_num: u64,
    pub rx_shm_num: u64,
    pub rx_sysbuf_num: u64,
    pub rx_sysbuf_bytes: u64,
    pub _reserved: [u64; 16],
}

/// `struct psm2_am_parameters`.
#[repr(C)]
pub struct ActiveParameters {
    pub max_handlers: u32,
    pub max_nargs: u32,
    pub max_request_short: u32,
    pub max_reply_short: u32,
}

#[cfg(test)]
mod tests;
