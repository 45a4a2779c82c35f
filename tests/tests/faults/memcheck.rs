//! valgrind sees the bytes that a peer copied into our buffer as initialised.

use crate::pattern;
use crate::process::{Launch, dismiss, introduce};
use crate::rank::{Rank, check};

const LEN: usize = 8 << 20;

#[test]
#[ignore = "needs valgrind"]
#[expect(clippy::uninit_vec, reason = "it stands for a C program's malloc")]
fn a_long_receive_is_initialised() {
    let sender = || {
        let (mut rank, peer) = Rank::pair();
        (0..3).for_each(|_| rank.send(peer, 1, &pattern(LEN, 1)[..]).unwrap());
        rank.leave();
    };
    let receiver = || {
        let (mut rank, peer) = Rank::pair();
        for _ in 0..3 {
            let mut buffer = Vec::<u8>::with_capacity(LEN);
            // SAFETY: a byte is never read before the receive has stored it.
            unsafe { buffer.set_len(LEN) };
            rank.recv(peer, 1, &mut buffer[..]).unwrap();
            check(&buffer, 1);
        }
        rank.leave();
    };
    // The sender polls throughout, so that it copies its share.
    let launch = Launch::on("shm").set("SPIN_TIME", "1s");
    let checked = launch
        .clone()
        .under(&["valgrind", "-q", "--error-exitcode=9"]);
    let mut ranks = [launch.start(sender), checked.start(receiver)];
    introduce(&mut ranks);
    dismiss(ranks);
}
