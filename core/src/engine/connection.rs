//! What the engine keeps for a peer that is in use: its parts, and the order in which they work.

use core::time::Duration;

use zerocopy::IntoBytes;

use super::checkpoint::{Checkpoint, Pause};
use super::link::LinkState;
use super::receive::{Control, Rules, Rx};
use super::tables::Tables;
use super::transmit::Tx;
use super::windows::{OwnWindows, PeerWindows};
use crate::device::Device;
use crate::matching::Posted;
use crate::spare::IfCounting;
use crate::wire::{self, Body, Release};
use crate::{Instant, Peer, Result};

/// How many batches one connection sends before the others, and the caller, get a turn.
const ROUNDS: usize = 8;
/// How often to look for credit to refund, and for windows of the peer's that have ended.
const HOUSEKEEPING: Duration = Duration::from_millis(500);

/// What an endpoint tells each connection that it serves.
#[derive(Clone, Copy)]
pub(super) struct Orders<'a> {
    pub rules: Rules,
    pub pause: Pause,
    pub most_staged: usize,
    pub windows: &'a OwnWindows,
}

/// When a connection needs its next service.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Next {
    /// When something happens.
    Later,
    /// When its link has room.
    WithRoom,
    Now,
}

/// The two halves come first, as their fast paths are at their starts.
#[repr(C)]
pub(super) struct Connection {
    pub tx: Tx,
    pub rx: Rx,
    pub link: LinkState,
    pub windows: PeerWindows,
    /// The device of its last link.
    pub device: IfCounting<Option<&'static str>>,
    /// If the peer is being removed: until when unfinished operations keep the link.
    pub leaves_by: Option<Instant>,
    checkpoint: Option<Checkpoint>,
    /// How many of the windows that we ever allocated were offered on this link.
    windows_offered: u64,
    next_housekeeping: Instant,
    /// Whether long gets had the first turn at the outbox last time.
    gets_went_first: bool,
    is_released_by_peer: bool,
}

impl Connection {
    /// `posted` are the receives that outlasted the last connection to this peer.
    pub fn new(peer: Peer, epoch: u32, posted: Posted) -> Self {
        Self {
            tx: Tx::new(),
            rx: Rx::new(peer, epoch, posted),
            link: LinkState::IDLE,
            windows: PeerWindows::default(),
            device: IfCounting::default(),
            leaves_by: None,
            checkpoint: None,
            windows_offered: 0,
            next_housekeeping: Instant(0),
            gets_went_first: false,
            is_released_by_peer: false,
        }
    }

    /// Whether the peer has asked us to end the link once it is idle.
    pub fn is_released_by_peer(&self) -> bool {
        self.is_released_by_peer
    }

    /// Takes the next bytes of the open link.
    pub fn read(&mut self, mut bytes: &[u8], rules: Rules, tables: &mut Tables) -> Result<()> {
        while let Some(control) = self.rx.read(&mut bytes, rules, &mut self.tx, tables)? {
            match control {
                Control::Credit(credit) => {
                    self.checkpoint
                        .as_ref()
                        .map_or(Ok(()), Checkpoint::on_credit)?;
                    self.tx.on_credit(credit);
                }
                Control::Gate(gate) => self.on_gate(gate)?,
                Control::Release(release) => self.on_release(release),
            }
        }
        Ok(())
    }

    /// Does what the open link needs of its device. Returns whether anything moved, and what is left.
    pub fn serve(
        &mut self,
        device: &mut dyn Device,
        orders: Orders<'_>,
        tables: &mut Tables,
    ) -> Result<(bool, Next)> {
        let mut has_news = self.serve_checkpoint(device, orders.pause);
        if self.tx.is_flowing() {
            let link = self.tx.route().path.link;
            orders
                .windows
                .offer(&mut self.windows_offered, device, link);
        }
        let mut worked = self.tx.conceal_finished(device, tables);
        worked |= self
            .rx
            .transfers()
            .start_copies(device, &mut self.tx, tables);
        let mut next = Next::Now;
        for round in 0..ROUNDS {
            if self.tx.is_flowing() && (round == 0 || self.tx.is_flushed()) {
                worked |= self.fill_outbox(device, orders.most_staged, tables);
            }
            self.tx.check(orders.rules.max_operations)?;
            if self.is_stopped() {
                next = Next::Later;
                break;
            }
            if self.tx.is_flushed() {
                let was_flowing = self.tx.is_flowing();
                has_news = self.serve_checkpoint(device, orders.pause);
                if was_flowing || !self.tx.is_flowing() {
                    next = Next::Later;
                    break;
                }
                continue;
            }
            let (took_any, took_all) = self.tx.write(device, tables);
            worked |= took_any;
            if !took_all {
                next = Next::WithRoom;
                break;
            }
        }
        self.tx
            .settle(!orders.rules.is_closing && next == Next::Later);
        let next = if has_news && next == Next::Later {
            Next::WithRoom
        } else {
            next
        };
        Ok((worked, next))
    }

