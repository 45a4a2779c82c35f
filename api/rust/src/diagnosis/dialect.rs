//! The words for peers, tags, times and amounts.

use std::fmt::{self, Display};
use std::sync::OnceLock;
use std::time::Duration;

use tagwire_core::Tag;
use tagwire_core::diagnosis::{Class, Label, Party, call_of};
use zerocopy::{FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The API through which a program uses us.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromZeros, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(u8)]
pub enum Dialect {
    /// This crate's.
    Rust,
    /// The Open MPI component.
    OpenMpi,
    /// The libfabric provider.
    Libfabric,
    /// libpsm2.
    Psm2,
}

/// Each C library has its own copy of this crate, and so of this.
static SPOKEN: OnceLock<Dialect> = OnceLock::new();

impl Dialect {
    /// Says that this copy of the library serves that API alone. It then owns its log, as no
    /// program can install a logger in it.
    pub fn speak(self) {
        _ = SPOKEN.set(self);
        super::guess_rank();
        crate::options::show_warnings();
    }

    pub(crate) fn chosen() -> Option<Self> {
        SPOKEN.get().copied()
    }

    pub(crate) fn spoken() -> Self {
        Self::chosen().unwrap_or(Self::Rust)
    }

    /// The name of the API.
    pub fn name(self) -> &'static str {
        match self {
            Self::Rust => "Rust",
            Self::OpenMpi => "Open MPI",
            Self::Libfabric => "libfabric",
            Self::Psm2 => "PSM2",
        }
    }

    /// What the program calls a peer.
    pub(super) fn peer(self, peer: &Party) -> impl Display {
        fmt::from_fn(move |f| match (peer.number(), self) {
            _ if peer.is_anyone() => f.write_str("anyone"),
            (Some(number), Self::Libfabric) => write!(f, "fi_addr {number}"),
            (Some(number), _) => write!(f, "rank {number}"),
            (None, _) => write!(f, "endpoint {:#x}", peer.id),
        })
    }

    /// What a message is matched by. The bits `ignored` of its tag are not compared.
    pub fn tag(self, class: Class, tag: Tag, ignored: Tag) -> impl Display {
        fmt::from_fn(move |f| match (class, bits_of(tag), bits_of(ignored)) {
            (Class::Untagged, ..) => f.write_str("no tag"),
            (Class::Active, ..) => f.write_str("a handler"),
            (Class::Group, ..) => write_collective(f, tag),
            _ if self == Self::OpenMpi => write_mpi_tag(f, tag.low(), ignored.low()),
            _ if ignored.low() == u64::MAX => f.write_str("any tag"),
            (_, tag @ ..0x1_0000_0000, 0) => write!(f, "tag {tag}"),
            (_, tag, 0) => write!(f, "tag {tag:#x}"),
            (_, tag, ignored) => write!(f, "tag {:#x} (ignoring {ignored:#x})", tag & !ignored),
        })
    }

    /// The same for a message or a receive, with any context.
    pub(super) fn label(self, label: &Label) -> impl Display {
        fmt::from_fn(move |f| {
            self.tag(label.class, label.tag(), label.ignored()).fmt(f)?;
            match label.context {
                0 => Ok(()),
                context => write!(f, " in context {context}"),
            }
        })
    }

    /// Whether a label is known to be that of a collective.
    pub(super) fn is_collective(self, label: &Label) -> bool {
        label.class == Class::Group || (self == Self::OpenMpi && (label.tag().low() as i32) < 0)
    }

    /// The label, to follow "a message".
    pub(super) fn marking(self, label: &Label) -> impl Display {
        let link = if label.class == Class::Group {
            "of"
        } else {
            "with"
        };
        fmt::from_fn(move |f| write!(f, "{link} {}", self.label(label)))
    }
}

/// All 96 bits of a tag.
pub fn bits_of(tag: Tag) -> u128 {
    u128::from(tag.high()) << 64 | u128::from(tag.low())
}

/// A few digits of its id tell a group from the others.
fn write_collective(f: &mut fmt::Formatter<'_>, tag: Tag) -> fmt::Result {
    let group = tag.low() as u16;
    match call_of(tag) {
        Some((kind, call)) => write!(f, "{kind:?} (call {call} of group {group:04x})"),
        None => write!(f, "the end of group {group:04x}"),
    }
}

/// The PML puts the communicator above the MPI tag. Open MPI's own tags are negative.
fn write_mpi_tag(f: &mut fmt::Formatter<'_>, bits: u64, ignored: u64) -> fmt::Result {
    match bits as i32 {
        _ if ignored as u32 != 0 => f.write_str("any tag"),
        tag @ 0.. => write!(f, "tag {tag}"),
        tag => write!(
            f,
            "tag {tag} (a collective, or another call of Open MPI's own)"
        ),
    }?;
    match bits >> 32 {
        0 => Ok(()),
        communicator => write!(f, " of communicator {communicator}"),
    }
}

/// Where a peer is, seen from the host `ours`, after a space. It is empty if that is not known.
pub(super) fn place(peer: &Party, ours: u32) -> impl Display {
    fmt::from_fn(move |f| match peer.ip() {
        _ if peer.host == ours && ours != 0 => f.write_str(" on this host"),
        Some(ip) => write!(f, " at {ip}"),
        None => Ok(()),
    })
}

/// Displays a time to two or three digits.
pub struct Span(pub Duration);

impl Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_secs() {
            ..10 => write!(f, "{:.1} s", self.0.as_secs_f64()),
            seconds @ ..600 => write!(f, "{seconds} s"),
            seconds => write!(f, "{} min", seconds / 60),
        }
    }
}

/// "1 message", or "2 messages".
pub fn counted(count: u64, noun: &str) -> impl Display {
    let ending = if count == 1 { "" } else { "s" };
    fmt::from_fn(move |f| write!(f, "{count} {noun}{ending}"))
}
