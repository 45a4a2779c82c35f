//! What happens on the lines: links open, memory arrives, peers go.

use tagwire_core::device::{Link, Peer, Sink};
use tagwire_core::handshake::{Answer, Greeting, Progress, Refusal};
use tagwire_core::memory::{SharedMemory, try_box};
use tagwire_core::{Address, Error, Result, error};

use super::channel::{Channel, Inbox, Outbox, Stop, Terms};
use super::direct::{Cookie, Reach};
use super::fabric::{Fabric, Letter};
use super::segment::{Segment, Size};
use super::{Shm, State};

/// Bounds the time that callers can take from one tick.
const CALLS_PER_TICK: usize = 64;
/// More than a line can hold, so only a peer that keeps posting meets it.
const LETTERS_PER_TURN: usize = 4096;

/// A link that we asked for.
pub struct Call<F: Fabric> {
    peer: Peer,
    remote: Address,
    request: Greeting,
    /// `None` until the callee's queue of calls has room.
    line: Option<F::Line>,
    inbox: Option<Inbox<F>>,
    posted: bool,
}

impl<F: Fabric> Shm<F> {
    /// Makes sure that the next `new_link` succeeds. No link is made unless that holds after it,
    /// so even without memory a call can be picked up and turned down.
    pub(super) fn reserve_link(&mut self) -> Result<()> {
        let highest = self.links.len() as Link;
        for set in [
            &mut self.busy,
            &mut self.copying,
            &mut self.full,
            &mut self.unposted,
        ] {
            set.reserve(highest)?;
        }
        self.links.reserve()
    }

    /// A number for a new link, in no state yet.
    fn new_link(&mut self) -> Result<Link> {
        self.reserve_link()?;
        self.links.insert(State::Ended)
    }

    fn take_state(&mut self, link: Link) -> State<F> {
        core::mem::replace(&mut self.links[link], State::Ended)
    }

    /// A system that refuses the ring which the budget allows may still grant the smallest.
    fn new_inbox(&mut self, line: &F::Line) -> Result<Inbox<F>> {
        self.reserve_link()?;
        self.inbox_within(Size::MOST, line)
            .or_else(|_| self.inbox_within(Size::LEAST, line))
    }

    fn inbox_within(&mut self, most: Size, line: &F::Line) -> Result<Inbox<F>> {
        let size = self.budget.take(most)?;
        let mut make = || {
            let segment = Segment::new(self.fabric.allocate(size.footprint())?, size)?;
            // SAFETY: the board is used only here.
            let (_, board) = unsafe { segment.parts() };
            let cookie = (self.single_copy && self.fabric.can_copy(line))
                .then(|| Cookie::publish(&board, &*self.platform))
                .transpose()?;
            Ok(Inbox { segment, cookie })
        };
        make().inspect_err(|_| self.budget.give_back(size))
    }

    fn terms(&self, link: Link, size: Size) -> u64 {
        let barriers = self.fabric.has_barrier();
        Terms {
            link,
            size,
            barriers,
        }
        .pack()
    }

    pub(super) fn call(&mut self, peer: Peer, remote: &Address) -> Result<Link> {
        let request = Greeting::request(&self.local, remote, self.platform.random()?, 0);
        let link = self.new_link()?;
        self.links[link] = State::Calling(Call {
            peer,
            remote: *remote,
            request,
            line: None,
            inbox: None,
            posted: false,
        });
        match self.post_greeting(link) {
            Ok(()) => Ok(link),
            Err(error) => {
                self.end(link);
                Err(error)
            }
        }
    }

    /// Tries to send the greeting that `link` owes, and leaves it in `unposted` if that must wait.
    fn post_greeting(&mut self, link: Link) -> Result<()> {
        let mut state = self.take_state(link);
        let posted = match &mut state {
            State::Calling(call) => self.post_request(link, call),
            State::Open(channel) => self.post_welcome(channel),
            State::Answering(_) | State::Ended => Ok(true),
        };
        self.links[link] = state;
        match posted {
            Ok(false) => self.unposted.insert(link),
            _ => self.unposted.remove(link),
        }
        posted.map(drop)
    }

    fn post_request(&mut self, link: Link, call: &mut Call<F>) -> Result<bool> {
        if call.line.is_none() {
            call.line = self.fabric.dial(&call.remote, link)?;
        }
        let Some(line) = &call.line else {
            return Ok(false);
        };
        let inbox = match &mut call.inbox {
            Some(inbox) => inbox,
            none => none.insert(self.new_inbox(line)?),
        };
        let terms = self.terms(link, inbox.segment.size);
        call.request = Greeting::request(&self.local, &call.remote, call.request.nonce(), terms);
        call.posted = self.post_with(line, &call.request, &mut inbox.segment)?;
        Ok(call.posted)
    }

