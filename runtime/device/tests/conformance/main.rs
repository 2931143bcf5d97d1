//! What every [`Device`] must compute, run on each SIMD path that this processor has, and on CUDA.
//!
//! `make test` runs the CUDA tests on the driver in `tests/cuda`, and `make gpu-check` on a real one.
#![cfg(test)]

mod arrays;
#[path = "../../../../tests/cuda/counts.rs"]
mod counts;
mod doubles;
mod elementwise;
mod gpu;
mod optimizers;

use std::sync::Arc;

use shardkeep_core::{Dtype, IoPool};
use shardkeep_device::cpu::{Cpu, Simd};
use shardkeep_device::cuda::Cuda;
use shardkeep_device::{Array, Device};

use crate::arrays::{DTYPES, LENGTHS, Probe, noise};

impl Probe for Cpu {
    fn store(&self, array: &Array<Self::Memory>, bytes: &[u8]) {
        array.write().unwrap().copy_from_slice(bytes);
    }

    fn load(&self, array: &Array<Self::Memory>) -> Vec<u8> {
        array.read().unwrap().to_vec()
    }
}

impl Probe for Cuda {
    fn store(&self, array: &Array<Self::Memory>, bytes: &[u8]) {
        let host = host_like(self, array);
        self.on_host(&host).unwrap().write().unwrap().copy_from_slice(bytes);
        self.combine(array, &host, 0.0).unwrap();
    }

    fn load(&self, array: &Array<Self::Memory>) -> Vec<u8> {
        let host = host_like(self, array);
        self.combine(&host, array, 0.0).unwrap();
        Cpu::default().load(&self.on_host(&host).unwrap())
    }
}

fn host_like<D: Device>(device: &D, array: &Array<D::Memory>) -> Array<D::Memory> {
    let memory = Cpu::default().allocate(array.bytes().len()).unwrap();
    Array { memory: device.adopt(Arc::new(memory)), dtype: array.dtype, range: 0..array.range.len() }
}

fn cuda() -> Cuda {
    Cuda::open(0, IoPool { size: 2, wanted_buffer_bytes: 0 }).unwrap()
}

macro_rules! on_every_path {
    ($($module:ident::$check:ident,)*) => {
    mod on_cuda {$(
        #[test]
        #[ignore = "needs a CUDA driver"]
        fn $check() {
            crate::$module::$check(&crate::cuda());
        }
    )*}
    $(
        #[test]
        fn $check() {
            for simd in Simd::available() {
                println!("on {}", simd.name());
                $module::$check(&Cpu(simd));
            }
        }
    )*};
}

on_every_path! {
    elementwise::new_memory_is_zero,
    elementwise::a_download_has_the_values_of_the_moment_that_it_started,
    elementwise::combine_rounds_once_between_any_types,
    elementwise::combine_that_keeps_nothing_ignores_a_nan_target,
    elementwise::overflow_and_nan_survive_narrowing,
    elementwise::scale_multiplies_and_zero_clears_even_nan,
    elementwise::squared_norm_matches_f64,
    elementwise::one_non_finite_element_anywhere_makes_the_norm_non_finite,
    elementwise::large_finite_elements_keep_the_norm_finite,
    elementwise::kernels_leave_neighbouring_elements_alone,
    elementwise::arrays_of_unequal_length_or_out_of_range_are_refused,
    optimizers::adam_and_adamw_follow_pytorch_with_every_option,
    optimizers::sgd_follows_pytorch_with_every_option,
    optimizers::every_type_and_length_is_updated_and_cast,
    optimizers::an_update_with_too_few_moments_is_refused,
}

#[test]
fn every_simd_path_gives_the_same_bits() {
    let results = |cpu: Cpu| {
        let mut results = Vec::new();
        for (dtype, length) in DTYPES.into_iter().flat_map(|dtype| LENGTHS.map(|length| (dtype, length))) {
            let (target, source) =
                (cpu.array(dtype, &noise(1, length)), cpu.array(Dtype::Fp32, &noise(2, length)));
            cpu.combine(&target, &source, 0.3).unwrap();
            cpu.scale(&target, 0.7).unwrap();
            results.extend([cpu.load(&target), cpu.squared_norm(&target, 0.0).unwrap().to_le_bytes().into()]);
        }
        for rule in optimizers::adam_rules().chain(optimizers::sgd_rules()) {
            for dtype in DTYPES {
                let update = optimizers::train(&cpu, rule, dtype, 1100);
                let arrays = update.moments.iter().chain(&update.working).chain([&update.master]);
                results.extend(arrays.map(|array| cpu.load(array)));
            }
        }
        results
    };
    let widest = results(Cpu::default());
    for simd in Simd::available().skip(1) {
        assert!(results(Cpu(simd)) == widest, "{} differs from {}", simd.name(), Simd::best().name());
    }
}
