//! A device whose one peer is played by the fuzzer.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use tagwire_core::address::{Routes, Secret};
use tagwire_core::device::{Device, Direction, Exposure, Limits, Link, Peer, Sink};
use tagwire_core::memory::Span;
use tagwire_core::{Address, ErrorKind, Instant, Result};

pub fn peer_address() -> Address {
    Address::new(0, 0, Secret([1; 10]), Routes::default())
}

/// What the next poll reports.
pub enum News {
    Call,
    Answer,
    Loss,
    Bytes { bytes: Vec<u8>, in_place: bool },
    Transferred(bool),
}

#[derive(Default)]
pub struct State {
    pub news: VecDeque<News>,
    /// How many more bytes the link takes.
    pub room: usize,
    /// The link, and whether it is open.
    link: Option<(Link, bool)>,
    links_made: Link,
    exposed: Vec<Option<Span>>,
    transfers: VecDeque<(Direction, Span, u64)>,
}

#[derive(Clone, Default)]
pub struct Puppet(Arc<Mutex<State>>);

impl Puppet {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(|failed| failed.into_inner())
    }
}

/// Reads every byte, so that the sanitizer sees a buffer that is gone.
fn touch(bytes: &[u8]) {
    std::hint::black_box(bytes.to_vec());
}

impl State {
    fn replace_link(&mut self, is_open: bool) -> Link {
        self.links_made += 1;
        self.link = Some((self.links_made, is_open));
        self.links_made
    }

    fn report(&mut self, news: News, sink: &mut dyn Sink) {
        let peer = Peer::from_index(0);
        match (news, self.link) {
            (News::Call, _) => {
                let verdict = sink.accept(self.links_made + 1, &peer_address());
                if verdict.is_ok() {
                    self.replace_link(true);
                }
            }
            (News::Answer, Some((link, false))) => {
                self.link = Some((link, true));
                sink.connected(peer, link);
            }
            (News::Loss, Some((link, _))) => {
                self.link = None;
                sink.lost(peer, link, ErrorKind::PeerLost.into());
            }
            (News::Bytes { bytes, in_place }, Some((_, true))) => {
                let mut rest = &bytes[..];
                while in_place && !rest.is_empty() {
                    let mut stored = 0;
                    sink.receive_in_place(peer, &mut |place| {
                        // SAFETY: the sink offers the place to be written.
                        stored = unsafe { place.store(rest) };
                        stored
                    });
                    rest = &rest[stored..];
                    if stored == 0 {
                        break;
                    }
                }
                sink.receive(peer, rest);
            }
            (News::Transferred(succeeded), _) => {
                if let Some((direction, local, ticket)) = self.transfers.pop_front() {
                    // SAFETY: the caller of `transfer` vouches for the buffer.
                    unsafe {
                        match direction {
                            Direction::Read => _ = local.store(&vec![1; local.len]),
                            Direction::Write => touch(local.bytes()),
                        }
                    }
                    sink.transferred(ticket, succeeded);
                }
            }
            _ => {}
        }
    }
}

impl Device for Puppet {
    fn name(&self) -> &'static str {
        "puppet"
    }

    fn limits(&self) -> Limits {
        Limits {
            eager: 1000,
            direct: 2000,
            shares_memory: false,
        }
    }

    fn start(&mut self, _: &Address) -> Result<()> {
        Ok(())
    }

    fn connect(&mut self, _: Peer, _: &Address) -> Result<Link> {
        Ok(self.state().replace_link(false))
    }

    fn disconnect(&mut self, link: Link) {
        let mut state = self.state();
        state.link.take_if(|(current, _)| *current == link);
        state.exposed.fill(None);
        state.transfers.clear();
    }

    fn send(&mut self, link: Link, header: &[u8], payload: &[u8]) -> bool {
        let len = header.len() + payload.len();
        let fits = self.state().room >= len;
        fits && self.write(link, &[header, payload]) == len
    }

    fn write(&mut self, _: Link, parts: &[&[u8]]) -> usize {
        let mut state = self.state();
        let taken = state.room.min(std::hint::black_box(parts.concat()).len());
        state.room -= taken;
        taken
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let state = &mut *self.state();
        for span in state.exposed.iter().flatten() {
            // SAFETY: the caller of `expose` vouches for the buffer.
            touch(unsafe { span.bytes() });
        }
        let news = std::mem::take(&mut state.news);
        let any = !news.is_empty();
        news.into_iter().for_each(|it| state.report(it, sink));
        any
    }

    fn tick(&mut self, _: Instant, _: &mut dyn Sink) -> bool {
        true
    }

    fn arm(&mut self) -> Option<Instant> {
        self.state().news.is_empty().then_some(Instant::NEVER)
    }

    unsafe fn expose(&mut self, _: Link, buffer: Span, _: Direction) -> Option<Exposure> {
        let exposed = &mut self.state().exposed;
        exposed.push(Some(buffer));
        Some(zerocopy::transmute!([exposed.len() as u64 - 1, 1, 1]))
    }

    fn conceal(&mut self, _: Link, exposure: &Exposure) {
        let [place, _, _]: [u64; 3] = zerocopy::transmute!(*exposure);
        self.state().exposed[place as usize] = None;
    }

    unsafe fn transfer(
        &mut self,
        _: Link,
        direction: Direction,
        local: Span,
        _: &Exposure,
        ticket: u64,
    ) -> bool {
        (self.state().transfers).push_back((direction, local, ticket));
        true
    }
}
