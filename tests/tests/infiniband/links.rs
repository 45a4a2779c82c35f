//! Many links between two bare devices, on the stand-in.

use std::sync::Arc;

use tagwire_core::address::RouteKind;
use tagwire_core::address::{Routes, Secret};
use tagwire_core::device::{Device, Flow, Link, Sink};
use tagwire_core::handshake::Refusal;
use tagwire_core::memory::{SharedMemory, Span};
use tagwire_core::settings::Settings;
use tagwire_core::{Address, Error, Peer, Platform};
use tagwire_devices::rdma::{DatagramConnector, Rdma, Tuning};
use tagwire_devices::udp::UdpCarrier;
use tagwire_os_linux::{Epoll, LinuxPlatform, rdma, udp};
use tagwire_os_posix::interfaces;
use tagwire_os_posix::readiness::Readiness;

use crate::rig::*;

#[derive(Default)]
struct Log {
    links: Vec<Link>,
    bytes: usize,
}

impl Sink for Log {
    fn accept(&mut self, link: Link, _: &Address) -> Result<Peer, Refusal> {
        self.links.push(link);
        Ok(Peer::from_index(link))
    }

    fn connected(&mut self, _: Peer, link: Link) {
        self.links.push(link);
    }

    fn lost(&mut self, _: Peer, _: Link, error: Error) {
        assert!(error.to_string().contains("retries used up"), "{error}");
    }

    fn receive(&mut self, _: Peer, bytes: &[u8]) -> Flow {
        self.bytes += bytes.len();
        Flow::More
    }

    fn receive_in_place(&mut self, _: Peer, _: &mut dyn FnMut(Span) -> usize) -> bool {
        false
    }

    fn transferred(&mut self, _: u64, _: bool) {}

    fn mapped(&mut self, _: Peer, _: Box<dyn SharedMemory>) {}
}

type Opener = fn(&Settings, Arc<dyn Platform>) -> tagwire::Result<Box<dyn Device>>;

struct Node {
    device: Box<dyn Device>,
    platform: Arc<dyn Platform>,
    address: Address,
    log: Log,
}

impl Node {
    fn new(open: Opener, shared_slots: &str) -> Self {
        let platform: Arc<dyn Platform> = Arc::new(LinuxPlatform::new().unwrap());
        let settings = options("verbs")
            .set("RDMA_SHARED_SLOTS", shared_slots)
            .settings()
            .unwrap();
        let (mut device, mut routes) = (
            open(&settings, platform.clone()).unwrap(),
            Routes::default(),
        );
        device.advertise(&mut routes);
        let address = Address::new(
            platform.random().unwrap(),
            platform.host(),
            Secret([7; 10]),
            routes,
        );
        device.start(&address).unwrap();
        let log = Log::default();
        Self {
            device,
            platform,
            address,
            log,
        }
    }

    fn step(&mut self) {
        self.device.tick(self.platform.now(), &mut self.log);
        while self.device.poll(&mut self.log) {}
    }

    /// Makes `count` more links to `other`, and returns them.
    fn connect(&mut self, other: &mut Self, count: usize) -> Vec<Link> {
        let known = self.log.links.len();
        (0..count).for_each(|_| {
            _ = self
                .device
                .connect(Peer::from_index(0), &other.address)
                .unwrap()
        });
        self.serve(other, |this, _| this.log.links.len() == known + count);
        self.log.links[known..].to_vec()
    }

    fn serve(&mut self, other: &mut Self, mut is_done: impl FnMut(&mut Self, &mut Self) -> bool) {
        until(|| {
            self.step();
            other.step();
            is_done(self, other)
        });
    }

    /// Sends on a link for as long as it takes anything, and returns how many messages that was.
    fn fill(&mut self, link: Link) -> usize {
        std::iter::from_fn(|| self.device.send(link, &[], &[1; 1000]).then_some(())).count()
    }
}

#[test]
#[ignore = "needs libibverbs-dev; run by make cards"]
fn four_thousand_peers_fit_eight_mebibytes() {
    on_stand_in(&[("a:memlock=8192", ())], |()| {
        let limit = libc::rlimit {
            rlim_cur: 64 << 10,
            rlim_max: 8 << 20,
        };
        // SAFETY: `limit` is a whole structure. If the limit is lower already, that serves too.
        unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) };
        let [mut hub, mut crowd] = [(); 2].map(|()| Node::new(rdma::open_verbs, ""));
        (0..64).for_each(|_| _ = crowd.connect(&mut hub, 64));
        // Eight on each link at once are twice what the completion queue holds.
        let mut left = vec![8; 4096];
        hub.serve(&mut crowd, |hub, crowd| {
            for (link, left) in hub.log.links.iter().zip(&mut left) {
                while *left > 0 && hub.device.send(*link, &[], &[1; 100]) {
                    *left -= 1;
                }
            }
            crowd.log.bytes == 4096 * 800
        });
        assert_eq!(
            ["pairs", "registrations"].map(|what| count("a", what)),
            [2 * 4096, 4]
        );
    });
}

