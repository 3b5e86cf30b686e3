//! The stand-in's own rules. Each test has calls that keep a rule, and nearly the same calls that break it.

mod contexts;
mod nccl;
mod overruns;
mod races;

use std::cell::Cell;
use std::ffi::CString;
use std::process::Command;
use std::{env, thread};

use crate::harness::{Machine, Variables, assert_has};
use crate::library::api::driver::*;
use crate::library::report::BROKEN_RULE_STATUS;
use crate::project::Finished;

/// In a child process, the number of the one scenario that it runs.
const SCENARIO: &str = "SCENARIO";

/// A broken rule ends its process. So this runs the current test again, for this scenario alone.
fn run_apart(machine: &Variables, scenario: impl FnOnce()) -> Option<Finished> {
    thread_local! {
        static COUNT: Cell<usize> = const { Cell::new(0) };
    }
    let number = COUNT.replace(COUNT.get() + 1).to_string();
    if let Ok(chosen) = env::var(SCENARIO) {
        if chosen == number {
            scenario();
            eprintln!("the scenario ended");
            std::process::exit(0);
        }
        return None;
    }
    let (machine, mut command) = (Machine::new(machine), Command::new(env::current_exe().unwrap()));
    command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
    machine.describe_to(command.env(SCENARIO, number));
    Some(command.output().unwrap().into())
}

#[track_caller]
fn assert_allowed(machine: &Variables, scenario: impl FnOnce()) {
    if let Some(ended) = run_apart(machine, scenario) {
        assert_eq!((ended.status, &*ended.stderr), (Some(0), "the scenario ended\n"));
    }
}

#[track_caller]
fn assert_caught(machine: &Variables, words: &[&str], scenario: impl FnOnce()) {
    if let Some(ended) = run_apart(machine, scenario) {
        assert_eq!(ended.status, Some(BROKEN_RULE_STATUS), "{}", ended.stderr);
        assert_has(&ended.stderr, words);
    }
}

/// The scenario is allowed as it is, and caught when it is told to include its fault.
#[track_caller]
fn assert_fault_caught(words: &[&str], scenario: impl Fn(bool)) {
    assert_allowed(&[], || scenario(false));
    assert_caught(&[], words, || scenario(true));
}

/// What a C function leaves behind a pointer.
fn output(call: impl FnOnce(&mut usize) -> i32) -> usize {
    let mut value = 0;
    assert_eq!(call(&mut value), 0);
    value
}

/// Makes a GPU's context current, and gives it.
fn enter(gpu: i32) -> usize {
    let context = output(|context| cuDevicePrimaryCtxRetain(context, gpu));
    cuCtxSetCurrent(context);
    context
}

fn stream() -> usize {
    output(|stream| cuStreamCreate(stream, 1))
}

fn allocate(bytes: usize) -> usize {
    output(|address| cuMemAlloc_v2(address, bytes))
}

/// Pinned memory that starts with these bytes.
fn pin(bytes: &[u8], flags: u32) -> usize {
    let start = bytes.to_vec().leak().as_mut_ptr() as usize;
    cuMemHostRegister_v2(start, bytes.len(), flags);
    start
}

/// A fresh event, recorded on the stream.
fn record(stream: usize) -> usize {
    let event = output(|event| cuEventCreate(event, 0));
    cuEventRecord(event, stream);
    event
}

fn fill(to: usize, bytes: usize, stream: usize) {
    cuMemsetD8Async(to, 7, bytes, stream);
}

/// A graph of what `enqueue` puts on the stream.
fn capture(stream: usize, enqueue: impl FnOnce()) -> usize {
    cuStreamBeginCapture_v2(stream);
    enqueue();
    let graph = output(|graph| cuStreamEndCapture(stream, graph));
    output(|instance| cuGraphInstantiateWithFlags(instance, graph))
}

/// The kernel called `kernel` in this source.
fn load(source: &str) -> usize {
    let image = CString::new(source).unwrap();
    let module = output(|module| cuModuleLoadData(module, image.as_ptr()));
    output(|kernel| cuModuleGetFunction(kernel, module, c"kernel".as_ptr()))
}

const COPYING_KERNEL: &str = "KERNEL(32) kernel(const float* from, float* to) {\n}";

fn launch(kernel: usize, arguments: &[usize], stream: usize) {
    let pointers = Vec::from_iter(arguments.iter().map(std::ptr::from_ref));
    cuLaunchKernelEx(
        &LaunchConfig { sizes: [1, 1, 1, 32, 1, 1, 0], stream },
        kernel,
        pointers.as_ptr(),
    );
}
