//! The requests of the `daplt` driver, from `daplt_if.h` and `mlnx_umap.h`. On x86 they are packed
//! so that 32-bit and 64-bit processes agree. A key names an object in the kernel.

use std::mem::offset_of;

use zerocopy::FromZeros;

use super::file::Request;

pub const PATH: &str = "/dev/daplt";
pub const VERSION: u32 = 0x0530_2007;
/// The layout of [`CompletionData`] and [`PairData`].
pub const REVISION: u32 = 2;
const PRIVATE_CAPACITY: usize = 224;

/// What a dispatcher of events takes.
pub mod stream {
    pub const REQUESTS: u32 = 0x10;
    /// This gives it a completion queue.
    pub const COMPLETIONS: u32 = 0x20;
    pub const CONNECTIONS: u32 = 0x40;
    pub const ASYNCHRONOUS: u32 = 0x100;
}

/// The values of [`Event::family`].
pub mod family {
    pub const ASYNCHRONOUS: u32 = 1;
    pub const REQUEST: u32 = 2;
    pub const CALLEE: u32 = 4;
    pub const CALLER: u32 = 8;
}

/// The values of [`Event::kind`].
pub mod kind {
    pub const CONNECTED: u32 = 1;
    pub const DISCONNECTED: u32 = 2;
    pub const REJECTED_BY_KERNEL: u32 = 5;
    pub const REJECTED_BY_USER: u32 = 6;
    pub const TIMED_OUT: u32 = 10;
    pub const LINK_DOWN: u32 = 11;
    /// The reason to give for `REJECTED_BY_USER`.
    pub const USER_REJECTS: u32 = 12;

    pub const COMPLETION_QUEUE_ERROR: u32 = 0x80;
    pub const CATASTROPHE: u32 = 0x400;
}

/// The values of [`Register::access`].
pub mod access {
    pub const LOCAL_WRITE: u32 = 0x20;
    pub const REMOTE_READ: u32 = 0x40;
    pub const REMOTE_WRITE: u32 = 0x80;
}

macro_rules! packed {
    ($($(#[$doc:meta])* struct $name:ident { $($field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, FromZeros)]
        #[repr(C, packed(4))]
        pub struct $name {
            $(pub $field: $type,)*
        }
    )*};
}

packed! {
    /// Where to map something on the card's descriptor. Both are 0 if there is no such thing.
    struct Place {
        offset: u64,
        len: u64,
    }

    struct CompletionData {
        revision: u32,
        number: u32,
        ring: Place,
        count: u32,
        stride: u32,
        arm_page: Place,
        consumed_page: Place,
        arm_at: u32,
        consumed_at: u32,
        unused: [u64; 15],
    }

    /// One of the two rings in a queue pair's mapping.
    struct RingData {
        at: u32,
        address: u32,
        count: u32,
        stride: u32,
    }

    struct PairData {
        revision: u32,
        number: u32,
        rings: Place,
        receive: RingData,
        send: RingData,
        send_page: Place,
        receive_page: Place,
        send_at: u32,
        receive_at: u32,
        headroom: u32,
        unused: [u32; 23],
    }

    struct Sizes {
        sends: u32,
        receives: u32,
        send_pieces: u32,
        receive_pieces: u32,
    }

    /// What goes with a call. Without a hello the callee's kernel would stop to look us up.
    struct Private {
        user: [u8; 64],
        checksum: u16,
        user_len: u8,
        reserved: [u8; 3],
        family: u8,
        version: u8,
        port: u32,
        address: [u8; 16],
    }

    /// An asynchronous event has only the first two fields in this form.
    struct Event {
        family: u32,
        kind: u32,
        cookie: u64,
        request: u64,
        private_len: u32,
        user: [u8; 64],
        rest: [u8; PRIVATE_CAPACITY - 64],
    }

    struct CreateAdapter {
        version: u32,
        card: u64,
        port: u32,
        partition: u32,
        resource: u32,
        address: [u8; 16],
    }

    struct CreateDomain {
        key: u64,
    }

    struct Register {
        key: u64,
        domain: u64,
        address: u64,
        len: u64,
        access: u32,
        local_key: u32,
        remote_key: u32,
    }

    struct CreateDispatcher {
        key: u64,
        streams: u32,
        cookie: u64,
        notifier: u64,
        entries: u32,
        granted: u32,
        data: CompletionData,
    }

    struct CreatePair {
        key: u64,
        domain: u64,
        receive_dispatcher: u64,
        send_dispatcher: u64,
        connection_dispatcher: u64,
        shared_queue: u64,
        has_shared_queue: u32,
        cookie: u64,
        wanted: Sizes,
        granted: Sizes,
        data: PairData,
    }

    struct Connect {
        pair: u64,
        prefix: u64,
        guid: u64,
        service: u64,
        timeout: u64,
        private_len: u32,
        address: [u8; 16],
        private: Private,
        unused: [u8; PRIVATE_CAPACITY - size_of::<Private>()],
    }

    struct Listen {
        service: u64,
        dispatcher: u64,
        key: u64,
        cookie: u64,
        granted: u64,
    }

    struct Accept {
        listener: u64,
        pair: u64,
        request: u64,
        private_len: u32,
        private: [u8; PRIVATE_CAPACITY],
    }

    struct Reject {
        listener: u64,
        request: u64,
        reason: u32,
    }
}

/// Takes one event, if there is one, without waiting.
#[repr(C, packed(4))]
pub struct Poll<'a> {
    dispatcher: u64,
    timeout: u64,
    threshold: u32,
    events: &'a mut Event,
    capacity: u32,
    /// The kernel leaves this alone if there is no event.
    pub count: u32,
}

