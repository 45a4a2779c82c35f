//! A small message costs no allocation and, on shm, no system call.

use std::os::unix::process::ExitStatusExt;
use std::sync::{Arc, OnceLock};

use tagwire::raw::{Instant, Platform};
use tagwire::reduction::Sum;
use tagwire::{Endpoint, Group, Options, Peer, Result};
use tagwire_os_linux::LinuxPlatform;

use crate::heap::allocations;
use crate::process::{Launch, dismiss};
use crate::rank::Rank;
use crate::system::forbid_system_calls;

on_every_device!(none_allocates);

const WINDOW: usize = 32;

/// Blocking calls, nonblocking ones, and messages that come before their receive.
fn small_traffic(rank: &mut Rank, peer: Peer, buffers: &mut Vec<Vec<u8>>) {
    let (mut word, mut page) = (0u64, [0u8; 1024]);
    rank.send(peer, 1, &word).unwrap();
    rank.recv(peer, 1, &mut word).unwrap();

    let posted = [(); WINDOW].map(|()| rank.irecv(peer, 2, buffers.pop().unwrap()).unwrap());
    let sent = [(); WINDOW].map(|()| rank.isend(peer, 2, buffers.pop().unwrap()).unwrap());
    for request in posted.into_iter().chain(sent) {
        buffers.push(rank.wait(request).unwrap().1);
    }

    for tag in 3..8 {
        rank.send(peer, tag, &page).unwrap();
    }
    for tag in (3..8).rev() {
        rank.recv(peer, tag, &mut page).unwrap();
    }
}

fn collectives(rank: &mut Rank, group: &mut Group, [from, into]: &mut [Vec<u64>; 2]) {
    let mut world = rank.group(group);
    world.barrier().unwrap();
    for len in [2, 512] {
        let (from, into) = (&from[..len], &mut into[..len]);
        world.all_reduce(into, Sum).unwrap();
        world.all_to_all(from, into).unwrap();
        world.all_gather_in_place(into, &[1, len - 1]).unwrap();
    }
}

/// Tables grow until they have met the deepest queue, whenever that comes. So this looks for a
/// long run without any allocation, which even one for a thousand messages would rule out.
fn none_allocates(device: &str) {
    let role = || {
        let (mut rank, peer) = Rank::pair();
        let mut buffers = vec![vec![0u8; 8]; 2 * WINDOW];
        let own = rank.address();
        let mut peers = [rank.add_peer(&own).unwrap(), peer];
        peers.sort_by_key(|peer| rank.peer_address(*peer).unwrap().id());
        let mut group = Group::new(&mut rank, &peers).unwrap();
        let mut operands = [vec![1; 512], vec![2; 512]];
        let mut counts = Vec::with_capacity(20);
        while counts.len() < counts.capacity() {
            let before = allocations();
            (0..100).for_each(|_| small_traffic(&mut rank, peer, &mut buffers));
            (0..20).for_each(|_| collectives(&mut rank, &mut group, &mut operands));
            let (ours, mut theirs) = (allocations() - before, 0usize);
            counts.push(ours);
            rank.send(peer, 9, &ours).unwrap();
            rank.recv(peer, 9, &mut theirs).unwrap();
            if ours + theirs == 0 {
                assert!(counts[0] > 0, "the allocator counts nothing");
                return rank.leave();
            }
        }
        panic!("allocations in each run: {counts:?}");
    };
    dismiss(Launch::on(device).job([role, role]));
}

/// Once set, the time stands still, so that the timer's calls do not hide among those of messages.
static STOPPED_AT: OnceLock<Instant> = OnceLock::new();

struct StoppableClock(LinuxPlatform);

impl Platform for StoppableClock {
    fn now(&self) -> Instant {
        STOPPED_AT.get().copied().unwrap_or_else(|| self.0.now())
    }

    fn fill_random(&self, bytes: &mut [u8]) -> Result<()> {
        self.0.fill_random(bytes)
    }

    fn host(&self) -> u32 {
        self.0.host()
    }
}

fn ping_pong_without_system_calls() {
    let (options, clock) = (Options::new(), LinuxPlatform::new().unwrap());
    let clock = Arc::new(StoppableClock(clock));
    let (config, devices) = (options.config().unwrap(), || options.open_devices());
    let open = |()| Endpoint::new(&config, clock.clone(), devices().unwrap().1).unwrap();
    let [mut ping, mut pong] = [(); 2].map(open);
    let to_pong = ping.add_peer(&pong.address()).unwrap();
    let to_ping = pong.add_peer(&ping.address()).unwrap();
    let pass = |from: &mut Endpoint, to: &mut Endpoint, peer, number: u64| {
        while !from.inject(peer, 1, &number).unwrap() {
            from.progress();
            to.progress();
        }
        let mut received = 0u64;
        to.recv(None, 1, &mut received).unwrap();
        assert_eq!(received, number);
    };
    for number in 0..100_000 {
        match number {
            10 => STOPPED_AT.set(clock.now()).unwrap(),
            10_000 => forbid_system_calls(),
            _ => {}
        }
        pass(&mut ping, &mut pong, to_pong, number);
        pass(&mut pong, &mut ping, to_ping, number);
    }
    // SAFETY: it has no requirements.
    unsafe { libc::_exit(0) }
}

#[test]
fn none_makes_a_system_call_on_shm() {
    let run = |device| Launch::on(device).start(ping_pong_without_system_calls);
    run("shm").finish();
    assert_eq!(run("tcp").end().0.signal(), Some(libc::SIGSYS));
}
