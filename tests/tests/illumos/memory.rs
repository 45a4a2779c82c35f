//! What the kernel is asked to register.

use std::time::Duration;

use tagwire::Op;
use tagwire_tests::pattern;
use tagwire_tests::threads::in_time;

use crate::host::{Host, talk};

const REGISTER: &str = "ioctl 0xda91401";
const DEREGISTER: &str = "ioctl 0xda91404";
const FREE_PAIR: &str = "ioctl 0xda91302";
const LONG: usize = 300_000;

#[test]
fn a_buffer_is_registered_once_and_any_thread_may_end_that() {
    in_time(|| {
        for driver in ["tavor", "hermon"] {
            let hosts = [driver; 2].map(Host::new);
            let [mut a, mut b] = hosts.each_ref().map(|it| it.endpoint().unwrap());
            let peer = talk(&mut a, &mut b).unwrap();
            let counts = |call| hosts.each_ref().map(|it| it.count(call));
            let (registered, ended) = (counts(REGISTER), counts(DEREGISTER));

            let mut source = a.register_buffer(vec![0u8; LONG]).unwrap();
            let mut target = b.register_buffer(vec![0u8; LONG]).unwrap();
            for round in 0..10 {
                source.copy_from_slice(&pattern(LONG, round));
                let receive = b.irecv(None, 1, target).map_err(|it| it.error).unwrap();
                let send = a.start(Op::send(peer, 1, source)).map_err(|it| it.error);
                let send = send.unwrap();
                while !(a.test(&send) & b.test(&receive)) {
                    std::thread::yield_now();
                }
                source = a.wait(send).map_err(|it| it.error).unwrap().1;
                target = b.wait(receive).map_err(|it| it.error).unwrap().1;
                assert!(*source == *target);
            }
            assert_eq!(counts(REGISTER), registered.map(|count| count + 1));
            assert_eq!(counts(DEREGISTER), ended);

            std::thread::spawn(move || drop(source)).join().unwrap();
            assert_eq!(counts(DEREGISTER), [ended[0] + 1, ended[1]]);
            [a, b].into_iter().for_each(|it| it.abort());
            // The buffer that is left keeps nothing open.
            hosts.iter().for_each(Host::assert_holds_nothing);
            drop(target);
        }
    });
}

#[test]
fn a_send_that_is_given_up_ends_only_once_the_peer_cannot_read_its_buffer() {
    in_time(|| {
        let hosts = ["hermon"; 2].map(Host::new);
        let [mut a, mut b] = hosts.each_ref().map(|it| it.endpoint().unwrap());
        let peer = talk(&mut a, &mut b).unwrap();
        let (registered, freed) = (hosts[0].count(REGISTER), hosts[0].count(FREE_PAIR));
        let source = a.register_buffer(vec![0u8; LONG]).unwrap();
        let send = a.start(Op::send(peer, 1, source)).map_err(|it| it.error);
        (a.wait_until(None, |_| hosts[0].count(REGISTER) > registered)).unwrap();

        let host = &hosts[0];
        host.calls.kernel().machine.silent_peers = true;
        std::thread::scope(|scope| {
            // The peer's kernel answers after twice as many tries as any other pair gets.
            scope.spawn(|| {
                while host.count(FREE_PAIR) < freed + 40 {
                    std::thread::sleep(Duration::from_millis(1));
                }
                host.calls.kernel().machine.silent_peers = false;
            });
            a.disconnect(peer);
            assert!(a.wait(send.unwrap()).is_err());
            assert!(host.calls.kernel().send_rings().is_empty());
        });
        [a, b].into_iter().for_each(|it| it.abort());
    });
}
