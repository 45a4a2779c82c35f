//! The calls of `fi_tagged(3)`.

use super::receive::Receive;
use super::send::Send;
use super::{data_of, many};
use crate::abi::*;
use crate::endpoint::Endpoint;
use crate::error::{posted, required};

pub static CALLS: TaggedOps = TaggedOps {
    size: size_of::<TaggedOps>(),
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

extern "C" fn recv(
    this: Handle<Endpoint>,
    into: Buffer,
    len: usize,
    _: Desc,
    from: FiAddr,
    tag: u64,
    ignore: u64,
    context: Context,
) -> isize {
    let receive = Receive {
        from,
        tag: Some((tag, ignore)),
        context,
    };
    posted(|| receive.plain(&this, into.span(len)))
}

extern "C" fn recvv(
    this: Handle<Endpoint>,
    pieces: Array<IoVec>,
    _: Desc,
    count: usize,
    from: FiAddr,
    tag: u64,
    ignore: u64,
    context: Context,
) -> isize {
    let receive = Receive {
        from,
        tag: Some((tag, ignore)),
        context,
    };
    posted(|| receive.general(&this, pieces, count, None))
}

extern "C" fn recvmsg(this: Handle<Endpoint>, message: Option<&MsgTagged>, flags: u64) -> isize {
    posted(|| {
        let MsgTagged {
            msg_iov,
            iov_count,
            addr: from,
            tag,
            ignore,
            context,
            ..
        } = *required(message)?;
        let receive = Receive {
            from,
            tag: Some((tag, ignore)),
            context,
        };
        receive.general(&this, msg_iov, iov_count, Some(flags))
    })
}

extern "C" fn send(
    this: Handle<Endpoint>,
    bytes: Buffer,
    len: usize,
    _: Desc,
    to: FiAddr,
    tag: u64,
    context: Context,
) -> isize {
    let send = Send {
        to,
        tag: Some(tag),
        data: None,
    };
    posted(|| send.post(&this, bytes.span(len), this.transmit.usual(), context))
}

extern "C" fn senddata(
    this: Handle<Endpoint>,
    bytes: Buffer,
    len: usize,
    _: Desc,
    data: u64,
    to: FiAddr,
    tag: u64,
    context: Context,
) -> isize {
    let send = Send {
        to,
        tag: Some(tag),
        data: Some(data),
    };
    posted(|| send.post(&this, bytes.span(len), this.transmit.usual(), context))
}

extern "C" fn sendv(
    this: Handle<Endpoint>,
    pieces: Array<IoVec>,
    _: Desc,
    count: usize,
    to: FiAddr,
    tag: u64,
    context: Context,
) -> isize {
    let send = Send {
        to,
        tag: Some(tag),
        data: None,
    };
    posted(|| send.post(&this, many(pieces, count)?, this.transmit.usual(), context))
}

extern "C" fn sendmsg(this: Handle<Endpoint>, message: Option<&MsgTagged>, flags: u64) -> isize {
    posted(|| {
        let MsgTagged {
            msg_iov,
            iov_count,
            addr: to,
            tag,
            context,
            data,
            ..
        } = *required(message)?;
        let manner = this.transmitting(flags)?;
        let send = Send {
            to,
            tag: Some(tag),
            data: data_of(data, manner),
        };
        send.post(&this, many(msg_iov, iov_count)?, manner, context)
    })
}

extern "C" fn inject(
    this: Handle<Endpoint>,
    bytes: Buffer,
    len: usize,
    to: FiAddr,
    tag: u64,
) -> isize {
    let send = Send {
        to,
        tag: Some(tag),
        data: None,
    };
    posted(|| send.inject(&this, bytes, len))
}

extern "C" fn injectdata(
    this: Handle<Endpoint>,
    bytes: Buffer,
    len: usize,
    data: u64,
    to: FiAddr,
    tag: u64,
) -> isize {
    let send = Send {
        to,
        tag: Some(tag),
        data: Some(data),
    };
    posted(|| send.inject(&this, bytes, len))
}
