//! Whether this process may use AF_XDP, found out without trying.

use std::fs;
use std::os::unix::fs::MetadataExt;

use tagwire_core::{Result, error};
use tagwire_os_posix::errno::OrExplain;

const SYS_ADMIN: u64 = 1 << 21;
/// Each with the bits of which one will do.
const NEEDED: [(&str, u64); 3] = [
    ("CAP_NET_RAW", 1 << 13),
    ("CAP_NET_ADMIN", 1 << 12),
    ("CAP_BPF", 1 << 39 | SYS_ADMIN),
];
/// `PROC_USER_INIT_INO`. Only capabilities in that user namespace count for BPF.
const FIRST_USER_NAMESPACE: u64 = 0xefff_fffd;

/// The error names the capabilities that are missing.
pub fn check() -> Result<()> {
    let status = fs::read_to_string("/proc/thread-self/status");
    let status = status.or_explain("read our capabilities from /proc")?;
    let held = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let held = held.and_then(|bits| u64::from_str_radix(bits.trim(), 16).ok());
    let namespace = fs::metadata("/proc/self/ns/user");
    let (held, place) = match namespace.is_ok_and(|it| it.ino() != FIRST_USER_NAMESPACE) {
        true => (0, " outside its user namespace"),
        false => (held.unwrap_or(0), ""),
    };
    let missing = NEEDED.iter().filter(|(_, bits)| held & bits == 0);
    match missing
        .map(|(name, _)| *name)
        .collect::<Vec<_>>()
        .join(", ")
    {
        missing if missing.is_empty() => Ok(()),
        missing => Err(error!(
            Unsupported,
            "the process lacks {missing}{place}, which AF_XDP needs"
        )),
    }
}
