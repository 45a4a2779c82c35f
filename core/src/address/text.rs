//! The text form of an address, or business card:
//!
//! ```text
//! tagwire1/id:00000000000000a7/host:0000002a/tcp:5000/ip:10.0.0.1/secret:00112233445566778899
//! ```
//!
//! It has no character that a shell or a launcher's key-value store treats specially. The secret
//! comes last and has a fixed length, so a card that was cut short never passes for a whole one.

use core::fmt;
use core::net::IpAddr;
use core::str::FromStr;

use zerocopy::{FromBytes, IntoBytes};

use super::{Address, FORMAT, RouteKind, Routes, Secret};
use crate::{Error, Result, error};

const PREFIX: &str = "tagwire";

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{PREFIX}{FORMAT}/id:{:016x}/host:{:08x}",
            self.id(),
            self.host()
        )?;
        let mut rebuilt = Routes::default();
        for (kind, bytes) in self.routes.iter() {
            rebuilt.push(kind, bytes);
        }
        if rebuilt == self.routes {
            (self.routes.iter()).try_for_each(|(kind, bytes)| write_route(f, kind, bytes))?;
        } else {
            // Repeated entries, or bytes past the last, survive only as they are.
            write!(f, "/routes:{}", Hex(self.routes.as_bytes()))?;
        }
        write!(f, "/secret:{}", Hex(&self.secret.0))
    }
}

fn write_route(f: &mut fmt::Formatter<'_>, kind: RouteKind, bytes: &[u8]) -> fmt::Result {
    match (kind, bytes, <[u8; 16]>::try_from(bytes)) {
        (RouteKind::IP, &[a, b, c, d], _) => write!(f, "/ip:{a}.{b}.{c}.{d}"),
        (RouteKind::IP, _, Ok(octets)) => write!(f, "/ip:{}", IpAddr::from(octets)),
        (RouteKind::TCP, &[high, low], _) => write!(f, "/tcp:{}", u16::from_be_bytes([high, low])),
        (RouteKind::UDP, &[high, low], _) => write!(f, "/udp:{}", u16::from_be_bytes([high, low])),
        // By number, so that a reader passes on the kinds that it has never heard of.
        _ => write!(f, "/route{}:{}", kind.0, Hex(bytes)),
    }
}

struct Hex<'a>(&'a [u8]);

impl fmt::Display for Hex<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

/// Reads a business card. Space or quotes around it, the case of its letters and keys that this
/// version does not know make no difference. Errors never repeat a value, which may be the secret.
impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_padding = |c: char| c.is_whitespace() || "\0\u{feff}\u{200b}\"'".contains(c);
        let text = text.trim_matches(is_padding);
        let mut fields = text.split('/');
        check_version(fields.next().unwrap_or_default())?;
        if text.contains(char::is_whitespace) {
            return Err(error!(
                Invalid,
                "an address is one word, but this has a space or line break inside"
            ));
        }
        let mut card = Card::default();
        for (field, place) in fields.zip(2usize..).filter(|(field, _)| !field.is_empty()) {
            let (key, value) = field.split_once(':').ok_or_else(|| {
                error!(
                    Invalid,
                    "field {place} of the address is not `key:value`; was it cut short?"
                )
            })?;
            card.read(key, value)?;
        }
        let lacks = |key| error!(Invalid, "the address has no `{key}`; was it cut short?");
        Ok(Self::new(
            u64::from_be_bytes(card.id.ok_or_else(|| lacks("id"))?),
            u32::from_be_bytes(card.host.ok_or_else(|| lacks("host"))?),
            Secret(card.secret.ok_or_else(|| lacks("secret"))?),
            card.routes,
        ))
    }
}

fn check_version(head: &str) -> Result<()> {
    match after(head, PREFIX).map(str::parse::<u32>) {
        Some(Ok(version)) if version == FORMAT.into() => Ok(()),
        Some(Ok(version)) => Err(error!(
            Invalid,
            "address format {version} is unknown; ours is {FORMAT}"
        )),
        _ if head.is_empty() => Err(error!(
            Invalid,
            "the address is empty, or lacks its leading `{PREFIX}{FORMAT}`"
        )),
        _ => Err(error!(
            Invalid,
            "this is not an address: one starts with `{PREFIX}{FORMAT}/`"
        )),
    }
}

/// The fields read so far.
#[derive(Default)]
struct Card {
    id: Option<[u8; 8]>,
    host: Option<[u8; 4]>,
    secret: Option<[u8; 10]>,
    routes: Routes,
}

impl Card {
    fn read(&mut self, key: &str, value: &str) -> Result<()> {
        let is = |name| key.eq_ignore_ascii_case(name);
        let bad = |form| error!(Invalid, "`{key}` in the address is not {form}");
        let port = || {
            value
                .parse()
                .map(u16::to_be_bytes)
                .map_err(|_| bad("a port up to 65535"))
        };
        match after(key, "route").map(str::parse::<u8>) {
            _ if is("id") => read_once(&mut self.id, key, value),
            _ if is("host") => read_once(&mut self.host, key, value),
            _ if is("secret") => read_once(&mut self.secret, key, value),
            _ if is("tcp") => self.push(key, RouteKind::TCP, &port()?),
            _ if is("udp") => self.push(key, RouteKind::UDP, &port()?),
            _ if is("ip") => match value.trim_matches(|c| c == '[' || c == ']').parse() {
                Ok(IpAddr::V4(address)) => self.push(key, RouteKind::IP, &address.octets()),
                Ok(IpAddr::V6(address)) => self.push(key, RouteKind::IP, &address.octets()),
                Err(_) => Err(bad("an IPv4 or IPv6 address")),
            },
            _ if is("routes") && self.routes != Routes::default() => Err(error!(
                Invalid,
                "the address has `routes` as well as other routes"
            )),
            _ if is("routes") => {
                let routes = unhex(value).and_then(|bytes| Routes::read_from_bytes(&bytes).ok());
                self.routes = routes.ok_or_else(|| bad("66 hexadecimal digits"))?;
                Ok(())
            }
            Some(Ok(kind @ 1..=15)) => {
                let bytes = unhex(value).filter(|bytes| matches!(bytes.len(), 0..=14 | 16));
                let bytes = bytes.ok_or_else(|| bad("up to 14 bytes, or 16, in hexadecimal"))?;
                self.push(key, RouteKind(kind), &bytes)
            }
            _ => Ok(()),
        }
    }

