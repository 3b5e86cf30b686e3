//! Builds the stand-in as a shared library, and runs `troupe` on it.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use tempfile::{NamedTempFile, TempDir};
use xxhash_rust::xxh3::xxh3_64;

use crate::library::report::NOTES;
use crate::project::{Finished, Project};

const LIBRARIES: [&str; 7] = [
    "libcuda.so.1",
    "libnvrtc.so.12",
    "libnvrtc.so.13",
    "libcublasLt.so.12",
    "libcublasLt.so.13",
    "libcudnn.so.9",
    "libnccl.so.2",
];

/// The stand-in's variables, each without its prefix.
pub type Variables<'a> = [(&'a str, usize)];

/// A machine with the stand-in's GPUs, for one job.
pub struct Machine {
    /// It holds the libraries, troupe's cache, and the stand-in's shared files.
    folder: TempDir,
    variables: Vec<(String, String)>,
}

impl Machine {
    pub fn new(variables: &Variables) -> Self {
        let variables =
            variables.iter().map(|(name, x)| (format!("STAND_IN_{name}"), x.to_string()));
        Self { folder: TempDir::new().unwrap(), variables: variables.collect() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Gives a command the stand-in's variables, but not its libraries.
    pub fn describe_to(&self, command: &mut Command) {
        command.envs(self.variables.clone()).env("STAND_IN_FOLDER", self.folder.path());
    }

    pub fn run(&self, project: &Project, line: &str, settings: &[&str]) -> Finished {
        Finished::from(self.troupe(project, line, settings).output().unwrap())
    }

    /// Trains in so many processes, all of which must succeed, into the folder `run`.
    pub fn train(&self, project: &Project, settings: &[&str], processes: usize) {
        let mut command = self.troupe(project, "train job.toml --out run", settings);
        let started = Project::start_ranks(&mut command, processes);
        let ended = started.into_iter().map(|x| Finished::from(x.wait_with_output().unwrap()));
        let failures = Vec::from_iter(ended.filter(|x| x.status != Some(0)).map(|x| x.stderr));
        assert!(failures.is_empty(), "{}", failures.concat());
    }

    /// What the stand-in has noted of the work that it was given.
    pub fn notes(&self) -> BTreeSet<String> {
        fs::read_to_string(self.path(NOTES)).unwrap().lines().map(String::from).collect()
    }

    #[track_caller]
    pub fn assert_noted(&self, fact: &str) {
        let notes = self.notes();
        assert!(notes.contains(fact), "`{fact}` is not among {notes:#?}");
    }

    pub fn troupe(&self, project: &Project, line: &str, settings: &[&str]) -> Command {
        // As links to one file, the libraries are loaded once, and so share their state.
        for link in LIBRARIES.map(|name| self.path(name)).iter().filter(|link| !link.exists()) {
            symlink(&*STAND_IN, link).unwrap();
        }
        let mut command = project.command(line, settings);
        self.describe_to(&mut command);
        command.envs(["LD_LIBRARY_PATH", "TROUPE_NVIDIA_DIR"].map(|x| (x, self.folder.path())));
        // The user's own cache must not get the stand-in's cubins.
        command.env("TROUPE_CACHE", self.path("cache")).env_remove("CUDA_VISIBLE_DEVICES");
        command
    }
}

/// The shared library, which is compiled again only when its source changes.
static STAND_IN: LazyLock<PathBuf> = LazyLock::new(|| {
    let sources = glob::glob("tests/stand_in/library/**/*.rs").unwrap();
    let text = Vec::from_iter(sources.flat_map(|path| fs::read(path.unwrap()).unwrap()));
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let library = folder.join(format!("stand_in_{:016x}.so", xxh3_64(&text)));
    if !library.exists() {
        let partial = NamedTempFile::new_in(folder).unwrap();
        compile(Path::new("tests/stand_in/library/mod.rs"), partial.path());
        partial.persist(&library).unwrap();
    }
    library
});

pub fn compile(source: &Path, library: &Path) {
    let mut rustc = Command::new("rustc");
    rustc.args(["--edition=2024", "--crate-type=cdylib", "--crate-name=stand_in"]);
    rustc.args(["-Copt-level=1", "-Coverflow-checks", "-Cstrip=symbols"]);
    assert!(rustc.arg(source).arg("-o").arg(library).status().unwrap().success());
}

/// A copy of a folder under `tests/` that holds a job.
pub fn fixture(name: &str) -> Project {
    let (project, folder) = (Project::empty(), Path::new("tests").join(name));
    for path in glob::glob(&format!("{}/**/*.*", folder.display())).unwrap().map(Result::unwrap) {
        let name = path.strip_prefix(&folder).unwrap().to_str().unwrap();
        project.write(name, fs::read(&path).unwrap());
    }
    project.with(&["metrics.listen=off"])
}

#[track_caller]
pub fn assert_has(text: &str, words: &[&str]) {
    assert!(words.iter().all(|word| text.contains(word)), "{text}\nshould say {words:?}");
}
