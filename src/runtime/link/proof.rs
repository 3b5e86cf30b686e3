//! Proves a route between two devices by sending known bytes along it. On some boards a peer copy
//! reports success and delivers nothing, or never ends.

use std::hash::{BuildHasher, RandomState};
use std::thread;
use std::time::Duration;

use crossbeam::channel::{RecvTimeoutError, unbounded};

use crate::device::{Device, DeviceError, DeviceId, Region, Result, Route, TransferBuffer};
use crate::plan;

/// The longest that a proof's copy may take, unless `pipeline.timeout` is shorter.
const PATIENCE: Duration = Duration::from_secs(30);

/// The fastest route that the settings allow on which a pattern arrives whole.
pub fn proven_route(from: DeviceId, to: DeviceId, settings: &plan::Settings) -> Result<Route> {
    let patience = PATIENCE.min(settings.timeout);
    let is_allowed = |route: &&Route| settings.peer_copy || **route != Route::Peer;
    let mut failure = DeviceError::new("no route was tried");
    for &route in Route::between(from, to).iter().filter(is_allowed) {
        match prove(route, from, to, patience) {
            Some(Ok(())) => return Ok(route),
            Some(Err(error)) => failure = error,
            // The copy still holds the GPUs, so no other route can be tried in this process.
            None => {
                failure = hung(route, patience);
                break;
            }
        }
    }
    let cause = format!("cannot move tensors from {from} to {to}: {failure}");
    Err(DeviceError { cause, ..failure })
}

/// `None` if the copy has not ended within `patience`. Opening the devices may take any time.
fn prove(route: Route, from: DeviceId, to: DeviceId, patience: Duration) -> Option<Result<()>> {
    if route == Route::Host {
        return Some(Ok(()));
    }
    let (opened, has_opened) = unbounded::<()>();
    let (report, outcome) = unbounded();
    let copy = move || {
        let mut sender = Prover::on(from)?;
        let mut receiver = Prover::on(to)?;
        let mut transfer_buffer = TransferBuffer::new(route, from, to, Prover::BYTES)?;
        drop(opened);
        let pattern = Pattern { salt: RandomState::new().hash_one(()), bytes: Prover::BYTES };
        sender.pack(&mut transfer_buffer, pattern)?;
        receiver.check(&mut transfer_buffer, pattern)
    };
    thread::spawn(move || report.send(copy()));
    _ = has_opened.recv();
    match outcome.recv_timeout(patience) {
        Ok(outcome) => Some(outcome),
        Err(RecvTimeoutError::Timeout) => None,
        Err(RecvTimeoutError::Disconnected) => panic!("the proof of a route panicked"),
    }
}

fn hung(route: Route, patience: Duration) -> DeviceError {
    let advice = match route {
        Route::Peer => {
            "set `pipeline.peer_copy = false` to go through host memory; PCIe's ACS or an IOMMU \
             can block traffic between GPUs"
        }
        _ => "check the GPU with `nvidia-smi`",
    };
    DeviceError {
        cause: format!("a test copy did not end within {}", humantime::format_duration(patience)),
        advice: Some(advice.into()),
    }
}

/// Known bytes.
#[derive(Clone, Copy)]
pub struct Pattern {
    /// Each proof needs its own: a GPU's fresh memory may still hold an earlier proof's pattern.
    pub salt: u64,
    pub bytes: usize,
}

impl Pattern {
    fn content(self) -> Vec<u8> {
        let word = |index: u64| index.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ self.salt;
        (1..).flat_map(|index| word(index).to_le_bytes()).take(self.bytes).collect()
    }
}

/// A device that sends a pattern, or checks one.
pub struct Prover {
    device: Box<dyn Device>,
    region: Region,
}

impl Prover {
    /// The size of the longest pattern.
    pub const BYTES: usize = 1 << 18;

    pub fn on(device: DeviceId) -> Result<Self> {
        let mut device = device.open(1)?;
        let buffer = device.allocate(Self::BYTES)?;
        Ok(Self { device, region: Region { buffer, offset_bytes: 0, bytes: Self::BYTES } })
    }

    pub fn pack(&mut self, transfer_buffer: &mut TransferBuffer, pattern: Pattern) -> Result<()> {
        let region = Region { bytes: pattern.bytes, ..self.region };
        self.device.upload(&pattern.content(), region)?;
        self.device.pack(&[region], transfer_buffer)
    }

    pub fn check(&mut self, transfer_buffer: &mut TransferBuffer, pattern: Pattern) -> Result<()> {
        let region = Region { bytes: pattern.bytes, ..self.region };
        let mut arrived = vec![0; pattern.bytes];
        self.device.upload(&arrived, region)?;
        self.device.unpack(transfer_buffer, &[region])?;
        self.device.download(region, &mut arrived)?;
        if arrived != pattern.content() {
            return Err(DeviceError::new("a test pattern arrived changed"));
        }
        Ok(())
    }
}
