//! Two endpoints on a made-up machine whose heap holds one more allocation in each trial.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::mem::MaybeUninit;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use tagwire_bare::{Endpoint, ErrorKind, Machine, Op, Options, RegionOptions, Remote, Result};

thread_local! {
    /// How many more allocations fit.
    static LEFT: Cell<usize> = const { Cell::new(usize::MAX) };
    static REFUSED: Cell<bool> = const { Cell::new(false) };
}

struct Failing;

#[global_allocator]
static ALLOCATOR: Failing = Failing;

// SAFETY: it is the system's allocator, or fails.
unsafe impl GlobalAlloc for Failing {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if LEFT.get() == 0 && !std::thread::panicking() {
            REFUSED.set(true);
            return std::ptr::null_mut();
        }
        LEFT.set(LEFT.get().saturating_sub(1));
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    /// What is freed can be had again, as on a real heap.
    unsafe fn dealloc(&self, place: *mut u8, layout: Layout) {
        LEFT.set(LEFT.get().saturating_add(1));
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(place, layout) }
    }
}

#[repr(align(4096))]
struct Page(#[expect(dead_code, reason = "endpoints reach it by address")] [u8; 4096]);

fn start_machine() {
    static BOOT: LazyLock<Instant> = LazyLock::new(Instant::now);
    let machine = |seed| Machine {
        memory: vec![MaybeUninit::uninit(); 1 << 20].leak(),
        now: || BOOT.elapsed().as_nanos() as u64,
        seed,
        to_physical: |_| 0,
        map: |_, _| std::ptr::null_mut(),
        relax: std::thread::yield_now,
    };
    assert!(
        Options::new()
            .open()
            .is_err_and(|error| error.to_string().contains("not been started"))
    );
    // SAFETY: there are no cards.
    let outcomes = [[0; 16], [1; 16], [1; 16]].map(|seed| unsafe { machine(seed).start() }.is_ok());
    assert_eq!(outcomes, [false, true, false]);
}

fn open(region: &mut [Page], ends: &mut [Option<Endpoint>; 2]) -> Result<()> {
    for end in ends.iter_mut().filter(|end| end.is_none()) {
        let options = Options::new().command_line("quiet TAGWIRE_IVSHMEM_SEATS=2");
        // SAFETY: the region outlives the endpoints.
        let options = unsafe { options.ivshmem(region.as_mut_ptr().cast(), size_of_val(region)) };
        *end = Some(options.set("close_timeout", "10ms").open()?);
    }
    Ok(())
}

/// Makes something of the test's own, which cannot be refused.
fn spare<T>(make: impl FnOnce() -> T) -> T {
    let left = LEFT.replace(usize::MAX);
    let made = make();
    LEFT.set(left);
    made
}

/// Makes progress on both until `done`. Once memory has run out, it may never be.
fn until(
    ends: [&mut Endpoint; 2],
    mut done: impl FnMut(&Endpoint, &Endpoint) -> bool,
) -> Result<()> {
    let ([one, other], start) = (ends, Instant::now());
    while !done(one, other) {
        let patience = Duration::from_millis(if LEFT.get() < 1000 && REFUSED.get() {
            20
        } else {
            60_000
        });
        if start.elapsed() > patience {
            return Err(ErrorKind::TimedOut.into());
        }
        one.progress();
        other.progress();
    }
    Ok(())
}

fn talk(one: &mut Endpoint, other: &mut Endpoint, tag: u64) -> Result<()> {
    let peer = one.add_peer(&other.address())?;
    for len in [8, 3000, 70_000] {
        let sent = one.isend(peer, tag, spare(|| vec![len as u8; len]))?;
        // It arrives before its receive.
        until([one, other], |one, _| len > 3000 || one.is_done(&sent))?;
        other.progress();
        let heard = other.irecv(None, tag, spare(|| vec![0u8; len]))?;
        until([one, other], |one, other| {
            one.is_done(&sent) && other.is_done(&heard)
        })?;
        one.wait(sent)?;
        assert!(other.wait(heard)?.1.iter().all(|byte| *byte == len as u8));
    }
    let region = other.register(spare(|| vec![vec![5; 64]]), &RegionOptions::default())?;
    let got = one.start(Op::get(
        peer,
        Remote::new(region.key(), 0),
        spare(|| vec![0u8; 64]),
    ))?;
    until([one, other], |one, _| one.is_done(&got))?;
    assert_eq!(one.wait(got)?.1, [5; 64]);
    Ok(())
}

#[test]
fn endpoints_survive_a_lack_of_memory_at_any_point() {
    start_machine();
    for allowed in 0.. {
        let mut region: Vec<_> = (0..64).map(|_| Page([0; 4096])).collect();
        let mut ends = [None, None];
        REFUSED.set(false);
        LEFT.set(allowed);
        let outcome = open(&mut region, &mut ends).and_then(|()| match &mut ends {
            [Some(one), Some(other)] => talk(one, other, 1),
            _ => unreachable!(),
        });
        LEFT.set(usize::MAX);
        if !REFUSED.get() {
            outcome.unwrap();
            assert!(allowed > 30, "only {allowed} allocations were tried");
            break;
        }

        open(&mut region, &mut ends).unwrap();
        let [mut one, mut other] = ends.map(Option::unwrap);
        // A link that met the shortage may have ended. A new one must work.
        let (peer, back) = (
            one.add_peer(&other.address()),
            other.add_peer(&one.address()),
        );
        one.disconnect(peer.clone().unwrap());
        other.disconnect(back.unwrap());
        let settled = Instant::now() + Duration::from_millis(5);
        until([&mut one, &mut other], |_, _| Instant::now() > settled).unwrap();
        // SAFETY: this only starts to connect, where the safe form would wait.
        unsafe { one.raw() }.connect(peer.unwrap()).unwrap();
        let again = talk(&mut one, &mut other, 2);
        assert_eq!(again, Ok(()), "after {allowed} allocations and {outcome:?}");
    }
}
