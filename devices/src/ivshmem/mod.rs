//! The `ivshmem` device: the shm device inside one fixed region, which guests see as a PCI device
//! and processes map as a file.
//!
//! Each endpoint takes a seat, an equal share of the region, and keeps its rings there. No party
//! trusts another. One that scribbles on the region can break or forge what crosses it, but reaches
//! no other memory.

#[deny(unsafe_code)]
mod fabric;
mod layout;
mod seat;

use alloc::boxed::Box;
use alloc::sync::Arc;

use fabric::Seats;
use tagwire_core::memory::Span;
use tagwire_core::settings::{Kind, Setting, Settings};
use tagwire_core::{Platform, Result};

use crate::shm::Shm;

/// How a new region is divided.
pub static SEATS: Setting = Setting {
    name: "TAGWIRE_IVSHMEM_SEATS",
    kind: Kind::Number(2, layout::MOST_SEATS as u64),
    default: "8",
    help: "How many endpoints an ivshmem region holds. The first to arrive decides.",
};

/// Which seat to take.
pub static SEAT: Setting = Setting {
    name: "TAGWIRE_IVSHMEM_SEAT",
    kind: Kind::Number(0, layout::MOST_SEATS as u64 - 1),
    default: "",
    help: "The seat to take in an ivshmem region, even from a guest that has it, which must be \
           dead. Unset, it is the last free one.",
};

/// The settings of this module. The device also reads those of [`shm`](crate::shm).
pub static SETTINGS: &[&Setting] = &[&SEATS, &SEAT];

/// What came of [`Region::hold`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    /// It is ours until we release it or die.
    Held,
    /// Another process has it.
    Taken,
    /// Nothing here would notice our death.
    Unsupported,
}

/// A mapping of the region. The methods with defaults are for a system that can tell when a
/// process has died.
///
/// # Safety
/// [`span`](Self::span) is cacheable memory that stays readable and writable until this is dropped.
pub unsafe trait Region: Send + Sync {
    /// The whole region.
    fn span(&self) -> Span;

    /// Takes a lock on a seat, which the system releases if we die.
    fn hold(&self, _seat: usize) -> Hold {
        Hold::Unsupported
    }

    /// Releases that lock.
    fn release(&self, _seat: usize) {}

    /// Whether it is certain that no one else has that lock.
    fn is_released(&self, _seat: usize) -> bool {
        false
    }
}

/// The ivshmem device.
pub type Ivshmem = Shm<Seats>;

/// Takes a seat in `region`.
pub fn open(
    region: Box<dyn Region>,
    settings: &Settings,
    platform: Arc<dyn Platform>,
) -> Result<Ivshmem> {
    let seats = Seats::new(region, settings, platform.clone())?;
    // SAFETY: blocks lie in the region, which is an `unsafe` trait's; peers are not trusted; and
    // there is no single copy.
    unsafe { Shm::new_trusted(seats, settings, platform) }
}
