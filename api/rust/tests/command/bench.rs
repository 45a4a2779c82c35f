//! `tagwire bench`. These check what it reports, not how fast anything is.

use crate::harness::*;

const EVERY_TEST: &str = "latency rate bandwidth duplex match put get atomic";

#[test]
fn with_no_test_named_it_prints_a_table_of_four() {
    let out = tagwire("bench --seconds 0.01").finish().success();
    let first_words: Vec<_> = out
        .lines()
        .flat_map(|line| line.split(' ').next())
        .collect();
    assert_eq!(
        first_words,
        ["test", "latency", "rate", "bandwidth", "match"]
    );
    assert!(out.contains("median") && out.contains("p99") && out.contains("4194304"));
}

#[test]
fn json_has_an_object_for_each_test() {
    for (device, size) in [("shm", 13), ("shm", 70_001), ("tcp", 13)] {
        let options = format!("--device {device} --size {size} --depth 50 --seconds 0 --json");
        let out = tagwire(&format!("bench {EVERY_TEST} {options}")).finish();
        let objects = json_lines(&out.success());
        let units: Vec<_> = objects.iter().map(|object| &object["unit"]).collect();
        assert_eq!(
            units,
            ["ns", "Mmsg/s", "GB/s", "GB/s", "ns", "ns", "ns", "ns"]
        );
        for (object, test) in objects.iter().zip(EVERY_TEST.split(' ')) {
            assert!(
                object["test"] == test && object["device"] == device && object["model"] == false
            );
            assert_eq!(object["size"], if test == "atomic" { 8 } else { size });
            assert!(object["value"].as_f64().unwrap() > 0.0);
        }
    }
}

#[test]
fn it_joins_the_job_that_it_was_launched_in() {
    let bench = |ranks: u32| {
        let arguments = "bench latency --size 0 --seconds 0 --json".split(' ');
        tagwire(&format!("run -n {ranks}"))
            .arg(TAGWIRE)
            .args(arguments)
            .finish()
    };
    assert_eq!(json_lines(&bench(3).success()).len(), 1);
    bench(1).fails_with(1, "bench needs two ranks");
}

#[test]
fn bad_arguments_are_explained_once() {
    let outcome = tagwire("bench --device smh").finish();
    outcome.fails_with(1, "did you mean shm?");
    assert_eq!(outcome.err.lines().count(), 1);
    tagwire("bench --device self")
        .finish()
        .fails_with(1, "no other rank");
    tagwire("bench --size 1.5")
        .finish()
        .fails_with(2, "count of bytes");
    tagwire("bench put --size 0")
        .finish()
        .fails_with(1, "0 bytes");
}

#[test]
fn all_ranks_join_the_collectives_and_two_the_other_tests() {
    let tests = ["barrier", "latency", "allreduce", "alltoall"];
    for (ranks, size) in [(2, 8), (3, 70_000)] {
        let options = format!("--ranks {ranks} --size {size} --seconds 0 --json");
        let out = tagwire(&format!("bench {} {options}", tests.join(" "))).finish();
        let objects = json_lines(&out.success());
        assert_eq!(Vec::from_iter(objects.iter().map(|it| &it["test"])), tests);
        assert!(objects[0]["size"] == 0 && objects[3]["size"] == size);
        assert!(objects.iter().all(|it| it["value"].as_f64().unwrap() > 0.0));
    }
    tagwire("bench allreduce --size 12")
        .finish()
        .fails_with(1, "a multiple of 8");
    tagwire(&format!("run -n 2 {TAGWIRE} bench barrier --ranks 3"))
        .finish()
        .fails_with(1, "the launcher started 2");
}
