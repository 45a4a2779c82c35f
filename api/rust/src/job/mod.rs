//! Job start-up: who am I, and where are the others?

mod by_rank;
mod exit;
mod launcher;
mod pmi;
mod pmix;
mod session;

use std::collections::HashMap;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::os::fd::RawFd;
use std::time::Duration;

use parking_lot::Mutex;
use tagwire_core::address::Secret;
use tagwire_core::settings::Setting;
use tagwire_os_posix::errno::OrExplain;
use tagwire_os_posix::wait::readable;

use crate::diagnosis::presence;
use crate::{Collectives, Endpoint, Group, Options, Peer, Result};
pub use by_rank::Recipient;
use launcher::Place;
use session::Session;

pub(crate) static SETTINGS: &[&Setting] = &[&pmix::LIBRARY];

/// How often a barrier makes progress where the endpoint has no descriptor to sleep on.
const BLIND_SLEEP: Duration = Duration::from_millis(1);

/// One rank of a parallel job: an [`Endpoint`], to which it derefs, that knows all the others.
///
/// The launcher may be `tagwire run`, MPICH's `mpiexec`, Open MPI's `mpirun` or Slurm's `srun`.
/// Without one, the process is a job of one. Dropping a `Job` closes the endpoint gracefully; it
/// does not wait for the other ranks to end. A rank that exits with a status other than 0, as after
/// an `Err` from `main` or a panic, ends the whole job, unless `tagwire run --keep-going` started it.
///
/// ```
/// let mut job = tagwire::Job::from_env()?;
/// let next = (job.rank() + 1) % job.size();
/// job.send(next, 7, b"hello")?;
/// let mut greeting = [0u8; 5];
/// job.recv(None, 7, &mut greeting)?;
/// assert_eq!(&greeting, b"hello");
/// # Ok::<(), tagwire::Error>(())
/// ```
pub struct Job {
    // First, so that the job counts as over only after the last message has left.
    endpoint: Endpoint,
    ranks: Ranks,
}

/// What a [`Job`] knows besides its endpoint. A rank that ends well drops it before it exits.
pub struct Ranks {
    own: usize,
    peers: Vec<Peer>,
    by_peer: HashMap<Peer, usize>,
    /// It is there for as long as these are part of a `Job`.
    world: Option<Group>,
    session: Option<Mutex<Session>>,
}

impl Job {
    /// Joins the job that this process was launched in, with the settings of the environment.
    /// Every rank must call it, and each holds one `Job` at a time.
    pub fn from_env() -> Result<Self> {
        Self::with_options(&Options::new())
    }

    /// [`from_env`](Self::from_env), with other options for the endpoint.
    pub fn with_options(options: &Options) -> Result<Self> {
        let config = options.config()?;
        let mut endpoint = options.open_with(&config)?;
        let mut session = Session::open(&config.settings)?;
        let place = session.as_ref().map_or(Place::ALONE, |s| s.place());
        if session.is_some() {
            crate::diagnosis::set_rank(place.rank as u32);
        }
        let own = endpoint.address();
        if let Some(session) = &mut session {
            // Holders of the key can derive the secret, so the launcher need not carry it.
            let card = config
                .job_key
                .map_or(own, |_| own.with_secret(Secret::NONE));
            session.publish(&card.to_string())?;
            session.enter_barrier()?;
            session.leave_barrier()?;
        }
        let peer = |rank| match &mut session {
            Some(session) if rank != place.rank => {
                endpoint.add_peer(&session.look_up(rank)?.parse()?)
            }
            _ => endpoint.add_peer(&own),
        };
        let peers: Vec<_> = (0..place.size).map(peer).collect::<Result<_>>()?;
        (peers.iter().zip(0..)).for_each(|(peer, rank)| endpoint.number_peer(*peer, rank));
        let ranks = Ranks {
            own: place.rank,
            by_peer: peers.iter().copied().zip(0..).collect(),
            world: Some(Group::new(&mut endpoint, &peers)?),
            peers,
            session: session.map(Mutex::new),
        };
        Ok(Self { endpoint, ranks })
    }

    /// Whether a launcher started this process.
    pub fn is_launched() -> bool {
        launcher::is_present()
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.ranks.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.ranks.size()
    }

    /// The peer that has this rank, which may be our own. It is connected on first use.
    ///
    /// # Panics
    /// Like an index, if the job has no such rank; [`peers`](Self::peers) has a checked `get`.
    #[track_caller]
    pub fn peer(&self, rank: usize) -> Peer {
        self.ranks.peer(rank)
    }

    /// Every peer, in the order of rank.
    pub fn peers(&self) -> &[Peer] {
        self.ranks.peers()
    }

