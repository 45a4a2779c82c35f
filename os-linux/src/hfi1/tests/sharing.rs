//! Endpoints that share a context.

use tagwire_core::mmio::Dma;
use tagwire_devices::hfi1::{Lock, Turn};

use super::*;
use crate::hfi1::abi::{BaseInfo, HFI1_IOCTL_USER_INFO};
use crate::hfi1::mapping::map;
use crate::hfi1::sharing::Mutex;

/// An endpoint on a card of two contexts for three each. Each test has a `card` of its own.
fn sharer(card: u32, model: &str) -> Result<Side> {
    let node = (std::process::id() + 1000 * card) % 12286 + 1;
    try_side(
        &format!("node={node},contexts=2,{model}"),
        &[("SHARING", "3")],
    )
}

/// Each reaches each other, and no one gets what is another's.
fn mingle(sides: &mut [Side], round: u8) {
    for (from, to) in (0..sides.len())
        .flat_map(|from| (0..sides.len()).map(move |to| (from, to)))
        .collect::<Vec<_>>()
    {
        let Ok([sender, receiver]) = sides.get_disjoint_mut([from, to]) else {
            continue;
        };
        let bytes = [round, from as u8, to as u8].repeat(100 * from + 1);
        sender.reach(receiver, &bytes);
        let back = receiver.routes(sender).unwrap()[0];
        assert!(receiver.received.packets.contains(&(back, bytes)));
        assert!(
            receiver
                .received
                .packets
                .iter()
                .all(|it| it.1[2] == to as u8)
        );
    }
}

#[test]
fn six_endpoints_fit_two_contexts_and_a_seventh_waits_for_one_to_close() {
    let mut sides: Vec<_> = (0..6).map(|_| sharer(1, "").unwrap()).collect();
    mingle(&mut sides, 0);
    let error = sharer(1, "").err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Exhausted, "{error}");
    for (round, place) in [(1, 0), (2, 4)] {
        drop(sides.remove(place));
        sides.insert(place, sharer(1, "").unwrap());
        mingle(&mut sides, round);
    }
}

#[test]
fn an_inbox_wraps_and_one_that_is_full_holds_up_no_other() {
    let shape = "entries=32,buffers=8,buffer=4096,mtu=2048";
    let [mut a, mut b, mut busy] = [(); 3].map(|()| sharer(2, shape).unwrap());
    let unread = a.routes(&mut busy).unwrap()[0];
    let bytes = |round: usize| vec![round as u8; 1000 + round * 7];
    for round in 0..100 {
        a.carrier.send(unread, &[Packet::whole(&bytes(round))]);
        a.reach(&mut b, &bytes(round));
    }
    busy.step();
    let kept = &busy.received.packets;
    assert!((16..32).contains(&kept.len()), "{}", kept.len());
    assert!(kept.iter().all(|it| it.1 == bytes(it.1[0].into())));
    a.reach(&mut busy, b"room again");
}

#[test]
fn whoever_runs_recovers_for_all_and_stale_events_lead_to_no_reset() {
    let mut sides = [(); 3].map(|()| sharer(3, "credits=40").unwrap());
    let card = sides[0].node();
    mingle(&mut sides, 0);
    let mishaps = [Mishap::Freeze, Mishap::Halt, Mishap::Flap, Mishap::Freeze];
    for (round, mishap) in (1..).zip(mishaps) {
        // The first computes through all of them.
        card.inject(mishap);
        let [_, b, c] = &mut sides;
        b.reach(c, &[round, 1, 2]);
        c.reach(b, &[round, 2, 1]);
    }
    *sides[0].machine.freeze_before.lock().unwrap() = Some(HFI1_IOCTL_CTXT_RESET);
    mingle(&mut sides, 9);
    assert!(sides[0].machine.freeze_before.lock().unwrap().is_some());
    assert_eq!(card.statistics().last_violation, None);
}

#[test]
fn one_that_dies_in_the_middle_of_a_packet_stops_no_other() {
    let mut sides = [(); 2].map(|()| sharer(4, "unforgiving=0").unwrap());
    let (node, mut base) = (sides[0].node(), BaseInfo::default());
    // SAFETY: that is the type of the request.
    unsafe {
        node.ioctl(
            HFI1_IOCTL_USER_INFO,
            zerocopy::IntoBytes::as_mut_bytes(&mut base),
        )
    }
    .unwrap();
    let lock = Mutex::new(
        map(&node, "page", base.subctxt_uregbase, 4096).unwrap(),
        false,
    )
    .unwrap();
    let ring =
        map::<Dma, tagwire_core::mmio::WriteOnly>(&node, "ring", base.pio_bufbase_sop, 64_000)
            .unwrap();
    // The kernel takes a thread's end for a death too.
    let dying = std::thread::spawn(move || {
        assert_eq!(lock.try_lock(), Some(Turn::Free));
        assert!(ring.copy_in(0, &[[48, 0, 0, 0, 0, 0, 0, 0]; 8].concat()));
        lock
    });
    let _mapped = dying.join().unwrap();
    mingle(&mut sides, 0);
    let violation = node.statistics().last_violation;
    assert_eq!(violation, Some("a packet shorter than its header"));
}

#[test]
fn a_freeze_is_found_though_all_who_were_told_of_it_have_closed() {
    let [computing, mut witness] = [(); 2].map(|()| sharer(5, "").unwrap());
    witness.step();
    computing.node().inject(Mishap::Freeze);
    drop(witness);
    // The newcomer only listens, so its ring never fills.
    let (mut newcomer, mut stranger) = (sharer(5, "").unwrap(), try_side("", &[]).unwrap());
    stranger.reach(&mut newcomer, b"is anyone there?");
    assert_eq!(computing.statistics().last_violation, None);
}
