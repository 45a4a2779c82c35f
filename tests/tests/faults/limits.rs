//! Under a limit, it works or the error names the limit.

use std::fs::File;
use std::time::Duration;

use tagwire::{Address, Endpoint, Error, Op, Options, Peer, Result};

use crate::heap;
use crate::pattern;
use crate::process::{Launch, Role, dismiss, introduce, listen, parameter};
use crate::rank::{LENGTHS, Rank, check, progress_all};
use crate::system::{drop_capabilities, limit, status};

on_every_device!(
    sixteen_ranks_connect_at_once_within_64_descriptors,
    a_hub_with_64_descriptors_serves_whom_it_can,
    the_last_descriptors,
    the_last_of_the_address_space,
    the_last_allocations,
);

const DESCRIPTORS: i32 = libc::RLIMIT_NOFILE as i32;

fn sixteen_ranks_connect_at_once_within_64_descriptors(device: &str) {
    let role: Role = || {
        drop_capabilities();
        limit(DESCRIPTORS, 64);
        let mut rank = Rank::join();
        let (others, index) = (rank.others(), rank.index as u64);
        let send = |peer: &Peer| rank.isend(*peer, 1, pattern(100, index)).unwrap();
        let sends: Vec<_> = others.iter().map(send).collect();
        for peer in others {
            let mut message = [0u8; 100];
            rank.recv(peer, 1, &mut message).unwrap();
            check(&message, peer.index().into());
        }
        sends
            .into_iter()
            .for_each(|it| drop(rank.wait(it).unwrap()));
        rank.leave();
    };
    dismiss(Launch::on(device).job([role; 16]));
}

#[track_caller]
fn assert_names(error: &Error, limit: &str) {
    assert!(error.to_string().contains(limit), "{error:?}");
}

/// A hundred clients call together. Those that were turned down get in once the others have left.
fn a_hub_with_64_descriptors_serves_whom_it_can(device: &str) {
    let hub = || {
        drop_capabilities();
        limit(DESCRIPTORS, 64);
        let mut rank = Rank::join();
        rank.descriptor().unwrap();
        println!("ready");
        rank.serve();
    };
    let clients = || {
        limit(DESCRIPTORS, u64::MAX);
        let hub: Address = listen().parse().unwrap();
        let folder = format!("/proc/{}/fd", listen());
        let held_by_hub = || std::fs::read_dir(&folder).unwrap().count();
        let when_alone = held_by_hub();
        let open = |_| Options::new().open().unwrap();
        let mut waiting: Vec<Endpoint> = (0..100).map(open).collect();
        while !waiting.is_empty() {
            let call = |client: &mut Endpoint| {
                let hub = client.add_peer(&hub).unwrap();
                // SAFETY: connecting touches no operation.
                unsafe { client.raw() }.connect(hub).unwrap();
            };
            waiting.iter_mut().for_each(call);
            let state = |client: &Endpoint| client.is_connected(Peer::from_index(0));
            progress_all(&mut waiting, |all| {
                all.iter().all(|c| state(c) != Ok(false))
            });
            let (served, refused): (Vec<_>, _) =
                waiting.into_iter().partition(|c| state(c).is_ok());
            assert!(served.len() >= 20 || refused.is_empty(), "{}", served.len());
            (refused.iter()).for_each(|c| assert_names(&state(c).unwrap_err(), "ulimit -n"));
            served.into_iter().for_each(Endpoint::abort);
            while !refused.is_empty() && held_by_hub() > when_alone {
                std::thread::sleep(Duration::from_millis(1));
            }
            waiting = refused;
        }
    };
    let launch = Launch::on(device);
    let (mut hub, mut clients) = (launch.start(hub), launch.start(clients));
    let address: Address = hub.hear();
    hub.tell(address);
    hub.expect("ready");
    clients.tell(address);
    clients.tell(hub.id());
    clients.finish();
    hub.kill();
}

/// Opens an endpoint and swaps messages, with a shortage that starts before or after the opening.
/// It allocates nothing of its own meanwhile. Reports "works", or the error.
fn run_short(begin: impl FnOnce(), end: impl FnOnce()) {
    let (mut begin, options) = (Some(begin), Options::new());
    let messages = LENGTHS.map(|len| pattern(len, 1));
    let mut answers = LENGTHS.map(|len| vec![0u8; len]);
    let (peer, calls): (Address, bool) = (listen().parse().unwrap(), parameter("CALLS"));
    println!("started");
    if let Some(begin) = begin.take_if(|_| parameter("BEFORE_OPENING")) {
        begin();
    }
    let mut kept = None;
    let result = options.open().and_then(|endpoint| {
        let endpoint = kept.insert(endpoint);
        println!("{}", endpoint.address());
        if let Some(begin) = begin.take() {
            begin();
        }
        let peer = endpoint.add_peer(&peer)?;
        if calls {
            endpoint.connect(peer)?;
        }
        // A callee that turns its caller down learns nothing, and waits here until it is killed.
        endpoint.wait_until(None, |endpoint| endpoint.is_connected(peer) != Ok(false))?;
        for (message, answer) in messages.iter().zip(&mut answers) {
            endpoint.recv(peer, 1, &mut answer[..])?;
            assert!(answer == message);
            endpoint.run(Op::send(peer, 1, &message[..]).delivered())?;
        }
        Ok(())
    });
    drop(kept);
    end();
    report(result);
}

