//! The signals that ask a trainer to stop.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::{fs, io};

use signal_hook::consts::signal;
use signal_hook::flag;

use crate::runtime::Stop;

/// A signal leaves at once while the flag that this returns is set. After that it saves a
/// checkpoint, and only a second SIGINT leaves at once.
pub fn catch(stop: &Stop) -> io::Result<Arc<AtomicBool>> {
    let is_loading = Arc::new(AtomicBool::new(true));
    let was_interrupted = Arc::default();
    let leave_if = |signal, condition: &Arc<AtomicBool>| {
        flag::register_conditional_shutdown(signal, 128 + signal, condition.clone())
    };
    leave_if(signal::SIGINT, &was_interrupted)?;
    flag::register(signal::SIGINT, was_interrupted)?;

    let mut stopping = vec![signal::SIGINT, signal::SIGTERM];
    #[cfg(unix)]
    {
        // Schedulers warn of a time limit with these.
        stopping.extend([signal::SIGUSR1, signal::SIGUSR2, signal::SIGXCPU]);
        // A handler would undo `nohup`.
        stopping.extend(Some(signal::SIGHUP).filter(|&hangup| is_ignored(hangup) == Some(false)));
        // Handled, so that a limit on file size fails a write instead of killing the process.
        flag::register(signal::SIGXFSZ, Arc::default())?;
    }
    for signal in stopping {
        leave_if(signal, &is_loading)?;
        flag::register_usize(signal, stop.signal.clone(), signal as usize)?;
    }
    Ok(is_loading)
}

/// `None` on a system without Linux's /proc. See proc_pid_status(5).
#[cfg(unix)]
fn is_ignored(signal: c_int) -> Option<bool> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?;
    Some(u128::from_str_radix(mask.trim(), 16).ok()? >> (signal - 1) & 1 == 1)
}
