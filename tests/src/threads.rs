//! Endpoints in the threads of one test, under a deadline.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc;
use std::time::Duration;

use tagwire::{Endpoint, Op, Options, Peer};

const DEADLINE: Duration = Duration::from_secs(120);

/// Options for these devices that keep off the network and ignore the environment.
pub fn loopback(devices: &str) -> Options {
    Options::new()
        .ignore_env()
        .devices(devices)
        .set("TAGWIRE_INTERFACES", "lo")
}

/// Two endpoints with a link between them, each with its handle for the other.
pub fn connected(options: &Options) -> [(Endpoint, Peer); 2] {
    let [mut a, mut b] = [(); 2].map(|()| options.open().unwrap());
    let (to_b, to_a) = (
        a.add_peer(&b.address()).unwrap(),
        b.add_peer(&a.address()).unwrap(),
    );
    let hello = a.isend(to_b, u64::MAX, vec![0u8]).unwrap();
    let heard = b.irecv(to_a, u64::MAX, vec![0u8]).unwrap();
    let start = std::time::Instant::now();
    // A side whose operation has ended may still have to repeat a packet that was lost.
    let take_turns = |a: &mut Endpoint, b: &mut Endpoint| {
        assert!(start.elapsed() < DEADLINE, "the two do not connect");
        _ = (a.progress(), b.progress());
        std::thread::yield_now();
    };
    while !(a.is_done(&hello) && b.is_done(&heard)) {
        take_turns(&mut a, &mut b);
    }
    a.wait(hello).and(b.wait(heard)).unwrap();
    // A first message can run ahead of its link, and of the credit. One that is confirmed cannot.
    let confirmed = Op::send(to_b, u64::MAX, vec![0u8]).delivered();
    let (hello, heard) = (a.start(confirmed), b.irecv(to_a, u64::MAX, vec![0u8]));
    let (hello, heard) = (hello.unwrap(), heard.unwrap());
    while !a.is_done(&hello) {
        take_turns(&mut a, &mut b);
    }
    a.wait(hello).and(b.wait(heard)).unwrap();
    [(a, to_b), (b, to_a)]
}

/// Runs `job`, and fails if it hangs.
pub fn in_time(job: impl FnOnce() + Send + 'static) {
    all_in_time(vec![Box::new(job)]);
}

/// Runs each job in a thread. Fails as soon as one does, whatever the others are stuck in.
pub fn all_in_time(jobs: Vec<Box<dyn FnOnce() + Send>>) {
    let (report, outcomes) = mpsc::channel();
    let count = jobs.len();
    for job in jobs {
        let report = report.clone();
        std::thread::spawn(move || report.send(catch_unwind(AssertUnwindSafe(job))));
    }
    for _ in 0..count {
        let outcome = outcomes.recv_timeout(DEADLINE).expect("the test hangs");
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
    }
}

/// A file of zeros for an ivshmem region, which has no name to leave behind, and a path to it.
#[cfg(target_os = "linux")]
pub fn region_file(len: u64) -> (std::fs::File, String) {
    use std::os::fd::FromRawFd;
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"region".as_ptr(), libc::MFD_CLOEXEC) };
    assert!(descriptor >= 0, "{}", std::io::Error::last_os_error());
    // SAFETY: the descriptor is new.
    let file = unsafe { std::fs::File::from_raw_fd(descriptor) };
    file.set_len(len).unwrap();
    (file, format!("/proc/self/fd/{descriptor}"))
}
