//! `tagwire run --keep-going`.

use std::env;

use tagwire::{Job, Options};

use crate::harness::*;

/// Passes alone, as a job of one, and is the rank of the tests below.
#[test]
fn the_survivors_of_rank_1_count_themselves() {
    let mut job = Job::with_options(&Options::new().devices("shm")).unwrap();
    let (rank, size) = (job.rank(), job.size());
    match (rank, env::var("ENDING").as_deref()) {
        (1, Ok("abort")) => job.abort(9),
        (1, _) => panic!("rank 1 gives up"),
        _ => {}
    }
    if size > 1 {
        let error = job.barrier().unwrap_err().to_string();
        assert!(error.contains("rank_1_has_ended"), "{error}");
        assert!(job.world().barrier().is_err());
    }
    let mut living = job.world().survivors().unwrap();
    let ranks = job.group(&mut living).all_gather_vec(&[rank]).unwrap();
    assert!(
        ranks
            .into_vec()
            .into_iter()
            .eq((0..size).filter(|it| *it != 1))
    );
    println!("rank {rank} is done");
}

fn launch(ending: &str) -> Outcome {
    let rank = "keep_going::the_survivors_of_rank_1_count_themselves";
    let mut job = tagwire("run -n 3 --keep-going");
    job.arg(env::current_exe().unwrap());
    job.args(["--exact", "--nocapture", rank]);
    job.env("ENDING", ending).finish()
}

#[test]
fn a_rank_that_panics_leaves_the_others_running() {
    let outcome = launch("panic");
    outcome.fails_with(101, "rank 1 exited with status 101");
    assert_eq!(outcome.out.matches(" is done").count(), 2, "{outcome:?}");
}

#[test]
fn an_abort_still_ends_the_job() {
    launch("abort").fails_with(9, "rank 1 ended the job with status 9");
}

#[test]
fn each_failure_is_reported_and_the_first_gives_the_status() {
    // Rank 1 goes on once the launcher has refused its barrier, and so has seen rank 0 end.
    let script = "[ $PMI_RANK = 0 ] && exit 3
        echo cmd=barrier_in >&$PMI_FD; read -r reply <&$PMI_FD; kill -9 $$";
    let outcome = tagwire("run -n 2 --keep-going bash -c")
        .arg(script)
        .finish();
    outcome.fails_with(3, "rank 0 exited with status 3");
    outcome.fails_with(3, "rank 1 was killed by SIGKILL");
}
