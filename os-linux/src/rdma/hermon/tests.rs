//! The driver against a stand-in for `mlx4_ib`, which works out for itself where the rings are.

use std::io;
use std::os::fd::IntoRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

use tagwire_core::ErrorKind;
use tagwire_core::settings::Settings;
use tagwire_devices::mellanox::Mellanox;
use tagwire_devices::rdma::alarm::IBV_EVENT_DEVICE_FATAL;
use tagwire_devices::rdma::path::Fabric;
use tagwire_devices::rdma::{Adapter, Completions, Outcome, Piece, Work};
use zerocopy::{FromBytes, Immutable};

use super::*;

const PAIR: u32 = 0x48;
const QUEUE: u32 = 0x83;

#[derive(Default)]
struct State {
    version: u64,
    /// How many calls succeed before one fails.
    fails_after: Option<usize>,
    /// Queues and pairs that have not been destroyed.
    objects: usize,
    /// The addresses of the mappings, in their order.
    pages: Vec<u64>,
    queue: mlx4_ib_create_cq,
    pair: mlx4_ib_create_qp,
    /// Our ends of the descriptors that were handed out.
    descriptors: Vec<UnixStream>,
}

impl State {
    fn step(&mut self) -> io::Result<()> {
        let fails = self.fails_after == Some(0);
        self.fails_after = self.fails_after.and_then(|left| left.checked_sub(1));
        if fails {
            Err(io::Error::from_raw_os_error(libc::ENOMEM))
        } else {
            Ok(())
        }
    }

    fn descriptor(&mut self) -> u32 {
        let (ours, theirs) = UnixStream::pair().unwrap();
        self.descriptors.push(ours);
        theirs.into_raw_fd() as u32
    }
}

#[derive(Clone)]
struct StandIn(Arc<Mutex<State>>);

fn bytes(value: impl IntoBytes + Immutable) -> Vec<u8> {
    value.as_bytes().to_vec()
}

impl Node for StandIn {
    unsafe fn submit(&self, command: &[u8]) -> io::Result<()> {
        let mut state = self.0.lock().unwrap();
        let (header, body) = ib_uverbs_cmd_hdr::read_from_prefix(command).unwrap();
        assert_eq!(usize::from(header.in_words) * 4, command.len());
        let destroys = [IB_USER_VERBS_CMD_DESTROY_QP, IB_USER_VERBS_CMD_DESTROY_CQ];
        if destroys.contains(&header.command) {
            state.objects -= 1;
            return Ok(());
        }
        state.step()?;
        let response = match header.command {
            IB_USER_VERBS_CMD_GET_CONTEXT if state.version == 3 => {
                bytes([state.descriptor(), 1, 0, 512])
            }
            IB_USER_VERBS_CMD_GET_CONTEXT => bytes([state.descriptor(), 1, 1, 0, 512, 64]),
            IB_USER_VERBS_CMD_QUERY_DEVICE => bytes([1u32 << 22; 44]),
            IB_USER_VERBS_CMD_QUERY_PORT => bytes([0u32, 1 << 30, 0, 0, 0, 0, 0, 4, 0, 0]),
            IB_USER_VERBS_CMD_ALLOC_PD => bytes([0u32; 3]),
            IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL => bytes(state.descriptor()),
            IB_USER_VERBS_CMD_CREATE_CQ => {
                (state.queue, state.objects) = (
                    FromBytes::read_from_bytes(&body[32..]).unwrap(),
                    state.objects + 1,
                );
                bytes([0, 0, QUEUE, 0])
            }
            IB_USER_VERBS_CMD_CREATE_QP => {
                (state.pair, state.objects) = (
                    FromBytes::read_from_bytes(&body[56..]).unwrap(),
                    state.objects + 1,
                );
                bytes([1, PAIR, 0, 0, 0, 0, 0, 0])
            }
            IB_USER_VERBS_CMD_MODIFY_QP => return Ok(()),
            other => panic!("command {other}"),
        };
        assert_eq!(usize::from(header.out_words) * 4, response.len());
        // SAFETY: the request starts with the address of that many bytes.
        unsafe {
            at(u64::read_from_prefix(body).unwrap().0).copy_from(response.as_ptr(), response.len())
        };
        Ok(())
    }

    fn map(&self, offset: u64, len: usize) -> io::Result<MmapRaw> {
        let mut state = self.0.lock().unwrap();
        assert_eq!(offset, (state.pages.len() * len) as u64);
        state.step()?;
        let mapping = MmapRaw::from(MmapMut::map_anon(len)?);
        state
            .pages
            .push(mapping.as_ptr().expose_provenance() as u64);
        Ok(mapping)
    }
}

fn at(address: u64) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(address as usize)
}

fn word(address: u64) -> u32 {
    // SAFETY: the tests read only rings and pages that the driver still holds.
    u32::from_be(unsafe { at(address).cast::<u32>().read_volatile() })
}

