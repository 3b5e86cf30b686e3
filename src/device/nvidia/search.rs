//! Finds NVIDIA's libraries, in pip's wheels or a toolkit, and opens them by their full paths.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use glob::Pattern;
use libloading::Library;

use super::machine::{OldGpus, cuda_majors, old_gpus};
use crate::device::DeviceError;
use crate::environment::variable;

/// A library to look for.
pub struct LibrarySpec {
    pub name: &'static str,
    /// The library's file name under a major version of CUDA.
    pub file: fn(u32) -> String,
    /// Patterns for files in the same folder that the library opens by bare name. Opening those
    /// first makes it use them, whatever is on the loader's path.
    pub companions: &'static [&'static str],
}

/// Why a library cannot be used.
pub struct MissingLibrary {
    name: &'static str,
    files: Vec<String>,
    /// What was wrong with each copy that was found.
    faults: Vec<String>,
}

impl LibrarySpec {
    /// The first copy that opens and that `bind` accepts.
    pub fn open<T>(
        &self,
        bind: impl Fn(Library, &Path) -> Result<T, String>,
    ) -> Result<T, MissingLibrary> {
        let mut files: Vec<String> = cuda_majors().iter().copied().map(self.file).collect();
        files.dedup();
        let mut faults = Vec::new();
        let in_folders =
            FOLDERS.iter().flat_map(|folder| files.iter().map(|file| folder.join(file)));
        let by_loader = files.iter().map(PathBuf::from).filter(|_| chosen_folder().is_none());
        for path in in_folders.filter(|path| path.exists()).chain(by_loader) {
            let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
            let beside = |pattern| folder.map_or(vec![], |folder| matches(folder, pattern));
            let companions: Vec<_> = self.companions.iter().copied().flat_map(beside).collect();
            // SAFETY: opening NVIDIA's libraries runs only their own initialisers.
            let open = |path: &PathBuf| unsafe { Library::new(path) };
            let companions: Vec<_> = companions.iter().flat_map(open).collect();
            match open(&path).map(|library| bind(library, &path)) {
                Ok(Ok(bound)) => {
                    std::mem::forget(companions);
                    return Ok(bound);
                }
                Ok(Err(fault)) => faults.push(format!("{} {fault}", path.display())),
                Err(error) if folder.is_some() => {
                    let reason = std::error::Error::source(&error).unwrap_or(&error);
                    faults.push(format!("{} does not load: {reason}", path.display()));
                }
                Err(_) => {}
            }
        }
        Err(MissingLibrary { name: self.name, files, faults })
    }
}

impl From<&MissingLibrary> for DeviceError {
    fn from(MissingLibrary { name, files, faults }: &MissingLibrary) -> Self {
        let mut places: Vec<_> = ROOTS.iter().map(|root| root.display().to_string()).collect();
        places.extend(chosen_folder().is_none().then(|| "the loader's path".into()));
        let looked = format!("looked for {} in {}", files.join(" or "), places.join(", "));
        let faults: String = faults.iter().map(|fault| format!("; {fault}")).collect();
        Self {
            cause: format!("no usable copy of NVIDIA's {name} library was found: {looked}{faults}"),
            advice: Some(format!(
                "{}, or set TROUPE_NVIDIA_DIR to a CUDA toolkit or to the `nvidia` folder of a \
                 Python environment that has them",
                how_to_install()
            )),
        }
    }
}

/// The advice to install the wheels that suit this machine. They go into an environment of their
/// own, because cuDNN's wheels for CUDA 12 and 13 share a path, and would overwrite PyTorch's.
pub fn how_to_install() -> String {
    let cudnn = if old_gpus() == OldGpus::None { ">=9.19" } else { "<9.11" };
    let packages = match cuda_majors()[0] {
        13 => "'nvidia-cuda-nvrtc==13.*' 'nvidia-cublas==13.*'",
        _ => "nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12",
    };
    let cuda = cuda_majors()[0];
    format!(
        "activate a new virtualenv and run `pip install {packages} 'nvidia-cudnn-cu{cuda}{cudnn}' \
         nvidia-nccl-cu{cuda}`"
    )
}

fn chosen_folder() -> Option<PathBuf> {
    variable("TROUPE_NVIDIA_DIR")
}

/// Toolkits and wheels' `nvidia` folders, the user's own choices first.
static ROOTS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    if let Some(folder) = chosen_folder() {
        return vec![folder];
    }
    let wheels = |prefix: PathBuf| matches(&prefix, "lib/python3*/site-packages/nvidia");
    let mut roots = Vec::new();
    roots.extend(["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable).flat_map(wheels));
    roots.extend(python_path().iter().map(|site| site.join("nvidia")).filter(|root| root.exists()));
    roots.extend(env::home_dir().into_iter().flat_map(|home| wheels(home.join(".local"))));
    roots.extend(["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(variable));
    roots.push("/usr/local/cuda".into());
    let is_first = |(index, root): &(usize, &PathBuf)| !roots[..*index].contains(root);
    roots.iter().enumerate().filter(is_first).map(|(_, root)| root.clone()).collect()
});

static FOLDERS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let within =
        ["cu13/lib", "cuda_nvrtc/lib", "cublas/lib", "cudnn/lib", "nccl/lib", "lib64", "lib", ""];
    ROOTS.iter().flat_map(|root| within.map(|folder| root.join(folder))).collect()
});

/// Where `python3` imports from. It is asked, because it may be a shim or a wrapper.
fn python_path() -> Vec<PathBuf> {
    let mut python = Command::new("python3");
    python.args(["-c", "import sys; print(*sys.path, sep='\\n')"]).stdin(Stdio::null());
    let listing = python.output().map(|output| output.stdout).unwrap_or_default();
    let folders = String::from_utf8_lossy(&listing).lines().map(PathBuf::from).collect::<Vec<_>>();
    // The list starts with the working folder, from which nothing should be loaded.
    folders.into_iter().filter(|folder| folder.is_absolute()).collect()
}

fn matches(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let pattern = format!("{}/{pattern}", Pattern::escape(&folder.to_string_lossy()));
    glob::glob(&pattern).into_iter().flatten().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_says_where_it_was_sought_and_what_to_install() {
        let wanted = LibrarySpec {
            name: "Absent",
            file: |cuda| format!("libabsent.so.{cuda}"),
            companions: &[],
        };
        let missing = wanted.open(|_, _| Ok(())).expect_err("there is no such library");
        let error = DeviceError::from(&missing);
        assert!(error.cause.contains("libabsent.so.12"), "{error}");
        assert!(error.cause.contains(&*ROOTS[0].to_string_lossy()), "{error}");
        assert!(error.advice.unwrap().contains("pip install"));
    }
}
