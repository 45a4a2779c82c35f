//! The driver on the model, below the layer that would hide a lost packet.

use std::io;
use std::os::fd::RawFd;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use tagwire_core::Address;
use tagwire_core::address::{Routes, Secret};
use tagwire_core::datagram::{Carrier, Fault, Inbox, Packet};
use tagwire_devices::hfi1::Route;
use tagwire_devices::hfi1::model::{Mishap, Statistics};
use tagwire_os_posix::wait::readable;

use super::abi::{HFI1_IOCTL_ACK_EVENT, HFI1_IOCTL_CTXT_RESET};
use super::model::{Model, ModelNode};
use super::*;

mod sharing;

/// A model that can freeze just before a chosen ioctl.
struct Rigged {
    model: Model,
    freeze_before: Arc<Mutex<Option<u32>>>,
}

struct RiggedNode(Arc<ModelNode>, Arc<Mutex<Option<u32>>>);

impl Machine for Rigged {
    fn name(&self) -> &'static str {
        self.model.name()
    }

    fn attribute(&self, unit: u32, path: &str) -> io::Result<String> {
        self.model.attribute(unit, path)
    }

    fn open(&self, unit: u32) -> io::Result<Box<dyn Node>> {
        let node = self.model.node(unit)?;
        Ok(Box::new(RiggedNode(node, self.freeze_before.clone())))
    }
}

// SAFETY: every call goes to the model.
unsafe impl Node for RiggedNode {
    unsafe fn ioctl(&self, request: u32, argument: &mut [u8]) -> io::Result<()> {
        if self
            .1
            .lock()
            .unwrap()
            .take_if(|chosen| *chosen == request)
            .is_some()
        {
            self.0.inject(Mishap::Freeze);
            std::thread::sleep(Duration::from_millis(5));
        }
        // SAFETY: the caller's promise.
        unsafe { self.0.ioctl(request, argument) }
    }

    fn backing(&self, offset: u64, len: usize, protection: i32) -> io::Result<(RawFd, i64)> {
        self.0.backing(offset, len, protection)
    }

    fn poll(&self) -> bool {
        self.0.poll()
    }

    fn descriptor(&self) -> RawFd {
        self.0.descriptor()
    }
}

#[derive(Default)]
struct Received {
    packets: Vec<(Route, Vec<u8>)>,
    faults: Vec<Fault>,
}

impl Inbox<Route> for Received {
    fn packet(&mut self, from: Route, packet: Packet<'_>) {
        self.packets
            .push((from, [packet.head, packet.body].concat()));
    }

    fn fault(&mut self, _: Route, fault: Fault, _: Option<&[u8]>) {
        self.faults.push(fault);
    }
}

struct Side {
    carrier: Hfi1,
    machine: Arc<Rigged>,
    clock: tagwire_core::Instant,
    received: Received,
}

fn try_side(model: &str, chosen: &[(&str, &str)]) -> Result<Side> {
    let mut settings = Settings::default();
    settings.set("TAGWIRE_HFI1_MODEL", &format!("unforgiving=1,{model}"));
    for (name, value) in chosen {
        settings.set(&format!("TAGWIRE_HFI1_{name}"), value);
    }
    let machine = Arc::new(Rigged {
        model: Model::new(&settings)?,
        freeze_before: Arc::default(),
    });
    Ok(Side {
        carrier: open_rails(machine.clone(), &settings)?,
        machine,
        clock: tagwire_core::Instant(0),
        received: Received::default(),
    })
}

fn pair(model: &str) -> (Side, Side) {
    (try_side(model, &[]).unwrap(), try_side(model, &[]).unwrap())
}

impl Side {
    fn node(&self) -> Arc<ModelNode> {
        self.machine.model.nodes().remove(0)
    }

    fn statistics(&self) -> Statistics {
        self.node().statistics()
    }

    fn routes(&mut self, peer: &mut Self) -> Result<Vec<Route>> {
        let (mut routes, mut found) = (Routes::default(), Vec::new());
        peer.carrier.advertise(&mut routes);
        let address = Address::new(1, 0, Secret::NONE, routes);
        self.carrier
            .routes(&address, &mut |route| found.push(route))?;
        Ok(found)
    }

    /// Steps the card and the driver, whose clock runs fast.
    fn step(&mut self) {
        self.statistics();
        self.clock = self.clock + Duration::from_millis(20);
        self.carrier.tick(self.clock);
        self.carrier.receive(&mut self.received);
    }

