//! Records each operation of an endpoint in a file: a [`Header`], and then [`Record`]s.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::SystemTime;

use tagwire_core::diagnosis::{Class, Event, Tracer};
use tagwire_core::raw::{Completion, OpKind};
use tagwire_core::settings::{Kind, Setting, Settings};
use tagwire_core::{Address, Result};
use tagwire_os_posix::errno::OrExplain;
use tagwire_os_posix::shm::longest_file;
use tagwire_os_posix::stderr::{self, HostName};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::Dialect;

pub(super) static TRACE: Setting = Setting {
    name: "TAGWIRE_TRACE",
    kind: Kind::Text("a folder"),
    default: "",
    help: "Where each endpoint records its operations, for `tagwire trace`. It slows them.",
};

pub(super) static TRACE_SIZE: Setting = Setting {
    name: "TAGWIRE_TRACE_SIZE",
    kind: Kind::Bytes(4096, 1 << 40),
    default: "16M",
    help: "The most that one endpoint records, at 86 bytes an operation. Later ones are counted.",
};

/// How the names of the files end.
pub const EXTENSION: &str = "twtrace";
/// How the files begin.
pub const MAGIC: [u8; 8] = *b"twtrace1";
/// The peer of a receive that names none, and the rank of a process that has none.
pub const NO_ONE: u32 = u32::MAX;
/// The id of an operation that ended within its call.
const NAMELESS: u64 = u64::MAX - 1;
const BUFFER: usize = 64 << 10;

/// Whose trace a file is.
#[derive(FromZeros, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    /// [`MAGIC`].
    pub magic: [u8; 8],
    /// The endpoint's id.
    pub endpoint: U64,
    /// How many records there was no room for.
    pub dropped: U64,
    /// Its process.
    pub process: U32,
    /// The rank of that, or [`NO_ONE`].
    pub rank: U32,
    /// The name of its host, padded with zeros.
    pub host: [u8; 63],
    /// The API that it served.
    pub dialect: Dialect,
}

/// What a record tells.
#[derive(Clone, Copy, PartialEq, Eq, FromZeros, IntoBytes, Immutable, Unaligned)]
#[repr(u8)]
pub enum Happening {
    /// From now on `peer` is the endpoint whose id is `id`.
    Met,
    /// An operation was posted.
    Began,
    /// It has done its work, even if its message was too long for it.
    Succeeded,
    /// It has failed, or was cancelled.
    Failed,
    /// A receive has given its message back, for a later one to take.
    Returned,
}

/// The kind of an operation.
#[derive(Clone, Copy, PartialEq, Eq, FromZeros, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(u8)]
#[allow(missing_docs)]
pub enum Verb {
    Send,
    Receive,
    MultiReceive,
    Put,
    Get,
    Atomic,
    Flush,
    /// A peer's put with immediate data.
    RemotePut,
}

/// One event.
#[derive(Clone, Copy, FromZeros, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Record {
    /// Nanoseconds since 1970, so that the files of several hosts line up as well as their clocks.
    pub time: U64,
    /// Joins an end to its beginning.
    pub id: U64,
    /// Bits 0 to 63 of the tag.
    pub tag_low: U64,
    /// The others.
    pub tag_high: U32,
    /// The number of the other side, or [`NO_ONE`].
    pub peer: U32,
    /// The length of the message, or of the buffer while a receive has none.
    pub len: U64,
    /// The kind of message. Only the beginning of an operation has it.
    pub class: Class,
    /// What it tells.
    pub happening: Happening,
    /// What the operation is.
    pub verb: Verb,
}

impl Record {
    fn new(happening: Happening, time: u64, id: u64, op: &Completion) -> Self {
        Self {
            time: time.into(),
            id: id.into(),
            tag_low: op.tag.low().into(),
            tag_high: op.tag.high().into(),
            peer: op.peer.map_or(NO_ONE, |peer| peer.index()).into(),
            len: op.len.into(),
            class: Class::Tagged,
            happening,
            verb: match op.kind {
                OpKind::Send => Verb::Send,
                OpKind::Receive => Verb::Receive,
                OpKind::MultiReceive => Verb::MultiReceive,
                OpKind::Put => Verb::Put,
                OpKind::Get => Verb::Get,
                OpKind::Atomic => Verb::Atomic,
                OpKind::Flush => Verb::Flush,
                _ => Verb::RemotePut,
            },
        }
    }
}

