//! Sending, tagged or not.

use tagwire::Envelope;
use tagwire::raw::{Buffers, Inject};

use super::NO_CONTEXT;
use crate::abi::*;
use crate::endpoint::{Endpoint, Manner};
use crate::error::{Errno, Result, refuse};
use crate::info::limits::INJECT_SIZE;

/// A message but for its bytes.
#[derive(Clone, Copy)]
pub struct Send {
    pub to: FiAddr,
    pub tag: Option<u64>,
    pub data: Option<u64>,
}

impl Send {
    #[inline(always)]
    fn envelope(self, context: u16) -> Envelope {
        let envelope = self
            .tag
            .map_or(Envelope::untagged(), Envelope::tagged)
            .to_context(context);
        self.data.map_or(envelope, |data| envelope.with_data(data))
    }

    #[inline(always)]
    pub fn post(
        self,
        endpoint: &Endpoint,
        bytes: impl Into<Buffers>,
        manner: Manner,
        context: Context,
    ) -> Result {
        let label = FI_SEND
            | if self.tag.is_some() {
                FI_TAGGED
            } else {
                FI_MSG
            };
        endpoint.submit(
            manner,
            context,
            #[inline(always)]
            move |port| {
                let (peer, inbox) = port.destination(self.to)?;
                let (bytes, post) = (bytes.into(), endpoint.transmit.post(label, manner, context));
                // SAFETY: the application keeps the bytes until the send ends, unless they are copied.
                Ok(unsafe { port.engine.send(peer, self.envelope(inbox), bytes, post) }?)
            },
        )
    }

    #[inline(always)]
    pub fn inject(self, endpoint: &Endpoint, bytes: Buffer, len: usize) -> Result {
        if len > INJECT_SIZE {
            return Err(too_long(len));
        }
        let mut sent = true;
        endpoint.with_port(
            #[inline(always)]
            |port| {
                let (peer, inbox) = port.destination(self.to)?;
                // SAFETY: the application lends the bytes for this call.
                match port.engine.inject(peer, self.envelope(inbox), unsafe {
                    bytes.span(len).bytes()
                })? {
                    Inject::Sent => port.engine.count(endpoint.transmit.reports().messages),
                    Inject::Busy => return Err(Errno(FI_EAGAIN)),
                    Inject::NoCredit => sent = false,
                }
                Ok(())
            },
        )?;
        if sent {
            Ok(())
        } else {
            self.copy(endpoint, bytes, len)
        }
    }

    /// Credit may not come until the peer posts a receive, which it may not do until we go on.
    #[cold]
    fn copy(self, endpoint: &Endpoint, bytes: Buffer, len: usize) -> Result {
        self.post(endpoint, bytes.span(len), Manner::INJECT, NO_CONTEXT)
    }
}

#[cold]
pub fn too_long(len: usize) -> Errno {
    refuse!(
        FI_EMSGSIZE,
        "an inject has at most {INJECT_SIZE} bytes, not {len}"
    )
}
