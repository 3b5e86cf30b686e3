//! A transfer buffer's trip from one device to another, by each route: `cargo bench --bench links`.
//!
//! A trip is packing, unpacking and waiting for the receiver, so nothing overlaps as it would in a
//! pipeline. Both ends are on one thread. GPUs take part if there are any.

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use troupe::device::DeviceId::{self, Cpu, Cuda};
use troupe::device::{Region, Route, TransferBuffer, cuda};

const SIZES_KIB: [usize; 3] = [4, 1024, 32 * 1024];

criterion_group!(benches, trips);
criterion_main!(benches);

fn trips(criterion: &mut Criterion) {
    let gpus = cuda::gpus().unwrap();
    let devices = || gpus.iter().take(2).map(|gpu| Cuda(gpu.index)).chain([Cpu]);
    for (from, to) in devices().flat_map(|from| devices().map(move |to| (from, to))) {
        let mut group = criterion.benchmark_group(format!("{from} to {to}"));
        for &route in Route::between(from, to) {
            for kib in SIZES_KIB {
                let id = BenchmarkId::new(format!("{route:?}"), format!("{kib} KiB"));
                let mut run = trip(route, from, to, kib * 1024);
                group.throughput(Throughput::Bytes(kib as u64 * 1024));
                group.bench_function(id, |bencher| bencher.iter(&mut run));
            }
        }
    }
}

fn trip(route: Route, from: DeviceId, to: DeviceId, bytes: usize) -> impl FnMut() {
    let [(mut sender, source), (mut receiver, destination)] = [from, to].map(|id| {
        let mut device = id.open(1).unwrap();
        let region = Region { buffer: device.allocate(bytes).unwrap(), offset_bytes: 0, bytes };
        // Pages that were never written all map to one page of zeros, which stays in the cache.
        device.upload(&vec![1; bytes], region).unwrap();
        (device, region)
    });
    let mut transfer_buffer = TransferBuffer::new(route, from, to, bytes).unwrap();
    move || {
        sender.pack(&[source], &mut transfer_buffer).unwrap();
        receiver.unpack(&mut transfer_buffer, &[destination]).unwrap();
        receiver.synchronize().unwrap();
    }
}
