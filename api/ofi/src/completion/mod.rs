//! How the application hears that something has happened.

mod alarm;
mod counter;
mod entry;
mod events;
mod queue;
mod sets;
mod wait;

pub use alarm::Alarm;
pub use counter::Counter;
pub use entry::{Entry, SOURCE_REQUIRED, SOURCE_WANTED};
pub use events::EventQueue;
pub use queue::CompletionQueue;
pub use sets::{PollSet, WaitSet, trywait};
