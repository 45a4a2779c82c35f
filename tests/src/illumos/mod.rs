//! A stand-in for the illumos kernel, with a card model behind it.
//!
//! It reads requests by the byte offsets of illumos's headers on amd64, and shares no structure
//! with the shim. It panics where it is misused, can fail any one call, and knows what is held.

mod daplt;
mod nexus;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io;
use std::net::IpAddr;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tagwire_core::Result;
use tagwire_core::memory::Span;
use tagwire_core::mmio::{Dma, Region, Scratch};
use tagwire_core::rings::{Bus, Generation, Page};
use tagwire_devices::mellanox::Kernel as _;
use tagwire_devices::mellanox::model::{Card, Chassis, Design, Model, ModelBus};
use tagwire_os_illumos::{Calls, Doorbells, Links, Partition, Process};
use tagwire_os_linux::Linux;
use tagwire_os_linux::rdma::Socketed;
use tagwire_os_posix::errno::explain;
use tagwire_os_posix::platform::System;
use tagwire_os_posix::shm::{Credentials, Sharing};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The name of the host.
pub const HOST: &str = "node7";
/// The name of its partition link.
pub const LINK: &str = "p8001.ibp0";
/// The prefix of its subnet.
pub const PREFIX: u64 = 0xfe80_0000_0000_0012;
const CARD_PATH: &str = "/pci@0,0/pci15b3,22@0";
const PAGE: usize = 4096;

