//! A bare device with a stand-in for its endpoint, which sends patterns and checks what arrives.

use std::sync::Arc;

use tagwire_core::address::Routes;
use tagwire_core::device::{Device, Flow, Link, Sink};
use tagwire_core::handshake::Refusal;
use tagwire_core::memory::{SharedMemory, Span};
use tagwire_core::{Address, Error, JobKey, Peer, Platform};

/// The length of the pattern: a prime, so that bytes in the wrong place do not match.
const PERIOD: usize = 99_991;

/// One link, as its station sees it. Links are numbered in the order in which they were made.
#[derive(Default)]
pub struct Line {
    link: Link,
    /// Whether it has opened.
    pub is_open: bool,
    /// How many bytes of the pattern are to be sent in all.
    pub wanted: usize,
    /// How many the device has taken.
    pub sent: usize,
    /// How many have arrived, all as expected.
    pub received: usize,
    /// Why it was lost.
    pub error: Option<Error>,
}

/// See the module.
pub struct Station<D> {
    /// The device under test.
    pub device: D,
    /// The address that it serves.
    pub address: Address,
    /// Whether it offers long parts, by `write_ahead`.
    writes_ahead: bool,
    platform: Arc<dyn Platform>,
    lines: Lines,
}

struct Lines {
    all: Vec<Line>,
    /// At least two periods.
    pattern: Vec<u8>,
}

impl<D: Device> Station<D> {
    /// Starts `device` as the endpoint `id`.
    pub fn new(mut device: D, id: u64, platform: Arc<dyn Platform>) -> Self {
        let mut routes = Routes::default();
        device.advertise(&mut routes);
        let address = Address::new(id, platform.host(), JobKey([7; 16]).secret_of(id), routes);
        device.start(&address).unwrap();
        let byte = |at: usize| ((at as u64).pow(3) % PERIOD as u64) as u8;
        let lines = Lines {
            all: Vec::new(),
            pattern: (0..2 * PERIOD).map(byte).collect(),
        };
        Self {
            device,
            address,
            writes_ahead: false,
            platform,
            lines,
        }
    }

    /// Has it offer long parts from now on, which the device may send before it takes them.
    pub fn write_ahead(&mut self) {
        self.writes_ahead = true;
        self.lines.pattern = self.lines.pattern[..PERIOD].repeat(8);
    }

    /// Starts a new line.
    pub fn connect(&mut self, remote: &Address) {
        let link = self.device.connect(self.lines.next_peer(), remote).unwrap();
        self.lines.all.push(Line {
            link,
            ..Line::default()
        });
    }

    /// Every line.
    pub fn lines(&self) -> &[Line] {
        &self.lines.all
    }

    /// Has `count` more bytes sent on a line, as the device takes them.
    pub fn send(&mut self, line: usize, count: usize) {
        self.lines.all[line].wanted += count;
        self.write();
    }

    /// Offers `count` short messages of `len` bytes one by one. Any that is refused waits as usual.
    pub fn send_each(&mut self, line: usize, count: usize, len: usize) {
        let line = &mut self.lines.all[line];
        for _ in 0..count {
            let (head, body) = self.lines.pattern[line.sent % PERIOD..][..len].split_at(len / 2);
            if line.sent == line.wanted && self.device.send(line.link, head, body) {
                line.sent += len;
            }
            line.wanted += len;
        }
    }

    /// Whether all that was to be sent on a line has been acknowledged.
    pub fn drained(&mut self, line: usize) -> bool {
        let line = &self.lines.all[line];
        line.sent == line.wanted && self.device.drained(line.link)
    }

    /// Ends a line.
    pub fn disconnect(&mut self, line: usize) {
        let line = &mut self.lines.all[line];
        line.is_open = false;
        self.device.disconnect(line.link);
    }

    /// Does all that can be done now.
    pub fn run(&mut self) {
        self.device.tick(self.platform.now(), &mut self.lines);
        self.write();
        while self.device.poll(&mut self.lines) {
            self.write();
        }
    }

    fn write(&mut self) {
        for line in self.lines.all.iter_mut().filter(|line| line.is_open) {
            while line.sent < line.wanted {
                let len = (self.lines.pattern.len() - PERIOD).min(line.wanted - line.sent);
                let bytes = &self.lines.pattern[line.sent % PERIOD..][..len];
                let taken = if self.writes_ahead {
                    self.device.write_ahead(line.link, &[bytes])
                } else {
                    let (head, body) = bytes.split_at(len / 9);
                    self.device.write(line.link, &[head, body])
                };
                match taken {
                    0 => break,
                    count => line.sent += count,
                }
            }
        }
    }
}

impl Lines {
    fn next_peer(&self) -> Peer {
        Peer::from_index(self.all.len() as u32)
    }
}

impl Sink for Lines {
    fn accept(&mut self, link: Link, _: &Address) -> Result<Peer, Refusal> {
        let peer = self.next_peer();
        self.all.push(Line {
            link,
            is_open: true,
            ..Line::default()
        });
        Ok(peer)
    }

    fn connected(&mut self, peer: Peer, _: Link) {
        self.all[peer.index() as usize].is_open = true;
    }

    fn lost(&mut self, peer: Peer, _: Link, error: Error) {
        let earlier = self.all[peer.index() as usize].error.replace(error);
        assert_eq!(earlier, None, "a loss was reported twice");
    }

    fn receive(&mut self, peer: Peer, bytes: &[u8]) -> Flow {
        let line = &mut self.all[peer.index() as usize];
        assert!(line.is_open && line.error.is_none(), "bytes on a dead link");
        for piece in bytes.chunks(PERIOD) {
            let expected = &self.pattern[line.received % PERIOD..][..piece.len()];
            assert!(piece == expected, "wrong bytes after {}", line.received);
            line.received += piece.len();
        }
        Flow::More
    }

    fn receive_in_place(&mut self, _: Peer, _: &mut dyn FnMut(Span) -> usize) -> bool {
        false
    }

    fn transferred(&mut self, _: u64, _: bool) {
        panic!("no transfer was started");
    }

    fn mapped(&mut self, _: Peer, _: Box<dyn SharedMemory>) {
        panic!("no memory was shared");
    }
}
