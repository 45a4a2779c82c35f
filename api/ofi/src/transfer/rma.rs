//! The calls of `fi_rma(3)`.

use tagwire::raw::{Engine, Flags, OpId, Post};
use tagwire::{Peer, Remote};

use super::call::{Call, too_long};
use super::entry_points::entry_points;
use crate::abi::*;
use crate::endpoint::state::Endpoint;
use crate::info::limits::INJECT_SIZE;
use crate::lent::UserBuffers;

/// Where a one-sided operation goes.
#[derive(Clone, Copy)]
pub struct Access {
    pub peer: FiAddr,
    pub address: u64,
    pub key: u64,
}

impl Access {
    /// The target of a call that takes flags. Its remote side is one segment, given as address,
    /// length and key, and at least `needed` long.
    pub fn of(
        peer: FiAddr,
        mut remote: impl Iterator<Item = (u64, usize, u64)>,
        needed: usize,
    ) -> Result<Self> {
        match (remote.next(), remote.next()) {
            (Some((address, len, key)), None) if len >= needed => Ok(Self { peer, address, key }),
            _ => Err(refuse!(
                FI_EINVAL,
                "the remote side is one segment, as long as the local ones"
            )),
        }
    }

    /// Has `start` post the operation, whose completion has the flags `label`. It counts against
    /// the send budget, so that a flood is held back.
    #[inline(always)]
    pub fn post(
        self,
        call: Call<'_>,
        label: u64,
        start: impl FnOnce(&mut Engine, Peer, Remote, Post) -> Result<Option<OpId>>,
    ) -> Result {
        call.transmit(label, |port, _, mut post| {
            let (peer, context) = port.peers.destination(&mut port.engine, self.peer)?;
            let at = Remote::new(self.key, self.address).to_context(context);
            // What waits for a trigger must not use up the budget of what will fire it.
            post.flags
                .set(Flags::THROTTLE, !post.flags.contains(Flags::HELD));
            start(&mut port.engine, peer, at, post)
        })
    }

    fn read(self, call: Call<'_>, into: UserBuffers) -> Result {
        self.post(call, FI_RMA | FI_READ, |engine, peer, at, post| {
            into.get(engine, peer, at, post)
        })
    }

    fn write(self, call: Call<'_>, bytes: UserBuffers, data: Option<u64>) -> Result {
        self.post(call, FI_RMA | FI_WRITE, |engine, peer, at, post| {
            if post.flags.contains(Flags::COPY) && bytes.len() > INJECT_SIZE {
                return Err(too_long(bytes.len()));
            }
            bytes.put(engine, peer, at, data, post)
        })
    }
}

fn both_sides(message: &MsgRma) -> Result<(Access, UserBuffers)> {
    let local = UserBuffers::vectored(message.msg_iov, message.iov_count)?;
    let remote = message.rma_iov.items(message.rma_iov_count)?.iter();
    let remote = remote.map(|segment| (segment.addr, segment.len, segment.key));
    Ok((Access::of(message.addr, remote, local.len())?, local))
}

pub fn read_message(call: Call<'_>, message: &MsgRma) -> Result {
    let (access, into) = both_sides(message)?;
    access.read(call, into)
}

pub fn write_message(call: Call<'_>, message: &MsgRma) -> Result {
    let (access, bytes) = both_sides(message)?;
    access.write(call, bytes, call.data(message.data))
}

pub static CALLS: RmaOps<Endpoint> = RmaOps {
    size: size_of::<RmaOps<Endpoint>>(),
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

entry_points! {
    fn read(
        this, into: Buffer, len: usize, _desc: Desc, peer: FiAddr, address: u64, key: u64,
        context: Context,
    ) {
        Access { peer, address, key }.read(Call::new(&this, context), UserBuffers::new(into, len))
    }

    fn readv(
        this, pieces: Array<IoVec>, _desc: Desc, count: usize, peer: FiAddr, address: u64, key: u64,
        context: Context,
    ) {
        let into = UserBuffers::vectored(pieces, count)?;
        Access { peer, address, key }.read(Call::new(&this, context), into)
    }

    fn readmsg(this, message: Option<&MsgRma>, flags: u64) {
        let message = required(message)?;
        read_message(Call::with_flags(&this, message.context, flags), message)
    }

    fn write(
        this, bytes: Buffer, len: usize, _desc: Desc, peer: FiAddr, address: u64, key: u64,
        context: Context,
    ) {
        Access { peer, address, key }.write(Call::new(&this, context), UserBuffers::new(bytes, len), None)
    }

    fn writedata(
        this, bytes: Buffer, len: usize, _desc: Desc, data: u64, peer: FiAddr, address: u64,
        key: u64, context: Context,
    ) {
        let call = Call::new(&this, context);
        Access { peer, address, key }.write(call, UserBuffers::new(bytes, len), Some(data))
    }

    fn writev(
        this, pieces: Array<IoVec>, _desc: Desc, count: usize, peer: FiAddr, address: u64, key: u64,
        context: Context,
    ) {
        let bytes = UserBuffers::vectored(pieces, count)?;
        Access { peer, address, key }.write(Call::new(&this, context), bytes, None)
    }

    fn writemsg(this, message: Option<&MsgRma>, flags: u64) {
        let message = required(message)?;
        write_message(Call::with_flags(&this, message.context, flags), message)
    }

    fn inject(this, bytes: Buffer, len: usize, peer: FiAddr, address: u64, key: u64) {
        Access { peer, address, key }.write(Call::inject(&this, len)?, UserBuffers::new(bytes, len), None)
    }

    fn injectdata(this, bytes: Buffer, len: usize, data: u64, peer: FiAddr, address: u64, key: u64) {
        let call = Call::inject(&this, len)?;
        Access { peer, address, key }.write(call, UserBuffers::new(bytes, len), Some(data))
    }
}
