//! `tagwire inspect`, the summary at a close and `tagwire trace`, on jobs of this very program.

use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use serde_json::Value;
use tagwire::{Job, Op, Options, SharedEndpoint};

use crate::harness::*;

const SECRET_PAYLOAD: &[u8; 12] = b"confidential";
const KEY: &str = "00112233445566778899aabbccddeeff";

/// Passes alone, and is the rank of the tests below, which choose its `PLAY`.
#[test]
fn rank() {
    let mut job = Job::with_options(&Options::new().devices("shm")).unwrap();
    let (rank, next) = (job.rank(), job.peer((job.rank() + 1) % job.size()));
    // The test harness's own line comes before this one.
    println!("\npid {}", std::process::id());
    match (&*env::var("PLAY").unwrap_or_default(), rank) {
        ("wrong tag", 0) => {
            job.send(next, 7, SECRET_PAYLOAD).unwrap();
            job.barrier().unwrap();
        }
        ("wrong tag, and leave", 0) => job.send(next, 7, SECRET_PAYLOAD).unwrap(),
        ("wrong tag, and leave", _) => {
            eprintln!("{}", job.recv(next, 8, &mut [0u8; 12]).unwrap_err());
            assert_eq!(job.connect(next).unwrap_err().peer(), Some(next));
        }
        ("collective", 0) => {
            job.world().barrier().unwrap();
            job.world()
                .all_reduce_one(1u8, tagwire::reduction::Sum)
                .unwrap();
        }
        ("collective", _) => {
            job.world().barrier().unwrap();
            job.recv(next, 8, &mut ()).unwrap();
        }
        ("one fails", 2) => std::process::exit(3),
        ("one fails", _) => _ = job.recv_from(1 - rank, 8, &mut ()).unwrap(),
        ("dropped receive", _) => {
            let (endpoint, _ranks) = job.into_parts();
            let endpoint = SharedEndpoint::new(endpoint).unwrap();
            let dropped = endpoint.recv(None, 5, vec![0u8; 1]);
            let send = endpoint.start(Op::send(next, 5, 1u8).synchronous());
            send.wait().unwrap();
            drop(dropped);
            endpoint.recv(None, 5, vec![0u8; 1]).wait().unwrap();
        }
        ("compute", 0) => {
            job.connect(next).unwrap();
            thread::sleep(Duration::from_secs(600));
        }
        ("probe", _) => job
            .wait_until(None, |it| it.probe(next, 8).unwrap().is_some())
            .unwrap(),
        ("", _) => {
            let early = job.irecv(None, 5, vec![0u8; 100]).unwrap();
            job.barrier().unwrap();
            let sends: Vec<_> = (0..10)
                .map(|_| job.isend(next, 5, vec![0u8; 100]).unwrap())
                .collect();
            job.wait(early).unwrap();
            (1..10).for_each(|_| _ = job.recv(None, 5, &mut [0u8; 100]).unwrap());
            sends
                .into_iter()
                .for_each(|send| _ = job.wait(send).unwrap());
            job.barrier().unwrap();
        }
        _ => eprintln!("{}", job.recv(next, 8, &mut [0u8; 12]).unwrap_err()),
    }
}

fn job(options: &str, play: &str) -> Command {
    let mut job = tagwire(&format!("run {options}"));
    job.arg(env::current_exe().unwrap())
        .env("PLAY", play)
        .env("TAGWIRE_JOB_KEY", KEY);
    job.args(["--exact", "--nocapture", "diagnosis::rank"]);
    job
}

/// A job that never ends by itself.
struct Stuck {
    launcher: Child,
    /// By rank.
    ids: Vec<u32>,
}

