//! The state of the link to one peer. It calls nothing: it is told what happened, and says what to do.
//!
//! | Phase | Event | Result |
//! |---|---|---|
//! | Idle | A use of the peer | Dialing |
//! | Idle, or Dialing with no attempt out | The peer connects | Open |
//! | Dialing | An attempt succeeds | Open; the other attempts are dropped |
//! | Dialing | An attempt fails | The next device is tried at once; with none left, Ending |
//! | Dialing | An attempt is unanswered for a second | The next device is tried as well |
//! | Dialing | An attempt is refused as crossed | All devices are tried again after a rest |
//! | Dialing | The peer connects | Open if its id is lower; else refused as crossed |
//! | Dialing | The deadline passes | Ending |
//! | Open | The link is lost | Ending; Dialing if a checkpoint had drained it |
//! | Open, Ending | The peer connects | Refused as crossed, so it tries again |
//! | Ending | The next service | Its operations fail, and it is Idle or gone |

use crate::device::Link;
use crate::{Error, ErrorKind, Instant};

/// A link, and the place of its device in the list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Path {
    pub device: u8,
    pub link: Link,
}

/// Why we dial, which decides what a failure means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// As far as we know, the peer has not failed. If it is not there, it may have closed in order.
    Use,
    /// The last connection ended in a fault.
    Retry,
    /// A checkpoint took the link away. The peer will be back, so dead ends are tried again.
    Resume,
    /// We have restarted, and only want the peer to know where.
    Announce,
}

const MOST_ATTEMPTS: usize = 3;
/// Room for the attempts, and for a link of the peer's that replaces them and is lost at once.
const MOST_PATHS: usize = MOST_ATTEMPTS + 1;

struct Dial {
    purpose: Purpose,
    attempts: heapless::Vec<Path, MOST_ATTEMPTS>,
    /// A bit for each device that has not had its turn.
    untried: u32,
    /// When the next device gets its turn; `None` is at once.
    next_turn: Option<Instant>,
    deadline: Instant,
    /// What each device that failed has said.
    dead_ends: Option<Error>,
    /// The attempt that has taken early messages.
    early: Option<Path>,
}

enum Phase {
    Idle,
    Dialing(Dial),
    Open(Path),
    /// The link, if it was open, is kept for a last word.
    Ending(ErrorKind, Option<Path>),
}

/// What a dial needs next.
#[derive(Debug, PartialEq)]
pub(super) enum Step {
    Connect(u8),
    Wait,
    /// Every device has failed, with these words.
    GiveUp,
}

pub(super) struct LinkState {
    phase: Phase,
    /// Links that were given up inside a sink, and have yet to be disconnected.
    dropped: heapless::Vec<Path, MOST_PATHS>,
    /// How many links have opened; a restart from a checkpoint brings a new one.
    opened: u32,
    /// The last dial was only to announce a restart.
    was_announcing: bool,
    has_ever_sent_early: bool,
}

impl LinkState {
    pub const IDLE: Self = Self {
        phase: Phase::Idle,
        dropped: heapless::Vec::new(),
        opened: 0,
        was_announcing: false,
        has_ever_sent_early: false,
    };

