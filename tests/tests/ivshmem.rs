//! Taking seats in an ivshmem file, and surviving what others write there.

#![cfg(target_os = "linux")]

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use tagwire::{Endpoint, ErrorKind, Options, Peer};
use tagwire_tests::pattern;
use tagwire_tests::threads::{connected, in_time, loopback, region_file};

const LEN: usize = 256 << 10;

fn two_seats() -> (File, Options) {
    let (file, path) = region_file(LEN as u64);
    let options = loopback("ivshmem").set("ivshmem_file", path);
    (file, options.set("ivshmem_seats", 2))
}

fn complaint(options: &Options) -> String {
    options.open().err().unwrap().to_string()
}

fn pass(from: &mut Endpoint, peer: Peer, to: &mut Endpoint, len: usize) {
    // No flipped bit turns another message's tag into this one.
    const TAG: u64 = 0x9999;
    let sent = from.isend(peer, TAG, pattern(len, 1)).unwrap();
    let heard = to.irecv(None, TAG, vec![0u8; len]).unwrap();
    while !(from.test(&sent) & to.test(&heard)) {}
    from.wait(sent).unwrap();
    assert!(to.wait(heard).unwrap().1 == pattern(len, 1));
}

#[test]
fn an_unusable_file_is_explained() {
    let (file, options) = two_seats();
    assert!(complaint(&loopback("ivshmem")).contains("set TAGWIRE_IVSHMEM_FILE"));
    assert!(complaint(&options.clone().set("ivshmem_file", "/no/such")).contains("/no/such"));
    assert!(complaint(&options.clone().set("ivshmem_seats", 64)).contains("64 seats"));
    assert!(complaint(&options.clone().set("ivshmem_seat", 2)).contains("not among"));
    file.write_all_at(b"something else", 0).unwrap();
    assert!(complaint(&options).contains("all zeros"));
    file.set_len(0).unwrap();
    assert!(complaint(&options).contains("empty"));
}

#[test]
fn a_seat_serves_one_endpoint_at_a_time_and_any_number_in_turn() {
    in_time(|| {
        let (_file, options) = two_seats();
        let mut host = options.open().unwrap();
        for turn in 0..40 {
            let mut visitor = options.open().unwrap();
            assert!(complaint(&options).contains("all 2 seats"));
            assert!(complaint(&options.clone().set("ivshmem_seat", 0)).contains("a process has"));
            if turn % 2 == 0 {
                let peer = visitor.add_peer(&host.address()).unwrap();
                pass(&mut visitor, peer, &mut host, 50_000);
            } else {
                let peer = host.add_peer(&visitor.address()).unwrap();
                pass(&mut host, peer, &mut visitor, 50_000);
            }
        }
    });
}

#[test]
fn a_peer_outside_the_region_is_reached_by_the_next_device() {
    in_time(|| {
        let (_file, options) = two_seats();
        let mut inside = options.devices("ivshmem,shm").open().unwrap();
        let mut outside = loopback("shm").open().unwrap();
        let peer = inside.add_peer(&outside.address()).unwrap();
        // A short message could arrive before the link has opened.
        pass(&mut inside, peer, &mut outside, 50_000);
        assert_eq!(inside.device_of(peer), Some("shm"));
    });
}

#[test]
fn a_peer_that_stops_is_lost_after_the_silence_timeout() {
    in_time(|| {
        let (_file, options) = two_seats();
        let [(mut host, peer), _stopped] = connected(&options.set("silence_timeout", "3s"));
        let error = host.recv(peer, 0, &mut 0u8).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PeerLost);
        assert!(error.to_string().contains("TAGWIRE_SILENCE_TIMEOUT"));
    });
}

/// Changes some of the words that are in use, by one bit or altogether.
fn scribble(file: &File, seed: u64) {
    let mut region = vec![0; LEN];
    file.read_exact_at(&mut region, 0).unwrap();
    let words = region.as_chunks::<8>().0;
    let used: Vec<_> = (0..words.len()).filter(|at| words[*at] != [0; 8]).collect();
    for noise in pattern(8 * 4, seed).as_chunks().0 {
        let noise = u64::from_le_bytes(*noise).rotate_left(seed as u32);
        let at = used[(noise >> 20) as usize % used.len()];
        let change = if seed.is_multiple_of(3) {
            noise
        } else {
            1 << (noise % 64)
        };
        let word = u64::from_le_bytes(words[at]) ^ change;
        file.write_all_at(&word.to_le_bytes(), 8 * at as u64)
            .unwrap();
    }
}

#[test]
fn damage_to_the_region_harms_only_its_links() {
    in_time(|| {
        let mut broken = 0;
        for seed in 0..60 {
            let (file, options) = two_seats();
            let mut host = options.clone().devices("ivshmem,shm").open().unwrap();
            let mut guest = options.open().unwrap();
            let to_host = guest.add_peer(&host.address()).unwrap();
            let to_guest = host.add_peer(&guest.address()).unwrap();
            if seed % 4 != 0 {
                pass(&mut guest, to_host, &mut host, 8);
            }
            for step in 0..12 {
                // Zeros, so that the damage falls on headers and tables.
                drop(guest.isend(to_host, 1, vec![0u8; 3 << step]));
                drop(host.isend(to_guest, 1, vec![0u8; 3 << step]));
                guest.progress();
                scribble(&file, 12 * seed + step);
                drop(host.irecv(None, 1, vec![0u8; 1000]));
                // Long enough for a tick, which is when the tables are read.
                let _ = host.wait_until(Some(Duration::from_micros(1100)), |_| false);
            }
            broken += usize::from(host.is_connected(to_guest).is_err());

            let mut bystander = loopback("shm").open().unwrap();
            let peer = bystander.add_peer(&host.address()).unwrap();
            pass(&mut bystander, peer, &mut host, 1000);
            host.abort();
            guest.abort();
        }
        assert!(broken > 10, "only {broken} links noticed the damage");
    });
}
