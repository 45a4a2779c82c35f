//! Collectives against a serial model, their rounds, and their failures.

use std::time::Duration;

use tagwire_core::reduction::{BitOr, Sum};
use tagwire_core::{AsyncCollectives, Config, ErrorKind, Platform, Result};
use tagwire_simulation::members::{Member, Members};
use tagwire_simulation::network::{Network, Weather};
use tagwire_simulation::random::{Choices, Random, for_seeds, unless_short};
use tagwire_tests::collectives::{Case, check_async};

/// The host of each rank.
type Placement = fn(u32) -> u32;
const ONE_HOST: Placement = |_| 1;
const APART: Placement = |_| 0;
const IN_RUNS: Placement = |rank| 1 + rank / 3;
const IN_TURN: Placement = |rank| 1 + rank % 5;
const PLACEMENTS: [Placement; 4] = [ONE_HOST, APART, IN_RUNS, IN_TURN];

fn members(size: usize, placement: Placement, network: Network) -> Members {
    Members::new(network, &Config::default(), (0..size as u32).map(placement))
}

fn calm() -> Network {
    Network::new(0, Weather::default())
}

fn stormy(seed: u64) -> Network {
    let weather = Weather {
        loss: 3,
        duplicates: 2,
        delays: 20,
        ..Weather::default()
    };
    Network::new(seed, weather)
}

fn check(members: &mut Members, root: usize, (len, part): (usize, usize), is_dense: bool) {
    let case = Case {
        root,
        len,
        part,
        is_dense,
    };
    members.run(async |member, world| {
        let world = &mut AsyncCollectives::new(member, world);
        check_async(world, case).await.unwrap();
    });
}

#[test]
fn every_call_agrees_with_a_serial_model_for_every_count_to_33() {
    for size in 1..=33 {
        let members = &mut members(size, PLACEMENTS[size % 4], calm());
        check(members, size * 2 / 3, (5, 2), true);
        check(members, size - 1, (1100, 33), true);
    }
}

#[test]
#[ignore = "long: run by `make simulation`"]
fn it_does_on_any_hosts_at_any_length_and_in_any_weather() {
    for_seeds(unless_short(33 * 4, 7), |seed| {
        let (random, size) = (&mut Random::new(seed), 1 + seed as usize % 33);
        let members = &mut members(size, PLACEMENTS[seed as usize % 4], stormy(seed));
        for lens in [(0, 0), (1, 1), (700, 32), (9001, 300)] {
            check(members, random.index(size), lens, true);
        }
    });
}

#[test]
#[ignore = "long: run by `make simulation`"]
fn it_does_for_1024() {
    let by_sixteen: Placement = |rank| 1 + rank / 16;
    for placement in [by_sixteen, APART]
        .into_iter()
        .take(unless_short(2, 1) as usize)
    {
        check(&mut members(1024, placement, calm()), 700, (3, 1), false);
    }
}

#[test]
fn a_long_broadcast_between_hosts_reaches_everyone() {
    for (size, placement) in [(7, APART), (17, IN_RUNS), (12, IN_TURN)] {
        members(size, placement, calm()).run(async |member, world| {
            let sent: Vec<u32> = (0..20_001).collect();
            let mut values = if world.rank() == 5 {
                sent.clone()
            } else {
                vec![0; sent.len()]
            };
            let mut world = AsyncCollectives::new(member, world);
            world.broadcast(5, &mut values).await.unwrap();
            assert!(values == sent);
        });
    }
}

const CALLS: [&str; 10] = [
    "barrier",
    "broadcast",
    "reduce",
    "all_reduce",
    "scan",
    "reduce_scatter",
    "gather",
    "scatter",
    "all_gather",
    "all_to_all",
];

