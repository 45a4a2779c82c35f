//! The launcher's loop. Small threads wait on the ranks and turn what happens into events.

use std::ffi::c_int;
use std::fmt::Display;
use std::io::{self, BufReader, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use libc::{SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGPIPE, SIGQUIT, SIGSTOP, SIGTERM, SIGTSTP};
use signal_hook::iterator::Signals;
use tagwire::Result;
use tagwire::pmi::Line;
use tagwire::raw::affinity;
use tagwire_os_posix::errno::{OrExplain, explain};

use super::guard::Guard;
use super::server::{Answer, Server};
use super::streams::Output;
use super::sys::{self, DescriptorLimit, Ending};
use super::{Arguments, rank, streams};
use crate::inspect;
use crate::output::complain;

const ENDING_SIGNALS: [c_int; 4] = [SIGINT, SIGTERM, SIGQUIT, SIGHUP];
const OTHER_SIGNALS: [c_int; 4] = [libc::SIGUSR1, libc::SIGUSR2, SIGTSTP, SIGCONT];
/// After a failure, the others get this long to report what they saw of it.
const LAST_WORDS: Duration = Duration::from_millis(100);
/// A rank that asks without reading the replies must not hold up the launcher for ever.
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);

/// The status of a job that ran out of time, as `timeout` has it.
const TIMED_OUT: u8 = 124;

enum Event {
    Request(usize, Result<Line>),
    Ended(usize, Ending),
    Signal(c_int),
    /// The job has had the time of `--timeout`.
    TimeUp(Duration),
    /// A thread has written all of its output, or failed to.
    Written(io::Result<()>),
}

struct Rank {
    process: Child,
    socket: Arc<UnixStream>,
}

impl Rank {
    fn tell(&self, reply: &str) {
        // A rank that has gone is reported by its own event.
        let _ = (&*self.socket).write_all(format!("cmd={reply}\n").as_bytes());
    }
}

#[derive(Clone, Copy)]
enum Phase {
    Running,
    /// A rank has failed; the rest are told to end at this time.
    Failing(Instant),
    /// The ranks were told to end, and are killed at this time.
    Stopping(Instant),
    Killed,
}

pub struct Supervisor<'a> {
    job: &'a Arguments,
    guard: Guard,
    server: Server,
    ranks: Vec<Rank>,
    ended: Vec<usize>,
    /// What we were started with, and so what the ranks get.
    limit: DescriptorLimit,
    stdout: Output,
    stderr: Output,
    writers: usize,
    write_fault: Option<io::Error>,
    job_over: (Arc<PipeReader>, Option<PipeWriter>),
    /// The last signal that told us to end.
    interruption: Option<c_int>,
    events: (Sender<Event>, Receiver<Event>),
    phase: Phase,
    failure: Option<Ending>,
}

impl<'a> Supervisor<'a> {
    pub fn new(job: &'a Arguments) -> Result<Self> {
        // If it is ignored, children vanish without a status.
        sys::restore_default(libc::SIGCHLD);
        // Each rank costs us three descriptors, and the usual soft limit is only 1024.
        let limit = DescriptorLimit::current().or_explain("read the limit on descriptors")?;
        let _ = limit.raised().apply();
        let (reader, writer) = io::pipe().or_explain("open a pipe")?;
        let stdout = Output::of(io::stdout()).or_explain("copy stdout")?;
        let stderr = Output::of(io::stderr()).or_explain("copy stderr")?;
        Ok(Self {
            job,
            guard: Guard::start()?,
            server: Server::new(job.ranks as usize, job.keep_going),
            ranks: Vec::new(),
            ended: Vec::new(),
            limit,
            stderr: stderr.beside(&stdout),
            stdout,
            writers: 0,
            write_fault: None,
            interruption: None,
            job_over: (Arc::new(reader), Some(writer)),
            events: mpsc::channel(),
            phase: Phase::Running,
            failure: None,
        })
    }

    pub fn run(mut self) -> Result<u8> {
        self.catch_signals().or_explain("catch signals")?;
        self.start_clock().or_explain("start a thread")?;
        let cpus = match self.job.bind {
            true => affinity::allowed_cpus().or_explain("list the CPUs for --bind")?,
            false => Vec::new(),
        };
        let mut cpus = cpus.into_iter().cycle();
        for rank in 0..self.job.ranks as usize {
            if let Err(cause) = self.start(rank, cpus.next()) {
                return Ok(self.report_false_start(cause));
            }
        }
        while self.ended.len() < self.ranks.len() {
            match self.next_event() {
                Some(Event::Request(rank, request)) => self.serve(rank, request),
                Some(Event::Ended(rank, ending)) => self.note_ending(rank, ending),
                Some(Event::Signal(signal)) => self.forward(signal),
                Some(Event::Written(outcome)) => self.note_written(outcome),
                Some(Event::TimeUp(limit)) => self.time_out(limit),
                None => self.escalate(SIGTERM),
            }
            self.check_barrier();
        }
        self.finish()
    }

