//! Tests of the hosting layer, on real engines and threads.

#![allow(unsafe_code)]

use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::thread::{self};
use std::time::{Duration, Instant};

use super::lock::STREAK;
use super::*;
use crate::raw::{Engine, Inject, readable};
use crate::settings::Settings;
use crate::{Filter, Options, Peer};

const LONG: Duration = Duration::from_secs(60);

struct Count(u64);

impl Driven for Count {
    fn engine(&mut self) -> Option<&mut Engine> {
        None
    }
}

fn until(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < LONG, "it never happened");
        thread::sleep(Duration::from_micros(200));
    }
}

/// Two engines with an open link, and what the first calls the second.
fn pair() -> (Arc<Hosted<Engine>>, Arc<Hosted<Engine>>, Peer) {
    let open = || Options::new().ignore_env().devices("shm").open_engine();
    let (mut a, mut b) = (open().unwrap(), open().unwrap());
    let to_b = a.add_peer(b.address()).unwrap();
    until(|| {
        a.progress();
        b.progress();
        a.inject(to_b, 0.into(), &[]) == Ok(Inject::Sent)
    });
    (Arc::new(Hosted::new(a)), Arc::new(Hosted::new(b)), to_b)
}

fn send(from: &Hosted<Engine>, to: Peer, tag: u64) {
    until(|| {
        let mut engine = from.lock();
        engine.progress();
        engine.inject(to, tag.into(), &[]) == Ok(Inject::Sent)
    });
}

fn has(engine: &mut Engine, tag: u64) -> bool {
    engine.probe(None, Filter::from(tag)).unwrap().is_some()
}

#[test]
fn no_update_is_lost_as_the_bias_comes_and_goes() {
    const VISITS: u64 = 50;
    let has_fence = tagwire_os_posix::thread::fence_all();
    let host = Hosted::new(Count(0));
    let add = |mut count: Guard<'_, Count>| count.0 = black_box(count.0) + 1;
    let mut turns = 0;
    thread::scope(|scope| {
        let visitor = scope.spawn(|| {
            for visit in 0..VISITS {
                until(|| host.lock.is_biased() == has_fence);
                let tried = (visit % 2 == 0).then(|| host.try_lock()).flatten();
                add(tried.unwrap_or_else(|| host.lock()));
            }
        });
        while !visitor.is_finished() {
            let add_quickly = |count: &mut Count| {
                count.0 = black_box(count.0) + 1;
                Some(())
            };
            // SAFETY: this thread holds no guard.
            if turns % 2 == 0 || unsafe { host.if_uncontended(add_quickly) }.is_none() {
                add(host.lock());
            }
            turns += 1;
        }
    });
    assert_eq!(host.into_inner().0, turns + VISITS);
}

#[test]
fn a_held_lock_is_not_given_twice() {
    // SAFETY: only this thread uses it.
    for host in [Hosted::new(Count(0)), unsafe {
        Hosted::without_lock(Count(0))
    }] {
        for _ in 0..=STREAK + 1 {
            let _held = host.lock();
            assert!(host.try_lock().is_none());
        }
    }
}

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
#[test]
fn a_thread_that_is_refused_the_fence_still_gets_the_lock() {
    let host = Hosted::new(Count(0));
    let own = || (0..=STREAK).for_each(|_| host.lock().0 += 1);
    own();
    let rule = |code: u32, jf, k: u32| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut rules = [
        rule(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        rule(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_membarrier as _),
        rule(
            libc::BPF_RET,
            0,
            libc::SECCOMP_RET_ERRNO | libc::EPERM as u32,
        ),
        rule(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    thread::scope(|scope| {
        scope.spawn(|| {
            let program = libc::sock_fprog {
                len: rules.len() as u16,
                filter: rules.as_mut_ptr(),
            };
            // SAFETY: `program` outlives the calls, which bind this thread alone.
            unsafe {
                assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
                let mode = libc::SECCOMP_MODE_FILTER;
                assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, mode, &program), 0);
            }
            assert!(!tagwire_os_posix::thread::fence_all());
            assert_eq!(host.lock().0, u64::from(STREAK) + 1);
        });
    });
    own();
    assert!(!host.lock.is_biased());
}

#[test]
fn signals_neither_lengthen_a_wait_nor_end_it_unasked() {
    extern "C" fn ignore(_: i32) {}
    // SAFETY: the handler does nothing.
    unsafe { libc::signal(libc::SIGURG, ignore as extern "C" fn(i32) as usize) };
    let (_, host, _) = pair();
    let waiter = thread::spawn(move || {
        let (span, wakeup, start) = (Duration::from_millis(50), Wakeup::new(), Instant::now());
        let hosts = [host];
        let timed = Wait::new(&wakeup, Some(span)).until(&hosts, |_| false);
        assert_eq!(readable([-1], Some(span)).unwrap(), [false]);
        assert!(start.elapsed() >= 2 * span);
        let mut asked = Wait::new(&wakeup, None).interruptible();
        [timed, asked.until(&hosts, |_| false)]
    });
    until(|| {
        let thread = std::os::unix::thread::JoinHandleExt::as_pthread_t(&waiter);
        // SAFETY: the thread has not been joined.
        unsafe { libc::pthread_kill(thread as _, libc::SIGURG) };
        waiter.is_finished()
    });
    assert_eq!(
        waiter.join().unwrap(),
        [Waited::TimedOut, Waited::Interrupted]
    );
}

#[test]
fn a_wait_on_several_engines_hears_each_and_its_wakeup() {
    let ((a, b, to_b), (c, d, to_d), wakeup) = (pair(), pair(), Wakeup::new());
    let (hosts, heard) = ([b, d], AtomicU32::new(0));
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut wait = Wait::new(&wakeup, Some(LONG));
            for tag in [1, 2] {
                assert_eq!(wait.until(&hosts, |it| has(it, tag)), Waited::Ready);
                heard.fetch_add(1, SeqCst);
            }
            assert_eq!(wait.until(&hosts, |_| false), Waited::Woken);
        });
        for (from, to, tag) in [(&a, to_b, 1), (&c, to_d, 2)] {
            thread::sleep(Duration::from_millis(20));
            send(from, to, tag);
            until(|| u64::from(heard.load(SeqCst)) == tag);
        }
        wakeup.wake();
    });
}

