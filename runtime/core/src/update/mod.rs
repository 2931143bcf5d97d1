//! From gradients to an optimizer's step.

pub(crate) mod custom;
pub(crate) mod gradients;
pub(crate) mod optimizer;
