//! `tagwire run`, with shell scripts for ranks.

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use crate::harness::*;

fn ranks(options: &str, script: &str) -> Command {
    let mut command = tagwire(&format!("run {options} sh -c"));
    command.arg(script);
    command
}

#[test]
fn each_rank_learns_its_place_and_stays_on_loopback() {
    let mut job = ranks("-n 3", "echo $PMI_RANK/$PMI_SIZE $TAGWIRE_INTERFACES");
    let out = job.env_remove("TAGWIRE_INTERFACES").finish().success();
    assert_eq!(sorted_lines(&out), ["0/3 lo", "1/3 lo", "2/3 lo"]);
}

#[test]
fn arguments_after_the_program_are_its_own() {
    let out = tagwire("run -n 1 printf %s, -n --bind --help").finish();
    assert_eq!(out.success(), "-n,--bind,--help,");
}

#[test]
fn lines_of_different_ranks_are_not_mixed() {
    let script = "yes $PMI_RANK$PMI_RANK$PMI_RANK$PMI_RANK$PMI_RANK$PMI_RANK | head -n 30000";
    let out = ranks("-n 4", script).finish().success();
    for whole in ["000000", "111111", "222222", "333333"] {
        assert_eq!(out.lines().filter(|line| *line == whole).count(), 30000);
    }
}

#[test]
fn input_goes_to_the_first_rank_and_errors_stay_apart() {
    let mut job = ranks("-n 2", "echo $PMI_RANK:$(cat) >&2");
    let mut job = job.stdin(Stdio::piped()).spawn().unwrap();
    job.stdin.take().unwrap().write_all(b"hello").unwrap();
    let outcome = job.finish();
    assert_eq!(sorted_lines(&outcome.err), ["0:hello", "1:"]);
    assert_eq!(outcome.success(), "");
}

#[test]
fn a_failing_rank_stops_the_rest_and_gives_its_status() {
    let job = |end| format!("[ $PMI_RANK = 1 ] && {end}; trap '' TERM; sleep 600");
    let outcome = ranks("-n 3 --grace 0.1", &job("exit 7")).finish();
    outcome.fails_with(7, "rank 1 exited with status 7");
    let outcome = ranks("-n 3 --grace 0.1", &job("kill -9 $$")).finish();
    outcome.fails_with(137, "rank 1 was killed by SIGKILL");
}

#[test]
fn signals_are_forwarded() {
    for (name, number) in [("TERM", libc::SIGTERM), ("USR1", libc::SIGUSR1)] {
        let script = format!("trap 'echo caught; exit' {name}; echo; while :; do sleep 1; done");
        let mut job = ranks("-n 2 --grace 60", &script).spawn().unwrap();
        await_lines(&mut job, 2);
        signal(job.id(), number);
        assert!(job.finish().out.contains("caught"), "{name}");
    }
}

#[test]
fn nothing_outlives_a_killed_launcher() {
    // Rank 0 and its child hold the reader open; the launcher's copy goes when it dies.
    let (reader, mut writer) = io::pipe().unwrap();
    let script = "trap '' TERM HUP; exec 9<&0; sleep 600 & echo; wait";
    let mut job = ranks("-n 2", script).stdin(reader).spawn().unwrap();
    await_lines(&mut job, 2);
    job.kill().unwrap();
    job.wait().unwrap();
    let broken = in_time(move || io::copy(&mut io::repeat(0), &mut writer).unwrap_err());
    assert_eq!(broken.unwrap().kind(), io::ErrorKind::BrokenPipe);
}

#[test]
fn a_background_process_does_not_hold_up_the_end() {
    let out = ranks("-n 1", "sleep 600 & printf done").finish().success();
    assert_eq!(out, "done");
}

#[test]
fn a_program_that_cannot_start_is_named() {
    let outcome = tagwire("run -n 2 no-such-program").finish();
    outcome.fails_with(127, "cannot start \"no-such-program\"");
    assert_eq!(outcome.err.lines().count(), 1);
    tagwire("run -n 2 /").finish().fails_with(126, "\"/\"");
    tagwire("run -n 0 true").finish().fails_with(2, "--ranks");
}

#[test]
fn the_count_may_be_given_as_to_mpirun() {
    let out = tagwire("run -np 2 echo -np").finish().success();
    assert_eq!(out, "-np\n-np\n");
    assert_eq!(tagwire("run -n 1 echo -np 2").finish().success(), "-np 2\n");
}

