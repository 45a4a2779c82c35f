//! The capabilities and sizes that we offer.

use std::ffi::CStr;

use crate::abi::*;

/// The name of the provider, its fabric and its domain.
pub const NAME: &CStr = c"tagwire";
pub const PROTOCOL: u32 = FI_PROV_SPECIFIC | u32::from_be_bytes(*b"\0tgw");

const KINDS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
pub const MESSAGE_DIRECTIONS: u64 = FI_SEND | FI_RECV;
pub const REMOTE_DIRECTIONS: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;

pub const TRANSMIT_CAPS: u64 =
    KINDS | FI_SEND | FI_READ | FI_WRITE | FI_NAMED_RX_CTX | FI_TRIGGER | FI_FENCE;
pub const RECEIVE_CAPS: u64 = KINDS
    | (FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE)
    | (FI_DIRECTED_RECV | FI_MULTI_RECV | FI_SOURCE | FI_SOURCE_ERR | FI_RMA_EVENT | FI_TRIGGER);
pub const DOMAIN_CAPS: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM | FI_SHARED_AV;
pub const CAPS: u64 = TRANSMIT_CAPS | RECEIVE_CAPS | DOMAIN_CAPS;
/// Those that choose the kinds of transfer. Hints with none of them get all.
pub const PRIMARY_CAPS: u64 = KINDS;

const COMPLETION_LEVELS: u64 = FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE;
const COMMON_FLAGS: u64 = FI_COMPLETION | FI_MORE | FI_TRIGGER | COMPLETION_LEVELS;
pub const TRANSMIT_FLAGS: u64 =
    COMMON_FLAGS | FI_MATCH_COMPLETE | FI_INJECT | FI_FENCE | FI_REMOTE_CQ_DATA;
pub const RECEIVE_FLAGS: u64 = COMMON_FLAGS | FI_MULTI_RECV;

/// These make a send wait for earlier reads and writes, so they hold only where asked for.
pub const COSTLY_ORDERS: u64 = FI_ORDER_SAR | FI_ORDER_SAW;
/// These keep reads and writes from an RDMA card, which would pass a send. Likewise.
pub const ORDERS_AFTER_SENDS: u64 = FI_ORDER_RAS | FI_ORDER_WAS;
pub const ORDERS: u64 = FI_ORDER_SAS
    | (FI_ORDER_RAR | FI_ORDER_RAW | FI_ORDER_WAR | FI_ORDER_WAW)
    | (FI_ORDER_RMA_RAR | FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAR | FI_ORDER_RMA_WAW)
    | (FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW);

/// The tag format that lets each of the 64 bits be ignored by itself.
pub const ONE_BIT_FIELDS: u64 = 0xaaaa_aaaa_aaaa_aaaa;

pub const MESSAGE_SIZE: usize = isize::MAX as usize;
pub const INJECT_SIZE: usize = tagwire::raw::MAX_INJECT;
pub const IOV_LIMIT: usize = 16;
/// Queues grow as needed. Applications size their own arrays by this, so it stays modest unless
/// they ask for more.
pub const QUEUE_SIZE: usize = 1 << 14;
/// The contexts of one scalable endpoint, in each direction.
pub const CONTEXTS: usize = 1 << 8;
/// The queues, counters or endpoints of a domain.
pub const OBJECTS: usize = 1 << 12;
pub const REGIONS: usize = 1 << 24;
