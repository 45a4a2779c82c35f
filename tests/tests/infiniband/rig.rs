//! Endpoints that one thread drives, and what their cards and their log have seen.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_long};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use log::{Level, Log, Metadata, Record};
use tagwire::{Endpoint, Op, Options, Peer, Result};
use tagwire_tests::threads::loopback;

pub const DEADLINE: Duration = Duration::from_secs(120);

thread_local! {
    static LINES: RefCell<Vec<(Level, String)>> = const { RefCell::new(Vec::new()) };
}

struct Keeper;

impl Log for Keeper {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        LINES.with_borrow_mut(|lines| lines.push((record.level(), record.args().to_string())));
    }

    fn flush(&self) {}
}

/// Options for these devices, whose log is kept.
pub fn options(devices: &str) -> Options {
    _ = log::set_logger(&Keeper);
    log::set_max_level(log::LevelFilter::Debug);
    loopback(devices)
}

fn take_lines(is_wanted: impl Fn(Level, &str) -> bool) -> Vec<String> {
    LINES.with_borrow_mut(|all| {
        (all.extract_if(.., |it| is_wanted(it.0, &it.1))
            .map(|it| it.1))
        .collect()
    })
}

/// This thread's warnings since the last call.
pub fn warnings() -> Vec<String> {
    take_lines(|level, _| level <= Level::Warn)
}

/// How often this thread has registered memory since the last call.
pub fn registrations() -> usize {
    take_lines(|_, line| line.starts_with("verbs registered")).len()
}

pub fn is_stand_in() -> bool {
    env::var_os("STAND_IN_CARDS").is_some()
}

/// One of the stand-in's counts for a card.
pub fn count(card: &str, what: &str) -> c_long {
    let [card, what] = [card, what].map(|text| CString::new(text).unwrap());
    // SAFETY: the stand-in has this function, and the product keeps the library loaded.
    unsafe {
        let library = libloading::Library::new("libibverbs.so.1").unwrap();
        let count =
            library.get::<extern "C" fn(*const c_char, *const c_char) -> c_long>(b"stand_in_count");
        count.unwrap()(card.as_ptr(), what.as_ptr())
    }
}

/// The bytes that the machine's second card has moved, or on Soft-RoCE a bound on them.
pub fn second_card_bytes() -> c_long {
    if is_stand_in() {
        return count("mlx5_1", "bytes");
    }
    let packets = fs::read_to_string("/sys/class/infiniband/rxe1/ports/1/hw_counters/sent_pkts");
    packets.unwrap().trim().parse::<c_long>().unwrap() * 4096
}

/// Runs `test` on each of these machines, in a process that runs only the calling test.
pub fn on_stand_in<T>(machines: &[(&str, T)], test: impl Fn(&T)) {
    if let Ok(place) = env::var("STAND_IN_MACHINE") {
        return test(&machines[place.parse::<usize>().unwrap()].1);
    }
    let spawn = |(place, (cards, _)): (usize, &(&str, T))| {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/stand-in-verbs/run"));
        command
            .args(["timeout", "300"])
            .arg(env::current_exe().unwrap());
        command.args(["--ignored", "--exact", thread::current().name().unwrap()]);
        command
            .env("STAND_IN_CARDS", cards)
            .env("STAND_IN_MACHINE", place.to_string());
        command.output().unwrap()
    };
    for (output, (cards, _)) in machines.iter().enumerate().map(spawn).zip(machines) {
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(
            output.status.success() && text.contains("1 passed"),
            "on {cards}: {text}"
        );
    }
}

/// Polls until `is_done`, under the deadline.
pub fn until(mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + DEADLINE;
    while !is_done() {
        assert!(Instant::now() < deadline, "the test hangs");
        thread::yield_now();
    }
}

/// One side of a link.
pub struct Side {
    pub endpoint: Endpoint,
    pub peer: Peer,
}

impl Side {
    /// Makes the two know each other. `self` is the one that dials.
    pub fn meet(&mut self, other: &mut Self) {
        self.peer = self.endpoint.add_peer(&other.endpoint.address()).unwrap();
        other.peer = other.endpoint.add_peer(&self.endpoint.address()).unwrap();
    }

    pub fn open(options: &Options) -> Self {
        let (endpoint, peer) = (options.open().unwrap(), Peer::from_index(0));
        Self { endpoint, peer }
    }

    /// Runs an operation while the `other` side makes progress, or with `None` only computes.
    pub fn run<B: Send + 'static>(
        &mut self,
        mut other: Option<&mut Self>,
        op: impl FnOnce(Peer) -> Op<B>,
    ) -> Result<B> {
        let request = self.endpoint.start(op(self.peer)).map_err(|it| it.error)?;
        until(|| {
            other.iter_mut().for_each(|it| _ = it.endpoint.progress());
            self.endpoint.test(&request)
        });
        Ok(self.endpoint.wait(request).map_err(|it| it.error)?.1)
    }

    /// Sends one buffer into another, and hands both back.
    pub fn pass<S, T>(&mut self, to: &mut Self, source: S, target: T) -> (S, T)
    where
        S: tagwire::Source + Send + 'static,
        T: tagwire::Target + Send + 'static,
    {
        let receive = to
            .endpoint
            .irecv(None, 1, target)
            .map_err(|it| it.error)
            .unwrap();
        let source = self
            .run(Some(to), |peer| Op::send(peer, 1, source).delivered())
            .unwrap();
        until(|| to.endpoint.test(&receive));
        (
            source,
            to.endpoint.wait(receive).map_err(|it| it.error).unwrap().1,
        )
    }

    /// Checks that short and long messages arrive, and returns the device that carried them.
    pub fn exercise(&mut self, to: &mut Self) -> &'static str {
        for len in [8, 1000, 100_000, 3 << 20] {
            let (sent, received) = self.pass(to, tagwire_tests::pattern(len, 3), vec![0u8; len]);
            assert!(sent == received);
        }
        self.endpoint.device_of(self.peer).unwrap()
    }
}

/// Two sides that have yet to connect.
pub fn strangers(first: &Options, second: &Options) -> (Side, Side) {
    let (mut a, mut b) = (Side::open(first), Side::open(second));
    a.meet(&mut b);
    (a, b)
}

/// Two sides with a link on `verbs`.
pub fn linked(options: &Options) -> (Side, Side) {
    let (mut a, mut b) = strangers(options, options);
    a.pass(&mut b, vec![1u8], vec![0u8]);
    assert_eq!(a.endpoint.device_of(a.peer), Some("verbs"));
    registrations();
    (a, b)
}

/// No one else makes progress for a close to wait on.
pub fn end(sides: impl IntoIterator<Item = Side>) {
    sides.into_iter().for_each(|side| side.endpoint.abort());
}
