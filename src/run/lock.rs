//! Keeps a second trainer out of a run folder.
//!
//! `flock` is exact where it works, but on shared file systems it may fail, or succeed on every
//! machine at once. So the owner also holds a *lease*: a numbered file that says who it is, and
//! that it touches every two seconds. A successor that finds the owner gone creates the next
//! number, which only one can do, and removes the old lease. An owner that was merely stalled
//! finds its lease gone before it next writes.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};
use std::{fmt, io, process, thread};

use crossbeam::channel::{self, RecvTimeoutError, Sender};
use serde::{Deserialize, Serialize};

use super::crash::crash_point;
use super::disk::{names_in, partial_file};
use super::error::{Result, RunError, cannot};

/// The file that `flock` is taken on. It is never removed, and marks the folder as a run.
pub(super) const FILE_NAME: &str = "troupe.lock";

const LEASE_PREFIX: &str = "troupe.lease-";

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);

/// How long a lease must lie untouched before an owner on another machine counts as gone.
const LEASE_TIMEOUT: Duration = Duration::from_secs(20);

pub(super) struct Lock {
    // Fields drop in order: a successor that gets the `flock` should find no lease.
    lease: Lease,
    _flock: Option<Flock>,
}

impl Lock {
    pub fn take(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE_NAME);
        let file = File::options().append(true).create(true).open(&path);
        let file = file.map_err(cannot("write", &path))?;
        let flock = match file.try_lock() {
            Ok(()) => Some(Flock(file)),
            Err(TryLockError::WouldBlock) => return Err(in_use(folder)),
            Err(TryLockError::Error(_)) => None,
        };
        let lease = Lease::take(folder, &LockOwner::this_process(flock.is_some()), LEASE_TIMEOUT)?;
        Ok(Self { lease, _flock: flock })
    }

    /// Fails if another trainer has taken over.
    pub fn confirm(&self) -> Result<()> {
        self.lease.confirm()
    }
}

struct Flock(File);

impl Drop for Flock {
    /// Closing the file would not release the lock: a child process shares the descriptor until it
    /// calls `exec`.
    fn drop(&mut self) {
        _ = self.0.unlock();
    }
}

struct Lease {
    folder: PathBuf,
    path: PathBuf,
    content: Vec<u8>,
    /// The heartbeat's thread ends when this is dropped.
    _heartbeat: Sender<()>,
}

impl Lease {
    fn take(folder: &Path, me: &LockOwner, timeout: Duration) -> Result<Self> {
        let earlier = leases(folder)?;
        if let Some((_, newest)) = earlier.last() {
            let known = LockOwner::read(newest).and_then(|owner| owner.is_alive(me));
            if known.unwrap_or_else(|| is_touched_within(newest, timeout)) {
                return Err(in_use(folder));
            }
        }

        let number = earlier.last().map_or(0, |(number, _)| number.wrapping_add(1));
        let path = folder.join(format!("{LEASE_PREFIX}{number}"));
        let content = serde_json::to_vec(me).expect("an owner has a JSON form");
        let created = partial_file(folder, &content)
            .and_then(|file| file.persist_noclobber(&path).map_err(io::Error::from));
        let file = match created {
            Err(_) if path.exists() => return Err(in_use(folder)),
            other => other.map_err(cannot("write", &path))?,
        };
        let _heartbeat = start_heartbeat(file).map_err(cannot("keep up", &path))?;
        let lease = Self { folder: folder.into(), path, content, _heartbeat };

        crash_point();

        // While this trainer waited, the owner may have left and a third trainer begun afresh.
        if leases(folder)?.iter().any(|found| found.1 != lease.path && !earlier.contains(found)) {
            return Err(in_use(folder));
        }
        for (_, path) in earlier.iter().filter(|(_, path)| path.exists()) {
            fs::remove_file(path).map_err(cannot("remove", path))?;
        }
        Ok(lease)
    }

    fn confirm(&self) -> Result<()> {
        match fs::read(&self.path) {
            Ok(content) if content == self.content => Ok(()),
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                Err(cannot("read", &self.path)(cause))
            }
            _ => Err(RunError::LockLost(self.folder.clone())),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        crash_point();
        if self.confirm().is_ok() {
            // Failure is harmless: the next trainer finds that the lease's owner is dead.
            _ = fs::remove_file(&self.path);
        }
    }
}

/// Whether the folder's last owner has left or died. This changes nothing, and does not wait.
pub(super) fn is_vacated(folder: &Path) -> bool {
    let Some((_, lease)) = leases(folder).ok().and_then(|mut leases| leases.pop()) else {
        return folder.join(FILE_NAME).exists();
    };
    let is_alive =
        LockOwner::read(&lease).and_then(|x| x.is_alive(&LockOwner::this_process(false)));
    let untouched_for = || lease.metadata().ok()?.modified().ok()?.elapsed().ok();
    is_alive
        .map_or_else(|| untouched_for().is_some_and(|time| time > LEASE_TIMEOUT), |alive| !alive)
}

/// The number and path of each lease in the folder, oldest first.
fn leases(folder: &Path) -> Result<Vec<(u64, PathBuf)>> {
    let numbered =
        |name: &String| Some((name.strip_prefix(LEASE_PREFIX)?.parse().ok()?, folder.join(name)));
    let mut leases: Vec<_> = names_in(folder)?.iter().filter_map(numbered).collect();
    leases.sort();
    Ok(leases)
}

fn start_heartbeat(lease: File) -> io::Result<Sender<()>> {
    let (heartbeat, stopped) = channel::bounded(0);
    thread::Builder::new().name("lease".into()).spawn(move || {
        while stopped.recv_timeout(HEARTBEAT_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            // A missed beat at worst lets a successor in, which `confirm` then reports.
            _ = lease.set_modified(SystemTime::now());
        }
    })?;
    Ok(heartbeat)
}

