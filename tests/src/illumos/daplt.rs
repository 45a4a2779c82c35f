//! The `daplt` driver, with the rules that illumos's has for the states of a queue pair.

use std::io;
use std::os::fd::RawFd;

use tagwire_core::address::{RouteKind, Routes, Secret};
use tagwire_core::memory::Span;
use tagwire_core::mmio::{Dma, Region};
use tagwire_core::{Address, ErrorKind};
use tagwire_devices::mellanox::Kernel as _;
use tagwire_devices::mellanox::model::Placement;
use tagwire_devices::rdma::{Access, Registrar, Registration, Signal, Switchboard};

use super::nexus::MOST_COMPLETIONS;
use super::{Argument, Kernel, Node, PAGE, PREFIX, errno};

pub const CONNECT: u32 = 0x1303;
const ACCEPT: u32 = 0x1901;
const CHANNEL_STATE_INVALID: i32 = 402;

pub enum Object {
    Domain,
    Memory(Registration),
    Dispatcher {
        streams: u32,
    },
    Pair(Pair),
    Listener {
        cookie: u64,
    },
    /// A call in the backlog, and the model's name for it.
    Request(u64),
}

impl Object {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Domain => "domain",
            Self::Memory(_) => "memory",
            Self::Dispatcher { .. } => "dispatcher",
            Self::Pair(_) => "pair",
            Self::Listener { .. } => "listener",
            Self::Request(_) => "request",
        }
    }
}

pub struct Pair {
    number: u32,
    state: State,
    send_ring: Region<Dma>,
    /// An event of its connection, without the kind.
    event: Event,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Closed,
    Connecting,
    Connected,
    Disconnecting,
    Disconnected,
}

#[derive(Clone, Copy, Default)]
pub struct Event {
    family: u32,
    kind: u32,
    cookie: u64,
    request: u64,
    private: Option<[u8; 64]>,
}

/// What the model takes for a service on a port.
fn service_address(service: u64, port_guid: u64) -> Address {
    let mut routes = Routes::default();
    routes.push(RouteKind::MELLANOX, &port_guid.to_be_bytes());
    Address::new(service, 0, Secret::NONE, routes)
}

impl Kernel {
    /// Reports an asynchronous event.
    pub fn raise(&mut self, kind: u32) {
        self.events.push_back(Event {
            family: 1,
            kind,
            ..Event::default()
        });
    }

    /// The bytes of the send ring of every queue pair.
    pub fn send_rings(&mut self) -> Vec<Vec<u8>> {
        let copy = |pair: &mut Pair| {
            let mut bytes = vec![0; pair.send_ring.size()];
            assert!(pair.send_ring.copy_out(0, &mut bytes));
            bytes
        };
        self.pairs().map(copy).collect()
    }

    fn pairs(&mut self) -> impl Iterator<Item = &mut Pair> {
        self.objects
            .values_mut()
            .filter_map(|(_, object)| match object {
                Object::Pair(pair) => Some(pair),
                _ => None,
            })
    }

    fn add(&mut self, adapter: u32, object: Object) -> u64 {
        let key = 0xda91_0000_0000 | self.new_number();
        self.objects.insert(key, (adapter, object));
        key
    }

    fn object(&mut self, key: u64, name: &str) -> &mut Object {
        let found = self.objects.get_mut(&key).map(|it| &mut it.1);
        found
            .filter(|it| it.name() == name)
            .unwrap_or_else(|| panic!("{key:#x} is no {name}"))
    }

    fn pair(&mut self, key: u64) -> &mut Pair {
        let Object::Pair(pair) = self.object(key, "pair") else {
            unreachable!()
        };
        pair
    }

    fn expect_dispatcher(&mut self, key: u64, stream: u32) {
        let found = self.object(key, "dispatcher");
        assert!(matches!(found, Object::Dispatcher { streams } if *streams & stream != 0));
    }

    fn free(&mut self, key: u64, name: &str) {
        self.object(key, name);
        match self.objects.remove(&key).unwrap().1 {
            Object::Memory(registration) => self.model.deregister(registration),
            Object::Pair(pair) => {
                self.model.hang_up(pair.number);
                self.model.destroy_pair(pair.number);
            }
            Object::Request(request) => self.model.reject(request),
            _ => {}
        }
    }

