//! The calls of `fi_msg(3)`.

use super::receive::Receive;
use super::send::Send;
use super::{data_of, many};
use crate::abi::*;
use crate::endpoint::Endpoint;
use crate::error::{posted, required};

pub static CALLS: MsgOps = MsgOps {
    size: size_of::<MsgOps>(),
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
    context: Context,
) -> isize {
    let receive = Receive {
        from,
        tag: None,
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
    context: Context,
) -> isize {
    let receive = Receive {
        from,
        tag: None,
        context,
    };
    posted(|| receive.general(&this, pieces, count, None))
}

extern "C" fn recvmsg(this: Handle<Endpoint>, message: Option<&Msg>, flags: u64) -> isize {
    posted(|| {
        let Msg {
            msg_iov,
            iov_count,
            addr: from,
            context,
            ..
        } = *required(message)?;
        let receive = Receive {
            from,
            tag: None,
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
    context: Context,
) -> isize {
    let send = Send {
        to,
        tag: None,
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
    context: Context,
) -> isize {
    let send = Send {
        to,
        tag: None,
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
    context: Context,
) -> isize {
    let send = Send {
        to,
        tag: None,
        data: None,
    };
    posted(|| send.post(&this, many(pieces, count)?, this.transmit.usual(), context))
}

extern "C" fn sendmsg(this: Handle<Endpoint>, message: Option<&Msg>, flags: u64) -> isize {
    posted(|| {
        let Msg {
            msg_iov,
            iov_count,
            addr: to,
            context,
            data,
            ..
        } = *required(message)?;
        let manner = this.transmitting(flags)?;
        let send = Send {
            to,
            tag: None,
            data: data_of(data, manner),
        };
        send.post(&this, many(msg_iov, iov_count)?, manner, context)
    })
}

extern "C" fn inject(this: Handle<Endpoint>, bytes: Buffer, len: usize, to: FiAddr) -> isize {
    let send = Send {
        to,
        tag: None,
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
) -> isize {
    let send = Send {
        to,
        tag: None,
        data: Some(data),
    };
    posted(|| send.inject(&this, bytes, len))
}