    fn post_welcome(&mut self, channel: &mut Channel<F>) -> Result<bool> {
        if let Some(welcome) = &channel.welcome
            && self.post_with(&channel.line, welcome, &mut channel.inbox)?
        {
            channel.welcome = None;
            // The caller need not wait for its next tick.
            channel.ring(&mut self.fabric);
        }
        channel.writer.set_shut(channel.welcome.is_some());
        Ok(channel.welcome.is_none())
    }

    fn post_with(
        &mut self,
        line: &F::Line,
        greeting: &Greeting,
        inbox: &mut Segment<F::Memory>,
    ) -> Result<bool> {
        let handles = [self.bell_memory.handle(), inbox.memory.handle()];
        let posted = self.fabric.post(line, Some(greeting), &handles)?;
        if posted {
            self.fabric.posted(&mut inbox.memory);
        }
        Ok(posted)
    }

    /// Takes calls, reads letters and repeats what found no room.
    pub(super) fn serve_lines(&mut self, sink: &mut dyn Sink) {
        let mut lines = heapless::Vec::new();
        let calls = self.fabric.news(&mut lines);
        for link in lines {
            self.read_letter(link, sink);
        }
        for _ in (0..CALLS_PER_TICK).take_while(|_| calls) {
            let Ok(link) = self.new_link() else { break };
            let Some(line) = self.fabric.pick_up(link) else {
                self.links.remove(link);
                break;
            };
            self.links[link] = State::Answering(line);
            self.read_letter(link, sink);
        }
        for at in (0..self.unposted.len()).rev() {
            let link = self.unposted[at];
            if let Err(error) = self.post_greeting(link) {
                self.lose(link, error, sink);
            }
        }
    }

    /// Acts on the next letter of `link`, or on its end. Returns whether there may be more.
    pub(super) fn read_letter(&mut self, link: Link, sink: &mut dyn Sink) -> bool {
        let line = match self.links.get(link) {
            Some(
                State::Calling(Call {
                    line: Some(line), ..
                })
                | State::Answering(line),
            ) => line,
            Some(State::Open(channel)) if !channel.lost => &channel.line,
            _ => return false,
        };
        let letter = match self.fabric.collect(line) {
            Ok(Some(letter)) => letter,
            Ok(None) => return false,
            Err(error) => {
                self.drain(link, sink);
                self.lose(link, error, sink);
                return false;
            }
        };
        match &self.links[link] {
            State::Open(channel) => pass_on(letter, channel.peer, sink),
            State::Calling(_) => {
                if let Err(error) = self.hear_answer(link, letter, sink) {
                    self.lose(link, error, sink);
                }
            }
            _ => self.answer(link, letter, sink),
        }
        true
    }

    pub(super) fn read_letters(&mut self, link: Link, sink: &mut dyn Sink) {
        for _ in 0..LETTERS_PER_TURN {
            if !self.read_letter(link, sink) {
                break;
            }
        }
    }

    fn hear_answer(
        &mut self,
        link: Link,
        letter: Letter<F::Memory>,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let progress = match (&self.links[link], &letter.greeting) {
            (State::Calling(call), Some(reply)) if call.posted => {
                call.request.advance(&call.remote, reply)
            }
            _ => Progress::Ignore,
        };
        let outbox = match progress {
            Progress::Accepted(word) => Outbox::new(word, letter.enclosed?)?,
            Progress::Refused(error) => return Err(error),
            Progress::Send(_) | Progress::Ignore => {
                return Err(error!(Protocol, "what answered is not the peer"));
            }
        };
        if let State::Calling(call) = self.take_state(link)
            && let (Some(line), Some(inbox)) = (call.line, call.inbox)
        {
            let channel = Channel::new(&self.fabric, call.peer, line, inbox, outbox);
            self.links[link] = State::Open(channel);
            // The peer may have rung before we knew the link.
            self.busy.insert(link);
            sink.connected(call.peer, link);
        }
        Ok(())
    }

