//! Counts the instructions of the other tests at two sizes, which unlike their time is exact.

use std::process::{self, Command};
use std::{env, fs};

use tagwire_simulation::random::unless_short;

fn instructions(test: &str, size: u64) -> f64 {
    let file = format!("{}/{test}-{}", env!("CARGO_TARGET_TMPDIR"), process::id());
    let output = Command::new("valgrind")
        .args(["--tool=cachegrind", "--cache-sim=no"])
        .arg(format!("--cachegrind-out-file={file}"))
        .arg(env::current_exe().unwrap())
        .args(["--exact", test])
        .env("SIZE", size.to_string())
        .output()
        .expect("valgrind is installed");
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(said.contains("ok. 1 passed"), "{output:?}");
    let counts = fs::read_to_string(&file).unwrap();
    fs::remove_file(file).unwrap();
    let total = counts.rsplit_once("summary:").unwrap().1;
    total.trim().parse().unwrap()
}

#[test]
#[ignore = "needs valgrind: run by `make simulation`"]
fn ten_times_as_many_cost_about_ten_times_as_much() {
    let mut too_steep = Vec::new();
    for (test, largest) in [
        ("an_unused_peer_costs_at_most_128_bytes", 100_000),
        ("every_peer_is_heard_from", 100_000),
        ("one_peer_is_heard_among_idle_ones", 100_000),
        ("messages_wait_for_their_receives", 100_000),
        ("receives_wait_for_their_messages", 100_000),
        (
            "peers_that_come_and_go_take_no_more_room_and_no_waiting_message_changes_hands",
            10_000,
        ),
        ("triggers_fire_one_by_one", 100_000),
        ("a_crowd_counts_on_one_word_through_loss", 3000),
    ] {
        let large = unless_short(largest, largest / 10);
        let [fixed, few, many] = [1, large / 10, large].map(|size| instructions(test, size));
        let (growth, each) = (
            (many - fixed) / (few - fixed),
            (many - fixed) / large as f64,
        );
        println!("{test}: {growth:.1} times at {large}; {each:.0} instructions each");
        too_steep.extend((growth > 15.0).then_some(test));
    }
    assert!(too_steep.is_empty(), "{too_steep:?}");
}
