//! The calls of `fi_atomic(3)`.

use tagwire::raw::{Atomic, Buffers, MAX_ATOMIC};
use tagwire::{Datatype, Operation};

use super::NO_CONTEXT;
use super::rma::Access;
use crate::abi::*;
use crate::domain::Domain;
use crate::endpoint::{Endpoint, Manner};
use crate::error::{Errno, Result, only, posted, refuse, required, status};

/// The flag that `fi_query_atomic` has for the calls that neither fetch nor compare.
const PLAIN: u64 = 0;

/// An operation that its family of calls can do on its type.
#[derive(Clone, Copy)]
struct Update {
    datatype: Datatype,
    operation: Operation,
    fetches: bool,
}

impl Update {
    fn new(datatype: c_int, operation: c_int, family: u64) -> Result<Self> {
        let valid = || {
            let datatype = Datatype::from_wire(datatype.try_into().ok()?)?;
            let operation = Operation::from_wire(operation.try_into().ok()?)?;
            let fits = match family {
                PLAIN => operation.writes() && !operation.takes_compare(),
                FI_FETCH_ATOMIC => !operation.takes_compare(),
                FI_COMPARE_ATOMIC => operation.takes_compare(),
                _ => false,
            };
            (fits && operation.supports(datatype)).then_some(Self {
                datatype,
                operation,
                fetches: family != PLAIN,
            })
        };
        valid().ok_or(Errno(FI_EOPNOTSUPP))
    }

    /// The most elements of one call.
    fn limit(self) -> usize {
        MAX_ATOMIC / self.datatype.size()
    }

    fn post(
        self,
        endpoint: &Endpoint,
        access: Access,
        [operands, compare, results]: [&[Ioc]; 3],
        manner: Manner,
    ) -> Result {
        let Self {
            datatype,
            operation,
            fetches,
        } = self;
        let buffers = |pieces: &[Ioc]| -> Result<Buffers> {
            if elements(pieces) > self.limit() {
                return Err(refuse!(
                    FI_EMSGSIZE,
                    "one call updates at most {} elements",
                    self.limit()
                ));
            }
            Ok(Buffers::vectored(pieces.iter().map(|piece| {
                piece.addr.span(piece.count * datatype.size())
            }))?)
        };
        let atomic = Atomic {
            datatype,
            operation,
            operands: buffers(if operation.takes_operand() {
                operands
            } else {
                &[]
            })?,
            compare: buffers(compare)?,
            results: fetches.then(|| buffers(results)).transpose()?,
        };
        let label = FI_ATOMIC | if fetches { FI_READ } else { FI_WRITE };
        access.submit(endpoint, label, manner, |engine, peer, at, post| {
            // SAFETY: the application keeps the buffers until the end, but for those that are copied.
            unsafe { engine.atomic(peer, at, atomic, post) }
        })
    }
}

fn elements(pieces: &[Ioc]) -> usize {
    pieces
        .iter()
        .fold(0, |sum, piece| piece.count.saturating_add(sum))
}

fn post_message(
    endpoint: &Endpoint,
    message: &MsgAtomic,
    family: u64,
    [compare, results]: [&[Ioc]; 2],
    flags: u64,
) -> Result {
    only(flags, !FI_REMOTE_CQ_DATA)?;
    let update = Update::new(message.datatype, message.op, family)?;
    let operands = message.msg_iov.items(if update.operation.takes_operand() {
        message.iov_count
    } else {
        0
    })?;
    let (address, key) = match *message.rma_iov.items(message.rma_iov_count)? {
        [RmaIoc { addr, count, key }] if count >= elements(operands) => (addr, key),
        _ => {
            return Err(refuse!(
                FI_EINVAL,
                "the remote side is one segment, as long as the local ones"
            ));
        }
    };
    let access = Access {
        peer: message.addr,
        address,
        key,
        context: message.context,
    };
    update.post(
        endpoint,
        access,
        [operands, compare, results],
        endpoint.transmitting(flags)?,
    )
}

pub static CALLS: AtomicOps = AtomicOps {
    size: size_of::<AtomicOps>(),
    write,
    writev,
    writemsg,
    inject,
    readwrite,
    readwritev,
    readwritemsg,
    compwrite,
    compwritev,
    compwritemsg,
    writevalid: valid::<PLAIN>,
    readwritevalid: valid::<FI_FETCH_ATOMIC>,
    compwritevalid: valid::<FI_COMPARE_ATOMIC>,
};

extern "C" fn write(
    this: Handle<Endpoint>,
    operands: Buffer,
    count: usize,
    _: Desc,
    peer: FiAddr,
    address: u64,
    key: u64,
    datatype: c_int,
    operation: c_int,
    context: Context,
) -> isize {
    let access = Access {
        peer,
        address,
        key,
        context,
    };
    posted(|| {
        Update::new(datatype, operation, PLAIN)?.post(
            &this,
            access,
            [
                &[Ioc {
                    addr: operands,
                    count,
                }],
                &[],
                &[],
            ],
            this.transmit.usual(),
        )
    })
}

extern "C" fn writev(
    this: Handle<Endpoint>,
    operands: Array<Ioc>,
    _: Desc,
    count: usize,
    peer: FiAddr,
    address: u64,
    key: u64,
    datatype: c_int,
    operation: c_int,
    context: Context,
) -> isize {
    let access = Access {
        peer,
        address,
        key,
        context,
    };
    posted(|| {
        Update::new(datatype, operation, PLAIN)?.post(
            &this,
            access,
            [operands.items(count)?, &[], &[]],
            this.transmit.usual(),
        )
    })
}

