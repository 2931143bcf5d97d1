//! The host as a device.

mod addresses;
mod kernels;
mod memory;
mod rows;
mod simd;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

pub use addresses::Addresses;
use bytemuck::Pod;
pub use memory::{Loan, Memory, PinTable};
use shardkeep_core::{Dtype, Rows, Rule, Update};
pub use simd::Simd;

pub(crate) use self::kernels::{AdamKernel, SgdKernel};
use crate::{Array, Device, Download};

/// An update casts its weights in runs of this many, while they are still in the first-level cache.
const TILE_ELEMENTS: usize = 1024;

/// Evaluates `$body` with `$name` as the Rust type of a [`Dtype`].
macro_rules! with_type {
    ($dtype:expr, $name:ident => $body:expr) => {
        match $dtype {
            Dtype::Fp32 => with_type!(@ f32, $name => $body),
            Dtype::Bf16 => with_type!(@ half::bf16, $name => $body),
            Dtype::Fp16 => with_type!(@ half::f16, $name => $body),
        }
    };
    (@ $type:ty, $name:ident => $body:expr) => {{
        type $name = $type;
        $body
    }};
}

/// Runs `$body` in the instruction set `$simd`.
macro_rules! vectorised {
    ($simd:expr, $body:expr) => {
        $simd.run(
            #[inline(always)]
            || $body,
        )
    };
}

/// The host's memory and one of its cores.
#[derive(Clone, Copy, Debug)]
pub struct Cpu(pub Simd);

impl Default for Cpu {
    fn default() -> Self {
        Self(Simd::best())
    }
}

impl Cpu {
    fn combine_bytes(
        self,
        (target, to): (&mut [u8], Dtype),
        (source, from): (&[u8], Dtype),
        keep: f32,
    ) -> io::Result<()> {
        if keep == 0.0 && to == from {
            target.copy_from_slice(source);
            return Ok(());
        }
        with_type!(to, T => with_type!(from, S => {
            let (target, source) = (cast_mut::<T>(target)?, cast::<S>(source)?);
            vectorised!(self.0, kernels::combine(target, source, keep));
        }));
        Ok(())
    }
}

impl Device for Cpu {
    type Memory = Memory;

    fn allocate(&self, bytes: usize) -> io::Result<Memory> {
        Memory::private(bytes)
    }

    fn share(&self, bytes: usize) -> io::Result<(Memory, OwnedFd)> {
        Memory::shared(bytes)
    }

    fn adopt(&self, host: Arc<Memory>) -> Arc<Memory> {
        host
    }

    fn on_host(&self, array: &Array<Memory>) -> Option<Array<Memory>> {
        Some(array.clone())
    }

    fn download(&self, sources: &[Array<Memory>], buffer: Arc<Memory>) -> io::Result<Download> {
        let (download, targets) = Download::lay_out(buffer, sources);
        for (target, source) in targets.iter().zip(sources) {
            target.write()?.copy_from_slice(&source.read()?);
        }
        Ok(download)
    }

    fn finish(&self) -> io::Result<()> {
        Ok(())
    }

    fn combine(&self, target: &Array<Memory>, source: &Array<Memory>, keep: f32) -> io::Result<()> {
        same_length([target, source])?;
        self.combine_bytes((&mut target.write()?, target.dtype), (&source.read()?, source.dtype), keep)
    }

    fn scale(&self, array: &Array<Memory>, factor: f32) -> io::Result<()> {
        let mut bytes = array.write()?;
        with_type!(array.dtype, T => {
            let values = cast_mut::<T>(&mut bytes)?;
            vectorised!(self.0, kernels::scale(values, factor));
        });
        Ok(())
    }

    fn squared_norm(&self, array: &Array<Memory>, so_far: f64) -> io::Result<f64> {
        let bytes = array.read()?;
        with_type!(array.dtype, T => {
            let values = cast::<T>(&bytes)?;
            Ok(vectorised!(self.0, kernels::squared_norm(values, array.range.start, so_far)))
        })
    }

