//! The arrangement of ranks along shard, replicate and model axes.

use serde::{Deserialize, Serialize};

use crate::Rank;

/// What differs between the ranks along an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// They keep different parts of the state, and train on different data.
    Shard,
    /// They keep the same state, and train on different data.
    Replicate,
    /// They hold different slices of the model.
    Model,
}

/// One axis of the grid.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Axis {
    /// The user's name for it.
    pub name: String,
    /// What differs along it.
    pub role: Role,
    /// How many ranks lie along it.
    pub size: usize,
}

/// The axes of a job, outermost first. Axes of one role act as a single axis.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grid {
    /// The axes. None has size zero.
    pub axes: Vec<Axis>,
}

impl Grid {
    /// A single shard axis of `size` ranks.
    pub fn sharded(size: usize) -> Self {
        Self { axes: vec![Axis { name: "data".into(), role: Role::Shard, size }] }
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.axes.iter().map(|axis| axis.size).product()
    }

    /// The number of ranks along `role`.
    pub fn size(&self, role: Role) -> usize {
        self.axes.iter().filter(|axis| axis.role == role).map(|axis| axis.size).product()
    }

    /// Where `rank` lies along `role`.
    pub fn index(&self, rank: Rank, role: Role) -> usize {
        self.index_among(rank, |other| other == role)
    }

    /// Where `rank` lies among the ranks that hold the same slice of the model.
    pub fn data_rank(&self, rank: Rank) -> usize {
        self.index_among(rank, |role| role != Role::Model)
    }

    /// The ranks that differ from `rank` only along `role`, in order of their index.
    pub fn group(&self, rank: Rank, role: Role) -> Vec<Rank> {
        self.ranks_like(rank, |other| other != role)
    }

    /// The ranks that hold the same slice of the model as `rank`, in order of their data rank.
    pub fn slice(&self, rank: Rank) -> Vec<Rank> {
        self.ranks_like(rank, |role| role == Role::Model)
    }

    fn ranks_like(&self, rank: Rank, fixed: impl Fn(Role) -> bool + Copy) -> Vec<Rank> {
        let index = self.index_among(rank, fixed);
        (0..self.world_size()).filter(|&other| self.index_among(other, fixed) == index).collect()
    }

    fn index_among(&self, rank: Rank, counts: impl Fn(Role) -> bool) -> usize {
        let (mut rest, mut index, mut stride) = (rank, 0, 1);
        for axis in self.axes.iter().rev() {
            if counts(axis.role) {
                index += rest % axis.size * stride;
                stride *= axis.size;
            }
            rest /= axis.size;
        }
        index
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_axis_varies_fastest() {
        let axis = |role, size| Axis { name: String::new(), role, size };
        let grid = Grid { axes: vec![axis(Role::Replicate, 2), axis(Role::Shard, 3), axis(Role::Model, 2)] };
        assert_eq!(grid.group(9, Role::Model), [8, 9]);
        assert_eq!(grid.group(9, Role::Shard), [7, 9, 11]);
        assert_eq!(grid.group(9, Role::Replicate), [3, 9]);
        assert_eq!(grid.slice(9), [1, 3, 5, 7, 9, 11]);
        assert_eq!((grid.index(9, Role::Shard), grid.data_rank(9)), (1, 4));
    }
}
