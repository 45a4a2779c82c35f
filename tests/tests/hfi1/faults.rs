//! Whole links on a card that misbehaves. A station checks every byte, so none is lost or doubled.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tagwire_core::datagram::Reliable;
use tagwire_core::settings::Settings;
use tagwire_devices::hfi1::Hfi1;
use tagwire_devices::hfi1::model::{Mishap, Statistics};
use tagwire_os_linux::LinuxPlatform;
use tagwire_os_linux::hfi1::model::Model;
use tagwire_os_linux::hfi1::open_rails;
use tagwire_tests::station::Station;

/// Two stations with a line between them, each on cards of its own.
struct Pair {
    stations: [Station<Reliable<Hfi1>>; 2],
    models: [Arc<Model>; 2],
}

impl Pair {
    fn connect(model: &str) -> Self {
        let mut settings = Settings::default();
        settings.set("TAGWIRE_HFI1_MODEL", &format!("unforgiving=1,{model}"));
        settings.set("TAGWIRE_HFI1_RAILS", "all");
        let models = [(); 2].map(|()| Arc::new(Model::new(&settings).unwrap()));
        let stations = [0, 1].map(|side| {
            let platform = Arc::new(LinuxPlatform::new().unwrap());
            let carrier = open_rails(models[side].clone(), &settings).unwrap();
            let device = Reliable::new(carrier, &settings, platform.clone()).unwrap();
            Station::new(device, side as u64 + 1, platform)
        });
        let mut pair = Self { stations, models };
        let callee = pair.stations[1].address;
        pair.stations[0].connect(&callee);
        pair.run_until(|station| station.lines().first().is_some_and(|line| line.is_open));
        pair
    }

    fn run_until(&mut self, done: impl Fn(&Station<Reliable<Hfi1>>) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !self.stations.iter().all(&done) {
            assert!(Instant::now() < deadline, "{:#?}", self.statistics());
            self.stations.iter_mut().for_each(Station::run);
            std::thread::sleep(Duration::from_micros(20));
        }
    }

    fn send(&mut self, count: usize) {
        self.stations
            .iter_mut()
            .for_each(|station| station.send(0, count));
    }

    fn finish(&mut self) {
        self.run_until(|station| station.lines()[0].received == station.lines()[0].wanted);
    }

    fn statistics(&self) -> Vec<Statistics> {
        let nodes = self.models.iter().flat_map(|model| model.nodes());
        nodes.map(|node| node.statistics()).collect()
    }
}

#[test]
fn a_stream_survives_loss_halts_freezes_and_flaps() {
    let faults = "loss=100,corrupt=100,halt=200,freeze=300,flap=400,remap=1";
    for shape in [
        "mtu=2048",
        "tail=1,entry=64,credits=77,entries=32,buffers=8,buffer=8192",
    ] {
        let mut pair = Pair::connect(&format!("{faults},{shape}"));
        let seen = |pair: &Pair| {
            let counts = |card: &Statistics| [card.losses, card.halts, card.freezes, card.flaps];
            pair.statistics().iter().flat_map(counts).min().unwrap()
        };
        while seen(&pair) < 2 {
            pair.send(300_007);
            pair.finish();
        }
        assert!(pair.statistics().iter().all(|card| card.violations == 0));
    }
}

#[test]
fn two_rails_share_a_stream_and_one_carries_on_alone() {
    let mut pair = Pair::connect("units=2,fabrics=2");
    pair.send(8 << 20);
    pair.finish();
    let blocks: Vec<u64> = pair.statistics().iter().map(|card| card.blocks).collect();
    assert!(
        matches!(blocks[..], [_, _, _, _]) && blocks.iter().all(|blocks| blocks * 64 > 256 << 10)
    );

    pair.send(4 << 20);
    pair.models[0].nodes()[0].inject(Mishap::Failure);
    pair.finish();
}
