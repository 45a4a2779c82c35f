use alloc::vec::Vec;

use super::{Route, Tx};
use crate::engine::buffers::Lent;
use crate::engine::link::Path;
use crate::engine::outgoing::{Backlog, Outgoing, Work};
use crate::engine::post::{Flags, Post, Queue};
use crate::engine::tables::Tables;
use crate::engine::testing::{LIMITS, Tape, post, read_all, tables};
use crate::engine::windows::PeerWindows;
use crate::memory::Span;
use crate::wire::{Body, Credit, Finish, Get, Offer, first_message};
use crate::{Envelope, ErrorKind, Peer, Remote, Result};

struct Rig {
    tx: Tx,
    tape: Tape,
    tables: Tables,
    queue: Queue,
}

impl Rig {
    fn with_credit(amount: u64) -> Self {
        let ((tables, queue), mut tx) = (tables(), Tx::new());
        let path = Path { device: 0, link: 0 };
        tx.set_route(Route {
            path,
            limits: LIMITS,
            inline_limit: 64,
            allows_express: false,
        });
        tx.set_flowing(true);
        tx.on_credit(Credit {
            amount: amount.into(),
            answer: Credit::REVISED,
        });
        let tape = Tape {
            room: usize::MAX,
            ..Tape::default()
        };
        Self {
            tx,
            tape,
            tables,
            queue,
        }
    }

    fn post(&mut self, work: Work, len: usize, flags: Flags) -> Result<u64> {
        let post = Post {
            flags,
            ..post(&mut self.tables, self.queue, len as u64)
        };
        // SAFETY: the buffer is leaked.
        let bytes = unsafe { Lent::new(Span::of_mut(alloc::vec![7; len].leak()).into()) };
        let (backlog, op) = (
            &mut self.tables.backlog,
            Outgoing::new(Peer(0), work, bytes, post),
        );
        let index = backlog.insert(op, &mut self.tables.completions)?;
        self.tx.enqueue(index, backlog);
        Ok(backlog.records().id(index).0)
    }

    fn send(&mut self, len: usize, flags: Flags) -> Result<u64> {
        self.post(Work::Send(Envelope::tagged(1)), len, flags)
    }

    /// Serves until nothing moves, and returns the contexts of what has ended.
    fn serve(&mut self) -> Vec<u64> {
        let (windows, tape, tables) = (PeerWindows::default(), &mut self.tape, &mut self.tables);
        while self.tx.start_waiting(tape, &windows, 4096, tables) | self.tx.write(tape, tables).0 {}
        self.tx.settle(true);
        read_all(tables, self.queue)
            .iter()
            .map(|it| it.context)
            .collect()
    }

    fn has_delivered(&mut self) -> bool {
        self.tx.has_delivered(Some(&mut self.tape))
    }
}

#[test]
fn a_send_without_credit_waits_for_the_answer_and_nothing_overtakes_it() {
    let mut rig = Rig::with_credit(256);
    [8, 9]
        .iter()
        .for_each(|len| _ = rig.send(*len, Flags::empty()).unwrap());
    assert_eq!(rig.serve(), [8]);
    assert!(!rig.tx.is_clear_for(1, None));
    let (_, payload, ask) = first_message(&rig.tape.bytes).unwrap();
    assert_eq!((payload.len(), ask[0]), (8, crate::wire::Ask::KIND));
    rig.tape.bytes.clear();
    rig.tx.on_credit(Credit {
        amount: 0.into(),
        answer: Credit::NO_MORE,
    });
    assert_eq!(rig.serve(), []);
    assert!(rig.tape.bytes.ends_with(&[0; 24]) && rig.tape.bytes[9] == Offer::KIND);
    assert!(rig.tx.is_clear_for(1, None));
}

#[test]
fn untagged_sends_follow_a_starved_one_as_offers_though_credit_has_come() {
    let mut rig = Rig::with_credit(0);
    let untagged = |rig: &mut Rig, len| {
        rig.post(Work::Send(Envelope::untagged()), len, Flags::empty())
            .unwrap();
        rig.serve()
    };
    assert_eq!(untagged(&mut rig, 1), []);
    rig.tx.on_credit(Credit {
        amount: 4096.into(),
        answer: Credit::UNASKED,
    });
    assert_eq!(untagged(&mut rig, 2), []);
    assert!(!rig.tx.send_inline(&mut rig.tape, Envelope::untagged(), &[]));
    rig.send(3, Flags::empty()).unwrap();
    assert_eq!(rig.serve(), [3]);
}

#[test]
fn a_close_waits_for_copies_and_completed_bytes_but_for_nothing_else() {
    let mut rig = Rig::with_credit(1 << 20);
    rig.tape.room = 0;
    rig.send(8, Flags::COPY).unwrap();
    rig.serve();
    assert!(!rig.has_delivered());
    rig.tape.room = 18;
    assert_eq!(rig.serve(), [8]);
    rig.tape.room = 100;
    let at = Remote::new(1, 0);
    rig.post(Work::Put { at, data: None }, 1000, Flags::empty())
        .unwrap();
    assert_eq!(rig.serve(), []);
    rig.tape.undelivered = 101;
    assert!(!rig.has_delivered());
    rig.tape.undelivered = 100;
    assert!(rig.has_delivered());
    rig.tx.answer(4, None);
    assert!(!rig.has_delivered());
}

#[test]
fn copies_are_taken_up_to_the_budget_and_again_once_some_have_left() {
    let mut rig = Rig::with_credit(1 << 20);
    rig.tables.backlog = Backlog::new(10 * 256);
    let taken = (0..99)
        .take_while(|_| rig.send(8, Flags::COPY).is_ok())
        .count();
    assert_eq!(
        rig.send(8, Flags::THROTTLE).unwrap_err().kind(),
        ErrorKind::Busy
    );
    assert!(taken == 10 && rig.send(8, Flags::empty()).is_ok());
    assert_eq!(rig.serve().len(), 11);
    assert!(rig.send(8, Flags::COPY).is_ok());
}

#[test]
fn a_target_is_never_asked_for_more_than_half_a_mebibyte_of_replies() {
    let mut rig = Rig::with_credit(0);
    let get = |_| {
        rig.post(Work::Get(Remote::new(1, 0)), 4096, Flags::empty())
            .unwrap()
    };
    let tickets: Vec<_> = (0..1000).map(get).collect();
    let gets_sent = |rig: &mut Rig| {
        rig.serve();
        rig.tape.bytes.len() / (1 + size_of::<Get>())
    };
    assert_eq!(gets_sent(&mut rig), 125);
    let (tables, finish) = (&mut rig.tables, Finish::new(tickets[0], None));
    rig.tx
        .on_finish(
            Peer(0),
            finish,
            &mut tables.backlog,
            &mut tables.completions,
        )
        .unwrap();
    assert_eq!(gets_sent(&mut rig), 126);
}
