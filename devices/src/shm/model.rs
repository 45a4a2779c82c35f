//! loom's check of the real ring, doorbell and board. `make loom` runs it.

use core::ptr::slice_from_raw_parts_mut;
use core::sync::atomic::Ordering;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::vec::Vec;
use std::{thread_local, vec};

use loom::cell::UnsafeCell;
pub use loom::sync::atomic::{AtomicU32, AtomicU64, fence};
use loom::sync::{Arc, Notify};
use loom::thread;

use super::direct::{Board, Standing};
use super::doorbell::Doorbell;
use super::ring::{Chunk, Control, LINE, Reader, Ring, Slot, Writer};
use super::sync::Shared;

// loom runs all the threads of a model on one real thread.
thread_local! {
    /// What loom watches in place of each cache line of plain bytes.
    static LINES: RefCell<BTreeMap<usize, UnsafeCell<()>>> = RefCell::default();
    static UNFENCED: Cell<bool> = const { Cell::new(false) };
}

/// loom has no time, so it cannot check the grace period. It takes as given that a stamp shows by
/// the end of one, which is as if the unfenced writer had fenced.
pub fn compiler_fence(order: Ordering) {
    if UNFENCED.get() {
        fence(order);
    }
}

fn touch(start: *const u8, len: usize, access: impl Fn(&UnsafeCell<()>)) {
    let lines = start.addr() / LINE..(start.addr() + len).div_ceil(LINE);
    LINES.with_borrow(|cells| lines.for_each(|line| access(&cells[&line])));
}

pub fn reading(start: *const u8, len: usize) {
    touch(start, len, |cell| cell.with(|_| ()));
}

pub fn writing(start: *const u8, len: usize) {
    touch(start, len, |cell| cell.with_mut(|_| ()));
}

fn check(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(model);
}

/// An endpoint's doorbell, and what stands for its descriptor.
#[derive(Default)]
struct Sleeper {
    doorbell: Doorbell,
    descriptor: Notify,
    signalled: AtomicU32,
}

impl Sleeper {
    fn notify(&self) {
        if self.doorbell.notify(0) {
            self.signalled.swap(1, Ordering::Release);
            self.descriptor.notify();
        }
    }

    /// Returns once the doorbell is marked. loom reports a lost wake-up as a deadlock.
    fn sleep(&self) {
        let mut marked = false;
        while !marked {
            if self.doorbell.fall_asleep() {
                while self.signalled.swap(0, Ordering::Acquire) == 0 {
                    self.descriptor.wait();
                }
            }
            self.doorbell.wake_up();
            self.doorbell.take_marks(|_| marked = true);
        }
    }
}

/// Sends `chunks` through four slots and two lines of data. Both sides sleep whenever they can.
fn stream(unfenced: bool, chunks: &'static [usize]) {
    check(move || {
        UNFENCED.set(unfenced);
        let control = Control::default();
        let slots: [Slot; 4] = Default::default();
        let mut bytes = [0u8; 3 * LINE];
        let start = bytes.as_mut_ptr().map_addr(|at| at.next_multiple_of(LINE));
        let watched = [
            (slots.as_ptr().addr(), size_of_val(&slots)),
            (start.addr(), 2 * LINE),
        ]
        .into_iter()
        .flat_map(|(start, len)| start / LINE..(start + len) / LINE);
        LINES.set(watched.map(|line| (line, UnsafeCell::new(()))).collect());
        let data = slice_from_raw_parts_mut(start, 2 * LINE);
        // SAFETY: the parts outlive the writer's thread, which is joined below.
        let ring = unsafe { Ring::new(Shared::new(&control), &slots[..], data) };
        let sleepers = Arc::new([Sleeper::default(), Sleeper::default()]);

        let theirs = sleepers.clone();
        let writer = thread::spawn(move || {
            let [reader, writer] = &*theirs;
            write_all(Writer::new(ring, unfenced), chunks, writer, reader);
        });
        let expected: Vec<_> = (1..)
            .zip(chunks)
            .flat_map(|(byte, len)| vec![byte; *len])
            .collect();
        let received = read(
            Reader::new(ring),
            expected.len(),
            &sleepers[0],
            &sleepers[1],
        );
        writer.join().unwrap();
        assert_eq!(received, expected);
    });
}

