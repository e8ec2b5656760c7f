//! Finds libmpi at run time, so that one binary serves machines with and without it.
//!
//! MPI fixes the names and parameters of its functions, and leaves the handles and constants to each implementation.
//! Two families cover the common ones. Open MPI's handles are the addresses of its globals. Those of MPICH are fixed
//! integers, which Intel MPI, MVAPICH and Cray's MPICH share.

use std::env;
use std::ffi::{OsString, c_char, c_int, c_void};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

const OPEN_MPI_NAMES: [&str; 1] = ["libmpi.so.40"];
const MPICH_NAMES: [&str; 2] = ["libmpi.so.12", "libmpich.so.12"];
const LIBRARY_VARIABLE: &str = "HELIO_MPI_LIBRARY";

/// The levels of thread support, which have the same numbers in both families.
pub(crate) const THREAD_SERIALIZED: c_int = 2;
pub(crate) const THREAD_MULTIPLE: c_int = 3;

/// The type of a communicator, a request and MPI's other objects.
pub(crate) trait Handle: Copy + Default + Send + Sync + 'static {}

impl Handle for usize {}
impl Handle for c_int {}

/// Room for the `MPI_Status` of either family.
#[derive(Default)]
#[repr(C, align(8))]
pub(crate) struct Status(pub(crate) [c_int; 8]);

pub(crate) struct Constants<H> {
    pub(crate) world: H,
    pub(crate) byte: H,
    pub(crate) bitwise_or: H,
    pub(crate) errors_return: H,
    pub(crate) any_source: c_int,
    /// Which word of a status holds the sender.
    pub(crate) source_word: usize,
}

macro_rules! functions {
    ($($field:ident = $symbol:ident($($parameter:ty),*);)*) => {
        pub(crate) struct Api<H> {
            pub(crate) constants: Constants<H>,
            $(pub(crate) $field: unsafe extern "C" fn($($parameter),*) -> c_int,)*
        }

        impl<H> Api<H> {
            /// # Safety
            /// The loaded MPI has these handles and constants.
            unsafe fn resolve(constants: Constants<H>) -> Result<Self, String> {
                // SAFETY: each field has the type that the standard gives its function.
                unsafe { Ok(Self { constants, $($field: symbol(stringify!($symbol))?,)* }) }
            }
        }
    };
}

functions! {
    initialized = MPI_Initialized(&mut c_int);
    finalized = MPI_Finalized(&mut c_int);
    query_thread = MPI_Query_thread(&mut c_int);
    init_thread = MPI_Init_thread(*mut c_int, *mut c_void, c_int, &mut c_int);
    finalize = MPI_Finalize();
    error_string = MPI_Error_string(c_int, *mut c_char, &mut c_int);
    comm_dup = MPI_Comm_dup(H, &mut H);
    comm_rank = MPI_Comm_rank(H, &mut c_int);
    comm_size = MPI_Comm_size(H, &mut c_int);
    comm_set_errhandler = MPI_Comm_set_errhandler(H, H);
    comm_group = MPI_Comm_group(H, &mut H);
    comm_create_group = MPI_Comm_create_group(H, H, c_int, &mut H);
    group_incl = MPI_Group_incl(H, c_int, *const c_int, &mut H);
    group_free = MPI_Group_free(&mut H);
    isend = MPI_Isend(*const u8, c_int, H, c_int, c_int, H, &mut H);
    irecv = MPI_Irecv(*mut u8, c_int, H, c_int, c_int, H, &mut H);
    iprobe = MPI_Iprobe(c_int, c_int, H, &mut c_int, &mut Status);
    get_count = MPI_Get_count(&Status, H, &mut c_int);
    test = MPI_Test(&mut H, &mut c_int, &mut Status);
    iallgather = MPI_Iallgather(*const u8, c_int, H, *mut u8, c_int, H, H, &mut H);
    ialltoall = MPI_Ialltoall(*const u8, c_int, H, *mut u8, c_int, H, H, &mut H);
    ibcast = MPI_Ibcast(*mut u8, c_int, H, c_int, H, &mut H);
    iallreduce = MPI_Iallreduce(*const u8, *mut u8, c_int, H, H, H, &mut H);
}

pub(crate) enum Family {
    OpenMpi(Api<usize>),
    Mpich(Api<c_int>),
}

/// Looks in the whole process, so that a preloaded profiler of MPI sees the calls as it would those of a linked program.
///
/// # Safety
/// `T` is the type of the function, or a pointer if the symbol is a global.
unsafe fn symbol<T: Copy>(name: &str) -> Result<T, String> {
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    unsafe { Library::this().get::<T>(name) }.map(|found| *found).map_err(|_| format!("the MPI library has no {name}"))
}

/// Opens the library that goes with the launcher. It stays loaded, since MPI leaves threads and exit handlers behind.
fn open() -> Result<(), String> {
    // MPICH's launcher and its relatives speak PMI, and Open MPI's speaks PMIx.
    let prefers_mpich = env::var_os("PMI_RANK").is_some() && env::var_os("PMIX_RANK").is_none();
    let families: [&[&str]; 2] =
        if prefers_mpich { [&MPICH_NAMES, &OPEN_MPI_NAMES] } else { [&OPEN_MPI_NAMES, &MPICH_NAMES] };
    let names = match env::var_os(LIBRARY_VARIABLE).filter(|name| !name.is_empty()) {
        Some(name) => vec![name],
        None => families.concat().into_iter().chain(["libmpi.so"]).map(OsString::from).collect(),
    };
    let mut causes = Vec::new();
    for name in names {
        // SAFETY: the user has installed or named this library. Open MPI's components need its symbols to be global.
        match unsafe { Library::open(Some(&name), RTLD_NOW | RTLD_GLOBAL) } {
            Ok(library) => {
                std::mem::forget(library);
                return Ok(());
            }
            Err(error) => causes.push(std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string)),
        }
    }
    Err(format!(
        "no MPI library can be loaded ({}); put Open MPI's or MPICH's on the library path, or name it in \
         {LIBRARY_VARIABLE}",
        causes.join("; ")
    ))
}

pub(crate) fn load() -> Result<Family, String> {
    open()?;
    // SAFETY: only the address of a global is taken.
    let global = |name| unsafe { symbol::<*mut c_void>(name) }.map(<*mut c_void>::expose_provenance);
    if let Ok(world) = global("ompi_mpi_comm_world") {
        let (byte, bitwise_or) = (global("ompi_mpi_byte")?, global("ompi_mpi_op_bor")?);
        let errors_return = global("ompi_mpi_errors_return")?;
        let constants = Constants { world, byte, bitwise_or, errors_return, any_source: -1, source_word: 0 };
        // SAFETY: a library with these globals is Open MPI.
        return unsafe { Api::resolve(constants) }.map(Family::OpenMpi);
    }
    global("MPIR_Dup_fn").map_err(|_| "the MPI library is neither Open MPI nor of MPICH's family")?;
    let (world, byte, bitwise_or, errors_return) = (0x4400_0000, 0x4c00_010d, 0x5800_0008, 0x5400_0001);
    let constants = Constants { world, byte, bitwise_or, errors_return, any_source: -2, source_word: 2 };
    // SAFETY: `MPIR_Dup_fn` is part of MPICH's binary interface, which fixes these constants too.
    unsafe { Api::resolve(constants) }.map(Family::Mpich)
}
