//! The calls of `fi_atomic(3)`.

use tagwire::raw::MAX_ATOMIC;
use tagwire::{Datatype, Operation};

use super::call::Call;
use super::entry_points::entry_points;
use super::rma::Access;
use crate::abi::*;
use crate::domain::Domain;
use crate::endpoint::state::Endpoint;
use crate::lent::{LentAtomic, Piece, UserBuffers};

/// The flag that `fi_query_atomic` has for the calls that neither fetch nor compare.
const PLAIN: u64 = 0;

/// A list of elements, for the families of calls that have it.
type Optional<'a> = Option<&'a [Ioc]>;

/// Checks that a family of calls can do an operation on a type.
fn check(datatype: c_int, operation: c_int, family: u64) -> Result<(Datatype, Operation)> {
    let valid = || {
        let datatype = Datatype::from_wire(datatype.try_into().ok()?)?;
        let operation = Operation::from_wire(operation.try_into().ok()?)?;
        let fits = match family {
            PLAIN => operation.writes() && !operation.takes_compare(),
            FI_FETCH_ATOMIC => !operation.takes_compare(),
            FI_COMPARE_ATOMIC => operation.takes_compare(),
            _ => false,
        };
        (fits && operation.supports(datatype)).then_some((datatype, operation))
    };
    valid().ok_or(Errno(FI_EOPNOTSUPP))
}

/// The most elements of one call.
fn limit(datatype: Datatype) -> usize {
    MAX_ATOMIC / datatype.size()
}

fn elements(pieces: &[Ioc]) -> usize {
    pieces
        .iter()
        .fold(0, |sum, piece| piece.count.saturating_add(sum))
}

fn one(addr: Buffer, count: usize) -> [Ioc; 1] {
    [Ioc { addr, count }]
}

/// The operands of a call that may only read, and then need pass none.
fn operands_in(pieces: &Array<Ioc>, count: usize, operation: c_int) -> Result<&[Ioc]> {
    let only_reads = operation == Operation::Read as c_int;
    pieces.items(if only_reads { 0 } else { count })
}

/// An atomic call but for its target. The lists that it has say which family it is of.
struct Update<'a> {
    datatype: c_int,
    operation: c_int,
    operands: &'a [Ioc],
    compare: Optional<'a>,
    results: Optional<'a>,
}

impl<'a> Update<'a> {
    fn new(datatype: c_int, operation: c_int, operands: &'a [Ioc]) -> Self {
        Self {
            datatype,
            operation,
            operands,
            compare: None,
            results: None,
        }
    }

    fn fetching(self, results: &'a [Ioc]) -> Self {
        Self {
            results: Some(results),
            ..self
        }
    }

    fn comparing(self, compare: &'a [Ioc]) -> Self {
        Self {
            compare: Some(compare),
            ..self
        }
    }

    fn post(self, call: Call<'_>, access: Access) -> Result {
        let (family, direction) = match (self.compare, self.results) {
            (Some(_), _) => (FI_COMPARE_ATOMIC, FI_READ),
            (None, Some(_)) => (FI_FETCH_ATOMIC, FI_READ),
            (None, None) => (PLAIN, FI_WRITE),
        };
        let (datatype, operation) = check(self.datatype, self.operation, family)?;
        let lend = |pieces: &[Ioc]| {
            let limit = limit(datatype);
            if elements(pieces) > limit {
                return Err(refuse!(
                    FI_EMSGSIZE,
                    "one call updates at most {limit} elements"
                ));
            }
            let bytes = |piece: &Ioc| Piece::new(piece.addr, piece.count * datatype.size());
            UserBuffers::gather(pieces.iter().map(bytes))
        };
        let atomic = LentAtomic {
            datatype,
            operation,
            operands: lend(if operation.takes_operand() {
                self.operands
            } else {
                &[]
            })?,
            compare: lend(self.compare.unwrap_or_default())?,
            results: self.results.map(lend).transpose()?,
        };
        access.post(call, FI_ATOMIC | direction, |engine, peer, at, post| {
            atomic.post(engine, peer, at, post)
        })
    }
}

/// The calls that take flags.
pub fn message(
    call: Call<'_>,
    message: &MsgAtomic,
    compare: Optional<'_>,
    results: Optional<'_>,
) -> Result {
    only(call.given_flags(), !FI_REMOTE_CQ_DATA)?;
    let operands = operands_in(&message.msg_iov, message.iov_count, message.op)?;
    let remote = message.rma_iov.items(message.rma_iov_count)?.iter();
    let remote = remote.map(|segment| (segment.addr, segment.count, segment.key));
    let access = Access::of(message.addr, remote, elements(operands))?;
    let update = Update::new(message.datatype, message.op, operands);
    Update {
        compare,
        results,
        ..update
    }
    .post(call, access)
}

