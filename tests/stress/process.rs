//! A trainer as a process to watch, signal and outlive.

use std::fs;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use tempfile::NamedTempFile;

use crate::project::Project;

/// Any wait that lasts this long is a hang.
const HANG: Duration = Duration::from_secs(300);

pub struct Running {
    child: Child,
    stderr: NamedTempFile,
}

pub struct Ended {
    pub status: ExitStatus,
    pub stderr: String,
}

impl Project {
    /// `troupe train job.toml --out`, followed by the words of `line`.
    pub fn trainer(&self, line: &str, settings: &[&str]) -> Command {
        let mut command = self.command(&format!("train job.toml --out {line}"), settings);
        command.env_remove("RUST_BACKTRACE");
        command
    }

    pub fn start(&self, line: &str, settings: &[&str]) -> Running {
        Running::new(&mut self.trainer(line, settings))
    }

    /// Must succeed.
    #[track_caller]
    pub fn train(&self, line: &str, settings: &[&str]) -> Ended {
        self.start(line, settings).end().assert(0, &[])
    }

    /// `fault` is as `src/runtime/stage/faults.rs` describes it.
    pub fn start_with_fault(&self, fault: &str, line: &str, settings: &[&str]) -> Running {
        Running::new(self.trainer(line, settings).env("TROUPE_FAULT", fault))
    }

    /// Under a limit, in the words of the shell's `ulimit`.
    pub fn start_within(&self, limit: &str, line: &str, settings: &[&str]) -> Running {
        self.start_in_shell(&format!("ulimit {limit} && exec"), line, settings)
    }

    /// With a `prefix` such as `exec nohup`.
    pub fn start_in_shell(&self, prefix: &str, line: &str, settings: &[&str]) -> Running {
        let (trainer, mut shell) = (self.trainer(line, settings), Command::new("sh"));
        shell.args(["-c", &format!("{prefix} \"$0\" \"$@\"")]);
        shell.arg(trainer.get_program()).args(trainer.get_args());
        Running::new(shell.current_dir(self.path("")).env_remove("RUST_BACKTRACE"))
    }

    /// The step of the last whole line of a run's metrics, or 0. Reads only the file's end.
    pub fn last_step(&self, run: &str) -> u64 {
        use std::io::{Seek, SeekFrom, read_to_string};
        let Ok(mut log) = fs::File::open(self.path(run).join("metrics.jsonl")) else { return 0 };
        log.seek(SeekFrom::Start(log.metadata().unwrap().len().saturating_sub(1024))).unwrap();
        let step = |line| serde_json::from_str::<serde_json::Value>(line).ok()?["step"].as_u64();
        read_to_string(log).unwrap().lines().rev().find_map(step).unwrap_or(0)
    }
}

impl Running {
    pub fn new(command: &mut Command) -> Self {
        let stderr = NamedTempFile::new().unwrap();
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(stderr.reopen().unwrap());
        Self { child: command.spawn().unwrap(), stderr }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap()).into()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// The process must not end first.
    #[track_caller]
    pub fn wait_until(&mut self, holds: impl Fn(&Self) -> bool) {
        let began = Instant::now();
        while !holds(self) {
            assert!(!self.has_ended() || holds(self), "it ended early:\n{}", self.stderr());
            assert!(began.elapsed() < HANG, "it hangs:\n{}", self.stderr());
            sleep(Duration::from_micros(500));
        }
    }

    /// `name` is such as `TERM`. The process must not have been waited for.
    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    pub fn kill(mut self) -> Ended {
        self.child.kill().unwrap();
        self.end()
    }

    #[track_caller]
    pub fn end(mut self) -> Ended {
        let began = Instant::now();
        while !self.has_ended() {
            assert!(began.elapsed() < HANG, "it hangs:\n{}", self.stderr());
            sleep(Duration::from_millis(2));
        }
        Ended { status: self.child.wait().unwrap(), stderr: self.stderr() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

impl Ended {
    #[track_caller]
    pub fn assert(self, status: i32, words: &[&str]) -> Self {
        assert_eq!(self.status.code(), Some(status), "{}:\n{}", self.status, self.stderr);
        for word in words {
            assert!(self.stderr.contains(word), "it should say {word:?}:\n{}", self.stderr);
        }
        self
    }
}
