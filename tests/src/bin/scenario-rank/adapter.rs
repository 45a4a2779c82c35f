//! The scenarios' calls in a C API, through one of the libraries in `tests/scenarios/adapters`.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::time::Duration;

use libloading::Library;

use crate::api::{Api, Channel, Ended, Outcome};

/// Null, or why a call failed.
type Fault = *const c_char;

/// `struct adapter`, of `adapter.h`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Adapter {
    open: extern "C" fn() -> Fault,
    address: extern "C" fn() -> *const c_char,
    add_peer: extern "C" fn(*const c_char) -> Fault,
    prepare: extern "C" fn(u32) -> Fault,
    send: extern "C" fn(Channel, *const u8, usize) -> Fault,
    offer: extern "C" fn(Channel, *const u8, usize, &mut bool) -> Fault,
    isend: extern "C" fn(Channel, *const u8, usize, &mut *mut c_void) -> Fault,
    irecv: extern "C" fn(Channel, *mut u8, usize, &mut *mut c_void) -> Fault,
    is_done: extern "C" fn(*mut c_void) -> bool,
    cancel: extern "C" fn(*mut c_void),
    wait: extern "C" fn(*mut c_void, &mut usize, &mut bool) -> Fault,
    probe: extern "C" fn(Channel, &mut bool) -> Fault,
    serve: extern "C" fn(c_int),
    close: extern "C" fn() -> Fault,
}

pub struct Request {
    handle: *mut c_void,
    /// A receive's buffer.
    room: Option<Vec<u8>>,
}

fn text(pointer: *const c_char) -> String {
    // SAFETY: an adapter returns C strings that last until its next call.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into()
}

fn checked(fault: Fault) -> Outcome {
    match fault.is_null() {
        true => Ok(()),
        false => Err(text(fault).into()),
    }
}

impl Adapter {
    pub fn open(path: &str) -> Outcome<Self> {
        // SAFETY: the suite built the library from `adapter.h`, and it is never unloaded.
        let adapter = unsafe {
            let library = Box::leak(Box::new(Library::new(path)?));
            **library.get::<*const Self>(b"adapter")?
        };
        checked((adapter.open)()).map(|()| adapter)
    }
}

impl Api for Adapter {
    type Request = Request;

    fn address(&self) -> String {
        text((self.address)())
    }

    fn add_peer(&mut self, address: &str) -> Outcome {
        checked((self.add_peer)(CString::new(address)?.as_ptr()))
    }

    fn prepare(&mut self, peer: u32) -> Outcome {
        checked((self.prepare)(peer))
    }

    fn send(&mut self, to: Channel, bytes: &'static [u8]) -> Outcome {
        checked((self.send)(to, bytes.as_ptr(), bytes.len()))
    }

    fn offer(&mut self, to: Channel, bytes: &'static [u8]) -> Outcome<bool> {
        let mut sent = false;
        checked((self.offer)(to, bytes.as_ptr(), bytes.len(), &mut sent))?;
        Ok(sent)
    }

    fn isend(&mut self, to: Channel, bytes: &'static [u8]) -> Outcome<Request> {
        let mut handle = null_mut();
        checked((self.isend)(to, bytes.as_ptr(), bytes.len(), &mut handle))?;
        Ok(Request { handle, room: None })
    }

    fn irecv(&mut self, from: Channel, room: usize) -> Outcome<Request> {
        let (mut handle, mut bytes) = (null_mut(), vec![0; room]);
        checked((self.irecv)(from, bytes.as_mut_ptr(), room, &mut handle))?;
        let room = Some(bytes);
        Ok(Request { handle, room })
    }

    fn is_done(&mut self, request: &Request) -> bool {
        (self.is_done)(request.handle)
    }

    fn cancel(&mut self, request: &Request) {
        (self.cancel)(request.handle);
    }

    fn wait(&mut self, request: Request) -> Outcome<Ended> {
        let (mut len, mut cancelled) = (0, false);
        checked((self.wait)(request.handle, &mut len, &mut cancelled))?;
        Ok(match request.room {
            _ if cancelled => Ended::Cancelled,
            None => Ended::Sent,
            Some(mut bytes) => {
                bytes.truncate(len);
                Ended::Received(bytes)
            }
        })
    }

    fn probe(&mut self, from: Channel) -> Outcome<bool> {
        let mut found = false;
        checked((self.probe)(from, &mut found))?;
        Ok(found)
    }

    fn serve(&mut self, time: Duration) {
        (self.serve)(time.as_millis() as c_int);
    }

    fn close(self) -> Outcome {
        checked((self.close)())
    }
}