async fn call(world: &mut AsyncCollectives<'_, Member>, name: &str, part: usize) -> Result<()> {
    let (own, root) = (&mut vec![1u8; part][..], world.size() / 2);
    let all = &mut vec![1u8; part * world.size()][..];
    match name {
        "barrier" => world.barrier().await,
        "broadcast" => world.broadcast(root, own).await,
        "reduce" => world.reduce(root, own, Sum).await,
        "all_reduce" => world.all_reduce(own, Sum).await,
        "scan" => world.scan(own, Sum).await,
        "reduce_scatter" => world.reduce_scatter(all, own, Sum).await,
        "gather" => world.gather(root, own, all).await,
        "scatter" => world.scatter(root, all, own).await,
        "all_gather" => world.all_gather(own, all).await,
        "all_to_all" => world.all_to_all(&vec![1; all.len()], all).await,
        _ => unreachable!(),
    }
}

/// Computing takes no virtual time, so a call lasts as long as its longest chain of messages.
fn check_rounds(size: usize, placement: Placement) {
    let (members, levels) = (&mut members(size, placement, calm()), size.ilog2());
    let latency = Weather::default().latency;
    for name in CALLS {
        let [_, rounds] = ["to open the links", "to count"].map(|_| {
            let start = members.network.now();
            members.run(async |member, world| {
                let world = &mut AsyncCollectives::new(member, world);
                call(world, name, 1).await.unwrap();
            });
            (members.network.now() - start).div_duration_f64(latency)
        });
        println!("{name} on {size}: {rounds} rounds");
        assert!(
            (1.0..=f64::from(levels + 3)).contains(&rounds),
            "{name} on {size}: {rounds}"
        );
    }
}

#[test]
fn rounds_grow_as_the_logarithm() {
    for size in [2, 7, 16, 33, 128] {
        check_rounds(size, APART);
    }
}

#[test]
#[ignore = "long: run by `make simulation`"]
fn they_do_up_to_1024() {
    check_rounds(unless_short(1024, 256) as usize, APART);
}

#[test]
fn only_one_member_of_a_host_talks_to_other_hosts() {
    use tagwire_core::AsyncEndpoint;
    let links = members(12, IN_RUNS, calm()).run(async |member, world| {
        let mut world = AsyncCollectives::new(member.clone(), world);
        for name in ["barrier", "all_reduce", "all_gather"] {
            call(&mut world, name, 10).await.unwrap();
        }
        let is_linked = |rank: &usize| {
            member
                .with(|it| it.device_of(world.peers()[*rank]))
                .is_some()
        };
        (0..12)
            .filter(is_linked)
            .any(|rank| rank / 3 != world.rank() / 3)
    });
    assert_eq!(links, [true, false, false].repeat(4));
}

#[test]
fn a_sum_of_floats_has_the_same_bits_on_every_rank_and_in_any_weather() {
    let term =
        |rank: usize, index: usize| ((rank * 31 + index) as f64).tan() * 1.7f64.powi(rank as i32);
    for (size, placement, len) in [(7, ONE_HOST, 10), (13, IN_TURN, 2000), (12, APART, 2000)] {
        let sums = [calm(), stormy(1), stormy(2)].map(|network| {
            members(size, placement, network).run(async |member, world| {
                let mut values: Vec<_> = (0..len).map(|index| term(world.rank(), index)).collect();
                let mut world = AsyncCollectives::new(member, world);
                world.all_reduce(&mut values, Sum).await.unwrap();
                Vec::from_iter(values.into_iter().map(f64::to_bits))
            })
        });
        let sums = sums.concat();
        assert!(sums.len() == 3 * size && sums.iter().all(|bits| *bits == sums[0]));
        let serial = |index| (0..size).map(|rank| term(rank, index)).sum::<f64>();
        let errors = (0..len).map(|index| (f64::from_bits(sums[0][index]) - serial(index)).abs());
        // It is not 0, so the order of the terms does matter.
        let worst = errors.fold(0.0, f64::max);
        assert!(0.0 < worst && worst < 1e-8, "{worst}");
    }
}

