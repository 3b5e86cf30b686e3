//! The memory that a CPU device owns, and bounds-checked ways into it.
//!
//! A [`ByteSpan`], and each [`Grid`] made from one, is a pointer that knows its bounds. Two rules, kept
//! by this device's modules, make them safe to use:
//!
//! 1. None is used after its [`Pages`] are dropped. Buffers last as long as the device, and grids
//!    over a workspace are made afresh in each run.
//! 2. No job touches an element that another job of the same `Worker::run_jobs` writes.

use std::sync::Arc;

use bytes::Bytes;
use memmap2::{MmapMut, MmapRaw};

use super::grid::Grid;
use crate::compile::Operand;
use crate::device::{DeviceError, Result};
use crate::tensor::DType;

/// How many f32 a cache line holds.
pub const LINE_FLOATS: usize = 16;

/// Zeroed memory, which costs nothing until it is touched.
pub struct Pages(Arc<MmapRaw>);

impl Pages {
    pub fn new(bytes: usize) -> Result<Self> {
        let map = MmapMut::map_anon(bytes).map_err(|error| DeviceError {
            cause: format!("cannot allocate {bytes} bytes of main memory: {error}"),
            advice: Some("use smaller micro-batches, or a smaller model".into()),
        })?;
        // Only a hint, which spares strided loops their TLB misses: all works without it.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self(Arc::new(map.into())))
    }

    pub fn span(&self) -> ByteSpan {
        ByteSpan { start: self.0.as_mut_ptr(), bytes: self.0.len() }
    }

    pub fn size_bytes(&self) -> usize {
        self.0.len()
    }

    pub fn bytes(&mut self, offset_bytes: usize, bytes: usize) -> &mut [u8] {
        let ByteSpan { start, bytes } = self.span().part(offset_bytes, bytes);
        // SAFETY: the map is ours, and spans are used only while the device runs a program, which
        // borrows the whole device. A range that is lent is not written.
        unsafe { std::slice::from_raw_parts_mut(start, bytes) }
    }

    /// # Safety
    /// Nothing may write to the range while the result lives.
    pub unsafe fn lend(&self, offset_bytes: usize, bytes: usize) -> Bytes {
        struct Lent {
            span: ByteSpan,
            _pages: Arc<MmapRaw>,
        }
        // SAFETY: it only reads, from a map that it keeps alive.
        unsafe impl Send for Lent {}
        impl AsRef<[u8]> for Lent {
            fn as_ref(&self) -> &[u8] {
                // SAFETY: the span lies in the map, and the caller of `lend` keeps writers off it.
                unsafe { std::slice::from_raw_parts(self.span.start, self.span.bytes) }
            }
        }
        let span = self.span().part(offset_bytes, bytes);
        Bytes::from_owner(Lent { span, _pages: self.0.clone() })
    }
}

/// Part of some [`Pages`].
#[derive(Clone, Copy)]
pub struct ByteSpan {
    start: *mut u8,
    bytes: usize,
}

// SAFETY: by the module's second rule.
unsafe impl Sync for ByteSpan {}

impl ByteSpan {
    #[inline]
    pub fn part(self, offset_bytes: usize, bytes: usize) -> Self {
        assert!(offset_bytes <= self.bytes && bytes <= self.bytes - offset_bytes, "out of range");
        Self { start: self.start.wrapping_add(offset_bytes), bytes }
    }

    pub fn copy_to(self, to: Self) {
        assert_eq!(self.bytes, to.bytes);
        // SAFETY: both are that long, and the module's rules hold.
        unsafe { self.start.copy_to(to.start, self.bytes) }
    }

    pub fn read_into(self, bytes: &mut [u8]) {
        self.copy_to(Self { start: bytes.as_mut_ptr(), bytes: bytes.len() });
    }

    /// `offset` and `strides` count elements.
    #[inline]
    pub fn grid(self, dtype: DType, offset: usize, shape: [usize; 2], strides: [isize; 2]) -> Grid {
        let [down, across] = [0, 1].map(|axis| (shape[axis] as isize - 1) * strides[axis]);
        let first = offset as isize + down.min(0) + across.min(0);
        let last = offset as isize + down.max(0) + across.max(0);
        let inside = first >= 0 && (last as usize + 1) * dtype.bytes() <= self.bytes;
        assert!(inside || shape.contains(&0), "a task reaches outside its argument");
        assert!(self.start.addr() & (dtype.bytes() - 1) == 0, "an argument is misaligned");
        // SAFETY: its corners, and so all its elements, were just found aligned and inside.
        unsafe { Grid::new(self.start.wrapping_add(offset * dtype.bytes()), dtype, shape, strides) }
    }

    /// Splits a row-major f32 grid off the front, using up [`bytes_for`] its shape.
    pub fn take(&mut self, shape: [usize; 2]) -> Grid {
        let grid = self.grid(DType::F32, 0, shape, [shape[1] as isize, 1]);
        *self = self.part(bytes_for(shape), self.bytes - bytes_for(shape));
        grid
    }
}

/// The size of an f32 grid, in whole cache lines.
pub fn bytes_for([rows, columns]: [usize; 2]) -> usize {
    (rows * columns).next_multiple_of(LINE_FLOATS) * size_of::<f32>()
}

/// The grid over two `axes` of an operand, at these `(axis, index)` positions along the others.
pub fn section(
    arguments: &[ByteSpan],
    operand: &Operand,
    axes: [usize; 2],
    at: &[(usize, usize)],
) -> Grid {
    let view = &operand.view;
    let shift = at.iter().map(|&(axis, index)| view.axes[axis].stride * index as isize).sum();
    let axes = axes.map(|axis| view.axes[axis]);
    let (shape, strides) = (axes.map(|axis| axis.size), axes.map(|axis| axis.stride));
    let offset = view.offset.wrapping_add_signed(shift);
    arguments[operand.argument].grid(operand.dtype, offset, shape, strides)
}

/// A contiguous operand, as a grid that is `columns` wide.
pub fn matrix(arguments: &[ByteSpan], operand: &Operand, columns: usize) -> Grid {
    let shape = [operand.view.elements() / columns, columns];
    arguments[operand.argument].grid(operand.dtype, 0, shape, [columns as isize, 1])
}

/// An operand that is a vector, as a grid of one row.
pub fn vector(arguments: &[ByteSpan], operand: &Operand) -> Grid {
    let stride = operand.view.axes.last().map_or(0, |axis| axis.stride);
    let shape = [1, operand.view.elements()];
    arguments[operand.argument].grid(operand.dtype, operand.view.offset, shape, [0, stride])
}

/// Starts to bring a cache line in. The address need not be valid.
#[inline(always)]
pub fn prefetch(_address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE, and a prefetch cannot fault.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(_address.cast());
    }
}