    fn catch_signals(&self) -> io::Result<()> {
        // Under nohup, the ranks inherit the ignoring.
        let wanted = |signal: &&c_int| **signal != SIGHUP || !sys::is_ignored(SIGHUP);
        let mut signals = Signals::new(ENDING_SIGNALS.iter().chain(&OTHER_SIGNALS).filter(wanted))?;
        self.listen(move || signals.forever().next().map(Event::Signal))
    }

    fn start_clock(&self) -> io::Result<()> {
        let mut limit = self.job.timeout;
        self.listen(move || {
            limit
                .take()
                .inspect(|it| thread::sleep(*it))
                .map(Event::TimeUp)
        })
    }

    /// Says what the ranks wait for, and ends them as a signal would.
    fn time_out(&mut self, limit: Duration) {
        self.interruption.get_or_insert(SIGTERM);
        if !matches!(self.phase, Phase::Running) {
            return;
        }
        let groups: Vec<_> = self.ranks.iter().map(|it| it.process.id()).collect();
        let waits = inspect::describe(|process| groups.contains(&process.group));
        let waits = waits.unwrap_or_else(|error| format!("{error}\n"));
        let text =
            format!("tagwire: the job has run for {limit:?} (--timeout), and is ended\n{waits}");
        let stderr = self.stderr.clone();
        let _ = self.write(move || stderr.write(text.as_bytes()).or(Ok(())));
        self.failure.get_or_insert(Ending::Exited(TIMED_OUT));
        self.escalate(SIGTERM);
    }

    fn start(&mut self, rank: usize, cpu: Option<usize>) -> io::Result<()> {
        let (mut process, socket) =
            rank::spawn(self.job, rank, cpu, self.guard.roll(), self.limit)?;
        if let Some(input) = process.stdin.take() {
            background(|| streams::relay_terminal(input))?;
        }
        self.relay(rank, process.stdout.take(), self.stdout.clone())?;
        self.relay(rank, process.stderr.take(), self.stderr.clone())?;

        socket.set_write_timeout(Some(REPLY_TIMEOUT))?;
        let socket = Arc::new(socket);
        let (requests, events) = (socket.clone(), self.events.0.clone());
        background(move || {
            let mut requests = BufReader::new(&*requests);
            while let Some(request) = Line::read(&mut requests).transpose() {
                let broken = request.is_err();
                if events.send(Event::Request(rank, request)).is_err() || broken {
                    break;
                }
            }
        })?;

        let mut unended = Some(process.id());
        self.listen(move || {
            let ending = sys::await_ending(unended.take()?).unwrap_or(Ending::Exited(1));
            Some(Event::Ended(rank, ending))
        })?;
        self.ranks.push(Rank { process, socket });
        Ok(())
    }

    /// Reports with the status that a shell would give.
    fn report_false_start(&self, cause: io::Error) -> u8 {
        let program = self.job.command[0].to_string_lossy();
        let missing = cause.kind() == io::ErrorKind::NotFound;
        let advice = match missing && !program.contains('/') {
            true if std::path::Path::new(&*program).is_file() => format!("; try ./{program}"),
            true => "; it is not on PATH".into(),
            false => String::new(),
        };
        let error = explain(format_args!("start {program:?}"), cause);
        complain(format_args!("{error}{advice}"));
        126 + u8::from(missing)
    }

    fn listen(&self, mut next: impl FnMut() -> Option<Event> + Send + 'static) -> io::Result<()> {
        let events = self.events.0.clone();
        background(move || while next().is_some_and(|event| events.send(event).is_ok()) {})
    }

    fn relay(
        &mut self,
        rank: usize,
        from: Option<impl Read + AsRawFd + Send + 'static>,
        to: Output,
    ) -> io::Result<()> {
        if let Some(from) = from {
            let (job_over, label) = (self.job_over.0.clone(), self.job.label.then_some(rank));
            self.write(move || streams::relay_output(from, to, label, &job_over))?;
        }
        Ok(())
    }

    /// Writing waits for the reader, so the loop, which must obey signals, leaves it to a thread.
    fn write(&mut self, work: impl FnOnce() -> io::Result<()> + Send + 'static) -> io::Result<()> {
        let events = self.events.0.clone();
        background(move || drop(events.send(Event::Written(work()))))?;
        self.writers += 1;
        Ok(())
    }

