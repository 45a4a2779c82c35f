//! The addresses that an endpoint uses, and the routes from them to a peer.

use alloc::vec::Vec;
use core::fmt;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use core::ops::Range;

use tagwire_core::address::{RouteKind, Routes};
use tagwire_core::settings::{Setting, Settings};
use tagwire_core::{Address, Result, error};

use super::interface::{Interface, Pattern, Reach};
use super::{INTERFACES, RAILS};

/// The most IP addresses that fit an [`Address`] beside its ports, and so the most rails.
pub const MAX_ROUTES: usize = 5;
/// Further addresses of ours could only help to rank a peer's.
const MAX_CHOSEN: usize = 32;

/// A way to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// Our address on the same subnet or rail, if we have one.
    pub local: Option<IpAddr>,
    /// Where the peer listens.
    pub remote: SocketAddr,
}

/// Ways to one peer, best first.
pub type RouteList = heapless::Vec<Route, MAX_ROUTES>;

/// An address of ours, and the index of its interface.
type Chosen = heapless::Vec<(IpAddr, usize), MAX_CHOSEN>;

/// The addresses that the settings choose among those of the host.
#[derive(Clone, Debug)]
pub struct Network {
    interfaces: Vec<Interface>,
    /// The indices of those that are unlikely to lead to another host, loopback aside.
    dead_ends: Range<usize>,
    /// Most useful first, and never empty.
    chosen: Chosen,
    /// How many of the first of `chosen` are rails.
    rails: usize,
}

impl Network {
    /// Applies `TAGWIRE_INTERFACES` and `TAGWIRE_RAILS` to the host's `interfaces`.
    pub fn choose(settings: &Settings, interfaces: Vec<Interface>) -> Result<Self> {
        Self::choose_by_reach(settings, interfaces, |_| Reach::Outward)
    }

    /// [`choose`](Self::choose), with what the system knows of each interface beyond its name.
    #[doc(hidden)]
    pub fn choose_by_reach(
        settings: &Settings,
        mut interfaces: Vec<Interface>,
        reach: impl Fn(&Interface) -> Reach,
    ) -> Result<Self> {
        let rank = |it: &Interface| {
            let reach = if it.looks_like_dead_end() {
                Reach::DeadEnd
            } else {
                reach(it)
            };
            (it.address.is_loopback(), reach)
        };
        interfaces.retain(|interface| !interface.needs_scope());
        interfaces.sort_unstable_by_key(|it| (rank(it), it.subnet(), it.address));
        let first_dead_end = interfaces.partition_point(|it| rank(it) < (false, Reach::DeadEnd));
        let first_loopback = interfaces.partition_point(|it| !it.address.is_loopback());
        let mut network = Self {
            dead_ends: first_dead_end..first_loopback,
            interfaces,
            chosen: Chosen::new(),
            rails: 0,
        };
        let is = |setting, word| settings.text(setting).eq_ignore_ascii_case(word);
        let rails_listed = !is(&RAILS, "auto") && settings.switch(&RAILS) != Ok(false);
        network.chosen = match (is(&INTERFACES, "auto"), rails_listed) {
            (false, _) => network.listed(settings, &INTERFACES)?,
            (true, true) => network.listed(settings, &RAILS)?,
            (true, false) => network.automatic()?,
        };
        if rails_listed {
            let rails = network.listed(settings, &RAILS)?;
            network.promote(network.check_rails(settings, rails)?);
        } else if is(&RAILS, "auto") {
            network.promote(network.automatic_rails());
        }
        // One socket cannot be bound to both 127.0.0.1 and ::1, and either reaches this host.
        if network.is_loopback_only() {
            network.chosen.truncate(network.rails.max(1));
        }
        Ok(network)
    }

    fn automatic(&self) -> Result<Chosen> {
        let all = self.interfaces.iter().map(|it| it.address).zip(0..);
        let outward = all.clone().filter(|(address, _)| !address.is_loopback());
        let mut chosen: Chosen = outward.take(MAX_CHOSEN).collect();
        if chosen.is_empty() {
            chosen.extend(all.take(1));
        }
        if chosen.is_empty() {
            return Err(error!(
                Unsupported,
                "no network interface is up with an address; try `ip link set lo up`"
            ));
        }
        Ok(chosen)
    }

