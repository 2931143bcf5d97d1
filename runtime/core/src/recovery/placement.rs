//! Which ranks keep copies of which others' state.

use crate::{Grid, Member, Rank, Role};

/// The same on every rank, for one attempt.
#[derive(Clone, Debug)]
pub struct Placement {
    pub(crate) grid: Grid,
    /// For each rank, the members of its group that keep a copy of its part.
    holders: Vec<Vec<Rank>>,
    /// For each rank, those whose part it keeps a copy of.
    primaries: Vec<Vec<Rank>>,
    /// For each rank, a replica in another pod. It has the same part already, and so lacks only the loop state.
    twins: Vec<Option<Rank>>,
}

impl Placement {
    /// Up to `copies` of each part, each in another pod. `nodes` has the node of each pod.
    ///
    /// A copy goes to another node if there is one, unless its ranks already hold twice their share.
    pub fn new(grid: &Grid, nodes: &[impl PartialEq], copies: usize) -> Self {
        let world = grid.world_size();
        let pod = |rank: Rank| rank * nodes.len() / world;
        let is_beside = |a, b| nodes[pod(a)] == nodes[pod(b)];
        let (mut holders, mut primaries) = (vec![Vec::new(); world], vec![Vec::new(); world]);
        for group in lines(grid, Role::Shard) {
            for (at, &rank) in (0..copies).flat_map(|_| group.iter().enumerate()) {
                let kept_by = || holders[rank].iter().copied().chain([rank]);
                let others = after(&group, at).filter(|&other| kept_by().all(|by| pod(by) != pod(other)));
                let best = others.min_by_key(|&other| {
                    let load = primaries[other].len();
                    (load >= 2 * copies, kept_by().any(|by| is_beside(by, other)), load)
                });
                holders[rank].extend(best);
                if let Some(holder) = best {
                    primaries[holder].push(rank);
                }
            }
        }
        let mut twins = vec![None; world];
        for replicas in lines(grid, Role::Replicate) {
            for (at, &rank) in replicas.iter().enumerate() {
                let others = after(&replicas, at).filter(|&other| pod(other) != pod(rank));
                twins[rank] = others.min_by_key(|&other| is_beside(rank, other));
            }
        }
        Self { grid: grid.clone(), holders, primaries, twins }
    }

    /// Whether the loss of any one pod leaves all of the state.
    pub fn is_redundant(&self) -> bool {
        (0..self.grid.world_size()).all(|rank| self.guardians(rank).next().is_some())
    }

    pub(crate) fn holders(&self, rank: Rank) -> &[Rank] {
        &self.holders[rank]
    }

    pub(crate) fn primaries(&self, rank: Rank) -> &[Rank] {
        &self.primaries[rank]
    }

    /// The members whose parts `rank` keeps, itself first.
    pub(crate) fn parts(&self, rank: Rank) -> Vec<Member> {
        [rank].iter().chain(&self.primaries[rank]).map(|&kept| self.grid.index(kept, Role::Shard)).collect()
    }

    /// The ranks that keep the loop state of `rank`.
    pub(crate) fn guardians(&self, rank: Rank) -> impl Iterator<Item = Rank> {
        self.holders[rank].iter().copied().chain(self.twins[rank])
    }
}

/// Every set of ranks that differ only along `role`, unless that axis has one rank.
fn lines(grid: &Grid, role: Role) -> impl Iterator<Item = Vec<Rank>> {
    let firsts =
        (0..grid.world_size()).filter(move |&rank| grid.size(role) > 1 && grid.index(rank, role) == 0);
    firsts.map(move |first| grid.group(first, role))
}

/// The others, going round from the one at `at`.
fn after(ranks: &[Rank], at: usize) -> impl Iterator<Item = Rank> {
    ranks[at + 1..].iter().chain(&ranks[..at]).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holders(ranks: usize, nodes: &str, copies: usize) -> Vec<Vec<Rank>> {
        Placement::new(&Grid::sharded(ranks), nodes.as_bytes(), copies).holders
    }

    #[test]
    fn a_copy_goes_to_another_node_else_to_another_pod() {
        assert_eq!(holders(4, "aabb", 1), [[2], [3], [0], [1]]);
        assert_eq!(holders(3, "aab", 1), [[2], [2], [0]]);
        assert_eq!(holders(4, "aa", 1), [[2], [3], [0], [1]]);
    }

    #[test]
    fn a_lone_rank_on_another_node_does_not_get_every_copy() {
        assert_eq!(holders(5, "aaaab", 1), [[4], [4], [3], [0], [1]]);
    }

    #[test]
    fn there_are_no_more_copies_than_other_pods() {
        assert_eq!(holders(2, "ab", 3), [[1], [0]]);
        assert!(!Placement::new(&Grid::sharded(2), b"a", 1).is_redundant());
    }
}