    pub(super) fn close_adapter(&mut self, adapter: u32) {
        let own = self.objects.iter().filter(|(_, it)| it.0 == adapter);
        for (key, name) in own.map(|(key, it)| (*key, it.1.name())).collect::<Vec<_>>() {
            self.abandoned.push(name);
            self.free(key, name);
        }
    }

    /// What a request has done by the time that it fails with a status.
    pub(super) fn fail_late(&mut self, request: u32, argument: Argument) {
        if request & 0xffff == ACCEPT {
            self.free(argument.get(16), "request");
            self.pair(argument.get(8)).state = State::Connecting;
        }
    }

    pub(super) fn daplt(
        &mut self,
        file: RawFd,
        request: u32,
        mut argument: Argument,
    ) -> io::Result<i32> {
        assert_eq!(request >> 16, 0x0da9);
        let (request, key) = (request & 0xffff, argument.get::<u64>(0));
        let Some(Node::Daplt(adapter, is_created)) = self.files.get_mut(&file) else {
            unreachable!()
        };
        let adapter = *adapter;
        assert_eq!(std::mem::replace(is_created, true), request != 0x1f01);
        self.finish_disconnections();
        match request {
            0x1f01 => self.create_adapter(argument),
            0x1501 => argument.set(0, self.add(adapter, Object::Domain)),
            0x1401 => self.register(adapter, argument),
            0x1201 => self.create_dispatcher(adapter, argument),
            0x1301 => self.create_pair(adapter, argument),
            0x1601 => self.listen(adapter, argument),
            CONNECT => self.connect(argument),
            ACCEPT => self.accept(argument),
            0x1204 => self.poll(adapter, argument),
            0x1305 => return Ok(self.disconnect(key)),
            0x1902 => {
                argument.expect_len(20);
                self.object(key, "listener");
                assert_eq!(argument.get::<u32>(16), 12, "the reason");
                self.free(argument.get(8), "request");
            }
            0x1502 => self.free(key, "domain"),
            0x1404 => self.free(key, "memory"),
            0x1203 => self.free(key, "dispatcher"),
            0x1602 => self.free(key, "listener"),
            0x1302 => match self.pair(key).state {
                State::Closed | State::Disconnected => self.free(key, "pair"),
                _ => return Err(errno(libc::EINVAL)),
            },
            _ => panic!("daplt has no request {request:#x}"),
        }
        Ok(0)
    }

    fn create_adapter(&mut self, argument: Argument) {
        argument.expect_len(40);
        assert_eq!(argument.get::<u32>(0), 0x0530_2007);
        assert_eq!(argument.get::<u64>(4), self.machine.card_guid());
        assert_eq!(argument.get::<u32>(12), 1, "the port");
        self.last_adapter = Some((argument.get(16), argument.get(24)));
    }

    fn register(&mut self, adapter: u32, mut argument: Argument) {
        argument.expect_len(44);
        self.object(argument.get(8), "domain");
        let start = std::ptr::with_exposed_provenance_mut(argument.get(16));
        let (span, flags) = (
            Span {
                start,
                len: argument.get(24),
            },
            argument.get::<u32>(32),
        );
        assert_eq!(flags & !0xe0, 0);
        let mut access = Access::empty();
        access.set(Access::LOCAL_WRITE, flags & 0x20 != 0);
        access.set(Access::REMOTE_READ, flags & 0x40 != 0);
        access.set(Access::REMOTE_WRITE, flags & 0x80 != 0);
        // SAFETY: the caller of `ioctl` vouches for the memory.
        let registration = unsafe { self.model.register(span, access) }.unwrap();
        argument.set(36, [registration.local_key, registration.remote_key]);
        argument.set(0, self.add(adapter, Object::Memory(registration)));
    }

