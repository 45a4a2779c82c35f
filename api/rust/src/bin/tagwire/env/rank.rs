//! A rank of the job that `tagwire env --check` runs. It loads the MPI's library, so the check
//! needs no compiler.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::path::PathBuf;
use std::ptr;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY, Symbol};
use tagwire::Result;
use tagwire::raw::error;

use super::mpi::{Family, Mpi};
use crate::output;

pub const EXCHANGED: &str = "the ranks have exchanged a message";

/// `MPI_COMM_WORLD` and `MPI_INT` in MPICH's ABI.
const MPICH_HANDLES: (c_int, c_int) = (0x4400_0000, 0x4c00_0405);

pub fn main(mpi: &Mpi) -> Result<()> {
    let library = load(mpi)?;
    // SAFETY: these are the handles of each family's ABI.
    unsafe {
        if let Family::OpenMpi { .. } = mpi.family {
            let address = |name| symbol::<*mut c_void>(&library, name).map(Symbol::into_raw);
            exchange(
                &library,
                address("ompi_mpi_comm_world")?,
                address("ompi_mpi_int")?,
            )?;
        } else {
            exchange(&library, MPICH_HANDLES.0, MPICH_HANDLES.1)?;
        }
    }
    // An MPI leaves threads and exit handlers behind.
    std::mem::forget(library);
    output::print(&format!("{EXCHANGED}\n"))
}

/// The library beside the launcher, or else the one that the loader finds.
fn load(mpi: &Mpi) -> Result<Library> {
    let names = match mpi.family {
        Family::OpenMpi { .. } => &["libmpi.so.40"][..],
        _ => &["libmpi.so.12", "libmpich.so.12", "libmpi.so.0"],
    };
    let launcher = mpi.launcher.canonicalize().unwrap_or(mpi.launcher.clone());
    let nearby = ["../lib", "../lib64", "../lib/release"].map(|lib| launcher.with_file_name(lib));
    let mut cause = String::new();
    for folder in nearby.into_iter().chain([PathBuf::new()]) {
        for path in names.iter().map(|name| folder.join(name)) {
            // SAFETY: the user has named this MPI, or put it on PATH.
            match unsafe { Library::open(Some(&path), RTLD_LAZY | RTLD_GLOBAL) } {
                Ok(library) => return Ok(library),
                Err(error) if path.exists() || cause.is_empty() => cause = error.to_string(),
                Err(_) => {}
            }
        }
    }
    Err(error!(
        Invalid,
        "cannot load the MPI's library; add its folder to LD_LIBRARY_PATH: {cause}"
    ))
}

/// # Safety
/// `T` is the symbol's type.
unsafe fn symbol<T>(library: &Library, name: &str) -> Result<Symbol<T>> {
    // SAFETY: the caller's promise.
    unsafe { library.get(name.as_bytes()) }.map_err(|cause| error!(Invalid, "{cause}"))
}

/// Swaps ranks with the other process. By default an MPI ends the job on any error.
///
/// # Safety
/// `world` and `int` are the library's `MPI_COMM_WORLD` and `MPI_INT`.
unsafe fn exchange<H: Copy>(library: &Library, world: H, int: H) -> Result<()> {
    type Init = unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int;
    type Rank<H> = unsafe extern "C" fn(H, &mut c_int) -> c_int;
    type Swap<H> = unsafe extern "C" fn(
        &mut c_int,
        c_int,
        H,
        c_int,
        c_int,
        c_int,
        c_int,
        H,
        &mut Status,
    ) -> c_int;
    type Finalize = unsafe extern "C" fn() -> c_int;
    /// Longer than any MPI's.
    type Status = [u64; 8];

    let (mut rank, mut status) = (0, Status::default());
    // SAFETY: the types are those of the MPI standard.
    let (other, received) = unsafe {
        symbol::<Init>(library, "MPI_Init")?(ptr::null_mut(), ptr::null_mut());
        symbol::<Rank<H>>(library, "MPI_Comm_rank")?(world, &mut rank);
        let (other, mut word) = (1 - rank, rank);
        let swap = symbol::<Swap<H>>(library, "MPI_Sendrecv_replace")?;
        swap(&mut word, 1, int, other, 0, other, 0, world, &mut status);
        symbol::<Finalize>(library, "MPI_Finalize")?();
        (other, word)
    };
    match received == other {
        true => Ok(()),
        false => Err(error!(
            Protocol,
            "rank {other} sent its number, but {received} arrived"
        )),
    }
}