    /// Sends `bytes` over and over until they arrive.
    fn reach(&mut self, peer: &mut Self, bytes: &[u8]) {
        let route = self.routes(peer).unwrap()[0];
        until(|| {
            self.carrier.send(route, &[Packet::whole(bytes)]);
            self.step();
            peer.step();
            peer.received
                .packets
                .iter()
                .any(|(_, packet)| packet == bytes)
        });
    }
}

fn until(mut done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !done() {
        assert!(Instant::now() < deadline, "timed out");
    }
}

#[test]
fn every_length_and_split_arrives_exactly_while_everything_wraps() {
    let small = "credits=77,entries=32,buffers=8,buffer=4096";
    for shape in ["", "tail=1,entry=64", "packed=0"] {
        let (mut a, mut b) = pair(&format!("{small},{shape}"));
        let (there, back) = (a.routes(&mut b).unwrap()[0], b.routes(&mut a).unwrap()[0]);
        let mtu = a.carrier.mtu(there);
        for len in (0..200).chain(mtu - 70..=mtu) {
            let bytes: Vec<u8> = (0..len).map(|at| (at * 7 + len) as u8).collect();
            for cut in [0, 14, 32, 33, len] {
                let (head, body) = bytes.split_at(cut.min(len));
                until(|| {
                    a.step();
                    a.carrier.send(there, &[Packet { head, body }]) == 1
                });
                until(|| {
                    a.step();
                    b.step();
                    !b.received.packets.is_empty()
                });
                assert_eq!(
                    std::mem::take(&mut b.received.packets),
                    [(back, bytes.clone())]
                );
            }
        }
        let (sent, received) = (a.statistics(), b.statistics());
        assert!(sent.blocks > 2 * 2048 && received.header_laps > 2 && received.eager_laps > 2);
    }
}

#[test]
fn thirty_two_bytes_take_one_block() {
    let (mut a, mut b) = pair("");
    let route = a.routes(&mut b).unwrap()[0];
    for (body, blocks) in [(&[2; 18][..], 1), (&[2; 19], 3)] {
        assert_eq!(
            a.carrier.send(
                route,
                &[Packet {
                    head: &[1; 14],
                    body
                }]
            ),
            1
        );
        assert_eq!(a.statistics().blocks, blocks);
    }
}

#[test]
fn traffic_resumes_after_each_mishap_and_after_a_freeze_during_recovery() {
    let (mut a, mut b) = pair("remap=1,credits=40");
    let (reset, acknowledge) = (Some(HFI1_IOCTL_CTXT_RESET), Some(HFI1_IOCTL_ACK_EVENT));
    for (round, (mishap, freeze_before)) in (0..).zip([
        (Mishap::Halt, None),
        (Mishap::Freeze, None),
        (Mishap::Flap, None),
        (Mishap::Halt, reset),
        (Mishap::Freeze, reset),
        (Mishap::Freeze, acknowledge),
    ]) {
        *a.machine.freeze_before.lock().unwrap() = freeze_before;
        a.node().inject(mishap);
        a.reach(&mut b, &[round; 100]);
        b.reach(&mut a, &[round; 100]);
        assert_eq!(*a.machine.freeze_before.lock().unwrap(), None);
    }
    assert_eq!(a.statistics().last_violation, None);
}

#[test]
fn congestion_alone_never_leads_to_a_reset() {
    let (mut a, mut b) = pair("credits=40");
    let route = a.routes(&mut b).unwrap()[0];
    *a.machine.freeze_before.lock().unwrap() = Some(HFI1_IOCTL_CTXT_RESET);
    a.node().inject(Mishap::Congestion);
    until(|| a.carrier.send(route, &[Packet::whole(b"stuck")]) == 0);
    (0..10).for_each(|second| a.carrier.tick(a.clock + Duration::from_secs(second)));
    assert!(a.machine.freeze_before.lock().unwrap().is_some());
}

#[test]
fn a_later_chip_is_left_to_the_verbs_device() {
    let error = try_side("chip=8", &[]).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(
        error.to_string().contains("0x3020810); use the verbs"),
        "{error}"
    );
}

#[test]
fn receiving_resumes_after_both_queues_overflow() {
    let (mut a, mut b) = pair("entries=32,buffers=8,buffer=4096");
    let route = a.routes(&mut b).unwrap()[0];
    // The short packets fill the header queue, so no entry records the buffers of the long ones.
    for len in [8; 40].into_iter().chain([4000; 12]) {
        until(|| {
            let _ = (a.statistics(), b.statistics());
            a.carrier.send(route, &[Packet::whole(&vec![0; len])]) == 1
        });
    }
    until(|| b.statistics().header_overflows == 52 - 31);
    assert!(b.statistics().eager_overflows > 0);
    a.reach(&mut b, &[1; 4000]);
}

