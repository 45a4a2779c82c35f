//! Direct transfers.

use tagwire_core::device::{Device, Direction, Exposure};
use tagwire_core::memory::Span;

use crate::rig::{Side, pair, pattern};

const LONG: usize = (3 << 20) + 17;

/// A source and a target, one of which the helper exposes and the other of which the owner moves.
struct Buffers {
    source: Vec<u8>,
    target: Vec<u8>,
}

impl Buffers {
    fn start(
        owner: &mut Side,
        helper: &mut Side,
        direction: Direction,
        len: usize,
    ) -> (Self, Exposure) {
        let mut buffers = Self {
            source: pattern(len),
            target: vec![0xff; len],
        };
        let (source, target) = (Span::of(&buffers.source), Span::of_mut(&mut buffers.target));
        let (exposed, local) = match direction {
            Direction::Read => (source, target),
            Direction::Write => (target, source),
        };
        // SAFETY: each test keeps the buffers for as long as it drives the devices.
        unsafe {
            let exposure = helper.device.expose(0, exposed, direction).unwrap();
            assert!(
                owner
                    .device
                    .transfer(0, direction, local, &exposure, len as u64)
            );
            (buffers, exposure)
        }
    }

    fn copied(&self) -> usize {
        self.source
            .iter()
            .zip(&self.target)
            .filter(|(from, to)| from == to)
            .count()
    }
}

#[test]
fn many_transfers_finish_while_the_exposing_side_does_nothing() {
    let (mut owner, mut helper) = pair();
    let lens = (0..20).map(|count| count * 40_001);
    let directions = [Direction::Read, Direction::Write].into_iter().cycle();
    let all: Vec<_> = (lens.clone().zip(directions))
        .map(|(len, direction)| Buffers::start(&mut owner, &mut helper, direction, len).0)
        .collect();
    owner.run_until(|record| record.transferred.len() == all.len());
    assert!(all.iter().all(|buffers| buffers.source == buffers.target));
    owner.record.transferred.sort_unstable();
    assert!(
        lens.map(|len| (len as u64, true))
            .eq(owner.record.transferred)
    );
}

#[test]
fn the_exposing_side_is_woken_and_helps() {
    for direction in [Direction::Read, Direction::Write] {
        let (mut owner, mut helper) = pair();
        let (buffers, _) = Buffers::start(&mut owner, &mut helper, direction, LONG);
        owner.poll();
        assert!(buffers.copied() < LONG);
        helper.doze();
        while helper.poll() {}
        assert_eq!(buffers.copied(), LONG);
        owner.poll();
        assert_eq!(owner.record.transferred, [(LONG as u64, true)]);
    }
}

#[test]
fn the_owner_makes_up_for_a_helper_that_fails() {
    let (mut owner, mut helper) = pair();
    let (buffers, exposure) = Buffers::start(&mut owner, &mut helper, Direction::Read, LONG);
    // SAFETY: the span is empty.
    unsafe { helper.device.expose(0, Span::EMPTY, Direction::Read) }.unwrap();
    helper.device.conceal(0, &exposure);
    while owner.record.transferred.is_empty() {
        assert!(owner.poll() | helper.poll());
    }
    assert_eq!(owner.record.transferred, [(LONG as u64, true)]);
    assert_eq!(buffers.copied(), LONG);
}

#[test]
fn neither_side_copies_once_one_has_disconnected() {
    for owner_leaves in [false, true] {
        let (mut owner, mut helper) = pair();
        let (buffers, _) = Buffers::start(&mut owner, &mut helper, Direction::Write, LONG);
        owner.poll();
        let copied = buffers.copied();
        let leaver = if owner_leaves {
            &mut owner
        } else {
            &mut helper
        };
        leaver.device.disconnect(0);
        while owner.poll() | helper.poll() {}
        assert_eq!(buffers.copied(), copied);
        assert!(!owner.record.transferred.contains(&(LONG as u64, true)));
    }
}

#[test]
fn a_bad_exposure_fails_its_own_transfer_alone() {
    let (mut owner, mut helper) = pair();
    let mut target = [0; 64];
    let mut read = |words: [u64; 3]| {
        let (local, exposure): (_, Exposure) =
            (Span::of_mut(&mut target), zerocopy::transmute!(words));
        // SAFETY: `target` outlives the transfer.
        unsafe {
            owner
                .device
                .transfer(0, Direction::Read, local, &exposure, 1)
        }
    };
    assert!(!read([0; 3]) && !read([4096, 63, 0]) && !read([u64::MAX, 64, 0]));
    assert!(read([8, 64, 0]));
    owner.run_until(|record| record.transferred == [(1, false)]);
    let _buffers = Buffers::start(&mut owner, &mut helper, Direction::Read, 64);
    owner.run_until(|record| record.transferred.contains(&(64, true)));
}

#[test]
fn either_side_can_turn_single_copy_off() {
    let (mut left, mut right) = (
        Side::new(&[("TAGWIRE_SHM_SINGLE_COPY", "off")]),
        Side::new(&[]),
    );
    left.link_to(&mut right);
    for side in [&mut left, &mut right] {
        // SAFETY: the bytes are static.
        assert!(unsafe { side.device.expose(0, Span::of(b"bytes"), Direction::Read) }.is_none());
    }
}
