//! Runs a function of this program in a process of its own, and talks to it in lines.

use std::fmt::Display;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::str::FromStr;
use std::time::Duration;
use std::{env, thread};

use tagwire::Address;
use tagwire_os_posix::errno::{check, retry};

/// How long a director waits for any one line.
const DEADLINE: Duration = Duration::from_secs(120);
const ROLE: &str = "FAULTS_ROLE";

/// What a process does.
pub type Role = fn();

/// Roles run in place of `main`, so they have one thread and, as in a C program, a deadly SIGPIPE.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = play_role;

extern "C" fn play_role() {
    let Ok(offset) = env::var(ROLE) else { return };
    let address = (play_role as *const ()).wrapping_byte_offset(offset.parse().unwrap());
    // SAFETY: the director is this same program, and measured the offset of a `Role`.
    let role = unsafe { std::mem::transmute::<*const (), Role>(address) };
    for inherited in 3..256 {
        // SAFETY: nothing in this process owns a descriptor yet.
        unsafe { libc::close(inherited) };
    }
    std::process::exit(std::panic::catch_unwind(role).map_or(101, |()| 0));
}

/// How to start processes.
#[derive(Clone)]
pub struct Launch {
    variables: Vec<(String, String)>,
    wrapper: Vec<String>,
}

impl Launch {
    /// With these devices, on loopback.
    pub fn on(devices: &str) -> Self {
        let (variables, wrapper) = Default::default();
        Self { variables, wrapper }
            .set("DEVICES", devices)
            .set("INTERFACES", "lo")
    }

    /// Likewise, for a job in which a rank is killed. Omni-Path tells no one of a death, so there
    /// it shows only as silence.
    pub fn with_deaths_on(device: &str) -> Self {
        let silence = if device == "hfi1-model" { "4s" } else { "" };
        Self::on(device).set("SILENCE_TIMEOUT", silence)
    }

    /// Chooses the setting `TAGWIRE_<name>`.
    pub fn set(self, name: &str, value: impl Display) -> Self {
        self.with(&format!("TAGWIRE_{name}"), value)
    }

    /// Gives the role a [`parameter`].
    pub fn with(mut self, name: &str, value: impl Display) -> Self {
        self.variables.push((name.into(), value.to_string()));
        self
    }

    /// Runs it as the last argument of this command.
    pub fn under(mut self, command: &[&str]) -> Self {
        self.wrapper.extend(command.iter().map(|&word| word.into()));
        self
    }

    /// Starts one.
    pub fn start(&self, role: Role) -> Process {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(DEADLINE)).unwrap();
        let theirs = || OwnedFd::from(theirs.try_clone().unwrap());
        let offset = role as *const () as isize - play_role as *const () as isize;
        let wrapper = self.wrapper.iter().map(Into::into);
        let mut words = wrapper.chain([env::current_exe().unwrap()]);
        let mut command = Command::new(words.next().unwrap());
        command
            .args(words)
            .env_clear()
            .envs(env::var_os("PATH").map(|path| ("PATH", path)))
            .envs(self.variables.clone())
            .env(ROLE, offset.to_string())
            .stdin(theirs())
            .stdout(theirs())
            .stderr(theirs());
        // SAFETY: the closure makes one system call, which takes no pointer.
        unsafe {
            command.pre_exec(|| {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                Ok(())
            })
        };
        Process {
            child: command.spawn().expect("the process starts"),
            lines: BufReader::new(ours),
        }
    }

    /// Starts roles that [join](super::rank::Rank::join), and introduces them to each other.
    pub fn job<const N: usize>(&self, roles: [Role; N]) -> [Process; N] {
        let mut ranks = roles.map(|role| self.start(role));
        introduce(&mut ranks);
        ranks
    }
}

/// Gives each process the address of every one.
pub fn introduce(ranks: &mut [Process]) {
    let address = |rank: &mut Process| rank.hear::<Address>().to_string();
    let addresses = ranks.iter_mut().map(address).collect::<Vec<_>>().join(" ");
    ranks.iter_mut().for_each(|rank| rank.tell(&addresses));
}

/// Lets ranks go that wait in [`leave`](super::rank::Rank::leave), once all do.
pub fn dismiss(ranks: impl IntoIterator<Item = Process>) {
    let mut ranks: Vec<_> = ranks.into_iter().collect();
    ranks.iter_mut().for_each(|rank| rank.expect("done"));
    ranks.iter_mut().for_each(|rank| rank.tell("go"));
    ranks.into_iter().for_each(Process::finish);
}

/// A running role. All that it prints comes to the director. Dropping it kills it.
pub struct Process {
    child: Child,
    lines: BufReader<UnixStream>,
}