/// What the host is like. A test may change it at any time.
pub struct Machine {
    /// The name of the card's driver.
    pub driver: &'static str,
    /// The partition links. Every other name is that of another kind of link.
    pub partitions: Vec<(&'static str, Partition)>,
    /// The addresses of every partition link.
    pub addresses: Vec<IpAddr>,
    /// The text of `/etc/dapl/ibhosts`.
    pub ibhosts: Option<String>,
    /// The GUID of port 1, the only one that is active.
    pub port_guid: u64,
    /// Whether the card has a BlueFlame page.
    pub blueflame: bool,
    /// The revision of the driver's descriptions of queues.
    pub revision: u32,
    /// The caller.
    pub process: Process,
    /// Whether peers leave disconnections unanswered.
    pub silent_peers: bool,
    /// Whether the subnet manager is yet to answer, so that a call waits in the kernel.
    pub slow_paths: bool,
    /// Whether all doorbell records are said to lie in one page. The card then misses most.
    pub one_record_page: bool,
}

/// How a call fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// With this `errno`.
    Errno(i32),
    /// With this InfiniBand status if it is a request to `daplt`, and else with `EIO`.
    Status(i32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Node {
    Nexus,
    Card,
    /// With the resource number of its adapter, once it has one.
    Daplt(u32, bool),
    Socket {
        ipv6: bool,
    },
}

/// The state of the kernel.
pub struct Kernel {
    /// What the host is like.
    pub machine: Machine,
    /// How often each call that could fail was made, by its name.
    pub calls: BTreeMap<String, usize>,
    /// The name of a call that is to fail, after how many like it, and how. Failing clears it.
    pub fault: Option<(String, usize, Fault)>,
    /// The partition key and IP address of the last adapter.
    pub last_adapter: Option<(u32, [u8; 16])>,
    /// What was left for the closing of a `daplt` descriptor to free.
    pub abandoned: Vec<&'static str>,
    chassis: Socketed,
    model: Model<Socketed>,
    files: BTreeMap<RawFd, Node>,
    link_handles: usize,
    /// The offset and memory of each mapping.
    mappings: Vec<(u64, Region<Dma>)>,
    /// What may be mapped at each offset, and whether only once.
    offers: HashMap<u64, (Region<Dma>, bool)>,
    objects: BTreeMap<u64, (u32, daplt::Object)>,
    events: VecDeque<daplt::Event>,
    last_number: u64,
}

/// The [`Calls`] of a host with one card.
#[derive(Clone)]
pub struct StandIn(Arc<Mutex<Kernel>>);

impl StandIn {
    /// A healthy host whose card has `driver`.
    pub fn new(driver: &'static str) -> Self {
        let mut random = 0u64;
        Linux::fill_random(random.as_mut_bytes()).unwrap();
        let (card, port_guid) = (random & !0xf, random & !0xf | 1);
        let generation = match driver {
            "tavor" => Generation::Tavor,
            "arbel" => Generation::Arbel,
            _ => Generation::Hermon,
        };
        let design = Design {
            completion_stride: 32,
            ..Design::of(generation)
        };
        let chassis = Socketed::new(design, port_guid).unwrap();
        let machine = Machine {
            driver,
            partitions: vec![(
                LINK,
                Partition {
                    card,
                    port: 1,
                    key: 0x8001,
                },
            )],
            addresses: vec![[192, 0, 2, 7].into()],
            ibhosts: None,
            port_guid,
            blueflame: true,
            revision: 2,
            process: Process {
                id: 4711,
                page_size: PAGE,
                is_narrow: false,
            },
            silent_peers: false,
            slow_paths: false,
            one_record_page: false,
        };
        Self(Arc::new(Mutex::new(Kernel {
            machine,
            calls: BTreeMap::new(),
            fault: None,
            last_adapter: None,
            abandoned: Vec::new(),
            model: Model::new(chassis.clone()).unwrap(),
            chassis,
            files: BTreeMap::new(),
            link_handles: 0,
            mappings: Vec::new(),
            offers: HashMap::new(),
            objects: BTreeMap::new(),
            events: VecDeque::new(),
            last_number: 0,
        })))
    }

    /// The kernel, which takes no call while this is held.
    pub fn kernel(&self) -> MutexGuard<'_, Kernel> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Begins the call `name`.
    fn enter(&self, name: impl Into<String>) -> io::Result<MutexGuard<'_, Kernel>> {
        let mut kernel = self.kernel();
        match kernel.record(name.into()) {
            Some(Fault::Errno(code)) => Err(errno(code)),
            Some(Fault::Status(_)) => Err(errno(libc::EIO)),
            None => Ok(kernel),
        }
    }
}

impl Kernel {
    /// Everything that the process holds, in words.
    pub fn held(&self) -> Vec<String> {
        let files = self
            .files
            .iter()
            .map(|(number, node)| format!("descriptor {number}: {node:?}"));
        let mappings = self
            .mappings
            .iter()
            .map(|(offset, _)| format!("mapping at {offset:#x}"));
        let objects = self.objects.values().map(|(_, it)| it.name().into());
        let handles = (0..self.link_handles).map(|_| "libdladm handle".into());
        files
            .chain(mappings)
            .chain(objects)
            .chain(handles)
            .collect()
    }

    /// The open descriptors, in order.
    pub fn descriptors(&self) -> Vec<RawFd> {
        self.files.keys().copied().collect()
    }

    /// Looks at the card model.
    pub fn card<T>(&self, look: impl FnOnce(&mut Card) -> T) -> T {
        self.chassis.with(look)
    }

    fn record(&mut self, name: String) -> Option<Fault> {
        let earlier = self.calls.get(&name).copied().unwrap_or(0);
        let is_due = |it: &mut (String, usize, Fault)| it.0 == name && it.1 == earlier;
        let fault = self.fault.take_if(is_due).map(|it| it.2);
        self.calls.insert(name, earlier + 1);
        fault
    }

    fn install(&mut self, node: Node, least: RawFd) -> RawFd {
        let number = (least..).find(|it| !self.files.contains_key(it)).unwrap();
        self.files.insert(number, node);
        number
    }

