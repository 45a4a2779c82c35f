//! Our lines on stderr. Each names this host and rank, and leaves in one write, which keeps it whole
//! among other ranks' output.
//!
//! Nothing here allocates or waits for a lock, so it works with no memory and in a forked child.

use std::fmt::{self, Display};
use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tagwire_core::hash::fold;

use crate::errno::{check, retry};

/// A pipe takes more than this in one piece.
const LONGEST_LINE: usize = 2000;
/// How long a line waits for room.
const PATIENCE_MILLIS: libc::c_int = 1000;
/// How many lines that differ only in their numbers are printed within `MEMORY`.
const MOST_ALIKE: usize = 3;
const MEMORY: Duration = Duration::from_secs(600);
const KINDS: usize = 32;

/// One more than this process's rank, or 0.
static RANK: AtomicU32 = AtomicU32::new(0);
static HISTORY: Mutex<History> = Mutex::new(History([None; KINDS]));

/// Says which rank this process is.
pub fn set_rank(rank: u32) {
    RANK.store(rank.wrapping_add(1), Relaxed);
}

/// This process's rank, if that is known.
pub fn rank() -> Option<u32> {
    RANK.load(Relaxed).checked_sub(1)
}

/// Displays the name of this host.
pub struct HostName;

impl Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut name = [0u8; 256];
        // SAFETY: `name` is writable for that length.
        unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len()) };
        let name = name.split(|byte| *byte == 0).next().unwrap_or_default();
        f.write_str(str::from_utf8(name).unwrap_or("?"))
    }
}

/// Displays how each line begins.
pub struct Prefix;

impl Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (role, number) = rank().map_or(("pid", std::process::id()), |rank| ("rank", rank));
        write!(f, "tagwire: [{HostName} {role} {number}] ")
    }
}

/// Prints a line. A very long one is cut short.
pub fn print(message: impl Display) {
    Line::new(message).write();
}

/// Prints a line, unless it repeats an earlier one or is one of many that are alike.
pub fn print_folded(message: impl Display) {
    let line = Line::new(&message);
    let verdict = HISTORY
        .try_lock()
        .map(|mut it| it.judge(line.text(), Instant::now()));
    match verdict.unwrap_or(Verdict::Print) {
        Verdict::Print => line.write(),
        Verdict::PrintAsLast => print(format_args!("{message} (more like this are not shown)")),
        Verdict::Skip => {}
    }
}

struct Line {
    bytes: [u8; LONGEST_LINE + 1],
    len: usize,
}

impl Line {
    fn new(message: impl Display) -> Self {
        let mut bytes = [0; LONGEST_LINE + 1];
        let mut rest = &mut bytes[..LONGEST_LINE];
        let _ = write!(rest, "{Prefix}{message}");
        let len = LONGEST_LINE - rest.len();
        bytes[len] = b'\n';
        Self { bytes, len }
    }

    fn text(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    /// If this fails, no one is left to tell.
    fn write(&self) {
        let mut stderr = libc::pollfd {
            fd: libc::STDERR_FILENO,
            events: libc::POLLOUT,
            revents: 0,
        };
        // SAFETY: there is one entry.
        let _ = retry(|| check(unsafe { libc::poll(&mut stderr, 1, PATIENCE_MILLIS) }));
        // A pipe that is full would hang the program, and one with no reader kill it.
        if stderr.revents != libc::POLLOUT {
            return;
        }
        let (start, len) = (self.bytes.as_ptr().cast(), self.len + 1);
        // SAFETY: the line has that many bytes.
        let _ = retry(|| check(unsafe { libc::write(libc::STDERR_FILENO, start, len) }));
    }
}

#[derive(Debug, PartialEq)]
enum Verdict {
    Print,
    PrintAsLast,
    Skip,
}

/// The lines of one wording that were printed lately.
#[derive(Clone, Copy)]
struct Kind {
    wording: u64,
    since: Instant,
    printed: [u64; MOST_ALIKE],
    count: usize,
}

struct History([Option<Kind>; KINDS]);

impl History {
    fn judge(&mut self, text: &[u8], now: Instant) -> Verdict {
        let hash = |hash, word: &[u8]| word.iter().fold(hash, |all, it| fold(all, (*it).into()));
        let words = text.split(|byte| !byte.is_ascii_alphanumeric());
        let plain_words = words.filter(|word| !word.iter().any(u8::is_ascii_digit));
        let (wording, whole) = (plain_words.fold(0, hash), hash(0, text));
        // Its own place, or else a free one, or else the oldest.
        let order = |it: &&mut Option<Kind>| {
            let is_other = it.is_none_or(|kind| kind.wording != wording);
            (is_other, it.map(|kind| kind.since))
        };
        let Some(place) = self.0.iter_mut().min_by_key(order) else {
            return Verdict::Print;
        };
        place.take_if(|kind| kind.wording != wording || now - kind.since > MEMORY);
        let kind = place.get_or_insert(Kind {
            wording,
            since: now,
            printed: [0; MOST_ALIKE],
            count: 0,
        });
        if kind.count == MOST_ALIKE || kind.printed[..kind.count].contains(&whole) {
            return Verdict::Skip;
        }
        kind.printed[kind.count] = whole;
        kind.count += 1;
        match kind.count {
            MOST_ALIKE => Verdict::PrintAsLast,
            _ => Verdict::Print,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thousand_lost_peers_make_three_lines_and_hide_no_other() {
        let (mut history, start) = (History([None; KINDS]), Instant::now());
        let lost = |rank: u32| format!("rank {rank} at 10.0.0.{rank}: the peer is gone");
        let mut judge = |text: &str, now| history.judge(text.as_bytes(), now);
        let ranks = (0..1000).flat_map(|rank| [rank, rank]);
        let mut verdicts: Vec<_> = ranks.map(|rank| judge(&lost(rank), start)).collect();
        verdicts.retain(|it| *it != Verdict::Skip);
        assert_eq!(
            verdicts,
            [Verdict::Print, Verdict::Print, Verdict::PrintAsLast]
        );
        assert_eq!(judge("rank 5 at 10.0.0.5: no route", start), Verdict::Print);
        assert_eq!(judge(&lost(7), start), Verdict::Skip);
        assert_eq!(judge(&lost(7), start + 2 * MEMORY), Verdict::Print);
    }
}
