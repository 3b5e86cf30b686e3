//! Tries NCCL's operations on known numbers, with a thread for each GPU.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, after, never, select_biased, unbounded};

use crate::cluster::ClusterError;
use crate::device::cuda::NcclId;
use crate::device::{Call, Communicator, Device, DeviceError, DeviceId, Operation, Region, Result};
use crate::tensor::DType;

/// How long the GPUs of one process may take to join, or to end their trials.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// The sizes that are timed, until one takes [`LONG_ENOUGH`] and so is bound by the links.
const SIZES_BYTES: [usize; 3] = [1 << 20, 16 << 20, 128 << 20];
const LONG_ENOUGH: Duration = Duration::from_millis(1);

/// A GPU with room for an operation's input and result.
pub struct Trial {
    device: Box<dyn Device>,
    regions: [Region; 2],
}

impl Trial {
    pub fn on(gpu: usize, bytes: usize) -> Result<Self> {
        let mut device = DeviceId::Cuda(gpu).open(1)?;
        let regions = [device.allocate(bytes)?, device.allocate(bytes)?].map(|buffer| Region {
            buffer,
            offset_bytes: 0,
            bytes,
        });
        Ok(Self { device, regions })
    }

    /// Takes this rank's part in one operation of about so many `bytes`, and checks the result. It
    /// calls `ready` once the input is on the GPU, and returns the time from then on.
    pub fn run(
        &mut self,
        communicator: &Communicator,
        operation: Operation,
        bytes: usize,
        ready: impl FnOnce(),
    ) -> Result<Duration> {
        let Communicator { rank, ranks, .. } = *communicator;
        let part = bytes / size_of::<f32>() / ranks;
        // Their sums are exact in any order.
        let number = |rank: usize, index: usize| (1 + rank + index % 251) as f32;
        let sum = |index| (0..ranks).map(|rank| number(rank, index)).sum();
        let (all, peer) = (0..ranks * part, ranks - 1 - rank);
        let expected: Vec<f32> = match operation {
            Operation::AllReduce => all.clone().map(sum).collect(),
            Operation::ReduceScatter => (rank * part..(rank + 1) * part).map(sum).collect(),
            Operation::AllGather => all.clone().map(|at| number(at / part, at % part)).collect(),
            Operation::Receive => all.clone().map(|at| number(peer, at)).collect(),
            Operation::Send => vec![0.0; all.len()],
            Operation::Reduce | Operation::Broadcast => unreachable!("they have no trial"),
        };
        let own = if operation == Operation::AllGather { 0..part } else { all };
        let own = Vec::from_iter(own.map(|at| number(rank, at)));
        let input = Region { bytes: size_of_val(&own[..]), ..self.regions[0] };
        let result = Region { bytes: size_of_val(&expected[..]), ..self.regions[1] };
        let mut found = vec![0f32; expected.len()];
        self.device.upload(bytemuck::cast_slice(&own), input)?;
        self.device.upload(bytemuck::cast_slice(&found), result)?;
        self.device.synchronize()?;

        ready();
        let (began, nccl) = (Instant::now(), self.device.nccl().expect("it is a GPU"));
        let call = Call { result, ..Call::in_place(operation, peer, DType::F32, input) };
        let ticket = nccl.start(communicator, &[call])?;
        nccl.finish(ticket)?;
        self.device.synchronize()?;
        let took = began.elapsed();
        self.device.download(result, bytemuck::cast_slice_mut(&mut found))?;
        let wrong = || DeviceError::new(format!("a test {} gave a wrong result", operation.name()));
        (found == expected).then_some(took).ok_or_else(wrong)
    }
}

/// Checks NCCL's collectives among `gpus`, and gives the bytes a second that each GPU sends in each.
pub fn collective_speeds(gpus: &[usize]) -> Result<Vec<(Operation, f64)>> {
    let (id, ranks) = (NcclId::fresh()?, gpus.len());
    let (barrier, is_slow) = (Arc::new(Barrier::new(ranks)), Arc::new(AtomicBool::new(false)));
    let time = move |(rank, gpu)| {
        let mut trial = Trial::on(gpu, SIZES_BYTES[SIZES_BYTES.len() - 1])?;
        let communicator = Communicator::join(gpu, id, rank, ranks)?;
        let mut speeds = Vec::new();
        for bytes in SIZES_BYTES {
            speeds.clear();
            for operation in [Operation::AllReduce, Operation::ReduceScatter, Operation::AllGather]
            {
                // The first run may have to connect.
                let mut run = || trial.run(&communicator, operation, bytes, || _ = barrier.wait());
                let took = run()?.min(run()?);
                is_slow.fetch_or(took >= LONG_ENOUGH, Ordering::SeqCst);
                let laps = if operation == Operation::AllReduce { 2 } else { 1 };
                let sent = laps * (bytes - bytes / ranks);
                speeds.push((operation, sent as f64 / took.as_secs_f64()));
            }
            barrier.wait();
            if is_slow.load(Ordering::SeqCst) {
                break;
            }
        }
        communicator.abort();
        Ok(speeds)
    };
    let all = Vec::from_iter(gpus.iter().copied().enumerate());
    Ok(side_by_side(all, PATIENCE, &never(), time)?.swap_remove(0))
}

/// Does `work` for each item on a thread of its own, since NCCL blocks until all ranks have called it.
/// The first failure leaves the other threads behind, as does a hang or the closing of `ended`.
pub fn side_by_side<T: Send + 'static, U: Send + 'static>(
    items: Vec<T>,
    patience: Duration,
    ended: &Receiver<()>,
    work: impl Fn(T) -> Result<U> + Clone + Send + 'static,
) -> Result<Vec<U>> {
    let ((report, outcomes), deadline) = (unbounded(), after(patience));
    let mut results = Vec::from_iter(items.iter().map(|_| None));
    for (index, item) in items.into_iter().enumerate() {
        let (report, work) = (report.clone(), work.clone());
        let thread = thread::Builder::new().name("nccl".into());
        thread.spawn(move || _ = report.send((index, work(item)))).map_err(DeviceError::new)?;
    }
    drop(report);
    for _ in 0..results.len() {
        select_biased! {
            recv(ended) -> _ => return Err(DeviceError::new(ClusterError::Ended)),
            recv(outcomes) -> outcome => {
                let (index, result) = outcome.expect("no thread panics");
                results[index] = Some(result?);
            }
            recv(deadline) -> _ => return Err(hung(patience)),
        }
    }
    Ok(results.into_iter().flatten().collect())
}

fn hung(patience: Duration) -> DeviceError {
    DeviceError {
        cause: format!("NCCL did not come up within {}", humantime::format_duration(patience)),
        advice: Some(
            "NCCL_DEBUG=INFO says more, and NCCL_SOCKET_IFNAME chooses the network. PCIe's ACS or an \
             IOMMU can block traffic between GPUs. `pipeline.peer_copy = false` does without NCCL"
                .into(),
        ),
    }
}
