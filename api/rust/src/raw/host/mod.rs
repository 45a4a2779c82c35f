//! Hosts an engine in a process with threads: its lock, its waits, its progress thread and its
//! close. Every interface that threads can share is built on this.
//!
//! A [`Hosted`] holds one engine and whatever an interface keeps beside it. A [`Wait`] blocks a
//! thread on any number of them, an [`Alarm`] gives the program a descriptor to block on by itself,
//! and [`Progress`] runs them while the program computes.

#[cfg(target_os = "linux")]
mod alarm;
mod close;
mod hosted;
mod idleness;
mod lock;
mod progress;
mod sleep;
mod sleepers;
#[cfg(test)]
mod tests;
mod wait;
mod wakeup;
mod worker;

#[cfg(target_os = "linux")]
pub use alarm::Alarm;
pub use hosted::{Driven, Guard, Hosted};
pub use idleness::Idleness;
pub(crate) use progress::SETTINGS;
pub use progress::{Progress, ProgressThread};
pub use wait::{Neighbours, Wait, Waited};
pub use wakeup::Wakeup;
pub(crate) use worker::{Control, Worker};
