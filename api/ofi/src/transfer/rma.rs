//! The calls of `fi_rma(3)`.

use tagwire::Remote;
use tagwire::raw::{Buffers, OpId, Post};

use super::send::too_long;
use super::{NO_CONTEXT, data_of, many, one};
use crate::abi::*;
use crate::endpoint::{Endpoint, Manner};
use crate::error::{Result, posted, refuse, required};
use crate::info::limits::INJECT_SIZE;

/// Where a one-sided operation goes.
#[derive(Clone, Copy)]
pub struct Access {
    pub peer: FiAddr,
    pub address: u64,
    pub key: u64,
    pub context: Context,
}

impl Access {
    /// Has `start` post the operation, whose completion has the flags `label`.
    #[inline(always)]
    pub fn submit(
        self,
        endpoint: &Endpoint,
        label: u64,
        manner: Manner,
        start: impl FnOnce(
            &mut tagwire::raw::Engine,
            tagwire::Peer,
            Remote,
            Post,
        ) -> tagwire::Result<Option<OpId>>,
    ) -> Result {
        endpoint.submit(manner, self.context, |port| {
            let (peer, inbox) = port.destination(self.peer)?;
            let at = Remote::new(self.key, self.address).to_context(inbox);
            Ok(start(
                &mut port.engine,
                peer,
                at,
                endpoint.transmit.post(label, manner, self.context),
            )?)
        })
    }

    fn read(self, endpoint: &Endpoint, into: Buffers, manner: Manner) -> Result {
        self.submit(
            endpoint,
            FI_RMA | FI_READ,
            manner,
            |engine, peer, at, post| {
                // SAFETY: the application leaves the buffer to us until the read ends.
                unsafe { engine.get(peer, at, into, post) }
            },
        )
    }

    fn write(
        self,
        endpoint: &Endpoint,
        bytes: Buffers,
        data: Option<u64>,
        manner: Manner,
    ) -> Result {
        if manner.flags & FI_INJECT != 0 && bytes.len() > INJECT_SIZE {
            return Err(too_long(bytes.len()));
        }
        self.submit(
            endpoint,
            FI_RMA | FI_WRITE,
            manner,
            |engine, peer, at, post| {
                // SAFETY: the application keeps the bytes until the write ends, unless they are copied.
                unsafe { engine.put(peer, at, bytes, data, post) }
            },
        )
    }

    /// The two ends of a call that takes flags.
    fn of(message: &MsgRma) -> Result<(Self, Buffers)> {
        let local = many(message.msg_iov, message.iov_count)?;
        match *message.rma_iov.items(message.rma_iov_count)? {
            [
                RmaIov {
                    addr: address,
                    len,
                    key,
                },
            ] if len >= local.len() => Ok((
                Self {
                    peer: message.addr,
                    address,
                    key,
                    context: message.context,
                },
                local,
            )),
            _ => Err(refuse!(
                FI_EINVAL,
                "the remote side is one segment, as long as the local ones"
            )),
        }
    }
}

pub static CALLS: RmaOps = RmaOps {
    size: size_of::<RmaOps>(),
    read,
    readv,
    readmsg,
    write,
    writev,
    writemsg,
    inject,
    writedata,
    injectdata,
};

extern "C" fn read(
    this: Handle<Endpoint>,
    into: Buffer,
    len: usize,
    _: Desc,
    peer: FiAddr,
    address: u64,
    key: u64,
    context: Context,
) -> isize {
    let access = Access {
        peer,
        address,
        key,
        context,
    };
    posted(|| access.read(&this, one(into, len), this.transmit.usual()))
}

extern "C" fn readv(
    this: Handle<Endpoint>,
    pieces: Array<IoVec>,
    _: Desc,
    count: usize,
    peer: FiAddr,
    address: u64,
    key: u64,
    context: Context,
) -> isize {
    let access = Access {
        peer,
        address,
        key,
        context,
    };
    posted(|| access.read(&this, many(pieces, count)?, this.transmit.usual()))
}

extern "C" fn readmsg(this: Handle<Endpoint>, message: Option<&MsgRma>, flags: u64) -> isize {
    posted(|| {
        let (access, into) = Access::of(required(message)?)?;
        access.read(&this, into, this.transmitting(flags)?)
    })
}

extern "C" fn write(
    this: Handle<Endpoint>,
    bytes: Buffer,
    len: usize,
    _: Desc,
    peer: FiAddr,
    address: u64,
    key: u64,
    context: Context,
) -> isize {
    let access = Access {
        peer,
        address,
        key,
        context,
    };
    posted(|| access.write(&this, one(bytes, len), None, this.transmit.usual()))
}

extern "C" fn writedata(
    this: Handle<Endpoint>,
    bytes: Buffer,
    len: usize,
    _: Desc,
    data: u64,
    peer: FiAddr,
    address: u64,
    key: u64,
    context: Context,
) -> isize {
    let access = Access {
        peer,
        address,
        key,
        context,
    };
    posted(|| access.write(&this, one(bytes, len), Some(data), this.transmit.usual()))
}

extern "C" fn writev(
    this: Handle<Endpoint>,
    pieces: Array<IoVec>,
    _: Desc,
    count: usize,
    peer: FiAddr,
    address: u64,
    key: u64,
    context: Context,
) -> isize {
    let access = Access {
        peer,
        address,
        key,
        context,
    };
    posted(|| access.write(&this, many(pieces, count)?, None, this.transmit.usual()))
}

extern "C" fn writemsg(this: Handle<Endpoint>, message: Option<&MsgRma>, flags: u64) -> isize {
    posted(|| {
        let (message, manner) = (required(message)?, this.transmitting(flags)?);
        let (access, bytes) = Access::of(message)?;
        access.write(&this, bytes, data_of(message.data, manner), manner)
    })
}

extern "C" fn inject(
    this: Handle<Endpoint>,
    bytes: Buffer,
    len: usize,
    peer: FiAddr,
    address: u64,
    key: u64,
) -> isize {
    let access = Access {
        peer,
        address,
        key,
        context: NO_CONTEXT,
    };
    posted(|| access.write(&this, one(bytes, len), None, Manner::INJECT))
}

extern "C" fn injectdata(
    this: Handle<Endpoint>,
    bytes: Buffer,
    len: usize,
    data: u64,
    peer: FiAddr,
    address: u64,
    key: u64,
) -> isize {
    let access = Access {
        peer,
        address,
        key,
        context: NO_CONTEXT,
    };
    posted(|| access.write(&this, one(bytes, len), Some(data), Manner::INJECT))
}
