//! An endpoint and its operations.

use alloc::boxed::Box;
use core::ffi::{c_char, c_void};
use core::sync::atomic::{AtomicBool, Ordering};

use tagwire_bare::{Engine, Options, Pci};
use tagwire_core::memory::try_box;
use tagwire_core::raw::{Buffers, Post, Queue, Span};
use tagwire_core::{Envelope, Filter, Instant, Peer, Result, error};

use crate::status::{Status, attempt, read_text, report, required, write_text};

/// In place of a peer: any of them.
pub const ANY_PEER: u32 = 0xffff_ffff;
/// Room for the text of the address, with its closing zero.
pub const ADDRESS_SIZE: usize = 256;

/// One party to a job. Only one thread at a time may use it.
pub struct Endpoint {
    engine: Engine,
    queue: Queue,
    // Last, so that the cards are reset before another endpoint can have them.
    _bus: Option<Bus>,
}

/// Where an endpoint's ways out are. What is zero is not used.
#[repr(C)]
pub struct Cards {
    /// The physical address of PCI configuration space (ECAM), to use the ivshmem and virtio-net
    /// cards of bus 0. One endpoint at a time can have them.
    pub pci: u64,
    /// An ivshmem region that the image has found and mapped by itself.
    pub ivshmem: *mut c_void,
    /// Its length.
    pub ivshmem_len: usize,
}

/// The end of a send or a receive, whose buffer is then the caller's again.
#[repr(C)]
pub struct Completion {
    /// What the operation was started with.
    pub context: u64,
    /// The tag of the message.
    pub tag: u64,
    /// The length of the message as sent.
    pub len: u64,
    /// The other side, which is known from here on even if it was never connected to.
    pub peer: u32,
    /// How it ended.
    pub status: Status,
}

/// The right to the PCI bus's cards.
struct Bus;

static BUS_IS_TAKEN: AtomicBool = AtomicBool::new(false);

impl Bus {
    fn take() -> Result<Self> {
        match BUS_IS_TAKEN.swap(true, Ordering::Acquire) {
            true => Err(error!(Invalid, "another endpoint has the PCI cards")),
            false => Ok(Self),
        }
    }
}

impl Drop for Bus {
    fn drop(&mut self) {
        BUS_IS_TAKEN.store(false, Ordering::Release);
    }
}

impl Endpoint {
    fn post(&self, context: u64) -> Post {
        Post {
            context,
            queue: self.queue,
            ..Post::default()
        }
    }
}

fn buffers(start: *const c_void, len: usize) -> Result<Buffers> {
    required((len == 0 || !start.is_null()).then_some(()), "buffer")?;
    let start = start.cast_mut().cast();
    Ok(Span { start, len }.into())
}

/// Opens an endpoint. Of the words in `settings`, those like `TAGWIRE_NAME=VALUE` count.
///
/// # Safety
/// The cards are as described, and nothing else uses them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tagwire_open(
    cards: Option<&Cards>,
    settings: *const c_char,
    endpoint: *mut *mut Endpoint,
) -> Status {
    attempt(|| {
        let place = required(core::ptr::NonNull::new(endpoint), "endpoint")?;
        let cards = required(cards, "cards")?;
        // SAFETY: the caller's promise.
        let mut options = Options::new().command_line(unsafe { read_text(settings, "settings") }?);
        let bus = (cards.pci != 0).then(Bus::take).transpose()?;
        if !cards.ivshmem.is_null() {
            // SAFETY: as above.
            options = unsafe { options.ivshmem(cards.ivshmem.cast(), cards.ivshmem_len) };
        }
        if bus.is_some() {
            // SAFETY: as above.
            options = options.pci(&mut unsafe { Pci::ecam(cards.pci) }?);
        }
        let mut engine = options.open_engine()?;
        let queue = engine.open_queue()?;
        let opened = try_box(Endpoint {
            engine,
            queue,
            _bus: bus,
        })?;
        // SAFETY: it is where the caller wants the result.
        unsafe { place.write(Box::into_raw(opened)) };
        Ok(())
    })
}

/// Writes the text that peers need in order to connect. It holds a secret.
///
/// # Safety
/// `text` has `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tagwire_address(
    endpoint: Option<&Endpoint>,
    text: *mut c_char,
    size: usize,
) -> Status {
    attempt(|| {
        let address = required(endpoint, "endpoint")?.engine.address();
        // SAFETY: the caller's promise.
        let fits = unsafe { write_text(text, size, address) };
        let short = || error!(Invalid, "an address needs up to {ADDRESS_SIZE} bytes");
        fits.then_some(()).ok_or_else(short)
    })
}

