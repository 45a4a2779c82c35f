//! The side of the handshake that accepts.

use super::{Answer, Greeting, REFUSE};
use crate::{Address, Error, ErrorKind, Instant, Result};

/// What a callee does after a greeting.
pub enum Verdict {
    /// Send this back, and wait for the proof.
    Challenge(Greeting),
    /// Send this back, and end the connection.
    Refuse(Greeting),
    /// The caller holds the secret. Ask the endpoint, and send [`Greeting::accept`] or
    /// [`Greeting::refuse`].
    Proved,
}

/// The handshake on one incoming connection.
///
/// | Greeting | Before our challenge | After it |
/// |---|---|---|
/// | for another version, endpoint or secret | [`Verdict::Refuse`] | [`Verdict::Refuse`] |
/// | a request, or a proof that is too old | [`Verdict::Challenge`] | [`Verdict::Challenge`] |
/// | a proof | an error | [`Verdict::Proved`] |
/// | a reply | an error | an error |
#[derive(Default)]
pub struct Callee {
    has_challenged: bool,
}

const OUT_OF_TURN: Error = Error::new(ErrorKind::Protocol, "the greeting is out of turn");

impl Callee {
    /// For datagrams, where nothing is kept between a challenge and its proof.
    pub fn stateless() -> Self {
        Self {
            has_challenged: true,
        }
    }

    /// Whether a signed request has come.
    pub fn has_challenged(&self) -> bool {
        self.has_challenged
    }

    /// Takes the caller's next greeting.
    pub fn hear(&mut self, local: &Address, greeting: &Greeting, now: Instant) -> Result<Verdict> {
        let verdict = Verdict::of(greeting.answer(local, now))?;
        match verdict {
            Verdict::Challenge(_) => self.has_challenged = true,
            Verdict::Proved if !self.has_challenged => return Err(OUT_OF_TURN),
            Verdict::Proved | Verdict::Refuse(_) => {}
        }
        Ok(verdict)
    }

    /// Takes a request as the proof, on a channel where no one can record one. It never challenges.
    pub fn hear_at_once(local: &Address, request: &Greeting) -> Result<Verdict> {
        Verdict::of(request.answer_at_once(local))
    }
}

impl Verdict {
    fn of(answer: Answer) -> Result<Self> {
        match answer {
            Answer::Reply(reply) if reply.step == REFUSE => Ok(Self::Refuse(reply)),
            Answer::Reply(reply) => Ok(Self::Challenge(reply)),
            Answer::Proved => Ok(Self::Proved),
            Answer::Ignore => Err(OUT_OF_TURN),
        }
    }
}
