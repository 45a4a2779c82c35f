//! One endpoint, steered by the scenario suite: `scenario-rank [ADAPTER]`.
//!
//! It reads lines of orders divided by `;`, and answers each line with `ok RESULT` or `error WHY`.
//! Between lines it makes progress, unless the last order was `compute`. Transfers use the peer and
//! tag last chosen. The messages of each are numbered, and a receive checks that it got the next.

mod adapter;
mod api;
mod rust;

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::sync::LazyLock;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::{Duration, Instant};
use std::{env, io, iter, process, thread};

use api::{Api, Channel, Ended, Outcome};
use tagwire_os_posix::errno::check;

const LONGEST: usize = 4 << 20;
/// A sender that gets nowhere for this long is being held back.
const STANDSTILL: Duration = Duration::from_millis(500);
const NAP: Duration = Duration::from_millis(5);

fn message(number: usize, len: usize) -> &'static [u8] {
    const STARTS: usize = 65521;
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| tagwire_tests::pattern(LONGEST + STARTS, 0));
    &BYTES[number % STARTS..][..len]
}

/// What has passed on one channel.
struct Stream<A: Api> {
    sent: usize,
    received: usize,
    /// Each comes with its message.
    pending: VecDeque<(A::Request, &'static [u8])>,
}

impl<A: Api> Stream<A> {
    fn new() -> Self {
        Self {
            sent: 0,
            received: 0,
            pending: VecDeque::new(),
        }
    }

    fn transfer(&mut self, api: &mut A, channel: Channel, verb: &str, len: usize) -> Outcome {
        let count = match verb {
            "send" | "isend" => &mut self.sent,
            _ => &mut self.received,
        };
        let bytes = message(*count, len);
        *count += 1;
        match verb {
            "send" => api.send(channel, bytes)?,
            "isend" => self.pending.push_back((api.isend(channel, bytes)?, bytes)),
            _ => self
                .pending
                .push_back((api.irecv(channel, len + 1)?, bytes)),
        }
        match verb {
            "recv" => self.wait(api).map(drop),
            _ => Ok(()),
        }
    }

    /// Sends for as long as sends complete, up to `most` of them, and returns how many did.
    fn fill(&mut self, api: &mut A, channel: Channel, most: usize, len: usize) -> Outcome<usize> {
        let (first, mut last_sent) = (self.sent, Instant::now());
        while self.sent < first + most && last_sent.elapsed() < STANDSTILL {
            if api.offer(channel, message(self.sent, len))? {
                (self.sent, last_sent) = (self.sent + 1, Instant::now());
            } else {
                api.serve(NAP);
            }
        }
        Ok(self.sent - first)
    }

