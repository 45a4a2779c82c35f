//! The server's side.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::thread::JoinHandle;
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tagwire_core::{Address, Result, error};
use tagwire_os_posix::errno::{OrExplain, explain};
use tagwire_os_posix::{thread, wait};
use zerocopy::IntoBytes;

use super::message::{Message, Service};
use super::{Lookup, NAME_PORTS, Names};

/// How long a server on this host has to say that it holds a service already.
const RIVAL_TIME: Duration = Duration::from_millis(250);

/// A published address. Dropping this withdraws it.
#[must_use = "the address is withdrawn when this is dropped"]
#[derive(Debug)]
pub struct Publication {
    /// The thread ends when this is shut down.
    stop: UnixStream,
    thread: Option<JoinHandle<()>>,
    /// The process that has the thread. A forked child shares the socket, and must leave it open.
    process: u32,
}

impl Publication {
    pub(super) fn start(names: &Names, service: Service, address: &Address) -> Result<Self> {
        let (socket, address) = (claim(names, service)?, *address);
        let (stop, stopped) = UnixStream::pair().or_explain("open a socket pair")?;
        let thread = thread::spawn("tagwire-names", move || {
            let descriptors = [socket.as_raw_fd(), stopped.as_raw_fd()];
            let mut buffer = [0; Message::BUFFER];
            while let Ok([_, false]) = wait::readable(descriptors, None) {
                if let Ok((len, from)) = socket.recv_from(&mut buffer)
                    && let Some(answer) = service.answer(&buffer[..len], &address)
                {
                    // The client asks again if this is lost.
                    let _ = socket.send_to(answer.as_bytes(), from);
                }
            }
        })?;
        Ok(Self {
            stop,
            thread: Some(thread),
            process: std::process::id(),
        })
    }
}

impl Drop for Publication {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            std::mem::forget(self.thread.take());
        } else if self.stop.shutdown(std::net::Shutdown::Both).is_ok() {
            let _ = self.thread.take().map(JoinHandle::join);
        }
    }
}

/// Binds the first free port of `service`, unless another of them answers for it already.
fn claim(names: &Names, service: Service) -> Result<UdpSocket> {
    let host = names.network.bind_addresses()[0];
    let (mut first_free, mut taken) = (None, Vec::new());
    for port in names.ports_of(&service) {
        match bind(SocketAddr::new(host, port)) {
            Ok(socket) => _ = first_free.get_or_insert(socket),
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => taken.push(port),
            Err(cause) => return Err(explain(format_args!("bind UDP port {port}"), cause)),
        }
    }
    let number = service.number;
    let here: Vec<_> = names.network.addresses().take(1).collect();
    if !taken.is_empty()
        && Lookup::of(service, &here, &taken)?
            .wait(RIVAL_TIME)?
            .is_some()
    {
        return Err(error!(
            Invalid,
            "service {number} is already published on this host with this job key"
        ));
    }
    let setting = NAME_PORTS.name;
    first_free.ok_or_else(|| {
        error!(
            Exhausted,
            "the ports for service {number}, {taken:?}, are in use; see {setting}"
        )
    })
}

fn bind(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    Ok(socket.into())
}
