//! Memory, and the kernels that move, scale and measure gradients.

use std::sync::Arc;

use shardkeep_core::Dtype;
use shardkeep_device::{Array, Rights, cpu};

use crate::arrays::{DTYPES, LENGTHS, Probe, noise, rounded};

fn type_pairs() -> impl Iterator<Item = (Dtype, Dtype)> {
    DTYPES.into_iter().flat_map(|to| DTYPES.map(|from| (to, from)))
}

pub fn new_memory_is_zero(device: &impl Probe) {
    for memory in [device.allocate(5000).unwrap(), device.allocate_mappable(5000, Rights::Write).unwrap()] {
        assert_eq!(
            device.load(&Array { memory: Arc::new(memory), dtype: Dtype::Bf16, range: 0..2500 }),
            [0; 5000]
        );
    }
}

pub fn a_download_has_the_values_of_the_moment_that_it_started(device: &impl Probe) {
    let arrays = [Dtype::Bf16, Dtype::Fp32, Dtype::Fp16].map(|dtype| device.array(dtype, &noise(1, 33)));
    let expected = arrays.each_ref().map(|array| device.load(array)).concat();
    let buffer = |bytes| Arc::new(cpu::Memory::private(bytes).unwrap());
    assert!(device.download(&arrays, buffer(expected.len() - 2)).is_err());
    let download = device.download(&arrays, buffer(4096)).unwrap();
    arrays.iter().for_each(|array| device.scale(array, 0.0).unwrap());
    device.finish().unwrap();
    assert_eq!(download.bytes(), expected.len());
    assert_eq!(*download.wait().unwrap().read(0..expected.len()).unwrap(), expected);
}

pub fn combine_rounds_once_between_any_types(device: &impl Probe) {
    for (to, from) in type_pairs() {
        for (length, keep) in
            LENGTHS.into_iter().flat_map(|length| [0.0, 1.0, 0.25].map(|keep| (length, keep)))
        {
            let (target, source) =
                (device.array(to, &noise(1, length)), device.array(from, &noise(2, length)));
            let operands = device.values(&target).into_iter().zip(device.values(&source));
            let expected: Vec<_> =
                operands.map(|(target, source)| rounded(to, keep * target + source)).collect();
            device.combine(&target, &source, keep).unwrap();
            assert!(device.values(&target) == expected, "{length} of {from:?} into {keep} x {to:?}");
        }
    }
}

pub fn combine_that_keeps_nothing_ignores_a_nan_target(device: &impl Probe) {
    for (to, from) in type_pairs() {
        let target = device.array(to, &[f32::NAN; 70]);
        device.combine(&target, &device.array(from, &[1.5; 70]), 0.0).unwrap();
        assert_eq!(device.values(&target), [1.5; 70]);
    }
}

pub fn overflow_and_nan_survive_narrowing(device: &impl Probe) {
    let low_bit_nan = f32::from_bits(f32::INFINITY.to_bits() + 1);
    let values = [f32::MAX, f32::MIN, f32::INFINITY, f32::NAN, low_bit_nan].repeat(20);
    for dtype in [Dtype::Bf16, Dtype::Fp16] {
        let target = device.array(dtype, &noise(1, values.len()));
        device.combine(&target, &device.array(Dtype::Fp32, &values), 0.0).unwrap();
        for narrowed in device.values(&target).chunks(5) {
            assert_eq!(format!("{narrowed:?}"), "[inf, -inf, inf, NaN, NaN]");
        }
    }
}

pub fn scale_multiplies_and_zero_clears_even_nan(device: &impl Probe) {
    for (dtype, length) in DTYPES.into_iter().flat_map(|dtype| LENGTHS.map(|length| (dtype, length))) {
        let array = device.array(dtype, &noise(1, length));
        let expected: Vec<_> =
            device.values(&array).iter().map(|value| rounded(dtype, 0.3 * value)).collect();
        device.scale(&array, 0.3).unwrap();
        assert!(device.values(&array) == expected, "{length} of {dtype:?}");
        device.scale(&array, f32::NAN).unwrap();
        assert!(device.values(&array).iter().all(|value| value.is_nan()));
        device.scale(&array, 0.0).unwrap();
        assert!(device.load(&array).iter().all(|&byte| byte == 0));
    }
}

pub fn squared_norm_matches_f64(device: &impl Probe) {
    for dtype in DTYPES {
        for length in LENGTHS.into_iter().chain([300_001]) {
            let array = device.array(dtype, &noise(1, length));
            let expected: f64 = device.values(&array).into_iter().map(|value| f64::from(value).powi(2)).sum();
            let error = (device.squared_norm(&array, 0.0).unwrap() - expected).abs();
            assert!(error <= 1e-6 * expected, "{length} of {dtype:?} are off by {error} in {expected}");
        }
    }
}

pub fn one_non_finite_element_anywhere_makes_the_norm_non_finite(device: &impl Probe) {
    for dtype in DTYPES {
        for (at, bad) in [(0, f32::NAN), (63, f32::INFINITY), (8200, f32::NEG_INFINITY), (8299, f32::NAN)] {
            let mut values = noise(1, 8300);
            values[at] = bad;
            assert!(!device.squared_norm(&device.array(dtype, &values), 0.0).unwrap().is_finite());
        }
    }
}

/// Or a step would be skipped, or not, according to how a tensor happens to be cut among the ranks.
pub fn large_finite_elements_keep_the_norm_finite(device: &impl Probe) {
    let large = 2f32.powi(100);
    for length in [1, 64, 8300] {
        let norm = device.squared_norm(&device.array(Dtype::Bf16, &vec![large; length]), 0.0).unwrap();
        assert_eq!(norm, length as f64 * f64::from(large).powi(2));
    }
}

pub fn kernels_leave_neighbouring_elements_alone(device: &impl Probe) {
    for dtype in DTYPES {
        let whole = device.array(dtype, &[1.0; 100]);
        let middle = whole.slice(3..70);
        device.combine(&middle, &device.array(Dtype::Fp32, &[2.0; 67]), 1.0).unwrap();
        device.scale(&middle, 2.0).unwrap();
        assert_eq!(device.values(&whole), [&[1.0; 3][..], &[6.0; 67], &[1.0; 30]].concat());
        assert_eq!(device.squared_norm(&middle, 0.0).unwrap(), 67.0 * 36.0);
    }
}

pub fn arrays_of_unequal_length_or_out_of_range_are_refused(device: &impl Probe) {
    let (short, long) = (device.array(Dtype::Fp32, &[1.0; 4]), device.array(Dtype::Fp32, &[1.0; 5]));
    assert!(device.combine(&short, &long, 0.0).is_err());
    assert!(device.combine(&short.slice(0..5), &long, 0.0).is_err());
    assert!(device.scale(&short.slice(0..5), 2.0).is_err());
    assert_eq!(device.values(&short), [1.0; 4]);
}
