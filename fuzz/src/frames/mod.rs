//! An endpoint with operations pending, whose peer was admitted and then sends anything, cut
//! anywhere. This is the framer under tcp, shm and every other device, and all that it feeds.
//!
//! Each operation must end once. Its buffer is freed then, so the sanitizer sees any later use.

mod forge;
mod puppet;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tagwire_core::atomic::{Datatype, Operation};
use tagwire_core::raw::{Atomic, Engine, Flags, OpId, OpKind, Post, Queue, Span};
use tagwire_core::{Config, Devices, Filter, Peer, Platform, RegionOptions, Remote, Rights};
use tagwire_simulation::network::{Network, Weather};
use tagwire_simulation::random::Choices;

use crate::Reach;
use crate::input::Input;
use puppet::{News, Puppet};

const PEER: Peer = Peer::from_index(0);
/// The first frame of a connection, which grants 16 MiB.
const CREDIT: [u8; 10] = [8, 0, 0, 0, 1, 0, 0, 0, 0, 1];

struct Scene {
    engine: Engine<Puppet>,
    puppet: Puppet,
    clock: Network,
    queue: Queue,
    /// By their context.
    pending: BTreeMap<u64, Pending>,
    posted: u64,
    succeeded: usize,
}

struct Pending {
    op: Option<OpId>,
    buffer: Vec<u8>,
    is_multi: bool,
}

/// A few bytes for each frame, operation or event.
pub fn run(bytes: &[u8]) -> Reach {
    let input = &mut Input(bytes);
    let mut scene = Scene::new(input);
    let mut register = |key, rights, lens: &[usize]| {
        let mut segments = lens.iter().map(|len| vec![0; *len]).collect();
        let options = RegionOptions::default().key(key).rights(rights);
        scene.engine.register(&mut segments, &options).unwrap()
    };
    let read_only = register(0, Rights::READ, &[300]);
    let _scattered = register(1, Rights::all(), &[3, 0, 64, 5000]);
    let mut revocable = Some(register(2, Rights::all(), &[70_000]));

    scene.tell(News::Call);
    scene.say(CREDIT.into(), false);
    while !input.is_empty() {
        match input.index(16) {
            0..=6 => scene.say_frame(input),
            7..=9 => scene.post(input),
            10 => scene.say(input.bytes(64).into(), input.chance(50)),
            11 => scene.tell(News::Transferred(input.chance(70))),
            12 if input.chance(10) => drop(revocable.take()),
            12 | 13 => scene.interfere(input),
            _ => {}
        }
        if input.chance(80) {
            scene.progress();
        }
    }
    scene.progress();
    scene.engine.abort();
    scene.harvest();
    assert!(scene.pending.is_empty(), "an operation never ended");
    let mut contents = [1u8; 300];
    read_only.read(0, &mut contents).unwrap();
    assert_eq!(contents, [0; 300]);
    assert!(revocable.is_none_or(|region| region.try_revoke()));
    scene.succeeded
}

impl Scene {
    fn new(input: &mut Input<'_>) -> Self {
        let mut config = Config::default();
        let (budget, most) = (input.pick(&["64M", "64K"]), input.pick(&["1000", "4"]));
        config.settings.set("TAGWIRE_UNEXPECTED_BUDGET", budget);
        config.settings.set("TAGWIRE_MAX_OPERATIONS", most);
        let (puppet, mut devices) = (Puppet::default(), Devices::default());
        puppet.state().room = usize::MAX;
        // SAFETY: only the bytes of the puppet are hostile; it keeps the contract.
        unsafe { devices.push_primary_trusted(puppet.clone()).unwrap() };
        let clock = Network::new(0, Weather::default());
        let mut engine = Engine::new(&config, Arc::new(clock.clone()), devices).unwrap();
        assert_eq!(engine.add_peer(&puppet::peer_address()), Ok(PEER));
        Self {
            queue: engine.open_queue().unwrap(),
            engine,
            puppet,
            clock,
            pending: BTreeMap::new(),
            posted: 0,
            succeeded: 0,
        }
    }

    fn tell(&self, news: News) {
        self.puppet.state().news.push_back(news);
    }

    fn say(&self, bytes: Vec<u8>, in_place: bool) {
        self.tell(News::Bytes { bytes, in_place });
    }

    fn tickets(&self) -> Vec<u64> {
        let ops = self.pending.values().filter_map(|pending| pending.op);
        ops.map(|op| op.0).collect()
    }

