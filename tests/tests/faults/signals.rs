//! Ranks that are killed at any moment, stopped for a while, or interrupted all the time.

use std::time::Duration;
use std::{fs, thread};

use tagwire::raw::address::Secret;
use tagwire::{Address, ErrorKind, Filter, Options, Peer, Result};

use crate::process::{Launch, Process, amount, dismiss, listen, parameter};
use crate::rank::{LENGTHS, Rank, hears_of_deaths};
use crate::system::{descriptors, shared_mappings, signal_every};
use crate::{heap, scattered};

on_every_device!(
    survivors_outlast_kills,
    #[ignore = "long"]
    survivors_outlast_200_rounds_of_kills,
    a_brief_stop_is_survived,
    #[ignore = "long"]
    a_stop_of_five_seconds_is_survived,
    interrupted_calls_are_repeated,
);

on_the_models!(survivors_outlast_kills, a_stop_of_five_seconds_is_survived);

fn survivors_outlast_kills(device: &str) {
    rounds_of_kills(device, 4);
}

fn survivors_outlast_200_rounds_of_kills(device: &str) {
    rounds_of_kills(device, amount(200, 40));
}

/// Talks with the survivors until its timer kills it.
fn victim() {
    let doom = |phase: &str| {
        if parameter::<String>("PHASE") == phase {
            // Each order of magnitude is as likely.
            let longest = 1000.0 * parameter::<f64>("LONGEST");
            let micros = longest.powf(scattered(parameter("SEED")));
            signal_every(Duration::from_secs_f64(micros / 1e6), libc::SIGKILL);
        }
    };
    doom("opening");
    let endpoint = Options::new().open().unwrap();
    let mut rank = Rank::join_with(endpoint);
    doom("connecting");
    let survivors = rank.others();
    let mut converse = || (survivors.iter()).for_each(|peer| rank.converse(*peer).unwrap());
    converse();
    // Only what has a name could stay behind.
    let has_name = |what: &&String| what.contains('/') && !what.contains("/memfd:");
    let held: Vec<_> = descriptors()
        .into_values()
        .chain(shared_mappings())
        .collect();
    assert_eq!(held.iter().find(has_name), None);
    println!("works");
    doom("talking");
    loop {
        converse();
    }
}

fn survivor() {
    let (mut rank, other) = Rank::pair();
    rank.converse(other).unwrap();
    let holdings = || (descriptors().len(), shared_mappings().len());
    rank.descriptor().unwrap();
    let (before, heap_before) = (holdings(), heap::live());
    println!("ready");
    let mut victims = 0;
    while let Ok(address) = rank.serve().parse() {
        let victim = rank.add_peer(&address).unwrap();
        let error = std::iter::repeat_with(|| rank.converse(victim)).find_map(Result::err);
        let error = error.unwrap();
        let kinds = [ErrorKind::PeerLost, ErrorKind::Unreachable];
        let by_silence = error.kind() == ErrorKind::TimedOut && !hears_of_deaths(&rank);
        assert!(kinds.contains(&error.kind()) || by_silence, "{error:?}");
        while let Ok(Some(claim)) = rank.try_claim(victim, Filter::any_tag()) {
            rank.discard(claim);
        }
        rank.converse(other).unwrap();
        println!("ready");
        victims += 1;
    }
    // If both survivors called at once, `before` may count the link that lost.
    let settled =
        |_: &mut _| matches!(holdings(), (fds, maps) if fds <= before.0 && maps <= before.1);
    let settled = rank.wait_until(Some(Duration::from_secs(20)), settled);
    assert!(settled.is_ok(), "{before:?} became {:?}", descriptors());
    // A dead peer keeps its place in the table, and its error. Buffers may have grown once.
    let grown = heap::live().saturating_sub(heap_before);
    assert!(grown < victims * 1024 + (2 << 20), "{grown} bytes more");
    rank.leave();
}

