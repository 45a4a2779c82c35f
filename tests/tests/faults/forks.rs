//! A forked child cannot harm its parent's links, however it lets go of the endpoint.

use tagwire::Endpoint;
use tagwire_tests::threads::region_file;

use crate::pattern;
use crate::process::{Launch, dismiss};
use crate::rank::{LENGTHS, Rank, check};

on_every_device!(the_links_outlive_a_child);

#[test]
fn the_seat_in_an_ivshmem_region_outlives_a_child() {
    let (_file, path) = region_file(4 << 20);
    let path = path.replace("self", &std::process::id().to_string());
    dismiss(
        Launch::on("ivshmem")
            .set("IVSHMEM_FILE", path)
            .job([fork_and_converse; 2]),
    );
}

fn the_links_outlive_a_child(device: &str) {
    dismiss(Launch::on(device).job([fork_and_converse; 2]));
}

/// Each child inherits a long send and a receive that are under way.
fn fork_and_converse() {
    let (mut rank, peer) = Rank::pair();
    let endings: [fn(Endpoint); 3] = [drop, Endpoint::abort, |endpoint| _ = endpoint.close()];
    for end in endings {
        let outgoing = rank.isend(peer, 1, pattern(LENGTHS[2], 1)).unwrap();
        let incoming = rank.irecv(peer, 1, vec![0u8; LENGTHS[2]]).unwrap();
        // SAFETY: a role has one thread, and `status` is writable.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                end(rank.endpoint);
                libc::_exit(0);
            }
            let mut status = -1;
            assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
        }
        check(&rank.wait(incoming).unwrap().1, 1);
        rank.wait(outgoing).unwrap();
        rank.converse(peer).unwrap();
    }
    rank.leave();
}