impl Stuck {
    fn start(ranks: usize, play: &str) -> Self {
        use std::io::{BufRead, BufReader};
        let mut launcher = job(&format!("-n {ranks} --label"), play).spawn().unwrap();
        let lines = BufReader::new(launcher.stdout.take().unwrap())
            .lines()
            .map_while(Result::ok);
        let parse = |line: String| {
            Some((
                line.get(1..2)?.to_owned(),
                line.split_once("] pid ")?.1.parse().ok()?,
            ))
        };
        let mut ids: Vec<(String, u32)> =
            in_time(move || lines.filter_map(parse).take(ranks).collect()).unwrap();
        ids.sort();
        let ids = ids.into_iter().map(|(_, id)| id).collect();
        Self { launcher, ids }
    }

    fn inspect(&self, options: &str) -> Command {
        let mut command = tagwire(&format!("inspect {options}"));
        command.args(self.ids.iter().map(u32::to_string));
        command
    }

    #[track_caller]
    fn await_report(&self, text: &str) -> String {
        let start = Instant::now();
        loop {
            let report = self.inspect("").finish().success();
            if report.contains(text) {
                return report;
            }
            assert!(start.elapsed().as_secs() < 60, "no {text:?} in {report}");
            thread::sleep(Duration::from_millis(200));
        }
    }
}

/// The launcher's guard then kills the ranks.
impl Drop for Stuck {
    fn drop(&mut self) {
        _ = (self.launcher.kill(), self.launcher.wait());
    }
}

const WRONG_TAG: &str = " s for tag 8 from rank 0; a message with tag 7 from rank 0 is unmatched";

#[test]
fn a_wrong_tag_is_shown_and_no_payload_or_secret() {
    let job = Stuck::start(2, "wrong tag");
    let report = job.await_report(WRONG_TAG);
    assert!(
        report.contains("likely cause: rank 1 has waited "),
        "{report}"
    );
    assert!(
        report.contains("link to rank 0 on this host: open over shm"),
        "{report}"
    );

    job.await_report("is unmatched; rank 0 waits for the other ranks in Job::barrier");

    let objects = json_lines(&job.inspect("--json").finish().success());
    assert!(objects[0]["state"] == "barrier" && objects[1]["state"] == "polling");
    let (wait, message) = (&objects[1]["waits"][0], &objects[1]["unmatched"][0]);
    assert_eq!(
        (&wait["label"]["tag"], &wait["peer"]["number"]),
        (&"0x8".into(), &0.into())
    );
    assert_eq!(
        (&message["label"]["tag"], &message["bytes"]),
        (&"0x7".into(), &12.into())
    );
    assert!(wait["seconds"].as_f64().unwrap() >= 1.0 && objects[0]["waits"][0].is_null());

    let files = fs::read_dir(format!("/proc/{}/fd", job.ids[1]))
        .unwrap()
        .flatten();
    let is_board = |it: &_| {
        fs::read_link(it).is_ok_and(|to| to.to_string_lossy().contains("status-of-tagwire"))
    };
    let board = fs::read(files.map(|it| it.path()).find(is_board).unwrap()).unwrap();
    let key = u128::from_str_radix(KEY, 16).unwrap().to_be_bytes();
    let id = u64::from_str_radix(&objects[1]["endpoint"].as_str().unwrap()[2..], 16).unwrap();
    let holds = |bytes: &[u8]| board.windows(bytes.len()).any(|it| it == bytes);
    assert!(holds(&id.to_ne_bytes()));
    assert!(
        !holds(SECRET_PAYLOAD) && !holds(&key) && !holds(&tagwire::JobKey(key).secret_of(id).0)
    );

    let mut watcher = job.inspect("--json --watch=100ms").spawn().unwrap();
    await_lines(&mut watcher, 6);
    watcher.stdout = None;
    watcher.finish().success();
}

#[test]
fn a_rank_that_computes_or_is_stopped_is_named() {
    let job = Stuck::start(2, "compute");
    job.await_report("for tag 8 from rank 0; rank 0 has not polled for ");
    signal(job.ids[0], libc::SIGSTOP);
    job.await_report("for tag 8 from rank 0; rank 0 is stopped");
}

