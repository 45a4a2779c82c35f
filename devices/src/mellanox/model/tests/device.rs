//! The whole device, in one thread and on a clock that the test moves.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::boxed::Box;
use std::string::ToString;

use tagwire_core::address::{Routes, Secret};
use tagwire_core::device::{Device, Direction, Flow, Link, Sink};
use tagwire_core::handshake::Refusal;
use tagwire_core::memory::{SharedMemory, Span};
use tagwire_core::settings::Settings;
use tagwire_core::{Address, Error, ErrorKind, Instant, Peer, Platform, Result};

use super::*;
use crate::mellanox::Mellanox;
use crate::rdma::{KernelConnector, Rdma, Tuning};

/// A clock on which each look takes a millisecond.
#[derive(Default)]
struct Clock(AtomicU64);

impl Platform for Clock {
    fn now(&self) -> Instant {
        Instant(self.0.fetch_add(1_000_000, Relaxed))
    }

    fn fill_random(&self, bytes: &mut [u8]) -> Result<()> {
        bytes.fill((self.now().0 / 1_000_000) as u8);
        Ok(())
    }
}

#[derive(Default)]
struct Log {
    link: Option<Link>,
    refusal: Option<Refusal>,
    lost: Option<Error>,
    bytes: Vec<u8>,
    tickets: Vec<u64>,
}

impl Sink for Log {
    fn accept(&mut self, link: Link, _: &Address) -> Result<Peer, Refusal> {
        self.refusal.map_or(Ok(()), Err)?;
        self.link = Some(link);
        Ok(Peer::from_index(0))
    }

    fn connected(&mut self, _: Peer, link: Link) {
        self.link = Some(link);
    }

    fn lost(&mut self, _: Peer, _: Link, error: Error) {
        assert!(
            self.lost.replace(error).is_none(),
            "a loss is reported once"
        );
    }

    fn receive(&mut self, _: Peer, bytes: &[u8]) -> Flow {
        self.bytes.extend(bytes);
        Flow::More
    }

    fn receive_in_place(&mut self, _: Peer, _: &mut dyn FnMut(Span) -> usize) -> bool {
        false
    }

    fn transferred(&mut self, ticket: u64, succeeded: bool) {
        assert!(succeeded);
        self.tickets.push(ticket);
    }

    fn mapped(&mut self, _: Peer, _: Box<dyn SharedMemory>) {
        unreachable!("cards share no memory");
    }
}

struct Node {
    device: Rdma<Mellanox<Model<Slot>>, KernelConnector>,
    card: Inspected,
    clock: Arc<Clock>,
    address: Address,
    log: Log,
}

/// Dropped after its device, which must have broken no rule and left nothing behind.
struct Inspected(Slot);

impl Drop for Inspected {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(
                self.0.with(|card| (card.violation(), card.resources())),
                (None, 0)
            );
        }
    }
}

impl Node {
    fn new(fabric: &Fabric, design: Design, chosen: &[(&str, &str)]) -> Self {
        let mut settings = Settings::default();
        settings.set("TAGWIRE_RDMA_LINKS", "2");
        settings.set("TAGWIRE_DIRECT_THRESHOLD", "1");
        chosen
            .iter()
            .for_each(|(name, value)| _ = settings.set(name, value));
        let tuning = Tuning::new(&settings).unwrap();
        Self::tuned(fabric, design, &tuning, tuning)
    }

    /// The first completion queue is made for `first`.
    fn tuned(fabric: &Fabric, design: Design, first: &Tuning, tuning: Tuning) -> Self {
        let slot = fabric.plug(design);
        let adapter = Mellanox::new(Model::new(slot.clone()).unwrap(), first).unwrap();
        let adapter = adapter.keeping_registrations();
        let (clock, connector) = (Arc::new(Clock::default()), KernelConnector::default());
        let mut device = Rdma::new("model", adapter, connector, tuning, clock.clone()).unwrap();
        let mut routes = Routes::default();
        device.advertise(&mut routes);
        let address = Address::new(slot.1, 0, Secret([7; 10]), routes);
        device.start(&address).unwrap();
        let (card, log) = (Inspected(slot), Log::default());
        Self {
            device,
            card,
            clock,
            address,
            log,
        }
    }

