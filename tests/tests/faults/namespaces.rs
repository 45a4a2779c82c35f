//! Ranks in containers of their own. They use shm where it works, and tcp where it does not.

use tagwire::{ErrorKind, Remote};

use crate::pattern;
use crate::process::{Launch, dismiss, introduce};
use crate::rank::{Rank, check};

const HOST: &[&str] = &[];
const USER: &[&str] = &["unshare", "--map-root-user"];
const RENUMBERED_USER: &[&str] = &["unshare", "--map-user=4321", "--map-group=4321"];
const UNMAPPED_USER: &[&str] = &["unshare", "--user"];
const PID: &[&str] = &["unshare", "-r", "--pid", "--kill-child", "--mount-proc"];
const PID_WITH_FOREIGN_PROC: &[&str] = &["unshare", "-r", "--pid", "--kill-child"];

/// Runs `script` in a new mount namespace, and then the role.
fn with_mounts(launch: Launch, script: &str) -> Launch {
    let script = format!("{script} && exec \"$0\"");
    launch.under(&["unshare", "-r", "--mount", "--ipc", "sh", "-c", &script])
}

/// Both ranks lay their memory out alike, so a copy from the wrong process would find something.
fn converse_and_name_the_device() {
    let (mut rank, peer) = Rank::pair();
    rank.converse(peer).unwrap();
    rank.exchange(peer, 5 << 20).unwrap();

    let window = rank.allocate(4096, &Default::default()).unwrap();
    let (mut key, index) = (0u64, rank.index as u64);
    rank.send(peer, 1, &window.key()).unwrap();
    rank.recv(peer, 1, &mut key).unwrap();
    let theirs = Remote::new(key, 0);
    let mut read = [0u8; 4096];
    rank.put(peer, theirs, &pattern(4096, index)[..]).unwrap();
    rank.exchange(peer, 8).unwrap();
    rank.get(peer, theirs, &mut read).unwrap();
    check(&read, index);

    println!("{}", rank.device_of(peer).unwrap());
    rank.leave();
}

#[track_caller]
fn assert_meet_on(device: &str, launches: [Launch; 2]) {
    let mut ranks = launches.map(|launch| launch.start(converse_and_name_the_device));
    introduce(&mut ranks);
    ranks.iter_mut().for_each(|rank| rank.expect(device));
    dismiss(ranks);
}

fn same_layout(devices: &str) -> Launch {
    Launch::on(devices).under(&["setarch", "--addr-no-randomize"])
}

#[test]
#[ignore = "needs user namespaces"]
fn user_and_pid_namespaces_share_memory() {
    let kinds = [
        HOST,
        USER,
        RENUMBERED_USER,
        UNMAPPED_USER,
        PID,
        PID_WITH_FOREIGN_PROC,
    ];
    for (at, first) in kinds.iter().enumerate() {
        for second in &kinds[at..] {
            println!("{first:?} and {second:?}");
            let launches = [first, second].map(|kind| same_layout("shm,tcp").under(kind));
            assert_meet_on("shm", launches);
        }
    }
}

#[test]
#[ignore = "needs user namespaces"]
fn tcp_and_udp_reach_across_them_too() {
    for device in ["tcp", "udp"] {
        let launches = [PID, UNMAPPED_USER].map(|kind| same_layout(device).under(kind));
        assert_meet_on(device, launches);
    }
}

#[test]
#[ignore = "needs user namespaces"]
fn mount_namespaces_need_nothing_in_common() {
    for script in [
        "mount -t tmpfs none /dev/shm",
        "mount -t tmpfs none /dev",
        "mount -t tmpfs none /proc && mount -t tmpfs none /sys",
    ] {
        for device in ["shm", "tcp", "udp"] {
            let apart = || with_mounts(Launch::on(device), script);
            assert_meet_on(device, [apart(), apart()]);
            assert_meet_on(device, [apart(), Launch::on(device)]);
        }
    }
}

/// Each rank finds its own endpoint at the other's address and port.
#[test]
#[ignore = "needs user namespaces"]
fn network_namespaces_with_equal_addresses_do_not_mislead() {
    let role = || {
        let mut rank = Rank::join();
        let peer = rank.others()[0];
        let error = rank.exchange(peer, 8).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unreachable, "{error}");
        assert_eq!(error.to_string().matches("another endpoint").count(), 2);
    };
    let script = "ip link set lo up && exec \"$0\"";
    let launch = Launch::on("shm,tcp,udp").set("PORTS", 5000);
    let launch = launch.under(&["unshare", "-r", "--net", "sh", "-c", script]);
    for rank in launch.job([role, role]) {
        rank.finish();
    }
}

#[test]
#[ignore = "needs root"]
fn as_root_another_user_is_reached_by_tcp() {
    let role = || {
        // SAFETY: it takes no pointer.
        assert_eq!(unsafe { libc::setuid(65534) }, 0);
        converse_and_name_the_device();
    };
    let mut ranks = Launch::on("shm,tcp").job([role, converse_and_name_the_device]);
    ranks.iter_mut().for_each(|rank| rank.expect("tcp"));
    dismiss(ranks);
}

#[test]
#[ignore = "needs user namespaces"]
fn a_small_or_full_dev_shm_does_not_matter() {
    let small = "mount -t tmpfs -o size=4k none /dev/shm";
    let full = format!("{small} && head -c 4096 /dev/zero >/dev/shm/filler");
    for script in [small, &full] {
        let launches = [(); 2].map(|()| with_mounts(Launch::on("shm"), script));
        assert_meet_on("shm", launches);
    }
}
