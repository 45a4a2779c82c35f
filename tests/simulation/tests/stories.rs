//! Whole clusters under random operations and faults. `TRACE=1` prints each step.

use tagwire_simulation::cluster::{Scale, Story};
use tagwire_simulation::random::{Choices, Random, for_seeds, unless_short};

fn tell(random: &mut Random, processes: usize, longest: usize, steps: usize) {
    let mut story = Story::new(random, Scale { processes, longest });
    (0..steps).for_each(|_| story.step(random));
    let totals = story.finish();
    assert!(totals.succeeded > 0, "{totals:?}");
}

fn small_cluster(seed: u64) {
    let random = &mut Random::new(seed);
    let (processes, steps) = (random.pick(&[2, 2, 3, 6]), random.pick(&[100, 400]));
    tell(random, processes, 60_000, steps);
}

#[test]
fn small_clusters_deliver_once_and_in_order_or_say_why_not() {
    for_seeds(200, small_cluster);
}

#[test]
#[ignore = "long: run by `make simulation`"]
fn thousands_more_do_too() {
    for_seeds(unless_short(10_000, 1000), small_cluster);
}

fn parting_cluster(seed: u64) {
    let random = &mut Random::new(seed);
    let (processes, longest) = (random.pick(&[2, 3, 5]), 20_000);
    let mut story = Story::new(random, Scale { processes, longest });
    (0..random.pick(&[0, 20, 100])).for_each(|_| story.step(random));
    story.part(random);
    story.finish();
}

#[test]
fn what_was_reported_complete_outlasts_its_senders_close() {
    for_seeds(200, parting_cluster);
}

#[test]
#[ignore = "long: run by `make simulation`"]
fn it_does_in_thousands_more_too() {
    for_seeds(unless_short(5000, 500), parting_cluster);
}

#[test]
#[ignore = "long: run by `make simulation`"]
fn messages_of_several_megabytes_do_too() {
    for_seeds(unless_short(100, 10), |seed| {
        tell(&mut Random::new(seed), 3, 3 << 20, 300);
    });
}

#[test]
#[ignore = "long: run by `make simulation`"]
fn a_cluster_of_1024_does_too() {
    for_seeds(unless_short(8, 1), |seed| {
        tell(&mut Random::new(seed), 1024, 30_000, 50_000);
    });
}

#[test]
fn so_do_those_whose_checkpoints_once_met_a_stale_call_or_an_outage() {
    [1131, 2185, 2718, 2847, 2934, 3934]
        .into_iter()
        .for_each(small_cluster);
}