#[test]
fn traffic_leaves_asleep_the_waiters_that_it_does_not_concern() {
    const WAITERS: usize = 16;
    let ((a, b, to_b), wakeup) = (pair(), Wakeup::new());
    let (hosts, has_run) = ([b], [const { AtomicBool::new(false) }; WAITERS]);
    let count_runners = || has_run.iter().filter(|it| it.swap(false, SeqCst)).count();
    thread::scope(|scope| {
        for (tag, has_run) in (100..).zip(&has_run) {
            let (hosts, wakeup) = (&hosts, &wakeup);
            scope.spawn(move || {
                let me = thread::current().id();
                let waited = Wait::new(wakeup, Some(LONG)).until(hosts, |engine| {
                    has_run.fetch_or(thread::current().id() == me, SeqCst);
                    has(engine, tag)
                });
                assert_eq!(waited, Waited::Ready);
            });
        }
        // A waiter that was slow to settle may spoil a round, but waking them all spoils each.
        until(|| {
            count_runners();
            for _ in 0..20 {
                send(&a, to_b, 1);
                hosts[0].lock().progress();
                thread::sleep(Duration::from_millis(1));
            }
            hosts[0].lock().parts().1.len() == WAITERS && count_runners() <= 1
        });
        (100..).take(WAITERS).for_each(|tag| send(&a, to_b, tag));
    });
}

#[cfg(target_os = "linux")]
#[test]
fn two_alarms_on_one_engine_stay_silent_until_it_has_news() {
    let (a, b, to_b) = pair();
    let (hosts, alarms) = ([b], [Alarm::new().unwrap(), Alarm::new().unwrap()]);
    let rings = |timeout| {
        alarms
            .each_ref()
            .map(|it| readable([it.descriptor()], Some(timeout)).unwrap()[0])
    };
    let arm = |alarm: &Alarm| alarm.arm(&hosts, |engine| has(engine, 1)).unwrap();
    until(|| alarms.iter().all(arm) && rings(Duration::ZERO) == [false; 2]);
    send(&a, to_b, 1);
    assert_eq!(rings(LONG), [true; 2]);
    assert!(!arm(&alarms[0]));
}

/// A tick of these devices delivers, and the first progress after an arming is one.
#[test]
fn what_a_tick_delivers_counts_as_work() {
    for device in ["tcp", "udp"] {
        let options = Options::new()
            .ignore_env()
            .devices(device)
            .set("INTERFACES", "lo");
        let [mut a, mut b] = [(); 2].map(|()| options.open_engine().unwrap());
        let to_b = a.add_peer(b.address()).unwrap();
        for tag in 1..20 {
            until(|| {
                a.progress();
                b.progress();
                a.inject(to_b, tag.into(), &[]) == Ok(Inject::Sent)
            });
            until(|| {
                a.progress();
                b.arm();
                let (worked, is_here) = (b.progress(), has(&mut b, tag));
                assert!(worked || !is_here, "{device}");
                is_here
            });
        }
    }
}

#[test]
fn the_progress_thread_runs_an_engine_until_it_is_removed() {
    let (a, b, to_b) = pair();
    let progress = Progress::start(ProgressThread::default()).unwrap();
    progress.add(b.clone()).unwrap();
    for tag in 1..4 {
        send(&a, to_b, tag);
        until(|| has(&mut b.lock(), tag));
    }
    progress.remove(&b);
    assert_eq!(Arc::strong_count(&b), 1);
}

#[test]
fn cpus_are_read_as_people_type_them() {
    let read = |text| {
        let mut settings = Settings::default();
        settings.set("TAGWIRE_PROGRESS_CPUS", text);
        ProgressThread::from_settings(&settings).map(|how| format!("{how:?}"))
    };
    assert!(read(" 0, 4 - 6,\r\n").unwrap().contains("[0, 4, 5, 6]"));
    for bad in ["3-1", "-1", "one", "0-99999999"] {
        let complaint = read(bad).unwrap_err().to_string();
        assert!(complaint.contains("TAGWIRE_PROGRESS_CPUS"), "{complaint}");
    }
}
