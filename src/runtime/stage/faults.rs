//! Faults on request, for `tests/stress`. A release build has none of this.
//!
//! | variable | example | effect |
//! | --- | --- | --- |
//! | `TROUPE_FAULT` | `hang:1:the update of step 3` | `panic`, `error`, `hang` or a delay such as `2s`, when that stage begins that activity |
//! | `TROUPE_LINK_DELAYS` | `7` | with this seed, up to 2 ms before each transfer buffer is passed on |

use std::sync::LazyLock;
use std::time::Duration;
use std::{env, thread};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::device::{self, DeviceError};
use crate::plan::Link;
use crate::runtime::protocol::Activity;

pub fn strike(stage: usize, activity: Activity) -> device::Result<()> {
    static FAULT: LazyLock<Option<String>> = LazyLock::new(|| env::var("TROUPE_FAULT").ok());
    let Some(fault) = &*FAULT else { return Ok(()) };
    match fault.strip_suffix(&format!(":{stage}:{activity}")) {
        None => {}
        Some("panic") => panic!("an injected panic"),
        Some("error") => return Err(DeviceError::new("an injected error")),
        Some("hang") => thread::sleep(Duration::MAX),
        Some(delay) => thread::sleep(humantime::parse_duration(delay).expect("it is a fault")),
    }
    Ok(())
}

pub fn delay(stage: usize, link: &Link, tag: (u64, usize)) {
    static SEED: LazyLock<Option<u64>> =
        LazyLock::new(|| env::var("TROUPE_LINK_DELAYS").ok()?.parse().ok());
    let Some(seed) = *SEED else { return };
    let message = format!("{:?}", (stage, link.stages, link.payload, tag));
    // Mostly short and sometimes long, so that stages overtake each other in many ways.
    let random = xxh3_64_with_seed(message.as_bytes(), seed);
    thread::sleep(Duration::from_micros(2000 >> (random % 12)));
}