    /// New operations go before the chunks of long ones, and ours take turns with the peer's gets.
    fn fill_outbox(
        &mut self,
        device: &mut dyn Device,
        most_staged: usize,
        tables: &mut Tables,
    ) -> bool {
        let mut worked = self
            .tx
            .start_waiting(device, &self.windows, most_staged, tables);
        let gets = self.rx.transfers();
        if gets.len() > 0 {
            self.gets_went_first = !self.gets_went_first;
            worked |= self.gets_went_first && gets.stream(most_staged, &mut self.tx, tables);
        }
        worked |= self.tx.stream(most_staged, tables);
        worked | gets.stream(most_staged, &mut self.tx, tables)
    }

    /// Whether it has something for [`keep_house`](Self::keep_house) to do later.
    fn needs_housekeeping(&self) -> bool {
        self.tx.has_surplus() || !self.windows.is_empty()
    }

    /// Gives back what is no longer used, if that is due, and returns when to call again.
    pub fn keep_house(&mut self, now: Instant) -> Instant {
        if now >= self.next_housekeeping {
            self.next_housekeeping = now + HOUSEKEEPING;
            self.windows.sweep();
            self.tx.refund_if_idle();
        }
        if self.needs_housekeeping() {
            self.next_housekeeping
        } else {
            Instant::NEVER
        }
    }

    /// Makes it take part in our pause.
    pub fn join_checkpoint(&mut self) -> &mut Checkpoint {
        let is_flowing = self.tx.is_flowing();
        self.tx.wake();
        self.checkpoint
            .get_or_insert_with(|| Checkpoint::new(is_flowing))
    }

    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        self.checkpoint.as_ref()
    }

    /// Forgets all that belongs to the link of a drained connection.
    pub fn detach(&mut self, tables: &mut Tables) {
        self.join_checkpoint().detach();
        self.tx.set_flowing(false);
        self.tx.detach(&mut tables.backlog);
        self.rx.shut();
        self.rx.transfers().detach();
        self.windows = PeerWindows::default();
        self.windows_offered = 0;
    }

    fn on_release(&mut self, release: Release) {
        match release.step {
            Release::ASK => self.is_released_by_peer = true,
            Release::WITHDRAW => {
                self.is_released_by_peer = false;
                self.tx.frame(Release {
                    step: Release::AGREE,
                });
            }
            _ => self.tx.on_release_withdrawn(),
        }
    }

    #[cold]
    fn on_gate(&mut self, gate: wire::Gate) -> Result<()> {
        // A Gate before any Credit continues a connection that we have given up.
        if self.tx.has_credit_come() {
            self.join_checkpoint().on_gate(gate)?;
            self.tx.set_flowing(false);
        }
        Ok(())
    }

    fn is_stopped(&self) -> bool {
        self.checkpoint().is_some_and(Checkpoint::is_stopped)
    }

    /// Returns whether the peer has yet to be told something.
    #[inline]
    fn serve_checkpoint(&mut self, device: &mut dyn Device, pause: Pause) -> bool {
        let Some(checkpoint) = &mut self.checkpoint else {
            return false;
        };
        let is_quiet =
            self.tx.is_flushed() && !self.tx.is_with_card() && !self.rx.transfers().is_copying();
        let link = self.tx.route().path.link;
        let send = |gate: wire::Gate| device.send(link, gate.header().as_bytes(), &[]);
        let has_news = checkpoint.update(pause, is_quiet, send);
        self.tx.set_flowing(checkpoint.is_flowing());
        has_news
    }
}
