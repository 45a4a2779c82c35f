//! Who an endpoint is, how to reach it, and the secret that lets one in.

mod key;
mod routes;
mod text;

use core::fmt;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub use key::{JobKey, Secret};
pub use routes::{RouteKind, Routes};

use crate::{Result, error};

const FORMAT: u8 = 1;

/// All that is needed to reach an endpoint. It holds a secret, so pass it only to those who may
/// connect; `Debug` leaves the secret out.
#[derive(
    Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct Address {
    format: u8,
    id: U64,
    host: U32,
    secret: Secret,
    routes: Routes,
}

const _: () = assert!(size_of::<Address>() == Address::LEN);

impl Address {
    /// The length of the binary form.
    pub const LEN: usize = 56;

    /// Puts an address together. With [`Secret::NONE`], it works for holders of the job key only.
    pub fn new(id: u64, host: u32, secret: Secret, routes: Routes) -> Self {
        Self {
            format: FORMAT,
            id: id.into(),
            host: host.into(),
            secret,
            routes,
        }
    }

    /// Reads the binary form.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let address = Self::read_from_bytes(bytes).map_err(|_| {
            error!(
                Invalid,
                "an address has {} bytes, not {}",
                Self::LEN,
                bytes.len()
            )
        })?;
        match address.format {
            FORMAT => Ok(address),
            other => Err(error!(
                Invalid,
                "address format {other} is unknown; ours is {FORMAT}"
            )),
        }
    }

    /// The binary form.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        zerocopy::transmute!(*self)
    }

    /// The endpoint's incarnation. Each opening draws a new one, and peers are told apart by it.
    pub fn id(&self) -> u64 {
        self.id.get()
    }

    /// The [`Platform::host`](crate::Platform::host) of the endpoint, or 0 if unknown.
    pub fn host(&self) -> u32 {
        self.host.get()
    }

    /// What a connecting peer must prove that it knows.
    pub fn secret(&self) -> &Secret {
        &self.secret
    }

    /// The ways to reach the endpoint.
    pub fn routes(&self) -> &Routes {
        &self.routes
    }

    /// The same address with another secret.
    pub fn with_secret(self, secret: Secret) -> Self {
        Self { secret, ..self }
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Address({:016x} on {:08x})", self.id(), self.host())
    }
}
