//! Launches the kernels of `kernels.cu`, whose PTX the driver compiles for the GPU at hand.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_void};
use std::sync::Arc;
use std::{io, ptr};

use shardkeep_core::{Dtype, Rule, Update};

use super::driver::call;
use super::memory::Memory;
use super::stream::Stream;
use crate::cpu::{AdamKernel, SgdKernel, same_length};
use crate::{Array, Rights};

const BLOCK_THREADS: usize = 256;

/// Enough to fill the largest GPU.
const MAX_BLOCKS: usize = 1024;

/// `WARP` in `kernels.cu`.
const WARP_THREADS: usize = 32;

/// `Array` in `kernels.cu`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Typed {
    address: u64,
    dtype: u32,
}

#[derive(Debug)]
pub(super) struct Kernels {
    stream: Arc<Stream>,
    combine: usize,
    scale: usize,
    squares: usize,
    adam: usize,
    sgd: usize,
}

impl Kernels {
    /// Loads all of them now. A load may wait for the whole GPU, which later could be in a collective.
    pub fn load(stream: Arc<Stream>) -> io::Result<Self> {
        let (ptx, mut module) = (CString::new(include_str!("kernels.ptx"))?, ptr::null_mut());
        // SAFETY: the text ends in a zero. The module stays loaded for good.
        unsafe { call!(stream.context, cuModuleLoadData(&mut module, ptx.as_ptr().cast())) }?;
        let [combine, scale, squares, adam, sgd] =
            [c"combine", c"scale", c"squares", c"adam", c"sgd"].map(|name: &CStr| {
                let mut kernel = ptr::null_mut();
                // SAFETY: it writes to a local.
                unsafe { call!(stream.context, cuModuleGetFunction(&mut kernel, module, name.as_ptr())) }
                    .map(|()| kernel.expose_provenance())
            });
        Ok(Self { stream, combine: combine?, scale: scale?, squares: squares?, adam: adam?, sgd: sgd? })
    }

    pub fn combine(&self, target: &Array<Memory>, source: &Array<Memory>, keep: f32) -> io::Result<()> {
        same_length([target, source])?;
        let (len, to, from) =
            (target.range.len(), typed(target, Rights::Write)?, typed(source, Rights::Read)?);
        // SAFETY: these are its parameters, and both arrays have so many elements.
        unsafe { self.launch(self.combine, len, 1, &[erase(&to), erase(&from), erase(&keep)]) }
    }

    pub fn scale(&self, array: &Array<Memory>, factor: f32) -> io::Result<()> {
        // SAFETY: as above.
        unsafe {
            self.launch(
                self.scale,
                array.range.len(),
                1,
                &[erase(&typed(array, Rights::Write)?), erase(&factor)],
            )
        }
    }

    /// Leaves the sum of each tile at `sums`.
    ///
    /// # Safety
    /// `table` must be the address and number of `Segment`s that make up so many tiles, and `sums` have room for all.
    pub unsafe fn squares(&self, tiles: usize, table: [u64; 2], sums: u64) -> io::Result<()> {
        // SAFETY: these are its parameters.
        unsafe { self.launch(self.squares, tiles, WARP_THREADS, &[erase(&table), erase(&sums)]) }
    }

    pub fn update(&self, update: &Update<Array<Memory>>) -> io::Result<()> {
        let Update { rule, step, gradient, gradient_scale, master, moments, working } = update;
        same_length([gradient, master].into_iter().chain(moments).chain(working))?;
        if moments.len() != rule.moments()
            || moments.iter().chain([master]).any(|array| array.dtype != Dtype::Fp32)
        {
            return Err(io::Error::other("an update with the wrong number or type of moments"));
        }
        let optional = |array: Option<&Array<Memory>>| {
            array.map_or(Ok(Typed::default()), |array| typed(array, Rights::Write))
        };
        let (len, gradient, weights) =
            (master.range.len(), typed(gradient, Rights::Read)?, typed(master, Rights::Write)?.address);
        let (first, second) = (optional(moments.first())?.address, optional(moments.get(1))?.address);
        let working = optional(working.as_ref())?;
        let [gradient, weights, first, second, working] =
            [erase(&gradient), erase(&weights), erase(&first), erase(&second), erase(&working)];
        // SAFETY: as above. A kernel skips a moment or a cast whose address is zero.
        unsafe {
            match rule {
                Rule::Adam(adam) => {
                    let rule = AdamKernel::new(adam, *step, *gradient_scale);
                    self.launch(self.adam, len, 1, &[erase(&rule), gradient, weights, first, second, working])
                }
                Rule::Sgd(sgd) => {
                    let rule = SgdKernel::new(sgd, *step, *gradient_scale);
                    self.launch(self.sgd, len, 1, &[erase(&rule), gradient, weights, first, working])
                }
            }
        }
    }

    /// # Safety
    /// `arguments` must point to the kernel's parameters after `len`, and those to memory that it may use.
    unsafe fn launch(
        &self,
        kernel: usize,
        len: usize,
        threads_each: usize,
        arguments: &[*mut c_void],
    ) -> io::Result<()> {
        if len == 0 {
            return Ok(());
        }
        let (blocks, threads) =
            ((len * threads_each).div_ceil(BLOCK_THREADS).min(MAX_BLOCKS) as u32, BLOCK_THREADS as u32);
        let (len, context, stream) = (len as u64, self.stream.context, self.stream.handle().raw());
        let mut all = [&[erase(&len)], arguments].concat();
        let kernel = ptr::with_exposed_provenance_mut(kernel);
        // SAFETY: the driver copies the arguments before it returns, and `Vram` outlives its stream's work.
        unsafe {
            call!(
                context,
                cuLaunchKernel(
                    kernel,
                    blocks,
                    1,
                    1,
                    threads,
                    1,
                    1,
                    0,
                    stream,
                    all.as_mut_ptr(),
                    ptr::null_mut()
                )
            )
        }
    }
}

fn typed(array: &Array<Memory>, rights: Rights) -> io::Result<Typed> {
    Ok(Typed { address: array.address(rights)?, dtype: array.dtype as u32 })
}

fn erase<T>(argument: &T) -> *mut c_void {
    ptr::from_ref(argument).cast_mut().cast()
}