impl<'a> Poll<'a> {
    pub fn new(dispatcher: u64, event: &'a mut Event) -> Self {
        Self {
            dispatcher,
            timeout: 0,
            // With 0, the kernel would go on past the capacity if asynchronous events wait.
            threshold: 1,
            events: event,
            capacity: 1,
            count: 0,
        }
    }
}

macro_rules! requests {
    ($($name:ty = $number:literal, $size:expr, $purpose:literal;)*) => {$(
        const _: () = assert!(size_of::<$name>() == $size);
        // SAFETY: the size is the kernel's, and what the kernel changes is all integers.
        unsafe impl Request for $name {
            const NUMBER: u32 = 0x0da9_0000 | $number;
            const PURPOSE: &'static str = $purpose;
        }
    )*};
}

/// A request whose whole argument is a key.
macro_rules! by_key {
    ($($name:ident = $number:literal, $purpose:literal;)*) => {$(
        #[repr(C)]
        pub struct $name(pub u64);
        requests!($name = $number, 8, $purpose;);
    )*};
}

requests! {
    CreateAdapter = 0x1f01, 40, "open the InfiniBand port";
    CreateDomain = 0x1501, 8, "create a protection domain";
    Register = 0x1401, 44, "register memory";
    CreateDispatcher = 0x1201, 228, "create a completion queue";
    Poll<'_> = 0x1204, 28 + size_of::<usize>(), "ask for news of connections";
    CreatePair = 0x1301, 284, "create a queue pair";
    Connect = 0x1303, 284, "call the peer's card";
    Listen = 0x1601, 40, "listen on the InfiniBand port";
    Accept = 0x1901, 252, "accept a call";
    Reject = 0x1902, 20, "reject a call";
}

by_key! {
    FreeDomain = 0x1502, "free a protection domain";
    Deregister = 0x1404, "deregister memory";
    FreeDispatcher = 0x1203, "free a completion queue";
    FreePair = 0x1302, "free a queue pair";
    Disconnect = 0x1305, "disconnect a queue pair";
    StopListening = 0x1602, "stop listening on the InfiniBand port";
}

const _: () = assert!(size_of::<Event>() == 252 && offset_of!(Private, version) == 71);