    /// The rank of a peer, such as the source of a message, if it belongs to the job.
    pub fn rank_of(&self, peer: Peer) -> Option<usize> {
        self.ranks.rank_of(peer)
    }

    /// The collective calls of the group of all ranks.
    ///
    /// ```
    /// use tagwire::reduction::Sum;
    ///
    /// let mut job = tagwire::Job::from_env()?;
    /// let mut sums = [1.0, job.rank() as f64];
    /// job.world().all_reduce(&mut sums, Sum)?;
    /// assert_eq!(sums[0], job.size() as f64);
    ///
    /// let rank = job.rank();
    /// let mut row = job.world().split(rank / 4, rank)?;
    /// job.group(&mut row).barrier()?;
    /// # Ok::<(), tagwire::Error>(())
    /// ```
    #[inline]
    pub fn world(&mut self) -> Collectives<'_> {
        let world = self.ranks.world.as_mut();
        (self.endpoint).group(world.expect("only ranks that have left their job give it up"))
    }

    /// Waits until every rank has called it, and makes progress meanwhile. It goes through the
    /// launcher, so it needs no links; the barrier of the [`world`](Self::world) is much faster.
    pub fn barrier(&mut self) -> Result<()> {
        let Some(session) = self.ranks.session.as_mut().map(Mutex::get_mut) else {
            return Ok(());
        };
        let reply = session.enter_barrier()?;
        presence::at_barrier(|| serve_until_readable(&mut self.endpoint, reply))?;
        // Until its next progress, the endpoint would pass for asleep at the barrier.
        self.endpoint.progress();
        session.leave_barrier()
    }

    /// Ends as dropping does, but says if a pending send was lost.
    pub fn close(self) -> Result<()> {
        self.endpoint.close()
    }

    /// Ends every rank of the job, this one included, with `status` (or 1 in place of 0). Messages
    /// on their way are given up, and no destructor runs.
    pub fn abort(&self, status: u8) -> ! {
        self.ranks.abort(status)
    }

    /// Parts the endpoint from the rest, for example to share it between threads. Keep the
    /// [`Ranks`] until the endpoint is closed.
    pub fn into_parts(self) -> (Endpoint, Ranks) {
        (self.endpoint, self.ranks)
    }
}

impl Ranks {
    /// As [`Job::rank`].
    pub fn rank(&self) -> usize {
        self.own
    }

    /// As [`Job::size`].
    pub fn size(&self) -> usize {
        self.peers.len()
    }

    /// As [`Job::peer`].
    #[track_caller]
    pub fn peer(&self, rank: usize) -> Peer {
        let size = self.size();
        assert!(
            rank < size,
            "a job of {size} has no rank {rank}; start more with `tagwire run -n N`"
        );
        self.peers[rank]
    }

    /// As [`Job::peers`].
    pub fn peers(&self) -> &[Peer] {
        &self.peers
    }

    /// As [`Job::barrier`], but it blocks this thread and leaves progress to others, such as that
    /// of a [`SharedEndpoint`](crate::SharedEndpoint).
    pub fn barrier(&self) -> Result<()> {
        let Some(mut session) = self.session.as_ref().map(Mutex::lock) else {
            return Ok(());
        };
        session.enter_barrier()?;
        session.leave_barrier()
    }

    /// As [`Job::rank_of`].
    pub fn rank_of(&self, peer: Peer) -> Option<usize> {
        self.by_peer.get(&peer).copied()
    }

    /// The group behind [`Job::world`], for [`SharedEndpoint::group`](crate::SharedEndpoint::group)
    /// or `Endpoint::group`. It is an error to take it twice.
    pub fn take_world(&mut self) -> Result<Group> {
        let taken = || tagwire_core::error!(Invalid, "the world was taken already");
        self.world.take().ok_or_else(taken)
    }

    /// As [`Job::abort`].
    pub fn abort(&self, status: u8) -> ! {
        session::abort(status.max(1))
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("ranks", &self.ranks)
            .field("endpoint", &self.endpoint)
            .finish()
    }
}

impl fmt::Debug for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ranks")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}

impl Deref for Job {
    type Target = Endpoint;

    #[inline]
    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl DerefMut for Job {
    #[inline]
    fn deref_mut(&mut self) -> &mut Endpoint {
        &mut self.endpoint
    }
}

fn serve_until_readable(endpoint: &mut Endpoint, awaited: RawFd) -> Result<()> {
    let news = endpoint.descriptor().ok();
    loop {
        let rest = match (endpoint.progress(), news) {
            (true, _) => Duration::ZERO,
            (false, Some(_)) => endpoint.arm(),
            (false, None) => BLIND_SLEEP,
        };
        let ready = readable([awaited, news.unwrap_or(-1)], Some(rest));
        if let [true, _] = ready.or_explain("wait for the barrier")? {
            return Ok(());
        }
    }
}