    /// Waits for all that is pending, up to the first failure. Returns how many were cancelled.
    fn wait(&mut self, api: &mut A) -> Outcome<usize> {
        let mut cancelled = 0;
        while let Some((request, expected)) = self.pending.pop_front() {
            match api.wait(request)? {
                Ended::Received(bytes) => assert!(bytes == expected, "a message is wrong"),
                Ended::Sent => {}
                Ended::Cancelled => cancelled += 1,
            }
        }
        Ok(cancelled)
    }
}

struct Rank<A: Api> {
    api: Option<A>,
    channel: Channel,
    streams: HashMap<Channel, Stream<A>>,
    computes: bool,
    hoard: Vec<File>,
}

impl<A: Api> Rank<A> {
    fn obey(&mut self, order: &str) -> Outcome<String> {
        let api = self.api.as_mut().ok_or("the endpoint is closed")?;
        let channel = self.channel;
        let stream = self.streams.entry(channel).or_insert_with(Stream::new);
        match order.split_whitespace().collect::<Vec<_>>()[..] {
            ["address"] => return Ok(api.address()),
            ["add", address] => api.add_peer(address)?,
            ["peer", number] => self.channel.peer = number.parse()?,
            ["tag", tag] => self.channel.tag = tag.parse()?,
            ["prepare"] => api.prepare(channel.peer)?,
            [verb @ ("send" | "isend" | "recv" | "irecv"), count, len] => {
                let (count, len): (usize, _) = (count.parse()?, len.parse()?);
                (0..count).try_for_each(|_| stream.transfer(api, channel, verb, len))?;
            }
            ["fill", most, len] => {
                let sent = stream.fill(api, channel, most.parse()?, len.parse()?)?;
                return Ok(sent.to_string());
            }
            ["unfinished"] => {
                let unfinished = stream.pending.iter().filter(|it| !api.is_done(&it.0));
                return Ok(unfinished.count().to_string());
            }
            ["wait"] => assert_eq!(stream.wait(api)?, 0, "something was cancelled"),
            ["cancel"] => {
                stream.pending.iter().for_each(|it| api.cancel(&it.0));
                return Ok(stream.wait(api)?.to_string());
            }
            ["probe"] => return Ok(api.probe(channel)?.to_string()),
            ["serve", millis] => api.serve(Duration::from_millis(millis.parse()?)),
            ["compute"] => self.computes = true,
            ["close"] => self.api.take().map_or(Ok(()), A::close)?,
            ["tick"] => interrupt_this_thread()?,
            ["hoard"] => self.hoard = all_descriptors()?,
            ["release"] => self.hoard.clear(),
            _ => panic!("unknown order {order:?}"),
        }
        Ok(String::new())
    }

    fn next_line(&mut self, lines: &Receiver<String>) -> Option<String> {
        let api = self.api.as_mut()?;
        if std::mem::take(&mut self.computes) {
            return lines.recv().ok();
        }
        loop {
            match lines.try_recv() {
                Err(TryRecvError::Empty) => api.serve(NAP),
                line => return line.ok(),
            }
        }
    }
}

/// Sends the calling thread a signal every 10 ms, as a profiler does.
fn interrupt_this_thread() -> Outcome {
    extern "C" fn ignore(_: libc::c_int) {}
    // SAFETY: the handler does nothing.
    let target = unsafe {
        libc::signal(libc::SIGUSR1, ignore as *const () as libc::sighandler_t);
        libc::pthread_self() as usize
    };
    thread::Builder::new().spawn(move || {
        // SAFETY: the target is the main thread, which lasts as long as the process.
        while unsafe { libc::pthread_kill(target as libc::pthread_t, libc::SIGUSR1) } == 0 {
            thread::sleep(Duration::from_millis(10));
        }
    })?;
    Ok(())
}

/// Takes every descriptor that a low limit leaves.
fn all_descriptors() -> Outcome<Vec<File>> {
    let limit = libc::rlimit {
        rlim_cur: 64,
        rlim_max: 64,
    };
    // SAFETY: the limit outlives the call.
    check(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) })?;
    Ok(iter::from_fn(|| File::open("/dev/null").ok()).collect())
}

/// Returns once the endpoint is closed.
fn run<A: Api>(api: A) {
    let (sender, lines) = mpsc::channel();
    thread::spawn(move || {
        let mut input = io::stdin().lines().map_while(Result::ok);
        let _ = input.try_for_each(|line| sender.send(line));
        // The suite is gone, and we may be in a wait that never ends.
        process::exit(1);
    });
    let mut rank = Rank {
        api: Some(api),
        channel: Channel::default(),
        streams: HashMap::new(),
        computes: false,
        hoard: Vec::new(),
    };
    message(0, 0);
    while let Some(line) = rank.next_line(&lines) {
        let results = line.split(';').map(|order| rank.obey(order));
        match results.collect::<Outcome<String>>() {
            Ok(result) => println!("ok {result}"),
            Err(error) => println!("error {}", error.to_string().replace('\n', " ")),
        }
    }
}

fn main() -> Outcome {
    match env::args().nth(1) {
        Some(path) => run(adapter::Adapter::open(&path)?),
        None => run(rust::Rust::open()?),
    }
    Ok(())
}
