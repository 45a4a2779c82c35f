//! Short stories between bare devices. A station runs only when a packet or its own deadline wakes
//! it, so a forgotten timer shows as a hang.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tagwire_core::datagram::{Fault, Reliable};
use tagwire_core::device::Device;
use tagwire_core::settings::Settings;
use tagwire_core::{Address, ErrorKind, Instant, Platform};
use tagwire_tests::station::{Line, Station};

use tagwire_simulation::network::{self, Letter, Network, Port, Route, Weather};
use tagwire_simulation::random::{Choices, Random, for_seeds};

const MIB: usize = 1 << 20;
const MILLISECOND: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

type Scene = Stage<false>;
type MappedScene = Stage<true>;

/// Station `n` is on port `n`.
struct Stage<const IS_MAPPED: bool> {
    network: Network,
    settings: Settings,
    stations: Vec<Station<Reliable<Port<IS_MAPPED>>>>,
    computing: BTreeSet<usize>,
}

impl<const IS_MAPPED: bool> Stage<IS_MAPPED> {
    fn new(seed: u64, count: u32, rails: u8, weather: Weather, chosen: &[(&str, &str)]) -> Self {
        let mut scene = Self {
            network: Network::new(seed, weather),
            settings: Settings::default(),
            stations: Vec::new(),
            computing: BTreeSet::new(),
        };
        for (name, value) in chosen {
            scene.settings.set(name, value);
        }
        scene.stations = (0..count).map(|port| scene.station(port, rails)).collect();
        scene
    }

    /// Two stations with an open line between them.
    fn pair(rails: u8) -> Self {
        Self::new(1, 2, rails, Weather::default(), &[]).joined()
    }

    /// Has every other station open a line to station 0.
    fn joined(mut self) -> Self {
        let hub = self.stations[0].address;
        (self.stations.iter_mut().skip(1)).for_each(|station| station.connect(&hub));
        self.until(60 * SECOND, |scene| {
            (1..scene.stations.len()).all(|station| scene.line(station).is_open)
        });
        self
    }

    fn station(&self, port: u32, rails: u8) -> Station<Reliable<Port<IS_MAPPED>>> {
        let device = self.network.any_device(port, rails, &self.settings);
        Station::new(device, port.into(), Arc::new(self.network.clone()))
    }

    fn line(&self, station: usize) -> &Line {
        &self.stations[station].lines()[0]
    }

    fn error(&mut self, station: usize, limit: Duration) -> (ErrorKind, String) {
        self.until(limit, |scene| scene.line(station).error.is_some());
        let error = self.line(station).error.as_ref().unwrap();
        (error.kind(), error.to_string())
    }

    /// Runs until `done` or for `limit`, and returns whether it was the former.
    fn run(&mut self, limit: Duration, mut done: impl FnMut(&mut Self) -> bool) -> bool {
        let end = self.network.now() + limit;
        loop {
            let mut next = end;
            for (number, station) in self.stations.iter_mut().enumerate() {
                if !self.computing.contains(&number) {
                    let now = self.network.now();
                    if station.device.arm().is_none_or(|deadline| deadline <= now) {
                        station.run();
                    }
                    next = next.min(station.device.arm().unwrap_or(now));
                }
            }
            if done(self) || self.network.now() >= end {
                return done(self);
            }
            let mut world = self.network.world();
            let next = next
                .min(world.next_arrival())
                .max(Instant(world.now.0 + 1000));
            world.advance(next);
        }
    }

    #[track_caller]
    fn until(&mut self, limit: Duration, done: impl FnMut(&mut Self) -> bool) {
        assert!(self.run(limit, done), "not done after {limit:?}");
    }

    fn pass(&mut self, time: Duration) {
        self.run(time, |_| false);
    }

    /// Sends from station 1 to station 0, and returns the bytes that it took on each rail.
    #[track_caller]
    fn transfer(&mut self, count: usize, limit: Duration) -> [usize; 4] {
        self.network.world().traffic = [0; 4];
        self.stations[1].send(0, count);
        self.until(limit, |scene| {
            scene.line(0).received == scene.line(1).wanted
        });
        self.network.world().traffic
    }
}

#[test]
fn streams_survive_any_weather() {
    streams_in_any_weather::<false>(60, 80_000, |_| {});
    streams_in_any_weather::<true>(60, 80_000, |_| {});
}

#[test]
fn long_writes_that_run_ahead_survive_any_weather() {
    streams_in_any_weather::<false>(20, 900_000, Station::write_ahead);
    streams_in_any_weather::<true>(20, 900_000, Station::write_ahead);
}

