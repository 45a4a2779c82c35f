//! Two shm devices whose rings and doorbells are overwritten while they run. Neither may leave that
//! memory, and until the first such write each must get exactly what the other sent.

mod fabric;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tagwire_core::address::Routes;
use tagwire_core::device::{Device, Flow, Link, MAX_INJECT, Peer, Sink};
use tagwire_core::handshake::Refusal;
use tagwire_core::memory::{SharedMemory, Span};
use tagwire_core::settings::Settings;
use tagwire_core::{Address, Error, Instant, JobKey};
use tagwire_devices::shm::{RING, Shm};
use tagwire_simulation::cluster::payload;
use tagwire_simulation::network::{Network, Weather};
use tagwire_simulation::random::Choices;

use crate::Reach;
use crate::input::Input;
use fabric::Host;

const PEER: Peer = Peer::from_index(0);
/// Each device has one link.
const LINK: Link = 0;

struct Reader {
    host: Host,
    /// What is on its way, for as long as that is known.
    expected: Option<VecDeque<u8>>,
    chunks: usize,
}

/// A few bytes for each send, poll, sleep or overwrite.
pub fn run(bytes: &[u8]) -> Reach {
    let (input, host) = (&mut Input(bytes), Host::default());
    let platform = Arc::new(Network::new(0, Weather::default()));
    let mut settings = Settings::default();
    settings.set(RING.name, "8K");
    let address = |id| Address::new(id, 1, JobKey([7; 16]).secret_of(id), Routes::default());
    let mut devices = [0, 1].map(|side| {
        // SAFETY: the host keeps the memory, and it is overwritten only while no device runs.
        let device = unsafe { Shm::new_trusted(host.side(side), &settings, platform.clone()) };
        let mut device = device.unwrap();
        device.start(&address(side as u64)).unwrap();
        device
    });
    let mut readers = [(); 2].map(|()| Reader {
        host: host.clone(),
        expected: Some(VecDeque::new()),
        chunks: 0,
    });
    let mut now = Instant(0);
    assert_eq!(devices[0].connect(PEER, &address(1)), Ok(LINK));
    for side in [1, 0] {
        devices[side].tick(now, &mut readers[side]);
    }
    while !input.is_empty() {
        let side = input.index(2);
        let (device, reader) = (&mut devices[side], &mut readers[side]);
        match input.index(16) {
            step @ 0..=5 => {
                let most = input.pick(&[64, 64, MAX_INJECT]);
                let bytes = payload(input.0.len(), 1 + input.index(most));
                let (head, body) = bytes.split_at(bytes.len().min(10));
                let taken = match step {
                    0..=3 => bytes.len() * usize::from(device.send(LINK, head, body)),
                    _ => device.write(LINK, &[head, body]),
                };
                if let Some(expected) = &mut readers[1 - side].expected {
                    expected.extend(&bytes[..taken]);
                }
            }
            6..=11 => _ = device.poll(reader),
            12 | 13 => {
                input.chance(50).then(|| device.arm());
                now = now + Duration::from_millis(3);
                device.tick(now, reader);
            }
            14 => {
                let window = device.allocate(64).unwrap();
                device.share(LINK, &*window);
            }
            _ => {
                overwrite(input, &host);
                readers.iter_mut().for_each(|it| it.expected = None);
            }
        }
    }
    for (device, reader) in devices.iter_mut().zip(&mut readers) {
        // Each marker ends a poll, and each slot may stand for one.
        let _polls = (0..1024).take_while(|_| device.poll(reader)).count();
        assert!(reader.expected.as_ref().is_none_or(VecDeque::is_empty));
    }
    readers[0].chunks + readers[1].chunks
}

/// Stamps and counts are pairs of 32-bit numbers, mostly at the start of an early cache line.
fn overwrite(input: &mut Input<'_>, host: &Host) {
    let span = input.pick(&host.spans()[..4]);
    let at = 64 * input.index(48) + 8 * input.pick(&[0, 0, 0, 0, 1, 2, 7]);
    let word = input.number() as u32 as u64 | input.number() << 32;
    // SAFETY: the host keeps the memory, and no device is running.
    unsafe { span.skip(at).store(&word.to_ne_bytes()) };
}

impl Sink for Reader {
    fn accept(&mut self, link: Link, _: &Address) -> Result<Peer, Refusal> {
        assert_eq!(link, LINK);
        Ok(PEER)
    }

    fn connected(&mut self, _: Peer, _: Link) {}

    fn lost(&mut self, _: Peer, _: Link, error: Error) {
        assert!(self.expected.is_none(), "{error}");
    }

    fn receive(&mut self, _: Peer, bytes: &[u8]) -> Flow {
        let (start, end) = (bytes.as_ptr().addr(), bytes.as_ptr().addr() + bytes.len());
        let holds = |span: &Span| span.start.addr() <= start && end <= span.start.addr() + span.len;
        assert!(self.host.spans().iter().any(holds));
        if let Some(expected) = &mut self.expected {
            assert!(expected.drain(..bytes.len()).eq(bytes.iter().copied()));
        }
        self.chunks += 1;
        Flow::More
    }

    fn receive_in_place(&mut self, _: Peer, _: &mut dyn FnMut(Span) -> usize) -> bool {
        false
    }

    fn transferred(&mut self, _: u64, _: bool) {
        panic!("no transfer was started");
    }

    fn mapped(&mut self, _: Peer, _: Box<dyn SharedMemory>) {}
}