#[test]
fn each_line_can_be_labelled_with_its_rank() {
    let outcome = ranks("-n 2 --label", "printf 'one\\ntwo'; echo fault >&2").finish();
    assert_eq!(sorted_lines(&outcome.err), ["[0] fault", "[1] fault"]);
    let lines = ["[0] one", "[0] two", "[1] one", "[1] two"];
    assert_eq!(sorted_lines(&outcome.success()), lines);
    let halves = ranks("-n 1 -l", "printf half; sleep 1; echo ' a line'").finish();
    assert_eq!(halves.success(), "[0] half a line\n");
}

#[test]
fn a_time_limit_ends_a_job_even_if_no_one_reads_its_output() {
    let outcome = ranks("-n 2 --timeout 200ms", "sleep 600").finish();
    outcome.fails_with(124, "the job has run for 200ms (--timeout)");
    ranks("-n 2 --timeout 1h", "true").finish().success();
    ranks("-n 2 --timeout 0", "true")
        .finish()
        .fails_with(2, "10min");

    let (_reader, writer) = io::pipe().unwrap();
    let mut job = ranks("-n 2 --timeout 300ms --grace 0.1", "yes");
    job.stdout(writer.try_clone().unwrap());
    job.stderr(writer.try_clone().unwrap());
    assert_eq!(job.finish().status, Some(124));
    let mut job = ranks("-n 2 --timeout 300ms --grace 2", "yes");
    let outcome = job.stdout(writer).finish();
    outcome.fails_with(124, "the job has run for 300ms (--timeout)");
}

#[cfg(target_os = "linux")]
#[test]
fn output_that_cannot_be_written_is_an_error() {
    let full = std::fs::File::create("/dev/full").unwrap();
    let outcome = ranks("-n 1", "echo result").stdout(full).finish();
    outcome.fails_with(1, "cannot write the job's output");
}

#[cfg(target_os = "linux")]
#[test]
fn ranks_are_pinned_only_on_request() {
    let script = "grep Cpus_allowed_list /proc/self/status | cut -f2";
    let ours = program("sh").args(["-c", script]).finish().success();
    assert_eq!(ranks("-n 2", script).finish().success(), ours.repeat(2));

    let allowed = tagwire::raw::affinity::allowed_cpus().unwrap();
    let expected = format!("{}\n{}", allowed[0], allowed[1 % allowed.len()]);
    let pinned = ranks("-n 2 --bind", script).finish().success();
    assert_eq!(sorted_lines(&pinned), sorted_lines(&expected));
}

#[test]
fn a_reader_that_has_stopped_does_not_keep_the_launcher_from_ending() {
    // In the second job every rank has ended, with its output still on the way.
    for script in ["yes", "yes | head -c 100000"] {
        let (mut reader, writer) = io::pipe().unwrap();
        let mut job = ranks("-n 2 --grace 0.1", script);
        job.stdout(writer.try_clone().unwrap()).stderr(writer);
        let job = job.spawn().unwrap();
        reader.read_exact(&mut [0]).unwrap();
        thread::sleep(Duration::from_millis(300));
        signal(job.id(), libc::SIGTERM);
        assert_eq!(job.finish().status, Some(128 + libc::SIGTERM), "{script}");
    }
}

#[test]
fn output_waits_for_room_in_a_non_blocking_stream() {
    let (mut reader, writer) = UnixStream::pair().unwrap();
    writer.set_nonblocking(true).unwrap();
    let job = ranks("-n 2", "yes | head -c 1000000")
        .stdout(OwnedFd::from(writer))
        .spawn();
    thread::sleep(Duration::from_millis(300));
    let copied = in_time(move || io::copy(&mut reader, &mut io::sink()).unwrap());
    job.unwrap().finish().success();
    assert_eq!(copied, Some(2_000_000));
}

#[test]
fn ranks_get_the_descriptor_limit_that_the_launcher_was_given() {
    let script = "ulimit -Sn 64 && exec \"$0\" run -n 30 sh -c 'ulimit -Sn'";
    let out = program("sh").args(["-c", script, TAGWIRE]).finish();
    assert_eq!(out.success(), "64\n".repeat(30));
}