/// Connects to the endpoint at `address`, waits for its answer, and gives its number.
///
/// # Safety
/// `address` is a string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tagwire_connect(
    endpoint: Option<&mut Endpoint>,
    address: *const c_char,
    peer: *mut u32,
) -> Status {
    attempt(|| {
        let engine = &mut required(endpoint, "endpoint")?.engine;
        let place = required(core::ptr::NonNull::new(peer), "peer")?;
        // SAFETY: the caller's promise.
        let peer = engine.add_peer(&unsafe { read_text(address, "address") }?.parse()?)?;
        engine.connect(peer)?;
        engine.wait_until(Instant::NEVER, |it| it.is_connected(peer) != Ok(false));
        engine.is_connected(peer)?;
        // SAFETY: it is where the caller wants the result.
        unsafe { place.write(peer.index()) };
        Ok(())
    })
}

/// Starts to send a message. Unless this fails, a completion follows.
///
/// # Safety
/// The buffer stays as it is until then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tagwire_send(
    endpoint: Option<&mut Endpoint>,
    peer: u32,
    tag: u64,
    buffer: *const c_void,
    len: usize,
    context: u64,
) -> Status {
    attempt(|| {
        let (endpoint, buffers) = (required(endpoint, "endpoint")?, buffers(buffer, len)?);
        let (peer, post) = (Peer::from_index(peer), endpoint.post(context));
        // SAFETY: the caller's promise.
        unsafe { (endpoint.engine).send(peer, Envelope::tagged(tag), buffers, post) }.map(drop)
    })
}

/// Starts to receive a message from `peer`, which may be `TAGWIRE_ANY_PEER`, whose tag equals `tag`
/// but for the bits of `ignore`. Unless this fails, a completion follows.
///
/// # Safety
/// The buffer is left alone until then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tagwire_recv(
    endpoint: Option<&mut Endpoint>,
    peer: u32,
    tag: u64,
    ignore: u64,
    buffer: *mut c_void,
    len: usize,
    context: u64,
) -> Status {
    attempt(|| {
        let (endpoint, buffers) = (required(endpoint, "endpoint")?, buffers(buffer, len)?);
        let source = (peer != ANY_PEER).then(|| Peer::from_index(peer));
        let (filter, post) = (Filter::tagged(tag).ignoring(ignore), endpoint.post(context));
        // SAFETY: the caller's promise.
        unsafe { endpoint.engine.recv(source, filter, buffers, post) }.map(drop)
    })
}

/// Moves every operation along without waiting, stores up to `most` completions, and returns how
/// many. One that has failed is the last, so that `tagwire_explain` speaks of it.
///
/// # Safety
/// `completions` has room for `most`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tagwire_progress(
    endpoint: Option<&mut Endpoint>,
    completions: *mut Completion,
    most: usize,
) -> usize {
    let Some(Endpoint { engine, queue, .. }) = endpoint else {
        return 0;
    };
    engine.progress();
    let most = if completions.is_null() { 0 } else { most };
    for count in 0..most {
        let Some(ended) = engine.pop(*queue) else {
            return count;
        };
        let status = report(engine.explain(ended).map_or(Ok(()), Err));
        let completion = Completion {
            context: ended.context,
            tag: ended.tag.low(),
            len: ended.len,
            peer: ended.peer.map_or(ANY_PEER, Peer::index),
            status,
        };
        // SAFETY: the caller's promise.
        unsafe { completions.add(count).write(completion) };
        if status != Status::Ok {
            return count + 1;
        }
    }
    most
}

/// Waits for pending sends, up to `TAGWIRE_CLOSE_TIMEOUT`, and frees the endpoint even if that
/// fails. All buffers are then the caller's again.
///
/// # Safety
/// The endpoint is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tagwire_close(endpoint: *mut Endpoint) -> Status {
    // SAFETY: it came from `tagwire_open`, and the caller's promise.
    let endpoint = (!endpoint.is_null()).then(|| unsafe { Box::from_raw(endpoint) });
    attempt(|| required(endpoint, "endpoint")?.engine.close(None))
}