pub static CALLS: AtomicOps<Endpoint> = AtomicOps {
    size: size_of::<AtomicOps<Endpoint>>(),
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

entry_points! {
    fn write(
        this, operands: Buffer, count: usize, _desc: Desc, peer: FiAddr, address: u64, key: u64,
        datatype: c_int, operation: c_int, context: Context,
    ) {
        Update::new(datatype, operation, &one(operands, count))
            .post(Call::new(&this, context), Access { peer, address, key })
    }

    fn writev(
        this, operands: Array<Ioc>, _desc: Desc, count: usize, peer: FiAddr, address: u64, key: u64,
        datatype: c_int, operation: c_int, context: Context,
    ) {
        Update::new(datatype, operation, operands.items(count)?)
            .post(Call::new(&this, context), Access { peer, address, key })
    }

    fn writemsg(this, msg: Option<&MsgAtomic>, flags: u64) {
        let msg = required(msg)?;
        message(Call::with_flags(&this, msg.context, flags), msg, None, None)
    }

    fn inject(
        this, operands: Buffer, count: usize, peer: FiAddr, address: u64, key: u64,
        datatype: c_int, operation: c_int,
    ) {
        Update::new(datatype, operation, &one(operands, count))
            .post(Call::inject(&this, count)?, Access { peer, address, key })
    }

    fn readwrite(
        this, operands: Buffer, count: usize, _desc: Desc, results: Buffer, _result_desc: Desc,
        peer: FiAddr, address: u64, key: u64, datatype: c_int, operation: c_int, context: Context,
    ) {
        Update::new(datatype, operation, &one(operands, count))
            .fetching(&one(results, count))
            .post(Call::new(&this, context), Access { peer, address, key })
    }

    fn readwritev(
        this, operands: Array<Ioc>, _desc: Desc, count: usize, results: Array<Ioc>,
        _result_desc: Desc, result_count: usize, peer: FiAddr, address: u64, key: u64,
        datatype: c_int, operation: c_int, context: Context,
    ) {
        Update::new(datatype, operation, operands_in(&operands, count, operation)?)
            .fetching(results.items(result_count)?)
            .post(Call::new(&this, context), Access { peer, address, key })
    }

    fn readwritemsg(
        this, msg: Option<&MsgAtomic>, results: Array<Ioc>, _desc: Desc, result_count: usize,
        flags: u64,
    ) {
        let (msg, results) = (required(msg)?, results.items(result_count)?);
        message(Call::with_flags(&this, msg.context, flags), msg, None, Some(results))
    }

    fn compwrite(
        this, operands: Buffer, count: usize, _desc: Desc, compare: Buffer, _compare_desc: Desc,
        results: Buffer, _result_desc: Desc, peer: FiAddr, address: u64, key: u64, datatype: c_int,
        operation: c_int, context: Context,
    ) {
        Update::new(datatype, operation, &one(operands, count))
            .comparing(&one(compare, count))
            .fetching(&one(results, count))
            .post(Call::new(&this, context), Access { peer, address, key })
    }

    fn compwritev(
        this, operands: Array<Ioc>, _desc: Desc, count: usize, compare: Array<Ioc>,
        _compare_desc: Desc, compare_count: usize, results: Array<Ioc>, _result_desc: Desc,
        result_count: usize, peer: FiAddr, address: u64, key: u64, datatype: c_int,
        operation: c_int, context: Context,
    ) {
        Update::new(datatype, operation, operands.items(count)?)
            .comparing(compare.items(compare_count)?)
            .fetching(results.items(result_count)?)
            .post(Call::new(&this, context), Access { peer, address, key })
    }

    fn compwritemsg(
        this, msg: Option<&MsgAtomic>, compare: Array<Ioc>, _compare_desc: Desc,
        compare_count: usize, results: Array<Ioc>, _result_desc: Desc, result_count: usize,
        flags: u64,
    ) {
        let (compare, results) = (compare.items(compare_count)?, results.items(result_count)?);
        let msg = required(msg)?;
        message(Call::with_flags(&this, msg.context, flags), msg, Some(compare), Some(results))
    }
}

extern "C" fn valid<const FAMILY: u64>(
    _: Handle<Endpoint>,
    datatype: c_int,
    operation: c_int,
    count: Option<&mut usize>,
) -> c_int {
    status(|| {
        *required(count)? = limit(check(datatype, operation, FAMILY)?.0);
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
        let (datatype, _) = check(datatype, operation, family)?;
        *required(attr)? = AtomicAttr {
            count: limit(datatype),
            size: datatype.size(),
        };
        Ok(())
    })
}
