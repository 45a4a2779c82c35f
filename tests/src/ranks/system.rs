//! What a role asks of the kernel about itself, and the restrictions that it puts on itself.

use std::collections::BTreeMap;
use std::fs;
use std::mem::zeroed;
use std::path::PathBuf;
use std::time::Duration;

use tagwire_os_linux::affinity;
use tagwire_os_posix::errno::check;

/// The CPU time that this thread has used. A role has no other, unless it is a modelled card.
pub fn cpu_time() -> Duration {
    // SAFETY: all zeros is a time, and it is writable.
    let time = unsafe {
        let mut time: libc::timespec = zeroed();
        libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time);
        time
    };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// How often this thread has gone to sleep.
pub fn sleeps() -> u64 {
    // SAFETY: all zeros is a record of usage, and it is writable.
    let usage = unsafe {
        let mut usage: libc::rusage = zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage
    };
    usage.ru_nvcsw as u64
}

/// Keeps this process on the first two CPUs that it may use.
pub fn use_two_cpus() {
    let allowed = affinity::allowed_cpus().unwrap();
    affinity::pin_this_thread(&allowed[..allowed.len().min(2)]).unwrap();
}

/// The number that `/proc/self/status` gives for `name`. Sizes are in KiB.
pub fn status(name: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let value = |line: &str| {
        let rest = line.strip_prefix(name)?.strip_prefix(':')?;
        rest.split_whitespace().next()?.parse().ok()
    };
    status.lines().find_map(value).unwrap()
}

/// What each open descriptor of this process leads to, by number.
pub fn descriptors() -> BTreeMap<i32, String> {
    let entries = fs::read_dir("/proc/self/fd").unwrap();
    let paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    // The one that did the listing is closed by now.
    let describe = |path: &PathBuf| {
        let target = fs::read_link(path).ok()?.display().to_string();
        Some((path.file_name()?.to_str()?.parse().ok()?, target))
    };
    paths.iter().filter_map(describe).collect()
}

/// The lines of `/proc/self/maps` that describe shared memory.
pub fn shared_mappings() -> Vec<String> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let is_shared = |line: &&str| line.split(' ').nth(1).unwrap().ends_with('s');
    maps.lines().filter(is_shared).map(Into::into).collect()
}

/// Has the kernel send this process `signal` after `delay`, and then at that interval.
pub fn signal_every(delay: Duration, signal: i32) {
    // SAFETY: all zeros is valid for each structure, and each call gets whole ones.
    unsafe {
        let (mut event, mut times): (libc::sigevent, libc::itimerspec) = (zeroed(), zeroed());
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, signal);
        times.it_value.tv_sec = delay.as_secs() as _;
        times.it_value.tv_nsec = delay.subsec_nanos() as _;
        times.it_interval = times.it_value;
        let (mut timer, clock) = (zeroed(), libc::CLOCK_MONOTONIC);
        check(libc::timer_create(clock, &mut event, &mut timer)).unwrap();
        check(libc::timer_settime(timer, 0, &times, std::ptr::null_mut())).unwrap();
    }
}

/// Has these system calls fail with `errno` from now on, as a container's profile would.
pub fn deny(calls: &[libc::c_long], errno: i32) {
    let refusal = libc::SECCOMP_RET_ERRNO | errno as u32;
    filter(calls, refusal, libc::SECCOMP_RET_ALLOW);
}

/// Has the kernel kill this process with SIGSYS for any system call but its exit.
pub fn forbid_system_calls() {
    limit(libc::RLIMIT_CORE as _, 0);
    let death = libc::SECCOMP_RET_KILL_PROCESS;
    filter(&[libc::SYS_exit_group], libc::SECCOMP_RET_ALLOW, death);
}

fn filter(calls: &[libc::c_long], for_them: u32, for_others: u32) {
    let step = |code: u32, k, jf| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut steps = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for call in calls {
        steps.push(step(libc::BPF_JMP | libc::BPF_JEQ, *call as u32, 1));
        steps.push(step(libc::BPF_RET, for_them, 0));
    }
    steps.push(step(libc::BPF_RET, for_others, 0));
    // Freeing it might take a system call.
    let steps = steps.leak();
    let program = libc::sock_fprog {
        len: steps.len() as u16,
        filter: steps.as_mut_ptr(),
    };
    // SAFETY: the program outlives the call.
    unsafe {
        check(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)).unwrap();
        let mode = libc::SECCOMP_MODE_FILTER;
        check(libc::prctl(libc::PR_SET_SECCOMP, mode, &program)).unwrap();
    }
}

/// Sets a soft limit of this process, to at most the hard one.
pub fn limit(resource: i32, value: u64) {
    // SAFETY: all zeros is a limit, and each call gets a whole one.
    unsafe {
        let mut limit: libc::rlimit = zeroed();
        check(libc::getrlimit(resource as _, &mut limit)).unwrap();
        limit.rlim_cur = limit.rlim_max.min(value);
        check(libc::setrlimit(resource as _, &limit)).unwrap();
    }
}

/// Gives up root's exemptions from limits and from the checks on other processes' memory.
pub fn drop_capabilities() {
    const VERSION_3: u32 = 0x2008_0522;
    let (header, none) = ([VERSION_3, 0], [0u32; 6]);
    // SAFETY: the two arrays have the layouts that this version asks for.
    check(unsafe { libc::syscall(libc::SYS_capset, &header, &none) }).unwrap();
}
