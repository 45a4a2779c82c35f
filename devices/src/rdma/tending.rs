//! What happens to a link after it has opened: completions, probes and its end.

use tagwire_core::device::{Flow, Link, Sink};
use tagwire_core::settings::SILENCE_TIMEOUT;
use tagwire_core::{Error, Instant, Result, error};
use zerocopy::IntoBytes;

use super::channel::{Held, Kind};
use super::links::State;
use super::note::Note;
use super::{Adapter, Completion, Connector, Outcome, Rdma, Reported, Syndrome};

impl<A: Adapter, C: Connector<A>> Rdma<A, C> {
    /// Acts on a batch of one rail's completions, and returns whether there were any.
    #[inline]
    pub(super) fn poll_rail(&mut self, rail: usize, sink: &mut dyn Sink) -> bool {
        if !self.cards[rail].refill() {
            return false;
        }
        while let Some(Reported { completion, buffer }) = self.cards[rail].batch.pop_front() {
            let link = self.links.of_pair(rail, completion.pair);
            let link = link.filter(|link| !self.links.table.is_lost(*link));
            let result =
                link.map(|link| (link, self.complete(link, rail, completion, buffer, sink)));
            if let Some(index) = buffer {
                self.pools.post_shared(&mut self.cards[rail].adapter, index);
            }
            match result {
                None => {}
                Some((link, Err(error))) => self.fail(link, error, sink),
                Some((link, Ok(flow))) => {
                    self.settle(link);
                    if flow == Flow::Enough {
                        break;
                    }
                }
            }
        }
        true
    }

    #[inline]
    fn complete(
        &mut self,
        link: Link,
        rail: usize,
        Completion { pair, outcome }: Completion,
        buffer: Option<u32>,
        sink: &mut dyn Sink,
    ) -> Result<Flow> {
        let table = &mut self.links.table;
        let peer = table.live(link).map(|(peer, _)| peer);
        let entry = &mut table[link];
        let (card, channel) = (&mut self.cards[0], &mut entry.channel);
        let reader = peer.filter(|_| matches!(entry.state, State::Open));
        match (outcome, reader) {
            _ if rail > 0 || pair != channel.number() => {
                self.complete_side(link, rail, outcome, sink)?
            }
            (Outcome::Received { len, immediate }, Some(peer)) => {
                let mut note = None;
                let deliver = |kind, bytes: &[u8]| match kind {
                    Kind::Bytes if bytes.is_empty() => Ok(Flow::More),
                    Kind::Bytes => Ok(sink.receive(peer, bytes)),
                    Kind::Goodbye => Err(error!(PeerLost, "the peer ended the link")),
                    Kind::Greeting => Err(error!(Protocol, "the peer greeted an open link")),
                    Kind::Note => {
                        note = Note::read(bytes);
                        Ok(Flow::More)
                    }
                };
                let flow =
                    channel.receive(card, &self.pools, (len, immediate, buffer), deliver)??;
                if let Some(note) = note {
                    self.take_note(link, note, sink)?;
                }
                return Ok(flow);
            }
            (Outcome::Received { len, immediate }, None) => {
                self.hear(link, (len, immediate, buffer), sink)?
            }
            (Outcome::Sent, _) => {
                if let Held::Transfer(index) = channel.complete(card, &mut self.pools.send)? {
                    self.direct.end_part(card, index, true, sink);
                }
            }
            (Outcome::Failed(syndrome), _) => {
                channel.is_stopped |= syndrome.code != Syndrome::UNEXPECTED;
                let name = self.name;
                return Err(card.adapter.failure().unwrap_or_else(|| match reader {
                    Some(_) => error!(PeerLost, "the {name} link broke: {syndrome}"),
                    None => error!(Unreachable, "the {name} link did not open: {syndrome}"),
                }));
            }
        }
        Ok(Flow::More)
    }

    /// Sends whatever a link was keeping for lack of room or credit.
    #[inline]
    pub(super) fn settle(&mut self, link: Link) {
        let entry = &mut self.links.table[link];
        let (card, channel) = (&mut self.cards[0], &mut entry.channel);
        channel.probe_if_owed(card, &self.pools);
        if let Some(greeting) = &entry.unsent {
            if !(entry.connected && channel.greet(card, &mut self.pools.send, greeting)) {
                return;
            }
            entry.unsent = None;
        }
        match &mut entry.state {
            State::Open => {
                channel.return_credits(card);
                if !entry.waiting.is_empty() {
                    self.direct.pump(card, channel, &mut entry.waiting);
                }
                if entry.extras.is_some() {
                    self.settle_extras(link);
                }
            }
            State::Closing { said_goodbye: true } if channel.is_idle() => self.release(link),
            State::Closing { said_goodbye: said } => *said = *said || channel.say_goodbye(card),
            _ => {}
        }
    }

