//! When a side lets its peer into its memory, on a model of Yama.

use tagwire_core::device::{Device, Direction};
use tagwire_core::memory::Span;

use crate::rig::{Side, pattern};
use crate::variant::{OPEN, PERMITS, Restricted};

/// Side 1 reads twice from side 0. Gives whether that worked, and who changed a permission.
fn read_twice(open_at_first: bool, settings: &[(&str, &str)]) -> (bool, Vec<usize>) {
    OPEN.set([open_at_first; 2]);
    let mut sender = Side::<Restricted<0>>::on_system(settings);
    let mut receiver = Side::<Restricted<1>>::on_system(settings);
    sender.link_to(&mut receiver);
    assert_eq!(PERMITS.take(), [], "short messages need no permission");
    let (source, mut target) = (pattern(100_000), vec![0; 100_000]);
    for ticket in 0..2 {
        let (from, to) = (Span::of(&source), Span::of_mut(&mut target));
        // SAFETY: both buffers outlast the transfer.
        let started = unsafe {
            let exposure = sender.device.expose(0, from, Direction::Read).unwrap();
            (receiver.device).transfer(0, Direction::Read, to, &exposure, ticket)
        };
        receiver.run_until(|record| !started || record.transferred.len() > ticket as usize);
    }
    (source == target, PERMITS.take())
}

#[test]
fn each_side_admits_its_peer_once_before_the_first_copy() {
    assert_eq!(read_twice(false, &[]), (true, vec![0, 1]));
}

#[test]
fn a_permission_that_the_program_gave_is_left_alone() {
    assert_eq!(read_twice(true, &[]), (true, vec![]));
}

#[test]
fn the_setting_forbids_any_change() {
    let settings = [("TAGWIRE_SHM_PTRACER", "off")];
    assert_eq!(read_twice(false, &settings), (false, vec![]));
}
