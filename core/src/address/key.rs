//! Job keys, and the secrets derived from them.

use core::fmt;
use core::str::FromStr;

use siphasher::sip128::SipHasher24;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{Error, Result, error};

/// 128 bits shared by the endpoints of a job. Whoever holds it can derive the secret of each.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct JobKey(pub [u8; 16]);

impl JobKey {
    /// The secret of the endpoint that was opened with this key and drew `id`.
    pub fn secret_of(&self, id: u64) -> Secret {
        let hash = SipHasher24::new_with_key(&self.0)
            .hash(&id.to_le_bytes())
            .as_bytes();
        Secret(core::array::from_fn(|at| hash[at]))
    }
}

/// Reads 32 hexadecimal digits, or a UUID.
impl FromStr for JobKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // The text may be a mistyped key, so the error does not repeat it.
        uuid::Uuid::try_parse(text.trim())
            .map(|key| Self(key.into_bytes()))
            .map_err(|_| error!(Invalid, "a job key is 32 hexadecimal digits or a UUID"))
    }
}

impl fmt::Debug for JobKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JobKey(..)")
    }
}

/// The 80 bits that admit their holder to one endpoint.
#[derive(
    Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(transparent)]
pub struct Secret(pub [u8; 10]);

impl Secret {
    /// Stands where the secret is unknown or withheld.
    pub const NONE: Self = Self([0; 10]);

    /// A code for `message` that only a holder of the secret can make.
    pub fn sign(&self, message: &[u8]) -> [u8; 16] {
        let mut key = [0; 16];
        key[..10].copy_from_slice(&self.0);
        SipHasher24::new_with_key(&key).hash(message).as_bytes()
    }

    /// Whether `code` is what [`sign`](Self::sign) gives, judged in constant time.
    pub fn signed(&self, message: &[u8], code: &[u8; 16]) -> bool {
        let difference = u128::from_le_bytes(self.sign(message)) ^ u128::from_le_bytes(*code);
        core::hint::black_box(difference) == 0
    }
}