    /// The application may act between the two halves.
    fn say_frame(&mut self, input: &mut Input<'_>) {
        let mut frame = forge::frame(input, &self.tickets());
        if input.chance(40) {
            self.say(frame.drain(..input.index(frame.len())).collect(), false);
            if input.chance(30) {
                self.progress();
                input.pick(&[Self::post, Self::interfere])(self, input);
            }
        }
        self.say(frame, input.chance(50));
    }

    fn interfere(&mut self, input: &mut Input<'_>) {
        match input.index(16) {
            0..=2 => self.puppet.state().room = input.pick(&[0, 30, 3000, usize::MAX]),
            3 | 4 => {
                let mut ops = self.tickets().into_iter().map(OpId);
                let give_up = input.pick(&[Engine::cancel, Engine::withdraw]);
                ops.nth(input.index(8))
                    .map(|op| give_up(&mut self.engine, op));
            }
            5 => self.engine.pause(),
            6 | 7 => self.engine.resume(),
            8 => self.tell(News::Loss),
            9 | 10 => self.tell(News::Call),
            11 => self.tell(News::Answer),
            12 => _ = self.engine.connect(PEER),
            13 if input.chance(20) => self.engine.begin_close(),
            13 => self.engine.disconnect(PEER),
            14 => {
                if let Ok(Some((claim, _))) = self.engine.claim(None, Filter::any_tag()) {
                    _ = self.engine.discard(claim);
                }
            }
            _ => {
                let later = self.clock.now() + Duration::from_millis(200);
                self.clock.world().advance(later);
            }
        }
    }

    fn post(&mut self, input: &mut Input<'_>) {
        const MULTI_RECEIVE: usize = 5;
        let mut buffer = vec![0; input.pick(&[0, 8, 200, 1500, 5000])];
        let span = Span::of_mut(&mut buffer);
        // The others would leave an operation without a completion.
        let allowed = !(Flags::QUIET | Flags::HELD);
        let post = Post {
            context: self.posted,
            queue: self.queue,
            flags: Flags::from_bits_truncate(1 << input.index(16)) & allowed,
            ..Post::default()
        };
        let (source, at) = (input.pick(&[None, Some(PEER)]), Remote::new(0, 0));
        let filter = input.pick(&[Filter::any_tag(), Filter::tagged(1), Filter::untagged()]);
        let (engine, kind) = (&mut self.engine, input.index(10));
        // SAFETY: the buffer is kept, unused, until the operation has ended.
        let posted = unsafe {
            match kind {
                0 | 1 => engine.send(PEER, 1.into(), span.into(), post),
                2..=4 => engine.recv(source, filter, span.into(), post).map(Some),
                MULTI_RECEIVE => engine.recv_many(source, filter, span, 8, post).map(Some),
                6 => engine.put(PEER, at, span.into(), None, post),
                7 => engine.get(PEER, at, span.into(), post),
                8 => engine.flush(PEER, post),
                _ => {
                    let atomic = Atomic {
                        datatype: Datatype::U32,
                        operation: Operation::Sum,
                        operands: span.into(),
                        compare: Span::EMPTY.into(),
                        results: Some(span.into()),
                    };
                    engine.atomic(PEER, at, atomic, post)
                }
            }
        };
        if let Ok(op) = posted {
            let is_multi = kind == MULTI_RECEIVE;
            self.pending.insert(
                self.posted,
                Pending {
                    op,
                    buffer,
                    is_multi,
                },
            );
            self.posted += 1;
        }
    }

    fn progress(&mut self) {
        let sleeps = (0..1000).any(|_| {
            let worked = self.engine.progress();
            self.harvest();
            !worked && self.engine.arm().is_some()
        });
        assert!(sleeps, "the endpoint never goes to sleep");
    }

    fn harvest(&mut self) {
        while let Some(message) = self.engine.next_active() {
            std::hint::black_box(message.payload());
            self.engine.recycle(message);
        }
        while self.engine.pop(Queue::REMOTE).is_some() {}
        while let Some(completion) = self.engine.pop(self.queue) {
            let pending = self.pending.get(&completion.context).expect("it ends once");
            let apart = pending.op.and_then(|op| self.engine.take_payload(op));
            assert!(completion.stored <= apart.as_ref().unwrap_or(&pending.buffer).len());
            if completion.kind == OpKind::Receive && completion.error.is_none() {
                assert_eq!(completion.stored as u64, completion.len);
            }
            self.succeeded += usize::from(completion.error.is_none());
            if completion.released || !pending.is_multi {
                self.pending.remove(&completion.context);
            }
        }
    }
}
