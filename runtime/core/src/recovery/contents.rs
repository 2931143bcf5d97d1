//! The state of a slice in terms that hold at any world size, chunk size, layout and precision.
//!
//! Checkpoints store these types as JSON, so a field may be added, with a default, but never changed.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Deleted, LoopState, OptimizerId, Region, Serial};

/// What one slice has, apart from the arrays themselves.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Contents {
    /// Iterations that stepped an optimizer.
    pub step: u64,
    /// Optimizer steps that were skipped.
    pub skipped_steps: u64,
    /// Under fp16, the loss scale, and for how many steps it has held.
    pub loss_scale: Option<(f32, u32)>,
    /// One for each call of `shard()`.
    pub models: Vec<SavedModel>,
    /// The History tables.
    pub tables: Vec<SavedTable>,
}

/// The parameters that one call of `shard()` handed over.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedModel {
    /// How many moments its optimizer keeps for each weight.
    pub moments: usize,
    /// Its parameters.
    pub tensors: Vec<SavedTensor>,
    /// If the script has deleted it, it has no parameters here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deleted: Option<Deleted>,
}

/// One parameter.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SavedTensor {
    /// Its name in the model.
    pub name: String,
    /// Its size along each dimension.
    pub shape: Vec<usize>,
    /// The order of its arrays' elements.
    pub strides: Vec<usize>,
    /// Whether its weights are the fp32 master of narrower ones.
    pub has_master: bool,
    /// The optimizers that keep moments for it.
    pub optimizers: Vec<SavedMoments>,
    /// The custom optimizers that keep state for it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub states: Vec<SavedState>,
}

/// What one custom optimizer keeps for one parameter.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedState {
    /// Its number, as in [`SavedMoments`].
    pub optimizer: OptimizerId,
    /// The size of the state.
    pub bytes: usize,
}

/// What one optimizer keeps for one parameter.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedMoments {
    /// Optimizers are numbered in the order in which they were given to `shard()`.
    pub optimizer: OptimizerId,
    /// How many moments there are.
    pub moments: usize,
    /// How often they have been updated.
    pub steps: u64,
}

/// One History table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SavedTable {
    /// Its name.
    pub name: String,
    /// Its name, shape and type, as Python shows them.
    pub description: String,
    /// The number of rows.
    pub rows: usize,
    /// The size of one.
    pub row_bytes: usize,
}

impl Contents {
    /// The name of the array that has a parameter's weights.
    pub fn weights_array(model: usize, tensor: &str) -> String {
        format!("model{model}/weights/{tensor}")
    }

    pub(crate) fn moment_array(model: usize, tensor: &str, optimizer: OptimizerId, index: usize) -> String {
        format!("model{model}/optimizer{optimizer}.moment{index}/{tensor}")
    }

    /// Its elements are 16-bit words.
    pub(crate) fn state_array(model: usize, tensor: &str, optimizer: OptimizerId) -> String {
        format!("model{model}/optimizer{optimizer}.state/{tensor}")
    }

    /// Its elements are 16-bit words, whatever the table's type.
    pub(crate) fn table_array(table: &str) -> String {
        format!("history/{table}")
    }
}

/// Consecutive elements of a named array, and where a rank keeps them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    /// The array.
    pub array: String,
    /// The first of them, within the array.
    pub start: usize,
    /// Where they are, or go.
    pub region: Region,
}

impl Piece {
    /// Its elements, within the array.
    pub fn range(&self) -> Range<usize> {
        self.start..self.start + self.region.range.len()
    }
}

/// One rank's share of a checkpoint. Its pieces hold until the next work that
/// [changes the state](crate::Work::changes_state).
#[derive(Clone, Debug)]
pub struct Snapshot {
    /// The commit.
    pub serial: Serial,
    /// Its step.
    pub step: u64,
    /// Only the first rank of each slice has them.
    pub contents: Option<Contents>,
    /// Only the first replica has any.
    pub pieces: Vec<Piece>,
    /// The trainer's.
    pub loop_state: LoopState,
    /// How much memory may be taken to hold pieces past that work.
    pub spare_bytes: usize,
}