fn streams_in_any_weather<const IS_MAPPED: bool>(
    seeds: u64,
    longest: u64,
    prepare: fn(&mut Station<Reliable<Port<IS_MAPPED>>>),
) {
    for_seeds(seeds, |seed| {
        let mut random = Random::new(seed);
        let weather = Weather {
            loss: random.pick(&[0, 1, 5, 20]),
            duplicates: random.pick(&[0, 10]),
            delays: random.pick(&[0, 2, 50]),
            refusals: random.pick(&[0, 20]),
            latency: Duration::from_micros(random.pick(&[2, 50, 30_000])),
            mtu: random.pick(&[512, 1472, 9000]),
            ..Weather::default()
        };
        let budget = [("TAGWIRE_DATAGRAM_BUFFERS", random.pick(&["32K", "32M"]))];
        let mut scene = Stage::new(seed, 2, random.pick(&[1, 3]), weather, &budget).joined();
        scene.stations.iter_mut().for_each(prepare);
        for _ in 0..40 {
            let count = 1 + random.pick(&[20, 3000, longest]) * random.below(100) / 100;
            scene.stations[random.pick(&[0, 1])].send(0, count as usize);
            if random.chance(50) {
                let (count, len) = (random.pick(&[1, 5, 200]), 1 + random.below(64) as usize);
                scene.stations[random.pick(&[0, 1])].send_each(0, count, len);
            }
            scene.network.world().weather.cut_rails = [random.pick(&[0, 1, 2, 3, 3, 3])].into();
            scene.pass(Duration::from_micros(random.pick(&[0, 30, 500, 80_000])));
        }
        scene.network.world().weather.cut_rails.clear();
        scene.until(600 * SECOND, |scene| {
            scene.stations.iter_mut().all(|station| station.drained(0))
        });
        for (to, from) in [(0, 1), (1, 0)] {
            assert_eq!(scene.line(to).error, None);
            assert_eq!(scene.line(to).received, scene.line(from).wanted);
        }
    });
}

#[test]
fn a_long_write_arrives_before_it_is_taken_but_never_ends_so() {
    let mut scene = Scene::pair(1);
    scene.transfer(4 * MIB, SECOND);
    scene.pass(MILLISECOND);
    scene.stations[1].write_ahead();
    scene.stations[1].send(0, 600_000);
    scene.computing.insert(1);
    scene.pass(MILLISECOND);
    assert!(scene.line(0).received > scene.line(1).sent);
    scene.computing.clear();
    scene.until(SECOND, |it| it.line(0).received == it.line(1).wanted);
    assert_eq!(scene.line(1).sent, scene.line(1).wanted);
}

#[test]
fn a_ping_pong_needs_no_packets_but_its_own() {
    let mut scene = MappedScene::pair(1);
    scene.pass(MILLISECOND);
    scene.network.world().tape = Some(Vec::new());
    for turn in 0..100 {
        let (from, to) = (turn % 2, 1 - turn % 2);
        match turn / 2 % 2 {
            0 => scene.stations[from].send(0, 18),
            _ => scene.stations[from].send_each(0, 1, 18),
        }
        scene.until(MILLISECOND, |it| {
            it.line(to).received == it.line(from).wanted
        });
    }
    let tape = scene.network.world().tape.take().unwrap();
    let sizes: Vec<_> = tape.iter().map(|letter| letter.bytes.len()).collect();
    assert_eq!(sizes, [32; 100]);
}

/// Sends a train of ten whose `lost`th packet vanishes, and says whether all arrive within `limit`.
fn train_heals(lost: usize, limit: Duration) -> bool {
    let mut scene = MappedScene::pair(1);
    scene.transfer(18, SECOND);
    scene.pass(MILLISECOND);
    for packet in 0..10 {
        scene.network.world().weather.loss = if packet == lost { 100 } else { 0 };
        scene.stations[1].send_each(0, 1, 18);
    }
    scene.network.world().weather.loss = 0;
    scene.run(limit, |it| it.line(0).received == it.line(1).wanted)
}

#[test]
fn a_loss_within_a_train_needs_no_timeout_and_one_at_its_end_has_one() {
    let before_any_timeout = Duration::from_micros(400);
    assert!((0..7).all(|lost| train_heals(lost, before_any_timeout)));
    assert!(!train_heals(9, before_any_timeout) && train_heals(9, 3 * MILLISECOND));
}

