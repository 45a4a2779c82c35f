//! What the provider offers.

mod hints;
pub mod limits;
pub mod offer;
