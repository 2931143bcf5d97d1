//! The types of element that the manager knows.

use serde::{Deserialize, Serialize};

use crate::memory::store::ALIGN_BYTES;

/// Tensors and parts start at multiples of this, so that they are aligned in every type.
pub(crate) const ALIGN_ELEMENTS: usize = ALIGN_BYTES / Dtype::Bf16.bytes();

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dtype {
    /// IEEE single precision.
    Fp32,
    /// The upper half of an `Fp32`.
    Bf16,
    /// IEEE half precision.
    Fp16,
}

impl Dtype {
    /// The size of one element.
    pub const fn bytes(self) -> usize {
        match self {
            Self::Fp32 => 4,
            Self::Bf16 | Self::Fp16 => 2,
        }
    }
}
