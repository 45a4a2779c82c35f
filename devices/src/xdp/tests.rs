//! The rings and the order of arrivals, against a stand-in for the kernel's side.

use alloc::collections::VecDeque;
use alloc::vec;
use alloc::vec::Vec;
use core::net::{IpAddr, SocketAddr};
use core::time::Duration;
use std::sync::{Arc, Mutex, MutexGuard};

use tagwire_core::datagram::{Capacity, Fault, Inbox, Packet};
use tagwire_core::{Descriptor, Instant};
use zerocopy::{FromBytes, FromZeros};

use super::ring::Ring;
use super::{FRAME, FrameEntry, Kernel, Receiver, RingMemory, Transmitter, XdpSocket};
use crate::ethernet::{EthernetAddress, Link, Way};
use crate::udp::Socket;

const DEPTH: u32 = 8;
const PORT: u16 = 7000;

fn peer() -> SocketAddr {
    ([10, 0, 0, 2], PORT).into()
}

/// It reflects: what the transmitter sends, the receiver gets.
struct Model {
    memory: usize,
    fill: Ring<u64>,
    filled: Ring<FrameEntry>,
    outgoing: Ring<FrameEntry>,
    completed: Ring<u64>,
    is_up: bool,
    is_steering: bool,
    questions: usize,
    in_socket: VecDeque<Vec<u8>>,
    /// Goes into the ring while the socket is being read.
    racing: Option<u8>,
    passed: u32,
}

#[derive(Clone)]
struct Shared(Arc<Mutex<Model>>);

impl Shared {
    fn model(&self) -> MutexGuard<'_, Model> {
        self.0.lock().unwrap()
    }
}

fn way() -> Way {
    let [from, to] = [1, 2].map(|last| EthernetAddress([2, 0, 0, 0, 0, last]));
    Way::new(Link { from, to }, peer().ip(), [10, 0, 0, 1].into()).unwrap()
}

impl Model {
    fn bytes(&mut self, offset: u64, len: usize) -> &mut [u8] {
        // SAFETY: the memory is leaked, and the frame is the kernel's for now.
        unsafe { core::slice::from_raw_parts_mut((self.memory + offset as usize) as *mut u8, len) }
    }

    fn arrive(&mut self, frame: &[u8]) {
        assert!(self.fill.waiting() > 0, "the fill ring is empty");
        let offset = self.fill.pop() + 256;
        self.bytes(offset, frame.len()).copy_from_slice(frame);
        self.report(offset, frame.len() as u32);
    }

    fn arrive_with(&mut self, byte: u8) {
        let packet = Packet::whole(core::slice::from_ref(&byte));
        let mut frame = vec![0; way().frame_len(packet)];
        way().write(&mut frame, [PORT; 2], packet);
        self.arrive(&frame);
    }

    fn report(&mut self, offset: u64, len: u32) {
        let options = 0;
        self.filled.push(FrameEntry {
            offset,
            len,
            options,
        });
        self.filled.publish();
    }
}

impl Kernel for Shared {
    fn way_to(&mut self, host: IpAddr) -> Option<Way> {
        self.model().questions += 1;
        (host == peer().ip()).then(way)
    }

    fn passed(&self) -> u32 {
        self.model().passed
    }

    fn steer(&mut self, is_wanted: bool) -> bool {
        self.model().is_steering = is_wanted;
        is_wanted
    }

    fn is_busy_polled(&self) -> bool {
        true
    }

    fn wake_transmitter(&mut self) -> bool {
        let mut model = self.model();
        while model.is_up && model.outgoing.waiting() > 0 {
            let FrameEntry { offset, len, .. } = model.outgoing.pop();
            let frame = model.bytes(offset, len as usize).to_vec();
            model.arrive(&frame);
            model.outgoing.release();
            model.completed.push(offset);
            model.completed.publish();
        }
        model.is_up
    }

    fn wake_receiver(&mut self, _queue: usize) {}

    fn watch(&mut self, is_wanted: bool) -> bool {
        is_wanted
    }

    fn descriptor(&self) -> Option<Descriptor> {
        None
    }
}

impl Socket for Shared {
    fn port(&self) -> u16 {
        PORT
    }

    fn capacity(&self) -> Capacity {
        unreachable!("no link is made")
    }

    fn mtu(&mut self, _to: SocketAddr) -> usize {
        unreachable!("no link is made")
    }

    fn send(&mut self, _to: SocketAddr, _packets: &[Packet<'_>]) -> usize {
        unreachable!("all is sent express")
    }

    fn receive(&mut self, inbox: &mut impl Inbox<SocketAddr>) -> bool {
        let mut model = self.model();
        if let Some(byte) = model.racing.take() {
            model.arrive_with(byte);
        }
        let next = model.in_socket.pop_front();
        next.map(|bytes| inbox.packet(peer(), Packet::whole(&bytes)))
            .is_some()
    }

    fn arm(&mut self) -> Option<Instant> {
        Some(Instant::NEVER)
    }
}

struct News(Vec<u8>);

impl Inbox<SocketAddr> for News {
    fn packet(&mut self, from: SocketAddr, packet: Packet<'_>) {
        assert_eq!(from, peer());
        self.0.extend(packet.head);
    }

