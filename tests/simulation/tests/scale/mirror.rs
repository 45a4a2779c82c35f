//! A device with any number of peers, each of which sends back what it is sent. The protocol is
//! the same in both directions, so to the endpoint each is a peer that does as it does.

use tagwire_core::device::{Device, Limits, Link, Peer, Sink};
use tagwire_core::{Address, Instant, Result};

#[derive(Default)]
pub struct Mirror {
    called: Vec<Peer>,
    sent: Vec<(Peer, Vec<u8>)>,
}

impl Device for Mirror {
    fn name(&self) -> &'static str {
        "mirror"
    }

    fn limits(&self) -> Limits {
        Limits {
            eager: 1024,
            direct: usize::MAX,
            shares_memory: false,
        }
    }

    fn start(&mut self, _: &Address) -> Result<()> {
        Ok(())
    }

    fn connect(&mut self, peer: Peer, _: &Address) -> Result<Link> {
        self.called.push(peer);
        Ok(peer.index())
    }

    fn disconnect(&mut self, _: Link) {}

    fn send(&mut self, link: Link, header: &[u8], payload: &[u8]) -> bool {
        self.write(link, &[header, payload]) > 0
    }

    fn write(&mut self, link: Link, parts: &[&[u8]]) -> usize {
        let (_, bytes) = self.sent.push_mut((Peer::from_index(link), parts.concat()));
        bytes.len()
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let worked = self.arm().is_none();
        for peer in std::mem::take(&mut self.called) {
            sink.connected(peer, peer.index());
        }
        for (peer, bytes) in std::mem::take(&mut self.sent) {
            sink.receive(peer, &bytes);
        }
        worked
    }

    fn tick(&mut self, _: Instant, _: &mut dyn Sink) -> bool {
        true
    }

    fn arm(&mut self) -> Option<Instant> {
        (self.called.is_empty() && self.sent.is_empty()).then_some(Instant::NEVER)
    }
}
