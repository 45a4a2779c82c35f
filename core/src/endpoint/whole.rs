//! Receives whose length is not known beforehand, and those that count in elements.

use alloc::string::String;
use alloc::vec::Vec;
use core::any::Any;
use core::time::Duration;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::returnable::explain_unsized;
use super::{Endpoint, Failed, Op, Returnable};
use crate::device::Device;
use crate::engine::{Flags, elements_in};
use crate::memory::HAS_ROOM_FOR_CODE;
use crate::{Envelope, Error, ErrorKind, Filter, Peer, Result, Status, error};

/// A value that is made of a whole message, whatever its length.
pub trait FromMessage: Sized {
    /// Makes one, or says why these bytes are none.
    fn from_message(bytes: Vec<u8>) -> Result<Self>;
}

impl<T: FromBytes + IntoBytes + 'static> FromMessage for Vec<T> {
    fn from_message(mut bytes: Vec<u8>) -> Result<Self> {
        if let Some(same) = (&mut bytes as &mut dyn Any).downcast_mut::<Self>() {
            return Ok(core::mem::take(same));
        }
        let elements = T::new_vec_zeroed(elements_in::<T>(bytes.len() as u64)?);
        let mut elements = elements.map_err(|_| ErrorKind::OutOfMemory)?;
        elements.as_mut_bytes().copy_from_slice(&bytes);
        Ok(elements)
    }
}

impl FromMessage for String {
    fn from_message(bytes: Vec<u8>) -> Result<Self> {
        Self::from_utf8(bytes).map_err(|why| error!(Invalid, "the message is not text: {why}"))
    }
}

#[cfg(feature = "bytes")]
impl FromMessage for bytes::Bytes {
    fn from_message(bytes: Vec<u8>) -> Result<Self> {
        Ok(bytes.into())
    }
}

impl<F: Device> Endpoint<F> {
    /// [`send`](Self::send), for whatever derefs to a slice, such as a `&Vec`.
    #[inline]
    pub fn send_slice<T: IntoBytes + Immutable>(
        &mut self,
        peer: Peer,
        envelope: impl Into<Envelope>,
        elements: &[T],
    ) -> Result<()> {
        self.send(peer, envelope, elements)
    }

    /// [`send`](Self::send), for whatever derefs to text, such as a `&String`.
    #[inline]
    pub fn send_str(
        &mut self,
        peer: Peer,
        envelope: impl Into<Envelope>,
        text: &str,
    ) -> Result<()> {
        self.send(peer, envelope, text)
    }

    /// [`recv`](Self::recv), which also gives the part of `into` that the message has filled. It
    /// is an error if that is not a whole number of elements.
    pub fn recv_slice<'a, T: IntoBytes + FromBytes>(
        &mut self,
        source: impl Into<Option<Peer>>,
        filter: impl Into<Filter>,
        into: &'a mut [T],
    ) -> Result<(Status, &'a mut [T])> {
        let status = self.recv(source, filter, into)?;
        Ok((status, &mut into[..status.count::<T>()?]))
    }

    /// Waits for a message of any length, and makes a `Vec`, a `String` or another [`FromMessage`]
    /// of it. A message that is no such value is taken too, and gives an error.
    pub fn recv_whole<M: FromMessage>(
        &mut self,
        source: impl Into<Option<Peer>>,
        filter: impl Into<Filter>,
    ) -> Result<(Status, M)> {
        self.recv_whole_for(source, filter, Duration::MAX)
    }

    /// Like [`recv_whole`](Self::recv_whole), but fails after `timeout`. A message that is still
    /// arriving is then left for the next receive.
    pub fn recv_whole_for<M: FromMessage>(
        &mut self,
        source: impl Into<Option<Peer>>,
        filter: impl Into<Filter>,
        timeout: Duration,
    ) -> Result<(Status, M)> {
        let (source, filter) = (source.into(), filter.into());
        let receive = self.start_whole(source, filter)?;
        if !self.test_for(receive.request(), timeout) {
            self.give_back(receive);
            return Err(Error::from(ErrorKind::TimedOut).about(source, Some(filter.key.tag())));
        }
        self.finish_whole(receive).and_then(Status::decode)
    }

    /// Starts a receive of any length.
    #[doc(hidden)]
    pub fn start_whole(
        &mut self,
        source: Option<Peer>,
        filter: Filter,
    ) -> Result<Returnable<Vec<u8>>, Failed<Vec<u8>>> {
        if !HAS_ROOM_FOR_CODE {
            let error = Error::new(ErrorKind::Unsupported, "without an OS, use `claim` instead");
            let buffer = Some(Vec::new());
            return Err(Failed { error, buffer });
        }
        self.share_time();
        self.start_returnable(Op::recv(source, filter, Vec::new()).with(Flags::UNSIZED))
    }

    /// Waits for that.
    #[doc(hidden)]
    pub fn finish_whole(&mut self, receive: Returnable<Vec<u8>>) -> Result<(Status, Vec<u8>)> {
        let (result, payload, _) = self.finish_apart(receive.into_request());
        Ok((
            result.map_err(explain_unsized)?,
            payload.unwrap_or_default(),
        ))
    }
}

impl Status {
    /// Makes a value of a message's bytes. An error names the message.
    #[doc(hidden)]
    pub fn decode<M: FromMessage>((status, bytes): (Self, Vec<u8>)) -> Result<(Self, M)> {
        let about = |error: Error| error.about(Some(status.source), Some(status.tag));
        Ok((status, M::from_message(bytes).map_err(about)?))
    }
}
