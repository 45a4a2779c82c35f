//! What waiting costs. The bounds are on CPU time, which a loaded machine does not stretch.

use std::time::{Duration, Instant};

use crate::process::{Launch, Role, amount, dismiss, listen, parameter};
use crate::rank::{Rank, assert_lost, hears_of_deaths};
use crate::scattered;
use crate::system::{cpu_time, sleeps, use_two_cpus};

on_every_device!(
    an_idle_rank_uses_under_one_percent,
    no_hop_among_sixteen_ranks_on_two_cores_costs_a_time_slice,
    no_wake_up_is_lost,
    #[ignore = "long"]
    no_wake_up_in_a_million_is_lost,
);

on_the_models!(an_idle_rank_uses_under_one_percent, no_wake_up_is_lost);

/// The rank has a quiet peer, a dead one, one whose link is full and one that has yet to answer.
fn an_idle_rank_uses_under_one_percent(device: &str) {
    let idler = || {
        let mut rank = Rank::join();
        let [quiet, dead, full, silent] = rank.others().try_into().unwrap();
        for peer in [quiet, dead, full] {
            rank.exchange(peer, 8).unwrap();
        }
        println!("connected");
        if hears_of_deaths(&rank) {
            assert_lost(rank.recv(dead, 1, &mut 0u64));
        }
        let _unanswered = rank.isend(silent, 1, vec![0u8; 8]).unwrap();
        let send = |_| rank.isend(full, 1, vec![0u8; 16_000]).unwrap();
        let backlog: Vec<_> = (0..1000).map(send).collect();
        let request = rank.irecv(quiet, 1, vec![0u8; 8]).unwrap();
        assert!(!rank.test_for(&request, Duration::from_millis(200)));

        // A lossy device still repeats its pings at first, at lengthening intervals.
        let mut shares = Vec::new();
        let has_settled = (0..3).any(|_| {
            let (start, used_before) = (Instant::now(), cpu_time());
            assert!(!rank.test_for(&request, Duration::from_secs(1)));
            shares.push((cpu_time() - used_before).div_duration_f64(start.elapsed()));
            shares.last() < Some(&0.01)
        });
        assert!(has_settled, "shares of a CPU: {shares:?}");
        assert!(!rank.is_done(backlog.last().unwrap()));
        rank.endpoint.abort();
    };
    fn connected() -> Rank {
        let mut rank = Rank::join();
        let idler = rank.peers[0];
        rank.exchange(idler, 8).unwrap();
        rank
    }
    let serving = || drop(connected().serve());
    let computing = || drop((connected(), listen()));
    let silent = || drop((Rank::join(), listen()));
    let [mut idler, _quiet, dead, _full, _silent] =
        Launch::on(device).job([idler, serving, serving, computing, silent]);
    idler.expect("connected");
    dead.kill();
    // Its abort gives up the sends that the computing rank has not taken, and may say so.
    let (status, words) = idler.end();
    let is_report = |line: &str| line.starts_with("tagwire: ") && line.contains("was aborted");
    assert!(
        status.success() && words.lines().all(is_report),
        "{status}: {words}"
    );
}

const LAPS: u32 = 200;

/// A rank that spun until it was preempted would use a whole slice for each hop.
fn no_hop_among_sixteen_ranks_on_two_cores_costs_a_time_slice(device: &str) {
    /// The least that Linux gives by default.
    const SLICE: Duration = Duration::from_micros(700);
    let pass_the_token: Role = || {
        use_two_cpus();
        let mut rank = Rank::join();
        let next = rank.peers[(rank.index + 1) % rank.peers.len()];
        let mut used_before = Duration::ZERO;
        for lap in 0..=LAPS {
            let mut token = lap;
            if rank.index == 0 {
                rank.send(next, 1, &token).unwrap();
            }
            rank.recv(None, 1, &mut token).unwrap();
            assert_eq!(token, lap);
            if rank.index != 0 {
                rank.send(next, 1, &token).unwrap();
            }
            if lap == 0 {
                used_before = cpu_time();
            }
        }
        println!("{}", (cpu_time() - used_before).as_nanos());
        rank.leave();
    };
    let mut ranks = Launch::on(device).job([pass_the_token; 16]);
    let used = Duration::from_nanos(ranks.iter_mut().map(|rank| rank.hear::<u64>()).sum());
    dismiss(ranks);
    let per_hop = used / LAPS / 16;
    println!("{device}: {per_hop:?} of CPU for each hop");
    assert!(per_hop < SLICE);
}

fn no_wake_up_is_lost(device: &str) {
    race_sends_against_sleep(device, 2_000);
}

fn no_wake_up_in_a_million_is_lost(device: &str) {
    race_sends_against_sleep(device, amount(1_000_000, 40_000));
}

/// When to send so as to meet the peer on its way to sleep, however long that takes on this machine.
struct Aim {
    latest: Duration,
}

impl Aim {
    fn wait(&self, seed: u64) {
        let due = Instant::now() + self.latest.mul_f64(scattered(seed));
        while Instant::now() < due {}
    }

    /// Settles where half of the sends find the peer asleep.
    fn correct(&mut self, found_asleep: bool) {
        let factor = if found_asleep { 1.0 / 1.05 } else { 1.05 };
        let (least, most) = (Duration::from_micros(1), Duration::from_millis(1));
        self.latest = self.latest.mul_f64(factor).clamp(least, most);
    }
}

/// Each side goes to sleep as soon as it can, and the other sends at about that moment. No timer
/// runs, so one lost wake-up hangs both. Now and then a burst fills the link, which has the sender
/// sleep for room and, on shm, the receiver use a barrier.
fn race_sends_against_sleep(device: &str, sends: u64) {
    let role = || {
        let (mut rank, peer) = Rank::pair();
        let latest = Duration::from_micros(30);
        let (mut aim, mut slept, mut total) = (Aim { latest }, 0, sleeps());
        for number in 0..parameter("SENDS") {
            let burst = if number % 1999 == 500 { 3000 } else { 1 };
            if number % 2 == rank.index as u64 {
                aim.wait(number);
                (0..burst).for_each(|_| rank.send(peer, 1, &[number, slept]).unwrap());
            } else {
                let mut received = [0u64; 2];
                for _ in 0..burst {
                    rank.recv(peer, 1, &mut received).unwrap();
                    assert_eq!(received[0], number);
                }
                aim.correct(received[1] > 0);
                slept = sleeps() - total;
                total += slept;
            }
            if number % 1000 == 0 {
                println!("alive");
            }
        }
        println!("{total}");
        rank.leave();
    };
    let launch = Launch::on(device).with("SENDS", sends);
    let launch = launch.set("SPIN_TIME", 0).set("YIELD_TIME", 0);
    let launch = launch.set("KEEPALIVE", "1h").set("SHM_RING", "8K");
    let mut ranks = launch.set("SILENCE_TIMEOUT", "24h").job([role, role]);
    for _ in 0..sends / 1000 {
        ranks.iter_mut().for_each(|rank| rank.expect("alive"));
    }
    let sleeps: u64 = ranks.iter_mut().map(|rank| rank.hear::<u64>()).sum();
    println!("{device}: {sleeps} sleeps in {sends} sends");
    assert!(sleeps > sends / 10, "only {sleeps} sleeps");
    dismiss(ranks);
}