#[test]
fn only_what_was_lost_is_sent_again() {
    let mut scene = Scene::pair(1);
    scene.network.world().weather.loss = 5;
    let [traffic, ..] = scene.transfer(2 * MIB, SECOND);
    assert!(traffic < 2 * MIB * 112 / 100, "{traffic} bytes");
}

#[test]
fn packets_from_the_last_lap_of_the_counters_are_dropped() {
    let mut scene = Scene::pair(1);
    scene.network.world().tape = Some(Vec::new());
    scene.transfer(100_000, SECOND);
    let tape = scene.network.world().tape.take().unwrap();
    scene.transfer(16 * MIB - 100_000, SECOND);
    (tape.into_iter()).for_each(|letter| scene.network.world().post(letter));
    scene.pass(MILLISECOND);
    assert_eq!(scene.line(0).received, 16 * MIB);
    scene.transfer(MIB, SECOND);
}

#[test]
fn a_cut_rail_hands_over_its_traffic_and_takes_it_back() {
    for cut in [0, 1] {
        let mut scene = Scene::pair(2);
        let is_striped = |traffic: [usize; 4]| traffic[..2].iter().all(|bytes| *bytes > MIB / 4);
        assert!(is_striped(scene.transfer(MIB, SECOND)));
        scene.network.world().weather.cut_rails.insert(cut);
        scene.transfer(MIB, 200 * MILLISECOND);
        assert!(scene.transfer(MIB, 5 * MILLISECOND)[usize::from(cut)] < 1000);
        scene.pass(2 * 3600 * SECOND);
        scene.network.world().weather.cut_rails.clear();
        scene.transfer(1, SECOND);
        scene.pass(MILLISECOND);
        assert!(is_striped(scene.transfer(MIB, SECOND)));
    }
}

#[test]
fn a_peer_that_computes_is_neither_dead_nor_slow_afterwards() {
    let mut scene = Scene::pair(1);
    scene.computing.insert(0);
    scene.stations[1].send(0, 10_000);
    scene.network.world().traffic = [0; 4];
    scene.pass(600 * SECOND);
    let [traffic, ..] = scene.network.world().traffic;
    assert!(traffic < 600 * 100, "{traffic} bytes of probes");
    scene.computing.clear();
    scene.until(MILLISECOND, |scene| scene.stations[1].drained(0));

    scene.network.world().weather.loss = 100;
    scene.stations[1].send(0, 1);
    scene.network.world().weather.loss = 0;
    scene.transfer(0, 3 * MILLISECOND);
    assert_eq!((&scene.line(0).error, &scene.line(1).error), (&None, &None));
}

#[test]
fn a_killed_peer_is_noticed_by_one_that_only_waits() {
    let mut scene = Scene::pair(1);
    scene.transfer(100, SECOND);
    scene.network.kill(1);
    let (kind, message) = scene.error(0, SECOND + MILLISECOND);
    assert_eq!(kind, ErrorKind::PeerLost, "{message}");
    assert!(message.contains("nothing listens at port 1"), "{message}");
}

#[test]
fn last_words_are_delivered_before_the_news_of_death() {
    let mut scene = Scene::pair(1);
    scene.computing.insert(0);
    scene.stations[1].send(0, 5000);
    scene.network.kill(1);
    scene.stations[0].send(0, 1);
    scene.pass(MILLISECOND);
    scene.computing.clear();
    assert_eq!(scene.error(0, MILLISECOND).0, ErrorKind::PeerLost);
    assert_eq!(scene.line(0).received, 5000);
}

#[test]
fn silence_has_a_limit_that_the_error_names() {
    let limit = [("TAGWIRE_SILENCE_TIMEOUT", "30s")];
    let mut scene = Scene::new(1, 2, 1, Weather::default(), &limit).joined();
    scene.network.world().weather.island.insert(1);
    scene.pass(29 * SECOND);
    assert_eq!(scene.line(0).error, None);
    assert!(scene.error(0, 3 * SECOND).1.contains(limit[0].0));
}

#[test]
fn a_restart_with_the_same_id_and_port_is_a_new_connection() {
    let mut scene = Scene::pair(1);
    scene.network.world().tape = Some(Vec::new());
    scene.transfer(5000, SECOND);
    let tape = scene.network.world().tape.take().unwrap();
    scene.stations.pop();
    scene.stations.push(scene.station(1, 1));
    let mut scene = scene.joined();
    (tape.into_iter()).for_each(|letter| scene.network.world().post(letter));
    scene.stations[1].send(0, 70);
    assert!(scene.error(0, 2 * SECOND).1.contains("restarted"));
    let new = &scene.stations[0].lines()[1];
    assert_eq!((new.received, &new.error), (70, &None));
}

