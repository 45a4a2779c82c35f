//! How a card comes to know a user's buffer, in the cheapest way that is safe.
//!
//! | The buffer | Is registered |
//! |---|---|
//! | Lies in a region or a registered buffer | Once, with all of that, until its revocation |
//! | Any other, on a card that pages on demand | Never |
//! | Any other | For one transfer, if it is long enough to pay for that |

use alloc::boxed::Box;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, Ordering};

use hashbrown::HashTable;
use spin::Mutex;
use tagwire_core::device::{Lasting, Link};
use tagwire_core::hash::fold;
use tagwire_core::memory::{Span, try_arc, try_push};
use tagwire_core::{Domain, Platform, Result, Rights, error};

use super::{Abilities, Access, Adapter, Pin, Registrar, Registration, Tuning};

/// How often to register again while the card hands out keys that peers may still use.
const KEY_TRIES: usize = 4;

/// A registration that a region holds.
pub(super) struct Pinned {
    /// The id of the [`Keys`] that made it.
    maker: u64,
    start: usize,
    access: Access,
    /// The local and the remote key. There are none if the card refused, and it is not asked again.
    keys: Option<[u32; 2]>,
    owner: Mutex<Option<Owner>>,
    /// If peers' cards use it unseen: what to raise when it ends.
    alarm: Option<Arc<AtomicBool>>,
}

struct Owner {
    registration: Option<Box<dyn Send>>,
    platform: Arc<dyn Platform>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        // A forked child shares the card's descriptor, and would end its parent's registration.
        if self.platform.is_inherited() {
            core::mem::forget(self.registration.take());
        }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Some(alarm) = &self.alarm {
            alarm.store(true, Ordering::Release);
        }
    }
}

enum Hold {
    Once(Registration),
    Lasting { _pinned: Arc<Pinned> },
    OnDemand,
}

/// What names a buffer to a card, until it is [released](Self::release).
pub(super) struct Key {
    pub local: u32,
    pub remote: u32,
    hold: Hold,
}

impl Key {
    fn new([local, remote]: [u32; 2], hold: Hold) -> Self {
        Self {
            local,
            remote,
            hold,
        }
    }

    /// Whether the remote key still works after `release`.
    pub fn outlives_release(&self) -> bool {
        !matches!(self.hold, Hold::Once(_))
    }

    pub fn release(self, card: &mut impl Registrar) {
        if let Hold::Once(registration) = self.hold {
            card.deregister(registration);
        }
    }
}

/// A region as a peer's card needs to know it.
#[derive(Clone, Copy)]
pub(super) struct Opened {
    /// What accesses call its first byte.
    pub base: u64,
    pub address: u64,
    pub len: u64,
    pub key: u32,
    pub access: Access,
}

/// A remote key that peers have been told, and have not all confirmed that they have forgotten.
struct Grant {
    key: u32,
    region: u64,
    /// `None` once the peers have been asked to forget it.
    pinned: Option<Weak<Pinned>>,
    links: Vec<Link>,
}

fn hash(key: u32) -> u64 {
    fold(key.into(), 0)
}

pub(super) struct Keys {
    id: u64,
    abilities: Abilities,
    threshold: usize,
    platform: Arc<dyn Platform>,
    domain: Option<Domain>,
    pinned: Vec<Weak<Pinned>>,
    grants: HashTable<Grant>,
    /// A granted region has been revoked.
    alarm: Arc<AtomicBool>,
    has_warned: bool,
}

impl Keys {
    pub fn new(abilities: Abilities, tuning: &Tuning, platform: Arc<dyn Platform>) -> Result<Self> {
        Ok(Self {
            id: platform.random()?,
            abilities,
            threshold: tuning.worth_registering,
            platform,
            domain: None,
            pinned: Vec::new(),
            grants: HashTable::new(),
            alarm: try_arc(false.into())?,
            has_warned: false,
        })
    }

    pub fn serve(&mut self, domain: &Domain) {
        self.domain = self.abilities.pins.then(|| domain.clone());
    }