#[test]
fn a_circle_of_receives_or_probes_is_named_once() {
    let circle = "rank 0 waits for rank 1, which waits for rank 2, which waits for rank 0";
    for (play, wait) in [
        ("receive", "s for tag 8"),
        ("probe", "s in a probe for tag 8"),
    ] {
        let report = Stuck::start(3, play).await_report(circle);
        let counts = ["likely cause", wait].map(|text| report.matches(text).count());
        assert_eq!(counts, [1, 3], "{report}");
    }
}

#[test]
fn a_collective_is_named_by_its_call() {
    let report = Stuck::start(2, "collective")
        .await_report(" for tag 8 from rank 0; a message of AllReduce (call 2 of group ");
    assert!(
        report.contains(" s in AllReduce (call 2 of group "),
        "{report}"
    );
}

#[test]
fn a_process_with_no_endpoint_is_explained() {
    let mut sleeper = program("sleep").arg("600").spawn().unwrap();
    let inspect = |id| tagwire(&format!("inspect {id}")).finish();
    let alive = inspect(sleeper.id());
    _ = (sleeper.kill(), sleeper.wait());
    alive.fails_with(1, "it has none open");
    inspect(u32::MAX).fails_with(1, "there is no such process");
}

#[test]
fn a_time_limit_prints_the_waits() {
    // On a busy machine the ranks may need longer to get there.
    let found = [2, 8, 30].into_iter().any(|seconds| {
        let outcome = job(&format!("-n 2 --timeout {seconds}"), "wrong tag").finish();
        outcome.fails_with(124, "(--timeout)");
        outcome.err.contains(WRONG_TAG)
    });
    assert!(found);
}

#[test]
fn a_time_limit_ends_the_survivors_of_a_failure() {
    let found = [2, 8, 30].into_iter().any(|seconds| {
        let options = format!("-np 3 --keep-going --label --timeout {seconds}");
        let outcome = job(&options, "one fails").finish();
        assert!(outcome.err.contains("(--timeout)"), "{outcome:?}");
        outcome.status == Some(3)
            && outcome.out.contains("\n[2] pid ")
            && outcome
                .err
                .contains("rank 0 waits for rank 1, which waits for rank 0")
    });
    assert!(found);
}

#[test]
fn a_receive_from_a_rank_that_has_left_names_what_it_left() {
    let outcome = job("-n 2", "wrong tag, and leave").finish();
    assert_eq!(outcome.status, Some(0), "{outcome:?}");
    let error = outcome.err.trim();
    assert!(error.starts_with("rank 0 on this host: "), "{error}");
    assert!(
        error.ends_with("; a message with tag 7 from it is unmatched"),
        "{error}"
    );
}

#[test]
fn a_normal_run_prints_nothing_and_a_summary_names_the_device() {
    assert_eq!(
        job("-n 2", "")
            .env("TAGWIRE_STALL_WARNING", "1h")
            .finish()
            .err,
        ""
    );
    let said = job("-n 2", "").env("TAGWIRE_STATS", "On").finish().err;
    let totals = "sent 10 messages (1000 bytes), received 10 messages (1000 bytes)";
    for line in [
        format!(" rank 1] {totals}, over shm\n"),
        format!(" rank 1]   rank 0 on this host, over shm: {totals}\n"),
    ] {
        assert!(said.contains(&line), "{said}");
    }
}

#[test]
fn summaries_gather_in_a_file_as_json() {
    let folder = Folder::new("summaries");
    let file = folder.join("stats");
    let mut ranks = job("-n 3", "");
    ranks
        .env("TAGWIRE_STATS", "json")
        .env("TAGWIRE_STATS_FILE", &file);
    assert_eq!(ranks.finish().err, "");
    let mut objects = json_lines(&fs::read_to_string(file).unwrap());
    objects.sort_by_key(|it| it["rank"].as_u64());
    assert_eq!(objects.len(), 3);
    let peers = objects[2]["peers"].as_array().unwrap();
    let next = peers.iter().find(|it| it["number"] == 0).unwrap();
    assert_eq!(
        (&next["device"], &next["eager_sent"]["bytes"]),
        (&"shm".into(), &1000.into())
    );
    assert_eq!(objects[2]["total"]["eager_received"]["count"], 10);

    let outcome = ranks
        .env("TAGWIRE_STATS_FILE", folder.join("no/such"))
        .finish();
    outcome.fails_with(101, "no/such\" (TAGWIRE_STATS_FILE)");
}

