//! The scenarios' calls in the Rust API.

use std::time::Duration;

use tagwire::{Endpoint, ErrorKind, Options, Peer};

use crate::api::{Api, Channel, Ended, Outcome};

pub struct Rust {
    endpoint: Endpoint,
    peers: Vec<Peer>,
}

pub enum Request {
    Send(tagwire::Request<&'static [u8]>),
    Receive(tagwire::Request<Vec<u8>>),
}

impl Rust {
    pub fn open() -> Outcome<Self> {
        Ok(Self {
            endpoint: Options::new().open()?,
            peers: Vec::new(),
        })
    }

    fn parts(&self, channel: Channel) -> (Peer, u64) {
        (self.peers[channel.peer as usize], channel.tag.into())
    }
}

impl Api for Rust {
    type Request = Request;

    fn address(&self) -> String {
        self.endpoint.address().to_string()
    }

    fn add_peer(&mut self, address: &str) -> Outcome {
        self.peers.push(self.endpoint.add_peer(&address.parse()?)?);
        Ok(())
    }

    fn prepare(&mut self, _: u32) -> Outcome {
        Ok(())
    }

    fn send(&mut self, to: Channel, bytes: &'static [u8]) -> Outcome {
        let (peer, tag) = self.parts(to);
        Ok(self.endpoint.send(peer, tag, bytes)?)
    }

    fn offer(&mut self, to: Channel, bytes: &'static [u8]) -> Outcome<bool> {
        let (peer, tag) = self.parts(to);
        Ok(self.endpoint.inject(peer, tag, bytes)?)
    }

    fn isend(&mut self, to: Channel, bytes: &'static [u8]) -> Outcome<Request> {
        let (peer, tag) = self.parts(to);
        let started = self.endpoint.isend(peer, tag, bytes);
        Ok(Request::Send(started.map_err(|failed| failed.error)?))
    }

    fn irecv(&mut self, from: Channel, room: usize) -> Outcome<Request> {
        let (peer, tag) = self.parts(from);
        let started = self.endpoint.irecv(peer, tag, vec![0; room]);
        Ok(Request::Receive(started.map_err(|failed| failed.error)?))
    }

    fn is_done(&mut self, request: &Request) -> bool {
        match request {
            Request::Send(request) => self.endpoint.test(request),
            Request::Receive(request) => self.endpoint.test(request),
        }
    }

    fn cancel(&mut self, request: &Request) {
        match request {
            Request::Send(request) => self.endpoint.cancel(request),
            Request::Receive(request) => self.endpoint.cancel(request),
        };
    }

    fn wait(&mut self, request: Request) -> Outcome<Ended> {
        let error = match request {
            Request::Send(request) => match self.endpoint.wait(request) {
                Ok(_) => return Ok(Ended::Sent),
                Err(failed) => failed.error,
            },
            Request::Receive(request) => match self.endpoint.wait(request) {
                Ok((status, mut bytes)) => {
                    bytes.truncate(status.len as usize);
                    return Ok(Ended::Received(bytes));
                }
                Err(failed) => failed.error,
            },
        };
        match error.kind() {
            ErrorKind::Cancelled => Ok(Ended::Cancelled),
            kind => Err(format!("{kind:?}: {error}").into()),
        }
    }

    fn probe(&mut self, from: Channel) -> Outcome<bool> {
        let (peer, tag) = self.parts(from);
        Ok(self.endpoint.probe(peer, tag)?.is_some())
    }

    fn serve(&mut self, time: Duration) {
        let _timed_out = self.endpoint.wait_until(Some(time), |_| false);
    }

    fn close(self) -> Outcome {
        Ok(self.endpoint.close()?)
    }
}
