//! The driver. It is stricter than the real one about contexts: but for an event that is waited for
//! or queried, every handle must be of the current context, as troupe's wrappers promise.

use std::ffi::{CStr, c_char};
use std::sync::{Arc, Mutex, MutexGuard};

use super::super::capture::Graph;
use super::super::contexts::{self, Handle, Handles, current_gpu, gpu_of};
use super::super::gpus::Event;
use super::super::kernels::{Kernel, TensorMap};
use super::super::machine::{gpus, wait_until};
use super::super::memory::{Access, Address, Owner, capacity_bytes};
use super::super::report::{Rule, fail, note, require};
use super::super::settings::setting;
use super::super::work::{Effect, Work};

const INVALID_DEVICE: i32 = 101;
const PEER_ACCESS_UNSUPPORTED: i32 = 217;
pub const NOT_READY: i32 = 600;
const PEER_ACCESS_ALREADY_ENABLED: i32 = 704;

pub const PORTABLE: u32 = 1;
const NON_BLOCKING: u32 = 1;
const DISABLE_TIMING: u32 = 2;
const RECORD_EXTERNAL: u32 = 1;

struct Code {
    /// Each holds its source, which is what the stand-in's NVRTC gives as a cubin.
    modules: Handles<String>,
    /// Each with its module.
    kernels: Handles<(Handle, Kernel)>,
    graphs: Handles<Arc<Graph>>,
}

fn code() -> MutexGuard<'static, Code> {
    static CODE: Mutex<Code> = Mutex::new(Code {
        modules: Handles::new("a module"),
        kernels: Handles::new("a kernel"),
        graphs: Handles::new("a graph"),
    });
    CODE.lock().unwrap()
}

// Devices and contexts.
functions! {
    fn cuInit() {}
    fn cuGetErrorString() {}
    fn cuDriverGetVersion(version: &mut i32) { *version = setting("DRIVER", 13000) as i32 }
    fn cuDeviceGetCount(count: &mut i32) { *count = setting("GPUS", 1) as i32 }
    fn cuDeviceGetName(name: &mut [u8; 9]) { *name = *b"Stand-in\0" }
    fn cuDeviceGetUuid_v2(uuid: &mut [u8; 16], device: i32) { *uuid = [device as u8; 16] }
    fn cuDeviceTotalMem_v2(bytes: &mut usize) { *bytes = capacity_bytes() }

    fn cuDeviceGet(device: &mut i32, index: i32) {
        if index as usize >= setting("GPUS", 1) {
            return INVALID_DEVICE;
        }
        *device = index;
    }

    fn cuDeviceGetAttribute(value: &mut i32, attribute: i32) {
        let architecture = setting("SM", 90) as i32;
        *value = match attribute {
            16 => 128, // Multiprocessors.
            75 => architecture / 10,
            76 => architecture % 10,
            _ => fail(Rule::Usage, format_args!("the stand-in lacks attribute {attribute}")),
        }
    }

    fn cuDevicePrimaryCtxRetain(context: &mut Handle, device: i32) {
        *context = contexts::retain(device as usize);
    }

    fn cuDevicePrimaryCtxRelease_v2(device: i32) {
        let gpu = device as usize;
        let is_safe = contexts::release(gpu) || gpus().memory.allocated_bytes(gpu) == 0;
        require!(is_safe, Context, "the context of cuda:{gpu} ends while it holds memory");
    }

    fn cuCtxSetCurrent(context: Handle) { contexts::enter(context) }

    /// Access is granted in one direction only.
    fn cuCtxEnablePeerAccess(peer: Handle) {
        if setting("PEER", 1) == 0 {
            return PEER_ACCESS_UNSUPPORTED;
        }
        if !gpus().memory.peers.insert([current_gpu(), gpu_of(peer)]) {
            return PEER_ACCESS_ALREADY_ENABLED;
        }
    }
}

