//! The `ibhosts` file, which names the ports of a fabric that has no IP.
//!
//! Each line holds a name, a subnet prefix and a port GUID, the last two in hexadecimal. Port `N`
//! of a host is called `HOST-ibN`. Blank lines, and whatever follows a `#`, are skipped.

use tagwire_core::{Result, error};

/// One line of the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry<'a> {
    /// What the port is called.
    pub name: &'a str,
    /// The first half of its GID.
    pub prefix: u64,
    /// The second half.
    pub port_guid: u64,
}

impl Entry<'_> {
    /// The number of the port, if it belongs to `host`.
    pub fn port_of(&self, host: &str) -> Option<u8> {
        let digits = self.name.strip_prefix(host)?.strip_prefix("-ib")?;
        let is_plain = digits.starts_with(|first| matches!(first, '1'..='9'));
        digits.parse().ok().filter(|_| is_plain)
    }

    /// The GUID of the card, from which Mellanox counts those of its ports.
    pub fn card_guid(&self) -> u64 {
        self.port_guid & !0xf
    }
}

/// The entries of a file, in order. A bad line gives an error with its number, and spoils no other.
pub fn parse(file: &[u8]) -> impl Iterator<Item = Result<Entry<'_>>> {
    let lines = file.split(|byte| *byte == b'\n').zip(1u64..);
    lines.filter_map(|(line, number)| {
        let entry = parse_line(line).transpose()?;
        Some(entry.map_err(|fault| error!(Invalid, "line {number} of ibhosts {fault}")))
    })
}

fn parse_line(line: &[u8]) -> Result<Option<Entry<'_>>, &'static str> {
    let content = line.split(|byte| *byte == b'#').next().unwrap_or_default();
    let text = str::from_utf8(content).map_err(|_| "is not text")?;
    let mut words = text.split_ascii_whitespace();
    match [(); 4].map(|()| words.next()) {
        [None, ..] => Ok(None),
        [Some(name), Some(prefix), Some(guid), None] => Ok(Some(Entry {
            name,
            prefix: hexadecimal(prefix).ok_or("has a prefix that is not 64 bits of hexadecimal")?,
            port_guid: (hexadecimal(guid).filter(|guid| *guid != 0))
                .ok_or("has a GUID that is zero, or not 64 bits of hexadecimal")?,
        })),
        _ => Err("must have three words: a name, a subnet prefix and a port GUID"),
    }
}

fn hexadecimal(word: &str) -> Option<u64> {
    let digits = word.strip_prefix("0x").or(word.strip_prefix("0X"));
    let digits = Some(digits.unwrap_or(word)).filter(|digits| !digits.starts_with('+'))?;
    u64::from_str_radix(digits, 16).ok()
}

#[cfg(test)]
mod tests {
    use alloc::string::ToString;
    use alloc::vec::Vec;

    use super::*;

    #[test]
    fn entries_are_read_between_blank_lines_and_comments() {
        let file = b"# \xff\n\n a-ib1\tfe80000000000000 0x0002C90300001231 # first\r\nb-ib2 0 2";
        let entries: Vec<_> = parse(file).map(Result::unwrap).collect();
        let fields = |entry: &Entry<'static>| (entry.name, entry.prefix, entry.port_guid);
        assert_eq!(
            entries.iter().map(fields).collect::<Vec<_>>(),
            [("a-ib1", 0xfe80 << 48, 0x2_c903_0000_1231), ("b-ib2", 0, 2)]
        );
        assert_eq!(entries[0].card_guid(), 0x2_c903_0000_1230);
    }

    #[test]
    fn a_bad_line_is_named_and_spoils_no_other() {
        for (line, fault) in [
            (&b"a-ib1 1"[..], "three words"),
            (b"a-ib1 1 2 3", "three words"),
            (b"a-ib1 +1 2", "a prefix"),
            (b"a-ib1 0x 2", "a prefix"),
            (b"a-ib1 1 10000000000000000", "a GUID"),
            (b"a-ib1 1 0", "a GUID"),
            (b"a-ib\xff 1 2", "not text"),
        ] {
            let file = [b"\n", line, b"\nb-ib1 1 2\n"].concat();
            let [Err(error), Ok(_)] = &parse(&file).collect::<Vec<_>>()[..] else {
                panic!("{line:?} was taken");
            };
            let error = error.to_string();
            assert!(error.contains("line 2") && error.contains(fault), "{error}");
        }
    }

    #[test]
    fn a_port_belongs_to_its_host_alone() {
        let (prefix, port_guid) = (0, 1);
        let port = |name| {
            Entry {
                name,
                prefix,
                port_guid,
            }
            .port_of("n1")
        };
        assert_eq!(["n1-ib1", "n1-ib12"].map(port), [Some(1), Some(12)]);
        for name in ["n10-ib1", "n1", "n1-ib", "n1-ib0", "n1-ib+1", "n1-ib1x"] {
            assert_eq!(port(name), None, "{name}");
        }
    }
}
