//! What NCCL's operations give, and the orders in which they may be issued. One thread drives all the
//! ranks, which also shows that no call waits for another rank.

use half::{bf16, f16};

use super::*;
use crate::library::api::nccl::*;

const ORDER: &str = "Order violation";
const DEADLOCK: [&str; 2] = [ORDER, "the ranks can deadlock"];
const F16: i32 = 6;
const F32: i32 = 7;
const BF16: i32 = 9;
const SUM: i32 = 0;
const MAX: i32 = 2;

/// One rank of a communicator, with a stream and 64 bytes of its own.
#[derive(Clone, Copy)]
struct Rank {
    gpu: i32,
    communicator: usize,
    stream: usize,
    memory: usize,
}

fn join<const N: usize>(gpus: [i32; N]) -> [Rank; N] {
    let (mut id, mut ranks) = (UniqueId([0; 128]), 0..);
    ncclGetUniqueId(&mut id);
    ncclGroupStart();
    let joined = gpus.map(|gpu| {
        enter(gpu);
        let communicator = output(|x| ncclCommInitRank(x, N as i32, id, ranks.next().unwrap()));
        Rank { gpu, communicator, stream: stream(), memory: allocate(64) }
    });
    ncclGroupEnd();
    joined
}

impl Rank {
    fn upload<T: bytemuck::Pod>(self, values: &[T]) {
        let bytes = bytemuck::cast_slice(values);
        enter(self.gpu);
        cuMemcpyHtoDAsync_v2(self.memory, pin(bytes, PORTABLE), bytes.len(), self.stream);
    }

    fn download<T: bytemuck::Pod>(self) -> T {
        enter(self.gpu);
        let host = pin(&[0; 64], PORTABLE);
        cuMemcpyDtoHAsync_v2(host, self.memory, 64, self.stream);
        cuStreamSynchronize(self.stream);
        // SAFETY: the copy has ended, and each `T` here is at most 64 bytes.
        unsafe { (host as *const T).read_unaligned() }
    }

    fn all_reduce(self, count: usize, ty: i32, op: i32) {
        ncclAllReduce(self.memory, self.memory, count, ty, op, self.communicator, self.stream);
    }

    fn all_gather(self, rank: usize) {
        ncclAllGather(self.memory + 4 * rank, self.memory, 1, F32, self.communicator, self.stream);
    }

    fn send(self, count: usize, peer: i32) {
        ncclSend(self.memory, count, F32, peer, self.communicator, self.stream);
    }

    /// Into the memory that follows what a send of `count` reads.
    fn receive(self, count: usize, peer: i32) {
        ncclRecv(self.memory + 4 * count, count, F32, peer, self.communicator, self.stream);
    }
}

#[test]
fn a_reduce_scatter_and_an_all_gather_in_a_graph_give_the_sum_at_each_replay() {
    assert_allowed(&[], || {
        let ranks = join([0, 1, 2]);
        for (index, rank @ Rank { memory, communicator, stream, .. }) in
            ranks.into_iter().enumerate()
        {
            rank.upload(&[1.0, 10.0, 100.0].map(|x| x * (index + 1) as f32));
            let graph = capture(stream, || {
                ncclReduceScatter(memory, memory + 4 * index, 1, F32, SUM, communicator, stream);
                rank.all_gather(index);
            });
            cuGraphLaunch(graph, stream);
            cuGraphLaunch(graph, stream);
        }
        assert_eq!(ranks.map(Rank::download::<[f32; 3]>), [[18.0, 180.0, 1800.0]; 3]);
    });
}

#[test]
fn an_all_reduce_rounds_as_its_type_does() {
    fn check<T: bytemuck::Pod + PartialEq + std::fmt::Debug>(
        ty: i32,
        narrow: fn(f32) -> T,
        widen: fn(T) -> f32,
    ) {
        let inputs = [[1.0, -3.5, 1e-6, 6e4], [0.0123, 0.3, 2e-6, 6e4]].map(|x| x.map(narrow));
        for (op, combine) in [(SUM, (|a, b| a + b) as fn(f32, f32) -> f32), (MAX, f32::max)] {
            let ranks = join([0, 1]);
            for (rank, input) in ranks.into_iter().zip(inputs) {
                rank.upload(&input);
                rank.all_reduce(4, ty, op);
            }
            let expected =
                [0, 1, 2, 3].map(|i| narrow(combine(widen(inputs[0][i]), widen(inputs[1][i]))));
            assert_eq!(ranks.map(Rank::download::<[T; 4]>), [expected; 2]);
        }
    }
    assert_allowed(&[], || {
        check(F32, |x| x, |x| x);
        check(BF16, bf16::from_f32, bf16::to_f32);
        check(F16, f16::from_f32, f16::to_f32);
    });
}

#[test]
fn a_communicators_collectives_must_match_in_order() {
    assert_fault_caught(&[ORDER, "AllReduce(Sum) of 4 F32", "AllGather of 1 F32"], |is_faulty| {
        let [a, b] = join([0, 1]);
        a.all_reduce(4, F32, SUM);
        a.all_gather(0);
        is_faulty.then(|| b.all_gather(1));
        b.all_reduce(4, F32, SUM);
    });
}

