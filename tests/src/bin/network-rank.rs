//! One endpoint, steered by the network suite.
//!
//! It reads lines of orders divided by `;`, and answers each line with `ok RESULT` or `error WHY`.
//! Between lines it makes progress, unless the last order was `compute`.

use std::collections::VecDeque;
use std::error::Error;
use std::fs::File;
use std::io::Write;
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::sync::LazyLock;
use std::sync::mpsc::{self, TryRecvError};
use std::time::Duration;

use tagwire::names::{Names, Publication};
use tagwire::{Address, Endpoint, ErrorKind, JobKey, Options, Peer, Request};
use tagwire_core::address::RouteKind;

/// Messages take these lengths in turn, so that every protocol is mixed with every other.
const LENGTHS: [usize; 8] = [8, 0, 70_000, 100, 1 << 20, 4096, 300_000, 5000];
/// All messages have one tag, so only their order tells which receive gets which.
const TAG: u64 = 1;
/// The tag of the blocking sends of a burst, which are all alike.
const BURST_TAG: u64 = 2;
const TRIP_TAG: u64 = 3;
const TIMEOUT: Duration = Duration::from_secs(60);

type Outcome<T = String> = Result<T, Box<dyn Error>>;

fn message(number: usize) -> &'static [u8] {
    const STARTS: usize = 4093;
    static BYTES: LazyLock<Vec<u8>> =
        LazyLock::new(|| tagwire_tests::pattern((1 << 20) + STARTS, 0));
    &BYTES[number % STARTS..][..LENGTHS[number % LENGTHS.len()]]
}

fn burst_message() -> &'static [u8] {
    &message(2)[..8000]
}

#[derive(Default)]
struct Rank {
    endpoint: Option<Endpoint>,
    peer: Option<Peer>,
    sent: usize,
    received: usize,
    /// Each receive comes with the number of the message that it must get.
    pending: VecDeque<(Request<Vec<u8>>, Option<usize>)>,
    computes: bool,
    publication: Option<Publication>,
    hoard: Vec<File>,
    silent: Vec<TcpStream>,
}

impl Rank {
    fn endpoint(&mut self) -> Outcome<&mut Endpoint> {
        Ok(self.endpoint.as_mut().ok_or("no endpoint is open")?)
    }

    fn obey(&mut self, order: &str) -> Outcome {
        let peer = self.peer.ok_or("no peer is known");
        match order.split_whitespace().collect::<Vec<_>>()[..] {
            ["open"] => self.endpoint = Some(Options::new().open()?),
            ["card"] => return Ok(self.endpoint()?.address().to_string()),
            ["peer", card] => self.meet(card.parse()?)?,
            ["peer-by-key", card] => {
                let address: Address = card.parse()?;
                self.meet(address.with_secret(key()?.secret_of(address.id())))?;
            }
            ["connect"] => self.endpoint()?.connect(peer?)?,
            ["send", count] => (0..count.parse()?).try_for_each(|_: u32| self.send(peer?))?,
            ["recv", count] => (0..count.parse()?).try_for_each(|_: u32| self.recv())?,
            ["both", count] => {
                (0..count.parse()?).try_for_each(|_: u32| self.recv().and(self.send(peer?)))?;
            }
            ["wait", count] => self.wait(count.parse()?)?,
            ["wait"] => self.wait(self.pending.len())?,
            ["burst", count] => {
                for _ in 0..count.parse::<u32>()? {
                    self.endpoint()?.send(peer?, BURST_TAG, burst_message())?;
                }
            }
            ["drain", count] => (0..count.parse()?).try_for_each(|_: u32| self.drain())?,
            ["ping", count] => (0..count.parse()?).try_for_each(|it| self.trip(peer?, it, true))?,
            ["pong", count] => {
                (0..count.parse()?).try_for_each(|it| self.trip(peer?, it, false))?
            }
            ["device"] => return Ok(self.endpoint()?.device_of(peer?).unwrap_or("none").into()),
            ["idle", millis] => {
                let time = Duration::from_millis(millis.parse()?);
                _ = self.endpoint()?.wait_until(Some(time), |_| false);
            }
            ["forget"] => {
                self.pending.clear();
                (self.sent, self.received) = (0, 0);
            }
            ["leave"] => {
                self.endpoint = None;
                std::process::exit(0);
            }
            ["renumber"] => (self.sent, self.received) = (0, 0),
            ["compute"] => self.computes = true,
            ["close"] => self.endpoint.take().ok_or("no endpoint is open")?.close()?,
            ["pause"] => self.endpoint()?.pause(TIMEOUT)?,
            ["shed"] => _ = self.endpoint()?.restart(|| Err(ErrorKind::Closed.into())),
            ["restart"] => self.endpoint()?.restart(|| Options::new().open_devices())?,
            ["resume"] => self.endpoint()?.resume(),
            ["publish", service] => {
                let address = self.endpoint()?.address();
                self.publication = Some(names()?.publish(service.parse()?, &address)?);
            }
            ["resolve", host, service] => {
                self.meet(names()?.resolve(host, service.parse()?, TIMEOUT)?)?
            }
            ["hoard"] => self.hoard_descriptors()?,
            ["release"] => self.hoard.clear(),
            ["pester", card] => self.pester(&card.parse()?)?,
            _ => return Err(format!("unknown order {order:?}").into()),
        }
        Ok(String::new())
    }