    fn new_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    fn doorbell_page(&self, offset: u64) -> io::Result<Region<Dma>> {
        let page = offset / PAGE as u64;
        match (page >> 8 == self.machine.process.id.into(), page & 0xff) {
            (true, 0x11) => {}
            (true, 0x12) if self.machine.blueflame => assert_eq!(self.machine.driver, "hermon"),
            (true, 0x12) => return Err(errno(libc::EFAULT)),
            _ => return Err(errno(libc::EINVAL)),
        }
        // SAFETY: no one uses this memory, as the bus leads to the model instead.
        Ok(unsafe { Scratch::new(PAGE).unwrap().region() })
    }
}

fn errno(code: i32) -> io::Error {
    io::Error::from_raw_os_error(code)
}

/// The argument of a request. Each access panics if the caller's structure is too short for it.
struct Argument<'a>(&'a mut [u8]);

impl Argument<'_> {
    fn expect_len(&self, len: usize) {
        assert_eq!(self.0.len(), len, "the size of a request");
    }

    fn get<T: FromBytes>(&self, at: usize) -> T {
        T::read_from_prefix(&self.0[at..]).ok().unwrap().0
    }

    fn set<T: IntoBytes + Immutable>(&mut self, at: usize, value: T) {
        value.write_to_prefix(&mut self.0[at..]).ok().unwrap();
    }

    /// Stores `bytes` where the pointer at `at` leads.
    fn copy_out(&self, at: usize, bytes: &[u8]) {
        let place = std::ptr::with_exposed_provenance_mut::<u8>(self.get(at));
        // SAFETY: the caller of `ioctl` vouches for its pointers, and we keep to its capacities.
        unsafe { place.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }
}

// SAFETY: a mapping's memory is kept until `unmap`, and requests write what illumos's do.
unsafe impl Calls for StandIn {
    type Bus = Wired;
    type Links = LinkHandle;

    fn credentials(socket: BorrowedFd<'_>) -> io::Result<Credentials> {
        Linux::credentials(socket)
    }

    fn process(&self) -> Process {
        self.kernel().machine.process
    }

    fn host_name(&self) -> io::Result<String> {
        self.enter("gethostname").map(|_| HOST.into())
    }

    fn interfaces(&self) -> Result<Vec<String>> {
        let kernel = self
            .enter("getifaddrs")
            .map_err(|it| explain("list the interfaces", it))?;
        let partitions = kernel.machine.partitions.iter().map(|it| it.0);
        Ok(["lo0", "net0", "lo0"]
            .into_iter()
            .chain(partitions)
            .map(String::from)
            .collect())
    }

    fn links(&self) -> io::Result<LinkHandle> {
        self.enter("dladm_open")?.link_handles += 1;
        Ok(LinkHandle(self.clone()))
    }

    fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        assert_eq!(path, "/etc/dapl/ibhosts");
        let text = self.enter("read ibhosts")?.machine.ibhosts.clone();
        text.map(String::into_bytes).ok_or(errno(libc::ENOENT))
    }

    fn open(&self, path: &str, writable: bool) -> io::Result<RawFd> {
        let mut kernel = self.enter(format!("open {path}"))?;
        let node = match (path, writable) {
            ("/devices/ib:devctl", false) => Node::Nexus,
            ("/dev/daplt", false) => Node::Daplt(kernel.new_number() as u32, false),
            (_, true) if path == format!("/devices{CARD_PATH}:devctl") => Node::Card,
            _ => return Err(errno(libc::ENOENT)),
        };
        Ok(kernel.install(node, 3))
    }

    fn socket(&self, ipv6: bool) -> io::Result<RawFd> {
        Ok(self.enter("socket")?.install(Node::Socket { ipv6 }, 3))
    }

    fn duplicate(&self, file: RawFd, least: RawFd) -> io::Result<RawFd> {
        let mut kernel = self.enter("fcntl")?;
        let node = kernel.files[&file];
        Ok(kernel.install(node, least))
    }

    unsafe fn close(&self, file: RawFd) {
        let mut kernel = self.kernel();
        let node = kernel.files.remove(&file).expect("the descriptor is open");
        if let Node::Daplt(adapter, true) = node {
            kernel.close_adapter(adapter);
        }
    }

    unsafe fn ioctl(&self, file: RawFd, request: u32, argument: Span) -> io::Result<i32> {
        // SAFETY: the caller's promise.
        let bytes = unsafe { std::slice::from_raw_parts_mut(argument.start, argument.len) };
        while request & 0xffff == daplt::CONNECT && self.kernel().machine.slow_paths {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        let (mut kernel, argument) = (self.kernel(), Argument(bytes));
        let node = kernel.files[&file];
        match (kernel.record(format!("ioctl {request:#x}")), node) {
            (Some(Fault::Errno(code)), _) => Err(errno(code)),
            (Some(Fault::Status(status)), Node::Daplt(..)) => {
                kernel.fail_late(request, argument);
                Ok(status)
            }
            (Some(_), _) => Err(errno(libc::EIO)),
            (None, Node::Daplt(..)) => kernel.daplt(file, request, argument),
            (None, Node::Nexus) => kernel.machine.nexus(request, argument).map(|()| 0),
            (None, Node::Socket { ipv6 }) => {
                kernel.machine.address(ipv6, request, argument).map(|()| 0)
            }
            (None, Node::Card) => panic!("the card takes no request"),
        }
    }

    fn map(&self, file: RawFd, offset: u64, len: usize) -> io::Result<Span> {
        let mut kernel = self.enter(format!("mmap {:#x}", (offset / PAGE as u64) & 0xff))?;
        assert_eq!(kernel.files[&file], Node::Card);
        let memory = match kernel.offers.get(&offset) {
            Some((_, true)) => kernel.offers.remove(&offset).unwrap().0,
            Some((memory, false)) => memory.part(0, memory.size()).unwrap(),
            None => kernel.doorbell_page(offset)?,
        };
        let span = memory.span();
        assert_eq!(len, span.len);
        kernel.mappings.push((offset, memory));
        Ok(span)
    }

    unsafe fn unmap(&self, span: Span) {
        let mappings = &mut self.kernel().mappings;
        let is_it = |it: Span| (it.start, it.len) == (span.start, span.len);
        let place = mappings.iter().position(|(_, it)| is_it(it.span()));
        mappings.swap_remove(place.expect("the span is mapped"));
    }

    fn page(&self, pages: Doorbells) -> Result<Page<Wired>> {
        let buffer_len = pages.blueflame.as_ref().map_or(0, |it| it.1);
        let model = self.kernel().model.page();
        Ok(Page::new(
            Wired {
                model,
                _pages: pages,
            },
            buffer_len,
        ))
    }
}

/// A handle of libdladm.
pub struct LinkHandle(StandIn);

impl Links for LinkHandle {
    fn partition(&self, name: &str) -> io::Result<Option<Partition>> {
        let kernel = self.0.enter("dladm_part_info")?;
        let mut partitions = kernel.machine.partitions.iter();
        Ok(partitions.find(|it| it.0 == name).map(|it| it.1))
    }
}

impl Drop for LinkHandle {
    fn drop(&mut self) {
        self.0.kernel().link_handles -= 1;
    }
}

/// Holds a card's pages, and takes what would be stored in them to the model.
pub struct Wired {
    model: Arc<Page<ModelBus<Socketed>>>,
    _pages: Doorbells,
}

impl Bus for Wired {
    fn barrier(&self) {
        self.model.bus().barrier();
    }

    fn flush(&self) {
        self.model.bus().flush();
    }

    fn ring_word(&self, register: usize, word: u32) {
        self.model.bus().ring_word(register, word);
    }

    fn ring(&self, register: usize, words: [u32; 2]) {
        self.model.bus().ring(register, words);
    }

    fn combine(&self, offset: usize, words: impl ExactSizeIterator<Item = u64>) {
        self.model.bus().combine(offset, words);
    }
}