/// Whether the lease's modification time changes within `timeout`. It is not compared with this
/// machine's time, since two machines' clocks may differ.
fn is_touched_within(lease: &Path, timeout: Duration) -> bool {
    // Opening the file makes NFS ask the server, where `stat` would use its cache.
    let touched = || File::open(lease).and_then(|file| file.metadata()?.modified()).ok();
    let first = touched();
    let start = Instant::now();
    while start.elapsed() < timeout {
        thread::sleep(timeout / 100);
        match touched() {
            None => return false,
            latest if latest != first => return true,
            _ => {}
        }
    }
    false
}

fn in_use(folder: &Path) -> RunError {
    let owner = leases(folder).ok().and_then(|leases| LockOwner::read(&leases.last()?.1));
    let owner = owner.map_or("another trainer".into(), |owner| owner.to_string());
    RunError::InUse { path: folder.into(), owner }
}

/// The process that holds a lease, identified as exactly as /proc allows. Without /proc, the
/// optional fields are `None`.
#[derive(Clone, Serialize, Deserialize)]
struct LockOwner {
    host: Option<String>,
    boot: Option<String>,
    pid_namespace: Option<PathBuf>,
    pid: u32,
    /// When the process started, in clock ticks since boot, which tells it from a later process
    /// with the same id.
    started: Option<u64>,
    has_flock: bool,
}

impl LockOwner {
    fn this_process(has_flock: bool) -> Self {
        let read = |path| Some(fs::read_to_string(path).ok()?.trim().into());
        Self {
            host: read("/proc/sys/kernel/hostname"),
            boot: read("/proc/sys/kernel/random/boot_id"),
            pid_namespace: fs::read_link("/proc/self/ns/pid").ok(),
            pid: process::id(),
            started: start_time_of(process::id()),
            has_flock,
        }
    }

    fn read(lease: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(lease).ok()?).ok()
    }

    /// Whether this owner still runs, or `None` if `observer` cannot tell from where it runs.
    fn is_alive(&self, observer: &Self) -> Option<bool> {
        if self.boot != observer.boot {
            let has_rebooted = self.host == observer.host;
            has_rebooted.then_some(false)
        } else if self.has_flock && observer.has_flock {
            // One kernel never grants the `flock` to two processes, so the owner has lost it.
            Some(false)
        } else if self.started.is_some() && self.pid_namespace == observer.pid_namespace {
            Some(start_time_of(self.pid) == self.started)
        } else {
            None
        }
    }
}

impl fmt::Display for LockOwner {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "process {}", self.pid)?;
        self.host.iter().try_for_each(|host| write!(f, " on {host}"))
    }
}

/// When a process started, if it is still running. See proc_pid_stat(5).
fn start_time_of(pid: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = status.rsplit_once(')')?.1.split_whitespace();
    fields.next().filter(|&state| state != "Z")?;
    fields.nth(18)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A trainer on a file system without `flock`.
    fn me() -> LockOwner {
        LockOwner::this_process(false)
    }

    fn elsewhere() -> LockOwner {
        LockOwner { host: Some("elsewhere".into()), boot: Some("another".into()), ..me() }
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn an_owner_on_this_machine_is_judged_without_waiting() {
        let container = || LockOwner { pid_namespace: None, ..LockOwner::this_process(true) };
        for (owner, observer, expected) in [
            (me(), me(), Some(true)),
            (LockOwner { pid: u32::MAX, ..me() }, me(), Some(false)),
            (LockOwner { started: me().started.map(|ticks| ticks + 1), ..me() }, me(), Some(false)),
            (LockOwner { boot: Some("earlier".into()), ..me() }, me(), Some(false)),
            (container(), LockOwner::this_process(true), Some(false)),
            (container(), me(), None),
            (LockOwner { has_flock: true, ..elsewhere() }, LockOwner::this_process(true), None),
        ] {
            assert_eq!(owner.is_alive(&observer), expected);
        }
    }

    #[test]
    fn an_owner_elsewhere_keeps_the_folder_while_its_heart_beats() {
        let folder = tempfile::tempdir().unwrap();
        let owner = Lease::take(folder.path(), &elsewhere(), LEASE_TIMEOUT).unwrap();
        let refusal = Lease::take(folder.path(), &me(), LEASE_TIMEOUT).err().unwrap();
        assert!(refusal.to_string().ends_with("on elsewhere"), "{refusal}");
        assert!(owner.confirm().is_ok());
    }

    #[test]
    fn a_silent_owner_is_replaced_and_finds_out() {
        let folder = tempfile::tempdir().unwrap();
        let stalled = Lease::take(folder.path(), &elsewhere(), LEASE_TIMEOUT).unwrap();
        let successor = Lease::take(folder.path(), &me(), Duration::ZERO).unwrap();
        assert!(matches!(stalled.confirm(), Err(RunError::LockLost(_))));
        drop(stalled);
        assert!(successor.confirm().is_ok());
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn one_of_many_successors_to_a_dead_owner_wins() {
        let folder = tempfile::tempdir().unwrap();
        let dead = LockOwner { pid: u32::MAX, ..me() };
        let _left_behind = Lease::take(folder.path(), &dead, LEASE_TIMEOUT).unwrap();
        let attempts: Vec<_> = thread::scope(|scope| {
            let take = || Lease::take(folder.path(), &me(), LEASE_TIMEOUT);
            let threads: Vec<_> = (0..8).map(|_| scope.spawn(take)).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        assert_eq!(attempts.iter().filter(|attempt| attempt.is_ok()).count(), 1);
    }
}