#[test]
fn splits_rank_their_members_and_keep_their_traffic_apart() {
    members(11, IN_TURN, stormy(3)).run(async |member, world| {
        let mut world = AsyncCollectives::new(member.clone(), world);
        let me = world.rank();
        let mut third = world.split(me % 3, 100 - me).await.unwrap();
        let mut twin = world.split(me % 3, 100 - me).await.unwrap();
        let host = world.split_by_host().await.unwrap();
        let peers_of =
            |ranks: Vec<usize>| Vec::from_iter(ranks.iter().map(|it| world.peers()[*it]));
        assert_eq!(
            third.peers(),
            peers_of((me % 3..11).step_by(3).rev().collect())
        );
        assert_eq!(host.peers(), peers_of((me % 5..11).step_by(5).collect()));
        assert_eq!((third.rank(), host.rank()), ((10 - me) / 3, me / 5));

        // The roots send in one order, and the others receive in the opposite one.
        let is_root = third.rank() == 0;
        let mut turns = [(&mut third, 1u8), (&mut twin, 2)];
        turns.rotate_left(is_root.into());
        for (group, sent) in turns {
            let mut value = [sent * u8::from(is_root)];
            let mut group = AsyncCollectives::new(member.clone(), group);
            group.broadcast(0, &mut value).await.unwrap();
            assert_eq!(value, [sent]);
        }
    });
}

/// Some members are doomed, and the others are returned as a mask.
fn doomed_cluster(random: &mut Random, seed: u64, deaths: usize) -> (Members, u64) {
    let size = deaths + 1 + random.index(18);
    let (mut config, mut living) = (Config::default(), (1u64 << size) - 1);
    // Long messages then wait for their receives, and with no budget, all do.
    config.settings.set("TAGWIRE_EAGER_LIMIT", "1K");
    config.settings.set(
        "TAGWIRE_UNEXPECTED_BUDGET",
        random.pick(&["0", "64M", "64M"]),
    );
    let hosts = (0..size as u32).map(random.pick(&PLACEMENTS));
    let mut members = Members::new(stormy(seed), &config, hosts);
    let mut time = members.network.now();
    for _ in 0..deaths {
        let (rank, most) = (random.index(size), random.pick(&[100, 30_000, 3_000_000]));
        time = time + Duration::from_micros(random.below(most));
        members.deaths.insert((time, rank));
        living &= !(1 << rank);
    }
    (members, living)
}

/// All members make the same calls, until one fails.
async fn work_until_a_failure(world: &mut AsyncCollectives<'_, Member>, seed: u64) {
    let random = &mut Random::new(seed);
    for turn in 1.. {
        // Without a barrier now and then, a member that only sends would never wait.
        let name = if turn % 4 == 0 {
            "barrier"
        } else {
            random.pick(&CALLS)
        };
        if let Err(error) = call(world, name, random.pick(&[1, 1, 2000])).await {
            assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
            return assert!(world.barrier().await.is_err());
        }
    }
}

#[test]
fn a_death_fails_every_member_though_those_that_fail_first_call_nothing_more() {
    for_seeds(30, |seed| {
        let (mut members, living) = doomed_cluster(&mut Random::new(seed), seed, 1);
        let death = members.deaths.first().unwrap().0;
        let ended = members.run(async |member, world| {
            work_until_a_failure(&mut AsyncCollectives::new(member, world), seed).await;
        });
        assert_eq!(ended.len(), living.count_ones() as usize);
        let took = members.network.now() - death;
        assert!(took < Duration::from_secs(10), "{took:?}");
    });
}

#[test]
fn survivors_agree_on_their_group_though_more_die_meanwhile() {
    for_seeds(30, |seed| {
        let (mut members, living) = doomed_cluster(&mut Random::new(seed), seed, 3);
        let masks = members.run(async |member, world| {
            let own = 1u64 << world.rank();
            let mut world = AsyncCollectives::new(member.clone(), world);
            work_until_a_failure(&mut world, seed).await;
            let mut group = world.survivors().await.unwrap();
            loop {
                let mut calls = AsyncCollectives::new(member.clone(), &mut group);
                if calls.size() == living.count_ones() as usize {
                    return calls.all_reduce_one(own, BitOr).await.unwrap();
                }
                work_until_a_failure(&mut calls, seed).await;
                group = calls.survivors().await.unwrap();
            }
        });
        assert_eq!(masks, vec![living; living.count_ones() as usize]);
    });
}
