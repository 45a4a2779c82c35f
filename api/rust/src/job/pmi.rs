//! The PMI-1 client, for `tagwire run`, MPICH's `mpiexec` and Slurm's `srun --mpi=pmi2`.

use std::io::BufReader;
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
}

impl Pmi {
    /// Speaks on the socket that `PMI_FD` names.
    pub fn inherit(descriptor: &str) -> Result<Self> {
        let place = Place::new(number("PMI_RANK")?, number("PMI_SIZE")?)?;
        let raw = RawFd::try_from(number("PMI_FD")?).unwrap_or(-1);
        let what = format!("use PMI_FD={descriptor} as the launcher's socket");
        // SAFETY: the copy is new. The original is left alone, as we cannot prove that it is ours.
        let copy = unsafe { own(libc::fcntl(raw, libc::F_DUPFD_CLOEXEC, 0)) };
        let socket = Socket::from(copy.or_explain(&what)?);
        socket.r#type().or_explain(&what)?;
        socket.set_nonblocking(false).or_explain(&what)?;
        Self::start(Channel(BufReader::new(socket)), place)
    }

    /// Connects to the `host:port` that `PMI_PORT` names, and asks who we are.
    pub fn call(port: &str) -> Result<Self> {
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
        channel.ask("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        let reply = channel.ask("get_my_kvsname", "my_kvsname")?;
        Ok(Self {
            channel,
            place,
            store: reply.require("kvsname")?,
        })
    }

    fn entry(&self, rank: usize) -> String {
        format!("kvsname={} key=tagwire-{rank}", self.store)
    }
}

impl Launcher for Pmi {
    fn place(&self) -> Place {
        self.place
    }

    fn publish(&mut self, address: &str) -> Result<()> {
        let request = format!("put {} value={address}", self.entry(self.place.rank));
        self.channel.ask(&request, "put_result").map(drop)
    }

    fn look_up(&mut self, rank: usize) -> Result<String> {
        let request = format!("get {}", self.entry(rank));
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
