//! The examples check their own answers; here they run as jobs.

use crate::harness::*;

fn launch(name: &str, ranks: u32, device: &str) -> String {
    let mut job = tagwire(&format!("run -n {ranks}"));
    job.arg(example(name)).env("TAGWIRE_DEVICES", device);
    job.finish().success()
}

#[test]
fn ping_pong() {
    assert!(launch("ping_pong", 2, "shm").contains("rank 0 last heard of hit 2000\n"));
    let source = include_str!("../../examples/ping_pong.rs");
    assert!(source.lines().count() <= 15);
    let readme = concat!(env!("CARGO_MANIFEST_DIR"), "/../../README.md");
    assert!(std::fs::read_to_string(readme).unwrap().contains(source));
}

#[test]
fn stencil() {
    assert!(launch("stencil", 5, "shm").contains("on 5 ranks"));
    assert!(launch("stencil", 2, "tcp").contains("on 2 ranks"));
}

#[test]
fn hash_table() {
    assert!(launch("hash_table", 3, "shm").contains("3 ranks"));
    assert!(launch("hash_table", 2, "tcp").contains("2 ranks"));
}

#[test]
fn squares() {
    assert_eq!(
        launch("squares", 3, "shm")
            .matches("add up to 338350")
            .count(),
        3
    );
}

const DEVICES: [&str; 3] = ["shm", "tcp", "udp"];

#[test]
fn conjugate_gradient() {
    let lines = DEVICES.map(|device| launch("conjugate_gradient", 3, device));
    assert!(lines[0].contains("on 3 ranks") && lines.iter().all(|line| *line == lines[0]));
}

#[test]
fn sample_sort() {
    for (device, ranks) in DEVICES.into_iter().zip([5, 4, 3]) {
        let line = format!("in order on {ranks} ranks");
        assert!(launch("sample_sort", ranks, device).contains(&line));
    }
}

#[test]
fn farm() {
    for device in DEVICES {
        let mut job = tagwire("run -n 4 --keep-going");
        job.arg(example("farm")).args(["0", "3"]);
        let outcome = job.env("TAGWIRE_DEVICES", device).finish();
        outcome.fails_with(137, "rank 0 was killed by SIGKILL");
        outcome.fails_with(137, "rank 3 was killed by SIGKILL");
        assert_eq!(outcome.out, "78498 primes, with 2 of 4 ranks left\n");
    }
}

#[test]
fn service() {
    for device in DEVICES {
        assert!(launch("service", 1, device).contains("6 clients left and 3 crashed\n"));
    }
}
