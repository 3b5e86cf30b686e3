//! Kills the process between two file operations, on request, for `tests/stress`.

/// In a debug build, `TROUPE_CRASH_AT=n` makes call number `n`, from 0, the process's last.
pub(super) fn crash_point() {
    #[cfg(all(debug_assertions, unix))]
    {
        use std::sync::LazyLock;
        use std::sync::atomic::{AtomicU64, Ordering};

        static CALLS: AtomicU64 = AtomicU64::new(0);
        static LAST: LazyLock<Option<u64>> =
            LazyLock::new(|| std::env::var("TROUPE_CRASH_AT").ok()?.parse().ok());
        if *LAST == Some(CALLS.fetch_add(1, Ordering::Relaxed)) {
            signal_hook::low_level::raise(signal_hook::consts::SIGKILL).expect("it is a signal");
        }
    }
}
