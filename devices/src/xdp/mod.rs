//! The `xdp` device: the `udp` device, with AF_XDP rings beside its socket.
//!
//! The rings are the carrier's express way. They send acknowledgements and short bursts, and
//! receive whatever the kernel's program steers to them. The socket keeps the rest: long bursts,
//! which its segmentation offload sends faster; handshakes, pings and repeats, so that no link
//! depends on the rings; and ICMP errors.

mod bulk;
#[allow(unsafe_code)]
mod queue;
#[allow(unsafe_code)]
mod ring;
mod socket;
#[cfg(test)]
#[allow(unsafe_code)]
mod tests;
mod ways;

#[doc(hidden)]
pub use queue::{FRAME, LONGEST_FRAME, Receiver, Transmitter};
#[doc(hidden)]
pub use ring::{FrameEntry, RingMemory};
#[doc(hidden)]
pub use socket::{Kernel, XdpSocket};
use tagwire_core::settings::{Kind, Setting};

/// Where the program runs.
pub static MODE: Setting = Setting {
    name: "TAGWIRE_XDP_MODE",
    kind: Kind::Text("`auto`, `driver` or `generic`"),
    default: "auto",
    help: "Where xdp takes its packets: in the card's driver, or after it, which works on any. \
           `auto` prefers the driver, except on veth, where that is slower. Only `driver` \
           allows zero-copy.",
};

/// How many receive queues to hold.
pub static QUEUES: Setting = Setting {
    name: "TAGWIRE_XDP_QUEUES",
    kind: Kind::Number(1, 256),
    default: "16",
    help: "The most receive queues of the interface that xdp holds, from the first. What arrives \
           on the others comes through the kernel.",
};

/// The depth of each.
pub static FRAMES: Setting = Setting {
    name: "TAGWIRE_XDP_FRAMES",
    kind: Kind::Number(64, 1 << 16),
    default: "2048",
    help: "The packets that can wait on each of those queues, rounded up to a power of two. Each \
           takes 2 KiB of locked memory.",
};

/// Whether to poll the driver.
pub static BUSY_POLL: Setting = Setting {
    name: "TAGWIRE_XDP_BUSY_POLL",
    kind: Kind::Switch,
    default: "on",
    help: "Whether in driver mode a waiting rank runs the card's driver itself, ahead of its \
           interrupts.",
};

/// The settings of this module. The device also reads those of [`udp`](crate::udp) and
/// [`ip`](crate::ip).
pub static SETTINGS: &[&Setting] = &[&MODE, &QUEUES, &FRAMES, &BUSY_POLL];