    fn update(&self, update: &Update<Array<Memory>>) -> io::Result<()> {
        let Update { rule, step, gradient, gradient_scale, master, moments, working } = update;
        same_length([gradient, master].into_iter().chain(moments).chain(working))?;
        let (gradient_bytes, mut master_bytes) = (gradient.read()?, master.write()?);
        let mut moment_bytes = moments.iter().map(Array::write).collect::<io::Result<Vec<_>>>()?;
        let mut moments =
            moment_bytes.iter_mut().map(|bytes| cast_mut(bytes)).collect::<io::Result<Vec<&mut [f32]>>>()?;
        let mut working =
            working.as_ref().map(|array| array.write().map(|bytes| (bytes, array.dtype))).transpose()?;
        let mut in_tiles = |apply: &mut dyn FnMut(&mut [f32], std::ops::Range<usize>)| {
            for (index, weights) in cast_mut::<f32>(&mut master_bytes)?.chunks_mut(TILE_ELEMENTS).enumerate()
            {
                let tile = index * TILE_ELEMENTS..index * TILE_ELEMENTS + weights.len();
                apply(weights, tile.clone());
                if let Some((bytes, dtype)) = &mut working {
                    let target = &mut bytes[tile.start * dtype.bytes()..tile.end * dtype.bytes()];
                    self.combine_bytes((target, *dtype), (bytemuck::cast_slice(weights), Dtype::Fp32), 0.0)?;
                }
            }
            Ok(())
        };
        with_type!(gradient.dtype, G => {
            let gradients = cast::<G>(&gradient_bytes)?;
            match (rule, moments.as_mut_slice()) {
                (Rule::Adam(adam), [first, second]) => {
                    let kernel = AdamKernel::new(adam, *step, *gradient_scale);
                    in_tiles(&mut |weights, tile| {
                        let (first, second) = (&mut first[tile.clone()], &mut second[tile.clone()]);
                        vectorised!(self.0, kernel.apply(weights, &gradients[tile], first, second));
                    })
                }
                (Rule::Sgd(sgd), [velocities]) => {
                    let kernel = SgdKernel::new(sgd, *step, *gradient_scale);
                    in_tiles(&mut |weights, tile| {
                        let velocities = &mut velocities[tile.clone()];
                        vectorised!(self.0, kernel.apply_with_momentum(weights, &gradients[tile], velocities));
                    })
                }
                (Rule::Sgd(sgd), []) => {
                    let kernel = SgdKernel::new(sgd, *step, *gradient_scale);
                    in_tiles(&mut |weights, tile| vectorised!(self.0, kernel.apply(weights, &gradients[tile])))
                }
                _ => Err(io::Error::other("an update with the wrong number of moments")),
            }
        })
    }
}

/// Copies rows out of their table.
pub fn take(Rows { table, row_len, index, values }: &Rows<Array<Memory>>) -> io::Result<()> {
    rows::take(&table.read()?, row_len * table.dtype.bytes(), cast(&index.read()?)?, &mut values.write()?)
}

/// Copies rows into their table, in order.
pub fn put(Rows { table, row_len, index, values }: &Rows<Array<Memory>>) -> io::Result<()> {
    rows::put(&mut table.write()?, row_len * table.dtype.bytes(), cast(&index.read()?)?, &values.read()?)
}

impl Array<Memory> {
    /// Borrows its bytes to read them.
    pub fn read(&self) -> io::Result<Loan<'_, false>> {
        self.memory.read(self.bytes())
    }

    /// Borrows its bytes to change them.
    pub fn write(&self) -> io::Result<Loan<'_, true>> {
        self.memory.write(self.bytes())
    }
}

pub(crate) fn same_length<'a, M: 'a>(arrays: impl IntoIterator<Item = &'a Array<M>>) -> io::Result<()> {
    let mut lengths = arrays.into_iter().map(|array| array.range.len());
    let first = lengths.next();
    if lengths.all(|length| Some(length) == first) {
        Ok(())
    } else {
        Err(io::Error::other("arrays of unequal length"))
    }
}

fn cast<T: Pod>(bytes: &[u8]) -> io::Result<&[T]> {
    bytemuck::try_cast_slice(bytes).map_err(|error| io::Error::other(error.to_string()))
}

fn cast_mut<T: Pod>(bytes: &mut [u8]) -> io::Result<&mut [T]> {
    bytemuck::try_cast_slice_mut(bytes).map_err(|error| io::Error::other(error.to_string()))
}