// Memory.
functions! {
    fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize) {
        *free = gpus().memory.free_bytes(current_gpu());
        *total = capacity_bytes();
    }

    fn cuMemAlloc_v2(address: &mut Address, bytes: usize) {
        *address = gpus().memory.allocate(current_gpu(), bytes);
    }

    fn cuMemFree_v2(address: Address) {
        require_owner(Access::write(address, 1), Owner::Gpu(current_gpu()));
        free(address);
    }

    fn cuMemHostRegister_v2(start: Address, bytes: usize, flags: u32) {
        let only_for = Some(current_gpu()).filter(|_| flags & PORTABLE == 0);
        gpus().memory.add(start, bytes, Owner::Host { only_for });
    }

    fn cuMemHostGetDevicePointer_v2(address: &mut Address, start: Address) {
        gpus().memory.require_reach(current_gpu(), Access::read(start, 1), "a mapping");
        *address = start;
    }

    fn cuMemHostUnregister(start: Address) { free(start) }

    fn cuMemsetD8Async(to: Address, value: u8, bytes: usize, stream: Handle) {
        let accesses = vec![Access::write(to, bytes)];
        gpus().launch(stream, Work { name: "a fill".into(), accesses, effect: Effect::Fill(value) });
    }

    fn cuMemcpyHtoDAsync_v2(to: Address, from: Address, bytes: usize, stream: Handle) {
        require_owner(Access::write(to, bytes), Owner::Gpu(current_gpu()));
        copy(to, from, bytes, stream);
    }

    fn cuMemcpyDtoHAsync_v2(to: Address, from: Address, bytes: usize, stream: Handle) {
        require_owner(Access::read(from, bytes), Owner::Gpu(current_gpu()));
        copy(to, from, bytes, stream);
    }

    fn cuMemcpyAsync(to: Address, from: Address, bytes: usize, stream: Handle) {
        copy(to, from, bytes, stream);
    }

    fn cuMemcpyPeerAsync(
        to: Address, receiver: Handle, from: Address, sender: Handle, bytes: usize, stream: Handle
    ) {
        require_owner(Access::read(from, bytes), Owner::Gpu(gpu_of(sender)));
        require_owner(Access::write(to, bytes), Owner::Gpu(gpu_of(receiver)));
        copy(to, from, bytes, stream);
    }
}

fn require_owner(access: Access, expected: Owner) {
    let owner = gpus().memory.owner(access, "a call");
    require!(owner == expected, Context, "memory of {owner} is given as memory of {expected}");
}

fn free(start: Address) {
    let gpus = &mut *gpus();
    gpus.memory.remove(start, &gpus.seen);
}

/// A copy may touch any GPU's memory. Without peer access, the driver stages it through the host.
fn copy(to: Address, from: Address, bytes: usize, stream: Handle) {
    let (gpu, mut gpus) = (current_gpu(), gpus());
    gpus.streams.own(stream);
    let accesses = [Access::read(from, bytes), Access::write(to, bytes)];
    let [source, target] = accesses.map(|access| {
        let owner = gpus.memory.owner(access, "a copy");
        if let Owner::Host { .. } = owner {
            gpus.memory.require_reach(gpu, access, "a copy");
        }
        owner
    });
    let name = format!("a copy from {source} to {target}");
    let mut work = Work { name, accesses: accesses.into(), effect: Effect::Copy };
    if let (Owner::Gpu(sender), Owner::Gpu(receiver)) = (source, target) {
        require!([sender, receiver].contains(&gpu), Context, "{} runs on cuda:{gpu}", work.name);
        if sender != receiver {
            let is_direct = gpus.memory.peers.contains(&[gpu, sender + receiver - gpu]);
            note(format!("a peer copy was {}", if is_direct { "direct" } else { "staged" }));
        }
        for (fault, effect) in [("DEAD", Effect::Nothing), ("HUNG", Effect::NeverEnds)] {
            if setting(fault, usize::MAX) == 10 * sender + receiver {
                work.effect = effect;
            }
        }
    }
    gpus.enqueue(stream, work);
}

