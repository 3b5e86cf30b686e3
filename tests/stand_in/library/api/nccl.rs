//! NCCL, with blocking communicators.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Once};
use std::{process, thread};

use super::super::contexts::{Handle, Handles, current_gpu};
use super::super::machine::{gpus, wait_until};
use super::super::memory::Address;
use super::super::nccl::{Call, Communicator, ElementType, Operation, Reduction};
use super::super::report::{FUNCTION, Rule, fail, require};
use super::super::work::{Effect, Work};

static COMMUNICATORS: Mutex<Handles<Arc<Communicator>>> =
    Mutex::new(Handles::new("a communicator"));

/// An `ncclUniqueId`, which holds the communicator's name.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// The calls that wait for the end of a thread's outermost group.
#[derive(Default)]
struct Group {
    depth: usize,
    joins: Vec<Call>,
    /// By stream.
    calls: BTreeMap<Handle, Vec<Call>>,
}

thread_local! {
    static GROUP: RefCell<Group> = RefCell::default();
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString() -> *const c_char {
    // troupe looks for this banner in the library's file.
    c"NCCL version 2.28.9+cuda13.0".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError() -> *const c_char {
    c"".as_ptr()
}

functions! {
    fn ncclGetVersion(version: &mut i32) { *version = 22809 }
    fn ncclGroupStart() { GROUP.with_borrow_mut(|group| group.depth += 1) }

    fn ncclGroupEnd() {
        require!(GROUP.with_borrow(|group| group.depth > 0), Usage, "no group has started");
        add_to_group(|group| group.depth -= 1);
    }

    fn ncclGetUniqueId(id: &mut UniqueId) {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        let name = format!("communicator {}-{number}\0", process::id());
        id.0[..name.len()].copy_from_slice(name.as_bytes());
    }

    fn ncclCommInitRank(handle: &mut Handle, ranks: i32, id: UniqueId, rank: i32) {
        *handle = join(ranks, id, rank);
    }

    fn ncclCommInitRankConfig(handle: &mut Handle, ranks: i32, id: UniqueId, rank: i32) {
        *handle = join(ranks, id, rank);
    }

    fn ncclCommGetAsyncError(handle: Handle, status: &mut i32) {
        COMMUNICATORS.lock().unwrap().any(handle);
        *status = 0;
    }

    fn ncclCommDestroy(handle: Handle) { COMMUNICATORS.lock().unwrap().destroy(handle) }

    fn ncclCommAbort(handle: Handle) {
        let mut communicators = COMMUNICATORS.lock().unwrap();
        communicators.own(handle).is_aborted.store(true, Ordering::Relaxed);
        communicators.destroy(handle);
    }

    fn ncclSend(from: Address, count: usize, ty: i32, peer: i32, handle: Handle, stream: Handle) {
        call(Operation::Send { to: peer as usize }, [from, 0], count, ty, handle, stream);
    }

    fn ncclRecv(to: Address, count: usize, ty: i32, peer: i32, handle: Handle, stream: Handle) {
        call(Operation::Receive { from: peer as usize }, [0, to], count, ty, handle, stream);
    }

    fn ncclAllReduce(
        from: Address, to: Address, count: usize, ty: i32, op: i32, handle: Handle, stream: Handle
    ) {
        call(Operation::AllReduce(Reduction::new(op)), [from, to], count, ty, handle, stream);
    }

    fn ncclReduceScatter(
        from: Address, to: Address, count: usize, ty: i32, op: i32, handle: Handle, stream: Handle
    ) {
        call(Operation::ReduceScatter(Reduction::new(op)), [from, to], count, ty, handle, stream);
    }

    fn ncclReduce(
        from: Address, to: Address, count: usize, ty: i32, op: i32, root: i32, handle: Handle,
        stream: Handle
    ) {
        let operation = Operation::Reduce { reduction: Reduction::new(op), root: root as usize };
        call(operation, [from, to], count, ty, handle, stream);
    }

    fn ncclBroadcast(
        from: Address, to: Address, count: usize, ty: i32, root: i32, handle: Handle, stream: Handle
    ) {
        call(Operation::Broadcast { root: root as usize }, [from, to], count, ty, handle, stream);
    }

    fn ncclAllGather(
        from: Address, to: Address, count: usize, ty: i32, handle: Handle, stream: Handle
    ) {
        call(Operation::AllGather, [from, to], count, ty, handle, stream);
    }
}

fn join(ranks: i32, id: UniqueId, rank: i32) -> Handle {
    // A GPU goes on with its work while no thread of its process calls the driver.
    static BACKGROUND: Once = Once::new();
    BACKGROUND.call_once(|| {
        thread::spawn(|| {
            FUNCTION.set("queued work");
            wait_until(|gpus| {
                gpus.progress();
                false
            });
        });
    });
    let communicator = Arc::new(Communicator {
        id: CStr::from_bytes_until_nul(&id.0).unwrap().to_str().unwrap().into(),
        rank: rank as usize,
        ranks: ranks as usize,
        gpu: current_gpu(),
        is_aborted: false.into(),
    });
    let handle = COMMUNICATORS.lock().unwrap().create(communicator.clone());
    let (operation, element) = (Operation::Join, ElementType::U8);
    let call = Call { communicator, operation, element, count: 0, from: 0, to: 0 };
    call.check();
    add_to_group(|group| group.joins.push(call));
    handle
}

/// NCCL enters the communicator's context itself, but the stream must be of that context.
fn call(
    operation: Operation,
    [from, to]: [Address; 2],
    count: usize,
    ty: i32,
    handle: Handle,
    stream: Handle,
) {
    let communicator = COMMUNICATORS.lock().unwrap().any(handle).1.clone();
    let (own, gpu) = (communicator.gpu, gpus().streams.any(stream).0);
    require!(own == gpu, Context, "a communicator of cuda:{own} is given a stream of cuda:{gpu}");
    let call = Call { communicator, operation, element: ElementType::new(ty), count, from, to };
    call.check();
    add_to_group(|group| group.calls.entry(stream).or_default().push(call));
}

/// Changes the thread's group, and issues its calls unless it is still open.
fn add_to_group(change: impl FnOnce(&mut Group)) {
    GROUP.with_borrow_mut(change);
    if GROUP.with_borrow(|group| group.depth > 0) {
        return;
    }
    let Group { joins, calls, .. } = GROUP.take();
    if !joins.is_empty() {
        let mut exchanges = gpus().order.issue(&joins, None);
        wait_until(|gpus| {
            exchanges.retain_mut(|exchange| !exchange.try_to_end(&mut gpus.memory));
            exchanges.is_empty()
        });
    }
    for (stream, calls) in calls {
        let accesses = calls.iter().flat_map(Call::accesses).collect();
        let is_uniform = calls.iter().all(|call| call.function() == calls[0].function());
        let name = if is_uniform { calls[0].function() } else { "a group of NCCL's calls" };
        let work = Work { name: name.into(), accesses, effect: Effect::Nccl(calls) };
        gpus().enqueue_within_reach(stream, work);
    }
}
