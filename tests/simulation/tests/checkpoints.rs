//! Checkpoints that once left an operation waiting for ever. The seeds vary which id is the lower.

use std::time::Duration;

use tagwire_core::ErrorKind;
use tagwire_core::raw::Flags;
use tagwire_core::settings::Settings;
use tagwire_simulation::cluster::{Action, Cluster, Farewell, Message, Pid, Plan};
use tagwire_simulation::network::Weather;
use tagwire_simulation::random::for_seeds;

const MOMENT: Duration = Duration::from_millis(50);

fn send(cluster: &mut Cluster, from: Pid) {
    let mut plan = Plan::new(from, Some(1 - from), Action::Send(Message::default()), 8);
    plan.flags = Flags::SYNC;
    cluster.post(plan);
    cluster.pass(MOMENT);
}

/// Process 0 has a send that process 1 has not matched, and these processes have then paused.
fn paused(seed: u64, pids: &[Pid]) -> Cluster {
    let weather = Weather {
        icmp: false,
        ..Weather::default()
    };
    let mut cluster = Cluster::new(seed, 2, 1, weather, Settings::default());
    send(&mut cluster, 0);
    pids.iter().for_each(|pid| cluster.pause(*pid));
    cluster.pass(MOMENT);
    cluster
}

#[test]
fn a_close_between_two_links_still_answers_unmatched_sends() {
    for_seeds(4, |seed| {
        let mut cluster = paused(seed, &[1]);
        assert!(cluster.restart(1, false));
        // This send of its own is not matched yet, so the close cannot end the link.
        send(&mut cluster, 1);
        cluster.close(1, Farewell::Settled);
        cluster.pass(MOMENT);
        assert_eq!(cluster.outcome(0), Some(Err(ErrorKind::Closed)));
        cluster.settle();
    });
}

#[test]
fn a_connection_that_one_side_gave_up_is_not_continued() {
    for_seeds(4, |seed| {
        let mut cluster = paused(seed, &[0]);
        assert!(cluster.restart(0, false));
        cluster.disconnect(1, 0);
        cluster.connect(1, 0);
        cluster.resume(0);
        cluster.settle();
        assert_eq!(cluster.outcome(0), Some(Err(ErrorKind::PeerLost)));
    });
}

#[test]
fn a_call_follows_a_peer_that_restarts_elsewhere() {
    for_seeds(4, |seed| {
        let mut cluster = paused(seed, &[0, 1]);
        cluster.partition(&[1]);
        assert!(cluster.restart(0, false));
        cluster.resume(0);
        cluster.pass(MOMENT);
        assert!(cluster.restart(1, false));
        assert_eq!(cluster.settle().failed, 0);
    });
}
