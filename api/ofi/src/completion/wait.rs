//! Wait objects and wait sets, as waits of `tagwire::raw::host`.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use tagwire::raw::host::{Alarm, Wait, Waited, Wakeup};
use tagwire::raw::memory::try_push;

use crate::abi::*;
use crate::domain::{Domain, Fabric};
use crate::locks::lock;
use crate::object::{Control, fid};
use crate::port::feed::QueueId;
use crate::port::state::{Port, SharedPort};

/// A blocked thread drives only the endpoints that it waits for, so that threads share no lock. This
/// often it gives the others of its domain a turn, in case no thread looks after them.
const OTHERS_TURN: Duration = Duration::from_millis(10);

/// A queue or a counter, as the calls that wait for any of them see it.
pub trait Source: Send + Sync {
    fn context(&self) -> Context;

    fn wait_object(&self) -> &WaitObject;

    /// Whether there is something new to read outside the ports. It locks none of them, since that
    /// would wake their sleepers.
    fn has_own_news(&self) -> bool;

    /// Makes progress, and reports news. A counter's change is news only once.
    fn poll(&self) -> bool {
        self.has_own_news()
    }

    /// Adds what to watch for news.
    fn add_interest(&self, interest: &mut Interest);
}

/// The ports that a wait drives, and what in them ends it.
#[derive(Default)]
pub struct Interest {
    ports: Vec<SharedPort>,
    conditions: Vec<Condition>,
}

pub enum Condition {
    Entries(QueueId),
    /// The value reaches `threshold`, or the errors are no longer `errors`.
    Reaches {
        counts: tagwire::Counter,
        threshold: u64,
        errors: u64,
    },
    /// The value and the errors are no longer these.
    Leaves(tagwire::Counter, (u64, u64)),
}

impl Interest {
    pub fn add(&mut self, ports: impl IntoIterator<Item = SharedPort>, condition: Condition) {
        self.ports.extend(ports);
        self.ports.sort_unstable_by_key(Arc::as_ptr);
        self.ports.dedup_by_key(|port| Arc::as_ptr(port));
        self.conditions.push(condition);
    }

    fn is_met(&self, port: &Port) -> bool {
        self.conditions.iter().any(|condition| match condition {
            Condition::Entries(reader) => port.has_entries_for(*reader),
            Condition::Reaches {
                counts,
                threshold,
                errors,
            } => counts.value() >= *threshold || counts.errors() != *errors,
            Condition::Leaves(counts, before) => (counts.value(), counts.errors()) != *before,
        })
    }
}

/// How a call blocks.
#[derive(Clone, Copy)]
pub struct Blocking<'a> {
    timeout: Option<Duration>,
    ends_on_signal: bool,
    domain: Option<&'a Domain>,
}

impl<'a> Blocking<'a> {
    /// For `milliseconds`, or for ever if that is negative.
    pub fn wait(milliseconds: c_int) -> Self {
        Self {
            timeout: u64::try_from(milliseconds).ok().map(Duration::from_millis),
            ends_on_signal: false,
            domain: None,
        }
    }

    /// The same, for the reads that the manual lets a signal end.
    pub fn read(milliseconds: c_int) -> Self {
        Self {
            ends_on_signal: true,
            ..Self::wait(milliseconds)
        }
    }

    pub fn within(self, domain: &'a Domain) -> Self {
        let has_unattended = domain.progress.is_none() && domain.ports.len() > 1;
        Self {
            domain: has_unattended.then_some(domain),
            ..self
        }
    }
}

/// Whether the result of a read ends a blocking one.
pub fn is_final(read: &Result<usize>) -> bool {
    *read != Err(Errno(FI_EAGAIN))
}

/// The wait object of a queue, a counter or a wait set.
pub struct WaitObject {
    kind: c_int,
    set: Option<Arc<WaitSet>>,
    /// The descriptor that the application sleeps on.
    alarm: Option<Alarm>,
    wakeup: Wakeup,
}

impl WaitObject {
    pub fn new(kind: c_int, set: Option<Object>) -> Result<Self> {
        let (set, alarm) = match (kind, set) {
            (FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_YIELD, _) => (None, None),
            (FI_WAIT_FD, _) => (None, Some(Alarm::new()?)),
            (FI_WAIT_SET, Some(set)) => (Some(set.expect::<WaitSet>()?.share()), None),
            _ => return Err(refuse!(FI_ENOSYS, "wait object {kind} is not offered")),
        };
        let wakeup = Wakeup::new();
        Ok(Self {
            kind,
            set,
            alarm,
            wakeup,
        })
    }

    fn alarm(&self) -> Option<&Alarm> {
        self.set
            .as_ref()
            .map_or(self, |set| &set.wait)
            .alarm
            .as_ref()
    }

    /// Tells whoever waits here of a change that happened outside any port.
    pub fn wake(&self) {
        self.wakeup.wake();
        if let Some(alarm) = &self.alarm {
            alarm.ring();
        }
        if let Some(set) = &self.set {
            set.wait.wake();
        }
    }

    pub fn control(&self, command: c_int, argument: Buffer) -> Result {
        let answer = match command {
            FI_GETWAITOBJ => self.kind,
            FI_GETWAIT => self.alarm().ok_or(Errno(FI_ENODATA))?.descriptor(),
            _ => return Err(Errno(FI_ENOSYS)),
        };
        argument.cast().set(0, answer);
        Ok(())
    }