#[test]
fn messages_must_match_in_order() {
    assert_fault_caught(
        &[ORDER, "message 0 from rank 0 to rank 1", "2 F32", "3 F32"],
        |is_faulty| {
            let [a, b] = join([0, 1]);
            [2, 3].into_iter().for_each(|count| a.send(count, 1));
            (if is_faulty { [3, 2] } else { [2, 3] })
                .into_iter()
                .for_each(|count| b.receive(count, 0));
        },
    );
}

#[test]
fn gpus_must_take_collectives_of_two_communicators_in_one_order_even_on_two_streams() {
    assert_fault_caught(&DEADLOCK, |is_faulty| {
        let ([a, b], [c, d]) = (join([0, 1]), join([0, 1]));
        let order = if is_faulty { [a, c, d, b] } else { [a, c, b, d] };
        order.into_iter().for_each(|rank| rank.all_reduce(4, F32, SUM));
    });
}

#[test]
fn two_ranks_may_both_send_first_only_within_a_group() {
    assert_fault_caught(&DEADLOCK, |is_faulty| {
        let ranks = join([0, 1]);
        for (rank, peer) in ranks.into_iter().zip([1, 0]) {
            rank.upload(&[rank.gpu as f32 + 5.0]);
            (!is_faulty).then(|| ncclGroupStart());
            rank.send(1, peer);
            rank.receive(1, peer);
            (!is_faulty).then(|| ncclGroupEnd());
        }
        assert_eq!(ranks.map(Rank::download::<[f32; 2]>), [[5.0, 6.0], [6.0, 5.0]]);
    });
}

#[test]
fn a_ring_of_messages_deadlocks_if_each_gpu_sends_first_even_on_two_streams() {
    assert_fault_caught(&DEADLOCK, |is_faulty| {
        let channels = [[0, 1], [1, 2], [2, 0]].map(join);
        for gpu in 0..3 {
            let (sender, receiver) = (channels[gpu][0], channels[(gpu + 2) % 3][1]);
            let mut calls: [&dyn Fn(); 2] = [&|| sender.send(1, 1), &|| receiver.receive(1, 0)];
            calls.rotate_left(usize::from(!is_faulty && gpu == 1));
            calls.into_iter().for_each(|call| call());
        }
    });
}

#[test]
fn ranks_must_group_their_collectives_alike() {
    assert_fault_caught(&[ORDER, "as call 0 of a group of 2"], |is_faulty| {
        for Rank { gpu, memory, communicator, stream } in join([0, 1]) {
            let is_grouped = !is_faulty || gpu == 0;
            is_grouped.then(|| ncclGroupStart());
            for at in [memory, memory + 4] {
                ncclAllReduce(at, at, 1, F32, SUM, communicator, stream);
            }
            is_grouped.then(|| ncclGroupEnd());
        }
    });
}

#[test]
fn a_reduce_changes_only_its_root_and_a_broadcast_all_the_others() {
    assert_allowed(&[], || {
        let ranks = join([0, 1, 2]);
        for rank @ Rank { gpu, memory, communicator, stream } in ranks {
            rank.upload(&[1.0, 10.0].map(|x| x * (gpu + 1) as f32));
            ncclReduce(memory, memory, 1, F32, SUM, 1, communicator, stream);
            ncclBroadcast(memory + 4, memory + 4, 1, F32, 2, communicator, stream);
        }
        assert_eq!(ranks.map(Rank::download::<[f32; 2]>), [[1.0, 30.0], [6.0, 30.0], [3.0, 30.0]]);
    });
}

#[test]
fn a_send_ends_only_with_its_receive_or_an_abort() {
    assert_allowed(&[], || {
        let [a, b] = join([0, 1]);
        enter(0);
        let ends: [&dyn Fn(); 2] = [&|| b.receive(1, 0), &|| _ = ncclCommAbort(a.communicator)];
        for end in ends {
            a.send(1, 1);
            let sent = record(a.stream);
            assert_eq!([cuEventQuery(sent), cuEventQuery(sent)], [NOT_READY; 2]);
            end();
            assert_eq!(cuEventQuery(sent), 0);
        }
    });
}

#[test]
fn a_collective_that_a_rank_never_issues_does_not_hang() {
    assert_caught(&[("PATIENCE_SECONDS", 1)], &[ORDER, "to start collective 1"], || {
        let [a, _] = join([0, 1]);
        a.all_reduce(4, F32, SUM);
        a.download::<f32>();
    });
}

#[test]
fn a_collective_keeps_the_other_rules_too() {
    assert_caught(&[], &["Context violation", "2 ranks are on cuda:0"], || _ = join([0, 0]));
    type Fault = fn([Rank; 2]);
    let faults: [(&str, Fault); 5] = [
        ("is given a stream of cuda:1", |[a, b]| Rank { stream: b.stream, ..a }.send(1, 1)),
        ("reads memory of cuda:1", |[a, b]| Rank { memory: b.memory, ..a }.send(1, 1)),
        ("bytes 0..68 of an allocation of 64", |[a, _]| a.all_reduce(17, F32, SUM)),
        ("overlap, but not in place", |[a, _]| a.all_gather(1)),
        ("nothing orders it after ncclAllReduce", |[_, b]| {
            b.all_reduce(4, F32, SUM);
            fill(b.memory, 4, stream());
        }),
    ];
    for (words, fault) in faults {
        assert_caught(&[], &[words], || fault(join([0, 1])));
    }
}
