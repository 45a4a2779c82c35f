//! The calls of `fi_msg(3)`.

use super::call::Call;
use super::entry_points::entry_points;
use super::receive::{self, Receive};
use super::send::{self, Send};
use crate::abi::*;
use crate::endpoint::state::Endpoint;
use crate::lent::{Piece, UserBuffers};

pub static CALLS: MsgOps<Endpoint> = MsgOps {
    size: size_of::<MsgOps<Endpoint>>(),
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
    fn recv(this, into: Buffer, len: usize, _desc: Desc, from: FiAddr, context: Context) {
        Receive::untagged(from).try_express(&this, Piece::new(into, len), context)
    } else {
        Receive::untagged(from).try_post(&this, Piece::new(into, len), context)
    } else {
        Receive::untagged(from).post(Call::new(&this, context), UserBuffers::new(into, len))
    }

    fn recvv(
        this, pieces: Array<IoVec>, _desc: Desc, count: usize, from: FiAddr, context: Context,
    ) {
        let into = UserBuffers::vectored(pieces, count)?;
        Receive::untagged(from).post(Call::new(&this, context), into)
    }

    fn recvmsg(this, message: Option<&Msg>, flags: u64) {
        let message = *required(message)?;
        receive::message(Call::with_flags(&this, message.context, flags), message.into())
    }

    fn send(this, bytes: Buffer, len: usize, _desc: Desc, to: FiAddr, context: Context) {
        Send::untagged(to).try_post(&this, Piece::new(bytes, len), context)
    } else {
        Send::untagged(to).post(Call::new(&this, context), UserBuffers::new(bytes, len))
    }

    fn senddata(
        this, bytes: Buffer, len: usize, _desc: Desc, data: u64, to: FiAddr, context: Context,
    ) {
        Send::untagged(to).with_data(data).try_post(&this, Piece::new(bytes, len), context)
    } else {
        Send::untagged(to).with_data(data).post(Call::new(&this, context), UserBuffers::new(bytes, len))
    }

    fn sendv(this, pieces: Array<IoVec>, _desc: Desc, count: usize, to: FiAddr, context: Context) {
        Send::untagged(to).post(Call::new(&this, context), UserBuffers::vectored(pieces, count)?)
    }

    fn sendmsg(this, message: Option<&Msg>, flags: u64) {
        let message = *required(message)?;
        send::message(Call::with_flags(&this, message.context, flags), message.into())
    }

    fn inject(this, bytes: Buffer, len: usize, to: FiAddr) {
        Send::untagged(to).try_express(&this, bytes, len)
    } else {
        Send::untagged(to).try_inject(&this, bytes, len)
    } else {
        Send::untagged(to).inject(&this, bytes, len)
    }

    fn injectdata(this, bytes: Buffer, len: usize, data: u64, to: FiAddr) {
        Send::untagged(to).with_data(data).try_express(&this, bytes, len)
    } else {
        Send::untagged(to).with_data(data).try_inject(&this, bytes, len)
    } else {
        Send::untagged(to).with_data(data).inject(&this, bytes, len)
    }
}
