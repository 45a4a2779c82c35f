//! The library leaves the process as it found it.

use std::collections::BTreeMap;
use std::{env, fs, thread};

use tagwire::{Address, Endpoint, JobKey, Options};

use crate::heap;
use crate::pattern;
use crate::process::{Launch, amount, listen, parameter};
use crate::rank::{LENGTHS, check, is_modelled};
use crate::system::{descriptors, shared_mappings, status};

on_every_device!(
    opening_and_closing_leaves_nothing,
    #[ignore = "long"]
    a_thousand_cycles_leave_nothing,
    two_users_in_one_process_do_not_meet,
);

on_the_models!(opening_and_closing_leaves_nothing);

/// What is the program's alone to change, even while an endpoint is open.
fn surroundings() -> Vec<String> {
    let status = fs::read_to_string("/proc/thread-self/status").unwrap();
    let names = ["SigBlk", "SigIgn", "SigCgt", "Cpus_allowed", "Umask"];
    let is_wanted = |line: &&str| names.iter().any(|name| line.starts_with(name));
    let variables = env::vars().map(|(name, value)| format!("{name}={value}"));
    let limits = fs::read_to_string("/proc/self/limits").unwrap();
    let lines = status.lines().filter(is_wanted).map(Into::into);
    lines.chain(variables).chain([limits]).collect()
}

#[derive(Debug, PartialEq)]
struct Holdings {
    descriptors: BTreeMap<i32, String>,
    shared_mappings: Vec<String>,
    threads: usize,
}

fn holdings() -> Holdings {
    Holdings {
        descriptors: descriptors(),
        shared_mappings: shared_mappings(),
        threads: status("Threads"),
    }
}

/// The kernel counts a joined thread for a moment longer.
fn await_joined_threads() {
    while status("Threads") > 1 {
        thread::yield_now();
    }
}

/// Sends every message back, and outlives its clients.
fn echo() {
    let mut endpoint = Options::new().open().unwrap();
    println!("{}", endpoint.address());
    let mut buffer = vec![0u8; LENGTHS[2]];
    loop {
        let status = endpoint.recv(None, 1, &mut buffer[..]).unwrap();
        // The client may have its answer and be gone before we hear so.
        let _ = endpoint.send(status.source, 1, &buffer[..status.len as usize]);
    }
}

fn call(endpoint: &mut Endpoint, server: &Address, seed: u64) {
    let server = endpoint.add_peer(server).unwrap();
    for len in LENGTHS {
        let mut answer = vec![0u8; len];
        endpoint.send(server, 1, &pattern(len, seed)[..]).unwrap();
        endpoint.recv(server, 1, &mut answer[..]).unwrap();
        check(&answer, seed);
    }
}

/// Ends the endpoint in each way in turn, with a receive pending and a window allocated.
fn cycle(options: &Options, server: &Address, number: u64) {
    let mut endpoint = options.open().unwrap();
    let _window = endpoint.allocate(1 << 16, &Default::default()).unwrap();
    let _pending = endpoint.irecv(None, 2, vec![0u8; 100]).unwrap();
    call(&mut endpoint, server, number);
    match number % 3 {
        0 => endpoint.close().unwrap(),
        1 => endpoint.abort(),
        _ => drop(endpoint),
    }
}

fn cycles_leave_nothing(device: &str, cycles: u64) {
    let client = || {
        let (server, options) = (listen().parse().unwrap(), Options::new());
        // The C library installs a handler of its own with the first thread, which a model starts.
        thread::spawn(|| ()).join().unwrap();
        await_joined_threads();
        let before = (surroundings(), holdings());
        let heap_before = heap::live();
        {
            let mut endpoint = options.open().unwrap();
            call(&mut endpoint, &server, 0);
            assert_eq!(surroundings(), before.0);
            assert_eq!(status("Threads"), 1 + usize::from(is_modelled(&endpoint)));
            for descriptor in descriptors().into_keys().skip(3) {
                // SAFETY: it takes no pointer.
                let flags = unsafe { libc::fcntl(descriptor, libc::F_GETFD) };
                assert_eq!(flags, libc::FD_CLOEXEC, "{descriptor} outlives an exec");
            }
        }
        let mapped_before = status("VmSize");
        (0..parameter("CYCLES")).for_each(|number| cycle(&options, &server, number));
        await_joined_threads();
        assert_eq!(heap::live(), heap_before);
        assert_eq!((surroundings(), holdings()), before);
        // The allocator keeps what one cycle has freed.
        assert!(status("VmSize") < mapped_before + (8 << 10));
    };
    let launch = Launch::on(device).with("CYCLES", cycles);
    let (mut server, mut client) = (launch.start(echo), launch.start(client));
    client.tell(server.hear::<Address>());
    client.finish();
    server.kill();
}

fn opening_and_closing_leaves_nothing(device: &str) {
    cycles_leave_nothing(device, 12);
}

fn a_thousand_cycles_leave_nothing(device: &str) {
    cycles_leave_nothing(device, amount(1000, 200));
}

/// Each has its own job key and settings. One keeps its endpoint while the other's come and go.
fn two_users_in_one_process_do_not_meet(device: &str) {
    let client = || {
        let (server, before) = (listen().parse().unwrap(), holdings());
        let [steady, fleeting] = [1, 2].map(|key| Options::new().job_key(JobKey([key; 16])));
        let fleeting = fleeting.set("EAGER_LIMIT", 0);
        let mut endpoint = steady.open().unwrap();
        let stray = endpoint.irecv(None, 2, vec![0u8; 100]).unwrap();
        let other = thread::spawn(move || (0..12).for_each(|at| cycle(&fleeting, &server, at)));
        while !other.is_finished() {
            call(&mut endpoint, &server, 100);
        }
        other.join().unwrap();
        call(&mut endpoint, &server, 101);
        assert!(endpoint.cancel(&stray));
        endpoint.close().unwrap();
        await_joined_threads();
        assert_eq!(holdings(), before);
    };
    let launch = Launch::on(device);
    let (mut server, mut client) = (launch.start(echo), launch.start(client));
    client.tell(server.hear::<Address>());
    client.finish();
    server.kill();
}
