//! What a trainer says about a model when it hands it over.

use serde::{Deserialize, Serialize};

use crate::Dtype;

/// One parameter.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TensorSpec {
    /// Its name in the model.
    pub name: String,
    /// Its size along each dimension.
    pub shape: Vec<usize>,
    /// Its strides, in elements. They cover its memory without gaps.
    pub strides: Vec<usize>,
    /// The type of its working weights.
    pub dtype: Dtype,
    /// Whether it is expected to be trained. Frozen tensors are packed apart, with no fp32 master.
    pub trainable: bool,
}

impl TensorSpec {
    /// The number of elements, unless that overflows.
    pub fn elements(&self) -> Option<usize> {
        self.shape.iter().try_fold(1usize, |product, &size| product.checked_mul(size))
    }

    fn describe(&self) -> String {
        let Self { name, shape, strides, dtype, trainable } = self;
        let frozen = if *trainable { "" } else { ", frozen" };
        format!(
            "{name} (shape {shape:?}, strides {strides:?}, {}{frozen})",
            format!("{dtype:?}").to_lowercase()
        )
    }
}

/// What was lost with a model that has been deleted. Checkpoints store it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Deleted {
    /// Nothing: a restarted script gives it the same values again.
    Unchanged,
    /// The result of training or of later writes.
    Changed,
}

/// A model's tensors, in the order of their registration.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// The parameters, which the sidecars keep.
    pub tensors: Vec<TensorSpec>,
    /// A description of each buffer. Trainers keep those, but must agree on them.
    pub buffers: Vec<String>,
    /// How many moments its optimizer will keep for each trainable weight.
    pub moments: usize,
    /// Tensors that the checkpoint of an earlier release lacks, and that the trainer will write.
    pub unsaved: Vec<String>,
}

impl Manifest {
    /// What each of the two has at the first place where they differ.
    pub(crate) fn first_difference(&self, other: &Self) -> Option<(String, String)> {
        self.first_differing_tensor(other)
            .or_else(|| first_difference(&self.buffers, &other.buffers, "buffer", String::clone))
            .or_else(|| {
                first_difference(&[self.moments], &[other.moments], "an optimizer that keeps", |moments| {
                    format!("{moments} moments")
                })
            })
    }

    pub(crate) fn first_differing_tensor(&self, other: &Self) -> Option<(String, String)> {
        first_difference(&self.tensors, &other.tensors, "parameter", TensorSpec::describe)
    }
}

fn first_difference<T: PartialEq>(
    ours: &[T],
    theirs: &[T],
    kind: &str,
    describe: impl Fn(&T) -> String,
) -> Option<(String, String)> {
    let at = (0..ours.len().max(theirs.len())).find(|&at| ours.get(at) != theirs.get(at))?;
    let side = |items: &[T]| match items.get(at) {
        Some(item) => format!("{kind} {}", describe(item)),
        None => format!("no further {kind}"),
    };
    Some((side(ours), side(theirs)))
}
