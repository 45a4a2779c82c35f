//! Fails each call of an endpoint's whole life in turn.

use tagwire::Result;
use tagwire_tests::illumos::{Fault, HOST, PREFIX};
use tagwire_tests::threads::in_time;

use crate::host::{Host, talk};

/// How often this is called depends on the timing.
const POLL: &str = "ioctl 0xda91204";
/// So does this, if the link is still up.
const FREE_PAIR: &str = "ioctl 0xda91302";
const SHORT_OF_RESOURCES: i32 = 5;

/// Opens an endpoint, has it call or be called, and closes it.
fn live(host: &Host, calls: bool) -> Result<()> {
    let (mut ours, other) = (host.endpoint()?, Host::new("hermon"));
    let mut theirs = other.endpoint().unwrap();
    let outcome = match calls {
        true => talk(&mut ours, &mut theirs),
        false => talk(&mut theirs, &mut ours),
    };
    ours.abort();
    theirs.abort();
    other.assert_holds_nothing();
    outcome.map(drop)
}

/// Returns the calls whose failure spoilt the life.
fn fail_each(make: fn() -> Host, calls: bool, fault: Fault) -> Vec<String> {
    let healthy = make();
    live(&healthy, calls).unwrap();
    let (made, mut fatal) = (healthy.calls.kernel().calls.clone(), Vec::new());
    for (call, count) in made {
        let varies = [POLL, FREE_PAIR].contains(&call.as_str());
        for earlier in 0..if varies { 1 } else { count } {
            println!("{fault:?} in {call} after {earlier} like it");
            let host = make();
            host.calls.kernel().fault = Some((call.clone(), earlier, fault));
            if let Err(error) = live(&host, calls) {
                println!("  {error}");
                fatal.push(call.clone());
            }
            assert_eq!(host.calls.kernel().fault, None, "it was never reached");
            host.assert_holds_nothing();
        }
    }
    fatal.dedup();
    fatal
}

fn narrow_hermon() -> Host {
    Host::with(|it| {
        it.process.is_narrow = true;
        it.addresses = vec!["2001:db8::7".parse().unwrap()];
    })
}

fn listed_arbel() -> Host {
    let host = Host::new("arbel");
    let mut kernel = host.calls.kernel();
    let machine = &mut kernel.machine;
    machine.partitions.clear();
    machine.ibhosts = Some(format!("{HOST}-ib1 {PREFIX:x} {:x}", machine.port_guid));
    drop(kernel);
    host
}

#[track_caller]
fn assert_fatal(fatal: &[String], expected: &[&str], survived: &[&str]) {
    let is_fatal = |call: &&str| fatal.iter().any(|it| it == call);
    assert!(
        expected.iter().all(is_fatal) && !survived.iter().any(is_fatal),
        "{fatal:?}"
    );
}

#[test]
fn a_caller_leaks_nothing_whichever_call_fails() {
    in_time(|| {
        let fatal = fail_each(narrow_hermon, true, Fault::Errno(libc::ENOMEM));
        let expected = [
            "dladm_open",
            "socket",
            "mmap 0x11",
            "mmap 0x44",
            "ioctl 0xda91303",
        ];
        assert_fatal(&fatal, &expected, &["fcntl", "mmap 0x12", POLL, FREE_PAIR]);
    });
}

#[test]
fn a_callee_leaks_nothing_whichever_call_fails() {
    in_time(|| {
        let fatal = fail_each(listed_arbel, false, Fault::Errno(libc::ENOMEM));
        let expected = [
            "read ibhosts",
            "gethostname",
            "mmap 0x77",
            "ioctl 0xda91901",
        ];
        assert_fatal(&fatal, &expected, &[POLL, FREE_PAIR]);
    });
}

#[test]
fn a_status_is_a_failure_too() {
    in_time(|| {
        for (calls, request) in [(true, "ioctl 0xda91303"), (false, "ioctl 0xda91901")] {
            let fatal = fail_each(
                || Host::new("tavor"),
                calls,
                Fault::Status(SHORT_OF_RESOURCES),
            );
            assert_fatal(&fatal, &["ioctl 0xda91f01", request], &[POLL, FREE_PAIR]);
        }
    });
}

#[test]
fn a_signal_fails_no_call_to_a_driver() {
    in_time(|| {
        let fatal = fail_each(narrow_hermon, true, Fault::Errno(libc::EINTR));
        // These are libraries, or calls that never sleep.
        assert_eq!(
            fatal,
            ["dladm_open", "dladm_part_info", "getifaddrs", "socket"]
        );
    });
}

#[test]
fn an_error_names_the_step_and_the_cause() {
    for (call, fault, words) in [
        (
            "open /dev/daplt",
            Fault::Errno(libc::EACCES),
            "cannot open /dev/daplt: Permission denied",
        ),
        ("socket", Fault::Errno(libc::EMFILE), "ulimit -n"),
        (
            "mmap 0x11",
            Fault::Errno(libc::EINVAL),
            "cannot map the card's doorbell page",
        ),
        (
            "ioctl 0xda91401",
            Fault::Status(100),
            "no more memory may be locked (status 100)",
        ),
    ] {
        let host = Host::new("hermon");
        host.calls.kernel().fault = Some((call.into(), 0, fault));
        host.assert_refuses(words);
    }
}