    /// Lets memory be mapped, and returns its offset and length.
    fn offer(&mut self, kind: u64, memory: Option<Region<Dma>>) -> [u64; 2] {
        let Some(memory) = memory else {
            return [0, 0];
        };
        let is_shared = kind == 0x77 && self.machine.one_record_page;
        let place = [
            (if is_shared { 0 } else { self.new_number() } << 8 | kind) * PAGE as u64,
            memory.size() as u64,
        ];
        self.offers.insert(place[0], (memory, kind != 0x77));
        place
    }

    fn create_dispatcher(&mut self, adapter: u32, mut argument: Argument) {
        argument.expect_len(228);
        let (streams, entries) = (argument.get::<u32>(8), argument.get::<u32>(28));
        assert!(
            streams & !0x1f1 == 0 && argument.get::<u64>(20) == 0 && entries <= MOST_COMPLETIONS
        );
        argument.set(0, self.add(adapter, Object::Dispatcher { streams }));
        // Only a dispatcher that takes nothing else gets a completion queue of the model.
        if streams != 0x20 {
            return;
        }
        assert!(
            self.files.values().any(|it| *it == Node::Card),
            "the card is not open"
        );
        let number = self.model.create_completion_queue(entries).unwrap().number;
        let (memory, ring, arm) = self.card(|card| card.completion_memory()).unwrap();
        argument.set(32, ring.count - 1);
        argument.set(36, [self.machine.revision, number]);
        argument.set(36 + 8, self.offer(0x33, Some(memory)));
        argument.set(36 + 24, [ring.count, ring.stride as u32]);
        argument.set(36 + 32, self.offer(0x77, arm));
        argument.set(36 + 48, self.offer(0x77, ring.record));
    }

    fn create_pair(&mut self, adapter: u32, mut argument: Argument) {
        argument.expect_len(284);
        self.object(argument.get(8), "domain");
        for (at, stream) in [(16, 0x20), (24, 0x20), (32, 0x40)] {
            self.expect_dispatcher(argument.get(at), stream);
        }
        assert_eq!(argument.get::<u32>(48), 0, "a shared receive queue");
        let [sends, receives, send_pieces, receive_pieces] = argument.get::<[u32; 4]>(60);
        assert!(send_pieces <= 16 && receive_pieces == 1);
        let stride = (64 + 16 * send_pieces as usize).next_power_of_two();
        let made = self.model.create_pair(sends.max(receives), stride).unwrap();
        let (memory, receive, send) = self.card(|card| card.pair_memory(made.number)).unwrap();
        let describe = |it: &Placement| [it.at as u32, it.address, it.count, it.stride as u32];
        let pair = Pair {
            number: made.number,
            state: State::Closed,
            send_ring: memory
                .part(send.at, send.count as usize * send.stride)
                .unwrap(),
            event: Event {
                family: 8,
                cookie: argument.get(52),
                ..Event::default()
            },
        };
        argument.set(0, self.add(adapter, Object::Pair(pair)));
        argument.set(92, [self.machine.revision, made.number]);
        argument.set(92 + 8, self.offer(0x44, Some(memory)));
        argument.set(92 + 24, [describe(&receive), describe(&send)]);
        argument.set(92 + 56, self.offer(0x77, send.record));
        argument.set(92 + 72, self.offer(0x77, receive.record));
        argument.set(92 + 96, made.headroom);
    }

    fn listen(&mut self, adapter: u32, mut argument: Argument) {
        argument.expect_len(40);
        let service = argument.get::<u64>(0);
        assert!(
            service >> 56 >= 0x20,
            "the service id belongs to someone else"
        );
        self.expect_dispatcher(argument.get(8), 0x10);
        self.model.listen(&service_address(service, 0)).unwrap();
        let cookie = argument.get(24);
        argument.set(16, self.add(adapter, Object::Listener { cookie }));
    }

    fn begin_connecting(&mut self, key: u64) -> &mut Pair {
        let pair = self.pair(key);
        assert!(std::mem::replace(&mut pair.state, State::Connecting) == State::Closed);
        pair
    }

