//! A tcp device on loopback, with a sink that writes down what it is told.

use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use tagwire_core::address::{RouteKind, Routes};
use tagwire_core::device::{Device, Flow, Link, Sink};
use tagwire_core::handshake::Refusal;
use tagwire_core::memory::{SharedMemory, Span};
use tagwire_core::settings::Settings;
use tagwire_core::{Address, Error, JobKey, Peer, Platform};
use tagwire_os_linux::{Linux, LinuxPlatform};
use tagwire_os_posix::tcp::{self, Kernel};

pub const PEER: Peer = Peer::from_index(0);

#[derive(Default)]
pub struct Log {
    pub open: Vec<Link>,
    pub lost: Vec<Error>,
    pub bytes: Vec<u8>,
    /// How many of the next bytes have a known destination.
    pub expected: usize,
    pub placed: usize,
}

impl Sink for Log {
    fn accept(&mut self, link: Link, _: &Address) -> Result<Peer, Refusal> {
        self.open.push(link);
        Ok(PEER)
    }

    fn connected(&mut self, _: Peer, link: Link) {
        self.open.push(link);
    }

    fn lost(&mut self, _: Peer, _: Link, error: Error) {
        self.lost.push(error);
    }

    fn receive(&mut self, _: Peer, bytes: &[u8]) -> Flow {
        self.bytes.extend(bytes);
        Flow::More
    }

    fn receive_in_place(&mut self, _: Peer, _: &mut dyn FnMut(Span) -> usize) -> bool {
        panic!("a safe sink could give any span");
    }

    fn fill(&mut self, _: Peer, fill: &mut dyn FnMut(&mut [MaybeUninit<u8>]) -> usize) -> bool {
        if self.expected == 0 {
            return false;
        }
        let mut place = vec![MaybeUninit::uninit(); self.expected.min(1 << 16)];
        let count = fill(&mut place);
        // SAFETY: the device has initialised that many bytes.
        self.bytes
            .extend(unsafe { place[..count].assume_init_ref() });
        (self.expected, self.placed) = (self.expected - count, self.placed + count);
        true
    }

    fn transferred(&mut self, _: u64, _: bool) {
        panic!("tcp has no direct transfers");
    }

    fn mapped(&mut self, _: Peer, _: Box<dyn SharedMemory>) {
        panic!("tcp shares no memory");
    }
}

/// A platform that can pose as a forked child's, where a device leaves its sockets alone.
struct Mortal(LinuxPlatform, AtomicBool);

impl Platform for Mortal {
    fn now(&self) -> tagwire_core::Instant {
        self.0.now()
    }

    fn fill_random(&self, bytes: &mut [u8]) -> tagwire_core::Result<()> {
        self.0.fill_random(bytes)
    }

    fn is_inherited(&self) -> bool {
        self.1.load(Ordering::Relaxed)
    }
}

pub struct Host {
    pub device: Box<dyn Device>,
    pub address: Address,
    pub log: Log,
    platform: Arc<Mortal>,
}

impl Host {
    pub fn new() -> Self {
        Self::with::<Linux>(&[])
    }

    pub fn with<K: Kernel>(chosen: &[(&str, &str)]) -> Self {
        let mut settings = Settings::default();
        settings.set("TAGWIRE_INTERFACES", "lo");
        for (name, value) in chosen {
            settings.set(name, value);
        }
        let platform = Arc::new(Mortal(LinuxPlatform::new().unwrap(), false.into()));
        let mut device = tcp::open::<K>(&settings, platform.clone())
            .unwrap()
            .remove(0);
        let (id, mut routes) = (platform.random().unwrap(), Routes::default());
        device.advertise(&mut routes);
        let address = Address::new(id, 1, JobKey([7; 16]).secret_of(id), routes);
        device.start(&address).unwrap();
        Self {
            device,
            address,
            log: Log::default(),
            platform,
        }
    }

    pub fn port(&self) -> u16 {
        let port = self.address.routes().of(RouteKind::TCP).next().unwrap();
        u16::from_be_bytes(port.try_into().unwrap())
    }

    pub fn socket_address(&self) -> SocketAddr {
        ([127, 0, 0, 1], self.port()).into()
    }

    pub fn step(&mut self) {
        if self.device.tick(self.platform.now(), &mut self.log) {
            self.device.poll(&mut self.log);
        }
    }

    /// Closes its sockets without reading them, as the end of its process would.
    pub fn die(self) {
        self.platform.1.store(true, Ordering::Relaxed);
    }

    pub fn call(&mut self, remote: &Address) -> Link {
        self.device.connect(PEER, remote).unwrap()
    }

    /// Makes a link, and returns its number here and there.
    pub fn link_to(&mut self, other: &mut Self) -> (Link, Link) {
        let link = self.call(&other.address);
        until(|| {
            self.step();
            other.step();
            self.log.open.contains(&link)
        });
        (link, *other.log.open.last().unwrap())
    }

    /// Steps both until our call fails, and says why it did.
    pub fn failure(&mut self, other: &mut Self) -> Error {
        until(|| {
            self.step();
            other.step();
            !self.log.lost.is_empty()
        });
        self.log.lost.remove(0)
    }
}

#[track_caller]
pub fn until(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(
            start.elapsed() < Duration::from_secs(30),
            "it never happened"
        );
        std::thread::yield_now();
    }
}