fn write_all(mut writer: Writer, chunks: &[usize], us: &Sleeper, peer: &Sleeper) {
    for (byte, len) in (1..).zip(chunks) {
        let bytes = vec![byte; *len];
        while !writer.send_short(&[], &bytes) && writer.write(&[&bytes], *len) == 0 {
            if writer.await_room() {
                us.sleep();
            } else {
                thread::yield_now();
            }
        }
        if !writer.is_watched() && writer.must_notify() {
            peer.notify();
        }
    }
}

fn read(mut reader: Reader, len: usize, us: &Sleeper, peer: &Sleeper) -> Vec<u8> {
    let mut received = Vec::new();
    while received.len() < len {
        if let Some(Chunk::Bytes(bytes)) = reader.next() {
            // SAFETY: the writer keeps the protocol, as loom checks.
            received.extend(unsafe { bytes.in_place() });
            if reader.owes_room() && reader.return_room() {
                peer.notify();
            }
        } else {
            reader.park();
            if reader.is_empty() {
                us.sleep();
            }
        }
    }
    received
}

#[test]
fn a_fencing_writer_always_wakes_its_reader() {
    stream(false, &[8, 8]);
}

#[test]
fn a_writer_that_stops_fencing_always_wakes_its_reader() {
    stream(true, &[8, 8, 8]);
}

#[test]
fn slots_are_reused_only_once_returned() {
    stream(false, &[8; 5]);
}

#[test]
fn a_writer_that_sleeps_for_room_in_the_data_area_is_woken() {
    stream(false, &[2 * LINE, LINE]);
}

#[test]
fn no_notifier_of_a_shared_doorbell_goes_unheard() {
    check(|| {
        let doorbell = Arc::new(Doorbell::default());
        let notifiers = [1, 70].map(|link| {
            let doorbell = doorbell.clone();
            thread::spawn(move || doorbell.notify(link))
        });
        let mut heard = Vec::new();
        doorbell.take_marks(|link| heard.push(link));
        let asleep = doorbell.fall_asleep();
        let woken = notifiers
            .map(|notifier| notifier.join().unwrap())
            .contains(&true);
        assert!(heard.len() == 2 || !asleep || woken);
        doorbell.take_marks(|link| heard.push(link));
        heard.sort_unstable();
        assert_eq!(heard, [1, 70]);
    });
}

#[test]
fn each_page_is_copied_once_and_before_the_transfer_ends() {
    const PAGE: usize = 4096;
    check(|| {
        let board = Arc::new(Board::default());
        let pages = Arc::new([(); 3].map(|()| loom::cell::Cell::new(0)));
        let owner = Arc::new(Sleeper::default());
        let shared = (board.clone(), pages.clone(), owner.clone());
        let helper = thread::spawn(move || {
            let (board, pages, owner) = shared;
            while let Some(range) = board.claims[0].take_back(|_| PAGE) {
                assert_eq!(board.jobs[0].len.load(Ordering::Relaxed), 3 * PAGE as u64);
                pages[range.start / PAGE].set(pages[range.start / PAGE].get() + 1);
                if board.claims[0].finish_helping(true) {
                    owner.notify();
                }
            }
        });
        board.jobs[0].len.store(3 * PAGE as u64, Ordering::Relaxed);
        board.claims[0].open(3 * PAGE);
        while let Some(range) = board.claims[0].take_front(|_| PAGE) {
            pages[range.start / PAGE].set(pages[range.start / PAGE].get() + 1);
        }
        while board.claims[0].standing() != Standing::Done {
            owner.sleep();
        }
        assert!(pages.iter().all(|page| page.get() == 1));
        helper.join().unwrap();
    });
}

#[test]
fn nothing_passes_a_guard_that_was_found_closed_and_empty() {
    check(|| {
        let board = Arc::new(Board::default());
        let buffer = Arc::new(loom::cell::Cell::new(0));
        let shared = (board.clone(), buffer.clone());
        let copier = thread::spawn(move || shared.0.guard.pass(0, 1, |_| shared.1.set(1)));
        board.guard.close();
        while board.guard.is_occupied() {
            thread::yield_now();
        }
        buffer.set(2);
        copier.join().unwrap();
        assert_eq!(buffer.get(), 2);
    });
}