    fn answer(&mut self, link: Link, letter: Letter<F::Memory>, sink: &mut dyn Sink) {
        let State::Answering(line) = self.take_state(link) else {
            return;
        };
        let verdict =
            (letter.greeting).map(|request| (request, request.answer_at_once(&self.local)));
        let refusal = match verdict {
            Some((request, Answer::Proved)) => {
                match self.admit(link, &line, &request, letter, sink) {
                    Ok((peer, inbox, outbox)) => {
                        let terms = self.terms(link, inbox.segment.size);
                        let mut channel = Channel::new(&self.fabric, peer, line, inbox, outbox);
                        channel.welcome = Some(request.accept(&self.local, terms));
                        self.links[link] = State::Open(channel);
                        if let Err(error) = self.post_greeting(link) {
                            self.lose(link, error, sink);
                        }
                        return;
                    }
                    Err(refusal) => Some(request.refuse(refusal)),
                }
            }
            Some((_, Answer::Reply(refusal))) => Some(refusal),
            Some((_, Answer::Ignore)) | None => None,
        };
        if let Some(refusal) = refusal {
            // If this fails, the caller still sees us hang up.
            let _ = self.fabric.post(&line, Some(&refusal), &[]);
        }
        self.fabric.hang_up(line);
        self.links.remove(link);
    }

    /// Gathers all that a link needs before the endpoint is asked, since its yes is final.
    fn admit(
        &mut self,
        link: Link,
        line: &F::Line,
        request: &Greeting,
        letter: Letter<F::Memory>,
        sink: &mut dyn Sink,
    ) -> Result<(Peer, Inbox<F>, Outbox<F>), Refusal> {
        let refuse = |error: Error| {
            log::warn!("shm: turning a peer down: {error}");
            Refusal::from(error)
        };
        let outbox =
            Outbox::new(request.word(), letter.enclosed.map_err(refuse)?).map_err(refuse)?;
        let inbox = match self.new_inbox(line) {
            // Our own call may hold the last ring. The peer takes that call, or both try again.
            Err(_) if self.is_calling(request.caller()) => Err(Refusal::Crossed),
            inbox => inbox.map_err(|error| match refuse(error) {
                _ if self.budget.is_spent() => Refusal::NoRing,
                refusal => refusal,
            }),
        }?;
        let accepted = sink.accept(link, request.caller());
        let peer = accepted.inspect_err(|_| self.budget.give_back(inbox.segment.size))?;
        Ok((peer, inbox, outbox))
    }

    fn is_calling(&self, remote: &Address) -> bool {
        self.links.iter().any(|(_, state)| match state {
            State::Calling(call) => call.remote.id() == remote.id(),
            _ => false,
        })
    }

    /// Delivers what a peer wrote before it went.
    fn drain(&mut self, link: Link, sink: &mut dyn Sink) {
        if let State::Open(channel) = &mut self.links[link] {
            for _ in 0..channel.reader.capacity() {
                if channel.reader.is_empty()
                    || channel.deliver(&mut self.fabric, sink, 1) == Stop::Corrupt
                {
                    break;
                }
            }
        }
    }

    /// Reports the end of a link, which the endpoint then disconnects.
    pub(super) fn lose(&mut self, link: Link, error: Error, sink: &mut dyn Sink) {
        self.forget(link);
        match &mut self.links[link] {
            State::Open(channel) => {
                channel.lost = true;
                channel.writer.set_shut(true);
                sink.lost(channel.peer, link, error);
            }
            State::Calling(call) => {
                sink.lost(call.peer, link, error);
                self.release(link);
            }
            State::Answering(_) | State::Ended => self.end(link),
        }
    }

    fn forget(&mut self, link: Link) {
        for set in [
            &mut self.busy,
            &mut self.copying,
            &mut self.full,
            &mut self.unposted,
        ] {
            set.remove(link);
        }
    }

    /// Frees all that a link holds but its number.
    fn release(&mut self, link: Link) {
        let (line, size) = match self.take_state(link) {
            State::Open(mut channel) => {
                if let Some(direct) = channel.direct.take() {
                    direct.end(&mut Reach {
                        fabric: &mut self.fabric,
                        line: &channel.line,
                        platform: &*self.platform,
                    });
                }
                (Some(channel.line), Some(channel.inbox.size))
            }
            State::Calling(call) => (call.line, call.inbox.map(|inbox| inbox.segment.size)),
            State::Answering(line) => (Some(line), None),
            State::Ended => (None, None),
        };
        if let Some(line) = line {
            self.fabric.hang_up(line);
        }
        if let Some(size) = size {
            self.budget.give_back(size);
        }
    }

    pub(super) fn end(&mut self, link: Link) {
        if self.links.get(link).is_some() {
            self.forget(link);
            self.release(link);
            self.links.remove(link);
        }
    }
}

/// Hands over the memory in a letter. Without it, the endpoint uses the stream.
fn pass_on<M: SharedMemory + 'static>(letter: Letter<M>, peer: Peer, sink: &mut dyn Sink) {
    for memory in letter.enclosed.into_iter().flatten() {
        if let Ok(memory) = try_box(memory) {
            sink.mapped(peer, memory);
        }
    }
}
