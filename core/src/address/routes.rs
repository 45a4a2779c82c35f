//! The part of an address that devices fill in.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

const CAPACITY: usize = 33;
/// The length code that stands for 16 bytes, so that an IPv6 address fits one entry.
const SIXTEEN: u8 = 15;

/// What an entry of [`Routes`] describes: a number from 1 to 15.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouteKind(pub u8);

impl RouteKind {
    /// An IP address of 4 or 16 bytes, which serves both ports.
    pub const IP: Self = Self(1);
    /// A TCP port, big-endian.
    pub const TCP: Self = Self(2);
    /// A UDP port, big-endian.
    pub const UDP: Self = Self(3);
    /// An Omni-Path context.
    pub const HFI1: Self = Self(4);
    /// A port of a Mellanox card.
    pub const MELLANOX: Self = Self(5);
    /// A port of a verbs card.
    pub const VERBS: Self = Self(6);
}

/// A few entries in order of preference. Each is a byte with the kind above a length code, then
/// that many bytes; a zero byte ends the list.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(transparent)]
pub struct Routes([u8; CAPACITY]);

impl Default for Routes {
    fn default() -> Self {
        Self([0; CAPACITY])
    }
}

impl Routes {
    /// Adds an entry of up to 14 bytes, or of 16, unless it is there already. Returns whether it
    /// is there now.
    pub fn push(&mut self, kind: RouteKind, bytes: &[u8]) -> bool {
        let code = match (kind.0, bytes.len()) {
            (1..=15, len @ 0..=14) => len as u8,
            (1..=15, 16) => SIXTEEN,
            _ => return false,
        };
        if self.of(kind).any(|present| present == bytes) {
            return true;
        }
        let used: usize = self.iter().map(|(_, entry)| 1 + entry.len()).sum();
        let Some(place) = self.0.get_mut(used..=used + bytes.len()) else {
            return false;
        };
        place[0] = kind.0 << 4 | code;
        place[1..].copy_from_slice(bytes);
        true
    }

    /// Every entry, in order.
    pub fn iter(&self) -> impl Iterator<Item = (RouteKind, &[u8])> + Clone {
        let mut rest = &self.0[..];
        core::iter::from_fn(move || {
            let (&head, tail) = rest.split_first().filter(|(head, _)| **head >> 4 != 0)?;
            let len = if head & 15 == SIXTEEN { 16 } else { head & 15 };
            let (entry, after) = tail.split_at_checked(len.into())?;
            rest = after;
            Some((RouteKind(head >> 4), entry))
        })
    }

    /// The entries of one kind, in order.
    pub fn of(&self, kind: RouteKind) -> impl Iterator<Item = &[u8]> + Clone {
        self.iter()
            .filter(move |entry| entry.0 == kind)
            .map(|entry| entry.1)
    }

    /// Whether some place may be in both. A port names one only together with an IP address.
    pub(crate) fn meet(&self, other: &Self) -> bool {
        let shared = (self.iter()).filter(|entry| other.iter().any(|theirs| theirs == *entry));
        let mut kinds = shared.map(|(kind, _)| kind);
        let shares_host = kinds.clone().any(|kind| kind == RouteKind::IP);
        kinds.any(|kind| match kind {
            RouteKind::IP => false,
            RouteKind::TCP | RouteKind::UDP => shares_host,
            _ => true,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn routes_meet_only_at_the_same_host_and_port() {
        let at = |hosts: &[u8], port: u8| {
            let mut routes = Routes::default();
            routes.push(RouteKind::TCP, &[0, port]);
            for host in hosts {
                routes.push(RouteKind::IP, &[10, 0, 0, *host]);
            }
            routes
        };
        assert!(at(&[1, 2], 7).meet(&at(&[2, 3], 7)));
        assert!(!at(&[1], 7).meet(&at(&[1], 8)));
        assert!(!at(&[1], 7).meet(&at(&[2], 7)));
    }
}