    /// What the items of `setting` name, in their order. Hosts differ, so only one must match.
    fn listed(&self, settings: &Settings, setting: &Setting) -> Result<Chosen> {
        let mut chosen = Chosen::new();
        for item in settings.list(setting) {
            let pattern = Pattern::parse(item).ok_or_else(|| setting.reject(item))?;
            let picks = self.interfaces.iter().zip(0..);
            let mut picks = picks
                .filter_map(|(it, at)| Some((pattern.pick(it)?, at)))
                .peekable();
            if picks.peek().is_none() {
                tagwire_core::warn!("{}: no interface that is up matches {item:?}", setting.name);
            }
            for pick in picks {
                if !chosen.contains(&pick) {
                    let _ = chosen.push(pick);
                }
            }
        }
        if chosen.is_empty() {
            let (name, text, up) = (setting.name, settings.text(setting), Up(&self.interfaces));
            return Err(error!(
                Invalid,
                "{name}={text:?} matches no interface that is up: {up}"
            ));
        }
        Ok(chosen)
    }

    /// Keeps the first address of each interface, and those that the user spelt out.
    fn check_rails(&self, settings: &Settings, listed: Chosen) -> Result<Chosen> {
        let spelt_out = |address| {
            settings
                .list(&RAILS)
                .any(|item| item.parse() == Ok(address))
        };
        let rails = self.one_per_interface(&listed, spelt_out);
        if rails.len() > MAX_ROUTES {
            return Err(RAILS.reject(settings.text(&RAILS)));
        }
        let allowed = |at| self.chosen.iter().any(|chosen| chosen.1 == at);
        match rails.iter().find(|rail| !allowed(rail.1)) {
            None => Ok(rails),
            Some(&(_, at)) => Err(error!(
                Invalid,
                "{} names {}, which {} leaves out",
                RAILS.name,
                self.interfaces[at],
                INTERFACES.name
            )),
        }
    }

    fn automatic_rails(&self) -> Chosen {
        let mut useful = self.chosen.clone();
        useful.retain(|&(address, at)| !address.is_loopback() && !self.dead_ends.contains(&at));
        useful.sort_unstable_by_key(|&(_, at)| at);
        let mut rails = self.one_per_interface(&useful, |_| false);
        rails.truncate(MAX_ROUTES);
        rails
    }

    fn one_per_interface(&self, all: &Chosen, keep: impl Fn(IpAddr) -> bool) -> Chosen {
        let name = |entry: &(IpAddr, usize)| &self.interfaces[entry.1].name;
        let is_first = |entry| all.iter().find(|other| name(other) == name(entry)) == Some(entry);
        let kept = all.iter().filter(|entry| is_first(entry) || keep(entry.0));
        kept.copied().collect()
    }

    fn promote(&mut self, rails: Chosen) {
        let others = self.chosen.iter().filter(|entry| !rails.contains(entry));
        self.chosen = rails
            .iter()
            .chain(others)
            .take(MAX_CHOSEN)
            .copied()
            .collect();
        self.rails = rails.len();
    }

