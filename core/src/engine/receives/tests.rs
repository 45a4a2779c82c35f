use alloc::vec::Vec;
use core::cell::RefCell;

use super::{Delivery, Receive, Taker};
use crate::device::Run;
use crate::engine::buffers::LentSpan;
use crate::engine::post::Status;
use crate::engine::post::{Completion, Queue};
use crate::engine::tables::Tables;
use crate::engine::testing::{post, read_all, tables};
use crate::matching::Posted;
use crate::memory::Span;
use crate::wire::with_eager_header;
use crate::{Envelope, ErrorKind, Filter, Peer};

const SOURCE: Peer = Peer(3);

/// The receives of an endpoint with one peer. Their buffers are leaked.
struct Rig {
    tables: Tables,
    queue: Queue,
    directed: Posted,
}

impl Rig {
    fn new() -> Self {
        let ((tables, queue), directed) = (tables(), Posted::default());
        Self {
            tables,
            queue,
            directed,
        }
    }

    fn post(&mut self, source: Peer, context: u64, len: usize, min_free: Option<usize>) -> u32 {
        let (post, filter) = (
            post(&mut self.tables, self.queue, context),
            Filter::tagged(1),
        );
        // SAFETY: the buffer is leaked.
        let buffer = unsafe { LentSpan::new(Span::of_mut(alloc::vec![0; len].leak())) };
        let receive = Receive::plain(source, filter.key, buffer, post);
        let receive = match min_free {
            Some(min_free) => receive.multi(min_free).unwrap(),
            None => receive,
        };
        let Tables {
            receives,
            completions,
            ..
        } = &mut self.tables;
        let index = receives.records.insert(receive, completions).unwrap();
        let directed = (source == SOURCE).then_some(&mut self.directed);
        receives.post(directed, index, filter).unwrap();
        index
    }

    /// Delivers as the sink does.
    fn deliver(&mut self, payload: &[u8]) -> bool {
        let Tables {
            receives,
            completions,
            ..
        } = &mut self.tables;
        let from = (SOURCE, Envelope::tagged(1));
        match receives.deliver(&mut self.directed, from, payload, completions) {
            Delivery::Done { .. } => true,
            Delivery::Unexpected => false,
            Delivery::Unusual => self.tables.deliver(&mut self.directed, from, payload),
        }
    }

    fn ended(&mut self) -> Vec<(u64, usize, Option<ErrorKind>, bool)> {
        let all = read_all(&mut self.tables, self.queue).into_iter();
        all.map(|it| (it.context, it.stored, it.error, it.released))
            .collect()
    }
}

#[test]
fn the_oldest_receive_wins_whether_or_not_it_names_the_source() {
    let mut rig = Rig::new();
    for (context, source) in (0..).zip([Peer::ANY, SOURCE, SOURCE, Peer::ANY]) {
        rig.post(source, context, 2, None);
    }
    let delivered = [&b"a"[..], b"bb", b"ccc", b"", b"e"].map(|it| rig.deliver(it));
    assert_eq!(delivered, [true, true, true, true, false]);
    let truncated = Some(ErrorKind::Truncated);
    let expected = [
        (0, 1, None, false),
        (1, 2, None, false),
        (2, 2, truncated, false),
        (3, 0, None, false),
    ];
    assert_eq!(rig.ended(), expected);
    assert!(rig.tables.receives.records.slab().is_empty());
}

/// Frames, as a device would lend them.
struct Frames(Vec<Vec<u8>>);

impl Run for Frames {
    fn chunks(&self, most: usize) -> impl Iterator<Item = &[u8]> {
        self.0.iter().take(most).map(Vec::as_slice)
    }

    fn consume(&mut self, count: usize) {
        self.0.drain(..count);
    }
}

#[test]
fn a_run_ends_at_the_first_message_that_is_not_plain_or_not_taken() {
    // The receives hold 2 bytes each. The taker has room for `most`, and declines one context.
    for (payloads, most, declined, expected) in [
        ([&b"a"[..], b"bb", b""], 9, 9, &[(0, 1), (1, 2), (2, 0)][..]),
        ([b"a", b"long", b"c"], 9, 9, &[(0, 1)]),
        ([b"a", b"b", b"c"], 2, 9, &[(0, 1), (1, 1)]),
        ([b"a", b"b", b"c"], 9, 1, &[(0, 1)]),
    ] {
        let (mut rig, taken) = (Rig::new(), &RefCell::new(Vec::new()));
        (0..3).for_each(|context| _ = rig.post(SOURCE, context, 2, None));
        let frame = |payload: &[u8]| {
            with_eager_header(Envelope::tagged(1), payload.len(), true, |header| {
                [header, payload].concat()
            })
        };
        let mut run = Frames(payloads.map(frame).into());
        let take = move |_, it: &Completion| {
            taken
                .borrow_mut()
                .extend((it.context != declined).then_some((it.context, it.stored)));
            it.context != declined
        };
        let mut taker = Taker {
            queue: rig.queue,
            taken: 0,
            most,
            take,
        };
        let receives = &mut rig.tables.receives;
        let (was_last, _) = receives.deliver_run(&mut rig.directed, SOURCE, &mut run, &mut taker);
        assert_eq!(*taken.borrow(), expected);
        let left = 3 - expected.len();
        assert_eq!(
            (run.0.len(), receives.records.slab().len(), was_last),
            (left, left, left == 0)
        );
    }
}

#[test]
fn a_multi_receive_is_released_by_the_last_message_to_arrive_whole() {
    let mut rig = Rig::new();
    rig.post(Peer::ANY, 9, 10, Some(3));
    let (tables, key) = (&mut rig.tables, Envelope::tagged(1).key);
    let slow = tables
        .receives
        .take_match(&mut rig.directed, key, 4, &mut tables.completions);
    assert!(rig.deliver(b"four") && !rig.deliver(b"late"));
    let (tables, status) = (&mut rig.tables, Status::new(SOURCE, Envelope::tagged(1), 4));
    tables
        .receives
        .fill(slow.unwrap(), status, b"slow", &mut tables.completions);
    assert_eq!(rig.ended(), [(9, 4, None, false), (9, 4, None, true)]);
    assert_eq!(rig.tables.completions.pending(rig.queue), Some(0));
}

#[test]
fn losing_a_source_fails_only_its_own_receives_in_order() {
    let mut rig = Rig::new();
    let indices = [SOURCE, Peer::ANY, SOURCE, SOURCE].map(|source| {
        let context = rig.tables.receives.last_order;
        rig.post(source, context, 1, None)
    });
    let Tables {
        receives,
        completions,
        ..
    } = &mut rig.tables;
    assert!(receives.cancel(
        Some(&mut rig.directed),
        indices[2],
        ErrorKind::Cancelled,
        completions
    ));
    receives.fail_all(&mut rig.directed, ErrorKind::PeerLost, completions);
    assert!(rig.deliver(b"x"));
    let [cancelled, lost] = [ErrorKind::Cancelled, ErrorKind::PeerLost].map(Some);
    let expected = [
        (2, 0, cancelled, false),
        (0, 0, lost, false),
        (3, 0, lost, false),
        (1, 1, None, false),
    ];
    assert_eq!(rig.ended(), expected);
}
