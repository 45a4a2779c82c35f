//! What the kernel last said of the way to each host.

use core::net::IpAddr;
use core::time::Duration;

use hashbrown::HashTable;
use tagwire_core::Instant;
use tagwire_core::hash::fold;

use crate::ethernet::Way;

/// For how long an answer is used. Packets that take a way which has changed meanwhile are lost,
/// and repeated through the socket.
const FRESH_FOR: Duration = Duration::from_secs(2);
/// When to ask again about a host that had no way, as its address may just not have resolved yet.
const RETRY_AFTER: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
struct Answer {
    host: IpAddr,
    way: Option<Way>,
    expires: Instant,
}

#[derive(Default)]
pub struct Ways {
    known: HashTable<Answer>,
    last: Option<Answer>,
}

impl Ways {
    /// The way to a host, from `ask` if we have no fresh answer.
    #[inline]
    pub fn to(
        &mut self,
        host: IpAddr,
        now: Instant,
        ask: impl FnOnce() -> Option<Way>,
    ) -> Option<&Way> {
        if !self
            .last
            .as_ref()
            .is_some_and(|it| it.host == host && it.expires > now)
        {
            self.last = self.look_up(host, now, ask);
        }
        self.last.as_ref()?.way.as_ref()
    }

    fn look_up(
        &mut self,
        host: IpAddr,
        now: Instant,
        ask: impl FnOnce() -> Option<Way>,
    ) -> Option<Answer> {
        if let Ok(entry) = self.known.find_entry(hash(host), |it| it.host == host) {
            if entry.get().expires > now {
                return Some(*entry.get());
            }
            entry.remove();
        }
        if self.known.len() == self.known.capacity() {
            self.known.retain(|it| it.expires > now);
        }
        self.known.try_reserve(1, |it| hash(it.host)).ok()?;
        let way = ask();
        let expires = now + way.map_or(RETRY_AFTER, |_| FRESH_FOR);
        let answer = Answer { host, way, expires };
        self.known
            .insert_unique(hash(host), answer, |it| hash(it.host));
        Some(answer)
    }
}

fn hash(host: IpAddr) -> u64 {
    let bits = match host {
        IpAddr::V4(host) => host.to_bits().into(),
        IpAddr::V6(host) => host.to_bits(),
    };
    fold(bits as u64, (bits >> 64) as u64)
}