    /// Our addresses, most useful first. There is at least one.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> + Clone {
        self.chosen.iter().map(|chosen| chosen.0)
    }

    /// The interface that has one of our [`addresses`](Self::addresses).
    pub fn interface_of(&self, address: IpAddr) -> Option<&Interface> {
        let &(_, at) = self.chosen.iter().find(|chosen| chosen.0 == address)?;
        Some(&self.interfaces[at])
    }

    /// How many rails we have; at least 1.
    pub fn rail_count(&self) -> usize {
        self.rails.max(1)
    }

    fn is_loopback_only(&self) -> bool {
        self.addresses().all(|address| address.is_loopback())
    }

    /// What to bind sockets to, all on one port: each of our addresses if there is only one or
    /// all are loopback, and else one wildcard. The IPv6 wildcard must take IPv4 too.
    pub fn bind_addresses(&self) -> heapless::Vec<IpAddr, MAX_ROUTES> {
        if self.chosen.len() == 1 || self.is_loopback_only() {
            return self.addresses().take(MAX_ROUTES).collect();
        }
        let wildcard: IpAddr = match self.addresses().any(|address| address.is_ipv6()) {
            true => Ipv6Addr::UNSPECIFIED.into(),
            false => Ipv4Addr::UNSPECIFIED.into(),
        };
        [wildcard].into_iter().collect()
    }

    /// Adds `port` as an entry of `kind`, and as many of our addresses as leave room for both ports.
    pub fn advertise(&self, routes: &mut Routes, kind: RouteKind, port: u16) {
        routes.push(kind, &port.to_be_bytes());
        for address in self.addresses() {
            let mut longer = *routes;
            match address {
                IpAddr::V4(address) => longer.push(RouteKind::IP, &address.octets()),
                IpAddr::V6(address) => longer.push(RouteKind::IP, &address.octets()),
            };
            let mut trial = longer;
            let fits = |kind| longer.of(kind).next().is_some() || trial.push(kind, &[0; 2]);
            if [RouteKind::TCP, RouteKind::UDP].into_iter().all(fits) {
                *routes = longer;
            }
        }
    }

    /// The ways to the `kind` port of `remote`, in the order in which to try them; at least one.
    /// `host` is that of our own address.
    pub fn routes_to(&self, host: u32, remote: &Address, kind: RouteKind) -> Result<RouteList> {
        let name = if kind == RouteKind::UDP { "udp" } else { "tcp" };
        let offered = offered(remote, kind);
        let Some(first) = offered.clone().next() else {
            return Err(error!(
                Unreachable,
                "the peer's address has no {name} route: give both a device in common (TAGWIRE_DEVICES)"
            ));
        };
        let mut ranked: heapless::Vec<_, MAX_ROUTES> = (offered.zip(0..))
            .filter(|(to, _)| self.may_reach(to.ip()))
            .map(|(to, place)| {
                let near = self.neighbour(to.ip());
                // On another host, an address that we have too leads back to us.
                let misleads = self.is_own(to.ip()) && (host != remote.host() || host == 0);
                let dead_end = near.is_some_and(|(_, at)| self.dead_ends.contains(&at));
                let route = Route {
                    local: near.map(|near| near.0),
                    remote: to,
                };
                ((misleads, dead_end, near.is_none(), place), route)
            })
            .take(MAX_ROUTES)
            .collect();
        if ranked.is_empty() {
            let (to, from) = (first.ip(), self.chosen[0].0);
            return Err(error!(
                Unreachable,
                "the peer's {name} address {to} cannot be reached from our {from}; see {}",
                INTERFACES.name
            ));
        }
        ranked.sort_unstable_by_key(|entry| entry.0);
        Ok(ranked.into_iter().map(|entry| entry.1).collect())
    }

    /// Pairs our rails, in order, with the peer's addresses: by subnet, or if none is shared, by
    /// position. With fewer than two pairs, use [`routes_to`](Self::routes_to) instead.
    pub fn rails_to(&self, remote: &Address, kind: RouteKind) -> RouteList {
        let rails = &self.chosen[..self.rails];
        let offered = offered(remote, kind).filter(|to| self.may_reach(to.ip()));
        let mut pairs = RouteList::new();
        for &(local, at) in rails {
            let is_free = |to: &SocketAddr| pairs.iter().all(|pair| pair.remote != *to);
            let mut near = offered
                .clone()
                .filter(|to| self.interfaces[at].reaches(to.ip()));
            if let Some(remote) = near.find(is_free) {
                let local = Some(local);
                let _ = pairs.push(Route { local, remote });
            }
        }
        if !pairs.is_empty() {
            return pairs;
        }
        (rails.iter().zip(offered))
            .filter(|(rail, to)| rail.0.is_ipv4() == to.is_ipv4() && !self.is_own(to.ip()))
            .map(|(rail, remote)| Route {
                local: Some(rail.0),
                remote,
            })
            .collect()
    }

    fn neighbour(&self, address: IpAddr) -> Option<(IpAddr, usize)> {
        let mut chosen = self.chosen.iter().copied();
        chosen.find(|&(_, at)| self.interfaces[at].reaches(address))
    }

    /// Whether `address` leads to this host.
    pub fn is_own(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.interfaces.iter().any(|it| it.address == address)
    }

    /// Whether the settings allow traffic to `address`. With loopback alone, none leaves the host.
    pub fn may_reach(&self, address: IpAddr) -> bool {
        let same_family = |ours: IpAddr| !ours.is_loopback() && ours.is_ipv4() == address.is_ipv4();
        self.is_own(address) || self.addresses().any(same_family)
    }
}

/// The `kind` port of `remote`, if it has one.
pub(crate) fn port_of(remote: &Address, kind: RouteKind) -> Option<u16> {
    let mut ports = remote.routes().of(kind);
    ports.find_map(|bytes| Some(u16::from_be_bytes(bytes.try_into().ok()?)))
}

fn offered(remote: &Address, kind: RouteKind) -> impl Iterator<Item = SocketAddr> + Clone {
    let port = port_of(remote, kind);
    let addresses = remote.routes().of(RouteKind::IP).filter_map(|bytes| {
        let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
        v4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
    });
    addresses.filter_map(move |address| Some(SocketAddr::new(address, port?)))
}

struct Up<'a>(&'a [Interface]);

impl fmt::Display for Up<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((first, others)) = self.0.split_first() else {
            return f.write_str("there is none");
        };
        write!(f, "{first}")?;
        others.iter().try_for_each(|other| write!(f, ", {other}"))
    }
}