fn open(kernel: &StandIn) -> Result<Mellanox<Hermon<StandIn>>> {
    let port = Port {
        fabric: Fabric::InfiniBand,
        number: 1,
        lid: 0,
        gid: [0; 16],
        gid_index: 0,
        pkey_index: 0,
        always_global: false,
        mtu: 0,
        reads: 0,
    };
    let driver_version = kernel.0.lock().unwrap().version;
    let choice = Choice {
        card: "mlx4_0".into(),
        node: "".into(),
        driver_version,
        port,
    };
    let tuning = Tuning::new(&Settings::default())?;
    Mellanox::new(
        Hermon::open(kernel.clone(), &choice, &tuning, true)?,
        &tuning,
    )
}

fn stand_in(version: u64, fails_after: Option<usize>) -> StandIn {
    StandIn(Arc::new(Mutex::new(State {
        version,
        fails_after,
        ..State::default()
    })))
}

#[test]
fn the_driver_writes_where_the_kernel_told_the_card_to_look() {
    for (version, completion_stride) in [(3, 32), (4, 64)] {
        let kernel = stand_in(version, None);
        let mut driver = open(&kernel).unwrap();
        let (mut pair, _) = driver.create_pair(32).unwrap();
        let (address, len, key) = (0, 9, 0x77);
        // SAFETY: no card acts on them.
        unsafe {
            driver.post_receive(&mut pair, Piece { address, len, key });
            driver.post(
                &mut pair,
                Work::Inline {
                    immediate: 0,
                    parts: [b"abcd", &[]],
                },
                false,
            );
            driver.announce(&mut pair);
            driver.post(&mut pair, Work::Probe, true);
            driver.announce(&mut pair);
        }
        driver.arm();

        let state = kernel.0.lock().unwrap();
        let (rings, queue) = (state.pair, state.queue);
        let receives = rings.buf_addr + (1 << (rings.log_sq_bb_count + rings.log_sq_stride));
        assert_eq!(
            [word(receives), word(receives + 4), word(rings.db_addr)],
            [len, key, 1]
        );
        let (doorbells, blueflame) = (state.pages[0], state.pages[1]);
        assert_eq!(
            [rings.buf_addr, blueflame].map(|it| word(it + 20).to_be_bytes()),
            [*b"abcd"; 2]
        );
        assert_eq!(word(doorbells + 0x14), PAIR << 8);
        assert_eq!(
            [word(queue.db_addr + 4), word(doorbells + 0x20)],
            [0x1200_0000, 0x1200_0000 | QUEUE]
        );
        drop(state);

        let sent = [PAIR, 0, 0, 0, 0, 0, 0, 0x48].map(u32::to_be);
        // SAFETY: this is the first slot of the completion queue.
        unsafe {
            at(queue.buf_addr + completion_stride - 32)
                .cast::<[u32; 8]>()
                .write(sent)
        };
        let mut completions = Completions::new();
        driver.poll(&mut completions);
        let found: Vec<_> = completions.iter().map(|it| (it.pair, it.outcome)).collect();
        assert_eq!(
            (found, word(queue.db_addr)),
            (vec![(PAIR, Outcome::Sent)], 1)
        );
    }
}

#[test]
fn a_fatal_event_is_remembered_and_others_are_not() {
    const PORT_ERROR: u32 = 10;
    let kernel = stand_in(4, None);
    let mut driver = open(&kernel).unwrap();
    let raise = |event_type: u32| {
        let mut events = &kernel.0.lock().unwrap().descriptors[0];
        io::Write::write_all(&mut events, &bytes([0, 0, event_type, 0])).unwrap();
    };
    raise(PORT_ERROR);
    assert!(driver.failure().is_none());
    raise(PORT_ERROR);
    raise(IBV_EVENT_DEVICE_FATAL);
    for _ in 0..2 {
        let error = driver.failure().unwrap().to_string();
        assert!(error.starts_with("the RDMA card has failed"), "{error}");
    }
}

#[test]
fn each_call_may_fail_and_leave_nothing_behind() {
    let mut errors = Vec::new();
    for successes in 0..10 {
        let kernel = stand_in(4, Some(successes));
        let result = open(&kernel).and_then(|mut driver| driver.create_pair(32).map(drop));
        errors.push(result.err().map(|error| error.to_string()));
        let state = kernel.0.lock().unwrap();
        assert_eq!((state.objects, state.fails_after), (0, None));
        for mut ours in &state.descriptors {
            // Another test's child may hold a copy until it has started its program.
            ours.set_read_timeout(Some(std::time::Duration::from_secs(10)))
                .unwrap();
            assert_eq!(
                io::Read::read(&mut ours, &mut [0]).unwrap(),
                0,
                "it is closed"
            );
        }
    }
    // Only the mapping of the BlueFlame page can be done without.
    assert_eq!(errors.iter().filter(|error| error.is_none()).count(), 1);
    assert!(errors[6].is_none() && errors[7].as_ref().unwrap().contains("ulimit -l"));
    assert_eq!(
        open(&stand_in(5, None)).err().unwrap().kind(),
        ErrorKind::Unsupported
    );
}