impl Process {
    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends a line, for [`listen`].
    pub fn tell(&mut self, line: impl Display) {
        // If it is gone, what it said last tells why.
        let _ = (self.lines.get_mut()).write_all(format!("{line}\n").as_bytes());
    }

    /// The next line, as a `T`.
    #[track_caller]
    pub fn hear<T: FromStr>(&mut self) -> T {
        let line = self.hear_line();
        match line.parse() {
            Ok(value) => value,
            Err(_) => self.fail(format_args!("said {line:?}")),
        }
    }

    /// Waits for this line.
    #[track_caller]
    pub fn expect(&mut self, expected: &str) {
        let line = self.hear_line();
        if line != expected {
            self.fail(format_args!("said {line:?} in place of {expected:?}"));
        }
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: libc::c_int) {
        // SAFETY: it takes no pointer, and the id is ours until we have waited for it.
        assert_eq!(unsafe { libc::kill(self.id() as i32, signal) }, 0);
    }

    /// Kills it, which must be the first thing to go wrong with it.
    #[track_caller]
    pub fn kill(self) {
        self.signal(libc::SIGKILL);
        self.await_kill();
    }

    /// Waits for it to end by SIGKILL.
    #[track_caller]
    pub fn await_kill(self) {
        let (status, words) = self.end();
        let killed = status.signal() == Some(libc::SIGKILL);
        assert!(killed && !words.contains("panicked"), "{status}: {words}");
    }

    /// Waits for it to succeed without another word.
    #[track_caller]
    pub fn finish(self) {
        let (status, words) = self.end();
        assert!(status.success() && words.is_empty(), "{status}: {words}");
    }

    /// Waits for its end, and gives what else it said.
    #[track_caller]
    pub fn end(mut self) -> (ExitStatus, String) {
        let mut words = String::new();
        match self.lines.read_to_string(&mut words) {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                self.fail(format_args!("did not end, after {words:?}"))
            }
            _ => {
                let lines = words.split_inclusive('\n');
                let words = lines.filter(|line| !is_loss_report(line)).collect();
                (self.child.wait().unwrap(), words)
            }
        }
    }

    #[track_caller]
    fn hear_line(&mut self) -> String {
        let mut line = String::new();
        match self.lines.read_line(&mut line) {
            Ok(_) if is_loss_report(&line) => self.hear_line(),
            // A panic's message starts with an empty line.
            Ok(2..) => line.trim_end().into(),
            Ok(_) => self.fail("ended"),
            Err(cause) => self.fail(format_args!("was silent for {DEADLINE:?}: {cause}")),
        }
    }

    #[track_caller]
    fn fail(&mut self, what: impl Display) -> ! {
        thread::sleep(Duration::from_millis(200));
        let (_, status) = (self.child.kill(), self.child.wait());
        let mut rest = String::new();
        let _ = self.lines.read_to_string(&mut rest);
        panic!("process {} {what} ({status:?})\n{rest}", self.id());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
        if thread::panicking() {
            let mut rest = String::new();
            let _ = self.lines.read_to_string(&mut rest);
            if !rest.is_empty() {
                eprintln!("process {} also said: {rest}", self.id());
            }
        }
    }
}

/// Whether the library is telling of sends to a peer that died. Whether any were still on their
/// way is a matter of timing, and the role hears of the death through its own operations.
fn is_loss_report(line: &str) -> bool {
    line.starts_with("tagwire: [") && line.contains("] sends to Address(")
}

/// In a role: what [`Launch::with`] gave it.
pub fn parameter<T: FromStr>(name: &str) -> T {
    env::var(name).unwrap().parse().ok().unwrap()
}

/// In a role: waits for the director's next line, without making progress.
pub fn listen() -> String {
    // Reading ahead would hide the next line from a wait on the descriptor.
    let mut line = Vec::new();
    let mut byte = 0u8;
    // SAFETY: `byte` is writable.
    while retry(|| check(unsafe { libc::read(0, (&raw mut byte).cast(), 1) })).unwrap() == 1 {
        match byte {
            b'\n' => return String::from_utf8(line).unwrap(),
            _ => line.push(byte),
        }
    }
    panic!("the director has gone");
}

/// In a role: whether [`listen`] would return at once.
pub fn has_line() -> bool {
    tagwire_os_posix::wait::readable([0], Some(Duration::ZERO)).unwrap()[0]
}

/// `full`, or `short` when a suite is run with `SHORT=1`.
pub fn amount<T>(full: T, short: T) -> T {
    match env::var_os("SHORT") {
        Some(value) if !value.is_empty() => short,
        _ => full,
    }
}
