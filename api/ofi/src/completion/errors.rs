//! Error entries, as `fi_cq_readerr` and `fi_cq_strerror` give them.

use std::borrow::Cow;
use std::mem::offset_of;

use tagwire::names;

use crate::abi::*;
use crate::domain::Domain;
use crate::name::{Format, Name};
use crate::port::entry::{Cause, Entry};

/// Holds the `err_data` of the last error, for applications that bring no room for it.
pub type Detail = [u8; Format::LONGEST];

/// Stores an error in the application's `fi_cq_err_entry`.
pub fn store(
    domain: &Domain,
    error: (Entry, Cause),
    into: Array<CqErrEntry>,
    own: &mut Detail,
) -> Result {
    let ((Entry { fields, source }, cause), api) = (error, domain.api());
    let detail = detail(&cause, domain.format);
    let lent = into
        .cast::<u8>()
        .skip(offset_of!(CqErrEntry, err_data))
        .cast::<IoVec>();
    let lent = (api >= version(1, 5)).then(|| lent.read()).transpose()?;
    let (err_data, err_data_size) = match lent.filter(|lent| lent.iov_len > 0) {
        Some(IoVec { iov_base, iov_len }) => (
            iov_base.address(),
            iov_base.store(iov_len, &cut(&cause, &detail, iov_len)),
        ),
        None => {
            let detail = cut(&cause, &detail, own.len());
            own[..detail.len()].copy_from_slice(&detail);
            (own.as_ptr().expose_provenance(), detail.len())
        }
    };
    let entry = CqErrEntry {
        op_context: fields.op_context,
        flags: fields.flags,
        len: fields.len,
        buf: fields.buf,
        data: fields.data,
        tag: fields.tag,
        olen: match cause {
            Cause::Failed { overflow, .. } => overflow,
            _ => 0,
        },
        err: cause.errno().0,
        prov_errno: cause.errno().0,
        err_data,
        err_data_size,
        src_addr: source,
    };
    // The structure has grown, and an older application has no room for the newer fields.
    let size = match api {
        _ if api < version(1, 5) => offset_of!(CqErrEntry, err_data_size),
        _ if api < version(1, 20) => offset_of!(CqErrEntry, src_addr),
        _ => size_of::<CqErrEntry>(),
    };
    into.set_start(size, &entry);
    Ok(())
}

/// A failure's message as a C string, or an unknown source's name in a form fit for insertion.
fn detail(cause: &Cause, format: Format) -> Vec<u8> {
    match cause {
        Cause::NoMessage | Cause::UnknownSource(None) => Vec::new(),
        Cause::Failed { error, .. } => format!("{error}\0").into(),
        Cause::UnknownSource(Some(address)) => {
            let name = if format.is_socket() {
                Name::Service(names::own_service(address, format == Format::Ipv6))
            } else {
                Name::Endpoint(*address)
            };
            format.encode(name).unwrap_or_default()
        }
    }
}

/// As much of a detail as fits in `room`, which is not zero. A message keeps its final zero.
fn cut<'a>(cause: &Cause, detail: &'a [u8], room: usize) -> Cow<'a, [u8]> {
    match cause {
        _ if detail.len() <= room => detail.into(),
        Cause::Failed { .. } => [&detail[..room - 1], &[0]].concat().into(),
        _ => detail[..room].into(),
    }
}

pub extern "C" fn strerror<T>(
    _: Handle<T>,
    errno: c_int,
    detail: Buffer,
    into: Buffer,
    room: usize,
) -> *const u8 {
    let detail = detail.as_text();
    let text = match errno {
        FI_ENOMSG => c"no message matches",
        FI_EADDRNOTAVAIL => c"the source is not in the address vector",
        _ => detail
            .c_str()
            .unwrap_or(c"the operation failed; a line on stderr says why"),
    };
    into.store_text(room, text.to_str().unwrap_or_default());
    text.as_ptr().cast()
}
