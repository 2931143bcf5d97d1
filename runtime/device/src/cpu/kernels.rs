//! The arithmetic, on slices. Everything is inlined, so that it is compiled for its caller's instruction set.

use bytemuck::Pod;
use half::{bf16, f16};
use shardkeep_core::{Adam, Sgd};

use crate::PAGE_ELEMENTS;

/// A type that weights and gradients are stored in. Arithmetic is always in `f32`.
///
/// The way to `f32` and back keeps every bit, even of a NaN, since frozen weights may be packed integers.
pub(super) trait Element: Pod {
    fn widen(self) -> f32;
    fn narrow(value: f32) -> Self;
}

impl Element for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        value
    }
}

// `half`'s own conversions branch, which keeps loops from being vectorised well.
impl Element for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let bits = value.to_bits();
        let to_nearest_even = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
        let nan = bits >> 16 | if bits & 0x7f_0000 == 0 { 0x40 } else { 0 };
        Self::from_bits(if value.is_nan() { nan } else { to_nearest_even } as u16)
    }
}

impl Element for f16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        let bits = u32::from(self.to_bits());
        if self.is_nan() {
            f32::from_bits(bits >> 15 << 31 | 0x7f80_0000 | (bits & 0x3ff) << 13)
        } else {
            self.to_f32_const()
        }
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let (sign, payload) = (value.to_bits() >> 31 << 15, value.to_bits() >> 13 & 0x3ff);
        if value.is_nan() && payload != 0 {
            Self::from_bits((sign | 0x7c00 | payload) as u16)
        } else {
            Self::from_f32_const(value)
        }
    }
}

#[inline(always)]
pub(super) fn combine<T: Element, S: Element>(target: &mut [T], source: &[S], keep: f32) {
    if keep == 0.0 {
        for (target, source) in target.iter_mut().zip(source) {
            *target = T::narrow(source.widen());
        }
    } else {
        for (target, source) in target.iter_mut().zip(source) {
            *target = T::narrow(keep * target.widen() + source.widen());
        }
    }
}

#[inline(always)]
pub(super) fn scale<T: Element>(values: &mut [T], factor: f32) {
    for value in values {
        *value = T::narrow(if factor == 0.0 { 0.0 } else { factor * value.widen() });
    }
}

/// `start` is where the values begin in their allocation.
#[inline(always)]
pub(super) fn squared_norm<T: Element>(values: &[T], start: usize, mut total: f64) -> f64 {
    let (first, rest) = values.split_at((start.next_multiple_of(PAGE_ELEMENTS) - start).min(values.len()));
    total += page_squared_norm(first);
    for page in rest.chunks(PAGE_ELEMENTS) {
        total += page_squared_norm(page);
    }
    total
}

#[inline(always)]
fn page_squared_norm<T: Element>(page: &[T]) -> f64 {
    // A fixed number of lanes, so that every path adds in the same order.
    const LANES: usize = 64;
    let mut lanes = [0.0f32; LANES];
    let (rows, rest) = page.as_chunks::<LANES>();
    for row in rows {
        for lane in 0..LANES {
            lanes[lane] += row[lane].widen() * row[lane].widen();
        }
    }
    let mut wide = [0.0f64; 8];
    for row in lanes.as_chunks::<8>().0 {
        wide.iter_mut().zip(row).for_each(|(sum, &lane)| *sum += f64::from(lane));
    }
    let sum: f64 = wide.iter().sum();
    // The square of a finite element can overflow a lane, but not an `f64`.
    let (sum, rest) = if sum.is_finite() { (sum, rest) } else { (0.0, page) };
    sum + rest.iter().map(|value| f64::from(value.widen()).powi(2)).sum::<f64>()
}

/// Adam's settings at one step, reduced to what the loop needs. `kernels.cu` has the same layout.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct AdamKernel {
    gradient_scale: f32,
    coupled_decay: f32,
    decay_factor: f32,
    first_rate: f32,
    second_keep: f32,
    second_rate: f32,
    step_size: f32,
    second_correction: f32,
    eps: f32,
}

