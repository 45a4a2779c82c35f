//! The hardware addresses of our neighbours, and when to ask for them.

use alloc::vec::Vec;
use core::net::Ipv4Addr;
use core::time::Duration;

use smoltcp::wire::EthernetAddress;
use tagwire_core::Instant;

/// The time between two questions about one neighbour.
const ASK_EVERY: Duration = Duration::from_millis(100);
/// After this long without a word from a neighbour, we ask again but go on using what we know.
const FRESH_FOR: Duration = Duration::from_secs(10);
/// Bounds what a flood of senders can take. Forgetting everyone costs only a question each.
const MOST: usize = 2048;

struct Neighbour {
    address: Ipv4Addr,
    mac: Option<EthernetAddress>,
    ask_at: Instant,
}

/// Sorted by address.
#[derive(Default)]
pub struct Neighbours(Vec<Neighbour>);

impl Neighbours {
    pub fn learn(&mut self, address: Ipv4Addr, mac: EthernetAddress, now: Instant) {
        if let Some(neighbour) = self.entry(address) {
            (neighbour.mac, neighbour.ask_at) = (Some(mac), now + FRESH_FOR);
        }
    }

    /// What is known of `address`, and whether to ask for it now.
    pub fn look_up(&mut self, address: Ipv4Addr, now: Instant) -> (Option<EthernetAddress>, bool) {
        self.entry(address).map_or((None, false), |neighbour| {
            let ask = now >= neighbour.ask_at;
            if ask {
                neighbour.ask_at = now + ASK_EVERY;
            }
            (neighbour.mac, ask)
        })
    }

    fn entry(&mut self, address: Ipv4Addr) -> Option<&mut Neighbour> {
        let mut at = match self.0.binary_search_by_key(&address, |it| it.address) {
            Ok(at) => return self.0.get_mut(at),
            Err(at) => at,
        };
        if self.0.len() == MOST {
            self.0.clear();
            at = 0;
        }
        self.0.try_reserve(1).ok()?;
        let unknown = Neighbour {
            address,
            mac: None,
            ask_at: Instant(0),
        };
        self.0.insert(at, unknown);
        self.0.get_mut(at)
    }
}
