//! Lines of PMI-1, the protocol between a rank and its launcher: `cmd=NAME key=value ...`.
//!
//! The client in [`Job`](crate::Job) and the server in `tagwire run` share this.

use std::io::{self, BufRead, Read};
use std::str::FromStr;

use tagwire_core::{Result, error};

/// The longest value that the protocol's implementations store.
pub const MAX_VALUE: usize = 1024;
/// The longest line that we accept.
const MAX_LINE: usize = 4 * MAX_VALUE;

/// A request or a reply.
#[derive(Clone, PartialEq, Eq)]
pub struct Line(String);

impl Line {
    /// Parses one line, with or without its newline. Errors do not quote it: it may hold a secret.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        if bytes.len() > MAX_LINE {
            return Err(error!(Protocol, "a PMI line is over {MAX_LINE} bytes"));
        }
        let text = str::from_utf8(bytes).map_err(|_| error!(Protocol, "a PMI line is not text"))?;
        let line = Self(text.into());
        let first = line.fields().next();
        match first {
            Some(("cmd" | "mcmd", name)) if !name.is_empty() => Ok(line),
            _ => Err(error!(Protocol, "a PMI line does not start with cmd=NAME")),
        }
    }

    /// Reads the next line, or `None` if the other side has gone.
    pub fn read(from: &mut impl BufRead) -> Result<Option<Self>> {
        let mut bytes = Vec::new();
        match from.take(MAX_LINE as u64 + 1).read_until(b'\n', &mut bytes) {
            Ok(len) if len > MAX_LINE || bytes.ends_with(b"\n") => Self::parse(&bytes).map(Some),
            Ok(_) => Ok(None),
            Err(cause) if cause.kind() == io::ErrorKind::ConnectionReset => Ok(None),
            Err(cause) => Err(error!(System, "cannot read a PMI line: {cause}")),
        }
    }

    /// The name after `cmd=`.
    pub fn command(&self) -> &str {
        self.fields().next().map_or("", |(_, name)| name)
    }

    /// The value of `key`, if it is there.
    pub fn get(&self, key: &str) -> Option<&str> {
        let (_, value) = self.fields().find(|(name, _)| *name == key)?;
        Some(value)
    }

    /// The value of `key`, which must be there and be a `T`.
    pub fn require<T: FromStr>(&self, key: &str) -> Result<T> {
        let value = self.get(key).and_then(|value| value.parse().ok());
        let command = self.command();
        value.ok_or_else(|| error!(Protocol, "the PMI line {command:?} has no valid {key}"))
    }

    /// Some launchers put spaces in their messages, so words without `=` are passed over.
    fn fields(&self) -> impl Iterator<Item = (&str, &str)> {
        let words = self.0.split_ascii_whitespace();
        words.filter_map(|word| word.split_once('='))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_are_found_by_their_whole_key() {
        let line = Line::parse(b"cmd=get_result  rc=-1 msg=not found value=a=b\r\n").unwrap();
        assert_eq!(line.command(), "get_result");
        assert_eq!(line.require("rc"), Ok(-1));
        assert_eq!(line.get("value"), Some("a=b"));
        assert_eq!(line.get("val"), None);
        assert!(line.require::<u32>("rc").is_err());
    }

    #[test]
    fn malformed_lines_are_errors() {
        for bytes in [&b""[..], b"\n", b"cmd=", b"rc=0 cmd=x", b"cmd=\xff"] {
            assert!(Line::parse(bytes).is_err(), "{bytes:?}");
        }
        let endless = b"cmd=put value=".chain(io::repeat(b'x'));
        assert!(Line::read(&mut io::BufReader::new(endless)).is_err());
    }

    #[test]
    fn half_a_line_is_not_acted_on() {
        let mut input = &b"cmd=one\ncmd=abort exitcode=1"[..];
        assert_eq!(Line::read(&mut input).unwrap().unwrap().command(), "one");
        assert!(Line::read(&mut input).unwrap().is_none());
    }
}
