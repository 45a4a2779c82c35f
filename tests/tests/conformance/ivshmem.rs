//! The ivshmem device, with threads in the place of guests.

use tagwire_tests::threads::region_file;

use crate::Rig;

fn in_a_new_region() -> (Rig, std::fs::File) {
    let (file, path) = region_file(4 << 20);
    (Rig::new("ivshmem").set("TAGWIRE_IVSHMEM_FILE", &path), file)
}

// The file is a temporary, which lives until the case has run.
device!(in_a_file: in_a_new_region().0);