impl AdamKernel {
    pub fn new(adam: &Adam, step: u64, gradient_scale: f32) -> Self {
        let (beta1, beta2) = adam.betas;
        let (coupled, decoupled) =
            if adam.decoupled_weight_decay { (0.0, adam.weight_decay) } else { (adam.weight_decay, 0.0) };
        Self {
            gradient_scale: if adam.maximize { -gradient_scale } else { gradient_scale },
            coupled_decay: coupled as f32,
            decay_factor: (1.0 - adam.lr * decoupled) as f32,
            first_rate: (1.0 - beta1) as f32,
            second_keep: beta2 as f32,
            second_rate: (1.0 - beta2) as f32,
            step_size: (adam.lr / (1.0 - beta1.powf(step as f64))) as f32,
            second_correction: (1.0 - beta2.powf(step as f64)).sqrt().recip() as f32,
            eps: adam.eps as f32,
        }
    }

    #[inline(always)]
    pub(super) fn apply<G: Element>(
        self,
        weights: &mut [f32],
        gradients: &[G],
        first: &mut [f32],
        second: &mut [f32],
    ) {
        for (((weight, gradient), first), second) in weights.iter_mut().zip(gradients).zip(first).zip(second)
        {
            let gradient = self.gradient_scale * gradient.widen() + self.coupled_decay * *weight;
            *first += self.first_rate * (gradient - *first);
            *second = self.second_keep * *second + self.second_rate * gradient * gradient;
            let denominator = second.sqrt() * self.second_correction + self.eps;
            *weight = self.decay_factor * *weight - self.step_size * *first / denominator;
        }
    }
}

/// The same for SGD.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct SgdKernel {
    gradient_scale: f32,
    weight_decay: f32,
    lr: f32,
    momentum: f32,
    gradient_share: f32,
    nesterov: bool,
}

impl SgdKernel {
    pub fn new(sgd: &Sgd, step: u64, gradient_scale: f32) -> Self {
        Self {
            gradient_scale: if sgd.maximize { -gradient_scale } else { gradient_scale },
            weight_decay: sgd.weight_decay as f32,
            lr: sgd.lr as f32,
            momentum: sgd.momentum as f32,
            // PyTorch starts the buffer at the first gradient, undampened.
            gradient_share: if step == 1 { 1.0 } else { (1.0 - sgd.dampening) as f32 },
            nesterov: sgd.nesterov,
        }
    }

    #[inline(always)]
    pub(super) fn apply<G: Element>(self, weights: &mut [f32], gradients: &[G]) {
        for (weight, gradient) in weights.iter_mut().zip(gradients) {
            *weight -= self.lr * self.gradient(*gradient, *weight);
        }
    }

    #[inline(always)]
    pub(super) fn apply_with_momentum<G: Element>(
        self,
        weights: &mut [f32],
        gradients: &[G],
        velocities: &mut [f32],
    ) {
        for ((weight, gradient), velocity) in weights.iter_mut().zip(gradients).zip(velocities) {
            let gradient = self.gradient(*gradient, *weight);
            *velocity = self.momentum * *velocity + self.gradient_share * gradient;
            *weight -= self.lr * if self.nesterov { gradient + self.momentum * *velocity } else { *velocity };
        }
    }

    #[inline(always)]
    fn gradient<G: Element>(self, gradient: G, weight: f32) -> f32 {
        self.gradient_scale * gradient.widen() + self.weight_decay * weight
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_16_bit_pattern_comes_back_from_f32() {
        for bits in 0..=u16::MAX {
            assert_eq!(bf16::narrow(bf16::from_bits(bits).widen()).to_bits(), bits);
            assert_eq!(f16::narrow(f16::from_bits(bits).widen()).to_bits(), bits);
        }
    }

    #[test]
    fn bf16_rounds_as_the_half_crate_does() {
        for upper in 0..=u32::from(u16::MAX) {
            for lower in [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff] {
                let value = f32::from_bits(upper << 16 | lower);
                let (ours, theirs) = (bf16::narrow(value), bf16::from_f32(value));
                assert!(ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan(), "{value}");
            }
        }
    }
}