fn report(result: Result<()>) {
    match result {
        Ok(()) => println!("works"),
        Err(error) => println!("{error}"),
    }
}

/// The other side of [`run_short`], with all that it needs.
fn run_unhindered() {
    let mut endpoint = Options::new().open().unwrap();
    println!("{}", endpoint.address());
    let peer = endpoint.add_peer(&listen().parse().unwrap()).unwrap();
    if parameter("CALLS") {
        let has_called = |endpoint: &mut Endpoint| endpoint.is_connected(peer) != Ok(false);
        endpoint.wait_until(None, has_called).unwrap();
    }
    report(LENGTHS.into_iter().try_for_each(|len| {
        let mut message = pattern(len, 1);
        endpoint.send(peer, 1, &message[..])?;
        endpoint.recv(peer, 1, &mut message[..])?;
        check(&message, 1);
        Ok(())
    }));
}

/// Gives `role` more and more `ROOM` until it works. Until then, whoever calls must get an error,
/// and one of the two must name `limit`.
fn ease_until_it_works(launch: Launch, role: Role, step: usize, limit: &str) {
    let attempt = |launch: Launch, calls: bool| {
        let launch = launch.with("CALLS", calls);
        let (mut short, mut other) = (launch.start(role), launch.start(run_unhindered));
        short.tell(other.hear::<Address>());
        short.expect("started");
        let line: String = short.hear();
        let Ok(address) = line.parse::<Address>() else {
            return line;
        };
        other.tell(address);
        let (mut caller, mut callee) = if calls {
            (short, other)
        } else {
            (other, short)
        };
        match caller.hear::<String>() {
            named if named == "works" || named.contains(limit) => named,
            unclear => {
                println!("the caller said: {unclear}");
                callee.hear()
            }
        }
    };
    for calls in [true, false] {
        let works = |room: usize| {
            let outcome = attempt(launch.clone().with("ROOM", room * step), calls);
            let is_clear = outcome == "works" || outcome.contains(limit);
            assert!(is_clear, "with {room} × {step}: {outcome}");
            outcome == "works"
        };
        let needed = (0..1000).position(works).expect("it works at last");
        println!("calls: {calls}; works from {needed} × {step}");
    }
}

fn impatient(device: &str, before_opening: bool) -> Launch {
    let launch = Launch::on(device).set("TCP_RETRIES", 1);
    launch.with("BEFORE_OPENING", before_opening)
}

fn the_last_descriptors(device: &str) {
    let role = || {
        let use_up = || {
            limit(DESCRIPTORS, 64);
            let mut files: Vec<_> = std::iter::from_fn(|| File::open("/").ok()).collect();
            files.truncate(files.len() - parameter::<usize>("ROOM"));
            files.leak();
        };
        run_short(use_up, || ());
    };
    for before_opening in [true, false] {
        ease_until_it_works(impatient(device, before_opening), role, 1, "ulimit -n");
    }
}

fn the_last_of_the_address_space(device: &str) {
    const SPACE: i32 = libc::RLIMIT_AS as i32;
    let role = || {
        let confine = || {
            limit(
                SPACE,
                (status("VmSize") as u64 + parameter::<u64>("ROOM")) << 10,
            )
        };
        run_short(confine, || limit(SPACE, u64::MAX));
    };
    for before_opening in [true, false] {
        ease_until_it_works(impatient(device, before_opening), role, 96, "ulimit -v");
    }
}

/// Each allocation of an open endpoint fails in turn, and all that follow it.
fn the_last_allocations(device: &str) {
    let role = || {
        let ration = || heap::ration(Some(parameter("ROOM")));
        run_short(ration, || heap::ration(None));
    };
    ease_until_it_works(impatient(device, false), role, 1, "out of memory");
}

#[test]
fn a_limit_on_file_sizes_is_named_and_raises_no_signal() {
    let role = || {
        let confine = || limit(libc::RLIMIT_FSIZE as i32, parameter("ROOM"));
        run_short(confine, || ());
    };
    ease_until_it_works(impatient("shm", true), role, 64 << 10, "ulimit -f");
}

#[test]
fn a_spent_budget_for_rings_is_named_and_leaves_tcp() {
    let client = || {
        let mut rank = Rank::join();
        let hub = rank.peers[0];
        listen();
        match rank.connect(hub) {
            Ok(()) => println!("{}", rank.device_of(hub).unwrap()),
            Err(error) => println!("{error}"),
        }
        listen();
    };
    let hub = Launch::on("shm,tcp").set("SHM_MEMORY", "12K");
    let hub = hub.start(|| drop(Rank::join().serve()));
    let [first, second, third] =
        ["shm", "shm", "shm,tcp"].map(|list| Launch::on(list).start(client));
    let mut ranks = [hub, first, second, third];
    introduce(&mut ranks);
    for (client, outcome) in ranks[1..]
        .iter_mut()
        .zip(["shm", "TAGWIRE_SHM_MEMORY", "tcp"])
    {
        client.tell("go");
        let said: String = client.hear();
        assert!(
            said == outcome || said.contains(':') && said.ends_with(outcome),
            "{said}"
        );
    }
}