    /// A key for `span`, unless copying is cheaper or the card will not have it.
    ///
    /// # Safety
    /// `span` stays valid for `access` until the key is released, and no pair uses it after that.
    pub unsafe fn get(
        &mut self,
        card: &mut impl Adapter,
        span: Span,
        access: Access,
    ) -> Option<Key> {
        if let Some(key) = self.lasting(card, span, access) {
            return Some(key);
        }
        let on_demand = self.abilities.on_demand;
        if let Some((keys, _)) = on_demand.filter(|(_, allowed)| allowed.contains(access)) {
            return Some(Key::new(keys, Hold::OnDemand));
        }
        if span.len < self.threshold.max(1) {
            return None;
        }
        let mut stale = heapless::Vec::<_, KEY_TRIES>::new();
        let registration = loop {
            // SAFETY: the caller's promise.
            match unsafe { card.register(span, access) } {
                Ok(it) if !self.is_granted(it.remote_key) => break Some(it),
                Ok(it) => _ = stale.push(it),
                Err(error) => break self.warn(&error),
            }
            if stale.is_full() {
                break None;
            }
        };
        stale.into_iter().for_each(|it| card.deregister(it));
        registration.map(|it| Key::new([it.local_key, it.remote_key], Hold::Once(it)))
    }

    fn lasting(&mut self, card: &mut impl Adapter, span: Span, access: Access) -> Option<Key> {
        // No peer gets to write all of a region for the sake of one transfer.
        let domain = (self.domain.as_ref()).filter(|_| !access.contains(Access::REMOTE_WRITE))?;
        let segment = domain.lasting_around(span)?;
        let pinned = self.find(&segment, false).or_else(|| {
            let both_ways = Access::LOCAL_WRITE | Access::REMOTE_READ;
            let pinned = self.pin(card, &segment, both_ways, false).ok()?;
            segment.keep(pinned.clone()).ok().map(|()| pinned)
        })?;
        let keys = pinned.keys.filter(|_| pinned.access.contains(access))?;
        Some(Key::new(keys, Hold::Lasting { _pinned: pinned }))
    }

    fn find(&self, segment: &Lasting, is_open: bool) -> Option<Arc<Pinned>> {
        let wanted = (self.id, segment.span().start.addr(), is_open);
        segment.kept(|it: &Pinned| (it.maker, it.start, it.alarm.is_some()) == wanted)
    }

    /// Registers a segment for transfers or, if it `is_open`, for peers' own accesses.
    fn pin(
        &mut self,
        card: &mut impl Adapter,
        segment: &Lasting,
        access: Access,
        is_open: bool,
    ) -> Result<Arc<Pinned>> {
        let mut try_with = |access| {
            (
                self.pin_afresh(card, segment.span(), access, is_open),
                access,
            )
        };
        let (pin, access) = match try_with(access) {
            // The memory may be mapped only for reading, which serves for sends.
            (Err(_), _) if !is_open => try_with(Access::REMOTE_READ),
            first => first,
        };
        let pin = pin.map_or_else(|error| self.warn(&error), Some);
        let pinned = try_arc(Pinned {
            maker: self.id,
            start: segment.span().start.addr(),
            access,
            keys: pin.as_ref().map(|it| [it.local_key, it.remote_key]),
            owner: Mutex::new(pin.map(|it| Owner {
                registration: Some(it.owner),
                platform: self.platform.clone(),
            })),
            alarm: is_open.then(|| self.alarm.clone()),
        })?;
        if self.pinned.len() == self.pinned.capacity() {
            self.pinned.retain(|it| it.strong_count() > 0);
            self.pinned.try_reserve(self.pinned.len())?;
        }
        try_push(&mut self.pinned, Arc::downgrade(&pinned)).map(|()| pinned)
    }

    /// A card may hand out the key of a revoked region again, while a peer still aims at that.
    fn pin_afresh(
        &self,
        card: &mut impl Adapter,
        span: Span,
        access: Access,
        in_order: bool,
    ) -> Result<Pin> {
        let mut stale = heapless::Vec::<_, KEY_TRIES>::new();
        while !stale.is_full() {
            // SAFETY: the region holds the pin only while its memory is valid. A transfer that
            // holds it for longer uses only its own buffer.
            match unsafe { card.pin(span, access, in_order)? } {
                pin if self.is_granted(pin.remote_key) => _ = stale.push(pin),
                pin => return Ok(pin),
            }
        }
        Err(error!(
            Busy,
            "the card reuses keys that peers have yet to forget"
        ))
    }