    fn step(&mut self) {
        self.device.arm();
        self.device.tick(self.clock.now(), &mut self.log);
        while self.device.poll(&mut self.log) {}
    }

    fn link(&self) -> Link {
        self.log.link.unwrap()
    }

    fn call(&mut self, address: &Address) -> Result<Link> {
        self.device.connect(Peer::from_index(0), address)
    }
}

fn settle(a: &mut Node, b: &mut Node) {
    for _ in 0..6 {
        a.step();
        b.step();
    }
}

fn linked(design: Design, chosen: &[(&str, &str)]) -> (Fabric, Node, Node) {
    let fabric = Fabric::default();
    let (mut a, mut b) = (
        Node::new(&fabric, design, chosen),
        Node::new(&fabric, design, &[]),
    );
    a.call(&b.address).unwrap();
    settle(&mut a, &mut b);
    (fabric, a, b)
}

fn designs() -> Vec<Design> {
    let mut designs = GENERATIONS.map(Design::of).to_vec();
    for (completion_stride, blueflame_len) in [(32, 128), (64, 0)] {
        designs.push(Design {
            completion_stride,
            blueflame_len,
            ..designs[2]
        });
    }
    designs
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

#[test]
fn every_inline_length_arrives_however_it_is_cut() {
    for design in designs() {
        let (_, mut a, mut b) = linked(design, &[]);
        let mut sent = Vec::new();
        for len in (1..300).chain([4160]) {
            let bytes = pattern(len);
            let (header, payload) = bytes.split_at(len * 7 % 65 % (len + 1));
            assert!(a.device.send(a.link(), header, payload));
            sent.extend(bytes);
            b.step();
            a.step();
        }
        assert!(b.log.bytes == sent, "{design:?}");
        let copies = a.card.0.with(|card| card.counts().copies);
        let fitting = [(0, 0), (128, 104), (256, 224)];
        assert!(
            fitting.contains(&(design.blueflame_len, copies)),
            "{copies} on {design:?}"
        );
    }
}

#[test]
fn counters_wrap() {
    for generation in GENERATIONS {
        let (_, mut a, mut b) = linked(Design::of(generation), &[("TAGWIRE_RDMA_SLOTS", "8")]);
        let sent = pattern(66_000);
        for byte in sent.chunks(1) {
            while !a.device.send(a.link(), byte, &[]) {
                b.step();
                a.step();
            }
        }
        b.step();
        assert!(b.log.bytes == sent);
    }
}

#[test]
fn two_full_streams_of_unequal_sizes_do_not_deadlock() {
    let small = [
        ("TAGWIRE_RDMA_SLOTS", "9"),
        ("TAGWIRE_RDMA_SLOT_SIZE", "4160"),
    ];
    for design in designs() {
        let (fabric, mut a, mut b) = linked(design, &small);
        let (sent, mut written) = (pattern(1 << 20), [0; 2]);
        for round in 0..400 {
            fabric.stall(round % 3 == 0);
            for (node, written) in [&mut a, &mut b].into_iter().zip(&mut written) {
                let (head, tail) = sent[*written..].split_at((sent.len() - *written) / 50);
                *written += node.device.write(node.link(), &[head, &[], tail]);
            }
            if round % 2 == 0 { a.step() } else { b.step() }
        }
        fabric.stall(false);
        assert!(a.log.bytes == sent && b.log.bytes == sent, "{design:?}");
    }
}

#[test]
fn transfers_are_split_and_queued_without_the_peer() {
    for generation in GENERATIONS {
        let (_, mut a, mut b) = linked(Design::of(generation), &[("TAGWIRE_RDMA_SLOTS", "8")]);
        let (source, link) = (pattern(3_000_001), b.link());
        let [mut read, mut written] = [(); 2].map(|()| std::vec![0; source.len()]);
        // SAFETY: the buffers outlive the transfers and exposures.
        unsafe {
            let from = b
                .device
                .expose(link, Span::of(&source), Direction::Read)
                .unwrap();
            let to = b
                .device
                .expose(link, Span::of_mut(&mut written), Direction::Write)
                .unwrap();
            assert!(a.device.transfer(
                a.link(),
                Direction::Read,
                Span::of_mut(&mut read),
                &from,
                1
            ));
            assert!(
                a.device
                    .transfer(a.link(), Direction::Write, Span::of(&source), &to, 2)
            );
            let too_long = Span {
                len: source.len() + 1,
                ..Span::of(&source)
            };
            assert!(
                !a.device
                    .transfer(a.link(), Direction::Write, too_long, &to, 3)
            );
            assert!(
                !a.device
                    .transfer(a.link(), Direction::Write, Span::of(&source), &[0; 24], 4)
            );
            a.step();
            [from, to]
                .iter()
                .for_each(|exposure| b.device.conceal(link, exposure));
        }
        assert_eq!(a.log.tickets, [1, 2]);
        assert!(read == source && written == source);
        assert_eq!(
            b.card.0.with(|card| card.resources()),
            3 + usize::from(generation != Generation::Hermon),
            "a pair, its buffers, the pool, and any spot for probes"
        );
    }
}

#[test]
fn a_concealed_or_read_only_buffer_cannot_be_written() {
    for (generation, conceal) in GENERATIONS.into_iter().zip([true, false, true]) {
        let (_, mut a, mut b) = linked(Design::of(generation), &[]);
        let (mut target, source) = ([0; 8], [1; 8]);
        let direction = if conceal {
            Direction::Write
        } else {
            Direction::Read
        };
        // SAFETY: the buffers outlive the link.
        unsafe {
            let exposure = b
                .device
                .expose(b.link(), Span::of_mut(&mut target), direction)
                .unwrap();
            if conceal {
                b.device.conceal(b.link(), &exposure);
            }
            a.device
                .transfer(a.link(), Direction::Write, Span::of(&source), &exposure, 1);
        }
        settle(&mut a, &mut b);
        let error = a.log.lost.take().unwrap().to_string();
        assert!(
            error.contains("remote access error (syndrome 0x13"),
            "{error}"
        );
        drop((a, b));
        assert_eq!(target, [0; 8]);
    }
}

#[test]
fn what_was_accepted_arrives_before_the_goodbye() {
    let (fabric, mut a, mut b) = linked(Design::of(Generation::Hermon), &[]);
    fabric.stall(true);
    let mut sent = 0;
    while a.device.send(a.link(), b"x", &[]) {
        sent += 1;
    }
    assert!(!a.device.drained(a.link()));
    a.device.disconnect(a.link());
    fabric.stall(false);
    settle(&mut a, &mut b);
    assert_eq!((b.log.bytes.len(), sent > 20), (sent, true));
    assert_eq!(
        b.log.lost.take().unwrap().to_string(),
        "the peer ended the link"
    );
    assert_eq!(
        a.card.0.with(|card| card.resources()),
        1,
        "only the pool is left"
    );
}

#[test]
fn a_probe_finds_a_dead_peer_and_not_one_that_computes() {
    for generation in GENERATIONS {
        let (_, mut a, b) = linked(Design::of(generation), &[("TAGWIRE_RDMA_PROBE", "10ms")]);
        (0..200).for_each(|_| a.step());
        assert!(a.log.lost.is_none());
        b.card
            .0
            .with(|card| card.pairs.values_mut().for_each(|pair| pair.peer_pair = 0));
        (0..20).for_each(|_| a.step());
        let error = a.log.lost.take().unwrap();
        assert!(error.to_string().contains("retries used up"), "{error}");
    }
}

#[test]
fn a_card_that_completes_nothing_is_given_up() {
    let limits = [
        ("TAGWIRE_RDMA_PROBE", "10ms"),
        ("TAGWIRE_SILENCE_TIMEOUT", "200ms"),
    ];
    let (fabric, mut a, _b) = linked(Design::of(Generation::Hermon), &limits);
    (0..400).for_each(|_| a.step());
    fabric.stall(true);
    (0..20).for_each(|_| a.step());
    // An hour of computing is not an hour of waiting.
    a.clock.0.fetch_add(3_600_000_000_000, Relaxed);
    (0..20).for_each(|_| a.step());
    assert!(a.log.lost.is_none());
    (0..400).for_each(|_| a.step());
    let error = a.log.lost.take().unwrap().to_string();
    assert!(error.contains("TAGWIRE_SILENCE_TIMEOUT"), "{error}");
}

#[test]
fn a_sleeper_is_interrupted_by_each_message() {
    for generation in GENERATIONS {
        let (_, mut a, mut b) = linked(Design::of(generation), &[]);
        for _ in 0..6 {
            assert!(b.device.arm().is_some() && !b.card.0.with(|card| card.is_interrupting()));
            assert!(a.device.send(a.link(), b"x", &[]));
            assert!(b.card.0.with(|card| card.is_interrupting()));
            b.step();
        }
    }
}

#[test]
fn peers_beyond_the_first_completion_queue_get_further_ones() {
    let mut settings = Settings::default();
    let open_ended = Tuning::new(settings.set("TAGWIRE_RDMA_SLOTS", "8")).unwrap();
    let first = Tuning::new(settings.set("TAGWIRE_RDMA_LINKS", "1")).unwrap();
    for design in GENERATIONS.map(Design::of) {
        let fabric = Fabric::default();
        let [mut a, mut b] = [(); 2].map(|()| Node::tuned(&fabric, design, &first, open_ended));
        let queues = |node: &Node| node.card.0.with(|card| card.queues.len());
        for _ in 0..3 {
            let links = [(); 20].map(|()| a.call(&b.address).unwrap());
            settle(&mut a, &mut b);
            for link in links {
                b.log.bytes.clear();
                assert!(b.device.arm().is_some() && !b.card.0.with(|card| card.is_interrupting()));
                assert!(a.device.send(link, b"x", &[]));
                assert!(b.card.0.with(|card| card.is_interrupting()));
                b.step();
                assert_eq!(b.log.bytes, b"x");
            }
            for link in links {
                a.device.disconnect(link);
                settle(&mut a, &mut b);
                b.log.lost.take().unwrap();
                b.device.disconnect(link);
            }
            settle(&mut a, &mut b);
        }
        // They hold 1, 3, 7, 15 and 31 pairs, and the room of those that have left is used again.
        assert_eq!([queues(&a), queues(&b)], [5; 2]);
    }
}

#[test]
fn calls_are_refused_with_their_reason() {
    let (fabric, design) = (Fabric::default(), Design::of(Generation::Arbel));
    let [mut a, mut b] = [(); 2].map(|()| Node::new(&fabric, design, &[]));
    let stranger = Address::new(1, 0, *b.address.secret(), *b.address.routes());
    for (address, refusal, kind) in [
        (
            b.address.with_secret(Secret([8; 10])),
            None,
            ErrorKind::Refused,
        ),
        (stranger, None, ErrorKind::Unreachable),
        (b.address, Some(Refusal::Crossed), ErrorKind::Crossed),
    ] {
        b.log.refusal = refusal;
        let link = a.call(&address).unwrap();
        settle(&mut a, &mut b);
        assert_eq!(a.log.lost.take().unwrap().kind(), kind);
        a.device.disconnect(link);
        settle(&mut a, &mut b);
        assert_eq!(
            (b.log.link, b.card.0.with(|card| card.resources())),
            (None, 1)
        );
    }
    let calls = [(); 3].map(|()| a.call(&b.address));
    let [Ok(_), Ok(_), Err(error)] = calls else {
        panic!("{calls:?}");
    };
    assert!(error.to_string().contains("TAGWIRE_RDMA_LINKS"));
}
