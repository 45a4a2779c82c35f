//! The client's side.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use tagwire_core::{Address, Result, error};
use tagwire_devices::ip::INTERFACES;
use tagwire_os_posix::errno::OrExplain;
use tagwire_os_posix::wait;
use zerocopy::IntoBytes;

use super::Names;
use super::message::{Message, Service};

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// A question that is repeated, within [`wait`](Self::wait), until it is answered.
pub struct Lookup {
    service: Service,
    nonce: u64,
    targets: Vec<SocketAddr>,
    /// For IPv4 and IPv6, as far as the targets need them.
    sockets: [Option<UdpSocket>; 2],
    due: Instant,
    pause: Duration,
    found: Option<Address>,
}

impl Lookup {
    pub(super) fn start(names: &Names, host: &str, service: Service) -> Result<Self> {
        let name = host.trim().trim_matches(['[', ']']);
        let found = ((name, 0).to_socket_addrs())
            .map_err(|cause| error!(Unreachable, "cannot find the host {name:?}: {cause}"))?;
        let hosts: Vec<_> = found
            .flat_map(|found| names.addresses_for(found.ip()))
            .collect();
        if hosts.is_empty() {
            let setting = INTERFACES.name;
            return Err(error!(
                Unreachable,
                "none of our interfaces leads to {name}; see {setting}"
            ));
        }
        Self::of(
            service,
            &hosts,
            &names.ports_of(&service).collect::<Vec<_>>(),
        )
    }

    /// Asks each of `ports` on each of `hosts`.
    pub(super) fn of(service: Service, hosts: &[IpAddr], ports: &[u16]) -> Result<Self> {
        let on = |&host| ports.iter().map(move |&port| SocketAddr::new(host, port));
        let mut targets: Vec<_> = hosts.iter().flat_map(on).collect();
        targets.sort_unstable();
        targets.dedup();
        let mut lookup = Self {
            service,
            // The standard library draws these keys from the system.
            nonce: RandomState::new().hash_one(service.number),
            targets,
            sockets: [
                open(
                    hosts,
                    Ipv4Addr::LOCALHOST.into(),
                    Ipv4Addr::UNSPECIFIED.into(),
                )?,
                // A name often has an IPv6 address where the host has no IPv6.
                open(
                    hosts,
                    Ipv6Addr::LOCALHOST.into(),
                    Ipv6Addr::UNSPECIFIED.into(),
                )
                .or_else(|error| {
                    hosts
                        .iter()
                        .any(IpAddr::is_ipv4)
                        .then_some(None)
                        .ok_or(error)
                })?,
            ],
            due: Instant::now(),
            pause: FIRST_PAUSE,
            found: None,
        };
        lookup.ask();
        Ok(lookup)
    }

    /// Waits up to `timeout` for the address. With a timeout of zero, it only looks.
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Address>> {
        let start = Instant::now();
        loop {
            self.found = self
                .found
                .map(Ok)
                .or_else(|| self.take_answer())
                .transpose()?;
            if self.found.is_none() && self.due <= Instant::now() {
                self.ask();
            }
            let left = timeout.saturating_sub(start.elapsed());
            if self.found.is_some() || left.is_zero() {
                return Ok(self.found);
            }
            let descriptors = (self.sockets.each_ref())
                .map(|socket| socket.as_ref().map_or(-1, AsRawFd::as_raw_fd));
            let nap = left.min(self.due.saturating_duration_since(Instant::now()));
            wait::readable(descriptors, Some(nap)).or_explain("wait for the name service")?;
        }
    }

    fn ask(&mut self) {
        let question = self.service.question(self.nonce);
        for target in &self.targets {
            if let Some(socket) = &self.sockets[usize::from(target.is_ipv6())]
                && let Err(cause) = socket.send_to(question.as_bytes(), target)
            {
                log::debug!("cannot ask the name service at {target}: {cause}");
            }
        }
        self.due = Instant::now() + self.pause;
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
    }

    fn take_answer(&self) -> Option<Result<Address>> {
        let mut buffer = [0; Message::BUFFER];
        self.sockets.iter().flatten().find_map(|socket| {
            // A flood of junk must not keep us past the timeout.
            let mut answers = (0..64).map_while(|_| {
                let len = socket.recv(&mut buffer).ok()?;
                Some(self.service.read_answer(&buffer[..len], self.nonce))
            });
            answers.find_map(|answer| answer)
        })
    }
}

/// A socket for those `hosts` that are of the family of `loopback` and `any`, if there are some.
fn open(hosts: &[IpAddr], loopback: IpAddr, any: IpAddr) -> Result<Option<UdpSocket>> {
    let kin = hosts.iter().filter(|host| host.is_ipv4() == any.is_ipv4());
    let Some(is_local) = kin.map(IpAddr::is_loopback).min() else {
        return Ok(None);
    };
    let socket = UdpSocket::bind((if is_local { loopback } else { any }, 0));
    let socket = socket.and_then(|socket| socket.set_nonblocking(true).map(|()| Some(socket)));
    socket.or_explain("open a socket for the name service")
}