    fn warn<T>(&mut self, error: &tagwire_core::Error) -> Option<T> {
        if !core::mem::replace(&mut self.has_warned, true) {
            tagwire_core::warn!("{error}; such memory is copied instead, which is slower");
        }
        None
    }

    fn is_granted(&self, key: u32) -> bool {
        self.grants.find(hash(key), |it| it.key == key).is_some()
    }

    /// Whether peers' cards may be changing our memory, which wakes no one.
    pub fn has_grants(&self) -> bool {
        !self.grants.is_empty()
    }

    /// Opens the region with this key to the card of `link`'s peer, if that may be.
    pub fn grant(&mut self, card: &mut impl Adapter, link: Link, region: u64) -> Option<Opened> {
        let segment = self.domain.as_ref()?.lasting(region)?;
        let pinned = (self.find(&segment, true)).or_else(|| self.open(card, &segment))?;
        let [_, key] = pinned.keys?;
        self.grants.try_reserve(1, |it| hash(it.key)).ok()?;
        let entry = (self.grants).entry(hash(key), |it| it.key == key, |it| hash(it.key));
        let grant = entry.or_insert_with(|| Grant {
            key,
            region,
            pinned: Some(Arc::downgrade(&pinned)),
            links: Vec::new(),
        });
        let links = &mut grant.into_mut().links;
        if !links.contains(&link) {
            try_push(links, link).ok()?;
        }
        Some(Opened {
            base: segment.base(),
            address: segment.span().start.addr() as u64,
            len: segment.span().len as u64,
            key,
            access: pinned.access,
        })
    }

    fn open(&mut self, card: &mut impl Adapter, segment: &Lasting) -> Option<Arc<Pinned>> {
        let (rights, mut access) = (segment.rights(), Access::empty());
        let has_atomics = self.abilities.atomics && rights.is_all();
        let is_global = has_atomics && self.abilities.global_atomics;
        let takes_atomics = has_atomics && !is_global && segment.has_free_atomics();
        access.set(Access::REMOTE_READ, rights.contains(Rights::READ));
        access.set(
            Access::LOCAL_WRITE | Access::REMOTE_WRITE,
            rights.contains(Rights::WRITE),
        );
        access.set(Access::REMOTE_ATOMIC, is_global || takes_atomics);
        let pinned = self.pin(card, segment, access, true).ok()?;
        let kept = match takes_atomics {
            true => segment.keep_atomics(pinned.clone()),
            false => segment.keep_open(pinned.clone()),
        };
        kept.ok().map(|()| pinned)
    }

    /// Whether [`take_revoked`](Self::take_revoked) has anything to tell.
    #[inline]
    pub fn has_revoked(&self) -> bool {
        self.alarm.load(Ordering::Relaxed)
    }

    /// Calls `tell` with a link, a region's key and the card's, for each grant that has ended.
    pub fn take_revoked(&mut self, mut tell: impl FnMut(Link, u64, u32)) {
        self.alarm.swap(false, Ordering::Acquire);
        for grant in self.grants.iter_mut() {
            if grant.pinned.take_if(|it| it.strong_count() == 0).is_some() {
                (grant.links.iter()).for_each(|link| tell(*link, grant.region, grant.key));
            }
        }
    }

    /// Takes note that `link`'s peer will not use this key again.
    pub fn forgotten(&mut self, link: Link, key: u32) {
        if let Ok(mut entry) = self.grants.find_entry(hash(key), |it| it.key == key) {
            entry.get_mut().links.retain(|it| *it != link);
            if entry.get().links.is_empty() {
                entry.remove();
            }
        }
    }

    pub fn end_link(&mut self, link: Link) {
        self.grants.retain(|grant| {
            grant.links.retain(|it| *it != link);
            !grant.links.is_empty()
        });
    }
}

/// Regions may outlive the device, and must not keep its card open.
impl Drop for Keys {
    fn drop(&mut self) {
        for pinned in self.pinned.iter().filter_map(Weak::upgrade) {
            *pinned.owner.lock() = None;
        }
    }
}
