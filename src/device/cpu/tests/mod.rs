//! Hand-built work against plain f64 loops, at sizes that cross the edges of tiles and jobs.

mod attention;
mod kernel;
mod matmul;

use half::{bf16, f16};

use super::Cpu;
use crate::compile::{ALIGNMENT_BYTES, Arena, Operand, Place, Program, Task, Work};
use crate::device::{Device, Region};
use crate::graph::random;
use crate::tensor::{DType, Scalar, View};

/// The arguments of one task, as f64.
#[derive(Clone, Default)]
struct Memory {
    dtypes: Vec<DType>,
    values: Vec<Vec<f64>>,
}

impl Memory {
    fn add(&mut self, dtype: DType, values: impl IntoIterator<Item = f64>) -> usize {
        self.dtypes.push(dtype);
        self.values.push(values.into_iter().map(|x| decode(dtype, &encode(dtype, x))).collect());
        self.values.len() - 1
    }

    /// An argument of numbers between −2 and 2.
    fn noise(&mut self, dtype: DType, view: View) -> Operand {
        let key = self.values.len() as i64;
        let draw = |i| f64::from(random(key, i as i64)) * 4.0 - 2.0;
        let values =
            (0..view.end()).map(draw).map(|x| if dtype == DType::Bool { x.max(0.0) } else { x });
        Operand { argument: self.add(dtype, values), dtype, view }
    }

    fn operand(&mut self, dtype: DType, shape: &[usize], values: &[f64]) -> Operand {
        let argument = self.add(dtype, values.iter().copied());
        Operand { argument, dtype, view: View::contiguous(shape) }
    }

    fn read(&self, operand: &Operand) -> Vec<f64> {
        let at = |i| self.values[operand.argument][operand.view.position(i)];
        (0..operand.view.elements()).map(at).collect()
    }

    /// The arguments after `work`, which one thread and three must agree on to the last bit.
    fn after(&self, work: &Work) -> Self {
        let [alone, together] = [1, 3].map(|threads| self.run(work, threads));
        assert!(alone == together, "the number of threads changed the result");
        let numbers = |(bytes, &dtype): (&Vec<u8>, &DType)| {
            bytes.chunks(dtype.bytes()).map(|bytes| decode(dtype, bytes)).collect()
        };
        Self { values: alone.iter().zip(&self.dtypes).map(numbers).collect(), ..self.clone() }
    }

    fn run(&self, work: &Work, threads: usize) -> Vec<Vec<u8>> {
        let mut contents: Vec<Vec<u8>> = (self.values.iter().zip(&self.dtypes))
            .map(|(values, &dtype)| values.iter().flat_map(|&x| encode(dtype, x)).collect())
            .collect();
        let mut end = 0;
        let place = |bytes: &Vec<u8>| {
            let place = Place::on_device(Arena::Scratch, end, bytes.len());
            end += bytes.len().next_multiple_of(ALIGNMENT_BYTES);
            place
        };
        let places: Vec<_> = contents.iter().map(place).collect();
        let task = Task {
            is_for_weights: false,
            work: work.clone(),
            arguments: places.clone(),
            layer: String::new(),
            position: 0,
        };

        let mut cpu = Cpu::new(threads).unwrap();
        let buffer = cpu.allocate(end).unwrap();
        let region = |at: &Place| Region { buffer, offset_bytes: at.offset_bytes, bytes: at.bytes };
        for (bytes, place) in contents.iter().zip(&places) {
            cpu.upload(bytes, region(place)).unwrap();
        }
        let loaded = cpu.load(&[&Program { tasks: vec![task] }]).unwrap();
        let mut arenas = crate::device::Arenas::default();
        arenas[(Arena::Scratch, crate::compile::Residence::Device)] = Some(buffer);
        let bound = cpu.bind(loaded[0], &arenas).unwrap();
        cpu.run(bound).unwrap();
        for (bytes, place) in contents.iter_mut().zip(&places) {
            cpu.download(region(place), bytes).unwrap();
        }
        contents
    }
}

