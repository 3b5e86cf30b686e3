//! A job in a temporary folder, and the `troupe` binary run there as a user would run it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};

use serde_json::Value;
use tempfile::TempDir;
use troupe::model::onnx::OnnxModel;
use troupe::run::RunFolder;
use troupe::tensor::Stored;
use troupe::tensor::file::{self, Tensors};

use crate::file::File;

/// Plain SGD, since Adam would hide a gradient of the wrong scale.
const JOB: &str = "
model.path = 'model.onnx'
data = { train = 'train.safetensors', shuffle = false }
train = { steps = 3, batch_size = 4, precision = 'f32' }
optimizer = { kind = 'sgd', lr = 0.1 }
pipeline = { devices = ['cpu'], timeout = '2m' }
metrics.listen = 'off'
";

pub type Columns<'a> = [(&'a str, Stored)];

pub struct Project {
    folder: TempDir,
}

/// What a command left on its streams.
pub struct Finished {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Project {
    pub fn empty() -> Self {
        Self { folder: TempDir::new().unwrap() }
    }

    pub fn new(model: &File, columns: &Columns) -> Self {
        let project = Self::empty();
        model.save(project.folder.path());
        project.write("job.toml", JOB);
        project.write_columns("train.safetensors", columns);
        project
    }

    /// The same project, with these `table.key=value` written into its job.
    pub fn with(self, settings: &[&str]) -> Self {
        let mut job: toml::Table = self.read("job.toml").parse().unwrap();
        for setting in settings {
            let (path, value) = setting.split_once('=').unwrap();
            let (table, key) = path.split_once('.').unwrap();
            let table = job.entry(table).or_insert(toml::Table::new().into());
            let value = value.parse().unwrap_or_else(|_| toml::Value::from(value));
            table.as_table_mut().unwrap().insert(key.into(), value);
        }
        self.write("job.toml", job.to_string());
        self
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn write_columns(&self, name: &str, columns: &Columns) {
        let named = columns.iter().map(|(name, values)| (name.to_string(), values.clone()));
        file::write(&self.path(name), &named.collect()).unwrap();
    }

    /// The lines of a JSON Lines file.
    pub fn log(&self, name: &str) -> Vec<Value> {
        self.read(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn weights(&self, model: &str) -> Tensors {
        OnnxModel::open(&self.path(model)).unwrap().weights().clone()
    }

    /// Whether a model's metadata has this entry.
    pub fn has_metadata(&self, model: &str, key: &str, value: &str) -> bool {
        let entry = crate::file::message().entry(14, key, value).0;
        fs::read(self.path(model)).unwrap().windows(entry.len()).any(|bytes| bytes == entry)
    }

    /// Every tensor of a run's newest checkpoint.
    pub fn checkpoint(&self, run: &str) -> Tensors {
        let saved = RunFolder::new(self.path(run)).open(None).unwrap();
        saved.names().map(|name| (name.into(), saved.tensor(name).unwrap())).collect()
    }

    /// `troupe`, with the words of `line` and a `--set` for each setting.
    pub fn command(&self, line: &str, settings: &[&str]) -> Command {
        let binary = std::env::var_os("TROUPE_BINARY");
        let binary = binary.unwrap_or_else(|| env!("CARGO_BIN_EXE_troupe").into());
        let mut command = Command::new(std::path::absolute(binary).unwrap());
        command.current_dir(&self.folder).stdin(Stdio::null()).args(line.split(' '));
        command.args(settings.iter().flat_map(|setting| ["--set", setting]));
        command
    }

    pub fn attempt(&self, line: &str, settings: &[&str]) -> Finished {
        Finished::from(self.command(line, settings).output().unwrap())
    }

    /// Runs a command that must succeed.
    #[track_caller]
    pub fn troupe(&self, line: &str, settings: &[&str]) -> Finished {
        let finished = self.attempt(line, settings);
        assert_eq!(finished.status, Some(0), "troupe {line} {settings:?}:\n{}", finished.stderr);
        finished
    }

    /// Runs a command in so many processes, all of which must succeed.
    pub fn troupe_in(&self, processes: usize, line: &str, settings: &[&str]) {
        for process in Self::start_ranks(&mut self.command(line, settings), processes) {
            let Finished { status, stderr, .. } = process.wait_with_output().unwrap().into();
            assert_eq!(status, Some(0), "{stderr}");
        }
    }

    /// Starts so many processes of one job.
    pub fn start_ranks(command: &mut Command, processes: usize) -> Vec<Child> {
        command.stdout(Stdio::null()).stderr(Stdio::piped());
        (0..processes).map(|rank| as_rank(command, [rank, processes]).spawn().unwrap()).collect()
    }

    #[track_caller]
    pub fn plan(&self, settings: &[&str]) -> Value {
        self.troupe("plan job.toml --json", settings).json()
    }

    /// Training must exit 2 with one message that holds all of `words`, and leave no run behind.
    #[track_caller]
    pub fn assert_refused(&self, settings: &[&str], words: &[&str]) {
        self.attempt("train job.toml", settings).assert_refusal(words);
        assert!(!self.path("runs").exists(), "{settings:?} left a run folder");
    }
}

/// Makes a command one of so many processes on this machine, as torchrun would.
pub fn as_rank(command: &mut Command, [rank, processes]: [usize; 2]) -> &mut Command {
    // Without it, NCCL refuses two processes on one GPU.
    command.env("NCCL_HOSTID", format!("rank-{rank}")).env("NCCL_SOCKET_IFNAME", "lo");
    let ranks = ["RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string()));
    let counts = ["WORLD_SIZE", "LOCAL_WORLD_SIZE"].map(|name| (name, processes.to_string()));
    command.envs(ranks).envs(counts)
}

impl From<Output> for Finished {
    fn from(Output { status, stdout, stderr }: Output) -> Self {
        let [stdout, stderr] = [stdout, stderr].map(|x| String::from_utf8(x).unwrap());
        Self { status: status.code(), stdout, stderr }
    }
}

impl Finished {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    #[track_caller]
    pub fn assert_refusal(&self, words: &[&str]) {
        let Self { status, stdout, stderr } = self;
        eprintln!("{stderr}");
        assert_eq!((*status, &**stdout), (Some(2), ""));
        assert!(stderr.starts_with("error: ") && stderr.matches("error: ").count() == 1);
        for word in words {
            assert!(stderr.contains(word), "the message should say {word:?}");
        }
    }
}
