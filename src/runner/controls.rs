//! How a runner's owner stops it and watches it, and the signals that do the stopping for a command.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::{fs, io};

use signal_hook::consts::signal;
use signal_hook::flag;

use crate::runtime::Stop;
use crate::train::StepObserver;

/// What a runner is given besides its job. The default never stops it, and handles no signal.
#[derive(Default)]
pub struct Controls {
    /// When to save a checkpoint and stop. Any thread that has a clone may set its signal.
    pub stop: Stop,
    /// The runner clears this when training begins. Until then there is nothing to save, so whoever
    /// has set it may end the process at once.
    pub is_loading: Arc<AtomicBool>,
    pub observer: Option<StepObserver>,
}

impl Controls {
    /// Controls that this process's signals work, from now until it exits. While the runner is
    /// loading, a signal ends the process at once. After that it saves a checkpoint, and only a second
    /// SIGINT ends the process at once.
    pub fn catching_signals(stop: Stop) -> io::Result<Self> {
        let is_loading = Arc::new(AtomicBool::new(true));
        let was_interrupted = Arc::default();
        let exit_if = |signal, condition: &Arc<AtomicBool>| {
            flag::register_conditional_shutdown(signal, 128 + signal, condition.clone())
        };
        exit_if(signal::SIGINT, &was_interrupted)?;
        flag::register(signal::SIGINT, was_interrupted)?;

        let mut stopping = vec![signal::SIGINT, signal::SIGTERM];
        #[cfg(unix)]
        {
            // Schedulers warn of a time limit with these.
            stopping.extend([signal::SIGUSR1, signal::SIGUSR2, signal::SIGXCPU]);
            // A handler would undo `nohup`.
            stopping
                .extend(Some(signal::SIGHUP).filter(|&hangup| is_ignored(hangup) == Some(false)));
            // Handled, so that a limit on file size fails a write instead of killing the process.
            flag::register(signal::SIGXFSZ, Arc::default())?;
        }
        for signal in stopping {
            exit_if(signal, &is_loading)?;
            flag::register_usize(signal, stop.signal.clone(), signal as usize)?;
        }
        Ok(Self { stop, is_loading, observer: None })
    }
}

/// Whether this process ignores `signal`; `None` on a system without Linux's /proc. See
/// proc_pid_status(5).
#[cfg(unix)]
fn is_ignored(signal: c_int) -> Option<bool> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?;
    Some(u128::from_str_radix(mask.trim(), 16).ok()? >> (signal - 1) & 1 == 1)
}
