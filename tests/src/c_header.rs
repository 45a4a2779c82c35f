//! Compares declarations in Rust with those of a C header, by compiling and running a C program.
//!
//! ```no_run
//! use tagwire_tests::{c_constants, c_header::HeaderCheck, c_struct};
//!
//! let mut check = HeaderCheck::new(&["sys/uio.h", "errno.h"]);
//! c_struct!(check, libc::iovec = "struct iovec" { iov_base, iov_len });
//! c_constants!(check, libc::EAGAIN, libc::ENOSYS);
//! check.value("sizeof(long)", 8);
//! check.run().unwrap();
//! ```

use std::ffi::{OsStr, OsString};
use std::fmt::Write as _;
use std::io::Write as _;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};

/// C expressions, each with the value that Rust expects of it.
pub struct HeaderCheck {
    preamble: String,
    flags: Vec<OsString>,
    expected: Vec<(String, i128)>,
}

impl HeaderCheck {
    /// A check against these headers, named as between the angle brackets of an `#include`.
    pub fn new(headers: &[&str]) -> Self {
        let headers = ["stddef.h", "stdio.h"].iter().chain(headers);
        Self {
            preamble: headers.map(|name| format!("#include <{name}>\n")).collect(),
            flags: Vec::new(),
            expected: Vec::new(),
        }
    }

    /// Passes an argument such as `-I/opt/include` to the compiler, which is `$CC` or `cc`.
    pub fn flag(&mut self, flag: impl AsRef<OsStr>) -> &mut Self {
        self.flags.push(flag.as_ref().into());
        self
    }

    /// Adds C text after the includes.
    pub fn define(&mut self, text: &str) -> &mut Self {
        self.preamble += text;
        self.preamble.push('\n');
        self
    }

    /// Expects an integer expression to have this value.
    pub fn value(&mut self, expression: &str, expected: i128) -> &mut Self {
        self.expected.push((expression.into(), expected));
        self
    }

    /// Expects a type to have this size.
    pub fn size(&mut self, c_type: &str, size: usize) -> &mut Self {
        self.value(&format!("sizeof({c_type})"), size as i128)
    }

    /// Expects a field, which may be a path such as `a.b[1]`, to have this offset and size.
    pub fn field(&mut self, c_type: &str, field: &str, offset: usize, size: usize) -> &mut Self {
        let field = field.trim_start_matches("r#");
        self.value(&format!("offsetof({c_type}, {field})"), offset as i128)
            .size(&format!("(({c_type} *)0)->{field}"), size)
    }

    /// Returns how many values agree, or else every difference, or what the compiler said.
    pub fn run(&self) -> Result<usize, Report> {
        let printed = self.evaluate()?;
        if self.expected.is_empty() || printed.lines().count() != self.expected.len() {
            return Err(Report(format!("the C program printed {printed:?}")));
        }
        let mut differences = String::new();
        for ((expression, ours), theirs) in self.expected.iter().zip(printed.lines()) {
            if theirs != ours.to_string() {
                let _ = writeln!(differences, "{expression} is {theirs} in C, {ours} in Rust");
            }
        }
        match differences.is_empty() {
            true => Ok(self.expected.len()),
            false => Err(Report(differences)),
        }
    }

    fn source(&self) -> String {
        let mut source = self.preamble.clone();
        source += "#define SHOW(x) ((x) < 0 ? printf(\"%lld\\n\", (long long)(x)) \
                   : printf(\"%llu\\n\", (unsigned long long)(x)))\nint main(void) {\n";
        for (expression, _) in &self.expected {
            let _ = writeln!(source, "SHOW(({expression}));");
        }
        source + "return 0;\n}\n"
    }

    fn evaluate(&self) -> Result<String, Report> {
        static PROGRAMS: AtomicUsize = AtomicUsize::new(0);
        let number = PROGRAMS.fetch_add(1, Ordering::Relaxed);
        let program = format!("tagwire-header-{}-{number}", std::process::id());
        let program = std::env::temp_dir().join(program);

        let mut compiler = Command::new(std::env::var_os("CC").unwrap_or("cc".into()))
            .args(["-w", "-x", "c", "-", "-o"])
            .arg(&program)
            .args(&self.flags)
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let (mut input, source) = (compiler.stdin.take().expect("it is piped"), self.source());
        // A compiler that stops reading says why below.
        std::thread::spawn(move || input.write_all(source.as_bytes()));
        let compiled = compiler.wait_with_output()?;
        if !compiled.status.success() {
            return Err(Report(String::from_utf8_lossy(&compiled.stderr).into()));
        }
        let output = Command::new(&program).output();
        std::fs::remove_file(&program)?;
        Ok(String::from_utf8_lossy(&output?.stdout).into())
    }
}

/// Why a check failed. `Debug` prints it as plain lines, for the sake of `unwrap`.
pub struct Report(pub String);

impl std::fmt::Debug for Report {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "\n{}", self.0)
    }
}

impl From<std::io::Error> for Report {
    fn from(error: std::io::Error) -> Self {
        Self(format!("cannot compile and run a C program: {error}"))
    }
}

/// The size of the field that `project` points to.
pub fn field_size<S, F>(_project: fn(&S) -> *const F) -> usize {
    size_of::<F>()
}

/// Expects a struct's size, and the offset and size of each field, to be those of a C type. A field
/// with another name in C is written `ours = "theirs"`.
#[macro_export]
macro_rules! c_struct {
    ($check:expr, $rust:ty = $c:literal { $($field:ident $(= $name:literal)?),* $(,)? }) => {{
        $check.size($c, size_of::<$rust>());
        $($check.field(
            $c,
            [$($name,)? stringify!($field)][0],
            std::mem::offset_of!($rust, $field),
            $crate::c_header::field_size(|value: &$rust| &raw const value.$field),
        );)*
    }};
}

/// Expects each constant to equal the C one that is named like the last part of its path.
#[macro_export]
macro_rules! c_constants {
    ($check:expr, $($constant:path),* $(,)?) => {{
        $($check.value(stringify!($constant).rsplit(':').next().unwrap().trim(), $constant as i128);)*
    }};
}

#[cfg(test)]
mod tests {
    use super::*;

    #[repr(C)]
    struct Pair {
        first: u8,
        second: u32,
    }

    #[test]
    fn agreement_passes_and_each_difference_is_named() {
        let mut check = HeaderCheck::new(&["errno.h"]);
        check.define("struct good { char first; int b; }; struct bad { char first; short b; };");
        c_struct!(check, Pair = "struct good" { first, second = "b" });
        c_constants!(check, libc::EAGAIN);
        check.value("-1", -1).value("~0ULL", u64::MAX.into());
        assert_eq!(check.run().unwrap(), 8);

        c_struct!(check, Pair = "struct bad" { first, second = "b" });
        let report = check.run().unwrap_err().0;
        assert_eq!(report.lines().count(), 3, "{report}");
        assert!(report.contains("offsetof(struct bad, b) is 2 in C, 4 in Rust"));

        let report = check.value("UNDECLARED", 0).run().unwrap_err().0;
        assert!(report.contains("UNDECLARED"));
    }
}
