//! How a `Job` finds its launcher, and behaves under ours.

use std::sync::mpsc::{self, RecvTimeoutError::Timeout};
use std::time::Duration;
use std::{env, thread};

use tagwire::{Job, Options};

use crate::harness::*;

/// Passes alone, as a job of one, and is the rank of the test below.
#[test]
fn a_ring_goes_round_while_ranks_wait_in_a_barrier() {
    let mut job = Job::with_options(&Options::new().devices("shm")).unwrap();
    let (rank, size) = (job.rank(), job.size());
    let (next, previous) = (
        job.peer((rank + 1) % size),
        job.peer((rank + size - 1) % size),
    );
    assert_eq!(job.rank_of(next), Some((rank + 1) % size));

    // Rank 0 is long asleep in the barrier when its message is first asked for.
    let sent = job.isend(next, 1, vec![rank as u8; 1 << 20]).unwrap();
    let mut received = vec![0xff_u8; 1 << 20];
    if rank == 0 {
        job.barrier().unwrap();
        job.recv(previous, 1, &mut received[..]).unwrap();
    } else {
        thread::sleep(Duration::from_millis(50));
        job.recv(previous, 1, &mut received[..]).unwrap();
        job.barrier().unwrap();
    }
    job.wait(sent).unwrap();
    assert!(
        received
            .iter()
            .all(|byte| usize::from(*byte) == (rank + size - 1) % size)
    );
    if size > 1 {
        assert!(
            Job::from_env().is_err(),
            "the launcher has one session with each rank"
        );
    }
    println!("rank {rank} of {size} is done");
}

#[test]
fn a_barrier_keeps_the_endpoint_going() {
    let rank = "job::a_ring_goes_round_while_ranks_wait_in_a_barrier";
    for key in ["", "00112233445566778899aabbccddeeff"] {
        let mut job = tagwire("run -n 3");
        job.arg(env::current_exe().unwrap())
            .args(["--exact", "--nocapture", rank]);
        let out = job.env("TAGWIRE_JOB_KEY", key).finish().success();
        assert_eq!(out.matches("of 3 is done").count(), 3);
    }
}

/// Passes alone, and is the rank of the test below. Only a timer resends what rank 0 drops.
#[test]
fn lost_packets_are_resent_from_a_barrier_that_signals_interrupt() {
    extern "C" fn ignore(_: libc::c_int) {}
    let lossy = Options::new()
        .devices("udp")
        .set("TAGWIRE_INTERFACES", "127.0.0.1")
        .set("TAGWIRE_KEEPALIVE", "1h")
        .set("TAGWIRE_DROP_PERCENT", "30");
    let mut job = Job::with_options(&lossy).unwrap();
    let (first, last) = (job.peer(0), job.peer(job.size() - 1));
    // SAFETY: the handler does nothing, and neither call takes a pointer to data.
    let waiter = unsafe {
        libc::signal(libc::SIGURG, ignore as *const () as libc::sighandler_t);
        libc::pthread_self() as usize
    };
    let (running, stopped) = mpsc::channel::<()>();
    thread::scope(move |scope| {
        let _running = running;
        scope.spawn(move || {
            while stopped.recv_timeout(Duration::from_micros(200)) == Err(Timeout) {
                // SAFETY: the scope keeps that thread alive.
                unsafe { libc::pthread_kill(waiter as libc::pthread_t, libc::SIGURG) };
            }
        });
        for round in 0..20u32 {
            let sent = (job.rank() == 0).then(|| job.isend(last, 1, Box::new(round)).unwrap());
            if job.rank() == job.size() - 1 {
                let mut heard = u32::MAX;
                job.recv(first, 1, &mut heard).unwrap();
                assert_eq!(heard, round);
            }
            job.barrier().unwrap();
            sent.map(|sent| job.wait(sent).unwrap());
        }
    });
}

#[test]
fn a_barrier_keeps_the_timers_going_under_signals() {
    let rank = "job::lost_packets_are_resent_from_a_barrier_that_signals_interrupt";
    let mut job = tagwire("run -n 2");
    job.arg(env::current_exe().unwrap()).args(["--exact", rank]);
    assert_eq!(job.finish().success().matches("1 passed").count(), 2);
}

#[test]
fn bench_does_not_measure_each_rank_of_an_unserved_job_alone() {
    let outcome = tagwire("bench").env("SLURM_STEP_NUM_TASKS", "2").finish();
    outcome.fails_with(1, "srun --mpi=pmi2");
}

#[test]
fn ranks_may_run_one_job_after_another() {
    let mut job = tagwire("run -n 3 sh -c");
    let out = job.arg("\"$0\" && \"$0\"").arg(example("stencil")).finish();
    assert_eq!(out.success().matches("on 3 ranks").count(), 2);
}

#[test]
fn a_rank_that_never_joins_does_not_hang_the_job() {
    let mut job = tagwire("run -n 2 sh -c");
    let outcome = job
        .arg("[ $PMI_RANK = 1 ] || exec \"$0\"")
        .arg(example("stencil"))
        .finish();
    outcome.fails_with(1, "rank 1 exited while others wait for it");
}

#[test]
fn a_launcher_that_cannot_be_used_is_explained() {
    let cases = [
        ("SLURM_STEP_NUM_TASKS=4", "srun --mpi=pmi2"),
        ("PMI_FD=0 PMI_RANK=0 PMI_SIZE=2", "PMI_FD=0"),
        ("PMI_FD=0 PMI_RANK=2 PMI_SIZE=2", "rank 2 of 2"),
        ("PMI_FD=0 PMI_RANK=x PMI_SIZE=2", "PMI_RANK=\"x\""),
        (
            "PMIX_NAMESPACE=n TAGWIRE_PMIX_LIBRARY=/none",
            "set TAGWIRE_PMIX_LIBRARY",
        ),
    ];
    for (variables, message) in cases {
        let variables = variables.split(' ').flat_map(|pair| pair.split_once('='));
        program(example("stencil"))
            .envs(variables)
            .finish()
            .fails_with(1, message);
    }
}
