//! What an optimizer step asks for.

use serde::{Deserialize, Serialize};

use crate::{Dtype, IdSet, OptimizerId};

/// The settings of `torch.optim.Adam` or `AdamW`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the fields are PyTorch's")]
pub struct Adam {
    pub lr: f64,
    pub betas: (f64, f64),
    pub eps: f64,
    pub weight_decay: f64,
    pub decoupled_weight_decay: bool,
    pub maximize: bool,
}

/// The settings of `torch.optim.SGD`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the fields are PyTorch's")]
pub struct Sgd {
    pub lr: f64,
    pub momentum: f64,
    pub dampening: f64,
    pub weight_decay: f64,
    pub nesterov: bool,
    pub maximize: bool,
}

/// How a gradient changes a weight.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Rule {
    /// Adam, or AdamW if the weight decay is decoupled.
    Adam(Adam),
    /// Stochastic gradient descent.
    Sgd(Sgd),
}

impl Rule {
    /// How many fp32 values it keeps per weight.
    pub fn moments(&self) -> usize {
        match self {
            Self::Adam(_) => 2,
            Self::Sgd(sgd) => usize::from(sgd.momentum != 0.0),
        }
    }
}

/// One of an optimizer's parameter groups.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    /// Its parameters.
    pub tensors: IdSet,
    /// Its settings at this step, unless the trainers have computed the step themselves.
    pub rule: Option<Rule>,
}

/// One call of `optimizer.step()`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// Whose moments to use.
    pub optimizer: OptimizerId,
    /// What to update, and how.
    pub groups: Vec<Group>,
    /// Whether it is the first step of an iteration of the training loop.
    pub opens_iteration: bool,
}

impl Step {
    pub(crate) fn tensors(&self) -> IdSet {
        self.groups.iter().flat_map(|group| Vec::from(group.tensors.clone())).collect::<Vec<_>>().into()
    }
}

/// The factor by which fp16 losses are multiplied, to keep small gradients from rounding to zero.
/// The constants are those of `torch.amp.GradScaler`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct LossScale {
    pub value: f32,
    dynamic: bool,
    good_steps: u32,
}

impl LossScale {
    const INITIAL: f32 = 65536.0;
    const GROWTH_INTERVAL: u32 = 2000;

    pub fn new(precision: Dtype) -> Self {
        let dynamic = precision == Dtype::Fp16;
        Self { value: if dynamic { Self::INITIAL } else { 1.0 }, dynamic, good_steps: 0 }
    }

    pub fn saved(&self) -> Option<(f32, u32)> {
        self.dynamic.then_some((self.value, self.good_steps))
    }

    pub fn restore(&mut self, saved: Option<(f32, u32)>) {
        if let Some((value, good_steps)) = saved.filter(|&(value, _)| self.dynamic && value >= 1.0) {
            (self.value, self.good_steps) = (value, good_steps % Self::GROWTH_INTERVAL);
        }
    }

    /// Adapts to one step, and returns the factor by which the scale changed.
    pub fn adapt(&mut self, finite: bool) -> f32 {
        self.good_steps = if finite { (self.good_steps + 1) % Self::GROWTH_INTERVAL } else { 0 };
        let factor = match (self.dynamic, finite) {
            (true, false) if self.value > 1.0 => 0.5,
            (true, true) if self.good_steps == 0 => 2.0,
            _ => 1.0,
        };
        self.value *= factor;
        factor
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fp16_scale_halves_on_overflow_and_doubles_after_a_good_run() {
        let mut scale = LossScale::new(Dtype::Fp16);
        assert_eq!((scale.adapt(false), scale.value), (0.5, 32768.0));
        assert!((1..2000).all(|_| scale.adapt(true) == 1.0));
        assert_eq!((scale.adapt(true), scale.value), (2.0, 65536.0));
    }

    #[test]
    fn other_precisions_are_never_scaled() {
        let mut scale = LossScale::new(Dtype::Bf16);
        assert!((0..5000).all(|step| scale.adapt(step > 0) == 1.0));
    }
}
