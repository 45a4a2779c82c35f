//! Our uverbs calls against the kernel's Soft-RoCE. We have no driver for its rings, so a queue pair
//! of libibverbs sends, and one of ours answers.

use std::time::{Duration, Instant};

use tagwire_core::device::Direction;
use tagwire_core::memory::Span;
use tagwire_core::settings::Settings;
use tagwire_devices::rdma::path::{End, Paths, Steer};
use tagwire_devices::rdma::{
    Access, Adapter, Completions, Outcome, PairFacts, Piece, Registrar, Registration, Tuning, Work,
};
use tagwire_devices::verbs::{self, Verbs};
use tagwire_os_linux::rdma::uverbs::{Context, File};
use tagwire_os_linux::rdma::{self, Wanted};
use tagwire_os_posix::wait;

const LEN: usize = 10_000;

struct Requester {
    card: Verbs,
    pair: <Verbs as Adapter>::Pair,
}

impl Requester {
    fn transfer(&mut self, direction: Direction, local: Piece, remote: Piece) -> Outcome {
        self.card.arm();
        let work = Work::Transfer {
            direction,
            local,
            remote,
        };
        // SAFETY: the memory is registered, and outlives the wait below.
        unsafe { self.card.post(&mut self.pair, work, true) };
        let patience = Some(Duration::from_secs(30));
        assert_eq!(
            wait::readable([self.card.descriptor().unwrap()], patience).unwrap(),
            [true]
        );
        let mut completions = Completions::new();
        self.card.poll(&mut completions);
        completions.pop_front().unwrap().outcome
    }
}

fn register(card: &mut impl Registrar, bytes: &mut [u8]) -> (Registration, [Piece; 2]) {
    // SAFETY: the test's buffers outlive its cards.
    let registration = unsafe { card.register(Span::of_mut(bytes), Access::all()) }.unwrap();
    let (address, len) = (bytes.as_ptr() as u64, bytes.len() as u32);
    let keys = [registration.local_key, registration.remote_key];
    (registration, keys.map(|key| Piece { address, len, key }))
}

fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
#[ignore = "needs Soft-RoCE; run by make cards"]
fn a_pair_made_by_our_calls_serves_rdma() {
    let settings = Settings::default();
    let (tuning, paths) = (
        Tuning::new(&settings).unwrap(),
        Paths::new(&settings).unwrap(),
    );
    let choice = rdma::choose(&settings, Wanted::AnyCard).unwrap();
    let pattern: Vec<u8> = (0..LEN).map(|at| (at % 251) as u8).collect();
    let (mut source, mut target, mut echo) = (pattern.clone(), vec![0; LEN], vec![0; LEN]);
    let mut card = rdma::verbs_adapter(&choice, &tuning).unwrap();
    let descriptors = open_descriptors();

    let node = File::open(&choice.node).unwrap();
    let mut ours = Context::open(node, choice.port, &tuning, Default::default()).unwrap();
    assert_eq!(format!("{:?}", ours.port()), format!("{:?}", card.port()));
    assert_eq!(ours.largest_request(), card.largest_request());
    // SAFETY: Soft-RoCE is given no memory; it answers with where to map its own rings.
    let number = unsafe {
        ours.create_queue(tuning.completions(), (&[], &mut [0; 16]))
            .unwrap();
        ours.create_pair(8, (&[], &mut [0; 32])).unwrap()
    };
    let (pair, facts) = card.create_pair(8).unwrap();
    let ends = [
        End::new(&ours.port(), number, 0x12_3456),
        End::new(&card.port(), facts.number, 0xff_fffe),
    ];
    paths.join(&mut ours, &ends[0], &ends[1]).unwrap();
    paths.join(&mut card, &ends[1], &ends[0]).unwrap();
    let refusal = paths
        .join(&mut ours, &ends[0], &ends[1])
        .unwrap_err()
        .to_string();
    assert!(
        refusal.starts_with("cannot connect a queue pair: Invalid argument"),
        "{refusal}"
    );

    let (registration, [_, remote]) = register(&mut ours, &mut target);
    let ((first, [from, _]), (second, [to, _])) = (
        register(&mut card, &mut source),
        register(&mut card, &mut echo),
    );
    let mut requester = Requester { card, pair };
    assert_eq!(
        requester.transfer(Direction::Write, from, remote),
        Outcome::Sent
    );
    assert_eq!(
        requester.transfer(Direction::Read, to, remote),
        Outcome::Sent
    );
    assert!(target == pattern && echo == pattern);

    ours.deregister(registration);
    let outcome = requester.transfer(Direction::Read, to, remote);
    assert!(
        matches!(outcome, Outcome::Failed(syndrome) if syndrome.code == 0x13),
        "{outcome:?}"
    );

    let asked = Instant::now();
    assert!(ours.failure().is_none());
    assert!(!ours.take_event() && asked.elapsed() < Duration::from_secs(5));
    ours.destroy_pair(number);
    drop(ours);
    assert_eq!(open_descriptors(), descriptors);
    [first, second]
        .into_iter()
        .for_each(|it| requester.card.deregister(it));
}

/// Has a pair that `create` makes complete far more than the first completion queue holds.
fn flooded(create: fn(&mut Verbs, u32) -> tagwire::Result<(verbs::Pair, PairFacts)>) -> Verbs {
    let mut settings = Settings::default();
    settings
        .set("TAGWIRE_RDMA_LINKS", "1")
        .set("TAGWIRE_RDMA_SHARED_SLOTS", "0")
        .set("TAGWIRE_RDMA_SLOTS", "8");
    let choice = rdma::choose(&settings, Wanted::AnyCard).unwrap();
    let mut card = rdma::verbs_adapter(&choice, &Tuning::new(&settings).unwrap()).unwrap();
    let (mut pair, facts) = create(&mut card, 64).unwrap();
    let end = End::new(&card.port(), facts.number, 1);
    Paths::new(&settings)
        .unwrap()
        .join(&mut card, &end, &end)
        .unwrap();
    assert!(card.failure().is_none());
    for _ in 0..64 {
        // SAFETY: a probe names no memory, and the pair has room.
        unsafe { card.post(&mut pair, Work::Probe, true) };
    }
    card
}

#[test]
#[ignore = "needs Soft-RoCE; run by make cards"]
fn a_pair_that_the_first_completion_queue_cannot_hold_gets_another() {
    let (mut card, mut completed) = (flooded(Verbs::create_pair), 0);
    crate::rig::until(|| {
        let mut batch = Completions::new();
        card.poll(&mut batch);
        assert!(batch.iter().all(|it| it.outcome == Outcome::Sent));
        completed += batch.len();
        completed == 64
    });
    assert!(card.failure().is_none());
}

#[test]
#[ignore = "needs Soft-RoCE; run by make cards"]
fn the_kernel_tells_of_a_completion_queue_that_has_failed() {
    // For such a pair it is the device that keeps count, and here there is none.
    let mut card = flooded(Verbs::create_side_pair);
    let deadline = Instant::now() + Duration::from_secs(30);
    while card.failure().is_none() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(10));
    }
    let error = card.failure().unwrap().to_string();
    assert!(error.contains("completion queue has failed"), "{error}");
}

#[test]
#[ignore = "needs Soft-RoCE; run by make cards"]
fn mellanox_turns_another_card_down() {
    let reason = rdma::choose(&Settings::default(), Wanted::Hermon)
        .unwrap_err()
        .to_string();
    assert!(reason.contains("rxe0 is not a Hermon"), "{reason}");
}
