//! What only a GPU has: arrays in two places at once, memory that is passed on, and errors of the driver.

use std::sync::Arc;

use shardkeep_core::{Dtype, Update};
use shardkeep_device::cpu::Cpu;
use shardkeep_device::cuda::{self, Addresses, Context, Importer, Memory, Vram};
use shardkeep_device::{Array, Device, Reservation, Rights};

use crate::arrays::{DTYPES, Probe, noise};
use crate::{cuda, host_like, optimizers};

/// Several times what the slots hold together, and more than the most threads.
const LONG: usize = 300_001;

#[test]
#[ignore = "needs a CUDA driver"]
fn an_update_gives_the_bits_of_the_cpu_wherever_its_arrays_are() {
    fn train<D: Probe>(device: &D, mut update: Update<Array<D::Memory>>) -> Vec<Vec<u8>> {
        for step in 1..3 {
            update.step = step;
            // Each of these uses what the other has left, in another stream.
            device.combine(&update.gradient, update.working.as_ref().unwrap(), 0.5).unwrap();
            device.update(&update).unwrap();
        }
        update.operands().into_iter().map(|(array, _)| device.load(array)).collect()
    }
    let (cpu, cuda) = (Cpu::default(), cuda());
    let rules = optimizers::adam_rules().take(1).chain(optimizers::sgd_rules().last());
    for (rule, dtype) in rules.zip(DTYPES.into_iter().skip(1)) {
        let start = Update {
            rule,
            step: 0,
            gradient: (dtype, noise(1, LONG)),
            gradient_scale: 0.7,
            master: (Dtype::Fp32, noise(2, LONG)),
            moments: vec![(Dtype::Fp32, vec![0.0; LONG]); rule.moments()],
            working: Some((dtype, noise(3, LONG))),
        };
        let expected =
            train(&cpu, start.try_map(|(dtype, values)| Ok::<_, ()>(cpu.array(*dtype, values))).unwrap());
        for on_host in [&[][..], &[Dtype::Fp32], &[dtype], &DTYPES] {
            let place = |(dtype, values): &(Dtype, Vec<f32>)| {
                let array = cuda.array(*dtype, values);
                let host = host_like(&cuda, &array);
                cuda.combine(&host, &array, 0.0).map(|()| if on_host.contains(dtype) { host } else { array })
            };
            assert!(
                train(&cuda, start.try_map(place).unwrap()) == expected,
                "{rule:?} with {on_host:?} on the host"
            );
        }
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_long_array_is_added_to_scaled_and_measured_in_either_place() {
    let cuda = cuda();
    let on_gpu = cuda.array(Dtype::Fp32, &vec![1.0; LONG]);
    let on_host = host_like(&cuda, &on_gpu);
    cuda.combine(&on_host, &on_gpu, 1.0).unwrap();
    cuda.scale(&on_host, 2.0).unwrap();
    cuda.combine(&on_gpu, &on_host, 1.0).unwrap();
    let squared = [&on_host, &on_gpu].map(|array| cuda.squared_norm(array, 1.0).unwrap());
    assert_eq!(squared, [4.0, 9.0].map(|square| 1.0 + square * LONG as f64));
}

#[test]
#[ignore = "needs a CUDA driver"]
fn shared_memory_outlives_the_one_who_made_it() {
    let (sidecar, trainer, values) = (cuda(), cuda(), noise(1, 100));
    let array = |memory| Array { memory: Arc::new(memory), dtype: Dtype::Fp32, range: 0..100 };
    let (made, fd) = sidecar.share(400).unwrap();
    let mapped = array(Memory::Gpu(Vram::open(trainer.context(), fd, 400).unwrap()));
    sidecar.combine(&array(made), &sidecar.array(Dtype::Fp32, &values), 0.0).unwrap();
    assert_eq!(trainer.values(&mapped), values);
}

#[test]
#[ignore = "needs a CUDA driver"]
fn too_much_memory_or_no_such_gpu_is_an_error() {
    let cuda = cuda();
    let bytes = 2 * cuda.context().free_bytes().unwrap();
    for error in [cuda.allocate(bytes).unwrap_err(), cuda.share(bytes).unwrap_err()] {
        assert!(error.to_string().contains("out of memory"), "{error}");
    }
    assert!(Context::open(99).unwrap_err().to_string().contains("none for local rank 99"));
}

#[test]
#[ignore = "needs a CUDA driver"]
fn small_buffers_share_pages_and_a_freed_one_comes_back_as_zeros() {
    const ELEMENTS: usize = 10_001;
    let (sidecar, trainer) = (cuda(), cuda());
    let mut importer = Importer::new(trainer.context());
    let array = |memory| Array { memory: Arc::new(memory), dtype: Dtype::Fp32, range: 0..ELEMENTS };
    let make = |rights| array(sidecar.allocate_mappable(4 * ELEMENTS, rights).unwrap());
    let mut map = |made: &Array<Memory>| {
        let (fd, export) = made.vram().unwrap().export().unwrap();
        array(Memory::Gpu(importer.open(fd, export).unwrap()))
    };
    let mut made = [Rights::Read, Rights::Write, Rights::Read, Rights::Write].map(make);
    for (seed, array) in (0..).zip(&made) {
        sidecar.combine(array, &sidecar.array(Dtype::Fp32, &noise(seed, ELEMENTS)), 0.0).unwrap();
    }
    let mapped = made.each_ref().map(&mut map);
    assert!((0..).zip(&mapped).all(|(seed, array)| trainer.values(array) == noise(seed, ELEMENTS)));
    let start = |array: &Array<Memory>| array.address(Rights::Read).unwrap();
    assert_eq!(start(&mapped[2]) - start(&mapped[0]), (4 * ELEMENTS).next_multiple_of(256) as u64);

    assert!(trainer.scale(&mapped[0], 0.0).unwrap_err().to_string().contains("read-only"));
    trainer.combine(&mapped[3], &mapped[0], 0.0).and_then(|()| trainer.finish()).unwrap();
    assert!(sidecar.values(&made[3]) == noise(0, ELEMENTS));

    let freed = start(&made[1]);
    made[1] = made[0].clone();
    let again = make(Rights::Write);
    assert!(start(&again) == freed && trainer.values(&map(&again)) == [0.0; ELEMENTS]);
}

#[test]
#[ignore = "needs a CUDA driver"]
fn arrays_that_are_measured_together_get_the_bits_that_they_get_alone() {
    let cuda = cuda();
    let lengths = [0, 1, 32767, 32768, 0, 32769, 100_000];
    let mut arrays: Vec<_> = DTYPES
        .into_iter()
        .flat_map(|dtype| lengths.map(|length| cuda.array(dtype, &noise(1, length))))
        .collect();
    arrays.insert(3, host_like(&cuda, &arrays[2]));
    cuda.combine(&arrays[3], &arrays[2], 0.0).unwrap();
    let alone: Vec<_> = arrays.iter().map(|array| cuda.squared_norm(array, 0.0).unwrap()).collect();
    assert_eq!(cuda.squared_norms(&arrays).unwrap(), alone);
    for (array, found) in arrays.iter().zip(alone) {
        let expected: f64 = cuda.values(array).into_iter().map(|value| f64::from(value).powi(2)).sum();
        assert!((found - expected).abs() <= 1e-6 * expected, "{found} for {expected}");
    }
    // More than the table has room for at first, and than there are warps.
    let many = vec![cuda.array(Dtype::Bf16, &[3.0]); 60_000];
    assert!(cuda.squared_norms(&many).unwrap() == [9.0; 60_000]);
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_gpu_is_found_by_its_uuid() {
    assert_eq!(cuda::find(cuda::uuid(0).unwrap()).unwrap(), 0);
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_reservation_takes_memory_only_while_it_is_committed_and_keeps_its_address() {
    let context = cuda().context();
    let huge = 2 * context.free_bytes().unwrap();
    let mut too_large = Addresses::new(context, huge).unwrap();
    assert!(too_large.commit().is_err());
    let mut reservation = Addresses::new(context, 100).unwrap();
    let address = reservation.address();
    for _ in 0..2 {
        reservation.commit().unwrap();
        reservation.decommit().unwrap();
        assert_ne!(Addresses::new(context, 100).unwrap().address(), address);
    }
    assert_eq!(reservation.address(), address);
}
