//! The arguments of the kernels that a device runs.

use serde::{Deserialize, Serialize};

use crate::{Region, Rule};

/// `target = keep * target + source` within one rank, between any two types.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Combine {
    /// What changes.
    pub target: Region,
    /// As many elements.
    pub source: Region,
    /// With zero the target is not read.
    pub keep: f32,
}

impl Combine {
    /// Its source and its target.
    pub fn operands(&self) -> [(&Region, Use); 2] {
        [(&self.source, Use::Read), (&self.target, Use::of_target(self.keep))]
    }
}

/// Scattered rows of a table, and the same rows end to end.
#[derive(Clone, Debug, PartialEq)]
pub struct Rows<R = Region> {
    /// The whole table.
    pub table: R,
    /// The elements in a row.
    pub row_len: usize,
    /// The number of each row, as a `u64`.
    pub index: R,
    /// The rows, in the order of the index.
    pub values: R,
}

/// The optimizer's update of one tensor's part, with unscaling, clipping and the cast fused in.
#[derive(Clone, Debug, PartialEq)]
pub struct Update<R = Region> {
    /// The optimizer's settings.
    pub rule: Rule,
    /// How often these moments have been updated, this time included.
    pub step: u64,
    /// The sum of the gradients.
    pub gradient: R,
    /// Turns that sum into the gradient to apply.
    pub gradient_scale: f32,
    /// The weights in fp32.
    pub master: R,
    /// As many as the rule keeps.
    pub moments: Vec<R>,
    /// Where the new weights go in a narrower type, if they do.
    pub working: Option<R>,
}

impl<R> Update<R> {
    /// Its arrays, in the order of its fields.
    pub fn operands(&self) -> Vec<(&R, Use)> {
        let changed = [&self.master].into_iter().chain(&self.moments).map(|array| (array, Use::Change));
        let cast = self.working.iter().map(|array| (array, Use::Overwrite));
        [(&self.gradient, Use::Read)].into_iter().chain(changed).chain(cast).collect()
    }

    /// The same update of other arrays, which are asked for in that order.
    pub fn try_map<S, E>(&self, mut other: impl FnMut(&R) -> Result<S, E>) -> Result<Update<S>, E> {
        Ok(Update {
            rule: self.rule,
            step: self.step,
            gradient: other(&self.gradient)?,
            gradient_scale: self.gradient_scale,
            master: other(&self.master)?,
            moments: self.moments.iter().map(&mut other).collect::<Result<_, _>>()?,
            working: self.working.as_ref().map(other).transpose()?,
        })
    }
}

/// What a kernel does with an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// It only reads it.
    Read,
    /// It only writes it.
    Overwrite,
    /// Both.
    Change,
}

impl Use {
    /// That of a target which is multiplied by `keep`.
    pub fn of_target(keep: f32) -> Self {
        if keep == 0.0 { Self::Overwrite } else { Self::Change }
    }
}
