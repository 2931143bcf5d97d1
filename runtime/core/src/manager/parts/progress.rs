//! What the steps so far have counted.

use std::collections::BTreeMap;

use crate::update::optimizer::LossScale;
use crate::{Clock, Dtype, OptimizerId, TensorId};

/// How far the optimizers have come.
#[derive(Debug)]
pub struct Progress {
    /// How often each pair of moments has been updated.
    pub updates: BTreeMap<(OptimizerId, TensorId), u64>,
    pub loss_scale: LossScale,
    pub clock: Clock,
    /// The first tensor whose gradient was not finite, when any last was not.
    pub non_finite: Option<TensorId>,
    /// The checksums of [`Request::Unsharded`](crate::Request::Unsharded) since the last step.
    pub unsharded: BTreeMap<String, u64>,
}

impl Progress {
    pub fn new(precision: Dtype) -> Self {
        Self {
            updates: BTreeMap::new(),
            loss_scale: LossScale::new(precision),
            clock: Clock::default(),
            non_finite: None,
            unsharded: BTreeMap::new(),
        }
    }
}