    pub fn is_idle(&self) -> bool {
        matches!(self.phase, Phase::Idle)
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn open_path(&self) -> Option<Path> {
        match self.phase {
            Phase::Open(path) => Some(path),
            _ => None,
        }
    }

    /// Why it is ending, and the link that was open.
    pub fn ending(&self) -> Option<(ErrorKind, Option<Path>)> {
        match self.phase {
            Phase::Ending(why, path) => Some((why, path)),
            _ => None,
        }
    }

    pub fn opened(&self) -> u32 {
        self.opened
    }

    /// Whether the peer may have messages from it.
    pub fn has_carried(&self) -> bool {
        self.opened > 0 || self.has_ever_sent_early
    }

    /// Whether it never opened, and no one but a restart had asked for it.
    pub fn was_announcing(&self) -> bool {
        self.was_announcing && self.opened == 0
    }

    fn dial(&self) -> Option<&Dial> {
        match &self.phase {
            Phase::Dialing(dial) => Some(dial),
            _ => None,
        }
    }

    fn dial_mut(&mut self) -> Option<&mut Dial> {
        match &mut self.phase {
            Phase::Dialing(dial) => Some(dial),
            _ => None,
        }
    }

    /// Why it is dialing, if it is.
    pub fn purpose(&self) -> Option<Purpose> {
        self.dial().map(|dial| dial.purpose)
    }

    /// The links that are being made.
    pub fn attempts(&self) -> &[Path] {
        self.dial().map_or(&[], |dial| &dial.attempts)
    }

    /// Whether it holds no link of any device.
    pub fn is_detached(&self) -> bool {
        let is_linkless = matches!(self.phase, Phase::Idle | Phase::Dialing(_));
        is_linkless && self.attempts().is_empty() && self.dropped.is_empty()
    }

    /// Drops any link, and tries the devices from the first at `start`, or at once.
    pub fn start_dialing(&mut self, purpose: Purpose, start: Option<Instant>, deadline: Instant) {
        self.was_announcing = purpose == Purpose::Announce;
        self.enter(Phase::Dialing(Dial {
            purpose,
            attempts: heapless::Vec::new(),
            untried: u32::MAX,
            next_turn: start,
            deadline,
            dead_ends: None,
            early: None,
        }));
    }

    /// Drops the attempts, and tries every device again at once.
    pub fn start_over(&mut self) {
        if let Some(&Dial {
            purpose, deadline, ..
        }) = self.dial()
        {
            self.start_dialing(purpose, None, deadline);
        }
    }

    /// `usable` has a bit for each device that may be tried now.
    pub fn next_step(&mut self, usable: u32) -> Step {
        let Some(dial) = self.dial_mut().filter(|dial| dial.next_turn.is_none()) else {
            return Step::Wait;
        };
        let left = dial.untried & usable;
        if left == 0 && dial.attempts.is_empty() {
            return Step::GiveUp;
        }
        if left == 0 || dial.attempts.is_full() {
            dial.next_turn = Some(Instant::NEVER);
            return Step::Wait;
        }
        dial.untried &= !(1 << left.trailing_zeros());
        Step::Connect(left.trailing_zeros() as u8)
    }

    /// A device has begun to connect. If it has no answer by `next_turn`, the next one joins it.
    pub fn on_attempt(&mut self, path: Path, next_turn: Instant) {
        if let Some(dial) = self.dial_mut() {
            // `next_step` has seen to it that there is room.
            _ = dial.attempts.push(path);
            dial.next_turn = Some(next_turn);
        }
    }

    /// Drops an attempt that has failed, and returns false if `path` is none of them.
    pub fn drop_attempt(&mut self, path: Path) -> bool {
        let Some(place) = self.attempts().iter().position(|it| *it == path) else {
            return false;
        };
        if let Some(dial) = self.dial_mut() {
            dial.attempts.remove(place);
        }
        self.drop_path(path);
        true
    }

    /// The kind that tells most wins: that the peer said no, over that there was no way.
    pub fn on_dead_end(&mut self, device: &str, error: &Error) {
        use ErrorKind::{Closed, Exhausted, OutOfMemory, Refused, Unreachable};
        let Some(dial) = self.dial_mut() else { return };
        let kind = match error.kind() {
            telling @ (Refused | Closed | Exhausted | OutOfMemory) => telling,
            _ => dial.dead_ends.as_ref().map_or(Unreachable, Error::kind),
        };
        dial.dead_ends = Some(match &dial.dead_ends {
            Some(before) => Error::format(kind, format_args!("{before}; {device}: {error}")),
            None => Error::format(kind, format_args!("{device}: {error}")),
        });
        dial.next_turn = None;
    }

    /// What the devices have said that failed in this dial.
    pub fn dead_ends(&self) -> Option<&Error> {
        self.dial()?.dead_ends.as_ref()
    }

    /// Whether any of these devices has yet to have its turn.
    pub fn has_untried(&self, devices: u32) -> bool {
        self.dial().is_some_and(|dial| dial.untried & devices != 0)
    }

    pub fn take_dead_ends(&mut self) -> Option<Error> {
        self.dial_mut()?.dead_ends.take()
    }

    /// Leaves the peer until `until` to make the link, and then tries every idle device again.
    pub fn rest(&mut self, until: Instant) {
        if let Some(dial) = self.dial_mut() {
            let busy = dial.attempts.iter().fold(0, |all, it| all | 1 << it.device);
            dial.untried = !busy;
            dial.next_turn = Some(until);
            dial.dead_ends = None;
        }
    }

    pub fn on_early_message(&mut self, path: Path) {
        if let Some(dial) = self.dial_mut() {
            dial.early = Some(path);
            self.has_ever_sent_early = true;
        }
    }

    pub fn has_sent_early(&self) -> bool {
        self.dial().is_some_and(|dial| dial.early.is_some())
    }

    /// Whether to take a link that the peer is making. Of two that cross, the lower id's is kept.
    pub fn accepts(&self, path: Path, peer_is_lower: bool) -> bool {
        let has_room = self.dropped.len() + self.attempts().len() < MOST_PATHS;
        // A device keeps early messages ahead only of its own links.
        let would_overtake = |dial: &Dial| {
            let pending = dial.early.filter(|early| dial.attempts.contains(early));
            pending.is_some_and(|early| early.device != path.device)
        };
        has_room
            && match &self.phase {
                Phase::Idle => true,
                Phase::Dialing(dial) => {
                    dial.attempts.is_empty() || (peer_is_lower && !would_overtake(dial))
                }
                Phase::Open(_) | Phase::Ending(..) => false,
            }
    }

    /// `path` is one of the attempts, or a link that [`accepts`](Self::accepts) allowed.
    pub fn open(&mut self, path: Path) {
        if let Some(dial) = self.dial_mut() {
            dial.attempts.retain(|other| *other != path);
        }
        self.enter(Phase::Open(path));
        self.opened += 1;
    }

    pub fn end(&mut self, why: ErrorKind) {
        self.enter(Phase::Ending(why, self.open_path()));
    }

    /// Gives the next device its turn if that is due. Returns when to look again, or `None` if the
    /// deadline has passed.
    pub fn on_timer(&mut self, now: Instant) -> Option<Instant> {
        let Some(dial) = self.dial_mut() else {
            return Some(Instant::NEVER);
        };
        dial.next_turn = dial.next_turn.filter(|turn| now < *turn);
        let next = dial.deadline.min(dial.next_turn.unwrap_or(Instant::NEVER));
        (now < dial.deadline).then_some(next)
    }

    /// Whether a service has something to do for it.
    pub fn is_due(&self) -> bool {
        !self.dropped.is_empty() || self.dial().is_some_and(|dial| dial.next_turn.is_none())
    }

    /// The next link to disconnect.
    pub fn next_dropped(&mut self) -> Option<Path> {
        self.dropped.pop()
    }

    fn enter(&mut self, phase: Phase) {
        match core::mem::replace(&mut self.phase, phase) {
            Phase::Dialing(dial) => dial.attempts.iter().for_each(|it| self.drop_path(*it)),
            Phase::Open(path) => self.drop_path(path),
            Phase::Idle | Phase::Ending(..) => {}
        }
    }

    fn drop_path(&mut self, path: Path) {
        // Attempts begin only with none left to drop, and no other link is taken without room.
        _ = self.dropped.push(path);
    }
}

#[cfg(test)]
mod tests;
