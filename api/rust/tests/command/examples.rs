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
