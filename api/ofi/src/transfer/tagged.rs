//! The calls of `fi_tagged(3)`.

use super::call::Call;
use super::entry_points::entry_points;
use super::receive::{self, Receive};
use super::send::{self, Send};
use crate::abi::*;
use crate::endpoint::state::Endpoint;
use crate::lent::{Piece, UserBuffers};

pub static CALLS: TaggedOps<Endpoint> = TaggedOps {
    size: size_of::<TaggedOps<Endpoint>>(),
    recv,
    recvv,
    recvmsg,
    send,
    sendv,
    sendmsg,
    inject,
    senddata,
    injectdata,
};

entry_points! {
    fn recv(
        this, into: Buffer, len: usize, _desc: Desc, from: FiAddr, tag: u64, ignore: u64,
        context: Context,
    ) {
        Receive::tagged(from, tag, ignore).try_express(&this, Piece::new(into, len), context)
    } else {
        Receive::tagged(from, tag, ignore).try_post(&this, Piece::new(into, len), context)
    } else {
        Receive::tagged(from, tag, ignore).post(Call::new(&this, context), UserBuffers::new(into, len))
    }

    fn recvv(
        this, pieces: Array<IoVec>, _desc: Desc, count: usize, from: FiAddr, tag: u64, ignore: u64,
        context: Context,
    ) {
        let into = UserBuffers::vectored(pieces, count)?;
        Receive::tagged(from, tag, ignore).post(Call::new(&this, context), into)
    }

    fn recvmsg(this, message: Option<&MsgTagged>, flags: u64) {
        receive::try_message(&this, (*message?).into(), flags)
    } else {
        let message = *required(message)?;
        receive::message(Call::with_flags(&this, message.context, flags), message.into())
    }

    fn send(this, bytes: Buffer, len: usize, _desc: Desc, to: FiAddr, tag: u64, context: Context) {
        Send::tagged(to, tag).try_post_express(&this, Piece::new(bytes, len), context)
    } else {
        Send::tagged(to, tag).try_post(&this, Piece::new(bytes, len), context)
    } else {
        Send::tagged(to, tag).post(Call::new(&this, context), UserBuffers::new(bytes, len))
    }

    fn senddata(
        this, bytes: Buffer, len: usize, _desc: Desc, data: u64, to: FiAddr, tag: u64,
        context: Context,
    ) {
        Send::tagged(to, tag).with_data(data).try_post_express(&this, Piece::new(bytes, len), context)
    } else {
        Send::tagged(to, tag).with_data(data).try_post(&this, Piece::new(bytes, len), context)
    } else {
        Send::tagged(to, tag).with_data(data).post(Call::new(&this, context), UserBuffers::new(bytes, len))
    }

    fn sendv(
        this, pieces: Array<IoVec>, _desc: Desc, count: usize, to: FiAddr, tag: u64,
        context: Context,
    ) {
        Send::tagged(to, tag).post(Call::new(&this, context), UserBuffers::vectored(pieces, count)?)
    }

    fn sendmsg(this, message: Option<&MsgTagged>, flags: u64) {
        let message = *required(message)?;
        send::message(Call::with_flags(&this, message.context, flags), message.into())
    }

    fn inject(this, bytes: Buffer, len: usize, to: FiAddr, tag: u64) {
        Send::tagged(to, tag).try_express(&this, bytes, len)
    } else {
        Send::tagged(to, tag).try_inject(&this, bytes, len)
    } else {
        Send::tagged(to, tag).inject(&this, bytes, len)
    }

    fn injectdata(this, bytes: Buffer, len: usize, data: u64, to: FiAddr, tag: u64) {
        Send::tagged(to, tag).with_data(data).try_express(&this, bytes, len)
    } else {
        Send::tagged(to, tag).with_data(data).try_inject(&this, bytes, len)
    } else {
        Send::tagged(to, tag).with_data(data).inject(&this, bytes, len)
    }
}