/// In each round, one victim dies somewhere in its set-up, and its restart after it has worked.
fn rounds_of_kills(device: &str, rounds: u64) {
    let launch = Launch::with_deaths_on(device).set("JOB_KEY", "00112233445566778899aabbccddeeff");
    // These only shorten the wait for a peer that is certainly dead.
    let launch = launch.set("TCP_RETRIES", 2).set("KEEPALIVE", "20ms");
    let mut survivors = [survivor; 2].map(|role| launch.start(role));
    let keyless = |address: Address| address.with_secret(Secret::NONE);
    let [first, second] = survivors.each_mut().map(|rank| keyless(rank.hear()));
    let mut tell_survivors = |line: String| {
        survivors.iter_mut().for_each(|rank| rank.tell(&line));
        survivors.iter_mut().for_each(|rank| rank.expect("ready"));
    };
    tell_survivors(format!("{first} {second}"));
    for round in 0..rounds {
        let start = |phase, longest: u64| -> Process {
            let launch = launch.clone().with("SEED", round).with("PHASE", phase);
            launch.with("LONGEST", longest).start(victim)
        };
        start("opening", 1).await_kill();
        for (phase, longest) in [("connecting", 5), ("talking", 10)] {
            let mut victim = start(phase, longest);
            let address: Address = victim.hear();
            victim.tell(format_args!("{first} {second} {address}"));
            tell_survivors(keyless(address).to_string());
            if phase == "talking" {
                victim.expect("works");
            }
            victim.await_kill();
            let sockets = fs::read_to_string("/proc/net/unix").unwrap();
            assert!(!sockets.contains(&format!("{:016x}", address.id())));
        }
    }
    survivors.iter_mut().for_each(|rank| rank.tell("enough"));
    dismiss(survivors);
}

fn a_brief_stop_is_survived(device: &str) {
    stop_a_rank(device, Duration::from_millis(100));
}

fn a_stop_of_five_seconds_is_survived(device: &str) {
    stop_a_rank(device, Duration::from_secs(5));
}

/// Rank 0 is stopped amid traffic with rank 1, and rank 2 first calls it while it is.
fn stop_a_rank(device: &str, pause: Duration) {
    /// Whether to go on is for rank 0 to say: until rank 2 has called.
    fn traffic(rank: &mut Rank, peer: Peer, mut goes_on: impl FnMut(&mut Rank) -> u8) {
        for len in LENGTHS.into_iter().cycle() {
            rank.exchange(peer, len).unwrap();
            if goes_on(rank) == 0 {
                return;
            }
        }
    }
    let stopped = || {
        let (mut rank, busy) = Rank::pair();
        let late = rank.peers[2];
        let call = rank.irecv(None, 1, vec![0u8; 8]).unwrap();
        println!("under way");
        traffic(&mut rank, busy, |rank| {
            let verdict = u8::from(!rank.is_done(&call));
            rank.send(busy, 2, &verdict).unwrap();
            verdict
        });
        rank.converse(late).unwrap();
        rank.leave();
    };
    let busy = || {
        let (mut rank, stopped) = Rank::pair();
        traffic(&mut rank, stopped, |rank| {
            let mut verdict = 0;
            rank.recv(stopped, 2, &mut verdict).unwrap();
            verdict
        });
        rank.leave();
    };
    let late = || {
        let mut rank = Rank::join();
        let stopped = rank.peers[0];
        listen();
        rank.send(stopped, 1, &0u64).unwrap();
        rank.converse(stopped).unwrap();
        rank.leave();
    };
    let mut ranks = Launch::on(device).job([stopped, busy, late]);
    ranks[0].expect("under way");
    thread::sleep(Duration::from_millis(20));
    ranks[0].signal(libc::SIGSTOP);
    ranks[2].tell("go");
    thread::sleep(pause);
    ranks[0].signal(libc::SIGCONT);
    dismiss(ranks);
}

/// As under a profiler whose handler does not ask for calls to be restarted.
fn interrupted_calls_are_repeated(device: &str) {
    let role = || {
        extern "C" fn nothing(_: libc::c_int) {}
        let endpoint = {
            // SAFETY: all zeros is an action without flags, and the handler does nothing.
            unsafe {
                let mut action: libc::sigaction = std::mem::zeroed();
                action.sa_sigaction = nothing as *const () as usize;
                libc::sigaction(libc::SIGPROF, &action, std::ptr::null_mut());
            }
            signal_every(Duration::from_micros(100), libc::SIGPROF);
            Options::new().set("YIELD_TIME", 0).open().unwrap()
        };
        let mut rank = Rank::join_with(endpoint);
        let peer = rank.others()[0];
        let _window = rank.allocate(8 << 20, &Default::default()).unwrap();
        (0..20).for_each(|_| rank.converse(peer).unwrap());
        rank.leave();
    };
    dismiss(Launch::on(device).job([role, role]));
}
