//! Which of NVIDIA's libraries go with a driver, and where they are.

use std::env;
use std::path::PathBuf;

use library_search::Library;

/// Declares a table of a library's functions, whose fields have the names of the symbols.
macro_rules! functions {
    ($table:ident -> $status:ty { $($name:ident($($parameter:ty),* $(,)?);)* }) => {
        #[expect(non_snake_case, reason = "these are the library's names")]
        pub(super) struct $table {
            $(pub(super) $name: unsafe extern "C" fn($($parameter),*) -> $status,)*
        }

        impl $table {
            fn look_up(library: &library_search::Library) -> Result<Self, String> {
                // SAFETY: each type is the one that the library's header declares.
                unsafe { Ok(Self { $($name: library.function(stringify!($name))?,)* }) }
            }
        }
    };
}
pub(super) use functions;

/// The major versions of CUDA whose libraries a driver can serve, the newest first. A library of a later version than
/// the driver's loads, and then fails in its first call.
fn major_versions(driver_version: i32, oldest: i32) -> impl Iterator<Item = i32> {
    const NEWEST: i32 = 13;
    (oldest..=(driver_version / 1000).min(NEWEST)).rev()
}

/// `package` is the folder that pip gives the library up to CUDA 12. From CUDA 13 on, most share one folder.
fn folders(package: &str) -> Vec<PathBuf> {
    let mut folders = library_search::in_python_packages(&["nvidia/cu13/lib", &format!("nvidia/{package}/lib")]);
    let toolkits = env::var_os("CUDA_HOME").map(PathBuf::from).into_iter().chain(["/usr/local/cuda".into()]);
    let of_toolkits = toolkits.flat_map(|toolkit| ["lib64", "extras/CUPTI/lib64"].map(|folder| toolkit.join(folder)));
    folders.extend(of_toolkits.filter(|folder| folder.is_absolute() && folder.is_dir()));
    folders
}

fn find(sonames: &[String], folders: &[PathBuf]) -> Result<Library, String> {
    // SAFETY: whoever asks for a GPU trusts its libraries.
    unsafe { Library::find(&sonames.iter().map(String::as_str).collect::<Vec<_>>(), folders) }
}

/// The name without a version is never tried. It is often a toolkit's stub, which exists only to be linked against.
pub(super) fn driver() -> Result<Library, String> {
    find(&["libcuda.so.1".into()], &[])
}

pub(super) fn cublas(driver_version: i32) -> Result<Library, String> {
    let sonames: Vec<_> = major_versions(driver_version, 11).map(|major| format!("libcublas.so.{major}")).collect();
    find(&sonames, &folders("cublas"))
}

pub(super) fn nccl() -> Result<Library, String> {
    find(&["libnccl.so.2".into()], &folders("nccl"))
}

pub(super) fn cupti(driver_version: i32) -> Result<Library, String> {
    let sonames: Vec<_> = major_versions(driver_version, 12).map(|major| format!("libcupti.so.{major}")).collect();
    if sonames.is_empty() {
        return Err("the driver is older than CUDA 12".into());
    }
    let library = find(&sonames, &folders("cuda_cupti"))?;
    // CUPTI opens these by their bare names, which the loader finds outside its path only if they are loaded already.
    for companion in ["libnvperf_host.so", "libnvperf_target.so"].map(|name| library.path().with_file_name(name)) {
        if companion.is_absolute() && companion.exists() {
            // SAFETY: it is a part of CUPTI.
            unsafe { Library::open(&companion) }?;
        }
    }
    Ok(library)
}
