//! What many peers and many messages cost. `SIZE` replaces a test's own count of them.

mod collectives;
mod growth;
mod heap;
mod mirror;

use std::sync::Arc;
use std::time::Duration;

use tagwire_core::address::{Routes, Secret};
use tagwire_core::raw::{Engine, Flags, OpId, Post, Queue, Span};
use tagwire_core::settings::Settings;
use tagwire_core::{Address, Config, Counter, Devices, Peer, Platform};
use tagwire_simulation::cluster::{Action, Cluster, Plan};
use tagwire_simulation::network::{Network, Weather};

use mirror::Mirror;

fn size(default: usize) -> usize {
    std::env::var("SIZE").map_or(default, |size| size.parse().expect("SIZE is a number"))
}

struct Hub {
    engine: Engine<Mirror>,
    clock: Network,
    queue: Queue,
    last_id: u64,
}

impl Hub {
    fn new() -> Self {
        let (clock, mut devices) = (Network::new(0, Weather::default()), Devices::default());
        devices.push_primary(Mirror::default()).unwrap();
        let mut engine = Engine::new(&Config::default(), Arc::new(clock.clone()), devices).unwrap();
        Self {
            queue: engine.open_queue().unwrap(),
            engine,
            clock,
            last_id: 0,
        }
    }

    fn add_peer(&mut self) -> Peer {
        self.last_id += 1;
        let address = Address::new(self.last_id, 0, Secret([1; 10]), Routes::default());
        self.engine.add_peer(&address).unwrap()
    }

    fn remove_peer(&mut self, peer: Peer) {
        self.run();
        self.engine.remove_peer(peer);
        self.pass(Duration::from_millis(300));
        assert_eq!(self.engine.device_of(peer), None);
    }

    fn pass(&mut self, time: Duration) {
        let end = self.clock.now() + time;
        while self.clock.now() < end {
            let later = self.clock.now() + Duration::from_millis(10);
            self.clock.world().advance(later);
            self.engine.arm();
            while self.engine.progress() {}
        }
    }

    fn send(&mut self, to: Peer, tag: usize, flags: Flags) -> Option<OpId> {
        let post = Post {
            queue: Queue::NONE,
            flags,
            ..Post::default()
        };
        let (envelope, bytes) = ((tag as u64).into(), Span::of(b"constant"));
        // SAFETY: the bytes last for ever.
        unsafe { self.engine.send(to, envelope, bytes.into(), post) }.unwrap()
    }

    fn receive(&mut self, from: Peer, tag: usize) {
        let post = Post {
            context: tag as u64,
            queue: self.queue,
            ..Post::default()
        };
        // SAFETY: there is no buffer.
        unsafe { (self.engine).recv(Some(from), post.context.into(), Span::EMPTY.into(), post) }
            .unwrap();
    }

    /// Lets a little time pass, and returns how many receives have got their message.
    fn run(&mut self) -> usize {
        let later = self.clock.now() + Duration::from_micros(100);
        self.clock.world().advance(later);
        while self.engine.progress() {}
        let ended = std::iter::from_fn(|| self.engine.pop(self.queue));
        let ended = ended.inspect(|it| assert_eq!((it.tag.low(), it.len), (it.context, 8)));
        ended.count()
    }

    fn round_trip(&mut self, peer: Peer) {
        self.receive(peer, 0);
        self.send(peer, 0, Flags::empty());
        assert_eq!(self.run(), 1);
    }
}

#[test]
fn an_unused_peer_costs_at_most_128_bytes() {
    let (mut hub, total) = (Hub::new(), size(100_000));
    let (held, mut most) = (heap::meter(), 0);
    for count in 1..=total {
        hub.add_peer();
        // The first few share the least size of each table.
        most = most.max(held() / count.max(8));
    }
    assert!(!hub.engine.progress(), "a device has heard of a peer");
    println!(
        "at most {most} bytes for each, and {} in the end",
        held() / total
    );
    assert!(most <= 128);
}