#[test]
fn a_failed_card_and_a_long_packet_are_reported() {
    let (mut a, mut b) = pair("mtu=2048");
    let route = a.routes(&mut b).unwrap()[0];
    for len in [2049, 8] {
        assert_eq!(a.carrier.send(route, &[Packet::whole(&vec![0; len])]), 1);
        a.node().inject(Mishap::Failure);
        a.step();
    }
    assert_eq!(a.received.faults, [Fault::TooBig, Fault::Unreachable]);
}

#[test]
fn a_packet_ends_a_sleep() {
    let (mut a, mut b) = pair("");
    let route = a.routes(&mut b).unwrap()[0];
    let descriptor = b.carrier.descriptor().unwrap();
    let wakes = |seconds| readable([descriptor], Some(Duration::from_secs(seconds))).unwrap()[0];
    for _ in 0..3 {
        assert!(b.carrier.arm().is_some() && !wakes(0));
        a.carrier.send(route, &[Packet::whole(b"wake")]);
        assert!(wakes(30) && b.carrier.arm().is_none());
        b.step();
    }
}

#[test]
fn rails_pair_off_within_a_subnet() {
    let side = |name, value| try_side("units=4,fabrics=2", &[(name, value)]).unwrap();
    let (mut all, mut other) = (side("RAILS", "all"), side("RAILS", "all"));
    let routes = all.routes(&mut other).unwrap();
    for route in &routes {
        all.carrier
            .send(*route, &[Packet::whole(&[all.carrier.rail(*route)])]);
    }
    until(|| {
        other.step();
        other.received.packets.len() == 4
    });
    for (from, packet) in &other.received.packets {
        assert_eq!(packet, &[other.carrier.rail(*from)]);
    }

    // Odd units are on the lower subnet prefix, so they are the first two rails.
    let routes = all.routes(&mut side("UNIT", "3")).unwrap();
    assert!(
        routes
            .iter()
            .map(|route| all.carrier.rail(*route))
            .eq([0, 1])
    );
    let apart = side("UNIT", "0")
        .routes(&mut side("UNIT", "1"))
        .unwrap_err();
    assert!(apart.to_string().contains("another Omni-Path subnet"));
}

#[test]
fn options_are_checked_against_the_port() {
    let chosen = [("PKEY", "0x8002"), ("SL", "17"), ("PORT", "1")];
    let mut a = try_side("", &chosen).unwrap();
    a.reach(&mut try_side("", &chosen).unwrap(), b"in another partition");
    for (model, chosen, cause) in [
        ("", ("PKEY", "0x8003"), "[0x8001, 0x8002]"),
        ("", ("PKEY", "0xffff"), "management key"),
        ("", ("SL", "30"), "no data lane"),
        ("", ("UNIT", "1"), "the last is 0"),
        ("contexts=0", ("UNIT", "any"), "num_user_contexts"),
        ("entries=416", ("UNIT", "any"), "unusable receive queue"),
        ("credits=9", ("UNIT", "any"), "TAGWIRE_HFI1_MODEL"),
    ] {
        let error = try_side(model, &[chosen]).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_port_without_the_default_key_is_passed_over_unless_the_key_was_chosen() {
    struct OtherPartition(Model);

    impl Machine for OtherPartition {
        fn name(&self) -> &'static str {
            self.0.name()
        }

        fn attribute(&self, unit: u32, path: &str) -> io::Result<String> {
            Ok(self.0.attribute(unit, path)?.replace("0x8001", "0x8009"))
        }

        fn open(&self, unit: u32) -> io::Result<Box<dyn Node>> {
            self.0.open(unit)
        }
    }

    for (key, kind) in [("", ErrorKind::Unsupported), ("0x8001", ErrorKind::Invalid)] {
        let mut settings = Settings::default();
        settings.set("TAGWIRE_HFI1_PKEY", key);
        let machine = Arc::new(OtherPartition(Model::new(&settings).unwrap()));
        let error = open_rails(machine, &settings).err().unwrap();
        assert_eq!(error.kind(), kind);
        assert!(error.to_string().contains("[0x8009, 0x8002]"), "{error}");
    }
}
