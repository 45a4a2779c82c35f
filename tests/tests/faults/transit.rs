//! The kernel limits the descriptors that a user has sent and no one has received yet.

use std::io::IoSlice;
use std::os::unix::net::UnixDatagram;

use socket2::{MsgHdr, SockRef};
use zerocopy::IntoBytes;

use crate::pattern;
use crate::process::{Launch, dismiss, listen};
use crate::rank::{Rank, check};
use crate::system::{descriptors, drop_capabilities, limit};

/// Leaves descriptors in a socket until the kernel takes no more, as requests to many ranks that
/// compute would. The limit is this process's own, so other processes do not meet it.
fn use_up_transit() -> [UnixDatagram; 2] {
    drop_capabilities();
    limit(libc::RLIMIT_NOFILE as i32, 32);
    let (sender, receiver) = UnixDatagram::pair().unwrap();
    let header = [libc::SOL_SOCKET, libc::SCM_RIGHTS];
    let len = size_of::<libc::cmsghdr>() + 40 * size_of::<i32>();
    let rights = [len.as_bytes(), header.as_bytes(), [0i32; 40].as_bytes()].concat();
    let text = [IoSlice::new(b"x")];
    let message = MsgHdr::new().with_buffers(&text).with_control(&rights);
    // The first may succeed only once other tests' descriptors have arrived.
    while SockRef::from(&sender).sendmsg(&message, 0).is_err() {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    let refusal = SockRef::from(&sender).sendmsg(&message, 0).unwrap_err();
    assert_eq!(refusal.raw_os_error(), Some(libc::ETOOMANYREFS));
    [sender, receiver]
}

#[test]
fn a_pair_connects_though_no_descriptor_can_be_sent() {
    let hindered = || {
        let _full = use_up_transit();
        let (mut rank, peer) = Rank::pair();
        rank.converse(peer).unwrap();
        let files = descriptors().into_values();
        let rings = files.filter(|file| file.contains("memfd:tagwire ")).count();
        assert_eq!(rings, 1, "only the doorbell's file stays open");
        rank.leave();
    };
    let free = || {
        drop_capabilities();
        let (mut rank, peer) = Rank::pair();
        rank.converse(peer).unwrap();
        rank.leave();
    };
    // Only one process at a time can be hindered, as each keeps another from filling its socket.
    let launch = Launch::on("shm");
    dismiss(launch.job([hindered, free]));

    // What a rank wrote after such an accept arrives, though its memory is gone with it.
    let accept_and_send = || {
        let _full = use_up_transit();
        let mut rank = Rank::join();
        let peer = rank.peers[1];
        let is_open = |endpoint: &mut tagwire::Endpoint| endpoint.is_connected(peer) == Ok(true);
        rank.wait_until(None, is_open).unwrap();
        rank.send(peer, 1, &pattern(100, 1)[..]).unwrap();
        println!("sent");
        listen();
    };
    let connect_and_compute = || {
        drop_capabilities();
        let mut rank = Rank::join();
        let peer = rank.peers[0];
        // SAFETY: connecting touches no operation.
        unsafe { rank.raw() }.connect(peer).unwrap();
        listen();
        let mut message = [0u8; 100];
        rank.recv(None, 1, &mut message).unwrap();
        check(&message, 1);
        rank.leave();
    };
    let [mut sender, mut receiver] = launch.job([accept_and_send, connect_and_compute]);
    sender.expect("sent");
    sender.kill();
    receiver.tell("go");
    dismiss([receiver]);
}
