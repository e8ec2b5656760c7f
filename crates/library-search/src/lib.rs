//! Opens a vendor's shared library at run time: from the loader's path, or else from where pip installs it.
//!
//! A library stays loaded until the process ends, because drivers start threads and register handlers for the exit.

use std::env;
use std::error::Error as _;
use std::ffi::{CStr, OsStr, c_void};
use std::fs;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// A library that is loaded for good.
pub struct Library {
    library: &'static libloading::Library,
    path: PathBuf,
}

impl Library {
    /// Loads a file, or a bare name from the loader's path. An error is the loader's message, which names the file.
    ///
    /// # Safety
    /// Loading runs the library's code, so the caller must trust it.
    pub unsafe fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: the caller trusts the library.
        match unsafe { libloading::Library::new(path) } {
            Ok(library) => Ok(Self { library: Box::leak(Box::new(library)), path: path.to_owned() }),
            Err(error) => Err(error.source().map_or_else(|| error.to_string(), ToString::to_string)),
        }
    }

    /// Loads the first of `sonames` that the loader finds or that one of `folders` holds. An error lists what was tried.
    ///
    /// # Safety
    /// As for [`open`](Self::open), for whichever library is found.
    pub unsafe fn find(sonames: &[&str], folders: &[PathBuf]) -> Result<Self, String> {
        let mut refusals = Vec::new();
        for soname in sonames {
            let files = folders.iter().map(|folder| folder.join(soname)).filter(|file| file.exists());
            for path in [PathBuf::from(soname)].into_iter().chain(files) {
                // SAFETY: the caller trusts the library.
                match unsafe { Self::open(&path) } {
                    Ok(library) => return Ok(library),
                    Err(refusal) => refusals.push(refusal),
                }
            }
        }
        let places: String = folders.iter().map(|folder| format!(", in {}", folder.display())).collect();
        Err(format!("tried {} on the library path{places} ({})", sonames.join(" and "), refusals.join("; ")))
    }

    /// The path or the bare name under which it was loaded.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// # Safety
    /// `F` is the type of a pointer to this function.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, String> {
        // SAFETY: the caller vouches for the type. The library is never unloaded, so the pointer stays valid.
        let found = unsafe { self.library.get::<F>(name) };
        found.map(|symbol| *symbol).map_err(|_| format!("{} has no function {name}", self.path.display()))
    }
}

/// The folders that exist at one of the `relative` paths within a folder of Python's packages, the likeliest first.
pub fn in_python_packages(relative: &[&str]) -> Vec<PathBuf> {
    let listed = |variable| env::var_os(variable).map_or_else(Vec::new, |list| env::split_paths(&list).collect());
    // Helio's plugin is itself installed in a package, so the other packages are two levels up.
    let beside_this_code = own_file().and_then(|file| Some(file.parent()?.parent()?.to_owned()));
    let of_interpreters = listed("PATH").into_iter().filter(|folder| folder.join("python3").exists());
    let prefixes = (listed("VIRTUAL_ENV").into_iter().chain(listed("CONDA_PREFIX")))
        .chain(of_interpreters.filter_map(|folder| Some(folder.parent()?.to_owned())))
        .chain(env::home_dir().map(|home| home.join(".local")))
        .chain([PathBuf::from("/usr/local")]);
    let roots = listed("PYTHONPATH").into_iter().chain(beside_this_code).chain(prefixes.flat_map(package_roots));
    existing(roots, relative)
}

/// A relative root is passed over, since it would load code from whatever folder the program is started in.
fn existing(roots: impl Iterator<Item = PathBuf>, relative: &[&str]) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    for root in roots.filter(|root| root.is_absolute()) {
        for folder in relative.iter().map(|relative| root.join(relative)) {
            if folder.is_dir() && !folders.contains(&folder) {
                folders.push(folder);
            }
        }
    }
    folders
}

/// Where the Pythons that are installed under `prefix` keep their packages.
fn package_roots(prefix: PathBuf) -> Vec<PathBuf> {
    let entries = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten();
    let mut pythons: Vec<_> = entries
        .filter(|entry| entry.file_name().as_bytes().starts_with(b"python3"))
        .map(|entry| entry.path())
        .collect();
    pythons.sort();
    pythons.iter().flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name))).collect()
}

/// The program or the shared library that holds this code.
fn own_file() -> Option<PathBuf> {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `dladdr` only looks the address up. The struct is valid when zero, and its name is null or terminated.
    unsafe {
        libc::dladdr(own_file as *const c_void, info.as_mut_ptr());
        let name = info.assume_init().dli_fname;
        (!name.is_null()).then(|| OsStr::from_bytes(CStr::from_ptr(name).to_bytes()).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_packages_of_an_environment_are_found_and_relative_ones_are_not() {
        let prefix = tempfile::tempdir().unwrap();
        let folder = prefix.path().join("lib/python3.12/site-packages/nvidia/nccl/lib");
        fs::create_dir_all(&folder).unwrap();
        let roots = package_roots(prefix.path().to_owned()).into_iter().chain([PathBuf::from(".")]);
        assert_eq!(existing(roots, &["nvidia/cu13/lib", "nvidia/nccl/lib", "src"]), [folder]);
    }

    #[test]
    fn an_error_lists_the_names_the_folders_and_each_refusal() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("libabsent.so.1"), "text").unwrap();
        // SAFETY: there is no such library.
        let error = unsafe { Library::find(&["libabsent.so.2", "libabsent.so.1"], &[folder.path().into()]) };
        let (error, folder) = (error.err().unwrap(), folder.path().display());
        assert!(
            error.starts_with(&format!("tried libabsent.so.2 and libabsent.so.1 on the library path, in {folder}"))
        );
        assert!(error.contains(&format!("; {folder}/libabsent.so.1: ")), "{error}");
    }
}
