//! A connection's part in a checkpoint. It exists only once one of the two sides has paused.
//!
//! While either side is paused, each finishes the frames and direct copies that it has begun, sends
//! a Gate, and then sends nothing but further Gates. Once both have, the link holds nothing of
//! value: all else is in the engines, and so survives the link.
//!
//! | Our side is | While | Next |
//! |---|---|---|
//! | Flowing | Neither side is paused, and the peer knows all that we do | Draining, on news of a pause |
//! | Draining | There is news to tell, but frames or copies are unfinished | Stopped, once our Gate has left |
//! | Stopped | Either side is paused | Flowing, once neither is and we have said so |
//!
//! A stopped connection may lose its link. The next link starts with a Gate from each side, and
//! `flows` tells whether anything was sent that the last Gate on the old link did not cover.

use crate::{Result, error, wire};

/// One side's part: whether it is paused, and how often it has been.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Pause {
    is_on: bool,
    round: u32,
}

impl Pause {
    pub fn is_on(self) -> bool {
        self.is_on
    }

    /// Returns false if it was on already.
    pub fn begin(&mut self) -> bool {
        self.round = self.round.wrapping_add(u32::from(!self.is_on));
        !core::mem::replace(&mut self.is_on, true)
    }

    /// Returns false if it was not on.
    pub fn end(&mut self) -> bool {
        core::mem::take(&mut self.is_on)
    }
}

#[derive(Default)]
pub(super) struct Checkpoint {
    theirs: Pause,
    /// Our latest round that the peer has stopped for.
    confirmed: u32,
    /// Our part and the peer's round, as we last sent them on this link.
    told: Option<(Pause, u32)>,
    /// The link has replaced an earlier one, and the peer has not spoken on it yet.
    awaits_first_gate: bool,
    /// How often our side has begun to flow, and the peer's count in its last Gate.
    flows: u32,
    their_flows: u32,
    is_flowing: bool,
    /// We have promised to send nothing more.
    is_stopped: bool,
}

impl Checkpoint {
    /// For a connection that is flowing, or else has never had a link.
    pub fn new(is_flowing: bool) -> Self {
        Self {
            told: Some(Default::default()),
            flows: is_flowing.into(),
            is_flowing,
            ..Self::default()
        }
    }

    pub fn is_flowing(&self) -> bool {
        self.is_flowing
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    /// Whether both sides have stopped for our present pause.
    pub fn is_drained(&self, ours: Pause) -> bool {
        self.is_stopped && self.confirmed == ours.round
    }

    /// Whether the peer may restart, so that the end of the link is no failure.
    pub fn expects_restart(&self) -> bool {
        self.theirs.is_on && self.is_stopped
    }

    /// A link starts with a Credit if its connection is new, and with a Gate if that goes on. Where
    /// the two sides differ, the one that would go on gives up.
    pub fn on_credit(&self) -> Result<()> {
        if self.awaits_first_gate {
            return Err(error!(
                PeerLost,
                "the peer gave the connection up during a checkpoint"
            ));
        }
        Ok(())
    }

    pub fn on_gate(&mut self, gate: wire::Gate) -> Result<()> {
        let known = core::mem::replace(&mut self.their_flows, gate.flows.get());
        if core::mem::take(&mut self.awaits_first_gate) && gate.flows != known {
            return Err(error!(
                PeerLost,
                "the link broke before a checkpoint had drained it"
            ));
        }
        self.theirs = Pause {
            is_on: gate.paused != 0,
            round: gate.round.get(),
        };
        self.confirmed = gate.seen.get();
        self.is_flowing = false;
        Ok(())
    }

    /// Decides whether the connection flows, and tells the peer of any change through `send` once
    /// `is_quiet`. Returns whether there is news that could not be told yet.
    pub fn update(
        &mut self,
        ours: Pause,
        is_quiet: bool,
        send: impl FnOnce(wire::Gate) -> bool,
    ) -> bool {
        let news = Some((ours, self.theirs.round));
        let gate = wire::Gate {
            paused: ours.is_on.into(),
            round: ours.round.into(),
            seen: self.theirs.round.into(),
            flows: self.flows.into(),
        };
        if self.told != news && (self.is_stopped || is_quiet) && send(gate) {
            self.told = news;
            self.is_stopped = true;
        }
        let has_news = self.told != news;
        let may_flow = !ours.is_on && !self.theirs.is_on && !has_news;
        self.is_stopped &= !may_flow;
        self.flows = self
            .flows
            .wrapping_add(u32::from(may_flow && !self.is_flowing));
        self.is_flowing = may_flow;
        has_news
    }

    /// Forgets the link. Nothing flows until the peer has said, on the next one, that it may.
    pub fn detach(&mut self) {
        self.theirs.is_on = true;
        self.told = None;
        self.awaits_first_gate = true;
    }
}

#[cfg(test)]
mod tests {
    use alloc::string::ToString;

    use super::*;

    /// Lets both sides talk until neither has more to say.
    fn talk(sides: &mut [(Pause, Checkpoint); 2]) -> Result<()> {
        for turn in 0..6 {
            let mut sent = None;
            let (pause, speaker) = &mut sides[turn % 2];
            speaker.update(*pause, true, |gate| sent.replace(gate).is_none());
            sent.map_or(Ok(()), |gate| sides[1 - turn % 2].1.on_gate(gate))?;
        }
        Ok(())
    }

    fn drained() -> [(Pause, Checkpoint); 2] {
        let mut sides = [(); 2].map(|()| (Pause::default(), Checkpoint::new(true)));
        sides[0].0.begin();
        talk(&mut sides).unwrap();
        assert!(sides[0].1.is_drained(sides[0].0) && sides[1].1.expects_restart());
        sides
    }

    #[test]
    fn a_drained_connection_flows_again_on_a_new_link() {
        let mut sides = drained();
        sides.iter_mut().for_each(|(_, side)| side.detach());
        assert!(sides[1].1.on_credit().is_err());
        sides[0].0.end();
        talk(&mut sides).unwrap();
        assert!(
            sides
                .iter()
                .all(|(_, it)| it.is_flowing() && it.on_credit().is_ok())
        );
    }

    #[test]
    fn frames_that_were_sent_after_the_last_gate_fail_the_new_link() {
        let mut sides = drained();
        let (pause, resumed) = &mut sides[0];
        pause.end();
        resumed.update(*pause, true, |_lost| true);
        assert!(resumed.is_flowing());
        sides.iter_mut().for_each(|(_, side)| side.detach());
        assert!(
            talk(&mut sides)
                .unwrap_err()
                .to_string()
                .contains("drained")
        );
    }
}