    fn fault(&mut self, _: SocketAddr, fault: Fault, _: Option<&[u8]>) {
        panic!("{fault:?}");
    }
}

/// The memory of a ring, and the kernel's side of it.
fn ring<T: Copy + FromBytes>() -> (RingMemory<T>, Ring<T>) {
    let word = || vec![0].leak().as_mut_ptr();
    let memory = RingMemory {
        producer: word(),
        consumer: word(),
        flags: word(),
        entries: vec![<T as FromZeros>::new_zeroed(); DEPTH as usize]
            .leak()
            .as_mut_ptr(),
        len: DEPTH,
    };
    // SAFETY: the memory is new, and leaked.
    (memory, unsafe { Ring::new(memory) })
}

type Device = XdpSocket<Shared, Shared>;

fn open() -> (Device, Shared) {
    let memory = vec![0; 2 * DEPTH as usize * FRAME].leak().as_mut_ptr();
    let (fill, filled, outgoing, completed) = (ring(), ring(), ring(), ring());
    // SAFETY: the memory is new, and leaked.
    let (receiver, transmitter) = unsafe {
        let transmitter = Transmitter::new(memory, DEPTH, outgoing.0, completed.0);
        (
            Receiver::new(memory, fill.0, filled.0),
            transmitter.unwrap(),
        )
    };
    let shared = Shared(Arc::new(Mutex::new(Model {
        memory: memory as usize,
        fill: fill.1,
        filled: filled.1,
        outgoing: outgoing.1,
        completed: completed.1,
        is_up: true,
        is_steering: true,
        questions: 0,
        in_socket: VecDeque::new(),
        racing: None,
        passed: 0,
    })));
    let device = XdpSocket::new(shared.clone(), shared.clone(), vec![receiver], transmitter);
    (device, shared)
}

fn send(device: &mut Device, byte: u8) -> bool {
    device.send_express(peer(), &[Packet::whole(&[byte])])
}

fn news(device: &mut Device) -> Vec<u8> {
    let mut news = News(Vec::new());
    device.receive(&mut news);
    news.0
}

#[test]
fn frames_go_round_their_rings() {
    let (mut device, _) = open();
    for first in (0..240).step_by(5) {
        assert!((first..first + 5).all(|byte| send(&mut device, byte)));
        assert_eq!(device.arm(), None);
        assert_eq!(news(&mut device), Vec::from_iter(first..first + 5));
        assert_eq!(device.arm(), Some(Instant::NEVER));
    }
}

#[test]
fn what_the_rings_cannot_carry_is_left_to_the_socket() {
    let (mut device, _) = open();
    let (short, long) = (Packet::whole(&[1]), Packet::whole(&[1; FRAME]));
    assert!(!device.send_express(peer(), &[short, long]));
    assert!(!device.send_express(peer(), &[short; 3]));
    assert!(!device.send_express(([10, 0, 0, 3], PORT).into(), &[short]));
    assert_eq!(news(&mut device), []);
}

#[test]
fn entries_that_point_outside_a_frame_are_passed_over() {
    let (mut device, kernel) = open();
    let mut model = kernel.model();
    let frame = model.fill.pop();
    model.report(frame + 256, FRAME as u32);
    model.report(u64::from(DEPTH) * FRAME as u64, 60);
    model.report(u64::MAX, u32::MAX);
    model.arrive_with(7);
    drop(model);
    assert_eq!(news(&mut device), [7]);
    assert_eq!(kernel.model().fill.waiting(), DEPTH);
}

#[test]
fn the_socket_does_not_overtake_the_rings() {
    let (mut device, kernel) = open();
    kernel.model().racing = Some(1);
    kernel.model().in_socket.push_back(vec![2]);
    assert_eq!(news(&mut device), [1, 2]);
}

#[test]
fn a_quiet_socket_is_read_when_the_program_counts_a_packet_and_at_each_tick() {
    let (mut device, kernel) = open();
    for prompt in [
        |_: &mut Device, kernel: &Shared| kernel.model().passed += 1,
        |device: &mut Device, _: &Shared| device.tick(Instant(0)),
    ] {
        (0..40).for_each(|_| assert_eq!(news(&mut device), []));
        kernel.model().in_socket.push_back(vec![1]);
        assert_eq!(news(&mut device), []);
        prompt(&mut device, &kernel);
        assert_eq!(news(&mut device), [1]);
    }
}

#[test]
fn an_interface_that_is_down_keeps_nobody_awake() {
    let (mut device, kernel) = open();
    kernel.model().is_up = false;
    assert!(send(&mut device, 1) && !send(&mut device, 2));
    assert_eq!(device.arm(), Some(Instant::NEVER));
    kernel.model().is_up = true;
    device.tick(Instant(0));
    assert!(send(&mut device, 3));
    assert_eq!(news(&mut device), [1, 3]);
}

#[test]
fn the_way_is_asked_for_again_only_when_it_is_old() {
    let (mut device, kernel) = open();
    for (seconds, questions) in [(0, 1), (1, 1), (3, 2)] {
        device.tick(Instant(0) + Duration::from_secs(seconds));
        assert!(send(&mut device, 1));
        assert_eq!(kernel.model().questions, questions);
    }
}

#[test]
fn the_program_is_detached_only_while_long_messages_dominate() {
    let (mut device, kernel) = open();
    let mut is_steering_after = |lengths: &[usize], times: usize| {
        for &len in lengths.repeat(times).iter() {
            kernel.model().in_socket.push_back(vec![0; len]);
            device.tick(Instant(0));
            assert_eq!(news(&mut device).len(), len);
        }
        device.tick(Instant(0));
        kernel.model().is_steering
    };
    assert!(is_steering_after(&[60_000, 8, 8], 1000));
    assert!(!is_steering_after(&[60_000], 1000));
    assert!(!is_steering_after(&[8], 500));
    assert!(is_steering_after(&[8], 600));
}
