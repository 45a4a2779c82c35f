//! Live endpoints on a datagram device, fed arbitrary packets and reports of lost ones.
//!
//! A stranger, who has seen no traffic, must not disturb them at all. Altered copies of their own
//! packets, and a caller who holds the key but offers nonsense, may cost them a connection.

use std::sync::Arc;
use std::time::Duration;

use tagwire_core::datagram::{Fault, Manager, Reliable};
use tagwire_core::raw::{Engine, Post, Span};
use tagwire_core::{Address, Config, Devices, JobKey, Peer, Platform};
use tagwire_simulation::cluster::payload;
use tagwire_simulation::network::{Letter, Network, Port, Route, Weather};
use tagwire_simulation::random::Choices;
use zerocopy::FromBytes;

use crate::Reach;
use crate::input::Input;

const LONGEST: usize = 9000;
/// The port from which the fuzzer calls.
const CALLER: u32 = 9;
/// What [`Reliable`] expects a caller to agree to.
const TERMS: u64 = 1;

struct Scene {
    network: Network,
    /// Engine `n` is on port `n`, and each is the other's first peer.
    engines: [Engine<Reliable<Port>>; 2],
    caller: Manager<Route>,
    /// Every packet so far.
    tape: Vec<Letter>,
    /// Each message, and the buffer of its receive. They outlive the engines.
    messages: Vec<[Vec<u8>; 2]>,
}

/// A few bytes for each message, packet, call or passage of time.
pub fn run(bytes: &[u8]) -> Reach {
    let input = &mut Input(bytes);
    let (is_stranger, mut scene) = (input.chance(25), Scene::new(input.pick(&[0, 20])));
    while !input.is_empty() {
        match input.index(if is_stranger { 4 } else { 9 }) {
            0 => scene.send(input.index(2), input.index(LONGEST)),
            1 | 2 => scene.pass(Duration::from_micros(input.pick(&[20, 200, 5000, 200_000]))),
            3 => scene.inject(input, None),
            4 => scene.call(input),
            _ => {
                let newest_first = scene.tape.iter().rev();
                let letter = newest_first.take(1 + input.index(64)).next_back().cloned();
                scene.inject(input, letter);
            }
        }
    }
    scene.network.world().weather.loss = 0;
    scene.pass(Duration::from_millis(if is_stranger { 5000 } else { 50 }));
    let arrived = scene.messages.iter().filter(|[sent, got]| sent == got);
    let count = arrived.count();
    assert!(!is_stranger || count == scene.messages.len());
    count
}

impl Scene {
    fn new(loss: u64) -> Self {
        let weather = Weather {
            loss,
            icmp: false,
            ..Weather::default()
        };
        let network = Network::new(0, weather);
        network.world().tape = Some(Vec::new());
        let mut config = Config::default();
        config.job_key = Some(JobKey([7; 16]));
        let mut engines = [0, 1].map(|port| {
            let mut devices = Devices::default();
            let device = network.device(port, 2, &config.settings);
            devices.push_primary(device).unwrap();
            Engine::new(&config, Arc::new(network.clone()), devices).unwrap()
        });
        for side in [0, 1] {
            let other = *engines[1 - side].address();
            engines[side].add_peer(&other).unwrap();
        }
        Self {
            network,
            engines,
            caller: Manager::new(&config.settings, TERMS, 0).unwrap(),
            tape: Vec::new(),
            messages: Vec::new(),
        }
    }

    fn send(&mut self, from: usize, len: usize) {
        let tag = self.messages.len();
        let [sent, got] = self.messages.push_mut([payload(tag, len), vec![0; len]]);
        let (tag, peer, post) = (tag as u64, Peer::from_index(0), Post::default());
        // SAFETY: the buffers outlive the engines, and are read only when those have stopped.
        unsafe {
            let received =
                self.engines[1 - from].recv(None, tag.into(), Span::of_mut(got).into(), post);
            received.unwrap();
            // It fails if the connection was lost.
            _ = self.engines[from].send(peer, tag.into(), Span::of(sent).into(), post);
        }
    }

    fn inject(&mut self, input: &mut Input<'_>, genuine: Option<Letter>) {
        let from = Route {
            port: input.pick(&[0, 1, CALLER]),
            rail: input.pick(&[0, 1, 3]),
        };
        let mut letter = genuine.unwrap_or(Letter {
            from,
            to: input.pick(&[0, 1]),
            bytes: input.bytes(255).to_vec(),
            fault: None,
        });
        for _ in 0..input.index(4) {
            let at = input.index(letter.bytes.len().min(127) + 1);
            match input.index(8) {
                0 => letter.from = from,
                1 => letter.bytes.truncate(at),
                2 => letter.bytes.resize(input.index(LONGEST), 1),
                3 => {
                    std::mem::swap(&mut letter.from.port, &mut letter.to);
                    let faults = [Fault::Gone, Fault::Unreachable, Fault::TooBig];
                    letter.fault = Some(input.pick(&faults));
                }
                4 | 5 => (letter.bytes).extend((input.number() as u32).to_le_bytes()),
                _ => {
                    let changes = letter.bytes[at..].iter_mut().zip(input.bytes(8));
                    changes.for_each(|(byte, new)| *byte = *new);
                }
            }
        }
        self.network.world().post(letter);
    }

    /// Calls with the right secret, any address and any offer.
    fn call(&mut self, input: &mut Input<'_>) {
        let port = input.index(2);
        let mut posing = self.engines[input.index(2)].address().to_bytes();
        for _ in 0..input.index(4) {
            posing[input.index(Address::LEN)] = input.below(256) as u8;
        }
        let local = Address::read_from_bytes(&posing).unwrap();
        let offer = [(); 3].map(|()| (input.number() as u32).to_le_bytes());
        let offer = &offer.as_flattened()[..input.pick(&[12, 12, 12, 5])];
        let (port, callee) = (port as u32, self.engines[port].address());
        let (now, routes) = (self.network.now(), [Route { port, rail: 0 }]);
        // A second use of an id or a nonce is turned down here.
        _ = self.caller.bind(&local);
        _ = (self.caller).connect(now, local.id(), callee, &routes, input.number() << 4, offer);
    }

    fn pass(&mut self, time: Duration) {
        let end = self.network.now() + time;
        while self.network.now() < end {
            let mut next = end;
            for engine in &mut self.engines {
                let mut polls = (0..10_000).map(|_| (!engine.progress()).then(|| engine.arm())?);
                next = next.min(polls.find_map(|until| until).expect("an endpoint sleeps"));
            }
            let mut world = self.network.world();
            let (now, news) = (world.now, world.tape.replace(Vec::new()).unwrap());
            // The caller has no port, and reads its answers off the tape.
            for letter in news.iter().filter(|letter| letter.to == CALLER) {
                self.caller.receive(now, letter.from, &letter.bytes);
            }
            self.tape.extend(news);
            while let Some(packet) = self.caller.next_transmit() {
                world.post(Letter {
                    from: Route {
                        port: CALLER,
                        rail: 0,
                    },
                    to: packet.route.port,
                    bytes: packet.bytes.to_vec(),
                    fault: None,
                });
            }
            let next = next.min(world.next_arrival());
            world.advance(next.max(now + Duration::from_micros(1)));
        }
    }
}