#[test]
fn a_disconnect_is_told_from_a_death() {
    let mut scene = Scene::pair(2);
    scene.transfer(100, SECOND);
    scene.pass(MILLISECOND);
    scene.network.world().weather.cut_rails.insert(0);
    scene.stations[1].disconnect(0);
    assert_eq!(scene.error(0, MILLISECOND).0, ErrorKind::Closed);
}

#[test]
fn the_route_to_the_right_peer_wins_or_the_error_lists_them_all() {
    let mut scene = Scene::new(1, 4, 1, Weather::default(), &[]);
    let right = scene.stations[0].address;
    let offering = |ports: &[u32]| {
        let routes = network::routes(ports.iter().map(|&port| Route { port, rail: 0 }));
        Address::new(right.id(), 0, *right.secret(), routes)
    };
    scene.network.world().weather.island.insert(8);
    scene.stations[1].connect(&offering(&[8, 9, 3, 0]));
    scene.until(20 * MILLISECOND, |scene| scene.line(1).is_open);
    scene.transfer(1000, MILLISECOND);

    scene.stations[2].connect(&offering(&[9, 3]));
    let expected = "tried port 9 on rail 0 (nothing listens there), \
                    port 3 on rail 0 (another endpoint answers there)";
    assert_eq!(
        scene.error(2, SECOND),
        (ErrorKind::Unreachable, expected.into())
    );
}

#[test]
fn a_path_that_drops_long_packets_in_silence_is_found_out() {
    let narrow = |real_mtu| {
        let weather = Weather {
            mtu: 9000,
            real_mtu,
            ..Weather::default()
        };
        Scene::new(1, 2, 1, weather, &[]).joined()
    };
    for real_mtu in [1300, 1172, 512] {
        narrow(real_mtu).transfer(MIB, SECOND);
    }
    let mut scene = narrow(400);
    scene.stations[1].send(0, MIB);
    let (_, message) = scene.error(1, 11 * SECOND);
    assert!(message.contains("512 bytes; check the MTUs"), "{message}");
}

#[test]
fn many_senders_share_the_receivers_queue() {
    let mut scene = Scene::new(1, 17, 1, Weather::default(), &[]).joined();
    let mut flood = |count: usize| {
        (scene.stations.iter_mut().skip(1)).for_each(|station| station.send(0, count));
        scene.until(SECOND, |scene| {
            (scene.stations.iter_mut().skip(1)).all(|station| station.drained(0))
        });
        std::mem::take(&mut scene.network.world().overflows)
    };
    flood(MIB / 8);
    assert_eq!(flood(MIB / 2), 0);
}

#[test]
fn stalled_peers_cannot_hold_up_the_others() {
    let budget = [("TAGWIRE_DATAGRAM_BUFFERS", "64K")];
    let mut scene = Scene::new(1, 21, 1, Weather::default(), &budget).joined();
    scene.computing.extend(2..21);
    (0..20)
        .rev()
        .for_each(|line| scene.stations[0].send(line, MIB));
    let held: usize = scene.stations[0].lines().iter().map(|line| line.sent).sum();
    assert!(held <= (64 << 10) + 20 * 8192, "{held} bytes");
    scene.until(SECOND, |scene| scene.line(1).received == MIB);
}

#[test]
fn what_was_not_sent_on_this_link_has_no_effect_on_it() {
    // The same story from another seed has packets of the right form, but with other keys.
    let other = Scene::new(2, 2, 1, Weather::default(), &[]);
    other.network.world().tape = Some(Vec::new());
    let mut other = other.joined();
    other.transfer(5000, SECOND);
    other.stations[1].disconnect(0);
    other.pass(MILLISECOND);
    let tape = other.network.world().tape.take().unwrap();

    let mut scene = Scene::pair(1);
    for letter in tape.iter().filter(|letter| letter.bytes[0] != b't') {
        for fault in [None, Some(Fault::Gone)] {
            for len in [0, 1, 13, 14, 16, letter.bytes.len()] {
                let bytes = letter.bytes.iter().copied().take(len).collect();
                scene.network.world().post(Letter {
                    bytes,
                    fault,
                    ..*letter
                });
            }
        }
        scene.pass(MILLISECOND);
    }
    assert_eq!(scene.line(0).received, 0);
    scene.transfer(5000, SECOND);
    assert_eq!((&scene.line(0).error, &scene.line(1).error), (&None, &None));
}