fn encode(dtype: DType, x: f64) -> Vec<u8> {
    match dtype {
        DType::F32 => (x as f32).to_ne_bytes().into(),
        DType::Bf16 => bf16::from_f64(x).to_ne_bytes().into(),
        DType::F16 => f16::from_f64(x).to_ne_bytes().into(),
        DType::I8 => (x as i8).to_ne_bytes().into(),
        DType::E4m3 | DType::E5m2 => unimplemented!("tests/graph has the FP8 cases"),
        DType::I64 => (x as i64).to_ne_bytes().into(),
        DType::Bool => vec![Scalar::Float(x).as_bool().into()],
    }
}

fn decode(dtype: DType, bytes: &[u8]) -> f64 {
    match dtype {
        DType::F32 => bytemuck::pod_read_unaligned::<f32>(bytes).into(),
        DType::Bf16 => bytemuck::pod_read_unaligned::<bf16>(bytes).into(),
        DType::F16 => bytemuck::pod_read_unaligned::<f16>(bytes).into(),
        DType::I8 => (bytes[0] as i8).into(),
        DType::E4m3 | DType::E5m2 => unimplemented!("tests/graph has the FP8 cases"),
        DType::I64 => bytemuck::pod_read_unaligned::<i64>(bytes) as f64,
        DType::Bool => bytes[0].into(),
    }
}

/// Errors are measured against the largest finite value expected, which allows for cancellation.
#[track_caller]
fn assert_close(actual: &[f64], expected: &[f64], dtype: DType, case: impl std::fmt::Debug) {
    let largest = expected.iter().filter(|x| x.is_finite()).fold(1.0, |a: f64, b| a.max(b.abs()));
    let tolerance = largest * if dtype == DType::Bf16 { 1.0 / 128.0 } else { 1e-5 };
    assert_eq!(actual.len(), expected.len());
    for (index, (a, b)) in actual.iter().zip(expected).enumerate() {
        let close = a == b || (a - b).abs() <= tolerance || (a.is_nan() && b.is_nan());
        assert!(close, "element {index} is {a}, not {b}, in {case:?}");
    }
}

#[test]
fn gather_counts_from_the_end_and_marks_a_missing_row() {
    for (dtype, missing) in [(DType::F32, f64::NAN), (DType::Bf16, f64::NAN), (DType::I64, 0.0)] {
        let mut memory = Memory::default();
        let table = memory.operand(dtype, &[3, 2], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
        let indices = memory.operand(DType::I64, &[4], &[1.0, -1.0, 3.0, -4.0]);
        let out = memory.noise(dtype, View::contiguous(&[4, 2]));
        let result = memory.after(&Work::Gather { table, indices, out: out.clone() }).read(&out);
        let expected = [3.0, 4.0, 5.0, 6.0, missing, missing, missing, missing];
        assert_close(&result, &expected, DType::F32, dtype);
    }
}

#[test]
fn scatter_adds_repeated_rows_and_skips_missing_ones() {
    for dtype in [DType::F32, DType::Bf16, DType::I64] {
        let mut memory = Memory::default();
        let table = memory.operand(dtype.widened(), &[2, 1], &[10.0, 20.0]);
        let indices = memory.operand(DType::I64, &[4], &[1.0, -1.0, 2.0, 0.0]);
        let updates = memory.operand(dtype, &[4, 1], &[1.0, 2.0, 4.0, 8.0]);
        let work = Work::ScatterAdd { table: table.clone(), indices, updates };
        assert_eq!(memory.after(&work).read(&table), [18.0, 23.0]);
    }
}

#[test]
fn running_totals_restart_on_each_row() {
    for dtype in [DType::F32, DType::I64] {
        let mut memory = Memory::default();
        let input = memory.operand(dtype, &[2, 3], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
        let work = Work::CumulativeSum { input: input.clone(), out: input.clone() };
        assert_eq!(memory.after(&work).read(&input), [1.0, 3.0, 6.0, 4.0, 9.0, 15.0]);
    }
}

#[test]
fn memory_that_cannot_be_had_is_an_error() {
    assert!(Cpu::new(1).unwrap().allocate(1 << 60).is_err());
}

#[test]
#[should_panic(expected = "panicked")]
fn a_panic_in_one_job_does_not_leave_the_other_threads_waiting() {
    super::WorkerPool::new(3)
        .unwrap()
        .run(|worker| worker.run_jobs(9, |job, _| assert!(job != 4, "panicked")));
}