    /// Repeats `attempt` until it has a result, and waits in between for what `watch` adds. Returns
    /// `None` at the timeout, or after a signal.
    pub fn block<R>(
        &self,
        how: Blocking<'_>,
        mut attempt: impl FnMut() -> Option<R>,
        watch: impl Fn(&mut Interest),
    ) -> Option<R> {
        let start = Instant::now();
        loop {
            let left = how
                .timeout
                .map(|timeout| timeout.saturating_sub(start.elapsed()));
            let turn = how.domain.map(|_| OTHERS_TURN);
            // It is made before the attempt, so that no `wake` after that is missed.
            let mut wait = Wait::new(&self.wakeup, left.into_iter().chain(turn).min());
            if how.ends_on_signal {
                wait = wait.interruptible();
            }
            if self.kind == FI_WAIT_YIELD {
                wait = wait.without_sleep();
            }
            let result = attempt();
            if result.is_some() || left == Some(Duration::ZERO) {
                return result;
            }
            let mut interest = Interest::default();
            watch(&mut interest);
            match (
                wait.until(&interest.ports, |port| interest.is_met(port)),
                how.domain,
            ) {
                (Waited::Interrupted, _) => return attempt(),
                (Waited::TimedOut, Some(domain)) => _ = domain.ports.progress(),
                _ => {}
            }
        }
    }

    /// Prepares for the application to sleep on the descriptor until any of the `sources` that
    /// use it has news. Returns false if one has some already.
    pub fn arm(&self, sources: &[Arc<dyn Source>]) -> Result<bool> {
        let refusal = || refuse!(FI_EINVAL, "fi_trywait needs objects opened with FI_WAIT_FD");
        let alarm = self.alarm().ok_or_else(refusal)?;
        let mut interest = Interest::default();
        // The members of a set share its descriptor, which must go on watching all their ports.
        for member in self.set.iter().flat_map(|set| set.members.all()) {
            member.add_interest(&mut interest);
        }
        interest.conditions.clear();
        let uses_it = |source: &&Arc<dyn Source>| {
            source
                .wait_object()
                .alarm()
                .is_some_and(|other| std::ptr::eq(other, alarm))
        };
        let mut sources = sources.iter().filter(uses_it);
        for source in sources.clone() {
            source.add_interest(&mut interest);
        }
        let armed = alarm.arm(&interest.ports, |port| interest.is_met(port))?;
        Ok(armed && !sources.any(|source| source.has_own_news()))
    }
}

/// The sources in a set. One leaves by being closed.
#[derive(Default)]
pub struct Members(Mutex<Vec<Weak<dyn Source>>>);

impl Members {
    pub fn add(&self, member: &Arc<dyn Source>) -> Result {
        let mut members = lock(&self.0);
        members.retain(|member| member.strong_count() > 0);
        Ok(try_push(&mut members, Arc::downgrade(member))?)
    }

    pub fn remove(&self, member: &Arc<dyn Source>) {
        let member = Arc::downgrade(member);
        lock(&self.0).retain(|other| !other.ptr_eq(&member));
    }

    pub fn all(&self) -> Vec<Arc<dyn Source>> {
        lock(&self.0).iter().filter_map(Weak::upgrade).collect()
    }
}

#[repr(C)]
pub struct WaitSet {
    head: FidWait<Self>,
    wait: WaitObject,
    members: Members,
    _fabric: Arc<Fabric>,
}

class!(WaitSet: FI_CLASS_WAIT);

impl Control for WaitSet {
    fn control(this: Handle<Self>, command: c_int, argument: Buffer) -> Result {
        this.wait.control(command, argument)
    }
}

impl WaitSet {
    const CALLS: &WaitOps<Self> = &WaitOps {
        size: size_of::<WaitOps<Self>>(),
        wait: Self::wait,
    };

    pub extern "C" fn open(fabric: Handle<Fabric>, attr: Option<&WaitAttr>, out: Out) -> c_int {
        status(|| {
            let attr = required(attr)?;
            only(attr.flags, 0)?;
            out.give(Self {
                head: FidWait {
                    fid: fid::<Self>(Context::NONE),
                    ops: Self::CALLS,
                },
                wait: WaitObject::new(attr.wait_obj, None)?,
                members: Members::default(),
                _fabric: fabric.share(),
            })
        })
    }

    /// Puts a new source in the set that it was opened with, if any.
    pub fn enroll(member: Handle<impl Source + 'static>) -> Result {
        let (set, source): (_, Arc<dyn Source>) = (&member.wait_object().set, member.share());
        set.as_ref().map_or(Ok(()), |set| set.members.add(&source))
    }

    pub fn arm(&self) -> Result<bool> {
        self.wait.arm(&self.members.all())
    }

    extern "C" fn wait(this: Handle<Self>, timeout: c_int) -> c_int {
        let attempt = || {
            this.members
                .all()
                .iter()
                .any(|member| member.poll())
                .then_some(())
        };
        let watch = |interest: &mut Interest| {
            for member in this.members.all() {
                member.add_interest(interest);
            }
        };
        status(|| {
            let ended = this.wait.block(Blocking::wait(timeout), attempt, watch);
            ended.ok_or(Errno(FI_ETIMEDOUT))
        })
    }
}
