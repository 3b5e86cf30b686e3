//! Turns CUDA source into machine code, and puts that on a GPU.

use std::ffi::{CStr, CString};
use std::ptr::{null, null_mut};

use bytemuck::{bytes_of, cast_slice};

use super::cache::cached;
use super::code::{ArgumentOffset, Code, GpuTarget, KernelLaunch, TiledMatrix};
use crate::device::nvidia::api::Nvrtc;
use crate::device::nvidia::driver::{Address, CudaContext, CudaModule, Function, Stream};
use crate::device::{DeviceError, Result};

/// [`Code`], ready to launch.
pub struct LoadedCode {
    matrices: Vec<TiledMatrix>,
    operands: Vec<ArgumentOffset>,
    launches: Vec<(Function, KernelLaunch)>,
    pub workspace_bytes: usize,
    _module: CudaModule,
}

impl LoadedCode {
    pub fn new(code: Code, context: CudaContext, target: GpuTarget) -> Result<Self> {
        let Code { source, matrices, operands, launches, workspace_bytes } = code;
        let key = format!("NVRTC {} sm_{}\n{source}", Nvrtc::get()?.version(), target.architecture);
        let module = CudaModule::new(context, &cached(&key, || compile(&source, target))?)?;
        let find = |launch: KernelLaunch| {
            Ok((module.function(launch.function, launch.shared_bytes)?, launch))
        };
        let launches = launches.into_iter().map(find).collect::<Result<_>>()?;
        Ok(Self { matrices, operands, launches, workspace_bytes, _module: module })
    }

    /// # Safety
    /// The arguments must be as large as the code's work says, and the workspace as it asked.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        arguments: &[Address],
        workspace: Address,
    ) -> Result<()> {
        stream.context.enter()?;
        let maps = self.matrices.iter().map(|x| x.tiling.tensor_map(x.start.address(arguments)));
        let maps = maps.collect::<Result<Vec<_>>>()?.concat();
        let operands = self.operands.iter().map(|operand| operand.address(arguments));
        for (index, &(function, launch)) in self.launches.iter().enumerate() {
            let words = Vec::from_iter(operands.clone().chain([workspace, index as u64]));
            let mut parameters =
                Vec::from_iter((index == 0 && !maps.is_empty()).then(|| cast_slice(&maps)));
            parameters.extend(words.iter().map(bytes_of));
            if launch.blocks > 0 {
                // SAFETY: these are the parameters that `Code` promises; the caller, their sizes.
                unsafe { stream.launch(function, [launch.blocks, launch.threads], &parameters) }?;
            }
        }
        Ok(())
    }
}

/// Gives a cubin, with no GPU or driver. PTX would be compiled a second time by the driver, which
/// refuses it if NVRTC is the newer.
pub fn compile(source: &str, target: GpuTarget) -> Result<Vec<u8>> {
    let nvrtc = Nvrtc::get()?;
    let text = |text: &str| CString::new(text).expect("generated text has no NUL");
    // Hopper's warpgroup instructions exist only in its own variant of the architecture.
    let variant = if target.architecture == 90 { "a" } else { "" };
    let architecture = text(&format!("--gpu-architecture=sm_{}{variant}", target.architecture));
    let options = [&*architecture, c"--std=c++17", c"-default-device", c"--disable-warnings"]
        .map(CStr::as_ptr);
    let source = text(source);
    let mut program = null_mut();
    let mut size = 0;
    // SAFETY: the strings outlive the calls, each buffer has the size that NVRTC asked for, and
    // the program is destroyed once, at the end.
    let outcome = unsafe {
        let compiled = (nvrtc.create)(&mut program, source.as_ptr(), null(), 0, null(), null())
            == 0
            && (nvrtc.compile)(program, options.len() as i32, options.as_ptr()) == 0;
        let (measure, read) =
            if compiled { (nvrtc.cubin_size, nvrtc.cubin) } else { (nvrtc.log_size, nvrtc.log) };
        measure(program, &mut size);
        let mut bytes = vec![0u8; size];
        let was_read = size > 0 && read(program, bytes.as_mut_ptr().cast()) == 0;
        (nvrtc.destroy)(&mut program);
        if compiled && was_read { Ok(bytes) } else { Err(bytes) }
    };
    outcome.map_err(|log| DeviceError {
        cause: format!(
            "NVRTC {} cannot compile a kernel for sm_{}: {}",
            nvrtc.version(),
            target.architecture,
            String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']),
        ),
        advice: Some(
            "a GPU older than sm_75 needs CUDA 12's libraries, and a new one needs libraries as \
             new; `troupe doctor` shows which are in use"
                .into(),
        ),
    })
}