#[test]
fn a_timeline_has_an_arrow_from_each_send_to_its_receive() {
    let folder = Folder::new("traces");
    let merge = |path: &str| tagwire("trace").arg(path).current_dir(&*folder).finish();
    merge(".").fails_with(1, "TAGWIRE_TRACE");
    job("-n 3", "")
        .env("TAGWIRE_TRACE", folder.join("job"))
        .finish()
        .success();
    assert!(
        merge("job")
            .success()
            .contains("60 operations of 3 endpoints, and joins 30 messages")
    );
    merge("trace.json").fails_with(1, "is not a trace");

    let timeline: Value = fs::read_to_string(folder.join("trace.json"))
        .unwrap()
        .parse()
        .unwrap();
    let events = timeline["traceEvents"].as_array().unwrap();
    let of = |phase: &'static str| events.iter().filter(move |it| it["ph"] == phase);
    let time = |event: &Value, name: &str| event[name].as_f64().unwrap();
    // The operation comes first, and any mark within it last.
    let slices_under = |end: &Value| -> Vec<_> {
        let encloses =
            |it: &&Value| (0.0..time(it, "dur")).contains(&(time(end, "ts") - time(it, "ts")));
        let row = of("X").filter(|it| it["tid"] == end["tid"]);
        row.filter(encloses).collect()
    };
    assert_eq!((of("s").count(), of("f").count()), (30, 30));
    for (start, finish) in of("s").zip(of("f")) {
        let [from, to] = [start, finish].map(|it| it["pid"].as_u64().unwrap() - 1);
        assert!(start["id"] == finish["id"] && time(start, "ts") < time(finish, "ts"));
        assert_eq!(to, (from + 1) % 3);
        let (&[send], &[receive, ref mark @ ..]) =
            (&slices_under(start)[..], &slices_under(finish)[..])
        else {
            panic!(
                "the arrow {} is bound to no operation, or to several",
                start["id"]
            );
        };
        assert_eq!(send["name"], format!("send to rank {to}"));
        assert_eq!(receive["name"], format!("receive from rank {from}"));
        assert_eq!(receive["args"]["matched by"], "tag 5");
        assert!(time(send, "ts") < time(mark.last().unwrap_or(&receive), "ts"));
    }
}

#[test]
fn a_message_is_joined_to_the_receive_that_kept_it() {
    let folder = Folder::new("returned");
    let mut ranks = job("-n 1", "dropped receive");
    ranks.env("TAGWIRE_TRACE", &*folder).finish().success();
    let said = tagwire("trace .").current_dir(&*folder).finish().success();
    assert!(
        said.contains("3 operations of 1 endpoint, and joins 1 message."),
        "{said}"
    );
    let timeline = fs::read_to_string(folder.join("trace.json")).unwrap();
    let first_receive = timeline.lines().find(|it| it.contains("receive from"));
    assert!(first_receive.unwrap().contains("cancelled"), "{timeline}");
}

#[test]
fn a_trace_keeps_to_its_size_and_says_what_it_lacks() {
    let folder = Folder::new("bounded");
    let mut job = tagwire("run -n 2");
    job.arg(example("ping_pong"))
        .env("TAGWIRE_TRACE", &*folder)
        .env("TAGWIRE_TRACE_SIZE", "8K");
    job.finish().success();
    for file in fs::read_dir(&*folder).unwrap() {
        assert!((8000..=8192).contains(&file.unwrap().metadata().unwrap().len()));
    }
    let outcome = tagwire("trace . -o merged").current_dir(&*folder).finish();
    assert!(
        outcome
            .err
            .contains("the trace of rank 1 lacks its last 3814 events"),
        "{outcome:?}"
    );
}
