//! Finds the frames in a stream that arrives cut anywhere.

use super::{Frame, LONGEST};

/// The next thing in the stream.
pub(crate) enum Step<'a> {
    /// A header. If it has a payload, [`Framer::expect`] must be told.
    Frame(Frame),
    /// Some of the payload that was expected.
    Payload(&'a [u8]),
    /// A byte that starts no frame.
    Unknown(u8),
}

#[repr(C)]
pub(crate) struct Framer {
    payload_left: u64,
    collected: usize,
    header: [u8; LONGEST],
}

impl Default for Framer {
    fn default() -> Self {
        Self {
            payload_left: 0,
            collected: 0,
            header: [0; LONGEST],
        }
    }
}

impl Framer {
    #[inline(always)]
    pub fn is_between_frames(&self) -> bool {
        self.payload_left == 0 && self.collected == 0
    }

    pub fn payload_left(&self) -> u64 {
        self.payload_left
    }

    /// The next `len` bytes are payload.
    pub fn expect(&mut self, len: u64) {
        self.payload_left = len;
    }

    /// Takes the next step off the front of `bytes`, or all of them if they complete none.
    #[inline]
    pub fn next<'a>(&mut self, bytes: &mut &'a [u8]) -> Option<Step<'a>> {
        let first = *bytes.first()?;
        if self.payload_left > 0 {
            let len = self.payload_left.min(bytes.len() as u64);
            self.payload_left -= len;
            return bytes.split_off(..len as usize).map(Step::Payload);
        }
        let kind = if self.collected == 0 {
            first
        } else {
            self.header[0]
        };
        let Some(len) = Frame::header_len(kind) else {
            return Some(Step::Unknown(kind));
        };
        let piece = bytes.split_off(..bytes.len().min(len - self.collected))?;
        if piece.len() == len {
            return Frame::read(kind, piece).map(Step::Frame);
        }
        self.header[self.collected..][..piece.len()].copy_from_slice(piece);
        // The peer may have changed the byte since it was checked.
        self.header[0] = kind;
        self.collected += piece.len();
        if self.collected < len {
            return None;
        }
        self.collected = 0;
        Frame::read(kind, &self.header).map(Step::Frame)
    }
}