    fn settle_extras(&mut self, link: Link) {
        let entry = &mut self.links.table[link];
        while let Some(key) = entry.extras().and_then(|it| it.regions.next_forgotten()) {
            entry.tell(Note::Forgotten(key));
        }
        let (Some(extras), pool) = (&mut entry.extras, &mut self.pools.send) else {
            return;
        };
        while let Some(note) = extras.notes.front().map(|note| note.write())
            && (entry.channel).send(&mut self.cards[0], pool, Kind::Note, [note.as_bytes(), &[]])
        {
            extras.notes.pop_front();
        }
        for (side, card) in extras.ours.iter_mut().zip(&mut self.cards) {
            side.iter_mut().for_each(|side| side.pump(card, pool));
        }
    }

    /// Settles every link that is not lost.
    pub(super) fn settle_all(&mut self) {
        for link in self.links.table.numbers() {
            if self.links.table.get(link).is_some() && !self.links.table.is_lost(link) {
                self.settle(link);
            }
        }
    }

    /// Tells peers of the regions that have been revoked.
    #[cold]
    pub(super) fn withdraw_regions(&mut self) {
        let card = &mut self.cards[0];
        card.keys.take_revoked(|link, region, key| {
            self.links.table[link].tell(Note::Withdraw(region, key));
            card.room.was_short = true;
        });
    }

    /// Reports a link as lost if the endpoint knows of it, and else forgets it.
    #[cold]
    pub(super) fn fail(&mut self, link: Link, error: Error, sink: &mut dyn Sink) {
        if !self.links.table.lose(link, error, sink) {
            self.release(link);
        }
    }

    /// Destroys a link's queue pairs, and then what those may have been using.
    pub(super) fn release(&mut self, link: Link) {
        if self.links.table.get(link).is_some() {
            self.end_sides(link);
        }
        let Some(mut entry) = self.links.remove(link) else {
            return;
        };
        let (card, pair) = (&mut self.cards[0], entry.channel.number());
        (self.connector).hang_up(&mut card.adapter, self.platform.now(), pair);
        if entry.exposures.outlive_clear() || self.direct.uses_lasting_key(link) {
            entry.channel.insist_on_end(card);
        }
        entry.channel.destroy(card, &mut self.pools.send);
        self.direct.end_link(card, link);
        entry.exposures.clear(&mut self.cards);
        self.departed += 1;
    }

    /// A card says nothing of a peer's death until it has something to send there.
    pub(super) fn probe_links(&mut self, now: Instant, sink: &mut dyn Sink) {
        let failure = self.cards[0].adapter.failure();
        for link in self.links.table.numbers() {
            let is_lost = self.links.table.is_lost(link);
            let Some(entry) = self.links.table.get_mut(link).filter(|_| !is_lost) else {
                continue;
            };
            entry
                .extras
                .iter_mut()
                .for_each(|it| it.regions.forget_closed());
            // Counted in rounds, since time in which we did not look is no fault of the card's.
            let unanswered = self.tuning.probe.saturating_mul(entry.channel.age());
            let proof_is_overdue = match &mut entry.state {
                State::Accepting(_, silence) => {
                    silence.count(now, self.tuning.probe) > self.tuning.silence
                }
                _ => false,
            };
            match (&entry.state, &failure) {
                (_, Some(error)) => self.fail(link, error.clone(), sink),
                // A shared queue runs dry while its owner computes. A dead peer exhausts the retries.
                _ if unanswered > self.tuning.silence && !entry.channel.shares() => {
                    let (name, setting) = (self.name, SILENCE_TIMEOUT.name);
                    let error = error!(PeerLost, "the {name} link completed nothing for {setting}");
                    self.fail(link, error, sink);
                }
                _ if proof_is_overdue => self.release(link),
                // Without a spot it would have to send a message, and a greeting is expected.
                (State::Connecting(_), _) if self.cards[0].abilities.needs_spot => {}
                (State::Connecting(_) | State::Open, _) if entry.connected => {
                    entry.channel.probe(&mut self.cards[0], &self.pools);
                }
                _ => {}
            }
        }
    }
}
