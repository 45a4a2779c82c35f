//! What a process holds of a card.

use std::sync::Arc;

use tagwire_core::rings::Generation;
use tagwire_devices::mellanox::Kernel;
use tagwire_tests::illumos::Fault;
use tagwire_tests::threads::in_time;

use crate::host::{Host, talk};

const UAR: &str = "mmap 0x11";
const BLUEFLAME: &str = "mmap 0x12";

#[test]
fn the_driver_s_name_gives_the_generation_and_only_hermon_has_blueflame() {
    for (driver, generation, pages) in [
        ("tavor", Generation::Tavor, [1, 0]),
        ("arbel", Generation::Arbel, [1, 0]),
        ("hermon", Generation::Hermon, [1, 1]),
    ] {
        let host = Host::new(driver);
        assert_eq!(host.port().unwrap().generation(), generation);
        assert_eq!([UAR, BLUEFLAME].map(|call| host.count(call)), pages);
        host.assert_holds_nothing();
    }
}

#[test]
fn sends_ring_the_doorbell_where_there_is_no_blueflame() {
    in_time(|| {
        for (host, has_page) in [
            (Host::new("hermon"), true),
            (Host::with(|it| it.blueflame = false), false),
            (Host::new("hermon").set("MELLANOX_BLUEFLAME", "off"), false),
        ] {
            let mut callee = Host::new("hermon").endpoint().unwrap();
            talk(&mut host.endpoint().unwrap(), &mut callee).unwrap();
            let counts = host.calls.kernel().card(|card| card.counts());
            assert_eq!(counts.copies > 0, has_page);
            host.assert_holds_nothing();
        }
    });
}

#[test]
fn endpoints_share_one_card_which_closes_with_the_last() {
    let host = Host::new("hermon");
    let [first, second] = [(); 2].map(|()| host.port().unwrap());
    assert!(Arc::ptr_eq(&first.page(), &second.page()));
    assert_eq!([UAR, BLUEFLAME].map(|call| host.count(call)), [1, 1]);
    drop(first);
    assert_eq!(host.calls.kernel().descriptors().len(), 2);
    drop(second);
    host.assert_holds_nothing();
    drop(host.port().unwrap());
    assert_eq!(host.count(UAR), 2);
}

#[test]
fn a_page_of_records_is_mapped_once() {
    let host = Host::with(|it| it.one_record_page = true);
    let mut port = host.port().unwrap();
    let queue = port.create_completion_queue(64).unwrap();
    let pair = port.create_pair(8, 256).unwrap();
    assert!(queue.arm.is_some() && pair.receive_record.is_some());
    assert_eq!(host.count("mmap 0x77"), 1);
    port.destroy_pair(pair.number);
    drop((port, pair, queue));
    host.assert_holds_nothing();
}

#[test]
fn a_forked_child_opens_the_card_anew_and_frees_nothing_of_its_parent_s() {
    in_time(|| {
        let (host, mut callee) = (Host::new("hermon"), Host::new("hermon").endpoint().unwrap());
        let mut inherited = host.endpoint().unwrap();
        talk(&mut inherited, &mut callee).unwrap();
        host.calls.kernel().machine.process.id += 1;
        let _own = host.port().unwrap();
        assert_eq!(host.count(UAR), 2);
        drop(inherited);
        let mut left = host.calls.kernel().abandoned.clone();
        left.sort_unstable();
        left.dedup();
        assert_eq!(left, ["dispatcher", "domain", "listener", "memory", "pair"]);
    });
}

#[test]
fn only_a_32_bit_process_moves_its_descriptors_above_255() {
    let descriptors = |is_narrow, fault: Option<usize>| {
        let host = Host::with(|it| it.process.is_narrow = is_narrow);
        host.calls.kernel().fault =
            fault.map(|at| ("fcntl".into(), at, Fault::Errno(libc::EINVAL)));
        let port = host.port().unwrap();
        let open = host.calls.kernel().descriptors();
        drop(port);
        host.assert_holds_nothing();
        open
    };
    assert_eq!(descriptors(false, None), [3, 4]);
    assert_eq!(descriptors(true, None), [256, 257]);
    assert_eq!(descriptors(true, Some(0)), [3, 256]);
    assert_eq!(descriptors(true, Some(1)), [3, 256]);
}