    fn note_written(&mut self, outcome: io::Result<()>) {
        self.writers -= 1;
        match outcome {
            Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
                self.write_fault = Some(cause);
            }
            _ => {}
        }
    }

    /// `None` when the phase's time is up.
    fn next_event(&self) -> Option<Event> {
        match self.phase {
            Phase::Running | Phase::Killed => self.events.1.recv().ok(),
            Phase::Failing(until) | Phase::Stopping(until) => {
                let left = until.checked_duration_since(Instant::now())?;
                self.events.1.recv_timeout(left).ok()
            }
        }
    }

    fn serve(&mut self, rank: usize, request: Result<Line>) {
        match request.and_then(|request| self.server.answer(rank, &request)) {
            Ok(Answer::Reply(reply)) => self.ranks[rank].tell(&reply),
            Ok(Answer::Release(reply)) => self.ranks.iter().for_each(|rank| rank.tell(reply)),
            Ok(Answer::Wait) => {}
            Ok(Answer::Abort(status)) => {
                let what = format_args!("ended the job with status {status}");
                self.fail(rank, what, Ending::Exited(status));
            }
            Err(error) => self.fail(rank, format_args!("failed: {error}"), Ending::Exited(1)),
        }
    }

    fn note_ending(&mut self, rank: usize, ending: Ending) {
        self.ended.push(rank);
        match ending.status() {
            0 => {}
            _ if self.job.keep_going => self.report(rank, ending, ending),
            _ => self.fail(rank, ending, ending),
        }
    }

    fn check_barrier(&mut self) {
        if let Phase::Running = self.phase
            && let Some(&rank) = self.ended.iter().find(|rank| self.server.awaits(**rank))
        {
            if self.job.keep_going {
                let reply = format!("barrier_out rc=-1 msg=rank_{rank}_has_ended");
                let waiting = self.server.break_barrier();
                return waiting.iter().for_each(|it| self.ranks[*it].tell(&reply));
            }
            let what = "exited while others wait for it in a barrier";
            self.fail(rank, what, Ending::Exited(1));
        }
    }

    fn fail(&mut self, rank: usize, what: impl Display, ending: Ending) {
        self.report(rank, what, ending);
        if let Phase::Running = self.phase {
            self.phase = Phase::Failing(Instant::now() + LAST_WORDS);
        }
    }

    fn report(&mut self, rank: usize, what: impl Display, ending: Ending) {
        let is_cause = match (self.phase, self.failure, ending) {
            (Phase::Running, ..) => true,
            // News of a killed rank may reach its peers, and end them, before it reaches us.
            (Phase::Failing(_), Some(Ending::Exited(_)), Ending::Killed(_)) => true,
            _ => false,
        };
        if (is_cause && !self.job.keep_going) || self.failure.is_none() {
            self.failure = Some(ending);
        }
        if is_cause && !matches!(ending, Ending::Killed(SIGPIPE)) {
            let (stderr, line) = (
                self.stderr.clone(),
                format!("tagwire: rank {rank} {what}\n"),
            );
            let _ = self.write(move || stderr.write(line.as_bytes()).or(Ok(())));
        }
    }

    fn forward(&mut self, signal: c_int) {
        if ENDING_SIGNALS.contains(&signal) {
            self.interruption = Some(signal);
            return self.escalate(signal);
        }
        self.signal_all(signal);
        if signal == SIGTSTP {
            let _ = signal_hook::low_level::raise(SIGSTOP);
        }
    }

    /// Tells the ranks to end with `signal`, or kills them if they have been told before.
    fn escalate(&mut self, signal: c_int) {
        if let Phase::Running | Phase::Failing(_) = self.phase {
            self.signal_all(signal);
            self.signal_all(SIGCONT);
            self.phase = Phase::Stopping(Instant::now() + self.job.grace);
        } else {
            self.signal_all(SIGKILL);
            self.phase = Phase::Killed;
        }
    }

    fn signal_all(&self, signal: c_int) {
        for rank in &self.ranks {
            sys::signal_group(rank.process.id(), signal);
        }
    }

    fn finish(mut self) -> Result<u8> {
        self.guard.sweep();
        self.job_over.1 = None;
        for mut rank in self.ranks.drain(..) {
            let _ = rank.process.wait();
        }
        // A slow reader is waited for, but once we are told to end, only for the grace period.
        self.phase = match self.interruption {
            Some(_) => Phase::Stopping(Instant::now() + self.job.grace.max(LAST_WORDS)),
            None => Phase::Running,
        };
        while self.writers > 0 && !matches!(self.phase, Phase::Killed) {
            match self.next_event() {
                Some(Event::Written(outcome)) => self.note_written(outcome),
                Some(Event::Signal(signal)) => self.forward(signal),
                Some(Event::TimeUp(_)) => self.forward(SIGTERM),
                Some(Event::Request(..) | Event::Ended(..)) => {}
                None => break,
            }
        }
        let cut_short = self.interruption.filter(|_| self.writers > 0);
        let ending = self.failure.or(cut_short.map(Ending::Killed));
        match self.write_fault {
            Some(cause) => Err(explain("write the job's output", cause)),
            None => Ok(ending.map_or(0, Ending::status)),
        }
    }
}

fn background(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let thread = thread::Builder::new().stack_size(128 << 10);
    thread.spawn(work).map(drop)
}
