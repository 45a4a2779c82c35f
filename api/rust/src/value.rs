//! Values that serde knows, as messages in [postcard](https://docs.rs/postcard)'s format.

use serde::Serialize;
use serde::de::DeserializeOwned;
use tagwire_core::error;

use crate::{FromMessage, Result};

/// The bytes to send for a value. Receive them as a [`Decoded`].
pub fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>> {
    postcard::to_allocvec(value).map_err(|why| error!(Invalid, "cannot encode the value: {why}"))
}

/// A value that was sent through [`encode`].
///
/// ```
/// use tagwire::{Decoded, Options, encode};
///
/// let mut endpoint = Options::new().devices("self").open()?;
/// let me = endpoint.add_peer(&endpoint.address())?;
/// endpoint.send_slice(me, 1, &encode(&(7u16, Some(-1.5)))?)?;
/// let (_, Decoded(value)) = endpoint.recv_whole::<Decoded<(u16, Option<f64>)>>(me, 1)?;
/// assert_eq!(value, (7, Some(-1.5)));
/// # Ok::<(), tagwire::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decoded<T>(pub T);

impl<T: DeserializeOwned> FromMessage for Decoded<T> {
    fn from_message(bytes: Vec<u8>) -> Result<Self> {
        let name = std::any::type_name::<T>();
        match postcard::take_from_bytes(&bytes) {
            Ok((value, [])) => Ok(Self(value)),
            Ok((_, rest)) => Err(error!(
                Invalid,
                "the message is no {name}: {} bytes are left over",
                rest.len()
            )),
            Err(why) => Err(error!(Invalid, "the message is no {name}: {why}")),
        }
    }
}
