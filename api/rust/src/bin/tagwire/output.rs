//! Writes to our own streams. Unlike `println!`, this does not panic when they are closed.

use std::fmt::Display;
use std::io::{self, Write};

use tagwire::Result;
use tagwire_os_posix::errno::OrExplain;

/// Writes `text` to stdout. A reader that has seen enough, such as `head`, is not an error.
pub fn print(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.or_explain("write the output"),
    }
}

/// Writes a line to stderr in one piece.
pub fn complain(message: impl Display) {
    let _ = io::stderr().write_all(format!("tagwire: {message}\n").as_bytes());
}

/// Lines up `rows` in columns, of which those in `numeric` are set to the right.
pub fn table<const N: usize>(heads: [&str; N], numeric: &[usize], rows: &[[String; N]]) -> String {
    let heads = heads.map(String::from);
    let rows = || [&heads].into_iter().chain(rows);
    let width = |column: usize| rows().map(|row| row[column].chars().count()).max();
    let line = |row: &[String; N]| {
        let cells = row.iter().enumerate().map(|(column, cell)| {
            let width = width(column).unwrap_or(0);
            match numeric.contains(&column) {
                true => format!("{cell:>width$}  "),
                false => format!("{cell:width$}  "),
            }
        });
        format!("{}\n", cells.collect::<String>().trim_end())
    };
    rows().map(line).collect()
}