    fn meet(&mut self, address: Address) -> Outcome<()> {
        self.peer = Some(self.endpoint()?.add_peer(&address)?);
        Ok(())
    }

    fn send(&mut self, peer: Peer) -> Outcome<()> {
        let bytes = message(self.sent).to_vec();
        let request = self
            .endpoint()?
            .isend(peer, TAG, bytes)
            .map_err(|failed| failed.error)?;
        self.pending.push_back((request, None));
        self.sent += 1;
        Ok(())
    }

    fn recv(&mut self) -> Outcome<()> {
        let (source, buffer) = (self.peer, vec![0; LENGTHS[self.received % LENGTHS.len()]]);
        let request = self
            .endpoint()?
            .irecv(source, TAG, buffer)
            .map_err(|failed| failed.error)?;
        self.pending.push_back((request, Some(self.received)));
        self.received += 1;
        Ok(())
    }

    /// Receives one message of a burst, from anyone.
    fn drain(&mut self) -> Outcome<()> {
        let (source, mut bytes) = (self.peer, vec![0; burst_message().len()]);
        self.endpoint()?.recv(source, BURST_TAG, &mut bytes[..])?;
        if bytes != burst_message() {
            return Err("a message of a burst is wrong".into());
        }
        Ok(())
    }

    /// One side of a round trip of a short message.
    fn trip(&mut self, peer: Peer, number: u64, leads: bool) -> Outcome<()> {
        let (endpoint, mut heard) = (self.endpoint()?, u64::MAX);
        if leads {
            endpoint.send(peer, TRIP_TAG, &number)?;
        }
        endpoint.recv(peer, TRIP_TAG, &mut heard)?;
        if heard != number {
            return Err(format!("round trip {number} carried {heard}").into());
        }
        if !leads {
            endpoint.send(peer, TRIP_TAG, &number)?;
        }
        Ok(())
    }

    /// Waits for the oldest `count` operations, and checks what they received.
    fn wait(&mut self, count: usize) -> Outcome<()> {
        for _ in 0..count {
            let (request, number) = self.pending.pop_front().ok_or("nothing is pending")?;
            let (status, bytes) = self
                .endpoint()?
                .wait(request)
                .map_err(|failed| failed.error)?;
            self.peer.get_or_insert(status.source);
            if let Some(number) = number
                && (status.len != bytes.len() as u64 || bytes != message(number))
            {
                return Err(format!("message {number} is wrong").into());
            }
        }
        Ok(())
    }

    /// Takes every descriptor that a low limit leaves.
    fn hoard_descriptors(&mut self) -> Outcome<()> {
        let limit = libc::rlimit {
            rlim_cur: 64,
            rlim_max: 64,
        };
        // SAFETY: the limit outlives the call.
        tagwire_os_posix::errno::check(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) })?;
        self.hoard
            .extend(std::iter::from_fn(|| File::open("/dev/null").ok()));
        Ok(())
    }

    /// Sends junk to the ports of `target`, and leaves some connections open and silent.
    fn pester(&mut self, target: &Address) -> Outcome<()> {
        let entry = |kind| target.routes().of(kind).next();
        let host = IpAddr::from(<[u8; 4]>::try_from(
            entry(RouteKind::IP).ok_or("no route")?,
        )?);
        let place = |kind| {
            Some(SocketAddr::new(
                host,
                u16::from_be_bytes(entry(kind)?.try_into().ok()?),
            ))
        };
        let noise = message(2);
        for round in 0..40 {
            // Some of it starts as a greeting does.
            let start = [&b"tagw\x01\x00\x01"[..], b"GET / HTTP/1.1\r\n", b""][round % 3];
            let junk = [start, &noise[round * 99..][..round * round]].concat();
            if let Some(place) = place(RouteKind::UDP) {
                UdpSocket::bind("0.0.0.0:0")?.send_to(&junk, place)?;
            }
            if let Some(place) = place(RouteKind::TCP) {
                // The target may hang up first.
                let _ = TcpStream::connect(place)?.write_all(&junk);
                self.silent.push(TcpStream::connect(place)?);
            }
        }
        Ok(())
    }
}

fn key() -> Outcome<JobKey> {
    Ok(std::env::var("TAGWIRE_JOB_KEY")?.parse()?)
}

fn names() -> Outcome<Names> {
    Ok(Names::new(&Options::new().settings()?, key()?)?)
}

fn main() {
    let (sender, lines) = mpsc::channel();
    std::thread::spawn(move || {
        let _ = std::io::stdin()
            .lines()
            .map_while(Result::ok)
            .try_for_each(|line| sender.send(line));
        // The suite is gone, and we may be in a wait that never ends.
        std::process::exit(0);
    });
    let mut rank = Rank::default();
    loop {
        let line = match (&mut rank.endpoint, rank.computes) {
            (Some(endpoint), false) => match lines.try_recv() {
                Err(TryRecvError::Empty) => {
                    let _ = endpoint.wait_until(Some(Duration::from_millis(2)), |_| false);
                    continue;
                }
                line => line.ok(),
            },
            _ => lines.recv().ok(),
        };
        let Some(line) = line else { return };
        rank.computes = false;
        match line
            .split(';')
            .map(|order| rank.obey(order))
            .collect::<Outcome>()
        {
            Ok(result) => println!("ok {result}"),
            Err(error) => println!("error {error}"),
        }
    }
}
