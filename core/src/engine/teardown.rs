//! The end of a connection: disconnecting its links, and then failing its operations.

use super::events::PeerEvent;
use super::link::Purpose;
use super::post::Policy;
use super::state::State;
use crate::device::DeviceList;
use crate::slab::List;
use crate::{Error, ErrorKind, Peer};

impl State {
    /// Whether all that was reported complete is safe with the peer.
    pub fn has_delivered_to(&mut self, peer: Peer, devices: &mut dyn DeviceList) -> bool {
        self.peers.get_mut(peer).is_none_or(|connection| {
            let device = connection.link.open_path().map(|it| devices.at(it.device));
            connection.tx.has_delivered(device)
        })
    }

    /// Whether giving the peer up now is a loss to report.
    pub fn could_lose_sends_to(&mut self, peer: Peer, devices: &mut dyn DeviceList) -> bool {
        self.peers.get(peer).is_some_and(|connection| {
            let device = connection.link.open_path().map(|it| devices.at(it.device));
            connection.tx.could_lose_sends(device)
        })
    }

    /// Ends a connection at once, by our own choice. Unless that `is_agreed` with the peer, its
    /// operations fail, and their buffers are free.
    pub fn disconnect(
        &mut self,
        peer: Peer,
        error: Error,
        is_agreed: bool,
        devices: &mut dyn DeviceList,
    ) {
        let Some(connection) = self.peers.get_mut(peer) else {
            return;
        };
        if let Some(path) = connection.link.open_path() {
            connection
                .tx
                .say_goodbye(ErrorKind::Closed, devices.at(path.device));
        }
        self.end(peer, error, false);
        self.tear_down(peer, is_agreed, devices);
    }

    /// Finishes with a connection that is ending. If the link was released, what has not begun goes
    /// on to the next connection.
    pub fn tear_down(&mut self, peer: Peer, was_released: bool, devices: &mut dyn DeviceList) {
        let is_quiet = self.peers.failure(peer).is_some_and(|it| it.is_quiet);
        let (Some(connection), tables) = (self.peers.get_mut(peer), &mut self.tables) else {
            return;
        };
        let Some((why, path)) = connection.link.ending() else {
            return;
        };
        let (tx, rx) = (&mut connection.tx, &mut connection.rx);
        let was_unused = connection.link.was_announcing() && tx.is_idle() && rx.posted().is_empty();
        // A peer that closes has chosen not to read on, and a close of ours has its own report.
        let has_lost =
            why != ErrorKind::Closed && tx.could_lose_sends(path.map(|it| devices.at(it.device)));
        if let (ErrorKind::Exhausted | ErrorKind::OutOfMemory, Some(path)) = (why, path) {
            tx.say_goodbye(why, devices.at(path.device));
        }
        while let Some(path) = connection.link.next_dropped() {
            devices.at(path.device).disconnect(path.link);
        }
        let carried = was_released.then(|| (tx.take_waiting(&tables.backlog), *tx.late_error()));
        tx.fail_all(why, &mut tables.backlog, &mut tables.completions);
        rx.fail_transfers(why, tables);
        if !is_quiet && !was_released {
            tables
                .receives
                .fail_all(rx.posted(), why, &mut tables.completions);
        }
        if has_lost && let Some(error) = self.error_of(peer) {
            self.report_loss(peer, &error);
        }
        let cause = || self.peers.error(peer).unwrap_or_else(|| why.into());
        self.tables.events.push(|| PeerEvent::of_end(peer, cause()));
        self.keep_counts(peer);
        self.peers
            .reset(peer, self.local.policy.contains(Policy::FORGET_CALLERS));
        if was_unused || was_released {
            self.peers.clear_failure(peer);
        }
        if let Some((waiting, late_error)) = carried {
            self.carry_over(peer, waiting);
            if late_error.is_some()
                && let Ok(next) = self.peers.connection(peer)
            {
                *next.tx.late_error() = late_error;
            }
        }
        self.restart_bereft();
    }

    pub fn report_loss(&self, peer: Peer, cause: &Error) {
        if let Ok(remote) = self.peers.address(peer) {
            self.local.platform.report(format_args!(
                "sends to {remote:?} that were reported complete may not have arrived: {cause}"
            ));
        }
    }

    /// Dials again if the peer is still in use after its link was released.
    fn carry_over(&mut self, peer: Peer, mut waiting: List) {
        if waiting.is_empty() && self.peers.get(peer).is_none() {
            return;
        }
        let mut connection = self
            .start_dialing(peer, Purpose::Use, None)
            .and_then(|()| self.peers.connection(peer));
        let (backlog, completions) = (&mut self.tables.backlog, &mut self.tables.completions);
        while let Some(index) = waiting.pop(backlog.records_mut().slab_mut()) {
            match &mut connection {
                Ok(connection) => connection.tx.enqueue(index, backlog),
                Err(error) => backlog.finish(index, Some(error.kind()), completions),
            }
        }
    }
}
