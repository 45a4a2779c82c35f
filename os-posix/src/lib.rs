//! What the Linux and illumos shims share.

pub mod errno;
pub mod platform;
pub mod readiness;