    fn connect(&mut self, argument: Argument) {
        argument.expect_len(284);
        let [key, prefix, guid, service] = argument.get::<[u64; 4]>(0);
        assert_eq!((prefix, argument.get::<u32>(40)), (PREFIX, 92));
        assert_eq!(
            (argument.0[60 + 66], argument.0[60 + 71]),
            (64, 0x10),
            "the hello"
        );
        let (number, callee) = (
            self.begin_connecting(key).number,
            service_address(service, guid),
        );
        self.model.dial(number, &callee, &argument.get(60)).unwrap();
    }

    fn accept(&mut self, argument: Argument) {
        argument.expect_len(252);
        let [listener, key, request] = argument.get::<[u64; 3]>(0);
        let &mut Object::Listener { cookie } = self.object(listener, "listener") else {
            unreachable!()
        };
        let Some((_, Object::Request(call))) = self.objects.remove(&request) else {
            panic!("{request:#x} is not in the backlog");
        };
        let pair = self.begin_connecting(key);
        pair.event = Event {
            family: 4,
            cookie,
            request,
            ..Event::default()
        };
        let number = pair.number;
        self.model.accept(call, number).unwrap();
    }

    fn disconnect(&mut self, key: u64) -> i32 {
        let pair = self.pair(key);
        match pair.state {
            State::Connecting | State::Connected => pair.state = State::Disconnecting,
            State::Disconnecting | State::Disconnected => return 0,
            State::Closed => return CHANNEL_STATE_INVALID,
        }
        let number = pair.number;
        if !self.machine.silent_peers {
            self.model.hang_up(number);
        }
        self.model.destroy_pair(number);
        0
    }

    /// The peer's answer to a disconnection comes between two requests.
    fn finish_disconnections(&mut self) {
        if self.machine.silent_peers {
            return;
        }
        let waiting = self.pairs().filter(|it| it.state == State::Disconnecting);
        let finish = |pair: &mut Pair| {
            pair.state = State::Disconnected;
            Event {
                kind: 2,
                ..pair.event
            }
        };
        let events: Vec<_> = waiting.map(finish).collect();
        self.events.extend(events);
    }

    fn event_for(&mut self, adapter: u32, signal: Signal) -> Option<Event> {
        let (number, kind) = match signal {
            Signal::Request(call, private) => {
                let request = self.add(adapter, Object::Request(call));
                let private = Some(private);
                return Some(Event {
                    family: 2,
                    kind: 4,
                    cookie: 0,
                    request,
                    private,
                });
            }
            Signal::Established(number) => (number, 1),
            Signal::Ended(number, cause) if cause.kind() == ErrorKind::PeerLost => (number, 2),
            Signal::Ended(number, _) => (number, 5),
            Signal::Rejected(number) => (number, 6),
        };
        let is_live = |it: &&mut Pair| matches!(it.state, State::Connecting | State::Connected);
        let pair = self
            .pairs()
            .filter(is_live)
            .find(|it| it.number == number)?;
        pair.state = if kind == 1 {
            State::Connected
        } else {
            State::Disconnected
        };
        Some(Event { kind, ..pair.event })
    }

    fn poll(&mut self, adapter: u32, mut argument: Argument) {
        argument.expect_len(36);
        for stream in [0x10, 0x40, 0x100] {
            self.expect_dispatcher(argument.get(0), stream);
        }
        assert_eq!(argument.get::<u64>(8), 0, "it would block");
        assert_eq!(
            [16, 28].map(|at| argument.get::<u32>(at)),
            [1, 1],
            "the threshold and capacity"
        );
        while self.events.is_empty()
            && let Some(signal) = self.model.next_signal()
        {
            let event = self.event_for(adapter, signal);
            self.events.extend(event);
        }
        let Some(event) = self.events.pop_front() else {
            return;
        };
        // illumos does not clear what it has no value for.
        let mut bytes = [0x5a; 252];
        let mut fields = Argument(&mut bytes);
        fields.set(0, [event.family, event.kind]);
        fields.set(8, [event.cookie, event.request]);
        if let Some(private) = event.private {
            fields.set(24, 92u32);
            fields.set(28, private);
        }
        argument.copy_out(20, &bytes);
        argument.set(32, 1u32);
    }
}