pub(super) struct Recorder {
    file: File,
    header: Header,
    buffer: Vec<u8>,
    /// How many more bytes the file may take.
    room: u64,
    has_news: bool,
    /// When a send was last tried within its call, and of what kind.
    tried: (u64, Class),
}

impl Recorder {
    pub fn open(settings: &Settings, address: &Address) -> Result<Option<Self>> {
        let Some(folder) = settings.chosen(&TRACE).map(Path::new) else {
            return Ok(None);
        };
        let (process, id) = (std::process::id(), address.id());
        let mut header = Header {
            magic: MAGIC,
            endpoint: id.into(),
            process: process.into(),
            rank: stderr::rank().unwrap_or(NO_ONE).into(),
            dialect: Dialect::spoken(),
            ..FromZeros::new_zeroed()
        };
        _ = write!(&mut header.host[..], "{HostName}");
        let path = folder.join(format!("{HostName}-{process}-{id:016x}.{EXTENSION}"));
        let create = || {
            fs::create_dir_all(folder)?;
            let mut file = File::options()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&path)?;
            file.write_all(header.as_bytes()).map(|()| file)
        };
        Ok(Some(Self {
            file: create()
                .or_explain(format_args!("create a file in {folder:?} ({})", TRACE.name))?,
            header,
            buffer: Vec::with_capacity(BUFFER),
            // A write past the limit on files would kill the process.
            room: (settings.number(&TRACE_SIZE)?.min(longest_file()))
                .saturating_sub(size_of::<Header>() as u64),
            has_news: false,
            tried: (0, Class::Tagged),
        }))
    }

    fn begin(&mut self, (time, class): (u64, Class), id: u64, op: &Completion) {
        let record = Record::new(Happening::Began, time, id, op);
        self.push(Record { class, ..record });
    }

    fn push(&mut self, record: Record) {
        if self.buffer.len() + size_of::<Record>() > BUFFER {
            self.flush();
        }
        self.has_news = true;
        match self.room.checked_sub(size_of::<Record>() as u64) {
            Some(room) => {
                self.room = room;
                self.buffer.extend_from_slice(record.as_bytes());
            }
            None => self.header.dropped += 1,
        }
    }
}

impl Tracer for Recorder {
    fn record(&mut self, event: Event) {
        let now = SystemTime::UNIX_EPOCH
            .elapsed()
            .map_or(0, |it| it.as_nanos() as u64);
        match event {
            Event::Trying(class) => self.tried = (now, class),
            Event::Met(peer, id) => self.push(Record {
                id: id.into(),
                peer: peer.index().into(),
                ..FromZeros::new_zeroed()
            }),
            Event::Began(id, op, class) => self.begin((now, class), id.0, &op),
            Event::Returned(id) => self.push(Record {
                id: id.0.into(),
                happening: Happening::Returned,
                ..FromZeros::new_zeroed()
            }),
            Event::Ended(id, op) => {
                if id.is_none() && op.kind == OpKind::Send {
                    self.begin(self.tried, NAMELESS, &op);
                }
                let happening = match op.error {
                    None | Some(crate::ErrorKind::Truncated) => Happening::Succeeded,
                    Some(_) => Happening::Failed,
                };
                self.push(Record::new(
                    happening,
                    now,
                    id.map_or(NAMELESS, |id| id.0),
                    &op,
                ));
            }
        }
    }

    fn flush(&mut self) {
        if !std::mem::take(&mut self.has_news) {
            return;
        }
        self.header.rank.set(stderr::rank().unwrap_or(NO_ONE));
        let written = self.file.write_all(&self.buffer);
        let written = written.and_then(|()| self.file.write_all_at(self.header.as_bytes(), 0));
        self.buffer.clear();
        if let Err(error) = written.or_explain(format_args!("write the trace ({})", TRACE.name)) {
            self.room = 0;
            tagwire_core::warn!("{error}");
        }
    }
}