#[test]
fn every_peer_is_heard_from() {
    let (mut hub, count) = (Hub::new(), size(100_000));
    let held = heap::meter();
    let peers: Vec<_> = (0..count).map(|_| hub.add_peer()).collect();
    peers.iter().for_each(|peer| hub.receive(*peer, 7));
    for peer in peers.into_iter().rev() {
        hub.send(peer, 7, Flags::empty());
        assert_eq!(hub.run(), 1);
    }
    println!("{} bytes for each connected peer", held() / count);
    hub.engine.close(None).unwrap();
}

/// There are as many round trips as idle peers, so any cost of one to the other is squared.
#[test]
fn one_peer_is_heard_among_idle_ones() {
    let (mut hub, count) = (Hub::new(), size(10_000));
    for _ in 0..count {
        let peer = hub.add_peer();
        hub.round_trip(peer);
    }
    (0..count).for_each(|_| hub.round_trip(Peer::from_index(0)));
}

#[test]
fn messages_wait_for_their_receives() {
    let (mut hub, count) = (Hub::new(), size(100_000));
    let peer = hub.add_peer();
    (0..count).for_each(|tag| _ = hub.send(peer, tag, Flags::empty()));
    hub.run();
    (0..count).rev().for_each(|tag| hub.receive(peer, tag));
    assert_eq!(hub.run(), count);
}

#[test]
fn receives_wait_for_their_messages() {
    let (mut hub, count) = (Hub::new(), size(100_000));
    let peer = hub.add_peer();
    (0..count).rev().for_each(|tag| hub.receive(peer, tag));
    (0..count).for_each(|tag| _ = hub.send(peer, tag, Flags::SYNC));
    assert_eq!(hub.run(), count);
}

#[test]
fn the_memory_of_a_burst_is_given_back() {
    let (mut hub, count) = (Hub::new(), 100_000);
    let held = heap::meter();
    let peer = hub.add_peer();
    (0..count).for_each(|tag| hub.receive(peer, tag));
    let at_peak = held();
    (0..count).for_each(|tag| _ = hub.send(peer, tag, Flags::empty()));
    assert_eq!(hub.run(), count);
    hub.pass(Duration::from_secs(3));
    assert!(
        held() < at_peak / 10,
        "{} bytes of {at_peak} are left",
        held()
    );
}

#[test]
fn peers_that_come_and_go_take_no_more_room_and_no_waiting_message_changes_hands() {
    let (mut hub, count) = (Hub::new(), size(10_000));
    let first = hub.add_peer();
    hub.send(first, 99, Flags::empty());
    hub.remove_peer(first);
    for _ in 0..count {
        let peer = hub.add_peer();
        assert_ne!(peer, first);
        hub.round_trip(peer);
        hub.remove_peer(peer);
    }
    assert!(hub.engine.peer_count() < 10, "{}", hub.engine.peer_count());
    let waiting = hub.engine.probe(None, 99.into()).unwrap();
    assert_eq!(waiting.map(|it| it.source), Some(first));
}

#[test]
fn triggers_fire_one_by_one() {
    let (mut hub, count) = (Hub::new(), size(10_000));
    let (peer, counter) = (hub.add_peer(), Counter::new().unwrap());
    let id = hub.engine.attach(&counter).unwrap();
    for tag in (0..count).rev() {
        let op = hub.send(peer, tag, Flags::HELD).unwrap();
        hub.engine.start_when(op, id, tag as u64 + 1).unwrap();
    }
    for tag in 0..count {
        hub.receive(peer, tag);
        counter.add(1);
        assert_eq!(hub.run(), 1);
    }
}

/// These are whole endpoints on the lossy network. The audit finds a value that is fetched twice.
#[test]
fn a_crowd_counts_on_one_word_through_loss() {
    let weather = Weather {
        loss: 20,
        duplicates: 10,
        delays: 20,
        ..Weather::default()
    };
    let count = size(1023);
    let mut cluster = Cluster::new(0, count + 1, 1, weather, Settings::default());
    for pid in 1..=count {
        (0..4).for_each(|_| _ = cluster.post(Plan::new(pid, Some(0), Action::Count, 8)));
        cluster.pass(Duration::from_micros(20));
    }
    let totals = cluster.settle();
    assert_eq!((totals.succeeded, totals.failed), (4 * count, 0));
}
