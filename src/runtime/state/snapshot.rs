//! A copy of a stage's state in host memory, made while training waits.
//!
//! So that the wait is little more than the bus needs, whole arenas are copied into memory that is
//! kept and already paged in. Cutting them into tensors is left to whoever reads the copy.

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use bytes::Bytes;
use crossbeam::channel::{Receiver, Sender, bounded};
use memmap2::MmapMut;

use super::tensors::{StateKind, part_name, tensor_name};
use crate::compile::Place;
use crate::device::{self, DeviceError};
use crate::plan::{HeldWeight, Role, StagePlan, overlap};
use crate::tensor::file::Tensors;
use crate::tensor::{Encoding, Stored};

/// The weights that the stage saves, in each version, then each of the optimizer's states for its shard.
pub struct Snapshot {
    plan: Arc<StagePlan>,
    bytes: Bytes,
}

impl Snapshot {
    pub fn tensors(&self) -> Tensors {
        let (store, mut rest) = (&self.plan.store, self.bytes.clone());
        let mut tensors = Tensors::new();
        for (kind, place) in parts(&self.plan) {
            let (saved, bytes) = (kind.saved_span(store), rest.split_to(place.bytes));
            for slot in store.with_role(Role::Owned).filter(|slot| kind.is_held_for(slot)) {
                let span = overlap(&slot.span, &saved);
                if !span.is_empty() {
                    let own =
                        bytes.slice(4 * (span.start - saved.start)..4 * (span.end - saved.start));
                    tensors.extend(unpadded(kind, slot, span.start - slot.span.start, &own));
                }
            }
        }
        tensors
    }
}

/// The host memory for one stage's snapshots. Each gives it back when its last tensor is dropped.
pub struct SnapshotBuffers {
    plan: Arc<StagePlan>,
    home: Sender<MmapMut>,
    spare: Receiver<MmapMut>,
    paging_in: Option<JoinHandle<()>>,
}

impl SnapshotBuffers {
    pub fn new(plan: Arc<StagePlan>) -> Self {
        let (home, spare) = bounded(1);
        Self { plan, home, spare, paging_in: None }
    }

    /// Pages the memory in on another thread. If that fails, the first snapshot says why.
    pub fn prepare(&mut self) {
        let (bytes, home) = (self.bytes(), self.home.clone());
        let page_in = move || {
            let Ok(mut pages) = allocate(bytes) else { return };
            pages.iter_mut().step_by(4096).for_each(|byte| *byte = 1);
            _ = home.try_send(pages);
        };
        self.paging_in = thread::Builder::new().name("page-in".into()).spawn(page_in).ok();
    }

    /// `download` copies one place of the device's memory.
    pub fn snapshot(
        &mut self,
        mut download: impl FnMut(StateKind, Place, &mut [u8]) -> device::Result<()>,
    ) -> device::Result<Snapshot> {
        self.paging_in.take().map(JoinHandle::join);
        let mut pages = self.spare.try_recv().or_else(|_| allocate(self.bytes()))?;
        let mut rest = &mut pages[..];
        for (kind, place) in parts(&self.plan) {
            download(kind, place, rest.split_off_mut(..place.bytes).expect("the parts fit"))?;
        }
        let loan = Loan { pages: Some(pages), home: self.home.clone() };
        Ok(Snapshot { plan: self.plan.clone(), bytes: Bytes::from_owner(loan) })
    }

    fn bytes(&self) -> usize {
        parts(&self.plan).map(|(_, place)| place.bytes).sum()
    }
}

struct Loan {
    /// `None` only while it is dropped.
    pages: Option<MmapMut>,
    home: Sender<MmapMut>,
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        self.pages.as_deref().unwrap_or_default()
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        // If the pool has other memory by now, or has been dropped, this memory is freed.
        self.pages.take().map(|pages| self.home.try_send(pages));
    }
}

fn allocate(bytes: usize) -> device::Result<MmapMut> {
    let pages = MmapMut::map_anon(bytes).map_err(|error| DeviceError {
        cause: format!("cannot allocate {bytes} bytes of main memory: {error}"),
        advice: Some("a checkpoint passes through main memory whole".into()),
    })?;
    // Only a hint, which saves page faults.
    #[cfg(target_os = "linux")]
    let _ = pages.advise(memmap2::Advice::HugePage);
    Ok(pages)
}

/// Each kind of tensor, and the place that holds all that the stage saves of it.
fn parts(plan: &StagePlan) -> impl Iterator<Item = (StateKind, Place)> {
    StateKind::all(plan)
        .map(move |kind| (kind, kind.place(&plan.store, &kind.saved_span(&plan.store))))
}

/// The tensor, or the part of it, that a run of its padded elements from `first` on amounts to.
/// `None` if they are all padding. Only a matrix is ever padded.
fn unpadded(
    kind: StateKind,
    slot: &HeldWeight,
    first: usize,
    bytes: &Bytes,
) -> Option<(String, Stored)> {
    let [kept, stride] =
        [&slot.shape, &slot.padded_shape].map(|x| x.iter().skip(1).product::<usize>());
    let (count, end) = (slot.shape.iter().product::<usize>(), first + bytes.len() / 4);
    let real_before = |at: usize| (at / stride * kept + (at % stride).min(kept)).min(count);
    let real = real_before(first)..real_before(end);
    let bytes = match kept == stride {
        true => bytes.slice(..4 * real.len()),
        false => {
            let row = |row: usize| {
                let own = overlap(&(row * stride..row * stride + kept), &(first..end));
                &bytes[4 * (own.start - first)..4 * (own.end - first)]
            };
            Vec::from_iter((0..count / kept).map(row)).concat().into()
        }
    };
    let (name, shape) = match real.len() {
        0 => return None,
        whole if whole == count => (tensor_name(kind.name, &slot.name), slot.shape.clone()),
        part => (part_name(kind.name, real.start, &slot.name), vec![part]),
    };
    Some((name, Stored::new(Encoding::F32, shape, bytes).expect("the sizes agree")))
}
