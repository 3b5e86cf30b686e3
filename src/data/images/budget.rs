//! A bound on the memory of the images that are decoded at once, however many cores there are.

use std::sync::{Condvar, Mutex, PoisonError};

pub const BUDGET_BYTES: u64 = 1 << 30;

static RESERVED_BYTES: Mutex<u64> = Mutex::new(0);
static RELEASED: Condvar = Condvar::new();

/// A part of the budget, held until it is dropped. A thread may hold only one, or it could
/// deadlock.
pub struct Reservation {
    bytes: u64,
}

impl Reservation {
    /// Waits until `bytes` of the budget are free. They must not exceed the whole budget.
    pub fn new(bytes: u64) -> Self {
        let reserved = RESERVED_BYTES.lock().unwrap_or_else(PoisonError::into_inner);
        let reserved = RELEASED.wait_while(reserved, |reserved| *reserved + bytes > BUDGET_BYTES);
        *reserved.unwrap_or_else(PoisonError::into_inner) += bytes;
        Self { bytes }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        *RESERVED_BYTES.lock().unwrap_or_else(PoisonError::into_inner) -= self.bytes;
        RELEASED.notify_all();
    }
}
