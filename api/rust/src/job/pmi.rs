//! The PMI-1 client, for `tagwire run`, MPICH's `mpiexec` and Slurm's `srun --mpi=pmi2`.

#![allow(unsafe_code)]

use std::io::{self, BufReader};
use std::net::TcpStream;
use std::os::fd::{AsRawFd, RawFd};

use socket2::Socket;
use tagwire_core::{Error, Result, error};
use tagwire_os_posix::errno::{OrExplain, own, retry};

use super::launcher::{Launcher, Place, number};
use crate::pmi::Line;

pub struct Pmi {
    channel: Channel,
    place: Place,
    store: String,
    keeps_going: bool,
}

impl Pmi {
    /// Whether `PMI_FD` names a connected socket that came through `exec`, and so is none of ours.
    pub fn is_inherited() -> bool {
        let Ok(raw) = named_descriptor() else {
            return false;
        };
        // SAFETY: reading a descriptor's flags touches no memory, and fails if it is not open.
        let survives_exec = unsafe { libc::fcntl(raw, libc::F_GETFD) } == 0;
        survives_exec && copy_of(raw).is_ok_and(|socket| socket.peer_addr().is_ok())
    }

    /// Speaks on the socket that `PMI_FD` names.
    pub fn inherit() -> Result<Self> {
        let place = Place::new(number("PMI_RANK")?, number("PMI_SIZE")?)?;
        let raw = named_descriptor()?;
        let what = format!("use PMI_FD={raw} as the launcher's socket");
        let socket = copy_of(raw).or_explain(&what)?;
        socket.r#type().or_explain(&what)?;
        socket.set_nonblocking(false).or_explain(&what)?;
        Self::start(Channel(BufReader::new(socket)), place).map_err(|cause| {
            let hint = "mpiexec and srun serve only the first program that a rank runs";
            error!(PeerLost, "{cause} ({hint})")
        })
    }

    /// Connects to the `host:port` that `PMI_PORT` names, and asks who we are.
    pub fn connect(port: &str) -> Result<Self> {
        let id = number("PMI_ID")?;
        let stream = TcpStream::connect(port);
        let stream = stream.or_explain(format_args!("reach the launcher at PMI_PORT={port}"))?;
        let mut channel = Channel(BufReader::new(stream.into()));
        channel.ask(&format!("initack pmiid={id}"), "initack")?;
        let size = channel.expect("set")?.require("size")?;
        let rank = channel.expect("set")?.require("rank")?;
        let _debug_level = channel.expect("set")?;
        Self::start(channel, Place::new(rank, size)?)
    }

    fn start(mut channel: Channel, place: Place) -> Result<Self> {
        let greeting = channel.ask("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        let reply = channel.ask("get_my_kvsname", "my_kvsname")?;
        Ok(Self {
            channel,
            place,
            store: reply.require("kvsname")?,
            keeps_going: greeting.get("keep_going").is_some(),
        })
    }

    fn entry(&self, suffix: &str, rank: usize) -> String {
        format!("kvsname={} key=tagwire-{rank}{suffix}", self.store)
    }
}

impl Launcher for Pmi {
    fn place(&self) -> Place {
        self.place
    }

    fn publish(&mut self, suffix: &str, address: &str) -> Result<()> {
        let entry = self.entry(suffix, self.place.rank);
        let request = format!("put {entry} value={address}");
        self.channel.ask(&request, "put_result").map(drop)
    }

    fn look_up(&mut self, suffix: &str, rank: usize) -> Result<String> {
        let request = format!("get {}", self.entry(suffix, rank));
        self.channel.ask(&request, "get_result")?.require("value")
    }

    fn enter_barrier(&mut self) -> Result<RawFd> {
        self.channel.tell("barrier_in")?;
        Ok(self.channel.0.get_ref().as_raw_fd())
    }

    fn leave_barrier(&mut self) -> Result<()> {
        self.channel.expect("barrier_out").map(drop)
    }

    fn finish(&mut self) -> Result<()> {
        self.channel.ask("finalize", "finalize_ack").map(drop)
    }

    fn keeps_going(&self) -> bool {
        self.keeps_going
    }

    fn abort(&mut self, status: u8) -> Result<()> {
        self.channel.tell(&format!("abort exitcode={status}"))
    }
}

fn named_descriptor() -> Result<RawFd> {
    Ok(RawFd::try_from(number("PMI_FD")?).unwrap_or(-1))
}

/// The original is left alone, as we cannot prove that it is ours.
fn copy_of(descriptor: RawFd) -> io::Result<Socket> {
    // SAFETY: the copy is new, so nothing else owns it.
    unsafe { own(libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 0)) }.map(Socket::from)
}

struct Channel(BufReader<Socket>);

impl Channel {
    /// Sends a whole line in one call, since Slurm takes each read for one request.
    fn tell(&self, request: &str) -> Result<()> {
        let line = format!("cmd={request}\n");
        let mut rest = line.as_bytes();
        while !rest.is_empty() {
            let sent = retry(|| self.0.get_ref().send_with_flags(rest, libc::MSG_NOSIGNAL));
            rest = &rest[sent.or_explain("write to the launcher")?..];
        }
        Ok(())
    }

    fn expect(&mut self, command: &str) -> Result<Line> {
        let gone = || Error::new(crate::ErrorKind::PeerLost, "the launcher has gone");
        let reply = Line::read(&mut self.0)?.ok_or_else(gone)?;
        match (reply.command(), reply.get("rc").unwrap_or("0")) {
            (sent, _) if sent != command => Err(error!(
                Protocol,
                "the launcher sent {sent:?} where {command:?} was due"
            )),
            (_, "0") => Ok(reply),
            (_, code) => Err(error!(
                Refused,
                "the launcher's {command} reports error {code}: {}",
                reply.get("msg").unwrap_or("no reason given")
            )),
        }
    }

    fn ask(&mut self, request: &str, reply: &str) -> Result<Line> {
        self.tell(request)?;
        self.expect(reply)
    }
}
