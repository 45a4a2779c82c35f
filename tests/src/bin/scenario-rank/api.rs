//! The few calls that the scenarios need, which each of tagwire's APIs has in some form.

use std::error::Error;
use std::time::Duration;

pub type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// A peer, numbered in the order added, and a tag.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Channel {
    pub peer: u32,
    pub tag: u32,
}

/// How a send or receive ended, if it did not fail.
pub enum Ended {
    Sent,
    Received(Vec<u8>),
    Cancelled,
}

pub trait Api: Sized {
    type Request;

    fn address(&self) -> String;

    fn add_peer(&mut self, address: &str) -> Outcome;

    /// Does what the API demands before the first transfer, which for most is nothing.
    fn prepare(&mut self, peer: u32) -> Outcome;

    /// Returns once the API has reported the send complete.
    fn send(&mut self, to: Channel, bytes: &'static [u8]) -> Outcome;

    /// Sends without waiting, and says whether that was reported complete. If it was not, the next
    /// send must be of the same message.
    fn offer(&mut self, to: Channel, bytes: &'static [u8]) -> Outcome<bool>;

    fn isend(&mut self, to: Channel, bytes: &'static [u8]) -> Outcome<Self::Request>;

    fn irecv(&mut self, from: Channel, room: usize) -> Outcome<Self::Request>;

    fn is_done(&mut self, request: &Self::Request) -> bool;

    fn cancel(&mut self, request: &Self::Request);

    fn wait(&mut self, request: Self::Request) -> Outcome<Ended>;

    fn probe(&mut self, from: Channel) -> Outcome<bool>;

    /// Makes progress for up to `time`, in the API's own timed wait if it has one.
    fn serve(&mut self, time: Duration);

    fn close(self) -> Outcome;
}