extern "C" fn writemsg(this: Handle<Endpoint>, message: Option<&MsgAtomic>, flags: u64) -> isize {
    posted(|| post_message(&this, required(message)?, PLAIN, [&[], &[]], flags))
}

extern "C" fn inject(
    this: Handle<Endpoint>,
    operands: Buffer,
    count: usize,
    peer: FiAddr,
    address: u64,
    key: u64,
    datatype: c_int,
    operation: c_int,
) -> isize {
    let access = Access {
        peer,
        address,
        key,
        context: NO_CONTEXT,
    };
    posted(|| {
        Update::new(datatype, operation, PLAIN)?.post(
            &this,
            access,
            [
                &[Ioc {
                    addr: operands,
                    count,
                }],
                &[],
                &[],
            ],
            Manner::INJECT,
        )
    })
}

extern "C" fn readwrite(
    this: Handle<Endpoint>,
    operands: Buffer,
    count: usize,
    _: Desc,
    results: Buffer,
    _: Desc,
    peer: FiAddr,
    address: u64,
    key: u64,
    datatype: c_int,
    operation: c_int,
    context: Context,
) -> isize {
    let access = Access {
        peer,
        address,
        key,
        context,
    };
    posted(|| {
        Update::new(datatype, operation, FI_FETCH_ATOMIC)?.post(
            &this,
            access,
            [
                &[Ioc {
                    addr: operands,
                    count,
                }],
                &[],
                &[Ioc {
                    addr: results,
                    count,
                }],
            ],
            this.transmit.usual(),
        )
    })
}

extern "C" fn readwritev(
    this: Handle<Endpoint>,
    operands: Array<Ioc>,
    _: Desc,
    count: usize,
    results: Array<Ioc>,
    _: Desc,
    result_count: usize,
    peer: FiAddr,
    address: u64,
    key: u64,
    datatype: c_int,
    operation: c_int,
    context: Context,
) -> isize {
    let access = Access {
        peer,
        address,
        key,
        context,
    };
    posted(|| {
        Update::new(datatype, operation, FI_FETCH_ATOMIC)?.post(
            &this,
            access,
            [
                operands.items(if operands.is_null() { 0 } else { count })?,
                &[],
                results.items(result_count)?,
            ],
            this.transmit.usual(),
        )
    })
}

extern "C" fn readwritemsg(
    this: Handle<Endpoint>,
    message: Option<&MsgAtomic>,
    results: Array<Ioc>,
    _: Desc,
    result_count: usize,
    flags: u64,
) -> isize {
    posted(|| {
        post_message(
            &this,
            required(message)?,
            FI_FETCH_ATOMIC,
            [&[], results.items(result_count)?],
            flags,
        )
    })
}

extern "C" fn compwrite(
    this: Handle<Endpoint>,
    operands: Buffer,
    count: usize,
    _: Desc,
    compare: Buffer,
    _: Desc,
    results: Buffer,
    _: Desc,
    peer: FiAddr,
    address: u64,
    key: u64,
    datatype: c_int,
    operation: c_int,
    context: Context,
) -> isize {
    let access = Access {
        peer,
        address,
        key,
        context,
    };
    posted(|| {
        Update::new(datatype, operation, FI_COMPARE_ATOMIC)?.post(
            &this,
            access,
            [
                &[Ioc {
                    addr: operands,
                    count,
                }],
                &[Ioc {
                    addr: compare,
                    count,
                }],
                &[Ioc {
                    addr: results,
                    count,
                }],
            ],
            this.transmit.usual(),
        )
    })
}

extern "C" fn compwritev(
    this: Handle<Endpoint>,
    operands: Array<Ioc>,
    _: Desc,
    count: usize,
    compare: Array<Ioc>,
    _: Desc,
    compare_count: usize,
    results: Array<Ioc>,
    _: Desc,
    result_count: usize,
    peer: FiAddr,
    address: u64,
    key: u64,
    datatype: c_int,
    operation: c_int,
    context: Context,
) -> isize {
    let access = Access {
        peer,
        address,
        key,
        context,
    };
    posted(|| {
        Update::new(datatype, operation, FI_COMPARE_ATOMIC)?.post(
            &this,
            access,
            [
                operands.items(count)?,
                compare.items(compare_count)?,
                results.items(result_count)?,
            ],
            this.transmit.usual(),
        )
    })
}

extern "C" fn compwritemsg(
    this: Handle<Endpoint>,
    message: Option<&MsgAtomic>,
    compare: Array<Ioc>,
    _: Desc,
    compare_count: usize,
    results: Array<Ioc>,
    _: Desc,
    result_count: usize,
    flags: u64,
) -> isize {
    posted(|| {
        post_message(
            &this,
            required(message)?,
            FI_COMPARE_ATOMIC,
            [compare.items(compare_count)?, results.items(result_count)?],
            flags,
        )
    })
}

extern "C" fn valid<const FAMILY: u64>(
    _: Handle<Endpoint>,
    datatype: c_int,
    operation: c_int,
    count: Option<&mut usize>,
) -> c_int {
    status(|| {
        *required(count)? = Update::new(datatype, operation, FAMILY)?.limit();
        Ok(())
    })
}

pub extern "C" fn query(
    _: Handle<Domain>,
    datatype: c_int,
    operation: c_int,
    attr: Option<&mut AtomicAttr>,
    family: u64,
) -> c_int {
    status(|| {
        let update = Update::new(datatype, operation, family)?;
        *required(attr)? = AtomicAttr {
            count: update.limit(),
            size: update.datatype.size(),
        };
        Ok(())
    })
}