// Streams and events.
functions! {
    fn cuStreamCreate(stream: &mut Handle, flags: u32) {
        require!(flags == NON_BLOCKING, Usage, "the stand-in lacks the legacy default stream");
        *stream = gpus().create_stream();
    }

    fn cuStreamDestroy_v2(stream: Handle) { gpus().streams.destroy(stream) }
    fn cuStreamWaitEvent(stream: Handle, event: Handle) { gpus().wait_for(stream, event) }

    fn cuStreamSynchronize(stream: Handle) {
        let work = gpus().work_of_stream(stream);
        wait_until(|gpus| gpus.observe(&work));
    }

    fn cuEventCreate(event: &mut Handle, flags: u32) {
        let is_timed = flags & DISABLE_TIMING == 0;
        *event = gpus().events.create(Event { is_timed, recording: None });
    }

    fn cuEventDestroy_v2(event: Handle) { gpus().events.destroy(event) }
    fn cuEventRecord(event: Handle, stream: Handle) { gpus().record(event, stream) }

    fn cuEventRecordWithFlags(event: Handle, stream: Handle, flags: u32) {
        match flags {
            RECORD_EXTERNAL => gpus().record_on_replay(event, stream),
            _ => gpus().record(event, stream),
        }
    }

    fn cuEventQuery(event: Handle) {
        if !gpus().query(event) {
            return NOT_READY;
        }
    }

    fn cuEventSynchronize(event: Handle) {
        let work = gpus().work_of_event(event);
        wait_until(|gpus| gpus.observe(&work));
    }

    fn cuEventElapsedTime(milliseconds: &mut f32, start: Handle, end: Handle) {
        let mut gpus = gpus();
        for event in [start, end] {
            let Event { is_timed, recording } = gpus.events.own(event);
            require!(*is_timed && recording.is_some(), Usage, "an event has no time");
            let work = gpus.work_of_event(event);
            require!(gpus.seen.has_all(&work), Race, "an event's time is read with no wait for it");
        }
        *milliseconds = 0.01;
    }
}

// Graphs and kernels.
functions! {
    fn cuStreamBeginCapture_v2(stream: Handle) { gpus().begin_capture(stream) }
    fn cuGraphDestroy(graph: Handle) { code().graphs.destroy(graph) }
    fn cuGraphExecDestroy(graph: Handle) { code().graphs.destroy(graph) }

    fn cuStreamEndCapture(stream: Handle, graph: &mut Handle) {
        let captured = gpus().end_capture(stream);
        *graph = code().graphs.create(captured.into());
    }

    fn cuGraphInstantiateWithFlags(instance: &mut Handle, graph: Handle) {
        let graphs = &mut code().graphs;
        let graph = graphs.own(graph).clone();
        *instance = graphs.create(graph);
    }

    fn cuGraphUpload(graph: Handle, stream: Handle) {
        code().graphs.own(graph);
        gpus().streams.own(stream);
    }

    fn cuGraphLaunch(graph: Handle, stream: Handle) {
        let graph = code().graphs.own(graph).clone();
        gpus().replay(&graph, stream);
    }

    fn cuModuleLoadData(module: &mut Handle, image: *const c_char) {
        *module = code().modules.create(text(image));
    }

    fn cuModuleUnload(module: Handle) { code().modules.destroy(module) }
    fn cuFuncSetAttribute(kernel: Handle) { code().kernels.own(kernel); }

    fn cuModuleGetFunction(kernel: &mut Handle, module: Handle, name: *const c_char) {
        let mut code = code();
        let found = Kernel::find(code.modules.own(module), &text(name));
        *kernel = code.kernels.create((module, found));
    }

    fn cuTensorMapEncodeTiled(
        map: &mut TensorMap, dtype: u32, _: u32, start: Address, sizes: &[usize; 2],
        row_bytes: &usize
    ) {
        let [columns, rows] = *sizes;
        // The types that troupe uses are 0, of one byte, and 1, of two.
        map[..2].copy_from_slice(&[start, (rows - 1) * row_bytes + (columns << dtype)]);
    }

    fn cuLaunchKernelEx(config: &LaunchConfig, kernel: Handle, parameters: *const *const usize) {
        let Code { modules, kernels, .. } = &mut *code();
        let (module, kernel) = kernels.own(kernel);
        modules.own(*module);
        // SAFETY: the caller passes a pointer to each parameter that the kernel declares.
        let word = |index, word| unsafe { parameters.add(index).read().add(word).read_unaligned() };
        gpus().launch(config.stream, kernel.work(word));
    }
}

/// The start of a `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub sizes: [u32; 7],
    pub stream: Handle,
}

pub(super) fn text(start: *const c_char) -> String {
    // SAFETY: the caller of a C function passes strings that end with a NUL.
    unsafe { CStr::from_ptr(start) }.to_str().unwrap().into()
}
