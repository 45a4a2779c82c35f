//! What the evidence of a report points to.

use std::time::Duration;

use tagwire_core::diagnosis::{Action, Class, Label, LinkPhase, Message, Party, Step, Wait};

use super::board::Activity;
use super::report::Report;

/// The most causes that one endpoint gives.
const MOST_CAUSES: usize = 4;
/// The most members of a circle that are named.
const MOST_NAMED: usize = 8;

impl<'a> Report<'a> {
    /// A sentence for each likely cause of a wait that has lasted for `patience`.
    pub fn causes(&self, patience: Duration) -> Vec<String> {
        let (mut causes, mut explained) = (Vec::new(), Vec::new());
        for wait in self.long_waits(patience) {
            let subject = (wait.peer.id, wait.action);
            if causes.len() < MOST_CAUSES
                && !explained.contains(&subject)
                && let Some(cause) = self.cause_of(wait, patience)
            {
                causes.push(cause);
                explained.push(subject);
            }
        }
        causes
    }

    /// A process that is not in the library has operations pending, but is not held up by them.
    fn long_waits(self, patience: Duration) -> impl Iterator<Item = &'a Wait> {
        self.board.snapshot.waits.iter().filter(move |wait| {
            self.activity == Activity::Polling && is_awaited(wait) && self.age_of(wait) >= patience
        })
    }

    fn cause_of(&self, wait: &Wait, patience: Duration) -> Option<String> {
        if self.has_crossed_send(wait) {
            let mut pair = [self.name(), self.name_of(&wait.peer)];
            pair.sort_by_key(|name| (name.len(), name.clone()));
            return Some(format!(
                "{} and {} each wait in a send to the other, and neither has a receive for it: \
                 post the receive first, or use a nonblocking send",
                pair[0], pair[1]
            ));
        }
        let unmatched = |it| format!("{} is unmatched", self.describe_message(it));
        let state = (self.absence_of(&wait.peer)).or_else(|| self.trouble_with(&wait.peer));
        let sent_instead = self.sent_instead(wait).map(unmatched);
        let mut evidence: Vec<_> = sent_instead.into_iter().chain(state).collect();
        if evidence.is_empty() {
            if let Some(circle) = self.circle(wait, patience) {
                return Some(circle);
            }
            evidence.push(unmatched(self.sent_by_another(wait)?));
        }
        let (name, wait) = (self.name(), self.describe_wait(wait));
        Some(format!("{name} {wait}; {}", evidence.join("; ")))
    }

    /// The peer's send has not ended either, if only its envelope is here.
    fn has_crossed_send(&self, wait: &Wait) -> bool {
        let is_theirs = |it: &Message| it.is_offered && it.source.id == wait.peer.id;
        wait.step == Step::Match
            && wait.peer.id != self.board.id
            && self.board.snapshot.unmatched.iter().any(is_theirs)
    }

    /// An unmatched message from the source that a receive waits for. It is of the same kind, or
    /// shows that its sender has gone on to a collective.
    fn sent_instead(&self, wait: &Wait) -> Option<&'a Message> {
        self.board.snapshot.unmatched.iter().find(|it| {
            let is_theirs = it.source.id == wait.peer.id;
            wait.step == Step::Message
                && match is_alike(&it.label, &wait.label) {
                    true => is_theirs || wait.peer.is_anyone(),
                    false => is_theirs && it.label.class == Class::Group,
                }
        })
    }

    /// An unmatched message with the tag of a receive, from another source. In a collective, that
    /// is only a member that is further on.
    fn sent_by_another(&self, wait: &Wait) -> Option<&'a Message> {
        let sought = &wait.label;
        let is_telling = wait.step == Step::Message && !self.board.dialect.is_collective(sought);
        let mut unmatched = self.board.snapshot.unmatched.iter();
        unmatched
            .find(|it| is_telling && is_alike(&it.label, sought) && it.label.tag() == sought.tag())
    }

    fn absence_of(&self, peer: &Party) -> Option<String> {
        let theirs = self
            .of(peer)
            .filter(|it| it.activity != Activity::Polling)?;
        Some(format!("{} {}", theirs.name(), theirs.doing()))
    }

    fn trouble_with(&self, peer: &Party) -> Option<String> {
        let links = &self.board.snapshot.links;
        if peer.is_anyone() {
            let has_ended = |phase| matches!(phase, LinkPhase::Closed | LinkPhase::Failed);
            let is_alone = links.left_out() == 0 && links.iter().all(|it| has_ended(it.phase));
            let text = "every peer that it has talked to has closed, or is lost";
            return (is_alone && !links.is_empty()).then(|| text.into());
        }
        let link = links.iter().find(|link| link.peer.id == peer.id)?;
        let (name, device) = (self.name_and_place_of(peer), &*link.device);
        Some(match link.phase {
            LinkPhase::Open => return None,
            LinkPhase::Closed => format!("{name} has closed its endpoint"),
            LinkPhase::Failed => format!("{name} is out of reach: {}", &*link.cause),
            LinkPhase::Dialing if device == "shm" => {
                format!("{name} has not answered over {device}: it has yet to call the library")
            }
            LinkPhase::Dialing => format!(
                "{name} has not answered over {device}: a firewall drops our packets (see \
                 TAGWIRE_PORTS and TAGWIRE_INTERFACES), or it has yet to call the library"
            ),
        })
    }

    /// Follows each endpoint's first long wait for a peer. Only the first member of a circle names it.
    fn circle(&self, first: &Wait, patience: Duration) -> Option<String> {
        let blocks = |wait: &&Wait| {
            matches!(wait.step, Step::Message | Step::Match) && !wait.peer.is_anyone()
        };
        let order = |it: &Report<'_>| (it.board.rank(), it.board.id);
        let (mut wait, mut names) = (Some(first).filter(blocks)?, Vec::new());
        while names.len() < self.neighbours.len() {
            let next = self.of(&wait.peer).filter(|it| order(it) >= order(self))?;
            names.push(next.name());
            if next.board.id == self.board.id {
                if names.len() > MOST_NAMED {
                    let hidden = MOST_NAMED - 2..names.len() - 1;
                    names.splice(
                        hidden.clone(),
                        [format!("a chain of {} more", hidden.len())],
                    );
                }
                let (own, chain) = (self.name(), names.join(", which waits for "));
                return Some(format!("a circle of waits: {own} waits for {chain}"));
            }
            wait = next.long_waits(patience).find(blocks)?;
        }
        None
    }
}

fn is_alike(one: &Label, other: &Label) -> bool {
    (one.class, one.context) == (other.class, other.context)
}

/// Whether it is a fault for this operation never to end.
pub(super) fn is_awaited(wait: &Wait) -> bool {
    wait.action != Action::MultiReceive && wait.step != Step::Trigger
}
