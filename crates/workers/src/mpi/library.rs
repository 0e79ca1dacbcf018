//! The three binary interfaces of MPI: MPICH's, Open MPI's, and the standard one of MPI 5. Their constants are those in
//! each one's header.

use std::error::Error as _;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::{fmt, ptr};

use libloading::os::unix::{self, RTLD_GLOBAL, RTLD_LOCAL, RTLD_NOW};

use crate::{Error, Result};

/// `MPI_MAX_LIBRARY_VERSION_STRING` in MPICH; Open MPI's is less.
const VERSION_BYTES: usize = 8192;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Family {
    /// Handles are integers. Intel MPI, MVAPICH and Cray's MPI share this interface.
    Mpich,
    /// Handles are pointers to the library's own objects.
    OpenMpi,
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Mpich { "MPICH" } else { "Open MPI" })
    }
}

/// `MPI_Iallgather` and `MPI_Ialltoall`: what is sent, what is received, the communicator and the request.
pub(super) type AllToAll<H> = unsafe extern "C" fn(*const c_void, c_int, H, *mut c_void, c_int, H, H, *mut H) -> c_int;

/// The functions that we use, for a library whose communicators, types and requests are an `H`.
pub(super) struct Api<H> {
    pub world: H,
    pub byte: H,
    pub status_ignore: *mut c_void,
    /// `MPI_THREAD_FUNNELED`: there are other threads, but they do not call MPI.
    pub thread_funneled: c_int,
    pub init_thread: unsafe extern "C" fn(*mut c_int, *mut *mut *mut c_char, c_int, *mut c_int) -> c_int,
    pub finalize: unsafe extern "C" fn() -> c_int,
    pub comm_rank: unsafe extern "C" fn(H, *mut c_int) -> c_int,
    pub comm_size: unsafe extern "C" fn(H, *mut c_int) -> c_int,
    pub iallgather: AllToAll<H>,
    pub ialltoall: AllToAll<H>,
    pub ibcast: unsafe extern "C" fn(*mut c_void, c_int, H, c_int, H, *mut H) -> c_int,
    pub test: unsafe extern "C" fn(*mut H, *mut c_int, *mut c_void) -> c_int,
}

/// An MPI library. It is never unloaded, since it may have left threads and exit handlers behind.
pub(super) struct Library {
    name: String,
    handle: ManuallyDrop<unix::Library>,
    family: Family,
}

impl Library {
    /// The error names the library and the cause.
    pub fn open(name: &str) -> Result<Self, String> {
        // Its symbols stay local for now, so that those of a library that is passed over cannot get in the way.
        let mut library = Self { name: name.into(), handle: load(name, RTLD_LOCAL)?, family: Family::Mpich };
        let version = library.version().map_err(|error| error.to_string())?;
        let is_standard = library.has_standard_abi();
        if is_standard && version.contains("Open MPI") || library.object("ompi_mpi_comm_world").is_ok() {
            library.family = Family::OpenMpi;
        } else if !is_standard && !["MPICH", "MVAPICH", "Intel"].iter().any(|family| version.contains(family)) {
            return Err(format!("{name} is neither like MPICH nor like Open MPI"));
        }
        Ok(library)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn family(&self) -> Family {
        self.family
    }

    pub fn is_crays(&self) -> bool {
        self.version().is_ok_and(|version| version.to_uppercase().contains("CRAY"))
    }

    pub fn standard(&self) -> Result<Api<*mut c_void>> {
        assert!(self.has_standard_abi());
        let _ = load(&self.name, RTLD_GLOBAL).map_err(Error::Mpi)?;
        let [world, byte] = [0x101, 0x247].map(ptr::without_provenance_mut);
        Ok(Api { thread_funneled: 1024, ..self.api(world, byte, ptr::null_mut())? })
    }

    pub fn mpich(&self) -> Result<Api<c_int>> {
        assert!(self.family == Family::Mpich && !self.has_standard_abi());
        self.api(0x4400_0000, 0x4c00_010d, ptr::without_provenance_mut(1))
    }

    pub fn open_mpi(&self) -> Result<Api<*mut c_void>> {
        // Open MPI's plug-ins look for its symbols among the global ones.
        let _ = load(&self.name, RTLD_GLOBAL).map_err(Error::Mpi)?;
        self.api(self.object("ompi_mpi_comm_world")?, self.object("ompi_mpi_byte")?, ptr::null_mut())
    }

    fn api<H: Copy>(&self, world: H, byte: H, status_ignore: *mut c_void) -> Result<Api<H>> {
        // SAFETY: the fields have the signatures that the MPI standard gives these functions, with this family's handles.
        unsafe {
            Ok(Api {
                world,
                byte,
                status_ignore,
                thread_funneled: 1,
                init_thread: self.symbol("MPI_Init_thread")?,
                finalize: self.symbol("MPI_Finalize")?,
                comm_rank: self.symbol("MPI_Comm_rank")?,
                comm_size: self.symbol("MPI_Comm_size")?,
                iallgather: self.symbol("MPI_Iallgather")?,
                ialltoall: self.symbol("MPI_Ialltoall")?,
                ibcast: self.symbol("MPI_Ibcast")?,
                test: self.symbol("MPI_Test")?,
            })
        }
    }

    fn version(&self) -> Result<String> {
        let (mut text, mut length) = ([0u8; VERSION_BYTES + 1], 0);
        // SAFETY: this is the standard's signature, the text has room, and the call is allowed before `MPI_Init`.
        unsafe {
            let get: unsafe extern "C" fn(*mut c_char, *mut c_int) -> c_int = self.symbol("MPI_Get_library_version")?;
            get(text.as_mut_ptr().cast(), &mut length);
        }
        Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned())
    }

    /// Such a library names its maker as the usual one does, but has other handles.
    pub fn has_standard_abi(&self) -> bool {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: this is the standard's signature, and the call is allowed before `MPI_Init`.
        unsafe {
            let get = self.symbol::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("MPI_Abi_get_version");
            get.is_ok_and(|get| get(&mut major, &mut minor) == 0) && major > 0
        }
    }

    /// The address of one of the library's variables.
    fn object(&self, name: &str) -> Result<*mut c_void> {
        // SAFETY: any symbol's address is a valid raw pointer.
        unsafe { self.symbol(name) }
    }

    /// # Safety
    /// `T` must be a pointer that fits the symbol.
    unsafe fn symbol<T: Copy>(&self, name: &str) -> Result<T> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let symbol = unsafe { self.handle.get::<T>(name) };
        symbol.map(|symbol| *symbol).map_err(|_| Error::Mpi(format!("{} has no {name}", self.name)))
    }
}

fn load(name: &str, scope: c_int) -> Result<ManuallyDrop<unix::Library>, String> {
    // SAFETY: this runs the library's initialisers, as linking against it would.
    let loaded = unsafe { unix::Library::open(Some(name), RTLD_NOW | scope) };
    loaded
        .map(ManuallyDrop::new)
        .map_err(|error| error.source().map_or(format!("{name}: {error}"), ToString::to_string))
}
