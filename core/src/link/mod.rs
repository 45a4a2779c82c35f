//! The bookkeeping that every device needs for its links.
//!
//! Each part allocates only in its `reserve`. A device calls those before it adds a link, and
//! nothing that it later does about that link can then fail for lack of memory.

mod set;
mod silence;
mod table;
mod timers;

pub use set::LinkSet;
pub use silence::Silence;
pub use table::LinkTable;
pub use timers::Timers;

#[cfg(test)]
mod tests;
