//! Safe code that once reached freed memory, or hung.

use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::process::Command;
use std::sync::Mutex;
use std::task::{Context, Waker};

use tagwire::zerocopy::{FromBytes, IntoBytes};
use tagwire::{Endpoint, Op, Request, SharedEndpoint};
use tagwire_tests::threads::{connected, in_time, loopback};

const CALL: &str = "SOUNDNESS_CALL";

struct PanickingLogger;

impl log::Log for PanickingLogger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, _: &log::Record<'_>) {
        panic!("the log is closed");
    }

    fn flush(&self) {}
}

/// Posts a borrowed buffer while the engine has something to log, and looks at it afterwards.
fn post_under_a_panicking_logger(call: &str) {
    let none = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: `none` outlives the call.
    unsafe { libc::setrlimit(libc::RLIMIT_CORE, &none) };
    let [mut endpoint, far] = [(); 2].map(|()| loopback("self").open().unwrap());
    let unreachable = endpoint.add_peer(&far.address()).unwrap();
    let me = endpoint.add_peer(&endpoint.address()).unwrap();
    log::set_logger(&PanickingLogger).unwrap();
    // This leaves the connection to be tried, and its failure to be logged, by the next call.
    let _ = endpoint.probe(unreachable, 1);
    log::set_max_level(log::LevelFilter::Debug);
    let mut buffer = 0u64;
    let unwound = catch_unwind(AssertUnwindSafe(|| match call {
        "recv" => endpoint.recv(me, 1, &mut buffer).map(drop),
        _ => endpoint.scope(|scope| scope.recv(me, 1, &mut buffer).map(drop)),
    }));
    log::set_max_level(log::LevelFilter::Off);
    assert!(unwound.is_err(), "nothing was logged");
    endpoint.send(me, 1, &7u64).unwrap();
    (0..10).for_each(|_| _ = endpoint.progress());
    assert_eq!(std::hint::black_box(&mut buffer), &0, "it is still posted");
}

#[test]
fn a_panicking_logger_leaves_no_borrowed_buffer_posted() {
    if let Ok(call) = std::env::var(CALL) {
        return in_time(move || post_under_a_panicking_logger(&call));
    }
    for call in ["recv", "scope"] {
        let child = Command::new(std::env::current_exe().unwrap())
            .args(["a_panicking_logger_leaves_no_borrowed", "--nocapture"])
            .env(CALL, call)
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&child.stderr);
        let aborted = child.status.signal() == Some(libc::SIGABRT)
            && said.contains("while the engine held a borrowed buffer");
        assert!(said.contains("the log is closed"), "{call}: {said}");
        assert!(aborted || child.status.success(), "{call}: {said}");
    }
}

#[test]
fn a_swapped_endpoint_keeps_tasks_out_of_its_queues() {
    in_time(|| {
        let same_id = loopback("self").choose_id(|_, _| 7);
        let shared = SharedEndpoint::new(same_id.open().unwrap()).unwrap();
        let mut other = same_id.open().unwrap();
        let me = other.add_peer(&other.address()).unwrap();
        let mut queue = other.queue::<Vec<u8>>().unwrap();
        shared.with(|endpoint| std::mem::swap(endpoint, &mut other));

        let mut awaited = shared.recv(None, 1, vec![0u8]);
        let submit = |it: &mut Endpoint| it.submit(&mut queue, 0, Op::recv(None, 2, vec![0u8]));
        shared.with(submit).unwrap();
        let mut task = Context::from_waker(Waker::noop());
        assert!(Pin::new(&mut awaited).poll(&mut task).is_pending());
        shared.send(me, 1, vec![1u8]).wait().unwrap();
        assert_eq!(awaited.wait().unwrap().1, [1]);
        assert!(
            shared
                .with(|it| it.next_entry(&mut queue))
                .unwrap()
                .is_none()
        );

        shared.send(me, 2, vec![2u8]).wait().unwrap();
        let mut entry = None;
        let has_entry = |it: &mut Endpoint| {
            entry = it.next_entry(&mut queue).unwrap();
            entry.is_some()
        };
        shared.wait_until(None, has_entry).unwrap();
        assert_eq!(entry.unwrap().buffer, [2]);
    });
}

#[test]
fn an_abandoned_buffer_may_drop_another_request() {
    static HELD: Mutex<Option<Request<Vec<u8>>>> = Mutex::new(None);

    #[derive(FromBytes, IntoBytes)]
    #[repr(transparent)]
    struct DropsHeld(u8);

    impl Drop for DropsHeld {
        fn drop(&mut self) {
            HELD.lock().unwrap().take();
        }
    }

    in_time(|| {
        let mut endpoint = loopback("self").open().unwrap();
        let me = endpoint.add_peer(&endpoint.address()).unwrap();
        *HELD.lock().unwrap() = endpoint.irecv(None, 2, vec![0u8]).ok();
        drop(endpoint.irecv(None, 1, Box::new(DropsHeld(0))).unwrap());
        endpoint.progress();
        assert!(HELD.lock().unwrap().is_none());
        endpoint.progress();
        endpoint.send(me, 2, &5u8).unwrap();
        let mut value = 0u8;
        endpoint.recv(me, 2, &mut value).unwrap();
        assert_eq!(value, 5);
    });
}

#[test]
fn a_panic_ends_its_batch() {
    in_time(|| {
        let [(mut a, to_b), (mut b, _)] = connected(&loopback("tcp"));
        let mut inside = None;
        let unwound = catch_unwind(AssertUnwindSafe(|| {
            a.batch(|a| {
                inside = a.isend(to_b, 1, vec![1u8]).ok();
                std::panic::resume_unwind(Box::new(()))
            })
        }));
        assert!(unwound.is_err());
        // Neither send gets any progress from its sender.
        b.recv(None, 1, &mut 0u8).unwrap();
        let _after = a.isend(to_b, 2, vec![2u8]).unwrap();
        b.recv(None, 2, &mut 0u8).unwrap();
    });
}
