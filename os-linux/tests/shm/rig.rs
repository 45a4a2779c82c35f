//! Devices in one process, driven by hand.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tagwire_core::address::Routes;
use tagwire_core::device::{Device, Flow, Link, Peer, Sink};
use tagwire_core::handshake::Refusal;
use tagwire_core::memory::{SharedMemory, Span};
use tagwire_core::settings::Settings;
use tagwire_core::{Address, Error, JobKey, Platform};
use tagwire_devices::shm::Shm;
use tagwire_os_linux::{Linux, LinuxPlatform};
use tagwire_os_posix::shm::{Sharing, Sockets};

pub const PATIENCE: Duration = Duration::from_secs(30);

/// All that a device has reported.
#[derive(Default)]
pub struct Record {
    pub links: Vec<Link>,
    pub bytes: Vec<u8>,
    pub lost: Vec<Error>,
    pub transferred: Vec<(u64, bool)>,
    /// With the number of bytes that came before each.
    pub mapped: Vec<(usize, Box<dyn SharedMemory>)>,
    pub sated: bool,
    /// What to answer a request with, in place of a yes.
    pub refusal: Option<Refusal>,
    /// The sender's id, for each early frame. The frames join `bytes`.
    pub early: Vec<u64>,
}

impl Sink for Record {
    fn accept(&mut self, link: Link, _: &Address) -> Result<Peer, Refusal> {
        self.refusal.map_or(Ok(()), Err)?;
        self.links.push(link);
        Ok(Peer::from_index(link))
    }

    fn early(&mut self, remote: &Address, frame: &[u8]) {
        self.early.push(remote.id());
        self.bytes.extend(frame);
    }

    fn connected(&mut self, _: Peer, link: Link) {
        self.links.push(link);
    }

    fn lost(&mut self, _: Peer, _: Link, error: Error) {
        self.lost.push(error);
    }

    fn receive(&mut self, _: Peer, bytes: &[u8]) -> Flow {
        assert!(self.lost.is_empty(), "bytes after the end");
        self.bytes.extend(bytes);
        if self.sated { Flow::Enough } else { Flow::More }
    }

    fn receive_in_place(&mut self, _: Peer, _: &mut dyn FnMut(Span) -> usize) -> bool {
        false
    }

    fn transferred(&mut self, ticket: u64, succeeded: bool) {
        self.transferred.push((ticket, succeeded));
    }

    fn mapped(&mut self, _: Peer, memory: Box<dyn SharedMemory>) {
        self.mapped.push((self.bytes.len(), memory));
    }
}

pub struct Side<S: Sharing = Linux> {
    pub device: Shm<Sockets<S>>,
    pub record: Record,
    pub address: Address,
    pub platform: Arc<LinuxPlatform>,
}

impl Side {
    pub fn new(chosen: &[(&str, &str)]) -> Self {
        Self::on_system(chosen)
    }
}

impl<S: Sharing> Side<S> {
    pub fn on_system(chosen: &[(&str, &str)]) -> Self {
        let platform = Arc::new(LinuxPlatform::new().unwrap());
        let mut settings = Settings::default();
        for (name, value) in chosen {
            settings.set(name, value);
        }
        let id = platform.random().unwrap();
        let secret = JobKey([7; 16]).secret_of(id);
        let address = Address::new(id, platform.host(), secret, Routes::default());
        let sockets = Sockets::new().unwrap();
        // SAFETY: each system here copies as Linux does, or not at all.
        let mut device = unsafe { Shm::new_trusted(sockets, &settings, platform.clone()) }.unwrap();
        device.start(&address).unwrap();
        platform.watch(device.descriptor().as_slice()).unwrap();
        Self {
            device,
            record: Record::default(),
            address,
            platform,
        }
    }

    pub fn connect(&mut self, remote: &Address) -> tagwire_core::Result<Link> {
        self.device.connect(Peer::from_index(0), remote)
    }

    pub fn poll(&mut self) -> bool {
        self.device.poll_inline(&mut self.record)
    }

    pub fn step(&mut self) {
        self.device.tick(self.platform.now(), &mut self.record);
        self.poll();
    }

    pub fn run_until(&mut self, done: impl Fn(&Record) -> bool) {
        let start = Instant::now();
        while !done(&self.record) {
            assert!(start.elapsed() < PATIENCE);
            self.step();
        }
    }

    /// Sleeps as an endpoint does, and fails if nothing ends the sleep.
    pub fn doze(&mut self) {
        if let Some(until) = self.device.arm() {
            let limit = self.platform.now() + PATIENCE;
            self.platform.sleep(until.min(limit));
            assert!(self.platform.now() < limit, "a wake-up was lost");
        }
        self.step();
    }

    /// Connects to `callee`, and returns the link's number on each side.
    pub fn link_to(&mut self, callee: &mut Side<impl Sharing>) -> (Link, Link) {
        let known = callee.record.links.len();
        let link = self.connect(&callee.address).unwrap();
        callee.run_until(|record| record.links.len() > known);
        self.run_until(|record| record.links.last() == Some(&link));
        (link, callee.record.links[known])
    }
}

/// Two sides, each of which knows the other as link 0.
pub fn pair() -> (Side, Side) {
    let (mut left, mut right) = (Side::new(&[]), Side::new(&[]));
    assert_eq!(left.link_to(&mut right), (0, 0));
    (left, right)
}

pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}
