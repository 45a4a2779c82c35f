//! Connections that the kernel makes and ends.

use std::time::Duration;

use tagwire::ErrorKind;
use tagwire_tests::threads::in_time;

use crate::host::{Host, talk};

#[test]
fn an_orderly_end_frees_each_object_by_itself() {
    in_time(|| {
        for drivers in [["tavor", "arbel"], ["arbel", "hermon"], ["hermon", "tavor"]] {
            let hosts = drivers.map(Host::new);
            let [mut caller, mut callee] = hosts.each_ref().map(|it| it.endpoint().unwrap());
            talk(&mut caller, &mut callee).unwrap();
            drop((caller, callee));
            for host in hosts {
                host.assert_holds_nothing();
                assert_eq!(host.calls.kernel().abandoned, [""; 0]);
            }
        }
    });
}

#[test]
fn a_call_that_no_one_takes_says_so() {
    in_time(|| {
        let hosts = ["hermon"; 2].map(Host::new);
        let [mut caller, callee] = hosts.each_ref().map(|it| it.endpoint().unwrap());
        let peer = caller.add_peer(&callee.address()).unwrap();
        drop(callee);
        let _successor = hosts[1].endpoint().unwrap();
        let error = caller.connect(peer).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unreachable);
        assert!(error.to_string().contains("does not listen"), "{error}");
    });
}

#[test]
fn a_slow_subnet_manager_holds_up_only_the_call() {
    in_time(|| {
        fn is_sync<T: Sync>() {}
        is_sync::<tagwire_os_illumos::mellanox::Daplt<tagwire_tests::illumos::StandIn>>();

        let hosts = ["hermon"; 4].map(Host::new);
        let [mut caller, mut known, mut new, unwanted] =
            hosts.each_ref().map(|it| it.endpoint().unwrap());
        talk(&mut caller, &mut known).unwrap();
        hosts[0].calls.kernel().machine.slow_paths = true;
        let [_waiting, (given_up, _send)] = [&new, &unwanted].map(|callee| {
            let peer = caller.add_peer(&callee.address()).unwrap();
            (peer, caller.isend(peer, 2, vec![0u8]).unwrap())
        });
        talk(&mut caller, &mut known).unwrap();
        caller.disconnect(given_up);
        talk(&mut caller, &mut known).unwrap();

        hosts[0].calls.kernel().machine.slow_paths = false;
        talk(&mut caller, &mut new).unwrap();
        assert_eq!(hosts[0].count("ioctl 0xda91303"), 2, "the calls made");
        [caller, known, new, unwanted]
            .into_iter()
            .for_each(|it| it.abort());
        hosts.iter().for_each(Host::assert_holds_nothing);
        assert_eq!(hosts[0].calls.kernel().abandoned, [""; 0]);
    });
}

#[test]
fn a_pair_that_cannot_be_freed_yet_is_made_harmless_and_goes_later() {
    in_time(|| {
        let host = Host::with(|it| it.silent_peers = true);
        let (mut caller, mut callee) = (
            host.endpoint().unwrap(),
            Host::new("hermon").endpoint().unwrap(),
        );
        let peer = talk(&mut caller, &mut callee).unwrap();
        caller.disconnect(peer);
        let rings = || host.calls.kernel().send_rings();
        let is_spoilt = |ring: &Vec<u8>| ring.iter().all(|byte| *byte == 0xff);
        caller
            .wait_until(None, |_| rings().iter().any(is_spoilt))
            .unwrap();
        host.calls.kernel().machine.silent_peers = false;
        caller.wait_until(None, |_| rings().is_empty()).unwrap();
        drop(caller);
        host.assert_holds_nothing();
        assert_eq!(host.calls.kernel().abandoned, [""; 0]);
    });
}

#[test]
fn a_failure_of_the_card_fails_its_links_and_lesser_news_does_not() {
    const PORT_UP: u32 = 0x200;
    const CATASTROPHE: u32 = 0x400;
    in_time(|| {
        let host = Host::new("hermon").set("RDMA_PROBE", "10ms");
        let (mut caller, mut callee) = (
            host.endpoint().unwrap(),
            Host::new("hermon").endpoint().unwrap(),
        );
        let peer = talk(&mut caller, &mut callee).unwrap();
        let receive = caller.irecv(peer, 1, vec![0u8]).unwrap();
        host.calls.kernel().raise(PORT_UP);
        assert!(!caller.test_for(&receive, Duration::from_millis(30)));
        host.calls.kernel().raise(CATASTROPHE);
        let error = caller.wait(receive).unwrap_err().to_string();
        assert!(error.contains("the card has failed"), "{error}");
    });
}
