//! What the Linux and illumos shims share.