    fn push(&mut self, key: &str, kind: RouteKind, bytes: &[u8]) -> Result<()> {
        let fits = self.routes.push(kind, bytes).then_some(());
        fits.ok_or_else(|| {
            error!(
                Invalid,
                "the address has too many routes: a `{key}` does not fit"
            )
        })
    }
}

fn read_once<const N: usize>(field: &mut Option<[u8; N]>, key: &str, value: &str) -> Result<()> {
    let bytes = unhex(value).and_then(|bytes| bytes[..].try_into().ok());
    let bytes = bytes.ok_or_else(|| {
        let (wanted, found) = (2 * N, value.chars().count());
        error!(
            Invalid,
            "`{key}` in the address is not {wanted} hexadecimal digits (it has {found} characters)"
        )
    })?;
    match field.replace(bytes) {
        None => Ok(()),
        Some(_) => Err(error!(Invalid, "the address has `{key}` twice")),
    }
}

fn unhex(text: &str) -> Option<heapless::Vec<u8, { size_of::<Routes>() }>> {
    let digit = |byte: &u8| char::from(*byte).to_digit(16).map(|digit| digit as u8);
    let mut bytes = heapless::Vec::new();
    for pair in text.as_bytes().chunks(2) {
        bytes
            .push(digit(&pair[0])? << 4 | digit(pair.get(1)?)?)
            .ok()?;
    }
    Some(bytes)
}

/// What follows `start` in `text`, in either case.
fn after<'a>(text: &'a str, start: &str) -> Option<&'a str> {
    let (head, rest) = text.split_at_checked(start.len())?;
    head.eq_ignore_ascii_case(start).then_some(rest)
}

#[cfg(test)]
mod tests {
    use std::format;
    use std::string::ToString;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Users keep cards in files and pass them between versions: never change this pair.
    const CARD: &str = "tagwire1/id:0123456789abcdef/host:0000002a/tcp:5000/ip:10.0.0.1\
                        /ip:fd00::1/udp:5001/route12:beef/secret:00112233445566778899";
    const BYTES: &[u8] = b"\x01\xef\xcd\xab\x89\x67\x45\x23\x01\x2a\0\0\0\
                           \x00\x11\x22\x33\x44\x55\x66\x77\x88\x99\x22\x13\x88\x14\x0a\0\0\x01\
                           \x1f\xfd\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01\x32\x13\x89\xc2\xbe\xef\0\0";

    #[test]
    fn golden_card() {
        let address = Address::from_bytes(BYTES).unwrap();
        assert_eq!(address.to_string(), CARD);
        assert_eq!(address.to_bytes(), BYTES);
        for text in [
            CARD.to_string(),
            CARD.to_uppercase(),
            format!("\u{feff} \t{CARD}\u{a0}\r\n\r\n"),
            format!("\"{CARD}\"\0"),
            format!("{CARD}/route:new/route16:/"),
            CARD.replace("/tcp", "/zone:a:b/tcp"),
        ] {
            assert_eq!(text.parse(), Ok(address), "{text}");
        }
    }

    #[test]
    fn a_card_that_was_cut_short_is_refused() {
        assert!((0..CARD.len()).all(|len| CARD[..len].parse::<Address>().is_err()));
    }

    #[test]
    fn errors_name_the_cause_but_not_the_secret() {
        for (old, new, cause) in [
            ("tagwire1", "tagwire2", "format 2 is unknown"),
            ("tagwire1", "http:", "starts with `tagwire1/`"),
            ("/udp", "\n/udp", "line break"),
            ("5000", "70000", "`tcp` in the address is not a port"),
            ("10.0.0.1", "10.0.0", "`ip`"),
            ("beef", "bee", "`route12`"),
            ("8899", "88+9", "`secret` in the address is not 20 hex"),
            ("secret:", "secret", "field 9"),
            ("/host", "/id:0123456789abcdef/host", "`id` twice"),
            ("/udp", "/ip:fd00::2/udp", "too many routes"),
        ] {
            let message = CARD
                .replace(old, new)
                .parse::<Address>()
                .unwrap_err()
                .to_string();
            assert!(
                message.contains(cause) && !message.contains("2233"),
                "{message}"
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_address_comes_back_exactly(
            mut bytes in any::<[u8; Address::LEN]>(),
            entries in prop::collection::vec((1..16u8, prop::collection::vec(any::<u8>(), 0..17)), 0..6),
        ) {
            bytes[0] = FORMAT;
            let raw = Address::from_bytes(&bytes).unwrap();
            let mut routes = Routes::default();
            for (kind, entry) in entries {
                routes.push(RouteKind(kind), &entry);
            }
            for address in [raw, Address { routes, ..raw }] {
                prop_assert_eq!(address.to_string().parse(), Ok(address));
            }
        }
    }
}