#[test]
#[ignore = "needs libibverbs-dev; run by make cards"]
fn without_a_shared_queue_there_is_no_cap_on_peers() {
    on_stand_in(&[("a:no-srq,completions=32767", ())], |()| {
        let [mut hub, mut crowd] = [(); 2].map(|()| Node::new(rdma::open_verbs, ""));
        (0..16).for_each(|_| _ = crowd.connect(&mut hub, 64));
        assert_eq!(count("a", "queues"), 2 * 3, "for 500, 500 and the rest");
        for link in hub.log.links.clone() {
            assert!(hub.device.send(link, &[], &[1; 100]));
        }
        hub.serve(&mut crowd, |_, crowd| crowd.log.bytes == 1024 * 100);
    });
}

#[test]
#[ignore = "needs libibverbs-dev; run by make cards"]
fn peers_that_take_nothing_do_not_starve_the_others() {
    on_stand_in(&[("a", ())], |()| {
        let [mut hub, mut busy, mut live] =
            ["", "1", ""].map(|slots| Node::new(rdma::open_verbs, slots));
        let (stuck, free) = (hub.connect(&mut busy, 20), hub.connect(&mut live, 1)[0]);
        let waiting: usize = stuck.into_iter().map(|link| hub.fill(link)).sum();
        hub.serve(&mut live, |hub, live| {
            hub.fill(free) > 0 && live.log.bytes > 100_000
        });
        hub.serve(&mut busy, |_, busy| busy.log.bytes == waiting * 1000);
    });
}

#[test]
#[ignore = "needs libibverbs-dev; run by make cards"]
fn a_link_that_is_cut_takes_no_shared_buffer_with_it() {
    on_stand_in(&[("a", ()), ("a:drains-late", ())], |()| {
        let [mut a, mut b] = ["", "4"].map(|slots| Node::new(rdma::open_verbs, slots));
        for _ in 0..6 {
            let idle = a.connect(&mut b, 1)[0];
            b.device.disconnect(b.log.links.pop().unwrap());
            a.device.disconnect(idle);

            let link = a.connect(&mut b, 1)[0];
            let (mut buffer, theirs) = (vec![0; 1 << 20], b.log.links.pop().unwrap());
            assert!(a.fill(link) > 4);
            // SAFETY: the buffers outlive the links. A transfer makes a disconnection abrupt.
            unsafe {
                let way = tagwire_core::device::Direction::Read;
                let exposure = a.device.expose(link, Span::of(&buffer), way).unwrap();
                assert!(
                    b.device
                        .transfer(theirs, way, Span::of_mut(&mut buffer), &exposure, 0)
                );
            }
            b.device.disconnect(theirs);
            a.step();
            a.device.disconnect(link);
        }
        let link = a.connect(&mut b, 1)[0];
        b.step();
        let before = count("a", "bytes");
        a.fill(link);
        assert_eq!(count("a", "bytes") - before, 4 * 1000, "all four are left");
    });
}

/// A device that connects as the first release did: it names no partition, and shares no buffers.
fn open_as_released(
    settings: &Settings,
    platform: Arc<dyn Platform>,
) -> tagwire::Result<Box<dyn Device>> {
    let (tuning, network) = (Tuning::new(settings)?, interfaces::network(settings)?);
    let card = rdma::verbs_adapter(&rdma::choose(settings, rdma::Wanted::AnyCard)?, &tuning)?;
    let carrier = UdpCarrier::new(
        udp::bind(&network, settings)?,
        network,
        RouteKind::VERBS,
        settings,
    )?;
    let connector =
        DatagramConnector::new(carrier, Box::new(Epoll::new()?), settings, platform.clone())?;
    Ok(Box::new(Rdma::new(
        "verbs", card, connector, tuning, platform,
    )?))
}

#[test]
#[ignore = "needs libibverbs-dev; run by make cards"]
fn a_peer_that_would_not_wait_gets_buffers_of_its_own() {
    on_stand_in(&[("a", ())], |()| {
        let (mut new, mut old) = (
            Node::new(rdma::open_verbs, "1"),
            Node::new(open_as_released, "0"),
        );
        new.connect(&mut old, 1);
        old.connect(&mut new, 1);
        for link in old.log.links.clone() {
            let (before, sent) = (count("a", "bytes"), old.fill(link) as i64);
            assert!(sent > 20 && count("a", "bytes") - before == sent * 1000);
        }
        (0..4).for_each(|_| _ = old.connect(&mut new, 64));
        assert_eq!(count("a", "queues"), 2 + 3, "for 63, 127 and the rest");
    });
}
