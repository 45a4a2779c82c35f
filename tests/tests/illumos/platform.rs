//! What illumos does in place of Linux's own calls. The conformance suite runs on it as well.

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use tagwire_os_illumos::Illumos;
use tagwire_os_posix::platform::System;
use tagwire_os_posix::shm::{Sharing, named};
use tagwire_tests::illumos::StandIn;

type Os = Illumos<StandIn>;

#[test]
fn random_bytes_come_in_any_number() {
    let mut bytes = [0; 1000];
    Os::fill_random(&mut bytes).unwrap();
    assert!(bytes.chunks(20).all(|chunk| chunk != [0; 20]));
}

#[test]
fn shared_memory_has_no_name_and_all_its_pages() {
    let facts = File::from(Os::memory_file(1 << 20).unwrap())
        .metadata()
        .unwrap();
    assert_eq!((facts.nlink(), facts.len()), (0, 1 << 20));
    assert!(facts.blocks() * 512 >= 1 << 20);
}

#[test]
fn named_memory_is_found_while_its_creator_holds_it() {
    let name = format!("illumos-{}", std::process::id());
    let created = named::open::<Os>(&name, Some(4096)).unwrap();
    let found = named::open::<Os>(&name, None).unwrap();
    // SAFETY: both spans are mapped, and no one else knows the name.
    let byte = unsafe {
        created.span().start.write_volatile(7);
        found.span().start.read_volatile()
    };
    assert_eq!(byte, 7);
    drop(created);
    assert!(named::open::<Os>(&name, None).is_err());
}
